import asyncio

import pytest

from tests.broker.clients import Broker


@pytest.fixture
def run():
    """Run coroutines from a synchronous test, all on one event loop."""
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def broker(redis_url, run):
    broker = Broker(redis_url, run)
    yield broker
    run(broker.gateway.close())
