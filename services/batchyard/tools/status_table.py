"""Draws an overview as tables, with whatever needs attention at the top."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import get_args

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from batchyard.telemetry.overview import (
    ModelOverview,
    Overview,
    PoolOverview,
    StageName,
    StageOverview,
    TrafficOverview,
)
from batchyard.tools.terminal import amount, duration, figures, inert, table

STAGES: tuple[StageName, ...] = get_args(StageName)

_STATE_STYLES = {"cold": "dim", "loading": "yellow", "loaded": "green", "failed": "bold red"}
_LONG_NAME = 16
"""What fits in 80 columns beside the figures, with two spaces between them."""


def draw(overview: Overview, screen: Console, height: int | None = None) -> RenderableType:
    """Within `height` lines, the least urgent rows give way to a count of them."""
    models = sorted((model for pool in overview.pools for model in pool.models), key=_urgency)
    if not models:
        return Text("No model is served here, or none that this key reaches.")
    pools = sorted(overview.pools, key=lambda pool: min(map(_urgency, pool.models), default=(0,)))
    most = len(models) if height is None else min(len(models), max(height, 1))
    while True:
        drawn = Group(*_parts(models, pools, most, is_brief=height is not None))
        if height is None or most == 1:
            return drawn
        if (excess := len(screen.render_lines(drawn, screen.options.reset_height())) - height) <= 0:
            return drawn
        most = max(most - max(excess // 3, 1), 1)


def _urgency(model: ModelOverview) -> tuple[float, ...]:
    """Models whose items stand, then those that fail requests, then the slowest, then failed loads."""
    traffic = model.traffic
    return (
        not (traffic.slowest and traffic.p95_ms is None),
        not traffic.errors_per_second,
        -(traffic.p95_ms or 0),
        not model.error,
        ("failed", "loading", "loaded", "cold").index(model.state),
    )


def _parts(
    models: Sequence[ModelOverview], pools: Sequence[PoolOverview], most: int, *, is_brief: bool
) -> Iterator[RenderableType]:
    yield _models(models[:most])
    if rest := Counter(model.state for model in models[most:]):
        states = ", ".join(f"{count} {state}" for state, count in rest.items())
        yield Text(f"and {rest.total()} more ({states}): --once lists all", "dim")
    yield ""
    if len(models) == 1:
        pool = next(pool for pool in pools if pool.models)
        yield from (_stages(models[0], pool), "", _facts(models[0], pool))
    else:
        shown = pools[: max(most // 3, 1)] if most < len(models) else pools
        yield _pools(shown)
        if len(shown) < len(pools):
            yield Text(f"and {len(pools) - len(shown)} more", "dim")
    if faulty := [model for model in models if model.error]:
        yield ""
        is_cut = is_brief and len(models) > 1
        for model in faulty[: max(most // 4, 1)] if most < len(models) else faulty:
            line = Text.assemble((inert(model.name), "bold red"), f": {inert(model.error or '')}")
            line.no_wrap, line.overflow = is_cut, "ellipsis" if is_cut else "fold"
            yield line


def _models(models: Sequence[ModelOverview]) -> Table:
    rows = table(
        Column("model", overflow="fold"),
        Column("state", no_wrap=True),
        *figures("req/s", "err/s", "p50", "p95", "queue"),
        Column("slowest stage", no_wrap=True),
        gap=1 if any(len(model.name) > _LONG_NAME for model in models) else 2,
    )
    for model in models:
        traffic, queued = model.traffic, sum(flow.queued for flow in model.traffic.stages.values())
        is_active = traffic.requests_per_second or traffic.errors_per_second or queued
        rows.add_row(
            Text(inert(model.name)),
            Text(model.state, _STATE_STYLES[model.state]),
            amount(traffic.requests_per_second if is_active else None),
            Text(
                amount(traffic.errors_per_second if is_active else None), _red_if(traffic.errors_per_second)
            ),
            duration(traffic.p50_ms),
            duration(traffic.p95_ms),
            amount(queued if is_active else None),
            _slowest(traffic),
        )
    return rows


def _slowest(traffic: TrafficOverview) -> Text:
    if traffic.slowest is None:
        return Text("-")
    flow = traffic.stages[traffic.slowest]
    if flow.work_ms is None:
        return Text(f"in {traffic.slowest}", "bold red")
    return Text.assemble((traffic.slowest, "bold yellow"), f" {duration((flow.wait_ms or 0) + flow.work_ms)}")


def _pools(pools: Sequence[PoolOverview]) -> Table:
    headers = (f"{stage}\nready  run  queue" for stage in STAGES)
    rows = table(Column("\npool", overflow="fold"), *figures(*headers), gap=3)
    for pool in pools:
        cells = (_crew(pool.crews[stage], pool.traffic.stages[stage].queued) for stage in STAGES)
        rows.add_row(Text(inert(pool.name)), *cells)
    return rows


def _crew(crew: StageOverview, queued: int) -> Text:
    return Text.assemble(
        _replicas(crew), f"{amount(crew.running):>5}", (f"{amount(queued):>7}", "yellow" if queued else "")
    )


def _stages(model: ModelOverview, pool: PoolOverview) -> Table:
    rows = table(
        Column("stage"), *figures("replicas", "running", "queue", "wait", "work", "batch"), Column("")
    )
    for stage in STAGES:
        flow, crew, is_slowest = (
            model.traffic.stages[stage],
            pool.crews[stage],
            stage == model.traffic.slowest,
        )
        rows.add_row(
            stage,
            _replicas(crew),
            amount(crew.running),
            amount(flow.queued),
            duration(flow.wait_ms),
            duration(flow.work_ms),
            amount(flow.batch),
            "slowest" if is_slowest else "held up by the next" if flow.held_up else "",
            style="bold yellow" if is_slowest else None,
        )
    return rows


def _facts(model: ModelOverview, pool: PoolOverview) -> Text:
    facts = {
        "pool": pool.name,
        "task": model.task,
        "engine": model.engine,
        "batches of up to": model.max_batch,
    }
    return Text(inert(", ".join(f"{name} {fact}" for name, fact in facts.items() if fact)), "dim")


def _replicas(crew: StageOverview) -> Text:
    """Those that are ready, of all."""
    ready = sum(replica.ready for replica in crew.replicas)
    return Text(f"{ready}/{len(crew.replicas)}", _red_if(ready < max(len(crew.replicas), 1)))


def _red_if(condition: object) -> str:
    return "red" if condition else ""
