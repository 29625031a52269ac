// The three stages, and how the time that an item spends in one is drawn: hatched to wait, and solid to work.

import { el } from "./dom.js";
import { percent } from "./format.js";

export const STAGES = ["preprocess", "infer", "postprocess"];

export const spent = (flow) => (flow.wait_ms === null ? null : flow.wait_ms + flow.work_ms);

/** One stage's share of the time of all three. The figures stand beside it, so a screen reader skips it. */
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
