"""Tests the rules for names and pools that the operator and `batchyard serve` share."""

import pytest

from batchyard.registry.planning import PoolId, assign_names, assign_pool_names, has_lost_pool, pool_of
from batchyard.registry.revisions import revision_of
from batchyard.resources.specs import parse_model

SHARED, DEDICATED = PoolId("x", shared=True), PoolId("x", shared=False)
WANTED = [("old", ["shared"]), ("new", ["own", "shared"]), ("newest", ["own"]), ("shared", [])]


def test_the_newer_of_two_models_that_want_a_name_is_refused_whole():
    why = "the name 'shared' is taken by the older model 'old': choose another"
    assert assign_names(WANTED).refused == dict.fromkeys(["new", "shared"], why)


def test_a_model_that_serves_loses_only_the_alias_that_is_taken():
    owners, refused = assign_names(WANTED, serving={"new", "shared"})
    assert owners == {"old": "old", "shared": "old", "new": "new", "own": "new"}
    assert refused.keys() == {"new", "newest", "shared"}


def spec(**fields):
    return parse_model("x", {"source": "hf://org/model"} | fields)


def test_a_model_asks_for_a_dedicated_pool_unless_it_names_one():
    assert (pool_of("x", spec()), pool_of("x", spec(pool="x"))) == (DEDICATED, SHARED)


@pytest.mark.parametrize(("older", "newer"), [(SHARED, DEDICATED), (DEDICATED, SHARED)])
def test_a_running_pool_keeps_its_name_and_otherwise_the_older_one_gets_it(older, newer):
    assert assign_pool_names([older, newer], running={newer}) == {"x": newer}
    for running in (set(), {older}, {older, newer}):
        assert assign_pool_names([older, newer], running) == {"x": older}


@pytest.mark.parametrize(
    ("model", "running", "is_lost"),
    [
        ("a", {"x": SHARED}, False),
        ("x", {"x": SHARED}, False),
        ("x", {"x": DEDICATED}, False),
        ("a", {"x": DEDICATED}, True),
        ("a", {}, True),
    ],
)
def test_a_revision_can_serve_in_a_shared_pool_or_in_its_own_models_pool(model, running, is_lost):
    assert has_lost_pool(revision_of(model, spec(pool="x"), "hf://org/model@1"), running) is is_lost
