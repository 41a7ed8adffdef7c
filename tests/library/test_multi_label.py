"""Several labels a photo: from tables and from Python, through the head and its calibration, to the files."""

import json
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from sklearn import metrics
from sklearn.model_selection import cross_val_score

from fsl_fast import FewShotClassifier, Method
from fsl_fast._utils.errors import InputError
from fsl_fast.evaluation.labels import average_precision
from fsl_fast.inference.label_calibration import LabelCalibration
from fsl_fast.io.label_sets import LabelSet, cell_of
from tests.library.parts import run_graph
from tests.library.spots import COLOURS, NAMES, spotted, truth_of, write_spotted


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def embeddings(count, draw=0, noise=1.0):
    """Each of three labels adds its own direction."""
    generator = np.random.default_rng([draw, 1])
    truth = (generator.random((count, 3)) < [0.5, 0.3, 0.2]).astype(int)
    directions = np.random.default_rng(0).standard_normal((4, 24))
    rows = directions[3] + truth @ directions[:3] + noise * generator.standard_normal((count, 24))
    return rows.astype(np.float32), truth


def on_pixels(**parameters):
    return FewShotClassifier(backbone="pixels", **parameters)


def table(header, rows, name="photos/labels.csv"):
    Path(name).write_text("\n".join([header, *rows]) + "\n")
    return name


def what_is_read(given, **parameters):
    """Each example's labels, by its file's name."""
    classifier = on_pixels(method="lda", **parameters).fit(given)
    support = classifier._fitted.support
    assert classifier.task_.name == "multi-label classification"
    rows = classifier.task_.targets(support, support).tolist()
    return {
        Path(support.path(row)).stem: dict(zip(classifier.classes_, own, strict=True)) for row, own in enumerate(rows)
    }


# Python


def test_an_indicator_matrix_is_answered_as_scikit_learn_does():
    (rows, truth), (new, expected) = embeddings(60), embeddings(200, draw=1)
    classifier = FewShotClassifier().fit(rows, truth)
    probabilities, answers = classifier.predict_proba(new), classifier.predict(new)
    assert classifier.classes_.tolist() == [0, 1, 2] and probabilities.shape == answers.shape == (200, 3)
    assert (answers == (probabilities >= classifier.thresholds_)).all() and probabilities.sum(1).max() > 1.5
    result = classifier.evaluate(new, expected)
    assert result["mean_average_precision"] == pytest.approx(metrics.average_precision_score(expected, probabilities))
    assert result["mean_average_precision"] > 0.9
    for key, measure in (("precision", metrics.precision_score), ("recall", metrics.recall_score)):
        assert [own[key] for own in result["labels"].values()] == pytest.approx(
            measure(expected, answers, average=None)
        )
    assert classifier.score(new, expected) == result["accuracy"] == metrics.accuracy_score(expected, answers)
    assert cross_val_score(FewShotClassifier(), rows, truth, cv=2, scoring="f1_macro").min() > 0.7


def test_every_form_of_the_labels_gives_the_same_answers():
    from scipy.sparse import csr_matrix

    rows, truth = embeddings(24)
    lists = [[name for name, has in zip("abc", row, strict=True) if has] for row in truth]
    expected = FewShotClassifier().fit(rows, truth).predict_proba(rows)
    forms = [truth.tolist(), torch.tensor(truth), truth.astype(bool), csr_matrix(truth), lists, list(map(set, lists))]
    for labels in [*forms, pandas.Series(lists), [np.flatnonzero(row) for row in truth]]:
        assert FewShotClassifier().fit(rows, labels).predict_proba(rows) == pytest.approx(expected, abs=1e-4)
    cells = FewShotClassifier(multi_label=True).fit(rows, [cell_of(own) for own in lists])
    pairs = FewShotClassifier().fit(zip(rows, lists, strict=True))
    by_name = FewShotClassifier().fit(rows, pandas.DataFrame(truth, columns=["z", "y", "x"]))
    assert by_name.classes_.tolist() == ["z", "y", "x"]  # the columns keep their order
    for classifier in (cells, pairs, by_name):
        assert classifier.predict_proba(rows) == pytest.approx(expected, abs=1e-4)


