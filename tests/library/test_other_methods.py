"""Training, storing and testing the methods beyond plain prototypes and attention."""

import copy
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fsl_fast import evaluate, load_run, train
from fsl_fast._utils.errors import InputError
from fsl_fast.datasets.images import ImageSet
from fsl_fast.evaluation.fine_tuned import FineTuned
from fsl_fast.training.fine_tuning import FineTuning
from tests.library.parts import Linear, blobs

pytestmark = pytest.mark.usefixtures("few_glyphs")


@pytest.mark.parametrize("option", ["fce", "fce_joint", "separate_encoders"])
@pytest.mark.parametrize("metric", ["cosine", "sqeuclidean"])
@pytest.mark.parametrize("method", ["proto", "matching"])
def test_each_variant_learns_and_loads_again(method, metric, option, tmp_path):
    settings = {"episodes": 80, "way": 10, "lr": 0.02, "metric": metric, option: True}
    model = train(method, blobs(classes=60), backbone=Linear(), out=tmp_path, **settings)
    result = evaluate(model, blobs(seed=1), episodes=20)
    assert result.accuracy > 0.7  # an untrained encoder gets under 0.5
    assert evaluate(load_run(tmp_path, backbone=Linear()), blobs(seed=1), episodes=20) == result
    if option == "separate_encoders":
        assert not torch.equal(model.backbone.weight, model.query_backbone.weight)


def test_another_head_keeps_what_it_shares_and_one_that_needs_training_is_refused():
    def accuracies(model, **head):
        return evaluate(model, blobs(seed=1), shot=3, episodes=20, **head).accuracies

    two = train("matching", blobs(), backbone=Linear(), episodes=20, lr=0.1, separate_encoders=True)
    assert accuracies(two, method="knn", k=99) == accuracies(two)
    context = train("proto", blobs(), backbone=Linear(), episodes=20, fce=True)
    assert accuracies(context, prototypes=9) == accuracies(context, method="matching", metric="sqeuclidean")
    plain = train("proto", blobs(), backbone=Linear(), episodes=1)
    for model, head, message in (
        (plain, {"method": "siamese"}, "must be trained"),
        (plain, {"method": "mann"}, "must be trained"),
        (context, {"fce": False, "fce_steps": None, "fce_joint": True}, "must be trained"),
        (context, {"method": "baseline"}, "embeds with fce"),
    ):
        with pytest.raises(InputError, match=message):
            accuracies(model, **head)


def test_a_plain_classifiers_encoder_carries_over_to_new_classes():
    model = train("baseline", blobs(classes=200), backbone=Linear(), episodes=300, lr=0.02)
    for head in ("cosine", "softmax"):
        assert evaluate(model, blobs(seed=1), episodes=100, head=head).accuracy > 0.85


def test_manns_first_weights_let_it_learn_new_classes_in_few_steps():
    model = train("mann", blobs(200, 4, 0.1), backbone="pixels", query=1, episodes=100, precision="float32")
    assert evaluate(model, blobs(20, 4, 0.1, seed=1), episodes=50).accuracy > 0.5  # plain weights stay near chance


def test_mann_learns_to_use_the_labels_that_it_is_given():
    def two_patterns(seed):
        labels = torch.arange(2).repeat(20)
        noise = torch.randn(40, 2, generator=torch.Generator().manual_seed(seed))
        return torch.utils.data.TensorDataset(torch.eye(2)[labels] + 0.05 * noise, labels)

    # Which pattern has which label changes from episode to episode, so without memory it would get a half.
    model = train("mann", two_patterns(0), backbone="pixels", way=2, query=2, episodes=200, lr=0.01)
    assert evaluate(model, two_patterns(1), episodes=50).accuracy > 0.9
    with pytest.raises(InputError, match="trained 2-way"):
        model.condition(torch.zeros(1, 3, 2), torch.arange(3), 3)


