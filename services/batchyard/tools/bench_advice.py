"""Finds the bottleneck in what `batchyard bench` measured, and suggests settings that would relieve it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from batchyard.messages import Stage
from batchyard.policy.request_stats import slowest
from batchyard.telemetry.overview import StageTraffic, TrafficOverview
from batchyard.tools.bench_stats import LevelStats, time_in_stage
from batchyard.tools.terminal import format_duration, format_number

OWN_CPU_LIMIT = 0.85
"""When `bench` uses this share of a core, it is the bottleneck itself."""
NEAR_THE_BEST = 0.9
"""A rate that reaches this share of the best counts as equal, because short runs differ by that much."""
COMPETING_SHARE = 0.05
"""Another model competes with the measured one when it takes this share of a replica's time."""
MOSTLY_IDLE = 0.5
"""A stage is mostly idle when the model's code runs for less than this share of its time."""
FULL_BATCH = 0.75
"""Batches count as full when their mean size reaches this share of the limit."""
BATCHING_PAYS = 0.7
"""Batching pays when an item in a large batch costs at most this share of one in a small batch."""


@dataclass(frozen=True)
class ServingSetup:
    """How the model was served during the run. `--json` prints these fields."""

    model: str
    pool: str
    replicas: dict[Stage, int]
    engine: str | None
    """The engine's name, or None for a custom model."""
    optimizing: bool
    max_batch: int | None
    neighbours: list[str]
    """The other models that competed for the pool."""
    faster_precisions: tuple[str, ...] = ()
    """The precisions that the server expects to be faster on its own hardware."""


@dataclass(frozen=True)
class Advice:
    """The bottleneck, and what to do about it. `--json` prints these fields."""

    bottleneck: str
    """The name of a stage, or `gateway`, `network` or `bench`."""
    finding: str
    steps: list[str]
    notes: list[str]


def advise(levels: Sequence[LevelStats], setup: ServingSetup) -> Advice | None:
    """Return advice for the heaviest load that got any answer, or None if no load did."""
    if not (answered := sorted((each for each in levels if each.answered), key=lambda each: each.callers)):
        return None
    return Advice(*_find_bottleneck(answered[0], answered[-1], setup), list(_notes(answered, levels, setup)))


def _find_bottleneck(light: LevelStats, heavy: LevelStats, setup: ServingSetup) -> tuple[str, str, list[str]]:
    """Return the bottleneck's name, a sentence of evidence, and the steps to take."""
    if heavy.own_cpu >= OWN_CPU_LIMIT:
        finding = (
            "This command is the limit: "
            f"it used {heavy.own_cpu:.0%} of its one core, and the server can do more."
        )
        return "bench", finding, ["Run several at once, on other machines, and add up their rates."]
    stage = slowest(heavy.stages, {})
    longest = max(map(time_in_stage, heavy.stages.values()))
    whole = sum(map(time_in_stage, heavy.stages.values())) + heavy.gateway_ms + heavy.outside_ms
    of_all = f"of a request's {format_duration(whole)} with {_callers(heavy)}"
    if heavy.outside_ms > max(longest, heavy.gateway_ms):
        finding = (
            "The way to the gateway is the bottleneck: "
            f"{format_duration(heavy.outside_ms)} {of_all} pass before or after it."
        )
        nearer = (
            "Run this nearer to the server, with no `kubectl port-forward`, "
            "and on cores that the server does not use."
        )
        return "network", finding, [nearer, *_GATEWAY_STEPS]
    if stage is None or heavy.gateway_ms > longest:
        finding = (
            "The gateway and Redis are the bottleneck: "
            f"{format_duration(heavy.gateway_ms)} {of_all} pass in no stage."
        )
        return "gateway", finding, list(_GATEWAY_STEPS)
    stats = heavy.stages[stage]
    finding = (
        f"{stage.capitalize()} is the bottleneck: {of_all}, {format_duration(stats.wait_ms)} "
        f"go to waiting for it and {format_duration(stats.work_ms)} to its work."
    )
    if backpressured := [each for each in Stage if heavy.stages[each].held_up and each is not stage]:
        finding += f" Items wait in {' and '.join(backpressured)} only because there is no room further on."
    return stage.value, finding, list(_steps(stage, light, heavy, setup))


_GATEWAY_STEPS = (
    "Send lists of inputs, which pay for the gateway once.",
    "On a cluster, raise the chart's `gateway.replicas`.",
)


def _steps(stage: Stage, light: LevelStats, heavy: LevelStats, setup: ServingSetup) -> Iterator[str]:
    """Yield the steps that would speed up a stage, the cheapest first."""
    if setup.neighbours:
        others = ", ".join(setup.neighbours[:3]) + (" and others" if setup.neighbours[3:] else "")
        yield (
            f"It took turns with {others}. "
            "Put `dedicatedPool` in place of `pool` to give it its own processes."
        )
    stats = heavy.stages[stage]
    busy = _busy_share(stage, heavy, setup)
    if busy < MOSTLY_IDLE and (stats.wait_ms or 0) > (stats.work_ms or 0):
        if stage is Stage.INFER and not _batches_are_full(heavy, setup):
            yield "Batches wait and are not full. If `batching.maxWaitMilliseconds` is set, lower it."
        yield (
            f"The model's own work keeps {stage} busy only {busy:.0%} of the time. "
            "If the rest goes to moving items, or the machine is short of cores, send lists or add cores."
        )
    elif stage is Stage.INFER:
        yield from _batching_steps(light, heavy, setup)
        yield from _engine_steps(setup)
    elif setup.engine is None:
        yield f"Make the processor's `{stage}` quicker: `batchyard check` runs it where a profiler works."
    elif stage is Stage.PREPROCESS:
        yield "Send smaller inputs, such as pictures that are already near the model's size."
    count = setup.replicas[stage]
    yield (
        f"Add to its {count} replica{'s' * (count != 1)}, if there is hardware to spare: "
        f"{_pool_field(f'{stage}.minReplicas', setup)} works anywhere, and `{stage}.maxReplicas` and "
        f"`{stage}.targetRequests` govern how many are added under load."
    )


