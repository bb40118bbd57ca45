// The Updates view: the proposed update, the history of events, and the kept versions.

import { getJson, postJson } from "./api.js";
import {
  confirmAction, createButton, createCard, createElement as h, createPlaceholder, createSpinner, formatCount, formatPercent,
  formatTime, renderIfChanged, showToast,
} from "./dom.js";
import { createLearningList, describeLearning } from "./learning.js";

const EVENT_KINDS = {
  fault: ["bad", "Memory fault"],
  new_class: ["notice", "New class detected"],
  drift: ["warning", "Labelling has changed"],
  shift: ["warning", "Images have changed"],
  attack: ["bad", "Possible tampering with images"],
  updated: ["good", "Update applied"],
  dropped: ["neutral", "Update not applied"],
  proposed: ["notice", "Update proposed"],
  undone: ["neutral", "Update undone"],
  degraded: ["bad", "Answers restricted"],
  notice: ["neutral", "Note"],
};

// The runtime's messages address engineers.
const simplifyMessage = (message) =>
  message.replace(/^(Refitted the head|Moved prototypes)/, "Relearned how to tell the classes apart").replace(/^Fine-tuned/, "Trained further")
    .replace(/^Exchanged prototypes/, "Exchanged class names").replace(/(cross-validated|validation) image/g, "test image");

function createRecallTable(recalls, classes) {
  const createBar = (value, tone) => value == null ? h("td.muted", null, "–")
    : h("td", null, h("div.meter", null, h("span.track", null, h(`span.${tone}`, { style: { width: formatPercent(value, 1) } })), formatPercent(value)));
  const formatInterval = (interval) => interval?.map((value) => formatPercent(value)).join(" to ");
  const measured = new Set(recalls.map((row) => row.class));
  return h("table", null,
    h("caption", null, "How often the model answers with the right class, on images that the update did not learn from. On new images the figure after the update should lie in the likely range (95%)."),
    h("thead", null, h("tr", null, ["Class", "Before", "After", "Likely range", "Images"].map((text) => h("th", null, text)))),
    h("tbody", null,
      recalls.map((row) => h("tr", null, h("th", null, row.class), createBar(row.before, "neutral"), createBar(row.after, row.after < row.before ? "bad" : "good"),
        h("td.muted", null, formatInterval(row.interval)), h("td", null, row.images.toLocaleString()))),
      classes.filter((name) => !measured.has(name)).map((name) => h("tr", null, h("th", null, name), h("td.muted", { colspan: 3 }, "Not measured"), h("td", null, "0")))));
}

