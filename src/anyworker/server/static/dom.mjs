// All content is built through these, so users' text can never become markup.

/** @param {string} id */
export const byId = (id) => /** @type {HTMLInputElement} */ (document.getElementById(id));

/**
 * @param {string} kind a tag and its classes, as in "p.muted"
 * @param {(Node | string)[]} children
 */
export function createElement(kind, ...children) {
  const [tag, ...classes] = kind.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  node.append(...children);
  return node;
}

export const createButton = (kind, onclick, ...children) =>
  Object.assign(createElement(kind, ...children), { onclick });

export function setAttributes(node, attributes) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  return node;
}

/** Change only what differs, so that a refresh keeps the focus, the selection and a click under way. */
export function patch(parent, children) {
  children.forEach((expected, index) => {
    const shown = parent.childNodes[index];
    if (!shown) return parent.append(expected);
    if (shown.nodeName !== expected.nodeName) return shown.replaceWith(expected);
    if (shown instanceof Text) return shown.data === expected.data || (shown.data = expected.data);
    for (const name of shown.getAttributeNames()) if (!expected.hasAttribute(name)) shown.removeAttribute(name);
    for (const { name, value } of expected.attributes) shown.setAttribute(name, value);
    shown.onclick = expected.onclick;
    patch(shown, [...expected.childNodes]);
  });
  while (parent.childNodes.length > children.length) parent.lastChild.remove();
}

export function showText(id, text) {
  patch(byId(id), text ? [new Text(text)] : []);
}

export function truncate(text, maxLength) {
  return text.length > maxLength ? `${text.slice(0, maxLength)}… (${text.length.toLocaleString()} characters)` : text;
}

/** For a delayed job. Only a suspended workflow with no timer has no due time. */
export const describeDelay = (dueAt) =>
  dueAt ? `due ${new Date(dueAt).toLocaleString()}` : "waiting for a signal or a child job";

export function renderProgressBar({ done, total, message }) {
  const label = [total ? `${done} of ${total}` : done || "", message].filter(Boolean).join(" · ");
  const bar = total > 0 ? [setAttributes(createElement("progress"), { value: done ?? 0, max: total })] : [];
  return createElement("div.progress", ...bar, createElement("span", label));
}
