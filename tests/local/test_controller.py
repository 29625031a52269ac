"""Tests which revisions serve, and which pools run, as the plan changes."""

from batchyard.local.controller import LocalController
from tests.local.declared import model, never_asked, plan, settle
from tests.stacks import model_pool


def serving(*documents):
    controller = LocalController(plan(*documents))
    settle(controller)
    return controller


def test_once_every_model_is_served_no_reports_are_read_and_the_registry_stays_the_same():
    controller = serving(model_pool(), *(model(f"m{number}", pool="shared") for number in range(50)))
    entries = controller.entries
    controller.observe(never_asked)
    assert controller.entries is entries
    assert all(each.revision for each in entries)


def test_a_model_keeps_its_own_pool_until_it_has_moved_out():
    controller = serving(model("a"))
    controller.set_plan(plan(model("a", pool="shared"), model_pool()))
    settle(controller, error="no room")
    assert (controller.entries[0].pool, controller.entries[0].error) == ("a", "infer: no room")
    assert (list(controller.pools), controller.unused_pools()) == (["a", "shared"], [])

    settle(controller)
    assert (controller.entries[0].pool, controller.unused_pools()) == ("shared", ["a"])
    controller.retire("a")
    assert list(controller.pools) == ["shared"]


def test_a_model_that_is_sent_to_a_missing_pool_serves_on_where_it_was():
    controller = serving(model("a"))
    revision = controller.entries[0].revision
    controller.set_plan(plan(model("a", pool="gone")))
    assert (controller.entries[0].revision, controller.unused_pools()) == (revision, [])
    assert "no ModelPool 'gone'" in controller.entries[0].error


def test_the_models_of_a_removed_pool_are_given_up_until_it_returns():
    models = [model("a", pool="shared"), model("shared", pool="shared")]
    controller = serving(model_pool(), *models)
    controller.set_plan(plan(*models))
    assert [(each.revision, "no ModelPool" in each.error) for each in controller.entries] == [
        (None, True)
    ] * 2
    assert controller.unused_pools() == ["shared"]

    controller.retire("shared")
    controller.set_plan(plan(model_pool(), *models))
    settle(controller)
    assert all(each.revision and not each.error for each in controller.entries)


def test_no_model_stays_in_a_pool_that_has_become_anothers_own():
    controller = serving(model_pool("x"), model("a", pool="x"))
    controller.set_plan(plan(model("a", pool="x"), model("x")))
    assert controller.entries[0].revision is None


def test_the_pool_of_a_removed_model_is_unused():
    controller = serving(model("a"), model("b"))
    controller.set_plan(plan(model("b")))
    assert ([each.name for each in controller.entries], controller.unused_pools()) == (["b"], ["a"])
