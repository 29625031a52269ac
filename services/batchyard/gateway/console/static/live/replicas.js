// Draws a stage's replicas, and what each has in its cache.

import { el } from "../dom.js";
import { bytes, count, number } from "../format.js";

const MOST_REPLICAS = 2;
const MOST_CACHED = 4;
const TELLING_FIRST = ["failed", "loading", "loaded", "cold"];

export function replicas(crew) {
  const ready = crew.replicas.filter((each) => each.ready).length;
  const all = count(crew.replicas.length, "replica");
  const size = ready === crew.replicas.length ? all : `${ready} of ${all} ready`;
  return el(
    "div.crew",
    el("p", crew.replicas.length ? `${size} · ${number(crew.running)} running` : "No replicas"),
    folded("ul.replicas", crew.replicas.map(replica), MOST_REPLICAS),
  );
}

function replica({ id, ready, cache }) {
  const rank = (entry) => TELLING_FIRST.indexOf(entry.state);
  const entries = cache.toSorted((a, b) => rank(a) - rank(b) || a.model.localeCompare(b.model));
  return el(
    "li.replica",
    { "data-key": id },
    el(
      "p.state",
      { "data-state": ready ? "loaded" : "loading", title: id },
      el("span", id),
      ready ? " holds" : " not ready",
    ),
    cache.length ? folded("ul.cache", entries.map(cached), MOST_CACHED) : el("p.empty", "nothing"),
  );
}

function cached({ model, state, memory_bytes }) {
  const note = state === "loaded" ? memory_bytes > 0 && bytes(memory_bytes) : state;
  return el(
    "li",
    { "data-key": model, "data-state": state, title: model },
    el("span", model),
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
