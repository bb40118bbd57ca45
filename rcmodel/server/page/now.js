// The Now view: health, rates, recent images, and trying an image.

import { getImageUrl, getJson, postJson, sendRequest } from "./api.js";
import {
  confirmAction, createButton, createCard, createElement as h, createPlaceholder, createSegmentedControl, createSpinner,
  formatCount, formatPercent, formatTime, renderIfChanged, setChildren, showToast,
} from "./dom.js";
import { describeAnswer, openImageDialog } from "./labels.js";

const RECENT_IMAGE_COUNT = 12;
// On an inspection line, "rejected" would be read as a verdict on the part.
const OUTCOMES = { answered: "Answered", rejected: "Not recognised", unreadable: "Unreadable files", corrected: "Wrong answers found" };
const STACKED_OUTCOMES = ["answered", "rejected", "unreadable"];
// A fraction is reported if it exceeds the expected one by this much, and by three standard errors.
const MAX_EXCESS_FRACTION = 0.15, MIN_IMAGE_COUNT = 20;

const sumOutcomes = (buckets, outcomes) => buckets.reduce((sum, row) => outcomes.reduce((n, key) => n + row[key], sum), 0);

// `buckets` covers the last five minutes. Return the tone, the sentence, and optionally a link's caption and target.
function describeHealth(status, buckets) {
  const total = sumOutcomes(buckets, STACKED_OUTCOMES);
  const getFraction = (outcome) => (total < MIN_IMAGE_COUNT ? 0 : sumOutcomes(buckets, [outcome]) / total);
  const isExcessive = (outcome, expected) =>
    getFraction(outcome) > expected + Math.max(MAX_EXCESS_FRACTION, 3 * Math.sqrt((expected * (1 - expected)) / total));
  const [problem] = Object.entries(status.problems);
  if (status.health === "refusing") return ["bad", "The model is damaged and gives no answers. Restart the server to reload it."];
  if (status.health === "coarse") return ["bad", "The model is damaged and names only groups of classes until it is repaired."];
  if (status.is_under_attack) return ["bad", "Images may have been manipulated to fool the model. Do not rely on its answers."];
  if (problem) return ["bad", `${problem[0]} failed: ${problem[1]}`];
  if (status.proposal) return ["notice", "The model is answering, and an update waits for your approval.", "See the update", "#updates"];
  if (isExcessive("unreadable", 0)) {
    return ["bad", `${formatPercent(getFraction("unreadable"))} of recent files could not be read. Check the camera.`];
  }
  if (isExcessive("rejected", status.expected_rejected_fraction)) {
    const fractions = [getFraction("rejected"), status.expected_rejected_fraction].map((fraction) => formatPercent(fraction));
    return ["warning", `The model could not name ${fractions[0]} of recent images; about ${fractions[1]} is usual.`, "Review them", "#review"];
  }
  if (status.is_updating || status.unchecked_label_count) return ["notice", "The model is answering, and learning in the background."];
  if (status.role === "replica") return ["good", "This replica is healthy. Images are reviewed on the learner's page."];
  return ["good", total ? "The model is healthy and answering." : "The model is healthy. No image has arrived in the last five minutes."];
}

function createChart(buckets) {
  const totals = buckets.map((row) => sumOutcomes([row], STACKED_OUTCOMES));
  const peak = Math.max(2, ...totals, ...buckets.map((row) => row.corrected));
  const unit = 2 * 10 ** Math.max(0, Math.floor(Math.log10(peak / 2)));
  const maximum = unit * Math.ceil(peak / unit);
  const formatTick = (row) => formatTime(row.time, { timeStyle: "short" });
  const bars = buckets.map((row, index) => {
    let top = maximum;
    const caption = [formatTime(row.time, { timeStyle: "medium" }), ...Object.entries(OUTCOMES).map(([key, text]) => `${text}: ${row[key]}`)];
    return h("g", null, h("title", null, caption.join("\n")),
      STACKED_OUTCOMES.map((key) => h(`rect.${key}`, { x: index + 0.14, width: 0.72, y: (top -= row[key]), height: row[key] })),
      h("rect.corrected", { x: index + 0.36, width: 0.28, y: maximum - row.corrected, height: row.corrected }));
  });
  const gridLines = [0, maximum / 2, maximum].map((y) => h("line", { x1: 0, x2: buckets.length, y1: y, y2: y }));
  const step = buckets[1].time - buckets[0].time;
  const interval = step < 60 ? formatCount(step, "second") : formatCount(step / 60, "minute");
  return h("div.chart", null,
    h("div.y-axis", null, [maximum, maximum / 2, 0].map((value) => h("span", null, value.toLocaleString()))),
    h("svg", { viewBox: `0 0 ${buckets.length} ${maximum}`, preserveAspectRatio: "none", role: "img", "aria-label": `Images per ${interval}` }, gridLines, bars),
    h("div.x-axis", null, h("span", null, formatTick(buckets[0])), h("span", null, `Images per ${interval}`), h("span", null, "now")));
}

function createTotals(buckets) {
  const total = sumOutcomes(buckets, STACKED_OUTCOMES);
  return h("dl.totals", null, Object.entries(OUTCOMES).map(([key, text]) => {
    const count = sumOutcomes(buckets, [key]);
    // Labelled images are no random sample, so wrong answers get no percentage.
    const percentage = key !== "corrected" && total > 0 && h("small", null, formatPercent(count / total, 1));
    return h("div", null, h("dt", null, h(`span.dot.${key}`), text), h("dd", null, count.toLocaleString(), percentage));
  }));
}

