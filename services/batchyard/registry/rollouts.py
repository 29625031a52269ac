"""Takes a model from its spec to the revision that serves it, with no gap in service.

Each new spec passes through up to three states, and each is a field of the model's registry entry:

1. It is published as the `draft`. A preprocess worker checks it: the worker resolves the source to a fixed
   version, detects the task, and reports both in its heartbeat. The pool does this because only the pool has
   the credentials and the volumes.
2. The checked draft becomes the `successor`, which the pool loads beside the revision that serves.
3. When every stage has loaded the successor, it becomes the serving `revision`. This is the cutover.

A model that has no serving revision skips the second state. If a check or a load fails, the entry gets an
`error`, the old revision keeps serving, and the pool keeps trying.
"""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from batchyard.messages import Priority, ProcessReport, Quota, Revision, ServedModel, SourceResolution, Stage
from batchyard.registry.keys import KeyNames
from batchyard.registry.planning import pool_of
from batchyard.registry.readiness import ReportsByPool, is_pending, is_ready_for_cutover, load_failure
from batchyard.registry.revisions import revision_of
from batchyard.resources.quotas import QuotaSpec
from batchyard.resources.specs import ModelSpec

_ADMISSION_FIELDS = {"max_queued", "api_keys_secret", "quotas"}
"""The spec's fields that only the gateway reads. Changing them does not restart a pending update."""


