// The frame around the photos, and the loop that follows the server.

import { acceptPage, isOutOfDate, list, next, previous, save, toAccept, travel, turn } from "./actions.js";
import { listen } from "./keys.js";
import { later, request, send } from "./server.js";
import { $, counted, draw, number, onDraw, percent, state } from "./state.js";

// Milliseconds between two looks at the server: while it is working or is down, and otherwise.
const BUSY_POLL = 700;
const IDLE_POLL = 3000;
const FIRST_HINT = "To begin, press C, type the class of the selected photo, and press Enter.";
const STALE_HINT = "The labels have changed elsewhere. Click this view's name to list it anew.";
const WORDS = {
  suggested: {
    hint: "The photos that would teach the most. Label them, then press Next.",
    early: "Photos at random, until more are embedded.",
    empty: "Every photo has a label.",
  },
  unsure: { hint: "The least sure guesses come first.", empty: "Every embedded photo has a label." },
  class: {
    hint: "Surest first. Untick or correct the wrong ones, then accept.",
    empty: "No unlabelled photo is predicted as this class.",
  },
  unknown: {
    hint: "Far from every class: perhaps of a new one.",
    early: "The farthest from every class come first. With about 20 labels, only the unusual ones stay.",
    empty: "No photo is unusually far from the classes.",
  },
  suspects: {
    hint: "The other labels speak for another class. Many of these are only hard.",
    empty: "No label disagrees with the others.",
  },
  labelled: { hint: "The newest come first.", empty: "No photo has a label yet." },
};

const isEmbedding = ({ photos, embedded, unreadable }) => embedded + unreadable < photos;

function drawHeader({ photos, embedded, unreadable, labelled, faults, can_fit: canPredict, multi_label: isMulti, undo, redo }) {
  $("#count").textContent = `${number(labelled)} of ${number(photos)} photos labelled` + (unreadable ? `; ${number(unreadable)} unreadable` : "");
  $("#count").title = faults.join("\n");
  $("#embedding").hidden = !isEmbedding(state.overview);
  Object.assign($("#progress"), { max: photos, value: embedded + unreadable });
  $("#embedded").textContent = `embedded ${number(embedded)} of ${number(photos)}`;
  Object.assign($("#undo"), { disabled: !undo, title: undo ? `Undo ${undo.description}` : "" });
  Object.assign($("#redo"), { disabled: !redo, title: redo ? `Redo ${redo.description}` : "" });
  for (const element of document.querySelectorAll("[data-labels]")) element.hidden = (element.dataset.labels === "several") !== isMulti;
  document.body.classList.toggle("several-labels", isMulti);
  $("#save-classifier").disabled = !canPredict;
  $("#save-predictions").disabled = !canPredict || isEmbedding(state.overview);
}

function drawEstimate({ estimate, file, multi_label: isMulti }) {
  $("#file").textContent = `Each label is saved in ${file}`;
  $("#accuracy").textContent = estimate ? percent(estimate.accuracy) : "–";
  $("#interval").textContent = estimate ? `likely ${percent(estimate.low)} to ${percent(estimate.high)}` : "";
  const accepted = estimate?.accepted ? ` Accepted guesses (${number(estimate.accepted)}) do not count.` : "";
  if (!estimate) $("#basis").textContent = isMulti ? "Needs two photos with a label, and two without it." : "Needs two classes, and two photos of one of them.";
  else if (isMulti) $("#basis").textContent = `The share of ${counted(estimate.tested, "photo")} whose labels the others all predict. The saved classifier looks closer, and is usually better.${accepted}`;
  else $("#basis").textContent = `From ${counted(estimate.tested, "label")} of yours, each predicted by the others. Other photos may score higher or lower.${accepted}`;
}

function hint() {
  const { cards, ranked } = state.page;
  if (!cards.length) return "";
  if (!state.overview.classes.length) return FIRST_HINT;
  if (state.isStale && state.view !== "suggested") return STALE_HINT;
  return WORDS[state.view][ranked ? "hint" : "early"];
}

