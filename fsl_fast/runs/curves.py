"""The plot that a training leaves behind."""

import io
from collections.abc import Sequence
from typing import Any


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
