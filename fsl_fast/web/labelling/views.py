"""What the page shows of a session, as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from fsl_fast.inference.suggestions import Doubt, suggest
from fsl_fast.web.labelling.fits import Guesses
from fsl_fast.web.labelling.labels import OUTSIDE
from fsl_fast.web.labelling.session import Session
from fsl_kernels import ops

View: TypeAlias = Literal["suggested", "unsure", "class", "unknown", "suspects", "labelled"]
PAGE = 20  # photos
NEIGHBOURS = 3
MIN_EMBEDDED = 3 * PAGE  # before there is a choice to make


def overview(session: Session) -> dict[str, Any]:
    """Return the counts, the classes and the estimate of the accuracy."""
    collection, labels, guesses = session.collection, session.by_photo(), session.guesses()
    counts = Counter(labels.values())
    predicted, estimate = {}, None
    if guesses:
        best = guesses.best[_is_open(session, len(guesses.best))]
        predicted = dict(zip(guesses.classes, best.bincount(minlength=len(guesses.classes)).tolist(), strict=True))
    if guesses and session.check:
        accepted = map(session.photo_at, session.labels.state.accepted)
        estimate = session.check.estimate({photo for photo in accepted if photo is not None})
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
        "estimate": estimate,
        "checked": session.is_checked,
        "undo": session.labels.last_change,
        "revision": session.labels.revision,
        "changed_outside": session.labels.last_change == OUTSIDE,
        "file": str(session.labels.path),
        "failure": session.failure,
    }


def page(session: Session, view: View, label: str | None, start: int) -> dict[str, Any]:
    """Return one page of a view. `ranked` is false where there are too few labels to tell what belongs in it."""
    photos, is_ranked = _suggested(session) if view == "suggested" else _listed(session, view, label)
    last_start = (len(photos) - 1) // PAGE * PAGE
    start = max(0, min(start, last_start))
    shown = cards(session, photos[start : start + PAGE])
    return {"cards": shown, "start": start, "total": len(photos), "size": PAGE, "ranked": is_ranked}


def cards(session: Session, photos: Sequence[int]) -> list[dict[str, Any]]:
    """Return what the page shows of each of these photos."""
    collection, labels, guesses = session.collection, session.by_photo(), session.guesses()
    neighbours = _neighbours(session, photos)
    found = []
    for photo in photos:
        guess, probability = _guess(session, guesses, photo)
        if guess not in session.labels.state.classes:  # it has just been renamed or deleted
            guess, probability = None, None
        path = collection.files[photo].path
        card = {
            "id": photo,
            "path": path,
            "name": PurePath(path).name,
            "label": labels.get(photo),
            "unreadable": photo in collection.faults,
            "guess": guess,
            "probability": probability,
            "nearest": [{"id": other, "label": labels[other]} for other in neighbours.get(photo, [])],
        }
        found.append(card)
    return found


def _guess(session: Session, guesses: Guesses | None, photo: int) -> tuple[str | None, float | None]:
    """Return a photo's likely class and its probability. A labelled photo's is from a fit that has not seen it."""
    labels, check, row = session.by_photo(), session.check, session.collection.row_of_photo[photo]
    if photo in labels:
        if check and check.labels.get(photo) == labels[photo] and photo in check.held_out:
            return check.held_out[photo]["label"], check.held_out[photo]["probability"]
    elif guesses and 0 <= row < len(guesses.best):
        return guesses.classes[int(guesses.best[row])], float(guesses.confidence[row])
    return None, None


def _suggested(session: Session) -> tuple[list[int], bool]:
    """Return the photos that are most worth labelling, and whether enough are encoded to tell."""
    collection, labels, guesses = session.collection, session.by_photo(), session.guesses()
    unlabelled = [photo for photo in collection.order if photo not in labels and photo not in collection.faults]
    if session.passed.issuperset(unlabelled):
        session.passed.clear()
    count = len(guesses.best) if guesses else collection.count
    is_open = _is_open(session, count, session.passed)
    if int(is_open.sum()) < MIN_EMBEDDED and not collection.is_complete:
        return [photo for photo in unlabelled if photo not in session.passed][:PAGE], False
    if not count:  # no photo can be read
        return [], True
    examples = session.examples()
    labelled = collection.examples(list(examples), list(examples.values())) if examples else None
    doubt = None
    if guesses:
        counts = Counter(examples.values())
        doubt = Doubt.of(guesses.probabilities, torch.tensor([counts[name] for name in guesses.classes]))
    features = collection.features(count)
    picks = suggest(features, is_open, labelled, doubt, PAGE, seed=session.seed, backend=session.backend)
    return collection.photo_of_row[[row for row, _ in picks]].tolist(), True


def _listed(session: Session, view: View, label: str | None) -> tuple[list[int], bool]:
    """Return the photos of any other view in order, and whether there are enough labels to tell."""
    labels, guesses, check = session.by_photo(), session.guesses(), session.check
    if view == "labelled":
        return [photo for photo, own in reversed(labels.items()) if label in (None, own)], True
    if guesses is None:
        return [], False
    if view == "suspects":
        if check is None or not check.held_out:
            return [], False
        wrong = sorted((answer["margin"], photo) for photo, answer in check.held_out.items() if answer["margin"] < 0)
        return [photo for _, photo in wrong if labels.get(photo) == check.labels[photo]], True

    is_shown = _is_open(session, len(guesses.best))
    order, is_ranked = guesses.confidence, True
    if view == "class":
        is_shown &= guesses.best == (guesses.classes.index(label) if label in guesses.classes else -1)
        order = -guesses.confidence
    elif view == "unknown":
        order = guesses.similarity
        threshold = check.threshold if check else None
        if threshold is None:
            is_ranked = False
        else:
            is_shown &= guesses.similarity < threshold
    rows = is_shown.nonzero()[:, 0]
    return session.collection.photo_of_row[rows[order[rows].argsort(stable=True)]].tolist(), is_ranked


def _is_open(session: Session, count: int, others: Iterable[int] = ()) -> Tensor:
    """Return, for the first `count` rows, whether the photo is neither labelled nor among the `others`."""
    is_open = torch.ones(len(session.collection.files), dtype=torch.bool)
    is_open[torch.tensor([*session.by_photo(), *others], dtype=torch.int64)] = False
    return is_open[session.collection.photo_of_row[:count]]


def _neighbours(session: Session, photos: Sequence[int]) -> dict[int, list[int]]:
    """Return the labelled photos that are nearest to each of these."""
    collection, examples = session.collection, list(session.examples())
    photos = [photo for photo in photos if collection.row_of_photo[photo] >= 0]
    if not (photos and examples):
        return {}
    queries = collection.embeddings(photos).to(session.device)
    labelled = collection.embeddings(examples).to(session.device)
    _, nearest = ops.nearest(queries, labelled, min(NEIGHBOURS + 1, len(examples)), backend=session.backend)
    neighbours = {}
    for photo, indices in zip(photos, nearest.tolist(), strict=True):
        neighbours[photo] = [examples[index] for index in indices if examples[index] != photo][:NEIGHBOURS]
    return neighbours
