"""`with_examples` and `decode` share an encoder, and nothing that would let one classifier sway another."""

from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

from fsl_fast import FewShotClassifier, Method, ops
from fsl_fast._utils.errors import InputError
from tests.library.parts import clusters, look_alike, write_look_alikes

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def paths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return sorted(write_look_alikes(Path("support"), "abc", range(4)).glob("*/*"))


def write_deep():
    for kind in "ab":
        Path("deep", kind).mkdir(parents=True)
        for number in range(3):
            values = np.asarray(look_alike(kind, number)).astype(np.uint16) * 16
            tifffile.imwrite(f"deep/{kind}/{number}.tif", values, photometric="rgb")


def test_pixels_that_were_decoded_for_another_encoder_are_not_used(dinov2, paths, monkeypatch):
    inspector = FewShotClassifier(backbone=dinov2[0]).fit(good="support/a")
    found = FewShotClassifier(backbone=dinov2[0], image_size=20).embed([inspector.decode(path) for path in paths])
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")
    np.testing.assert_array_equal(found, FewShotClassifier(backbone=dinov2[0], image_size=20).embed(paths))


def test_a_fit_from_the_cache_behaves_as_any_other(dinov2):
    write_deep()
    results = []
    for _ in range(2):
        classifier = FewShotClassifier(backbone=dinov2[0]).fit("deep")
        results.append(classifier.set_params(value_range=(0, 5000)).predict_proba("deep"))
        assert FewShotClassifier(backbone=dinov2[0]).fit("deep").decode("deep/a/0.tif").path == "deep/a/0.tif"
    np.testing.assert_array_equal(*results)


def test_a_copy_goes_by_the_parameters_as_they_are(paths):
    settings = {"backbone": "pixels", "method": "knn", "k": 2, "image_size": 8}
    fitted = FewShotClassifier(**settings).fit("support")
    fitted.save("file")
    changed = FewShotClassifier(backbone="pixels")
    changed.load_encoder(paths)
    for classifier in (FewShotClassifier.load("file"), changed.set_params(**settings)):
        np.testing.assert_allclose(
            classifier.with_examples("support").predict_proba(paths), fitted.predict_proba(paths)
        )


def test_a_copy_with_good_examples_equals_a_fit_on_them(dinov2, paths):
    expected = FewShotClassifier(backbone=dinov2[0]).fit(good="support/a").score_samples(paths)
    for classifier in (FewShotClassifier(backbone=dinov2[0]), FewShotClassifier(backbone=dinov2[0]).fit("support")):
        np.testing.assert_allclose(classifier.with_examples(good="support/a").score_samples(paths), expected)


def test_a_copy_never_changes_the_original():
    write_deep()
    original = FewShotClassifier(backbone="pixels").fit("deep")
    expected = original.predict_proba("deep")
    original.with_examples("deep").set_params(value_range=(0, 5000)).predict("deep")
    np.testing.assert_array_equal(original.predict_proba("deep"), expected)


class InBuffer(Method):
    def __init__(self, backbone, info):
        super().__init__(backbone, info)
        self.register_buffer("means", torch.empty(0))

    def condition(self, support, labels, num_classes):
        self.means = ops.prototypes(support, labels, num_classes)
        return lambda query: (query @ self.means.mT).log_softmax(-1)


def test_a_method_that_keeps_its_fit_in_itself_is_not_shared():
    rows, labels = clusters(3, 4)
    original = FewShotClassifier(method=InBuffer).fit(rows, labels)
    expected = original.predict_proba(rows)
    original.with_examples(rows, np.roll(labels, 1)).predict(rows)
    np.testing.assert_array_equal(original.predict_proba(rows), expected)


@pytest.mark.parametrize("scale", [-1.0, 0, float("nan"), float("inf")])
def test_a_scale_must_be_positive(scale):
    with pytest.raises(InputError, match="positive"):
        FewShotClassifier().with_examples(*clusters(3, 4), scale=scale)


@pytest.mark.parametrize("method", ["lda", "proto", "logistic"])
def test_an_updated_classifier_keeps_its_calibration_and_is_a_whole_one(dinov2, paths, method):
    labels = [path.parent.name for path in paths]
    first = FewShotClassifier(backbone=dinov2[0], method=method, unknown=0.2).fit(paths[:9], labels[:9])
    classifier = first.updated(paths[9:], labels[9:], without=first.ids_[:1])
    assert classifier.can_update_ == (method == "lda") and len(first.ids_) == 9
    assert (classifier.scale_, classifier.threshold_) == (first.scale_, first.threshold_)
    unfitted = FewShotClassifier(backbone=dinov2[0], method=method)
    expected = unfitted.with_examples(paths[1:], labels[1:], scale=first.scale_).predict_proba(paths)
    classifier.save("updated.fsl")
    all_replaced = first.updated(paths[1:], labels[1:], without=first.ids_)
    for found in (classifier, FewShotClassifier.load("updated.fsl"), all_replaced):
        np.testing.assert_allclose(found.predict_proba(paths), expected, atol=1e-3)
    assert classifier.add(paths[:1], labels[:1]).advice()["accuracy"] == first.fit(paths, labels).advice()["accuracy"]
    with pytest.raises(InputError, match="every example"):
        first.updated(without=first.ids_)
    with pytest.raises(InputError, match="No example has these ids"):
        first.updated(without=[99])
