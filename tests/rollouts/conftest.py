"""Starts one `batchyard serve`, in which each test of this folder declares and updates its own models."""

import pytest

from tests.rollouts.updates import PRIVATE, updating
from tests.servers import eventually


@pytest.fixture(scope="package")
def _declare(tmp_path_factory):
    with updating(tmp_path_factory.mktemp("models"), preload_torch=True) as declare:
        yield declare


@pytest.fixture
def declare(_declare):
    """Yield a function that returns an `UpdatedModel`. Afterwards, check that no input has been kept."""
    models = []
    yield lambda **spec: models.append(_declare(**spec)) or models[-1]
    for model in models:
        assert PRIVATE not in str(model.redis.evidence()) + model.stack.log()
        assert "never retrieved" not in model.stack.log()
        model.remove()
        eventually(lambda model=model: not model.held_bytes(), 10)
        assert model.stack.get("/healthz").status_code == 200