def test_what_is_not_known_teaches_nothing():
    (rows, truth), (new, _) = embeddings(40), embeddings(50, draw=1)
    with_gaps = truth.astype(float)
    with_gaps[20:, 0] = np.nan
    gaps, fewer = FewShotClassifier().fit(rows, with_gaps), FewShotClassifier().fit(rows[:20], truth[:20])
    assert gaps.advice()["labels"]["0"]["with"] == truth[:20, 0].sum()
    assert (gaps.predict_proba(new)[:, 0].argsort() == fewer.predict_proba(new)[:, 0].argsort()).all()
    tested = gaps.evaluate(new[:4], [[1, 0, None], [0, 1, None], [None, 0, None], [None, None, None]])
    assert tested["tested"] == 3 and tested["labels"]["0"]["without"] == 1 and tested["labels"]["2"]["recall"] is None


def test_the_probabilities_are_calibrated_and_the_advice_is_honest():
    (rows, truth), (new, expected) = embeddings(150, noise=3), embeddings(2000, draw=1, noise=3)
    classifier = FewShotClassifier().fit(rows, truth)
    result = classifier.evaluate(new, expected)
    promised = np.mean([own["average_precision"] for own in classifier.advice()["labels"].values()])
    assert result["calibration_error"] < 0.05 and 0.5 < result["mean_average_precision"] < 0.9
    assert promised == pytest.approx(result["mean_average_precision"], abs=0.1)


def test_real_photos_calibrate_each_label_and_stay_with_the_file():
    (rows, truth), (real, of_real) = embeddings(40, noise=0.3), embeddings(300, draw=1, noise=3)
    new, expected = embeddings(1000, draw=2, noise=3)
    classifier = FewShotClassifier().fit(rows, truth)
    before = classifier.evaluate(new, expected)["calibration_error"]
    classifier.calibrate(real, of_real).save("c.fsl")
    loaded = FewShotClassifier.load("c.fsl")
    assert loaded.evaluate(new, expected)["calibration_error"] < min(before / 2, 0.05)
    assert loaded.add(*embeddings(5, draw=3)).summary()["calibrated_on"] == "real"


def test_a_group_is_held_out_whole():
    generator = np.random.default_rng(0)
    parts = np.arange(20).repeat(4)
    rows = generator.standard_normal((20, 64))[parts] + 0.5 * generator.standard_normal((80, 64))
    truth = (generator.random((20, 3)) < 0.4)[parts]  # nothing tells the labels but knowing the part

    def promised(**groups):
        figures = FewShotClassifier().fit(rows, truth, **groups).advice()["labels"]
        return np.mean([own["average_precision"] for own in figures.values()])

    assert promised() > 0.9 and promised(groups=parts) < 0.65


def test_labels_are_added_corrected_and_removed():
    rows, truth = embeddings(40, noise=0.3)
    frame = pandas.DataFrame(truth, columns=["a", "b", "c"])
    classifier = FewShotClassifier().fit(rows[:20], frame[:20][["a", "b"]]).add(rows[20:], frame[20:][["c", "a"]])
    counted = {name: own["with"] + own["without"] for name, own in classifier.advice()["labels"].items()}
    assert counted == {"a": 40, "b": 20, "c": 20}  # a table says nothing of a label that it has no column for
    assert classifier.score(rows, frame) > 0.9
    classifier.add(rows[:1], [["c"]])
    assert len(classifier.ids_) == 40 and classifier.advice()["labels"]["c"]["with"] == truth[20:, 2].sum() + 1
    assert classifier.remove("b").classes_.tolist() == ["a", "c"] and classifier.predict(rows).shape == (40, 2)
    assert len(classifier.updated(rows[:1] + 1, [["a"]], without=classifier.ids_[:2]).ids_) == 39


def test_a_label_that_cannot_be_learnt_keeps_its_column_and_is_named():
    from fsl_fast.classifier.advice import describe_advice

    rows, truth = embeddings(20, noise=0.2)
    once = np.arange(20) == 0
    classifier = FewShotClassifier().fit(rows, np.column_stack([truth[:, 0], np.zeros(20), np.ones(20), once]))
    answers, said = classifier.predict(rows), " ".join(describe_advice(classifier.task_, classifier.advice()))
    assert not answers[:, 1].any() and answers[:, 2].all() and answers[0, 3]
    assert "no photo gets them: 1." in said and "every photo gets them: 2." in said and "hold any out: 3." in said


def test_a_wrong_label_is_suspected():
    rows, truth = embeddings(60, noise=0.3)
    truth[7, 0] = 1 - truth[7, 0]
    assert FewShotClassifier().fit(rows, truth).advice()["suspects"][0]["id"] == 7


