"""Measures Batchyard on default settings against its peers. The exit status is 1 if a target is missed."""

import argparse

from huggingface_hub import hf_hub_download

from benchmarks import hub, isolation
from benchmarks.checkpoints import MINILM, MINILM_ON_ONNX, RESNET
from benchmarks.scenario import parse_arguments, run_all
from benchmarks.speed import alone, echo, footprint, growth, image, replicas, text
from benchmarks.speed.comparison import RaceOptions

SCENARIOS = {
    each.__name__.rpartition(".")[2]: each for each in (text, image, echo, alone, replicas, growth, footprint)
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=8, help="of each server's turn in a round")
    chosen, given = parse_arguments(parser, SCENARIOS)
    if not isolation.is_isolated():
        for repo in (MINILM, RESNET):
            hub.folder(repo)
        hf_hub_download(*MINILM_ON_ONNX)
    isolation.isolate()
    run_all(chosen, RaceOptions(given.quick, *((1, 2) if given.quick else (given.rounds, given.seconds))))


if __name__ == "__main__":
    main()
