"""Where an input has two readings, the job stops or the answer says so. What is harmless goes on."""

import csv
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from fsl_fast import FewShotClassifier, evaluate, train
from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.examples import read_labelled
from fsl_fast.classifier.tasks.good_parts import read_good
from fsl_fast.io.load_options import AS_FOUND
from fsl_fast.io.metadata import read_metadata
from tests.library.parts import clusters, look_alike, write_look_alikes
from tests.library.pictures import tiff, widened

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_look_alikes(Path("set"), "ab", range(3))


def classifier(**settings):
    return FewShotClassifier(backbone="pixels", device="cpu", **settings)


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return path


def write_deep(root, bits, numbers=range(3)):
    for kind in "ab":
        for number in numbers:
            write(f"{root}/{kind}/{number}.tif", tiff(widened(np.asarray(look_alike(kind, number)), bits), "rgb"))
    return root


def labels_of(source):
    (images,) = read_labelled([source]).sources
    return {file.path: label for file, label in zip(images.files, images.labels, strict=True)}


@pytest.mark.parametrize("method", [None, "patches"])
def test_skipping_never_loses_a_class(method):
    model = classifier(skip_broken=True, method=method).fit("set")
    write_look_alikes(Path("more"), "a", [7])
    write("more/c/0.png", b"broken")
    for job in (model.add, model.score, model.evaluate, lambda given: model.save_embeddings(given, "rows.npz")):
        with pytest.raises(InputError, match="No image of these classes can be read: c"):
            job("more")
    assert len(model.ids_) == 6 and not Path("rows.npz").exists()

    Path("more/c").rename("more/b")  # which the classifier has, and keeps
    with pytest.raises(InputError, match="can be read: b"):
        model.evaluate("more")
    assert len(model.add("more").ids_) == 7 and model.classes_.tolist() == ["a", "b"]


def test_test_photos_that_are_examples_too_are_counted_in_the_result():
    model = classifier().fit("set")
    assert model.evaluate(write_look_alikes(Path("test"), "ab", [2, 3]))["also_in_support"] == 2
    assert model.evaluate(write_look_alikes(Path("fair"), "ab", [3]))["also_in_support"] == 0


def test_a_guess_that_waits_for_review_is_no_example():
    classifier().fit("set").classify("set").save("out.csv")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())

    def save():
        Path("out.csv").write_text("\n".join(map(",".join, [header, *rows])))
        return "out.csv"

    rows[0][3] = rows[1][3] = "review"
    rows[1][1] = "b"  # it has been corrected
    with pytest.warns(UserWarning, match="marked for review, and are left out: 2"):
        assert labels_of(save()) == {row[0]: row[1] for row in rows[1:]}
    assert len(classifier().fit("set").predict("out.csv")) == 6
    rows[2][3] = "review"
    with pytest.raises(InputError, match="every row of these classes is marked for review: a"):
        labels_of(save())


