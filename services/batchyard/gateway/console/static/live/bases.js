// Groups fine-tunes under their base, and chooses which of them a collapsed group shows.

import { inRankOrder, named } from "./ranking.js";

const MAX_MATCHES = 12;

/** The names of the groups that the reader has expanded. */
const expanded = new Set();
/** The names of the fine-tunes that are on the page, by the name of their group. */
let shown = new Map();

/**
 * Returns the models that have no base, and a group for each base of the others. A group has the `base` as the
 * gateway describes it, its `models`, and a `name` that is unique among groups and models.
 */
export function grouped(models, pools) {
  const groups = new Map(
    pools.flatMap((pool) =>
      (pool.bases ?? []).map((base) => [
        `${pool.name} ${base.source}`,
        { name: `${base.name} ${pool.name} ${base.source}`, pool: pool.name, base, models: [] },
      ]),
    ),
  );
  const alone = [];
  for (const model of models) (groups.get(`${model.pool} ${model.base}`)?.models ?? alone).push(model);
  return [...alone, ...[...groups.values()].filter((group) => group.models.length)];
}

/**
 * Gives each group among the entries its `visible` fine-tunes. With `isHeld`, those on the page keep their
 * places. With `isSearch`, a group's models are the matches of a search.
 */
export function withVisibleModels(entries, ranking, { isHeld, isSearch }) {
  const held = isHeld ? shown : new Map();
  shown = new Map();
  return entries.map((entry) => {
    if (!entry.models) return entry;
    const ranked = inRankOrder(entry.models, ranking).map((model) => model.name);
    const mostUrgent = ranking.includes(ranked[0]) ? [ranked[0]] : [];
    const featured = new Set([...mostUrgent, ...entry.base.featured]);
    const most = isSearch ? MAX_MATCHES : Math.max(featured.size, held.get(entry.name)?.length ?? 0);
    const isExpanded = expanded.has(entry.name);
    const names = new Set([...(held.get(entry.name) ?? []), ...featured, ...ranked]);
    const visible = named([...names], entry.models).slice(0, isExpanded ? Infinity : most);
    shown.set(
      entry.name,
      visible.map((model) => model.name),
    );
    return { ...entry, visible, isExpanded };
  });
}

export function toggleGroup(name) {
  if (!expanded.delete(name)) expanded.add(name);
}
