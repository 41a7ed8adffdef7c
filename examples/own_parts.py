"""Trains, evaluates and reloads a method, a backbone and a Dataset that are not part of fslfast."""

import tempfile

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fsl_fast import Method, evaluate, load_run, ops, train


class Projected(Method):
    """Prototypes after a learned change of low rank. `rank` is an option: `train` takes it, and the run stores it."""

    def __init__(self, backbone: nn.Module, info, rank: int = 16) -> None:
        super().__init__(backbone, info)
        self.down = nn.Linear(info.width, rank, bias=False)
        self.up = nn.Linear(rank, info.width, bias=False)
        nn.init.zeros_(self.up.weight)  # so that it starts as plain prototypes

    def project(self, rows: Tensor) -> Tensor:
        return rows + self.up(self.down(rows))

    def condition(self, support: Tensor, labels: Tensor, num_classes: int):
        rows = self.project(support)
        return lambda query: ops.proto_log_probs(self.project(query), rows, labels, num_classes, backend=self.backend)


def network() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 32))


def patterns(classes: int) -> TensorDataset:
    """Stands in for your images: the top half tells the class, and the bottom half is noise."""
    labels = torch.arange(classes).repeat(20)
    top = torch.randn(classes, 1, 4, 8)[labels] + 0.3 * torch.randn(len(labels), 1, 4, 8)
    return TensorDataset(torch.cat([top, 3 * torch.randn(len(labels), 1, 4, 8)], dim=2), labels)


torch.manual_seed(0)
with tempfile.TemporaryDirectory() as run:
    train(Projected, patterns(100), backbone=network(), way=20, episodes=300, rank=24, out=run)
    model = load_run(run, method=Projected, backbone=network())
print(f"{evaluate(model, patterns(20), way=5, shot=1).accuracy:.1%} on new classes")
