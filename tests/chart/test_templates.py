"""The chart's values give the right objects when helm renders them."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from batchyard.settings import Settings
from batchyard_operator.kube.objects import WATCHED
from tests.operator.fakes import make_settings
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
    newer += ("logFormat", "monitoring", "tracing", "podSecurityContext")
    redis = {"existingSecret": "kept"}
    older = render_all(
        **dict.fromkeys(newer),
        gateway=dict.fromkeys(
            ("drainSeconds", "disruptionBudget", "autoscaling", "podAnnotations", "keepAliveSeconds")
        ),
        operator=dict.fromkeys(("replicas", "podAnnotations")),
        service={"annotations": None},
        redis=redis | {"external": None, "standby": None},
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
    rule, _probes = objects["NetworkPolicy", "batchyard-gateway"]["spec"]["ingress"]
    test, named = rule["from"]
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
        ({"gateway": {"autoscaling": {"enabled": True, "minReplicas": 11}}}, "must not exceed maxReplicas"),
        (
            {"gateway": {"autoscaling": {"enabled": True}, "resources": {"requests": {"cpu": None}}}},
            "needs gateway.resources.requests.cpu",
        ),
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
    for name in ("gateway", "operator", "pools", "redis"):
        assert (19731 in open_ports(objects, name, {"namespaceSelector": {}})) == (name != "redis")


def open_ports(objects, policy, peer):
    """Return the ports that a policy's rules open to a peer. None stands for every port."""
    rules = objects["NetworkPolicy", f"batchyard-{policy}"]["spec"]["ingress"]
    return {port.get("port") for rule in rules if peer in rule["from"] for port in rule.get("ports", [{}])}


def test_a_meshs_tunnels_are_open_to_the_same_peers_but_give_scrapers_no_way_to_the_models():
    caller, scraper = {"podSelector": {"matchLabels": {"a": "b"}}}, {"namespaceSelector": {}}
    objects = render_all(monitoring=MONITORING, networkPolicy={"gatewayFrom": [caller]})
    pools = {"podSelector": {"matchLabels": {"app.kubernetes.io/managed-by": "batchyard-operator"}}}
    assert open_ports(objects, "redis", pools) == {6379, 4143, 15008}
    assert open_ports(objects, "gateway", caller) == {8000, 4143, 15008}
    assert open_ports(objects, "pools", scraper) == {19731, 4143, 15008}
    assert open_ports(objects, "gateway", scraper) == {19731}
    for name in ("gateway", "operator", "pools", "redis"):
        assert open_ports(objects, name, {"ipBlock": {"cidr": "169.254.7.127/32"}}) == {None}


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


def variables(pod):
    return {each["name"]: each.get("value") for each in pod["containers"][0]["env"]}


def security_contexts(**values):
    """Return the security context that the pools are given, and those of the chart's own pods."""
    pods = pod_specs(**values)
    pools = json.loads(variables(pods["batchyard-operator"])["BATCHYARD_POD_SECURITY_CONTEXT"])
    return pools, [each["securityContext"] for each in pods.values()]


RESTRICTED = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
IDS = ("runAsUser", "runAsGroup", "fsGroup")


def test_by_default_only_the_pools_get_an_fs_group():
    pools, others = security_contexts()
    assert pools == make_settings().pod_security_context
    assert others == [RESTRICTED | {"runAsUser": 10001, "runAsGroup": 10001}] * 4


@pytest.mark.parametrize("id", [1000680000, 0, None])
def test_one_value_sets_the_ids_of_every_pod_or_leaves_them_to_openshift(id):
    given = dict.fromkeys(IDS, id)
    expected = RESTRICTED | {"fsGroupChangePolicy": "OnRootMismatch"} | ({} if id is None else given)
    assert security_contexts(podSecurityContext=given) == (expected, [expected] * 4)


def test_one_id_that_is_set_over_the_values_of_an_older_release_leaves_the_others_as_they_were():
    pools, _ = security_contexts(
        gateway={"autoscaling": None, "keepAliveSeconds": 620},
        podSecurityContext=dict.fromkeys(IDS) | {"fsGroup": 7},
    )
    assert [pools[each] for each in IDS] == [10001, 10001, 7]


