"""Orders the rows of the models' table in `batchyard status`, with fine-tunes under their base."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from batchyard.telemetry.overview import BaseOverview, ModelOverview, Overview


class Row(NamedTuple):
    """A model, or the heading of a base's fine-tunes."""

    subject: ModelOverview | BaseOverview
    is_indented: bool = False


def flat_rows(models: Sequence[ModelOverview]) -> list[Row]:
    return [Row(model) for model in models]


def grouped_rows(overview: Overview, models: Sequence[ModelOverview], *, collapse: bool) -> list[Row]:
    """Return the rows of `models`, which are in order of urgency. A group goes where its first model would.

    With `collapse`, a group keeps only its most urgent fine-tune and those that the server features.
    """
    pool_of = {model.name: pool.name for pool in overview.pools for model in pool.models}
    bases = {(pool.name, base.source): base for pool in overview.pools for base in pool.bases}
    groups = defaultdict(list)
    for model in models:
        groups[pool_of[model.name], model.base or model.name].append(model)
    urgent = set(overview.summary.ranking if overview.summary else ())

    rows = []
    for key, group in groups.items():
        if base := bases.get(key):
            kept = {*base.featured, *urgent & {group[0].name}}
            rows.append(Row(base))
            rows += [Row(each, is_indented=True) for each in group if not collapse or each.name in kept]
        else:
            rows += flat_rows(group)
    return rows
