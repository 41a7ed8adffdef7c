"""easyfsl's Prototypical Network, trained and evaluated as its tutorials do it."""

import copy
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from easyfsl.datasets import FeaturesDataset, FewShotDataset
from easyfsl.methods import PrototypicalNetworks
from easyfsl.samplers import TaskSampler
from easyfsl.utils import evaluate
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Sampler
from torchvision.transforms.functional import to_tensor

from fsl_fast.datasets.episodes import Episodes, EpisodeSampler
from fsl_fast.datasets.images import ImageSet

Tasks = Iterable[tuple[Tensor, Tensor, Tensor, Tensor, Any]]


class ImageFiles(FewShotDataset):
    """easyfsl reads a file for each image. These are at the network's size already, which spares it a resize."""

    def __init__(self, images: ImageSet, folder: Path) -> None:
        self.labels = _labels(images)
        self.paths = [folder / f"{index}.png" for index in range(len(self.labels))]
        for path, pixels in zip(self.paths, images.images.cpu().numpy(), strict=True):
            Image.fromarray(pixels[0]).save(path, compress_level=1)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return to_tensor(Image.open(self.paths[index])), self.labels[index]

    def __len__(self) -> int:
        return len(self.labels)

    def get_labels(self) -> list[int]:
        return self.labels


def stored_features(images: ImageSet, features: Tensor) -> FeaturesDataset:
    return FeaturesDataset(_labels(images), features.cpu(), list(images.names))


def loader(dataset: FewShotDataset, like: EpisodeSampler, episodes: int) -> Tasks:
    # Its sampler passes an argument that newer versions of PyTorch have dropped.
    with mock.patch.object(Sampler, "__init__", lambda *_, **__: None):
        sampler = TaskSampler(dataset, like.way, like.shot, like.query, episodes)
    # On a CPU, workers would take the cores from the network.
    on_gpu = like.device.type == "cuda"
    workers = min(8, (os.cpu_count() or 1) - 1) if on_gpu else 0
    options = {"num_workers": workers, "persistent_workers": workers > 0, "pin_memory": on_gpu}
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn, **options)


def ready_tasks(episodes: Episodes) -> Tasks:
    """No loader: the episodes lie on the device, collated."""
    support, query = (part.flatten(1, 2) for part in episodes.images.tensor_split([episodes.shot], dim=2))
    return [
        (rows, episodes.labels, queries, episodes.targets, None) for rows, queries in zip(support, query, strict=True)
    ]


def classifier(backbone: nn.Module | None, *, as_published: bool = False) -> PrototypicalNetworks:
    """On a copy of fslfast's Conv-4, or on the same weights in the papers' layout and order of layers."""
    network = copy.deepcopy(backbone)
    if network is not None and as_published:
        layers = [(block.convolution, block.norm, block.activation, block.pool) for block in network.blocks]
        network = nn.Sequential(*(layer for block in layers for layer in block), nn.Flatten())
        network.to(memory_format=torch.contiguous_format)
        for parameter in network.parameters():  # with one input channel, the strides alone tell the layout
            parameter.data = torch.empty(parameter.shape, device=parameter.device).copy_(parameter.data)
    return PrototypicalNetworks(network)


def scores(model: PrototypicalNetworks, task: tuple, device: torch.device) -> Tensor:
    support, labels, query = (tensor.to(device) for tensor in task[:3])
    model.process_support_set(support, labels)
    return model(query)


def trainer(
    model: PrototypicalNetworks, tasks: Tasks, device: torch.device, *, fused: bool = False, precision: str = "float32"
) -> Callable[[], None]:
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=fused or None)

    def train() -> None:
        for task in tasks:
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bfloat16"):
                loss = functional.cross_entropy(scores(model, task, device), task[3].to(device))
            loss.backward()
            optimizer.step()

    return train


def evaluator(model: PrototypicalNetworks, tasks: Tasks, device: torch.device) -> Callable[[], float]:
    return lambda: evaluate(model, tasks, device=str(device), use_tqdm=False)


def _labels(images: ImageSet) -> list[int]:
    return [label for label, count in enumerate(images.counts) for _ in range(count)]
