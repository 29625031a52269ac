import asyncio

import pytest

from tests.broker.clients import Broker


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def broker(redis_url, run):
    broker = Broker(redis_url, run)
    yield broker
    run(broker.intake.close())
