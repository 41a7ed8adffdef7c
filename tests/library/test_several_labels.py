"""Whether a table is read with one class a photo, with several labels, or only once the user has said which."""

from pathlib import Path

import numpy as np
import pytest

from fsl_fast import FewShotClassifier, evaluate
from fsl_fast._utils.errors import InputError, SeveralLabelsError
from fsl_fast.io.load_options import LoadOptions
from fsl_fast.io.several_labels import Row, check_is_one_class_a_photo
from tests.library.spots import write_spotted

ONE, SEVERAL, IN_DOUBT = "one class", "several labels", "in doubt"
SINGLES = ["rust", "miner", "phoma"] * 10
LISTS = ["rust", "miner", "rust, miner", "miner, rust", "rust", "miner"]


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_spotted("photos", range(6))


def verdict(rows):
    try:
        check_is_one_class_a_photo(rows, "t.csv", LoadOptions(has_multi_label_flag=True))
    except SeveralLabelsError as error:
        assert "--multi-label" in str(error) and "--no-multi-label" in str(error)
        return SEVERAL if error.is_meant else IN_DOUBT
    return ONE


def each_once(cells):
    return [Row(str(number), cell) for number, cell in enumerate(cells)]


def table(cells, name="t.csv"):
    Path(name).write_text("path,label\n" + "".join(f'photos/{n}.png,"{cell}"\n' for n, cell in enumerate(cells)))
    return name


def on_pixels(**parameters):
    return FewShotClassifier(backbone="pixels", method="lda", **parameters)


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (LISTS, SEVERAL),
        (SINGLES + ["Rust; miner"] * 5, SEVERAL),
        (SINGLES * 9 + ["rust, miner", "rust, phoma", "miner, phoma"], SEVERAL),
        (SINGLES + ["miner, rust", "rust, hail"] * 4, SEVERAL),  # hail never comes alone
        (["miner, rust", "miner, phoma", "phoma, rust"] * 3, SEVERAL),
        (["sea|sky", "sky|tree|dog", "sea|boat|sky", "cat", "tree|cat", "car|road"], SEVERAL),
        (["[0, 2]", "[1]", "[2]", "[0, 1]", "[]"], SEVERAL),
        ([*SINGLES, "rust, miner"], IN_DOUBT),
        ([*SINGLES, "rust, hail"], IN_DOUBT),
        (["apple, red", "apple, green"] * 5, IN_DOUBT),
        (["apple, red", "apple, green", "pear, red", "pear, green", "apple", "plum"] * 5, IN_DOUBT),
        (["0,5", "1,5", "5", "1", "5,1", "0"] * 5, IN_DOUBT),
        (["orange", "juice", "orange juice"] * 5, IN_DOUBT),
        (["tench, Tinca tinca", "cod"] * 5, ONE),
        (["Smith, John", "Smith, Jane", "Doe, John", "Li, Wei"] * 5, ONE),
        (["crack (long, deep)", "dent (long, deep)"] * 5, ONE),
        (["[1, 0, 0]", "[0, 1, 0]", "[0, 0, 1]"] * 5, ONE),
        (["Pepper, bell healthy", "Pepper, bell spot", *"abcdefgh"], ONE),
        (["baseball", "bat", "baseball bat", "police car", "sea turtle"], ONE),
    ],
)
def test_the_other_cells_tell_a_list_from_a_name(cells, expected):
    assert verdict(each_once(cells)) == expected


def test_the_names_of_imagenet_are_one_class_each():
    from timm.data import ImageNetInfo

    names = ImageNetInfo().label_descriptions()
    assert len(names) == 1000 and "tench, Tinca tinca" in names
    generator = np.random.default_rng(0)
    subsets = [generator.choice(names, count, replace=False).tolist() for count in (10, 20, 100) * 5]
    assert {verdict(each_once(cells * 2)) for cells in [names, *subsets]} == {ONE}


def test_many_photos_with_rows_of_different_labels_have_several():
    rows = each_once(SINGLES)
    assert verdict(rows * 2) == ONE
    assert verdict(rows + each_once(["hail"] * 2)) == IN_DOUBT
    assert verdict(rows + each_once(["hail"] * 8)) == SEVERAL
    assert verdict(rows * 2 + each_once(["hail"] * 8)) == IN_DOUBT  # three people have voted on each photo


def test_either_flag_settles_a_table_in_doubt():
    name = table(["apple, red", "apple, green"] * 3)
    with pytest.raises(InputError, match=r"'apple, red' in a cell.*--multi-label.*--no-multi-label"):
        on_pixels().fit(name)
    assert on_pixels(multi_label=True).fit(name).classes_.tolist() == ["apple", "green", "red"]
    on_pixels(multi_label=False).fit(name).save("c.fsl")
    saved = FewShotClassifier.load("c.fsl")  # whose classes settle further tables
    assert saved.add(table(["apple, pink"])).classes_.tolist() == ["apple, green", "apple, pink", "apple, red"]
    with pytest.raises(InputError, match="gives each one class"):
        on_pixels(multi_label=False).fit(np.eye(4), np.eye(4))


def test_a_classifier_of_one_class_a_photo_takes_no_list_for_a_new_class():
    classifier = on_pixels().fit(table(["rust", "miner"] * 3))
    for use in (classifier.add, classifier.calibrate, classifier.evaluate):
        with pytest.raises(InputError, match="--no-multi-label"):
            use(table(["rust, miner"]))
    assert len(classifier.set_params(multi_label=False).add("t.csv").classes_) == 3


def test_the_tables_of_a_folder_are_judged_together():
    Path("photos/train.csv").write_text("path,label\n0.png,a\n1.png,b\n2.png,a|b\n3.png,b|a\n")
    Path("photos/test.csv").write_text("path,label\n4.png,a\n5.png,a|b\n")
    assert on_pixels().fit("photos").classes_.tolist() == ["a", "b"]


def test_a_job_of_one_class_a_photo_says_what_to_do():
    with pytest.raises(InputError, match="--label-column"):
        on_pixels().save_embeddings(table(LISTS), "e.npz")
    with pytest.warns(UserWarning, match="one class"):
        assert on_pixels(label_column="label").save_embeddings("t.csv", "e.npz")["classes"] == 4
    assert on_pixels(multi_label=True).fit("e.npz").classes_.tolist() == ["miner", "rust"]

    table(LISTS)
    with pytest.raises(InputError, match="--label-column"):
        evaluate(data=".", backbone="pixels", split="all", way=2, shot=1, query=1, episodes=2)
    table(["apple, red", "apple, green"] * 3)
    with pytest.warns(UserWarning, match="one class"):
        evaluate(data=".", backbone="pixels", split="all", way=2, shot=1, query=1, episodes=2)


def test_an_inspector_takes_a_list_for_one_more_kind_of_bad_part():
    from fsl_fast.classifier.tasks.bad_photos import read_bad
    from fsl_fast.classifier.tasks.good_parts import read_good, read_test

    name, options = table(["good", "rust", "miner", *LISTS[2:4]]), on_pixels().load_options
    with pytest.warns(UserWarning, match="Only the good parts"):
        assert len(read_good(name, options, "good").files) == 1
    assert "rust, miner" in read_test(name, None, options).classes
    assert "rust, miner" in read_bad(table(LISTS), None, None, options).classes
