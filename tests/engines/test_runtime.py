from types import SimpleNamespace

from batchyard.engines import runtime


def test_calls_count_as_crowded_while_they_overlap_and_for_a_while_after(monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: 100.0)
    monkeypatch.setattr(runtime, "time", clock)
    traffic = runtime.Traffic()
    with traffic.call() as first, traffic.call() as second:
        assert (first, second) == (False, True)
    with traffic.call() as soon_after:
        assert soon_after
    clock.monotonic = lambda: 100.1 + runtime.CROWDED_SECONDS
    with traffic.call() as later:
        assert not later
