"""`batchyard-operator`: reads the settings, and runs the loop beside kopf's watches."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from batchyard import logs
from batchyard.broker.control import Control
from batchyard.errors import SetupError
from batchyard_operator import handlers
from batchyard_operator.cluster import Cluster
from batchyard_operator.loop import Loop
from batchyard_operator.pins import Pins
from batchyard_operator.reconcile import Reconciler
from batchyard_operator.settings import OperatorSettings


def main() -> None:
    try:
        settings = OperatorSettings.read()
        logs.configure("operator", settings.log_level)
        _run(settings)
    except SetupError as error:
        sys.exit(f"batchyard-operator: {error}")


def _run(settings: OperatorSettings) -> None:
    cluster = Cluster.connect(settings.namespace)
    password = settings.redis_password.get_secret_value() if settings.redis_password else None
    lookups = ThreadPoolExecutor(max_workers=4, thread_name_prefix="pin")
    loop = Loop(Reconciler(settings, cluster, Control(settings.redis_url, password), Pins(lookups)))
    stop = threading.Event()
    # A daemon, since each write is atomic and the next operator starts from what it observes.
    threading.Thread(target=loop.run, args=(stop,), name="loop", daemon=True).start()
    try:
        handlers.watch(loop, settings.namespace)
    finally:
        stop.set()
        lookups.shutdown(wait=False, cancel_futures=True)
