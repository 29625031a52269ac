"""Takes a model from its spec to the revision that serves it, with no gap in service.

Each new spec passes through up to three states, and each is a field of the model's registry entry:

1. It is published as the `draft`. A preprocess worker checks it: the worker resolves the source to a fixed
   version, detects the task, and reports both in its heartbeat. The pool does this because only the pool has
   the credentials and the volumes.
2. The checked draft becomes the `successor`, which the pool loads beside the revision that serves. As the
   `candidate`, it is then tested by the gateways. `registry.candidates` has those steps.
3. When it has passed, it becomes the serving `revision`. This is the cutover.

A model that has no serving revision skips the second state, unless it declares examples. If a check or a load
fails, the entry gets an `error`, the old revision keeps serving, and the pool keeps trying. If a test fails,
the candidate is rejected and unloaded, and nothing is tried again until the spec changes.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from batchyard.messages import (
    Priority,
    ProcessReport,
    Quota,
    Revision,
    RolloutEvidence,
    RolloutPhase,
    ServedModel,
    SourceResolution,
)
from batchyard.registry.candidates import PendingUpdate, ResolvedSource, RevisionRecord, UpdateRules
from batchyard.registry.keys import KeyNames
from batchyard.registry.planning import pool_of
from batchyard.registry.readiness import ReportsByPool, is_pending
from batchyard.registry.revisions import digest, revision_of
from batchyard.resources.quotas import QuotaSpec
from batchyard.resources.specs import ModelSpec

_ADMISSION_FIELDS = {"max_queued", "api_keys_secret", "quotas"}
"""The spec's fields that only the gateway reads. Changing them does not restart a pending update."""


