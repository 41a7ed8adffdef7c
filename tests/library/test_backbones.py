import json
import sys
from functools import partial

import numpy as np
import pytest
import timm
import torch
from PIL import Image
from torchvision import models

from fsl_fast import evaluate, load_run, train
from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones import from_library
from fsl_fast.encoders.backbones.resnet9 import ResNet9
from fsl_fast.encoders.backbones.resnet12 import ResNet12
from fsl_kernels.blocked import products
from tests.library.parts import write_classes

PHOTO = Image.fromarray(np.random.default_rng(0).integers(256, size=(37, 53, 3), dtype=np.uint8)).resize((431, 300))


def as_network_input(model):
    images = torch.from_numpy(model.decoding.pixels(PHOTO).copy())[None] / 255
    return (images - model.mean) / model.std


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 5, 9)])
def test_resnet12(shape):
    network = ResNet12(shape)
    assert network(torch.rand(2, *shape)).shape == (2, 640)
    assert sum(weight.numel() for weight in ResNet12((3, 84, 84)).parameters()) == 12_424_320


@pytest.mark.parametrize(("name", "width"), [("vgg11", 4096), ("inception_v3", 2048), ("squeezenet1_1", 512)])
def test_torchvision_models_embed_and_train_with_their_own_preprocessing(name, width):
    model = from_library(f"torchvision:{name}", pretrained=False)
    torch.testing.assert_close(as_network_input(model)[0], models.get_model_weights(name).DEFAULT.transforms()(PHOTO))
    embeddings = model.train()(torch.rand(2, 1, 80, 80)).flatten(1)
    assert embeddings.shape == (2, width)
    embeddings.square().sum().backward()
    assert all(weight.grad is not None for weight in model.parameters())


@pytest.mark.parametrize("name", ["resnet18.a1_in1k", "test_vit"])
def test_timm_models_get_their_own_preprocessing(name):
    model = from_library(f"timm:{name}", pretrained=False)
    theirs = timm.data.create_transform(**timm.data.resolve_model_data_config(model.network))
    torch.testing.assert_close(as_network_input(model)[0], theirs(PHOTO))


def test_a_transformer_gives_its_class_token_and_not_a_random_pooler(transformer):
    network, folder = transformer
    model = from_library(f"hf:{folder}").eval()
    theirs = sys.modules["transformers"].AutoImageProcessor.from_pretrained(folder)(PHOTO, return_tensors="pt")
    torch.testing.assert_close(as_network_input(model), theirs["pixel_values"], rtol=0, atol=0.02)  # two levels of 255
    expected = network.vit(theirs["pixel_values"]).last_hidden_state[:, 0]
    torch.testing.assert_close(model.features(theirs["pixel_values"]), expected)


def edit_config(folder, **settings):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_a_transformer_keeps_its_own_layers(transformer, monkeypatch):
    """With `use_kernels`, each change of mode on a GPU asks the hub for native code."""
    asked = []
    monkeypatch.setattr("transformers.modeling_utils.kernelize", lambda model, **_: asked.append(1), raising=False)
    model = from_library(f"hf:{transformer[1]}").train()
    assert not asked and not getattr(model.network, "use_kernels", False)


@pytest.mark.parametrize("pretrained", [True, False])
@pytest.mark.parametrize("setting", ["attn_implementation", "_attn_implementation"])
def test_a_repository_cannot_choose_the_code_for_attention(transformer, setting, pretrained):
    edit_config(transformer[1], **{setting: "not a kernel"})
    assert from_library(f"hf:{transformer[1]}", pretrained=pretrained).network.config._attn_implementation == "sdpa"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quantization_config": {"quant_method": "eetq"}}, "quantised"),
        ({"text_config": {"quantization_config": {"quant_method": "eetq"}}}, "quantised"),
        ({"model_type": "mra"}, "not an image encoder"),
    ],
)
def test_networks_that_fetch_code_are_refused_before_they_are_built(transformer, monkeypatch, settings, message):
    stored = from_library(f"hf:{transformer[1]}").config
    edit_config(transformer[1], **settings)
    for way in ("from_pretrained", "from_config"):
        monkeypatch.setattr(f"transformers.AutoModel.{way}", lambda *_, **__: pytest.fail("it was built"))
    for how in ({}, {"pretrained": False, "config": stored | {"model": stored["model"] | settings}}):
        with pytest.raises(InputError, match=message):
            from_library(f"hf:{transformer[1]}", **how)


