"""Trains and tests a table's rows. What has been done is found again by its settings, and not done twice."""

import hashlib
import json
import logging
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fsl_fast._utils.devices import choose_device
from fsl_fast._utils.errors import InputError, check_choice
from fsl_fast._utils.files import write_atomically
from fsl_fast.bench.machine import describe_machine
from fsl_fast.bench.reproduction import report
from fsl_fast.bench.reproduction.tables import DRAWING_SHAPES, GROUPS, PHOTO_SHAPES, TABLES, Row, Training
from fsl_fast.datasets.sources import load_data
from fsl_fast.evaluation.evaluate import evaluate
from fsl_fast.methods.base import Method
from fsl_fast.training.recipes import Recipe, choose_recipe
from fsl_fast.training.runs import CONFIG, WEIGHTS, load_run, read_checkpoint
from fsl_fast.training.train import train

QUICK_IMAGES = 50_000  # of each training
EPISODES = {"full": 10_000, "quick": 1000}  # of each test
FINE_TUNED_EPISODES = {"full": 200, "quick": 10}

logger = logging.getLogger(__name__)


def table_names(name: str) -> tuple[str, ...]:
    """Return the tables that the name of a table, or of a group of them, stands for."""
    check_choice("table", name, [*TABLES, *GROUPS])
    return GROUPS.get(name, (name,))


