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
    """Takes images in [0, 1], with one channel or three, and normalises them as its network expects.

    `config` is JSON that builds the same network again with no download. Each library's loader takes it back.
    """

    mean: Tensor
    std: Tensor
    num_features = 1  # that `pooled_layers` gives, each as wide as the embedding

    def __init__(self, name: str, network: nn.Module, config: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.network, self.config = name, network, config
        self.decoding = Decoding.of(config["decoding"])
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(config[key]).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        images = images.flip(1) if self.config.get("bgr") else images
        with faster_linear_layers(images):
            return self.features((images - self.mean) / self.std)

    def features(self, images: Tensor) -> Tensor:
        return self.network(images)

    def pooled_layers(self, images: Tensor) -> Tensor:
        """The embedding, and after it any further features."""
        return self(images)


def preprocessing(
    size: int, resized: float | None, interpolation: str, mean: Sequence[float], std: Sequence[float], fit: str = "crop"
) -> dict[str, Any]:
    """`resized` is the shorter side before the crop, or None if the image is only squashed to a square."""
    shaping = {"fit": "squash"} if resized is None else {"fit": fit, "crop": size / resized}
    decoding = {"size": size, "channels": len(mean), "interpolation": interpolation.lower(), **shaping}
    return {"decoding": decoding, "mean": list(mean), "std": list(std)}


def processor_steps(steps: dict[str, Any]) -> dict[str, Any]:
    """`preprocessing`, from the settings of a Hugging Face image processor."""
    shorter, crop_share = steps["size"].get("shortest_edge"), steps.get("crop_pct")
    size = shorter or steps["size"]["height"]
    if steps.get("do_center_crop"):
        size, resized = steps["crop_size"]["height"], size
    elif crop_share:  # ConvNeXt's processor, which ResNet shares, squashes from 384 pixels
        resized = int(size / crop_share) if size < 384 else None
    else:
        resized = shorter
    mean, std = (steps["image_mean"], steps["image_std"]) if steps.get("do_normalize") else ([0.0] * 3, [1.0] * 3)
    return preprocessing(size, resized, Image.Resampling(int(steps["resample"])).name, mean, std)


@contextmanager
def naming_a_bad_size(backbone: nn.Module, images: Tensor) -> Iterator[None]:
    """For a first call. Each library has its own way to fail on images of another size than its model's."""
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
