"""Calls the inference service directly. Keys, limits and counts must hold without any HTTP route."""

import asyncio
import json

import msgspec
import pytest

from batchyard.broker.breaker_client import BreakerClient
from batchyard.broker.connection_group import ConnectionGroup
from batchyard.errors import DeadlineExceeded, Overloaded, Unauthorized, UnknownModel
from batchyard.gateway.parsing.limits import request_from_values
from batchyard.gateway.requests import Caller, RequestOptions
from batchyard.gateway.service import InferenceService
from batchyard.messages import Breaker, CrashRecord, Priority
from batchyard.registry.keys import digest
from batchyard.settings import Settings
from tests.gateway.harness import echo
from tests.monitoring.prometheus import total

MIB = 2**20
SETTINGS = {"max_body_bytes": MIB, "max_queued_bytes": MIB}


@pytest.fixture
def run(backend):
    """Yield a function that runs a scenario on a new service, checks for leaks, and returns the metrics."""

    async def on_a_service(scenario):
        async with InferenceService(Settings(redis_url=backend.url, **SETTINGS)).running() as service:
            async with asyncio.timeout(60):
                await scenario(service)
                await until(service, "unserved", queued=0)
            assert service.budget.total == 0
            return (await service.status.metrics()).decode()

    backend.publish(echo("locked", keys=(digest(b"sesame"),)), echo("narrow", pool="nobody", max_queued=1))
    yield lambda scenario: asyncio.run(on_a_service(scenario))
    backend.publish()


def request_of(*inputs, **parameters):
    return request_from_values(inputs, len(inputs) > 1, parameters, Settings(**SETTINGS))


async def until(service, name, queued):
    while (await service.models.describe([await service.models.find(name, Caller())]))[0].queued != queued:
        await asyncio.sleep(0.02)


def test_a_list_is_answered_in_order_and_counted_under_the_models_own_name(run):
    async def scenario(service):
        result = await service.infer("org/Echo", request_of("a", "cut", k=1))
        answers = [json.loads(reply.answer) for reply in result.replies]
        assert answers == [{"sent": each, "parameters": {"k": 1}} for each in ("a", "cut")]
        assert (result.model.name, result.truncated) == ("echo", [1])

    assert total(run(scenario), "requests_total", model="echo", outcome="ok") == 1


def test_the_key_is_checked_even_if_the_caller_skips_the_precheck(run):
    async def scenario(service):
        await service.infer("locked", request_of(1), caller=Caller(b"sesame"))
        with pytest.raises(Unauthorized, match="needs a key"):
            await service.infer("locked", request_of(1))
        with (
            pytest.raises(Unauthorized, match="not one for"),
            service.begin(Caller(b"no"), "locked") as context,
        ):
            await context.stream(request_of(1))
        with pytest.raises(Unauthorized, match="high priority"):
            await service.infer("locked", request_of(1), RequestOptions(Priority.HIGH), Caller(b"sesame"))
        with pytest.raises(UnknownModel):
            await service.infer("made-up", request_of(1))

    metrics = run(scenario)
    assert total(metrics, "requests_total", model="locked", outcome="unauthorized") == 3
    assert total(metrics, "requests_total") == 5 and "made-up" not in metrics


@pytest.mark.parametrize(
    ("name", "size", "cause"), [("narrow", 1, "maxQueued"), ("unserved", MIB // 2, "as many bytes")]
)
def test_a_full_queue_or_budget_refuses_and_cancelling_withdraws(run, name, size, cause):
    async def scenario(service):
        waiting = asyncio.create_task(service.infer(name, request_of(bytes(size))))
        await until(service, name, queued=1)
        with pytest.raises(Overloaded, match=cause):
            await service.infer(name, request_of(bytes(size)))
        waiting.cancel()
        await until(service, name, queued=0)

    metrics = run(scenario)
    assert [total(metrics, "requests_total", outcome=each) for each in ("queue_full", "caller_left")] == [
        1,
        1,
    ]


def test_a_deadline_passes(run):
    async def scenario(service):
        with pytest.raises(DeadlineExceeded, match=r"no answer in 0\.2 s"):
            await service.infer("unserved", request_of(1), RequestOptions(timeout=0.2))

    assert total(run(scenario), "requests_total", model="unserved", status="504") == 1


def test_a_model_that_does_not_stream_gives_one_chunk(run):
    async def scenario(service):
        with service.begin(Caller(), "terse") as context:
            stream = await context.stream(request_of("a"))
            assert [await stream.read(), await stream.read()] == [[b"1"], []]

    assert total(run(scenario), "requests_total", model="terse", outcome="ok") == 1


def test_an_inspection_does_not_close_a_breaker(run):
    async def scenario(service):
        revision = (await service.models.find("terse", Caller())).revision.id
        client = BreakerClient(ConnectionGroup(*service.settings.redis))

        async def trial(request):
            """Run a request, and return the breaker once its trial has ended."""
            earlier = (await client.read()).by_revision[revision].breakers
            while True:
                await service.infer("terse", request)
                await asyncio.sleep(0.1)  # The service may not have read the record yet.
                (breaker,) = found = (await client.read()).by_revision[revision].breakers
                if found != earlier and not breaker.trial_ends_at:
                    return breaker

        await client.update(revision, lambda _, now: CrashRecord(breakers=(Breaker("", "", 1, 0, now + 60),)))
        try:
            assert (await trial(msgspec.structs.replace(request_of(1), is_inspection=True))).is_open
            assert not (await trial(request_of(1))).is_open
        finally:
            await client.update(revision, lambda *_: CrashRecord())
            await client.close()

    run(scenario)
