"""The headers of an answer."""

from collections.abc import Sequence

from batchyard.messages import Stage, StageTiming

MAX_POSITIONS = 100
"""Proxies refuse an answer whose headers pass 4 KiB."""


def stamps(request_id: str, timings: Sequence[StageTiming], seconds: float) -> list[tuple[bytes, bytes]]:
    return [
        (b"x-request-id", request_id.encode()),
        (b"server-timing", server_timing(timings, seconds).encode()),
    ]


def truncated(positions: Sequence[int]) -> str:
    """The first so many, and then how many more: `0, 3, +250`."""
    more = len(positions) - MAX_POSITIONS
    return ", ".join(map(str, positions[:MAX_POSITIONS])) + (f", +{more}" if more > 0 else "")


def server_timing(timings: Sequence[StageTiming], seconds: float) -> str:
    entries = []
    for each in timings:
        note = f"{'batch' if each.stage is Stage.INFER else 'group'} of {each.batch_size}"
        if not each.batch_size:
            note = "failed"
        elif each.stage is not Stage.PREPROCESS:
            note += ", shared memory" if each.shared_memory else ", Redis"
        entries += [
            f"{each.stage}-wait;dur={each.wait:.0f}" + (';desc="held up"' if each.backpressured else ""),
            f'{each.stage};dur={each.work:.1f};desc="{note}"',
        ]
    return ", ".join([*entries, f"total;dur={seconds * 1000:.1f}"])
