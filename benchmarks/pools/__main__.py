"""Measures how models fare when they share a pool. The exit status is 1 if a target is missed."""

import argparse

from benchmarks import checkpoints, hub, isolation
from benchmarks.pools import (
    bad_neighbour,
    blame,
    crowded,
    declared,
    fine_tune_peers,
    fine_tunes,
    leak,
    noisy,
    scale,
    shadow,
    slow_load,
    tenants,
)
from benchmarks.pools.options import PoolOptions
from benchmarks.scenario import ScenarioOptions, parse_arguments, run_all

SCENARIOS = {
    "noisy": noisy,
    "bad-neighbour": bad_neighbour,
    "tenants": tenants,
    "blame": blame,
    "slow-load": slow_load,
    "crowded": crowded,
    "leak": leak,
    "scale": scale,
    "declared": declared,
    "shadow": shadow,
    "fine-tunes": fine_tunes,
    "fine-tune-peers": fine_tune_peers,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pools", description=__doc__)
    parser.add_argument(
        "--engine", choices=["auto", "torch", "onnx"], default="auto", help="for crowded and the fine-tunes"
    )
    parser.add_argument("--case", choices=noisy.CASES, action="append", help="for noisy; all by default")
    parser.add_argument("--adapters", type=int, help="how many fine-tunes; 1,000 unless --quick")
    parser.add_argument("--rounds", type=int, help="for the fine-tunes; 6 unless --quick")
    parser.add_argument(
        "--seconds", type=float, help="the length of a turn in those rounds; 4 unless --quick"
    )
    parser.add_argument("--short-texts", action="store_true", help="send the fine-tunes up to 20 words")
    chosen, arguments = parse_arguments(parser, SCENARIOS)
    size = ScenarioOptions(arguments.quick).size
    options = PoolOptions(
        arguments.quick,
        arguments.engine,
        arguments.case or list(noisy.CASES),
        arguments.adapters or size(1000, 20),
        arguments.rounds or size(6, 1),
        arguments.seconds or size(4, 2),
        arguments.short_texts,
    )
    if options.adapters < 3:
        parser.error("give at least 3 adapters")
    if not isolation.is_isolated():
        for repo in (checkpoints.MINILM, checkpoints.E5, checkpoints.RESNET):
            hub.folder(repo)
    isolation.isolate()
    run_all(chosen, options)


if __name__ == "__main__":
    main()
