"""Compares the record of a chaos run with the targets."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from benchmarks.faults.digest_requests import DigestRequest
from benchmarks.faults.fine_tune_requests import FineTuneRequest
from benchmarks.faults.outcomes import HOPS, Outcome, examples, shared_memory_share, shared_memory_shares
from benchmarks.faults.schedule import KILLS, KINDS, FaultKind, InjectedFault
from benchmarks.load import CheckedRequest, batch_size
from benchmarks.scenario import Target

LONGEST_RECOVERY_SECONDS = 10
REDIS_MARGIN_BYTES = 2**20
"""How much Redis may grow. It keeps a histogram for each command, and a buffer for each connection."""

_ITEM_DATA = re.compile(r"\.tensors$|:(item|tickets|replies):|:(backlog|held)$")


@dataclass
class AnswerGroups:
    """The outcomes of a run, each of which is in exactly one group."""

    right: list[Outcome] = field(default_factory=list)
    lost: list[Outcome] = field(default_factory=list)
    """The requests that got anything but a 200."""
    wrong: list[Outcome] = field(default_factory=list)
    swapped: list[Outcome] = field(default_factory=list)
    """The requests that got an answer which belongs to another request, or to another fine-tune."""


def group_answers(requests: Sequence[CheckedRequest], outcomes: Mapping[int, Outcome]) -> AnswerGroups:
    owners = {
        digest: position
        for position, each in enumerate(requests)
        if isinstance(each, DigestRequest)
        for digest in each.digests
    }
    groups = AnswerGroups()
    for position, outcome in outcomes.items():
        if outcome.status != 200:
            groups.lost.append(outcome)
        elif outcome.is_right():
            groups.right.append(outcome)
        elif _is_swapped(outcome, position, owners):
            groups.swapped.append(outcome)
        else:
            groups.wrong.append(outcome)
    return groups


def _is_swapped(outcome: Outcome, position: int, owners: Mapping[str, int]) -> bool:
    if isinstance(outcome.request, FineTuneRequest):
        return outcome.request.is_from_sibling(outcome.answer())
    found = re.findall(r"[0-9a-f]{16}", outcome.body.decode(errors="replace"))
    return any(owners.get(digest, position) != position for digest in found)


def check_answers(groups: AnswerGroups, requests: int) -> Target:
    bad = {"lost": groups.lost, "wrong": groups.wrong, "given to another caller": groups.swapped}
    measured = ", ".join(f"{len(each):,} {name}{examples(each)}" for name, each in bad.items())
    right = len(groups.right)
    return Target("answers", f"{right:,} right, {measured}", f"all {requests:,} right", right == requests)


def check_fine_tunes(right: Sequence[Outcome]) -> Target:
    """Check that some right answers came from batches which mixed fine-tunes.

    A batch was mixed if it had more items than its model had in all the requests that were open meanwhile.
    Many mixed batches are smaller than that, so the count is a lower bound.
    """
    by_model = defaultdict(list)
    for outcome in right:
        if isinstance(outcome.request, FineTuneRequest):
            by_model[outcome.request.model].append((outcome, outcome.request.items))
    mixed = sum(
        batch_size(one.timing, "infer")
        > sum(items for other, items in own if other.sent <= one.answered and one.sent <= other.answered)
        for own in by_model.values()
        for one, _ in own
    )
    total = sum(map(len, by_model.values()))
    measured = f"{total:,} right answers of {len(by_model)} models, at least {mixed:,} from mixed batches"
    return Target("fine-tunes", measured, "some from mixed batches", mixed > 0)


def check_control_run(groups: AnswerGroups, injected: Sequence[InjectedFault]) -> Target:
    """Check that the run without replay got a 503 after a fault. Any other failure proves nothing."""
    lost = [
        each for each in groups.lost if each.status == 503 and injected and each.answered > injected[0].time
    ]
    measured = f"{len(lost):,} lost by fault {len(injected)}{examples(groups.lost)}"
    return Target("with replay off", measured, "a 503 after a fault", bool(lost))


def check_injected_faults(injected: Sequence[InjectedFault]) -> Target:
    hits, kinds = [each.hit for each in injected if each.hit], {each.fault.kind for each in injected}
    measured = (
        f"{len(injected)}, of {len(kinds)} kinds; {len(hits)} hit items in flight, {sum(hits):,} in all"
    )
    met = len(kinds) == len(KINDS) and len(hits) > len(injected) / 2
    return Target("faults", measured, f"all {len(KINDS)} kinds, and over half hit", met)


def check_blocks(injected: Sequence[InjectedFault]) -> Target:
    count = sum(each.blocks > 0 for each in injected)
    measured = (
        f"in flight at {count} of {len(injected)} faults, {sum(each.blocks for each in injected):,} in all"
    )
    return Target("blocks", measured, "at over half", count > len(injected) / 2)


def check_transport(subject: str, outcomes: Sequence[Outcome]) -> Target:
    met = all(shared_memory_share(outcomes, hop) > 0.5 for hop in HOPS)
    return Target(subject, shared_memory_shares(outcomes), "over 50% each", met)


def recoveries(
    injected: Sequence[InjectedFault], outcomes: Mapping[int, Outcome]
) -> dict[FaultKind, list[float]]:
    """Return the recovery time of each fault that happened alone and hit an item, by kind.

    This is the longest that any of the fault's requests waited after it. It therefore covers the items that
    the target had claimed but not started, which the journal does not show.
    """
    found = defaultdict(list)
    for event in injected:
        if event.fault.alone and event.hit:
            own = (outcomes[position] for position in event.fault.request_range if position in outcomes)
            waits = (
                each.answered - max(each.due, event.time) if each.status == 200 else float("inf")
                for each in own
            )
            found[event.fault.kind].append(max(waits, default=float("inf")))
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
    """What a stack keeps in shared memory and in Redis.

    Files and keys are counted by name, with `*` in place of each id, because processes get replaced.
    """

    files: Counter[str]
    file_bytes: int
    keys: Counter[str]
    redis_bytes: int

    def in_shared_memory(self) -> str:
        return f"{self.files.total()} files, {self.file_bytes:,} bytes"

    def in_redis(self) -> str:
        return f"{self.keys.total()} keys, {self.redis_bytes / 2**20:.2f} MiB"

    def item_data(self) -> list[str]:
        """Return the files and keys that exist only while there are items."""
        return [name for name in self.files + self.keys if _ITEM_DATA.search(name)]


def check_shared_memory(idle: StorageUsage, now: StorageUsage, seconds: float) -> Target:
    extra = now.files - idle.files
    measured = f"{now.in_shared_memory()}, {seconds:.0f} s after the run{_describe_extra(extra)}"
    met = not extra and now.file_bytes <= idle.file_bytes
    return Target("shared memory", measured, f"its idle {idle.in_shared_memory()}", met)


def check_redis(idle: StorageUsage, now: StorageUsage, seconds: float) -> Target:
    extra = now.keys - idle.keys
    measured = f"{now.in_redis()}, {seconds:.0f} s after the run{_describe_extra(extra)}"
    wanted = f"its idle {idle.in_redis()}, give or take {REDIS_MARGIN_BYTES / 2**20:g} MiB"
    return Target(
        "Redis", measured, wanted, not extra and now.redis_bytes <= idle.redis_bytes + REDIS_MARGIN_BYTES
    )


def _describe_extra(extra: Counter[str]) -> str:
    return "".join(f" [{count} more {name}]" for name, count in extra.most_common(5))