def _batching_steps(light: LevelStats, heavy: LevelStats, setup: ServingSetup) -> Iterator[str]:
    small, large = light.stages[Stage.INFER], heavy.stages[Stage.INFER]
    if not (small.batch and small.work_ms and large.batch and large.work_ms):
        return
    if large.batch < 2 * small.batch:  # The batches were too alike to show what a larger one costs.
        if _batches_are_full(heavy, setup):
            yield f"Batches are full at {setup.max_batch}: try a larger `batching.maxSize`."
        return
    before, after = small.work_ms / small.batch, large.work_ms / large.batch
    costs = (
        f"an item costs {format_duration(before)} in a batch of {format_number(small.batch)}, "
        f"and {format_duration(after)} in one of {format_number(large.batch)}"
    )
    if after > BATCHING_PAYS * before:
        if setup.engine is None:
            yield (
                f"Batching gains little: {costs}. "
                "Have `predict` compute its batch at once, and not item by item."
            )
        else:
            yield (
                f"Batching gains little: {costs}. "
                "A smaller `batching.maxSize` may answer sooner at the same rate."
            )
    elif _batches_are_full(heavy, setup):
        yield f"Batches are full, and they pay: {costs}. Raise `batching.maxSize` above {setup.max_batch}."


_PRECISION_STEPS = {
    "float32": "The server's CPU is slow in this model's precision: set `precision: float32`.",
    "bfloat16": (
        "The server's CPU has bfloat16 instructions: set `precision: bfloat16` with `engine: auto`. "
        "The answers change only slightly."
    ),
    "int8": "Try `precision: int8` with `engine: auto`, and check that its answers are good enough.",
}


def _engine_steps(setup: ServingSetup) -> Iterator[str]:
    yield from (step for name, step in _PRECISION_STEPS.items() if name in setup.faster_precisions)
    if setup.engine == "torch":
        yield (
            "It runs on eager torch. Try `engine: auto` on a CPU, "
            "if that is not set, or `engine: compile` on a GPU."
        )
    yield (
        f"On a cluster, give it a GPU with {_pool_field('infer.gpus', setup)}, "
        "or cores with `infer.resources.limits`."
    )


def _notes(
    answered: Sequence[LevelStats], levels: Sequence[LevelStats], setup: ServingSetup
) -> Iterator[str]:
    """Yield the remarks that qualify the figures."""
    best = max(each.requests_per_second for each in answered)
    enough = next(each for each in answered if each.requests_per_second >= NEAR_THE_BEST * best)
    if enough is not answered[-1]:
        yield (
            f"The rate levels off with {_callers(enough)}, "
            f"at {format_number(enough.requests_per_second)} a second "
            f"and a p95 of {format_duration(enough.p95_ms)}. More only wait longer."
        )
    elif len(answered) > 1:
        yield f"The rate was still rising with {_callers(enough)}: try `--callers {enough.callers * 2}`."
    if setup.optimizing:
        yield (
            "A faster engine was being built meanwhile, which took CPU time. Run this again when it is done."
        )
    if refused := sum(each.refused for each in levels):
        yield f"{refused} requests got a 429. To let more wait, raise `maxQueued` or `timeoutSeconds`."
    if late := next((each for each in levels if each.unanswered), None):
        yield (
            f"With {_callers(late)}, {late.unanswered} requests were cut off, "
            "so those times are too low: raise `--seconds`."
        )


def competes(traffic: TrafficOverview) -> bool:
    """Return whether a model's traffic takes enough of some stage's time to slow another model."""
    each_ms = max(_work_per_item_ms(Stage(stage), stats) for stage, stats in traffic.stages.items())
    return traffic.requests_per_second * each_ms / 1000 >= COMPETING_SHARE


def _busy_share(stage: Stage, level: LevelStats, setup: ServingSetup) -> float:
    """Return the share of a stage's time, over all its replicas, in which the model's own code ran."""
    each_ms = _work_per_item_ms(stage, level.stages[stage])
    return level.items_per_second * each_ms / 1000 / max(setup.replicas[stage], 1)


def _work_per_item_ms(stage: Stage, stats: StageTraffic) -> float:
    """Return the work on one item. Infer reports its work for a whole batch, and the workers for one item."""
    return (stats.work_ms or 0) / ((stats.batch or 1) if stage is Stage.INFER else 1)


def _batches_are_full(level: LevelStats, setup: ServingSetup) -> bool:
    return (level.stages[Stage.INFER].batch or 0) >= FULL_BATCH * (setup.max_batch or float("inf"))


def _pool_field(path: str, setup: ServingSetup) -> str:
    return (
        f"`dedicatedPool.{path}`" if setup.pool == setup.model else f"`{path}` in the ModelPool {setup.pool}"
    )


def _callers(level: LevelStats) -> str:
    return f"{level.callers} caller{'s' * (level.callers != 1)}"
