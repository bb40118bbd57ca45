// Saving and undoing labels, and the dialog that shows one image.

import { getImageUrl, postJson } from "./api.js";
import { createButton, createElement as h, formatCount, formatPercent, openDialog, showToast } from "./dom.js";

const REASONS = { unfamiliar: "Unfamiliar", ambiguous: "Not sure", damaged: "Model damaged" };
const undoStack = [];
let status;

// Names are only appended, so that an update never changes the meaning of a number key.
export const classNames = [];

export function addClassNames(names) {
  classNames.push(...new Set(names).difference(new Set(classNames)));
}

export function setStatus(latestStatus) {
  status = latestStatus;
  addClassNames(status.classes);
}

export function describeAnswer(row) {
  if (row.level === 0 && row.under_attack) return { tone: "bad", title: row.label, detail: "May be manipulated" };
  if (row.level === 0) {
    // A rounded 100% would claim certainty.
    const detail = row.probability == null ? "" : `${formatPercent(Math.min(row.probability, 0.99))} sure`;
    return { tone: "answered", title: row.label, detail };
  }
  const detail = row.label ? `Some kind of ${row.label}` : row.nearest ? `Closest: ${row.nearest}` : "";
  return { tone: "warning", title: REASONS[row.reason], detail };
}

// Return whether the labels were saved. `onUndo` runs after they are undone.
export async function saveLabels(images, name, onUndo) {
  const label = classNames.find((known) => known === name) ?? classNames.find((known) => known.toLowerCase() === name.toLowerCase()) ?? name;
  try {
    await postJson("labels", images.map(({ id }) => ({ id, label })));
  } catch (error) {
    showToast(`${error.status ? "Not saved" : "Not confirmed as saved"}: ${error.message}`, { isError: true });
    return false;
  }
  addClassNames([label]);
  undoStack.push({ previous: images.map(({ id, given_label }) => ({ id, label: given_label })), onUndo });
  const hint = status.classes.includes(label) || images.length >= status.new_class_images ? "" : ` A new class needs at least ${status.new_class_images} different images.`;
  showToast(`Saved ${formatCount(images.length, "image")} as “${label}”.${hint}`, { action: createButton("Undo", undoLastLabels) });
  return true;
}

export async function undoLastLabels() {
  const entry = undoStack.pop();
  if (!entry) return showToast("There is nothing to undo.");
  if (await restoreLabels(entry.previous)) entry.onUndo?.();
  else undoStack.push(entry);
}

// A row without a label withdraws its image's label. Return whether that succeeded.
export async function restoreLabels(rows) {
  try {
    await postJson("labels/withdraw", rows.filter((row) => !row.label).map((row) => row.id));
    await postJson("labels", rows.filter((row) => row.label));
  } catch (error) {
    showToast(`Not undone: ${error.message}`, { isError: true });
    return false;
  }
  showToast(`Undid ${formatCount(rows.length, "label")}.`);
  return true;
}

export function createNameForm(onSubmit) {
  const input = h("input", { "aria-label": "Class name", placeholder: "New class", list: "class-names", maxlength: 200, required: true, autocomplete: "off" });
  const submitName = async (event) => {
    event.preventDefault();
    if (await onSubmit(input.value.trim())) {
      input.value = "";
      input.blur();
    }
  };
  return h("form.name-form", { onsubmit: submitName }, input, h("button", null, "Save"));
}

export function openImageDialog(row, onLabel = (name) => saveLabels([row], name)) {
  const { tone, title, detail } = describeAnswer(row);
  const createFigure = (caption, parameters) => {
    const text = h("figcaption", null, caption);
    const onerror = () => (text.textContent = "This picture is not available.");
    return h("figure", null, h("img.picture", { src: getImageUrl(row.id, { size: 1024, ...parameters }), alt: "", onerror }), text);
  };
  const labelImage = async (name) => (await onLabel(name)) && dialog.close();
  const dialog = openDialog(
    row.path ?? "Image",
    h("p.answer", null, h(`span.dot.${tone}`), h("strong", null, title), h("span.muted", null, detail)),
    row.id && [
      h("div.comparison", null, createFigure("Image", {}), createFigure("Where the model looked", { heatmap: true, version: row.version })),
      h("h3", null, row.given_label ? `Labelled “${row.given_label}”. Change it to` : "What is it really?"),
      h("div.actions", null, classNames.slice(0, 20).map((name) => createButton(name, () => labelImage(name))), createNameForm(labelImage)),
    ],
  );
}
