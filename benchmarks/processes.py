"""Finds, signals and measures a server's processes. Any of them may end meanwhile."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil


def process_tree(pid: int) -> list[psutil.Process]:
    """The process and all below it. Parents come before their children."""
    first = psutil.Process(pid)
    return [first, *first.children(recursive=True)]


def children_running(parent: psutil.Process, role: str) -> list[psutil.Process]:
    found = []
    with suppress(psutil.NoSuchProcess):
        for each in parent.children():
            with suppress(psutil.NoSuchProcess):
                if each.cmdline()[-1:] == [role]:
                    found.append(each)
    return found


@contextmanager
def frozen(processes: Sequence[psutil.Process]) -> Iterator[None]:
    """Give parents first: they stop first and go on last, so that none sees a child stand still."""
    try:
        signal_all(signal.SIGSTOP, processes)
        yield
    finally:
        signal_all(signal.SIGCONT, processes[::-1])


def signal_all(number: signal.Signals, processes: Sequence[psutil.Process]) -> None:
    for each in processes:
        with suppress(psutil.NoSuchProcess):  # also raised when its id has gone to another process
            each.send_signal(number)


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    total = 0.0
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:2])
    return total


def memory(processes: Sequence[psutil.Process]) -> int:
    """Their proportional set size, in which a page that several share is counted once."""
    total = 0
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            total += each.memory_full_info().pss
    return total
