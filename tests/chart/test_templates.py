"""The chart's values give the right objects when helm renders them."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from batchyard_operator.kube.objects import WATCHED
from tests.programs import HELM, needs_helm

REPOSITORY = Path(__file__).parents[2]

pytestmark = needs_helm


def helm_template(values):
    command = [HELM, "template", REPOSITORY / "charts/batchyard", "--kube-version=1.34.0", "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def render_all(**values):
    done = helm_template(values)
    assert done.returncode == 0, done.stderr
    return {
        (each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(done.stdout) if each
    }


def render(kind, name, **values):
    return render_all(**values)[kind, name]


def pod_specs(**values):
    objects = render_all(**values)
    return {
        name: (each["spec"].get("template") or each)["spec"]
        for (kind, name), each in objects.items()
        if kind in ("Deployment", "Pod")
    }


def gateway(**values):
    """Return the gateway's variables by name, and its mounts with their volumes by path."""
    pod = render("Deployment", "batchyard-gateway", gateway=values)["spec"]["template"]["spec"]
    (container,) = pod["containers"]
    volumes = {each["name"]: each for each in pod["volumes"]}
    return (
        {each["name"]: each.get("value") for each in container["env"]},
        {each["mountPath"]: each | volumes[each["name"]] for each in container["volumeMounts"]},
    )


def test_the_gateway_gets_its_secret_as_a_folder_that_it_can_read_and_that_follows_edits():
    env, mounts = gateway(apiKeysSecret="all.keys")
    mount = mounts[env["BATCHYARD_API_KEYS_FILE"]]
    assert mount["secret"] == {"secretName": "all.keys", "optional": True, "defaultMode": 0o444}
    assert "subPath" not in mount


@pytest.mark.parametrize("values", [{}, {"apiKeysSecret": None, "env": None}], ids=["default", "older"])
def test_without_a_secret_the_gateway_asks_for_no_key(values):
    env, mounts = gateway(**values)
    assert "BATCHYARD_API_KEYS_FILE" not in env and mounts.keys() == {"/tmp", "/cache"}


def test_the_gateway_has_variables_of_its_own():
    env, _ = gateway(env=[{"name": "BATCHYARD_REPLAY", "value": "false"}])
    assert env["BATCHYARD_REPLAY"] == "false"


def test_no_variable_that_the_chart_sets_can_be_given_again():
    for name in gateway(apiKeysSecret="keys")[0]:
        done = helm_template({"gateway": {"apiKeysSecret": "keys", "env": [{"name": name, "value": "x"}]}})
        assert f"gateway.env: {name} is set by the chart" in done.stderr


def test_the_operator_may_watch_what_it_watches_and_only_get_secrets():
    rules = render("Role", "batchyard-operator")["rules"]
    verbs = {resource: rule["verbs"] for rule in rules for resource in rule["resources"]}
    assert verbs["secrets"] == ["get"]
    assert not {"create", "delete"} & set(verbs["pods"])
    assert {name for name in verbs if "watch" in verbs[name]} == {kind.plural for kind in WATCHED}


def test_every_pod_is_bounded_locked_down_and_placed_as_asked():
    placed = {
        "imagePullSecrets": [{"name": "login"}],
        "nodeSelector": {"a": "b"},
        "priorityClassName": "high",
    }
    pods = pod_specs(**placed, tolerations=[{"key": "node.kubernetes.io/not-ready", "operator": "Exists"}])
    assert len(pods) == 4 and "batchyard-uninstall" not in pods, "kubectl would run it at once"
    for spec in pods.values():
        (container,) = spec["containers"]
        assert {key: spec[key] for key in placed} == placed
        assert [each.get("tolerationSeconds") for each in spec["tolerations"]] == [None, 10]
        assert container["resources"]["requests"] and container["resources"]["limits"]["memory"]
        assert container["securityContext"]["readOnlyRootFilesystem"]


@pytest.mark.parametrize(
    "values",
    [
        {"resources": {"requests": {"memory": "4Gi"}}},
        {"env": [{"name": "BATCHYARD_MAX_QUEUED_BYTES", "value": "3GiB"}]},
    ],
)
def test_the_gateways_default_limit_gives_way_to_larger_needs(values):
    assert "limits" not in pod_specs(gateway=values)["batchyard-gateway"]["containers"][0]["resources"]


def test_values_kept_from_an_older_release_give_the_same_objects():
    newer = ("imagePullSecrets", "sharedMemory", "networkPolicy", "ingress", "nodeSelector", "tolerations")
    newer += ("logFormat", "monitoring", "tracing")
    redis = {"existingSecret": "kept"}
    older = render_all(
        **dict.fromkeys(newer),
        gateway={"drainSeconds": None, "disruptionBudget": None},
        redis=redis | {"external": None},
    )
    assert older == render_all(redis=redis)