@pytest.mark.parametrize(
    "backbone", ["resnet9", "resnet12", "timm:test_resnet", "torchvision:shufflenet_v2_x0_5", "hf:"]
)
def test_a_run_loads_with_no_download(backbone, tmp_path, request):
    is_transformer = backbone == "hf:"
    backbone += str(request.getfixturevalue("transformer")[1]) if is_transformer else ""
    data = write_classes(tmp_path / "photos", 10, 3)
    settings = {"way": 2, "episodes": 1, "image_size": 16, "pretrained": is_transformer, "precision": "float32"}
    model = train("proto", data, backbone=backbone, out=tmp_path / "run", **settings)
    if is_transformer:
        (tmp_path / "vit").rename(tmp_path / "gone")
    loaded = load_run(tmp_path / "run")
    images = torch.rand(2, 3, 16, 16, device=next(model.parameters()).device)
    torch.testing.assert_close(loaded.embed(images, "query"), model.embed(images, "query"))
    assert evaluate(loaded, episodes=2).backbone == backbone


def test_an_imagenet_encoder_on_imagenets_classes_brings_a_warning(transformer, tmp_path):
    data = write_classes(tmp_path / "photos", ["n01532829", "n01558993"], 2)
    score = partial(evaluate, None, data, split="all", episodes=2)
    with pytest.warns(UserWarning, match="ImageNet's classes"):
        assert score(backbone=f"hf:{transformer[1]}").image_size == 16


def test_what_cannot_be_built_is_explained(monkeypatch, tmp_path):
    def offline(*_, **__):
        raise OSError("no route to host")

    monkeypatch.setattr(models._api.WeightsEnum, "get_state_dict", offline)
    for backbone, message in (
        (f"hf:{tmp_path}", "cannot make|cannot be loaded"),
        ("timm:resnet19", "timm cannot make 'resnet19'"),
        ("torchvision:vgg", "It has: vgg11, "),
        ("torchvision:squeezenet1_1", "cannot be fetched.*no route"),
        ("resnet18", "Choose from: .*timm:NAME"),
    ):
        with pytest.raises(InputError, match=message):
            train("proto", write_classes(tmp_path, 2, 2), backbone=backbone)
    with pytest.raises(InputError, match="Its own --image-size is 224"):
        train("proto", tmp_path, backbone="timm:vit_tiny_patch16_224", pretrained=False, image_size=16)


@pytest.mark.skipif(not hasattr(torch.ops.mkldnn, "_linear_pointwise"), reason="this PyTorch has no oneDNN")
def test_linear_layers_through_onednn_give_the_same_embeddings(transformer, monkeypatch):
    model, images = from_library(f"hf:{transformer[1]}").eval(), torch.rand(3, 3, 16, 16)
    monkeypatch.setattr(products, "PREFERS_ONEDNN", True)
    monkeypatch.setattr(products, "MIN_PRODUCTS", 0)
    expected = model(images)  # with a gradient, and so without oneDNN
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        torch.testing.assert_close(model(images), expected)
    assert "mkldnn::_linear_pointwise" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 33, 9), (2, 1, 1)])
def test_resnet9_takes_any_size(shape):
    rows = ResNet9(shape)(torch.rand(4, *shape))
    assert rows.shape == (4, 128) and torch.allclose(rows.norm(dim=1), torch.tensor(3.0))
