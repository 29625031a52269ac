"""What a key lets its holder do. Keys are digests here. No message names a model that was not asked for."""

import hmac
from collections.abc import Iterable, Sequence

from batchyard.errors import Unauthorized
from batchyard.messages import ServedModel
from batchyard.registry.naming import RegistrySnapshot


class Permissions:
    """One caller's rights. `for_all` holds the keys for all models, and is None when none are set."""

    def __init__(self, catalog: RegistrySnapshot, for_all: Sequence[str] | None, key: str | None) -> None:
        self._catalog, self._for_all, self._key = catalog, for_all, key
        self._has_all = self._is_among(for_all or ())

    def reaches(self, model: ServedModel) -> bool:
        if model.keys is None:
            return self._has_all or self._for_all is None
        return self._has_all or self._is_among(model.keys)

    def models(self) -> list[ServedModel]:
        self.require_some_key()
        return [model for model in self._catalog.models if self.reaches(model)]

    def find(self, name: str) -> ServedModel:
        if name not in self._catalog:
            self.require_some_key()
        model = self._catalog.find(name, self.reaches)
        if self.reaches(model):
            return model
        if model.keys == ():
            raise Unauthorized(
                f"the model {name!r} is closed: the Secret that holds its keys is missing or empty"
            )
        self.require_some_key()
        raise self._refusal(f"the model {name!r}")

    def require_key_for_all(self, action: str) -> None:
        """For what takes from other callers. It is open only while there is no key of any kind."""
        if not self._has_all and (self._for_all is not None or self._catalog.any_model_has_keys):
            raise Unauthorized(f"{action} needs a key for all models, from BATCHYARD_API_KEYS or its file")

    def require_some_key(self) -> None:
        if self._for_all is None or self._has_all or self._is_among(self._catalog.keys):
            return
        if not self._for_all:
            raise Unauthorized("this server is closed: its list of keys is missing or empty")
        raise self._refusal("this server")

    def _refusal(self, what: str) -> Unauthorized:
        if self._key is None:
            return Unauthorized(f"{what} needs a key: send the header Authorization: Bearer KEY")
        return Unauthorized(f"the key is not one for {what}")

    def _is_among(self, keys: Iterable[str]) -> bool:
        """Each is compared in full, so the time says neither which matched nor how nearly."""
        mine = self._key
        return mine is not None and sum(hmac.compare_digest(mine, each) for each in keys) > 0
