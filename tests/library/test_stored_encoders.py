"""A stored encoder is built again by the code and with the settings that it was fitted with."""

import json
import shutil
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torchvision import models

from fsl_fast import FewShotClassifier, load_run, train
from fsl_fast._utils.errors import InputError, StoppedError
from fsl_fast.encoders.backbones import dinov2 as our_dinov2
from fsl_fast.encoders.backbones import from_hf, from_library, from_timm
from fsl_fast.io.tensor_files import read_tensors, write_tensors
from tests.library.parts import write_look_alikes

pytestmark = [
    pytest.mark.filterwarnings("ignore:The probabilities are a guess"),
    pytest.mark.usefixtures("photos"),
]
TRAINING = {"way": 2, "query": 1, "episodes": 4, "train_on": "all", "precision": "float32", "device": "cpu"}
# The weights do not show the number of heads or the pooling, so a network that lacked these would load in silence.
TIMM_ARGUMENTS = {"depth": 1, "embed_dim": 16, "num_heads": 4, "global_pool": "max"}


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FSLFAST_CACHE_LIMIT", "0")  # or the cache would answer for the loaded encoder
    write_look_alikes(Path("support"), "abc", range(4))
    write_look_alikes(Path("good"), "a", range(12))
    write_look_alikes(Path("new"), "abc", [20])


@pytest.fixture
def checkpoints(dinov2, tmp_path):
    """Return the names of one DINOv2 as a plain model, which we run, and as a classifier, which transformers runs."""
    name, network = dinov2
    folder = shutil.copytree(tmp_path / "dinov2", tmp_path / "classifier")
    classifier = transformers.Dinov2ForImageClassification(network.config)
    classifier.dinov2.load_state_dict(network.state_dict())
    classifier.save_pretrained(folder)
    return {"fslfast": name, "transformers": f"hf:{folder}"}


