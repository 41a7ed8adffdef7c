"""What the page shows of a session, as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from fsl_fast.inference.suggestions import Doubt, suggest
from fsl_fast.web.labelling.labels import OUTSIDE
from fsl_fast.web.labelling.session import Session
from fsl_kernels import ops

View: TypeAlias = Literal["suggested", "unsure", "class", "unknown", "suspects", "labelled"]
PAGE, NEIGHBOURS = 20, 3
MIN_EMBEDDED = 3 * PAGE  # before there is a choice to make


def overview(session: Session) -> dict[str, Any]:
    collection, labels, guesses = session.collection, session.by_photo(), session.guesses()
    counts, predicted = Counter(labels.values()), {}
    if guesses:
        best = guesses.best[_is_open(session, len(guesses.best))]
        predicted = dict(zip(guesses.classes, best.bincount(minlength=len(guesses.classes)).tolist(), strict=True))
    accepted = {photo for path in session.labels.state.accepted if (photo := session.photo_at(path)) is not None}
    return {
        "session": session.id,
        "photos": len(collection.files),
        "embedded": collection.count,
        "unreadable": len(collection.faults),
        "faults": list(collection.faults.values())[:PAGE],
        "labelled": len(labels),
        "classes": [
            {"name": name, "labelled": counts[name], "predicted": predicted.get(name, 0)}
            for name in session.labels.state.classes
        ],
        "estimate": session.check.estimate(accepted) if session.check and guesses else None,
        "checked": session.is_checked,
        "undo": session.labels.last_change,
        "revision": session.labels.revision,
        "changed_outside": session.labels.last_change == OUTSIDE,
        "file": str(session.labels.path),
        "failure": session.failure,
    }


def page(session: Session, view: View, label: str | None, start: int) -> dict[str, Any]:
    """`ranked` is false where there are too few labels to tell what belongs in the view."""
    photos, is_ranked = _suggested(session) if view == "suggested" else _listed(session, view, label)
    start = max(0, min(start, (len(photos) - 1) // PAGE * PAGE))
    shown = cards(session, photos[start : start + PAGE])
    return {"cards": shown, "start": start, "total": len(photos), "size": PAGE, "ranked": is_ranked}


def cards(session: Session, photos: Sequence[int]) -> list[dict[str, Any]]:
    """A labelled photo's `guess` is that of a head which has not seen it."""
    collection, labels, guesses, check = session.collection, session.by_photo(), session.guesses(), session.check
    neighbours, found = _neighbours(session, photos), []
    for photo in photos:
        row, guess = collection.places[photo], None
        if photo in labels:
            if check and check.labels.get(photo) == labels[photo] and photo in check.margins:
                guess = check.margins[photo][1:]
        elif guesses and 0 <= row < len(guesses.best):
            guess = guesses.classes[int(guesses.best[row])], float(guesses.confidence[row])
        guess = guess if guess and guess[0] in session.labels.state.classes else None
        path = collection.files[photo].path
        found.append(
            {"id": photo, "path": path, "name": PurePath(path).name, "label": labels.get(photo)}
            | {"unreadable": photo in collection.faults}
            | {"guess": guess and guess[0], "probability": guess and guess[1]}
            | {"nearest": [{"id": other, "label": labels[other]} for other in neighbours.get(photo, [])]}
        )
    return found


def _suggested(session: Session) -> tuple[list[int], bool]:
    collection, labels, guesses = session.collection, session.by_photo(), session.guesses()
    unlabelled = [photo for photo in collection.order if photo not in labels and photo not in collection.faults]
    if session.passed.issuperset(unlabelled):
        session.passed.clear()
    embedded = guesses.queries if guesses else collection.embedded()
    is_open = _is_open(session, len(embedded), session.passed)
    if int(is_open.sum()) < MIN_EMBEDDED and not collection.is_complete:
        return [photo for photo in unlabelled if photo not in session.passed][:PAGE], False
    examples, doubt = session.examples(), None
    labelled = collection.examples(list(examples), list(examples.values())) if examples else None
    if guesses:
        counts = Counter(examples.values())
        doubt = Doubt.of(guesses.probabilities, torch.tensor([counts[name] for name in guesses.classes]))
    picks = suggest(embedded, is_open, labelled, doubt, PAGE, seed=session.seed, backend=session.backend)
    return collection.photos[[row for row, _ in picks]].tolist(), True


def _listed(session: Session, view: View, label: str | None) -> tuple[list[int], bool]:
    labels, guesses, check = session.by_photo(), session.guesses(), session.check
    if view == "labelled":
        return [photo for photo, own in reversed(labels.items()) if label in (None, own)], True
    if guesses is None:
        return [], False
    if view == "suspects":
        margins = check.margins if check else {}
        worst = sorted((x[0], photo) for photo, x in margins.items() if x[0] < 0)
        return [photo for _, photo in worst if check and labels.get(photo) == check.labels[photo]], bool(margins)
    is_shown, order, is_ranked = _is_open(session, len(guesses.best)), guesses.confidence, True
    if view == "class":
        is_shown &= guesses.best == (guesses.classes.index(label) if label in guesses.classes else -1)
        order = -order
    elif view == "unknown":
        order, threshold = guesses.similarity, check.threshold if check else None
        is_shown, is_ranked = (is_shown, False) if threshold is None else (is_shown & (order < threshold), True)
    rows = is_shown.nonzero()[:, 0]
    return session.collection.photos[rows[order[rows].argsort(stable=True)]].tolist(), is_ranked


def _is_open(session: Session, count: int, others: Iterable[int] = ()) -> Tensor:
    """Of the first `count` rows: whether the photo is neither labelled nor among the `others`."""
    is_open = torch.ones(len(session.collection.files), dtype=torch.bool)
    is_open[torch.tensor([*session.by_photo(), *others], dtype=torch.int64)] = False
    return is_open[session.collection.photos[:count]]


def _neighbours(session: Session, photos: Sequence[int]) -> dict[int, list[int]]:
    collection, examples = session.collection, list(session.examples())
    photos = [photo for photo in photos if collection.places[photo] >= 0]
    if not (photos and examples):
        return {}
    rows, others = (
        collection.rows(x, collection.encoder.width).to(collection.encoder.device) for x in (photos, examples)
    )
    nearest = ops.nearest(rows, others, min(NEIGHBOURS + 1, len(examples)), backend=session.backend)[1].tolist()
    found = zip(photos, nearest, strict=True)
    return {photo: [examples[x] for x in own if examples[x] != photo][:NEIGHBOURS] for photo, own in found}
