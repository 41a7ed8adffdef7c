"use strict";
const PAGE = 60;  // cards in view at a time
const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const findings = data.findings.map(([name, kind, count]) => ({ name, kind, count }));
const images = data.images.map(([name, label, url]) => ({ name, label, url }));
const photos = data.queries.map(readPhoto);
const hasPictures = photos.some(photo => photo.image.url);
const allHeading = byId("chosen").textContent;

let chosen = null;  // the finding that filters the photos
let matches = photos;  // the photos that pass the filter and the search
let first = 0;  // the first of those that is in view
let enlarged = 0;  // the one of those that the viewer shows

function readPhoto([imageIndex, findingIndices, figure, remark, neighbours, views, isWrong]) {
  const image = images[imageIndex];
  const own = findingIndices.map(index => findings[index]);
  return {
    image, figure, remark, isWrong,
    findings: own,
    answer: own.find(finding => finding.kind !== "mark"),
    words: [image.name, image.label ?? "", ...own.map(finding => finding.name)].join("\n").toLowerCase(),
    // Its own picture comes first, and then those that explain the answer.
    pictures: [
      { image, captions: ["photo"] },
      ...views.map(([index, caption]) => ({ image: images[index], captions: [caption] })),
      ...neighbours.map(([index, cosine]) => ({ image: images[index], captions: [images[index].label, cosine.toFixed(2)] })),
    ],
    hasViews: views.length > 0,
  };
}

// Strings are appended as text nodes, so that a name is never read as markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function shortened(text, length) {
  const letters = [...text];
  return letters.length > length ? [...letters.slice(0, length / 2), "…", ...letters.slice(1 - length / 2)].join("") : text;
}

// A long name wraps after a slash or an underscore, and not within a word.
const breakable = text => text.split(/(?<=[/_])/).flatMap(part => [part, element("wbr", {})]);
const number = count => count.toLocaleString("en");
const img = image => element("img", { src: image.url, alt: image.name });

// The cards

function description(photo, maxLength) {
  const { image, answer } = photo;
  const name = text => element("bdi", { title: text }, ...breakable(shortened(text, maxLength)));
  const marks = photo.findings.filter(finding => finding.kind === "mark" && finding.name !== "wrong");
  const lines = [
    element("p", { className: "answer" },
      element("b", { className: answer.kind }, name(answer.name)),
      ...marks.map(finding => element("mark", {}, finding.name)),
      element("span", { className: "figure" }, photo.figure)),
    element("p", { className: "quiet name", title: image.name }, element("bdi", { dir: "ltr" }, image.name)),
  ];
  if (photo.remark) lines.push(element("p", { className: "quiet remark" }, photo.remark));
  if (image.label !== null) {
    const [className, words] = photo.isWrong ? ["quiet truth wrong", "wrong; true class: "] : ["quiet truth", "true class: "];
    lines.push(element("p", { className }, words, name(image.label)));
  }
  return lines;
}

function figure({ image, captions }, onclick) {
  const picture = image.url
    ? element("button", { className: "picture", title: image.name, onclick }, img(image))
    : element("span", { className: "picture", title: image.name }, "no picture");
  return element("figure", {}, picture, ...captions.map(text => element("figcaption", { title: text }, text)));
}

function listed({ image, captions: [label, similarity] }) {
  return element("p", { className: "quiet listed", title: image.name }, element("bdi", {}, label), similarity);
}

function card(photo, index) {
  const enlargeable = (picture, choice) => figure(picture, () => enlarge(index, choice));
  const [own, ...others] = photo.pictures;
  const made = element("article", {}, ...description(photo, 36));
  if (byId("cards").classList.contains("maps")) {
    made.append(element("div", { className: "strip" }, ...photo.pictures.map(enlargeable)));
  } else {
    if (hasPictures) made.prepend(enlargeable({ ...own, captions: [] }, 0));
    if (others.some(picture => picture.image.url)) {
      made.append(element("div", { className: "strip" }, ...others.map((picture, at) => enlargeable(picture, at + 1))));
    } else {
      made.append(...others.map(listed));
    }
  }
  // Tab stops once on a card. The viewer leads to its other pictures.
  for (const button of [...made.querySelectorAll("button")].slice(1)) button.tabIndex = -1;
  return made;
}

