import warnings

import numpy as np
import pytest
import torch
from scipy.optimize import minimize_scalar
from sklearn.metrics import roc_auc_score

from fsl_fast import FewShotClassifier, evaluate
from fsl_fast._utils.errors import InputError
from fsl_fast.evaluation.metrics import Reliability, auroc
from fsl_fast.inference.calibration import Prior, fit_scale
from tests.library.parts import clusters


def test_the_scale_minimises_the_log_loss_with_its_prior():
    generator, targets = torch.Generator().manual_seed(0), torch.arange(30) % 4
    log_probs = (
        torch.randn(3, 30, 4, generator=generator) + torch.eye(4)[targets] * torch.tensor([0, 1, 9])[:, None, None]
    ).log_softmax(-1)
    for own, scale in zip(log_probs.double(), fit_scale(log_probs, targets, Prior(2.0, 0.5)), strict=True):

        def cost(logarithm, own=own):
            loss = torch.nn.functional.cross_entropy(np.exp(logarithm) * own, targets, reduction="sum")
            return float(loss) + (logarithm - np.log(2)) ** 2 / (2 * 0.5**2)

        assert float(scale) == pytest.approx(np.exp(minimize_scalar(cost).x), rel=1e-3)
    assert float(fit_scale(log_probs[0, :0], targets[:0], Prior(2.0, 0.5))) == pytest.approx(2)


def test_the_measures():
    known, unknown = torch.tensor([3.0, 1, 2, 2]), torch.tensor([2.0, 0, 1])
    assert float(auroc(known, unknown)) == pytest.approx(roc_auc_score([1] * 4 + [0] * 3, torch.cat([known, unknown])))
    reliability = Reliability.of(torch.tensor([1.0, 0.96, 0.5, 0.5]), torch.tensor([True, False, True, True]))
    assert reliability.error == pytest.approx((0.96 + 1) / 4)


@pytest.mark.parametrize("share", [0.05, 0.2])
def test_the_share_that_is_turned_away_holds_on_average(share):
    known, strangers = [], []
    for seed in range(40):
        model = FewShotClassifier(unknown=share).fit(*clusters(5, 8, 64, seed=seed))
        rows, labels = clusters(10, 20, 64, seed=seed, draw=1)
        is_unknown, is_known = np.equal(model.predict(rows), None), np.isin(labels, model.classes_)
        known.append(is_unknown[is_known].mean())
        strangers.append(is_unknown[~is_known].mean())
    assert share / 2 < np.mean(known) < share and np.mean(strangers) > 0.95


def test_too_few_examples_are_said_to_be():
    rows, labels = clusters(2, 9)
    with pytest.warns(UserWarning, match="too small to tell.*needs 19.*there are 18"):
        assert None not in FewShotClassifier(unknown=0.05).fit(rows, labels).predict(-rows)
    with warnings.catch_warnings(action="error"):
        assert None in FewShotClassifier(unknown=0.05).fit(*clusters(2, 10)).predict(-rows)
    with pytest.warns(UserWarning, match="probabilities are a guess"):
        FewShotClassifier().fit(rows[:2], labels[:2])
    with pytest.raises(InputError, match="fraction"):
        FewShotClassifier(unknown=5).fit(rows, labels)


def test_one_class_is_told_from_all_else():
    rows, labels = clusters(2, 40, noise=0.5)
    model = FewShotClassifier(unknown=0.05).fit(rows[::2], labels[::2])
    assert model.score(*clusters(2, 40, noise=0.5, draw=1)) > 0.9


def test_calibrating_on_real_use_mends_a_support_set_that_flatters_itself():
    model = FewShotClassifier(unknown=0.1).fit(*clusters(8, 10, noise=1))
    test = clusters(8, 200, noise=3, draw=1)
    before = model.evaluate(*test)
    after = model.calibrate(*clusters(8, 60, noise=3, draw=2)).evaluate(*test)
    assert before["known_turned_away"] > 0.5 and after["known_turned_away"] == pytest.approx(0.1, abs=0.04)
    assert after["calibration_error"] < min(0.04, before["calibration_error"] / 2)
    with pytest.raises(InputError, match="calibration photos are all among the examples"):
        model.calibrate(*clusters(8, 10, noise=1))


def test_held_out_accuracy_is_not_flattered_by_whitening_or_by_copies():
    rows, labels = np.random.default_rng(0).standard_normal((200, 64)), np.arange(200) % 10
    assert FewShotClassifier().fit(rows, labels).advice()["accuracy"] < 0.2
    advice = FewShotClassifier(method="matching").fit(np.r_[rows, rows + 0.01], np.r_[labels, labels]).advice()
    assert advice["accuracy"] < 0.2 and len(advice["duplicates"]) == 200


def test_planted_wrong_labels_come_first():
    rows, labels = clusters(10, 10)
    labels[[3, 47, 88]] = "c0"
    advice = FewShotClassifier().fit(rows, labels).advice()
    found = {(suspect["path"].rpartition(":")[2], suspect["looks_like"]) for suspect in advice["suspects"][:3]}
    assert found == {("3", "c3"), ("47", "c7"), ("88", "c8")}
    assert {"label": "c0", "taken_for": "c3", "count": 1} in advice["confusions"]


def test_eval_measures_calibration_and_the_open_set(tmp_path):
    rows, labels = clusters(30, 30, 16, noise=2.5)
    np.savez(tmp_path / "rows.npz", embeddings=rows, labels=labels)
    settings = {"data": tmp_path / "rows.npz", "split": "all", "shot": 10, "episodes": 100, "method": "whitened"}
    fitted, bare = evaluate(**settings, open_set=True), evaluate(**settings, fit_scale=False)
    assert fitted.accuracies == bare.accuracies and bare.auroc is None and 0.55 < fitted.auroc < 0.8
    assert fitted.calibration_error < bare.calibration_error / 2
    with pytest.raises(InputError, match="twice --way classes, 32"):
        evaluate(**settings, open_set=True, way=16)
