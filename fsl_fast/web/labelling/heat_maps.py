"""Shows where a photo is like the examples of its class and unlike those of the others."""

import base64
import io
import threading
from typing import Any

import torch
from PIL import Image

from fsl_fast._utils.caching import cached_property
from fsl_fast._utils.errors import InputError
from fsl_fast._utils.tensors import ranks_in_class
from fsl_fast.classifier.base import BaseFewShotClassifier
from fsl_fast.encoders.tiles import suited_side
from fsl_fast.store.feature_set import numbered
from fsl_fast.web.labelling import views
from fsl_fast.web.labelling.fits import with_method
from fsl_fast.web.labelling.session import Session

SHOT = 4  # the nearest examples of a class that count
RIVALS = 2  # the nearest other classes
MAX_ENLARGEMENT = 2  # of the encoder's own size, so that a map takes seconds at most


class HeatMaps:
    """Fits a classifier of patches for each photo that is asked for, on a few of the examples that are nearest."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._turn = threading.Lock()

    def of(self, photo: int) -> dict[str, Any]:
        """Return the photo's pictures. With one class among the examples, the map is of what is unlike it."""
        session = self._session
        with session.current():
            (card,) = views.cards(session, [photo])
            label = card["label"] or card["guess"]
            examples = self._nearest(photo, label)
        files = [session.collection.files[example] for example in examples]
        is_anomaly = len(set(examples.values())) == 1
        with self._turn:  # but not the session's lock, so that labelling goes on
            if is_anomaly:
                classifier = self._classifier.with_examples(good=files, scale=1.0)
            else:
                classifier = self._classifier.with_examples(files, list(examples.values()), scale=1.0)
            predictions = classifier.classify([session.collection.files[photo]])
        best = next(iter(examples.values())) if is_anomaly else next(iter(predictions))["label"]
        found = {"label": best, "is_anomaly": is_anomaly, "differs": not is_anomaly and label not in (None, best)}
        return found | {name: _as_url(picture) for name, picture in predictions.pictures(0).items()}

    @cached_property
    def _classifier(self) -> BaseFewShotClassifier:
        collection = self._session.collection
        assert collection.encoder.decoding is not None
        size = collection.encoder.decoding.size
        side = min(suited_side(size, collection.files), MAX_ENLARGEMENT * size)
        classifier = with_method(self._session.fitter.unfitted, "patches", image_size=side)
        classifier.multi_label = False  # a photo's labels together are here its class
        classifier.load_encoder(collection.files)
        return classifier

    def _nearest(self, photo: int, label: str | None) -> dict[int, str]:
        """Return the examples of that class and of its nearest rivals, with their labels, and the nearest first."""
        collection = self._session.collection
        examples = {other: name for other, name in self._session.examples().items() if other != photo}
        if not examples or collection.row_of_photo[photo] < 0:
            raise InputError("A heat map needs this photo embedded, and another one labelled.")
        cosines = torch.cosine_similarity(collection.embeddings(list(examples)), collection.embeddings([photo]))
        nearest_first = torch.tensor(list(examples))[cosines.argsort(descending=True)].tolist()
        names = [examples[other] for other in nearest_first]
        rivals = [name for name in dict.fromkeys(names) if name != label][:RIVALS]
        ranks = ranks_in_class(numbered(names)[0]).tolist()
        chosen = {}
        for other, name, rank in zip(nearest_first, names, ranks, strict=True):
            if rank < SHOT and name in (label, *rivals):
                chosen[other] = name
        return chosen


def _as_url(picture: Image.Image) -> str:
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=88)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
