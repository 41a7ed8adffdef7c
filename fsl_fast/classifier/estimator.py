"""`FewShotClassifier` as scikit-learn knows it."""

from typing import Any

from sklearn.base import BaseEstimator, ClassifierMixin

from fsl_fast.classifier.base import BaseFewShotClassifier


class FewShotClassifier(BaseFewShotClassifier, ClassifierMixin, BaseEstimator):
    """Classifies images or embeddings from a few labelled examples. Its parameters match `fslfast fit`'s flags.

    Examples are a sequence of image paths, PIL images or image arrays; a 2-d array of embeddings; or, with no labels,
    the path of a folder, a zip, a CSV file or stored embeddings.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags
