"""Runs a worker under Celery.

A task carries no work: it says that some waits, and is sent again while any does. So a flood of one model
cannot stand in front of another in Celery's list, and a lost task loses nothing.
"""

import contextlib
import logging
import os
import signal
import threading
import time

from celery import Celery
from celery.worker import state
from celery.worker.consumer import Consumer
from kombu import Connection, Queue

from batchyard.broker.address import RedisAddress
from batchyard.broker.connection import BLOCK_SECONDS, KEEPALIVE
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Stage
from batchyard.settings import Settings
from batchyard.stage.supervisor.process import ProcessSupervisor
from batchyard.workers.worker import Worker

TASK = "batchyard.drain"
RECONNECT_SECONDS = 0.3


class EagerConsumer(Consumer):  # type: ignore[misc]
    """Celery's own waits ever longer for a Redis that is away, up to 30 s, and has no setting for that."""

    def ensure_connected(self, conn: Connection) -> Connection:
        return conn.ensure_connection(
            interval_start=RECONNECT_SECONDS, interval_step=0, callback=state.maybe_shutdown
        )


def run(stage: Stage, settings: Settings) -> None:
    logbook = ProcessSupervisor(stage, settings).fork()
    worker = Worker(stage, settings, logbook)
    stopping = threading.Event()
    app = _celery(settings, worker.station.work.wakeup_queue)

    @app.task(name=TASK)  # type: ignore[untyped-decorator]
    def drain() -> None:
        try:
            worker.drain(stopping.is_set)
        except BrokerUnavailable:  # the heartbeat logs it, and rings when Redis is back
            return
        except Exception as error:  # a fault of our own. Celery would go on, with the items still claimed
            logbook.die(error)

    consumer = app.WorkController(
        pool_cls="solo",  # one process a pod: the operator scales by pods
        consumer_cls=EagerConsumer,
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
                worker.station.work.notify()
            time.sleep(0.1)

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    with worker.station:
        consumer.start()
        worker.finish()


def _celery(settings: Settings, bell: str) -> Celery:
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]  # those of the user's own project, which Celery would put above ours
    # It logs a traceback for each lost connection, of which the heartbeat says all in a line.
    logging.getLogger("celery.worker.consumer.consumer").setLevel(logging.ERROR)
    address = RedisAddress.parse(*settings.redis)
    app = Celery("batchyard", broker=address.celery_url)
    app.conf.update(
        broker_use_ssl=address.tls or False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,  # what a Redis that is full or still loading answers
        broker_transport_options={
            "ack_emulation": False,  # the heartbeat rings again, and sooner
            "polling_interval": BLOCK_SECONDS,  # for Redis, how long a read blocks
            "socket_connect_timeout": 3,
            "socket_keepalive": True,
            "socket_keepalive_options": KEEPALIVE,
        },
        task_ignore_result=True,
        task_queues=[Queue(bell, no_declare=True)],  # a declaration would stay in Redis for good
        worker_prefetch_multiplier=1,
        # It needs a write at each start, which a full Redis refuses. A test holds that workers resume
        # without it, after Redis has restarted.
        worker_enable_remote_control=False,
    )
    return app