class ResolvedSource(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A spec's `source` and `revision`, and what they resolved to. It is stored as `status.resolved`."""

    source: str
    revision: str
    pinned: str
    """The resolved source, such as `hf://org/model@COMMIT`. It has nothing to do with `spec.pinned`."""
    custom_source: str | None = None
    custom_pinned: str | None = None
    """What `custom_source`, which is the spec's `custom.source`, resolved to.

    For a built-in model, it is the other repository that the checkpoint takes code from.
    """
    base: str | None = None
    base_pinned: str | None = None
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


class Rollout:
    """The state machine that produces one model's registry entry.

    The caller passes each spec to `declare` and the pool's reports to `observe`, and publishes `entry`. To
    serve the same files after a restart, it stores `resolved` and `serving` and passes them to the new
    Rollout. A Rollout does no I/O and has no lock, so one thread must own it.
    """

    entry: ServedModel
    """What the registry should say about the model. It exists once `declare` has been called."""

    def __init__(
        self, name: str, resolved: ResolvedSource | None = None, serving: RevisionRecord | None = None
    ) -> None:
        self._name, self.resolved, self.serving = name, resolved, serving
        self._declared: tuple[str | None, ...] | None = None
        self._admission: tuple[object, ...] = ()
        self._draft: Revision | None = None
        self._successor: RevisionRecord | None = None
        self._error: str | None = None

    def declare(
        self,
        spec: ModelSpec,
        *,
        source: str | None = None,
        custom_source: str | None = None,
        obstacle: str | None = None,
        keys: KeyNames | None = None,
    ) -> None:
        """Take the model's latest spec, and start an update if it has changed.

        `source` and `custom_source` are each the resolved source, if it is a ConfigMap. `obstacle` says why
        the spec cannot even be tried, such as a missing pool. `keys` are those of the Secret that the spec
        names. They apply at once, as the quotas do, to whichever revision serves.
        """
        source, custom_source = source or spec.source, custom_source or spec.custom_source
        # Specs are compared as JSON text, because in Python 1 == True.
        declared = spec.model_dump_json(exclude=_ADMISSION_FIELDS), source, custom_source, obstacle
        self._spec, self._keys = spec, None if spec.api_keys_secret is None else dict(keys or {})
        admission = spec.max_queued, spec.quotas, self._keys
        if declared != self._declared:
            self._declared = declared
            self._start_update(source, custom_source, obstacle)
        elif admission != self._admission:
            self._build_entry()
        self._admission = admission

    def observe(self, reports: ReportsByPool) -> bool:
        """Advance the update as far as the reports allow, and return whether `entry` changed.

        `reports` is not called while no update is pending.
        """
        before = self.entry
        if not is_pending(before):
            return False
        if self._draft:
            self._promote_if_checked(self._draft, reports(self._draft.pool))
        if self._successor:
            self._cut_over_if_loaded(self._successor, reports(self._successor.revision.pool))
        self._build_entry()
        return self.entry != before

    def abandon(self) -> None:
        """Drop the serving revision, because its pool or its name is gone. Call `declare` next."""
        self.serving = self._declared = None

    def _start_update(self, source: str, custom_source: str | None, obstacle: str | None) -> None:
        spec = self._spec
        self._source, self._custom_source = source, custom_source
        self._error, self._successor = obstacle, None
        # What has been resolved is kept, so that an edit of one thing fetches no newer commit of another.
        known = [each for each in self._resolutions() if each.revision == spec.revision]
        same_source = [each for each in known if each.source == source]
        # The repository that a checkpoint takes its code from is not declared, so it goes with the source.
        has_own_code = spec.trust_remote_code and not spec.custom
        with_code = known if custom_source else same_source if has_own_code else []
        with_base = known if spec.base else same_source  # A base that an adapter names goes with the source.
        draft = revision_of(
            self._name,
            spec,
            next((each.pinned for each in same_source), source),
            next(
                (each.custom_pinned for each in with_code if each.custom_source == custom_source),
                custom_source,
            ),
            base=next((each.base_pinned for each in with_base if each.base == spec.base), None),
        )
        self._draft = None if obstacle else draft
        if self._draft and self.serving and self.serving.revision.id == draft.id:
            # The edit changes nothing that the stages load, so it takes effect at once.
            self.serving = replace(self.serving, parameters=dict(spec.parameters))
            self._draft, self.resolved = None, self.serving.resolved
        self._build_entry()

    def _resolutions(self) -> list[ResolvedSource]:
        return [each for each in (self.serving and self.serving.resolved, self.resolved) if each]

    def _promote_if_checked(self, draft: Revision, reports: Sequence[ProcessReport]) -> None:
        """Make the draft the successor once a worker has checked it. Any success outranks the failures."""
        results = [report.checked[draft.id] for report in reports if draft.id in report.checked]
        # A worker of version 0.1 reports a success without having looked at the code's source or the base.
        results = [each for each in results if each.error or each.custom_source or not self._custom_source]
        results = [each for each in results if each.error or each.base or not draft.base]
        results.sort(key=lambda each: each.error or "")
        if checked := next(filter(self._is_acceptable, results), None):
            spec = self._spec
            self._draft = self._error = None
            self.resolved = ResolvedSource(
                self._source,
                spec.revision,
                checked.source,
                self._custom_source,
                checked.custom_source,
                spec.base,
                checked.base,
            )
            revision = revision_of(
                self._name, spec, checked.source, checked.custom_source, checked.task, checked.base
            )
            self._successor = RevisionRecord(
                self.resolved, revision, dict(spec.parameters), checked.task, checked.embeds
            )
        elif results:
            self._error = results[0].error

    def _is_acceptable(self, checked: SourceResolution) -> bool:
        """Accept a success or, if nothing is serving, the last known version of an unavailable source."""
        return not checked.error or (bool(checked.source) and self.serving is None)

    def _cut_over_if_loaded(self, successor: RevisionRecord, reports: Sequence[ProcessReport]) -> None:
        if self.serving is None or is_ready_for_cutover(successor.revision, reports):
            self.serving, self._successor, self._error = successor, None, None
        elif failure := load_failure(successor.revision, reports):
            self._error = failure
        elif len({report.stage for report in reports}) == len(Stage):
            # An error is cleared only while every stage runs. If it went away with the pods that reported
            # it, a pool that had scaled to zero would wake up to try again.
            self._error = None

    def _build_entry(self) -> None:
        spec, serving = self._spec, self.serving
        pool = serving.revision.pool if serving else pool_of(self._name, spec).name
        # The second test is needed because a ModelPool may have the same name as the model.
        is_dedicated = pool == self._name and pool != spec.pool
        self.entry = ServedModel(
            name=self._name,
            aliases=list(spec.aliases),
            pool=pool,
            parameters=serving.parameters if serving else {},
            timeout=spec.timeout_seconds,
            revision=serving.revision if serving else None,
            error=self._error,
            pinned=spec.pinned or is_dedicated,
            task=serving.task if serving else spec.task,
            embeds=serving.embeds if serving else (),
            draft=self._draft,
            successor=self._successor.revision if self._successor else None,
            max_queued=spec.max_queued,
            keys=None if self._keys is None else tuple(sorted(self._keys)),
            key_names=self._keys or {},
            quotas={name: _quota(each) for name, each in spec.quotas.items()},
        )


def _quota(spec: QuotaSpec) -> Quota:
    priority = Priority[spec.priority.upper()] if spec.priority else None
    return Quota(spec.inputs_per_second, spec.max_queued, priority, spec.weight)
