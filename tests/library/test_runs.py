import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fsl_fast import compare, evaluate, load_run, save_run, train
from fsl_fast._utils.errors import DivergedError, InputError
from fsl_fast._utils.files import write_atomically
from fsl_fast.training.run_writer import new_run_folder
from tests.library.parts import Linear, blobs, write_look_alikes

pytestmark = pytest.mark.usefixtures("few_glyphs")

VERSION_1 = Path(__file__).parent / "run-version-1"
FILES = ["config.json", "curves.png", "metrics.jsonl", "model.safetensors"]


def quick(out, **settings):
    return train("proto", blobs(), backbone=Linear(), out=out, **{"episodes": 2} | settings)


def content(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.glob("[!.]*")) if path.is_file()}


@pytest.mark.filterwarnings("ignore:The training ends below")
def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    train("proto", "glyphs", way=3, episodes=1, image_size=16, out="~/run")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]
    evaluate(load_run("~/run"), episodes=1, report="~/page.html")
    assert train("proto", "glyphs", way=3, episodes=1, init="~/run").run_config.init == str(tmp_path / "home/run")
    assert compare("~/run", shot=1, episodes=1).rows and (tmp_path / "home/page.html").exists()


def test_a_finished_run_that_is_resumed_is_saved_with_its_metrics(tmp_path):
    quick(tmp_path / "run")
    save_run(quick(tmp_path / "run", resume=True), tmp_path / "copy")
    assert content(tmp_path / "copy")["metrics.jsonl"] == content(tmp_path / "run")["metrics.jsonl"] != b""


def test_a_saved_run_that_has_no_metrics_resumes_as_finished(tmp_path):
    quick(tmp_path / "run")
    (tmp_path / "run/metrics.jsonl").unlink()
    save_run(load_run(tmp_path / "run", backbone=Linear()), tmp_path / "copy")
    before, reports = content(tmp_path / "copy"), []
    quick(tmp_path / "copy", resume=True, progress=reports.append)
    assert content(tmp_path / "copy") == before and reports == []


def test_numpys_numbers_train_as_pythons_do(tmp_path):
    plain = {"seed": 1, "way": 3, "lr": 2**-7, "augment": False, "checkpoint_every": 1, "label_column": 1}
    of_numpy = {name: np.array(value)[()] for name, value in plain.items()} | {"lr": np.float32(plain["lr"])}
    quick(tmp_path / "plain", **plain)
    quick(tmp_path / "numpy", **of_numpy)
    assert content(tmp_path / "numpy")["config.json"] == content(tmp_path / "plain")["config.json"]


def test_a_way_that_has_shrunk_is_not_repeated_on_other_data(tmp_path):
    def shape(**settings):
        recipe = train(**settings).run_config.settings
        return recipe["way"], recipe["query"]

    write_look_alikes(tmp_path / "small", "ab", range(2))
    write_look_alikes(tmp_path / "large", "abcd", range(4))
    first = {"method": "proto", "data": tmp_path / "small", "episodes": 1, "image_size": 16}
    assert shape(**first, out=tmp_path / "run") == shape(config=tmp_path / "run", out=tmp_path / "again") == (2, 1)
    assert shape(config=tmp_path / "again", data=tmp_path / "large") == shape(**first | {"data": tmp_path / "large"})
    assert shape(**first, way=2, out=tmp_path / "chosen") == (2, 1)
    assert shape(config=tmp_path / "chosen", data=tmp_path / "large") == (2, 3)


def test_a_run_loads_as_it_was_trained(tmp_path):
    model = train("matching", "glyphs", way=3, episodes=2, image_size=16, metric="dot", out=tmp_path)
    loaded = load_run(tmp_path)
    assert list(content(tmp_path)) == FILES
    assert loaded.run_config == model.run_config and loaded.metric == "dot" and not loaded.training
    torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert json.loads((tmp_path / "metrics.jsonl").read_text())["step"] == 2
    # These names are the file format: a run that users hold must go on loading.
    norm = ["weight", "bias", "running_mean", "running_var", "num_batches_tracked"]
    block = ["convolution.weight", *(f"norm.{name}" for name in norm)]
    expected = {f"backbone.blocks.{depth}.{name}" for depth in range(4) for name in block} | {"head.scale.logarithm"}
    assert set(load_file(tmp_path / "model.safetensors")) == expected


