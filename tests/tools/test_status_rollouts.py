"""Tests what `batchyard status` and the summary say about rollouts."""

from dataclasses import replace

import msgspec

from batchyard.messages import RolloutEvidence
from batchyard.registry.progress import IDLE_SECONDS, progress_of
from batchyard.telemetry.overview import Overview
from tests.gateway.harness import echo
from tests.monitoring.candidates import CAUSE, COUNTS, rejected, with_candidate
from tests.tools.overviews import model, overview
from tests.tools.test_status_table import drawn

TESTING = progress_of(with_candidate(echo()), RolloutEvidence(COUNTS))
WAITING = progress_of(with_candidate(echo()), RolloutEvidence(COUNTS, idle_seconds=IDLE_SECONDS))
REJECTED = progress_of(rejected(echo()), None)


def updated(name, rollout, **options):
    error = rollout.error and f"the update failed, so the last revision serves on: {rollout.error}"
    return replace(model(name, **{"error": error} | options), rollout=rollout)


def test_both_revisions_figures_are_shown():
    lines = drawn(overview(model("plain"), updated("a", TESTING)))
    assert f"Update of a to {TESTING.revision} (shadow): testing" in lines
    rows = [line.split() for line in lines]
    assert ["candidate", "5%", "201ms", "201ms", "40/100", "97.37%", "3"] in rows
    assert ["serving", "2%", "20ms", "20ms"] in rows


def test_a_rejection_is_given_once_and_hides_no_other_error():
    assert " ".join(drawn(overview(updated("a", REJECTED)))).count("POSITIVE") == 1
    broken = overview(updated("a", REJECTED, state="failed", error="no weights"))
    assert "a: no weights" in drawn(broken)
    assert [each.message for each in broken.summary.problems] == [
        "Failed to load: a. Cause: no weights",
        f"Rejected: a. Cause: {CAUSE}",
    ]


def test_the_summary_mentions_rollouts_and_only_a_rejection_is_a_problem():
    def summary(*models):
        return overview(*models).summary

    assert summary(updated("a", TESTING)).headline == "All quiet"
    assert summary(updated("a", WAITING)).headline == "An update is waiting"
    assert summary(updated("a", WAITING), updated("b", REJECTED)).headline == "An update was rejected"
    busy = summary(model("idle"), updated("a", WAITING), updated("b", TESTING, slowest="infer", ms=5))
    assert busy.detail.endswith("The update of a is waiting. The update of b is being tested.")
    assert (busy.problems, busy.ranking) == ([], ["b", "a"])


def test_many_rollouts_fit_a_terminal_with_the_rejected_one_first():
    many = overview(*(updated(f"m{n}", TESTING) for n in range(50)), updated("z", REJECTED))
    lines = drawn(many, 24)
    assert len(lines) <= 24
    assert next(line for line in lines if line.startswith("Update of")).startswith("Update of z ")
    assert sum(line.startswith("Update of") for line in drawn(many)) == 51


def test_the_status_of_a_gateway_that_knows_no_rollouts_is_read():
    now = overview(model("a"))
    released = msgspec.to_builtins(now)
    del released["pools"][0]["models"][0]["rollout"], released["pools"][0]["models"][0]["revision"]
    assert drawn(msgspec.json.decode(msgspec.json.encode(released), type=Overview)) == drawn(now)