class OwnMethod(Method):
    def condition(self, support, labels, num_classes):
        means = torch.stack([support[:, labels == label].mean(1) for label in range(num_classes)], 1)
        return lambda query: (-torch.cdist(query, means)).log_softmax(-1)


@pytest.mark.parametrize("method", ["matching", "knn", "logistic", OwnMethod])
def test_any_method_gives_a_head_for_each_label(method):
    (rows, truth), (new, expected) = embeddings(40, noise=0.3), embeddings(50, draw=1, noise=0.3)
    classifier = FewShotClassifier(method=method).fit(rows, truth)
    classifier.save("c.fsl")
    loaded = FewShotClassifier.load("c.fsl", method=None if isinstance(method, str) else method)
    assert classifier.evaluate(new, expected)["mean_average_precision"] > 0.9
    assert loaded.predict_proba(new) == pytest.approx(classifier.predict_proba(new), abs=1e-5)


@pytest.mark.parametrize(
    ("parameters", "labels", "cause"),
    [
        ({}, np.full((6, 2), 2), "holds 1 and 0"),
        ({}, [[], [], [], [], [], []], "No label has both"),
        ({}, [["a"], ["a", "b"], None, [], [], []], "Example 2 has the label None"),
        ({}, [["a"], []], "6 examples need as many labels"),
        ({"unknown": 0.1}, np.eye(6), "Leave out --unknown"),
        ({"method": "tim"}, np.eye(6), "cannot give several labels"),
        ({"finetune": True}, np.eye(6), "Leave out --finetune"),
    ],
)
def test_what_cannot_work_is_refused(parameters, labels, cause):
    with pytest.raises(InputError, match=cause):
        FewShotClassifier(**parameters).fit(embeddings(6)[0], labels)


def test_a_classifier_of_one_class_a_photo_takes_no_lists():
    rows, truth = embeddings(6)
    with pytest.raises(InputError, match="gives each one class"):
        FewShotClassifier().fit(rows, list("aabbcc")).add(rows, truth)


def test_average_precision_treats_ties_as_scikit_learn_does():
    generator = torch.Generator().manual_seed(0)
    scores, truth = torch.randint(5, (50,), generator=generator).float(), torch.rand(50, generator=generator) < 0.3
    assert average_precision(scores, truth) == pytest.approx(metrics.average_precision_score(truth, scores))


def test_a_calibration_is_finite_and_never_turns_the_order_round():
    scores = torch.arange(10.0)[:, None].expand(-1, 2)
    calibration = LabelCalibration.of(scores, torch.stack([scores[:, 0] > 4, scores[:, 0] < 4], 1).long())
    probabilities = calibration.probabilities(scores)
    assert (calibration.slopes > 0).all() and 0.9 < probabilities[-1, 0] < 1 and calibration.thresholds[0] == 0.5


@pytest.mark.parametrize("names", [[], ["a"], ["a b", "ü"], ["cup, red", "x"], ["none"], ["['a']"], ["damaged?"]])
def test_a_cell_reads_back_as_its_labels(names):
    assert LabelSet.of_cell(cell_of(names)).names == names


# Tables

ROWS = range(8)


def names_of(number):
    return [name for name, has in zip(NAMES, truth_of(number), strict=True) if has]


def flags_of(number, yes="1", no="0"):
    return ",".join(yes if has else no for has in truth_of(number))


@pytest.mark.parametrize(
    ("header", "row", "needs_flag"),
    [
        ("image,blue,green,red", flags_of, False),
        ("image,blue,green,red", lambda n: flags_of(n, "TRUE", "FALSE"), False),
        ("image,blue,green,red", lambda n: flags_of(n, "yes", "no"), False),
        ("image,blue,green,red,grade", lambda n: f"{flags_of(n)},{2 - n % 3}", True),
        ("image,labels", lambda n: f'"{names_of(n)}"', False),
        ("image,annotator,found", lambda n: "1," + (";".join(names_of(n)) or "none"), False),
        ("image,label1,label2,label3", lambda n: ",".join([*names_of(n), "none", "", ""][:3]), True),
        ("image,blue,green,red,site", lambda n: f"{flags_of(n, 'yes', 'no')},s{n % 2}", True),
        ("image,labels", lambda n: '"{}"'.format(", ".join(names_of(n)[::-1]) or "none"), False),
        ("image,labels", lambda n: str(np.array(names_of(n))), False),
        ("image,labels", lambda n: '"[{}]"'.format(", ".join(names_of(n))), False),
        ("image,tags", lambda n: "|".join(names_of(n)).replace("red", "Red" if n == 7 else "red") or "-", False),
        ("image,labels", lambda n: " ".join(names_of(n)) or "None", False),
        ("image,label", lambda n: f"\n{n}.png,".join(names_of(n)) or "none", False),
        ("image,class,xmin", lambda n: f"\n{n}.png,".join(f"{x},3" for x in names_of(n) * 2) or "none,", True),
        ("image,label,value", lambda n: f"\n{n}.png,".join(f"{x},{int(x in names_of(n))}" for x in NAMES), False),
    ],
)
def test_every_kind_of_table_gives_the_same_labels(header, row, needs_flag):
    write_spotted("photos", ROWS)
    table(header, [f"{number}.png,{row(number)}" for number in ROWS])
    expected = {str(number): dict(zip(NAMES, truth_of(number), strict=True)) for number in ROWS}
    assert what_is_read("photos/labels.csv", multi_label=needs_flag or None) == expected
    assert what_is_read("photos", multi_label=needs_flag or None) == expected


