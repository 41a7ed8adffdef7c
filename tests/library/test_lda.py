import numpy as np
import pytest
import torch
from torch import nn

from fsl_fast import FewShotClassifier, Info
from fsl_fast.methods.lda import LDA
from fsl_fast.methods.parts.discriminant import Whitening, left_out_distances
from fsl_fast.store import buffer, feature_set
from fsl_fast.store.encoder_record import EncoderRecord
from fsl_fast.store.feature_set import FeatureSet, Part
from fsl_fast.store.features import RowLayout


def class_means(rows, labels):
    return torch.stack([rows[labels == label].mean(0) for label in range(3)])


@pytest.mark.parametrize("width", [5, 40])
def test_left_out_distances_are_those_of_fitting_again(width):
    rows = torch.randn(12, width, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    labels = torch.tensor([0] * 2 + [1] * 3 + [2] * 7)
    means = class_means(rows, labels)
    whitening = Whitening.of_residuals(rows - means[labels], 9)
    found = left_out_distances(whitening, means, whitening(means), labels.bincount().double(), rows, labels)
    for row in range(12):
        others, own = (x[torch.arange(12) != row] for x in (rows, labels))
        residuals, gaps = others - class_means(others, own)[own], rows[row] - class_means(others, own)
        inverse = torch.linalg.inv(torch.eye(width) + residuals.T @ residuals / whitening.penalty)
        torch.testing.assert_close(found[row], (gaps @ inverse * gaps).sum(1))


def features(counts, telling, seed, noise=1.0):
    """Eight features of 64 values, of which only the `telling` one depends on the class."""
    labels, generator = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)), torch.Generator()
    centres = torch.randn(len(counts), 64, generator=generator.manual_seed(0))
    rows = noise * torch.randn(len(labels), 8, 64, generator=generator.manual_seed(seed))
    rows[:, telling] += centres[labels]
    return (rows + 2).flatten(1), labels


def accuracy(support, labels, query, targets):
    head = LDA(nn.Identity(), Info(64, 1)).condition(support[None], labels, int(labels.max()) + 1)
    return (head(query[None])[0].argmax(1) == targets).float()


@pytest.mark.parametrize("telling", range(8))
def test_the_feature_that_tells_the_classes_gets_the_weight(telling):
    given, tested = features([5] * 4, telling, 1, noise=2), features([100] * 4, telling, 2, noise=2)
    alone = [(rows.view(-1, 8, 64)[:, telling], labels) for rows, labels in (given, tested)]
    assert accuracy(*given, *tested).mean() > accuracy(*alone[0], *alone[1]).mean() - 0.02 > 0.7


def test_a_class_of_one_example_is_not_slighted():
    right = accuracy(*features([1, 12, 12], 0, 1, noise=1.5), *features([200] * 3, 0, 2, noise=1.5))
    assert right[:200].mean() > 0.9 and right.mean() > 0.85


@pytest.mark.parametrize("counts", [[1, 1], [2, 1], [3, 3, 0], [80, 1]])
@pytest.mark.parametrize("noise", [0.0, 1.0])
def test_small_and_degenerate_support_sets_give_numbers(counts, noise):
    rows, labels = features(counts, 0, 1, noise)
    log_probs = LDA(nn.Identity(), Info(64, 1)).condition(rows[None], labels, len(counts))(rows[None])[0]
    assert log_probs.argmax(1).equal(labels) and log_probs[:, :2].isfinite().all()
    assert (log_probs[:, 2:] == -torch.inf).all()


def test_blocks_give_the_same_head(monkeypatch):
    layout = RowLayout(layers=8)

    def stored(rows, labels):
        return FeatureSet.of(Part.of(layout.features(rows)), labels, EncoderRecord("", "", layout=layout))

    def log_probs():
        model = FewShotClassifier(device="cpu").fit(stored(*features([30, 9, 50], 2, 1, noise=3)))
        return model._fitted.scorer.log_probs(layout.features(features([9] * 3, 2, 2, noise=3)[0]))

    expected = log_probs()
    monkeypatch.setattr(buffer, "MAX_IN_MEMORY", 1)
    monkeypatch.setattr(feature_set, "BLOCK", 512 * 7)
    np.testing.assert_allclose(log_probs(), expected, atol=2e-3)
    assert expected.std() > 0.1


