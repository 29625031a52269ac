"""Which model a name or an alias means."""

import bisect
import difflib
from collections.abc import Callable, Container, Iterable, Sequence
from typing import NamedTuple

from batchyard.errors import UnknownModel
from batchyard.messages import ServedModel

SUGGESTION_RANGE = 32
"""A hint is sought among this many names on either side in the alphabet, since each comparison is slow."""


class NameAssignment(NamedTuple):
    owners: dict[str, str]
    """The model that each name or alias means."""
    refused: dict[str, str]
    """By the name of each model that wants what an older one has, the reason."""


def assign_names(
    oldest_first: Iterable[tuple[str, Sequence[str]]], serving: Container[str] = ()
) -> NameAssignment:
    """A model gets its name and all its aliases, or none. One that is `serving` needs only its name."""
    owners, refused = dict[str, str](), dict[str, str]()
    for name, aliases in oldest_first:
        if taken := [each for each in (name, *aliases) if each in owners]:
            refused[name] = (
                f"the name {taken[0]!r} is taken by the older model {owners[taken[0]]!r}: choose another"
            )
        if not taken or (name in serving and name not in taken):
            owners |= {each: name for each in (name, *aliases) if each not in taken}
    return NameAssignment(owners, refused)


class RegistrySnapshot:
    """One version of the registry."""

    def __init__(self, version: str, models: Iterable[ServedModel]) -> None:
        self.version = version
        self.models = sorted(models, key=lambda model: model.name)
        self._by_name = {name: model for model in self.models for name in (model.name, *model.aliases)}
        self._names = sorted(self._by_name)
        self.keys = [key for model in self.models for key in model.keys or ()]
        self.any_model_has_keys = any(model.keys is not None for model in self.models)

    def __contains__(self, name: str) -> bool:
        return name in self._by_name

    def find(self, name: str, may_hint_at: Callable[[ServedModel], bool] = lambda _: True) -> ServedModel:
        if name in self._by_name:
            return self._by_name[name]
        start = max(
            min(bisect.bisect(self._names, name), len(self._names) - SUGGESTION_RANGE) - SUGGESTION_RANGE, 0
        )
        near = self._names[start : start + 2 * SUGGESTION_RANGE]
        close = difflib.get_close_matches(
            name[:253], [each for each in near if may_hint_at(self._by_name[each])], n=1
        )
        hint = f"did you mean {close[0]!r}?" if close else "GET /models lists those that are served"
        raise UnknownModel(f"there is no model {name[:253]!r}: {hint}")
