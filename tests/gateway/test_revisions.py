"""Every answer names its revision, and `/models`, `/status` and `/metrics` show each model's rollout."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import redis
from msgspec.structs import replace

from batchyard.broker.control_client import ControlClient
from batchyard.messages import RolloutPhase
from batchyard.registry.keys import digest
from tests.gateway.harness import echo, running_gateway
from tests.gateway.protocols import PROTOCOLS
from tests.gateway.test_protocols import KINDS, ROUTES, post
from tests.monitoring.candidates import CAUSE, add_evidence, rejected, with_candidate
from tests.monitoring.prometheus import total
from tests.servers import eventually, running_redis
from tests.stacks import probe, refusal, served

HEADER = "batchyard-revision"


@pytest.fixture
def publish(backend, gateway):
    def publish(*models):
        backend.publish(*models)
        gateway.get("/models")  # This makes the gateway read the registry.

    yield publish
    backend.publish()


def test_every_route_that_runs_a_model_names_the_revision(gateway, publish):
    models = {
        kind: echo(
            f"open-{kind}", {"answer": answer}, task=task, embeds=("text", "image"), parameters_id="abc"
        )
        for kind, (answer, task) in KINDS.items()
    }
    publish(*models.values())
    responses = {route: post(gateway, route, "open") for route in ROUTES} | {
        "/models/{}": gateway.ask(["a", "b"], "open-vectors"),
        "/embed-text": gateway.post("/embed-text?text=a&model=open-vectors"),
        "/embed-image": gateway.post("/embed-image?model=open-vectors", content=b"a"),
    }
    for route, response in responses.items():
        model = models["scores" if "rerank" in route else "vectors"]
        assert (response.status_code, response.headers[HEADER]) == (200, f"{model.revision.id}-abc"), route
    assert gateway.ask("a", "open-vectors", stream=True).headers[HEADER] == models["vectors"].revision_name
    assert gateway.info("open-vectors")["revision"] == models["vectors"].revision_name

    documented = {
        path.replace("{name}", "{}")
        for path, operations in gateway.get("/openapi.json").json()["paths"].items()
        for operation in operations.values()
        if "Batchyard-Revision" in operation["responses"]["200"]["headers"]
    }
    # test_every_protocol.py checks the header on the routes of its table.
    in_table = {each.path.replace("{name}", "{}") for each in PROTOCOLS if each.path.startswith("/")}
    assert documented == responses.keys() | in_table


def test_an_error_names_a_revision_only_if_the_request_was_sent_to_one(gateway, publish):
    publish(model := served(probe(pool="shared")))
    for inputs, status in (({"infer": "raise"}, 500), ({"preprocess": "refuse"}, 422)):
        response = gateway.ask(inputs)
        assert (response.status_code, response.headers[HEADER]) == (status, model.revision.id)
    eventually(lambda: f"] revision {model.revision.id}: probe: 500 model_error" in gateway.log())
    for response in (
        gateway.ask(1, "unknown"),
        gateway.post("/models/probe", json={}),
        gateway.get("/models"),
    ):
        assert HEADER not in response.headers


def test_a_request_that_moves_at_a_cutover_names_the_revision_that_answered(gateway, publish):
    """The old revision cannot load, so the request that was sent to it waits for the update."""
    new = echo("moved", {"answer": "new"})
    publish(served(probe("moved", {"load": "raise"}, pool="shared"), successor=new.revision))
    with ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(gateway.ask, ["a", "b"], "moved")
        eventually(lambda: gateway.info("moved")["state"] == "failed")
        publish(new)
        response = waiting.result()
    assert (response.json(), response.headers[HEADER]) == (["new", "new"], new.revision.id)


def test_a_rollout_is_shown_with_its_evidence_to_those_who_may_use_its_model(backend, gateway, publish):
    publish(model := with_candidate(echo("secret", keys=(digest(b"sesame"),)), min_requests=50))
    add_evidence(backend.url, model)
    key = {"Authorization": "Bearer sesame"}
    info = gateway.get("/models/secret", headers=key).json()
    assert info["rollout"] | {"message": "", "state": ""} == {
        "revision": f"{model.revision.id}-ed17ed",
        "state": "",
        "mode": "shadow",
        "message": "",
        "error": None,
        "requests": 40,
        "min_requests": 50,
        "dropped": 3,
        "agreement": 0.9737,
        "error_rate": 0.05,
        "serving_error_rate": 0.02,
        **dict.fromkeys(("p50_ms", "p99_ms"), pytest.approx(200, rel=0.05)),
        **dict.fromkeys(("serving_p50_ms", "serving_p99_ms"), pytest.approx(20, rel=0.05)),
    }
    assert (info["revision"], info["error"]) == (model.revision.id, None)

    status = gateway.get("/status", headers=key).json()
    shown = {each["name"]: each["rollout"] for pool in status["pools"] for each in pool["models"]}
    assert (shown["secret"]["requests"], shown["echo"]) == (40, None)
    assert "secret" in status["summary"]["ranking"] and "update of secret" in status["summary"]["detail"]
    for path in ("/status", "/models", "/models/secret"):
        text = gateway.get(path).text
        assert "ed17ed" not in text and "update of" not in text


def test_a_rejection_is_explained_for_an_update_and_for_a_first_revision(gateway, publish):
    first = replace(rejected(echo("first")), revision=None)
    publish(rejected(echo("updated")), first)
    updated, info = gateway.info("updated"), gateway.info("first")
    assert updated["error"] == f"the update failed, so the last revision serves on: {CAUSE}"
    assert (updated["rollout"]["state"], updated["rollout"]["error"]) == ("rejected", CAUSE)
    assert (info["state"], info["revision"], info["error"]) == ("failed", None, CAUSE)
    assert CAUSE in refusal(gateway.ask(1, "first"))[2]
    problems = gateway.get("/status").json()["summary"]["problems"]
    assert [each for each in problems if each["kind"] != "errors"] == [
        {"kind": "update_failed", "message": f"Rejected: first, updated. Cause: {CAUSE}"}
    ]
    assert total(gateway.get("/metrics").text, "rollout_state", state="rejected") == 2


def test_a_first_revision_is_loading_until_it_has_passed_its_examples(gateway, publish):
    model = with_candidate(echo("first"), echo("first").revision)
    publish(replace(model, revision=None, candidate=replace(model.candidate, phase=RolloutPhase.LOADING)))
    info = gateway.info("first")
    assert (info["state"], info["revision"], info["rollout"]["state"]) == ("loading", None, "testing")


def test_a_cache_tells_the_candidate_from_the_serving_revision(gateway, publish):
    publish(with_candidate(echo("twin", pinned=True), echo("twin", {"answer": 2}).revision))

    def cached():
        (pool,) = (each for each in gateway.get("/status").json()["pools"] if each["name"] == "shared")
        (replica,) = pool["crews"]["infer"]["replicas"]
        return [(each["state"], each["candidate"]) for each in replica["cache"] if each["model"] == "twin"]

    eventually(lambda: cached() == [("loaded", False), ("loaded", True)])
    assert gateway.info("twin")["loads"] == 1


def test_evidence_is_read_only_for_a_candidate_and_an_outage_is_a_503(tmp_path):
    with ExitStack() as stack:
        url = stack.enter_context(running_redis())
        control = ControlClient(url, None)
        control.publish([echo(), with_candidate(echo("updated"))])
        with running_gateway(url, tmp_path) as gateway:
            with redis.Redis.from_url(url) as client, client.monitor() as monitor:
                for name in ("echo", "updated"):
                    assert gateway.info(name)["name"] == name
                    client.echo("done")
                    commands = iter(lambda: monitor.next_command()["command"], "ECHO done")
                    assert any(["evidence-of" in each for each in commands]) == (name == "updated")  # noqa: C419
            stack.close()
            for path in ("/models", "/models/echo", "/models/updated", "/status"):
                assert refusal(gateway.get(path))[:2] == (503, "broker_unavailable")
            assert total(gateway.get("/metrics").text, "redis_up") == 0
