"""Runs a `Worker` under Celery.

A Celery task carries no work. It is only a notification that items are waiting, and it is sent again for as
long as any are. The worker then chooses among the queues itself. So a flood for one model cannot get ahead
of other models in Celery's first-in, first-out list, and a lost task loses nothing.

Four things here rely on Celery's internals. `pyproject.toml` bounds the versions of Celery and kombu for
that reason, and `tests/stage/test_celery_internals.py` tests each of the four:

- The broker's Lua scripts write the task message themselves, in the same atomic step that queues the items.
- `QuickReconnectConsumer` overrides a method of Celery's consumer.
- `_transport_in` overrides the method with which kombu configures its connections.
- `request_shutdown` sets the flag that Celery's own signal handlers set.
"""

import contextlib
import logging
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import Any

from celery import Celery
from celery.worker import WorkController, state
from celery.worker.consumer import Consumer
from kombu import Connection, Queue
from kombu.transport.redis import Channel, Transport

from batchyard.broker.address import RedisAddress
from batchyard.broker.connection import BLOCKING_READ_SECONDS, CONNECT_SECONDS, KEEPALIVE
from batchyard.broker.connection_group import ConnectionGroup
from batchyard.broker.failover import OVERDUE_SECONDS
from batchyard.broker.stage_client import StageClient
from batchyard.errors import BrokerUnavailable
from batchyard.messages import Stage
from batchyard.settings import Settings
from batchyard.stage.supervisor.process import ProcessSupervisor
from batchyard.workers.worker import Worker, build_runtime

TASK_NAME = "batchyard.drain"
"""The name of the wakeup task, which `processes.lua` also writes. It is unrelated to draining on SIGTERM."""
RECONNECT_SECONDS = 0.3


def run(stage: Stage, settings: Settings) -> None:
    """Run a worker stage. The calling process becomes the supervisor, and its child runs Celery."""
    activity = ProcessSupervisor(stage, settings).fork()
    runtime = build_runtime(stage, settings, activity)
    worker, stopping = Worker(stage, runtime, activity), threading.Event()

    def on_notification() -> None:
        try:
            worker.run_until_idle(stopping)
        except BrokerUnavailable:  # The heartbeat logs the outage, and notifies again afterwards.
            return
        except Exception as error:  # After a bug of ours, Celery would leave the items claimed.
            activity.abort(error)

    def on_signal(*_: object) -> None:
        stopping.set()
        request_shutdown()
        threading.Thread(target=_keep_notifying, args=(runtime.client,), daemon=True).start()

    controller = build_controller(settings, runtime.client, on_notification)
    signal.signal(signal.SIGTERM, on_signal)
    signal.signal(signal.SIGINT, on_signal)
    with runtime:
        controller.start()
        worker.drain()


class QuickReconnectConsumer(Consumer):  # type: ignore[misc]
    """Reconnects to Redis at a fixed interval. Celery's own backs off to 30 s, with no setting for it."""

    def ensure_connected(self, conn: Connection) -> Connection:
        return conn.ensure_connection(
            interval_start=RECONNECT_SECONDS, interval_step=0, callback=state.maybe_shutdown
        )


def request_shutdown() -> None:
    """Make Celery leave its loop once the current task has ended."""
    state.should_stop = 0  # The value is the exit code.


def build_controller(settings: Settings, client: StageClient, task: Callable[[], None]) -> WorkController:
    """Return a Celery worker that calls `task`, on its main thread, for each message in the wakeup queue."""
    # These variables belong to the user's own project, and Celery would let them override our settings.
    for name in [name for name in os.environ if name.startswith("CELERY_")]:
        del os.environ[name]
    # This logger prints a traceback for each lost connection, which the heartbeat reports in one line.
    logging.getLogger("celery.worker.consumer.consumer").setLevel(logging.ERROR)
    address = RedisAddress.parse(*settings.redis)
    app = Celery("batchyard", broker=address.celery_url)
    app.conf.update(
        broker_use_ssl=address.tls or False,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        broker_channel_error_retry=True,  # A Redis that is full or still loading causes channel errors.
        broker_transport=_transport_in(client.connections),
        broker_transport_options={
            "ack_emulation": False,  # The heartbeat repeats a lost notification sooner than Celery would.
            "health_check_interval": OVERDUE_SECONDS,  # kombu drops a connection whose read is this overdue.
            "polling_interval": BLOCKING_READ_SECONDS,  # With Redis, this is how long a read blocks.
            "socket_connect_timeout": CONNECT_SECONDS,
            "socket_keepalive": True,
            "socket_keepalive_options": KEEPALIVE,
        },
        task_ignore_result=True,
        task_queues=[Queue(client.wakeup_queue, no_declare=True)],  # A declaration would stay in Redis.
        worker_prefetch_multiplier=1,
        # Remote control writes to Redis at each start, which a full Redis refuses. The recovery tests check
        # that workers resume without it after Redis has restarted.
        worker_enable_remote_control=False,
    )
    app.task(task, name=TASK_NAME, shared=False)
    return app.WorkController(
        pool_cls="solo",  # Each pod has one worker process, because the operator scales by pods.
        consumer_cls=QuickReconnectConsumer,
        concurrency=1,
        without_gossip=True,
        without_mingle=True,
        without_heartbeat=True,
    )


def _transport_in(group: ConnectionGroup) -> type:
    """Return a kombu transport whose connections are checked and dropped with the process's others.

    For a Unix socket, which leads to no other host, kombu uses its own transport instead.
    """

    class GroupChannel(Channel):  # type: ignore[misc]
        def _connparams(self, asynchronous: bool = False) -> dict[str, Any]:
            # redis-py's health check is a PING, which would wait for long on a silent connection.
            return {**super()._connparams(asynchronous), **group.options(), "health_check_interval": 0}

    return type("GroupTransport", (Transport,), {"Channel": GroupChannel})


def _keep_notifying(client: StageClient) -> None:
    """Interrupt each blocking read of the wakeup queue, which would otherwise delay the shutdown."""
    while True:
        with contextlib.suppress(BrokerUnavailable):
            client.notify()
        time.sleep(0.1)
