"""A Matching Network one level down: each patch of a query finds its nearest among all the patches of each class."""

from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from fsl_fast._utils.tensors import in_float32
from fsl_fast.methods.base import USUAL_COSINE_SCALE, Info, Validation
from fsl_fast.methods.lda import LDA
from fsl_fast.methods.parts.coreset import coreset, max_regions
from fsl_fast.methods.parts.groups import folds_of_examples
from fsl_fast.methods.parts.head import Classifier
from fsl_fast.methods.parts.patch_bank import whitening_of
from fsl_fast.methods.parts.patch_head import PatchHead, PatchSupport, held_out_evidence
from fsl_fast.methods.patch_method import PatchMethod
from fsl_fast.store.features import Features

FOLDS = 5  # of an episode; a classifier chooses its own
MAX_HELD_OUT = 60  # photos, unless a threshold needs more


class PatchMatching(PatchMethod):
    """Classifies a photo by four rules on its patches, which held-out photos weigh. It has no options.

    With one class, its score says how anomalous a photo is.
    """

    validates_itself: ClassVar[bool] = True

    def __init__(self, backbone: nn.Module, info: Info) -> None:
        super().__init__(backbone, info)

    def condition(self, support: Features, labels: Tensor, num_classes: int) -> PatchHead:  # type: ignore[override]
        return self.condition_validated(support, labels, num_classes, Validation(lambda: _folds(labels.cpu())))

    def condition_validated(
        self, support: Features, labels: Tensor, num_classes: int, validation: Validation
    ) -> PatchHead:
        assert support.patches is not None
        photos, labels = list(support.patches), labels.cpu()
        with in_float32(support.embedding):
            whitening = validation.state.get("whitening")
            if whitening is None:
                whitening = whitening_of(photos, support.embedding.device)
            whitening = whitening.to(support.embedding.device)
            kept = coreset(photos, labels.tolist(), whitening, self.backend, validation.progress)
            examples = PatchSupport(
                support.as_rows(),
                photos,
                kept,
                labels,
                num_classes,
                self._discriminant,
                self.backend,
                max_regions(kept),
                validation.ignored,
            )
            folds = [] if validation.state else validation.folds()
            limit = max(MAX_HELD_OUT, validation.min_held_out)
            asked = _worth_asking(folds, limit, validation)
            evidence = held_out_evidence(examples, folds, asked, limit, validation.progress)
            return PatchHead.of(examples, {**validation.state, "whitening": whitening}).weighed(evidence)

    def pooled_method(self) -> LDA:
        """Return the method that scores the photos' pooled features, where they may have several labels."""
        return self._lda(self.info)

    def _discriminant(self, rows: Tensor, labels: Tensor, num_classes: int, width: int) -> Classifier:
        """Fit `lda` to the photos' pooled features, each of that width."""
        return self._lda(Info(width, num_classes)).condition(rows, labels, num_classes)

    def _lda(self, info: Info) -> LDA:
        lda = LDA(nn.Identity(), info)
        lda.backend = self.backend
        return lda

    def _scale_of_cosines(self) -> float:
        return USUAL_COSINE_SCALE  # held-out photos have set its scale, so calibration starts from a factor of 1


def _worth_asking(folds: Sequence[Tensor], limit: int, validation: Validation) -> Sequence[Tensor]:
    """Return the photos of each fold to score. Where not all can be, one shot stands for its part."""
    if validation.originals is None or sum(len(fold) for fold in folds) <= limit:
        return folds
    originals = validation.originals()
    return folds if originals is None else [fold[originals[fold] == fold] for fold in folds]


def _folds(labels: Tensor) -> Sequence[Tensor]:
    folds = folds_of_examples(labels, FOLDS)
    return [(folds == fold).nonzero()[:, 0] for fold in range(FOLDS)]
