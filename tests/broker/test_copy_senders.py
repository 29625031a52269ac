"""The senders of shadow copies in several gateways learn of each other through Redis."""

import asyncio

from batchyard.broker.rollout_client import RolloutClient
from batchyard.gateway.rollouts.copy_sender import CopySender


class OneCopy:
    paused_until, has_copies = 0, True

    def __init__(self):
        self.sent = asyncio.Event()

    async def send_group(self):
        self.has_copies = False
        self.sent.set()


def test_a_sender_counts_the_pools_other_senders_before_its_first_copy(broker, run):
    async def count_at_first_copy(pool):
        sender, copy = CopySender(pool, client := RolloutClient(broker.gateway.connections)), OneCopy()
        sender.enqueue(copy)
        await copy.sent.wait()
        await client.close()
        return sender.pacer.gateways

    assert [run(count_at_first_copy(pool)) for pool in ("a", "a", "b", "a")] == [1, 2, 1, 3]