def table(header, row, encoding="utf-8"):
    rows = [row.format(kind=kind, n=n, odd=n % 2) for kind in "ab" for n in range(3)]
    return "\n".join([header, *rows]).encode(encoding)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (table("file,label", "{kind}/{n}.png,rayé {odd}", "cp1252"), "--encoding"),
        (table("file,label", "{kind}/{n}.png,kind {odd}", "utf-16-le"), "is not text"),
        (table("file,label", "{kind}/{n}.png,kind,{odd}"), "more cells than its header"),
        (table("file,label", "{n}.png,kind {odd}"), "may be any of"),
        (table("file,dent,rust", "{kind}/{n}.png,1,{odd}"), "several classes"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_of_other_labels_that_cannot_be_read_stops_the_job(content, cause):
    write("set/table.csv", content)
    with pytest.raises(InputError, match=f"{cause}.*move that table out"):
        labels_of("set")


@pytest.mark.parametrize(
    "content",
    [
        table("file,label,by", "{kind}/{n}.png,{kind},Zoë", "cp1252"),
        table("file,label", "{n}.png,{kind}"),
        table("file,camera,by", "{kind}/{n}.png,c{odd},Zoë", "cp1252"),
        table("file,camera,site", "{kind}/{n}.png,c{odd},s{n}"),
        "class,note\na,rayé\n".encode("cp1252"),
        b"",
    ],
    ids=["repeats", "repeats by name", "undecodable notes", "notes", "no photos", "empty"],
)
def test_one_that_would_change_no_label_is_passed_over(content):
    expected = labels_of("set")
    write("set/table.csv", content)
    assert labels_of("set") == expected


def test_embeddings_that_were_read_with_two_ranges_are_compared_only_on_request():
    classifier().save_embeddings(write_deep("first", 16), "stored/first.npz")
    classifier().save_embeddings(write_deep("second", 12, [5]), "stored/second.npz")
    model = classifier().fit("stored/first.npz")
    for job in (model.predict, model.add, classifier().fit("first").predict):
        with pytest.raises(InputError, match="read in two ways: values 0 to 65535 for"):
            job("stored/second.npz")
    for both in ("stored", ["stored/first.npz", "stored/second.npz"]):
        with pytest.raises(InputError, match="read in two ways"):
            classifier().fit(both)
    assert model.set_params(value_range=(0, 4095)).predict("stored/second.npz").tolist() == ["a", "b"]


def test_a_range_that_is_set_after_a_fit_on_embeddings_holds_at_once(dinov2):
    FewShotClassifier(backbone=dinov2[0]).save_embeddings(write_deep("first", 16), "first.npz")
    model = FewShotClassifier().fit("first.npz").set_params(value_range=(0, 4095))
    assert model.predict(write_deep("second", 12, [0])).tolist() == ["a", "b"]


def test_an_export_heeds_a_range_that_was_set_after_the_fit():
    with pytest.raises(InputError, match="8-bit"):
        classifier().fit("set").set_params(value_range=(0, 4095)).export_onnx("graph.onnx")
    assert not Path("graph.onnx").exists()


@pytest.mark.parametrize(("of_examples", "of_query"), [(16, 8), (16, 10), (16, 12), (16, 14), (12, 10)])
def test_a_photo_that_may_have_fewer_bits_than_the_examples_gets_no_answer(of_examples, of_query):
    classifier().fit(write_deep("deep", of_examples)).save("file")
    dim = np.asarray(look_alike("b", 9)) * 0.9  # so that nothing saturates
    query = write("query.tif", tiff(widened(dim, of_query), "rgb"))
    for model in (classifier().fit("deep"), FewShotClassifier.load("file")):
        (answer,) = model.classify(query)
        assert (answer["label"], answer["status"]) == (None, "unreadable") and "--value-range" in answer["reason"]
        assert model.predict([widened(dim * 0.7, of_examples)]).tolist() == ["b"]
        assert model.set_params(value_range=(0, 2**of_query - 1)).predict(query).tolist() == ["b"]


def test_it_is_only_dark_if_an_example_is_as_dark_or_the_range_is_given():
    query = write("query.tif", tiff(widened(np.asarray(look_alike("dark", 9)) * 0.9, 12), "rgb"))
    classifier().fit(write_deep("deep", 16)).save("file")
    (answer,) = FewShotClassifier.load("file").set_params(value_range=(0, 65_535)).classify(query)
    assert answer["status"] == "ok"
    for number in range(3):
        write(f"deep/dark/{number}.tif", tiff(widened(np.asarray(look_alike("dark", number)) * 0.9, 12), "rgb"))
    assert classifier().fit("deep").predict(query).tolist() == ["dark"]


@pytest.mark.parametrize("bands", [None, (3, 2, 1)])
def test_slices_never_pass_for_the_examples_channels(bands):
    def stack(kind, number, axes):
        planes = np.asarray(look_alike(kind, number)).transpose(2, 0, 1)
        return tiff(np.concatenate([planes, planes]), ome=True, metadata={"axes": axes})

    for kind in "ab":
        for number in range(2):
            write(f"channels/{kind}/{number}.tif", stack(kind, number, "CYX"))
            write(f"slices/{kind}/{number}.tif", stack(kind, number, "ZYX"))
    queries = ["channels/b/0.tif", "slices/b/0.tif"]
    classifier(bands=bands).fit("channels").save("file")
    for model in (classifier(bands=bands).fit("channels"), FewShotClassifier.load("file")):
        assert model.predict(queries).tolist() == ["b", None]
    assert classifier(bands=bands or (1, 2, 3)).fit("slices").predict(queries).tolist() == ["b", "b"]


def test_suggest_passes_over_a_photo_that_gets_no_answer():
    write_look_alikes(Path("new"), "ab", [5, 6], flat=True)
    readable = sorted(map(str, Path("new").iterdir()))
    write("new/a0.tif", tiff(widened(np.asarray(look_alike("a", 9)), 12), "rgb"))
    for model in (classifier(), classifier().fit("set")):
        with pytest.warns(UserWarning, match=r"a0\.tif .* gets no answer"):
            picks = model.suggest("new", 9)
        assert sorted((pick["index"], pick["path"]) for pick in picks) == list(enumerate(readable, 1))


@pytest.mark.parametrize("method", [None, "patches"])
def test_a_mask_in_a_list_of_queries_keeps_its_place_and_gets_no_label(method):
    mask = np.zeros((24, 24), np.uint8)
    mask[4:12, 6:18] = 255
    Image.fromarray(mask).save("set/a/0_mask.png")
    model, queries = classifier(method=method).fit("set"), ["set/a/0.png", "set/a/0_mask.png", "set/b/0.png"]
    assert model.predict(queries).tolist() == ["a", None, "b"]
    assert "is the mask of" in list(model.classify(queries))[1]["reason"]
    assert model.predict(queries[1])[0] is not None and len(model.embed(queries)) == 3
    assert model.save_embeddings(queries, "rows.npz")["rows"] == 2
    with pytest.raises(InputError, match="is the mask of"):
        classifier(method="bdcspn").fit("set").predict(queries)


def test_whole_measurements_are_questioned_and_one_shot_ids_work(recwarn):
    rows, _ = clusters(20, 1)
    areas = np.random.default_rng(0).choice(5000, 20, replace=False)
    for labels in (np.arange(20), np.arange(1.0, 21), areas.astype(str)):
        assert (FewShotClassifier().fit(rows, labels).predict(rows) == labels).all()
    assert not any("unique classes" in str(warning.message) for warning in recwarn)
    with pytest.warns(UserWarning, match="unique classes is greater than 50%"):
        model = FewShotClassifier().fit(rows, areas)
    assert model.score(rows, areas.astype(float)) == 1
    with pytest.raises(InputError, match="Unknown label type: continuous"):
        FewShotClassifier().fit(rows, areas.astype(float))


@pytest.mark.parametrize("names", [("0", "1"), ("plain", "pitted"), ("class1", "class2")])
def test_classes_of_which_none_is_called_good_are_not_all_taken_for_good(names):
    root = write_look_alikes(Path("parts"), names, range(2))
    with pytest.raises(InputError, match="several classes, and none is called good"):
        read_good(root, AS_FOUND, "good")
    assert len(read_good(list(root.iterdir()), AS_FOUND, "good").files) == 4


@pytest.mark.parametrize(
    "names",
    [
        ("day1", "day2"),
        ("2024-03-01", "2024-03-02"),
        ("lot A", "lot B"),
        ("run_2024-03-01", "2024-03-02T10-00"),
        ("Monday", "2024-Feb"),
        ("100CANON", "101_PANA"),
        ("set1", "set2"),
    ],
)
def test_batches_of_good_parts_are(names):
    assert len(read_good(write_look_alikes(Path("parts"), names, range(2)), AS_FOUND, "good").files) == 4


def test_a_folder_of_bad_parts_that_a_shell_names_among_the_good_is_refused():
    root = write_look_alikes(Path("parts"), ["good", "broken"], range(2))
    with pytest.raises(InputError, match="named for bad parts: parts/broken"):
        read_good(list(root.iterdir()), AS_FOUND, "good")


def test_embed_never_takes_a_range_from_the_images_of_one_call():
    write_deep("first", 16)
    write_deep("second", 12)
    of_8_bits = train("proto", "set", backbone="linear", episodes=1, way=2, shot=1, query=1)
    on_arrays = FewShotClassifier().fit(classifier().embed("set"), list("aaabbb"))
    for model in (classifier(), on_arrays, on_arrays, FewShotClassifier(model=of_8_bits)):
        with pytest.raises(InputError, match=r"value_range=\(0, 4095\)"):
            model.embed("second")
    np.testing.assert_array_equal(classifier(value_range=(0, 4095)).embed("second"), classifier().embed("set"))
    deep_run = train("proto", "second", backbone="linear", episodes=1, way=2, shot=1, query=1)
    assert len(FewShotClassifier(model=deep_run).embed("second")) == 6


def test_after_a_fit_on_stored_embeddings_images_are_embedded_as_those_were():
    maker = classifier(value_range=(0, 5000), image_size=8)
    maker.save_embeddings(write_deep("deep", 12), "stored.npz")
    expected = maker.embed("deep")
    np.testing.assert_array_equal(FewShotClassifier().fit("stored.npz").embed("deep"), expected)
    np.testing.assert_array_equal(FewShotClassifier().fit("stored.npz").encode("deep").vectors(), expected)


@pytest.mark.parametrize("first", ["class", "animal", ""])
def test_metadata_is_joined_to_a_run_by_its_headings(first):
    write("trained.csv", f"{first},legs,has fur,wings\na,4,1,0\nb,2,0,2\n".encode())
    write("moved.csv", f"{first},Wings,has_fur,legs\nb,2,0,2\na,0,1,4\n".encode())
    write("bare.csv", b"a,4,1,0\nb,2,0,2\n")
    settings = {"backbone": "pixels", "image_size": 4, "episodes": 2, "way": 2, "query": 1}
    run = train("zeroshot", "set", metadata="trained.csv", out="run", **settings)
    FewShotClassifier(model="run").fit(metadata="trained.csv").save("saved.fsl")
    expected = FewShotClassifier.load("saved.fsl").predict_proba("set")
    for model in (FewShotClassifier(model="run"), FewShotClassifier.load("saved.fsl")):
        for name in ("moved.csv", "bare.csv"):
            np.testing.assert_allclose(model.fit(metadata=name).predict_proba("set"), expected, atol=1e-6)
    train("zeroshot", "set", metadata="moved.csv", out="run", resume=True, **settings)

    write("other.csv", f"{first},legs,fins,wings\na,4,1,0\nb,2,0,2\n".encode())
    with pytest.raises(InputError, match=r"It lacks 'has fur'\. The run has no 'fins'"):
        FewShotClassifier(model="run").fit(metadata="other.csv")
    with pytest.raises(InputError, match="It lacks 'has fur'"):
        evaluate(run, metadata="other.csv", way=2, query=1, episodes=1)


def test_metadata_columns_of_one_heading_must_keep_their_places():
    path = Path(write("vectors.csv", b"class,size,size,legs\na,1,2,3\n"))
    assert read_metadata(path, ["size", "size", "legs"]).vectors == [("a", [1, 2, 3])]
    with pytest.raises(InputError, match="Several are headed 'size'"):
        read_metadata(path, ["legs", "size", "size"])


def write_named_photos(root="named"):
    for kind in "ab":
        Path(root, kind).mkdir(parents=True)
        for number in range(3):
            noise = np.random.default_rng(number).integers(0, 256, (32, 32, 3), dtype=np.uint8)
            Image.fromarray(noise).save(f"{root}/{kind}/{kind}{number}.jpg")
    return sorted(Path(root).glob("*/*.jpg"))


@pytest.mark.parametrize("pattern", ["roi/{stem}", "{kind}/alpha/{stem}", "mascaras/{kind}/{stem}", "{kind}/m_{stem}"])
def test_masks_that_no_known_word_names_are_no_examples(pattern):
    photos = write_named_photos()
    for photo in photos:
        path = Path("named", pattern.format(kind=photo.parent.name, stem=photo.stem) + ".png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.pad(np.full((16, 16), 255, np.uint8), 8)).save(path)
    with pytest.raises(InputError, match="look like the masks of the photos"):
        read_labelled(["named"])
    rows = "".join(f"{photo.parent.name}/{photo.name},class {photo.parent.name}\n" for photo in photos)
    write("named/labels.csv", f"path,label\n{rows}".encode())
    assert sorted(read_labelled(["named"]).classes) == ["class a", "class b"]


@pytest.mark.parametrize(("used", "other"), [("trainval", "test"), ("support", "query"), ("train", "unlabeled")])
def test_other_names_of_splits_are_no_classes(used, other):
    write_look_alikes(Path("parts", used), "ab", range(2))
    write_look_alikes(Path("parts", other), "ab", range(2, 5))
    model = classifier().fit("parts")
    assert model.classes_.tolist() == ["a", "b"]
    np.testing.assert_array_equal(model.predict_proba("set"), classifier().fit(f"parts/{used}").predict_proba("set"))


def test_a_note_that_mentions_photos_and_labels_stops_nothing():
    write_named_photos()
    write("named/README.txt", b"Classes: a, b\nBlurry: a0.jpg, b1.jpg\nLabel: see the folder\n")
    assert sorted(read_labelled(["named"]).classes) == ["a", "b"]


def test_an_underscore_or_a_hyphen_between_words_makes_no_other_class():
    labels = ["pitted_surface", "pitted_surface", "Pitted surface", "pitted-surface", "A-1", "A_1"]
    rows = "".join(f"{photo},{label}\n" for photo, label in zip(write_named_photos(), labels, strict=True))
    table = write("labels.csv", f"path,label\n{rows}".encode())
    assert sorted(read_labelled([table]).classes) == ["A-1", "A_1", "pitted_surface"]