def test_a_version_1_run_still_loads():
    model = load_run(VERSION_1, backbone=Linear())
    assert model.run_config.method == "matching" and model.scale().item() != pytest.approx(10)
    assert evaluate(model, blobs(seed=1), episodes=100).accuracy > 0.85


def test_the_config_is_written_before_the_first_step(tmp_path):
    backbone, seen = Linear(), []
    backbone.weight.register_hook(lambda gradient: seen.append(list(content(tmp_path))))
    train("proto", blobs(), backbone=backbone, episodes=1, out=tmp_path, device="cpu")
    assert seen == [["config.json", "metrics.jsonl"]]


def test_a_run_is_overwritten_only_when_asked_and_other_files_stay(tmp_path):
    quick(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    before = content(tmp_path)
    with pytest.raises(InputError, match=r"already holds a run.*--overwrite"):
        quick(tmp_path)
    assert content(tmp_path) == before
    quick(tmp_path, overwrite=True, episodes=3)
    after = content(tmp_path)
    assert [name for name in after if after[name] == before[name]] == ["notes.txt"]
    assert not (tmp_path / "replacement").exists()
    assert json.loads(after["metrics.jsonl"])["step"] == 3


def interrupt(report):
    raise KeyboardInterrupt


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"way": 99}, InputError),
        ({"metric": "manhattan"}, InputError),
        ({"lr": 1e30, "episodes": 5}, DivergedError),
        ({"lr": 1e38, "episodes": 1, "optimizer": "sgd"}, DivergedError),
        ({"progress": interrupt}, KeyboardInterrupt),
    ],
)
def test_a_failed_overwrite_keeps_the_old_run(tmp_path, settings, error):
    quick(tmp_path)
    before = content(tmp_path)
    with pytest.raises(error):
        quick(tmp_path, overwrite=True, **settings)
    assert content(tmp_path) == before


def test_another_programs_files_are_never_overwritten(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "vit"}')
    with pytest.raises(InputError, match="not an fslfast run's"):
        quick(tmp_path, overwrite=True)
    assert content(tmp_path) == {"config.json": b'{"model_type": "vit"}'}


def test_a_loss_that_is_not_finite_stops_the_run_and_saves_no_weights(tmp_path):
    with pytest.raises(DivergedError, match=r"by step 25.*lower --lr"):
        quick(tmp_path, lr=1e30, episodes=1000)
    with pytest.raises(InputError, match="has not finished"):
        load_run(tmp_path, backbone=Linear())


@pytest.mark.parametrize(
    ("file", "edit", "message"),
    [
        ("config.json", lambda old: old.replace(b'"format_version": 1', b'"format_version": 2'), "Upgrade fslfast"),
        ("config.json", lambda old: old[:50], "damaged"),
        ("config.json", lambda old: b"[]", "damaged"),
        ("config.json", lambda old: old.replace(b'"width"', b'"wide"'), "no 'width'"),
        ("config.json", lambda old: old.replace(b'"matching"', b'"os.system"'), "has been changed since"),
        ("config.json", lambda old: old.replace(b'"matching"', b"null"), "method has a value that no run has"),
        ("model.safetensors", lambda old: old[:-8], "damaged"),
    ],
)
def test_a_newer_or_damaged_run_is_refused(tmp_path, file, edit, message):
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    (run / file).write_bytes(edit((run / file).read_bytes()))
    with pytest.raises(InputError, match=message):
        load_run(run, backbone=Linear())


def test_new_folders_are_not_shared_and_an_unused_one_is_given_up(tmp_path):
    with new_run_folder(tmp_path, "proto") as first, new_run_folder(tmp_path, "proto") as second:
        (second / "config.json").touch()
    assert first.name == "proto-1" and [path.name for path in tmp_path.iterdir()] == ["proto-2"]


def test_a_failed_write_leaves_the_old_file_whole(tmp_path, monkeypatch):
    def disk_full(descriptor):
        raise OSError("No space left on device")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr("os.fsync", disk_full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(tmp_path / "file", b"new")
    assert content(tmp_path) == {"file": b"old"}
