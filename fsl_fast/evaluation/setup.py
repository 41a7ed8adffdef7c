"""An encoder on a split of a data set, on which methods are tested."""

import copy
import logging
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fsl_fast._utils.batches import free_memory
from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError
from fsl_fast._utils.process_group import ProcessGroup
from fsl_fast._utils.randomness import seeded_torch, stream_key
from fsl_fast.datasets.augment import augment, augment_photos
from fsl_fast.datasets.evaluation_sampler import DEFAULT_WAY, EvaluationSampler, Size
from fsl_fast.datasets.images import Data, ImageSet, row_classes
from fsl_fast.datasets.mapped import MappedImages
from fsl_fast.datasets.sources import DataSource, load_data, stores_embeddings
from fsl_fast.datasets.splits import recorded_splits
from fsl_fast.datasets.whole_test import WholeTestSampler
from fsl_fast.encoders.backbones import DEFAULT_ENCODER, backbone_name, from_library, warn_if_random
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.plain import Pixels
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import Network
from fsl_fast.encoders.pipeline import encode_data
from fsl_fast.encoders.precision import resolve_precision
from fsl_fast.evaluation.episodes import Evaluator, with_unknown_classes
from fsl_fast.evaluation.episodes_page import episodes_page
from fsl_fast.evaluation.fine_tuned import Augmenter, FineTuned
from fsl_fast.evaluation.metrics import ci95
from fsl_fast.evaluation.protocol import (
    all_way_split,
    default_split,
    load_test_data,
    sharing_classes,
    splits_share_classes,
    warn_if_seen,
)
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.inference.calibration import Prior
from fsl_fast.inference.episodes import EmbeddedEpisodes, Sampler
from fsl_fast.io.load_options import AS_FOUND, LoadOptions
from fsl_fast.methods import MethodSource, method_name
from fsl_fast.methods.base import Method, check_way
from fsl_fast.methods.models import build_network, choose_method, with_backend
from fsl_fast.store.encoder_record import EncoderRecord, check_same_encoder
from fsl_fast.store.features import Features
from fsl_fast.training.fine_tuning import FineTuning
from fsl_kernels import dispatch

EVERY = "all"  # as the way or the number of queries
DATA_SHARE = 0.25  # of a GPU's free memory, which the images may take

logger = logging.getLogger(__name__)


