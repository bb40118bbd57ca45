// Navigation, status polling, sign-in and the connection state.

import { sendRequest } from "./api.js";
import { createElement as h, formatCount, renderIfChanged, setChildren, showToast } from "./dom.js";
import { classNames, setStatus } from "./labels.js";
import { createNowView } from "./now.js";
import { createReviewView } from "./review.js";
import { createUpdatesView } from "./updates.js";

const POLL_INTERVAL = 1500, STATUS_TIMEOUT = 8000; // milliseconds
const VIEWS = new Map([["#now", createNowView], ["#review", createReviewView], ["#updates", createUpdatesView]]);
const main = document.getElementById("view"), navigation = document.querySelector(".top-bar nav");
const nameList = document.body.appendChild(h("datalist", { id: "class-names" }));
let view = null, status = null;

function showView() {
  if (!status) return;
  const hash = status.role === "learner" && VIEWS.has(location.hash) ? location.hash : "#now";
  for (const link of navigation.children) link.ariaCurrent = link.hash === hash ? "page" : null;
  view = VIEWS.get(hash)(status);
  setChildren(main, view.element);
  document.activeElement.blur();
}

function showSignIn() {
  if (main.querySelector(".sign-in")) return;
  const input = h("input", { type: "password", "aria-label": "Access token", placeholder: "Access token", required: true, pattern: "\\s*[!-~]+\\s*" });
  const message = h("p.error-text", { role: "alert" });
  const onsubmit = async (event) => {
    event.preventDefault();
    try {
      await sendRequest("session", { method: "POST", headers: { authorization: `Bearer ${input.value.trim()}` } });
      await refreshStatus();
    } catch (error) {
      message.textContent = error.status === 401 ? "That token is not right." : error.message;
    }
  };
  view = status = null;
  navigation.hidden = true;
  setChildren(main, h("form.card.sign-in", { onsubmit }, h("h1", null, "Sign in"), h("p.muted", null, "Ask whoever started this server for its access token."), input, h("button.primary", null, "Sign in"), message));
  input.focus();
}

function renderStatus() {
  setStatus(status);
  renderIfChanged(nameList, classNames, () => classNames.map((value) => h("option", { value })));
  document.body.style.setProperty("--aspect-ratio", Math.min(2, Math.max(0.6, status.image_size[1] / status.image_size[0])));
  navigation.hidden = status.role !== "learner";
  document.title = document.getElementById("model-name").textContent = status.name;
  document.getElementById("proposal-badge").hidden = !status.proposal;
  document.getElementById("attack-badge").hidden = !status.is_under_attack;
  document.getElementById("summary").textContent =
    `Version ${status.version} · ${formatCount(status.classes.length, "class")} · ${formatCount(status.label_count, "label")}`;
}

async function refreshView() {
  try {
    await view?.refresh(status);
  } catch (error) {
    if (error.status !== 0) showToast(`This view could not be refreshed: ${error.message}`, { isError: true });
  }
}

async function refreshStatus() {
  let isConnected = true;
  try {
    status = await sendRequest("status", {}, STATUS_TIMEOUT);
  } catch (error) {
    isConnected = error.status === 401;
    if (isConnected) showSignIn();
  }
  document.getElementById("connection").hidden = isConnected;
  main.classList.toggle("stale", !isConnected);
  if (!isConnected || !status) return;
  renderStatus();
  if (!view) showView();
  await refreshView();
}

addEventListener("hashchange", () => {
  showView();
  refreshView();
});
addEventListener("keydown", (event) => document.querySelector("dialog[open]") || view?.handleKey?.(event));
// After a click, Enter and Space must act as shortcuts, and not press that button again.
addEventListener("click", (event) => event.detail && event.target.closest("button")?.blur());

while (true) {
  if (!document.hidden) await refreshStatus();
  await new Promise((resolve) => setTimeout(resolve, POLL_INTERVAL));
}
