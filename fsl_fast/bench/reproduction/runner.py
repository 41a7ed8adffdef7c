"""Trains and tests a table's rows. What has been done is found again by its settings, and not done twice."""

import hashlib
import json
import logging
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast._utils.files import write_atomically
from fsl_fast.bench.machine import describe_machine
from fsl_fast.bench.reproduction import report
from fsl_fast.bench.reproduction.tables import DRAWING_SHAPES, GROUPS, PHOTO_SHAPES, TABLES, Row, Shape, Training
from fsl_fast.datasets.sources import load_data
from fsl_fast.evaluation.evaluate import evaluate
from fsl_fast.methods.base import Method
from fsl_fast.training.recipes import Recipe, choose_recipe
from fsl_fast.training.runs import CONFIG, WEIGHTS, load_run, read_checkpoint
from fsl_fast.training.train import train

QUICK_IMAGES = 50_000  # of each training
EPISODES = {"full": 10_000, "quick": 1000}
FINE_TUNED_EPISODES = {"full": 200, "quick": 10}

logger = logging.getLogger(__name__)


def table_names(name: str) -> tuple[str, ...]:
    check_choice("table", name, [*TABLES, *GROUPS])
    return GROUPS.get(name, (name,))


@dataclass
class Runner:
    source: str
    out: Path
    recipe: str = "fast"
    quick: bool = False
    finetune_episodes: int | None = None
    seed: int = 0
    device: str = "auto"
    backend: str = "auto"
    skip_broken: bool = False
    trainer: Callable[..., object] = train

    def __post_init__(self) -> None:
        self._machine = describe_machine(choose_device(self.device))["device"]
        self._computing = {key: getattr(self, key) for key in ("seed", "device", "backend", "skip_broken")}
        self.data = load_data(self.source, skip_broken=self.skip_broken)
        papers_shapes = DRAWING_SHAPES if self.data.drawings else PHOTO_SHAPES
        self.shapes = [(way, shot) for way, shot in papers_shapes if self._fits("test", {"way": way, "shot": shot})]
        if not self.shapes:
            raise InputError(f"A table needs five test classes of two images, and {self.data.name} has fewer.")

    def table(self, name: str) -> tuple[report.Result, str, Path]:
        """The result, its Markdown, and the stem of the files that hold those and the plot."""
        title, dataset = TABLES[name].title, self.data.name
        rows = [self.measure(row) for row in TABLES[name].rows if self._suits(row)]
        if not rows:
            raise InputError(f"{dataset} has too few classes or images for any row of the table {name!r}.")
        result = {"title": title, "dataset": dataset, "quick": self.quick, "device": self._machine, "rows": rows}
        words = [Path(dataset).stem or "data", name] + [self.recipe] * (self.recipe != "fast") + ["quick"] * self.quick
        text, stem = report.markdown(result), self.out / "-".join(words + [f"seed{self.seed}"] * bool(self.seed))
        write_atomically(Path(f"{stem}.md"), text.encode())
        write_atomically(Path(f"{stem}.json"), (json.dumps(result) + "\n").encode())
        report.plot(result, Path(f"{stem}.png"))
        return result, text, stem

    def measure(self, row: Row) -> dict[str, Any]:
        folder = self._trained(row.training) if row.training else None
        model = load_run(folder, device=self.device) if folder else None
        published = {"omniglot": row.omniglot, "mini-imagenet": row.mini_imagenet}.get(self.data.name, ())
        papers = dict(zip(DRAWING_SHAPES, published, strict=False))
        shapes = [shape for shape in self.shapes if not (model and model.max_way and model.max_way < shape[0])]
        cells = [self._tested(row, model, folder, shape) | {"published": papers.get(shape)} for shape in shapes]
        training = None
        if folder and model and model.run_config:
            last = read_checkpoint(folder, model.run_config).header["last_report"]
            training = {"recipe": model.run_config.recipe, "settings": model.run_config.settings}
            training |= {"images": last["images"], "seconds": last["seconds"]}
        return {"name": row.name, "run": folder and folder.name, "training": training, "cells": cells}

    def _fits(self, split: str, shape: Mapping[str, Any]) -> bool:
        """Whether the split has the classes and the images for an episode."""
        images = shape.get("shot", 1) + shape.get("query", 1)
        classes = sum(self.data.images.counts[index] >= images for index in self.data.classes_in(split))
        return classes * (4 if self.data.rotations else 1) >= shape.get("way", 2)

    def _suits(self, row: Row) -> bool:
        if row.only_drawings and not self.data.drawings:
            return False
        if not self._fits("train", row.training.settings if row.training else {}):
            warnings.warn(f"{self.data.name} has too few classes or images for the row {row.name!r}.", stacklevel=2)
            return False
        return True

    def _trained(self, training: Training) -> Path:
        settings, name = dict(training.settings), training.recipe or self.recipe
        if name == "fast":
            usual = dict(training.on_drawings if self.data.drawings else training.on_photos)
            if not self._fits("train", usual):  # the recipe's own shape shrinks to fit
                usual = {key: value for key, value in usual.items() if key not in ("way", "shot", "query")}
            settings = usual | settings
        if self.data.name == "omniglot":
            settings.setdefault("train_on", "trainval")  # as the papers do
        shape = {key: value for key, value in settings.items() if key in Recipe.__dataclass_fields__}
        recipe = choose_recipe(name, training.method, self.data, **shape)
        if self.quick:
            settings["episodes"] = min(recipe.episodes, max(QUICK_IMAGES // recipe.images_a_step, 1))
        init = self._trained(training.init) if training.init else None
        digest = self._digest(settings, repr(recipe), *([init.name] if init else []))
        folder = self.out / "runs" / f"{training.method}-{digest}"
        if not (folder / WEIGHTS).exists():
            settings |= self._computing | {"recipe": name, "init": init, "resume": (folder / CONFIG).exists()}
            self.trainer(training.method, self.source, out=folder, **settings)
        return folder

    def _tested(self, row: Row, model: Method | None, folder: Path | None, shape: Shape) -> dict[str, Any]:
        mode = "quick" if self.quick else "full"
        episodes = (self.finetune_episodes or FINE_TUNED_EPISODES[mode]) if row.test.get("finetune") else EPISODES[mode]
        if model and model.copies_support:
            episodes = min(episodes, EPISODES["quick"])
        settings = {**row.test, "way": shape[0], "shot": shape[1], "episodes": episodes}
        path = self.out / "cells" / f"{self._digest(settings, folder and folder.name)}.json"
        with suppress(FileNotFoundError, ValueError):
            return json.loads(path.read_text())
        logger.info("Testing %s, %d-way %d-shot", row.name, *shape)
        started = time.perf_counter()
        result = evaluate(model, self.source, fit_scale=False, **self._computing, **settings)
        cell = result.as_json() | {"seconds": time.perf_counter() - started}
        write_atomically(path, json.dumps(cell).encode())
        return cell

    def _digest(self, *settings: object) -> str:
        images, files = self.data.images, [self.data.signature] * self.data.is_path
        text = json.dumps(
            [self.data.identity, images.names, images.counts, self.seed, *settings, *files], sort_keys=True
        )
        return hashlib.sha256(text.encode()).hexdigest()[:10]