class Rollout:
    """The state machine that produces one model's registry entry.

    The caller passes each spec to `declare`, passes the pool's reports and the gateways' evidence to
    `observe`, and publishes `entry`. To go on from the same place after a restart, it stores `resolved`,
    `serving` and `update`, and passes them to the new Rollout. A Rollout does no I/O and has no lock, so one
    thread must own it.
    """

    entry: ServedModel
    """What the registry should say about the model. It exists once `declare` has been called."""

    def __init__(
        self,
        name: str,
        resolved: ResolvedSource | None = None,
        serving: RevisionRecord | None = None,
        update: PendingUpdate | None = None,
    ) -> None:
        self._name, self.resolved, self.serving, self.update = name, resolved, serving, update
        self._declared: tuple[str | None, ...] | None = None
        self._admission: tuple[object, ...] = ()
        self._draft: Revision | None = None
        self._obstacle: str | None = None
        """While there is an obstacle, `update` is kept but neither published nor advanced."""
        self._check_error: str | None = None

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

    def observe(self, reports: ReportsByPool, evidence: Mapping[str, RolloutEvidence] | None = None) -> bool:
        """Advance the update as far as it can go, and return whether `entry` changed.

        `evidence` is by candidate id. `reports` is not called while no update is pending.
        """
        before = self.entry
        if not is_pending(before):
            return False
        if self._draft:
            self._accept_if_checked(self._draft, reports(self._draft.pool))
        if update := self.update:
            self._advance(update, reports(update.record.revision.pool), (evidence or {}).get(update.id))
        self._build_entry()
        if self.entry == before:
            self.entry = before  # The registry is encoded again only if an entry is a new object.
        return self.entry is not before

    def abandon(self) -> None:
        """Drop the serving revision, because its pool or its name is gone. Call `declare` next."""
        self.serving = self.update = self._declared = None

    @property
    def _rules(self) -> UpdateRules:
        return UpdateRules(self._spec, self.serving)

    def _start_update(self, source: str, custom_source: str | None, obstacle: str | None) -> None:
        self._source, self._custom_source = source, custom_source
        self._obstacle, self._check_error, self._draft = obstacle, None, None
        if not obstacle:
            draft, update = self._new_draft(source, custom_source), self.update
            tested = update.record if update and update.phase is not RolloutPhase.LOADING else None
            known = [each for each in (self.serving, tested) if each and each.revision.id == draft.id]
            if known:  # The edit changes nothing that the stages load, so there is nothing to check.
                self._begin(replace(known[0], parameters=dict(self._spec.parameters)))
            else:
                self._draft, self.update = draft, None
        self._build_entry()

    def _new_draft(self, source: str, custom_source: str | None) -> Revision:
        spec = self._spec
        # What has been resolved is kept, so that an edit of one thing fetches no newer commit of another.
        known = [each for each in self._resolutions() if each.revision == spec.revision]
        same_source = [each for each in known if each.source == source]
        # The repository that a checkpoint takes its code from is not declared, so it goes with the source.
        has_own_code = spec.trust_remote_code and not spec.custom
        with_code = known if custom_source else same_source if has_own_code else []
        with_base = known if spec.base else same_source  # A base that an adapter names goes with the source.
        return revision_of(
            self._name,
            spec,
            next((each.fixed_source for each in same_source), source),
            next(
                (each.fixed_custom_source for each in with_code if each.custom_source == custom_source),
                custom_source,
            ),
            base=next((each.fixed_base for each in with_base if each.base == spec.base), None),
        )

    def _resolutions(self) -> list[ResolvedSource]:
        return [each for each in (self.serving and self.serving.resolved, self.resolved) if each]

    def _accept_if_checked(self, draft: Revision, reports: Sequence[ProcessReport]) -> None:
        """Make the draft the successor once a worker has checked it. Any success outranks the failures."""
        results = [report.checked[draft.id] for report in reports if draft.id in report.checked]
        # A worker of release 0.1.0 reports a success without having looked at the code's source or the base.
        results = [each for each in results if each.error or each.custom_source or not self._custom_source]
        results = [each for each in results if each.error or each.base or not draft.base]
        results.sort(key=lambda each: each.error or "")
        if checked := next(filter(self._is_acceptable, results), None):
            spec = self._spec
            self._draft = self._check_error = None
            resolved = ResolvedSource(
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
            self._begin(
                RevisionRecord(resolved, revision, dict(spec.parameters), checked.task, checked.embeds)
            )
        elif results:
            self._check_error = results[0].error

    def _is_acceptable(self, checked: SourceResolution) -> bool:
        """Accept a success or, if nothing is serving, the last known version of an unavailable source."""
        return not checked.error or (bool(checked.source) and self.serving is None)

    def _begin(self, record: RevisionRecord) -> None:
        """Start testing a checked revision. If there is nothing to load or test, it serves at once."""
        self.resolved = record.resolved
        if self.serving and self.serving.name == record.name:
            self.serving, self.update = record, None
        else:
            assert self._declared
            self._advance(self._rules.start(record, digest(self._declared), self.update), (), None)

    def _advance(
        self, update: PendingUpdate, reports: Sequence[ProcessReport], evidence: RolloutEvidence | None
    ) -> None:
        self.update = self._rules.advance(update, reports, evidence)
        if self.update is None:
            self.serving = update.record

    def _build_entry(self) -> None:
        rules, update = self._rules, None if self._obstacle else self.update
        is_loadable = update and update.phase is not RolloutPhase.REJECTED and rules.needs_load(update.record)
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
            error=self._obstacle or (update.error if update else self._check_error),
            pinned=spec.pinned or is_dedicated,
            task=serving.task if serving else spec.task,
            embeds=serving.embeds if serving else (),
            draft=self._draft,
            successor=update.record.revision if update and is_loadable else None,
            max_queued=spec.max_queued,
            keys=None if self._keys is None else tuple(sorted(self._keys)),
            key_names=self._keys or {},
            quotas={name: _quota(each) for name, each in spec.quotas.items()},
            parameters_id=serving.parameters_id if serving else "",
            candidate=rules.candidate(update) if update else None,
        )


def _quota(spec: QuotaSpec) -> Quota:
    priority = Priority[spec.priority.upper()] if spec.priority else None
    return Quota(spec.inputs_per_second, spec.max_queued, priority, spec.weight)
