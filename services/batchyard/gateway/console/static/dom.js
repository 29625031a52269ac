// Makes elements, and brings those on the page up to date. A string only ever becomes a text node.

export const byId = (id) => document.getElementById(id);

/**
 * `el("p.hint", {title: "…"}, "text", child)`. The attributes may be left out, and children may be in arrays.
 * What is false or null is skipped. `style` is an object, since the page's policy refuses it as an attribute.
 */
export function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const { style = {}, ...attributes } = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  for (const [name, value] of Object.entries(attributes))
    if (isGiven(value)) element.setAttribute(name, value);
  element.append(...children.flat(Infinity).filter(isGiven));
  return element;
}

/**
 * Shows a message, or hides its element if there is none. An unchanged message is left alone, or a screen
 * reader would read it again.
 */
export function say(element, message) {
  if (element.textContent !== message) element.textContent = message;
  element.hidden = !message;
}

/**
 * Updates the children of `parent` to match `children`. It reuses existing nodes, so focus and selection
 * survive.
 */
export function patch(parent, ...children) {
  const present = byIdentity(parent.childNodes);
  const wanted = byIdentity(children.flat().filter(isGiven));
  for (const [identity, node] of present) if (!wanted.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, fresh] of wanted) {
    const node = present.get(identity) ?? fresh;
    if (node !== fresh && !node.isEqualNode(fresh)) update(node, fresh);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

/** Returns whether the element holds the keyboard's focus or a selection. Moving a node would lose both. */
export function isInUse(element) {
  return element.querySelector(":focus-visible") !== null || holdsSelection(element);
}

const isGiven = (value) => value !== false && value !== null && value !== undefined;

/**
 * Identifies each node by its `data-key`, or else by its position among siblings of the same tag and class.
 */
function byIdentity(nodes) {
  const counts = new Map();
  return new Map(
    Array.from(nodes, (node) => {
      const kind = `${node.nodeName} ${node.dataset?.key ?? node.className}`;
      counts.set(kind, (counts.get(kind) ?? 0) + 1);
      return [`${kind} ${counts.get(kind)}`, node];
    }),
  );
}

function update(node, fresh) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (!holdsSelection(node)) node.data = fresh.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    // The reader chooses what is unfolded, so `open` is never changed.
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (name === "style") node.style.cssText = fresh.style.cssText;
    else if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  patch(node, ...fresh.childNodes);
}

function holdsSelection(node) {
  const { isCollapsed, anchorNode, focusNode } = getSelection();
  return !isCollapsed && (node.contains(anchorNode) || node.contains(focusNode));
}
