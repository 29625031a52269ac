"""What the API server refuses, before the operator sees it."""

import pytest

from tests.e2e import cluster

SOURCE = {"source": "pvc://models/microsoft/resnet-50"}


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (SOURCE | {"batching": {"maxSzie": 8}}, 'unknown field "spec.batching.maxSzie"'),
        (
            SOURCE | {"dedicatedPool": {"preprocess": {"minReplicas": 3, "maxReplicas": 2}}},
            "minReplicas must not exceed maxReplicas",
        ),
        (SOURCE | {"engine": "onnx", "precision": "float16"}, "the onnx engine runs float32 on a CPU"),
        (SOURCE | {"pool": "shared", "dedicatedPool": {}}, "give either pool or dedicatedPool, not both"),
    ],
    ids=["misspelt", "replicas", "engine", "two pools"],
)
def test_a_bad_spec_is_refused_at_apply(apply, spec, message):
    with pytest.raises(cluster.CommandFailed, match=message):
        apply("refused", spec)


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


def test_the_namespace_really_enforces_the_restricted_level():
    with pytest.raises(cluster.CommandFailed, match='violates PodSecurity "restricted'):
        cluster.kubectl("run", "plain", "--image=unused", "--dry-run=server")
