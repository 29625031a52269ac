"""Tests that the operator follows load, edits and deletion, and says why when it cannot."""

import pytest

from tests.e2e import cluster


def test_a_backlog_adds_a_worker_and_idleness_removes_it(apply, gateway):
    apply("busy", cluster.slow_model(idleSeconds=5, preprocess={"maxReplicas": 2, "targetRequests": 8}))
    cluster.wait_for("busy", "Ready")
    assert len(cluster.pods("busy", "preprocess")) == 1

    def workers_of_a_backlog():
        body = {"inputs": list(range(100)), "parameters": {"seconds": 0.1}}
        answers = cluster.answer(gateway.post("/models/busy", json=body))
        assert [each["y"] for each in answers] == [2 * number for number in range(100)]
        return {each["worker"] for each in answers}

    cluster.until("two workers share a backlog", lambda: len(workers_of_a_backlog()) == 2)
    assert len(cluster.pods("busy", "postprocess")) == 1

    cluster.until("one worker is left", lambda: len(cluster.pods("busy", "preprocess")) == 1)
    assert cluster.answer(gateway.post("/models/busy", json={"inputs": 4}))["y"] == 8


def test_an_edit_is_followed(apply, gateway):
    def scaled():
        return cluster.answer(gateway.post("/models/edited", json={"inputs": 1}))["y"]

    apply("edited", cluster.slow_model(factor=2))
    cluster.wait_for("edited", "Ready")
    assert scaled() == 2

    apply("edited", cluster.slow_model(factor=3, postprocess={"minReplicas": 2}))
    cluster.kubectl("wait", "--for=jsonpath={.status.observedGeneration}=2", "inferencemodel/edited")
    cluster.wait_for("edited", "Ready")
    cluster.until("the new factor is used", lambda: scaled() == 3, seconds=10)
    assert cluster.get("deployment", "edited-postprocess")["spec"]["replicas"] == 2


def test_deleting_a_model_removes_its_pods_and_its_route(apply, gateway):
    apply("doomed", cluster.slow_model())
    cluster.wait_for("doomed", "Ready")
    assert len(cluster.pods("doomed")) == 3

    cluster.delete_model("doomed")
    cluster.until("the pods are gone", lambda: not cluster.pods("doomed"))
    assert gateway.post("/models/doomed", json={"inputs": 1}).status_code == 404


@pytest.mark.parametrize(
    ("name", "source", "cause"),
    [
        ("no-folder", "pvc://models/absent", "pvc://models/absent does not exist"),
        ("no-repository", "hf://microsoft/absent", "hf://microsoft/absent was not found"),
    ],
    ids=["claim", "hub"],
)
def test_a_missing_checkpoint_stalls_with_its_cause(apply, gateway, name, source, cause):
    apply(name, {"source": source})
    assert cause in cluster.wait_for(name, "Stalled")["message"]
    assert cluster.conditions(name)["Ready"]["status"] == "False"

    response = gateway.post(f"/models/{name}", json={"inputs": "hello"})
    assert response.status_code == 503
    assert cause in response.json()["error"]
