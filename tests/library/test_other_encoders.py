"""Encoders of other families get the pixels that their own processors give."""

import http.client
import os

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from torch import nn

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones import from_library
from fsl_fast.encoders.backbones.library import LibraryModel
from fsl_fast.encoders.backbones.processors import measured_steps
from tests.cli.processes import python

PHOTO = Image.fromarray(np.random.default_rng(1).integers(256, size=(40, 27, 3), dtype=np.uint8)).resize((405, 600))


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        (x, {})
        for x in (
            "DeiT",
            "Levit",
            "MobileViT",
            "EfficientNet",
            "PoolFormer",
            "ViT",
            "CLIP",
            "ConvNext",
            "Beit",
            "MobileNetV2",
        )
    ]
    + [("EfficientNet", {"do_center_crop": True, "rescale_offset": True, "rescale_factor": 1 / 127.5})]
    + [("MobileViT", {"size": {"shortest_edge": 288}})]
    + [("ViT", {"do_rescale": False, "do_normalize": False})],
)
def test_the_pixels_are_the_processors(family, settings):
    processor = getattr(transformers, f"{family}ImageProcessor")(**settings)
    model = LibraryModel("", nn.Identity(), measured_steps(family, processor))
    ours = model(torch.from_numpy(model.decoding.pixels(PHOTO).copy())[None] / 255)
    theirs = processor(PHOTO, return_tensors="pt")["pixel_values"].float()
    assert (ours - theirs).abs().mean() < 0.03 * theirs.std()


def test_a_processor_that_cannot_be_repeated_is_refused():
    with pytest.raises(InputError, match="cannot repeat"):
        measured_steps("x", transformers.ViTImageProcessor(size={"height": 32, "width": 48}))


def test_timms_squash_is_cropped_too(monkeypatch):
    steps = timm.data.resolve_model_data_config(timm.create_model("test_vit")) | {
        "crop_mode": "squash",
        "crop_pct": 0.9,
    }
    monkeypatch.setattr(timm.data, "resolve_model_data_config", lambda _: steps)
    model = from_library("timm:test_vit", pretrained=False)
    ours = (torch.from_numpy(model.decoding.pixels(PHOTO).copy()) / 255 - model.mean) / model.std
    torch.testing.assert_close(ours, timm.data.create_transform(**steps)(PHOTO))


def test_a_masked_autoencoder_sees_the_whole_image_each_time(tmp_path, monkeypatch):
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    transformers.ViTMAEModel(transformers.ViTMAEConfig(image_size=16, patch_size=4, **sizes)).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path)
    model = FewShotClassifier(backbone=f"hf:{tmp_path}")
    np.testing.assert_array_equal(model.embed([PHOTO]), model.embed([PHOTO]))


def test_any_other_random_encoder_is_named():
    class Noisy(nn.Flatten):
        def forward(self, images):
            return super().forward(images + torch.rand_like(images))

    with pytest.warns(UserWarning, match="draws random numbers"):
        FewShotClassifier(backbone=Noisy()).embed([PHOTO])


def test_hf_hub_offline_forbids_each_librarys_download(tmp_path):
    script = """
import socket
from fsl_fast.encoders.backbones import from_library
def refuse(*_): raise SystemExit("it went to the network")
socket.getaddrinfo = socket.socket.connect = refuse
for name in ("hf:facebook/dinov2-small", "timm:resnet18.a1_in1k", "torchvision:resnet18"):
    try: from_library(name)
    except ValueError as error: print(error)
"""
    homes = dict.fromkeys(("HF_HOME", "HF_HUB_CACHE", "TORCH_HOME"), os.fspath(tmp_path))
    done = python("-c", script, cwd=tmp_path, HF_HUB_OFFLINE="1", **homes)
    assert done.stdout.count("cannot be fetched") == 3, done.stderr


def test_a_download_that_breaks_off_gives_a_message(monkeypatch):
    import httpx

    for error in (
        httpx.RemoteProtocolError("peer closed connection"),
        http.client.IncompleteRead(b""),
        RuntimeError("Data processing error"),
    ):

        def broken(*_, error=error, **__):
            raise error

        monkeypatch.setattr(timm, "create_model", broken)
        with pytest.raises(InputError, match="cannot be fetched"):
            from_library("timm:resnet18")
