// The Review view: labelling groups of similar images, by pointer or keyboard.

import { getImageUrl, getJson } from "./api.js";
import {
  createButton, createCard, createElement as h, createErrorPanel, createPlaceholder, createSegmentedControl, createSpinner,
  formatCount, renderIfChanged, setChildren, showToast,
} from "./dom.js";
import { addClassNames, classNames, createNameForm, describeAnswer, openImageDialog, restoreLabels, saveLabels, undoLastLabels } from "./labels.js";
import { createLearningList, describeLearning } from "./learning.js";

const SHORTCUTS = [["← →", "move"], ["Space", "select"], ["A", "all"], ["O", "one at a time"], ["V", "enlarge"], ["↑ ↓", "group"], ["N", "name"], ["Z", "undo"]];
const CLASS_BUTTON_COUNT = 9;

const isUnfamiliar = (group) => 2 * group.images.filter((image) => image.reason === "unfamiliar").length > group.images.length;

function describeGroup(group) {
  if (group.images.length === 1) return isUnfamiliar(group) ? "It is new to the model." : "";
  if (isUnfamiliar(group)) return group.is_similar ? "They look alike, and are new to the model." : "They are new to the model, and may be different things.";
  return group.is_similar ? "They look alike." : "They may be different things.";
}

export function createReviewView() {
  const element = h("div.stack"), body = h("div"), history = h("div"), learning = h("section.card.slim");
  const groupList = h("nav.groups", { "aria-label": "Groups" }), gallery = h("section.card.gallery");
  const choices = h("div.choices"), examples = h("div"), nameForm = createNameForm(labelSelection);
  const layout = h("div.review-columns", null, groupList, gallery,
    h("aside.card", null, choices, nameForm, examples));
  const exampleCache = new Map(), deselected = new Set();
  let groups = [], groupIndex = 0, cursor = 0, isSingle = false, isBusy = false, version;

  const getGroup = () => groups[groupIndex];
  const getSelection = () => getGroup().images.filter((image, index) => (isSingle ? index === cursor : !deselected.has(image.id)));

  async function loadGroups(isSilent = false) {
    isBusy = true;
    if (!isSilent) setChildren(body, h("section.card", null, createSpinner("Finding the images most worth labelling…")));
    try {
      groups = await getJson("review");
      selectGroup(0);
    } catch (error) {
      groups = [];
      setChildren(body, h("section.card", null, createErrorPanel("The images could not be loaded", error, () => loadGroups())));
    }
    isBusy = false;
  }

  function selectGroup(index) {
    groupIndex = Math.max(0, Math.min(index, groups.length - 1));
    cursor = 0;
    deselected.clear();
    render();
    groupList.children[groupIndex]?.scrollIntoView({ block: "nearest", inline: "nearest" });
  }

  async function labelSelection(name, images = getSelection()) {
    if (isBusy) return false;
    if (!images.length) return showToast("Select at least one image first.");
    const group = getGroup();
    isBusy = true;
    const isSaved = await saveLabels(images, name, () => returnImages(group, images));
    isBusy = false;
    if (!isSaved) return false;
    group.images = group.images.filter((image) => !images.includes(image));
    groups = groups.filter((other) => other.images.length);
    if (groups.length) selectGroup(groupIndex);
    else loadGroups();
    refreshHistory();
    return true;
  }

  function returnImages(group, images) {
    const ids = new Set(images.map((image) => image.id));
    for (const other of groups) other.images = other.images.filter((image) => !ids.has(image.id));
    group.images.unshift(...images);
    groups = groups.filter((other) => other.images.length);
    if (!groups.includes(group)) groups.splice(Math.min(groupIndex, groups.length), 0, group);
    selectGroup(groups.indexOf(group));
    refreshHistory();
  }

  function toggleImage(index) {
    const { id } = getGroup().images[(cursor = index)];
    if (!deselected.delete(id)) deselected.add(id);
    render();
  }

  function toggleAll() {
    if (deselected.size) deselected.clear();
    else for (const { id } of getGroup().images) deselected.add(id);
    render();
  }

  function moveCursor(step) {
    cursor = Math.max(0, Math.min(cursor + step, getGroup().images.length - 1));
    render();
    gallery.querySelector(".cursor").scrollIntoView({ block: "nearest" });
  }

  function setSingle(value) {
    isSingle = value;
    deselected.clear();
    render();
  }

  const enlargeImage = (image) => openImageDialog(image, (name) => labelSelection(name, [image]));

  function render() {
    if (!groups.length) {
      return setChildren(body, h("section.card", null, createPlaceholder("Nothing to review", "Images that are worth labelling appear here as they arrive.")));
    }
    if (body.firstChild !== layout) setChildren(body, layout);
    const group = getGroup(), selection = getSelection();
    renderIfChanged(groupList, [groups, groupIndex], () => [groups.map((other, index) =>
      h("button.group", { type: "button", "aria-current": String(index === groupIndex), onclick: () => selectGroup(index) },
        h("img.picture", { src: getImageUrl(other.images[0].id), alt: "" }),
        h("span", null, h("strong", null, other.proposal ?? (isUnfamiliar(other) ? "Unfamiliar" : "Undecided")), h("span.muted", null, formatCount(other.images.length, "image"))))),
      createButton("Look for new images", () => isBusy || loadGroups(), ".quiet")]);
    setChildren(gallery,
      h("header", null,
        h("div", null,
          h("h1", null, group.proposal ? `Are these “${group.proposal}”?` : "What are these?"),
          h("p.muted", null, `${describeGroup(group)} ${isSingle ? "The marked image gets the label." : "Tap an image to leave it out."}`)),
        createSegmentedControl({ "Whole group": false, "One at a time": true }, isSingle, setSingle)),
      h("div.tiles", null, group.images.map((image, index) =>
        h(`div.candidate${index === cursor ? ".cursor" : ""}`, null,
          h("button.tile", { type: "button", tabindex: -1, role: "checkbox", "aria-checked": String(selection.includes(image)), "aria-label": image.path ?? image.id, onclick: () => toggleImage(index) },
            h("img.picture", { src: getImageUrl(image.id), alt: "" })),
          h("button.caption.muted", { type: "button", title: "Enlarge", onclick: () => enlargeImage(image) }, h("span", null, image.path ?? describeAnswer(image).title), "⤢")))),
      h("p.shortcuts", null, SHORTCUTS.map(([key, text]) => h("span", null, h("kbd", null, key), text))));
    renderChoices();
    renderExamples(group.proposal ?? group.nearest, group.proposal ? "Examples of" : "Closest known class:");
  }

  function renderChoices() {
    const { proposal } = getGroup(), count = getSelection().length;
    renderIfChanged(choices, [proposal, count, classNames], () => [
      h("h2", null, `Label ${formatCount(count, "image")}`),
      proposal && createButton(`Yes, ${proposal}`, () => labelSelection(proposal), ".primary", "Enter"),
      classNames.slice(0, CLASS_BUTTON_COUNT).map((name, index) => createButton(name, () => labelSelection(name), "", String(index + 1))),
    ]);
  }

  async function renderExamples(name, heading) {
    if (!exampleCache.has(name)) exampleCache.set(name, getJson("examples", { name }).catch(() => []));
    examples.dataset.name = name;
    const urls = await exampleCache.get(name);
    if (examples.dataset.name !== name) return;
    renderIfChanged(examples, [name, heading, urls], () => [
      h("h3", null, `${heading} “${name}”`),
      urls.length ? h("div.examples", null, urls.map((src) => h("img.picture", { src, alt: "" }))) : h("p.muted", null, "No examples are available."),
    ]);
  }

  async function refreshHistory() {
    const rows = await getJson("labels", { count: 20 }).catch(() => null);
    if (!rows) return;
    addClassNames(rows.map((row) => row.given_label));
    if (groups.length) renderChoices();
    const undoLabel = async (row) => {
      if (await restoreLabels([{ id: row.id }])) {
        returnImages({ proposal: row.reason === "unfamiliar" ? null : row.nearest, nearest: row.nearest, images: [] }, [{ ...row, given_label: null }]);
      }
    };
    renderIfChanged(history, rows, () => rows.length > 0 && createCard("Recently labelled", null, h("div.strip", null, rows.map((row) =>
      h("div", null, h("img.picture", { src: getImageUrl(row.id), alt: "", loading: "lazy" }), h("strong", { title: row.given_label }, row.given_label), createButton("Undo", () => undoLabel(row), ".quiet"))))));
  }

  function handleKey(event) {
    const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
    if (key === "Escape") document.activeElement.blur();
    if (event.target.matches("input") || event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
    if (["Enter", " "].includes(key) && event.target.matches(":is(a, button):focus-visible")) return;
    const group = getGroup(), name = /^[1-9]$/.test(key) && classNames[key - 1];
    const navigation = group && { ArrowLeft: () => moveCursor(-1), ArrowRight: () => moveCursor(1), ArrowUp: () => selectGroup(groupIndex - 1), ArrowDown: () => selectGroup(groupIndex + 1) };
    const commands = group && {
      " ": () => toggleImage(cursor),
      a: toggleAll,
      o: () => setSingle(!isSingle),
      v: () => enlargeImage(group.images[cursor]),
      n: () => nameForm.firstChild.focus(),
      Enter: () => group.proposal && labelSelection(group.proposal),
      ...(name && { [key]: () => labelSelection(name) }),
    };
    const action = { z: undoLastLabels, ...navigation, ...commands }[key];
    if (!action) return;
    event.preventDefault();
    // A held key must not label the following groups unseen.
    if (!isBusy && (!event.repeat || navigation?.[key])) action();
  }

  setChildren(element, learning, body, history);
  loadGroups();
  refreshHistory();
  return {
    element,
    handleKey,
    refresh(status) {
      if (status.version !== version) exampleCache.clear();
      version = status.version;
      // Always one line, so that no button moves under the pointer.
      const [row = ["neutral", "No update is due."]] = describeLearning(status);
      renderIfChanged(learning, row, () => [createLearningList([row]), h("a", { href: "#updates" }, status.proposal ? "See the update" : "Details")]);
      if (!groups.length && !isBusy) loadGroups(true);
    },
  };
}
