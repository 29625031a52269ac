"""The models that the command line declares, followed as their files change."""

import logging
from collections.abc import Sequence
from pathlib import Path

from batchyard.errors import SetupError, describe
from batchyard.local import documents
from batchyard.local.documents import Declared
from batchyard.registry.naming import clashes

log = logging.getLogger(__name__)

Contents = dict[Path, bytes | str]
"""Each file's bytes, or why it could not be read."""


class Declarations:
    """A file with a mistake is reported, and what it last declared serves on."""

    def __init__(self, targets: Sequence[str], claims: Path | None) -> None:
        self._claims = claims
        self._paths = [Path(target) for target in targets if not target.startswith("hf://")]
        if missing := [path for path in self._paths if not path.exists()]:
            raise SetupError(
                f"{missing[0]} does not exist: give a YAML file, a folder of them, or hf://ORG/NAME"
            )
        self._declared: dict[str | Path, list[Declared]] = {
            target: [documents.from_hub(target)] for target in targets if target.startswith("hf://")
        }
        self._ages: dict[tuple[str | Path, str], int] = {}
        self._applied: Contents = {}
        self._seen = self._read()
        faults = self._apply(self._seen)
        if not self.models:
            raise SetupError("\n".join(faults) or f"there is no InferenceModel in {', '.join(targets)}")
        _report(faults)

    def refresh(self) -> None:
        """Takes up a change once it has been seen twice, so that a file half saved is not."""
        before, self._seen = self._seen, self._read()
        if self._seen == before and self._seen != self._applied:
            _report(self._apply(self._seen))

    def _read(self) -> Contents:
        contents: Contents = {}
        for path in self._paths:
            for file in sorted(path.glob("[!.]*.y*ml")) if path.is_dir() else [path]:
                try:
                    contents[file] = file.read_bytes()
                except FileNotFoundError:
                    continue
                except OSError as error:
                    contents[file] = f"cannot be read: {error.strerror}"
        return contents

    def _apply(self, contents: Contents) -> list[str]:
        faults = []
        for file in self._applied.keys() - contents.keys():
            self._declared.pop(file, None)
        for file, content in contents.items():
            if content != self._applied.get(file):
                try:
                    if isinstance(content, str):
                        raise SetupError(content)
                    self._declared[file] = documents.from_yaml(content, file.parent, self._claims)
                except Exception as error:  # no file may bring the other models down
                    faults.append(f"{file}: {describe(error)}")
        self._applied = contents
        return faults + self._settle_names()

    def _settle_names(self) -> list[str]:
        """Of two models that want one name, the one declared first keeps it."""
        every = [(origin, each) for origin, declared in self._declared.items() for each in declared]
        keys = [(origin, each.name) for origin, each in every]
        order = dict.fromkeys([*(key for key in self._ages if key in keys), *keys])
        self._ages = {key: age for age, key in enumerate(order)}
        faults, unique = [], dict[str, Declared]()
        for origin, each in sorted(every, key=lambda pair: self._ages[pair[0], pair[1].name]):
            if unique.setdefault(each.name, each) is not each:
                faults.append(f"{origin}: {each.name} is not served: another model has that name")
        refused = clashes((name, each.spec.aliases) for name, each in unique.items())
        self.models = [each for name, each in unique.items() if name not in refused]
        return faults + [f"{name} is not served: {why}" for name, why in refused.items()]


def _report(faults: list[str]) -> None:
    for fault in faults:
        log.error("%s", fault)
