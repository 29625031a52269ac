// The form of "Try it": fits its fields to the chosen model, and starts and stops trials.

import { byId, el, patch, say } from "../dom.js";
import { byName } from "../live/ranking.js";
import { fieldsFor, kindsFor } from "./inputs.js";
import { clear, run } from "./run.js";

const form = byId("trial-form");
const { model: chooser, kind, stop } = form.elements;
const runButton = form.querySelector(".primary");

let models = [];
let chosen = null;
let trial = new AbortController();

export function offerModels(offered) {
  models = offered.toSorted(byName);
  byId("trial").hidden = !models.length;
  patch(
    chooser,
    models.map(({ name }) => el("option", { "data-key": name, value: name }, name)),
  );
  fitToModel();
}

export function chooseModel(name) {
  chooser.value = name;
  fitToModel();
  form.querySelector("[data-field]:not([hidden]) > *").focus();
}

/** A poll comes here too, since a model's task, and whether it streams, are known only in time. */
function fitToModel() {
  const before = chosen;
  chosen = models.find(({ name }) => name === chooser.value) ?? null;
  const isAnother = chosen?.name !== before?.name;
  if (isAnother) {
    endTrial();
    clear();
    form.elements.parameters.value = ""; // they may be folded away, and another model would refuse them
  }
  if (!chosen) return;
  const kinds = kindsFor(chosen);
  for (const radio of kind) offer(radio, kinds.includes(radio.value));
  if (isAnother || !kinds.includes(kind.value)) kind.value = kinds[0];
  if (isAnother || chosen.streams !== before.streams) form.elements.stream.checked = chosen.streams;
  const fields = fieldsFor(chosen, kind.value);
  for (const control of form.querySelectorAll("[data-field] > *"))
    offer(control, fields.includes(control.name));
}

/** A disabled control is neither checked nor sent. */
function offer(control, isOffered) {
  control.disabled = control.parentElement.hidden = !isOffered;
}

async function startTrial() {
  trial.abort();
  const { signal } = (trial = new AbortController());
  stop.hidden = false;
  await run(Object.fromEntries(new FormData(form)), signal);
  if (!signal.aborted) endTrial();
}

function endTrial() {
  trial.abort();
  if (document.activeElement === stop) runButton.focus();
  stop.hidden = true;
}

form.addEventListener("change", fitToModel);
form.addEventListener("submit", (event) => {
  event.preventDefault();
  startTrial();
});
form.addEventListener("keydown", (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  form.requestSubmit();
});
stop.addEventListener("click", () => {
  endTrial();
  say(byId("progress"), "Stopped");
});
