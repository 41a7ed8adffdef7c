"""What the page can ask for, and how each request is carried out."""

from typing import Any, Literal, Self

from pydantic import BaseModel, NonNegativeInt, model_validator

from fsl_fast._utils.errors import InputError
from fsl_fast.web.labelling import views
from fsl_fast.web.labelling.label_lists import LabelLists
from fsl_fast.web.labelling.session import Session


class Command(BaseModel):
    """A change to the labels, or none, and the photos to show afterwards.

    `session` keeps a page whose numbers mean other photos from doing anything.
    """

    session: str
    action: Literal["look", "label", "none", "accept", "clear", "add", "rename", "delete", "undo", "redo"] = "look"
    photos: list[NonNegativeInt] = []
    classes: list[str] = []  # ids: one, or for "accept" one for each photo
    name: str = ""  # as it was typed: of a new class, or for "rename"
    is_on: bool = True  # for "label", where a photo may have several labels
    # For "accept", where a photo may have several labels: each photo's as the page shows them, in place of `classes`.
    guesses: list[str] = []
    count: NonNegativeInt = 0  # for "delete": the labels that the user has agreed to lose
    step: str | None = None  # for "undo" and "redo": the id of the step that the page offers

    view: views.View | None = None
    of_class: str | None = None  # the id of the class that the view is narrowed to
    skip: list[NonNegativeInt] = []  # the photos of the earlier pages
    shown: list[NonNegativeInt] | None = None  # the photos whose cards are wanted, unless the view is to choose them

    @model_validator(mode="after")
    def _check_classes(self) -> Self:
        counts = {
            "label": 0 if self.name else 1,
            "accept": 0 if self.guesses else len(self.photos),
            "rename": 1,
            "delete": 1,
        }
        if len(self.classes) != counts.get(self.action, 0) or (self.action == "label" and not self.photos):
            raise ValueError(f"That is the wrong number of classes or photos for {self.action}.")
        if self.guesses and len(self.guesses) != len(self.photos):
            raise ValueError("Each photo needs one guess.")
        return self


def carry_out(session: Session, command: Command) -> dict[str, Any]:
    """Make the change, and return what the page is to show."""
    answer: dict[str, Any] = {}
    if command.action != "look":
        session.put_off_check()
        answer["before"] = views.overview(session)  # so that this change hides none that was made elsewhere
        answer["message"] = _change(session, command)
    if command.view and command.shown is None:
        answer |= views.page(session, command.view, command.of_class, set(command.skip))
    else:
        answer["cards"] = views.cards(session, command.shown or [])
    # These counts take an answer for every photo, which a label does not wait for.
    if command.view == "class" and (command.action == "look" or command.shown is None):
        answer["predicted"] = views.predicted_counts(session)
    return answer | {"overview": views.overview(session)}


def _change(session: Session, command: Command) -> str:
    labels, action = session.labels, command.action
    paths = [session.paths[photo] for photo in command.photos]
    if action in ("label", "none"):
        for photo in command.photos:
            if photo in session.collection.faults:
                raise InputError(session.collection.faults[photo])
    if isinstance(labels, LabelLists) and action == "none":
        return labels.give_none(paths)
    if isinstance(labels, LabelLists) and action == "label":
        return labels.give(paths, command.name or labels.name_of(command.classes[0]), command.is_on)
    if action == "none" or not command.is_on:
        raise InputError("fslfast has been started again, with one class a photo. Reload the page.")
    if action == "label":
        return labels.give(paths, command.name or labels.name_of(command.classes[0]))
    if action == "accept" and command.guesses:
        if not all(map(labels.knows, command.guesses)):
            raise InputError("A label of those guesses has just been renamed or deleted, so none was accepted.")
        return labels.accept(dict(zip(paths, command.guesses, strict=True)))
    if action == "accept":
        return labels.accept(dict(zip(paths, map(labels.name_of, command.classes), strict=True)))
    if action == "clear":
        return labels.clear(paths)
    if action == "add":
        return labels.add_class(command.name)
    if action == "rename":
        return labels.rename(command.classes[0], command.name)
    if action == "delete":
        return labels.delete_class(command.classes[0], command.count)
    steps = labels.done if action == "undo" else labels.undone
    if not steps or steps[-1].id != command.step:
        raise InputError(f"The labels have just been changed elsewhere, so there was no {action}.")
    return labels.undo() if action == "undo" else labels.redo()