function showFrom(start) {
  first = start;
  const inView = matches.slice(first, first + PAGE);
  byId("cards").replaceChildren(...inView.map((photo, offset) => card(photo, first + offset)));
  byId("position").textContent = position(inView.length);
  byId("pages").hidden = matches.length <= PAGE;
  enableButtons(byId("back"), first > 0, byId("next"), first + PAGE < matches.length);
}

function position(inView) {
  if (!inView) return "Nothing matches.";
  const range = `${number(first + 1)}–${number(first + inView)} of ${number(matches.length)}`;
  const count = chosen?.count ?? data.total;
  return count > matches.length && !byId("search").value ? `${range} (${number(count)} in all)` : range;
}

// A button that is disabled while it has the focus would leave the keyboard with nowhere to go on from.
function enableButtons(back, canGoBack, forward, canGoForward) {
  const focused = document.activeElement;
  back.disabled = !canGoBack;
  forward.disabled = !canGoForward;
  if (focused === back && !canGoBack) forward.focus();
  if (focused === forward && !canGoForward) back.focus();
}

function turnTo(start) {
  showFrom(start);
  byId("photos").scrollIntoView();
}

// The filters

const filters = [...document.querySelectorAll(".filter")];
const findingOf = filter => findings[filter.dataset.finding] ?? null;

function applyFilters() {
  const words = byId("search").value.trim().toLowerCase();
  matches = photos.filter(photo => (!chosen || photo.findings.includes(chosen)) && photo.words.includes(words));
  for (const filter of filters) filter.setAttribute("aria-pressed", findingOf(filter) === chosen);
  byId("chosen").textContent = chosen ? shortened(chosen.name, 80) : allHeading;
  showFrom(0);
}

for (const filter of filters) {
  filter.onclick = () => {
    chosen = findingOf(filter) === chosen ? null : findingOf(filter);
    byId("search").value = "";  // so that a count always leads to its photos
    applyFilters();
    if (byId("cards").getBoundingClientRect().top > innerHeight - 100) byId("photos").scrollIntoView();
  };
}
byId("search").oninput = applyFilters;
byId("back").onclick = () => turnTo(first - PAGE);
byId("next").onclick = () => turnTo(first + PAGE);

// The viewer

const viewer = byId("viewer");
let choiceShown = 0;

function enlarge(index, choice) {
  if (!matches[index]) return;
  enlarged = index;
  const photo = matches[index];
  const hadFocus = byId("choices").contains(document.activeElement);
  byId("about").replaceChildren(...description(photo, 400));
  byId("place").textContent = `${number(index + 1)} of ${number(matches.length)}`;
  byId("choices").replaceChildren(...photo.pictures.map((picture, at) => figure(picture, () => choose(at))));
  byId("choices").hidden = !photo.pictures.slice(1).some(picture => picture.image.url);
  enableButtons(byId("earlier"), index > 0, byId("later"), index + 1 < matches.length);
  choose(photo.pictures[choice]?.image.url ? choice : 0);
  if (!viewer.open) {
    viewer.showModal();
    byId("close").focus();
  }
  if (hadFocus) (byId("choices").querySelector("[aria-pressed=true]") ?? byId("close")).focus();
}

function choose(choice) {
  choiceShown = choice;
  const { image, captions } = matches[enlarged].pictures[choice];
  byId("large").replaceChildren(image.url ? img(image) : "no picture");
  byId("caption").textContent = `${captions[0]} · ${image.name}`;
  [...byId("choices").children].forEach((each, at) => each.querySelector("button")?.setAttribute("aria-pressed", at === choice));
}

// From one heat map the next photo's follows, but from an example the next photo itself.
const step = by => enlarge(enlarged + by, matches[enlarged].hasViews ? choiceShown : 0);

byId("earlier").onclick = () => step(-1);
byId("later").onclick = () => step(1);
byId("close").onclick = () => viewer.close();
viewer.onclick = event => {
  const { left, right, top, bottom } = viewer.getBoundingClientRect();
  const isOutside = event.clientX < left || event.clientX > right || event.clientY < top || event.clientY > bottom;
  if (event.target === viewer && isOutside) viewer.close();
};
document.onkeydown = event => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (!viewer.open || !by || event.altKey || event.ctrlKey || event.metaKey) return;
  event.preventDefault();
  step(by);
};
viewer.onclose = () => {  // the page goes on from the photo that was seen last
  const start = enlarged - enlarged % PAGE;
  if (start !== first) showFrom(start);
  byId("cards").children[enlarged - first]?.querySelector("button")?.focus();
};

byId("enlarges").hidden = !images.some(image => image.url);
applyFilters();
