import logging
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

from fsl_fast import FewShotClassifier, train
from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.encoder import Encoder
from tests.library.parts import Linear, NearestMean, blobs, clusters, look_alike, write_look_alikes

HERE = Path(__file__).parent
CLASSES = ["cat", "dog", "émeu"]
IMAGES = [look_alike(name, number) for name in CLASSES for number in range(4)]
LABELS = [name for name in CLASSES for _ in range(4)]
QUERIES = [look_alike(name, 9) for name in CLASSES]


@pytest.fixture
def embedded(monkeypatch, tmp_path):
    """The sizes of the batches that reach an encoder, from an empty cache."""
    sizes, embed = [], Encoder.encode
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(Encoder, "encode", lambda self, images: sizes.append(len(images)) or embed(self, images))
    return sizes


def test_paths_images_arrays_and_embeddings_give_one_result(tmp_path):
    folder = write_look_alikes(tmp_path, CLASSES, range(4))
    model = FewShotClassifier(backbone="pixels").fit(folder)
    expected, arrays = model.predict_proba(QUERIES), np.stack(IMAGES)
    assert list(model.predict(QUERIES)) == list(model.classes_) == CLASSES
    for examples in (sorted(folder.glob("*/*")), IMAGES, arrays, torch.from_numpy(arrays).permute(0, 3, 1, 2) / 255):
        np.testing.assert_allclose(clone(model).fit(examples, LABELS).predict_proba(QUERIES), expected, atol=1e-5)
    on_rows = FewShotClassifier().fit(model.embed(IMAGES), LABELS)
    np.testing.assert_allclose(on_rows.predict_proba(model.embed(QUERIES)), expected, atol=1e-5)


@pytest.mark.parametrize(("each", "width"), [(5, 32), (20, 8)])
def test_the_default_head_is_the_whitened_cosine_of_the_formula(each, width):
    (rows, labels), queries = clusters(4, each, width), clusters(4, 3, width, draw=1)[0]
    model = FewShotClassifier().fit(rows, labels)

    def unit(x):
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    rows, places = unit(rows.astype(float)), np.searchsorted(model.classes_, labels)
    means = np.stack([rows[places == place].mean(0) for place in range(4)])
    scatter = (rows - means[places]).T @ (rows - means[places])
    values, vectors = np.linalg.eigh(np.eye(width) + (len(rows) - 4) / width * scatter / (np.trace(scatter) / width))
    whiten = vectors / np.sqrt(values)
    logits = torch.tensor(10 * model.scale_ * unit(queries @ whiten) @ unit(means @ whiten).T)
    np.testing.assert_allclose(model.predict_proba(queries), logits.softmax(1), atol=2e-5)


def test_it_works_in_scikit_learn():
    rows, labels = clusters(4, 9)
    assert cross_val_score(FewShotClassifier(), rows, labels, cv=3).mean() > 0.9
    assert (
        cross_val_score(FewShotClassifier(backbone="pixels"), IMAGES, LABELS, cv=2, scoring="neg_log_loss").min() > -1
    )
    grid = [{"method": ["proto", "matching", "whitened"]}, {"method": ["knn"], "k": np.arange(1, 3)}]
    search = GridSearchCV(FewShotClassifier(), grid, cv=3, error_score="raise").fit(rows, labels)
    assert search.score(*clusters(4, 5, draw=1)) > 0.9
    assert (pickle.loads(pickle.dumps(search.best_estimator_)).predict(rows) == search.predict(rows)).all()
    with pytest.raises(NotFittedError):
        FewShotClassifier().predict(rows)


def test_labels_keep_their_type():
    rows = clusters(2, 2, noise=0.1)[0]
    model = FewShotClassifier().fit(rows, [7, 0, 7, 0])
    assert model.predict(rows).tolist() == [7, 0, 7, 0] and model.score(rows, torch.tensor([7, 0, 7, 7])) == 0.75


@pytest.mark.parametrize("method", ["whitened", "proto", "matching", "knn", "baseline"])
def test_order_and_company_do_not_matter(method):
    (rows, labels), queries = clusters(3, 6, noise=3), clusters(3, 4, noise=3, draw=1)[0]
    model, order = FewShotClassifier(method=method).fit(rows, labels), np.random.default_rng(0).permutation(18)
    expected = model.predict_proba(queries)
    np.testing.assert_allclose(model.predict_proba(queries[::-1])[::-1], expected, atol=1e-5)
    np.testing.assert_allclose(model.predict_proba(queries[:1]), expected[:1], atol=1e-5)
    np.testing.assert_allclose(clone(model).fit(rows[order], labels[order]).predict_proba(queries), expected, atol=1e-4)


