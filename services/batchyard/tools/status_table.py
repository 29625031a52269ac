"""Draws the tables of `batchyard status`, with the models that need attention at the top."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from batchyard.telemetry.overview import (
    BaseOverview,
    ModelOverview,
    Overview,
    PoolOverview,
    StageName,
    StageOverview,
    TrafficOverview,
)
from batchyard.tools import status_rollouts
from batchyard.tools.status_rows import Row, flat_rows, grouped_rows
from batchyard.tools.terminal import (
    escape_controls,
    format_duration,
    format_number,
    number_columns,
    plain_table,
)

STAGES: tuple[StageName, ...] = get_args(StageName)

_STATE_STYLES = {"cold": "dim", "loading": "yellow", "loaded": "green", "failed": "bold red"}
_STATE_ORDER = "failed", "loading", "loaded", "cold"
_LONG_NAME = 16
"""The longest model name that fits in 80 columns while the table's columns are two spaces apart."""


def draw(overview: Overview, screen: Console, height: int | None = None) -> RenderableType:
    """Return the tables. To fit in `height` lines, the least urgent rows are replaced by a count of them.

    With a `height`, each base also shows only a few of its fine-tunes.
    """
    summary = overview.summary
    positions = {name: at for at, name in enumerate(summary.ranking if summary else ())}

    def position(model: ModelOverview) -> tuple[int, int]:
        return positions.get(model.name, len(positions)), _STATE_ORDER.index(model.state)

    models = sorted((model for pool in overview.pools for model in pool.models), key=position)
    if not models:
        nothing = Text("No model is served here, or none that this key reaches.")
        return Group(nothing, *_summary_lines(overview, is_brief=False))
    pools = sorted(overview.pools, key=lambda pool: min(map(position, pool.models), default=(0, 0)))
    rows = (
        flat_rows(models) if len(models) == 1 else grouped_rows(overview, models, collapse=height is not None)
    )
    all_rows = max(len(rows), len(models))
    max_rows = all_rows if height is None else min(all_rows, max(height, 1))
    while True:
        drawn = Group(*_sections(overview, models, rows, pools, max_rows, is_brief=height is not None))
        if height is None or max_rows == 1:
            return drawn
        if (excess := len(screen.render_lines(drawn, screen.options.reset_height())) - height) <= 0:
            return drawn
        max_rows = max(max_rows - max(excess // 3, 1), 1)


def _sections(
    overview: Overview,
    models: Sequence[ModelOverview],
    rows: Sequence[Row],
    pools: Sequence[PoolOverview],
    max_rows: int,
    *,
    is_brief: bool,
) -> Iterator[RenderableType]:
    yield _models_table(rows[:max_rows])
    listed = {row.subject.name for row in rows[:max_rows] if isinstance(row.subject, ModelOverview)}
    if rest := Counter(model.state for model in models if model.name not in listed):
        states = ", ".join(f"{count} {state}" for state, count in rest.items())
        yield Text(f"and {rest.total()} more ({states}): --once lists all", "dim")
    yield ""
    if bases := [(pool, base) for pool in pools for base in pool.bases]:
        most = max(max_rows // 3, 1) if max_rows < len(models) else len(bases)
        yield _bases_table(bases[:most])
        if bases[most:]:
            yield Text(f"and {len(bases) - most} more", "dim")
        yield ""
    if len(models) == 1:
        pool = next(pool for pool in pools if pool.models)
        yield from (_stages_table(models[0], pool), "", _details_line(models[0], pool))
    else:
        shown = pools[: max(max_rows // 3, 1)] if max_rows < len(models) else pools
        yield _pools_table(shown)
        if len(shown) < len(pools):
            yield Text(f"and {len(pools) - len(shown)} more", "dim")
    yield from status_rollouts.draw(models, max(max_rows // 6, 1) if max_rows < len(models) else len(models))
    if overview.summary:
        yield ""
        yield from _summary_lines(overview, is_brief=is_brief)
    if with_errors := [model for model in models if model.error and not model.is_only_rejected]:
        yield ""
        is_truncated = is_brief and len(models) > 1
        for model in with_errors[: max(max_rows // 4, 1)] if max_rows < len(models) else with_errors:
            line = Text.assemble(
                (escape_controls(model.name), "bold red"), f": {escape_controls(model.error or '')}"
            )
            line.no_wrap, line.overflow = is_truncated, "ellipsis" if is_truncated else "fold"
            yield line


def _summary_lines(overview: Overview, *, is_brief: bool) -> Iterator[Text]:
    if summary := overview.summary:
        yield Text.assemble("Summary: ", (escape_controls(summary.headline), "bold"))
        yield Text(escape_controls(summary.detail), "dim")
        for problem in summary.problems:
            # Each model's own error or rejection is shown in full, so it is not repeated here.
            if problem.kind not in ("load_failed", "update_failed"):
                message = escape_controls(problem.message)
                yield Text(message, "red", no_wrap=is_brief, overflow="ellipsis" if is_brief else "fold")
    if overview.key_known is False:
        yield Text("The server does not know this key, so only open models are shown.", "red")


def _models_table(rows: Sequence[Row]) -> Table:
    names = [_name_cell(row) for row in rows]
    table = plain_table(
        Column("model", overflow="fold"),
        Column("state", no_wrap=True),
        *number_columns("req/s", "err/s", "p50", "p95", "queue"),
        Column("slowest stage", no_wrap=True),
        gap=1 if any(len(name) > _LONG_NAME for name in names) else 2,
    )
    for name, (subject, _) in zip(names, rows, strict=True):
        traffic, queued = subject.traffic, subject.traffic.queued
        is_active = traffic.requests_per_second or queued or traffic.running
        table.add_row(
            name,
            Text("base", "bold")
            if isinstance(subject, BaseOverview)
            else Text(subject.state, _STATE_STYLES[subject.state]),
            format_number(traffic.requests_per_second if is_active else None),
            Text(
                format_number(traffic.errors_per_second if is_active else None),
                _red_if(traffic.errors_per_second),
            ),
            format_duration(traffic.p50_ms),
            format_duration(traffic.p95_ms),
            format_number(queued if is_active else None),
            _slowest_cell(traffic),
        )
    return table


def _name_cell(row: Row) -> Text:
    style = "bold" if isinstance(row.subject, BaseOverview) else ""
    return Text("  " * row.is_indented + escape_controls(row.subject.name), style)


def _bases_table(bases: Sequence[tuple[PoolOverview, BaseOverview]]) -> Table:
    rows = plain_table(
        Column("base", overflow="fold"),
        Column("pool", overflow="fold"),
        *number_columns("fine-tunes", "loaded", "failing", "memory", "saved"),
    )
    for pool, base in bases:
        rows.add_row(
            Text(escape_controls(base.name)),
            Text(escape_controls(pool.name)),
            str(base.fine_tunes),
            str(base.loaded),
            Text(str(base.failing), _red_if(base.failing)),
            _format_bytes(base.memory_bytes),
            _format_bytes(base.saved_bytes),
        )
    return rows


def _format_bytes(size: int) -> str:
    if not size:
        return "-"
    return f"{format_number(size / 2**30)}GiB" if size >= 2**30 else f"{format_number(size / 2**20)}MiB"


def _slowest_cell(traffic: TrafficOverview) -> Text:
    if traffic.slowest is None:
        return Text("-")
    stats = traffic.stages[traffic.slowest]
    if stats.work_ms is None:
        return Text(f"in {traffic.slowest}", "bold red" if traffic.queued else "")
    return Text.assemble(
        (traffic.slowest, "bold yellow"), f" {format_duration((stats.wait_ms or 0) + stats.work_ms)}"
    )


def _pools_table(pools: Sequence[PoolOverview]) -> Table:
    headers = (f"{stage}\nready  run  queue" for stage in STAGES)
    rows = plain_table(Column("\npool", overflow="fold"), *number_columns(*headers), gap=3)
    for pool in pools:
        cells = (_stage_cell(pool.crews[stage], pool.traffic.stages[stage].queued) for stage in STAGES)
        rows.add_row(Text(escape_controls(pool.name)), *cells)
    return rows


def _stage_cell(overview: StageOverview, queued: int) -> Text:
    return Text.assemble(
        _replicas_cell(overview),
        f"{format_number(overview.running):>5}",
        (f"{format_number(queued):>7}", "yellow" if queued else ""),
    )


def _stages_table(model: ModelOverview, pool: PoolOverview) -> Table:
    rows = plain_table(
        Column("stage"), *number_columns("replicas", "running", "queue", "wait", "work", "batch"), Column("")
    )
    for stage in STAGES:
        stats = model.traffic.stages[stage]
        overview = pool.crews[stage]
        is_slowest = stage == model.traffic.slowest
        rows.add_row(
            stage,
            _replicas_cell(overview),
            format_number(overview.running),
            format_number(stats.queued),
            format_duration(stats.wait_ms),
            format_duration(stats.work_ms),
            format_number(stats.batch),
            "slowest" if is_slowest else "held up by the next" if stats.held_up else "",
            style="bold yellow" if is_slowest else None,
        )
    return rows


def _details_line(model: ModelOverview, pool: PoolOverview) -> Text:
    facts = {
        "pool": pool.name,
        "task": model.task,
        "engine": model.engine,
        "revision": model.revision,
        "base": model.base,
        "batches of up to": model.max_batch,
    }
    return Text(escape_controls(", ".join(f"{name} {fact}" for name, fact in facts.items() if fact)), "dim")


def _replicas_cell(overview: StageOverview) -> Text:
    """Return "ready/total", in red unless there are replicas and all are ready."""
    ready = sum(replica.ready for replica in overview.replicas)
    return Text(f"{ready}/{len(overview.replicas)}", _red_if(ready < max(len(overview.replicas), 1)))


def _red_if(condition: object) -> str:
    return "red" if condition else ""
