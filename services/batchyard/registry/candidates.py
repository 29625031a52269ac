"""Takes a checked revision through the tests that come before its cutover. It does no I/O.

The revision is loaded, then it answers its examples, and then it gets live traffic in shadow or canary mode.
A step that does not apply is skipped. A failed load is retried, whereas a failed test is final.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec import Struct, convert, field
from msgspec.structs import replace

from batchyard.messages import (
    Example,
    ProcessReport,
    Revision,
    RolloutCandidate,
    RolloutEvidence,
    RolloutPhase,
    RolloutPolicy,
    Stage,
    revision_name,
)
from batchyard.registry import promotion
from batchyard.registry.promotion import RolloutAction
from batchyard.registry.readiness import is_ready_for_cutover, load_failure
from batchyard.registry.revisions import digest
from batchyard.resources.specs import ModelSpec


class ResolvedSource(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A spec's `source` and `revision`, and what they resolved to. It is stored as `status.resolved`.

    "Pinned" in the stored names means fixed to a version, and has nothing to do with `spec.pinned`.
    """

    source: str
    revision: str
    fixed_source: str = field(name="pinned")
    """The source, fixed to a version, such as `hf://org/model@COMMIT`."""
    custom_source: str | None = None
    fixed_custom_source: str | None = field(name="customPinned", default=None)
    """What `custom_source`, which is the spec's `custom.source`, resolved to.

    For a built-in model, it is the other repository that the checkpoint takes code from.
    """
    base: str | None = None
    fixed_base: str | None = field(name="basePinned", default=None)
    """What the spec's `base` resolved to, or else the base that the adapter names."""


class RevisionRecord(Struct, frozen=True):
    """A checked revision, with the values that take effect at its cutover.

    The record of the serving revision is stored as `status.serving`, so these field names must not change.
    """

    resolved: ResolvedSource
    revision: Revision
    parameters: dict[str, Any]
    task: str | None
    embeds: tuple[str, ...]

    @property
    def parameters_id(self) -> str:
        return digest(self.parameters)[:6] if self.parameters else ""

    @property
    def name(self) -> str:
        return revision_name(self.revision, self.parameters_id)


class PendingUpdate(Struct, frozen=True):
    """A revision on its way to the cutover. It is stored as `status.update`, so names must not change."""

    record: RevisionRecord
    id: str
    """The key of its evidence. An edit that makes the evidence worthless changes it."""
    declaration: str
    """A digest of the spec. A rejection holds for as long as this stays the same."""
    phase: RolloutPhase = RolloutPhase.LOADING
    error: str | None = None
    """Why it cannot be loaded, or why it was rejected."""


