import pytest

from batchyard.messages import RequestStats, Stage, StageTiming
from batchyard.policy.request_stats import AgedStats, PipelineLoad, count_answers, count_miss, summarize

STILL = PipelineLoad({}, {}, set())


def tally(latencies=(0.1,), waits=(0, 0, 0), works=(1, 1, 1), errors=0):
    made = RequestStats(errors=errors)
    timings = [StageTiming(*each, 2, False) for each in zip(Stage, waits, works, strict=True)]
    count_answers(made, latencies, [timings] * len(latencies))
    return made


def test_each_models_rate_counts_from_its_first_request_in_the_window():
    old = [AgedStats(age + 0.5, tally([0.1] * 3, errors=1)) for age in range(10)]
    new = [AgedStats(0.5, tally([0.1] * 50)), AgedStats(0.7, tally([0.1] * 50))]
    traffic = summarize([old, new, []], STILL)
    assert (traffic.requests_per_second, traffic.errors_per_second) == (104, 1)


def test_percentiles_are_of_all_gateways_together():
    halves = [AgedStats(0, tally([n / 1000 for n in range(start, 1001, 2)])) for start in (1, 2)]
    traffic = summarize([halves], STILL)
    assert (traffic.p50_ms, traffic.p95_ms) == pytest.approx((500, 950), rel=0.025)


@pytest.mark.parametrize(
    ("held_up", "slowest"),
    [((), "preprocess"), ((Stage.PREPROCESS,), "infer"), ((Stage.PREPROCESS, Stage.INFER), "postprocess")],
)
def test_a_wait_counts_against_the_stage_that_has_no_room(held_up, slowest):
    seconds = [AgedStats(0, tally(waits=(900, 50, 50)))]
    assert summarize([seconds], STILL._replace(backpressured=set(held_up))).slowest == slowest


def test_a_wait_that_was_held_up_is_not_its_stages_own_when_the_backlog_is_over():
    made = RequestStats()
    timings = [StageTiming(stage, wait, 1, 2, False) for stage, wait in zip(Stage, (900, 50, 5), strict=True)]
    timings[0].backpressured = True
    count_answers(made, [1], [timings])
    assert summarize([[AgedStats(0, made)]], STILL).slowest == "infer"


@pytest.mark.parametrize("was_running", [True, False])
def test_a_missed_deadline_counts_against_the_stage_that_its_item_was_in(was_running):
    made = tally(works=(50, 1, 1))
    count_miss(made, 4, Stage.INFER, was_running=was_running)
    traffic = summarize([[AgedStats(0, made)]], STILL)
    flow = traffic.stages["infer"]
    assert (traffic.slowest, traffic.p95_ms, flow.batch) == ("infer", 4000, 2)
    assert (flow.work_ms if was_running else flow.wait_ms) >= 2000


def test_items_of_an_idle_model_are_news_only_once_they_linger():
    standing = STILL._replace(running={Stage.INFER: 1})
    assert summarize([[]], standing).slowest is None
    assert summarize([[]], standing._replace(has_stalled=True)).slowest == "infer"


def test_an_idle_model_has_no_times_and_no_slowest_stage():
    traffic = summarize([[]], STILL)
    assert (traffic.p95_ms, traffic.slowest, traffic.stages["infer"].work_ms) == (None, None, None)
