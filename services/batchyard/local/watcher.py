"""What the command line declares, followed as its files change."""

import itertools
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from batchyard.errors import SetupError, describe
from batchyard.local import documents
from batchyard.local.documents import DeclaredResource
from batchyard.local.file_scanner import FileContents, FileScanner
from batchyard.local.planner import LocalPlan, make_plan

log = logging.getLogger(__name__)

EMPTY_SECONDS = 10
"""A save in place empties the file first, and a busy disk can keep it so for seconds."""


class ResourceWatcher:
    """A file with a mistake is reported, and what it last declared serves on."""

    def __init__(
        self, targets: Sequence[str], claims: Path | None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        paths = [Path(target) for target in targets if not target.startswith("hf://")]
        if missing := [path for path in paths if not path.exists()]:
            raise SetupError(
                f"{missing[0]} does not exist: give a YAML file, a folder of them, or hf://ORG/NAME"
            )
        self.plan = LocalPlan()
        self._claims, self._files = claims, FileScanner(paths)
        self._declared: dict[str, list[DeclaredResource]] = {
            target: [documents.from_hub(target)] for target in targets if target.startswith("hf://")
        }
        self._births: dict[tuple[str, str, str], int] = {}
        self._serial = itertools.count(1)
        self._applied: FileContents = {}
        self._clock, self._emptied_at = clock, dict[str, float]()
        self._seen = self._files.read()
        faults = self._apply(self._seen)
        if not self.plan.models and (faults or not self.plan.pools):
            raise SetupError("\n".join(faults) or f"there is no InferenceModel in {', '.join(targets)}")
        _report(faults)

    def refresh(self) -> bool:
        """Takes up a change once it has been seen twice, so that a file half saved is not. True if it did."""
        before, self._seen = self._seen, self._read()
        if self._seen == self._applied or self._seen != before:
            return False
        _report(self._apply(self._seen))
        return True

    def _read(self) -> FileContents:
        """A file that has just been emptied stands as it was."""
        contents, now = self._files.read(), self._clock()
        emptied = [file for file, content in contents.items() if not content and self._applied.get(file)]
        self._emptied_at = {file: self._emptied_at.get(file, now) for file in emptied}
        return contents | {
            file: self._applied[file] for file, at in self._emptied_at.items() if now - at < EMPTY_SECONDS
        }

    def _apply(self, contents: FileContents) -> list[str]:
        """Returns the faults that are new."""
        faults = []
        for file in self._applied.keys() - contents.keys():
            self._declared.pop(file, None)
        for file, content in contents.items():
            if content != self._applied.get(file):
                try:
                    self._declared[file] = self._parse(file, content)
                except Exception as error:  # no file may bring the other models down
                    faults.append(f"{file}: {describe(error)}")
        known = set(self.plan.faults)
        self._applied, self.plan = contents, make_plan(self._oldest_first(), self.plan)
        return faults + [fault for fault in self.plan.faults if fault not in known]

    def _parse(self, file: str, content: bytes | str) -> list[DeclaredResource]:
        if isinstance(content, str):  # why it could not be read
            raise SetupError(content)
        warn = partial(log.warning, "%s: %s", file)
        return documents.from_yaml(content, Path(file).parent, self._claims, warn)

    def _oldest_first(self) -> list[tuple[str, DeclaredResource]]:
        """A resource is as old as its name has stood in its file."""
        every = [(origin, each) for origin, declared in self._declared.items() for each in declared]
        keys = dict.fromkeys(map(_identity, every))
        self._births = {key: self._births.get(key) or next(self._serial) for key in keys}
        return sorted(every, key=lambda pair: self._births[_identity(pair)])


def _identity(declared: tuple[str, DeclaredResource]) -> tuple[str, str, str]:
    origin, resource = declared
    return origin, resource.kind, resource.name


def _report(faults: list[str]) -> None:
    for fault in faults:
        log.error("%s", fault)
