// Names the three stages, and draws an item's time in one: hatched for waiting, and solid for work.

import { el } from "./dom.js";
import { percent } from "./format.js";

export const STAGES = ["preprocess", "infer", "postprocess"];

export const spent = (flow) => (flow.wait_ms === null ? null : flow.wait_ms + flow.work_ms);

/** Draws one stage's share of the total time. Screen readers skip it, because the figures are beside it. */
export function timeBar(stages, stage) {
  const total = STAGES.reduce((sum, each) => sum + spent(stages[each]), 0);
  return el(
    "span.bar",
    { "aria-hidden": "true" },
    el("span.wait", { style: { width: percent(stages[stage].wait_ms, total) } }),
    el("span.work", { style: { width: percent(stages[stage].work_ms, total) } }),
  );
}

export const slowestTag = () => el("strong.slowest", "Slowest");
