// What each action did, and what went wrong. The second stays until it is mended or dismissed.

import { $, draw, onDraw, state } from "./state.js";

const MAX_NAMED = 20; // photos

export function say(text) {
  for (const line of document.querySelectorAll(".message")) line.textContent = line.title = text;
}

/** Add a sentence to what has been said. */
export function sayToo(text) {
  say(`${$(".message").textContent.replace(text, "").trim()} ${text}`.trim());
}

export function unsavedSentence() {
  const all = [...state.unsaved.values()].map(({ name, label }) => `${name} (${label ?? "to be cleared"})`);
  const more = all.length > MAX_NAMED ? `, and ${all.length - MAX_NAMED} more` : "";
  return all.length ? `Not saved: ${all.slice(0, MAX_NAMED).join(", ")}${more}.` : "";
}

onDraw(() => {
  const lines = new Set([unsavedSentence(), state.notice, state.refusal, state.fault, state.overview?.failure]);
  const text = [...lines].filter(Boolean).join("\n");
  const box = $("#problem");
  if ($("p", box).textContent !== text) $("p", box).textContent = text;
  $("button", box).hidden = !state.notice && !state.refusal && !state.unsaved.size;
  // It is shown anew, which puts it above a dialog that has opened since.
  if ($("dialog[open]")) box.togglePopover(false);
  box.togglePopover(text !== "");
});

$("#problem button").onclick = () => {
  state.notice = state.refusal = "";
  state.unsaved.clear();
  draw();
};
