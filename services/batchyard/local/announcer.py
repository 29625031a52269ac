"""Tells the person at the terminal when a model is ready, how to call it, and what became of an update."""

import logging
import math
import socket
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from batchyard.messages import ServedModel, Stage, loaded_in
from batchyard.registry.rollouts import ReportsByPool, is_in_progress, is_pending, load_failure

log = logging.getLogger(__name__)

MOST_NAMED = 3
"""Beyond this many at once, models are counted and not named."""
GATHER_SECONDS = 5
"""While more news is on its way, that which has come is told together, this often."""

_TEXT, _PHOTO = """-d '{"inputs": "Hello, world"}'""", "--data-binary @photo.jpg"
_EXAMPLES = {
    "feature-extraction": _TEXT,
    "sentence-similarity": """-d '{"inputs": {"source_sentence": "a cat", "sentences": ["a kitten"]}}'""",
    "text-classification": _TEXT,
    "token-classification": """-d '{"inputs": "Ada Lovelace lived in London"}'""",
    "text-ranking": """-d '{"inputs": {"text": "What purrs?", "text_pair": "Cats purr."}}'""",
    "image-classification": _PHOTO,
    "image-feature-extraction": _PHOTO,
    "zero-shot-image-classification": (
        """-F file=@photo.jpg -F 'parameters={"candidate_labels": ["cat", "dog"]}'"""
    ),
    "object-detection": _PHOTO,
    "automatic-speech-recognition": "--data-binary @speech.wav",
}


@dataclass
class _Announced:
    revision: str | None = None
    failure: object = None


class Announcer:
    def __init__(self, host: str, port: int, *, has_keys: bool = False) -> None:
        self._has_keys = has_keys
        self._address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port
        self._told: dict[str, _Announced] = {}
        self._spoke_at = -math.inf
        self._all_told: Sequence[ServedModel] | None = None

    def announce(self, models: Sequence[ServedModel], reports: ReportsByPool, now: float) -> None:
        """Does nothing when given the same list as last time, unless something in it is still untold."""
        if models is self._all_told:
            return
        self._told = {model.name: self._told.get(model.name) or _Announced() for model in models}
        untold = [model for model in models if self._is_untold(model)]
        ready = [model for model in untold if _is_ready(model, reports)]
        failures = [(model, cause) for model in models if (cause := self._untold_failure(model, reports))]
        may_speak = now >= self._spoke_at + GATHER_SECONDS or not any(map(is_in_progress, models))
        if not ready and not failures:
            self._all_told = None if untold else models
        elif may_speak and self._gateway_listens():
            self._tell_ready(ready)
            self._tell_failures(failures)
            self._spoke_at = now
        for model in models:
            if not model.error and not is_pending(model) and self._is_told(model):
                self._told[model.name].failure = None

    def _is_told(self, model: ServedModel) -> bool:
        """It has a revision, which has been announced."""
        return model.revision is not None and model.revision.id == self._told[model.name].revision

    def _is_untold(self, model: ServedModel) -> bool:
        return model.revision is not None and not self._is_told(model)

    def _untold_failure(self, model: ServedModel, reports: ReportsByPool) -> str | None:
        cause = model.error
        if cause is None and model.pinned and model.revision and self._is_untold(model):
            cause = load_failure(model.revision, reports(model.pool))
        return cause if cause and self._told[model.name].failure != _failure(model, cause) else None

    def _tell_ready(self, models: Sequence[ServedModel]) -> None:
        first = [model for model in models if self._told[model.name].revision is None]
        updated = [model.name for model in models if self._told[model.name].revision]
        for model in models:
            assert model.revision
            self._told[model.name].revision = model.revision.id
        if len(first) > MOST_NAMED:
            self._invite(f"{_listed([model.name for model in first])} are ready", first[0])
        else:
            for model in first:
                self._invite(f"{model.name} is ready", model)
        if updated:
            log.info("%s: the update has taken over", _listed(updated))

    def _invite(self, news: str, model: ServedModel) -> None:
        host, port = self._address
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}/models/{model.name}"
        body = _EXAMPLES.get(model.task or "", """-d '{"inputs": YOUR_JSON}'""")
        key = "" if model.keys is None and not self._has_keys else " -H 'Authorization: Bearer YOUR_KEY'"
        print(f"\n{news}. Try:\n  curl {url}{key} {body}\n", flush=True)

    def _tell_failures(self, failures: Sequence[tuple[ServedModel, str]]) -> None:
        names = defaultdict(list)
        for model, cause in failures:
            self._told[model.name].failure = _failure(model, cause)
            if self._is_told(model):
                names[f"cannot be updated, so the old revision serves on: {cause}"].append(model.name)
            else:
                names[f"cannot be loaded: {cause}"].append(model.name)
        for what in list(names)[:MOST_NAMED]:
            log.error("%s %s", _listed(names.pop(what)), what)
        if rest := [name for group in names.values() for name in group]:
            log.error("%s failed too: GET /models has the causes", _listed(rest))

    def _gateway_listens(self) -> bool:
        try:
            socket.create_connection(self._address, timeout=1).close()
        except OSError:
            return False
        return True


def _is_ready(model: ServedModel, reports: ReportsByPool) -> bool:
    """One that is loaded only on demand is ready once its source has been checked."""
    assert model.revision
    return not model.pinned or len(loaded_in(model.revision.id, reports(model.pool))) == len(Stage)


def _failure(model: ServedModel, cause: str) -> object:
    """The same for each retry of one spec, and different for another spec that fails in the same words."""
    return cause, model.successor or model.draft or model.revision


def _listed(names: Sequence[str]) -> str:
    rest = len(names) - MOST_NAMED
    return ", ".join(names[:MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")
