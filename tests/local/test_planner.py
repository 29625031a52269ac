"""Tests how documents become pools, obstacles and processes."""

import base64

import pytest

from batchyard.local import process_specs
from batchyard.settings import Settings
from tests.local.declared import config_map, model, plan, secret
from tests.stacks import model_pool


def obstacles(planned):
    return {each.name: each.obstacle for each in planned.models}


def key_of(kind, name, key, **more):
    return {"valueFrom": {f"{kind}KeyRef": {"name": name, "key": key, **more}}}


def test_a_pool_runs_min_replicas_of_each_stage_with_its_limits_however_many_models_it_has(tmp_path):
    pool = model_pool(infer={"minReplicas": 2}, cache={"maxModels": 4}, sharedMemory={"size": "1Mi"})
    planned = plan(model("a", pool="shared"), model("b", pool="shared"), pool)
    running = process_specs.stages(planned.pools, Settings(), tmp_path)
    assert [*running] == ["shared-preprocess-0", "shared-infer-0", "shared-infer-1", "shared-postprocess-0"]
    assert running["shared-infer-1"].env["BATCHYARD_MAX_MODELS"] == "4"
    assert "BATCHYARD_MAX_MODELS" not in running["shared-preprocess-0"].env
    assert {each.env["BATCHYARD_SHM_SIZE"] for each in running.values()} == {str(2**20)}
    assert running == process_specs.stages(plan(pool).pools, Settings(), tmp_path)


def test_a_pool_that_would_sleep_on_a_cluster_runs_one_of_each_stage(tmp_path):
    pool = model_pool(autoscaling="external", infer={"minReplicas": 0}, postprocess={"minReplicas": 0})
    running = process_specs.stages(plan(pool).pools, Settings(), tmp_path)
    assert [*running] == ["shared-preprocess-0", "shared-infer-0", "shared-postprocess-0"]


def test_onnx_in_a_pool_with_a_gpu_is_refused_as_the_operator_refuses_it():
    found = obstacles(plan(model("a", pool="shared", engine="onnx"), model_pool(infer={"gpus": 1})))
    assert "the onnx engine runs float32 on a CPU" in found["a"]


def test_a_missing_pool_or_config_map_is_the_obstacle_of_its_models_alone():
    found = obstacles(plan(model("a", pool="gone"), model("b", source="configmap://code"), model("c")))
    assert found["a"].startswith("there is no ModelPool 'gone'")
    assert found["b"].startswith("there is no ConfigMap 'code'")
    assert found["c"] is None


def test_a_model_cannot_have_a_pool_of_its_own_under_an_older_pools_name():
    planned = plan(model_pool("x"), model("x"), model("a", pool="x"))
    assert planned.pools["x"].shared
    assert "the older ModelPool 'x'" in obstacles(planned)["x"]
    assert obstacles(planned)["a"] is None


def test_a_pool_cannot_take_the_name_of_an_older_models_own():
    planned = plan(model("x"), model_pool("x"), model("a", pool="x"))
    assert planned.errors == [
        "the ModelPool x is not run: the older model of that name has a pool of its own"
    ]
    assert obstacles(planned)["x"] is None
    assert "belongs to the model of that name" in obstacles(planned)["a"]


def test_a_pool_keeps_its_name_when_an_older_model_comes_to_want_it():
    before = plan(model("x", pool="x"), model_pool("x"))
    assert obstacles(before) == {"x": None}
    assert plan(model("x"), model_pool("x"), previous=before).pools["x"].shared


def test_of_two_pools_with_one_name_the_older_runs():
    planned = plan(model_pool(cache={"maxModels": 1}), model_pool(cache={"maxModels": 2}))
    assert planned.pools["shared"].spec.cache.max_models == 1
    assert planned.errors == ["a.yaml: shared is not run: another ModelPool has that name"]


def test_a_config_map_resolves_to_a_hash_of_its_files():
    def resolved(text):
        code = config_map("code", data={"m.py": text}, binaryData={"w.bin": "AAH/\n"})
        planned = plan(code, model("a", source="configmap://code"), model("b", source="configmap://code"))
        (source,) = {each.source for each in planned.models}
        assert planned.files == {source: {"m.py": text.encode(), "w.bin": b"\x00\x01\xff"}}
        return source

    assert resolved("one") == resolved("one") != resolved("two")


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"data": ["a"]}, "data must be a mapping"),
        ({"data": {"port": 80}}, "data.port must be text"),
        ({"data": {"../up.py": ""}}, "each key of data must be"),
        ({"binaryData": {"w": "not base64!"}}, "binaryData.w must be base64"),
    ],
)
def test_an_odd_config_map_troubles_only_a_model_that_uses_it(sections, cause):
    nameless = {"apiVersion": "v1", "kind": "Secret", "data": 3}
    planned = plan(config_map("odd", **sections), nameless, model("a"), model("b", source="configmap://odd"))
    assert (obstacles(planned)["a"], planned.errors) == (None, [])
    assert obstacles(planned)["b"].startswith(f"the ConfigMap 'odd' cannot be used: {cause}")


def test_variables_come_from_the_secrets_and_config_maps_that_are_declared():
    pool = model_pool(
        envFrom=[{"configMapRef": {"name": "all"}}, {"secretRef": {"name": "hub"}, "prefix": "HF_"}],
        env=[
            {"name": "REGION", "value": "north"},
            {"name": "KEY", **key_of("secret", "hub", "TOKEN")},
            {"name": "LEVEL", **key_of("configMap", "all", "SIZE")},
            {"name": "ELSEWHERE", **key_of("secret", "absent", "TOKEN")},
            {"name": "SPARE", **key_of("secret", "hub", "absent", optional=True)},
            {"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
        ],
    )
    hub = secret("hub", data={"TOKEN": base64.b64encode(b"t0ken").decode()}, stringData={"USER": "me"})
    planned = plan(pool, hub, config_map("all", data={"REGION": "south", "SIZE": "3"}))
    assert planned.pools["shared"].env == {
        **{"REGION": "north", "SIZE": "3", "LEVEL": "3"},
        **{"HF_TOKEN": "t0ken", "HF_USER": "me", "KEY": "t0ken"},
    }
    assert planned.errors == []


def test_a_variable_that_cannot_be_set_is_reported_without_its_value():
    pool = model_pool(
        envFrom=[{"secretRef": {"name": "unfit"}}],
        env=[{"name": "A", **key_of("secret", "odd", "k")}, {"name": "B", **key_of("secret", "unfit", "k")}],
    )
    unfit = secret("unfit", stringData={"NUL": "hunter2\0", "LONG": "hunter2" * 20_000})
    planned = plan(pool, unfit, secret("odd", data={"k": "hunter2!"}))
    assert planned.pools["shared"].env == {}
    assert [error.split()[1] for error in planned.errors] == ["A", "B", "LONG", "NUL"]
    assert "hunter2" not in repr(planned)