def stored(rows, labels=None):
    encoder = EncoderRecord(name="made up", identity="", layout=RowLayout(layers=8))
    return FeatureSet.of(Part.of(encoder.layout.features(rows)), labels, encoder)


@pytest.mark.parametrize(("noise", "seed"), [(1.0, 0), (1.0, 1), (0.02, 2)])
@pytest.mark.filterwarnings("ignore:The probabilities are a guess|The embeddings share")
def test_an_updated_fit_is_the_fit_on_the_same_examples(noise, seed, monkeypatch):
    rows, kinds = features([150] * 4, 3, seed, noise)
    rows[:, 3 * 64 : 4 * 64] = 2 + (rows[:, 3 * 64 : 4 * 64] - 2) * noise / 4  # so that the answers are not all sure
    random, query = np.random.default_rng(seed), stored(rows[::7])
    photos = random.permutation(450)[:300].tolist()  # the fourth class comes later
    names = [f"class {kind}" for kind in kinds[photos].tolist()]
    first = classifier = FewShotClassifier().with_examples(stored(rows[photos], names))
    before = first.predict_proba(query)
    assert first.can_update_
    moments, read = LDA.moments, []
    for step, (added, dropped) in enumerate([(1, 0), (0, 1), (40, 30), (5, 0), (0, 0), (1, 1), (2, 200), (90, 0)]):
        is_kept = np.ones(len(photos), bool)
        is_kept[random.choice(len(photos), dropped, replace=False)] = False
        if step == 3:
            is_kept &= np.array(names) != "class 0"
        new = random.choice(np.arange(150, 600), added).tolist()
        new_names = [f"class {kind}" if kind < 3 else "a new one" for kind in kinds[new].tolist()]
        photos = [*np.array(photos)[is_kept].tolist(), *new]
        names = [*np.array(names)[is_kept].tolist(), *new_names]
        with monkeypatch.context() as patch:
            patch.setattr(LDA, "condition", None)  # which would fit anew
            patch.setattr(LDA, "moments", lambda *given: read.append(len(given[1].labels)) or moments(*given))
            examples = stored(rows[new], new_names) if new else None
            classifier = classifier.updated(examples, without=classifier.ids_[~is_kept])
            found = classifier.predict_proba(query)
        assert sum(read) == added + (~is_kept).sum()  # only the rows that change are read
        read.clear()
        expected = FewShotClassifier().with_examples(stored(rows[photos], names), scale=first.scale_)
        assert classifier.classes_.tolist() == expected.classes_.tolist()
        np.testing.assert_allclose(found, expected.predict_proba(query), atol=1e-3)
        np.testing.assert_allclose(classifier.score_samples(query), expected.score_samples(query), atol=1e-5)
    np.testing.assert_array_equal(first.predict_proba(query), before)


@pytest.mark.filterwarnings("ignore:The embeddings share")
def test_folds_that_are_updates_give_the_answers_of_fitting_each_anew(monkeypatch):
    rows, labels = features([100, 60, 3, 1], 3, seed=0, noise=4)
    with monkeypatch.context() as patch:
        patch.setattr(LDA, "condition", None)
        found = FewShotClassifier().with_examples(stored(rows, labels)).held_out_answers()
    monkeypatch.setattr("fsl_fast.classifier.fitted.MAX_UPDATED_WIDTH", 0)
    expected = FewShotClassifier().with_examples(stored(rows, labels)).held_out_answers()
    assert len(found) == 163 and any(answer["margin"] < 0 for answer in expected)
    assert found == [pytest.approx(answer, abs=2e-3) for answer in expected]
