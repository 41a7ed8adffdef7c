"""What the page shows of a session, as JSON."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fsl_fast.inference.suggestions import suggest
from fsl_fast.web.labelling.history import Step
from fsl_fast.web.labelling.labels import OUTSIDE
from fsl_fast.web.labelling.session import Session
from fsl_kernels import ops

View: TypeAlias = Literal["suggested", "unsure", "class", "unknown", "suspects", "labelled"]
PAGE = 20  # photos
NEIGHBOURS = 3
MIN_EMBEDDED = 3 * PAGE  # before there is a choice to make


class Guess(NamedTuple):
    label: str | None = None
    probability: float | None = None
    is_unknown: bool = False  # the photo is far from every class, of which `label` is only the likeliest


def overview(session: Session) -> dict[str, Any]:
    """Return the counts, the classes, the next steps to undo and to redo, and the estimate of the accuracy."""
    collection, labels, state = session.collection, session.by_photo(), session.labels.state
    counts, check, estimate = Counter(session.labels.names_in(state.labels.values())), session.check, None
    can_fit = session.fitter.can_fit(labels)
    if check and can_fit:
        estimate = check.estimate({session.photo_at[path] for path in state.accepted if path in session.photo_at})
    return {
        "session": session.id,
        "run": session.run,
        "photos": len(collection.files),
        "embedded": collection.count,
        "unreadable": len(collection.faults),
        "faults": list(collection.faults.values())[:PAGE],
        "labelled": len(labels),
        "classes": [{"id": key, "name": name, "labelled": counts[name]} for key, name in state.classes.items()],
        "multi_label": session.labels.multi_label,
        "can_fit": can_fit,
        "estimate": estimate,
        "checked": session.is_checked,
        "undo": _last_step(session, session.labels.done),
        "redo": _last_step(session, session.labels.undone),
        "file": str(session.labels.path),
        "failure": _failure(session),
    }


def predicted_counts(session: Session) -> dict[str, int]:
    """Return, by each class's id, how many photos its view lists."""
    guesses = session.guesses()
    if guesses is None:
        return {}
    is_listed = _is_candidate(session, guesses.count) & ~guesses.is_unknown
    return {key: int((guesses.are_of(name) & is_listed).sum()) for key, name in session.labels.state.classes.items()}


def page(session: Session, view: View, class_id: str | None, skip: set[int]) -> dict[str, Any]:
    """Return the first photos of a view that are not to be skipped. When all are, it starts again as `wrapped`.

    Each label changes the order, so a position would pass some photos over and repeat others. `ranked` is false
    where there are too few labels to tell what belongs in the view.
    """
    classes = session.labels.state.classes
    class_id = session.labels.current_id(class_id) if class_id else None
    if view == "class" and class_id is None:
        class_id = next(iter(classes), None)
    if view == "suggested":
        photos, is_ranked = _unlabelled(session), True
    else:
        photos, is_ranked = _listed(session, view, classes[class_id] if class_id else None)
    rest = [photo for photo in photos if photo not in skip]
    wrapped = bool(skip) and not rest
    if wrapped:
        rest, skip = photos, set()
    shown = rest[:PAGE]
    if view == "suggested":
        shown, is_ranked = _suggested(session, rest, skip)
    listing = {"start": len(photos) - len(rest), "total": len(photos), "wrapped": wrapped, "ranked": is_ranked}
    return {"cards": cards(session, shown), "of_class": class_id, **listing}


def cards(session: Session, photos: Sequence[int]) -> list[dict[str, Any]]:
    """Return what the page shows of each of these photos."""
    collection, labels = session.collection, session.by_photo()
    guesses, neighbours = _guesses(session, photos), _neighbours(session, photos)
    found = []
    for photo in photos:
        guess = guesses.get(photo, Guess())
        if guess.label is None or not session.labels.knows(guess.label):  # it has just been renamed or deleted
            guess = Guess()
        path = collection.files[photo].path
        card = {
            "id": photo,
            "path": path,
            "name": PurePath(path).name,
            "label": labels.get(photo),
            "unreadable": photo in collection.faults,
            "guess": guess.label,
            "probability": guess.probability,
            "unknown": guess.is_unknown,
            "nearest": [{"id": other, "label": labels[other]} for other in neighbours.get(photo, [])],
        }
        found.append(card)
    return found


