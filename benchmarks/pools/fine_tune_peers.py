"""Compares a thousand adapters in Batchyard with a process that switches them, and with merged checkpoints.

Four servers take turns on the traffic of `fine_tune_traffic`: the base alone, the adapters, and two peers.

The first peer is one FastAPI process on torch. It holds every adapter's weights in memory, takes all the
requests that are waiting, and runs them by adapter, each group after a hot swap with PEFT.

The second is Batchyard with each adapter merged into a full checkpoint. A thousand of those take 85 GiB, so
only the adapters whose answers are checked are really merged, and the others are hard links to these. Each is
still a model of its own, and the cache has room for 64. They run on torch, since each would need an export of
its own. The links favour this peer, because every load finds its file in the page cache.
"""

import itertools
import json
import statistics
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import uvloop

from benchmarks import adapters, hub, load, stack
from benchmarks.checkpoints import MINILM
from benchmarks.load import CheckedRequest
from benchmarks.pools import fine_tune_traffic
from benchmarks.pools.fine_tune_traffic import CALLERS, FineTuneTraffic, MeasuredServer
from benchmarks.pools.options import PoolOptions
from benchmarks.processes import cpu_seconds
from benchmarks.scenario import Target, latencies, print_row
from benchmarks.speed import contestants
from benchmarks.speed.workloads import Workload

MAX_MERGED_MODELS = 64


def run(options: PoolOptions) -> list[Target]:
    traffic = fine_tune_traffic.build(options.adapters, options.short_texts)
    with (
        fine_tune_traffic.serving_base(traffic, options.engine) as base,
        _serving_adapters(traffic, options.engine) as ours,
        _switching(traffic) as switching,
        _serving_merged(traffic) as merged,
    ):
        servers = base, ours, switching, merged
        for server in servers:  # A slow peer's turns may reach none of the checked requests.
            uvloop.run(load.send_all(server.port, [each for each in server.requests if each.is_right][:20]))
            server.send(options.seconds / 2)
        fine_tune_traffic.run_rounds(servers, options)
    for server in servers:
        rate, cpu = statistics.median(server.rates), server.cpu[stack.TOTAL] / len(server.samples)
        print_row(server.name, f"{rate:,.1f} requests/s, {server.share_of(base)[1]} of the base's rate")
        print_row("", f"{cpu * 1000:.1f} ms of CPU a request, {latencies(server.samples)}")
    ratios = {peer.name: ours.share_of(peer)[0] for peer in (switching, merged)}
    return [
        Target(f"{options.adapters:,} adapters / {name}", f"{ratio:.1f} times the rate", "over 1", ratio > 1)
        for name, ratio in ratios.items()
    ]


@contextmanager
def _serving_adapters(traffic: FineTuneTraffic, engine: str) -> Iterator[MeasuredServer]:
    with stack.serving(stack.pool(), *traffic.models(engine=engine)) as served:
        print_row("the adapters' engine", fine_tune_traffic.load_all(served, list(traffic.folders)))
        yield fine_tune_traffic.from_stack("the adapters", served, traffic.requests)


@contextmanager
def _switching(traffic: FineTuneTraffic) -> Iterator[MeasuredServer]:
    def naming_adapter(request: CheckedRequest) -> CheckedRequest:
        body = json.loads(request.body) | {"adapter": traffic.folders[request.model].name}
        return replace(request, model="text", body=json.dumps(body).encode())

    workload = Workload("text", CALLERS, list(map(naming_adapter, traffic.requests)), resource={})
    setting = contestants.PeerSetting(batch=CALLERS, workers=1)
    env = {"PEER_ADAPTERS": str(next(iter(traffic.folders.values())).parent)}
    with contestants.start_peer(contestants.PEFT, setting, workload, env) as peer:
        yield MeasuredServer(
            peer.name, peer.port, workload.requests, lambda: {stack.TOTAL: cpu_seconds(peer.processes())}
        )


@contextmanager
def _serving_merged(traffic: FineTuneTraffic) -> Iterator[MeasuredServer]:
    with tempfile.TemporaryDirectory() as folder:
        folders = {name: Path(folder, name) for name in traffic.folders}
        for name in traffic.checked:
            adapters.merge(hub.folder(MINILM), traffic.folders[name], folders[name])
        links = [path for name, path in folders.items() if name not in traffic.checked]
        for name, path in zip(itertools.cycle(traffic.checked), links):
            adapters.link(folders[name], path)
        print_row(
            "merged checkpoints",
            f"{len(traffic.checked)} on the disk and {len(links):,} hard links to them,"
            f" on torch, with room for {MAX_MERGED_MODELS} in the cache",
        )
        models = replace(traffic, folders=folders).models(engine="torch", timeoutSeconds=600)
        with stack.serving(stack.pool(cache={"maxModels": MAX_MERGED_MODELS}), *models) as served:
            yield fine_tune_traffic.from_stack("merged checkpoints", served, traffic.requests)
