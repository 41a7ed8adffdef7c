"""A researcher's own method, settings in a file, seeds and curves."""

import json
import statistics
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

from fsl_fast import FewShotClassifier, Method, compare, evaluate, load_run, ops, save_run, train
from fsl_fast._utils.errors import InputError
from fsl_fast.methods import own
from tests.library.parts import NearestMean, blobs, clusters, write_look_alikes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = "--data photos --backbone linear --image-size 4 --episodes 2"
SOURCE = """
from pathlib import Path
from fsl_fast import Method, ops

Path("imported").touch()

class Mine(Method):
    def __init__(self, backbone, info, bands=1.0):
        super().__init__(backbone, info)
        self.factor = bands

    def condition(self, support, labels, num_classes):
        how = {"scale": self.factor, "backend": self.backend}
        return lambda query: ops.proto_log_probs(query, support, labels, num_classes, **how)

    def loss(self, episodes):
        return {"nll": super().loss(episodes), "size": 0.01 * next(self.parameters()).square().mean()}
"""


@pytest.fixture(autouse=True)
def photos(fslfast):
    write_look_alikes(Path("photos"), "abcdefghij", range(4))
    Path("mine.py").write_text(SOURCE)


def weights(run):
    return torch.cat([x.flatten() for x in load_run(run, device="cpu").state_dict().values()])


def test_a_method_in_a_file_goes_through_every_command_and_to_a_table_of_seeds(fslfast):
    status, out, err = fslfast(f"train mine.py:Mine {SMALL} --option bands=0.1 --seeds 0,1,2 --out mine --json")
    assert status == 0, err
    result, naming = json.loads(out), "--method mine.py:Mine"
    accuracies = [run["test"]["accuracy"] for run in result["runs"]]
    assert (result["accuracy"], result["seed_std"]) == (statistics.mean(accuracies), statistics.stdev(accuracies))
    assert json.loads(fslfast(f"eval mine/seed-1 {naming} --json")[1])["accuracy"] == accuracies[1]
    assert "a run for each seed" in fslfast(f"eval mine {naming}")[2]
    fslfast(f"train proto {SMALL} --out proto")
    rows = json.loads(fslfast(f"compare mine proto {naming} --shot 1 --json")[1])["rows"]
    assert [(row["head"], row["seeds"]) for row in rows] == [("custom:Mine", [0, 1, 2]), ("proto", None)]
    assert (rows[0]["accuracy"], rows[0]["seed_std"]) == pytest.approx((result["accuracy"], result["seed_std"]))
    assert "(sd " in fslfast(f"compare mine {naming} --shot 1")[1]
    for line in (
        "fit photos --model mine/seed-0 --out file",
        "predict photos --classifier file",
        "export file --onnx g",
        "embed photos --model mine/seed-0 --out rows.npz",
    ):
        assert "Give --method FILE.py:Mine" in fslfast(line)[2]
        status, _, err = fslfast(f"{line} {naming}")
        assert status == 0, err
    for name, message in (
        ("mine.py", "Name the class"),
        ("mine.py:Yours", "Its methods are: Mine"),
        ("mine.py:Path", "no subclass"),
        ("no.py:X", "does not exist"),
        ("nothing:X", "no module"),
    ):
        assert message in fslfast(f"train {name}")[2]
    assert train("mine.py:Mine", "photos", backbone="linear", episodes=1, method_options={"bands": 0.5}).factor == 0.5
    with pytest.raises(InputError, match="--bands must be"):  # the keyword is train's own
        train("mine.py:Mine", "photos", backbone="linear", episodes=1, bands=0.5)


def test_an_entry_point_names_a_method(fslfast, monkeypatch):
    point = metadata.EntryPoint("nearest", "tests.library.parts:NearestMean", own.ENTRY_POINTS)
    monkeypatch.setattr(metadata, "entry_points", lambda group: metadata.EntryPoints([point]).select(group=group))
    assert json.loads(fslfast(f"train nearest {SMALL} --json")[1])["method"] == "custom:NearestMean"


def test_opening_a_run_imports_nothing_that_it_names(fslfast):
    model = train("proto", "photos", backbone="linear", image_size=4, episodes=1)
    vars(model.run_config)["method"] = "mine.py:Mine"
    save_run(model, "run")
    for line in ("eval run", "compare run", "predict photos --support photos --model run", "train --config run"):
        assert "has a method of its own" in fslfast(line)[2]
    assert not Path("imported").exists()


def test_a_config_file_gives_flags_and_a_run_repeats_from_its_own(fslfast):
    fslfast(f"train matching {SMALL} --lr 0.01 --way 3 --metric dot --seed 4 --test-classes a,b,j --out flags")
    common = 'method{0}"matching"\ndata{0}"photos"\nbackbone{0}"linear"\nImage-Size{0}4\nlr{0}1e-2\nway{0}5\n'
    common += 'episodes{0}2\nmetric{0}"dot"\nseed{0}4\ntest_classes{0}["a", "b", "j"]\n'
    Path("a.toml").write_text(common.format(" = ")), Path("a.yaml").write_text(common.format(": "))
    for number, flags in enumerate(("a.toml --way 3", "a.yaml --way 3", "flags/config.json", "flags")):
        assert fslfast(f"train --config {flags} --out {number}")[0] == 0
        assert weights(str(number)).equal(weights("flags"))
    assert fslfast("train --config flags --seed 5 --out other")[0] == 0 and not weights("other").equal(weights("flags"))
    for text, message in (
        ('method = "proto"\nwya = 3', "no option 'wya'"),
        ('method = "proto"\nway = "3"', "way must be"),
        ("way 3", "cannot be read"),
    ):
        Path("a.toml").write_text(text)
        assert message in fslfast(f"train --config a.toml {SMALL}")[2]


