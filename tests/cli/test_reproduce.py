import json
import shlex
from pathlib import Path

import pytest
from PIL import Image

from fsl_fast.bench.reproduction import runner
from fsl_fast.bench.reproduction.tables import TABLES
from tests.library.parts import photo, write_classes


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.setattr(runner, "QUICK_IMAGES", 1)
    monkeypatch.setitem(runner.EPISODES, "quick", 2)
    monkeypatch.setattr("fsl_fast.training.loop.VALIDATION_EPISODES", 2)
    monkeypatch.setattr("fsl_fast.evaluation.fine_tuned.EPISODE_STEPS", 1)


def test_every_row_is_measured_once_and_written_with_a_plot(fslfast, tiny, monkeypatch):
    monkeypatch.setattr("fsl_fast.datasets.glyphs.CLASSES", {"train": 25, "val": 2, "test": 2})
    monkeypatch.setattr(runner, "DRAWING_SHAPES", ((5, 1), (5, 2)))
    line = "reproduce all --data glyphs --quick --finetune-episodes 1"
    code, out, err = fslfast(f"{line} --json")
    assert code == 0, err
    tables = json.loads(out)["tables"]
    assert {name: len(table["rows"]) for name, table in tables.items()} == {n: len(t.rows) for n, t in TABLES.items()}
    assert all(cell["published"] is None for row in tables["matching"]["rows"] for cell in row["cells"])
    assert Image.open("runs/reproduce/glyphs-way-quick.png").width > 500

    code, out, err = fslfast(line)
    assert code == 0 and "Training" not in err and "Testing" not in err
    assert "not Omniglot" in out and Path("runs/reproduce/glyphs-matching-quick.md").read_text() in out
    assert "Training" in fslfast("reproduce shot --data glyphs --quick --seed 1")[2]


def test_published_figures_stand_beside_their_own_data_set(fslfast, tiny):
    write_classes(Path("mini-imagenet"), 30, 7)
    code, out, err = fslfast("reproduce proto --data mini-imagenet --quick")
    assert code == 0, err
    assert "(49.42) |" in out and "(56.2) |" in out and "20-way 1-shot" not in out
    assert "Choose from: matching" in fslfast("reproduce table3")[2]


def test_a_small_folder_gets_the_rows_that_fit_and_changed_images_are_measured_again(fslfast, tiny):
    root = write_classes(Path("photos"), 25, 6)
    code, out, err = fslfast("reproduce way --data photos --quick")
    assert code == 0 and "trained 5-way" in out and "too few classes or images for the row 'trained 60-way'" in err
    assert fslfast("reproduce proto --data photos --quick")[0] == 0
    photo(99).save(root / "class00" / "0.png")
    assert "Training" in fslfast("reproduce way --data photos --quick")[2]


@pytest.mark.parametrize("method", ["knn --k 2", "baseline", "siamese", "mann", "proto --fce --fce-steps 2"])
def test_each_method_trains_on_a_folder_and_its_next_command_works(method, fslfast):
    write_classes(Path("my photos"), 20, 3)
    code, out, err = fslfast(f"train {method} --data 'my photos' --episodes 2")
    assert code == 0 and "14 / 2 / 4 classes" in err, err
    assert fslfast(shlex.join(shlex.split(out.splitlines()[-1])[2:]) + " --episodes 3")[0] == 0


def test_pixels_need_no_run_and_each_episode_can_be_saved(fslfast):
    line = "eval --backbone pixels --data glyphs --episodes 7 --save-episodes episodes.csv --json"
    result = json.loads(fslfast(line)[1])
    assert (result["method"], result["backbone"], result["trained_on"]) == ("proto", "pixels", None)
    accuracies = [float(row.split(",")[1]) for row in Path("episodes.csv").read_text().splitlines()[1:]]
    assert len(accuracies) == 7 and sum(accuracies) / 7 == pytest.approx(result["accuracy"])
    assert fslfast(line)[0] != 0 and "--backbone" in fslfast("eval")[2]
