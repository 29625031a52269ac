"""The keys of the Secrets that models name, as digests.

Each Secret is fetched by name, again and again. A watch would be cheaper, but needs the right to list every
Secret of the namespace, and would bring them all into this process.
"""

import threading
import time
from collections.abc import Callable, Mapping, Set

from batchyard.errors import describe
from batchyard.telemetry.logs import SuppressAndLogOnce
from batchyard_operator.kube.client import ApiRefused, ApiServerError, ApiUnreachable, KubeClient
from batchyard_operator.kube.objects import Kind, SecretKeys

ROUND_SECONDS = 2.0
READS_A_SECOND = 100
"""The most. With more Secrets than a round has room for, the round takes longer."""
FIRST_READS_SECONDS = 20.0
"""How long new Secrets may hold up the loop. The rest close their models until a round reaches them."""
PATIENCE_SECONDS = 300.0
"""How long keys outlast errors from an API server that could be taking their revocation."""


class SecretPoller:
    """The loop calls `follow`, and a thread of its own calls `run`."""

    def __init__(self, cluster: KubeClient, clock: Callable[[], float] = time.monotonic) -> None:
        self._cluster, self._clock = cluster, clock
        self.keys: Mapping[str, SecretKeys] = {}
        """By Secret. It is a new mapping after each change, and the same one until then."""
        self._lock = threading.Lock()
        self._failing_since: dict[str, float] = {}
        self._trouble = SuppressAndLogOnce("reading Secrets")

    def follow(self, names: Set[str]) -> None:
        """Reads the new ones at once, so that a restart or an edit turns no rightful caller away."""
        with self._lock:
            new = sorted(names - self.keys.keys())
            if names != self.keys.keys():
                self.keys = {name: self.keys.get(name) or SecretKeys.unread(name) for name in names}
        end = self._clock() + FIRST_READS_SECONDS
        for name in new:
            if self._clock() < end:
                self._read(name)

    def run(self, stop: threading.Event) -> None:
        while not stop.is_set():
            started = self._clock()
            self.poll(stop.wait)
            stop.wait(started + ROUND_SECONDS - self._clock())

    def poll(self, rest: Callable[[float], object]) -> None:
        """One round. `rest` is given the seconds to let pass after each read."""
        with self._trouble:
            errors = {}
            for name in sorted(self.keys):
                started = self._clock()
                if error := self._read(name):
                    errors[name] = error
                rest(max(0, started + 1 / READS_A_SECOND - self._clock()))
            self._failing_since = {name: at for name, at in self._failing_since.items() if name in errors}
            if errors:
                raise next(iter(errors.values()))

    def _read(self, name: str) -> ApiServerError | None:
        """Returns an error that may pass. Until it does, the keys stay as they were."""
        try:
            self._store(name, SecretKeys.of(name, self._cluster.get(Kind.SECRET, name)))
        except ApiRefused as error:
            self._store(name, SecretKeys.forbidden(name, describe(error)))
        except ApiUnreachable as error:
            return error  # Serving goes on without the control plane, as it does without the operator.
        except ApiServerError as error:
            return self._bear(name, error)
        except Exception as error:  # Its words may quote the answer, and so a key.
            return self._bear(name, ApiServerError(f"the Secret {name} is garbled: {type(error).__name__}"))
        return None

    def _bear(self, name: str, error: ApiServerError) -> ApiServerError:
        now = self._clock()
        if now - self._failing_since.get(name, now) >= PATIENCE_SECONDS:
            self._store(name, SecretKeys.unread(name))
        self._failing_since = {name: now} | self._failing_since  # a new one: the other thread may be reading
        return error

    def _store(self, name: str, keys: SecretKeys) -> None:
        with self._lock:
            if self.keys.get(name, keys) != keys:  # unless it was dropped while it was being read
                self.keys = {**self.keys, name: keys}
