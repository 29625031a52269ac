"""The echo on this checkout, scraped every second, against an older commit. It exits with 1 under 0.95."""

import argparse
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from benchmarks import isolation
from benchmarks.paths import ROOT
from benchmarks.speed import comparison, contestants, workloads


@contextmanager
def older(commit: str) -> Iterator[contestants.Entrant]:
    """Its source, on the libraries that are installed now."""
    echo = workloads.echo()
    archive = subprocess.run(
        ["git", "archive", commit, "services"], cwd=ROOT, stdout=subprocess.PIPE, check=True
    )
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["tar", "--extract", "--directory", folder], input=archive.stdout, check=True)
        with contestants.served(echo, {"PYTHONPATH": f"{folder}/services"}) as running:
            yield contestants.entered(running, echo, commit)


@contextmanager
def scraped() -> Iterator[contestants.Entrant]:
    def scrape(client: httpx.Client) -> None:
        while not done.wait(1):
            client.get("/metrics").raise_for_status()  # it waits while the stack is frozen

    done = threading.Event()
    with (
        contestants.ours(workloads.echo()) as ours,
        httpx.Client(base_url=f"http://127.0.0.1:{ours.port}", timeout=None, trust_env=False) as client,
    ):
        (scraper := threading.Thread(target=scrape, args=(client,))).start()
        try:
            yield ours
        finally:
            done.set()
            scraper.join()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.regression", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1, help="of each one's turn in a round")
    given = parser.parse_args()
    isolation.isolate()
    with comparison.lined_up(scraped(), older(given.commit)) as field:
        results = comparison.race(field, comparison.RaceOptions(False, given.rounds, given.seconds))
    print(target := results.at_least(0.95, given.commit))
    sys.exit(not target.met)


if __name__ == "__main__":
    main()
