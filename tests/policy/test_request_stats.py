"""The rates, the percentiles and the slowest stage that follow from request statistics."""

import pytest

from batchyard.messages import RequestStats, Stage, StageTiming
from batchyard.policy.request_stats import AgedStats, PipelineLoad, count_answers, count_miss, summarize

IDLE = PipelineLoad({}, {}, set())


def request_stats(latencies=(0.1,), waits=(0, 0, 0), works=(1, 1, 1), errors=0):
    stats = RequestStats(errors=errors)
    timings = [StageTiming(*each, 2, False) for each in zip(Stage, waits, works, strict=True)]
    count_answers(stats, latencies, [timings] * len(latencies))
    return stats


def test_each_models_rate_counts_from_its_first_request_in_the_window():
    old = [AgedStats(age + 0.5, request_stats([0.1] * 3, errors=1)) for age in range(10)]
    new = [AgedStats(0.5, request_stats([0.1] * 50)), AgedStats(0.7, request_stats([0.1] * 50))]
    traffic = summarize([old, new, []], IDLE)
    assert (traffic.requests_per_second, traffic.errors_per_second) == (104, 1)


def test_percentiles_are_of_all_gateways_together():
    halves = [AgedStats(0, request_stats([n / 1000 for n in range(start, 1001, 2)])) for start in (1, 2)]
    traffic = summarize([halves], IDLE)
    assert (traffic.p50_ms, traffic.p95_ms) == pytest.approx((500, 950), rel=0.025)


@pytest.mark.parametrize(
    ("backpressured", "slowest"),
    [((), "preprocess"), ((Stage.PREPROCESS,), "infer"), ((Stage.PREPROCESS, Stage.INFER), "postprocess")],
)
def test_a_wait_counts_against_the_stage_that_has_no_room(backpressured, slowest):
    seconds = [AgedStats(0, request_stats(waits=(900, 50, 50)))]
    assert summarize([seconds], IDLE._replace(backpressured=set(backpressured))).slowest == slowest


def test_a_backpressured_wait_counts_against_the_next_stage_after_the_backlog_is_gone():
    stats = RequestStats()
    timings = [StageTiming(stage, wait, 1, 2, False) for stage, wait in zip(Stage, (900, 50, 5), strict=True)]
    timings[0].backpressured = True
    count_answers(stats, [1], [timings])
    assert summarize([[AgedStats(0, stats)]], IDLE).slowest == "infer"


@pytest.mark.parametrize("was_running", [True, False])
def test_a_missed_deadline_counts_against_the_stage_that_its_item_was_in(was_running):
    stats = request_stats(works=(50, 1, 1))
    count_miss(stats, 4, Stage.INFER, was_running=was_running)
    traffic = summarize([[AgedStats(0, stats)]], IDLE)
    infer = traffic.stages["infer"]
    assert (traffic.slowest, traffic.p95_ms, infer.batch) == ("infer", 4000, 2)
    assert (infer.work_ms if was_running else infer.wait_ms) >= 2000


def test_an_idle_models_items_name_a_slowest_stage_only_once_they_are_stalled():
    load = IDLE._replace(running={Stage.INFER: 1})
    assert summarize([[]], load).slowest is None
    assert summarize([[]], load._replace(has_stalled=True)).slowest == "infer"


def test_an_idle_model_has_no_times_and_no_slowest_stage():
    traffic = summarize([[]], IDLE)
    assert (traffic.p95_ms, traffic.slowest, traffic.stages["infer"].work_ms) == (None, None, None)
