"""The default encoder: its own network, the features of its layers, and fewer bits."""

import json
import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fsl_fast import FewShotClassifier, compare, evaluate
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets import from_files
from fsl_fast.encoders import precision
from fsl_fast.encoders.backbones import dinov2 as own
from fsl_fast.encoders.backbones import from_hf, from_library, pooling
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.tensor_files import read_tensors, write_tensors
from fsl_kernels.native import library
from tests.library.parts import look_alike, run_graph, write_look_alikes

pytestmark = pytest.mark.filterwarnings("ignore:The probabilities are a guess")
needs_int8 = pytest.mark.skipif(library.failure() is not None, reason="needs the native backend")


@pytest.fixture(autouse=True)
def name(dinov2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    write_look_alikes(Path("support"), "abc", range(4))
    write_look_alikes(Path("new"), "abc", range(4, 7))
    return dinov2[0]


def classifier(name, **settings):
    return FewShotClassifier(backbone=name, device="cpu", **settings)


@pytest.mark.parametrize("size", [(16, 16), (40, 40), (12, 28)])
def test_it_computes_what_transformers_does(dinov2, size):
    model, images = from_library(dinov2[0]), torch.rand(3, 3, *size)
    assert (
        isinstance(model, own.Dinov2)
        and model.decoding.shaping() == from_hf.load(model.name[3:], True, None).decoding.shaping()
    )
    order = [[x.shape for x in network.parameters()] for network in (model, dinov2[1])]
    assert order[0] == order[1]  # a checkpoint holds the optimiser's state in it
    theirs = dinov2[1]((images - model.mean) / model.std, output_hidden_states=True)
    torch.testing.assert_close(model(images), theirs.pooler_output)
    layers = [dinov2[1].layernorm(theirs.hidden_states[number]) for number in (2, 3, 4)]
    with torch.no_grad():
        torch.testing.assert_close(model.pooled_layers(images), pooling.pool(layers, size[0] // 4, size[1] // 4))


def test_weights_load_under_their_published_names(name):
    model = from_library(name)
    published = {
        key.replace("attention.q_proj", "attention.attention.query"): 2 * x for key, x in model.state_dict().items()
    }
    model.load_state_dict(published)
    assert (
        model.network.layers[0]
        .attention["q_proj"]
        .bias.equal(published["network.encoder.layer.0.attention.attention.query.bias"])
    )


def test_another_form_of_it_is_left_to_transformers(name):
    path = Path("dinov2/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"hidden_act": "relu"}))
    assert not isinstance(from_library(name), own.Dinov2)


def test_pooling_finds_the_middle_and_an_odd_patch():
    tokens = torch.zeros(1, 1 + 25, 4)
    tokens[0, 1 + 12, 0], tokens[0, 1 + 0, 1] = 1, 3
    features = dict(zip(pooling.PRIOR, pooling.pool([tokens] * 3, 5, 5).view(8, 4), strict=True))
    assert features["middle"][0] > 0.99 and features["outliers"][1] > 0.99
    torch.testing.assert_close(features["maximum"], torch.tensor([1, 3, 0, 0]) / 10**0.5)


def test_the_default_head_takes_the_layers_and_whitened_is_as_it_was(name, dinov2):
    assert classifier(name).fit("support").summary()["method"] == "lda"
    assert classifier(name, prototypes=2).fit("support").summary()["method"] == "whitened"
    model = classifier(name, method="whitened", precision="float32").fit("support")
    rows, queries = model.embed("support"), model.embed("new")
    assert rows.shape == (12, 32) and model.n_features_in_ == 32
    on_rows = FewShotClassifier(device="cpu").fit(rows, np.repeat([*"abc"], 4))
    np.testing.assert_allclose(model.predict_proba("new"), on_rows.predict_proba(queries), atol=1e-6)


@pytest.mark.parametrize("suffix", ["safetensors", "npz"])
def test_stored_embeddings_answer_as_their_images_do(name, suffix):
    model = classifier(name)
    for folder in ("support", "new"):
        assert model.save_embeddings(folder, f"{folder}.{suffix}")["width"] == 32
    stored = (np.load if suffix == "npz" else load_file)(f"new.{suffix}")
    np.testing.assert_array_equal(stored["embeddings"], model.embed("new"))
    expected = model.fit("support").predict_proba("new")
    for queries in ("new", f"new.{suffix}"):
        found = FewShotClassifier(device="cpu").fit(f"support.{suffix}").predict_proba(queries)
        np.testing.assert_allclose(found, expected, atol=1e-6)


def test_embeddings_of_the_last_layer_alone_are_still_answered(name):
    model = classifier(name).fit("support")
    model.save_embeddings("support", "plain.safetensors", layers=False)
    expected = classifier(name, method="lda").fit("plain.safetensors").predict_proba("new")
    with pytest.warns(UserWarning, match="last layer's alone"):
        np.testing.assert_allclose(model.predict_proba(model.embed("new")), expected, atol=1e-6)
    assert model.n_features_in_ == 32 and not np.allclose(model.predict_proba("new"), expected, atol=0)
    assert classifier(name).fit(["plain.safetensors", "new"]).summary()["method"] == "whitened"


@pytest.mark.parametrize("bits", ["bfloat16", pytest.param("int8", marks=needs_int8)])
def test_fewer_bits_are_near_and_kept_with_the_classifier(name, bits):
    exact, model = classifier(name, precision="float32").embed("new"), classifier(name, precision=bits).fit("support")
    assert 1e-4 < np.linalg.norm(model.embed("new") - exact) / np.linalg.norm(exact) < 0.05
    model.save("file")
    for loaded in (FewShotClassifier.load("file", device="cpu"), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(loaded.embed("new"), model.embed("new"))
    np.testing.assert_array_equal(FewShotClassifier.load("file", device="cpu", precision="float32").embed("new"), exact)


@needs_int8
def test_in_int8_a_photo_alone_is_as_in_a_batch(name, monkeypatch):
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")
    model = classifier(name, precision="int8")
    np.testing.assert_array_equal(model.embed("new/a/4.png")[0], model.embed("new")[0])


@pytest.mark.parametrize(
    ("capabilities", "build", "failure", "expected"),
    [
        ("", "avx2", None, "int8"),
        ("avx512_bf16", "avx512", None, "int8"),
        ("avx512_bf16 amx_bf16", "avx512", None, "bfloat16"),
        ("avx512_bf16", "avx512", "no compiler", "bfloat16"),
        ("", "avx2", "no compiler", "float32"),
        ("", "portable", None, "float32"),
        ("amx_bf16", "avx512", None, "int8"),  # we take bfloat16 only with avx512_bf16
    ],
)
def test_auto_is_the_fastest_that_the_processor_has(capabilities, build, failure, expected, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: dict.fromkeys(capabilities.split(), True))
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(library, "instruction_sets", lambda: [build])
    monkeypatch.setattr(library, "failure", lambda: failure)
    assert precision.fastest_precision(torch.device("cpu")) == expected


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "float32"), ((8, 0), "bfloat16")])
def test_auto_is_never_int8_on_a_gpu(capability, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(library, "instruction_sets", lambda: ["avx2"])
    monkeypatch.setattr(library, "failure", lambda: None)
    assert precision.fastest_precision(torch.device("cuda")) == expected


def test_what_was_stored_with_no_precision_stays_in_float32(name, monkeypatch):
    monkeypatch.setattr(precision, "fastest_precision", lambda _: "bfloat16")
    model = classifier(name, method="whitened", precision="float32").fit("support")
    model.save("file")
    model.save_embeddings("support", "old.safetensors", layers=False)
    for path in map(Path, ("file", "old.safetensors")):
        tensors, header = read_tensors(path)
        header["encoder"] = {
            key: x for key, x in header["encoder"].items() if key not in ("precision", "features", "width")
        }
        if "support" in header:
            header["format_version"], header["support"]["encoder"]["features"] = 2, 1
        write_tensors(path, tensors, {key: x for key, x in header.items() if key != "crc32"})
    for old in (FewShotClassifier.load("file", device="cpu"), classifier(name).fit("old.safetensors")):
        np.testing.assert_array_equal(old.predict_proba("new"), model.predict_proba("new"))


@pytest.mark.parametrize("method", [None, "patches"])
@pytest.mark.parametrize("fitted_in", ["float32", "bfloat16", pytest.param("int8", marks=needs_int8)])
def test_a_file_keeps_the_precision_that_auto_stood_for(fitted_in, method, name, monkeypatch):
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")
    monkeypatch.setattr(precision, "fastest_precision", lambda _: fitted_in)
    model = classifier(name, method=method).fit("support")
    expected = model.predict_proba("new")
    model.save("file")
    model.save_embeddings("support", "rows.safetensors")
    assert read_tensors(Path("file"))[1]["encoder"]["precision"] == fitted_in
    from_rows = classifier(name).fit("rows.safetensors").predict_proba("new")

    monkeypatch.setattr(precision, "fastest_precision", lambda _: "bfloat16" if fitted_in == "float32" else "float32")
    np.testing.assert_array_equal(FewShotClassifier.load("file", device="cpu").predict_proba("new"), expected)
    np.testing.assert_array_equal(classifier(name).fit("rows.safetensors").predict_proba("new"), from_rows)
    assert not np.array_equal(classifier(name, method=method).fit("support").predict_proba("new"), expected)


@needs_int8
def test_a_file_of_int8_opens_in_float32_where_int8_cannot_run(name, monkeypatch):
    model = classifier(name, precision="int8").fit("support")
    model.save("file")
    monkeypatch.setattr(precision, "_runs_int8", lambda _: False)
    with pytest.warns(UserWarning, match="encoded in int8"):
        loaded = FewShotClassifier.load("file", device="cpu")
    assert loaded.predict("new").tolist() == model.predict("new").tolist()


@pytest.mark.parametrize("method", ["proto", "lda", "patches"])
def test_episodes_take_their_features_from_the_cache(method, name, monkeypatch):
    encoded, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, images: encoded.append(len(images)) or encode(self, images))
    settings = {"backbone": name, "method": method, "split": "all", "shot": 2, "episodes": 3, "device": "cpu"}
    first = evaluate(None, "support", **settings)
    assert sum(encoded) == 12
    assert evaluate(None, "support", **settings) == first and sum(encoded) == 12


def test_any_number_of_cached_photos_is_read_whole(name):
    write_look_alikes(Path("many"), "a", range(40), flat=True)
    paths = sorted(Path("many").iterdir())
    expected = classifier(name).embed(paths)
    for count in (1, 15, 16, 17, 33, 40):
        np.testing.assert_array_equal(classifier(name).embed(paths[:count]), expected[:count])


def test_a_precision_that_cannot_be_had_is_refused(name):
    for settings, message in (
        ({"precision": "half"}, "Unknown precision"),
        ({"precision": "int8", "backbone": "pixels"}, "is for an hf:"),
    ):
        with pytest.raises(InputError, match=message):
            FewShotClassifier(**{"backbone": name} | settings).fit("support")


def test_only_a_large_jpeg_is_decoded_smaller_and_only_if_allowed(name, monkeypatch):
    sizes, pixels = [], Decoding.pixels
    monkeypatch.setattr(Decoding, "pixels", lambda self, image: sizes.append(image.size) or pixels(self, image))
    for side in (40, 400):
        look_alike("a", 0).resize((side, side)).save(f"{side}.jpg")
        exact, fast = (classifier(name, precision=x).embed(f"{side}.jpg") for x in ("float32", "auto"))
        assert np.linalg.norm(fast - exact) < 0.05 * np.linalg.norm(exact)
    assert [side for side, _ in sizes] == [40, 40, 400, 50]


def test_the_graph_has_the_layers_too(name):
    model = classifier(name, precision="float32").fit("support")
    model.export_onnx("graph.onnx")
    found = run_graph("graph.onnx", "new")["probabilities"]
    np.testing.assert_allclose(np.log(found + 1e-35), np.log(model.predict_proba("new") + 1e-35), atol=0.01)


def test_cached_photos_need_no_encoder_until_its_files_change(name, monkeypatch):
    expected, loads, load = classifier(name).fit("support").predict_proba("new"), [], own.load
    monkeypatch.setattr(own, "load", lambda *given: loads.append(1) or load(*given))
    model = classifier(name).fit("support")
    np.testing.assert_array_equal(model.predict_proba("new"), expected)
    assert not loads
    assert model.predict([look_alike("b", 9)]) == ["b"] and len(loads) == 1
    classifier(name).fit("support").save("file")
    np.testing.assert_array_equal(FewShotClassifier.load("file", device="cpu").predict_proba("new"), expected)
    weights = Path("dinov2/model.safetensors")
    write_tensors(weights, {key: 1.1 * x for key, x in load_file(weights).items()}, {"format": "pt"})
    assert not np.allclose(classifier(name).fit("support").embed("new"), model.embed("new"), atol=0.01)
    assert not np.array_equal(classifier(name).fit("support").predict_proba("new"), expected)


def test_episodes_give_each_head_its_features(name, monkeypatch):
    widths = {}
    for head in ("lda.LDA", "proto.Proto"):

        def spy(_, support, labels, classes, head=head):
            widths[head] = support.shape[2]
            return lambda query: query[..., :classes]

        monkeypatch.setattr(f"fsl_fast.methods.{head}.condition", spy)
    classifier(name).save_embeddings("support", "stored.npz")
    for data, backbone in (("support", name), ("stored.npz", None)):
        settings = {"backbone": backbone, "method": ["proto", "lda"], "split": "all", "shot": 2, "episodes": 2}
        widths.clear()
        alike = compare(data=data, **settings)
        assert widths == {"proto.Proto": 32, "lda.LDA": 32}
        assert "Each method gets the encoder's embedding." in str(alike)
        own = compare(data=data, own_features=True, **settings)
        assert widths == {"proto.Proto": 32, "lda.LDA": 256}
        assert "lda (8 pooled features)" in str(own) and "proto (" not in str(own)


def test_a_test_on_a_large_set_decodes_only_its_split(name, monkeypatch):
    write_look_alikes(Path("data/train"), "defg", range(30))
    write_look_alikes(Path("data/test"), "abc", range(4))
    settings = {"data": "data", "backbone": name, "episodes": 5, "device": "cpu"}
    expected, decoded, pixels = evaluate(**settings), [], Decoding.pixels
    monkeypatch.setattr(from_files, "MAX_DECODED_AHEAD", 0)
    monkeypatch.setattr(Decoding, "pixels", lambda *given: decoded.append(1) or pixels(*given))
    assert evaluate(**settings) == expected and len(decoded) == 12 + 2  # two show the embedding's width


def test_a_photo_is_known_again_in_another_precision(name):
    classifier(name, precision="bfloat16").fit("support").save("file")
    model = FewShotClassifier.load("file", device="cpu", precision="float32")
    with pytest.raises(InputError, match="Every test example is in the support set"):
        model.evaluate("support")
    assert not model.suggest("support") and len(model.add(["support/a/0.png"], ["b"]).ids_) == 12
