"""Finds, signals and measures a server's processes, any of which may exit at any moment."""

import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil


def process_tree(pid: int) -> list[psutil.Process]:
    """Return a process and all its descendants, with parents before their children."""
    first = psutil.Process(pid)
    return [first, *first.children(recursive=True)]


def children_running(parent: psutil.Process, role: str) -> list[psutil.Process]:
    """Return the children whose command line ends with `role`."""
    return children_matching(parent, lambda command: command[-1:] == [role])


def children_matching(parent: psutil.Process, is_wanted: Callable[[list[str]], bool]) -> list[psutil.Process]:
    """Return the live children whose command line is wanted."""
    found = []
    with suppress(psutil.NoSuchProcess):
        for each in parent.children():
            with suppress(psutil.NoSuchProcess):
                if is_wanted(each.cmdline()):
                    found.append(each)
    return found


@contextmanager
def frozen(processes: Sequence[psutil.Process]) -> Iterator[None]:
    """Stop the processes for the length of the block.

    List parents first. They are then stopped first and resumed last, so that no supervisor sees its child
    hang.
    """
    try:
        signal_all(signal.SIGSTOP, processes)
        yield
    finally:
        signal_all(signal.SIGCONT, processes[::-1])


def signal_all(number: signal.Signals, processes: Sequence[psutil.Process]) -> None:
    for each in processes:
        with suppress(psutil.NoSuchProcess):  # psutil also raises this if another process has reused the id.
            each.send_signal(number)


def cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """Return the CPU time that the processes have used, with that of their children that have ended."""
    total = 0.0
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(each.cpu_times()[:4])
    return total


def memory(processes: Sequence[psutil.Process]) -> int:
    """Return the processes' proportional set size, in which a page that several share counts once."""
    total = 0
    for each in processes:
        with suppress(psutil.NoSuchProcess):
            total += each.memory_full_info().pss
    return total
