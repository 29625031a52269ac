// Turns the form's values into a request. The kinds of input come from the tasks' descriptors
// (tasks/descriptor.py), so this file names no task.

/** Every model can be sent JSON. Its control is in index.html, and the other controls are generated. */
export const JSON_KIND = { label: "JSON", fields: [{ label: "JSON", control: "json" }], parameters: [] };

/** Returns the name of a field's control in the form. */
export const controlName = (field) => `field ${field.label}`;

/** Returns the names of the controls to show for a kind of input. `task` is undefined if it is unknown. */
export function controlsFor({ streams, state }, task, kind) {
  const isUpload = kind.fields.some(({ control }) => control === "image" || control === "audio");
  // An upload cannot ask for a stream. Whether a custom model streams is known only once it is loaded.
  const mayStream = !isUpload && (streams || (!task && state !== "loaded"));
  const names = [...kind.fields, ...kind.parameters].map(controlName);
  return mayStream ? [...names, "stream"] : names;
}

/** Returns the `inputs`, with the `headers` and `body` that carry them. Throws if a value is not valid. */
export function buildRequest(kind, values) {
  const read = (fields) => fields.map((field) => [field.key, readValue(field, values[controlName(field)])]);
  const parts = read(kind.fields);
  const inputs = kind.fields[0].key ? Object.fromEntries(parts) : parts[0][1];
  const filledIn = read(kind.parameters).filter(([, value]) => value.length);
  const parameters = { ...parseParameters(values.parameters), ...Object.fromEntries(filledIn) };
  if (inputs instanceof File) {
    const body = new FormData();
    body.set("file", inputs);
    body.set("parameters", JSON.stringify(parameters));
    return { inputs, body };
  }
  const body = JSON.stringify({ inputs, parameters, stream: "stream" in values });
  return { inputs, body, headers: { "Content-Type": "application/json" } };
}

/** Returns the text that the task's answers point into, if they are spans: the last text of the input. */
export function spannedText(task, inputs) {
  if (task?.answer !== "spans") return undefined;
  const text = typeof inputs === "string" ? inputs : inputs?.[task.inputs[0].fields.at(-1).key];
  return typeof text === "string" ? text : undefined;
}

function readValue({ control }, value) {
  if (control === "lines") return split(value, "\n");
  if (control === "comma-list") return split(value, ",");
  return control === "json" ? parse(value, "The inputs") : value;
}

function parseParameters(text) {
  const given = text.trim() ? parse(text, "The parameters") : {};
  if (given?.constructor !== Object)
    throw new Error('The parameters must be a JSON object, such as {"top_k": 3}');
  return given;
}

function parse(text, what) {
  try {
    return JSON.parse(text, keepNumberAsTyped);
  } catch (error) {
    throw new Error(`${what} are not JSON: ${error.message}`);
  }
}

/** Keeps a number's exact digits. JavaScript would otherwise send 1.0 as 1, and round a long integer. */
const keepNumberAsTyped = (_, value, context) =>
  typeof value === "number" && JSON.rawJSON ? JSON.rawJSON(context.source) : value;

const split = (text, separator) =>
  text
    .split(separator)
    .map((part) => part.trim())
    .filter(Boolean);
