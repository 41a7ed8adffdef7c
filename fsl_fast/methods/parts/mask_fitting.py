"""Fits the head of a segmenter. Whatever is chosen, is chosen on held-out photos."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fsl_fast._utils.transfers import to_device
from fsl_fast.io.marks.legend import UNMARKED
from fsl_fast.methods.parts.edges import filter_responses, guided_upsample
from fsl_fast.methods.parts.faint_finds import HeldOutFinds, choose_thresholds, without_faint_finds
from fsl_fast.methods.parts.mask_head import MaskHead
from fsl_fast.methods.parts.patch_bank import whitening_of
from fsl_fast.methods.parts.patch_votes import MarkedPatches, PatchVotes
from fsl_fast.methods.parts.pixel_network import PixelNetwork, PixelSamples
from fsl_fast.methods.scores import HeldOut
from fsl_fast.store.features import PATCH_PIXELS, Patches
from fsl_fast.store.marks import marked_numbers, shapes_of, whole_legend

MAX_FOLDS = 5
MAX_HELD_OUT = 20  # photos
BLOCK = 8  # patches along the side of a piece that is held out of a lone photo
STRENGTHS = (0.5, 0.0, 1.0)  # of the pixel network's corrections. The first stands unless photos speak against it
CLEAR_GAIN = 0.015  # in mean IoU. Examples are more like each other than new photos are, which favours corrections
MIN_MARKED = 0.5  # of the pixels, below which the marks are taken for strokes
USUAL_CONFIDENCE = 0.75
UNKNOWN_QUANTILE = 0.02  # of the similarity of held-out finds
UNKNOWN_MARGIN = 0.35  # below that quantile, as a share of it
WIDE_MARGIN = 0.6  # for the pieces of a lone photo and for strokes, which are more alike than what will come


class _HeldOutVotes(NamedTuple):
    """What the patches of other photos make of one photo, or what the rest of a lone photo makes of a piece."""

    photo: int
    fold: int
    probabilities: Tensor  # [1, classes, rows, columns]
    similarity: Tensor  # [1, rows, columns]
    is_possible: Tensor  # [classes]: whether those that voted have the class


@dataclass
class MaskFit:
    """The marked photos of a segmenter, and the steps by which `head` fits a `MaskHead` to them."""

    photos: Sequence[Patches]
    device: torch.device
    backend: str
    progress: Callable[[str, int, int], None] | None = None

    def __post_init__(self) -> None:
        marks = [photo.marks for photo in self.photos if photo.marks is not None]
        numbers, background = marked_numbers(marks), whole_legend(marks).background
        self.num_classes = len(numbers)
        self.background = numbers.index(background) if background in numbers else None
        self._label_of_number = torch.full((UNMARKED + 1,), -1)
        self._label_of_number[numbers] = torch.arange(len(numbers))
        self._marks = marks
        shapes = shapes_of(marks)
        self.are_single = [number in shapes and shapes[number].are_single for number in numbers]
        self.patches = [MarkedPatches(photo.rows, self._shares(index)) for index, photo in enumerate(self.photos)]

    def head(self, folds: Sequence[Tensor]) -> MaskHead:
        """Return the head. `folds` are the photos that must be held out together."""
        whitening = whitening_of(self.photos, self.device)
        true_sizes = self._sizes_behind_strokes(whitening)
        votes = PatchVotes.of(self.patches, whitening, true_sizes)
        trials = list(self._hold_out_photos(folds, true_sizes))
        is_held_out = bool(trials)
        if not is_held_out:
            trials = list(self._hold_out_pieces(whitening, true_sizes))
        can_choose = is_held_out and true_sizes is None  # strokes keep away from the edges, where the doubt is

        is_background = torch.tensor([label == self.background for label in range(self.num_classes)]).float()
        head = MaskHead(
            votes,
            self._on_device(PixelNetwork.untrained(self.num_classes)),
            torch.zeros(self.num_classes, device=self.device),
            torch.tensor(self.are_single, device=self.device),
            self._min_similarity(trials, UNKNOWN_MARGIN if can_choose else WIDE_MARGIN),
            to_device(is_background, self.device),
            self.backend,
            self.photos,
            HeldOut.empty(1, self.device),
        )
        if not trials:
            return head
        trials = [
            trial._replace(probabilities=head.unknown_as_background(trial.probabilities, trial.similarity))
            for trial in trials
        ]
        # How many pixels of its class a marked one stands for.
        weights = torch.ones(self.num_classes)
        if true_sizes is not None:
            weights = true_sizes / torch.cat([patches.shares for patches in self.patches]).sum(0)
        samples = [self._samples(trial, weights) for trial in trials]
        network = PixelNetwork.trained(PixelSamples.cat(samples))
        of_folds = self._networks_of_folds(trials, samples) if is_held_out else {0: self._on_device(network)}
        strength = self._best_strength(trials, of_folds) if can_choose else STRENGTHS[0]

        def answers() -> Iterator[tuple[Tensor, Tensor]]:
            for trial in trials:
                plain, correction = self._logits(trial, of_folds[trial.fold])
                yield (plain + strength * correction).softmax(1), self._labels(trial.photo).to(self.device)

        found = [HeldOutFinds.of(scores[0], truth, head.are_single) for scores, truth in answers()]
        marked = [self._as_finds(trial.photo, head.are_single) for trial in trials] if true_sizes is None else []
        thresholds = to_device(choose_thresholds(found, marked, self.are_single) * (1 - is_background), self.device)
        network = self._on_device(network._replace(strength=torch.tensor(strength)))
        head = replace(head, network=network, thresholds=thresholds)
        if not is_held_out:
            return head
        cleaned = ((without_faint_finds(scores, thresholds, head.are_single), truth) for scores, truth in answers())
        confusions = [self._confusion(scores, truth) for scores, truth in cleaned]
        return replace(head, held_out=self._held_out(trials, torch.stack(confusions)))

    # The marks

    def _labels(self, photo: int) -> Tensor:
        """Return each pixel's index among the classes, or −1 where it is unmarked."""
        return self._label_of_number[self._marks[photo].numbers.long()]

    def _shares(self, photo: int, labels: Tensor | None = None) -> Tensor:
        """Return `[P, classes]`: each class's share of each patch."""
        if labels is None:
            labels = self._labels(photo)
        of_patches = functional.pixel_unshuffle(labels[None] + 1, PATCH_PIXELS).flatten(1).T
        counts = torch.zeros(len(of_patches), self.num_classes + 1)
        return counts.scatter_add_(1, of_patches, torch.ones(of_patches.shape))[:, 1:] / PATCH_PIXELS**2

    def _as_finds(self, photo: int, are_single: Tensor) -> HeldOutFinds:
        """Return a photo's marks as if they had been found."""
        labels = self._labels(photo).to(self.device)
        is_marked = labels == torch.arange(self.num_classes, device=self.device)[:, None, None]
        return HeldOutFinds.of(USUAL_CONFIDENCE * is_marked, labels, are_single)

    def _pixels(self, photo: int) -> Tensor:
        pixels = self.photos[photo].pixels
        assert pixels is not None
        return to_device(pixels[None], self.device).float() / 255

    def _grids(self, photo: int) -> Tensor:
        return to_device(self.photos[photo].rows, self.device).unflatten(0, self.photos[photo].grid)[None]

    def _sizes_behind_strokes(self, whitening: Tensor) -> Tensor | None:
        """Return how many patches each class has in the whole photos, if strokes have marked only a few.

        A user draws about as much of a rare class as of a common one, which would make the rare one far too likely.
        """
        marked = torch.cat([patches.shares for patches in self.patches])
        if marked.sum(1).mean() >= MIN_MARKED:
            return None
        votes = PatchVotes.of(self.patches, whitening)
        sizes = torch.zeros(self.num_classes)
        for photo in range(0, len(self.photos), math.ceil(len(self.photos) / MAX_HELD_OUT)):
            guesses = guided_upsample(votes(self._grids(photo), self.backend)[0], self._pixels(photo))
            labels = self._labels(photo)
            sizes += self._shares(photo, labels.where(labels >= 0, _best(guesses).cpu())).sum(0)
        return sizes + 1

    # Holding out

    def _hold_out_photos(self, folds: Sequence[Tensor], true_sizes: Tensor | None) -> Iterator[_HeldOutVotes]:
        folds = [fold for fold in folds if len(fold)]
        folds = [torch.cat(folds[start::MAX_FOLDS]) for start in range(min(len(folds), MAX_FOLDS))]
        for number, fold in enumerate(folds):
            rest = sorted(set(range(len(self.photos))) - set(fold.tolist()))
            if not any(self.patches[photo].shares.any() for photo in rest):
                continue
            whitening = whitening_of([self.photos[photo] for photo in rest], self.device)
            votes = PatchVotes.of([self.patches[photo] for photo in rest], whitening, true_sizes)
            for photo in fold[: MAX_HELD_OUT // len(folds)].tolist():
                probabilities, similarity = votes(self._grids(photo), self.backend)
                yield _HeldOutVotes(photo, number, probabilities, similarity, is_possible=votes.sizes.cpu() > 0)
            if self.progress:
                self.progress("Holding out", number + 1, len(folds))

    def _hold_out_pieces(self, whitening: Tensor, true_sizes: Tensor | None) -> Iterator[_HeldOutVotes]:
        """Hold out the first photo's pieces in four turns. They flatter, so they give no figure and choose little."""
        (rows, shares), (down, across) = self.patches[0], self.photos[0].grid
        is_odd_row, is_odd_column = torch.arange(down) // BLOCK % 2, torch.arange(across) // BLOCK % 2
        turns = (2 * is_odd_row[:, None] + is_odd_column).flatten()  # so that no piece has a neighbour of its turn
        probabilities = torch.zeros(1, self.num_classes, down, across, device=self.device)
        similarity = torch.zeros(1, down, across, device=self.device)
        is_possible = shares.any(0)
        for turn in turns.unique():
            rest = MarkedPatches(rows, shares * (turns != turn)[:, None])
            if not rest.shares.any():
                return
            votes = PatchVotes.of([rest], whitening, true_sizes)
            is_here = to_device((turns == turn).view(down, across), self.device)
            of_turn, similarity_of_turn = votes(self._grids(0), self.backend)
            probabilities = of_turn.where(is_here, probabilities)
            similarity = similarity_of_turn.where(is_here, similarity)
            is_possible &= votes.sizes.cpu() > 0
        yield _HeldOutVotes(0, 0, probabilities, similarity, is_possible)

    def _min_similarity(self, trials: Sequence[_HeldOutVotes], margin: float) -> Tensor:
        """Return a similarity that is well below that of nearly all marked things, in the least like photo."""
        lows = []
        is_foreground = torch.tensor([label != self.background for label in range(self.num_classes)])
        for trial in trials:
            is_thing = trial.is_possible & is_foreground
            is_known = self.patches[trial.photo].shares[:, is_thing].sum(1) > 0
            if is_known.any():
                lows.append(float(trial.similarity.cpu().flatten()[is_known].quantile(UNKNOWN_QUANTILE)))
        low = min(lows, default=-1)
        return torch.tensor(low - abs(low) * margin, device=self.device)

    # The pixel network

    def _inputs(self, trial: _HeldOutVotes) -> tuple[Tensor, Tensor]:
        pixels = self._pixels(trial.photo)
        return filter_responses(pixels), guided_upsample(trial.probabilities, pixels)

    def _samples(self, trial: _HeldOutVotes, weights: Tensor) -> PixelSamples:
        filters, probabilities = self._inputs(trial)
        samples = PixelSamples.of(filters[0], probabilities[0], self._labels(trial.photo), trial.is_possible)
        return samples._replace(weights=samples.weights * weights[samples.labels])

    def _networks_of_folds(
        self, trials: Sequence[_HeldOutVotes], samples: Sequence[PixelSamples]
    ) -> dict[int, PixelNetwork]:
        """Return for each fold a network that has seen none of its pixels."""
        networks = {}
        for fold in {trial.fold for trial in trials}:
            others = [each for trial, each in zip(trials, samples, strict=True) if trial.fold != fold]
            network = PixelNetwork.untrained(self.num_classes)
            if others:
                network = PixelNetwork.trained(PixelSamples.cat(others))
            networks[fold] = self._on_device(network)
        return networks

    def _logits(self, trial: _HeldOutVotes, network: PixelNetwork) -> tuple[Tensor, Tensor]:
        filters, probabilities = self._inputs(trial)
        return network.plain_logits(probabilities), network.correction_of_maps(filters, probabilities)

    def _best_strength(self, trials: Sequence[_HeldOutVotes], networks: dict[int, PixelNetwork]) -> float:
        confusions = torch.zeros(len(STRENGTHS), self.num_classes, self.num_classes, dtype=torch.int64)
        for trial in trials:
            plain, correction = self._logits(trial, networks[trial.fold])
            truth = self._labels(trial.photo).to(self.device)
            confusions += torch.stack([self._confusion(plain + each * correction, truth) for each in STRENGTHS])
        scores = iou_of(confusions).nan_to_num().mean(1)
        scores[0] += CLEAR_GAIN
        return STRENGTHS[int(scores.argmax())]

    def _on_device(self, network: PixelNetwork) -> PixelNetwork:
        return PixelNetwork(*(to_device(weight, self.device) for weight in network))

    # Measuring

    def _confusion(self, scores: Tensor, truth: Tensor) -> Tensor:
        """Return how many pixels of each true class get each answer."""
        count = self.num_classes
        pairs = (truth + 1) * count + _best(scores)
        return pairs.flatten().bincount(minlength=(count + 1) * count)[count:].view(count, count).cpu()

    def _held_out(self, trials: Sequence[_HeldOutVotes], confusions: Tensor) -> HeldOut:
        indices = torch.tensor([trial.photo for trial in trials])
        similarity = torch.cat([trial.similarity.mean((1, 2)) for trial in trials])[None]
        targets = torch.zeros(len(trials), dtype=torch.int64, device=self.device)
        return HeldOut(indices, targets, torch.zeros_like(similarity)[..., None], similarity, confusions)


def iou_of(confusions: Tensor) -> Tensor:
    """Return each class's intersection over union, from `[..., true, found]` counts. It is NaN where neither is."""
    both = confusions.diagonal(0, -2, -1)
    return both / (confusions.sum(-1) + confusions.sum(-2) - both)


def _best(scores: Tensor) -> Tensor:
    """Return the best class of each pixel of one photo. On a CPU, `argmax` over that axis is many times slower."""
    return scores[0].max(0).indices
