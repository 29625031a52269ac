"""How every program logs."""

import logging


def configure(role: str, level: str) -> None:
    """Sends our own records from `level` up, and libraries' warnings, to standard error."""
    logging.basicConfig(format=f"%(asctime)s {role}: %(message)s", datefmt="%H:%M:%S", level=logging.WARNING)
    for package in ("batchyard", "batchyard_operator"):
        logging.getLogger(package).setLevel(level.upper())
