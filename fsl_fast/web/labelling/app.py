"""The routes of the labelling page. It answers only its own page, on this machine."""

import io
import json
from collections.abc import Callable
from importlib.resources import files
from typing import Any, Literal

from fastapi import FastAPI, HTTPException, Request, Response
from pydantic import BaseModel, NonNegativeInt
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast.web.labelling import views
from fsl_fast.web.labelling.heat_maps import HeatMaps
from fsl_fast.web.labelling.session import Session

ASSETS = {
    "": ("index.html", "text/html"),
    "page.css": ("page.css", "text/css"),
    "page.js": ("page.js", "text/javascript"),
}
SIDES = {"small": 400, "large": 2000}
HOSTS = ("127.0.0.1", "localhost")
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class Command(BaseModel):
    """`session` keeps a page from before a restart, whose numbers may mean other photos, from doing anything."""

    session: str
    action: Literal["look", "label", "accept", "clear", "pass", "add", "rename", "delete", "undo"] = "look"
    photos: list[NonNegativeInt] = []
    names: list[str] = []  # one; the old and the new; or for "accept", one for each photo
    shown: list[NonNegativeInt] = []  # the photos whose cards are wanted, unless a `view` chooses them
    view: views.View | None = None
    label: str | None = None
    start: NonNegativeInt = 0
    revision: int | None = None  # of the labels, as the page last saw them


class Saving(BaseModel):
    session: str
    what: Literal["classifier", "predictions"]


class Looking(BaseModel):
    session: str
    photo: NonNegativeInt


def make_app(session: Session) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(OwnPageOnly)
    photo_files, heat_maps = session.collection.files, HeatMaps(session)

    def check(given: str, *photos: int) -> None:
        if given != session.id:
            raise HTTPException(409, "fslfast has been started again. Reload the page.")
        if not all(0 <= photo < len(photo_files) for photo in photos):
            raise HTTPException(404, "There is no such photo.")

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, OSError) and error.filename:
            return _json({"detail": f"Nothing was saved. {error.filename}: {error.strerror}."}, 507)
        return _json({"detail": str(error)}, 422)

    @app.get("/api/overview")
    def overview() -> Response:
        with session.current():
            return _json(views.overview(session))

    @app.post("/api/command")
    def command(given: Command) -> Response:
        check(given.session, *given.photos, *given.shown)
        with session.current():
            _carry_out(session, given)
            if given.view:
                shown = views.page(session, given.view, given.label, given.start)
            else:
                shown = {"cards": views.cards(session, given.shown)}
            return _json(shown | {"overview": views.overview(session)})

    @app.post("/api/save")
    def save(given: Saving) -> Response:
        check(given.session)
        with session.current():
            path = session.save_classifier() if given.what == "classifier" else session.save_predictions()
        return _json({"path": str(path)})

    @app.post("/api/heat")
    def heat(given: Looking) -> Response:
        check(given.session, given.photo)
        return _json(heat_maps.of(given.photo))

    @app.get("/photos/{given}/{size}/{photo}")
    def picture(given: str, size: Literal["small", "large"], photo: int) -> Response:
        """Always made anew, so that what is sent is a picture whatever the file holds."""
        check(given, photo)
        try:
            image = photo_files[photo].open(SIDES[size] // 2, session.collection.encoder.value_mapping)
        except UnreadableImageError as error:
            raise HTTPException(404, ascii(str(error))) from error
        image.thumbnail((SIDES[size], SIDES[size]))
        image.save(content := io.BytesIO(), "JPEG", quality=88)
        return Response(content.getvalue(), headers={"cache-control": "private, max-age=3600"}, media_type="image/jpeg")

    for route, (name, kind) in ASSETS.items():
        app.get(f"/{route}")(_asset(name, kind))
    return app


def _carry_out(session: Session, given: Command) -> None:
    action, names = given.action, given.names
    if len(names) != {"label": 1, "add": 1, "delete": 1, "rename": 2, "accept": len(given.photos)}.get(action, 0):
        raise HTTPException(422, f"That is the wrong number of names for {action}.")
    if action in ("look", "pass"):
        session.passed.update(given.photos if action == "pass" else ())
        return
    if action == "undo" and given.revision not in (None, session.labels.revision):
        raise InputError("Nothing was undone, since the labels have just been changed elsewhere.")
    if action == "label" and (
        faults := [session.collection.faults[x] for x in given.photos if x in session.collection.faults]
    ):
        raise InputError(f"Nothing was labelled. {faults[0]}")
    with session.changing() as labels:
        paths = [session.paths[photo] for photo in given.photos]
        actions: dict[str, Callable[[], None]] = {
            "label": lambda: labels.give(dict.fromkeys(paths, names[0])),
            "accept": lambda: labels.give(dict(zip(paths, names, strict=True)), accepted=True),
            "clear": lambda: labels.take_back(paths),
            "add": lambda: labels.add_class(*names),
            "rename": lambda: labels.rename(*names),
            "delete": lambda: labels.remove_class(*names),
            "undo": labels.undo,
        }
        actions[action]()


class OwnPageOnly:
    """Another site can make a browser send requests here, even under its own name, if it points that here."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and not _is_own(Headers(scope=scope)):
            app = _json({"detail": "This page answers only to itself. Open the address that fslfast printed."}, 403)
        await app(scope, receive, send_with_headers)


def _is_own(headers: Headers) -> bool:
    """Any port will do, since an SSH tunnel may have another."""
    name, _, port = (host := headers.get("host", "")).partition(":")
    is_local = name.lower() in HOSTS and (not port or port.isdecimal())
    is_from_page = headers.get("origin", f"http://{host}") == f"http://{host}"
    return is_local and is_from_page and headers.get("sec-fetch-site", "none") in ("none", "same-origin")


def _asset(name: str, kind: str) -> Callable[[], Response]:
    content = files(__package__).joinpath("page", name).read_bytes()
    return lambda: Response(content, headers={"cache-control": "no-cache"}, media_type=kind)


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, {"cache-control": "no-store"}, "application/json")
