"""Measures the throughput, memory and first answers of a thousand adapters of MiniLM in one pool.

The adapters have rank 8 on query and value. The pool starts with one of them, and its memory is read after 64
callers have loaded it for a while. The others are then declared. The first 50 and the last 50 of those are
called one at a time while cold, and then again with the same short text. The difference is what a cold start
costs, with the pool nearly empty and nearly full.

Once every adapter is loaded on the final engine, the pool takes turns with a second stack that serves only
the base. `fine_tune_traffic` describes the requests. The idle stack is not frozen, so its CPU time during the
other's turns is printed. Last, the memory is read again. It is the proportional set size of all the stack's
processes, with Redis and the gateway, and the second stack is running at both readings.
"""

import statistics
import time
from collections.abc import Sequence

import numpy as np
import uvloop

from batchyard.messages import Stage
from benchmarks import adapters, checked_requests, load, stack
from benchmarks.load import BenchmarkError, CheckedRequest
from benchmarks.pools import fine_tune_traffic
from benchmarks.pools.fine_tune_traffic import FineTuneTraffic, MeasuredServer
from benchmarks.pools.options import PoolOptions
from benchmarks.processes import memory
from benchmarks.scenario import Target, latencies, ms, print_row

MIN_RATIO = 0.85
MEMORY_FACTOR, MEMORY_ALLOWANCE = 1.5, 200 * 2**20
COLD_SECONDS = 0.1
COLD_SAMPLES = 50
MAX_CHECKS = 240


def run(options: PoolOptions) -> list[Target]:
    traffic = fine_tune_traffic.build(options.adapters, options.short_texts)
    first, *others = traffic.models(engine=options.engine)
    with (
        fine_tune_traffic.serving_base(traffic, options.engine) as base,
        stack.serving(stack.pool(), first) as served,
    ):
        base.send(options.seconds)
        with_one = _memory_with_one(served, traffic, options.seconds)
        started = time.perf_counter()
        served.add("others", *others)
        print_row(
            f"{len(others):,} more adapters declared", f"ready in {time.perf_counter() - started:.1f} s"
        )
        cold_starts = _load_adapters(served, list(traffic.folders))
        throughput = _compare(served, traffic, base, options)
        return [throughput, _check_memory(with_one, _memory(served), traffic), *cold_starts]


def _memory_with_one(served: stack.Stack, traffic: FineTuneTraffic, seconds: float) -> dict[str, int]:
    name = next(iter(traffic.folders))
    print_row("the adapters' engine", served.wait_for_engine(name))
    requests = [CheckedRequest(name, each.body) for each in traffic.requests]
    fine_tune_traffic.from_stack(name, served, requests).send(2 * seconds)
    return _memory(served)


def _memory(served: stack.Stack) -> dict[str, int]:
    roles = stack.processes_by_role(served.program.process.pid)
    return {role: memory(processes) for role, processes in roles.items()}


def _load_adapters(served: stack.Stack, names: Sequence[str]) -> list[Target]:
    """Load every adapter after the first, and time the first answers of the earliest and the latest."""
    count = min(COLD_SAMPLES, (len(names) - 1) // 2)
    early = _time_cold_starts(served, names[1 : 1 + count])
    started = time.perf_counter()
    fine_tune_traffic.load_all(served, names[:-count])
    print_row(f"{len(names) - count:,} adapters loaded", f"in {time.perf_counter() - started:.1f} s")
    late = _time_cold_starts(served, names[-count:])
    fine_tune_traffic.load_all(served, names[-count:])
    return [early, late]


def _time_cold_starts(served: stack.Stack, names: Sequence[str]) -> Target:
    models = served.models()
    if warm := [name for name in names if models[name]["state"] != "cold"]:
        raise BenchmarkError(f"{warm[0]} was loaded before its first request")
    texts = checked_requests.short_texts()
    requests = [checked_requests.of_json(*each, None) for each in zip(names, texts, strict=False)]
    first, second = served.send(*requests), served.send(*requests)
    subject = f"cold start beside {sum(each['state'] == 'loaded' for each in models.values()):,} loaded"
    print_row(subject, latencies(first))
    print_row("  the same when warm", latencies(second))
    extra = [one.latency - other.latency for one, other in zip(first, second, strict=True)]
    median, p95 = np.percentile(extra, [50, 95])
    measured = f"{ms(median)} more than warm at the median, {ms(p95)} at p95"
    return Target(subject, measured, f"under {ms(COLD_SECONDS)} at p95", bool(p95 < COLD_SECONDS))


def _compare(
    served: stack.Stack, traffic: FineTuneTraffic, base: MeasuredServer, options: PoolOptions
) -> Target:
    tuned = fine_tune_traffic.from_stack("the adapters", served, traffic.requests)
    sample = traffic.with_checks()[:MAX_CHECKS]
    uvloop.run(load.send_all(served.port, sample))
    tuned.send(options.seconds)
    loads, before = served.loads(), [each.cpu_so_far()[stack.TOTAL] for each in (tuned, base)]
    fine_tune_traffic.run_rounds([tuned, base], options)
    for server, cpu_before in zip((tuned, base), before, strict=True):
        _print_costs(server)
        resting = server.cpu_so_far()[stack.TOTAL] - cpu_before - server.cpu[stack.TOTAL]
        print_row("  CPU outside its turns", f"{resting / (options.rounds * options.seconds):.1%} of a core")
    if loads := served.loads() - loads:
        raise BenchmarkError(f"the adapters were not all warm: infer loaded {loads:,} during the rounds")
    checked = len(sample) + sum(each.model in traffic.checked for each in tuned.samples)
    print_row("answers equal to PEFT's", f"all {checked:,} checked, of {len(traffic.checked)} adapters")
    ratio, described = tuned.share_of(base)
    subject, wanted = f"{options.adapters:,} adapters", f"at least {MIN_RATIO:.0%}"
    return Target(subject, f"{described} of the base's rate", wanted, ratio >= MIN_RATIO)


def _print_costs(server: MeasuredServer) -> None:
    count = len(server.samples)
    print_row(server.name, f"{statistics.median(server.rates):,.1f} requests/s, {latencies(server.samples)}")
    # Each of a batch's items reports its size, so the harmonic mean over items is the mean over batches.
    sizes = {
        stage: statistics.harmonic_mean([load.batch_size(each.timing, stage) for each in server.samples])
        for stage in Stage
    }
    print_row("  mean batch", ", ".join(f"{stage} {size:.1f}" for stage, size in sizes.items()))
    costs = ", ".join(f"{role} {seconds / count * 1e6:,.0f}" for role, seconds in server.cpu.items())
    print_row("  CPU a request, in microseconds", costs)


def _check_memory(before: dict[str, int], after: dict[str, int], traffic: FineTuneTraffic) -> Target:
    for role in after:
        print_row(f"memory, {role}", f"{_mib(before[role])} with one, {_mib(after[role])} with all")
    files, added = adapters.size(list(traffic.folders.values())), after[stack.TOTAL] - before[stack.TOTAL]
    limit = MEMORY_FACTOR * files + MEMORY_ALLOWANCE
    wanted = f"at most {MEMORY_FACTOR} x {_mib(files)} + {_mib(MEMORY_ALLOWANCE)} = {_mib(limit)}"
    return Target(f"{len(traffic.folders):,} adapters", f"added {_mib(added)}", wanted, added <= limit)


def _mib(size: float) -> str:
    return f"{size / 2**20:,.0f} MiB"
