"""The methods against each other, and against their papers' equations."""

import pytest
import torch
from torch import nn

from fsl_fast._utils.errors import InputError
from fsl_fast._utils.randomness import seeded_torch, shuffled
from fsl_fast.methods import build_method
from fsl_fast.methods.base import Info
from fsl_fast.methods.parts.clusters import cluster_classes
from fsl_fast.methods.parts.context import FullContext, JointContext

WAY, WIDTH = 4, 6
EVERY_HEAD = [
    ("proto", {}),
    ("proto", {"metric": "mahalanobis"}),
    ("proto", {"prototypes": 2}),
    ("proto", {"fce": True, "metric": "cosine"}),
    ("proto", {"fce_joint": True}),
    ("matching", {"fce": True}),
    ("matching", {"fce_joint": True}),
    ("knn", {}),
    ("baseline", {}),
    ("baseline", {"head": "softmax"}),
    ("siamese", {}),
    ("mann", {}),
]


def head(name, **options):
    with seeded_torch(0, torch.device("cpu")):
        return build_method(name, nn.Identity(), Info(WIDTH, 9, WAY), options).eval()


def episode(shot):
    generator = torch.Generator().manual_seed(0)
    support, query = (torch.randn(2, rows, WIDTH, generator=generator) for rows in (WAY * shot, 7))
    return support, torch.randperm(WAY * shot, generator=generator) % WAY, query


def log_probs(model, support, labels, query):
    with torch.no_grad():
        return model.condition(support, labels, WAY)(query)


