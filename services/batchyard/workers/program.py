"""Runs a worker under Celery.

A task carries no work: it says that some waits, and is sent again while any does. So a flood of one model
cannot stand in front of another in Celery's list, and a lost task loses nothing.
"""

import contextlib
import os
import signal
import threading
import time

from celery import Celery
from celery.worker import state
from kombu import Queue

from batchyard.broker.address import Address
from batchyard.broker.wire import BLOCK_SECONDS
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Stage
from batchyard.settings import Settings
from batchyard.workers.steps import Worker

TASK = "batchyard.drain"


def run(stage: Stage, settings: Settings) -> None:
    worker = Worker(stage, settings)
    stopping = threading.Event()
    app = _celery(settings, worker.station.work.bell)

    @app.task(name=TASK)  # type: ignore[untyped-decorator]
    def drain() -> None:
        with contextlib.suppress(BrokerUnavailable):  # the heartbeat logs it, and rings when Redis is back
            worker.drain(stopping.is_set)

    consumer = app.WorkController(
        pool_cls="solo",  # one process a pod: the operator scales by pods
        concurrency=1,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )

    def stop(*_: object) -> None:
        stopping.set()
        state.should_stop = 0  # Celery's own way to leave its loop between tasks, with this exit code
        threading.Thread(target=ring, daemon=True).start()

    def ring() -> None:
        """Ends Celery's blocking read, which it would otherwise sit out before it leaves."""
        while True:
            with contextlib.suppress(BrokerUnavailable):
                worker.station.work.ring()
            time.sleep(0.1)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    with worker.station:
        consumer.start()


def _celery(settings: Settings, bell: str) -> Celery:
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]  # those of the user's own project, which Celery would put above ours
    app = Celery("batchyard", broker=Address.of(*settings.redis).celery_url)
    app.conf.update(
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_transport_options={
            "ack_emulation": False,  # the heartbeat rings again, and sooner
            "polling_interval": BLOCK_SECONDS,  # for Redis, how long a read blocks
        },
        task_ignore_result=True,
        task_queues=[Queue(bell, no_declare=True)],  # a declaration would stay in Redis for good
        worker_prefetch_multiplier=1,
        # Remote control stays on: without it, a worker takes no more tasks after Redis has restarted.
    )
    return app