function drawFilter({ classes }) {
  const which = $("#which");
  const countOf = (own) => (state.view === "class" ? (state.predicted[own.id] ?? 0) : own.labelled);
  const options = classes.map((own) => [`${own.name} (${number(countOf(own))})`, own.id]);
  if (state.view === "labelled") options.unshift(["All classes", ""]);
  which.hidden = !["class", "labelled"].includes(state.view) || !classes.length;
  // Only a change is drawn, since it would disturb a list that is open.
  const drawn = state.turning ? "" : JSON.stringify([options, state.ofClass]);
  const hasChanged = drawn && drawn !== which.dataset.drawn;
  which.dataset.drawn = drawn;
  if (!hasChanged) return;
  which.replaceChildren(...options.map(([text, id]) => new Option(text, id)));
  which.value = state.ofClass ?? "";
}

function drawTools() {
  const { view, page: { cards, start, total, ranked } } = state;
  for (const tab of $("#views").children) tab.setAttribute("aria-current", tab.dataset.view === view);
  $("#hint").textContent = hint();
  $("#working").hidden = !state.turning;
  $("#empty").hidden = cards.length > 0;
  $("#empty").textContent = ranked || view === "suggested" ? WORDS[view].empty : "Label a few photos of two classes first.";
  const count = toAccept().length;
  const textContent = state.selected.size > 1 ? `Accept the ${count} selected` : `Accept these ${count}`;
  Object.assign($("#accept"), { hidden: view !== "class", disabled: !count, textContent });
  $("#position").textContent = view !== "suggested" && total ? `${number(start + 1)}–${number(start + cards.length)} of ${number(total)}` : "";
  $("#previous").disabled = !state.earlier.length;
  $("#next").disabled = !cards.length;
  $("#next").classList.toggle("primary", view === "suggested" && cards.length > 0 && cards.every((card) => card.label !== null));
}

/** Follow the work in the background, and what another tab or program does to the labels. */
function look() {
  return later(async () => {
    try {
      if (!state.overview) state.overview = await request("overview");
      if (state.page.cards.length) await send();
      if (isOutOfDate()) await listInPassing();
    } catch (error) {
      state.fault = error.message;
    }
    draw();
  });
}

async function listInPassing() {
  const hasPhotos = state.page.cards.length > 0; // for which keys may be on their way
  state.turning += hasPhotos;
  await list().finally(() => (state.turning -= hasPhotos));
}

async function poll(lookedAt) {
  const isBusy = !state.overview || state.fault || isEmbedding(state.overview) || !state.overview.checked;
  const isDue = !document.hidden && (isBusy || Date.now() - lookedAt > IDLE_POLL);
  if (isDue) await look();
  setTimeout(poll, BUSY_POLL, isDue ? Date.now() : lookedAt);
}

onDraw(() => {
  if (!state.overview) return;
  drawHeader(state.overview);
  drawEstimate(state.overview);
  drawFilter(state.overview);
  drawTools();
});
for (const tab of $("#views").children) {
  const { view } = tab.dataset;
  tab.onclick = () => turn(() => list(view, view === state.view ? state.ofClass : null));
}
$("#which").onchange = ({ target: { value } }) => turn(() => list(state.view, value || null));
$("#accept").onclick = acceptPage;
$("#previous").onclick = previous;
$("#next").onclick = next;
$("#undo").onclick = () => travel("undo");
$("#redo").onclick = () => travel("redo");
$("#save-classifier").onclick = () => save("classifier");
$("#save-predictions").onclick = () => save("predictions");
addEventListener("beforeunload", (event) => state.waiting.length && event.preventDefault());

state.notice = sessionStorage.notice ?? "";
sessionStorage.removeItem("notice");
await look();
listen();
poll(Date.now());