class EvaluationSetup:
    """An encoder and the images to test on. Each is embedded once, whatever methods and episodes are then tested.

    The parameters are those of `evaluate`. `class_splits` names the classes of each split, in place of the data's own.
    With `whole_test`, data whose splits share their classes gives examples from one split and queries from another.
    With `all_way` too, classes are not held out unless the data or a run does so.
    """

    def __init__(
        self,
        model: Method | None,
        data: DataSource | None,
        *,
        backbone: str | nn.Module | None = None,
        split: str | None = None,
        rotations: bool | None = None,
        image_size: int | None = None,
        metadata: str | Path | None = None,
        groups: Any = None,
        skip_broken: bool = False,
        class_splits: Mapping[str, Sequence[str]] | None = None,
        load_options: LoadOptions = AS_FOUND,
        seed: int = 0,
        device: str | torch.device | None = None,
        backend: str = "auto",
        precision: str = "float32",
        distributed: bool = False,
        whole_test: bool = False,
        all_way: bool = False,
    ) -> None:
        self.group = ProcessGroup.of(distributed)
        backbone = _backbone_to_score(model, backbone, data, image_size)
        self.device = choose_device(device or _device_of(model))
        dispatch.resolve(backend, self.device)  # a backend that cannot run is refused before the data is read
        self.seed = seed
        self.backend = backend
        self.config = model.run_config if model else None
        self._skip_broken = skip_broken
        self._load_options = load_options

        with seeded_torch(seed, self.device), sharing_classes() if whole_test else nullcontext():
            backbone = from_library(backbone)
            self.data = load_test_data(
                data, self.config, backbone, image_size, metadata, skip_broken, load_options.as_json(), groups
            )
        if class_splits:
            splits = recorded_splits(self.data.images.names, class_splits)
            self.data = replace(self.data, class_splits=splits, splits_drawn=False)
        is_split_by_image = whole_test and splits_share_classes(self.data)
        choose_split = all_way_split if all_way or is_split_by_image else default_split
        self.split = split or choose_split(self.data, self.config)
        self.is_split_by_image = is_split_by_image and self.split in ("train", "trainval")
        self.rotations = self.data.rotations if rotations is None else rotations
        self.images = _placed(self.data.split(self.split, rotations=self.rotations), self.device)

        with seeded_torch(seed, torch.device("cpu")):
            self.network, self.info = (model, model.info) if model else build_network(backbone, self.images)
        warn_if_seen(self.config, self.network.backbone, self.data, self.split)
        self.precision = resolve_precision(self.network.backbone, precision, self.device)
        self._features: dict[nn.Module | None, Features] = {}  # by what has made them; None for stored layers
        self._kept_rows: Tensor | None = None

    def on_split(self, split: str, data: Data | None = None) -> "EvaluationSetup":
        """Return a setup of the same encoder on another split, of this data or of what `load_alike` gave."""
        other = copy.copy(self)
        other.data = data or self.data
        other.split = split
        other.images = _placed(other.data.split(split, rotations=self.rotations), self.device)
        other._features = {}
        other._kept_rows = None
        return other

    def load_alike(self, source: DataSource, groups: Any = None) -> Data:
        """Load a separate test set in the way in which the data was read, and refuse one of another form."""
        shape, is_lazy = self.images.shape, isinstance(self.network.backbone, LibraryModel)
        # Without a decoding, images in memory keep their form, and are only resized.
        size = shape[-1] if self.data.decoding is None and len(shape) == 3 and shape[1] == shape[2] else None
        with seeded_torch(self.seed, self.device), sharing_classes():
            data = load_data(
                source,
                size,
                self.data.decoding,
                read_once=is_lazy,
                finds_value_mapping=False,
                groups=groups,
                skip_broken=self._skip_broken,
                load_options=self._load_options,
            )
        if (data.images.groups is None) != (self.images.groups is None):
            raise InputError(f"Give the groups of both {self.data.name} and {data.name}, or of neither.")
        check_same_encoder(self.data.encoder, self.data.name, data.encoder, data.name)
        if data.images.shape != shape:
            raise InputError(f"{data.name} has examples of shape {data.images.shape}, and {self.data.name} of {shape}.")
        if not data.with_layers:  # examples and queries must have the same features
            self.data = replace(self.data, with_layers=None)
        return data if self.data.with_layers else replace(data, with_layers=None)

    @property
    def rows(self) -> Tensor:
        """The rows of `images` that are in use, and that `features` gives."""
        return torch.arange(sum(self.images.counts)) if self._kept_rows is None else self._kept_rows

    def keep_rows(self, rows: Tensor) -> None:
        """Use only these rows, which are in order. It suits a separate test set, and the examples that go with one."""
        self._kept_rows = rows
        self._features = {}

    def encoder_record(self) -> EncoderRecord | None:
        """Return the description of the encoder, or of the one that made the stored embeddings."""
        if len(self.images.shape) != 3:
            return self.data.encoder if isinstance(self.network.backbone, Pixels) else None
        return self._encoder(Network(self.network.backbone), self.images).record

    def method(self, method: MethodSource | None, options: Mapping[str, Any]) -> Method:
        """Return the method with these options on the encoder. None is a run's own method, or else "proto"."""
        with seeded_torch(self.seed, torch.device("cpu")):
            return choose_method(self.network, self.info, method, options, default="proto").to(self.device)

    def features(self, method: Method) -> Features:
        """Return the features of the split's images. Methods that take them from the backbone alone share them."""
        if method.takes_layers and self.data.with_layers and isinstance(method.backbone, Pixels):
            if None not in self._features:
                stored = replace(self.data, images=replace(self.data.images, images=self.data.with_layers()))
                layers = self._in_use(stored.split(self.split).to(self.device))
                assert isinstance(layers, Tensor)
                self._features[None] = Features.of_layers(layers)
            return self._features[None]
        is_plain = method.has_one_encoder and method.takes_plain_features()
        key = method.backbone if is_plain else method
        if key not in self._features:
            self._features[key] = self._encode(Network(method.backbone) if is_plain else method)
        return self._features[key]

    def _encode(self, network: Network) -> Features:
        images = self.images
        if network.takes_patches and self.data.whole:
            whole = replace(self.data, images=self.data.whole().images)
            images = _placed(whole.split(self.split, rotations=self.rotations), self.device)
        # A small network embeds an image in less time than the cache takes to look it up.
        cached = isinstance(network.backbone, LibraryModel)
        with seeded_torch(self.seed, self.device):
            return encode_data(self._encoder(network, images), self._in_use(images), self.group, cached=cached)

    def _encoder(self, network: Network, images: ImageSet) -> Encoder:
        return Encoder.for_data(network, images.shape, self.device, self.data.decoding, self.precision)

    def _in_use(self, images: ImageSet) -> Tensor | MappedImages:
        return images.images if self._kept_rows is None else images.images[self._kept_rows]

    def test(
        self,
        method: Method,
        episodes: int,
        *,
        way: Size | None = None,
        shot: Size | None = None,
        query: int | str | None = None,
        imbalance: float | None = None,
        fit_scale: bool = False,
        open_set: bool = False,
        tuning: FineTuning | None = None,
        report: str | Path | None = None,
        queries: "EvaluationSetup | None" = None,
        names: Tensor | None = None,
        layers: bool = True,
    ) -> Evaluation:
        """Score the method on that many random episodes, and write the report if one is asked for.

        `queries` has a separate test set, and `names` a vector for each class. Without `layers`, the method gets only
        the embedding, even if it could take more.
        """
        model = with_backend(method, self.backend)
        tuned = FineTuned(model, self.images, self._augmenter(), tuning) if tuning else None
        default_way = min(DEFAULT_WAY, method.max_way or DEFAULT_WAY)
        sampler: Sampler
        if queries is not None or isinstance(query, str) or (names is not None and shot == 0):
            assert isinstance(way, int) and isinstance(shot, int)
            sampler = self._whole_test_sampler(way, shot, None if isinstance(query, str) else query, queries)
        else:
            sampler = EvaluationSampler(
                tuned.numbered if tuned else self.images,
                way=way,
                shot=shot,
                query=query,
                imbalance=imbalance,
                seed=self.seed,
                default_way=default_way,
            )
        check_way(method, sampler.way)
        open_set_sampler = with_unknown_classes(sampler) if open_set else None
        prior = Prior.of(method, is_trained=method is self.network) if fit_scale else None
        if tuned:
            assert isinstance(sampler, EvaluationSampler)
            embedded = EmbeddedEpisodes.of(tuned, sampler, self.group)
        else:
            features = self.features(method)
            test_features = queries.features(method) if queries else None
            if not layers:
                features = features.without_layers()
                test_features = test_features.without_layers() if test_features else None
            embedded = EmbeddedEpisodes.of_features(model, sampler, features, test_features, names)
        evaluator = Evaluator(embedded, prior, open_set_sampler)
        with seeded_torch(self.seed, self.device):
            accuracies, reliability, aurocs = evaluator.measure(episodes, self.group)

        result = Evaluation(
            accuracy=accuracies.mean().item(),
            ci95=ci95(accuracies),
            calibration_error=reliability.error,
            auroc=aurocs.mean().item() if open_set else None,
            way=sampler.way,
            shot=sampler.shot,
            query=sampler.query,
            episodes=episodes,
            seed=self.seed,
            dataset=self.data.name,
            split=self.split,
            rotations=self.rotations,
            method=method_name(method),
            options=dict(method.options),
            finetune=bool(tuning),
            fit_scale=fit_scale,
            backbone=backbone_name(method.backbone),
            image_size=self.images.shape[-1] if len(self.images.shape) == 3 else None,
            trained_on=self.config.trained_on if self.config else None,
            training_dataset=self.config.dataset if self.config else None,
            accuracies=tuple(accuracies.tolist()),
            min_way=sampler.min_way,
            min_shot=sampler.min_shot,
            imbalance=sampler.imbalance,
            is_capped=sampler.is_capped,
            transductive=method.transductive,
            groups=None if self.images.groups is None else len(set(self.images.groups.tolist())),
        )
        if report is not None and self.group.is_main:
            summary = [line.strip() for line in str(result).splitlines()]
            with seeded_torch(self.seed, self.device):
                page = episodes_page(evaluator, episodes, reliability, summary)
            page.write(Path(report).expanduser())
        return result

    def _whole_test_sampler(
        self, way: int, shot: int, query: int | None, queries: "EvaluationSetup | None"
    ) -> WholeTestSampler:
        test_classes = None
        if queries is not None:
            ids = {name: index for index, name in enumerate(self.images.names)}
            own_ids = torch.tensor([ids.get(name, -1) for name in queries.images.names])
            test_classes = own_ids[row_classes(queries.images)[queries.rows]]
        return WholeTestSampler(
            self.images,
            way=way,
            shot=shot,
            query=query,
            seed=self.seed,
            test_classes=test_classes,
            embedded_rows=self._kept_rows,
        )

    def _augmenter(self) -> Augmenter:
        """Return the augmentation that fine-tuning applies to an episode's support images."""
        key = stream_key("finetune", self.seed)
        transform = augment_photos if self.data.photos else partial(augment, mirror=False)
        return lambda views, step: transform(views, key, step)


