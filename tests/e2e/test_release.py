"""The life of a Helm release. Each test leaves one that works."""

import json

import pytest

from tests.e2e import cluster


def test_redis_refuses_a_client_without_the_password():
    ping = ("env", "-u", "REDISCLI_AUTH", "redis-cli", "ping")
    assert "NOAUTH" in cluster.kubectl("exec", "deployment/batchyard-redis", "--", *ping)


def test_an_upgrade_keeps_the_password_and_the_volume(values):
    before = cluster.get("secret", "batchyard-redis")["data"]
    cluster.install_chart(values, "upgrade")
    assert cluster.get("secret", "batchyard-redis")["data"] == before
    assert cluster.get("persistentvolumeclaim", "batchyard-shm")["status"]["phase"] == "Bound"


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"poolDefaults": {"idleSecs": 5}}, "idleSecs"),
        ({"service": {"type": "ClusterIP", "nodePort": 30080}}, "service.nodePort needs service.type"),
    ],
    ids=["misspelt", "ignored"],
)
def test_a_value_that_would_do_nothing_is_refused(values, wrong, message):
    with pytest.raises(cluster.CommandFailed, match=message):
        cluster.install_chart(values | wrong, "upgrade")


def test_with_old_crds_models_are_served_and_the_log_names_the_remedy(apply, gateway, request):
    def upgrade_crds():
        crds = str(cluster.REPOSITORY / "charts/batchyard/crds")
        cluster.kubectl("apply", "--server-side", "--force-conflicts", "-f", crds)

    request.addfinalizer(upgrade_crds)
    field = "/spec/versions/0/schema/openAPIV3Schema/properties/status/properties/serving"
    with cluster.operator_stopped():
        cluster.kubectl("delete", "crd", "modelpools.batchyard.dev")
        patch = json.dumps([{"op": "remove", "path": field}])
        cluster.kubectl("patch", "crd", "inferencemodels.batchyard.dev", "--type=json", "--patch", patch)
    apply("early", cluster.slow_model())
    cluster.wait_for("early", "Ready")
    assert cluster.answer(gateway.post("/models/early", json={"inputs": 2}))["y"] == 4
    log = cluster.kubectl("logs", "deployment/batchyard-operator")
    assert log.count("Run: kubectl apply --server-side --force-conflicts -f charts/batchyard/crds/") == 2


def test_a_model_is_served_again_after_uninstall_and_install(apply, gateway, values):
    apply("kept", cluster.slow_model())
    cluster.wait_for("kept", "Ready")
    cluster.helm("uninstall", "batchyard")

    with pytest.raises(cluster.CommandFailed, match="still hold the shared-memory claim") as refusal:
        cluster.install_chart(values)
    _, _, remedy = str(refusal.value).partition(": kubectl ")
    cluster.kubectl(*remedy.splitlines()[0].split())
    cluster.kubectl(
        "wait", "--for=delete", f"persistentvolume/batchyard-shm-{cluster.NAMESPACE}", "--timeout=1m"
    )

    cluster.install_chart(values)
    cluster.until("the pool is back", lambda: len(cluster.pods("kept")) == 3)
    cluster.wait_for("kept", "Ready")
    assert cluster.answer(gateway.post("/models/kept", json={"inputs": 2}))["y"] == 4