def test_a_config_file_gives_seeds_and_other_runs_are_not_averaged_with_them(fslfast):
    Path("a.toml").write_text('method = "proto"\nseeds = [1, 2]\nno-augment = true\n')
    assert [x["seed"] for x in json.loads(fslfast(f"train --config a.toml {SMALL} --out s --json")[1])["runs"]] == [
        1,
        2,
    ]
    assert not load_run("s/seed-2").run_config.settings["augment"]
    assert fslfast("train --config s --seeds 3 --lr 0.5 --out s")[0] == 0
    assert "differ in more than their seed" in fslfast("compare s")[2]


def test_test_classes_are_chosen_and_other_data_is_tested_whole(fslfast):
    assert json.loads(fslfast(f"train proto {SMALL} --test-classes 'a, b,j' --out run --json")[1])["test"]["way"] == 3
    assert load_run("run").run_config.class_splits == {"train": [*"cdefghi"], "val": [], "test": [*"abj"]}
    assert fslfast("train proto --out run --resume")[0] == 0
    assert {row["way"] for row in compare("run", backbone="pixels", method="proto", shot=1, episodes=2).rows} == {3}
    assert "the classes are: a, b" in fslfast(f"train proto {SMALL} --test-classes a,z")[2]
    write_look_alikes(Path("other"), "klmnopqrst", range(2))
    assert json.loads(fslfast("eval run --data other --way 10 --json")[1])["split"] == "all"
    assert {
        row["split"] for row in compare("run", "other", backbone="pixels", method="proto", shot=1, episodes=2).rows
    } == {"all"}


def test_named_parts_reach_the_callback_the_file_and_tensorboard(fslfast, monkeypatch):
    reports, settings = [], {"backbone": "linear", "image_size": 4, "episodes": 30, "out": "run"}
    train("mine.py:Mine", "photos", **settings, tensorboard=True, progress=reports.append)
    assert [sum(x.parts.values()) for x in reports] == pytest.approx([x.loss for x in reports], rel=1e-5)
    assert json.loads(Path("run/metrics.jsonl").read_text().splitlines()[1])["parts"] == reports[1].parts
    events = EventAccumulator("run/tensorboard").Reload()
    assert [(x.step, x.value) for x in events.Scalars("loss/size")] == [
        (x.step, pytest.approx(x.parts["size"])) for x in reports
    ]
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    assert "pip install tensorboard" in fslfast(f"train proto {SMALL} --tensorboard")[2]


def test_a_model_is_saved_after_its_training(fslfast):
    model = train("matching", "photos", backbone="linear", image_size=4, episodes=30)
    save_run(model, "run")
    assert evaluate(load_run("run"), episodes=5) == evaluate(model, episodes=5)
    assert (
        len(Path("run/metrics.jsonl").read_text().splitlines()) == 2
        and fslfast("train matching --out run --resume")[0] == 0
    )
    with pytest.raises(InputError, match="already holds a run"):
        save_run(model, "run")


@pytest.mark.parametrize(
    ("change", "message"),
    [(lambda x: x + 3, "gave logits"), (torch.exp, "gave probabilities"), (lambda x: x[0], "gave shape")],
)
def test_a_head_that_gives_no_log_probabilities_is_refused(change, message):
    class Wrong(Method):
        def condition(self, support, labels, num_classes):
            return lambda query: change(ops.proto_log_probs(query, support, labels, num_classes))

    for job in (
        lambda: train(Wrong, "photos", backbone="linear", episodes=1, out="run"),
        lambda: evaluate(None, "photos", backbone="pixels", method=Wrong),
        lambda: FewShotClassifier(method=Wrong).fit(*clusters(3, 3)),
    ):
        with pytest.raises(InputError, match=message):
            job()
    assert not Path("run").exists()


@pytest.mark.parametrize(
    "wrong",
    [
        {"augment": abs},
        {"seed": [0, 1]},
        {"seed": 0.5},
        {"freeze": "no"},
        {"way": True},
        {"overwrite": "yes"},
        {"progress": True},
        {"out": 3},
        {"test_classes": 5},
    ],
    ids=str,
)
def test_an_argument_of_the_wrong_type_is_refused(wrong):
    ((name, _),) = wrong.items()
    jobs = [lambda: train("proto", "photos", episodes=1, **wrong)]
    if name == "seed":
        jobs += [
            lambda: evaluate(None, "photos", **wrong),
            lambda: compare(data="photos", **wrong),
            lambda: FewShotClassifier(**wrong).fit("photos"),
        ]
    for job in jobs:
        with pytest.raises(InputError, match=f"{name} must be"):
            job()


def test_threads_get_the_same_weights_and_leave_the_random_state():
    def network():
        with torch.device("meta"):
            layers = nn.Sequential(nn.Flatten(), nn.Dropout(), nn.Linear(36, 4))
        layers[2].weight, layers[2].bias = nn.Parameter(torch.eye(4, 36)), None
        return layers

    def job(barrier):
        model = train(
            NearestMean, data, backbone=network(), episodes=30, device="cpu", progress=lambda _: barrier.wait(60)
        )
        return torch.cat([x.flatten() for x in model.parameters()])

    data = blobs()
    FewShotClassifier(backbone="conv4", image_size=16).fit("photos").save("file")
    expected, state = job(threading.Barrier(1)), torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        assert all(x.equal(expected) for x in pool.map(job, [threading.Barrier(2)] * 2))
        list(pool.map(FewShotClassifier.load, ["file"] * 16))
    assert torch.get_rng_state().equal(state)
