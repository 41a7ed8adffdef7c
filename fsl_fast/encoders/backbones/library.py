"""What the encoders from torchvision, timm and Hugging Face share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from fsl_fast._utils.errors import DivergedError, InputError
from fsl_fast.encoders.backbones.linear_layers import faster_linear_layers
from fsl_fast.io.decoding import Decoding


class LibraryModel(nn.Module):
    """A library's network. It takes images in [0, 1], with one channel or three, and normalises them for it.

    `config` is JSON from which the library's loader builds the same network again, with no folder and no download.
    Where more than one implementation could run the network, `config["implementation"]` says which one does.
    """

    mean: Tensor
    std: Tensor
    num_features = 1  # how many features `pooled_layers` gives, each as wide as the embedding

    def __init__(self, name: str, network: nn.Module, config: dict[str, Any]) -> None:
        super().__init__()
        self.name = name
        self.network = network
        self.config = config
        self.decoding = Decoding.of(config["decoding"])
        self.register_buffer("mean", torch.tensor(config["mean"]).view(-1, 1, 1), persistent=False)
        self.register_buffer("std", torch.tensor(config["std"]).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.config.get("bgr"):
            images = images.flip(1)
        with faster_linear_layers(images):
            return self.features((images - self.mean) / self.std)

    def features(self, images: Tensor) -> Tensor:
        """Return the embeddings of images that have been normalised."""
        return self.network(images)

    def pooled_layers(self, images: Tensor) -> Tensor:
        """Return a row for each image: its embedding, and after that any further features."""
        return self(images)


def preprocessing(
    size: int, resized: float | None, interpolation: str, mean: Sequence[float], std: Sequence[float], fit: str = "crop"
) -> dict[str, Any]:
    """Return the part of a `LibraryModel`'s config that says how to decode and normalise an image.

    `resized` is the shorter side before the crop, or None if the image is only squashed to a square.
    """
    decoding: dict[str, Any] = {"size": size, "channels": len(mean), "interpolation": interpolation.lower()}
    if resized is None:
        decoding["fit"] = "squash"
    else:
        decoding["fit"] = fit
        decoding["crop"] = size / resized
    return {"decoding": decoding, "mean": list(mean), "std": list(std)}


def processor_steps(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the `preprocessing` that the settings of a Hugging Face image processor state."""
    shorter_side = settings["size"].get("shortest_edge")
    size = shorter_side or settings["size"]["height"]
    if settings.get("do_center_crop"):
        resized = size
        size = settings["crop_size"]["height"]
    elif settings.get("crop_pct"):  # ConvNeXt's processor, which ResNet shares, squashes from 384 pixels
        resized = int(size / settings["crop_pct"]) if size < 384 else None
    else:
        resized = shorter_side
    if settings.get("do_normalize"):
        mean, std = settings["image_mean"], settings["image_std"]
    else:
        mean, std = [0.0, 0.0, 0.0], [1.0, 1.0, 1.0]
    interpolation = Image.Resampling(int(settings["resample"])).name
    return preprocessing(size, resized, interpolation, mean, std)


@contextmanager
def naming_a_bad_size(backbone: nn.Module, images: Tensor) -> Iterator[None]:
    """Turn a failure of a backbone's first call into a message about the images' size.

    Each library has its own way to fail on images of another size than its model's.
    """
    try:
        yield
    except (RuntimeError, AssertionError, ValueError) as error:
        if not isinstance(backbone, LibraryModel) or isinstance(error, torch.OutOfMemoryError | DivergedError):
            raise
        cause = str(error).partition("\n")[0]
        raise InputError(
            f"{backbone.name} cannot take rows of shape {tuple(images.shape[1:])}: {cause} "
            f"Its own --image-size is {backbone.decoding.size}."
        ) from error
