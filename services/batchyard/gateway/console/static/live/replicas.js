// Draws a stage's replicas, and what each has in its cache.

import { el } from "../dom.js";
import { bytes, count, number } from "../format.js";

const MAX_REPLICAS = 2;
const MAX_CACHED = 4;
const STATE_ORDER = ["failed", "loading", "loaded", "cold"];

export function replicas(stage) {
  const ready = stage.replicas.filter((each) => each.ready).length;
  const all = count(stage.replicas.length, "replica");
  const size = ready === stage.replicas.length ? all : `${ready} of ${all} ready`;
  return el(
    "div.processes",
    el("p", stage.replicas.length ? `${size} · ${number(stage.running)} running` : "No replicas"),
    folded("ul.replicas", stage.replicas.map(replica), MAX_REPLICAS),
  );
}

function replica({ id, ready, cache, bases = [] }) {
  const rank = (entry) => STATE_ORDER.indexOf(entry.state);
  const sharing = new Set(bases.flatMap((base) => base.models));
  const isShared = (entry) => entry.state === "loaded" && sharing.has(entry.model);
  const sizes = new Map();
  for (const { model, memory_bytes } of cache.filter(isShared))
    sizes.set(model, (sizes.get(model) ?? 0) + (memory_bytes ?? 0)); // A candidate is a second entry.
  const alone = cache
    .filter((entry) => !isShared(entry))
    .sort((a, b) => rank(a) - rank(b) || a.model.localeCompare(b.model));
  const entries = [...bases.map((base) => cachedBase(base, sizes)), ...alone.map(cached)];
  return el(
    "li.replica",
    { "data-key": id },
    el(
      "p.state",
      { "data-state": ready ? "loaded" : "loading", title: id },
      el("span", id),
      ready ? " holds" : " not ready",
    ),
    cache.length ? folded("ul.cache", entries, MAX_CACHED) : el("p.empty", "nothing"),
  );
}

/** One entry stands for a base and all the models that share it. `sizes` holds the models' own sizes. */
function cachedBase({ source, name, memory_bytes, models }, sizes) {
  const total = models.reduce((sum, model) => sum + (sizes.get(model) ?? 0), memory_bytes);
  return el(
    "li",
    { "data-key": source, "data-state": "loaded", title: `${count(models.length, "model")} on ${source}` },
    el("span", `${number(models.length)} on ${name}`),
    total > 0 && el("small", bytes(total)),
  );
}

function cached({ model, state, memory_bytes, candidate }) {
  const name = candidate ? `update of ${model}` : model;
  const note = state === "loaded" ? memory_bytes > 0 && bytes(memory_bytes) : state;
  return el(
    "li",
    { "data-key": name, "data-state": state, title: name },
    el("span", name),
    note && el("small", note),
  );
}

function folded(list, items, most) {
  const rest = items.slice(most);
  return [
    el(list, items.slice(0, most)),
    rest.length > 0 && el("details", el("summary", `${rest.length} more`), el(list, rest)),
  ];
}
