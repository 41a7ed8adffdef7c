"""A classifier over HTTP."""

import json
import warnings
from typing import Annotated

import torch
from fastapi import FastAPI, File, HTTPException, Query, Response, UploadFile
from PIL import Image

from fsl_fast._utils.errors import InputError, UnreadableImageError
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.io.image_files import ImageFile
from fsl_fast.web.batching import MAX_IMAGES, Batcher
from fsl_fast.web.limits import Limits

# What each status of /predict means, for the generated docs.
REFUSALS = {
    408: "The upload was too slow",
    413: "Too many bytes or images",
    422: "A broken image, which is named, or a bad parameter",
    503: "Too many requests are waiting, or the GPU is out of memory",
}


def make_app(classifier: BaseFewShotClassifier) -> FastAPI:
    """Return the web application that serves a fitted classifier."""
    with warnings.catch_warnings(action="ignore"):  # a classifier that takes no images fails now, and not at a request
        classifier.classify([Image.new("RGB", (8, 8))])
    batcher = Batcher(classifier)
    summary = classifier.summary()
    app = FastAPI(title="fslfast", summary="Labels images from a few examples of each class.", redoc_url=None)
    app.add_middleware(Limits)

    @app.get("/", include_in_schema=False)
    async def usage() -> Response:
        return _json({"usage": "POST image files to /predict, in the form field 'images'.", "docs": "/docs"})

    @app.get("/health")
    async def health() -> Response:
        """Return the classifier's classes, encoder and method, once it is ready."""
        return _json({"status": "ok", **summary})

    @app.post("/predict", responses={code: {"description": text} for code, text in REFUSALS.items()})
    async def predict(
        images: Annotated[list[UploadFile], File(description=f"Up to {MAX_IMAGES} image files.")],
        top: Annotated[int, Query(ge=1, description="How many classes to give for each image.")] = 3,
        min_confidence: Annotated[float | None, Query(ge=0, le=1, description="Less sure is for review.")] = None,
    ) -> Response:
        """Return what `fslfast predict --json` gives: `predictions` has each image's label and its probability."""
        if len(images) > MAX_IMAGES:
            raise HTTPException(413, f"A request may have {MAX_IMAGES} images, and this has {len(images)}.")
        files = [_as_image_file(upload, number) for number, upload in enumerate(images, 1)]
        try:
            predictions = await batcher.classify(files, top=top, min_confidence=min_confidence)
        except InputError as error:
            cause = error.__cause__  # which lacks the advice on a flag
            raise HTTPException(422, str(cause if isinstance(cause, UnreadableImageError) else error)) from error
        except torch.OutOfMemoryError as error:
            raise HTTPException(503, str(error), {"Retry-After": "1"}) from error
        return _json({"predictions": predictions, **summary, "support": None, "copied": None})

    return app


def _as_image_file(upload: UploadFile, number: int) -> ImageFile:
    def read() -> bytes:
        upload.file.seek(0)  # a batch that fails is read again
        return upload.file.read()

    return ImageFile(upload.filename or f"image {number}", read, is_file=False)


def _json(content: object) -> Response:
    """Return JSON in ASCII, as the command prints it: a class may be named by a folder whose name is not UTF-8."""
    return Response(json.dumps(content), media_type="application/json")
