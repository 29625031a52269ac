"""How every program logs."""

import logging

from batchyard.errors import BatchyardError, describe

log = logging.getLogger(__name__)


def configure(role: str, level: str) -> None:
    """Sends our own records from `level` up, and libraries' warnings, to standard error."""
    logging.basicConfig(format=f"%(asctime)s {role}: %(message)s", datefmt="%H:%M:%S", level=logging.WARNING)
    for package in ("batchyard", "batchyard_operator"):
        logging.getLogger(package).setLevel(level.upper())


class Trouble:
    """Wraps each pass of a loop that must go on. A failure is logged once, and so is its end."""

    def __init__(self, what: str) -> None:
        self._what = what
        self.error: str | None = None

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if error and not isinstance(error, Exception):
            return False
        before, self.error = self.error, describe(error) if error else None
        if error and self.error != before:
            log.warning("%s: %s", self._what, self.error, exc_info=not isinstance(error, BatchyardError))
        elif before and not error:
            log.info("%s works again", self._what)
        return True