def _device_of(model: Method | None) -> str | torch.device:
    """Return where the model is. One without weights counts as on the default device, and no model gives "auto"."""
    if not model:
        return "auto"
    return next(model.parameters(), torch.empty(0)).device


def _placed(images: ImageSet, device: torch.device) -> ImageSet:
    """Move the images to the device. Those that would crowd a GPU stay on the host, and go there batch by batch."""
    pixels = images.images
    is_upload = device.type == "cuda" and len(images.shape) == 3
    if is_upload and isinstance(pixels, Tensor) and pixels.nbytes > DATA_SHARE * free_memory(device):
        images = replace(images, images=MappedImages.of(pixels))
    return images.to(device)


def _backbone_to_score(
    model: Method | None, backbone: str | nn.Module | None, data: DataSource | None, image_size: int | None
) -> str | nn.Module:
    """Return the model's backbone, the given one or the default, and refuse arguments that contradict each other."""
    if model is not None:
        if not isinstance(model, Method):
            raise InputError(f"model must be what train or load_run returns, not a {type(model).__name__}.")
        if backbone is not None or image_size is not None:
            raise InputError("A run has its own backbone and image size. Leave out the run, or those flags.")
        return model.backbone
    if backbone is None and data is None:
        raise InputError("Say what to score: a run folder, or --data, or --backbone with pixels or a pretrained model.")
    if backbone is None and not stores_embeddings(data):
        logger.info("Encoder: %s (the default)", DEFAULT_ENCODER)
        return DEFAULT_ENCODER
    warn_if_random(backbone)
    return "pixels" if backbone is None else backbone
