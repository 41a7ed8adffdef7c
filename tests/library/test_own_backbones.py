"""A user's own module, and weights that are named by their path."""

import json
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from fsl_fast import FewShotClassifier, evaluate, train
from fsl_fast._utils.errors import InputError
from fsl_fast.encoders.backbones import from_library
from tests.library.parts import look_alike

pytestmark = pytest.mark.filterwarnings("ignore:The probabilities are a guess")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def write_photos(folder, mode):
    for name in "abc":
        Path(folder, name).mkdir(parents=True)
        for number in range(4):
            look_alike(name, number).convert(mode).convert("RGB").save(f"{folder}/{name}/{number}.png")
    return folder


def write_timm_folder(folder):
    network = timm.create_model("test_resnet", num_classes=2)
    config = {"architecture": "test_resnet", "num_classes": 2, "pretrained_cfg": {"input_size": [3, 32, 32]}}
    config["pretrained_cfg"]["classifier"] = "fc"
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), f"{folder}/model.safetensors")
    return network


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_module_gets_the_channels_that_it_takes(mode, channels):
    photos = write_photos("photos", mode)
    network = nn.Sequential(nn.Conv2d(channels, 4, 6, stride=6), nn.BatchNorm2d(4))
    model = FewShotClassifier(backbone=network, device="cpu").fit(photos)
    assert model.score(photos) == 1 and network.training and network[1].num_batches_tracked == 0
    model.save("file")
    assert FewShotClassifier.load("file", backbone=network, device="cpu").score(photos) == 1
    assert evaluate(None, photos, backbone=network, split="all", way=3, shot=2, episodes=2).accuracy == 1
    run = train("proto", photos, backbone=network, way=2, shot=1, query=1, episodes=1, train_on="all", device="cpu")
    assert run.run_config.image_shape == [channels, 24, 24]


@pytest.mark.parametrize("library", ["timm:", "timm:local-dir:", "hf:", "torchvision:", ""])
@pytest.mark.parametrize("file", ["mine/model.safetensors", "missing.PTH"])
def test_a_file_of_weights_alone_is_refused_with_the_way_out(library, file):
    write_timm_folder("mine")
    with pytest.raises(InputError, match=r"names a file of weights.*hf:FOLDER or timm:FOLDER"):
        FewShotClassifier(backbone=library + file).embed([look_alike("a", 0)])


def test_a_folder_of_timms_loads_and_new_weights_in_it_are_noticed():
    photo, embeddings = look_alike("a", 0), []
    for _ in range(2):
        network = write_timm_folder("weights/mine")
        assert from_library("timm:weights/mine").network.conv1[0].weight.equal(network.conv1[0].weight)
        embeddings.append(FewShotClassifier(backbone="timm:weights/mine", device="cpu").embed([photo]))
    assert (embeddings[0] != embeddings[1]).any()


@pytest.mark.parametrize("library", ["timm", "hf"])
@pytest.mark.parametrize("fault", ["no config", "empty config", "no weights", "other weights", "cut weights"])
def test_a_folder_that_is_no_model_is_refused(library, fault, transformer):
    folder = transformer[1]
    if library == "timm":
        write_timm_folder(folder)
    config, weights = folder / "config.json", folder / "model.safetensors"
    if fault == "no config":
        config.unlink()
    elif fault == "empty config":
        config.write_text("{}")
    elif fault == "no weights":
        weights.unlink()
    elif fault == "other weights":
        save_file({"other": torch.zeros(1)}, weights, {"format": "pt"})
    else:
        weights.write_bytes(weights.read_bytes()[:100])
    with pytest.raises(InputError, match=r"config\.json"):
        from_library(f"{library}:{folder}")


@pytest.mark.parametrize("name", ["no/such/folder", "source:name"])
def test_a_path_that_is_not_there_is_refused(name):
    with pytest.raises(InputError, match="timm:FOLDER"):
        from_library(f"timm:{name}")
