"""Starts one `batchyard serve` with two probe models, which the tests in this folder share."""

import pytest

from tests.stacks import probe, save, serving


@pytest.fixture(scope="package")
def stack(tmp_path_factory):
    file = save(
        tmp_path_factory.mktemp("models") / "models.yaml",
        probe(options={"factor": 2}, aliases=["org/Probe"], parameters={"a": 1, "b": 1}),
        probe("hasty", timeoutSeconds=2),
    )
    with serving(file, env={"BATCHYARD_MAX_BODY_BYTES": "2000000", "BATCHYARD_MAX_ITEMS": "1000"}) as stack:
        stack.wait_until_loaded("probe", "hasty")
        yield stack
