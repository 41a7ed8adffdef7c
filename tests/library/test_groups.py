"""No figure of a classifier rests on a photo, or on a group of photos, that its fit has seen."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import sklearn
import torch
from PIL import Image
from scipy import stats
from sklearn.model_selection import GroupKFold, cross_validate

from fsl_fast import FewShotClassifier, Info
from fsl_fast._utils.errors import InputError
from fsl_fast.inference import folds
from fsl_fast.inference.calibration import Prior
from fsl_fast.inference.groups import effective_count, one_for_each_group
from fsl_fast.inference.names import WithNames
from fsl_fast.methods.lda import LDA
from fsl_fast.methods.whitened import Whitened
from fsl_fast.store.feature_set import FeatureSet, Part
from fsl_fast.store.features import Features
from tests.library.parts import clusters, look_alike, write_look_alikes


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def shots(classes=4, each=12, count=4, draw=0, noise=3.0, jitter=1.0):
    """Several rows of each part, too far apart to be taken for copies, with their labels and their parts' names."""
    rows, labels = clusters(classes, each, noise=noise, draw=draw)
    parts = np.repeat(np.arange(len(rows)), count)
    moved = rows[parts] + jitter * np.random.default_rng([draw, 2]).standard_normal((len(parts), rows.shape[1]))
    return moved.astype(np.float32), labels[parts], np.array([f"{draw}-{part}" for part in parts])


def photos(**settings):
    return FewShotClassifier(backbone="pixels", image_size=8, **settings)


def assert_whole_groups_are_held_out(classifier, labels, groups):
    for fold in classifier._fitted.folds.indices:
        is_out = np.isin(np.arange(len(groups)), fold.numpy())
        assert not set(groups[is_out]) & set(groups[~is_out])
        assert set(labels[~is_out]) == set(labels)


@pytest.mark.parametrize("method", [None, "lda", "knn"])
def test_the_held_out_accuracy_with_groups_is_that_on_new_parts(method):
    rows, labels, groups = shots(each=25)
    grouped = FewShotClassifier(method=method).fit(rows, labels, groups=groups)
    truth = grouped.score(*shots(each=300, count=1, draw=1)[:2])
    assert grouped.advice()["accuracy"] == pytest.approx(truth, abs=0.08) and grouped.advice()["groups"] == 100
    leaky = FewShotClassifier(method=method).fit(rows, labels)
    assert leaky.advice()["accuracy"] > truth + 0.12 and leaky.advice()["groups"] is None
    assert grouped.scale_ < leaky.scale_


def layered(groups_a_class, count, draw):
    """Rows of eight features. The last tells the classes apart, and the others only which group a row is of."""
    generator = torch.Generator().manual_seed(draw)
    groups = torch.arange(4 * groups_a_class).repeat_interleave(count)
    labels = groups // groups_a_class
    rows = torch.randn(4 * groups_a_class, 8, 32, generator=generator)[groups]
    rows += 0.05 * torch.randn(rows.shape, generator=generator)
    rows[:, -1] = 3 * torch.eye(32)[labels] + torch.randn(len(labels), 32, generator=generator) / 2
    return rows.flatten(1)[None], labels, groups


def test_lda_weighs_its_features_by_groups_that_it_has_not_seen():
    method = LDA(torch.nn.Identity(), Info(32, 4))
    rows, labels, groups = layered(3, 6, draw=0)
    queries, targets, _ = layered(50, 1, draw=1)

    def accuracy(head):
        return (head(queries).argmax(-1) == targets).float().mean()

    assert accuracy(method.condition_with_groups(rows, labels, 4, groups)) > 0.95
    assert accuracy(method.condition(rows, labels, 4)) < 0.6


@pytest.mark.parametrize("each", [1, 2, 4])
@pytest.mark.filterwarnings("ignore:The probabilities are a guess")
def test_lda_takes_groups_alike_in_memory_and_from_its_moments(each):
    def stored(rows, labels):
        return FeatureSet.of(Part.of(Features.of_layers(rows[0].unflatten(1, (8, -1)))), labels)

    rows, labels, groups = layered(each, 4, draw=0)
    examples, queries = stored(rows, labels), stored(*layered(5, 1, draw=1)[:2])
    classifier = FewShotClassifier(method="lda").fit(examples, groups=groups)
    expected = classifier.predict_proba(queries)
    assert classifier.updated().predict_proba(queries) == pytest.approx(expected, abs=1e-3)
    plain = FewShotClassifier(method="lda").with_examples(examples, scale=classifier.scale_)
    assert plain.predict_proba(queries) != pytest.approx(expected, abs=1e-3)