def assert_same(first, second, data):
    torch.testing.assert_close(log_probs(first, *data), log_probs(second, *data), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("metric", ["cosine", "sqeuclidean"])
def test_at_one_shot_proto_is_matching(metric):
    assert_same(head("proto", metric=metric), head("matching", metric=metric), episode(1))


def test_proto_is_its_linear_form():
    model, (support, labels, query) = head("proto"), episode(3)
    layer = model.as_linear(support[0], labels, WAY + 1)
    expected = model.condition(support[:1], labels, WAY + 1)(query[:1])[0]
    assert type(layer) is nn.Linear
    torch.testing.assert_close(layer(query[0]).log_softmax(-1), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(InputError, match="linear"):
        head("proto", metric="cosine").as_linear(support[0], labels, WAY)


@pytest.mark.parametrize("metric", ["cosine", "sqeuclidean"])
def test_knn_with_every_row_is_matching_and_with_one_the_nearest(metric):
    support, labels, query = data = episode(3)
    assert_same(head("knn", metric=metric, k=99), head("matching", metric=metric), data)
    nearest = labels[torch.cdist(query, support).argmin(-1)]
    votes = log_probs(head("knn", metric="sqeuclidean", k=1), *data).exp()
    assert torch.equal(votes, nn.functional.one_hot(nearest, WAY).float())


def test_mahalanobis_with_an_identity_covariance_is_euclidean():
    means, _, query = episode(1)
    offsets = torch.cat([torch.eye(WIDTH), -torch.eye(WIDTH)]) * (WIDTH - 0.5) ** 0.5
    data = (means[:, :, None] + offsets).flatten(1, 2), torch.arange(WAY).repeat_interleave(2 * WIDTH), query
    assert_same(head("proto", metric="mahalanobis"), head("proto"), data)
    assert_same(head("proto", metric="mahalanobis"), head("proto"), episode(1))


@pytest.mark.parametrize("shot", [2, 5])
def test_mahalanobis_uses_the_shrunk_covariance(shot):
    support, labels, query = episode(shot)
    rows, strength = support[1].double(), (WAY * shot - WAY) / WIDTH
    means = torch.stack([rows[labels == c].mean(0) for c in range(WAY)])
    scatter = (rows - means[labels]).T @ (rows - means[labels])
    covariance = (torch.eye(WIDTH) + strength * scatter / scatter.diagonal().mean()) / (1 + strength)
    gaps = query[1, :, None].double() - means
    expected = (-(gaps @ covariance.inverse() * gaps).sum(-1)).log_softmax(-1).float()
    found = log_probs(head("proto", metric="mahalanobis"), support, labels, query)[1]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("prototypes", [3, 50])
def test_a_prototype_for_every_row_is_matching(prototypes):
    assert_same(head("proto", prototypes=prototypes), head("matching", metric="sqeuclidean"), episode(3))


def test_k_means_finds_the_modes_of_each_class():
    rows, labels = torch.tensor([0.0, 1, 10, 11, 12, 100]).view(1, 6, 1), torch.tensor([0, 0, 0, 0, 0, 1])
    centres, classes = cluster_classes(rows, labels, 2, 2)
    assert classes.tolist() == [[0, 0, 1, -1]] and centres[0, :3, 0].tolist() == [0.5, 11, 100]


def lstm_step(weights, inputs, hidden, cell):
    from_inputs, from_hidden, *biases = weights
    admit, keep, content, emit = (from_inputs @ inputs + from_hidden @ hidden + sum(biases)).chunk(4)
    cell = keep.sigmoid() * cell + admit.sigmoid() * content.tanh()
    return emit.sigmoid() * cell.tanh(), cell


def bilstm_with_skip(reader, rows):
    outputs = [row.clone() for row in rows]
    for weights, places in zip(reader.all_weights, (range(len(rows)), reversed(range(len(rows)))), strict=True):
        hidden = cell = torch.zeros(WIDTH)
        for place in places:
            hidden, cell = lstm_step(weights, rows[place], hidden, cell)
            outputs[place] += hidden
    return torch.stack(outputs)


@torch.no_grad()
def test_fce_follows_the_papers_equations():
    context, (support, _, query), seeds = FullContext(WIDTH, 4), episode(2), torch.tensor([5, 6])
    found_support, found_query = context(support, query, seeds)
    order = shuffled(support.shape[1], seeds)[1]
    assert not torch.equal(order, order.sort().values) and not torch.equal(*shuffled(support.shape[1], seeds))
    rows = bilstm_with_skip(context.reader, support[1, order])
    torch.testing.assert_close(found_support[1, order], rows)
    for features, found in zip(query[1], found_query[1], strict=True):
        hidden = cell = torch.zeros(WIDTH)
        for _ in range(4):
            read = (rows @ hidden).softmax(0) @ rows
            output, cell = lstm_step(list(context.cell.parameters()), torch.cat([features, read]), hidden, cell)
            hidden = output + features
        torch.testing.assert_close(found, hidden)


@torch.no_grad()
def test_the_joint_form_reads_each_query_alone_after_the_support():
    context, (support, _, query), seeds = JointContext(WIDTH), episode(2), torch.tensor([5, 6])
    found_support, found_query = (x.unflatten(0, (2, 7)) for x in context(support, query, seeds))
    order = shuffled(support.shape[1], seeds)[1]
    outputs = bilstm_with_skip(context.reader, [*support[1, order], query[1, 3]])
    torch.testing.assert_close(torch.cat([found_support[1, 3, order], found_query[1, 3]]), outputs)


@pytest.mark.parametrize(("name", "options"), EVERY_HEAD)
def test_a_query_never_depends_on_other_queries_or_episodes(name, options):
    model, (support, labels, query) = head(name, **options), episode(3)
    together = log_probs(model, support, labels, query)
    torch.testing.assert_close(together.exp().sum(-1), torch.ones(2, 7))
    alone = log_probs(model, support[1:], labels, query[1:, 4:5])
    torch.testing.assert_close(alone, together[1:, 4:5], rtol=1e-4, atol=1e-4)
    assert not torch.allclose(log_probs(model, support.flip(0), labels, query), together)


@pytest.mark.parametrize(("name", "options"), [("baseline", {"head": "softmax"}), ("siamese", {})])
def test_a_head_recognises_its_own_support_rows(name, options):
    support, labels, _ = episode(1)
    assert torch.equal(log_probs(head(name, **options), support, labels, support).argmax(-1), labels.expand(2, -1))


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("proto", {"fce": True, "fce_joint": True}, "Choose one"),
        ("matching", {"fce_steps": 2}, "needs --fce"),
        ("matching", {"metric": "mahalanobis"}, "Unknown metric"),
        ("matching", {"k": 2}, "do not suit matching.*'k'"),
        ("nca", {"fce": True}, "do not suit nca"),
        ("knn", {"k": 0}, "k must be"),
        ("pixels", {}, "--backbone pixels"),
    ],
)
def test_options_that_make_no_sense_are_refused(name, options, message):
    with pytest.raises(InputError, match=message):
        head(name, **options)
