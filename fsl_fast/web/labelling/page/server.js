// Requests to fslfast. They go one at a time and in order, however fast the keys come.

import { say, unsavedSentence } from "./messages.js";
import { counted, draw, state } from "./state.js";

const PATIENCE = 20000; // milliseconds for an answer that should come at once
const NO_ANSWER = "fslfast does not answer. Run the same command again, and this page goes on.";

let queue = Promise.resolve();

export async function request(route, body, { mayBeSlow = false } = {}) {
  const options = { signal: mayBeSlow ? null : AbortSignal.timeout(PATIENCE) };
  if (body) {
    options.method = "POST";
    options.headers = { "content-type": "application/json" };
    options.body = JSON.stringify({ session: state.overview.session, ...body });
  }
  let response, text;
  try {
    response = await fetch(`api/${route}`, options);
    text = await response.text();
  } catch {
    throw Object.assign(new Error(NO_ANSWER), { isDown: true });
  }
  if (response.status === 409) setTimeout(reload); // after the caller has noted what was not saved
  const result = response.headers.get("content-type")?.includes("json") ? JSON.parse(text) : {};
  if (response.ok) return result;
  throw new Error(typeof result.detail === "string" ? result.detail : "That did not work. The terminal says why.");
}

function reload() {
  sessionStorage.notice = `fslfast was started again, on other photos. ${unsavedSentence()}`;
  state.waiting = [];
  location.reload();
}

/** Do the work after all that is queued. It must catch its own errors. */
export function later(work) {
  const done = queue.then(work);
  queue = done.catch(reportError);
  return done;
}

/** Send a command, and take in the answer. The cards keep their places, so that nothing moves under the pointer. */
export async function send(command = {}) {
  const shown = state.page.cards.map((card) => card.id);
  const answer = await request("command", { view: state.view, shown, ...command });
  for (const [place, card] of answer.cards.entries()) {
    const old = state.page.cards[place];
    const showsGuess = (own) => own.label === null && own.guess !== null;
    if (showsGuess(old) && showsGuess(card) && old.guess !== card.guess) state.guessChangedAt.set(card.id, performance.now());
  }
  state.page.cards = answer.cards;
  takeIn(answer);
}

/** Take in all of an answer but its cards. `before` is the overview from just before this page's own change. */
export function takeIn({ overview, before = overview, predicted, message, cards }) {
  if (before.undo?.id !== state.overview.undo?.id) tellOfChangeElsewhere(state.overview, before);
  if (message) {
    say(message);
    state.refusal = "";
  }
  state.overview = overview;
  state.predicted = predicted ?? state.predicted;
  state.fault = "";
  // A label whose answer was lost may have been saved all the same.
  for (const card of cards) if (state.unsaved.get(card.id)?.label === card.label) state.unsaved.delete(card.id);
}

function tellOfChangeElsewhere(old, fresh) {
  state.isStale = true;
  if (old.undo && old.undo.id === fresh.redo?.id) {
    say(`In another tab: undoing ${old.undo.description}.`);
  } else if (fresh.undo?.is_outside) {
    const what = `the labels of ${counted(fresh.undo.count, "photo")} in ${fresh.file}`;
    const counts = `${counted(old.labelled, "label")} became ${counted(fresh.labelled, "label")}`;
    state.notice = `Another program changed ${what}: ${counts}. Z undoes that, after any later steps.`;
  } else {
    say(fresh.undo ? `In another tab: ${fresh.undo.description}.` : "The labels were changed elsewhere.");
  }
}

export function fail(error) {
  // That the server is down ends by itself, with its next answer.
  state[error.isDown ? "fault" : "refusal"] = error.message;
  say("");
  draw();
}