def test_the_weight_of_names_is_chosen_on_groups_that_the_head_has_not_seen():
    generator = torch.Generator().manual_seed(0)
    names = 10 * torch.eye(64)[:4]

    def parts(each, count):
        groups = torch.arange(4 * each).repeat_interleave(count)
        rows = 2 * torch.eye(64)[groups // each] + torch.randn(4 * each, 64, generator=generator)[groups]
        return (rows + 0.1 * torch.randn(rows.shape, generator=generator))[None], groups // each, groups

    method = Whitened(torch.nn.Identity(), Info(64, 4))
    mixed = WithNames(method, Prior.of(method, is_trained=False), names, has_examples=True)
    rows, labels, groups = parts(4, 5)
    assert mixed._held_out_factor(rows, labels, labels, groups) != mixed._held_out_factor(rows, labels, labels, None)
    seen = []
    fit = mixed._fit_logits
    mixed._fit_logits = lambda support, labels, groups: seen.append(groups) or fit(support, labels, groups)
    mixed.condition_with_groups(rows, labels, 4, groups)
    assert [set(each.bincount().tolist()) for each in seen] == [{0, 5}] * 4 + [{5}]


def test_further_photos_get_their_groups_as_the_examples_did():
    write_look_alikes(Path("set"), "ab", [10, 11, 20, 21])
    write_look_alikes(Path("new"), "ab", [22, 30])
    photos().fit("set", groups=r"(\d)").save("saved.fsl")
    classifier = FewShotClassifier.load("saved.fsl")
    with pytest.warns(UserWarning, match="2 of the test examples are of a group"):
        assert classifier.evaluate("new")["tested"] == 2
    assert classifier.evaluate("new", groups="(.+)/?")["tested"] == 4
    with pytest.raises(InputError, match="none were found for the test examples"):
        classifier.evaluate([look_alike("a", 40)], ["a"])
    assert classifier.add("new").groups_[-4:].tolist() == list("2323")


def test_the_threshold_turns_away_the_share_of_new_parts_that_was_asked_for():
    def turned_away(draw, by_group):
        rows, labels, groups = shots(each=8, count=6, draw=draw)
        classifier = FewShotClassifier(method="proto", unknown=0.1)
        classifier.fit(rows, labels, groups=groups if by_group else None)
        return (classifier.score_samples(shots(each=100, count=1, draw=99)[0]) < classifier.threshold_).mean()

    assert 0.03 < np.mean([turned_away(draw, True) for draw in range(8)]) < 0.11
    assert np.mean([turned_away(draw, False) for draw in range(8)]) > 0.2


def test_a_group_counts_once_for_a_threshold():
    values = torch.tensor([1.0, 2, 2, 2, 2, 3, 3])
    assert one_for_each_group(values, torch.tensor([7, 0, 0, 0, 0, 4, 4])).tolist() == [1, 2, 3]
    rows, labels, groups = shots(each=2, count=10)
    with pytest.warns(UserWarning, match="needs 19 held-out examples, and there are 8"):
        classifier = FewShotClassifier(unknown=0.05).fit(rows, labels, groups=groups)
    rows, labels, groups = shots(each=3, count=10, draw=1)
    with pytest.warns(UserWarning, match="calibration set is too small.* there are 12"):
        classifier.calibrate(rows, labels, groups=groups)


@pytest.mark.parametrize("method", [None, "tim"])
@pytest.mark.parametrize("num_groups", [2, 3, 7, 40])
def test_groups_may_span_classes(method, num_groups):
    rows, labels = clusters(5, 12)
    groups = np.random.default_rng(num_groups).integers(num_groups, size=len(rows))
    classifier = FewShotClassifier(method=method).fit(rows, labels, groups=groups)
    assert_whole_groups_are_held_out(classifier, labels, groups)
    assert classifier.advice()["held_out"] == len(rows)


def test_a_group_that_has_the_whole_of_a_class_is_never_held_out():
    rows, labels = clusters(2, 4)
    classifier = FewShotClassifier().fit(rows, labels, groups=["x", "x", "x", "y", "x", "y", "x", "z"])
    assert sorted(answer["index"] for answer in classifier.held_out_answers()) == [3, 5, 7]
    with pytest.warns(UserWarning, match="probabilities are a guess"):
        assert classifier.fit(rows, labels, groups=[0] * 8).advice()["accuracy"] is None


def test_a_copy_joins_its_two_groups_and_is_reported_only_then():
    rows, labels, groups = shots(each=3)
    rows[1] = rows[0]
    assert FewShotClassifier().fit(rows, labels, groups=groups).advice()["duplicates"] == []
    rows[16] = rows[0]
    classifier = FewShotClassifier().fit(rows, labels, groups=groups)
    assert len(classifier.advice()["duplicates"]) == 1
    assert_whole_groups_are_held_out(classifier, labels, np.where(groups == groups[16], groups[0], groups))


def test_the_order_of_the_examples_does_not_matter():
    rows, labels, groups = shots()
    order = np.random.default_rng(0).permutation(len(rows))
    first = FewShotClassifier().fit(rows, labels, groups=groups)
    second = FewShotClassifier().fit(rows[order], labels[order], groups=groups[order])
    assert first.scale_ == pytest.approx(second.scale_, rel=1e-4)


@pytest.mark.parametrize("spans_classes", [False, True])
def test_a_large_set_holds_out_whole_groups_and_scores_a_sample(monkeypatch, spans_classes):
    monkeypatch.setattr(folds, "MAX_CHECKED", 50)
    monkeypatch.setattr(folds, "SAMPLE", 40)
    rows, labels, groups = shots(each=4, count=30)
    if spans_classes:
        groups = np.arange(len(rows)) // 120
    classifier = FewShotClassifier().fit(rows, labels, groups=groups)
    assert_whole_groups_are_held_out(classifier, labels, groups)
    (fold,) = classifier._fitted.folds.indices
    answers = classifier.held_out_answers()
    assert len(fold) == 120 and len(answers) == 40 and classifier.advice()["is_sample"]
    rest = FewShotClassifier().fit(np.delete(rows, fold, 0), np.delete(labels, fold))
    assert [each["label"] for each in answers] == rest.predict(rows[[each["index"] for each in answers]]).tolist()


def test_groups_outlast_every_change():
    rows, labels = clusters(3, 4)
    classifier = FewShotClassifier().fit(rows[:6], labels[:6], groups=pd.Series([1.0, 1, 1, 2, 2, 2]))
    classifier.add(rows[6:9], labels[6:9], groups=["2", "é", torch.tensor(3)]).remove(examples=[0])
    classifier.add(rows[1:2], ["c0"])  # a corrected label
    for change in (classifier.add, classifier.updated):
        with pytest.raises(InputError, match="none were found for the further examples"):
            change(rows[9:10], labels[9:10])
    classifier.add(rows[9:10], labels[9:10], groups=[5])
    classifier = classifier.updated(rows[10:], labels[10:], groups=np.array([4, 4]), without=[2])
    classifier.save("saved.fsl")
    for each in (classifier, FewShotClassifier.load("saved.fsl"), pickle.loads(pickle.dumps(classifier))):
        assert each.groups_.tolist() == ["2", "2", "2", "2", "é", "3", "1", "5", "4", "4"]
    assert classifier.with_examples(rows, labels, groups=list("abc" * 4)[::-1], scale=1).groups_[0] == "c"
    assert set(classifier.with_examples(rows, labels).groups_) == {""}


@pytest.mark.parametrize("method", [None, "tim"])
def test_a_test_leaves_out_what_the_support_set_has_seen(method):
    rows, labels, groups = shots()
    classifier = FewShotClassifier(method=method).fit(rows[::2], labels[::2], groups=groups[::2])
    new = shots(draw=1)
    mixed = [np.concatenate([old[:7], fresh]) for old, fresh in zip((rows, labels, groups), new, strict=True)]
    with pytest.warns(UserWarning) as caught:
        result = classifier.evaluate(*mixed[:2], groups=mixed[2], report="test.html")
    assert [str(each.message)[:32] for each in caught] == [
        "4 of the test examples are in th",
        "3 of the test examples are of a ",
    ]
    assert result == classifier.evaluate(*new[:2], groups=new[2]) | {"also_in_support": 4, "group_in_support": 3}
    assert "Left out of the test: 4 in the support set too, and 3 of a group" in Path("test.html").read_text("utf-8")
    with pytest.raises(InputError, match="Every test example is in the support set"):
        classifier.evaluate(rows, labels, groups=groups)
    for measure in (classifier.evaluate, classifier.calibrate):
        with pytest.raises(InputError, match="The support set has groups, and none were found"):
            measure(*new[:2])


def test_a_test_leaves_out_what_the_classifier_was_calibrated_on():
    rows, labels, groups = shots()
    real, new = shots(draw=1), shots(draw=2)
    classifier = FewShotClassifier(unknown=0.1).fit(rows, labels, groups=groups)
    classifier.calibrate(real[0][::2], real[1][::2], groups=real[2][::2])
    mixed = [np.concatenate([old[:7], fresh]) for old, fresh in zip(real, new, strict=True)]
    with pytest.warns(UserWarning, match="7 of the test examples are among the calibration photos"):
        result = classifier.evaluate(*mixed[:2], groups=mixed[2])
    assert result == classifier.evaluate(*new[:2], groups=new[2]) | {"also_in_calibration": 7}
    with pytest.raises(InputError, match="calibrated on every test example"):
        classifier.evaluate(*real[:2], groups=real[2])


@pytest.mark.filterwarnings("ignore:.*support set lacks")
def test_a_test_keeps_the_calibration_photos_of_a_class_that_the_calibration_left_out():
    (rows, labels, groups), real, new = shots(), shots(draw=1), shots(draw=2)
    is_known, is_other = labels != labels[0], real[1] == labels[0]
    classifier = FewShotClassifier(unknown=0.1).fit(rows[is_known], labels[is_known], groups=groups[is_known])
    classifier.calibrate(*real[:2], groups=real[2])
    test = [np.concatenate([old[is_other], fresh[is_known]]) for old, fresh in zip(real, new, strict=True)]
    result = classifier.evaluate(*test[:2], groups=test[2])
    assert (result["also_in_calibration"], result["strangers"]) == (0, is_other.sum())


def test_a_copy_on_other_examples_keeps_their_pattern_for_later_photos():
    paths = [f"{part}_{shot}.png" for part in range(6) for shot in range(2)]
    for path, pixels in zip(paths, np.random.default_rng(0).integers(256, size=(12, 8, 8, 3)), strict=True):
        Image.fromarray(pixels.astype(np.uint8)).save(path)
    labels = list("aabb" * 3)
    classifier = photos().with_examples(paths[:7], labels[:7], groups="(.+)_")
    with pytest.warns(UserWarning, match="1 of the test examples are of a group"):
        assert classifier.evaluate(paths[7:], labels[7:])["tested"] == 4


def test_an_example_is_known_again_beside_others_that_point_the_same_way():
    rows = np.float32([[1, 0], [2, 0], [4, 0], [0, 1], [0, 2], [0, 4]])
    classifier = FewShotClassifier(method="proto").fit(rows, list("aaabbb"))
    with pytest.warns(UserWarning, match="6 of the test examples are in the support set"):
        assert classifier.evaluate(np.vstack([rows, [[3, 1], [1, 3]]]), list("aaabbbab"))["tested"] == 2


def test_a_calibration_leaves_out_what_the_support_set_has_seen():
    rows, labels, groups = shots()
    classifier = FewShotClassifier(unknown=0.1).fit(rows[::2], labels[::2], groups=groups[::2])
    new = shots(draw=1)
    mixed = [np.concatenate(pair) for pair in zip((rows, labels, groups), new, strict=True)]
    expected = classifier.calibrate(*new[:2], groups=new[2]).summary()
    with pytest.warns(UserWarning, match="96 of the calibration examples are"):
        assert classifier.calibrate(*mixed[:2], groups=mixed[2]).summary() == expected
    with pytest.raises(InputError, match="all among the examples"):
        classifier.calibrate(rows, labels, groups=groups)
    classifier.save("saved.fsl")
    with pytest.warns(UserWarning, match="[13] of the calibration examples are"):
        loaded = FewShotClassifier.load("saved.fsl").add(new[0][:1], new[1][:1], groups=new[2][:1])
    assert len(loaded._fitted.calibration_set) == len(new[0]) - 4


def test_the_interval_of_a_test_goes_by_its_groups():
    classifier = FewShotClassifier().fit(*clusters(4, 5, noise=3))
    rows, labels, groups = shots(each=10, count=9, draw=1, jitter=0)
    result = classifier.evaluate(rows, labels, groups=groups)
    is_right = classifier.predict(rows[::9]) == labels[::9]
    assert result["groups"] == 40 and result["tested"] == 360
    assert result["ci95"] == pytest.approx(stats.t.ppf(0.975, 39) * stats.sem(is_right), rel=0.02)
    assert result["ci95"] > 3 * classifier.evaluate(rows, labels)["ci95"]
    assert classifier.evaluate(rows, labels, groups=range(360))["ci95"] == classifier.evaluate(rows, labels)["ci95"]
    pairs = torch.arange(100) // 2
    assert effective_count(torch.ones(100, dtype=torch.bool), pairs) == 50
    assert 90 < effective_count(torch.arange(100) % 2 == 0, pairs) <= 100


def test_scikit_learn_routes_a_splitters_groups_to_the_fit():
    rows, labels, groups = shots()
    with sklearn.config_context(enable_metadata_routing=True):
        result = cross_validate(
            FewShotClassifier(), rows, labels, cv=GroupKFold(2), params={"groups": groups}, return_estimator=True
        )
    assert [each.advice()["groups"] for each in result["estimator"]] == [24, 24]


def write_table(path, header, row):
    lines = [row.format(kind=kind, number=number, patient=number // 2) for kind in "ab" for number in range(4)]
    Path(path).write_text("\n".join([header, *lines]))


@pytest.mark.filterwarnings("ignore:The labels are those of")
@pytest.mark.parametrize("source", ["set", "set/table.csv"])
@pytest.mark.parametrize("column", ["Patient ID", "patient_id", "2"])
def test_a_column_gives_the_groups_and_is_not_taken_for_the_labels(source, column):
    write_look_alikes(Path("set"), "ab", range(4))
    write_table("set/table.csv", "file,Patient ID,finding", "{kind}/{number}.png,p{patient},{kind}")
    classifier = photos().fit(source, groups=column)
    assert classifier.groups_.tolist() == ["p0", "p0", "p1", "p1"] * 2 and classifier.classes_.tolist() == ["a", "b"]


def test_the_spellings_of_a_group_are_one_group():
    write_look_alikes(Path("set"), "ab", range(4))
    cells = ["007", "7.0", "\uff17", "70", "Müller", "Mu\u0308ller", "MÜLLER", "P1"]
    expected = ["7", "7", "7", "70", "müller", "müller", "müller", "p1"]
    rows = [f"{path.parent.name}/{path.name}" for path in sorted(Path("set").glob("*/*"))]
    table = "file,patient\n" + "".join(f"{row},{cell}\n" for row, cell in zip(rows, cells, strict=True))
    Path("set/table.csv").write_text(table, "utf-8")
    assert photos().fit("set", groups="patient").groups_.tolist() == expected
    assert FewShotClassifier().fit(*clusters(2, 4), groups=cells).groups_.tolist() == expected
    Path("set/table.csv").write_text(table.replace("P1", "n/a"), "utf-8")
    with pytest.raises(InputError, match=r"No table gives set/b/3\.png a group"):
        photos().fit("set", groups="patient")


def test_a_table_of_groups_may_lie_beside_class_folders():
    write_look_alikes(Path("set"), "ab", range(4))
    write_table("set/table.csv", "file,patient", "{kind}/{number}.png,p{patient}")
    Path("set/a/1.png").write_bytes(b"broken")
    with pytest.warns(UserWarning, match="skipped"):
        classifier = photos(skip_broken=True).fit("set", groups="patient")
    assert classifier.groups_.tolist() == ["p0", "p1", "p1", "p0", "p0", "p1", "p1"]
    assert classifier.classes_.tolist() == ["a", "b"]


def test_a_pattern_finds_the_groups_in_names_in_paths_and_in_stored_embeddings():
    write_look_alikes(Path("set"), "ab", [10, 11, 20])
    assert photos().fit("set", groups=r"(\d)").groups_.tolist() == list("112112")
    assert photos().fit("set", groups=r"(\w+)/(\d)").groups_.tolist() == ["a/1", "a/1", "a/2", "b/1", "b/1", "b/2"]
    photos().save_embeddings("set", "set.npz")
    assert photos().fit("set.npz", groups=r"(\d)").groups_.tolist() == list("112112")
    with pytest.warns(UserWarning, match="2 of the calibration examples are of a group"):
        photos().fit("set", groups=r"(\d)", calibrate=write_look_alikes(Path("real"), "ab", [21, 30]))


@pytest.mark.parametrize(
    ("source", "groups", "message"),
    [
        ("set", "patient", "No table gives set/a/0.png a group"),
        ("table.csv", "slide", "no groups in a column 'slide'.* file, label, patient"),
        ("table.csv", "patient", "No table gives set/b/9.png a group"),
        ("set", "(x+)", "finds no group in set/a/0.png"),
        ("set", "(", "no regular expression"),
        ("set", "(?:a)", "captures nothing"),
        ("set", list(range(10)), "in no order"),
        ("rows", "(.)", "no file names"),
        ("rows", "patient", "No table gives"),
        ("rows", [1, 2], "4 examples need as many groups, not 2"),
        ("rows", [1, 2, np.nan, 1], "Group 2 is nan"),
        ("rows", pd.Series(["a", None, "b", "b"], dtype="string"), "Group 1 is"),
        ("rows", 3, "not a int"),
    ],
)
def test_groups_that_cannot_be_honoured_are_refused(source, groups, message):
    write_look_alikes(Path("set"), "ab", [0, 1, 2, 3, 9])
    write_table("table.csv", "file,label,patient", "set/{kind}/{number}.png,{kind},p{patient}")
    Path("table.csv").write_text(Path("table.csv").read_text() + "\nset/b/9.png,b,")
    with pytest.raises(InputError, match=message):
        photos().fit(*(clusters(2, 2) if source == "rows" else [source]), groups=groups)


def test_an_inspector_holds_out_and_counts_whole_groups(transformer):
    good = [look_alike("a", number) for number in range(20)]
    inspector = FewShotClassifier(backbone=f"hf:{transformer[1]}", trust_good=True)
    groups = np.arange(20) // 2
    assert inspector.fit(good=good).summary()["unknown"] == 0.05
    assert inspector.fit(good=good, groups=groups).summary()["unknown"] == 0.1
    assert_whole_groups_are_held_out(inspector, np.zeros(20), groups)
    test = [good[0], *(look_alike("a", number) for number in (30, 31)), look_alike("b", 0)]
    with pytest.warns(UserWarning, match="1 of the test examples"):
        result = inspector.evaluate(test, ["good"] * 3 + ["bad"], groups=[0, 1, 50, 51], report="test.html")
    assert (result["good"], result["bad"], result["also_in_support"], result["group_in_support"]) == (1, 1, 1, 1)


def test_fine_tuning_takes_its_scale_from_whole_groups():
    write_look_alikes(Path("set"), "ab", [10, 11, 20, 21])
    settings = {"backbone": "conv4", "image_size": 16, "method": "whitened"}
    tuned = FewShotClassifier(**settings, finetune=True, finetune_steps=1).fit("set", groups=r"(\d)")
    assert tuned.scale_ == FewShotClassifier(**settings).fit("set", groups=r"(\d)").scale_
    assert tuned.scale_ != FewShotClassifier(**settings).fit("set").scale_ and tuned.advice()["groups"] == 2
