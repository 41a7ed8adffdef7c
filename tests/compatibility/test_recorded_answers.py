"""Every method still gives the answers that were recorded in answers.json, through the public interface alone.

To record them again, after a wrong result has been corrected: python -m tests.compatibility.test_recorded_answers
"""

import contextlib
import io
import json
import os
import tempfile
import warnings
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from fsl_cli.main import main
from fsl_fast import FewShotClassifier, Method, evaluate, load_run, train
from tests.library.parts import clusters, look_alike

HERE = Path(__file__).parent
CLASSES = ["ant", "bee", "cat", "dog"]
TRAINING = {"backbone": "linear", "image_size": 2, "way": 4, "episodes": 3, "optimizer": "sgd", "lr": 0.01}
EXACT = {"device": "cpu", "precision": "float32", "train_on": "all"}


class Manhattan(Method):
    """A user's own: a closure, an option, a weight, and a module called `metric`."""

    def __init__(self, backbone, info, power=1.0):
        super().__init__(backbone, info)
        self.power, self.max_way = power, 4
        self.metric = nn.Linear(info.width, 5)

    def condition(self, support, labels, num_classes):
        members = nn.functional.one_hot(labels, num_classes).float()
        means = self.metric((members / members.sum(0)).T @ support)
        return lambda query: (-(self.metric(query)[:, :, None] - means[:, None]).norm(self.power, -1)).log_softmax(-1)


RUNS = {
    "proto": ("proto", {}),
    "proto-cosine": ("proto", {"metric": "cosine"}),
    "proto-mahalanobis": ("proto", {"metric": "mahalanobis"}),
    "proto-two-prototypes": ("proto", {"prototypes": 2}),
    "proto-separate": ("proto", {"separate_encoders": True}),
    "matching": ("matching", {}),
    "matching-fce": ("matching", {"fce": True}),
    "matching-fce-joint": ("matching", {"fce_joint": True}),
    "nca": ("nca", {}),
    "knn": ("knn", {"k": 5}),
    "whitened": ("whitened", {}),
    "baseline": ("baseline", {}),
    "baseline-softmax": ("baseline", {"head": "softmax"}),
    "siamese": ("siamese", {}),
    "mann": ("mann", {"augment": False}),
    "zeroshot": ("zeroshot", {"metadata": "vectors.csv"}),
    "own": (Manhattan, {"power": 1.5}),
}
HEADS = {
    "default": {},
    "proto": {"method": "proto"},
    "nca": {"method": "nca", "method_options": {"normalise": False}},
    "matching": {"method": "matching", "metric": "sqeuclidean"},
    "knn": {"method": "knn"},
    "baseline": {"method": "baseline"},
    "whitened-two-prototypes": {"method": "whitened", "prototypes": 2},
}
COMMANDS = [
    "fit support --backbone pixels --image-size 2 --unknown 0.2 --calibrate real --out shop.fsl",
    "predict new --support support --backbone pixels --image-size 2 --min-confidence 0.9 --sort-into sorted",
    "predict new --classifier shop.fsl --support real --top 1",
    "eval --test test --classifier shop.fsl",
    "embed support --backbone pixels --image-size 2 --out rows.npz",
    "eval --data rows.npz --split all --way 2 --shot 2 --episodes 8 --open-set",
    "export shop.fsl --onnx shop.onnx",
]


def write_files():
    """So noisy that a fair part of the answers is wrong."""
    folders = {"data": ([f"kind{number}" for number in range(8)], range(6)), "new": (["ant", "dog", "emu"], [9])}
    folders |= {"support": (CLASSES, range(4)), "real": (CLASSES, range(4, 7)), "test": ([*CLASSES, "emu"], [7, 8])}
    for folder, (classes, numbers) in folders.items():
        for name in classes:
            Path(folder, name).mkdir(parents=True)
            for number in numbers:
                look_alike(name, number, noise=90, size=(4, 4)).save(f"{folder}/{name}/{number}.png")
    vectors = np.random.default_rng(0).integers(9, size=(8, 2))
    Path("vectors.csv").write_text("".join(f"kind{number},{a},{b}\n" for number, (a, b) in enumerate(vectors)))


