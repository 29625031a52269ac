"""A gateway's, a publisher's and any number of stages' clients, on one real Redis."""

import secrets

import redis

from batchyard.broker.control_client import ControlClient
from batchyard.broker.gateway_client import GatewayClient, Submission, SubmitResult
from batchyard.broker.stage_client import StageClient
from batchyard.messages import ANY_DOMAIN, Payload, Priority, Queue, Stage

QUEUE = Queue(ANY_DOMAIN, "revision", "json")
PAYLOAD = Payload(b"{}", b"1")


class Broker:
    def __init__(self, url, run):
        self.url, self.run, self.intake, self.control = url, run, GatewayClient(url, None), ControlClient(url)
        self.control.publish([])
        self.version = run(self.intake.read_registry()).version

    def submit(self, count=1, seconds=60, priority=Priority.NORMAL, **terms):
        items = {self.intake.new_item_id(): PAYLOAD for _ in range(count)}
        submission = Submission(self.version, "pool", QUEUE, seconds, items, priority, **terms)
        assert self.run(self.intake.submit([submission])) == [SubmitResult.ADMITTED]
        return list(items)

    def work(self, stage=Stage.PREPROCESS, place="here"):
        return StageClient(self.url, None, "pool", stage, place, secrets.token_hex(6))

    def counts(self, stage=Stage.PREPROCESS):
        return self.control.pool_snapshot("pool").counts[stage]


def claim_front(work, depth=100, claim=None):
    queues, claim = work.snapshot().queues, claim or work.open_claim()
    return [item for each in queues for item, *_ in work.claim(claim, each.queue, work.peek(each, depth))]


def is_rung(broker, work):
    return bool(redis.Redis.from_url(broker.url).exists(work.wakeup_queue))
