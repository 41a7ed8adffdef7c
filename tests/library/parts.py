"""What a user might bring: a data set, a backbone and a method, each as small as can be."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import TensorDataset

from fsl_fast import Method
from fsl_fast.datasets.images import ImageSet


def blobs(classes=12, each=10, noise=1.0, seed=0):
    """Images whose top rows tell the class, and whose other rows are louder noise that training learns to ignore."""
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(classes).repeat(each)
    images = noise * torch.randn(len(labels), 1, 6, 6, generator=generator)
    images[:, :, :2] = 0.1 * images[:, :, :2] + 0.5 * torch.randn(classes, 1, 2, 6, generator=generator)[labels]
    return TensorDataset(images, labels)


def noise_images(counts, size=16):
    generator = torch.Generator().manual_seed(0)
    images = torch.randint(256, (sum(counts), 1, size, size), dtype=torch.uint8, generator=generator)
    return ImageSet(images, [f"class{index}" for index in range(len(counts))], counts)


class Linear(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.weight = nn.Parameter(0.1 * torch.randn(width, 36, generator=torch.Generator().manual_seed(0)))

    def forward(self, images):
        return images.view(len(images), -1) @ self.weight.T


class NearestMean(Method):
    """A method that defines only `condition`, with an option and a weight of its own."""

    def __init__(self, backbone, info, power=1.0):
        super().__init__(backbone, info)
        self.power = power
        self.gain = nn.Parameter(torch.ones(info.width))

    def condition(self, support, labels, num_classes):
        members = nn.functional.one_hot(labels, num_classes).float()
        means = (members / members.sum(0)).T @ support
        return lambda query: (-torch.cdist(query * self.gain, means * self.gain, p=self.power)).log_softmax(-1)


def photo(seed, size=(20, 16)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def write_classes(root, classes, each):
    """A folder of class folders. `classes` is their names, or their number."""
    names = [f"class{index:02d}" for index in range(classes)] if isinstance(classes, int) else classes
    for index, name in enumerate(names):
        (root / name).mkdir(parents=True, exist_ok=True)
        for number in range(each):
            photo(1000 * index + number).save(root / name / f"{number}.png")
    return root


def look_alike(kind, number, noise=25, size=(24, 24)):
    """A picture of its class's pattern, with noise of its own."""
    pattern = np.random.default_rng(list(kind.encode())).integers(256, size=(4, 4, 3), dtype=np.uint8)
    pixels = np.asarray(Image.fromarray(pattern).resize(size, Image.Resampling.NEAREST))
    noisy = pixels + noise * np.random.default_rng([number, *kind.encode()]).standard_normal(pixels.shape)
    return Image.fromarray(noisy.clip(0, 255).astype(np.uint8))


def write_look_alikes(root, classes, numbers, flat=False):
    """Class folders, or one flat folder in which each file's name starts with its class's."""
    for name in classes:
        folder = root if flat else root / name
        folder.mkdir(parents=True, exist_ok=True)
        for number in numbers:
            look_alike(name, number).save(folder / f"{name.rpartition('/')[2] * flat}{number}.png")
    return root


def run_graph(path, photos):
    """A graph's outputs by name, for images of one size or a folder of them."""
    import onnxruntime

    if isinstance(photos, str | Path):
        photos = [Image.open(file) for file in sorted(Path(photos).rglob("*.png"))]
    session = onnxruntime.InferenceSession(path)
    outputs = session.run(None, {"images": np.stack([photo.convert("RGB") for photo in photos])})
    return {output.name: values for output, values in zip(session.get_outputs(), outputs, strict=True)}


def clusters(classes, each, width=32, noise=1.0, seed=0, draw=0):
    """Embeddings and string labels. `seed` decides the classes, and `draw` the examples."""
    centres = np.random.default_rng(seed).standard_normal((classes, width))
    labels = np.tile(np.arange(classes), each)
    rows = centres[labels] + noise * np.random.default_rng([seed, draw, 1]).standard_normal((len(labels), width))
    return rows.astype(np.float32), np.array([f"c{label}" for label in labels])