def of_episodes(model, data="data", **settings):
    result = evaluate(model, data, split="all", way=4, query=2, device="cpu", **{"episodes": 4} | settings)
    return result.as_json() | {"accuracies": result.accuracies}


def of_classifier(classifier, queries):
    return {
        "log_probabilities": np.log(classifier.predict_proba(queries).clip(1e-6)).tolist(),
        "labels": classifier.predict(queries).tolist(),
        "scale": classifier.scale_,
        "threshold": max(classifier.threshold_, -2),
        "held_out_accuracy": classifier.advice()["accuracy"],
    }


def saved_and_loaded(classifier, queries, **own_parts):
    before = of_classifier(classifier, queries)
    classifier.save("file")
    assert_holds(of_classifier(FewShotClassifier.load("file", device="cpu", **own_parts), queries), before)
    return before


def fitted_run(name, **settings):
    method, options = RUNS[name]
    with mock.patch("fsl_fast.methods.mann.MANN._initialise"):  # its answers are of PyTorch's default weights
        train(method, "data", out=name, overwrite=True, **TRAINING, **EXACT, **options)
    model = load_run(name, device="cpu", **own_parts(name))
    classifier = FewShotClassifier(model=model, unknown=0.2, device="cpu", **settings)
    return model, classifier.fit(metadata="vectors.csv") if name == "zeroshot" else classifier.fit("support")


def own_parts(name):
    return {"method": Manhattan} if name == "own" else {}


def run_answers(name):
    model, classifier = fitted_run(name)
    shot = None if name == "zeroshot" else 3
    return {
        "eval": of_episodes(model, shot=shot),
        "eval with a fitted scale": of_episodes(model, shot=shot, fit_scale=True, open_set=bool(shot)),
        "predict": saved_and_loaded(classifier, "new", **own_parts(name)),
    }


def head_answers(name):
    head, pixels = HEADS[name], {"backbone": "pixels", "image_size": 2}
    on_rows = FewShotClassifier(**head, unknown=0.2, device="cpu").fit(*clusters(3, 6, 8, noise=1.5))
    on_run = fitted_run("matching", **head)
    return {
        "eval": of_episodes(None, shot=3, open_set=True, **pixels, **head),
        "eval on a run": of_episodes(on_run[0], shot=3, fit_scale=True, **head),
        "predict": saved_and_loaded(FewShotClassifier(**pixels, **head, device="cpu").fit("support"), "new"),
        "predict on a run": saved_and_loaded(on_run[1], "new"),
        "predict on embeddings": saved_and_loaded(on_rows, clusters(4, 1, 8, draw=1)[0]),
    }


def fine_tuned_answers(name):
    tuning = {"finetune": True, "finetune_steps": 3, "finetune_lr": 0.01}
    with mock.patch.object(torch.cpu, "get_capabilities", dict):  # or some processors would train in bfloat16
        model, classifier = fitted_run(name, **tuning)
    return {"eval": of_episodes(model, shot=2, **tuning), "predict": saved_and_loaded(classifier, "new")}


def command_answers(_):
    answers = {}
    for command in COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
            main([*command.split(), "--json", *["--device", "cpu"] * ("export" not in command)])
        answers[command] = json.loads(printed.getvalue())
    return answers


CASES = {
    **{f"run {name}": (run_answers, name) for name in RUNS},
    **{f"head {name}": (head_answers, name) for name in HEADS},
    **{f"fine-tuned {name}": (fine_tuned_answers, name) for name in ("matching", "baseline-softmax", "siamese")},
    "commands": (command_answers, None),
}


