"""Each fault leaves the last good state whole, or gives a clear error."""

import json
import random
import time

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from fsl_fast import FewShotClassifier, load_run
from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones import from_library
from fsl_fast.training.runs import read_metrics
from tests.library.parts import Linear, write_classes

victims = pytest.importorskip("tests.library.victims", reason="needs a POSIX system")
pytestmark = [
    pytest.mark.xdist_group("faults"),
    pytest.mark.filterwarnings("ignore:The training of", "ignore:With no run"),
]


def finish(job, folder, *arguments, **limits):
    process, pipe = victims.begin(job, folder, *arguments, **limits)
    result = pipe.recv()
    process.join()
    return result


def kills(job, folder, *arguments, within, times=8):
    """Yields after each kill -9."""
    moments = random.Random(0)
    for _ in range(times):
        process, _pipe = victims.begin(job, folder, *arguments)
        time.sleep(moments.uniform(0, within))
        process.kill()
        process.join()
        yield


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", 4, 100)


def assert_same_rows(found, expected):
    assert not isinstance(found, Exception), found
    np.testing.assert_allclose(found[0], expected[0], atol=1e-5)
    np.testing.assert_array_equal(found[1], expected[1])


def test_a_run_that_is_killed_again_and_again_ends_as_one_left_alone(tmp_path):
    expected, _ = finish(victims.training, tmp_path, "alone", 400)
    for _ in kills(victims.training, tmp_path, "run", 400, within=0.4):
        if (tmp_path / "run/checkpoint.safetensors").exists():
            load_run(tmp_path / "run", backbone=Linear())
    assert finish(victims.training, tmp_path, "run", 400)[0] == expected
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == list(range(25, 401, 25))
    assert not list((tmp_path / "run").glob(".*partial"))


def test_a_killed_overwrite_leaves_the_old_run_or_the_new(tmp_path):
    weights = {episodes: finish(victims.training, tmp_path, f"run{episodes}", episodes)[0] for episodes in (2, 3)}
    for _ in kills(victims.overwriting, tmp_path, "run2", within=1):
        model = load_run(tmp_path / "run2", backbone=Linear())
        assert model.backbone.weight.tolist() == weights[model.run_config.settings["episodes"]]


def test_killed_writers_leave_a_whole_classifier_and_whole_embeddings(tmp_path, photos):
    finish(victims.saving, tmp_path, "file", 1)
    for _ in kills(victims.saving, tmp_path, "file", within=0.6):
        assert len(FewShotClassifier.load(tmp_path / "file").classes_) in (2, 3)
    finish(victims.embedding, tmp_path, photos, "rows.safetensors", 1)
    for _ in kills(victims.embedding, tmp_path, photos, "rows.safetensors", within=0.6):
        assert len(load_file(tmp_path / "rows.safetensors")["embeddings"]) == 400


def test_caches_survive_kills_a_race_and_damage(tmp_path, photos):
    expected, _ = finish(victims.caching, photos, photos)
    for _ in kills(victims.caching, tmp_path, photos, within=0.25, times=4):
        pass
    racers = [victims.begin(victims.caching, tmp_path, photos) for _ in range(2)]
    for _, pipe in racers:
        assert_same_rows(pipe.recv()[0], expected)
    files = [path for path in (tmp_path / "cache").rglob("*") if path.suffix in (".sqlite", ".bin")]
    assert len(files) == 2
    for damage in (
        lambda old: old[: len(old) // 2],
        lambda old: old[:-999] + bytes(50) + old[-949:],
        lambda old: b"x" * 200,
    ):
        for path in files:
            path.write_bytes(damage(path.read_bytes()))
        assert_same_rows(finish(victims.caching, tmp_path, photos)[0], expected)


def test_two_processes_cannot_write_one_run(tmp_path):
    first, _pipe = victims.begin(victims.training, tmp_path, "run", 10**6)
    while not (tmp_path / "run/checkpoint.safetensors").exists():
        assert first.is_alive()
        time.sleep(0.01)
    error, _ = finish(victims.training, tmp_path, "run", 10**6)
    first.kill()
    assert isinstance(error, InputError) and "Another process is training" in str(error)


def test_a_full_disk(tmp_path, photos):
    expected, _ = finish(victims.training, tmp_path, "alone", 30)
    error, _ = finish(victims.training, tmp_path, "run", 30, largest_file=3000)
    assert isinstance(error, OSError) and "checkpoint.safetensors" in str(error)
    assert finish(victims.training, tmp_path, "run", 30)[0] == expected
    for job, *arguments in ((victims.saving, "file"), (victims.embedding, photos, "rows.npz")):
        finish(job, tmp_path, *arguments, 1)
        before = (tmp_path / arguments[-1]).read_bytes()
        error, _ = finish(job, tmp_path, *arguments, 2, largest_file=3000)
        assert isinstance(error, OSError) and arguments[-1] in str(error)
        assert (tmp_path / arguments[-1]).read_bytes() == before
    rows, notices = finish(victims.caching, tmp_path, photos, largest_file=20_000)
    assert sum("cannot be cached" in notice for notice in notices) == 2 and not list(tmp_path.rglob(".*partial"))
    assert_same_rows(rows, finish(victims.caching, tmp_path, photos)[0])


@pytest.mark.parametrize("name", ["run/model.safetensors", "file", "rows.safetensors", "rows.npz"])
def test_a_truncated_or_edited_file_is_refused(name, tmp_path):
    path = tmp_path / name
    if name.startswith("rows"):
        victims.embedding(write_classes(tmp_path / "photos", 2, 2), path, 1)
    else:
        victims.saving(path, 1) if name == "file" else victims.training(path.parent, 1)
    read = {"run": lambda _: load_run(path.parent, backbone=Linear()), "fil": FewShotClassifier.load}
    whole = path.read_bytes()
    middle = len(whole) * 3 // 4
    for damaged in (
        b"",
        whole[:5],
        whole[:middle],
        whole[:-1],
        whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :],
    ):
        path.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            read.get(name[:3], FewShotClassifier().fit)(path)


def test_a_newer_version_is_refused(tmp_path):
    victims.saving(tmp_path / "file", 1)
    victims.embedding(write_classes(tmp_path / "photos", 2, 2), tmp_path / "rows.safetensors", 1)
    for name, read in (("file", FewShotClassifier.load), ("rows.safetensors", FewShotClassifier().fit)):
        with safe_open(tmp_path / name, "pt") as file:
            metadata = file.metadata() | {"format_version": "9"}
        save_file({"other": Linear().weight}, tmp_path / name, metadata)
        with pytest.raises(InputError, match=r"format version 9.*Upgrade"):
            read(tmp_path / name)


def test_a_stored_config_cannot_name_code(transformer):
    name = f"hf:{transformer[1]}"
    config = json.loads(json.dumps(from_library(name).config))
    config["model"] |= {"auto_map": {"AutoModel": "own.Model"}, "_attn_implementation_internal": "not a kernel"}
    layout = from_library(name, pretrained=False, config=config).network.config
    assert layout._attn_implementation == "sdpa" and not hasattr(layout, "auto_map")
