"""A training's loss and accuracy, as a picture and for TensorBoard."""

import io
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError


def plot_curves(metrics: Sequence[dict[str, Any]], title: str) -> bytes:
    """A PNG of the lines of metrics.jsonl."""
    from matplotlib.figure import Figure  # slow to import

    def series(key: str, factor: float = 1) -> tuple[list[int], list[float]]:
        lines = [line for line in metrics if line.get(key) is not None]
        return [line["step"] for line in lines], [factor * line[key] for line in lines]

    figure = Figure(figsize=(9, 3.6))
    losses, accuracies = figure.subplots(1, 2, gridspec_kw={"left": 0.08, "right": 0.98, "bottom": 0.14, "top": 0.88})
    losses.plot(*series("loss"), ".-", markersize=3)
    accuracies.plot(*series("accuracy", 100), ".-", markersize=3, alpha=0.6, label="one training episode")
    if shapes := [line for line in metrics if line.get("val_accuracy") is not None]:
        label = "validation, {val_way}-way {val_shot}-shot".format(**shapes[0])
        accuracies.plot(*series("val_accuracy", 100), "o-", label=label)
    accuracies.legend(loc="lower right", frameon=False)
    for panel, name in ((losses, "loss"), (accuracies, "accuracy, %")):
        panel.set(xlabel="step", ylabel=name)
        panel.grid(alpha=0.3)
    figure.suptitle(title.encode(errors="replace").decode(), parse_math=False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


FOLDER = "tensorboard"
SCALARS = ("loss", "accuracy", "val_accuracy", "lr")


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs a package that is not installed: pip install tensorboard")


class Events:
    """Written anew from the `earlier` lines, so that a resumed or replaced run has one curve."""

    def __init__(self, run: Path, earlier: list[dict[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        for old in (run / FOLDER).glob("events.out.tfevents.*"):
            old.unlink()
        self._writer = SummaryWriter(str(run / FOLDER))
        for metrics in earlier:
            self.write(metrics)

    def write(self, metrics: Mapping[str, Any]) -> None:
        values = {key: metrics[key] for key in SCALARS} | {
            f"loss/{key}": x for key, x in metrics.get("parts", {}).items()
        }
        for key, value in values.items():
            if value is not None:
                self._writer.add_scalar(key, value, metrics["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
