// Runs one trial: sends the request, and shows what comes back.

import { byId, el, say } from "../dom.js";
import { count } from "../format.js";
import { ask } from "../gateway.js";
import { chunkText, drawAnswer } from "./answers.js";
import { chunksOf } from "./events.js";
import { buildRequest, spannedText } from "./inputs.js";
import { timing } from "./timing.js";

const [progress, failure, answer, times] = ["progress", "failure", "answer", "timing"].map(byId);

let mediaUrl = "";

export function clear() {
  say(progress, "");
  say(failure, "");
  answer.replaceChildren();
  times.replaceChildren();
  URL.revokeObjectURL(mediaUrl);
}

/** Once `signal` is aborted, this leaves the page alone, because another trial may be using it by then. */
export async function run(task, kind, values, signal) {
  clear();
  try {
    const { inputs, ...request } = buildRequest(kind, values);
    const path = `models/${values.model.split("/").map(encodeURIComponent).join("/")}`;
    say(progress, "Running…");
    const response = await ask(path, { method: "POST", signal, ...request });
    times.replaceChildren(...timing(response.headers, values.stream ? "to the first chunk" : "in all"));
    const outcome = await (values.stream
      ? showStream(response)
      : showWhole(response, inputs, task, kind, signal));
    say(
      progress,
      response.headers.has("Batchyard-Truncated") ? `${outcome}. The input was cut to fit` : outcome,
    );
  } catch (error) {
    if (signal.aborted) return;
    say(progress, "");
    say(failure, error.status ? `${error.status}: ${error.message}` : error.message);
  }
}

async function showWhole(response, inputs, task, kind, signal) {
  const value = await response.json();
  const media = inputs instanceof File ? await mediaOf(inputs, kind.fields[0].control) : null;
  signal.throwIfAborted();
  answer.replaceChildren(...drawAnswer(value, inputs, media, spannedText(task, inputs)));
  return "Done";
}

async function showStream(response) {
  const text = answer.appendChild(el("p.text"));
  let total = 0;
  for await (const chunks of chunksOf(response)) {
    text.append(chunks.map(chunkText).join(""));
    total += chunks.length;
  }
  return `Done, in ${count(total, "chunk")}`;
}

/** Returns an element that shows the file, or null for an image that the browser cannot read (a TIFF). */
async function mediaOf(file, control) {
  mediaUrl = URL.createObjectURL(file);
  if (control === "audio") return el("audio", { src: mediaUrl, controls: "", "aria-label": file.name });
  const picture = el("img", { src: mediaUrl, alt: file.name });
  return picture.decode().then(
    () => picture,
    () => null,
  );
}
