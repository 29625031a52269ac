// Turns the gateway's overview into the sentences of the summary.

import { count, duration, number } from "../format.js";
import { STAGES } from "../stages.js";
import { isStuck, queued, slowestFirst } from "./ranking.js";

const MAX_NAMES = 3;

/**
 * Returns the model to look at first, its slowest stage, and why. With no traffic, it returns only a `title`
 * and a `detail`.
 */
export function headline(models) {
  if (!models.length) {
    return {
      title: "No models yet",
      detail:
        "Declare an InferenceModel, and it appears here. One that has keys of its own appears once you give a key.",
    };
  }
  const [worst] = slowestFirst(models.filter((model) => model.traffic.slowest));
  if (!worst) {
    const hasErrors = models.some((model) => model.traffic.errors_per_second > 0);
    const title = hasErrors ? "Only errors" : "All quiet";
    return { title, detail: "No model has answered in the last 10 seconds, and no item lingers." };
  }

  const { name: model, traffic } = worst;
  const stage = traffic.slowest;
  if (isStuck(traffic)) return { model, stage, link: "is waiting on", detail: whyStuck(worst) };
  return { model, stage, link: "is the slowest model, mostly in", detail: whySlow(traffic) };
}

function whySlow({ p95_ms, stages, slowest }) {
  const { wait_ms, work_ms } = stages[slowest];
  const before = STAGES[STAGES.indexOf(slowest) - 1];
  return (
    `Its p95 is ${duration(p95_ms)}. In ${slowest}, an item takes ` +
    `${duration(wait_ms)} of waiting and ${duration(work_ms)} of work.` +
    (stages[before]?.held_up
      ? ` It also holds items up in ${before}, for ${duration(stages[before].wait_ms)}.`
      : "")
  );
}

function whyStuck({ state, traffic }) {
  const waiting = queued(traffic) ? `, with ${count(queued(traffic), "item")} queued` : "";
  return `It has given no answer in the last 10 seconds${waiting}.${state === "loading" ? " It is loading." : ""}`;
}

export function problems(pools, models) {
  const failed = models.filter((model) => model.state === "failed");
  const erring = models.filter((model) => model.traffic.errors_per_second > 0);
  const errors = erring.reduce((sum, model) => sum + model.traffic.errors_per_second, 0);
  return [
    failed.length > 0 && `Failed to load: ${listNames(failed)}.`,
    erring.length > 0 && `Errors, ${number(errors)} a second: ${listNames(erring)}.`,
    ...STAGES.map((stage) => {
      const unserved = pools.filter(
        (pool) => pool.traffic.stages[stage].queued && !hasReady(pool.crews[stage]),
      );
      return unserved.length > 0 && `Items wait for ${stage}, which has no ready replica: ${listNames(unserved)}.`;
    }),
  ].filter(Boolean);
}

const hasReady = (stage) => stage.replicas.some((replica) => replica.ready);

function listNames(things) {
  const names = things.slice(0, MAX_NAMES).map((thing) => thing.name);
  return names.join(", ") + (things.length > MAX_NAMES ? ` and ${things.length - MAX_NAMES} more` : "");
}
