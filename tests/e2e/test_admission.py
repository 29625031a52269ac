"""Tests that the API server refuses a bad spec before the operator sees it, as `batchyard serve` does."""

import json
import re
import subprocess

import pytest

from batchyard.resources.specs import parse_model
from tests.e2e import cluster
from tests.stacks import BATCHYARD

SOURCE = {"source": "pvc://models/microsoft/resnet-50"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (SOURCE | {"batching": {"maxSzie": 8}}, "unknown field .*maxSzie"),
        (
            SOURCE | {"dedicatedPool": {"preprocess": {"minReplicas": 3, "maxReplicas": 2}}},
            "minReplicas must not exceed maxReplicas",
        ),
        (SOURCE | {"engine": "onnx", "precision": "float16"}, "the onnx engine runs float32 on a CPU"),
        (SOURCE | {"engine": "onnx", "precision": "bfloat16"}, "the onnx engine runs float32 on a CPU"),
        (SOURCE | {"engine": "compile", "precision": "int8"}, "int8 runs on ONNX Runtime and a CPU"),
        (
            SOURCE | {"precision": "int8", "dedicatedPool": {"infer": {"gpus": 1}}},
            "int8 runs on ONNX Runtime",
        ),
        (SOURCE | {"pool": "shared", "dedicatedPool": {}}, "give either pool or dedicatedPool, not both"),
        (SOURCE | {"dedicatedPool": {"env": [{"name": "BATCHYARD_POOL"}]}}, "Batchyard sets BATCHYARD_POOL"),
        (SOURCE | {"dedicatedPool": {"infer": {"minReplicas": -1}}}, "greater than or equal to 0"),
        (SOURCE | {"dedicatedPool": {"autoscaling": "hpa"}}, "builtin.* .external"),
        (cluster.slow_model() | {"engine": "torch"}, "a custom model chooses its own"),
        ({"source": "https://example.org/model"}, "must be hf://ORG/NAME"),
        (SOURCE | {"quotas": {"two words": {"weight": 2}}}, "each quota must be named"),
        (SOURCE | {"quotas": {"*": {"maxQueued": 0}}}, "greater than or equal to 1"),
        (SOURCE | {"rollout": {"mode": "blue"}}, "immediate.* .shadow"),
        (SOURCE | {"rollout": {"minAgreement": 95}}, "less than or equal to 1"),
        (SOURCE | {"examples": [{"expect": "cat"}]}, "inputs.*[Rr]equired"),
        (SOURCE | {"examples": [{"inputs": 1, "expected": 2}]}, "unknown field .*expected"),
        (SOURCE | {"examples": [{"inputs": 1}] * 101}, "at most 100 items"),
    ],
    ids=[
        "misspelt",
        "replicas",
        "engine",
        "bfloat16",
        "int8",
        "int8 on a GPU",
        "two pools",
        "reserved",
        "negative",
        "autoscaling",
        "custom",
        "source",
        "quota's name",
        "quota's limit",
        "rollout's mode",
        "agreement in percent",
        "example with no inputs",
        "misspelt example",
        "too many examples",
    ],
)
def test_a_bad_spec_is_refused_at_apply_and_by_serve_in_the_same_words(apply, tmp_path, spec, message):
    with pytest.raises(cluster.CommandFailed, match=message):
        apply("refused", spec)
    file = tmp_path / "refused.yaml"
    file.write_text(json.dumps(cluster.manifest("InferenceModel", "refused", spec=spec)))
    served = subprocess.run([BATCHYARD, "serve", file], capture_output=True, text=True, timeout=60)
    assert served.returncode == 1 and re.search(message, served.stderr), served.stderr


@pytest.mark.parametrize(
    ("name", "spec", "message"),
    [
        (
            "refused",
            {"infer": {"minReplicas": 3, "maxReplicas": 2}},
            "minReplicas must not exceed maxReplicas",
        ),
        ("refused", {"cache": {"maxMemory": "8GB"}}, "spec.cache.maxMemory in body should match"),
        ("refused", {"sharedMemory": {"size": 0}}, "spec.sharedMemory.size in body should be greater"),
        ("a.b", {}, "metadata.name must be at most 51"),
    ],
    ids=["replicas", "unit", "zero", "name"],
)
def test_a_bad_pool_is_refused_at_apply(name, spec, message):
    with pytest.raises(cluster.CommandFailed, match=message):
        cluster.apply_object("ModelPool", name, spec=spec)


def test_an_example_of_any_shape_is_stored_as_it_was_written():
    values = "a", 1.5, False, [[1, None]], {"text": "a", "pair": None}
    examples = [{"inputs": each, "parameters": {"any": each}, "expect": each} for each in values]
    spec = SOURCE | {"examples": examples, "rollout": {"percent": 0.5, "minAgreement": 1}}
    sent = json.dumps(cluster.manifest("InferenceModel", "accepted", spec=spec))
    stored = cluster.kubectl("create", "--filename=-", "--dry-run=server", "--output=json", stdin=sent)
    assert json.loads(stored)["spec"] == spec
    assert parse_model("accepted", spec).as_written() == spec


def test_the_namespace_really_enforces_the_restricted_level():
    with pytest.raises(cluster.CommandFailed, match='violates PodSecurity "restricted'):
        cluster.kubectl("run", "plain", "--image=unused", "--dry-run=server")


@pytest.mark.parametrize("kind", ["inferencemodel", "modelpool"])
def test_kubectl_explains_each_field(kind):
    waiting, count = [f"{kind}.spec", f"{kind}.status"], 0
    while waiting:
        path = waiting.pop()
        text = cluster.kubectl("explain", path)
        assert "<no description>" not in text and "<empty>" not in text, path
        fields = re.findall(r"^  (\w+)\t<(.*?)>", text.partition("FIELDS:")[2], re.MULTILINE)
        waiting += [
            f"{path}.{name}"
            for name, type in fields
            if type == "Object" and "." not in path.partition(".")[2]
        ]
        count += len(fields)
    assert count > 30
