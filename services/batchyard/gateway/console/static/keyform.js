// This form takes an API key. It opens by itself when the gateway requires one.

import { byId, say } from "./dom.js";
import { hasKey, setKey } from "./gateway.js";

const [form, input, toggle, forget, problem] = [
  "key-form",
  "key",
  "key-toggle",
  "key-forget",
  "key-problem",
].map(byId);

/** Whether the form is waiting to learn if a key is accepted. Only then does a poll close it. */
let isPending = false;
/** The models that the last poll reached, or null if it was refused. */
let reached = null;

export function askForKey() {
  say(problem, hasKey() ? "That key is wrong: the gateway refused it." : "This gateway needs a key.");
  input.setAttribute("aria-invalid", hasKey());
  isPending = true;
  reached = null;
  if (form.hidden) setOpen(true);
}

/** When only some models have keys, the gateway refuses no key. A wrong key just reveals no new model. */
export function keyWasAccepted(models) {
  if (isPending && hasKey() && reached?.join() === models.join()) {
    say(problem, "That key opens no other model, so it may be wrong.");
  } else if (isPending) {
    setOpen(false);
  }
  isPending = false;
  reached = models;
}

export function onNewKey(listener) {
  function use(key) {
    setKey(key);
    input.value = "";
    forget.hidden = !hasKey();
    say(problem, "");
    input.removeAttribute("aria-invalid");
    input.focus();
    isPending = true;
    listener();
  }

  form.addEventListener("submit", (event) => {
    event.preventDefault();
    use(input.value.trim());
  });
  forget.addEventListener("click", () => use(""));
}

function setOpen(isOpen) {
  const hadFocus = form.contains(document.activeElement);
  form.hidden = !isOpen;
  forget.hidden = !hasKey();
  toggle.setAttribute("aria-expanded", isOpen);
  if (isOpen) return input.focus();
  isPending = false;
  say(problem, "");
  if (hadFocus) toggle.focus();
}

toggle.addEventListener("click", () => setOpen(form.hidden));
