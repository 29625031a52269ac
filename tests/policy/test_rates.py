import pytest

from batchyard.messages import Stage, Tally, Timing
from batchyard.policy.rates import Second, Standing, count_answers, summarize

STILL = Standing({}, {}, set())


def tally(latencies=(0.1,), waits=(0, 0, 0), works=(1, 1, 1), errors=0):
    made = Tally(errors=errors)
    timings = [Timing(*each, 2, False) for each in zip(Stage, waits, works, strict=True)]
    count_answers(made, latencies, [timings] * len(latencies))
    return made


def test_each_models_rate_counts_from_its_first_request_in_the_window():
    old = [Second(age + 0.5, tally([0.1] * 3, errors=1)) for age in range(10)]
    new = [Second(0.5, tally([0.1] * 50)), Second(0.7, tally([0.1] * 50))]
    traffic = summarize([old, new, []], STILL)
    assert (traffic.requests_per_second, traffic.errors_per_second) == (104, 1)


def test_percentiles_are_of_all_gateways_together():
    halves = [Second(0, tally([n / 1000 for n in range(start, 1001, 2)])) for start in (1, 2)]
    traffic = summarize([halves], STILL)
    assert (traffic.p50_ms, traffic.p95_ms) == pytest.approx((500, 950), rel=0.025)


@pytest.mark.parametrize(
    ("held_up", "slowest"),
    [((), "preprocess"), ((Stage.PREPROCESS,), "infer"), ((Stage.PREPROCESS, Stage.INFER), "postprocess")],
)
def test_a_wait_counts_against_the_stage_that_has_no_room(held_up, slowest):
    seconds = [Second(0, tally(waits=(900, 50, 50)))]
    assert summarize([seconds], STILL._replace(held_up=set(held_up))).slowest == slowest


def test_an_idle_model_has_no_times_and_no_slowest_stage():
    traffic = summarize([[]], STILL)
    assert (traffic.p95_ms, traffic.slowest, traffic.stages["infer"].work_ms) == (None, None, None)
