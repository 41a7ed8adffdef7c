// Names of files and classes reach the page only through textContent and attributes, and so stay text.

const $ = (selector, root = document) => root.querySelector(selector);
const number = (count) => count.toLocaleString("en");
const percent = (share) => `${Math.round(100 * share)}%`;
const FIRST_HINT = "To begin, press C, type the class of the selected photo, and press Enter.";
const KEYS = "1234567890";
// For each view: its hint, its hint with too few labels, and what to say when it is empty.
const WORDS = {
  suggested: ["The photos that would teach the most. Label them, then press Next.", "Photos at random, until more are embedded.", "Every photo has a label."],
  unsure: ["The least sure guesses come first.", "", "Every embedded photo has a label."],
  class: ["The surest come first. Correct any that are wrong, then accept the rest.", "", "No unlabelled photo is predicted as this class."],
  unknown: ["Far from every class: perhaps of a new one.", "The farthest from every class come first. With 19 held-out labels, only the unusual ones stay.", "No photo is unusually far from the classes."],
  suspects: ["The other labels speak for another class. Many of these are only hard.", "", "No label disagrees with the others."],
  labelled: ["The newest come first.", "", "No photo has a label yet."],
};

let overview, page = { cards: [], start: 0, total: 0, size: 1 };
let view = "suggested", shownClass = null, cursor = 0, anchor = 0, selected = new Set(), selectionBefore;
let queue = Promise.resolve(), messageTimer, turning = 0, polledAt = 0, showsHeat = false, heat = {};
const unconfirmed = new Set(); // classes that have been typed, and whose keys work already

function say(text, isError = false) {
  const message = $("#message");
  message.textContent = text;
  message.className = isError ? "error" : "";
  message.showPopover();
  clearTimeout(messageTimer);
  messageTimer = setTimeout(() => message.hidePopover(), 10000);
}

async function request(route, body) {
  const options = body && { method: "POST", headers: { "content-type": "application/json" }, body: JSON.stringify({ session: overview.session, ...body }) };
  const response = await fetch(`api/${route}`, options).catch(() => {
    throw new Error("fslfast does not answer, so nothing new is saved. Run the same command again to go on.");
  });
  if (response.status === 409) {
    sessionStorage.notice = `fslfast was started again${body.action ? ", and your last step was not saved" : ""}.`;
    location.reload();
  }
  const result = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(typeof result.detail === "string" ? result.detail : "That did not work. The terminal says why.");
  return result;
}

// One at a time and in order, however fast the keys come.
function later(work) {
  return (queue = queue.then(work).catch((error) => say(error.message, true)));
}

// The cards keep their places, so that nothing moves under the pointer.
async function change(command = {}) {
  const result = await request("command", { ...command, shown: page.cards.map((card) => card.id) });
  take(result.overview);
  page.cards = result.cards;
  draw();
}

function take(fresh) {
  if (fresh.changed_outside && fresh.revision > overview.revision && !overview.changed_outside)
    say(`Another program changed ${fresh.file}: ${number(overview.labelled)} labels became ${number(fresh.labelled)}. Z undoes that.`, true);
  overview = fresh;
}

// Until the new photos are there, a key would label one of the old.
function turn(work) {
  turning++;
  later(work).then(() => turning--);
}

async function load(start = 0, command = {}) {
  const names = overview.classes.map((own) => own.name);
  if (!names.includes(shownClass)) shownClass = view === "class" ? (names[0] ?? null) : null;
  page = await request("command", { ...command, view, label: shownClass, start });
  take(page.overview);
  $("#cards").replaceChildren(...page.cards.map(newCard));
  $("#cards").scrollTop = 0;
  select(0);
  draw();
}

function picture(id, size) {
  return `photos/${overview.session}/${size}/${id}`;
}

function paint(element, name) {
  const index = overview.classes.findIndex((own) => own.name === name);
  element.style.setProperty("--hue", (215 + 137.5 * index) % 360);
}

