"""Draws the rollouts in `batchyard status`: each update's state, and its figures beside the serving ones."""

from collections.abc import Iterator, Sequence

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from batchyard.messages import RolloutProgress
from batchyard.telemetry.overview import ModelOverview
from batchyard.tools.terminal import escape_controls, format_duration, number_columns, plain_table

_STATE_STYLES = {"rejected": "bold red", "waiting": "bold yellow", "testing": "bold green"}
"""The states are in order of urgency."""


def draw(models: Sequence[ModelOverview], most: int) -> Iterator[RenderableType]:
    """Yield the `most` most urgent rollouts, each after a blank line, and a count of the rest."""
    rollouts = [(model.name, model.rollout) for model in models if model.rollout]
    rollouts.sort(key=lambda each: list(_STATE_STYLES).index(each[1].state))
    for name, rollout in rollouts[:most]:
        yield ""
        yield Text.assemble(
            "Update of ",
            (escape_controls(name), "bold"),
            escape_controls(f" to {rollout.revision} ({rollout.mode}): "),
            (rollout.state, _STATE_STYLES[rollout.state]),
        )
        yield _indented(Text(escape_controls(rollout.message), "red" if rollout.error else "dim"))
        if rollout.mode != "immediate":
            yield _indented(_figures(rollout))
    if rest := rollouts[most:]:
        yield Text(f"and {len(rest)} more with an update: --once lists all", "dim")


def _figures(rollout: RolloutProgress) -> Table:
    table = plain_table(
        Column(""), *number_columns("errors", "p50", "p99", "requests", "agreement", "dropped")
    )
    table.add_row(
        "candidate",
        _percent(rollout.error_rate),
        format_duration(rollout.p50_ms),
        format_duration(rollout.p99_ms),
        f"{rollout.requests}/{rollout.min_requests}",
        _percent(rollout.agreement),
        str(rollout.dropped),
    )
    table.add_row(
        "serving",
        _percent(rollout.serving_error_rate),
        format_duration(rollout.serving_p50_ms),
        format_duration(rollout.serving_p99_ms),
    )
    return table


def _indented(part: RenderableType) -> Padding:
    return Padding.indent(part, 2)


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{100 * share:.4g}%"
