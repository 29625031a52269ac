// The live view chooses which pools and models to show, and keeps them up to date on the page.

import { byId, el, isInUse, patch, say } from "../dom.js";
import { pipeline } from "./pipeline.js";
import { byName, named, slowestFirst } from "./ranking.js";
import { summary } from "./summary.js";
import { table } from "./table.js";

/**
 * Makes a list that shows only its `most` slowest entries until the reader asks for all. `shown` holds the
 * names that are on the page.
 */
const listing = (noun, most) => ({ element: byId(noun), noun, most, showsAll: false, shown: [] });
const poolList = listing("pools", 3);
const modelList = listing("models", 12);
const filter = byId("filter");

let pools = [];

export function showOverview(overview) {
  byId("live").hidden = overview === null;
  pools = overview?.pools ?? [];
  draw({ steady: true });
}

export function onTry(listener) {
  modelList.element.addEventListener(
    "click",
    ({ target }) => target.dataset.try && listener(target.dataset.try),
  );
}

/** With `steady`, nothing moves from under the reader's pointer, focus or selection. */
function draw({ steady }) {
  const models = pools.flatMap((pool) => pool.models.map((model) => ({ ...model, pool: pool.name })));
  const sought = filter.value.trim().toLowerCase();
  const matches = (thing) => thing.name.toLowerCase().includes(sought) || thing.pool?.includes(sought);
  patch(byId("summary"), summary(pools, models));
  byId("details").hidden = !pools.length;

  const foundPools = pools.filter((pool) => matches(pool) || pool.models.some(matches));
  const shownPools = choose(poolList, foundPools, steady && isInUse(poolList.element));
  patch(poolList.element, shownPools.toSorted(byName).map(pipeline), footer(poolList, foundPools));

  const isHeld = steady && (isInUse(modelList.element) || isPointedAt(modelList.element));
  const foundModels = models.filter(matches);
  const shownModels = choose(modelList, foundModels, isHeld);
  patch(modelList.element, shownModels.length > 0 && table(shownModels), footer(modelList, foundModels));
  say(byId("order"), isHeld ? "The order is held while you are in the table" : "Slowest first");
}

function choose(list, things, isHeld) {
  const held = isHeld ? list.shown : [];
  const names = new Set([...held, ...slowestFirst(things).map((thing) => thing.name)]);
  const chosen = named([...names], things).slice(0, list.showsAll ? Infinity : list.most);
  list.shown = chosen.map((thing) => thing.name);
  return chosen;
}

function footer({ noun, most, showsAll }, things) {
  if (!things.length) return el("p.nothing", filter.value ? `No ${noun} match.` : `No ${noun}.`);
  const label = showsAll ? `Show only the slowest ${most}` : `Show all ${things.length} ${noun}`;
  return things.length > most && el("button.more", { type: "button" }, label);
}

/** On a touch screen, `:hover` stays on whatever was last touched. */
const isPointedAt = (element) => matchMedia("(hover: hover)").matches && element.matches(":hover");

filter.addEventListener("input", () => draw({ steady: false }));
for (const list of [poolList, modelList]) {
  list.element.addEventListener("click", ({ target }) => {
    if (!target.matches(".more")) return;
    list.showsAll = !list.showsAll;
    draw({ steady: false });
  });
}