@dataclass
class Runner:
    """The runner of tables on the data set `source`. It keeps the runs, the tests and the tables in `out`."""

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
        self.data = load_data(self.source, skip_broken=self.skip_broken)
        papers_shapes = DRAWING_SHAPES if self.data.drawings else PHOTO_SHAPES
        self.shapes = [(way, shot) for way, shot in papers_shapes if self._fits("test", {"way": way, "shot": shot})]
        if not self.shapes:
            raise InputError(f"A table needs five test classes of two images, and {self.data.name} has fewer.")

    def table(self, name: str) -> tuple[report.Result, str, Path]:
        """Measure a table and write its files. Return the result, its Markdown, and the stem of those files."""
        title = TABLES[name].title
        dataset = self.data.name
        rows = [self.measure(row) for row in TABLES[name].rows if self._suits(row)]
        if not rows:
            raise InputError(f"{dataset} has too few classes or images for any row of the table {name!r}.")
        result = {"title": title, "dataset": dataset, "quick": self.quick, "device": self._machine, "rows": rows}
        text = report.markdown(result)
        stem = self._stem(name)
        write_atomically(Path(f"{stem}.md"), text.encode())
        write_atomically(Path(f"{stem}.json"), (json.dumps(result) + "\n").encode())
        report.plot(result, Path(f"{stem}.png"))
        return result, text, stem

    def measure(self, row: Row) -> dict[str, Any]:
        """Train a row's model, and test it on each shape of episode that it takes."""
        folder = self._trained(row.training) if row.training else None
        model = load_run(folder, device=self.device) if folder else None
        figures = {"omniglot": row.omniglot, "mini-imagenet": row.mini_imagenet}.get(self.data.name, ())
        published = dict(zip(DRAWING_SHAPES, figures, strict=False))
        cells = []
        for way, shot in self.shapes:
            if model and model.max_way and model.max_way < way:
                continue
            cell = self._tested(row, model, folder, way, shot)
            cells.append(cell | {"published": published.get((way, shot))})
        training = None
        if folder and model and model.run_config:
            last_report = read_checkpoint(folder, model.run_config).header["last_report"]
            training = {
                "recipe": model.run_config.recipe,
                "settings": model.run_config.settings,
                "images": last_report["images"],
                "seconds": last_report["seconds"],
            }
        return {"name": row.name, "run": folder.name if folder else None, "training": training, "cells": cells}

    def _stem(self, table: str) -> Path:
        words = [Path(self.data.name).stem or "data", table]
        if self.recipe != "fast":
            words.append(self.recipe)
        if self.quick:
            words.append("quick")
        if self.seed:
            words.append(f"seed{self.seed}")
        return self.out / "-".join(words)

    def _fits(self, split: str, shape: Mapping[str, Any]) -> bool:
        """Return whether the split has the classes and the images for an episode of this shape."""
        images = shape.get("shot", 1) + shape.get("query", 1)
        classes = sum(self.data.images.counts[index] >= images for index in self.data.classes_in(split))
        if self.data.rotations:
            classes *= 4
        return classes >= shape.get("way", 2)

    def _suits(self, row: Row) -> bool:
        """Return whether the row can be measured on this data, with a warning if the data is too small for it."""
        if row.only_drawings and not self.data.drawings:
            return False
        if not self._fits("train", row.training.settings if row.training else {}):
            warnings.warn(f"{self.data.name} has too few classes or images for the row {row.name!r}.", stacklevel=2)
            return False
        return True

    def _trained(self, training: Training) -> Path:
        """Return the run folder of a training, after doing whatever is left of it."""
        recipe_name = training.recipe or self.recipe
        settings = self._settings(training, recipe_name)
        recipe_settings = {key: value for key, value in settings.items() if key in Recipe.__dataclass_fields__}
        recipe = choose_recipe(recipe_name, training.method, self.data, **recipe_settings)
        if self.quick:
            settings["episodes"] = min(recipe.episodes, max(QUICK_IMAGES // recipe.images_a_step, 1))
        init = self._trained(training.init) if training.init else None
        identity = [settings, repr(recipe)]
        if init:
            identity.append(init.name)
        folder = self.out / "runs" / f"{training.method}-{self._digest(identity)}"
        if not (folder / WEIGHTS).exists():
            self.trainer(
                training.method,
                self.source,
                out=folder,
                resume=(folder / CONFIG).exists(),
                recipe=recipe_name,
                init=init,
                seed=self.seed,
                device=self.device,
                backend=self.backend,
                skip_broken=self.skip_broken,
                **settings,
            )
        return folder

    def _settings(self, training: Training, recipe_name: str) -> dict[str, Any]:
        """Return the keywords of `train` that replace the recipe's settings or are options of the method."""
        settings = dict(training.settings)
        if recipe_name == "fast":
            defaults = dict(training.on_drawings if self.data.drawings else training.on_photos)
            if not self._fits("train", defaults):  # the recipe's own shape shrinks to fit
                defaults = {key: value for key, value in defaults.items() if key not in ("way", "shot", "query")}
            settings = defaults | settings
        if self.data.name == "omniglot":
            settings.setdefault("train_on", "trainval")  # as the papers do
        return settings

    def _tested(self, row: Row, model: Method | None, folder: Path | None, way: int, shot: int) -> dict[str, Any]:
        """Return one cell of a table, from its file if it has been measured before."""
        settings = {**row.test, "way": way, "shot": shot, "episodes": self._test_episodes(row, model)}
        run_name = folder.name if folder else None
        path = self.out / "cells" / f"{self._digest([settings, run_name])}.json"
        with suppress(FileNotFoundError, ValueError):
            return json.loads(path.read_text())
        logger.info("Testing %s, %d-way %d-shot", row.name, way, shot)
        started = time.perf_counter()
        result = evaluate(
            model,
            self.source,
            fit_scale=False,
            seed=self.seed,
            device=self.device,
            backend=self.backend,
            skip_broken=self.skip_broken,
            **settings,
        )
        cell = result.as_json() | {"seconds": time.perf_counter() - started}
        write_atomically(path, json.dumps(cell).encode())
        return cell

    def _test_episodes(self, row: Row, model: Method | None) -> int:
        mode = "quick" if self.quick else "full"
        episodes = EPISODES[mode]
        if row.test.get("finetune"):
            episodes = self.finetune_episodes or FINE_TUNED_EPISODES[mode]
        if model and model.copies_support:
            episodes = min(episodes, EPISODES["quick"])
        return episodes

    def _digest(self, settings: Sequence[object]) -> str:
        """Return a short name for these settings on this data with this seed."""
        identity = [self.data.identity, self.data.images.names, self.data.images.counts, self.seed, *settings]
        if self.data.is_path:
            identity.append(self.data.signature)
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:10]
