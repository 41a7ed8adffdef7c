"""`FewShotSegmenter`: the classifier with marks in place of labels, and masks in place of classes."""

import copy
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator

from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.base import BaseFewShotClassifier


class FewShotSegmenter(BaseFewShotClassifier, BaseEstimator):
    """Gives each pixel of a photo a class, from a few photos in which you have marked them.

    It has the parameters and the methods of `FewShotClassifier`. Wherever that takes labels, this takes masks.
    `classify` gives each photo's regions, with their boxes, areas and counts.

    Parameters
    ----------
    pixel_size : float or str, optional
        The side of a pixel, such as "0.05mm". Areas are then given in that unit too. It may be changed after `fit`.
    backbone, model, method, method_options, metric, k, prototypes, image_size, pad, crop, precision : optional
        The encoder and the method, as for `FewShotClassifier`. `image_size` is a photo's shorter side.
    skip_broken, value_range, bands, path_column, label_column, encoding, seed, device, backend, progress : optional
        How files are read, and where it computes, as for `FewShotClassifier`.
    unknown, pass_bad, anomaly_threshold, multi_label, trust_good, finetune, finetune_steps, finetune_lr : optional
        They are for whole photos, and have no use here.

    Attributes
    ----------
    classes_ : ndarray
        The names of the marked classes, in the order of their numbers.

    Examples
    --------
    >>> segmenter = FewShotSegmenter().fit("leaves/images", "leaves/masks")
    >>> segmenter.predict("new/1.jpg")[0].shape
    (384, 768)
    """

    def fit(  # type: ignore[override]
        self, images: Any, masks: Any, *, classes: str | Path | Iterable[str] | None = None, groups: Any = None
    ) -> Self:
        """Learn from marked photos, and measure the IoU on each while it is held out.

        Parameters
        ----------
        images : path or sequence
            A folder, a zip or a table of photos, or a sequence of paths, PIL images or arrays.
        masks : path or sequence
            A folder of mask images or of YOLO or LabelMe files, a COCO file, or a mask for each image. In a mask of
            numbers, 0 is the background and 255 is unmarked.
        classes : list, text with commas, or path, optional
            The names of the classes, in the order of their numbers.
        groups : sequence or str, optional
            The part, patient or slide that each photo shows. A group is held out whole.

        Returns
        -------
        self

        Examples
        --------
        >>> FewShotSegmenter().fit([photo], [mask], classes=["leaf", "rust"]).classes_
        array(['background', 'leaf', 'rust'], dtype='<U10')
        """
        if masks is None:
            raise InputError("Give the masks of the images.")
        return super().fit(images, masks=masks, classes=classes, groups=groups)

    def with_examples(self, images: Any, masks: Any, *, groups: Any = None) -> Self:  # type: ignore[override]
        """Return a copy that is fitted on other marked photos. This one stays as it is.

        Parameters
        ----------
        images, masks, groups : path or sequence
            As in `fit`.

        Returns
        -------
        FewShotSegmenter

        Examples
        --------
        >>> other = segmenter.with_examples("more/images", "more/masks")
        """
        return copy.copy(self).fit(images, masks, groups=groups)

    def remove(self, classes: Any = (), *, examples: Any = (), ids: Any = ()) -> Self:
        """Remove marked photos.

        Parameters
        ----------
        classes : empty
            A class is spread over the photos, and cannot be removed.
        examples, ids : paths, positions or ids
            The photos, as for `FewShotClassifier`.

        Returns
        -------
        self

        Examples
        --------
        >>> segmenter.remove(examples=["leaves/images/1.jpg"])
        """
        return super().remove(classes, examples=examples, ids=ids)

    def predict(self, images: Any) -> list[np.ndarray]:  # type: ignore[override]
        """Return an array of class numbers for each photo, at the photo's own size.

        Parameters
        ----------
        images : path or sequence
            The photos. One that cannot be read is an error even with `skip_broken`, so that the answers line up.

        Returns
        -------
        list of ndarray of uint8
            `numbers_` says which number each class has.

        Examples
        --------
        >>> (mask,) = segmenter.predict("new/1.jpg")
        >>> rust_share = (mask == segmenter.numbers_["rust"]).mean()
        """
        return list(self._predictions(images, may_skip=False).masks())

    def score(self, images: Any, masks: Any) -> float:  # type: ignore[override]
        """Return the mean IoU of the classes, as `evaluate` measures it.

        Parameters
        ----------
        images, masks : path or sequence
            The test photos and their marks, as in `fit`.

        Returns
        -------
        float

        Examples
        --------
        >>> iou = segmenter.score("test/images", "test/masks")
        """
        return float(self.evaluate(images, masks)["mean_iou"])

    @property
    def numbers_(self) -> dict[str, int]:
        """Each class's number in a mask, by its name."""
        legend = self._fitted.support.legend
        return {name: number for number, name in legend.names.items()} if legend else {}