def test_annotations_are_added_to_the_one_that_lets_the_cluster_autoscaler_move_a_pod():
    objects = render_all(
        service={"annotations": {"for": "service"}},
        **{name: {"podAnnotations": {"for": name}} for name in ("gateway", "operator")},
    )
    assert objects["Service", "batchyard"]["metadata"]["annotations"] == {"for": "service"}
    for name in ("gateway", "operator"):
        pod = objects["Deployment", f"batchyard-{name}"]["spec"]["template"]
        empty_dirs = sorted(each["name"] for each in pod["spec"]["volumes"] if "emptyDir" in each)
        assert pod["metadata"]["annotations"] == {
            "for": name,
            "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes": ",".join(empty_dirs),
        }


def test_an_autoscaler_takes_over_the_gateways_replicas_and_keeps_their_budget():
    autoscaling = {"enabled": True, "minReplicas": 1, "maxReplicas": 7, "targetCPUUtilizationPercentage": 50}
    objects = render_all(gateway={"replicas": 1, "autoscaling": autoscaling})
    added = objects.keys() - render_all(gateway={"replicas": 1}).keys()
    assert {kind for kind, _ in added} == {"HorizontalPodAutoscaler", "PodDisruptionBudget"}
    spec = objects["HorizontalPodAutoscaler", "batchyard-gateway"]["spec"]
    scaled = objects[spec["scaleTargetRef"]["kind"], spec["scaleTargetRef"]["name"]]["spec"]
    metric = spec["metrics"][0]["containerResource"]
    assert "replicas" not in scaled
    assert metric["container"] == scaled["template"]["spec"]["containers"][0]["name"]
    assert (spec["minReplicas"], spec["maxReplicas"], metric["target"]["averageUtilization"]) == (1, 7, 50)


def test_the_gateway_is_told_how_long_to_keep_connections():
    assert gateway(keepAliveSeconds=620)[0]["BATCHYARD_KEEP_ALIVE_SECONDS"] == "620"


@pytest.mark.parametrize(
    "grpc", [{}, None, {"enabled": True, "connectionSeconds": 60}], ids=["default", "older", "on"]
)
def test_grpc_reaches_the_gateway_only_when_it_is_enabled(grpc):
    objects = render_all(gateway={"grpc": grpc}, networkPolicy={"gatewayFrom": [{"podSelector": {}}]})
    pod = objects["Deployment", "batchyard-gateway"]["spec"]["template"]["spec"]
    found = (
        {name: value for name, value in variables(pod).items() if "GRPC" in name},
        [each["containerPort"] for each in pod["containers"][0]["ports"] if each["name"] == "grpc"],
        objects["Service", "batchyard"]["spec"]["ports"][1:],
        {"port": 8001} in objects["NetworkPolicy", "batchyard-gateway"]["spec"]["ingress"][0]["ports"],
    )
    env = {"BATCHYARD_GRPC_PORT": "8001", "BATCHYARD_GRPC_CONNECTION_SECONDS": "60"}
    port = {"name": "grpc", "port": 8001, "targetPort": "grpc", "appProtocol": "kubernetes.io/h2c"}
    assert found == ((env, [8001], [port], True) if grpc else ({}, [], [], False))


def test_the_gateways_stay_in_their_service_through_a_failover_of_redis():
    probe = pod_specs()["batchyard-gateway"]["containers"][0]["readinessProbe"]
    assert probe["periodSeconds"] * (probe["failureThreshold"] - 1) >= 120


def test_the_gateway_and_the_operator_listen_on_both_families(monkeypatch):
    pods = pod_specs()
    for name in ("batchyard-gateway", "batchyard-operator"):
        with monkeypatch.context() as patch:
            for key, value in variables(pods[name]).items():
                patch.setenv(key, value or "")
            assert Settings().host == "::"


def test_redis_is_named_with_its_registry_as_cri_o_demands():
    assert "." in pod_specs()["batchyard-redis"]["containers"][0]["image"].partition("/")[0].partition(":")[0]
