"""The rules that say which model owns a name, and which pool runs a model.

A model runs either in a shared pool, which is a `ModelPool` that its spec names, or in a dedicated pool
that takes the model's own name. Both kinds of pool therefore compete for one set of names.
"""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import NamedTuple

from batchyard.messages import Revision, ServedModel
from batchyard.resources.specs import ModelSpec


class NameAssignment(NamedTuple):
    owners: dict[str, str]
    """The model that owns each name or alias."""
    refused: dict[str, str]
    """The error for each model that wants a name which an older model owns."""


def assign_names(
    oldest_first: Iterable[tuple[str, Sequence[str]]], serving: Container[str] = ()
) -> NameAssignment:
    """Give each name and alias to the oldest model that wants it.

    A model gets all of its names or none of them. The exception is a model that is already `serving`: if only
    an alias is taken, it keeps its other names, so that a bad edit does not take it offline.
    """
    owners, refused = dict[str, str](), dict[str, str]()
    for name, aliases in oldest_first:
        if taken := [each for each in (name, *aliases) if each in owners]:
            refused[name] = (
                f"the name {taken[0]!r} is taken by the older model {owners[taken[0]]!r}: choose another"
            )
        if not taken or (name in serving and name not in taken):
            owners |= {each: name for each in (name, *aliases) if each not in taken}
    return NameAssignment(owners, refused)


class PoolId(NamedTuple):
    name: str
    shared: bool
    """True for a `ModelPool`, and False for the dedicated pool of the model that has this name."""


def pool_of(model: str, spec: ModelSpec) -> PoolId:
    """Return the pool that a model's spec asks for."""
    return PoolId(spec.pool or model, shared=bool(spec.pool))


def assign_pool_names(oldest_first: Iterable[PoolId], running: Container[PoolId]) -> dict[str, PoolId]:
    """Decide which pool gets each name, since a shared pool and a dedicated pool may want the same one.

    A pool that is `running` keeps its name. Otherwise the older pool gets it.
    """
    owners: dict[str, PoolId] = {}
    for pool in oldest_first:
        owner = owners.setdefault(pool.name, pool)
        if pool in running and owner not in running:
            owners[pool.name] = pool
    return owners


def has_lost_pool(revision: Revision, running: Mapping[str, PoolId]) -> bool:
    """Return whether a revision's pool is gone, or its name now belongs to another model's dedicated pool.

    `running` has the pools that can serve, by name. It includes a dedicated pool that is being retired.
    """
    pool = running.get(revision.pool)
    return pool is None or not (pool.shared or pool.name == revision.model)


def uses_pool(entry: ServedModel, pool: str) -> bool:
    """Return whether any revision of a model is in this pool.

    A model that moves out of its dedicated pool keeps that pool running while this is true. After that, the
    pool is removed as soon as its queues are empty.
    """
    return any(revision.pool == pool for revision in entry.revisions)