@pytest.mark.parametrize(
    ("method", "options"),
    [("matching", {}), ("matching", {"fce": True}), ("nca", {}), ("siamese", {}), ("baseline", {"head": "softmax"})],
)
def test_fine_tuning_never_sees_a_query_or_changes_the_model(method, options):
    model = train(method, "glyphs", way=4, episodes=2, image_size=8, device="cpu", **options)
    before, trained_on = copy.deepcopy(model.state_dict()), []
    model.backbone.register_forward_pre_hook(
        lambda _, given: trained_on.extend(given[0] if torch.is_grad_enabled() else [])
    )
    generator = torch.Generator().manual_seed(0)
    images, labels = ImageSet(torch.rand(9, 1, 8, 8, generator=generator), ["a"], [9]), torch.tensor([2, 0, 1, 0])
    support, query = FineTuned(model, images, None, FineTuning()).numbered.images[None].split([4, 5], 1)

    def classify(query, lr):
        with torch.no_grad():
            return FineTuned(model, images, lambda views, step: views.flip(-1), FineTuning(2, lr)).condition(
                support, labels, 3
            )(query)

    tuned = classify(query, 0.01)
    allowed = {round(float(image.sum()), 3) for image in images.images[:4]}
    assert trained_on and {round(float(image.sum()), 3) for image in trained_on} == allowed
    assert not torch.allclose(tuned, classify(query, 0.0))
    torch.testing.assert_close(classify(query[:, 3:4], 0.01), tuned[:, 3:4], rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_fine_tuning_at_a_rate_of_zero_meets_the_same_episodes_with_the_same_result():
    model = train("proto", blobs(), backbone=Linear(), episodes=5)
    tuned = evaluate(model, blobs(seed=1), episodes=6, finetune=True, finetune_steps=1, finetune_lr=0)
    assert tuned.finetune and tuned.accuracies == evaluate(model, blobs(seed=1), episodes=6).accuracies
    with pytest.raises(InputError, match="encoder with weights"):
        evaluate(None, blobs(), backbone="pixels", finetune=True)


@pytest.fixture
def described_classes(tmp_path):
    """Features that are a hidden linear map of each class's vector."""
    random = np.random.default_rng(0)
    vectors, labels = random.normal(size=(100, 6)), np.arange(100).repeat(12)
    features = vectors[labels] @ random.normal(size=(6, 20)) + 0.3 * random.normal(size=(len(labels), 20))
    np.savez(tmp_path / "features.npz", embeddings=features, labels=[f"class_{label}" for label in labels])
    lines = [",".join([f"Class {label}", *map(str, vectors[label])]) for label in random.permutation(100)]
    (tmp_path / "vectors.csv").write_text("\n".join(lines))
    return tmp_path / "features.npz", tmp_path / "vectors.csv"


def test_zero_shot_tells_classes_that_it_has_no_image_of(described_classes, tmp_path):
    features, vectors = described_classes
    train("zeroshot", features, metadata=vectors, episodes=100, lr=0.002, way=20, query=3, out=tmp_path / "run")
    model = load_run(tmp_path / "run", device="cpu")
    result = evaluate(model, way=20, episodes=5)
    assert (result.shot, result.query, result.split) == (0, 12, "test") and result.accuracy > 0.7
    torch.testing.assert_close(model.embed(torch.rand(3, 6), "support").norm(dim=1), torch.ones(3))
    for call, message in (
        (lambda: evaluate(model, shot=1), "no support images"),
        (lambda: evaluate(model, method="proto"), "--backbone"),
        (lambda: train("zeroshot", features), "--metadata"),
        (lambda: train("proto", features, metadata=vectors), "no other method"),
        (lambda: train("proto", features, shot=0), "at least 1"),
    ):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("augment", [False, True])
def test_a_frozen_encoder_does_not_change_and_is_stored(augment, tmp_path):
    def network():
        return nn.Sequential(nn.BatchNorm2d(1), Linear())

    backbone, calls = network(), []
    backbone.register_forward_hook(lambda *_: calls.append(1))
    settings = {"freeze": True, "augment": augment, "cuda_graph": False}  # a graph's replay calls no hook
    model = train("matching", blobs(), backbone=backbone, episodes=20, out=tmp_path, **settings)
    assert (len(calls) > 20) == augment and model.scale().item() != pytest.approx(10)
    assert model.backbone is backbone and all(weight.requires_grad for weight in backbone.parameters())
    loaded = load_run(tmp_path, backbone=network(), device="cpu")
    torch.testing.assert_close(loaded.backbone.state_dict(), network().state_dict(), rtol=0, atol=0)
    with pytest.raises(InputError, match="nothing to train"):
        train("proto", blobs(), backbone=network(), freeze=True)


def test_init_starts_from_another_runs_encoder_and_size(tmp_path):
    first = train("baseline", "glyphs", way=4, episodes=2, image_size=8, out=tmp_path)
    second = train("matching", "glyphs", way=4, episodes=2, init=tmp_path, freeze=True)
    assert second.run_config.image_shape == [1, 8, 8]
    torch.testing.assert_close(second.backbone.state_dict(), first.backbone.state_dict(), rtol=0, atol=0)


def test_init_remembers_the_classes_that_its_encoder_has_seen(described_classes, tmp_path):
    train("proto", described_classes[0], episodes=1, train_on="all", out=tmp_path / "first")
    second = train("proto", described_classes[0], episodes=1, init=tmp_path / "first")
    with pytest.warns(UserWarning, match="not a few-shot test"):
        evaluate(second, episodes=1)
    with pytest.raises(InputError, match=r"takes rows of shape \(20,\)"):
        train("proto", "glyphs", init=tmp_path / "first")


def test_the_example_runs_in_under_50_lines(capsys):
    example = Path(__file__).parents[2] / "examples" / "own_parts.py"
    with torch.random.fork_rng():
        runpy.run_path(str(example))
    assert float(capsys.readouterr().out.partition("%")[0]) > 90
    assert len(example.read_text().splitlines()) < 50
