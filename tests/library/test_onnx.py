"""A graph answers as `predict` does, or it is not written."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from PIL import Image

from fsl_fast import FewShotClassifier, Method, ops, train
from fsl_fast._utils.errors import InputError
from fsl_fast.classifier import onnx_export
from fsl_fast.classifier.onnx_check import differences, too_large, trial_batches
from fsl_fast.classifier.onnx_export import _for_float32
from fsl_kernels.native import library
from tests.library.marks import surface, write
from tests.library.parts import clusters, look_alike, run_graph, write_look_alikes

CLASSES = ["cat", "dog", "emu"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(model, batches):
    """Return which queries the graph turns away."""
    interface = model.export_onnx("graph.onnx")
    session = onnxruntime.InferenceSession("graph.onnx")
    metadata = {key: json.loads(value) for key, value in session.get_modelmeta().custom_metadata_map.items()}
    assert metadata["classes"] == list(model.classes_) and b"fsl_fast/" not in Path("graph.onnx").read_bytes()
    assert metadata["opset"] == interface["opset"] == onnx.load("graph.onnx").opset_import[0].version
    assert interface["difference"] < 1e-3
    onnx.checker.check_model("graph.onnx", full_check=True)
    turned_away = []
    for batch in batches:
        probabilities, unknown, score = session.run(None, {interface["input"]: np.array(batch, interface["dtype"])})
        np.testing.assert_allclose(probabilities, model.predict_proba(batch), atol=1e-4)
        np.testing.assert_allclose(score, model.score_samples(batch), atol=1e-4)
        assert unknown.tolist() == [label is None for label in model.predict(batch)]
        turned_away += unknown.tolist()
    return turned_away


@pytest.mark.parametrize("head", [{}, {"method": "proto"}, {"method": "matching"}, {"method": "knn"}])
def test_each_head(head):
    model = FewShotClassifier(**head, unknown=0.1).fit(*clusters(3, 5, noise=2))
    queries = clusters(6, 4, noise=2, draw=1)[0]
    assert set(check(model, [queries[:1], queries])) == {False, True}


@pytest.mark.parametrize("encoder", ["transformer", "run"])
def test_from_photos_of_any_shape(encoder, request):
    folder = write_look_alikes(Path("photos"), CLASSES, range(4))
    if encoder == "run":
        model = FewShotClassifier(model=train("matching", folder, episodes=2, image_size=16, separate_encoders=True))
    else:
        model = FewShotClassifier(backbone=f"hf:{request.getfixturevalue('transformer')[1]}")
    batches = [[look_alike(name, 9, noise=150, size=size) for name in CLASSES] for size in ((24, 24), (9, 70))]
    check(model.fit(folder), [*batches, [Image.new("RGB", (50, 30), "red")]])


def test_an_inspector_of_mixed_shapes_rejects_wide_parts_as_predict_does():
    sizes = [(32, 32)] * 7 + [(32, 70), (160, 32), (100, 32)]
    good = [surface(seed, size) for seed, size in enumerate(sizes)]
    model = FewShotClassifier(backbone="pixels", image_size=32, device="cpu").fit(good=good)
    model.export_onnx("graph.onnx")
    onnx.checker.check_model("graph.onnx", full_check=True)
    wide = [surface(50, (160, 32), 8, (0, 1)), surface(51, (230, 32), 8, (1, 0))]
    others = [surface(52, (32, 32)), surface(53, (40, 190), 8), surface(54, (1400, 32)), surface(55, (9, 7))]
    verdicts = []
    for photo in wide + others:
        outputs = run_graph("graph.onnx", [photo])
        np.testing.assert_allclose(outputs["score"], model.score_samples([photo]), atol=2e-3)
        np.testing.assert_allclose(outputs["map"], model.heat_maps([photo]), atol=0.01)
        verdicts.append("anomalous" if outputs["unknown"][0] else "good")
    assert verdicts == model.predict(wide + others).tolist()
    assert verdicts[:3] == ["anomalous", "anomalous", "good"]


class OtherInAGraph(Method):
    def condition(self, support, labels, num_classes):
        means = ops.prototypes(support, labels, num_classes, backend=self.backend)
        return lambda query: ((-1 if torch.compiler.is_exporting() else 1) * query @ means.mT).log_softmax(-1)


def test_a_graph_that_answers_otherwise_is_not_written():
    with pytest.raises(InputError, match=r"differs from the classifier by .* in its probabilities"):
        FewShotClassifier(method=OtherInAGraph).fit(*clusters(3, 5)).export_onnx("graph.onnx")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("found", [[np.nan, 0], [0], [0, 0.01]])
def test_no_number_another_shape_and_a_moved_score_all_fail_the_check(found):
    right = {"score": np.zeros(2)}
    assert too_large(differences([right, {"score": np.array(found)}, right], [right] * 3))


def test_photos_of_over_8_bits_are_refused():
    photos = list(np.random.default_rng(0).integers(4096, size=(4, 8, 8), dtype=np.uint16))
    model = FewShotClassifier(backbone="pixels").fit(photos, [0, 0, 1, 1])
    with pytest.raises(InputError, match=r"takes 8-bit RGB pixels, .* reads its photos as values"):
        model.export_onnx("graph.onnx")


def test_without_onnxruntime_the_install_is_named(monkeypatch):
    monkeypatch.setattr(onnx_export, "find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install onnxruntime"):
        FewShotClassifier().fit(*clusters(3, 5)).export_onnx("graph.onnx")


@pytest.fixture(params=["int8", "bfloat16"])
def fit_in_fewer_bits(request, dinov2):
    """A function that fits a classifier with a threshold, which in fewer bits has been saved and loaded."""
    if request.param == "int8" and library.failure():
        pytest.skip("int8 needs the native backend")
    write_look_alikes(Path("support"), CLASSES, range(4))
    write_look_alikes(Path("real"), CLASSES, range(4, 7))

    def fit(precision=request.param, **given):
        FewShotClassifier(backbone=dinov2[0], precision=precision, unknown=0.2, device="cpu").fit(
            "support", **given
        ).save("file")
        return FewShotClassifier.load("file", device="cpu")

    return fit


def test_a_threshold_is_fitted_again_in_float32(fit_in_fewer_bits, request):
    given = {"calibrate": "real"} if "int8" in request.node.name else {}
    model, exact = fit_in_fewer_bits(**given), fit_in_fewer_bits("float32", **given)
    before = model.threshold_
    interface = model.export_onnx("graph.onnx")
    assert interface["refitted"] and interface["difference_in_float32"] < interface["difference"]
    assert interface["threshold"] == exact.threshold_ != before == model.threshold_
    np.testing.assert_allclose(run_graph("graph.onnx", "real")["score"], exact.score_samples("real"), atol=1e-5)


@pytest.mark.skipif(bool(library.failure()), reason="int8 needs the native backend")
@pytest.mark.parametrize("fate", ["cannot be read", "has become another photo"])
def test_a_threshold_that_would_move_is_refused_without_its_photos(fate, dinov2):
    model = FewShotClassifier(backbone=dinov2[0], precision="int8", unknown=0.2, device="cpu")
    model.fit(good=write("good", range(5))).save("f")
    if fate == "cannot be read":
        shutil.rmtree("good")
    else:
        Image.new("RGB", (64, 64), "red").save("good/002.png")
    with pytest.raises(InputError, match=f"encoded in int8.*{fate}.*--precision float32"):
        FewShotClassifier.load("f", device="cpu").export_onnx("graph.onnx")
    assert not Path("graph.onnx").exists()


@pytest.mark.skipif(bool(library.failure()), reason="int8 needs the native backend")
def test_several_labels_are_not_fitted_again(dinov2, monkeypatch):
    monkeypatch.setattr("fsl_fast.classifier.onnx_export.SLACK_WITHOUT_THRESHOLD", 0)  # any shift would ask for a fit
    photos = sorted(Path(write("photos", range(6))).iterdir())
    model = FewShotClassifier(backbone=dinov2[0], method="lda", precision="int8", device="cpu")
    fitted = model.fit(photos, [["a"], ["a", "b"], ["b"]] * 2)._fitted
    exact = replace(model._loaded_encoder(), precision="float32", decodes_exactly=True)
    assert _for_float32(exact, fitted, trial_batches(exact, fitted.support)) is fitted


def test_a_threshold_that_stays_put_needs_no_photos(transformer):
    folder = write_look_alikes(Path("photos"), CLASSES, range(4))
    FewShotClassifier(backbone=f"hf:{transformer[1]}", unknown=0.2).fit(folder).save("file")
    shutil.rmtree(folder)
    model = FewShotClassifier.load("file", device="cpu")
    interface = model.export_onnx("graph.onnx")
    assert not interface["refitted"] and interface["threshold"] == model.threshold_