@pytest.fixture(params=["local-dir:mine", "hf-hub:someone/mine"])
def timm_name(request, monkeypatch):
    """Return the name of a model in the folder `mine`, which also stands in for the hub."""
    torch.manual_seed(0)
    network = timm.create_model("test_vit", img_size=32, num_classes=2, **TIMM_ARGUMENTS)
    config = {
        "architecture": "test_vit",
        "num_classes": 2,
        "model_args": TIMM_ARGUMENTS,
        "pretrained_cfg": {"input_size": [3, 32, 32], "fixed_input_size": True, "classifier": "head"},
    }
    Path("mine").mkdir()
    Path("mine/config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), "mine/model.safetensors")

    def from_folder(repo_id, filename, **_):
        return str(Path("mine", filename).resolve(strict=True))

    monkeypatch.setattr("timm.models._hub.hf_hub_download", from_folder)
    return f"timm:{request.param}"


def classifier(backbone, **settings):
    return FewShotClassifier(backbone=backbone, device="cpu", **settings)


def loaded(path="file"):
    return FewShotClassifier.load(path, device="cpu")


def edit_backbone_config(edit, path=Path("file")):
    tensors, header = read_tensors(path)
    edit(header["encoder"]["blueprint"]["backbone_config"])
    del header["crc32"]
    write_tensors(path, tensors, header)


def as_in_an_old_file(config):
    """Such a file names no implementation, and has "floor" only if transformers ran its encoder."""
    if config.pop("implementation") == "fslfast":
        del config["decoding"]["floor"]


def stop_training(backbone):
    calls = count(1)
    with pytest.raises(StoppedError):
        train("proto", "support", backbone=backbone, out="run", stop=lambda: next(calls) == 2, **TRAINING)


def resume_training():
    return train("proto", out="run", resume=True, device="cpu")


def assert_same_network(first, second):
    assert repr(first.backbone) == repr(second.backbone)
    images = torch.rand(2, *first.backbone.decoding.shape)
    torch.testing.assert_close(first.embed(images, "query"), second.embed(images, "query"), rtol=0, atol=0)


@pytest.mark.parametrize("says_so", [True, False], ids=["new file", "old file"])
@pytest.mark.parametrize("implementation", ["fslfast", "transformers"])
def test_an_inspector_on_dinov2_scores_the_same_when_loaded(checkpoints, implementation, says_so):
    inspector = classifier(checkpoints[implementation]).fit(good="good")
    inspector.save("file")
    _, header = read_tensors(Path("file"))
    assert header["encoder"]["blueprint"]["backbone_config"]["implementation"] == implementation
    if not says_so:
        edit_backbone_config(as_in_an_old_file)
    np.testing.assert_array_equal(loaded().score_samples("new"), inspector.score_samples("new"))


@pytest.mark.parametrize("method", [None, "patches"])
def test_a_classifier_that_transformers_ran_answers_the_same_when_loaded(checkpoints, method):
    model = classifier(checkpoints["transformers"], method=method).fit("support")
    model.save("file")
    np.testing.assert_array_equal(loaded().predict_proba("new"), model.predict_proba("new"))


def test_a_file_of_version_2_on_a_run_that_transformers_trained_keeps_the_network_that_fitted_it(checkpoints):
    model = train("proto", "support", backbone=checkpoints["fslfast"], **TRAINING)
    fitted = FewShotClassifier(model=model, method="lda", device="cpu").fit("support")
    fitted.save("file")
    tensors, header = read_tensors(Path("file"))
    config = header["encoder"]["blueprint"]["backbone_config"]
    del config["implementation"], header["crc32"]
    config["decoding"]["floor"], header["format_version"] = True, 2
    write_tensors(Path("file"), tensors, header)
    np.testing.assert_array_equal(loaded().predict_proba("new"), fitted.predict_proba("new"))


def test_a_moved_folder_is_run_as_the_file_says(checkpoints, tmp_path):
    fitted = classifier(checkpoints["fslfast"]).fit("support")
    fitted.save("file")
    (tmp_path / "dinov2").rename(tmp_path / "moved")
    moved = FewShotClassifier.load("file", backbone="hf:moved", device="cpu")
    np.testing.assert_array_equal(moved.predict_proba("new"), fitted.predict_proba("new"))


def test_the_stored_implementation_counts_for_more_than_the_decoding(checkpoints):
    inspector = classifier(checkpoints["transformers"]).fit(good="good")
    inspector.save("file")
    edit_backbone_config(lambda config: config["decoding"].pop("floor"))
    np.testing.assert_array_equal(loaded().score_samples("new"), inspector.score_samples("new"))


def test_a_file_from_before_our_own_dinov2_answers_the_same(checkpoints):
    """It has neither mark, and only the class token, on which the two implementations agree."""
    model = classifier(checkpoints["transformers"], method="whitened", precision="float32").fit("support")
    model.save("file")
    edit_backbone_config(lambda config: (config.pop("implementation"), config["decoding"].pop("floor")))
    np.testing.assert_allclose(loaded().predict_proba("new"), model.predict_proba("new"), atol=1e-4)


def test_an_unknown_implementation_is_refused(checkpoints):
    classifier(checkpoints["fslfast"]).fit("support").save("file")
    edit_backbone_config(lambda config: config.update(implementation="future"))
    with pytest.raises(InputError, match="was run by 'future'"):
        loaded()


def test_a_dinov2_that_was_stored_under_transformers_4_opens(checkpoints):
    model = classifier(checkpoints["transformers"]).fit("support")
    model.save("file")
    tensors, header = read_tensors(Path("file"))
    for old, new in our_dinov2.RENAMED_WEIGHTS.items():
        tensors = {key.replace(new, old): tensor for key, tensor in tensors.items()}
    del header["crc32"]
    write_tensors(Path("file"), tensors, header)
    np.testing.assert_array_equal(loaded().predict_proba("new"), model.predict_proba("new"))


@pytest.mark.parametrize(("checkpoint", "pretrained"), [("fslfast", True), ("fslfast", False), ("transformers", True)])
def test_a_run_on_dinov2_loads_as_it_was_trained(checkpoints, checkpoint, pretrained):
    model = train("proto", "support", backbone=checkpoints[checkpoint], pretrained=pretrained, out="run", **TRAINING)
    assert_same_network(load_run("run", device="cpu"), model)


@pytest.mark.parametrize("implementation", ["fslfast", "transformers"])
def test_an_old_run_on_dinov2_resumes_and_keeps_its_config(checkpoints, implementation, monkeypatch):
    alone = train("proto", "support", backbone=checkpoints[implementation], out="alone", **TRAINING)
    loader = our_dinov2 if implementation == "fslfast" else from_hf
    load = loader.load

    def load_as_before(*arguments):
        model = load(*arguments)
        as_in_an_old_file(model.config)
        return model

    with monkeypatch.context() as patch:
        patch.setattr(loader, "load", load_as_before)
        stop_training(checkpoints[implementation])
    assert_same_network(resume_training(), alone)
    assert_same_network(load_run("run", device="cpu"), alone)
    assert "implementation" not in json.loads(Path("run/config.json").read_text())["backbone_config"]


def test_a_timm_classifier_loads_without_its_source(timm_name):
    model = classifier(timm_name).fit("support")
    expected = model.predict_proba("new")
    model.save("file")
    shutil.rmtree("mine")
    np.testing.assert_array_equal(loaded().predict_proba("new"), expected)
    loaded().save("again")
    np.testing.assert_array_equal(loaded("again").predict_proba("new"), expected)


def test_a_timm_run_resumes_and_loads_without_its_source(timm_name):
    alone = train("proto", "support", backbone=timm_name, out="alone", **TRAINING)
    stop_training(timm_name)
    shutil.rmtree("mine")
    assert_same_network(resume_training(), alone)
    assert_same_network(load_run("run", device="cpu"), alone)


def test_an_old_timm_file_is_built_from_its_source(timm_name):
    model = classifier(timm_name).fit("support")
    model.save("file")
    edit_backbone_config(lambda config: config.pop("model"))
    np.testing.assert_array_equal(loaded().predict_proba("new"), model.predict_proba("new"))
    shutil.rmtree("mine")
    with pytest.raises(InputError, match="cannot be fetched"):
        loaded()


def test_a_stored_timm_config_cannot_name_another_file(timm_name):
    model = classifier(timm_name).fit("support")
    model.save("file")
    edit_backbone_config(lambda config: config["model"]["model_args"].update(checkpoint_path="absent", pretrained=True))
    np.testing.assert_array_equal(loaded().predict_proba("new"), model.predict_proba("new"))
    edit_backbone_config(lambda config: config["model"].update(architecture="local-dir:mine"))
    with pytest.raises(InputError, match="has no 'local-dir:mine'"):
        loaded()


@pytest.mark.parametrize("architecture", from_timm.ARGUMENTS_IF_PRETRAINED)
def test_timm_settings_that_come_with_the_weights_are_stored(architecture, monkeypatch):
    monkeypatch.setattr("timm.models._builder.load_pretrained", lambda *_, **__: None)
    model = classifier(f"timm:{architecture}", image_size=32).fit("support")
    model.save("file")
    np.testing.assert_array_equal(loaded().embed("new"), model.embed("new"))


@pytest.fixture
def no_torchvision_weights(monkeypatch):
    """Build torchvision's models as for their published weights, and leave them the random ones."""
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr(models._api.WeightsEnum, "get_state_dict", lambda *_, **__: None)
    for network in (models.MNASNet, models.VisionTransformer):
        monkeypatch.setattr(network, "load_state_dict", lambda *_: None)


@pytest.mark.usefixtures("no_torchvision_weights")
def test_mnasnet_loads_although_stored_weights_have_no_version():
    model = classifier("torchvision:mnasnet0_5", image_size=32).fit("support")
    model.save("file")
    np.testing.assert_array_equal(loaded().embed("new"), model.embed("new"))


@pytest.mark.usefixtures("no_torchvision_weights")
def test_a_torchvision_vit_is_built_for_the_size_of_its_weights():
    with torch.device("meta"):  # it has 630 million weights
        first = from_library("torchvision:vit_h_14")
        again = from_library("torchvision:vit_h_14", pretrained=False, config=first.config)
    assert again.network.image_size == first.network.image_size == 518
