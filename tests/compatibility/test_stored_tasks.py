"""A stored segmenter, inspector and classifier of several labels answer as they did, and still take further examples.

To store those of a new version of the format: python -m tests.compatibility.test_stored_tasks
"""

import contextlib
import json
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

from fsl_fast import FewShotClassifier, FewShotSegmenter
from fsl_fast.classifier.saving import FORMAT
from tests.compatibility.test_recorded_answers import as_lines, assert_holds
from tests.library.marks import surface
from tests.library.scenes import scene

HERE = Path(__file__).parent
SMALL = {"backbone": "hf:tiny", "device": "cpu", "image_size": 32, "precision": "float32"}


def write_encoder():
    """A DINOv2 with random weights, so narrow that the files stay small."""
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 1, "image_size": 32, "patch_size": 4}
    torch.manual_seed(0)
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained("tiny")
    steps = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    transformers.BitImageProcessor(**steps).save_pretrained("tiny")


def marked(seeds, colour):
    return [surface(seed, mark=16, at=np.random.default_rng(seed).random(2), colour=colour) for seed in seeds]


def segmenter():
    photos, masks = zip(*map(scene, range(2)), strict=True)
    segmenter = FewShotSegmenter(**SMALL, pixel_size="0.5mm")
    return segmenter.fit(list(photos), list(masks), classes="disc, bar")


def inspector():
    bad = marked(range(20, 23), "red") + marked(range(23, 26), "blue")
    masks = [(np.asarray(photo) == (255, 20, 20)).all(2) for photo in bad[:3]] + [None] * 3
    ignored = np.zeros(masks[0].shape, bool)
    ignored[:4] = True
    inspector = FewShotClassifier(**SMALL, trust_good=True)
    good = [surface(seed) for seed in range(10)]
    return inspector.fit(bad, ["red"] * 3 + ["blue"] * 3, good=good, masks=masks, ignore=ignored)


def several_labels():
    photos = marked(range(4), "red") + marked(range(4, 8), "blue") + [surface(8), surface(9)]
    labels = np.array([[1, 0]] * 4 + [[0, 1]] * 4 + [[0, 0], [np.nan, 0]])
    return FewShotClassifier(**SMALL).fit(photos, labels, groups=list("aabcddefgh"))


@dataclass
class Case:
    fit: Any
    queries: list
    further: dict  # the arguments of `add`


SURFACES = [*marked([30], "red"), *marked([31], "blue"), surface(32)]
CASES = {
    "segmenter": Case(segmenter, [scene(9)[0]], {"examples": [scene(5)[0]], "masks": [scene(5)[1]]}),
    "inspector": Case(inspector, SURFACES, {"bad": marked([40], "red"), "labels": ["red"]}),
    "several-labels": Case(several_labels, SURFACES, {"examples": marked([40], "red"), "labels": [[0]], "groups": [9]}),
}


def answers_of(classifier, case):
    answers = [
        {key: value for key, value in answer.items() if key not in ("regions", "totals")}
        | {"counts": {name: totals["count"] for name, totals in answer.get("totals", {}).items()}}
        for answer in classifier.classify(case.queries)
    ]
    return {"answers": answers, "summary": classifier.summary(), "groups": classifier.groups_.tolist()}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("path", sorted(HERE.glob("tasks-version-*/*.fsl")), ids=lambda path: path.stem)
def test_it_answers_as_it_did_when_it_was_saved_and_has_kept_its_examples(path):
    case, recorded = CASES[path.stem], json.loads(path.with_name("answers.json").read_text())[path.stem]
    classifier = FewShotClassifier.load(path, device="cpu")
    assert_holds(answers_of(classifier, case), recorded)

    after = answers_of(classifier.add(**case.further), case)
    assert [answer["label"] for answer in after["answers"]] == [answer["label"] for answer in recorded["answers"]]
    assert after["summary"]["classes"] == recorded["summary"]["classes"]


def test_each_task_has_a_file_of_the_present_version():
    assert {path.stem for path in HERE.glob(f"tasks-version-{FORMAT.version}/*.fsl")} == CASES.keys()


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    folder = HERE / f"tasks-version-{FORMAT.version}"
    folder.mkdir()  # those of a release are never written again
    recorded = {}
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_encoder()
        for name, case in CASES.items():
            classifier = case.fit()
            classifier.save(folder / f"{name}.fsl")
            recorded[name] = answers_of(classifier, case)
    (folder / "answers.json").write_text(as_lines(recorded))
