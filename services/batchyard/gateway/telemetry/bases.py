"""Groups a pool's fine-tunes under their bases for `GET /status`, and counts each shared base once.

These functions are given only the models that the caller may use, so no name, count or size that they return
depends on any other model.
"""

import heapq
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence, Set

from batchyard.messages import ModelState, ProcessReport, Revision, SharedBase, Stage
from batchyard.telemetry.overview import (
    BaseOverview,
    CachedBaseOverview,
    CachedModelOverview,
    ModelOverview,
    ReplicaOverview,
    TrafficOverview,
)

MAX_FEATURED = 5
"""The most fine-tunes that a collapsed group shows."""
MAX_FEATURED_FAILING = 3
"""The most of those places that go to failing fine-tunes, so that the busiest are always shown too."""


def replica_overview(
    report: ProcessReport, revisions: Mapping[str, Revision], candidates: Set[str] = frozenset()
) -> ReplicaOverview:
    """Describe a process and its cache. `revisions` holds those that the caller may see, by id.

    `candidates` holds the ids of those that belong to an update, and do not serve yet.
    """
    states = {id: state for id, state in report.models.items() if id in revisions and state.state != "cold"}
    sizes = {id: state.memory_bytes for id, state in states.items()}
    bases = []
    for base, ids in _shared_bases(report.stage, states, revisions):
        if any(revisions[id].base for id in ids):
            models = sorted({revisions[id].model for id in ids})
            bases.append(CachedBaseOverview(base.source, short_name(base.source), base.memory_bytes, models))
        else:
            # The caller sees only the base's own model, and must not learn that it has fine-tunes.
            sizes[ids[0]] = (sizes[ids[0]] or 0) + base.memory_bytes
    cache = [
        CachedModelOverview(revisions[id].model, state.state, sizes[id], id in candidates)
        for id, state in states.items()
    ]
    cache.sort(key=lambda each: (each.model, each.candidate))
    return ReplicaOverview(report.process, report.accepts_work, cache, bases)


def base_overview(
    source: str,
    fine_tunes: Sequence[ModelOverview],
    infer_replicas: Sequence[ReplicaOverview],
    traffic: TrafficOverview,
) -> BaseOverview:
    """Describe the fine-tunes that a pool has of one base."""
    names = {model.name for model in fine_tunes}
    copies = [base for replica in infer_replicas for base in replica.bases if base.source == source]
    cached = [each for replica in infer_replicas for each in replica.cache if each.model in names]
    return BaseOverview(
        source=source,
        name=short_name(source),
        fine_tunes=len(fine_tunes),
        loaded=sum(model.state == "loaded" for model in fine_tunes),
        failing=sum(map(_is_failing, fine_tunes)),
        memory_bytes=sum(each.memory_bytes for each in copies)
        + sum(each.memory_bytes or 0 for each in cached),
        saved_bytes=sum(each.memory_bytes * (len(each.models) - 1) for each in copies),
        traffic=traffic,
        featured=_featured(fine_tunes),
    )


def short_name(source: str) -> str:
    """Return the last part of a source's path, without its version: `hf://org/bert@4f1c` gives `bert`."""
    path = re.sub(r"@[^/]*", "", source.partition("://")[2])
    return path.rstrip("/").rpartition("/")[2] or source


def _shared_bases(
    stage: Stage, states: Mapping[str, ModelState], revisions: Mapping[str, Revision]
) -> list[tuple[SharedBase, list[str]]]:
    """Return each copy of a base with the revisions that share it. Two engines make two copies.

    A worker holds no weights, but its processors are grouped too, so that a thousand take one line.
    """
    bases, ids_by_base = {}, defaultdict(list)
    for id, state in states.items():
        base, source = state.base, revisions[id].base
        if stage is not Stage.INFER:
            base = SharedBase(source, source) if source else None
        if base and state.state == "loaded":
            bases[base.id] = base
            ids_by_base[base.id].append(id)
    return [(bases[base_id], ids) for base_id, ids in ids_by_base.items()]


def _is_failing(model: ModelOverview) -> bool:
    return bool(model.error or model.breakers or model.traffic.errors_per_second)


def _featured(fine_tunes: Sequence[ModelOverview]) -> list[str]:
    def busyness(model: ModelOverview) -> tuple[float, bool]:
        traffic = model.traffic
        return traffic.requests_per_second + traffic.queued + traffic.running, model.state == "loaded"

    failing = heapq.nlargest(MAX_FEATURED_FAILING, filter(_is_failing, fine_tunes), key=busyness)
    busiest = heapq.nlargest(MAX_FEATURED, fine_tunes, key=busyness)
    return list(dict.fromkeys(model.name for model in (*failing, *busiest)))[:MAX_FEATURED]
