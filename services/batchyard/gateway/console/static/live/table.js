// Draws the table of models, with fine-tunes under their base.

import { el } from "../dom.js";
import { bytes, count, duration, number } from "../format.js";
import { STAGES, slowestTag, spent, timeBar } from "../stages.js";
import { queued } from "./ranking.js";

const COLUMNS = ["Model", "Requests/s", "p95", ...STAGES];
const SAVED_HINT = "Compared with a copy of the base for each loaded model";

/** Each entry is a model, or a group of fine-tunes from bases.js. */
export function table(entries) {
  const headings = COLUMNS.map((name) =>
    el("th", { scope: "col", "data-stage": STAGES.includes(name) && name }, name),
  );
  const bodies = entries.map((each) => (each.models ? [baseRows(each), each.visible.map(rows)] : rows(each)));
  return el("table.card", { "aria-label": "Models" }, el("thead", el("tr", headings)), bodies);
}

const isIdle = (traffic) =>
  !traffic.slowest && !traffic.requests_per_second && !traffic.running && !queued(traffic);

const trafficCells = (traffic) => [
  rateCell(traffic),
  latencyCell(traffic),
  STAGES.map((stage) => stageCell(traffic, stage)),
];

function baseRows({ name, pool, base, models, visible, isExpanded }) {
  const facts = [
    count(base.fine_tunes, "fine-tune"),
    `${number(base.loaded)} loaded`,
    base.memory_bytes > 0 && `${bytes(base.memory_bytes)} in memory`,
  ];
  return el(
    "tbody.base",
    { "data-key": name, "data-idle": isIdle(base.traffic) },
    el(
      "tr",
      el(
        "th",
        { scope: "row" },
        el("span", { title: base.source }, base.name),
        el("small", `base · in\u00a0${pool}`),
      ),
      trafficCells(base.traffic),
    ),
    el(
      "tr.facts",
      el(
        "td",
        { colspan: COLUMNS.length },
        el(
          "div",
          el("span", facts.filter(Boolean).join(" · ")),
          base.saved_bytes > 0 && el("strong", { title: SAVED_HINT }, `${bytes(base.saved_bytes)} saved`),
          base.failing > 0 && el("strong.wrong", `${number(base.failing)} failing`),
          (isExpanded || visible.length < models.length) &&
            el(
              "button",
              { type: "button", "data-group": name, "aria-expanded": String(isExpanded) },
              isExpanded ? "Show fewer fine-tunes" : `Show all ${count(models.length, "fine-tune")}`,
            ),
        ),
      ),
    ),
  );
}

function rows(model) {
  return el(
    "tbody",
    { "data-key": model.name, "data-idle": isIdle(model.traffic), "data-fine-tune": Boolean(model.base) },
    el("tr", nameCell(model), trafficCells(model.traffic)),
    model.error !== null && el("tr.error", el("td.wrong", { colspan: COLUMNS.length }, model.error)),
  );
}

function nameCell({ name, state, task, engine, pool, base }) {
  const facts = [task, engine, !base && pool !== name && `in\u00a0${pool}`].filter(Boolean);
  return el(
    "th",
    { scope: "row" },
    el(
      "button.name",
      { type: "button", "data-try": name, "aria-label": `Try ${name}`, title: "Try it" },
      name,
    ),
    el("span.state", { "data-state": state }, state),
    el("small", facts.join(" · ")),
  );
}

function rateCell(traffic) {
  return el(
    "td",
    { "data-label": "Requests/s" },
    el("b", number(traffic.requests_per_second)),
    traffic.running > 0 && el("small", `${number(traffic.running)} running`),
    queued(traffic) > 0 && el("small", `${number(queued(traffic))} queued`),
    traffic.errors_per_second > 0 && el("small.wrong", `${number(traffic.errors_per_second)} errors/s`),
  );
}

function latencyCell({ p50_ms, p95_ms }) {
  return el(
    "td",
    { "data-label": "p95" },
    el("b", duration(p95_ms)),
    p50_ms !== null && el("small", `p50 ${duration(p50_ms)}`),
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
    isTimed && el("small", `wait ${duration(flow.wait_ms)} · work\u00a0${duration(flow.work_ms)}`),
  );
}
