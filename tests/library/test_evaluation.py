import math
import statistics
import warnings

import pytest
import torch
from torch import nn

from fsl_fast import EpisodeSampler, compare, evaluate, train
from fsl_fast._utils.errors import DivergedError, InputError
from fsl_fast.encoders import network
from fsl_fast.inference import episodes as scoring
from fsl_fast.methods.base import Info
from fsl_fast.methods.proto import Proto
from tests.library.parts import Linear, blobs

pytestmark = pytest.mark.usefixtures("few_glyphs")


def pixels(method=Proto):
    return method(nn.Flatten(), Info(36, 0))


def test_it_equals_a_plain_loop_over_the_same_episodes():
    sampler, accuracies = EpisodeSampler(blobs(), 4, 2, 3, seed=5), []
    for number in range(60):
        images = sampler.sample(number).images[0].flatten(2)
        nearest = torch.cdist(images[:, 2:], images[:, :2].mean(1)).argmin(-1)
        accuracies.append((nearest == torch.arange(4).unsqueeze(1)).double().mean().item())
    result = evaluate(pixels(), blobs(), way=4, shot=2, query=3, episodes=60, seed=5)
    assert 0.3 < result.accuracy < 0.9
    assert result.accuracy == pytest.approx(statistics.mean(accuracies))
    assert result.ci95 == pytest.approx(1.96 * statistics.pstdev(accuracies) / math.sqrt(60))


def test_one_episode_and_one_query_are_in_the_singular():
    assert " 1 episode, 1 query a class, " in str(evaluate(pixels(), blobs(), episodes=1, query=1))
    assert " 1 episode, 1 query a class, " in str(compare(pixels(), blobs(), shot=1, episodes=1, query=1))


def test_the_result_does_not_depend_on_how_work_is_batched(monkeypatch):
    expected = evaluate(pixels(), blobs(), episodes=50)
    monkeypatch.setitem(scoring.VALUES_PER_CALL, "cpu", 1)
    monkeypatch.setitem(network.PIXELS_PER_CALL, "cpu", 1)
    assert evaluate(pixels(), blobs(), episodes=50) == expected
    assert evaluate(pixels(), blobs(), episodes=50, seed=1).accuracy != expected.accuracy


def test_each_image_is_embedded_once_and_the_model_is_left_as_it_was():
    model, seen = Proto(nn.Sequential(nn.BatchNorm2d(1), nn.Dropout().eval()), Info(36, 0)), []
    model.backbone.register_forward_hook(lambda module, inputs, output: seen.append(len(output)))
    evaluate(model, blobs(), backend="reference")
    assert sum(seen) == 120
    assert model.backbone[0].num_batches_tracked == 0 and model.backend == "auto"
    assert [part.training for part in model.backbone] == [True, False]


def test_separate_encoders_each_get_their_role():
    class Opposed(Proto):
        def embed(self, images, role):
            return images.flatten(1) * (1 if role == "support" else -1)

    assert evaluate(pixels(), blobs(noise=0.01)).accuracy == 1
    assert evaluate(pixels(Opposed), blobs(noise=0.01)).accuracy == 0
    episodes = EpisodeSampler(blobs(noise=0.01), 5, 1, 2).sample(0)
    assert not (pixels(Opposed).classify(episodes).argmax(-1) == episodes.targets).any()


def test_defaults_shrink_to_the_data_and_typed_values_do_not():
    result = evaluate(pixels(), blobs(classes=3, each=6), shot=2)
    assert (result.way, result.query, result.split, result.episodes) == (3, 4, "all", 1000)
    with pytest.raises(InputError, match="Use --way 3"):
        evaluate(pixels(), blobs(classes=3), way=5)
    with pytest.raises(InputError, match="no 'test' split"):
        evaluate(pixels(), blobs(), split="test")


def test_it_defaults_to_the_runs_data_and_size():
    result = evaluate(train("matching", "glyphs", way=3, episodes=1, image_size=8))
    assert (result.dataset, result.split, result.image_size, result.trained_on) == ("glyphs", "test", 8, "train")
    assert (result.way, result.shot, result.query, result.method, result.backbone) == (5, 1, 15, "matching", "conv4")
    with pytest.raises(InputError, match="which data"):
        evaluate(train("proto", blobs(), backbone=Linear(), episodes=1))


def test_another_head_takes_the_same_encoder():
    def accuracy(shot, **head):
        return evaluate(pixels(), blobs(), shot=shot, episodes=100, **head).accuracy

    assert accuracy(1, method="matching") == accuracy(1, metric="cosine") != accuracy(1)
    assert accuracy(5, method="matching") != accuracy(5, metric="cosine")


def test_testing_on_training_classes_is_said_plainly():
    on_glyphs = train("proto", "glyphs", way=3, episodes=1, image_size=4, train_on="trainval")
    on_blobs = train("proto", blobs(), backbone=Linear(), episodes=1)
    for model, seen, unseen in (
        (on_glyphs, {"split": "val"}, {"split": "test"}),
        (on_blobs, {"data": blobs()}, {"data": blobs(seed=1)}),
    ):
        with pytest.warns(UserWarning, match="not a few-shot test"):
            evaluate(model, episodes=1, **seen)
        with warnings.catch_warnings(action="error"):
            evaluate(model, episodes=1, **unseen)


def test_broken_weights_give_an_error_and_not_chance_accuracy():
    model = Proto(Linear(), Info(8, 0))
    model.backbone.weight.data[0, 0] = torch.nan
    with pytest.raises(DivergedError, match="not finite"):
        evaluate(model, blobs())
