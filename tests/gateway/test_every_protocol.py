"""A missing key, a quota, a deadline, a hang-up and an oversized request end alike on every protocol.

No process serves the models' pool, so a request that is accepted stays in its queue.
"""

from collections import Counter
from contextlib import contextmanager

import pytest
from prometheus_client.parser import text_string_to_metric_families

from batchyard.messages import Quota
from batchyard.registry.keys import digest
from tests.gateway.protocols import DENSE, IMAGES, PROTOCOLS, TASKS, HttpProtocol
from tests.servers import eventually
from tests.stacks import resource, served

MAX_BODY_BYTES = 2**14
KEY, RATIONED_KEY, ADMIN_KEY = ({"authorization": f"Bearer {key}"} for key in ("sesame", "rationed", "admin"))
GRPC_STATUSES = {
    401: "UNAUTHENTICATED",
    413: "RESOURCE_EXHAUSTED",
    429: "RESOURCE_EXHAUSTED",
    504: "DEADLINE_EXCEEDED",
}

every_protocol = pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda each: each.path)


def model(task):
    """Return a model that is named after its task."""
    names = {digest(b"sesame"): "ann", digest(b"rationed"): "bob"}
    document = resource(task, source="file:///absent", task=task, pool="nobody")
    embeds = {DENSE: ("text",), IMAGES: ("image",)}.get(task, ())
    quotas = {"bob": Quota(max_queued=2)}
    return served(document, task=task, embeds=embeds, keys=tuple(names), key_names=names, quotas=quotas)


@pytest.fixture(scope="module")
def gateway(backend):
    backend.publish(*map(model, TASKS))
    with backend.start_gateway(grpc=True, api_keys="admin", max_body_bytes=MAX_BODY_BYTES) as gateway:
        yield gateway
    backend.publish()


def queued(gateway, protocol):
    return gateway.get(f"/models/{protocol.task}", headers=KEY).json()["queued"]


def outcomes(gateway):
    counts = Counter()
    for family in text_string_to_metric_families(gateway.get("/metrics", headers=ADMIN_KEY).text):
        for sample in family.samples:
            if sample.name == "batchyard_requests_total":
                counts[sample.labels["outcome"]] += sample.value
    return counts


@contextmanager
def ending_in(gateway, protocol, *codes):
    """Check that the block's requests are counted once each, as `codes`, and leave nothing queued."""
    before = outcomes(gateway)
    yield
    eventually(lambda: (outcomes(gateway) - before).total() >= len(codes), 30)
    assert outcomes(gateway) - before == Counter(codes)
    eventually(lambda: queued(gateway, protocol) == 0, 30)


def assert_refused(gateway, protocol, headers, status, code, words, text="a"):
    with protocol.send(gateway, protocol.task, text, headers) as wait:
        refusal = wait()
    assert (refusal.code, refusal.says_when_to_retry) == (code, status == 429), refusal
    assert words in refusal.message
    assert refusal.status in (status, GRPC_STATUSES[status], None)
    was_sent = code == "deadline_exceeded"
    assert refusal.revision == (model(protocol.task).revision_name if was_sent else None)


@every_protocol
def test_a_missing_key(gateway, protocol):
    with ending_in(gateway, protocol, "unauthorized"):
        assert_refused(gateway, protocol, {}, 401, "unauthorized", "key")


@every_protocol
def test_a_quota(gateway, protocol):
    both = HttpProtocol("/models/{name}", protocol.task, lambda text: {"inputs": [text, text]})
    with (
        ending_in(gateway, protocol, "quota_exceeded", "caller_left"),
        both.send(gateway, protocol.task, "a", RATIONED_KEY),
    ):
        eventually(lambda: queued(gateway, protocol) == 2)
        assert_refused(gateway, protocol, RATIONED_KEY, 429, "quota_exceeded", "quota")


@every_protocol
def test_a_deadline(gateway, protocol):
    with ending_in(gateway, protocol, "deadline_exceeded"):
        headers = KEY | {"batchyard-timeout": "0.05"}
        assert_refused(gateway, protocol, headers, 504, "deadline_exceeded", "no answer in 0.05 s")


@every_protocol
def test_a_hang_up(gateway, protocol):
    with ending_in(gateway, protocol, "caller_left"), protocol.send(gateway, protocol.task, "a", KEY):
        eventually(lambda: queued(gateway, protocol) > 0, 30)


@every_protocol
def test_an_oversized_request(gateway, protocol):
    with ending_in(gateway, protocol, "too_large"):
        assert_refused(gateway, protocol, KEY, 413, "too_large", str(MAX_BODY_BYTES), "a" * MAX_BODY_BYTES)


def test_every_route_that_runs_a_model_is_in_the_table(gateway):
    posts = {
        path for path, methods in gateway.get("/openapi.json").json()["paths"].items() if "post" in methods
    }
    others = {path for path in posts if path.endswith(("/load", "/unload", "/index", ":explain"))}
    others.add("/embed-text")  # It takes no body, and otherwise shares the code of /embed-image.
    assert posts - others == {each.path for each in PROTOCOLS if isinstance(each, HttpProtocol)}
