// Helpers that build elements. A string child is always a text node, never markup.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.filter(Boolean));
  return node;
}

export function svgElement(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

const icon = (name) => svgElement("svg", {}, svgElement("use", { href: `#icon-${name}` }));

export const iconButton = (name, title, onclick, properties = {}) =>
  element("button", { type: "button", className: "icon", title, onclick, ...properties }, icon(name));

/** Leaves an unchanged text alone, so that a selection survives and a screen reader does not repeat it. */
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

/** An empty text hides the banner. */
export function setBanner(id, text) {
  setText(byId(id), text);
  byId(id).hidden = !text;
}

/** Makes `nodes` the children of `parent`. A node that stays is not moved, so it keeps its focus and selection. */
export function setChildren(parent, nodes) {
  const wanted = new Set(nodes);
  for (const child of [...parent.childNodes]) if (!wanted.has(child)) child.remove();
  let next = parent.firstChild;
  for (const node of nodes) {
    if (node === next) next = node.nextSibling;
    else parent.insertBefore(node, next);
  }
}

export function copyButton(title, getText) {
  const button = iconButton("copy", title, async () => {
    await copy(getText());
    button.replaceChildren(icon("done"));
    setTimeout(() => button.replaceChildren(icon("copy")), 1500);
  });
  return button;
}

async function copy(text) {
  if (navigator.clipboard) return navigator.clipboard.writeText(text);
  // The Clipboard API needs a secure context, and a phone reaches this server over plain HTTP.
  const area = element("textarea", { value: text, readOnly: true, className: "offscreen" });
  document.body.append(area);
  area.select();
  document.execCommand("copy");
  area.remove();
}

/** Enter submits and Shift+Enter breaks the line. A touch keyboard has no Shift+Enter, so there Enter breaks it. */
export function submitOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    // Safari ends an IME composition before its Enter arrives, and marks that Enter with key code 229.
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || event.keyCode === 229) return;
    if (matchMedia("(pointer: coarse)").matches && !event.ctrlKey && !event.metaKey) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

export function fitHeight(textarea) {
  textarea.style.height = "auto";
  textarea.style.height = `${textarea.scrollHeight}px`;
}

export const integer = (number) => Math.round(number).toLocaleString("en");
export const percent = (part, whole) => (whole ? `${Math.round((100 * part) / whole)}%` : "–");
export const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
