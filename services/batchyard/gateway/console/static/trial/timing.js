// Draws where one request's time went, from its Server-Timing header, and says which revision answered.

import { el } from "../dom.js";
import { duration } from "../format.js";
import { STAGES, slowestTag, timeBar } from "../stages.js";

export function timing(headers, caption) {
  const header = headers.get("Server-Timing") ?? "";
  const ms = Object.fromEntries(
    Array.from(header.matchAll(/([\w-]+);dur=([\d.]+)/g), ([, name, value]) => [name, Number(value)]),
  );
  if (!STAGES.every((stage) => stage in ms)) return [];
  const stages = Object.fromEntries(
    STAGES.map((stage) => [stage, { wait_ms: ms[`${stage}-wait`], work_ms: ms[stage] }]),
  );
  const slowest = slowestStage(stages, header);
  const revision = headers.get("Batchyard-Revision");
  const row = (stage) =>
    el(
      "tr",
      { "data-stage": stage },
      el("th", { scope: "row" }, stage),
      el("td", timeBar(stages, stage)),
      el("td", stage === slowest && slowestTag()),
      el("td", duration(stages[stage].wait_ms)),
      el("td", duration(stages[stage].work_ms)),
    );
  return [
    el(
      "table",
      el(
        "thead",
        el(
          "tr",
          el("th", { colspan: 3 }, `${duration(ms.total)} ${caption}`),
          el("th", "wait"),
          el("th", "work"),
        ),
      ),
      el("tbody", STAGES.map(row)),
    ),
    el("p.hint", "Request ", el("code", headers.get("X-Request-Id"))),
    ...(revision ? [el("p.hint", "Answered by revision ", el("code", revision))] : []),
  ];
}

/**
 * Returns the slowest stage. As in the live view, a wait that backpressure caused counts against the next
 * stage.
 */
function slowestStage(stages, header) {
  const times = {};
  let passedOn = 0;
  for (const stage of STAGES) {
    const isBackpressured = new RegExp(`${stage}-wait;dur=[\\d.]+;desc="held up"`).test(header);
    const waits = passedOn + stages[stage].wait_ms;
    times[stage] = stages[stage].work_ms + (isBackpressured ? 0 : waits);
    passedOn = isBackpressured ? waits : 0;
  }
  return STAGES.reduce((a, b) => (times[b] > times[a] ? b : a));
}
