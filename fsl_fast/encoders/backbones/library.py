"""What the encoders from torchvision, timm and Hugging Face share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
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

    def __init__(self, name: str, network: nn.Module, config: dict[str, Any]) -> None:
        super().__init__()
        self.name, self.network, self.config = name, network, config
        self.decoding = Decoding(**config["decoding"])
        for key in ("mean", "std"):
            self.register_buffer(key, torch.tensor(config[key]).view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        with faster_linear_layers(images):
            return self.features((images - self.mean) / self.std)

    def features(self, images: Tensor) -> Tensor:
        return self.network(images)


def preprocessing(
    size: int, resized: float | None, interpolation: str, mean: Sequence[float], std: Sequence[float]
) -> dict[str, Any]:
    """`resized` is the shorter side before the crop, or None if the image is squashed to a square."""
    fit = {"fit": "squash"} if resized is None else {"fit": "crop", "crop": size / resized}
    decoding = {"size": size, "channels": len(mean), "interpolation": interpolation.lower(), **fit}
    return {"decoding": decoding, "mean": list(mean), "std": list(std)}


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
