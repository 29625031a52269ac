"""What the records of a chaos run come to."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.faults.digest_requests import DigestRequest
from benchmarks.faults.outcomes import HOPS, Outcome, examples, shared_memory_share, shared_memory_shares
from benchmarks.faults.schedule import KILLS, KINDS, FaultKind, InjectedFault
from benchmarks.scenario import Target

LONGEST_RECOVERY_SECONDS = 10
REDIS_MARGIN_BYTES = 2**20
"""Redis keeps a histogram for each command that it has seen, and a buffer for each connection."""

_WORK = re.compile(r"\.tensors$|:(item|tickets|replies):|:(backlog|held)$")


@dataclass
class AnswerGroups:
    """Each request is in one of these."""

    right: list[Outcome] = field(default_factory=list)
    lost: list[Outcome] = field(default_factory=list)
    """Anything but a 200."""
    wrong: list[Outcome] = field(default_factory=list)
    swapped: list[Outcome] = field(default_factory=list)
    """It holds an answer that belongs to another request."""


def group_answers(questions: Sequence[DigestRequest], outcomes: Mapping[int, Outcome]) -> AnswerGroups:
    owners = {digest: position for position, each in enumerate(questions) for digest in each.digests}
    counted = AnswerGroups()
    for position, outcome in outcomes.items():
        found = re.findall(r"[0-9a-f]{16}", outcome.body.decode(errors="replace"))
        if outcome.status != 200:
            counted.lost.append(outcome)
        elif outcome.is_right():
            counted.right.append(outcome)
        elif any(owners.get(digest, position) != position for digest in found):
            counted.swapped.append(outcome)
        else:
            counted.wrong.append(outcome)
    return counted


def check_answers(counted: AnswerGroups, requests: int) -> Target:
    bad = {"lost": counted.lost, "wrong": counted.wrong, "given to another caller": counted.swapped}
    measured = ", ".join(f"{len(each):,} {name}{examples(each)}" for name, each in bad.items())
    right = len(counted.right)
    return Target("answers", f"{right:,} right, {measured}", f"all {requests:,} right", right == requests)


def check_control_run(counted: AnswerGroups, injected: Sequence[InjectedFault]) -> Target:
    """Only the loss that replay prevents will do: a stack that failed in some other way shows nothing."""
    lost = [
        each for each in counted.lost if each.status == 503 and injected and each.answered > injected[0].time
    ]
    measured = f"{len(lost):,} lost by fault {len(injected)}{examples(counted.lost)}"
    return Target("with replay off", measured, "a 503 after a fault", bool(lost))


def check_injected_faults(injected: Sequence[InjectedFault]) -> Target:
    hits, kinds = [each.hit for each in injected if each.hit], {each.fault.kind for each in injected}
    measured = (
        f"{len(injected)}, of {len(kinds)} kinds; {len(hits)} hit items in flight, {sum(hits):,} in all"
    )
    met = len(kinds) == len(KINDS) and len(hits) > len(injected) / 2
    return Target("faults", measured, f"all {len(KINDS)} kinds, and over half hit", met)


def check_transport(subject: str, outcomes: Sequence[Outcome]) -> Target:
    met = all(shared_memory_share(outcomes, hop) > 0.5 for hop in HOPS)
    return Target(subject, shared_memory_shares(outcomes), "over 50% each", met)


def recoveries(
    injected: Sequence[InjectedFault], outcomes: Mapping[int, Outcome]
) -> dict[FaultKind, list[float]]:
    """For each lone fault that hit something: the longest that any request of its stretch waited after it.

    That takes in what the victim had claimed and not yet begun, of which the journal knows nothing.
    """
    found = defaultdict(list)
    for strike in injected:
        if strike.fault.alone and strike.hit:
            own = (outcomes[position] for position in strike.fault.request_range if position in outcomes)
            waits = (
                each.answered - max(each.due, strike.time) if each.status == 200 else float("inf")
                for each in own
            )
            found[strike.fault.kind].append(max(waits, default=float("inf")))
    return {kind: found[kind] for kind in KINDS if kind in found}


def check_recovery(times: Mapping[FaultKind, Sequence[float]]) -> Target:
    kills = [seconds for kind in KILLS for seconds in times.get(kind, ())]
    measured = (
        f"answered within {max(kills):.1f} s, in {len(kills)} lone kills" if kills else "no lone kill hit"
    )
    met = bool(kills) and max(kills) <= LONGEST_RECOVERY_SECONDS
    return Target("held by a killed process", measured, f"within {LONGEST_RECOVERY_SECONDS} s", met)


@dataclass(frozen=True)
class StorageUsage:
    """Files and keys are counted by name, with `*` for each id, since processes get replaced."""

    files: Counter[str]
    file_bytes: int
    keys: Counter[str]
    redis_bytes: int

    def in_shared_memory(self) -> str:
        return f"{self.files.total()} files, {self.file_bytes:,} bytes"

    def in_redis(self) -> str:
        return f"{self.keys.total()} keys, {self.redis_bytes / 2**20:.2f} MiB"

    def item_data(self) -> list[str]:
        """The files and keys that only items make."""
        return [name for name in self.files + self.keys if _WORK.search(name)]


def check_shared_memory(idle: StorageUsage, now: StorageUsage, seconds: float) -> Target:
    extra = now.files - idle.files
    measured = f"{now.in_shared_memory()}, {seconds:.0f} s after the run{_named(extra)}"
    met = not extra and now.file_bytes <= idle.file_bytes
    return Target("shared memory", measured, f"its idle {idle.in_shared_memory()}", met)


def check_redis(idle: StorageUsage, now: StorageUsage, seconds: float) -> Target:
    extra = now.keys - idle.keys
    measured = f"{now.in_redis()}, {seconds:.0f} s after the run{_named(extra)}"
    wanted = f"its idle {idle.in_redis()}, give or take {REDIS_MARGIN_BYTES / 2**20:g} MiB"
    return Target(
        "Redis", measured, wanted, not extra and now.redis_bytes <= idle.redis_bytes + REDIS_MARGIN_BYTES
    )


def _named(extra: Counter[str]) -> str:
    return "".join(f" [{count} more {name}]" for name, count in extra.most_common(5))
