"""Measures how models fare when they share a pool. The exit status is 1 if a target is missed."""

import argparse
import sys
import time
import traceback

from batchyard.hardware import usable_cpus
from benchmarks import hub, sealing
from benchmarks.pools import checkpoints, crowded, leak, noisy, scale, slow_load
from benchmarks.pools.scenario import Options, Target

SCENARIOS = {"noisy": noisy, "slow-load": slow_load, "crowded": crowded, "leak": leak, "scale": scale}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pools", description=__doc__)
    parser.add_argument("scenarios", nargs="*", metavar="SCENARIO", help=f"{', '.join(SCENARIOS)}; or all")
    parser.add_argument("--quick", action="store_true", help="a trial of the scripts, too small to judge by")
    parser.add_argument("--engine", choices=["auto", "torch", "onnx"], default="auto", help="for crowded")
    given = parser.parse_args()
    if unknown := [name for name in given.scenarios if name not in SCENARIOS]:
        parser.error(f"there is no scenario {unknown[0]!r}: choose from {', '.join(SCENARIOS)}")
    if not sealing.is_sealed():
        for repo in checkpoints.REPOS:
            hub.folder(repo)
    sealing.seal()

    options = Options(given.quick, given.engine)
    targets = [target for name in given.scenarios or SCENARIOS for target in run(name, options)]
    print(f"\nOn {usable_cpus()} cores{', in a quick trial' if options.quick else ''}:", *targets, sep="\n")
    sys.exit(0 if all(target.met for target in targets) else 1)


def run(name: str, options: Options) -> list[Target]:
    print(f"\n== {name}: {str(SCENARIOS[name].__doc__).splitlines()[0]}", flush=True)
    started = time.monotonic()
    try:
        targets: list[Target] = SCENARIOS[name].run(options)
    except Exception:  # the other scenarios still have something to say
        traceback.print_exc()
        targets = [Target(name, "the run failed", "every answer a 200, and right", met=False)]
    print(*targets, f"({time.monotonic() - started:.0f} s)", sep="\n", flush=True)
    return targets


if __name__ == "__main__":
    main()