def assert_holds(found, recorded, where="the result"):
    """A result may have gained keys."""
    if isinstance(recorded, dict):
        for key, value in recorded.items():
            assert_holds(found[key], value, f"{where}, {key}")
    elif isinstance(recorded, list):
        for own, value in zip(found, recorded, strict=True):
            assert_holds(own, value, where)
    else:
        assert found == (pytest.approx(recorded, rel=1e-3, abs=1e-3) if type(recorded) is float else recorded), where


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_files()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("case", CASES)
def test_it_answers_as_recorded(case, files):
    answer, name = CASES[case]
    assert_holds(answer(name), json.loads((HERE / "answers.json").read_text())[case])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", sorted(HERE.glob("classifiers-version-*/*.fsl")), ids=lambda path: path.stem)
def test_a_stored_classifier_answers_as_it_did_when_it_was_saved(path, files):
    recorded = json.loads(path.with_name("answers.json").read_text())[path.stem]
    own = own_parts(path.stem)
    classifier = FewShotClassifier.load(path, device="cpu", **own)
    queries = clusters(4, 1, 8, draw=1)[0] if path.stem.startswith("embeddings") else "new"
    assert_holds(saved_and_loaded(classifier, queries, **own), recorded)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", ["maml", "anil", "baseline++"])
def test_a_stored_run_answers_as_it_did_although_its_method_now_trains_in_another_way(name, files):
    folder = HERE / "runs-version-1"
    classifier = FewShotClassifier(model=load_run(folder / name, device="cpu"), unknown=0.2, device="cpu")
    recorded = json.loads((folder / "answers.json").read_text())[name]
    assert_holds(saved_and_loaded(classifier.fit("support"), "new"), recorded)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stored_run_is_repeated_with_its_crop_unless_the_data_is_another(files):
    config = json.loads((HERE / "runs-version-1" / "anil" / "config.json").read_text())
    Path("config.json").write_text(json.dumps(config | {"dataset_identity": str(Path("data").resolve())}))
    assert train(config="config.json", device="cpu").run_config.decoding == config["decoding"]
    assert train(config="config.json", data="support", device="cpu").run_config.decoding["fit"] == "squash"


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_stored_embeddings_with_layers_answer_as_they_did(files):
    folder = HERE / "embeddings-version-1"
    classifier = FewShotClassifier(unknown=0.2, device="cpu").fit(folder / "support.safetensors")
    assert classifier.summary()["method"] == "lda"
    assert_holds(of_classifier(classifier, folder / "new.npz"), json.loads((folder / "answers.json").read_text()))


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_inspector_scores_as_it_did_when_it_was_saved(version, files):
    inspector = FewShotClassifier.load(HERE / f"inspector-version-{version}.fsl", device="cpu")
    assert [*inspector.score_samples("new"), inspector.threshold_] == pytest.approx(
        [-0.1876, -0.1767, -0.16, -0.2613], abs=2e-3
    )


@pytest.mark.parametrize("version", [2, 3])
def test_a_stored_calibration_holds_and_from_version_3_on_outlasts_further_examples(version, files):
    inspector = FewShotClassifier.load(HERE / f"calibrated-inspector-version-{version}.fsl", device="cpu")
    assert inspector.threshold_ == pytest.approx(inspector.score_samples("real/ant").min(), abs=1e-4)
    with warnings.catch_warnings(record=True, action="always") as caught:
        inspector.add("test/ant")
    is_lost = any("Calibrate again" in str(warning.message) for warning in caught)
    assert is_lost == (version == 2) == (inspector.summary()["calibrated_on"] != "real")


@pytest.mark.parametrize("version", [2, 3])
def test_a_test_leaves_out_just_the_photos_of_a_stored_calibration(version, files):
    inspector = FewShotClassifier.load(HERE / f"calibrated-inspector-version-{version}.fsl", device="cpu")
    real, new = sorted(Path("real/ant").iterdir()), sorted(Path("test/ant").iterdir())
    with pytest.warns(UserWarning, match="among the calibration photos"):
        result = inspector.evaluate([*real, *new], ["good"] * (len(real) + len(new) - 1) + ["bad"])
    assert (result["also_in_calibration"], result["good"] + result["bad"]) == (len(real), len(new))


def as_lines(answers):
    rounded = json.loads(json.dumps(answers), parse_float=lambda text: round(float(text), 6))
    return "{\n" + ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in rounded.items()) + "\n}\n"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    answers = {}
    for case, (answer, name) in CASES.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            os.environ["XDG_CACHE_HOME"] = folder
            write_files()
            answers[case] = answer(name)
    (HERE / "answers.json").write_text(as_lines(answers))
