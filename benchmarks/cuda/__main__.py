"""Checks Batchyard on the first GPU, which nothing else may be using. It needs no network."""

import os
import subprocess
import sys
import time
from argparse import ArgumentParser
from importlib.metadata import version

from benchmarks import flat_cost, isolation, scenario
from benchmarks.cuda import answers, checkpoints, faults, host, other_models, speech, speed

SCENARIOS = {
    "answers": answers,
    "speech": speech,
    "faults": faults,
    "flat-cost": flat_cost,
    "speed": speed,
    "other-models": other_models,
}


def main() -> None:
    parser = ArgumentParser(prog="make cuda", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="rehearse on the CPU, best with --quick")
    chosen, given = scenario.parse_arguments(parser, SCENARIOS)
    isolation.isolate()
    os.environ["BATCHYARD_DEVICE"] = "cpu" if given.cpu else "cuda"
    if given.cpu:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        print("This is a rehearsal on the CPU, and says nothing about a GPU.")
    elif subprocess.run([sys.executable, "-c", "import torch; torch.cuda.init()"]).returncode:
        sys.exit("torch cannot use a GPU here. To rehearse without one, add --cpu --quick.")
    else:
        print(f"{host.query_gpu('name')}, driver {host.query_gpu('driver_version')}")
    print(", ".join(f"{name} {version(name)}" for name in ("batchyard", "torch", "transformers")))
    options, started = scenario.ScenarioOptions(given.quick), time.monotonic()
    checkpoints.build_all(options)
    print(f"The checkpoints took {time.monotonic() - started:.0f} s to build.", flush=True)
    scenario.run_all(chosen, options)


if __name__ == "__main__":
    main()
