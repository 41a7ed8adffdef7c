"""The patch head: where it looks, what it computes, and what it keeps."""

import os
import pickle
import warnings
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image
from torch import nn

from fsl_fast import FewShotClassifier, compare, evaluate
from fsl_fast._utils.errors import InputError
from fsl_fast.classifier.advice import describe_advice
from fsl_fast.encoders.backbones import DEFAULT_ENCODER
from fsl_fast.encoders.backbones.plain import Pixels
from fsl_fast.encoders.tiles import TiledNetwork
from fsl_fast.methods.parts import coreset
from fsl_fast.methods.parts.patch_bank import PatchBank, whitening_of
from fsl_fast.store import buffer
from fsl_fast.store.features import Patches
from tests.library.marks import distance_to, surface, write, write_classes
from tests.library.parts import run_graph

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CORNERS, LONG, CPU = [(0, 0), (0, 1), (1, 0), (1, 1)], (320, 64), torch.device("cpu")
SOLAR = Path(os.environ.get("FSLFAST_DATA", "none"), "photos", "solar")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def classifier(**settings):
    return FewShotClassifier(**{"backbone": "pixels", "device": "cpu", "image_size": 64} | settings)


def inspector(count=10, size=(64, 64), **settings):
    return classifier(**settings).fit(good=[surface(seed, size) for seed in range(count)])


@pytest.fixture(params=["pixels", "dinov2", "transformer", "convolutions"])
def backbone(request):
    if request.param == "convolutions":
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            return nn.Sequential(
                nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.Conv2d(8, 16, 3, 2, 1), nn.AdaptiveAvgPool2d(1)
            )
    if request.param == "transformer":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
        with torch.random.fork_rng([]):
            torch.manual_seed(0)
            transformers.ViTModel(transformers.ViTConfig(image_size=32, patch_size=4, **sizes)).save_pretrained("vit")
        transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("vit")
        return "hf:vit"
    return request.getfixturevalue("dinov2")[0] if request.param == "dinov2" else "pixels"


def test_a_mark_is_found_in_each_corner_of_a_long_photo(backbone):
    model, places = inspector(9, LONG, backbone=backbone, trust_good=True), [*CORNERS, (0.5, 0.37)]
    marked = [surface(50 + n, LONG, 8, at) for n, at in enumerate(places)]
    for heat, at in zip(model.heat_maps(marked), places, strict=True):
        assert heat.shape == LONG[::-1] and distance_to(heat, at, 8) <= 8
    assert model.score_samples(marked).max() < model.score_samples([surface(60, LONG), surface(61, LONG)]).min()
    assert model.predict(marked).tolist() == ["anomalous"] * len(places)


@pytest.mark.parametrize("size", [(64, 320), (100, 64), (64, 64), (2000, 64)])
def test_photos_of_any_shape_meet_square_examples(size):
    (heat,) = inspector().heat_maps([surface(70, size, 8, (1, 1))])
    assert heat.shape == size[::-1] and distance_to(heat, (1, 1), 8) <= 8


def test_a_large_photo_is_seen_in_tiles_and_a_turned_one_upright():
    model = inspector(9, (640, 640), image_size=None)
    assert model.summary()["encoder"] == "pixels, the whole photo at 273 px"
    (exif := Image.Exif())[274] = 6
    surface(70, (900, 640), 12, (0, 1)).transpose(Image.Transpose.ROTATE_90).save("turned.png", exif=exif)
    (heat,) = model.heat_maps("turned.png")
    assert heat.shape == (640, 900) and distance_to(heat, (0, 1), 12) <= 16


