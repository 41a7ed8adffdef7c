"""Shows where a photo is like the examples of its class and unlike those of the others."""

import base64
import io
import threading
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.tensors import evaluating, ranks_in_class
from fsl_fast.classifier.patch_fitting import PATCHES
from fsl_fast.encoders.patch_encoder import PatchEncoder, suited_side
from fsl_fast.evaluation.report.heat_maps import close_up, overlay
from fsl_fast.methods import build_method
from fsl_fast.methods.base import Info
from fsl_fast.methods.parts.patch_head import Examples, PatchHead
from fsl_fast.store.embeddings import numbered
from fsl_fast.web.labelling import views
from fsl_fast.web.labelling.session import Session

SHOT, RIVALS = 4, 2  # the nearest examples of a class that count, and the nearest other classes
SIDE, CLOSE_UP = 1200, 300  # pixels


class HeatMaps:
    """The page's head has no patches, so a patch head is fitted for each photo, on a few of the examples."""

    def __init__(self, session: Session) -> None:
        self._session, self._turn = session, threading.Lock()

    def of(self, photo: int) -> dict[str, Any]:
        """With one class among the examples, the map is of what is unlike it."""
        session, files = self._session, self._session.collection.files
        with session.current():
            (card,) = views.cards(session, [photo])
            examples = self._nearest(photo, label := card["label"] or card["guess"])
        labels, classes = numbered(list(examples.values()))
        with self._turn:  # but not the session's lock, so that labelling goes on
            encoder = self._encoder
            rows, patches = zip(*encoder.embed([files[x] for x in (photo, *examples)]), strict=True)
            method: Any = build_method(PATCHES, encoder.network.backbone, Info(1, 1), {})
            features = torch.stack(rows[1:]).to(encoder.encoder.device)
            given = Examples(
                features, patches[1:], patches[1:], labels, len(classes), method.discriminant, session.backend
            )
            with evaluating(encoder.network):
                match = PatchHead.of(given).match(rows[0], patches[0])
        own, other = (
            files[x].open(SIDE, encoder.decoding.value_mapping) for x in (photo, list(examples)[match.example])
        )
        cells = min(match.heat.shape)
        pictures = {
            "map": overlay(own, match.heat, None, SIDE),
            "spot": close_up(own, match.spot, cells, CLOSE_UP),
            "match": close_up(other, match.example_spot, cells, CLOSE_UP),
        }
        best, is_anomaly = classes[int(match.log_probs.argmax())], len(classes) == 1
        found = {"label": best, "is_anomaly": is_anomaly, "differs": not is_anomaly and label not in (None, best)}
        return found | {key: _as_url(x) for key, x in pictures.items()}

    @cached_property
    def _encoder(self) -> PatchEncoder:
        encoder, files = self._session.collection.encoder, self._session.collection.files
        side = min(suited_side(encoder, files, is_inspection=False), 2 * encoder.image_shape[-1])
        return PatchEncoder(encoder, side)

    def _nearest(self, photo: int, label: str | None) -> dict[int, str]:
        """The nearest first."""
        collection = self._session.collection
        examples = {x: own for x, own in self._session.examples().items() if x != photo}
        if not examples or collection.places[photo] < 0:
            raise InputError("A heat map needs this photo embedded, and another one labelled.")
        rows, query = (collection.rows(x, collection.encoder.width) for x in (list(examples), [photo]))
        photos = torch.tensor(list(examples))[torch.cosine_similarity(rows, query).argsort(descending=True)].tolist()
        names = [examples[x] for x in photos]
        wanted = [label, *[name for name in dict.fromkeys(names) if name != label][:RIVALS]]
        ranks = ranks_in_class(numbered(names)[0]).tolist()
        return {x: name for x, name, rank in zip(photos, names, ranks, strict=True) if rank < SHOT and name in wanted}


def _as_url(picture: Image.Image) -> str:
    picture.save(content := io.BytesIO(), "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
