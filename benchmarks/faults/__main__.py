"""Measures what callers see of faults and of overload. The exit status is 1 if a target is missed."""

import argparse
import signal

from benchmarks import checkpoints, hub, isolation
from benchmarks.faults import chaos, overload, schedule, small_shm
from benchmarks.scenario import ScenarioOptions, run_all

SCENARIOS = {"chaos": chaos, "overload": overload, "small-shm": small_shm}


def main() -> None:
    parser = _parser()
    given = parser.parse_args()
    options, repos = ScenarioOptions(given.quick), []
    if given.scenario == "chaos":
        options = _chaos_options(given, parser)
    elif given.scenario == "overload":
        options = overload.OverloadOptions(given.quick, given.case or list(overload.CASES))
        repos = [checkpoints.MINILM] if "minilm" in options.cases else []
    else:
        repos = [checkpoints.RESNET]
    if not isolation.is_isolated():
        for repo in repos:
            hub.folder(repo)
    isolation.isolate()
    for number in (signal.SIGTERM, signal.SIGHUP):  # as Ctrl-C, which thaws and stops all that was started
        signal.signal(number, signal.default_int_handler)
    run_all({given.scenario: SCENARIOS[given.scenario]}, options)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.faults", description=__doc__)
    commands = parser.add_subparsers(dest="scenario", required=True)
    parsers = {
        name: commands.add_parser(name, help=str(module.__doc__).splitlines()[0])
        for name, module in SCENARIOS.items()
    }
    for each in parsers.values():
        each.add_argument(
            "--quick", action="store_true", help="a trial of the scripts, too small to judge by"
        )
    parsers["chaos"].add_argument("--seed", type=int, default=0)
    parsers["chaos"].add_argument("--requests", type=int, help="20,000 unless --quick")
    parsers["chaos"].add_argument("--faults", type=int, help="80 unless --quick")
    parsers["chaos"].add_argument("--no-replay", action="store_true", help="one whole run with replay off")
    parsers["overload"].add_argument("--case", choices=overload.CASES, action="append", help="all by default")
    return parser


def _chaos_options(given: argparse.Namespace, parser: argparse.ArgumentParser) -> chaos.ChaosOptions:
    size = ScenarioOptions(given.quick).size
    requests = size(20_000, 4000) if given.requests is None else given.requests
    faults = size(80, 31) if given.faults is None else given.faults
    if faults < 1 or requests < schedule.SHORTEST_STRETCH * (faults + 1):
        parser.error(f"give at least one fault, and over {schedule.SHORTEST_STRETCH} requests for each")
    return chaos.ChaosOptions(given.quick, given.seed, requests, faults, replay=not given.no_replay)


if __name__ == "__main__":
    main()
