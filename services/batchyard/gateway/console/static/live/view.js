// The live view chooses which pools and models to show, and keeps them up to date on the page.

import { byId, el, isInUse, patch, say } from "../dom.js";
import { grouped, toggleGroup, withVisibleModels } from "./bases.js";
import { pipeline } from "./pipeline.js";
import { byName, inRankOrder, named } from "./ranking.js";
import { rolloutCard, withRollouts } from "./rollouts.js";
import { summary } from "./summary.js";
import { table } from "./table.js";
import { usageRows, usageTable } from "./usage.js";

/**
 * Makes a list that shows only its `most` most urgent entries until the reader asks for all. `shown` holds the
 * names that are on the page.
 */
const listing = (id, noun, most) => ({ element: byId(id), noun, most, showsAll: false, shown: [] });
const poolList = listing("pools", "pools", 3);
const rolloutList = listing("rollouts", "rollouts", 3);
const modelList = listing("models", "models", 12);
const usageList = listing("usage", "rows", 8);
const filter = byId("filter");

/** This stands in while the gateway is locked, and for a gateway of release 0.1.0 during an upgrade. */
const NO_SUMMARY = { headline: "This gateway gives no summary", detail: "", problems: [], ranking: [] };

let pools = [];
let findings = NO_SUMMARY;

export function showOverview(overview) {
  byId("live").hidden = overview === null;
  pools = overview?.pools ?? [];
  findings = overview?.summary ?? NO_SUMMARY;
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
  const matches = (thing) =>
    [thing.name, thing.pool, thing.base].some((text) => text?.toLowerCase().includes(sought));
  const ranked = (things) => inRankOrder(things, findings.ranking);
  patch(byId("summary"), summary(findings, pools));
  byId("details").hidden = !pools.length;

  const foundPools = ranked(pools.filter((pool) => matches(pool) || pool.models.some(matches)));
  const shownPools = choose(poolList, foundPools, steady && isInUse(poolList.element));
  patch(poolList.element, shownPools.toSorted(byName).map(pipeline), footer(poolList, foundPools));

  const foundRollouts = withRollouts(models.filter(matches));
  const shownRollouts = choose(rolloutList, foundRollouts, steady && isInUse(rolloutList.element));
  byId("rollout-list").hidden = !foundRollouts.length;
  patch(rolloutList.element, shownRollouts.map(rolloutCard), footer(rolloutList, foundRollouts));

  const isHeld = steady && (isInUse(modelList.element) || isPointedAt(modelList.element));
  const foundModels = ranked(grouped(models.filter(matches), pools));
  const shownModels = withVisibleModels(choose(modelList, foundModels, isHeld), findings.ranking, {
    isHeld,
    isSearch: sought !== "",
  });
  modelList.noun = foundModels.some((each) => each.models) ? "models and bases" : "models";
  patch(modelList.element, shownModels.length > 0 && table(shownModels), footer(modelList, foundModels));
  say(byId("order"), isHeld ? "The order is held while you are in the table" : "Most urgent first");

  const foundUsage = usageRows(models).filter(matches);
  const shownUsage = choose(usageList, foundUsage, steady && isInUse(usageList.element));
  byId("usage-list").hidden = !foundUsage.length;
  patch(usageList.element, usageTable(shownUsage), footer(usageList, foundUsage));
}

function choose(list, things, isHeld) {
  const held = isHeld ? list.shown : [];
  const names = new Set([...held, ...things.map((thing) => thing.name)]);
  const chosen = named([...names], things).slice(0, list.showsAll ? Infinity : list.most);
  list.shown = chosen.map((thing) => thing.name);
  return chosen;
}

function footer({ noun, most, showsAll }, things) {
  if (!things.length) return el("p.nothing", filter.value ? `No ${noun} match.` : `No ${noun}.`);
  const label = showsAll ? `Show only the first ${most}` : `Show all ${things.length} ${noun}`;
  return things.length > most && el("button.more", { type: "button" }, label);
}

/** On a touch screen, `:hover` stays on whatever was last touched. */
const isPointedAt = (element) => matchMedia("(hover: hover)").matches && element.matches(":hover");

filter.addEventListener("input", () => draw({ steady: false }));
modelList.element.addEventListener("click", ({ target }) => {
  if (!target.dataset.group) return;
  toggleGroup(target.dataset.group);
  draw({ steady: false });
});
for (const list of [poolList, rolloutList, modelList, usageList]) {
  list.element.addEventListener("click", ({ target }) => {
    if (!target.matches(".more")) return;
    list.showsAll = !list.showsAll;
    draw({ steady: false });
  });
}