@pytest.mark.skipif(not SOLAR.is_dir(), reason="needs FSLFAST_DATA with photos/solar")
def test_the_default_encoder_finds_a_mark_in_the_corners_of_a_strip_of_real_cells():
    cells = [np.asarray(Image.open(path).convert("L")) for path in sorted((SOLAR / "sound mono").iterdir())[:15]]
    *good, strip = (np.hstack(cells[start : start + 5]) for start in (0, 5, 10))
    try:
        hf_hub_download(DEFAULT_ENCODER.removeprefix("hf:"), "config.json")
    except LocalEntryNotFoundError:
        pytest.skip("needs the default encoder, which cannot be fetched")
    with pytest.warns(UserWarning, match="too few good photos"):
        model = FewShotClassifier(image_size=224).fit(good=good)
    for y, x in CORNERS:
        marked = strip.copy()
        marked[y * 236 :, x * 1260 :][:20, :20] = 255 * (np.indices((20, 20)) // 5).sum(0) % 510
        assert distance_to(model.heat_maps([marked])[0], (y, x), 20) <= 24


def test_tiles_join_into_the_grid_of_the_whole_image():
    images = torch.rand(2, 3, 84, 156, generator=torch.Generator().manual_seed(0))
    grid = TiledNetwork(Pixels([]), (3, 48, 48), 84, CPU)(images)[1]
    cells = torch.cat([nn.functional.pixel_unshuffle(images, 4), torch.full((2, 1, 21, 39), 4)], 1)
    torch.testing.assert_close(grid, 3 * nn.functional.normalize(cells).permute(0, 2, 3, 1))


@pytest.mark.parametrize(
    ("make", "cells"),
    [
        (lambda: torchvision.models.resnet18(), 14),
        (lambda: timm.create_model("test_vit", num_classes=0, img_size=224), 14),
        (lambda: timm.create_model("test_convnext", num_classes=0), 14),
        (lambda: torchvision.models.SwinTransformer([4, 4], 8, [1, 1, 1], [1, 1, 1], [7, 7]), 14),
    ],
    ids=["resnet", "vit", "convnext", "swin"],
)
def test_any_familys_patches_are_found(make, cells):
    network = TiledNetwork(make().eval(), (3, 224, 224), 224, CPU)
    features, grid = network(torch.rand(2, 3, 224, 224))
    assert grid.shape == (2, cells, cells, network.width) and features.shape == (2, 8 * network.width)


@pytest.mark.parametrize("backend", ["native", "blocked", "reference"])
def test_the_bank_finds_each_classs_nearest_patch(backend):
    generator, labels = torch.Generator().manual_seed(0), [1, 0, 1, 2]
    photos = [Patches(torch.randn(n, 6, generator=generator) + 3, (1, n), (1, 1)) for n in (7, 9, 11, 5)]
    query, whitening = torch.randn(2, 13, 6, generator=generator) + 3, whitening_of(photos, CPU)
    found = (bank := PatchBank(photos, labels, 3, whitening, backend)).nearest(query)
    mean, matrix = whitening[0].double(), whitening[1:].double()
    for label in range(3):
        rows = torch.cat([x.rows for x, own in zip(photos, labels, strict=True) if own == label]).double()
        distances = ((query[:, :, None] - rows) @ matrix).square().sum(3).amin(2)
        cosines = torch.cosine_similarity(query[:, :, None] - mean, rows - mean, dim=3).amax(2)
        torch.testing.assert_close(
            (found.distances[:, label], found.cosines[:, label]), (distances.float(), cosines.float())
        )
    own = bank.nearest(photos[2].rows[None, 4:5]).rows[0, 1, 0]
    assert bank.origins[own].tolist() == pytest.approx([2, 0.5, 4.5 / 11])


def test_classes_are_told_by_a_mark_anywhere_and_the_map_shows_it():
    model = classifier(method="patches").fit(write_classes("support", 0, 4, size=LONG))
    for colour in ("red", "blue"):
        photos = [surface(50, LONG, 8, at, colour) for at in CORNERS]
        assert model.predict(photos).tolist() == [colour] * 4
        assert all(distance_to(x, at, 8) <= 8 for x, at in zip(model.heat_maps(photos), CORNERS, strict=True))
    match = model.classify(photos[:1])._answers.maps[0]
    example = np.asarray(Image.open(model._fitted.support.path(match.example)))
    y, x = (round(share * side) for share, side in zip(match.example_spot, example.shape, strict=False))
    assert example[max(y - 3, 0) : y + 4, max(x - 3, 0) : x + 4, 2].max() == 255


def test_the_advice_hints_at_patches():
    model = classifier().fit(write_classes("support", 0, 6, size=LONG))
    assert "fslfast compare" in describe_advice(model.task_, model.advice())[-1]
    assert classifier(method="patches").fit("support").advice()["hint"] is None


def test_episodes_see_the_whole_photo_even_where_a_benchmark_crops_it():
    settings = {"backbone": "pixels", "image_size": 48, "split": "all", "shot": 3, "episodes": 4}
    data = Path(write_classes("mini-imagenet", 0, 6, size=(128, 64), at=(0, 1)))
    assert evaluate(None, data, method="patches", **settings).accuracy == 1
    rows = compare(data=data, method=["proto", "patches"], **settings).rows
    assert rows[0]["accuracy"] < 0.9 and rows[1]["accuracy"] == 1


def test_the_stated_share_of_good_photos_is_turned_away():
    photos = [surface(seed, (24, 24)) for seed in range(400)]
    models = (classifier(image_size=24, unknown=0.2).fit(good=photos[x : x + 9]) for x in range(0, 180, 9))
    with warnings.catch_warnings(action="ignore"):  # the share must hold where a good photo is left out, too
        models = list(models)
    shares = [(model.predict(photos[200 + 10 * n :][:10]) == "anomalous").mean() for n, model in enumerate(models)]
    assert 0.08 < np.mean(shares) < 0.26
    assert [inspector(count).summary()["unknown"] for count in (9, 18, 19)] == [0.1, 0.1, 0.05]


def test_two_shots_of_each_part_are_held_out_together():
    def again(image):
        noise = np.random.default_rng(0).normal(0, 1, (64, 64, 3))
        return Image.fromarray((np.asarray(image) + noise).round().astype(np.uint8))

    photos = [surface(seed) for seed in range(10)]
    assert len(classifier().fit(good=[*photos, *map(again, photos)]).advice()["duplicates"]) == 10


@pytest.mark.parametrize("shot", [2, 3, 5, 6])
def test_a_tight_class_is_not_taken_for_shots_of_one_part(shot):
    model = classifier(method="patches", image_size=24).fit(write_classes("support", 0, shot, size=(24, 24)))
    assert max(map(len, model.advice()["duplicates"]), default=1) <= shot // 2


@pytest.mark.parametrize("count", [3, 4, 6])
def test_the_photos_beside_an_odd_one_are_not_taken_for_shots_of_one_part(count):
    photos = [*(surface(seed) for seed in range(count)), surface(50, mark=40)]
    with warnings.catch_warnings(action="ignore"):  # the odd one is left out where there are enough to tell
        assert classifier(unknown=0.25).fit(good=photos).advice()["duplicates"] == []


def test_a_module_of_one_size_gets_the_size_that_was_asked_for():
    network = nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.Flatten(), nn.Linear(4 * 8 * 8, 5))
    assert inspector(backbone=network, image_size=32).summary()["encoder"].endswith("at 32 px")