function newCard(card, index) {
  const element = $("#card").content.firstElementChild.cloneNode(true);
  $("img", element).src = picture(card.id, "small");
  element.onclick = (event) => {
    const adds = event.ctrlKey || event.metaKey || event.target.matches(".tick");
    select(index, event.shiftKey ? "range" : adds ? "toggle" : "only");
    $("#cards").focus({ preventScroll: true });
    if (event.target.matches(".zoom")) enlarge();
  };
  element.ondblclick = (event) => event.target.matches(".tick") || enlarge();
  return element;
}

function drawCard(element, card, name) {
  const tag = $(".tag", element), sure = $(".sure", element), isGiven = card.label !== null;
  tag.textContent = tag.title = card.label ?? card.guess ?? (card.unreadable ? "unreadable" : "no label");
  tag.className = `tag ${isGiven ? "given" : card.guess !== null ? "guess" : ""}`;
  paint(tag, card.label ?? card.guess);
  const doubt = card.guess === card.label ? "" : `like ${card.guess}`;
  sure.textContent = sure.title = card.guess === null ? "" : isGiven ? doubt : percent(card.probability);
  $(".name", element).textContent = name;
  $(".name", element).title = card.path;
  const nearest = $(".nearest", element);
  while (nearest.children.length > card.nearest.length) nearest.lastChild.remove();
  card.nearest.forEach((other, rank) => {
    const figure = nearest.children[rank] ?? nearest.appendChild(document.createElement("figure"));
    if (!figure.children.length) figure.append(new Image(), document.createElement("figcaption"));
    const [image, caption] = figure.children, source = picture(other.id, "small");
    if (image.getAttribute("src") !== source) image.src = source;
    image.alt = "";
    caption.textContent = other.label;
    paint(figure, other.label);
  });
}

function draw() {
  drawOverview();
  drawClasses();
  drawTools();
  page.cards.forEach((card, index) => drawCard($("#cards").children[index], card, card.name));
  drawLarge();
}

function drawOverview() {
  const { photos, embedded, unreadable, labelled, estimate, undo } = overview;
  $("#count").textContent = `${number(labelled)} of ${number(photos)} photos labelled` + (unreadable ? `; ${number(unreadable)} unreadable` : "");
  $("#count").title = overview.faults.join("\n");
  $("#embedding").hidden = embedded + unreadable === photos;
  Object.assign($("#progress"), { max: photos, value: embedded + unreadable });
  $("#embedded").textContent = `embedded ${number(embedded)} of ${number(photos)}`;
  Object.assign($("#undo"), { disabled: !undo, title: undo ? `Undo ${undo}` : "" });
  const canPredict = overview.classes.filter((own) => own.labelled).length > 1;
  $("#save-classifier").disabled = !canPredict;
  $("#save-predictions").disabled = !canPredict || !$("#embedding").hidden;
  $("#file").textContent = `Each label is saved at once, in ${overview.file}`;
  $("#accuracy").textContent = estimate ? percent(estimate.accuracy) : "–";
  $("#interval").textContent = estimate ? `likely ${percent(estimate.low)} to ${percent(estimate.high)}` : "";
  const left = estimate?.accepted ? ` ${number(estimate.accepted)} accepted guesses do not count.` : "";
  $("#basis").textContent = estimate
    ? `Rests on ${number(estimate.tested)} of your labels, each predicted from the others. They are no random sample, so other photos may score higher or lower.${left}`
    : "Needs two classes, and two photos of one of them.";
  if (overview.failure) say(overview.failure, true);
}

function drawClasses() {
  const list = $("#classes"), names = overview.classes.map((own) => own.name);
  // Made anew only when they change, or a click that spans an update would be lost.
  if (list.dataset.names !== JSON.stringify(names)) {
    list.dataset.names = JSON.stringify(names);
    list.replaceChildren(...names.map(newClass));
    $("#class-names").replaceChildren(...names.map((name) => new Option(name, name)));
  }
  overview.classes.forEach((own, index) => ($(".quiet", list.children[index]).textContent = number(own.labelled)));
}

