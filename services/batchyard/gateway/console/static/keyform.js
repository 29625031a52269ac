// The form that takes a key. It opens by itself when the gateway wants one.

import { byId, say } from "./dom.js";
import { hasKey, setKey } from "./gateway.js";

const [form, input, toggle, forget, problem] = ["key-form", "key", "key-toggle", "key-forget", "key-problem"].map(byId);

/** Whether the form waits for the gateway's word on a key. Only then does a poll close it. */
let isPending = false;

export function askForKey() {
  say(problem, hasKey() ? "That key is wrong: the gateway refused it." : "This gateway needs a key.");
  input.setAttribute("aria-invalid", hasKey());
  isPending = true;
  if (form.hidden) setOpen(true);
}

export function keyWasAccepted() {
  if (isPending) setOpen(false);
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