def test_one_example_beside_five_hundred():
    rows, labels = clusters(2, 500, noise=0.5)
    kept = (labels == "c0") | (np.arange(1000) == 1)
    model = FewShotClassifier().fit(rows[kept], labels[kept])
    assert model.score(*clusters(2, 20, noise=0.5, draw=1)) == 1
    assert model.advice()["uneven"] == {"c0": 500, "c1": 1}


def test_adding_and_removing_embed_only_what_is_new_and_equal_a_new_fit(transformer, embedded, tmp_path):
    folder = write_look_alikes(tmp_path / "photos", CLASSES[:2], range(4))
    model = FewShotClassifier(backbone=f"hf:{transformer[1]}").fit(folder)
    shutil.rmtree(tmp_path / "cache")
    model.add(IMAGES[8:], LABELS[8:])
    assert sum(embedded) == 12
    np.testing.assert_allclose(
        model.predict_proba(QUERIES), clone(model).fit(IMAGES, LABELS).predict_proba(QUERIES), atol=1e-4
    )
    model.remove("dog", examples=[folder / "cat" / "0.png", -1])
    rest = clone(model).fit(IMAGES[1:4] + IMAGES[8:11], LABELS[1:4] + LABELS[8:11])
    np.testing.assert_allclose(model.predict_proba(QUERIES), rest.predict_proba(QUERIES), atol=1e-4)
    for removal, message in (
        ({"classes": "cat"}, "two classes"),
        ({"classes": "cow"}, "cow"),
        ({"examples": 6}, "none of"),
    ):
        with pytest.raises(InputError, match=message):
            model.remove(**removal)
    assert list(model.classes_) == ["cat", "émeu"]


def test_a_copy_with_other_examples_equals_a_new_fit_and_encodes_nothing(tmp_path, embedded):
    paths = sorted(write_look_alikes(tmp_path / "photos", CLASSES, range(4)).glob("*/*"))
    labels, unfitted = [path.parent.name for path in paths], FewShotClassifier(backbone="pixels")
    assert unfitted.load_encoder(paths).name.startswith("pixels") and not embedded
    features = unfitted.encode(paths)
    copy, scaled = unfitted.with_examples(features, labels), unfitted.with_examples(features, labels, scale=2.0)
    probabilities, held_out = copy.predict_proba(features), copy.held_out_answers()
    assert sum(embedded) == len(paths) and not hasattr(unfitted, "classes_") and scaled.scale_ == 2
    np.testing.assert_allclose(
        probabilities, FewShotClassifier(backbone="pixels").fit(paths, labels).predict_proba(paths)
    )
    assert sorted((each["index"], each["label"]) for each in held_out) == list(enumerate(labels))
    assert copy.predict([copy.decode(path) for path in paths]).tolist() == labels


def test_the_cache_goes_by_content_and_by_encoder(transformer, embedded, tmp_path):
    folder = write_look_alikes(tmp_path / "photos", CLASSES, range(2))
    model = FewShotClassifier(backbone=f"hf:{transformer[1]}")
    first = model.embed(folder)
    np.testing.assert_array_equal(model.embed(folder.rename(tmp_path / "moved")), first)
    assert sum(embedded) == 6
    look_alike("cow", 0).save(tmp_path / "moved/cat/0.png")
    assert (model.embed(tmp_path / "moved") != first).any(1).tolist() == [True] + [False] * 5 and sum(embedded) == 7
    model.set_params(pad=True).embed(tmp_path / "moved")
    assert sum(embedded) == 13


def test_the_default_encoder_is_named(transformer, monkeypatch, caplog):
    monkeypatch.setattr("fsl_fast.classifier.encoder_choice.DEFAULT_ENCODER", f"hf:{transformer[1]}")
    with caplog.at_level(logging.INFO, "fsl_fast"):
        assert list(FewShotClassifier().fit(IMAGES, LABELS).predict(QUERIES)) == CLASSES
    assert f"hf:{transformer[1]}, 16 px (the default)" in caplog.text