function newClass(name, index) {
  const item = $("#class").content.firstElementChild.cloneNode(true);
  $("kbd", item).textContent = KEYS[index] ?? "";
  $(".name", item).textContent = name;
  paint(item, name);
  Object.assign($(".give", item), { title: `Label the selected photos: ${name}`, onclick: () => label(name) });
  $(".edit", item).onclick = () => edit(name);
  return item;
}

function drawTools() {
  const [hint, early, empty] = WORDS[view], { cards, start, total, ranked } = page, which = $("#which");
  for (const tab of $("#views").children) tab.setAttribute("aria-current", tab.dataset.view === view);
  $("#hint").textContent = !cards.length ? "" : !overview.classes.length ? FIRST_HINT : ranked ? hint : early;
  $("#empty").hidden = cards.length > 0;
  $("#empty").textContent = ranked || view === "suggested" ? empty : "Label a few photos of two classes first.";
  which.hidden = !["class", "labelled"].includes(view) || !overview.classes.length;
  if (document.activeElement !== which) {
    const options = overview.classes.map((own) => new Option(`${own.name} (${number(view === "class" ? own.predicted : own.labelled)})`, own.name));
    which.replaceChildren(...(view === "labelled" ? [new Option("All classes", "")] : []), ...options);
    which.value = shownClass ?? "";
  }
  const open = toAccept().length;
  Object.assign($("#accept"), { hidden: view !== "class", disabled: !open, textContent: `Accept these ${open}` });
  $("#position").textContent = view !== "suggested" && total ? `${number(start + 1)}–${number(start + cards.length)} of ${number(total)}` : "";
  Object.assign($("#previous"), { hidden: view === "suggested", disabled: !start });
  $("#next").disabled = !cards.length || (view !== "suggested" && !start && cards.length === total && cards.every(belongs));
  $("#next").className = view === "suggested" && cards.length && cards.every((card) => card.label !== null) ? "primary" : "";
}

function drawLarge() {
  const dialog = $("#large"), card = page.cards[cursor];
  if (!dialog.open) return;
  if (!card) return dialog.close();
  const key = JSON.stringify([card.id, card.label ?? card.guess]), found = showsHeat && heat.key === key ? heat.found : null;
  const source = found?.map ?? picture(card.id, "large");
  if ($("img", dialog).getAttribute("src") !== source) $("img", dialog).src = source;
  drawCard(dialog, card, card.path);
  drawHeat(found);
  if (showsHeat && heat.key !== key && !heat.isWaiting) fetchHeat(key, card.id);
}

function drawHeat(found) {
  $("#heat").setAttribute("aria-pressed", showsHeat);
  $("#large .nearest").hidden = showsHeat;
  $("#patches").hidden = !showsHeat;
  $("#heat-note").textContent = !found ? "Matching patches…" : found.fault ?? `${found.differs ? "The patches give another answer. " : ""}Yellow ${found.is_anomaly ? "is most unlike" : "speaks most for"} ${found.label}.`;
  $("#matched").textContent = `its match in ${found?.label}`;
  $("#patches").querySelectorAll("figure").forEach((figure, index) => {
    figure.hidden = !found?.map;
    if (found?.map) $("img", figure).src = index ? found.match : found.spot;
  });
}

// One at a time, and beside the queue of labels, since it may take seconds.
async function fetchHeat(key, photo) {
  heat = { isWaiting: true };
  heat = { key, found: await request("heat", { photo }).catch((error) => ({ fault: error.message })) };
  drawLarge();
}

function toggleHeat() {
  showsHeat = !(showsHeat && $("#large").open);
  if (!heat.isWaiting) heat = {};
  enlarge();
  drawLarge();
}

function enlarge() {
  if (!page.cards.length || $("#large").open) return;
  if (selected.size > 1) selectionBefore = { selected, labels: JSON.stringify(page.cards.map((card) => card.label)) };
  select(cursor);
  $("#large").showModal();
  $("#large button").blur();
  drawLarge();
}

