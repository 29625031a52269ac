"""Makes registry entries that have a candidate, and evidence about it, with no controller."""

import asyncio
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from msgspec.structs import replace

from batchyard.broker.gateway_client import GatewayClient
from batchyard.broker.rollout_client import RolloutClient
from batchyard.messages import RolloutCandidate, RolloutCounts, RolloutPhase, RolloutPolicy
from batchyard.messages.stats import latency_bucket

CAUSE = "revision 0123456789ab was rejected: example 1 expected 'POSITIVE', and got 'NEGATIVE'"
COUNTS = RolloutCounts(
    requests=40,
    errors=2,
    compared=38,
    agreed=37,
    dropped=3,
    serving_requests=50,
    serving_errors=1,
    latencies=Counter({latency_bucket(0.2): 38}),
    serving_latencies=Counter({latency_bucket(0.02): 49}),
)


def with_candidate(entry, revision=None, **policy):
    """Return the entry with a candidate that gets traffic. By default, the update edits only a parameter."""
    candidate = RolloutCandidate(
        f"evidence-of-{(revision or entry.revision).id}",
        RolloutPhase.TRAFFIC,
        revision or entry.revision,
        {"edited": True},
        "ed17ed",
        entry.task,
        entry.embeds,
        RolloutPolicy(**{"mode": "shadow"} | policy),
    )
    return replace(entry, candidate=candidate, successor=revision)


def rejected(entry, cause=CAUSE, mode="immediate"):
    candidate = replace(with_candidate(entry, mode=mode).candidate, phase=RolloutPhase.REJECTED)
    return replace(entry, candidate=candidate, error=cause)


def add_evidence(url, entry, counts=COUNTS, password=None):
    async def add():
        broker = GatewayClient(url, password)
        evidence = RolloutClient(broker.connections)
        await evidence.add(entry.candidate.id, counts)
        await evidence.close()
        await broker.close()

    # Playwright's event loop may hold the calling thread.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, add()).result()