def _failure(session: Session) -> str | None:
    labels = session.labels
    if labels.state.labels and not labels.path.exists():
        return f"{labels.path} has been moved or deleted. The next change writes it again, with all the labels."
    return session.failure


def _last_step(session: Session, steps: Sequence[Step]) -> dict[str, Any] | None:
    if not steps:
        return None
    step = steps[-1]
    return {
        "id": step.id,
        "description": step.description,
        "photos": [session.photo_at[path] for path in step.paths[:PAGE] if path in session.photo_at],
        "count": len(step.paths),
        "moves_classes": step.moves_classes,
        "is_outside": step.description == OUTSIDE,
    }


def _guesses(session: Session, photos: Sequence[int]) -> dict[int, Guess]:
    """Return the photos' likely classes, where there are any. A labelled photo's is from a fit that has not seen it."""
    collection, labels, check = session.collection, session.by_photo(), session.check
    found = {}
    for photo in photos:
        if check and photo in check.held_out and check.labels[photo] == labels.get(photo):
            found[photo] = Guess(check.held_out[photo]["label"], check.held_out[photo]["probability"])
    unlabelled = [photo for photo in photos if photo not in labels and collection.row_of_photo[photo] >= 0]
    guesses = session.guesses() if unlabelled else None
    if guesses:
        own = guesses.of(collection.examples(unlabelled))
        answers = zip(unlabelled, own.labels, own.confidence.tolist(), own.is_unknown.tolist(), strict=True)
        for photo, label, probability, is_unknown in answers:
            found[photo] = Guess(label, probability, is_unknown)
    return found


def _unlabelled(session: Session) -> list[int]:
    collection, labels = session.collection, session.by_photo()
    return [photo for photo in collection.order if photo not in labels and photo not in collection.faults]


def _suggested(session: Session, candidates: list[int], skip: set[int]) -> tuple[list[int], bool]:
    """Return the photos that are most worth labelling, and whether enough are encoded to tell."""
    collection, guesses = session.collection, session.guesses()
    count = guesses.count if guesses else collection.count
    is_candidate = _is_candidate(session, count, skip)
    if int(is_candidate.sum()) < MIN_EMBEDDED and not collection.is_complete:
        return candidates[:PAGE], False
    if not count:  # no photo can be read
        return [], True
    examples = session.examples()
    labelled = collection.examples(list(examples), list(examples.values())) if examples else None
    doubt = guesses.doubt(Counter(examples.values())) if guesses else None
    features = collection.features(count)
    picks = suggest(features, is_candidate, labelled, doubt, PAGE, seed=session.seed, backend=session.backend)
    return collection.photo_of_row[[row for row, _ in picks]].tolist(), True


def _listed(session: Session, view: View, label: str | None) -> tuple[list[int], bool]:
    """Return the photos of any other view in order, and whether there are enough labels to tell."""
    if view == "labelled":
        newest_first, names_in = reversed(session.by_photo().items()), session.labels.names_in
        return [photo for photo, own in newest_first if label is None or label in names_in([own])], True
    # These two rest on the check, and the last one may be from before a slip.
    check = session.checked_now() if view in ("suspects", "unknown") else None
    guesses = session.guesses()
    if guesses is None:
        return [], False
    if view == "suspects":
        if check is None or not check.held_out:
            return [], False
        wrong = sorted((answer["margin"], photo) for photo, answer in check.held_out.items() if answer["margin"] < 0)
        return [photo for _, photo in wrong], True

    is_shown = _is_candidate(session, guesses.count)
    order, is_ranked = guesses.confidence, True
    if view == "class":
        is_shown &= guesses.are_of(label)
        is_shown &= ~guesses.is_unknown
        order = -guesses.confidence
    elif view == "unknown":
        order = guesses.similarity
        if guesses.threshold is None:
            is_ranked = False
        else:
            is_shown &= guesses.is_unknown
    rows = is_shown.nonzero()[:, 0]
    return session.collection.photo_of_row[rows[order[rows].argsort(stable=True)]].tolist(), is_ranked


def _is_candidate(session: Session, count: int, others: Iterable[int] = ()) -> Tensor:
    """Return, for the first `count` rows, whether the photo is neither labelled nor among the `others`."""
    is_candidate = torch.ones(len(session.collection.files), dtype=torch.bool)
    is_candidate[torch.tensor([*session.by_photo(), *others], dtype=torch.int64)] = False
    return is_candidate[session.collection.photo_of_row[:count]]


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
