"""Gives each pixel a class: marked patches vote, the pixels find the edges, and faint finds are dropped."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fsl_fast._utils.tensors import in_float32
from fsl_fast.methods.parts.edges import filter_responses, guided_upsample
from fsl_fast.methods.parts.faint_finds import without_faint_finds
from fsl_fast.methods.parts.patch_votes import PatchVotes
from fsl_fast.methods.parts.pixel_network import PixelNetwork
from fsl_fast.methods.scores import HeldOut, Scores
from fsl_fast.store.features import Features, Patches

STEEPNESS = 150.0  # with which a patch goes to the background as its similarity falls below the minimum
# The head's other tensors, each with the name under which a classifier's file holds it.
STORED_NAMES = {
    "thresholds": "bars",
    "are_single": "are_single",
    "min_similarity": "least_likeness",
    "is_background": "is_background",
}


@dataclass(frozen=True)
class MaskHead:
    votes: PatchVotes
    network: PixelNetwork
    thresholds: Tensor  # [classes], for `without_faint_finds`
    are_single: Tensor  # [classes], likewise
    min_similarity: Tensor  # []: a patch that is less like the examples is none of their classes
    is_background: Tensor  # [classes]: 1 for the background, if there is one
    backend: str
    patches: Sequence[Patches]
    held_out: HeldOut

    @classmethod
    def restored(
        cls, state: Mapping[str, Tensor], patches: Sequence[Patches], device: torch.device, backend: str
    ) -> Self:
        state = {name: tensor.to(device) for name, tensor in state.items()}
        votes = PatchVotes(*(state[f"votes.{name}"] for name in PatchVotes._fields))
        network = PixelNetwork(*(state[f"network.{name}"] for name in PixelNetwork._fields))
        others = {name: state[stored] for name, stored in STORED_NAMES.items()}
        return cls(votes, network, **others, backend=backend, patches=patches, held_out=HeldOut.empty(1, device))

    def state(self) -> dict[str, Tensor]:
        state = {f"votes.{name}": tensor for name, tensor in self.votes._asdict().items()}
        state |= {f"network.{name}": tensor for name, tensor in self.network._asdict().items()}
        return state | {stored: getattr(self, name) for name, stored in STORED_NAMES.items()}

    def __call__(self, query: Features) -> Scores:
        """Score photos that share a grid. It never waits for the device."""
        grids, pixels = query.patch_grids, query.pixels.float() / 255
        with in_float32(grids):
            of_patches, similarity = self.votes(grids, self.backend)
            of_pixels = guided_upsample(self.unknown_as_background(of_patches, similarity), pixels)
            correction = self.network.correction_of_maps(filter_responses(pixels), of_pixels)
            probabilities = (self.network.plain_logits(of_pixels) + correction).softmax(1)
            probabilities = without_faint_finds(probabilities, self.thresholds, self.are_single)
        of_photos = similarity.mean((1, 2))
        return Scores(torch.zeros_like(of_photos)[:, None], of_photos, pixels=probabilities)

    def unknown_as_background(self, probabilities: Tensor, similarity: Tensor) -> Tensor:
        """Give the background those patches that are like no example. A vote alone would give them some class."""
        has_background = self.is_background.sum()
        is_unknown = (STEEPNESS * (self.min_similarity - similarity)).sigmoid()[:, None] * has_background
        return probabilities + is_unknown * (self.is_background[:, None, None] - probabilities)
