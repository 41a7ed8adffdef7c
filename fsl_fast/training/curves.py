"""A training's loss and accuracy, as a picture and for TensorBoard."""

import io
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError

TENSORBOARD_FOLDER = "tensorboard"
TENSORBOARD_SCALARS = ("loss", "accuracy", "val_accuracy", "lr")


def plot_curves(metrics: Sequence[dict[str, Any]], title: str) -> bytes:
    """Plot the lines of metrics.jsonl, and return the picture as the bytes of a PNG file."""
    from matplotlib.figure import Figure  # slow to import

    def series(key: str, factor: float = 1) -> tuple[list[int], list[float]]:
        lines = [line for line in metrics if line.get(key) is not None]
        return [line["step"] for line in lines], [factor * line[key] for line in lines]

    figure = Figure(figsize=(9, 3.6))
    losses, accuracies = figure.subplots(1, 2, gridspec_kw={"left": 0.08, "right": 0.98, "bottom": 0.14, "top": 0.88})
    losses.plot(*series("loss"), ".-", markersize=3)
    accuracies.plot(*series("accuracy", 100), ".-", markersize=3, alpha=0.6, label="one training episode")
    validations = [line for line in metrics if line.get("val_accuracy") is not None]
    if validations:
        label = f"validation, {validations[0]['val_way']}-way {validations[0]['val_shot']}-shot"
        accuracies.plot(*series("val_accuracy", 100), "o-", label=label)
    accuracies.legend(loc="lower right", frameon=False)
    for panel, name in ((losses, "loss"), (accuracies, "accuracy, %")):
        panel.set(xlabel="step", ylabel=name)
        panel.grid(alpha=0.3)
    figure.suptitle(title.encode(errors="replace").decode(), parse_math=False)
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=110)
    return file.getvalue()


def check_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise InputError("--tensorboard needs a package that is not installed: pip install tensorboard")


class TensorBoardEvents:
    """A run's event file. It is written anew from the `earlier` reports, so a resumed or replaced run has one curve."""

    def __init__(self, run: Path, earlier: list[dict[str, Any]]) -> None:
        from torch.utils.tensorboard import SummaryWriter

        folder = run / TENSORBOARD_FOLDER
        for old_file in folder.glob("events.out.tfevents.*"):
            old_file.unlink()
        self._writer = SummaryWriter(str(folder))
        for metrics in earlier:
            self.write(metrics)

    def write(self, metrics: Mapping[str, Any]) -> None:
        values = {key: metrics[key] for key in TENSORBOARD_SCALARS}
        for name, value in metrics.get("parts", {}).items():
            values[f"loss/{name}"] = value
        for key, value in values.items():
            if value is not None:
                self._writer.add_scalar(key, value, metrics["step"])
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