def test_a_row_of_ones_and_zeros_in_a_cell_names_its_labels_by_their_places():
    write_spotted("photos", ROWS)
    read = what_is_read(table("image,labels", [f'{number}.png,"[{flags_of(number)}]"' for number in ROWS]))
    assert read == {str(number): dict(enumerate(truth_of(number))) for number in ROWS}


def test_an_empty_cell_is_not_known():
    write_spotted("photos", range(5))
    table("image,a,b", ["0.png,1,1", "1.png,1,1", "2.png,0,", "3.png,#N/A,0", "4.png,,"])
    with pytest.warns(UserWarning, match="left out: 6.*write none, or 0"):
        read = what_is_read("photos/labels.csv")
    assert read["2"] == {"a": 0, "b": -1} and read["3"] == {"a": -1, "b": 0} and "4" not in read


@pytest.mark.parametrize(
    ("lines", "flag", "cause"),
    [
        ("image,a,b 0.png,1,0 1.png,0,1 2.png,1,1", None, "Line 4.*several classes: a, b.*--multi-label"),
        ("image,a,b 0.png,1,1 1.png,1,1 2.png,,1", None, "No label has both.*write 0"),
        ("image,a,b 0.png,1,0 1.png,0,1 2.png,l,1", True, "Line 4.* 'l' in 'a'"),
        ("image,a,b 0.png,1,-1 1.png,-1,1 2.png,1,1", True, "Line 3.* '-1' in 'a'"),
        ("image,a,a 0.png,1,0 1.png,0,1 2.png,1,1", True, "heading of its own"),
        ("image,a,b 0.png,1,0 1.png,0,1 0.png,0,0", True, "Line 4.*contradicts"),
        ("image,label,split 0.png,a,train 1.png,b,train 0.png,b,test", True, "another split"),
    ],
)
def test_a_table_that_may_be_a_mistake_is_refused(lines, flag, cause):
    write_spotted("photos", range(3))
    header, *rows = lines.split()
    with pytest.raises(InputError, match=cause):
        on_pixels(multi_label=flag, method="lda").fit(table(header, rows))


def test_a_one_hot_row_with_no_one_is_left_out():
    write_spotted("photos", range(4))
    with pytest.warns(UserWarning, match="left out: 4.*--multi-label"):
        classifier = on_pixels().fit(table("image,a,b", ["0.png,1,0", "1.png,0,1", "2.png,0,0", "3.png,0,1"]))
    assert classifier.task_.name == "classification"


def test_a_test_part_may_have_sets_of_labels_that_no_example_has():
    write_spotted("photos", range(24))
    rows = [f"{n}.png,{flags_of(n)},{'test' if n > 15 or n % 8 == 7 else 'train'}" for n in range(24)]
    table("image,blue,green,red,split", rows)
    classifier = on_pixels().fit("photos")
    assert len(classifier.ids_) == 14 and classifier.evaluate("photos")["tested"] == 10


# Photos


@pytest.fixture(scope="module")
def on_spots():
    numbers = range(24)
    frame = pandas.DataFrame(map(truth_of, numbers), columns=NAMES)
    return on_pixels().fit([spotted(number) for number in numbers], frame)