function select(index, how = "only") {
  cursor = Math.max(0, Math.min(index, page.cards.length - 1));
  if (how instanceof Set) selected = how;
  else if (how === "toggle") selected.has(cursor) ? selected.delete(cursor) : selected.add(cursor);
  else if (how === "only") selected = new Set(index < page.cards.length ? [cursor] : []);
  else selected = new Set([...page.cards.keys()].filter((x) => how === "all" || (x - anchor) * (x - cursor) <= 0));
  if (how !== "range") anchor = cursor;
  [...$("#cards").children].forEach((element, own) => element.setAttribute("aria-selected", selected.has(own)));
  $("#cards").children[cursor]?.scrollIntoView({ block: "nearest" });
  drawLarge();
}

// Takes the selected cards, and moves on. After the last one nothing is selected, so that a further key does no harm.
function takeSelection() {
  if (turning) return [];
  const cards = [...selected].map((index) => page.cards[index]), last = Math.max(0, ...selected);
  const next = page.cards.findIndex((card, index) => index > last && (card.label === null || page.cards[last].label !== null));
  if (cards.length) select(next < 0 ? page.cards.length : next);
  $("#cards").focus({ preventScroll: true });
  return cards;
}

function label(name) {
  const photos = takeSelection().map((card) => card.id);
  if (!photos.length) return say("Select some photos first, or press N for the next ones.");
  unconfirmed.add(name);
  later(() => change({ action: "label", photos, names: [name] }).finally(() => unconfirmed.delete(name)));
}

function toAccept() {
  return page.cards.filter((card) => card.label === null && card.guess === shownClass);
}

// The guesses are those that the user saw, whatever the head has learnt since.
function acceptance(cards) {
  return { action: "accept", photos: cards.map((card) => card.id), names: cards.map((card) => card.guess) };
}

// Whether the view would still list it.
function belongs(card) {
  if (view === "labelled") return card.label !== null && [null, card.label].includes(shownClass);
  if (view === "suspects") return card.label !== null && ![null, card.label].includes(card.guess);
  return card.label === null && (view !== "class" || card.guess === shownClass);
}

function next() {
  turn(() => {
    const left = page.cards.filter(belongs).map((card) => card.id);
    if (view === "suggested") return load(0, { action: "pass", photos: left });
    return load(page.start + left.length);
  });
}

function edit(old) {
  const input = $("#new-name"), send = (action, ...names) => later(async () => {
    await change({ action, names });
    if (shownClass === old) (shownClass = names[1]?.trim() ?? null), await load();
  });
  input.value = old;
  input.oninput = () => {
    const name = input.value.trim(), merges = name !== old && overview.classes.some((own) => own.name === name);
    $("#rename").textContent = merges ? "Merge" : "Rename";
    $("#merge-note").textContent = merges ? `The photos of ${old} will join ${name}.` : "To merge it into another class, give that one's name.";
  };
  input.oninput();
  $("#editor form").onsubmit = () => void send("rename", old, input.value);
  $("#delete").onclick = () => ($("#editor").close(), send("delete", old));
  $("#editor").showModal();
  input.select();
}

function save(what) {
  later(async () => {
    const { path } = await request("save", { what });
    say(what === "classifier" ? `Saved the classifier as ${path}\nUse it with: fslfast predict --classifier, or fslfast serve` : `Saved the predictions as ${path}`);
  });
}

function typedClass(use) {
  const input = $("#class-name"), name = input.value.trim();
  if (!name) return input.focus();
  input.value = "";
  use(name);
}

