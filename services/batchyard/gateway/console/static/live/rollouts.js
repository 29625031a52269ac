// Draws each update that is being tested or was rejected, with its figures beside the serving revision's.

import { el } from "../dom.js";
import { duration, number, percent, share } from "../format.js";
import { byName } from "./ranking.js";

const STATE_ORDER = ["rejected", "waiting", "testing"];

/** Returns the models that have a rollout, with the most urgent first. */
export function withRollouts(models) {
  const rank = (model) => STATE_ORDER.indexOf(model.rollout.state);
  return models.filter((model) => model.rollout).sort((a, b) => rank(a) - rank(b) || byName(a, b));
}

export function rolloutCard({ name, revision, rollout }) {
  return el(
    "section.card.rollout",
    { "data-key": name, "aria-label": `Rollout of ${name}` },
    el(
      "header",
      el("h3", name),
      el("span.state", { "data-state": rollout.state }, rollout.state),
      el("small", rollout.mode, " · ", revision && [el("code", revision), " → "], el("code", rollout.revision)),
    ),
    el(rollout.error ? "p.wrong" : "p.note", rollout.message),
    rollout.mode !== "immediate" && el("div.evidence", totals(rollout), comparison(rollout)),
  );
}

function totals({ mode, requests, min_requests, agreement, dropped }) {
  const figure = (name, ...value) => el("div", el("dt", name), el("dd", value));
  const done = percent(Math.min(requests, min_requests), min_requests);
  return el(
    "dl",
    figure(
      "Requests",
      requests > min_requests ? number(requests) : `${number(requests)} of ${number(min_requests)}`,
      el("div.bar", { "aria-hidden": "true" }, el("i.work", { style: { width: done } })),
    ),
    mode === "shadow" && figure("Agreement", share(agreement)),
    figure("Dropped", number(dropped)),
  );
}

function comparison(rollout) {
  const headings = ["Revision", "Errors", "p50", "p99"].map((name) => el("th", { scope: "col" }, name));
  const row = (role, errorRate, ...times) =>
    el(
      "tr",
      el("th", { scope: "row" }, role),
      el("td", share(errorRate)),
      times.map((ms) => el("td", duration(ms))),
    );
  return el(
    "table",
    el("thead", el("tr", headings)),
    el(
      "tbody",
      row("Candidate", rollout.error_rate, rollout.p50_ms, rollout.p99_ms),
      row("Serving", rollout.serving_error_rate, rollout.serving_p50_ms, rollout.serving_p99_ms),
    ),
  );
}
