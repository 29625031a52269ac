"""Measures Batchyard on default settings against its peers, or against other revisions of itself.

The exit status is 1 if a target is missed.
"""

import argparse

from huggingface_hub import hf_hub_download

from benchmarks import flat_cost, hub, isolation
from benchmarks.checkpoints import MINILM, MINILM_ON_ONNX, RESNET
from benchmarks.scenario import parse_arguments, run_all
from benchmarks.speed import (
    against,
    alone,
    bfloat16,
    contestants,
    echo,
    footprint,
    growth,
    image,
    lists,
    over_grpc,
    photos,
    replicas,
    text,
)
from benchmarks.speed.comparison import GROUPS, ComparisonOptions

SCENARIOS = {
    each.__name__.rpartition(".")[2].replace("_", "-"): each
    for each in (text, image, bfloat16, lists, photos, flat_cost, echo, alone, replicas, growth, footprint)
} | {"grpc": over_grpc}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=8, help="the length of each server's turn")
    parser.add_argument(
        "--against",
        action="append",
        metavar="REV",
        help="compare with this git revision instead of the peers, on text, image and echo; may be repeated",
    )
    parser.add_argument(
        "--only",
        type=_groups,
        metavar="GROUP,...",
        help=f"limit the contestants of text, image and lists, and so their targets, to: {', '.join(GROUPS)}",
    )
    chosen, arguments = parse_arguments(parser, SCENARIOS)
    rounds, seconds = (1, 2) if arguments.quick else (arguments.rounds, arguments.seconds)
    options = ComparisonOptions(arguments.quick, rounds, seconds, only=arguments.only)
    if arguments.against:
        chosen, options = {"against": against}, _against_options(parser, arguments, options)
    if not isolation.is_isolated():
        for repo in (MINILM, RESNET):
            hub.folder(repo)
        if text in chosen.values() and options.includes("mosec-onnx"):
            hf_hub_download(*MINILM_ON_ONNX)
    isolation.isolate()
    run_all(chosen, options)


def _groups(names: str) -> list[str]:
    if unknown := [name for name in names.split(",") if name not in GROUPS]:
        raise argparse.ArgumentTypeError(f"there is no group {unknown[0]!r}: choose from {', '.join(GROUPS)}")
    return names.split(",")


def _against_options(
    parser: argparse.ArgumentParser, arguments: argparse.Namespace, options: ComparisonOptions
) -> against.AgainstOptions:
    """Check the workloads and the revisions before anything is started."""
    names = arguments.scenarios or list(against.WORKLOADS)
    if not set(names) <= set(against.WORKLOADS):
        parser.error(f"--against works only with {', '.join(against.WORKLOADS)}")
    commits = {
        revision: contestants.find_commit(revision) or parser.error(f"git knows no commit {revision!r}")
        for revision in arguments.against
    }
    return against.AgainstOptions(options.quick, options.rounds, options.seconds, names, commits)


if __name__ == "__main__":
    main()
