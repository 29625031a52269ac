"""Tests how specs are validated, and how a pool takes its defaults."""

import pytest

from batchyard.errors import SetupError
from batchyard.resources.specs import parse_model, parse_model_pool, parse_pool

CUSTOM = {"model": "model:Scale", "processor": "model:Numbers"}


def parse(**spec):
    return parse_model("minilm", {"source": "hf://org/model"} | spec)


def test_only_the_source_is_required():
    spec = parse(task=None, aliases=None)
    assert (spec.engine, spec.batching.max_size, spec.timeout_seconds, spec.aliases) == ("auto", 32, 120, [])


@pytest.mark.parametrize(
    ("source", "claim"),
    [
        ("hf://org/a.b-c@refs/pr/1", None),
        ("file://../models/a", None),
        ("s3://bucket/a", None),
        ("configmap://code", None),
        ("pvc://models", "models"),
        ("pvc://models/a/b", "models"),
    ],
)
def test_each_kind_of_source_is_taken(source, claim):
    assert parse(source=source).pvcs == ([claim] if claim else [])


def test_the_claim_of_a_base_is_mounted_too():
    assert parse(source="pvc://adapters/a", base="pvc://bases/b").pvcs == ["adapters", "bases"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"source": None}, "spec.source: Field required"),
        (
            {"source": "org/model"},
            "spec.source: must be hf://ORG/NAME[/PATH][@REF], s3://BUCKET/PATH, gs://BUCKET/PATH, az://",
        ),
        ({"source": "configmap://code/a/model.py"}, "spec.source: must be hf://"),
        ({"source": "oci://registry.example/model"}, "oci://REGISTRY/NAME:TAG"),
        ({"source": "oci://model:v1"}, "oci://REGISTRY/NAME:TAG"),
        ({"custom": {"model": "a:B", "source": "code"}}, "spec.custom.source: must be hf://"),
        ({"pool": "shared", "dedicatedPool": {}}, "give either pool or dedicatedPool, not both"),
        ({"pool": "Shared"}, "spec.pool: String should match pattern"),
        ({"alias": ["a"]}, "spec: unknown field 'alias': did you mean 'aliases'?"),
        ({"timeout_seconds": 1}, "did you mean 'timeoutSeconds'?"),
        ({"batching": {"zzz": 1}}, "spec.batching: unknown field 'zzz': the fields are maxSize"),
        ({"maxQueued": 0}, "spec.maxQueued: Input should be greater than or equal to 1"),
        ({"apiKeysSecret": ""}, "spec.apiKeysSecret: String should match pattern"),
        ({"apiKeysSecret": "../pods"}, "spec.apiKeysSecret: String should match pattern"),
        ({"batching": 32}, "spec.batching: must be a mapping"),
        ({"batching": {"maxSize": 0}}, "spec.batching.maxSize: Input should be greater than or equal to 1"),
        ({"timeoutSeconds": "60"}, "spec.timeoutSeconds: Input should be a valid integer"),
        (
            {"task": "translation"},
            "spec.task: Input should be 'feature-extraction', 'sentence-similarity'",
        ),
        ({"custom": {"model": "model.Scale"}}, "spec.custom.model: must be module:Class"),
        ({"revision": 2}, "spec.revision: Input should be a valid string: put it in quotes"),
        ({"aliases": ["a", "b c"]}, "spec.aliases.1: String should match pattern"),
        ({"custom": {"processor": "model:Scale"}}, "spec.custom.model: Field required"),
        ({"custom": CUSTOM, "engine": "onnx"}, "a custom model chooses its own"),
        ({"custom": CUSTOM, "base": "hf://org/base"}, "base applies to built-in tasks"),
        ({"base": "org/base"}, "spec.base: must be hf://"),
        ({"base": "configmap://base"}, "a base cannot be in a ConfigMap"),
        ({"engine": "onnx", "precision": "float16"}, "the onnx engine runs float32 on a CPU"),
        ({"engine": "onnx", "precision": "bfloat16"}, "the onnx engine runs float32 on a CPU"),
        ({"engine": "compile", "precision": "int8"}, "precision int8 runs on ONNX Runtime and a CPU"),
        ({"precision": "int8", "dedicatedPool": {"infer": {"gpus": 1}}}, "int8 runs on ONNX Runtime"),
        (
            {"engine": "onnx", "dedicatedPool": {"infer": {"gpus": 1}}},
            "the onnx engine runs float32 on a CPU",
        ),
        (
            {"dedicatedPool": {"preprocess": {"minReplicas": 3, "maxReplicas": 2}}},
            "spec.dedicatedPool.preprocess: minReplicas must not exceed maxReplicas",
        ),
    ],
)
def test_a_fault_is_named_with_its_field(spec, message):
    with pytest.raises(SetupError) as caught:
        parse(**spec)
    assert message in str(caught.value)


