import json
import shutil
from itertools import count
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from fsl_fast import load_run, train
from fsl_fast._utils.errors import DivergedError, InputError, StoppedError
from fsl_fast.training.runs import read_metrics
from tests.library.parts import Linear, blobs, write_classes

pytestmark = pytest.mark.usefixtures("few_glyphs")
SMALL = {"way": 3, "episodes": 30, "image_size": 8, "device": "cpu"}


def stopped(step, *arguments, **settings):
    calls = count(1)
    with pytest.raises(StoppedError):
        train(*arguments, stop=lambda: next(calls) == step, **settings)


def history(folder):
    return [
        {key: line[key] for key in ("step", "loss", "accuracy", "val_accuracy", "untrained_val_accuracy", "lr")}
        for line in read_metrics(folder)
    ]


def assert_same(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("proto", {"seed": 3, "lr": 0.02}),
        ("matching", {"fce": True, "optimizer": "sgd"}),
        ("baseline", {"recipe": "paper", "precision": "float32"}),
        pytest.param("siamese", {"freeze": True}, marks=pytest.mark.filterwarnings("ignore:The frozen")),
    ],
)
def test_a_resumed_run_ends_bit_for_bit_as_one_left_alone(method, settings, tmp_path):
    alone = train(method, "glyphs", out=tmp_path / "alone", **SMALL, **settings)
    stopped(7, method, "glyphs", out=tmp_path / "run", **SMALL, **settings)
    stopped(20, method, "glyphs", out=tmp_path / "run", resume=True, **SMALL, **settings)
    with pytest.warns(UserWarning, match="checkpoint at step 27 of 30"):
        load_run(tmp_path / "run")
    reports = []
    assert_same(train(method, out=tmp_path / "run", resume=True, device="cpu", progress=reports.append), alone)
    assert_same(load_run(tmp_path / "run", device="cpu"), alone)
    assert history(tmp_path / "run") == history(tmp_path / "alone") and reports[-1].resumed_from == 27
    assert not (tmp_path / "run/checkpoint.safetensors").exists()


def test_dropout_goes_on_as_it_would_have_and_a_torn_line_is_dropped(tmp_path):
    def settings():
        return {"backbone": nn.Sequential(Linear(), nn.Dropout()), "episodes": 60, "device": "cpu"}

    alone = train("proto", blobs(), out=tmp_path / "alone", **settings())

    def die(report):
        if report.step == 50:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("proto", blobs(), out=tmp_path / "run", checkpoint_every=30, progress=die, **settings())
    with (tmp_path / "run/metrics.jsonl").open("a") as file:
        file.write('{"step": 6')
    assert_same(train("proto", blobs(), out=tmp_path / "run", resume=True, **settings()), alone)
    assert history(tmp_path / "run") == history(tmp_path / "alone")


def test_other_settings_are_refused_by_name(tmp_path):
    data = write_classes(tmp_path / "photos", 4, 4)
    stopped(2, "proto", data, out=tmp_path / "run", **SMALL)
    before = (tmp_path / "run/checkpoint.safetensors").read_bytes()
    for settings, message in (
        ({"way": 4, "lr": 0.1}, "way is 3, not 4; its lr is 0.005, not 0.1"),
        ({"seed": 1}, "seed is 0, not 1"),
        ({"metric": "cosine"}, "option metric is sqeuclidean, not cosine"),
        ({"image_size": 9}, r"image_shape is \[3, 8, 8\]"),
        ({"backbone": "resnet12"}, "backbone is conv4, not resnet12"),
        ({"method": "nca"}, "method is proto, not nca"),
        ({"data": write_classes(tmp_path / "others", 4, 5)}, "other images"),
        ({"overwrite": True}, "Choose one"),
    ):
        with pytest.raises(InputError, match=message):
            train(**{"method": "proto"} | settings, out=tmp_path / "run", resume=True)
    assert (tmp_path / "run/checkpoint.safetensors").read_bytes() == before
    assert (
        train("proto", data.rename(tmp_path / "moved"), out=tmp_path / "run", resume=True).run_config.settings["way"]
        == 3
    )


def test_resuming_starts_a_missing_run_and_leaves_a_finished_one(tmp_path):
    reports = []
    first = train("proto", "glyphs", out=tmp_path, resume=True, progress=reports.append, **SMALL)
    assert_same(train("proto", out=tmp_path, resume=True, progress=reports.append, device="cpu"), first)
    assert [report.resumed_from for report in reports] == [None, None, 30]


