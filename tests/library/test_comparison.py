"""Episodes of varied size, queries in unequal classes, and `compare`."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn

from fsl_fast import compare, evaluate, train
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.evaluation_sampler import EvaluationSampler
from fsl_fast.methods import METHODS
from fsl_fast.methods.proto import Proto
from tests.library.parts import Linear, NearestMean, blobs, noise_images

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
DATA = blobs(each=40, noise=0.6)
PIXELS = {"backbone": "pixels", "split": "all", "device": "cpu"}


def test_the_queries_follow_the_dirichlet_distribution():
    sampler = EvaluationSampler(noise_images([80] * 8, size=1), imbalance=2)
    batch = sampler.batch(torch.arange(4000))
    shares = nn.functional.one_hot(batch.targets).double().mean(1)
    assert batch.query.shape == (4000, 75)
    np.testing.assert_allclose(shares.mean(0), 0.2, atol=0.01)
    np.testing.assert_allclose(shares.var(0), 0.2 * 0.8 / 11, rtol=0.1)
    assert torch.equal(batch.support, EvaluationSampler(sampler.data).batch(torch.arange(4000)).support)


@pytest.mark.parametrize("imbalance", [None, 1e-3, 2])
def test_varied_episodes_are_sound(imbalance):
    images = noise_images([9, 30, 12, 8, 20, 10, 11], size=1)
    class_of = torch.arange(7).repeat_interleave(torch.tensor(images.counts))
    sampler, shots = EvaluationSampler(images, way="3-6", shot=(1, 4), query=3, imbalance=imbalance), set()
    groups = sampler.by_way(100)
    assert sorted(torch.cat(groups).tolist()) == list(range(100))
    for way, numbers in zip(range(3, 7), groups, strict=True):
        batch = sampler.batch(numbers)
        assert torch.equal(sampler.batch(numbers[-1:]).query, batch.query[-1:])
        for index, targets in enumerate(batch.targets.expand_as(batch.query)):
            classes, labels, query = batch.classes[index], batch.labels[index], batch.query[index]
            support, labels = batch.support[index, labels >= 0], labels[labels >= 0]
            assert len(classes.unique()) == way and len(query) == 3 * way
            assert torch.equal(class_of[support], classes[labels]) and torch.equal(class_of[query], classes[targets])
            assert len(torch.cat([support, query]).unique()) == len(support) + len(query)
            shots |= set(labels.bincount(minlength=way).tolist())
    assert shots == {1, 2, 3, 4}


def test_episodes_of_varied_ways_keep_their_order():
    few, many = (evaluate(None, DATA, way="2-8", episodes=count, **PIXELS).accuracies for count in (10, 30))
    assert few == many[:10] and len(set(few)) > 5


def test_small_classes_get_fewer_queries_or_are_said_to_limit_the_imbalance():
    even, uneven = compare(data=blobs(each=20), method="proto", shot=5, imbalance=2, episodes=2, **PIXELS).rows
    assert even["query"] == uneven["query"] == 5 and not uneven["is_capped"]
    with pytest.warns(UserWarning, match="more even"):
        capped = compare(data=blobs(each=20), method="proto", shot=5, imbalance=2, query=15, episodes=2, **PIXELS)
    assert "Dirichlet(2) capped" in str(capped) and capped.rows[1]["is_capped"]


def test_contenders_share_a_way_and_a_tuple_is_a_range():
    small, usual = (train(x, DATA, backbone=Linear(), way=3, episodes=1, train_on="all") for x in ("mann", "proto"))
    rows = compare([small, usual], DATA, shot=(1, 2), episodes=2, split="all", device="cpu").rows
    assert [row["setting"] for row in rows] == ["3-way 1–2-shot"] * 2
    with pytest.raises(InputError, match="mann is at most 3-way"):
        compare(small, DATA, way=[2, 4], split="all")
    with pytest.raises(InputError, match="A run has its own"):
        compare(usual, DATA, image_size=8, split="all")


def test_a_method_that_takes_no_padding_gets_the_same_episodes():
    class Unpadded(Proto):
        def __init__(self, backbone, info):
            super().__init__(backbone, info, normalise=True)
            self.takes_padding = False

        def condition(self, support, labels, num_classes):
            assert labels.ndim == 1 and labels.min() == 0
            return super().condition(support, labels, num_classes)

    shape = {"way": range(3, 7), "shot": "1-4", "episodes": 30, **PIXELS}
    padded = evaluate(None, DATA, **shape)
    assert padded.accuracies == evaluate(None, DATA, method=Unpadded, **shape).accuracies
    assert str(padded).startswith("3–6-way 1–4-shot") and len(set(padded.accuracies)) > 10


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"way": "5-3"}, "way must be"),
        ({"shot": "one"}, "a range such as"),
        ({"way": "5-20"}, "20-way episodes need 20 classes"),
        ({"imbalance": 0}, "imbalance must be"),
        ({"imbalance": 2, "open_set": True}, "--open-set needs"),
    ],
)
def test_a_bad_protocol_is_refused(settings, message):
    with pytest.raises(InputError, match=message):
        evaluate(None, DATA, **settings, **PIXELS)


def test_unequal_classes_hurt_a_head_that_assumes_equal_ones():
    rows = compare(data=DATA, method=["proto", "ptmap"], shot=5, query=6, imbalance=1, episodes=60, **PIXELS).rows
    accuracy = {(row["head"], row["imbalance"]): row["accuracy"] for row in rows}
    assert abs(accuracy["proto", None] - accuracy["proto", 1]) < 0.04
    assert accuracy["ptmap", None] - accuracy["ptmap", 1] > 0.1
    assert "transductive" in str(evaluate(None, DATA, method="ptmap", episodes=2, **PIXELS))


def test_a_comparison_pairs_what_evaluate_gives():
    heads = [("knn", {"k": 2}), ("tim", {}), ("proto", {})]
    rows = compare(data=DATA, method=heads, shot=3, episodes=30, **PIXELS).rows
    singly = [evaluate(None, DATA, method=x, method_options=own, shot=3, episodes=30, **PIXELS) for x, own in heads]
    for row, result in zip(rows, singly, strict=True):
        rivals = [other for other in singly if other.transductive == result.transductive]
        gaps = result.accuracies - np.array(max(rivals, key=lambda other: other.accuracy).accuracies)
        expected = result.accuracy, result.ci95, gaps.mean(), 1.96 * gaps.std() / math.sqrt(30)
        assert [row[key] for key in ("accuracy", "ci95", "difference", "difference_ci95")] == pytest.approx(expected)
    assert [row["head"] for row in rows] == ["knn k=2", "tim", "proto"]


def test_each_image_is_embedded_once_for_all_heads():
    seen, backbone = [], Linear()
    backbone.register_forward_hook(lambda module, given, rows: seen.append(len(rows)))
    rows = compare(data=DATA, backbone=backbone, split="all", episodes=2, device="cpu").rows
    assert len(DATA) <= sum(seen) < len(DATA) + 10
    assert METHODS.keys() - {row["head"] for row in rows} == {
        "segment",
        "relation",
        "feat",
        "maml",
        "siamese",
        "mann",
        "zeroshot",
        "patches",
    }


def test_runs_and_encoders_meet_in_one_table():
    model = train(NearestMean, DATA, backbone=Linear(), episodes=60, lr=0.02, train_on="all", device="cpu")
    rows = compare([model, model], DATA, shot=1, episodes=10, split="all", device="cpu").rows
    assert [row["encoder"] for row in rows] == ["custom:Linear", "custom:Linear #2"]
    rows = compare(model, DATA, method="proto", shot=1, episodes=10, **PIXELS).rows
    assert rows[0]["difference"] == 0 > rows[1]["difference"] + rows[1]["difference_ci95"]


def test_names_stay_text_in_every_file(tmp_path):
    result = compare(data=DATA, method=["proto", "tim"], episodes=3, **PIXELS)
    for row in result.rows:
        row["head"] = "=a_b|<i>$\\x{ 5%" if row["head"] == "proto" else row["head"]
    for suffix in ("md", "tex", "CSV", "png"):
        result.save(tmp_path / f"t.{suffix}")
    assert "| =a\\_b\\|\\<i\\>\\$\\\\x{ 5% | " in (markdown := (tmp_path / "t.md").read_text("utf-8"))
    assert "| tim\\* |" in markdown and "is transductive" in markdown and "is transductive" in str(result)
    latex = (tmp_path / "t.tex").read_text("ascii")
    assert r"=a\_b$|$$<$i$>$\$\textbackslash{}x\{ 5\% & " in latex
    first = next(csv.DictReader((tmp_path / "t.CSV").read_text("utf-8-sig").splitlines()))
    assert first["head"].startswith("'=a") and float(first["accuracy"]) == result.rows[0]["accuracy"]
    assert Image.open(tmp_path / "t.png").width > 500
    with pytest.raises(InputError, match=r"\.md"):
        result.save(tmp_path / "t.docx")


def test_sizes_may_be_numpys_numbers():
    def results(way, shots, seed):
        common = {"data": "glyphs", "backbone": "pixels", "way": way, "query": way, "episodes": way, "seed": seed}
        evaluation = json.loads(json.dumps(evaluate(**common, shot=shots[1]).as_json()))
        rows = json.loads(json.dumps(compare(**common, method="proto", shot=shots).rows))
        return evaluation["accuracy"], [(row["setting"], row["accuracy"]) for row in rows]

    assert results(np.int64(3), np.arange(1, 3), np.int64(1)) == results(3, [1, 2, "2"], 1)