def test_several_faults_are_named_together():
    with pytest.raises(SetupError, match=r"spec\.engine: .*; spec\.timeoutSeconds: "):
        parse(engine="fast", timeoutSeconds=0)


@pytest.mark.parametrize("name", [None, "", 7, "MiniLM", "a.b", "-a", "a" * 52])
def test_a_name_must_suit_the_names_made_from_it(name):
    with pytest.raises(SetupError, match=r"metadata\.name"):
        parse_model(name, {"source": "hf://org/model"})


def test_a_model_pool_needs_no_spec_and_a_name_like_a_models():
    assert parse_model_pool("shared", None).infer.max_replicas == 1
    with pytest.raises(SetupError, match=r"metadata\.name"):
        parse_model_pool("a.b", {})


@pytest.mark.parametrize(("size", "count"), [("8Gi", 8 * 2**30), ("1.5M", 1_500_000), (4096, 4096)])
def test_a_size_is_written_as_in_kubernetes(size, count):
    assert parse_pool({"cache": {"maxMemory": size}}).settings("infer") == {
        "BATCHYARD_MAX_MEMORY": str(count)
    }


@pytest.mark.parametrize("size", ["8GB", "0", 0, -1, "", True, "500m"])
def test_what_is_not_a_size_is_refused(size):
    with pytest.raises(SetupError, match=r"spec\.cache\.maxMemory: must be a size above zero"):
        parse_model_pool("shared", {"cache": {"maxMemory": size}})


def test_a_pool_takes_what_it_leaves_out_from_the_defaults():
    defaults = {
        "image": "a:1",
        "idleSeconds": 5,
        "env": [{"name": "A"}],
        "infer": {"resources": {"limits": {}}},
    }
    own = {"image": "", "idleSeconds": 300, "env": [{"name": "B"}], "infer": {"gpus": 1}}
    pool = parse_pool(own).with_defaults(parse_pool(defaults))
    assert (pool.image, pool.idle_seconds, pool.as_written()["env"]) == (
        "a:1",
        300,
        [{"name": "A"}, {"name": "B"}],
    )
    assert (pool.infer.gpus, pool.infer.resources.as_written()) == (1, {"limits": {}})


@pytest.mark.parametrize(("own", "bounds"), [({"minReplicas": 6}, (6, 6)), ({"maxReplicas": 1}, (1, 1))])
def test_a_default_bound_gives_way_to_the_resource(own, bounds):
    defaults = parse_pool({"preprocess": {"minReplicas": 2, "maxReplicas": 4}})
    stage = parse_pool({"preprocess": own}).with_defaults(defaults).preprocess
    assert (stage.min_replicas, stage.max_replicas) == bounds


def mounting(*paths, name="own"):
    mounts = [{"name": name, "mountPath": path} for path in paths]
    return {"volumes": [{"name": "own", "emptyDir": {}}], "volumeMounts": mounts}


@pytest.mark.parametrize(
    ("pool", "message"),
    [
        ({"volumes": [{"name": "cache"}]}, "spec.volumes: Batchyard has its own volume named 'cache'"),
        ({"volumes": [{"name": "source-0123456789ab"}]}, "Batchyard has its own volume"),
        ({"volumes": [{"name": "a"}, {"name": "a"}]}, "two volumes are named 'a'"),
        (mounting("/a") | {"volumes": [{"emptyDir": {}}]}, "each volume needs a name"),
        ({"volumes": [{"name": "A.b"}]}, "each volume needs a name"),
        (mounting("/a", name="tmp"), "spec.volumeMounts: there is no volume named 'tmp'"),
        ({"volumeMounts": [{"name": "a", "mountPath": "/a"}]}, "there is no volume named 'a'"),
        (mounting(None), "each mount needs a name and a mountPath"),
        (mounting("/a", "/a/"), "two volumes are mounted at /a"),
        (mounting("/dev/shm"), "Batchyard uses /dev/shm for tensors"),
        (mounting("//cache/"), "Batchyard uses /cache for downloads"),
        (mounting("a/../tmp"), "Batchyard uses /tmp"),
        (mounting("/claims/models"), "Batchyard uses /claims for pvc://"),
        (mounting("/opt"), "Batchyard uses /opt/batchyard"),
        ({"infer": {"affinity": {"nodeAfinity": {}}}}, "spec.infer.affinity: 'nodeAfinity' must be"),
        ({"infer": {"affinity": {"podAffinity": []}}}, "'podAffinity' must be a mapping"),
    ],
)
def test_volumes_and_affinities_that_would_break_a_pod_are_refused(pool, message):
    with pytest.raises(SetupError, match=message):
        parse_model_pool("shared", pool)


def test_a_volume_may_go_beside_ours_or_into_the_home_folder():
    paths = ["/cache/.aws", "/tmp/scratch", "/cache2", "/opt/words"]
    assert [each["mountPath"] for each in parse_pool(mounting(*paths)).volume_mounts] == paths