def test_a_stopped_overwrite_keeps_both_the_old_run_and_its_own_progress(tmp_path):
    old = train("proto", "glyphs", out=tmp_path, **SMALL | {"episodes": 1})
    stopped(5, "nca", "glyphs", out=tmp_path, overwrite=True, **SMALL)
    assert_same(load_run(tmp_path, device="cpu"), old)
    new = train("nca", out=tmp_path, resume=True, device="cpu")
    assert_same(load_run(tmp_path, device="cpu"), new)
    assert not (tmp_path / "replacement").exists()


def test_a_loss_that_turns_nan_keeps_the_last_good_checkpoint(tmp_path):
    backbone, steps = Linear(), count(1)
    backbone.weight.register_hook(lambda gradient: gradient * (torch.nan if next(steps) == 20 else 1))
    with pytest.raises(DivergedError, match="last good checkpoint is kept"):
        train("proto", blobs(), backbone=backbone, out=tmp_path, checkpoint_every=10, device="cpu")
    with pytest.warns(UserWarning, match="step 10 of"):
        assert load_run(tmp_path, backbone=Linear()).backbone.weight.isfinite().all()


def test_an_edited_config_is_noticed(tmp_path):
    train("matching", blobs(), backbone=Linear(), episodes=1, out=tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"options": {"metric": "dot"}}))
    with pytest.raises(InputError, match=r"has been changed since.*options"):
        load_run(tmp_path, backbone=Linear())


def test_a_version_1_checkpoint_still_resumes(tmp_path):
    run, reports = shutil.copytree(Path(__file__).parent / "stopped-run-version-1", tmp_path / "run"), []
    data = Path(__file__).parent / "embeddings-version-1.npz"
    train("matching", data, out=run, resume=True, progress=reports.append)
    assert (reports[-1].resumed_from, reports[-1].step) == (3, 6)


class Centred(Linear):
    """It rebinds a buffer, where batch norm changes one in place."""

    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(8))

    def forward(self, images):
        rows = super().forward(images)
        if self.training:
            self.centre = self.centre.lerp(rows.detach().float().mean(0), 0.1)
        return rows - self.centre


def test_a_checkpoint_has_the_latest_buffers(tmp_path):
    settings = {"episodes": 8, "device": "cpu"}
    stopped(4, "matching", blobs(), backbone=Centred(), out=tmp_path, **settings)
    resumed = train("matching", blobs(), backbone=Centred(), out=tmp_path, resume=True, device="cpu")
    assert_same(resumed, train("matching", blobs(), backbone=Centred(), **settings))


def test_a_run_resumes_without_the_one_that_it_started_from(tmp_path):
    train("proto", "glyphs", out=tmp_path / "base", **SMALL | {"episodes": 1})
    alone = train("nca", "glyphs", init=tmp_path / "base", **SMALL)
    stopped(3, "nca", "glyphs", init=tmp_path / "base", out=tmp_path / "run", **SMALL)
    shutil.rmtree(tmp_path / "base")
    assert_same(train("nca", out=tmp_path / "run", resume=True, device="cpu"), alone)


def test_a_class_that_has_changed_its_split_is_named(tmp_path):
    write_classes(tmp_path / "photos/train", ["a", "b", "c"], 3)
    write_classes(tmp_path / "photos/test", ["d", "e", "f"], 3)
    stopped(1, "proto", tmp_path / "photos", out=tmp_path / "run", **SMALL)
    (tmp_path / "photos/test/d").rename(tmp_path / "photos/train/d")
    with pytest.raises(InputError, match="moved or renamed: d"):
        train("proto", out=tmp_path / "run", resume=True)


@pytest.mark.parametrize("name", ["model.safetensors", "checkpoint.safetensors"])
def test_weights_that_were_saved_over_are_refused(name, tmp_path):
    stopped(1, "proto", "glyphs", out=tmp_path, **SMALL)
    save_file({key: 2 * x for key, x in load_file(tmp_path / "checkpoint.safetensors").items()}, tmp_path / name)
    with pytest.raises(InputError, match=r"damaged.*--overwrite starts"):
        train("proto", out=tmp_path, resume=True)


@pytest.mark.parametrize("gone", [[], ["config.json"], ["config.json", "metrics.jsonl", "curves.png"]])
def test_an_overwrite_that_was_killed_while_moving_in_is_the_new_run(gone, tmp_path):
    new = train("nca", "glyphs", out=tmp_path / "new", **SMALL | {"episodes": 1})
    train("proto", "glyphs", out=tmp_path / "run", **SMALL | {"episodes": 1})
    shutil.copytree(tmp_path / "new", tmp_path / "run/replacement", ignore=shutil.ignore_patterns(".*", *gone))
    shutil.copy(tmp_path / "new/config.json", tmp_path / "run")
    assert_same(load_run(tmp_path / "run", device="cpu"), new)
    assert_same(train("nca", out=tmp_path / "run", resume=True, device="cpu"), new)
    assert not (tmp_path / "run/replacement").exists()
