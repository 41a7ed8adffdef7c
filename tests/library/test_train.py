import inspect
from dataclasses import asdict

import pytest
import torch
from torch import nn

from fsl_fast import evaluate, load_run, train
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.sources import load_data
from fsl_fast.methods import method_class
from fsl_fast.methods.base import Info
from fsl_fast.training.arguments import DERIVED_SETTINGS, GROUPS
from fsl_fast.training.recipes import Recipe, choose_recipe
from tests.library.parts import Linear, NearestMean, blobs

pytestmark = pytest.mark.usefixtures("few_glyphs")


@pytest.mark.parametrize("method", ["proto", "matching", "nca", "knn", "siamese", NearestMean])
def test_training_teaches_what_carries_over_to_new_classes(method):
    def accuracy(lr):
        model = train(method, blobs(classes=40), backbone=Linear(), episodes=80, way=20, lr=lr)
        return evaluate(model, blobs(seed=1), episodes=100).accuracy

    assert accuracy(0.0) < 0.5 and accuracy(0.02) > 0.85


def test_a_users_own_parts_train_and_load_again(tmp_path):
    model = train(NearestMean, blobs(), backbone=Linear(), episodes=5, power=2.0, out=tmp_path)
    loaded = load_run(tmp_path, method=NearestMean, backbone=Linear())
    assert loaded.power == 2.0 and not torch.equal(loaded.gain.cpu(), torch.ones(8))
    assert evaluate(loaded, blobs(seed=1)) == evaluate(model, blobs(seed=1))
    with pytest.raises(InputError, match=r"custom:NearestMean.*method="):
        load_run(tmp_path, backbone=Linear())
    with pytest.raises(InputError, match=r"custom:Linear.*backbone="):
        load_run(tmp_path, method=NearestMean)
    with pytest.raises(InputError, match="does not fit"):
        load_run(tmp_path, method=NearestMean, backbone=Linear(width=4))


def test_the_groups_of_arguments_have_the_names_and_defaults_of_train():
    """Otherwise a config file or a resumed run could not tell what the caller has left out."""
    in_groups = {name: default for group in GROUPS for name, default in asdict(group()).items()}
    expected = {name: parameter.default for name, parameter in inspect.signature(train).parameters.items()}
    del expected["config"], expected["options"]
    assert in_groups == expected | dict.fromkeys(DERIVED_SETTINGS) | {"method_options": {}}


def test_a_method_instance_is_trained_in_place():
    model = NearestMean(Linear(), Info(width=8, num_classes=12))
    assert train(model, blobs(), episodes=2) is model
    assert not torch.equal(model.gain.cpu(), torch.ones(8))


def test_a_backbone_that_flattens_with_view_keeps_its_memory_layout():
    backbone = nn.Sequential(nn.Conv2d(1, 4, 4), Linear())
    assert train("proto", blobs(), backbone=backbone, episodes=2, augment=True).info.width == 8


def test_a_seed_repeats_and_the_process_is_left_alone(capsys):
    before = torch.get_rng_state(), torch.backends.cudnn.benchmark, torch.get_num_threads()
    runs = [train("proto", "glyphs", way=5, episodes=3, image_size=8, seed=seed, device="cpu") for seed in (0, 0, 1)]
    evaluate(runs[0], episodes=2)
    first, again, other = (nn.utils.parameters_to_vector(p.contiguous() for p in run.parameters()) for run in runs)
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (torch.backends.cudnn.benchmark, torch.get_num_threads()) == before[1:]
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(("train_on", "classes"), [("train", 48), ("trainval", 56), ("all", 68)])
def test_only_held_out_classes_validate(train_on, classes):
    reports = []
    model = train("proto", "glyphs", way=3, episodes=30, image_size=4, train_on=train_on, progress=reports.append)
    assert model.info.num_classes == classes and not model.training
    assert [(report.step, report.images) for report in reports] == [(25, 300), (30, 360)]
    assert [report.val_accuracy is not None for report in reports] == [False, train_on == "train"]


def test_a_default_way_shrinks_and_a_typed_one_is_refused():
    assert train("nca", blobs(), backbone=Linear(), episodes=1).run_config.settings["way"] == 12
    with pytest.raises(InputError, match="Use --way 12"):
        train("nca", blobs(), backbone=Linear(), episodes=1, way=13)


def test_the_fast_nca_recipe_keeps_within_a_million_images():
    recipe = Recipe(**method_class("nca").recipe)
    assert recipe.episodes * recipe.way * (recipe.shot + recipe.query) <= 1_000_000


def test_only_drawings_are_turned_or_mirrored_into_new_classes():
    assert choose_recipe("fast", "proto", load_data("glyphs")).mirror
    assert not choose_recipe("fast", "proto", load_data("glyphs"), rotations=False).mirror
    photos = choose_recipe("fast", "proto", load_data(blobs()), augment=True)
    assert photos.augment and not photos.mirror and not photos.rotations


def test_a_backbone_with_no_weights_is_refused():
    with pytest.raises(InputError, match="nothing to train"):
        train("proto", blobs(), backbone=nn.Flatten())


def test_the_best_recipe_keeps_what_a_method_needs_of_its_own():
    best = choose_recipe("best", "proto", load_data("glyphs"))
    assert (best.query, best.episodes) == (1, 3900)
    assert choose_recipe("best", "maml", load_data("glyphs")).way == 20
    for method, backbone, size in (("nca", "resnet9", 40), ("mann", "pixels", 20)):
        config = train(method, "glyphs", recipe="best", way=3, episodes=1, train_on="all", device="cpu").run_config
        assert (config.backbone, config.image_shape) == (backbone, [1, size, size])
    assert train("nca", blobs(), recipe="best", episodes=1, device="cpu").run_config.image_shape == [1, 6, 6]
