"""Prints the results of `batchyard bench` as two tables, followed by the advice."""

from collections.abc import Sequence

from rich.table import Column, Table
from rich.text import Text

from batchyard.messages import Stage
from batchyard.tools.bench_advice import Advice
from batchyard.tools.bench_stats import LevelStats
from batchyard.tools.terminal import (
    escape_controls,
    format_duration,
    format_number,
    make_console,
    number_columns,
    plain_table,
)


def show(levels: Sequence[LevelStats], advice: Advice | None) -> None:
    screen = make_console()
    screen.print(_rates_table(levels), "", _stages_table(levels, advice), sep="\n")
    if advice:
        screen.print("", Text(advice.finding, "bold"), sep="\n")
        steps = Table.grid(Column(), Column(overflow="fold"), padding=(0, 1))
        for number, step in enumerate(advice.steps, 1):
            steps.add_row(f"{number}.", _highlight_code(step))
        screen.print(steps)
        for note in advice.notes:
            screen.print("", _highlight_code(note), sep="\n")


def _rates_table(levels: Sequence[LevelStats]) -> Table:
    rows = plain_table(
        *number_columns("callers", "req/s", "items/s", "p50", "p95", "batch", "answered", "429", "failed")
    )
    for level in levels:
        rows.add_row(
            str(level.callers),
            format_number(level.requests_per_second),
            format_number(level.items_per_second),
            format_duration(level.p50_ms),
            format_duration(level.p95_ms),
            format_number(level.stages[Stage.INFER].batch),
            *map(str, (level.answered, level.refused, level.failed)),
        )
    return rows


def _stages_table(levels: Sequence[LevelStats], advice: Advice | None) -> Table:
    rows = plain_table(
        *number_columns("\ncallers", *(f"{stage}\nwait + work" for stage in Stage), "gateway\n", "network\n")
    )
    for column, name in zip(rows.columns[1:], [*Stage, "gateway", "network"], strict=True):
        column.style = "bold yellow" if advice and advice.bottleneck == name else ""
    for level in levels:
        stage_stats = (level.stages[stage] for stage in Stage)
        rows.add_row(
            str(level.callers),
            *(
                f"{format_duration(stats.wait_ms)} + {format_duration(stats.work_ms):>5}"
                for stats in stage_stats
            ),
            format_duration(level.gateway_ms),
            format_duration(level.outside_ms),
        )
    return rows


def _highlight_code(sentence: str) -> Text:
    text = Text(escape_controls(sentence))
    text.highlight_regex("`[^`]+`", "cyan")
    return text
