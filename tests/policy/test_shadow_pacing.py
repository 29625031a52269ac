"""The pacing of shadow copies, on a simulated clock."""

import pytest

from batchyard.policy.shadow_pacing import BUSY_SHARE, ShadowPacer, group_length

TICK = 0.001


def share_of_copies(live_ticks, period, copy_ticks, waited=0.0, gateways=1):
    """Return the share of the time that copies get beside a periodic request, and how many began in one."""
    pacer, copying, ends_at, overlaps, is_spare = ShadowPacer(0), 0, -1, 0, False
    pacer.gateways = gateways
    for tick in range(60_000):
        now, phase = tick * TICK, tick % period
        if phase == live_ticks % period and tick:
            pacer.add_live(-1, now)
        if phase == 0:
            pacer.record_probe(waited)
            pacer.add_live(1, now)
        if tick == ends_at:
            pacer.end_copies(copy_ticks * TICK, live_ticks * TICK * is_spare, now)
        if tick >= ends_at and pacer.may_send(now):
            is_spare, ends_at = pacer.has_spare_capacity(now), tick + copy_ticks
            overlaps += is_spare and phase < live_ticks
            pacer.start_copies()
        copying += tick < ends_at
    return copying / 60_000, overlaps


def test_copies_fill_spare_time_and_never_begin_while_a_live_request_is_in_flight():
    share, overlaps = share_of_copies(10, 20, 10)
    assert share > 0.45 and overlaps == 0


@pytest.mark.parametrize(
    "load", [(10, 10, 10), (10, 100, 10, 0.02)], ids=["its own requests", "other models or gateways"]
)
def test_a_busy_pool_gives_copies_a_small_share_but_not_none(load):
    assert share_of_copies(*load)[0] == pytest.approx(BUSY_SHARE, rel=0.15)


@pytest.mark.parametrize("gateways", [2, 10])
def test_the_gateways_of_a_busy_pool_split_one_share(gateways):
    share, _ = share_of_copies(10, 10, 10, gateways=gateways)
    assert share * gateways == pytest.approx(BUSY_SHARE, rel=0.15)


def test_a_much_slower_candidate_gets_a_small_share_even_of_a_quiet_pool():
    assert share_of_copies(2, 100, 100)[0] < 2 * BUSY_SHARE


@pytest.mark.parametrize(
    ("sizes", "seconds_per_input", "length"),
    [([1] * 16, 0.001, 16), ([1] * 16, 0.012, 4), ([1, 1], 3, 1), ([10, 10], 0, 1), ([1] * 3, 0, 3)],
)
def test_a_group_is_limited_by_its_inputs_and_its_time(sizes, seconds_per_input, length):
    assert group_length(sizes, seconds_per_input, live_latency=1) == length


def test_a_group_is_short_beside_a_live_request():
    assert group_length([1] * 16, 0.001, live_latency=0.011) == 4