function createUploadArea(onPredicted) {
  const message = h("p.muted", { role: "status" }, "Drop a picture here, or tap to choose one.");
  const predictFile = async (file) => {
    if (!file) return;
    message.className = "muted";
    message.textContent = `Looking at ${file.name}…`;
    const body = new FormData();
    body.append("file", file);
    try {
      openImageDialog((await sendRequest("predict", { method: "POST", body }))[0]);
      message.textContent = "Drop another picture here, or tap to choose one.";
      onPredicted();
    } catch (error) {
      message.className = "error-text";
      message.textContent = error.message;
    }
    input.value = "";
  };
  const input = h("input.visually-hidden", { type: "file", onchange: () => predictFile(input.files[0]) });
  const ondrop = (event) => {
    event.preventDefault();
    predictFile(event.dataTransfer.files[0]);
  };
  return h("label.drop-area", { ondragover: (event) => event.preventDefault(), ondrop }, input, h("span.plus", null, "+"), h("strong", null, "Try an image"), message);
}

async function dismissAttack() {
  const text = "Answers are no longer marked, and the model stops defending itself, until it detects manipulation again. Check the camera and its network first.";
  if (await confirmAction("Dismiss the warning?", text, "Dismiss it")) {
    await postJson("attack/dismiss").catch((error) => showToast(`Not dismissed: ${error.message}`, { isError: true }));
  }
}

export function createNowView(initialStatus) {
  const isLearner = initialStatus.role === "learner";
  const health = h("div"), rates = h("div", null, createSpinner("Loading…")), recent = h("div.tiles", null, createSpinner("Loading…"));
  let status = initialStatus, duration = 300, hasHeatmaps = true, isLoadingImages = false, tiles = new Map();

  async function refreshRates() {
    const latest = isLearner ? await getJson("rates", { seconds: 300 }) : [];
    const [tone, sentence, caption, href] = describeHealth(status, latest);
    renderIfChanged(health, sentence, () =>
      h(`section.health.${tone}`, null, h("span.health-icon", null, { good: "✓", notice: "i" }[tone] ?? "!"), h("h1", null, sentence),
        href && h("a.button", { href }, caption), isLearner && status.is_under_attack && status.health === "sound" && createButton("Dismiss", dismissAttack)));
    if (!isLearner) return;
    const buckets = duration === 300 ? latest : await getJson("rates", { seconds: duration });
    renderIfChanged(rates, buckets, () => [createTotals(buckets), createChart(buckets)]);
  }

  function createTile(row) {
    const { tone, title, detail } = describeAnswer(row);
    return h("button.tile", { type: "button", title: row.path, onclick: () => openImageDialog(row) },
      h("img.picture", { src: getImageUrl(row.id), alt: "" }),
      h("span.caption", null, h(`span.dot.${tone}`), h("strong", null, title)),
      h("span.caption.muted", null, row.given_label ? `Labelled ${row.given_label}` : detail || formatTime(row.time, { timeStyle: "medium" })));
  }

  // Heat maps load one at a time, and the next refresh waits for them, which bounds their cost to the server.
  async function refreshImages() {
    if (!isLearner || isLoadingImages) return;
    isLoadingImages = true;
    try {
      const rows = await getJson("images", { count: RECENT_IMAGE_COUNT });
      const keys = rows.map((row) => JSON.stringify([row.id, row.given_label, hasHeatmaps]));
      tiles = new Map(rows.map((row, index) => [keys[index], tiles.get(keys[index]) ?? createTile(row)]));
      renderIfChanged(recent, keys, () => rows.length ? [...tiles.values()]
        : createPlaceholder("No images yet", "Point a camera at this server, or try an image above."));
      for (const [index, tile] of [...tiles.values()].entries()) {
        if (!hasHeatmaps || !tile.isConnected || tile.dataset.heatmap) continue;
        const image = h("img.picture", { src: getImageUrl(rows[index].id, { heatmap: true }), alt: "" });
        tile.dataset.heatmap = "requested";
        await image.decode().then(() => tile.firstChild.replaceWith(image), () => {});
      }
    } catch (error) {
      if (error.status) renderIfChanged(recent, error.message, () => createPlaceholder("The images could not be loaded", error.message));
    } finally {
      isLoadingImages = false;
    }
  }

  const durations = createSegmentedControl({ "5 min": 300, "1 hour": 3600, "24 hours": 86400 }, duration, (value) => {
    duration = value;
    refreshRates();
  });
  const overlays = createSegmentedControl({ "Heat maps": true, Plain: false }, hasHeatmaps, (value) => {
    hasHeatmaps = value;
    refreshImages();
  });
  const element = h("div.stack");
  setChildren(element, health,
    h("div.now-columns", null, isLearner && createCard("Activity", durations, rates), createUploadArea(refreshImages)),
    isLearner && createCard("Recent images", overlays, recent));

  return {
    element,
    async refresh(latestStatus) {
      status = latestStatus;
      // Tiles must not move under a pointer that is about to click one.
      if (!(matchMedia("(hover: hover)").matches && recent.querySelector(".tile:hover"))) refreshImages();
      await refreshRates();
    },
  };
}
