// What each task takes, and how the form's values become a request.

const KINDS_OF_TASK = {
  "feature-extraction": ["text", "sentences", "picture"],
  "sentence-similarity": ["sentences", "text"],
  "text-classification": ["text", "pair"],
  "text-ranking": ["pair"],
  "token-classification": ["text"],
  "image-classification": ["picture"],
  "image-feature-extraction": ["picture"],
  "zero-shot-image-classification": ["picture", "text"],
  "object-detection": ["picture"],
  "automatic-speech-recognition": ["audio"],
};
const TAKE_LABELS = ["feature-extraction", "zero-shot-image-classification"];

/** The fields that each kind of input shows, and the `inputs` that it makes of them. */
const KINDS = {
  text: { fields: ["text"], inputs: ({ text }) => text },
  pair: { fields: ["text", "pair"], inputs: ({ text, pair }) => ({ text, text_pair: pair }) },
  sentences: {
    fields: ["text", "sentences"],
    inputs: ({ text, sentences }) => ({ source_sentence: text, sentences: split(sentences, "\n") }),
  },
  picture: { fields: ["picture"], inputs: ({ picture }) => picture },
  audio: { fields: ["audio"], inputs: ({ audio }) => audio },
  json: { fields: ["json"], inputs: ({ json }) => parse(json, "The inputs") },
};

/** The likeliest comes first. A custom model may take anything. */
export const kindsFor = ({ task }) => [...(KINDS_OF_TASK[task] ?? ["text", "picture", "audio"]), "json"];

export function fieldsFor({ task, streams, state }, kind) {
  const isCustom = !(task in KINDS_OF_TASK);
  const isUpload = kind === "picture" || kind === "audio"; // a form cannot ask for a stream
  const takesLabels = kind === "picture" && (isCustom || TAKE_LABELS.includes(task));
  const mayStream = !isUpload && (streams || (isCustom && state !== "loaded"));
  return [...KINDS[kind].fields, takesLabels && "labels", mayStream && "stream"].filter(Boolean);
}

/** The `inputs`, and the `headers` and `body` that carry them. It throws if the values make no request. */
export function requestOf(values) {
  const inputs = KINDS[values.kind].inputs(values);
  const parameters = parametersOf(values);
  if (inputs instanceof File) {
    const body = new FormData();
    body.set("file", inputs);
    body.set("parameters", JSON.stringify(parameters));
    return { inputs, body };
  }
  const body = JSON.stringify({ inputs, parameters, stream: "stream" in values });
  return { inputs, body, headers: { "Content-Type": "application/json" } };
}

function parametersOf({ parameters, labels = "" }) {
  const given = parameters.trim() ? parse(parameters, "The parameters") : {};
  if (given?.constructor !== Object)
    throw new Error('The parameters must be a JSON object, such as {"top_k": 3}');
  const candidates = split(labels, ",");
  return candidates.length ? { ...given, candidate_labels: candidates } : given;
}

function parse(text, what) {
  try {
    return JSON.parse(text, asTyped);
  } catch (error) {
    throw new Error(`${what} are not JSON: ${error.message}`);
  }
}

/** JavaScript would send 1.0 as 1, and round a long integer. */
const asTyped = (_, value, context) =>
  typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;

const split = (text, separator) =>
  text
    .split(separator)
    .map((part) => part.trim())
    .filter(Boolean);