export function createUpdatesView() {
  const proposalPanel = h("div"), timeline = h("div", null, createSpinner("Loading…")), versions = h("div.stack");
  const learning = h("div");
  const element = h("div.updates-columns", null, h("div.stack", null, proposalPanel, learning, createCard("History", null, timeline)), versions);

  async function sendCommand(path, body, successMessage) {
    element.inert = true;
    showToast("Working…", { isPersistent: true });
    try {
      await postJson(path, body);
      showToast(successMessage);
    } catch (error) {
      showToast(error.message, { isError: true });
    }
    element.inert = false;
    await refresh().catch(() => {});
  }

  async function restoreVersion({ version }) {
    const text = "Every later update is undone, and the labels that caused them are no longer used. The restored model gets a new version number.";
    if (await confirmAction(`Return to version ${version}?`, text, "Return to it")) {
      await sendCommand("updates/restore", { version }, `The model of version ${version} is in service again.`);
    }
  }

  async function mergeClasses(old, into) {
    if (await confirmAction(`Merge “${old}” into “${into}”?`, `The model will no longer answer “${old}”.`, "Merge")) {
      await sendCommand("updates/merge", { old, into }, "The merge was submitted. Its result is in the history.");
    }
  }

  function createProposal({ proposal, events, current }) {
    const index = events.findIndex((event) => event.kind === "proposed");
    const findings = events.slice(index + 1).filter((event) => event.round === events[index]?.round && event.kind !== "dropped");
    const newClasses = findings.filter((event) => event.kind === "new_class").map((event) => event.details.name);
    return h("section.card.proposal", null,
      h("header", null, h("h1", null, "An update waits for your approval")),
      findings.map((event) => h("p", null, h("strong", null, event.message))),
      h("p.muted", null, `${simplifyMessage(proposal)}.`),
      createRecallTable(events[index]?.details.recalls ?? [], [...new Set([...current.classes, ...newClasses])]),
      h("div.actions", null,
        createButton("Approve", () => sendCommand("updates/approve", { proposal }, "The update is in service."), ".primary"),
        createButton("Reject", () => sendCommand("updates/reject", { proposal }, "The update was rejected."))));
  }

  function createEvent(event, classes, isOpen) {
    const [tone, title] = EVENT_KINDS[event.kind] ?? EVENT_KINDS.notice;
    const mergers = Object.entries(event.details.mergers ?? {}).filter(([old]) => classes.includes(old));
    return h("li", null, h(`span.dot.${tone}`), h("div", null,
      h("header", null, h("strong", null, title), h("span.muted", null, formatTime(event.time))),
      h("p", null, simplifyMessage(event.message)),
      event.details.recalls?.length > 0 && h("details", { open: isOpen }, h("summary", null, "Each class before and after"), createRecallTable(event.details.recalls, [])),
      mergers.map(([old, into]) => createButton(`Merge “${old}” into “${into}”`, () => mergeClasses(old, into)))));
  }

  function createVersions({ current, kept_versions: keptVersions }) {
    const createChips = (names = []) => h("p.chips", null, names.slice(0, 30).map((name) => h("span", null, name)), names.length > 30 && `and ${names.length - 30} more`);
    return [
      createCard(`Version ${current.version}`, h("span.pill", null, "In service"),
        current.time && h("p.muted", null, `Since ${formatTime(current.time)}`), createChips(current.classes),
        h("div.actions", null, h("a.button", { href: "model", download: true }, "Download model"), h("a", { href: "model?replay=true", download: true }, "Example images for further training"))),
      createCard("Earlier versions", null, !keptVersions.length ? h("p.muted", null, "After an update, you can return to the previous version here.")
        : h("ul.versions", null, keptVersions.map((kept) => h("li", null,
          h("div", { title: `Followed by: ${kept.next_update}` }, h("strong", null, `Version ${kept.version}`), kept.time && h("p.muted", null, `${formatCount(kept.classes.length, "class")} · ${formatTime(kept.time)}`)),
          createButton("Return", () => restoreVersion(kept)))))),
    ];
  }

  async function refresh() {
    const updates = await getJson("updates");
    const { proposal, events, current } = updates;
    proposalPanel.hidden = !proposal;
    renderIfChanged(proposalPanel, [proposal, events[0]?.id], () => proposal && createProposal(updates));
    renderIfChanged(timeline, [events[0]?.id, current], () => events.length
      ? h("ol.timeline", null, events.map((event, index) => createEvent(event, current.classes, index === 0 && event.kind === "updated")))
      : createPlaceholder("No changes so far", "When the model detects a new class, changed images or a fault, it is listed here."));
    renderIfChanged(versions, [current, updates.kept_versions], () => createVersions(updates));
  }

  function renderLearning(status) {
    const rows = describeLearning(status);
    learning.hidden = Boolean(status.proposal);
    renderIfChanged(learning, rows, () => createCard("Next update", null, rows.length ? createLearningList(rows) : h("p.muted", null,
      `None is due. One starts when a new name has ${status.new_class_images} different images, when many labels show that classes were renamed or exchanged, ` +
      "or when the images have changed and enough of them are labelled. Single corrections are kept for that update.")));
  }

  return {
    element,
    refresh(status) {
      renderLearning(status);
      return refresh();
    },
  };
}
