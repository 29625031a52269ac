import re
from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from batchyard.gateway.http.headers import server_timing
from batchyard.messages import Stage, StageTiming
from batchyard.resources.specs import parse_model
from batchyard.telemetry.overview import StageTraffic
from batchyard.tools.bench_advice import ServingSetup, advise, competes
from batchyard.tools.bench_stats import LevelSamples, LevelStats
from tests.tools.overviews import traffic

CUSTOM = ServingSetup("m", "m", dict.fromkeys(Stage, 1), None, False, 32, [])
BUILT_IN = replace(CUSTOM, engine="torch", faster_precisions=("int8",))


def stage_traffic(wait=1, work=1, batch=1, held_up=False):
    return StageTraffic(0, wait, work, batch, held_up)


def level(callers=64, rate=100, **changes):
    stages = {stage: changes.pop(stage.value, stage_traffic()) for stage in Stage}
    return replace(LevelStats(callers, 500, 0, 0, 0, rate, rate, 10, 20, stages, 1, 1, 0.1, None), **changes)


ALONE = level(1, 20, infer=stage_traffic(1, 40))
CASES = [
    (
        level(preprocess=stage_traffic(600, 10)),
        CUSTOM,
        "preprocess",
        "processor's `preprocess`",
        "smaller inputs",
    ),
    (level(preprocess=stage_traffic(600, 10)), BUILT_IN, "preprocess", "smaller inputs", "processor's"),
    (
        level(postprocess=stage_traffic(600, 10)),
        CUSTOM,
        "postprocess",
        "`dedicatedPool.postprocess.minReplicas`",
        "infer",
    ),
    (
        level(infer=stage_traffic(300, 300, 32)),
        BUILT_IN,
        "infer",
        "Raise `batching.maxSize` above 32",
        "gains little",
    ),
    (level(infer=stage_traffic(300, 300, 32)), BUILT_IN, "infer", "`precision: int8`", "`predict`"),
    (level(infer=stage_traffic(100, 100, 8)), CUSTOM, "infer", "`dedicatedPool.infer.gpus`", "maxSize"),
    (
        level(rate=25, infer=stage_traffic(1280, 1280, 32)),
        CUSTOM,
        "infer",
        "Have `predict` compute",
        "precision",
    ),
    (
        level(rate=25, infer=stage_traffic(900, 40)),
        replace(CUSTOM, max_batch=1),
        "infer",
        "larger `batching.maxSize`",
        "gains",
    ),
    (level(infer=stage_traffic(500, 5, 8)), CUSTOM, "infer", "`batching.maxWaitMilliseconds`", "gpus"),
    (
        level(preprocess=stage_traffic(5000, 1, held_up=True), infer=stage_traffic(300, 300, 32)),
        replace(CUSTOM, pool="shared", neighbours=["other"]),
        "infer",
        "turns with other. Put `dedicatedPool`",
        "dedicatedPool.infer",
    ),
    (level(gateway_ms=30), CUSTOM, "gateway", "`gateway.replicas`", "minReplicas"),
    (level(outside_ms=30), CUSTOM, "network", "port-forward", "minReplicas"),
    (level(own_cpu=0.97, infer=stage_traffic(30, 1)), CUSTOM, "bench", "other machines", "minReplicas"),
]


@pytest.mark.parametrize(("heavy", "setup", "bottleneck", "present", "absent"), CASES)
def test_the_advice_fits_the_bottleneck(heavy, setup, bottleneck, present, absent):
    advice = advise([ALONE, heavy], setup)
    steps = " ".join(advice.steps)
    assert (advice.bottleneck, present in steps, absent in steps) == (bottleneck, True, False), steps


@pytest.mark.parametrize(
    ("faster", "advised"),
    [
        ((), []),
        (("bfloat16",), ["bfloat16"]),
        (("float32", "int8"), ["float32", "int8"]),
        (("bfloat16", "from-a-later-release"), ["bfloat16"]),
    ],
)
def test_a_precision_is_advised_only_if_the_server_expects_it_to_pay(faster, advised):
    setup = replace(BUILT_IN, faster_precisions=faster)
    steps = advise([ALONE, level(infer=stage_traffic(300, 300, 32))], setup).steps
    assert re.findall(r"`precision: (\w+)`", " ".join(steps)) == advised


def test_every_field_that_is_named_exists():
    spec = parse_model("m", {"source": "hf://a/b", "dedicatedPool": {}}).model_dump(by_alias=True)
    values = yaml.safe_load((Path(__file__).parents[2] / "charts/batchyard/values.yaml").read_text())
    fields = spec | spec["dedicatedPool"] | {"gateway": values["gateway"]}
    advices = [advise([ALONE, replace(heavy, refused=1)], setup) for heavy, setup, *_ in CASES]
    text = " ".join(line for each in advices for line in each.steps + each.notes)
    named = set(re.findall(r"`([\w.]+)(?:: \w+)?`", text)) - {"predict"}
    assert len(named) > 15
    for path in named:
        within = fields
        for part in path.split("."):
            assert part in within, path
            within = within[part]


@pytest.mark.parametrize(
    ("levels", "setup", "note"),
    [
        ([ALONE, level(16, 95), level(64, 100)], CUSTOM, "levels off with 16 callers"),
        ([ALONE, level(16, 50), level(64, 100)], CUSTOM, "try `--callers 128`"),
        ([ALONE], replace(BUILT_IN, optimizing=True), "engine was being built"),
        ([ALONE, level(refused=9)], CUSTOM, "9 requests got a 429"),
        ([ALONE, level(answered=0, unanswered=64)], CUSTOM, "64 requests were cut off"),
    ],
)
def test_what_qualifies_the_figures_is_noted(levels, setup, note):
    assert note in " ".join(advise(levels, setup).notes)


def test_there_is_no_advice_without_an_answer():
    assert advise([level(answered=0)], CUSTOM) is None


def test_a_neighbour_counts_by_its_work():
    busy = traffic("infer", 5)
    assert (competes(busy), competes(replace(busy, requests_per_second=1))) == (True, False)


def test_a_level_is_worked_out_from_the_gateways_own_header():
    samples = LevelSamples()
    for n in range(1, 101):
        timings = [StageTiming(stage, 2, 10 * (at + 1), n % 2 + 1, True) for at, stage in enumerate(Stage)]
        timings[1].backpressured, timings[2].backpressured = n > 40, n > 60
        samples.add_answer(0.1 + n / 1000, 3, server_timing(timings, 0.07))
    found = samples.summarize(4, 2, 0, 0.5, dict.fromkeys(Stage, 0))
    assert not found.stages[Stage.POSTPROCESS].held_up
    assert found.stages[Stage.INFER] == stage_traffic(2, 20, 1.5, held_up=True)
    assert (found.requests_per_second, found.items_per_second, found.p50_ms, found.p95_ms) == (
        50,
        150,
        150,
        195,
    )
    assert (found.gateway_ms, found.outside_ms, found.own_cpu) == (4, 80.5, 0.25)
