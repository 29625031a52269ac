// Draws the first thing that a reader sees: which model is slow, where, and what else is wrong.

import { el } from "../dom.js";
import { number } from "../format.js";
import { headline, problems } from "./findings.js";
import { queued } from "./ranking.js";

export function summary(pools, models) {
  const { title, model, link, stage, detail } = headline(models);
  const wrong = problems(pools, models);
  const total = (measure) => number(pools.reduce((sum, pool) => sum + measure(pool.traffic), 0));
  return [
    el(
      "div.headline",
      el("h2", title ?? [el("b", model), ` ${link} `, el("b", { "data-stage": stage }, stage)]),
      el("p", detail),
    ),
    el(
      "dl.totals",
      el(
        "div",
        el("dt", "requests/s"),
        el(
          "dd",
          total((traffic) => traffic.requests_per_second),
        ),
      ),
      el(
        "div",
        el("dt", "errors/s"),
        el(
          "dd",
          total((traffic) => traffic.errors_per_second),
        ),
      ),
      el("div", el("dt", "queued"), el("dd", total(queued))),
    ),
    wrong.length > 0 &&
      el(
        "ul.problems",
        wrong.map((problem) => el("li", problem)),
      ),
  ];
}