def test_patches_find_small_spots_anywhere_and_the_map_shows_them(on_spots):
    new, truth = [spotted(number) for number in range(104, 136)], [truth_of(number) for number in range(104, 136)]
    pooled = on_pixels(method="lda").fit([spotted(n) for n in range(24)], [truth_of(n) for n in range(24)])
    assert pooled.evaluate(new, truth)["mean_average_precision"] < 0.85
    assert on_spots.summary()["method"] == "patches" and on_spots.score(new, truth) > 0.9
    of_none, of_blue = on_spots.heat_maps(new[:2])
    hottest = np.unravel_index(of_blue.argmax(), of_blue.shape)
    is_spot = (np.asarray(new[1]) == COLOURS["blue"]).all(2)
    assert np.abs(np.argwhere(is_spot) - hottest).max(1).min() <= 2 and of_none.max() < 0.5 < of_blue.max()


def test_the_file_and_the_graph_answer_as_the_classifier_does(on_spots):
    new = [spotted(number) for number in range(104, 112)]
    on_spots.save("spots.fsl")
    loaded = FewShotClassifier.load("spots.fsl")
    assert (loaded.predict_proba(new) == on_spots.predict_proba(new)).all() and loaded.advice() == on_spots.advice()
    interface = loaded.export_onnx("spots.onnx")
    outputs = run_graph("spots.onnx", new)
    assert interface["classes"] == NAMES and list(interface["thresholds"].values()) == loaded.thresholds_.tolist()
    assert outputs["probabilities"] == pytest.approx(loaded.predict_proba(new), abs=0.01)
    assert (outputs["labels"] == loaded.predict(new)).all()
    assert len(loaded.add(new, [names_of(number) for number in range(104, 112)]).ids_) == 32


def test_the_answers_are_written_sorted_and_read_back(on_spots):
    write_spotted("new", range(104, 112))
    expected = {str(number): dict(zip(NAMES, truth_of(number), strict=True)) for number in range(104, 112)}
    predictions = on_spots.classify("new")
    assert [answer["labels"] for answer in predictions] == [names_of(number) for number in range(104, 112)]
    predictions.save("answers.csv")
    assert what_is_read("answers.csv") == expected
    predictions[:3].save("few.csv")  # in which no photo has two labels
    assert what_is_read("few.csv")["104"] == {"blue": 0, "green": 0}
    assert predictions.sort_into("sorted") == {"sorted": 8, "review": 0, "already": 0}
    assert predictions.sort_into("sorted")["already"] == 8
    sizes = {folder.name: len(list(folder.iterdir())) for folder in Path("sorted").iterdir()}
    assert (
        sizes == {"blue": 4, "green": 4, "red": 4, "none": 1} and what_is_read("sorted", multi_label=True) == expected
    )
    assert {answer["status"] for answer in on_spots.classify("new", min_confidence=1)} == {"review"}
    assert {pick["label"] for pick in on_spots.suggest("new", 8)} == {answer["label"] for answer in predictions}


def test_the_reports_count_each_label(on_spots):
    write_spotted("new", range(104, 112))
    on_spots.report("new", "answers.html")
    on_spots.evaluate(
        table("image,blue,green,red", [f"{n}.png,{flags_of(n)}" for n in range(104, 112)], "new/t.csv"),
        report="test.html",
    )
    for name in ("answers.html", "test.html"):
        text = Path(name).read_text()
        data = json.loads(text.partition('<script id="data" type="application/json">')[2].partition("</script>")[0])
        counts = {finding: count for finding, _, count in data["findings"] if finding != "wrong"}
        assert counts == {"blue": 4, "green": 4, "red": 4, "no label": 1, "one label": 3, "several labels": 4}
        assert "red: precision" in text and "labels:[[" not in text


def test_a_photo_that_cannot_be_read_as_the_examples_were_gets_no_labels(on_spots):
    Image.fromarray(np.full((48, 48), 40_000, np.uint16) + np.arange(48, dtype=np.uint16)).save("deep.png")
    with pytest.warns(UserWarning, match="no answer"):
        predictions = on_spots.classify("deep.png")
    assert (predictions[0]["status"], predictions[0]["labels"]) == ("unreadable", None)
    assert predictions.sort_into("sorted")["review"] == 1


def test_it_runs_on_a_gpu(quick_gpu, on_spots):
    photos, new = [spotted(number) for number in range(24)], [spotted(number) for number in range(104, 112)]
    classifier = on_pixels(device=quick_gpu).fit(photos, [truth_of(number) for number in range(24)])
    assert (classifier.predict(new) == on_spots.predict(new)).all()