@pytest.mark.parametrize(
    ("values", "gone"),
    [
        ({"sharedMemory": {"enabled": False}}, {"PersistentVolume", "PersistentVolumeClaim"}),
        ({"networkPolicy": {"enabled": False}}, {"NetworkPolicy"}),
        ({"gateway": {"replicas": 1}}, {"PodDisruptionBudget"}),
        ({"gateway": {"disruptionBudget": False}}, {"PodDisruptionBudget"}),
        ({"redis": {"external": {"url": "redis://outside"}}}, {"Secret"}),
    ],
)
def test_what_is_turned_off_is_not_made(values, gone):
    assert {kind for kind, _ in render_all()} - {kind for kind, _ in render_all(**values)} == gone


def test_only_the_named_peers_and_the_test_reach_the_gateway():
    peer = {"namespaceSelector": {"matchLabels": {"team": "a"}}}
    objects = render_all(networkPolicy={"gatewayFrom": [peer]})
    ((test, named),) = (
        rule["from"] for rule in objects["NetworkPolicy", "batchyard-gateway"]["spec"]["ingress"]
    )
    assert named == peer
    assert (
        test["podSelector"]["matchLabels"].items()
        <= objects["Pod", "batchyard-test"]["metadata"]["labels"].items()
    )


@pytest.mark.parametrize(
    ("values", "message"),
    [
        (
            {"redis": {"external": {"url": "rediss://user:secret@outside"}}},
            "put that in redis.existingSecret",
        ),
        ({"redis": {"external": {"url": "redis://outside?password=a"}}}, "put that in redis.existingSecret"),
        ({"redis": {"external": {"url": "redis://outside", "tlsSecret": "a"}}}, "starts with rediss://"),
        ({"redis": {"external": {"url": "outside:6379"}}}, "/redis/external/url"),
        ({"ingress": {"enabled": True, "tlsSecret": "a"}}, "needs ingress.host"),
        ({"networkPolicy": {"enabled": False, "gatewayFrom": [{}]}}, "needs networkPolicy.enabled"),
    ],
)
def test_values_that_would_mislead_are_refused(values, message):
    assert message in helm_template(values).stderr


MONITORING = {"podMonitor": True, "alerts": True, "dashboard": True, "labels": {"release": "prometheus"}}


def test_monitoring_is_made_only_when_asked_for_and_with_the_given_labels():
    objects = render_all(monitoring=MONITORING)
    added = objects.keys() - render_all().keys()
    assert {kind for kind, _ in added} == {"PodMonitor", "PrometheusRule", "ConfigMap"}
    assert all(objects[each]["metadata"]["labels"]["release"] == "prometheus" for each in added)
    assert json.loads(objects["ConfigMap", "batchyard-dashboard"]["data"]["batchyard.json"])["panels"]
    (group,) = objects["PrometheusRule", "batchyard"]["spec"]["groups"]
    selectors = re.findall(r"batchyard_\w+(.{0,20})", " ".join(rule["expr"] for rule in group["rules"]))
    assert set(selectors) == {'{namespace="default"'}


def test_prometheus_finds_each_pods_port_and_is_let_in():
    objects = render_all(monitoring=MONITORING, networkPolicy={"gatewayFrom": [{"podSelector": {}}]})
    monitor = objects["PodMonitor", "batchyard"]["spec"]
    for name in ("gateway", "operator"):
        pod = objects["Deployment", f"batchyard-{name}"]["spec"]["template"]
        assert monitor["selector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
        port = {"name": monitor["podMetricsEndpoints"][0]["port"], "containerPort": 19731}
        assert port in pod["spec"]["containers"][0]["ports"]
    rule = {"ports": [{"port": 19731}], "from": [{"namespaceSelector": {}}]}
    for name in ("gateway", "operator", "pools", "redis"):
        assert (rule in objects["NetworkPolicy", f"batchyard-{name}"]["spec"]["ingress"]) == (name != "redis")


@pytest.mark.parametrize(("ratio", "text"), [(0, "0"), (0.25, "0.25"), ("0.25", "0.25"), (None, "1")])
def test_one_value_turns_traces_on_in_the_gateway_and_the_pools(ratio, text):
    pods = pod_specs(tracing={"endpoint": "http://collector:4318", "sampleRatio": ratio})
    env = {name: pods[f"batchyard-{name}"]["containers"][0]["env"] for name in ("gateway", "operator")}
    (pools,) = (
        json.loads(each["value"]) for each in env["operator"] if each["name"].endswith("POOL_DEFAULTS")
    )
    for variables in (env["gateway"], pools["env"]):
        assert {"name": "OTEL_EXPORTER_OTLP_ENDPOINT", "value": "http://collector:4318"} in variables
        assert {"name": "OTEL_TRACES_SAMPLER_ARG", "value": text} in variables
