"""A classifier over HTTP."""

import json
import re
import warnings
from pathlib import Path
from typing import Annotated

from fastapi import FastAPI, File, HTTPException, Query, Request, Response, UploadFile
from fastapi.exception_handlers import http_exception_handler
from PIL import Image
from prometheus_client.exposition import choose_encoder
from starlette.exceptions import HTTPException as StarletteHTTPException

from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.io.image_files import ImageFile
from fsl_fast.store.caches import caches_off
from fsl_fast.web.batching import Batcher
from fsl_fast.web.limits import MAX_IMAGES, Limits, too_many_images
from fsl_fast.web.metrics import CountRequests, Metrics
from fsl_fast.web.refusals import Refusal

# What each status of /predict means, for the generated docs.
REFUSALS = {
    408: "The upload was too slow",
    413: "Too many images, or too many bytes as they are sent or once they are decoded",
    422: "A broken image, which is named, or a bad parameter",
    503: "Too many requests are waiting, or the server is out of memory",
}
# An encoder's description starts with its library, if it has one, and then with any folders.
FOLDERS = re.compile(r"(?:(?:hf|timm|torchvision):(?:hf[-_]hub:)?)?(.*[/\\])(?=[^,/\\])", re.DOTALL)
HUB_OWNER = re.compile(r"\w[\w.-]*/")


def make_app(classifier: BaseFewShotClassifier, sha256: str | None = None) -> FastAPI:
    """Return the web application that serves a fitted classifier. `sha256` is the checksum of its file."""
    # A classifier that takes no images fails now, and not at a request.
    with warnings.catch_warnings(action="ignore"), caches_off():
        classifier.classify([Image.new("RGB", (8, 8))])
    warnings.filterwarnings("ignore", "(?s).* It gets no answer")  # the answer says so, and the name is the client's
    batcher = Batcher(classifier)
    metrics = Metrics(classifier)
    summary = classifier.summary()
    folder = local_folder(summary["encoder"] or "")
    if folder:
        summary["encoder"] = summary["encoder"].replace(folder, "", 1)

    app = FastAPI(title="fslfast", summary="Labels images from a few examples of each class.", redoc_url=None)
    app.add_middleware(Limits)
    app.add_middleware(CountRequests, metrics=metrics)  # it is the outer one, and so counts what `Limits` refuses

    @app.exception_handler(StarletteHTTPException)
    async def refuse(request: Request, error: StarletteHTTPException) -> Response:
        # The parser of forms has limits of its own, far above ours, and calls a form beyond them malformed.
        if error.status_code == 400 and error.detail.startswith(("Too many files", "Too many fields")):
            error = HTTPException(413, too_many_images())
        return await http_exception_handler(request, error)

    @app.get("/", include_in_schema=False)
    async def usage() -> Response:
        return _json({"usage": "POST image files to /predict, in the form field 'images'.", "docs": "/docs"})

    @app.get("/health")
    async def health() -> Response:
        """Return the classifier's classes, encoder and method, and the SHA-256 of its file, once it is ready."""
        return _json({"status": "ok", "sha256": sha256, **summary})

    @app.get("/metrics", response_class=Response)
    async def scrape(request: Request) -> Response:
        """Return counts of answers and requests, times, and the share of photos that are unlike the examples."""
        encode, media_type = choose_encoder(request.headers.get("accept", ""))
        return Response(encode(metrics.registry), media_type=media_type)

    @app.post("/predict", responses={code: {"description": text} for code, text in REFUSALS.items()})
    async def predict(
        images: Annotated[list[UploadFile], File(description=f"Up to {MAX_IMAGES} image files.")],
        top: Annotated[int, Query(ge=1, description="How many classes to give for each image.")] = 3,
        min_confidence: Annotated[float | None, Query(ge=0, le=1, description="Less sure is for review.")] = None,
    ) -> Response:
        """Return what `fslfast predict --json` gives: `predictions` has each image's label and its probability."""
        if len(images) > MAX_IMAGES:
            raise HTTPException(413, too_many_images())
        files = [_as_image_file(upload, number) for number, upload in enumerate(images, 1)]
        outcome = await batcher.classify(files, top=top, min_confidence=min_confidence)
        if isinstance(outcome, Refusal):
            raise _as_http_error(outcome, folder)
        metrics.count_answers(outcome)
        return _json({"predictions": outcome, **summary, "support": None, "copied": None})

    return app


def local_folder(encoder: str) -> str | None:
    """Return the folder that an encoder's description names, if it is a run or has local weights.

    Clients must not see it. In "hf:facebook/dinov2-small", what looks like a folder is the model's owner.
    """
    match = FOLDERS.match(encoder)
    if match is None:
        return None
    folder, has_library = match[1], match.start(1) > 0
    if has_library and HUB_OWNER.fullmatch(folder) and not Path(folder).is_dir():
        return None
    return folder


def _as_http_error(refusal: Refusal, folder: str | None) -> HTTPException:
    """Return the error that FastAPI sends for a refusal, without the encoder's folder in its message."""
    detail = refusal.detail.replace(folder, "") if folder else refusal.detail
    headers = {"Retry-After": "1"} if refusal.status == 503 else None
    return HTTPException(refusal.status, detail, headers)


def _as_image_file(upload: UploadFile, number: int) -> ImageFile:
    def read() -> bytes:
        upload.file.seek(0)  # it is read for its size, and again to be decoded
        return upload.file.read()

    return ImageFile(upload.filename or f"image {number}", read, is_file=False)


def _json(content: object) -> Response:
    """Return JSON in ASCII, as the command prints it: a class may be named by a folder whose name is not UTF-8."""
    return Response(json.dumps(content), media_type="application/json")
