// Orders models and pools by how much they need attention.

import { STAGES } from "../stages.js";

export const queued = (traffic) => STAGES.reduce((sum, stage) => sum + traffic.stages[stage].queued, 0);

/** A model or pool is stuck if it has items, and has answered none lately. */
export const isStuck = (traffic) => traffic.slowest !== null && traffic.p95_ms === null;

/** Sorts models or pools: first those that are stuck, then the slow, the failed and the idle. */
export function slowestFirst(things) {
  return things.toSorted(
    (a, b) =>
      backlog(b.traffic) - backlog(a.traffic) ||
      (b.traffic.p95_ms ?? -1) - (a.traffic.p95_ms ?? -1) ||
      hasFailed(b) - hasFailed(a) ||
      byName(a, b),
  );
}

/** Returns the models or pools that have these names, in the order of the names. */
export function named(names, things) {
  const known = new Map(things.map((thing) => [thing.name, thing]));
  return names.flatMap((name) => known.get(name) ?? []);
}

export const byName = (a, b) => collator.compare(a.name, b.name);

const collator = new Intl.Collator("en", { numeric: true });
const backlog = (traffic) => (isStuck(traffic) ? 1 + queued(traffic) : 0);
const hasFailed = (thing) => thing.models?.some(hasFailed) ?? thing.state === "failed";
