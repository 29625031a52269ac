"""Tells the person at the terminal when a model is ready, and how to call it."""

import logging
import socket
from collections.abc import Sequence

from batchyard.broker.control import Control
from batchyard.messages import ServedModel, Stage

log = logging.getLogger(__name__)

_EXAMPLES = {
    "feature-extraction": """-d '{"inputs": "Hello, world"}'""",
    "image-classification": "--data-binary @photo.jpg",
}


class Announcer:
    def __init__(self, control: Control, host: str, port: int) -> None:
        self._control = control
        self._address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port
        self._said: dict[str, str] = {}
        """By model: the revision or the error that was last announced."""

    def announce(self, models: Sequence[ServedModel]) -> None:
        self._said = {model.name: self._said.get(model.name, "") for model in models}
        for model in models:
            if model.error and self._said[model.name] != model.error:
                log.error("%s cannot be loaded: %s", model.name, model.error)
                self._said[model.name] = model.error
            elif model.revision and self._said[model.name] != model.revision.id:
                self._announce_if_ready(model, model.revision.id)

    def _announce_if_ready(self, model: ServedModel, revision: str) -> None:
        loaded = self._control.survey(model.pool).loaded(revision)
        if len(loaded) == len(Stage) and self._gateway_listens():
            host, port = self._address
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}/models/{model.name}"
            body = _EXAMPLES.get(loaded[Stage.INFER].task or "", """-d '{"inputs": YOUR_JSON}'""")
            print(f"\n{model.name} is ready. Try:\n  curl {url} {body}\n", flush=True)
            self._said[model.name] = revision

    def _gateway_listens(self) -> bool:
        try:
            socket.create_connection(self._address, timeout=1).close()
        except OSError:
            return False
        return True
