"""Compares this checkout's echo, while its metrics are scraped every second, with another commit's.

The exit status is 1 if it reaches less than 95% of the other's rate. For a comparison without scrapes, use
`python -m benchmarks.speed --against COMMIT`.
"""

import argparse
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import httpx

from benchmarks import isolation
from benchmarks.speed import comparison, contestants, workloads


@contextmanager
def start_scraped() -> Iterator[contestants.Contestant]:
    def scrape(client: httpx.Client) -> None:
        while not done.wait(1):
            client.get("/metrics").raise_for_status()  # This waits while the stack is frozen.

    done = threading.Event()
    with (
        contestants.start_batchyard(workloads.echo()) as contestant,
        httpx.Client(base_url=f"http://127.0.0.1:{contestant.port}", timeout=None, trust_env=False) as client,
    ):
        (scraper := threading.Thread(target=scrape, args=(client,))).start()
        try:
            yield contestant
        finally:
            done.set()
            scraper.join()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speed.regression", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("--rounds", type=int, default=100)
    parser.add_argument("--seconds", type=float, default=1, help="of each one's turn in a round")
    arguments = parser.parse_args()
    isolation.isolate()
    older = contestants.start_commit(workloads.echo(), arguments.commit, arguments.commit)
    with comparison.start_all(start_scraped(), older) as started:
        results = comparison.run_rounds(
            started, comparison.ComparisonOptions(False, arguments.rounds, arguments.seconds)
        )
    print(target := results.at_least(0.95, arguments.commit))
    sys.exit(not target.met)


if __name__ == "__main__":
    main()
