from math import inf

import pytest
import torch

from fsl_kernels import in_blocks
from tests.kernels import truth
from tests.kernels.cases import METRICS, assert_near, make_case


def blocks_of(support, labels):
    return zip(support.split([2, 20, 1, 14]), labels.split([2, 20, 1, 14]), strict=True)


@pytest.mark.gpu_check
@pytest.mark.parametrize("metric", METRICS)
def test_merged_blocks_give_the_whole(metric, plain_backend):
    query, support, labels = (x[0] for x in make_case(episodes=1, queries=5).on_device()[:3])
    labels[:2] = -1  # a whole block of padding; class 5 has no rows in any
    if metric == "sqeuclidean":
        query, support = query + 100, support + 100
    scores = truth.scores(query.double().cpu(), support.double().cpu(), metric).masked_fill(labels.cpu() < 0, -inf)
    true = torch.stack([(3 * scores[:, labels.cpu() == label]).logsumexp(1) for label in range(6)], 1).log_softmax(1)
    settings = {"metric": metric, "backend": plain_backend}
    assert_near(in_blocks.matching_log_probs(query, blocks_of(support, labels), 6, scale=3.0, **settings).cpu(), true)

    values, indices = in_blocks.nearest(query, blocks_of(support, labels), 37, **settings)
    true_values, true_indices = scores.sort(descending=True, stable=True)
    assert_near(values.cpu(), true_values)
    assert torch.equal(indices.cpu(), true_indices.where(true_values > -inf, -1))


def test_ties_between_blocks_go_to_the_lower_index(plain_backend):
    query, _, labels = (x[0] for x in make_case(episodes=1, queries=2, padding=False).on_device()[:3])
    support = torch.ones(37, 20, device=query.device)
    found = in_blocks.nearest(query.sign(), blocks_of(support, labels), 4, metric="dot", backend=plain_backend)
    assert found[1].tolist() == [[0, 1, 2, 3]] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("normalise", [False, True])
def test_prototypes_of_blocks(normalise, dtype, plain_backend):
    support, labels = (x[0] for x in make_case(episodes=1, rows=370, width=70).to(dtype).on_device()[1:3])
    labels[:2], support[5] = -1, 0
    blocks = zip(support.split([2, 300, 68]), labels.split([2, 300, 68]), strict=True)
    found = in_blocks.prototypes(blocks, 6, normalise=normalise, backend=plain_backend)
    rows = torch.nn.functional.normalize(support.double()) if normalise else support.double()
    assert_near(found.cpu(), truth.means(rows.cpu(), labels.cpu(), 6)[0])
