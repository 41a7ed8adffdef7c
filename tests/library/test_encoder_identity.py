"""Encoders with the same weights that compute something else share neither a cache nor stored embeddings."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from fsl_fast import FewShotClassifier
from fsl_fast._utils.errors import InputError
from fsl_fast._utils.randomness import seeded_torch
from fsl_fast.encoders.backbones.plain import Pixels
from fsl_fast.encoders.encoder import Encoder
from fsl_fast.encoders.network import Network
from tests.library.parts import write_look_alikes


def edited(file, **changes):
    def edit(folder):
        (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))

    return edit


def swap_two_weights(folder):
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    first, second = [key for key, x in sorted(weights.items()) if x.shape == (8, 8) and "attention" not in key][:2]
    weights[first], weights[second] = weights[second], weights[first]
    safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return write_look_alikes(tmp_path / "photos", ["a", "b"], range(2))


def check_twins(first, second, photos, tmp_path, monkeypatch, change=lambda: None):
    FewShotClassifier(backbone=first).save_embeddings(photos, tmp_path / "rows.npz")
    change()
    found = FewShotClassifier(backbone=second).embed(photos)
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")
    np.testing.assert_array_equal(found, FewShotClassifier(backbone=second).embed(photos))
    assert np.abs(found - np.load(tmp_path / "rows.npz")["embeddings"]).max() > 1e-3
    with pytest.raises(InputError, match="two encoders"):
        FewShotClassifier(backbone=second).fit(tmp_path / "rows.npz")


@pytest.mark.parametrize(
    "change",
    [
        edited("config.json", hidden_act="sigmoid"),
        edited("config.json", layer_norm_eps=0.1),
        edited("preprocessor_config.json", image_mean=[0.1, 0.2, 0.3]),
        swap_two_weights,
    ],
    ids=["activation", "epsilon", "normalisation", "order"],
)
def test_a_model_that_was_changed_in_its_folder(change, transformer, photos, tmp_path, monkeypatch):
    folder = transformer[1]
    weights = safetensors.torch.load_file(folder / "model.safetensors")
    safetensors.torch.save_file(
        {key: 9 * x for key, x in weights.items()}, folder / "model.safetensors", {"format": "pt"}
    )
    check_twins(f"hf:{folder}", f"hf:{folder}", photos, tmp_path, monkeypatch, lambda: change(folder))


def test_timms_quickgelu_twins(photos, tmp_path, monkeypatch):
    create = timm.create_model

    def small(name, pretrained, **options):
        torch.manual_seed(0)
        network = create(name, depth=1, embed_dim=24, num_heads=1, **options)
        for weight in network.blocks[0].mlp.parameters():
            weight.data *= 20
        return network

    monkeypatch.setattr(timm, "create_model", small)
    twins = "timm:vit_base_patch32_clip_224", "timm:vit_base_patch32_clip_quickgelu_224"
    check_twins(*twins, photos, tmp_path, monkeypatch)


def test_a_model_that_has_moved_is_the_same(transformer, photos, tmp_path):
    FewShotClassifier(backbone=f"hf:{transformer[1]}").save_embeddings(photos, tmp_path / "rows.npz")
    moved = shutil.move(transformer[1], tmp_path / "moved")
    assert FewShotClassifier(backbone=f"hf:{moved}").fit(tmp_path / "rows.npz").score(photos) == 1


def test_an_encoder_that_waits_for_the_generators_holds_up_no_other():
    """`evaluate` asks for its encoder's record while it has the generators, so that would be a deadlock."""
    cpu = torch.device("cpu")
    waiting, other = (Encoder.for_data(Network(Pixels((4,))), (4,), cpu) for _ in range(2))
    assert other.width == 4  # which needs the generators, and is kept
    with ThreadPoolExecutor(2) as pool, seeded_torch(0, cpu):
        pool.submit(lambda: waiting.record)
        time.sleep(0.1)
        assert pool.submit(lambda: other.record).result(timeout=5).width == 4
