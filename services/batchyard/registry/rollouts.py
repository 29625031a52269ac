"""Takes a model from its spec to the revision that serves it, with no gap. No I/O lives here.

The pool checks a draft, since only it has the credentials and the volumes. The first revision then serves
at once. A later one is loaded beside the one that serves, and takes over when every stage has loaded it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from batchyard.messages import ProcessReport, Revision, ServedModel, Stage, states_of
from batchyard.registry.revisions import revision_of
from batchyard.resources.specs import ModelSpec

_ADMISSION = {"max_queued", "api_keys_secret"}
"""Fields that only the gateway heeds. An update that is under way, or has failed, takes no notice of them."""

ReportsByPool = Callable[[str], Sequence[ProcessReport]]
"""Gives the heartbeats of a pool's processes."""


class ResolvedSource(Struct, frozen=True):
    """A spec's `source` and `revision`, and the files that they were found to mean."""

    source: str
    revision: str
    pinned: str


class RevisionRecord(Struct, frozen=True):
    """A revision whose source has been checked, with what takes effect along with it."""

    resolved: ResolvedSource
    revision: Revision
    parameters: dict[str, Any]
    task: str | None
    embeds: tuple[str, ...]


class Rollout:
    """Store `resolved` and `serving`, and give them back after a restart, to serve the same files."""

    entry: ServedModel
    """What the registry should say. It is there once `declare` has been called."""

    def __init__(
        self, name: str, resolved: ResolvedSource | None = None, serving: RevisionRecord | None = None
    ) -> None:
        self._name, self.resolved, self.serving = name, resolved, serving
        self._declared: tuple[str, str, str | None] | None = None
        self._draft: Revision | None = None
        self._successor: RevisionRecord | None = None
        self._error: str | None = None

    def declare(
        self,
        spec: ModelSpec,
        *,
        source: str | None = None,
        obstacle: str | None = None,
        keys: tuple[str, ...] = (),
    ) -> None:
        """`source` is a ConfigMap's pinned one. An `obstacle` says why this spec cannot even be tried.

        `keys` are the digests of the Secret that the spec names. They hold for whichever revision serves.
        """
        source = source or spec.source
        # As text, since Python holds that 1 == True.
        declared = spec.model_dump_json(exclude=_ADMISSION), source, obstacle
        self._spec, self._keys = spec, None if spec.api_keys_secret is None else keys
        if declared != self._declared:
            self._declared = declared
            self._start(source, obstacle)
        elif (self.entry.max_queued, self.entry.keys) != (spec.max_queued, self._keys):
            self._write_entry()

    def observe(self, reports: ReportsByPool) -> bool:
        """Moves on as far as the reports allow, and says whether the entry changed.

        It asks for no reports once the spec is served.
        """
        before = self.entry
        if not is_pending(before):
            return False
        if self._draft:
            self._take_check(self._draft, reports(self._draft.pool))
        if self._successor:
            self._take_over(self._successor, reports(self._successor.revision.pool))
        self._write_entry()
        return self.entry != before

    def abandon(self) -> None:
        """Gives up the revision that serves, because its pool is gone. Call `declare` next."""
        self.serving = self._declared = None

    def _start(self, source: str, obstacle: str | None) -> None:
        spec = self._spec
        self._source, self._error, self._successor = source, obstacle, None
        draft = revision_of(self._name, spec, self._pinned_before(source, spec.revision) or source)
        self._draft = None if obstacle else draft
        if self._draft and self.serving and self.serving.revision.id == draft.id:
            self.serving = replace(self.serving, parameters=dict(spec.parameters))
            self._draft, self.resolved = None, self.serving.resolved
        self._write_entry()

    def _pinned_before(self, source: str, revision: str) -> str | None:
        for known in (self.serving and self.serving.resolved, self.resolved):
            if known and (known.source, known.revision) == (source, revision):
                return known.pinned
        return None

    def _take_check(self, draft: Revision, reports: Sequence[ProcessReport]) -> None:
        results = [report.checked[draft.id] for report in reports if draft.id in report.checked]
        checked = min(results, key=lambda each: each.error or "", default=None)
        if checked is None:
            return
        self._error = checked.error
        if not checked.error:
            spec = self._spec
            self._draft, self.resolved = None, ResolvedSource(self._source, spec.revision, checked.source)
            revision = revision_of(self._name, spec, checked.source)
            self._successor = RevisionRecord(
                self.resolved, revision, dict(spec.parameters), checked.task, checked.embeds
            )

    def _take_over(self, successor: RevisionRecord, reports: Sequence[ProcessReport]) -> None:
        if self.serving is None or _has_loaded(successor.revision, reports):
            self.serving, self._successor, self._error = successor, None, None
        else:
            is_whole = len({report.stage for report in reports}) == len(Stage)
            # A failure outlasts the pods that met it, or a pool that sleeps would wake to try again.
            self._error = load_failure(successor.revision, reports) or (None if is_whole else self._error)

    def _write_entry(self) -> None:
        spec, serving = self._spec, self.serving
        pool = serving.revision.pool if serving else spec.pool or self._name
        is_its_own = pool == self._name and pool != spec.pool  # a ModelPool may have the model's name
        self.entry = ServedModel(
            name=self._name,
            aliases=list(spec.aliases),
            pool=pool,
            parameters=serving.parameters if serving else {},
            timeout=spec.timeout_seconds,
            revision=serving.revision if serving else None,
            error=self._error,
            pinned=spec.pinned or is_its_own,
            task=serving.task if serving else spec.task,
            embeds=serving.embeds if serving else (),
            draft=self._draft,
            successor=self._successor.revision if self._successor else None,
            max_queued=spec.max_queued,
            keys=self._keys,
        )


def is_pending(entry: ServedModel) -> bool:
    """Its latest spec is still to be checked or loaded. That may have failed, and is then tried again."""
    return bool(entry.draft or entry.successor)


def is_in_progress(entry: ServedModel) -> bool:
    """It is pending and has not failed, so its pool's word should come soon."""
    return is_pending(entry) and not entry.error


def load_failure(revision: Revision, reports: Sequence[ProcessReport]) -> str | None:
    """Why no process of some stage can load the revision, as `stage: cause`."""
    # Infer comes first: it reads the most of a checkpoint, and its error does not vary with the workers'.
    for stage in (Stage.INFER, Stage.PREPROCESS, Stage.POSTPROCESS):
        states = [state for each, state in states_of(revision.id, reports) if each is stage]
        errors = [state.error for state in states if state.error]
        if errors and all(state.state != "loaded" for state in states):  # else the others serve
            return f"{stage}: {min(errors)}"
    return None


def _has_loaded(revision: Revision, reports: Sequence[ProcessReport]) -> bool:
    """Every stage has, whether or not it still holds it."""
    stages = {stage for stage, state in states_of(revision.id, reports) if state.loads}
    return len(stages) == len(Stage) and not load_failure(revision, reports)
