// What the model is learning, and why no update starts.

import { createElement as h, formatCount } from "./dom.js";

function describePendingClass({ name, image_count: imageCount, distinct_count: distinctCount, required_count: requiredCount, reason }) {
  const missing = formatCount(requiredCount - distinctCount, "more image");
  const duplicates = imageCount > distinctCount ? ` Its ${imageCount} images count as ${distinctCount}, because some are nearly identical.` : "";
  return {
    too_few: `“${name}” needs ${missing} to become a class.${duplicates}`,
    refused: `The update for “${name}” was not applied. It is tried again after ${missing}.${duplicates}`,
    ambiguous: `“${name}” resembles a known class. Label more of its images, and some of the known classes, to show whether it is new or renamed.`,
    unchecked: `“${name}” is being checked.`,
  }[reason];
}

// Return a tone and a sentence for everything that is in progress or waits.
export function describeLearning(status) {
  const rows = [];
  if (status.problems.Updating) rows.push(["bad", `Updates have stopped: ${status.problems.Updating}`]);
  else if (status.health !== "sound") rows.push(["bad", "No update starts while the model is damaged."]);
  else if (status.proposal) return [["notice", "An update waits for your approval. No other starts until you approve or reject it."]];
  else if (status.unchecked_label_count) rows.push(["busy", `Checking ${formatCount(status.unchecked_label_count, "new label")}…`]);
  else if (status.is_updating) rows.push(["busy", "Training in the background. Each result is tested before it is used."]);
  return [...rows, ...status.pending_classes.map((pending) => ["warning", describePendingClass(pending)])];
}

export const createLearningList = (rows) =>
  h("ul.learning", { role: "log" }, rows.map(([tone, sentence]) => h("li", null, h(tone === "busy" ? "span.spinner" : `span.dot.${tone}`), h("span", null, sentence))));
