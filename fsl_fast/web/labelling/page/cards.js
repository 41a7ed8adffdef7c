// The photos of the page, and the one that is enlarged.

import { toggleLeftOut } from "./actions.js";
import { select } from "./selection.js";
import { request } from "./server.js";
import { $, draw, hasGuess, isAcceptable, labelOf, onDraw, paint, percent, pictureOf, state } from "./state.js";

const grid = $("#cards");
const large = $("#large");
let selectionBefore = null; // from before several photos were narrowed to the enlarged one
let showsHeat = false;
let heat = {};

function newCard(card, place) {
  const element = $("#card").content.firstElementChild.cloneNode(true);
  $("img", element).src = pictureOf(card.id, "small");
  element.onclick = (event) => {
    const isTick = event.target.matches(".tick");
    if (isTick && state.view === "class") {
      if (state.selected.size <= 1) select(place); // a class's key would next be meant for this photo
      return toggleLeftOut(state.page.cards[place]);
    }
    if (event.shiftKey) select(place, "range");
    else select(place, isTick || event.ctrlKey || event.metaKey ? "toggle" : "only");
    if (event.target.matches(".zoom")) enlarge();
  };
  element.ondblclick = (event) => event.target.matches(".tick") || enlarge();
  return element;
}

/** Return a card's tag, its kind, and the words beside it. */
function verdict(card) {
  const label = labelOf(card);
  if (label !== card.label) return [label ?? "no label", "waiting", "saving…"];
  if (label !== null) return [label, "given", [null, label].includes(card.guess) ? "" : `like ${card.guess}`];
  if (card.guess === null) return [card.unreadable ? "unreadable" : "no label", "", ""];
  if (card.unknown) return ["unknown", "unknown", `most like ${card.guess}`];
  if (hasGuess(card) && !isAcceptable(card)) return [card.guess, "guess left-out", "left out"];
  return [card.guess, "guess", percent(card.probability)];
}

function drawCard(element, card, name) {
  const [text, kind, remark] = verdict(card);
  const isUnsaved = state.unsaved.has(card.id) && kind !== "waiting";
  const tag = $(".tag", element);
  const sure = $(".sure", element);
  tag.textContent = tag.title = text;
  tag.className = `tag ${kind}`;
  paint(tag, text);
  sure.textContent = sure.title = isUnsaved ? "not saved" : remark;
  element.classList.toggle("unsaved", isUnsaved);
  $(".name", element).textContent = name;
  $(".name", element).title = card.path;

  const nearest = $(".nearest", element);
  while (nearest.children.length > card.nearest.length) nearest.lastChild.remove();
  card.nearest.forEach((other, rank) => {
    const figure = nearest.children[rank] ?? nearest.appendChild(document.createElement("figure"));
    if (!figure.children.length) figure.append(Object.assign(new Image(), { alt: "" }), document.createElement("figcaption"));
    setSource($("img", figure), pictureOf(other.id, "small"));
    $("figcaption", figure).textContent = other.label;
    paint(figure, other.label);
  });
}

function setSource(image, source) {
  if (image.getAttribute("src") !== source) image.src = source;
}

function drawGrid() {
  const { cards } = state.page;
  const photos = JSON.stringify([state.overview.run, cards.map((card) => card.id)]);
  if (grid.dataset.photos !== photos) {
    grid.dataset.photos = photos;
    grid.replaceChildren(...cards.map(newCard));
  }
  grid.dataset.view = state.view;
  grid.setAttribute("aria-busy", state.turning + state.waiting.length > 0);
  cards.forEach((card, place) => {
    const element = grid.children[place];
    const isSelected = state.selected.has(place);
    element.setAttribute("aria-selected", isSelected);
    drawCard(element, card, card.name);
    // Where a whole page is accepted at once, the tick says what will be.
    const accepts = state.view === "class";
    const tick = $(".tick", element);
    tick.hidden = accepts && !hasGuess(card);
    tick.title = accepts ? "Accept this guess with the page" : "Add to the selection";
    tick.setAttribute("aria-checked", accepts ? isAcceptable(card) : isSelected);
  });
}

function drawLarge() {
  const card = state.page.cards[state.cursor];
  if (!large.open) return;
  if (!card) return large.close();
  const key = JSON.stringify([card.id, card.label ?? card.guess]);
  const found = showsHeat && heat.key === key ? heat.found : null;
  setSource($("img", large), found?.map ?? pictureOf(card.id, "large"));
  drawCard(large, card, card.path);
  drawHeat(found);
  if (showsHeat && heat.key !== key && !heat.isWaiting) fetchHeat(key, card.id);
}

function heatNote(found) {
  if (!found) return "Matching patches…";
  if (found.fault) return found.fault;
  const meaning = `Yellow ${found.is_anomaly ? "is most unlike" : "speaks most for"} ${found.label}.`;
  return found.differs ? `The patches give another answer. ${meaning}` : meaning;
}

function drawHeat(found) {
  $("#heat").setAttribute("aria-pressed", showsHeat);
  $(".nearest", large).hidden = showsHeat;
  $("#patches").hidden = !showsHeat;
  $("#heat-note").textContent = heatNote(found);
  $("#matched").textContent = `its match in ${found?.label}`;
  $("#patches").querySelectorAll("figure").forEach((figure, index) => {
    figure.hidden = !found?.map;
    if (found?.map) setSource($("img", figure), index ? found.match : found.spot);
  });
}

/** One at a time, and beside the queue of labels, since it may take seconds. */
async function fetchHeat(key, photo) {
  heat = { isWaiting: true };
  const found = await request("heat", { photo }, { mayBeSlow: true }).catch((error) => ({ fault: error.message }));
  heat = { key, found };
  drawLarge();
}

export function toggleHeat() {
  showsHeat = !(showsHeat && large.open);
  if (!heat.isWaiting) heat = {};
  enlarge();
  draw();
}

const labelsNow = () => JSON.stringify(state.page.cards.map((card) => [card.id, labelOf(card)]));

export function enlarge() {
  if (!state.page.cards.length || large.open) return;
  selectionBefore = state.selected.size > 1 ? { places: [...state.selected], labels: labelsNow() } : null;
  large.showModal();
  large.focus();
  select(state.cursor);
}

/** Close the enlarged photo. The selection comes back, unless the user has labelled meanwhile. */
export function shrink({ restore = true } = {}) {
  if (!large.open) return;
  large.close();
  if (restore && selectionBefore?.labels === labelsNow()) select(state.cursor, selectionBefore.places);
}

onDraw(() => {
  if (!state.overview) return;
  drawGrid();
  drawLarge();
});
$("#heat").onclick = toggleHeat;
$("#close").onclick = () => shrink();
