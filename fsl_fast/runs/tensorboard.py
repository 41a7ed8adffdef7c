"""A run's metrics as TensorBoard's events."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fsl_fast._utils.errors import InputError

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
