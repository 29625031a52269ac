"""Tests rollouts, upgrades and drains of a running system. Requests flow throughout, and none may fail."""

import pytest

from tests.e2e import cluster
from tests.e2e.traffic import traced

DEPLOYMENTS = [f"steady-{stage}" for stage in cluster.STAGES]


@pytest.fixture(scope="module")
def steady():
    with cluster.served("steady", cluster.traced_model()):
        yield


@pytest.fixture
def flowing(steady, gateway, request, record_property):
    """Return a function that runs a change under traffic."""

    def run(change, callers=4):
        with traced(gateway, "steady", callers) as flow:
            change()
        record_property(request.node.name.removeprefix("test_").replace("_", " "), str(flow))

    return run


def pods(component):
    listed = cluster.get("pods", f"--selector=app.kubernetes.io/component={component}")["items"]
    return {pod["metadata"]["name"]: pod["spec"].get("nodeName") for pod in listed}


def replacing(components, change):
    """Wrap a change so that it returns only when these components have none of their old pods."""

    def run():
        old = {each: pods(each).keys() for each in components}
        assert all(old.values())
        change()
        for each in components:
            cluster.until(
                f"{each} is replaced", lambda each=each: (new := pods(each)) and not old[each] & new.keys()
            )

    return run


@pytest.mark.parametrize("stage", cluster.STAGES)
def test_a_rollout(flowing, stage):
    edit = {stage: {"resources": {"requests": {"cpu": "60m"}}}}
    flowing(replacing([stage], lambda: cluster.edit_pool("steady", **edit)))


def test_a_rollout_of_the_gateways(flowing):
    assert len(pods("gateway")) == 2
    flowing(
        replacing(["gateway"], lambda: cluster.kubectl("rollout", "restart", "deployment/batchyard-gateway"))
    )


def test_deleting_the_operator(flowing):
    def delete():
        cluster.kubectl("delete", "pods", "--selector=app.kubernetes.io/component=operator")
        cluster.roll_out("batchyard-operator")

    flowing(replacing(["operator"], delete))


def test_an_upgrade_of_every_pod(flowing, values):
    # The shared values keep this change, or the next upgrade would replace the pods again.
    values["env"].append({"name": "RELEASE", "value": "2"})
    values["gateway"] |= {"drainSeconds": 140}
    values["redis"] = {"maxMemory": "900mb"}
    everything = ["gateway", "operator", "redis", *cluster.STAGES]
    flowing(replacing(everything, lambda: cluster.install_chart(values, "upgrade")))


def on_both_nodes():
    cluster.edit_pool("steady", infer={"minReplicas": 2})
    cluster.wait_until_on_every_node("steady")


def test_a_scale_down(flowing):
    def losses():
        return sum(cluster.logs(pod).count("of the items under way") for pod in pods("gateway"))

    def scale_down():
        cluster.edit_pool("steady", idleSeconds=0, infer={"minReplicas": 1})
        cluster.until("three pods are left", lambda: len(cluster.pods("steady")) == 3)

    on_both_nodes()
    before = losses()
    flowing(scale_down, callers=16)
    assert losses() == before, "they drained, and did not leave their items to be run again"


def test_a_drain_of_the_node_with_redis(flowing):
    on_both_nodes()
    (node,) = pods("redis").values()

    def drain():
        with cluster.cordoned(node):
            cluster.kubectl("drain", node, "--ignore-daemonsets", "--delete-emptydir-data", "--timeout=2m")
            cluster.roll_out(*DEPLOYMENTS, "batchyard-gateway", "batchyard-operator")

    assert set(cluster.kubectl("get", "pdb", "-ojsonpath={.items[*].metadata.name}").split()) == {
        "batchyard-gateway",
        "steady-infer",
    }
    flowing(drain)
    assert all(node not in nodes for nodes in cluster.nodes_of("steady"))
