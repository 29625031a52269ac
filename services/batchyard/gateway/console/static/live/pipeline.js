// Draws a pool as its pipeline: the gateway, and then each stage behind its queue.

import { el } from "../dom.js";
import { count, duration, number } from "../format.js";
import { STAGES, slowestTag, timeBar } from "../stages.js";
import { replicas } from "./replicas.js";

const MOST_CRATES = 9;

export function pipeline(pool) {
  const isAsleep = STAGES.every((stage) => !pool.crews[stage].replicas.length);
  return el(
    "section.pool.card",
    {
      "data-key": pool.name,
      "aria-label": `Pool ${pool.name}`,
      "data-flowing": pool.traffic.requests_per_second > 0,
    },
    el(
      "header",
      el("h3", pool.name),
      el("p.hint", count(pool.models.length, "model"), isAsleep && " · at zero replicas"),
    ),
    el(
      "ol.pipeline",
      gateway(pool.traffic),
      STAGES.map((stage) => step(pool, stage)),
    ),
  );
}

function gateway(traffic) {
  return el(
    "li.station.gateway",
    el("header", el("h4", "gateway")),
    el("p.rate", el("b", number(traffic.requests_per_second)), " requests/s"),
    el(
      "dl.latency",
      figure("p50", duration(traffic.p50_ms)),
      figure("p95", duration(traffic.p95_ms)),
      figure("errors/s", number(traffic.errors_per_second)),
    ),
  );
}

function step({ traffic, crews }, stage) {
  const flow = traffic.stages[stage];
  const isSlowest = traffic.slowest === stage;
  return el(
    "li.step",
    { "data-stage": stage, "data-slowest": isSlowest },
    queue(flow.queued),
    el(
      "div.station",
      el("header", el("h4", stage), isSlowest && slowestTag()),
      timeBar(traffic.stages, stage),
      el(
        "dl.figures",
        figure("wait", duration(flow.wait_ms)),
        figure("work", duration(flow.work_ms)),
        figure("batch", flow.batch === null ? "–" : number(flow.batch)),
      ),
      replicas(crews[stage]),
      flow.held_up && el("p.hint", "Held up: the next stage has no room"),
    ),
  );
}

/** A crate for each doubling, so that both 3 and 300 can be told at a glance. */
function queue(items) {
  const crates = Math.min(Math.ceil(Math.log2(items + 1)), MOST_CRATES);
  return el(
    "div.queue",
    el(
      "span.crates",
      Array.from({ length: crates }, () => el("i")),
    ),
    el("span.track"),
    el("p", el("b", number(items)), " queued"),
  );
}

const figure = (name, value) => el("div", el("dt", name), el("dd", value));
