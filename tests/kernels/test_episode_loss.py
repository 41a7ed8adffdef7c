"""The CPU's path for one ordinary episode: that it is taken, is exact, and declines what it cannot do."""

from math import nan

import pytest
import torch

from fsl_kernels import blocked
from tests.kernels import cases
from tests.kernels.cases import METRICS, assert_matches_truth, make_case

LOSSES = ["matching_loss", "proto_loss", "nca_loss"]


@pytest.fixture(autouse=True)
def general_calls(monkeypatch):
    calls, loss = [], blocked.loss
    monkeypatch.setattr(cases, "DEVICE", torch.device("cpu"))
    monkeypatch.setattr(blocked, "loss", lambda *given: calls.append(1) or loss(*given))
    return calls


def ordinary(**options):
    return make_case(episodes=1, padding=False, **options)


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("operation", LOSSES)
def test_values_and_gradients(operation, metric, reduction, general_calls):
    assert_matches_truth(operation, ordinary(), "auto", metric, reduction)
    assert not general_calls


@pytest.mark.parametrize("scale", [0.0, -2.0, 20.0])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("operation", LOSSES)
def test_wide_rows_half_precision_and_unusual_scales(operation, dtype, scale, general_calls):
    case = ordinary(queries=100, rows=100, width=1600, classes=20 if "proto" in operation else 5).to(dtype)
    case.scale, case.labels[0, :20] = scale, torch.arange(20) % case.classes
    assert_matches_truth(operation, case, "auto", "cosine")
    assert not general_calls


@pytest.mark.parametrize("operation", LOSSES)
def test_features_far_from_the_origin_beside_an_outlier(operation, general_calls):
    case = ordinary(classes=9, rows=60)
    case.query, case.support = case.query + 100, case.support + 100
    if operation != "nca_loss":  # where the outlier is a query too
        case.support[0, 0] += 1e4
        case.targets[case.targets == case.labels[0, 0]] = (case.labels[0, 0] + 1) % 9
    assert_matches_truth(operation, case, "auto", "sqeuclidean", tolerance=2e-4 if "proto" in operation else 1e-5)
    assert not general_calls


@pytest.mark.parametrize("fault", ["padding", "ignored target", "empty class", "zero vector", "unlikely target"])
@pytest.mark.parametrize("operation", LOSSES[:2])
def test_what_needs_more_care_takes_the_general_path(operation, fault, general_calls):
    case = ordinary()
    if fault == "padding":
        case.labels[0, 3], case.support[0, 3] = -1, nan
    elif fault == "ignored target":
        case.targets[0, 3] = -100
    elif fault == "empty class":
        case.labels[case.labels == case.targets[0, 0]] = (case.targets[0, 0] + 1) % 5
    elif fault == "zero vector":
        case.query[0, 3] = 0
    else:
        case.scale = 200.0
    assert_matches_truth(operation, case, "auto", "cosine", tolerance=1e-5 * max(case.scale / 20, 1))
    assert general_calls or (operation, fault) == ("proto_loss", "unlikely target")  # which stays in logarithms
