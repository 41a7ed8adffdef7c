"""A classifier's parameters, and what it can do before it is fitted."""

import os
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fsl_fast._utils.arguments import as_python, check_types
from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast.classifier.embedding_job import write_embedded
from fsl_fast.classifier.encoder_choice import EncoderRequest
from fsl_fast.classifier.examples import Examples, as_image_file, read_examples, read_unlabelled, read_with_any_labels
from fsl_fast.classifier.extractor import FeatureExtractor
from fsl_fast.classifier.fitted import Fitted
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.io.decoding import DecodedFile
from fsl_fast.io.load_options import KEYWORDS, LoadOptions
from fsl_fast.io.splits import FOR_SUPPORT
from fsl_fast.methods import MethodSource, merged_options, method_name
from fsl_fast.methods.base import Method
from fsl_fast.store.encoder_record import EncoderRecord
from fsl_fast.store.feature_set import FeatureSet

SHORT_FORMS = ("metric", "k", "prototypes")  # of `method_options`


class ClassifierParameters:
    """The part of `FewShotClassifier` that needs no support set: its parameters, and the encoder that they choose."""

    _extractor: FeatureExtractor  # set by `fit`, `load` and `load_encoder`
    _parameters_then: EncoderRequest  # what the parameters asked for at that time

    def __init__(
        self,
        *,
        backbone: str | nn.Module | None = None,
        model: str | Path | Method | None = None,
        method: MethodSource | None = None,
        metric: str | None = None,
        k: int | None = None,
        prototypes: int | None = None,
        method_options: dict[str, Any] | None = None,
        multi_label: bool | None = None,
        unknown: float | None = None,
        pass_bad: float | None = None,
        anomaly_threshold: float | None = None,
        trust_good: bool = False,
        pixel_size: float | str | None = None,
        image_size: int | None = None,
        pad: bool = False,
        crop: bool = False,
        finetune: bool = False,
        finetune_steps: int | None = None,
        finetune_lr: float | None = None,
        skip_broken: bool = False,
        value_range: Any = None,
        bands: Any = None,
        path_column: str | int | None = None,
        label_column: str | int | None = None,
        encoding: str | None = None,
        seed: int = 0,
        device: str | torch.device = "auto",
        backend: str = "auto",
        precision: str = "auto",
        progress: Callable[[str, int, int], None] | None = None,
    ) -> None:
        self.backbone = backbone
        self.model = model
        self.method = method
        self.metric = metric
        self.k = k
        self.prototypes = prototypes
        self.method_options = method_options
        self.multi_label = multi_label
        self.unknown = unknown
        self.pass_bad = pass_bad
        self.anomaly_threshold = anomaly_threshold
        self.trust_good = trust_good
        self.pixel_size = pixel_size
        self.image_size = image_size
        self.pad = pad
        self.crop = crop
        self.finetune = finetune
        self.finetune_steps = finetune_steps
        self.finetune_lr = finetune_lr
        self.skip_broken = skip_broken
        self.value_range = value_range
        self.bands = bands
        self.path_column = path_column
        self.label_column = label_column
        self.encoding = encoding
        self.seed = seed
        self.device = device
        self.backend = backend
        self.precision = precision
        self.progress = progress

    @property
    def device_(self) -> torch.device:
        """The device that `device` stands for on this machine."""
        return choose_device(self._current_extractor().request.device)

    @property
    def load_options(self) -> LoadOptions:
        """The parameters that say how files are read."""
        options = LoadOptions.of(*map(self._parameter, KEYWORDS))
        wants_one_class = self._parameter("multi_label") is False
        # It is the task that asks for sets of labels, since other jobs read with these options too.
        return replace(options, multi_label=False if wants_one_class else None, has_multi_label_flag=True)

    def embed(self, examples: Any) -> np.ndarray:
        """Return each image's embedding. It needs no fit, but images of over 8 bits then need `value_range`.

        Parameters
        ----------
        examples : path or sequence
            Images in any form that `predict` takes.

        Returns
        -------
        ndarray of shape [images, width]

        Examples
        --------
        >>> FewShotClassifier().embed("new").shape
        (4, 384)
        """
        images = self._read(examples, labelled=False)
        extractor = self._plain_extractor()
        extractor.check_range_is_set(images)
        return extractor.extract(images).vectors().numpy()

    def save_embeddings(
        self,
        images: str | Path | Iterable[str | Path],
        path: str | Path,
        *,
        dtype: str = "float32",
        labels: bool = True,
        layers: bool = True,
        overwrite: bool = True,
        distributed: bool = False,
    ) -> dict[str, Any]:
        """Write the embeddings of images with their paths and labels, as `fslfast embed` does. It needs no fit.

        Parameters
        ----------
        images : path, or several
            Folders, zips or tables.
        path : str or Path
            A name that ends in `.safetensors` or `.npz`.
        dtype : {"float32", "float16"}, default="float32"
            The type in which they are stored.
        labels : bool, default=True
            Whether class folders give labels. Otherwise every image is taken, whatever its folder.
        layers : bool, default=True
            Whether to store the features of the encoder's other layers too, which `lda` uses.
        overwrite : bool, default=True
            Whether a file that exists is replaced.
        distributed : bool, default=False
            Under torchrun, whether each process writes a shard.

        Returns
        -------
        dict
            The `files` that were written, and the numbers of `rows`, `classes` and `skipped` images.

        Examples
        --------
        >>> FewShotClassifier().save_embeddings("support", "support.safetensors")["rows"]
        15
        """
        paths = as_list(images)
        if not paths or not all(isinstance(each, str | os.PathLike) for each in paths):
            raise InputError("images must be the path of a folder, a zip or a table, or a list of paths.")
        read = read_with_any_labels if labels else read_unlabelled
        return write_embedded(
            self._plain_extractor(),
            read(paths, replace(self.load_options, has_multi_label_flag=False)),
            Path(path).expanduser(),
            dtype=dtype,
            layers=layers,
            overwrite=overwrite,
            group=ProcessGroup.of(distributed),
        )

    def load_encoder(self, examples: Any) -> EncoderRecord:
        """Load the encoder for photos like these, and keep it for `encode`, `decode` and `with_examples`.

        These four are for a program that fits again and again on one set of photos, as the labelling page does.

        Parameters
        ----------
        examples : path or sequence
            Images. None is encoded. They settle what the parameters leave open, such as the range of 16-bit values.

        Returns
        -------
        EncoderRecord
            The encoder's `name`, its `width`, and how it reads images.

        Examples
        --------
        >>> classifier = FewShotClassifier()
        >>> classifier.load_encoder("new").width
        384
        """
        images = self._read(examples, labelled=False)
        extractor = self._extractor_of_images()
        encoder = extractor.encoder_for(images)
        if encoder is None:
            raise InputError("An encoder is chosen for images, and these are embeddings.")
        if encoder.network.zero_shot:
            raise InputError("A zeroshot run takes no labelled photos. Leave out --model.")
        encoder.network.eval()  # for good, since threads that set and reset the mode would do so under each other
        if extractor is not getattr(self, "_extractor", None):
            self._keep(extractor)
        return encoder.record

    def encode(self, examples: Any) -> FeatureSet:
        """Return all the features that the method takes. Other methods accept them in place of the images.

        Parameters
        ----------
        examples : path or sequence
            Images. One that cannot be read is an error, even with `skip_broken`.

        Returns
        -------
        FeatureSet
            The features in order, with the images' paths and the record of the encoder.

        Examples
        --------
        >>> features = classifier.encode(paths)
        >>> classifier.with_examples(features, labels).predict(features)
        """
        extractor = self._extractor_of_images()
        images = self._read(examples, labelled=False)
        return extractor.extract(images, layers=extractor.request.wants_layers, may_skip=False)

    def decode(self, image: Any) -> DecodedFile:
        """Decode one image ahead of its use, so that other threads can do that while the encoder works.

        Parameters
        ----------
        image : path, PIL image or array
            The image.

        Returns
        -------
        DecodedFile
            The classifier accepts it in place of the image.

        Examples
        --------
        >>> classifier.predict([classifier.decode("new/1.jpg")])
        array(['crazing'], dtype='<U9')
        """
        encoder = self._loaded_encoder()
        if encoder is None or encoder.decoding is None:
            raise InputError("There is no encoder of images to decode for. Call fit, load or load_encoder first.")
        file = as_image_file(image)
        decoded = encoder.decode(file, file.content())
        return DecodedFile(file.path, file.read, file.is_file, decoded=decoded, decoder_key=encoder.decoder_key)

    def _loaded_encoder(self) -> Encoder | None:
        return self._current_extractor().encoder

    def _keep(self, extractor: FeatureExtractor) -> None:
        self._extractor = extractor
        self._parameters_then = self._new_extractor().request

    def _has_extractor_of_parameters(self) -> bool:
        """Return whether it has kept an extractor, and the parameters that chose it are unchanged."""
        return hasattr(self, "_extractor") and self._parameters_then == self._new_extractor().request

    def _read(self, examples: Any, *, labelled: bool) -> Examples:
        return read_examples(examples, labelled=labelled, load_options=self.load_options, splits=FOR_SUPPORT)

    def _new_extractor(self, **changes: Any) -> FeatureExtractor:
        """Return an extractor for the parameters as they are now, with these changes to its request."""
        check_types(ClassifierParameters.__init__, vars(self))
        short_forms = {name: getattr(self, name) for name in SHORT_FORMS if getattr(self, name) is not None}
        request = EncoderRequest(
            model=self.model,
            backbone=self.backbone,
            image_size=self._parameter("image_size"),
            pad=self._parameter("pad"),
            crop=self._parameter("crop"),
            seed=self._parameter("seed"),
            device=self._parameter("device"),
            method=self._parameter("method"),
            options=merged_options(short_forms, self.method_options),
            precision=self._parameter("precision"),
            value_mapping=self.load_options.value_mapping,
        )
        request = replace(request, **changes)
        return FeatureExtractor(request, None, self.skip_broken, self.progress, given_mapping=request.value_mapping)

    def _current_extractor(self) -> FeatureExtractor:
        """Return the extractor that it has kept, or else a new one.

        A fitted classifier keeps its own, and takes over only those parameters that may change after a fit.
        """
        if not (hasattr(self, "classes_") or self._has_extractor_of_parameters()):
            return self._new_extractor()
        extractor = self._extractor
        extractor.skip_broken = self.skip_broken
        extractor.progress = self.progress
        extractor.set_value_mapping(self.load_options.value_mapping)
        return extractor

    def _extractor_of_images(self) -> FeatureExtractor:
        """Return the current extractor. After a fit on stored embeddings, it has their encoder and their range."""
        extractor = self._current_extractor()
        fitted: Fitted | None = getattr(self, "_state", None)
        if fitted is not None:
            extractor.follow(fitted.support)
        return extractor

    def _plain_extractor(self) -> FeatureExtractor:
        """Return an extractor of the encoder's usual embeddings, whatever the method."""
        if hasattr(self, "classes_") or self._has_extractor_of_parameters():
            return self._extractor_of_images().without_patches()
        return self._new_extractor(allows_patches=False)

    def _parameter(self, name: str) -> Any:
        """Return a parameter as a Python value, since a parameter grid gives NumPy's numbers."""
        return as_python(getattr(self, name))


