"""The default sees all of each photo. A crop is the encoder's own, and what was stored with one keeps it."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import transformers
from PIL import Image

from fsl_fast import FewShotClassifier, evaluate, train
from fsl_fast._utils.errors import InputError, StoppedError
from fsl_fast.encoders.backbones import DEFAULT_ENCODER, from_library
from fsl_fast.encoders.backbones import dinov2 as dinov2_module
from fsl_fast.encoders.backbones.inputs import load_data_for
from fsl_fast.encoders.backbones.plain import LinearMap
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.layouts import CUB_MARKER
from fsl_fast.methods.base import Info
from fsl_fast.methods.proto import Proto

pytestmark = [
    pytest.mark.filterwarnings("ignore:The probabilities are a guess"),
    pytest.mark.filterwarnings("ignore:The embeddings share an offset"),  # the photos differ only by their marks
]
SIZES = [(128, 96), (96, 128), (288, 96), (96, 288)]
EDGES = {"left": np.s_[:, :4], "right": np.s_[:, -4:], "top": np.s_[:4], "bottom": np.s_[-4:]}
CLASSES = ["none", *EDGES]
TRAINING = {"way": 2, "shot": 1, "query": 1, "episodes": 4, "train_on": "all", "precision": "float32", "device": "cpu"}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["pixels", "dinov2"])
def backbone(request):
    return "pixels" if request.param == "pixels" else request.getfixturevalue("dinov2")[0]


def marked(edge, seed, size):
    """Return a photo with a red line along that edge. Its margin is thinner than any that the crops cut off."""
    generator = np.random.default_rng([seed, CLASSES.index(edge)])
    pixels = generator.normal((60, 120, 160), 3, (size[1], size[0], 3)).astype(np.uint8)
    if edge in EDGES:
        pixels[EDGES[edge]] = (255, 0, 0)
    return Image.fromarray(pixels)


def write_marked(folder, seeds, size=(288, 96)):
    for edge in CLASSES:
        Path(folder, edge).mkdir(parents=True)
        for seed in seeds:
            marked(edge, seed, size).save(f"{folder}/{edge}/{seed}.png")
    return Path(folder)


def classifier(backbone=None, **settings):
    return FewShotClassifier(backbone=backbone, device="cpu", **settings)


@pytest.mark.parametrize("size", SIZES)
def test_a_mark_at_any_edge_decides_the_class(backbone, size):
    support, test = write_marked("support", range(3), size), write_marked("test", range(3, 6), size)
    assert classifier(backbone).fit(support).score(test) == 1
    assert classifier(backbone, pad=True).fit(support).score(test) == 1
    assert classifier(backbone, crop=True).fit(support).score(test) < 1


@pytest.mark.parametrize("size", SIZES[::2])
def test_the_real_default_encoder_sees_the_edges(size):
    if dinov2_module.load(DEFAULT_ENCODER.removeprefix("hf:"), True, None) is None:
        pytest.skip("needs the default encoder, which has not been downloaded")
    assert classifier().fit(write_marked("support", range(2), size)).score(write_marked("test", [2], size)) == 1


@pytest.mark.parametrize("size", SIZES[::2])
def test_episodes_and_training_see_the_edges_too(backbone, size):
    data = write_marked("data", range(4), size)
    episodes = {"split": "all", "way": 5, "shot": 2, "query": 2, "episodes": 4}
    assert evaluate(None, data, backbone=backbone, **episodes).accuracy == 1
    run = train("proto", data, backbone="conv4" if backbone == "pixels" else backbone, image_size=16, **TRAINING)
    plain, *with_marks = classifier(model=run).embed([marked(edge, 0, size) for edge in ["none", *CLASSES]])
    same, *others = np.linalg.norm(np.array(with_marks) - plain, axis=1)
    assert not run.run_config.image_decoding().crops and min(others) > 100 * same


@pytest.mark.parametrize(
    ("folder", "marker"),
    [("CIFAR-FS", None), ("cub/test", None), ("birds", CUB_MARKER), ("set", "wrapper/splits/bertinetto/README")],
)
def test_a_published_benchmark_keeps_its_crop(dinov2, folder, marker):
    if marker:
        Path(folder, marker).parent.mkdir(parents=True)
        Path(folder, marker).touch()
    write_marked(f"{folder}/images" if marker else folder, range(2))
    model = from_library(dinov2[0])
    assert load_data_for(model, Path(folder), None).decoding == model.decoding
    assert load_data_for("conv4", Path(folder), None).decoding == Decoding(84, fit="crop")


@pytest.mark.parametrize("size", [(160, 90), (90, 160), (120, 90), (270, 90), (90, 90), (105, 90), (97, 131)])
def test_the_crop_is_that_of_the_encoders_processor(dinov2, size):
    coarse = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
    photo = Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)
    processor = transformers.AutoImageProcessor.from_pretrained(dinov2[0].removeprefix("hf:"))
    theirs = processor(images=photo, do_rescale=False, do_normalize=False, return_tensors="pt")["pixel_values"][0]
    decoding = classifier(dinov2[0], crop=True).load_encoder([photo]).decoding
    assert np.abs(decoding.pixels(photo) - theirs.float().numpy()).max() <= 2  # a shift would make it over 100


def test_a_crop_with_padding_is_refused():
    with pytest.raises(InputError, match="Leave out --pad or --crop"):
        classifier("pixels", crop=True, pad=True).fit(write_marked("support", range(2)))


@pytest.mark.parametrize(
    ("settings", "word"), [({}, " px"), ({"crop": True}, "cropped"), ({"pad": True}, "padded")], ids=str
)
def test_a_saved_classifier_and_stored_embeddings_keep_their_framing(backbone, settings, word):
    support, new = write_marked("support", range(3)), write_marked("new", [3])
    model = classifier(backbone, **settings).fit(support)
    expected = model.predict_proba(new)
    assert model.summary()["encoder"].endswith(word)

    model.save("file")
    loaded = FewShotClassifier.load("file", device="cpu")
    np.testing.assert_allclose(loaded.predict_proba(new), expected, atol=1e-5)
    refitted = FewShotClassifier(**loaded.get_params()).fit(support)
    np.testing.assert_allclose(refitted.predict_proba(new), expected, atol=1e-5)

    classifier(backbone).embed(new)  # what the cache has of whole photos must not answer for the others
    model.save_embeddings(support, "rows.safetensors")
    for named in (None, backbone):
        np.testing.assert_allclose(classifier(named).fit("rows.safetensors").predict_proba(new), expected, atol=1e-5)


def test_embeddings_whose_crop_was_rounded_to_even_get_queries_like_them(dinov2, monkeypatch):
    name, size = dinov2[0], (115, 90)  # which leaves margins of 3.5 pixels
    support, new = write_marked("support", range(3), size), write_marked("new", [3], size)
    with monkeypatch.context() as patch:
        patch.setattr(Decoding, "framed_like", lambda self, other: replace(other, floor=False))
        patch.setenv("FSLFAST_CACHE_LIMIT", "0")
        model = classifier(name, crop=True).fit(support)
        expected = model.predict_proba(new)
        model.save_embeddings(support, "rows.safetensors")
    assert not np.allclose(classifier(name, crop=True).fit(support).predict_proba(new), expected, atol=1e-5)
    for each in (classifier(), classifier(name), classifier(name, crop=True)):
        np.testing.assert_allclose(each.fit("rows.safetensors").predict_proba(new), expected, atol=1e-5)


def test_cropped_and_whole_photos_are_never_compared(backbone):
    support = write_marked("support", range(2))
    classifier(backbone, crop=True).save_embeddings(support, "rows.safetensors")
    with pytest.raises(InputError, match="Only one of these crops"):
        classifier(backbone).fit(support).predict("rows.safetensors")


def test_a_run_that_began_with_a_crop_goes_on_with_it(monkeypatch):
    def method():
        return Proto(LinearMap([3, 16, 16]), Info(3 * 16 * 16, 5))

    data, calls = write_marked("data", range(2)), count(1)
    with monkeypatch.context() as patch, pytest.raises(StoppedError):
        patch.setattr("fsl_fast.datasets.sources.is_published", lambda _: True)
        train(method(), data, image_size=16, out="run", stop=lambda: next(calls) == 2, **TRAINING)
    run = train(method(), out="run", resume=True, device="cpu")
    assert classifier(model=run).load_encoder(data).decoding == Decoding(16, fit="crop")