def test_a_saved_classifier_needs_nothing_else(transformer, tmp_path):
    model = FewShotClassifier(backbone=f"hf:{transformer[1]}", method="knn", k=5, unknown=0.2, pad=True)
    model.fit(IMAGES, LABELS).calibrate([look_alike(name, n) for name in CLASSES for n in (5, 6, 7, 8)], LABELS)
    model.save(tmp_path / "file")
    shutil.rmtree(transformer[1])
    loaded = FewShotClassifier.load(tmp_path / "file", device=model.device)
    assert (loaded.scale_, loaded.threshold_, loaded.k, loaded.pad) == (model.scale_, model.threshold_, 5, True)
    for each in (model, loaded):
        each.add([look_alike("cow", 0)], ["cow"])
    np.testing.assert_allclose(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-6)
    assert loaded.threshold_ == pytest.approx(model.threshold_)


def test_version_1_files_still_load():
    model = FewShotClassifier.load(HERE / "classifier-version-1.safetensors")
    assert list(model.predict([*QUERIES, Image.new("RGB", (9, 9), "red")])) == [*CLASSES, None]
    for suffix in ("safetensors", "npz"):
        stored = FewShotClassifier().fit(HERE / f"embeddings-version-1.{suffix}")
        assert list(stored.predict(QUERIES)) == CLASSES
        assert stored.remove(examples="photos/cat/0.png").advice()["examples"] == 11