def test_one_example_gives_a_score_and_no_verdict():
    with pytest.warns(UserWarning, match="too few good photos for a threshold.* needs 9"):
        model = inspector(1)
    good, bad = model.classify([surface(5), surface(5, mark=8)])
    assert (good["label"], good["status"], good["probability"]) == (None, "review", None)
    assert bad["anomaly_score"] > 1.5 * good["anomaly_score"] > 0
    with pytest.raises(InputError, match="no probabilities"):
        model.predict_proba([surface(5)])


def test_a_bad_part_that_the_user_vouches_for_is_still_named():
    write("good", range(10)), write("good", [10], mark=8)
    assert classifier(trust_good=True).fit(good="good").advice()["unusual"][0]["path"] == "good/010.png"


def test_copies_are_held_out_together_and_are_not_enough_for_a_threshold():
    assert inspector().advice()["duplicates"] == []
    assert classifier().fit(good=[surface(seed // 2) for seed in range(20)]).threshold_ < 0.8 * inspector().threshold_
    with pytest.warns(UserWarning, match="too few good photos"):
        classifier().fit(good=[surface(0)] * 20)


@pytest.mark.parametrize("kind", ["good", "classes"])
def test_a_file_a_pickle_and_a_graph_answer_alike(kind, backbone):
    size, settings = (120, 64), {"backbone": backbone, "precision": "float32", "unknown": 0.25, "image_size": 32}
    if kind == "good":
        model = classifier(**settings).fit(good=write("good", range(5), size=size))
    else:
        model = classifier(**settings, method="patches").fit(write_classes("support", 0, 3, size=size))
    photos = [surface(50, size), surface(51, size, 8, (1, 1)), surface(52, size, 8, (0, 0), "blue")]
    expected, own = list(model.classify(photos)), None if isinstance(backbone, str) else backbone
    model.save("file")
    for other in (FewShotClassifier.load("file", backbone=own, device="cpu"), pickle.loads(pickle.dumps(model))):
        assert list(other.classify(photos)) == expected and other.advice() == model.advice()
    if kind == "classes" and backbone != "pixels":  # an export is slow, and its head is the same on any backbone
        return
    model.export_onnx("graph.onnx")
    outputs = run_graph("graph.onnx", photos)
    np.testing.assert_allclose(outputs["score"], [x["score"] for x in expected], rtol=0.01)
    np.testing.assert_allclose(outputs["map"], model.heat_maps(photos), atol=0.02)
    assert outputs["unknown"].tolist() == [x["status"] != "ok" for x in expected]
    if kind == "good":
        np.testing.assert_array_equal(outputs["anomaly_score"], -outputs["score"])
    else:
        np.testing.assert_allclose(outputs["probabilities"], model.predict_proba(photos), atol=0.02)


def test_examples_come_and_go_and_real_photos_set_the_threshold():
    photos, whole = (
        [surface(50), surface(51, mark=8)],
        classifier().fit(good=[write("a", range(9)), write("b", range(9, 12))]),
    )
    classifier().fit(good="a").save("file")
    model = FewShotClassifier.load("file", device="cpu").add("b")
    assert list(model.classify(photos)) == list(whole.classify(photos)) and model.threshold_ == whole.threshold_
    assert model.remove(examples=range(9, 12)).threshold_ == classifier().fit(good="a").threshold_
    real = model.score_samples(write("real", range(20, 29)))
    model.calibrate("real").save("file")
    assert model.threshold_ == FewShotClassifier.load("file").threshold_ == real.min()


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_inspector_stays_calibrated_on_its_photos_when_examples_come_and_go(is_loaded):
    write("a", range(9)), write("b", range(9, 12)), write("real", range(20, 29))
    model = classifier().fit(good="a", calibrate="real")
    before = model.threshold_
    if is_loaded:
        model.save("file")
        model = FewShotClassifier.load("file", device="cpu")
    model.add("b")
    assert model.summary()["calibrated_on"] == "real"
    assert model.threshold_ == pytest.approx(model.score_samples("real").min()) and model.threshold_ != before
    assert model.threshold_ == classifier().fit(good=["a", "b"], calibrate="real").threshold_
    assert model.remove(examples=range(9, 12)).threshold_ == before


@pytest.mark.parametrize("method", ["patches", "proto"])
def test_a_classifier_never_becomes_an_inspector(method):
    model = classifier(method=method).fit(write_classes("support", 0, 3))
    for change in (lambda: model.remove("red"), lambda: model.remove(examples=[0, 1, 2])):
        with pytest.raises(InputError, match="needs two classes"):
            change()
    assert model.classes_.tolist() == ["blue", "red"] and model.task_.name == "classification"
    with pytest.raises(InputError, match="needs two classes"):
        classifier(method=method).fit([surface(0), surface(1)], ["red", "red"])


def test_an_inspector_never_becomes_a_classifier():
    with pytest.raises(InputError, match="takes only good parts"):
        inspector().add([surface(20, mark=8), surface(21)], ["scratched", "good"])


def test_a_coreset_keeps_the_rare_patches_and_the_file_small(monkeypatch):
    photos = [*(surface(seed) for seed in range(30)), surface(30, mark=8, colour="blue")]
    queries = [surface(50, mark=8, colour="blue"), surface(51, mark=8, colour="red")]
    classifier(trust_good=True).fit(good=photos).save("whole")
    monkeypatch.setattr(coreset, "MAX_PATCHES", 400)
    monkeypatch.setattr(buffer, "MAX_IN_MEMORY", 20_000)
    (model := classifier(trust_good=True).fit(good=photos)).save("thin")
    assert 350 < sum(len(x.rows) for x in model._fitted.scorer.validated.patches) <= 400 + len(photos)
    known, new = -(loaded := FewShotClassifier.load("thin", device="cpu")).score_samples(queries)
    assert new > 2 * known and Path("thin").stat().st_size < Path("whole").stat().st_size / 3
    assert loaded.score_samples(queries).tolist() == model.score_samples(queries).tolist()
    assert loaded.add([surface(31)]).threshold_ == model.threshold_
    assert -loaded.score_samples(queries)[1] == pytest.approx(new, rel=0.05)


def test_the_score_behind_unknown_is_given_for_any_head():
    model = classifier(unknown=0.2).fit(write_classes("support", 0, 5))
    photos = [surface(seed, mark=8 * (seed % 5)) for seed in range(50, 60)]
    scores, answers = model.score_samples(photos), model.classify(photos)
    assert [x["label"] is None for x in answers] == (scores < model.threshold_).tolist() and np.ptp(scores) > 0
    answers.save("out.csv"), model.export_onnx("graph.onnx")
    in_graph = run_graph("graph.onnx", photos)["score"]
    in_table = np.genfromtxt("out.csv", delimiter=",", names=True)["score"]
    np.testing.assert_allclose([[x["score"] for x in answers], in_table, in_graph], [scores] * 3, atol=1e-4)


def test_what_patches_cannot_do_is_refused():
    write_classes("support", 0, 2)
    for job, message in (
        (lambda: classifier(method="patches").fit(np.eye(4), [0, 0, 1, 1]), "taken from images"),
        (lambda: classifier(method="patches", finetune=True).fit("support"), "Leave out"),
        (lambda: classifier(method="patches", k=3).fit("support"), "no option 'k'"),
        (lambda: classifier(method="knn").fit(good="support/red"), "Leave out --method"),
        (lambda: classifier().fit(classes="a,b", good="support/red"), "or good photos"),
        (lambda: classifier().fit("support").heat_maps("support"), "come from patches"),
        (lambda: classifier(backbone="linear", image_size=None).fit(good=[surface(0, (8, 8))]), "has no patches"),
    ):
        with pytest.raises(InputError, match=message):
            job()


def test_on_a_gpu(gpu):
    photos, expected = [surface(50, (24, 24)), surface(51, (24, 24), 6)], []
    for device in ("cpu", gpu):
        settings = {"device": device, "image_size": 24, "backend": "blocked", "method": "patches"}
        model = classifier(**settings).fit(write_classes("support", 0, 2, size=(24, 24)))
        model.save("file"), model.classify(photos).report("page.html"), model.export_onnx("graph.onnx")
        expected.append(FewShotClassifier.load("file", device=device, backend="blocked").score_samples(photos))
        evaluate(None, "support", backbone="pixels", split="all", episodes=1, **settings)
    np.testing.assert_allclose(*expected, rtol=1e-3)