class UpdateRules(NamedTuple):
    """The tests that a spec asks of an update, given the revision that serves."""

    spec: ModelSpec
    serving: RevisionRecord | None

    @property
    def has_examples(self) -> bool:
        """A first revision gets no sample, so that a thousand new models need not all be loaded."""
        return bool(self.spec.examples or (self.serving and not self.spec.custom))

    @property
    def has_traffic(self) -> bool:
        return self.serving is not None and self.spec.rollout.mode != "immediate"

    @property
    def policy(self) -> RolloutPolicy:
        return convert(self.spec.rollout.model_dump(), RolloutPolicy) if self.has_traffic else RolloutPolicy()

    @property
    def examples(self) -> tuple[Example, ...]:
        return tuple(Example(each.inputs, dict(each.parameters), each.expect) for each in self.spec.examples)

    def start(self, record: RevisionRecord, declaration: str, before: PendingUpdate | None) -> PendingUpdate:
        """Begin an update, or go on with the one `before` if the edit has left its evidence valid."""
        serving, timeout = self.serving and self.serving.name, self.spec.timeout_seconds
        pods = self.spec.dedicated_pool.as_written()  # Its packages or variables may be why a test failed.
        id = digest([record.name, serving, self.policy.mode, self.examples, timeout, pods])
        if before is None or before.id != id:
            return PendingUpdate(record, id, declaration)
        if before.phase is RolloutPhase.REJECTED and before.declaration != declaration:
            return PendingUpdate(record, id, declaration)  # The same evidence is judged by the new spec.
        return replace(before, declaration=declaration)

    def needs_load(self, record: RevisionRecord) -> bool:
        """Return whether the pool must load the revision first. An edit of the parameters loads nothing."""
        return self.serving.revision.id != record.revision.id if self.serving else self.has_examples

    def advance(
        self, update: PendingUpdate, reports: Sequence[ProcessReport], evidence: RolloutEvidence | None
    ) -> PendingUpdate | None:
        """Take every step that the reports and the evidence allow. Return None to promote the update."""
        record, evidence = update.record, evidence or RolloutEvidence()
        if update.phase is RolloutPhase.LOADING:
            if self.has_traffic and (mismatch := self._mismatch(record)):
                return _rejected(update, mismatch)
            if self.needs_load(record) and not is_ready_for_cutover(record.revision, reports):
                return _with_load_error(update, reports)
            update = replace(update, phase=RolloutPhase.EXAMPLES, error=None)
        if update.phase is RolloutPhase.EXAMPLES:
            if self.has_examples and not evidence.has_run_examples:
                return _with_load_error(update, reports)
            if evidence.example_failure:
                return _rejected(update, evidence.example_failure)
            if not self.has_traffic:
                return None
            update = replace(update, phase=RolloutPhase.TRAFFIC, error=None)
        if update.phase is RolloutPhase.TRAFFIC:
            action, rejection = promotion.decide(self.policy, evidence.counts)
            if rejection:
                return _rejected(update, f"in {self.policy.mode} mode, {rejection}")
            if action is RolloutAction.PROMOTE:
                return None
        return update

    def candidate(self, update: PendingUpdate) -> RolloutCandidate | None:
        """Return what the gateways are told about the update, or None if they have nothing to test."""
        if not (self.has_examples or self.has_traffic):
            return None
        record = update.record
        return RolloutCandidate(
            update.id,
            update.phase,
            record.revision,
            record.parameters,
            record.parameters_id,
            record.task,
            record.embeds,
            self.policy,
            self.examples if update.phase is RolloutPhase.EXAMPLES else (),
        )

    def _mismatch(self, record: RevisionRecord) -> str | None:
        """Return why a request that was read for the serving revision cannot go to this one."""
        assert self.serving
        old, new = _interface(self.serving), _interface(record)
        if old == new:
            old, new = _purpose(self.serving), _purpose(record)
        if old == new:
            return None
        return (
            f"it is {new}, and the serving revision is {old}, so they cannot share requests:"
            " set rollout.mode to immediate"
        )


def _interface(record: RevisionRecord) -> str:
    if not record.revision.custom:
        return f"a {record.task} model"
    return f"a custom model {'without' if record.revision.is_raw else 'with'} a processor"


def _purpose(record: RevisionRecord) -> str:
    """Describe what the routes that embed or rerank have checked before they send a request."""
    embeds = " and ".join(record.embeds) or "nothing"
    return f"a model for {record.task or 'no named task'} that embeds {embeds}"


def _rejected(update: PendingUpdate, why: str) -> PendingUpdate:
    return replace(
        update, phase=RolloutPhase.REJECTED, error=f"revision {update.record.name} was rejected: {why}"
    )


def _with_load_error(update: PendingUpdate, reports: Sequence[ProcessReport]) -> PendingUpdate:
    failure = load_failure(update.record.revision, reports)
    # An error is cleared only while every stage runs. If it went away with the pods that reported it, a pool
    # that had scaled to zero would wake up to try again.
    if failure or len({report.stage for report in reports}) == len(Stage):
        return replace(update, error=failure)
    return update