@pytest.mark.parametrize(
    ("method", "options"),
    [("matching", {"fce": True}), ("proto", {"separate_encoders": True}), ("siamese", {}), ("mann", {})],
)
def test_a_run_classifies_with_its_own_head_and_is_saved_whole(method, options, tmp_path):
    data = write_look_alikes(tmp_path / "photos", CLASSES, range(4))
    run = train(method, data, episodes=2, image_size=16, train_on="all", out=tmp_path / "run", device="cpu", **options)
    model = FewShotClassifier(model=tmp_path / "run", device="cpu").fit(IMAGES, LABELS)

    def embed(images, role):
        pixels = np.stack([run.run_config.image_decoding().pixels(image) for image in images])
        return run.embed(torch.from_numpy(pixels) / 255, role)[None]

    with torch.no_grad():
        log_probs = run.condition(embed(IMAGES, "support"), torch.arange(12) // 4, 3)(embed(QUERIES, "query"))[0]
    model.save(tmp_path / "file")
    shutil.rmtree(tmp_path / "run")
    for each in (model, FewShotClassifier.load(tmp_path / "file", device="cpu")):
        np.testing.assert_allclose(each.predict_proba(QUERIES), (model.scale_ * log_probs).softmax(1), atol=1e-4)


def test_a_users_own_parts_are_passed_again(tmp_path):
    run = train(NearestMean, blobs(), backbone=Linear(), episodes=2)
    model = FewShotClassifier(model=run).fit(IMAGES, LABELS)
    model.save(tmp_path / "file")
    with pytest.raises(InputError, match="pass it again as method="):
        FewShotClassifier.load(tmp_path / "file")
    loaded = FewShotClassifier.load(tmp_path / "file", method=NearestMean, backbone=Linear())
    np.testing.assert_allclose(loaded.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-6)


def test_a_run_on_embeddings_takes_embeddings(tmp_path):
    rows, labels = clusters(6, 5)
    np.savez(tmp_path / "rows.npz", embeddings=rows, labels=labels)
    run = train("proto", tmp_path / "rows.npz", episodes=20, lr=0.1, device="cpu")
    model = FewShotClassifier(model=run, device="cpu").fit(rows, labels)
    np.testing.assert_allclose(model.embed(rows), rows @ run.backbone.weight.detach().numpy().T, atol=1e-5)
    assert model.score(*clusters(6, 5, draw=1)) > 0.8
    with pytest.raises(InputError, match="takes no images"):
        model.predict(QUERIES)


def test_fine_tuning_changes_a_copy_and_does_not_judge_itself(tmp_path):
    run = train("proto", write_look_alikes(tmp_path, ["a", "b"], range(3)), episodes=1, image_size=16)
    before = {key: value.clone() for key, value in run.state_dict().items()}
    plain = FewShotClassifier(model=run).fit(IMAGES[3:], LABELS[3:])
    with pytest.warns(UserWarning, match="has seen the support set.*--calibrate"):
        tuned = clone(plain).set_params(finetune=True, finetune_steps=10, finetune_lr=0.003, unknown=0.2)
        tuned.set_params(model=run).fit(IMAGES[3:], LABELS[3:])
    torch.testing.assert_close(run.state_dict(), before, rtol=0, atol=0)
    assert tuned.scale_ == plain.scale_ and tuned.advice()["accuracy"] is None
    assert tuned.predict_proba(QUERIES).diagonal().mean() > plain.predict_proba(QUERIES).diagonal().mean() + 0.02


def test_embeddings_of_another_encoder_are_refused_naming_both(transformer, tmp_path):
    folder, vit = write_look_alikes(tmp_path / "photos", CLASSES, range(3)), f"hf:{transformer[1]}"
    FewShotClassifier(backbone="pixels").save_embeddings(folder, tmp_path / "pixels.npz")
    FewShotClassifier(backbone=vit).save_embeddings(folder, tmp_path / "vit.safetensors", dtype="float16")
    stored = FewShotClassifier().fit(tmp_path / "vit.safetensors")
    assert list(stored.predict(QUERIES)) == CLASSES
    for attempt in (
        lambda: FewShotClassifier(backbone=vit).fit(tmp_path / "pixels.npz"),
        lambda: FewShotClassifier().fit(tmp_path / "pixels.npz").predict(tmp_path / "vit.safetensors"),
        lambda: stored.add(tmp_path / "pixels.npz"),
    ):
        with pytest.raises(InputError, match=r"(?=.*pixels, 24 px)(?=.*vit, 16 px)"):
            attempt()


@pytest.mark.parametrize(
    ("examples", "labels", "message"),
    [
        ([], [], "no examples"),
        (np.ones((3, 2)), None, "Give a label"),
        (np.ones((3, 2)), ["a", "b"], "3 examples need as many labels"),
        (np.ones((2, 2)), ["a", None], "Label 1 is None"),
        (np.ones((2, 2)), ["a", np.nan], "Label 1 is nan"),
        (np.ones((2, 2)), ["a", "a"], "needs two classes"),
        (np.ones(2), ["a", "b"], r"\[rows, width\]"),
        ([[1.0, 2.0], [1.0]], ["a", "b"], "Row 1 has shape"),
        ([[1.0, 2.0], [1.0, np.nan]], ["a", "b"], "Row 1 .* NaN"),
        (np.full((2, 8, 8, 3), -1.5), ["a", "b"], "floats from 0 to 1"),
        (["nowhere.png", "b.png"], ["a", "b"], "nowhere.png cannot be read"),
    ],
)
def test_bad_examples_are_explained(examples, labels, message):
    with pytest.raises(InputError, match=message):
        FewShotClassifier(backbone="pixels" if np.ndim(examples[:1]) != 2 else None).fit(examples, labels)


def test_bad_queries_are_explained_and_never_skipped(tmp_path):
    model = FewShotClassifier().fit(*clusters(2, 2))
    with pytest.raises(InputError, match="widths differ"):
        model.predict(np.ones((1, 5)))
    with pytest.raises(InputError, match="Nothing says which encoder"):
        model.predict(QUERIES)
    (tmp_path / "empty.png").touch()
    with pytest.raises(InputError, match=r"empty\.png"):
        FewShotClassifier(backbone="pixels", skip_broken=True).fit(IMAGES, LABELS).predict(
            [tmp_path / "empty.png", QUERIES[0]]
        )


def test_one_array_is_one_image_and_a_doubtful_one_is_refused():
    model = FewShotClassifier(backbone="pixels").fit(IMAGES, LABELS)
    assert list(model.predict(np.asarray(QUERIES[1]))) == ["dog"]
    with pytest.raises(InputError, match="one image or three"):
        model.predict(np.asarray(QUERIES[1]).transpose(2, 0, 1))


def test_a_mask_removes_and_an_example_given_again_takes_its_new_label():
    rows, labels = clusters(3, 4)
    model = FewShotClassifier().fit(rows, labels).remove(examples=labels == "c1")
    assert list(model.classes_) == ["c0", "c2"]
    model.add(rows[labels == "c2"], ["new"] * 4)
    assert list(model.classes_) == ["c0", "new"] and model.advice()["examples"] == 8


def test_a_clone_of_a_loaded_classifier_needs_no_other_file(tmp_path):
    run = train("proto", write_look_alikes(tmp_path / "photos", ["a", "b"], range(3)), episodes=1, image_size=16)
    for model in (FewShotClassifier(model=run, seed=np.int64(1)), FewShotClassifier(backbone="linear", image_size=4)):
        model.fit(IMAGES, LABELS).save(tmp_path / "file")
        again = clone(FewShotClassifier.load(tmp_path / "file")).fit(IMAGES, LABELS)
        np.testing.assert_allclose(again.predict_proba(QUERIES), model.predict_proba(QUERIES), atol=1e-5)
