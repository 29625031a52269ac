"""Builds the parts of a stage process and connects them."""

from collections.abc import Callable
from typing import Generic, Self

from batchyard.broker.failover import FailoverDetector
from batchyard.broker.stage_client import StageClient
from batchyard.messages import Stage
from batchyard.policy.cache_entries import CacheLimits
from batchyard.settings import Settings
from batchyard.stage.consumer import QueueConsumer
from batchyard.stage.heartbeat import Heartbeat, ProcessReporter
from batchyard.stage.models.entry import M
from batchyard.stage.models.manager import ModelManager
from batchyard.stage.scheduler import StageScheduler
from batchyard.stage.state import PoolRevisions, SharedState
from batchyard.stage.supervisor.activity import ActivityRecorder
from batchyard.system import gil
from batchyard.tasks.loading import FetchedRevision
from batchyard.tensors.shm import ShmFolder
from batchyard.tensors.transport import TensorTransport


class StageRuntime(Generic[M]):
    """The parts of one stage process. As a context manager, it runs the heartbeat and closes the models.

    `M` is the type of a loaded model: a model in the infer stage, and a processor in a worker.
    """

    def __init__(
        self,
        stage: Stage,
        settings: Settings,
        activity: ActivityRecorder,
        load: Callable[[FetchedRevision], M],
        cache_limits: Callable[[PoolRevisions], CacheLimits],
        wake_loop: Callable[[], None] = lambda: None,
        no_gpu: str | None = None,
    ) -> None:
        """`load` builds a model from its files, and `wake_loop` is called whenever the cache changes.

        `no_gpu` says why the process lacks the GPU that it was told to use.
        """
        assert settings.pool, "the supervisor has checked this"
        state = SharedState(settings.pool)
        transport = TensorTransport(ShmFolder(settings.shm_dir))
        client = StageClient(*settings.redis, settings.pool, stage, transport.shm_domain, activity.process)
        models = ModelManager(client, settings, state, activity, load, cache_limits, wake_loop)
        consumer = QueueConsumer(client, transport, state)
        reporter = ProcessReporter(client, settings, state, activity, models, no_gpu)
        self.state, self.client, self.models, self.consumer = state, client, models, consumer
        self.scheduler = StageScheduler(
            client, transport, settings.shm_size, state, activity, models, consumer
        )
        self._heartbeat = Heartbeat(client, transport, state, activity, models, reporter)
        self._failover_detector = FailoverDetector(client.connections)

    def __enter__(self) -> Self:
        gil.shorten_switch_interval()
        self._failover_detector.start()
        self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._heartbeat.stop()
        self._failover_detector.stop()
        self.models.close()
