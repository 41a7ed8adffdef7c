// Which photos the next key is for.

import { $, draw, labelOf, state } from "./state.js";

let anchor = 0; // where a range begins

/** Move the cursor. `how` is "only", "toggle", "range", "all", or the places to select. */
export function select(place, how = "only") {
  const places = [...state.page.cards.keys()];
  const cursor = Math.max(0, Math.min(place, places.length - 1));
  if (Array.isArray(how)) state.selected = new Set(how);
  else if (how === "all") state.selected = new Set(places);
  else if (how === "range") state.selected = new Set(places.slice(Math.min(anchor, cursor), Math.max(anchor, cursor) + 1));
  else if (how === "only") state.selected = new Set(place < places.length ? places.slice(cursor, cursor + 1) : []);
  else if (!state.selected.delete(cursor)) state.selected.add(cursor);
  state.cursor = cursor;
  if (how !== "range") anchor = cursor;
  draw();
  $("#cards").children[cursor]?.scrollIntoView({ block: "nearest" });
}

export function selectedCards() {
  return state.page.cards.filter((_, place) => state.selected.has(place));
}

/** Go to the next photo that needs a label. After the last, nothing is selected, so that a further key does no harm. */
export function moveOn() {
  const { cards } = state.page;
  const last = Math.max(...state.selected);
  const isRevising = labelOf(cards[last]) !== null;
  const next = cards.findIndex((card, place) => place > last && (isRevising || labelOf(card) === null));
  select(next < 0 ? cards.length : next);
}

/** Select those of these photos that are on the page. */
export function selectPhotos(photos) {
  const places = [...state.page.cards.keys()].filter((place) => photos.includes(state.page.cards[place].id));
  if (places.length) select(places[0], places);
}
