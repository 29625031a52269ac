"""Finds Mosec's best settings, then measures it and Batchyard in interleaved rounds."""

import argparse
import statistics
import sys

import numpy as np
import uvloop

from batchyard.hardware import usable_cpus
from benchmarks import hub, load, sealing, servers, workload
from benchmarks.load import Result
from benchmarks.servers import Server


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=15, help="measured in each round, for each server")
    options = parser.parse_args()
    if not sealing.is_sealed():
        hub.folder(workload.MODEL)
    sealing.seal()

    best = tune(options.seconds * 2 / 3)
    with servers.batchyard() as ours, servers.mosec(*best) as peer:
        check_answers(ours, peer)
        results: dict[Server, list[Result]] = {ours: [], peer: []}
        for number in range(options.rounds):
            for server in (peer, ours) if number % 2 else (ours, peer):
                results[server].append(run(server, options.seconds, f"round {number + 1}"))
    report(results)


def run(server: Server, seconds: float, label: str) -> Result:
    result = uvloop.run(load.measure(server.port, seconds))
    print(f"{label:8} {server.name:32} {result.rate:6.1f} requests/s", flush=True)
    return result


def tune(seconds: float) -> tuple[int, int]:
    """The batch size and number of workers at which Mosec is fastest."""
    rates = {}
    for settings in dict.fromkeys([*((batch, 1) for batch in (1, 2, 4, 8, 32)), (1, usable_cpus())]):
        with servers.mosec(*settings) as peer:
            rates[settings] = run(peer, seconds, "tuning").rate
    return max(rates, key=rates.__getitem__)


def check_answers(ours: Server, peer: Server) -> None:
    worst = min(np.dot(ours.embed(text), peer.embed(text)) for text in workload.texts()[:50])
    if worst < 0.9999:
        sys.exit(f"the servers do not give the same vectors: a cosine of {worst:.5f}")


def report(results: dict[Server, list[Result]]) -> None:
    print(f"\n{workload.CALLERS} callers, {usable_cpus()} cores, medians of the rounds\n")
    print("| Server | Requests/s | Range | p50 ms | p99 ms | Mean batch |\n|" + " --- |" * 6)
    for server, rounds in results.items():
        rates, batches = [each.rate for each in rounds], [each.batch for each in rounds if each.batch]
        cells = [
            server.name,
            f"{statistics.median(rates):.1f}",
            f"{min(rates):.1f} to {max(rates):.1f}",
            f"{statistics.median(each.p50 for each in rounds) * 1000:.0f}",
            f"{statistics.median(each.p99 for each in rounds) * 1000:.0f}",
            f"{statistics.median(batches):.1f}" if batches else "",
        ]
        print(f"| {' | '.join(cells)} |")
    ratios = [ours.rate / peer.rate for ours, peer in zip(*results.values(), strict=True)]
    print(f"\nBatchyard / Mosec: {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})")


if __name__ == "__main__":
    main()
