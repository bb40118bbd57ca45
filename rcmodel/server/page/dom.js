// Element construction. Strings become text nodes and are never parsed as HTML.

// `selector` is "tag.class.class". A property named onEVENT adds a listener; any other sets an attribute.
export function createElement(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const isSvg = ["svg", "g", "rect", "line", "title"].includes(tag);
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") Object.assign(element.style, value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  setChildren(element, ...children);
  return element;
}

export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
}

const h = createElement;
const renderedKeys = new WeakMap();

// Rebuild `element` only if `data` has changed, so that polling does not reset focus or selection.
export function renderIfChanged(element, data, createChildren) {
  const key = JSON.stringify(data);
  if (renderedKeys.get(element) === key) return;
  renderedKeys.set(element, key);
  setChildren(element, createChildren());
}

export const createPlaceholder = (title, text, ...actions) =>
  h("div.placeholder", null, h("h2", null, title), text && h("p", null, text), actions);

export const createSpinner = (title) => h("div.placeholder", null, h("span.spinner"), h("p", null, title));

export const createButton = (text, onclick, classes = "", key = null) =>
  h(`button${classes}`, { type: "button", onclick }, h("span", null, text), key && h("kbd", { "aria-hidden": "true" }, key));

export const createErrorPanel = (title, error, retry) => createPlaceholder(title, error.message, createButton("Try again", retry));

export const createCard = (title, controls, ...children) =>
  h("section.card", null, h("header", null, h("h2", null, title), controls), children);

// `options` maps each caption to its value.
export function createSegmentedControl(options, selected, onSelect) {
  const buttons = Object.entries(options).map(([text, value]) => {
    const button = createButton(text, () => {
      for (const other of buttons) other.ariaPressed = other === button;
      onSelect(value);
    });
    button.ariaPressed = value === selected;
    return button;
  });
  return h("div.segments", { role: "group" }, buttons);
}

let toastTimer;

export function showToast(message, { isError = false, action = null, isPersistent = false } = {}) {
  const toast = document.getElementById("toast");
  setChildren(toast, h("span", null, message), action);
  toast.classList.toggle("error", isError);
  (document.querySelector("dialog[open]") ?? document.body).append(toast); // a modal dialog would cover it
  toast.hidden = false;
  clearTimeout(toastTimer);
  if (!isPersistent) toastTimer = setTimeout(() => (toast.hidden = true), isError ? 12_000 : 6_000);
}

export function openDialog(title, ...children) {
  const dialog = h("dialog", { "aria-label": title });
  const removeDialog = () => {
    document.body.append(document.getElementById("toast"));
    dialog.remove();
  };
  dialog.addEventListener("close", removeDialog);
  setChildren(dialog, h("header", null, h("h2", null, title), createButton("Close", () => dialog.close(), ".quiet")), children);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

export function confirmAction(title, text, caption) {
  const { promise, resolve } = Promise.withResolvers();
  const button = createButton(caption, () => dialog.close("confirmed"), ".primary");
  const dialog = openDialog(title, h("p", null, text), h("div.actions", null, button));
  dialog.addEventListener("close", () => resolve(dialog.returnValue === "confirmed"));
  return promise;
}

export const formatCount = (count, noun) => `${count.toLocaleString()} ${noun}${count === 1 ? "" : noun.endsWith("s") ? "es" : "s"}`;
export const formatPercent = (fraction, digits = 0) => `${(100 * fraction).toFixed(digits)}%`;
export const formatTime = (seconds, options = { dateStyle: "medium", timeStyle: "short" }) =>
  new Date(1000 * seconds).toLocaleString([], options);