def parameters_of(encoder: Encoder | None, fitted: Fitted) -> dict[str, Any]:
    """Return the parameters with which a clone of a loaded classifier is fitted alike, but for any fine-tuning."""
    options = dict(fitted.method.options)
    parameters: dict[str, Any] = {name: options.pop(name) for name in SHORT_FORMS if name in options}
    usual_options = vars(type(fitted.method)).get("untrained_options", {})
    if encoder and encoder.is_run:
        usual_options = vars(encoder.network)["options"]
    options = {name: value for name, value in options.items() if (name, value) not in usual_options.items()}
    parameters["method"] = method_name(fitted.method)
    parameters["method_options"] = options or None
    parameters |= fitted.task.parameters
    parameters["unknown"] = fitted.unknown
    parameters["pass_bad"] = fitted.inspection.pass_bad
    parameters["anomaly_threshold"] = fitted.inspection.anomaly_threshold
    parameters["trust_good"] = fitted.trust_good
    parameters["pixel_size"] = None if fitted.pixel_size is None else str(fitted.pixel_size)
    parameters["seed"] = fitted.seed
    if encoder is None:
        return parameters

    # Only "auto" gives float32 together with the faster decoding.
    is_auto = encoder.precision == "float32" and not encoder.decodes_exactly
    parameters["precision"] = "auto" if is_auto else encoder.precision
    if encoder.is_run:
        parameters["model"] = encoder.network
    else:
        parameters["backbone"] = encoder.network.backbone
    if encoder.decoding:
        parameters["pad"] = encoder.decoding.fit == "pad"
        parameters["crop"] = encoder.decoding.crops
        parameters["image_size"] = encoder.patch_side or (None if encoder.is_run else encoder.decoding.size)
        mapping = encoder.decoding.value_mapping
        parameters["bands"] = mapping.bands
        if not mapping.doubted_top:  # otherwise the range was found, and giving it would settle that doubt
            parameters["value_range"] = mapping.value_range
    return parameters


def as_list(given: Any) -> list[Any]:
    """Return one value, or an array or a collection of them, as a list of Python values."""
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | os.PathLike) or not isinstance(given, Iterable):
        return [given]
    return [item.tolist() if hasattr(item, "tolist") else item for item in given]
