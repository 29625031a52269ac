"""Which revisions serve, and which pools run, as the plan changes."""

from batchyard.local.controller import LocalController
from tests.local.declared import model, never_asked, plan, settle
from tests.stacks import model_pool


def serving(*documents):
    fleet = LocalController(plan(*documents))
    settle(fleet)
    return fleet


def test_once_every_model_is_served_no_pool_is_surveyed_and_the_registry_stays_the_same():
    fleet = serving(model_pool(), *(model(f"m{number}", pool="shared") for number in range(50)))
    entries = fleet.entries
    fleet.observe(never_asked)
    assert fleet.entries is entries
    assert all(each.revision for each in entries)


def test_a_model_keeps_its_own_pool_until_it_has_moved_out():
    fleet = serving(model("a"))
    fleet.follow(plan(model("a", pool="shared"), model_pool()))
    settle(fleet, error="no room")
    assert (fleet.entries[0].pool, fleet.entries[0].error) == ("a", "infer: no room")
    assert (list(fleet.pools), fleet.spare_pools()) == (["a", "shared"], [])

    settle(fleet)
    assert (fleet.entries[0].pool, fleet.spare_pools()) == ("shared", ["a"])
    fleet.retire("a")
    assert list(fleet.pools) == ["shared"]


def test_a_model_that_is_sent_to_a_missing_pool_serves_on_where_it_was():
    fleet = serving(model("a"))
    revision = fleet.entries[0].revision
    fleet.follow(plan(model("a", pool="gone")))
    assert (fleet.entries[0].revision, fleet.spare_pools()) == (revision, [])
    assert "no ModelPool 'gone'" in fleet.entries[0].error


def test_the_models_of_a_removed_pool_are_given_up_until_it_returns():
    models = [model("a", pool="shared"), model("shared", pool="shared")]
    fleet = serving(model_pool(), *models)
    fleet.follow(plan(*models))
    assert [(each.revision, "no ModelPool" in each.error) for each in fleet.entries] == [(None, True)] * 2
    assert fleet.spare_pools() == ["shared"]

    fleet.retire("shared")
    fleet.follow(plan(model_pool(), *models))
    settle(fleet)
    assert all(each.revision and not each.error for each in fleet.entries)


def test_no_model_stays_in_a_pool_that_has_become_anothers_own():
    fleet = serving(model_pool("x"), model("a", pool="x"))
    fleet.follow(plan(model("a", pool="x"), model("x")))
    assert fleet.entries[0].revision is None


def test_the_pool_of_a_removed_model_is_spare():
    fleet = serving(model("a"), model("b"))
    fleet.follow(plan(model("b")))
    assert ([each.name for each in fleet.entries], fleet.spare_pools()) == (["b"], ["a"])
