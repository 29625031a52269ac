"""Draws what `batchyard bench` found."""

from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from batchyard.messages import Stage
from batchyard.tools.bench_advice import Advice
from batchyard.tools.bench_stats import Level
from batchyard.tools.terminal import amount, console, duration, figures, inert, table


def show(levels: Sequence[Level], advice: Advice | None) -> None:
    screen = console()
    screen.print(_rates(levels), "", _stages(levels, advice), sep="\n")
    if advice:
        screen.print("", Text(advice.finding, "bold"), sep="\n")
        steps = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
        for number, step in enumerate(advice.steps, 1):
            steps.add_row(f"{number}.", _prose(step))
        screen.print(steps)
        for note in advice.notes:
            screen.print("", _prose(note), sep="\n")


def _rates(levels: Sequence[Level]) -> Table:
    rows = table(*figures("callers", "req/s", "items/s", "p50", "p95", "batch", "answered", "429", "failed"))
    for level in levels:
        rows.add_row(
            str(level.callers),
            amount(level.requests_per_second),
            amount(level.items_per_second),
            duration(level.p50_ms),
            duration(level.p95_ms),
            amount(level.stages[Stage.INFER].batch),
            *map(str, (level.answered, level.refused, level.failed)),
        )
    return rows


def _stages(levels: Sequence[Level], advice: Advice | None) -> Table:
    rows = table(
        *figures("\ncallers", *(f"{stage}\nwait + work" for stage in Stage), "gateway\n", "network\n")
    )
    for column, name in zip(rows.columns[1:], [*Stage, "gateway", "network"], strict=True):
        column.style = "bold yellow" if advice and advice.bottleneck == name else ""
    for level in levels:
        flows = (level.stages[stage] for stage in Stage)
        rows.add_row(
            str(level.callers),
            *(f"{duration(flow.wait_ms)} + {duration(flow.work_ms):>5}" for flow in flows),
            duration(level.gateway_ms),
            duration(level.outside_ms),
        )
    return rows


def _prose(sentence: str) -> Text:
    text = Text(inert(sentence))
    text.highlight_regex("`[^`]+`", "cyan")
    return text
