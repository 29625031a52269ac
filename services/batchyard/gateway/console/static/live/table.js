// Draws the table of models.

import { el } from "../dom.js";
import { duration, number } from "../format.js";
import { STAGES, slowestTag, spent, timeBar } from "../stages.js";

const COLUMNS = ["Model", "Requests/s", "p95", ...STAGES];

export function table(models) {
  const headings = COLUMNS.map((name) => el("th", { scope: "col" }, name));
  return el("table.card", { "aria-label": "Models" }, el("thead", el("tr", headings)), models.map(rows));
}

function rows(model) {
  const { traffic } = model;
  const errors = traffic.errors_per_second;
  return el(
    "tbody",
    { "data-key": model.name },
    el(
      "tr",
      identity(model),
      el("td", { "data-label": "Requests/s" }, el("b", number(traffic.requests_per_second)), errors > 0 && el("small.wrong", `${number(errors)} errors/s`)),
      el("td", { "data-label": "p95" }, el("b", duration(traffic.p95_ms)), traffic.p50_ms !== null && el("small", `p50 ${duration(traffic.p50_ms)}`)),
      STAGES.map((stage) => stageCell(traffic, stage)),
    ),
    model.error !== null && el("tr.error", el("td.wrong", { colspan: COLUMNS.length }, model.error)),
  );
}

function identity({ name, state, task, engine, pool }) {
  const facts = [task, engine, pool !== name && `in ${pool}`].filter(Boolean);
  return el(
    "th",
    { scope: "row" },
    el("button.name", { type: "button", "data-try": name, "aria-label": `Try ${name}`, title: "Try it" }, name),
    el("span.state", { "data-state": state }, state),
    el("small", facts.join(" · ")),
  );
}

function stageCell(traffic, stage) {
  const flow = traffic.stages[stage];
  const isSlowest = traffic.slowest === stage;
  const isTimed = spent(flow) !== null;
  return el(
    "td",
    { "data-label": stage, "data-stage": stage, "data-slowest": isSlowest },
    el("p", el("b", duration(spent(flow))), isSlowest && slowestTag()),
    isTimed && timeBar(traffic.stages, stage),
    isTimed && el("small", `wait ${duration(flow.wait_ms)} · work ${duration(flow.work_ms)}`),
    !isTimed && flow.queued > 0 && el("small", `${number(flow.queued)} queued`),
  );
}
