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
from fsl_fast.web.labelling.commands import Command, carry_out
from fsl_fast.web.labelling.heat_maps import HeatMaps
from fsl_fast.web.labelling.saving import Saver
from fsl_fast.web.labelling.session import Session

MEDIA_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript"}  # of the page's files, by their endings
SIDES = {"small": 400, "large": 2000}  # the longer side of a photo as it is sent, in pixels
HOSTS = ("127.0.0.1", "localhost")
# Every response has these, so that no other site can embed the page or its photos.
HEADERS = {
    "content-security-policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "cross-origin-resource-policy": "same-origin",
    "x-content-type-options": "nosniff",
}


class SaveRequest(BaseModel):
    session: str
    what: Literal["classifier", "predictions"]


class HeatMapRequest(BaseModel):
    session: str
    photo: NonNegativeInt


def make_app(session: Session) -> FastAPI:
    """Return the web application that serves the page of a labelling session."""
    app = FastAPI(openapi_url=None)
    app.add_middleware(OwnPageOnly)
    photo_files = session.collection.files
    heat_maps, saver = HeatMaps(session), Saver(session)

    def check_request(session_id: str, *photos: int) -> None:
        """Refuse a request from the page of another session, or about a photo that there is not."""
        if session_id != session.id:
            raise HTTPException(409, "fslfast has been started again, on other photos. Reload the page.")
        if not all(0 <= photo < len(photo_files) for photo in photos):
            raise HTTPException(404, "There is no such photo.")

    @app.exception_handler(InputError)
    @app.exception_handler(OSError)
    def refuse(_: Request, error: Exception) -> Response:
        if isinstance(error, OSError) and error.filename:
            return _json({"detail": f"{error.filename}: {error.strerror}."}, 507)
        return _json({"detail": str(error)}, 422)

    @app.get("/api/overview")
    def overview() -> Response:
        with session.current():
            return _json(views.overview(session))

    @app.post("/api/command")
    def command(request: Command) -> Response:
        check_request(request.session, *request.photos, *request.skip, *(request.shown or ()))
        with session.current():
            return _json(carry_out(session, request))

    @app.post("/api/save")
    def save(request: SaveRequest) -> Response:
        check_request(request.session)
        with session.current():
            return _json(saver.classifier() if request.what == "classifier" else saver.predictions())

    @app.post("/api/heat")
    def heat(request: HeatMapRequest) -> Response:
        check_request(request.session, request.photo)
        return _json(heat_maps.of(request.photo))

    @app.get("/photos/{session_id}/{size}/{photo}")
    def picture(session_id: str, size: Literal["small", "large"], photo: int) -> Response:
        """Return the photo as a new JPEG, so that what is sent is a picture whatever the file holds."""
        check_request(session_id, photo)
        try:
            image = photo_files[photo].open(SIDES[size] // 2, session.collection.encoder.value_mapping)
        except UnreadableImageError as error:
            raise HTTPException(404, ascii(str(error))) from error
        image.thumbnail((SIDES[size], SIDES[size]))
        content = io.BytesIO()
        image.save(content, "JPEG", quality=88)
        return Response(content.getvalue(), headers={"cache-control": "private, max-age=3600"}, media_type="image/jpeg")

    for asset in files(__package__).joinpath("page").iterdir():
        media_type = MEDIA_TYPES.get(asset.name.rpartition(".")[2])
        if media_type:
            app.get("/" + asset.name.removeprefix("index.html"))(_asset(asset.read_bytes(), media_type))
    return app


class OwnPageOnly:
    """Middleware that refuses requests from anywhere but the page itself.

    Another site can make a browser send requests here, even under that site's name, if it points the name here.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        app = self._app
        if scope["type"] == "http" and not _is_from_own_page(Headers(scope=scope)):
            app = _json({"detail": "This page answers only to itself. Open the address that fslfast printed."}, 403)
        await app(scope, receive, send_with_headers)


def _is_from_own_page(headers: Headers) -> bool:
    """Return whether the page on this machine sent the request. Any port will do: an SSH tunnel may have another."""
    host = headers.get("host", "")
    name, _, port = host.partition(":")
    is_local = name.lower() in HOSTS and (not port or port.isdecimal())
    is_from_page = headers.get("origin", f"http://{host}") == f"http://{host}"
    return is_local and is_from_page and headers.get("sec-fetch-site", "none") in ("none", "same-origin")


def _asset(content: bytes, media_type: str) -> Callable[[], Response]:
    """Return the handler that serves a file of the page."""
    return lambda: Response(content, headers={"cache-control": "no-cache"}, media_type=media_type)


def _json(content: Any, status: int = 200) -> Response:
    return Response(json.dumps(content), status, {"cache-control": "no-store"}, "application/json")