function onKey(event) {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key, isCommand = event.ctrlKey || event.metaKey;
  if (event.target.matches("input, select") && key === "Escape" && !$("#editor").open) return $("#cards").focus();
  if ($("#editor").open || event.target.matches("input, select") || event.altKey || (isCommand && !["a", "z"].includes(key))) return;
  if (event.target.matches("button, summary") && [" ", "Enter"].includes(key)) return;
  const columns = getComputedStyle($("#cards")).gridTemplateColumns.split(" ").length;
  const move = (step) => () => select(Math.min(cursor + step, page.cards.length - 1), event.shiftKey ? "range" : "only");
  const clear = () => {
    const photos = [...selected].map((index) => page.cards[index].id);
    later(() => change({ action: "clear", photos }));
  };
  const digit = KEYS.indexOf(event.code.match(/^Digit(\d)$/)?.[1] ?? key), own = [...new Set([...overview.classes.map((x) => x.name), ...unconfirmed])][digit];
  const action = own ? () => label(own) : {
    ArrowLeft: move(-1), ArrowRight: move(1), ArrowUp: move(-columns), ArrowDown: move(columns),
    Backspace: clear, Delete: clear,
    Enter: () => {
      const command = acceptance(takeSelection().filter((card) => card.label === null && card.guess !== null));
      later(() => change(command));
    },
    " ": () => ($("#large").open ? $("#large").close() : enlarge()),
    a: () => $("#large").open || select(cursor, "all"),
    c: () => ($("#large").close(), $("#class-name").focus()),
    h: toggleHeat,
    n: next,
    z: () => $("#undo").click(),
  }[key];
  if (!action) return;
  event.preventDefault();
  if (!event.repeat || key.startsWith("Arrow")) action();
}

// Follows the work in the background, and what another page or program does to the labels.
async function poll() {
  const isBusy = overview.embedded + overview.unreadable < overview.photos || !overview.checked;
  if (!document.hidden && (isBusy || Date.now() - polledAt > 3000)) {
    polledAt = Date.now();
    await later(() => (page.cards.length ? change() : load()));
  }
  setTimeout(poll, 700);
}

$("#class-form").onsubmit = (event) => {
  event.preventDefault();
  typedClass((name) => (selected.size ? label(name) : later(() => change({ action: "add", names: [name] }))));
};
$("#add-class").onclick = () => typedClass((name) => later(() => change({ action: "add", names: [name] })));
$("#views").onclick = (event) => {
  if (!event.target.dataset.view) return;
  $("#cards").focus();
  turn(() => (([view, shownClass] = [event.target.dataset.view, null]), load()));
};
$("#which").onchange = (event) => {
  const name = event.target.value || null;
  $("#cards").focus();
  turn(() => ((shownClass = name), load()));
};
$("#accept").onclick = (event) => {
  const command = acceptance(toAccept());
  if (event.detail < 2) turn(() => load(page.start, command)); // a double click would accept unseen photos
};
$("#previous").onclick = () => turn(() => load(Math.max(page.start - page.size, 0)));
$("#next").onclick = () => (next(), $("#cards").focus());
$("#undo").onclick = () => later(async () => {
  const undone = overview.undo, before = page.cards.map((card) => card.label);
  await change({ action: "undo", revision: overview.revision });
  const first = page.cards.findIndex((card, index) => card.label !== before[index]);
  if (first >= 0) select(first);
  if (undone) say(`Undid ${undone}.`);
});
$("#save-classifier").onclick = () => save("classifier");
$("#save-predictions").onclick = () => save("predictions");
$("#heat").onclick = () => (toggleHeat(), $("#heat").blur());
$("#close").onclick = () => $("#large").close();
$("#large").onclose = () => {
  if (document.activeElement === $("#class-name")) return void (selectionBefore = null);
  if (selectionBefore?.labels === JSON.stringify(page.cards.map((card) => card.label))) select(cursor, selectionBefore.selected);
  selectionBefore = null;
  $("#cards").focus();
};
$("#cancel").onclick = () => $("#editor").close();

await later(async () => {
  overview = await request("overview");
  await load();
  $("#cards").focus();
  addEventListener("keydown", onKey);
  if (sessionStorage.notice) say(sessionStorage.notice, true);
  sessionStorage.notice = "";
  poll();
});
