"""Tells the person at the terminal when a model is ready, how to call it, and how an update ended."""

import logging
import math
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from batchyard.errors import list_names
from batchyard.messages import ServedModel
from batchyard.registry.readiness import ReportsByPool, is_in_progress, is_pending, is_ready, load_failure
from batchyard.tasks import catalog

log = logging.getLogger(__name__)

MAX_NAMED = 3
"""The most models that one message names. It only counts the rest."""
MIN_INTERVAL_SECONDS = 5
"""The shortest time between announcements while other models are still on their way."""


@dataclass
class _Announced:
    """What was last announced about one model."""

    revision: str | None = None
    failure: object = None


class Announcer:
    """Announces each ready revision and each failure once, and only when the gateway accepts connections."""

    def __init__(self, host: str, port: int, *, has_keys: bool = False) -> None:
        self._has_keys = has_keys
        self._address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port
        self._announced: dict[str, _Announced] = {}
        self._announced_at = -math.inf
        self._finished_with: Sequence[ServedModel] | None = None

    def announce(self, models: Sequence[ServedModel], reports: ReportsByPool, now: float) -> None:
        """Print what is new. This returns at once for a list object that has nothing left to announce."""
        if models is self._finished_with:
            return
        self._announced = {model.name: self._announced.get(model.name) or _Announced() for model in models}
        unannounced = [model for model in models if self._has_new_revision(model)]
        ready = [model for model in unannounced if is_ready(model, reports)]
        failures = [(model, cause) for model in models if (cause := self._new_failure(model, reports))]
        is_due = now >= self._announced_at + MIN_INTERVAL_SECONDS or not any(map(is_in_progress, models))
        if not ready and not failures:
            self._finished_with = None if unannounced else models
        elif is_due and self._gateway_listens():
            self._announce_ready(ready)
            self._announce_failures(failures)
            self._announced_at = now
        for model in models:
            if not model.error and not is_pending(model) and self._is_announced(model):
                self._announced[model.name].failure = None

    def _is_announced(self, model: ServedModel) -> bool:
        return model.revision is not None and model.revision_name == self._announced[model.name].revision

    def _has_new_revision(self, model: ServedModel) -> bool:
        return model.revision is not None and not self._is_announced(model)

    def _new_failure(self, model: ServedModel, reports: ReportsByPool) -> str | None:
        cause = model.error
        if cause is None and model.pinned and model.revision and self._has_new_revision(model):
            cause = load_failure(model.revision, reports(model.pool))
        return cause if cause and self._announced[model.name].failure != _failure_key(model, cause) else None

    def _announce_ready(self, models: Sequence[ServedModel]) -> None:
        new = [model for model in models if self._announced[model.name].revision is None]
        updated = [model.name for model in models if self._announced[model.name].revision]
        for model in models:
            self._announced[model.name].revision = model.revision_name
        if len(new) > MAX_NAMED:
            self._print_with_example(f"{list_names([model.name for model in new])} are ready", new[0])
        else:
            for model in new:
                self._print_with_example(f"{model.name} is ready", model)
        if updated:
            log.info("%s: the update has taken over", list_names(updated))

    def _print_with_example(self, message: str, model: ServedModel) -> None:
        host, port = self._address
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/models/{model.name}"
        task = catalog.find(model.task)
        body = task.sample.curl_arguments if task else """-d '{"inputs": YOUR_JSON}'"""
        key = "" if model.keys is None and not self._has_keys else " -H 'Authorization: Bearer YOUR_KEY'"
        print(f"\n{message}. Try:\n  curl {url}{key} {body}\n", flush=True)

    def _announce_failures(self, failures: Sequence[tuple[ServedModel, str]]) -> None:
        names_by_message = defaultdict(list)
        for model, cause in failures:
            self._announced[model.name].failure = _failure_key(model, cause)
            if self._is_announced(model):
                message = f"cannot be updated, so the old revision serves on: {cause}"
            elif model.candidate and not is_pending(model):
                message = f"is not served: {cause}"
            else:
                message = f"cannot be loaded: {cause}"
            names_by_message[message].append(model.name)
        for message in list(names_by_message)[:MAX_NAMED]:
            log.error("%s %s", list_names(names_by_message.pop(message)), message)
        if rest := [name for names in names_by_message.values() for name in names]:
            log.error("%s failed too: GET /models has the causes", list_names(rest))

    def _gateway_listens(self) -> bool:
        try:
            socket.create_connection(self._address, timeout=1).close()
        except OSError:
            return False
        return True


def _failure_key(model: ServedModel, cause: str) -> object:
    """Identify a failure. Retries of one spec share a key, but two specs with the same error do not."""
    return cause, model.successor or model.draft or model.revision
