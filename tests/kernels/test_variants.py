"""Weights, a scale for each episode, label smoothing, transforms, and rows far from the usual."""

from functools import partial
from itertools import product
from math import inf, nan

import pytest
import torch
from torch.nn import functional

from fsl_kernels import ops
from fsl_kernels.backends import BackendError
from tests.kernels import truth
from tests.kernels.cases import DEVICE, METRICS, assert_near, call, make_case, with_gradients

CLASSES = 4  # of which the last has no support
OPERATIONS = ["matching_log_probs", "proto_log_probs", "matching_loss", "proto_loss", "nca_loss"]
WITH_SMOOTHING = [(name, 0.0) for name in OPERATIONS] + [(name, 0.2) for name in OPERATIONS[2:]]
# What the weights of classes 0, 1 and 2 are multiplied by, and their dtype. The padding takes the last factor.
EXTREME_WEIGHTS = {
    "tiny": ([1e-38] * 3, torch.float32),
    "subnormal": ([1e-42] * 3, torch.float32),
    "huge": ([1e38] * 3, torch.float32),
    "far apart": ([1e-38, 1e38, 1.0], torch.float32),
    "beyond float32": ([1e-200] * 3, torch.float64),
    "huge halves": ([3e4] * 3, torch.float16),
}
pytestmark = pytest.mark.unwatched


def case():
    generator = torch.Generator().manual_seed(0)
    query, support, weights = (torch.randn(2, *shape, generator=generator) for shape in ((5, 6), (9, 6), (9,)))
    weights = weights.exp().index_fill(1, torch.tensor([3]), 0)
    return (
        [query, support, torch.tensor([0.5, 2.0]), weights],
        torch.tensor([0, 1, 2, 0, 1, 0, -1, 1, 0]),
        torch.tensor([0, 2, -1, 1, 1]),
    )


def formula(name, metric, smoothing, query, support, scale, weights, labels, targets):
    """Of one episode."""
    members = (labels[:, None] == torch.arange(CLASSES - 1)) * (weights * (weights > 0))[:, None]
    query, targets = (support, labels) if name == "nca_loss" else (query, targets)
    if name.startswith("proto"):
        support, members = members.T @ support / members.sum(0)[:, None], torch.eye(CLASSES - 1).double()
    if metric == "cosine":
        query, support = functional.normalize(query), functional.normalize(support)
    scores = -(query[:, None] - support).square().sum(2) if metric == "sqeuclidean" else query @ support.T
    sums = ((scale * scores).exp() * (1 - torch.eye(len(query)) if name == "nca_loss" else 1)) @ members
    if name.endswith("log_probs"):
        return (sums / sums.sum(1, keepdim=True)).log()
    counted = (targets >= 0) & (sums.gather(1, targets.clamp(min=0)[:, None])[:, 0] > 0)
    logits = sums[counted].clamp(min=1e-300).log()
    present = sums[counted] > 0
    log_probs = logits.log_softmax(1)
    losses = (1 - smoothing) * functional.nll_loss(log_probs, targets[counted], reduction="none")
    losses = losses - smoothing * (log_probs * present).sum(1) / present.sum(1)
    return torch.zeros(len(query)).double().masked_scatter(counted, losses)


@pytest.mark.parametrize("backend", ["auto", "blocked", "reference", "triton"])
@pytest.mark.parametrize("metric", ["cosine", "sqeuclidean", "dot"])
@pytest.mark.parametrize(("name", "smoothing"), WITH_SMOOTHING)
def test_weights_scales_and_smoothing_follow_the_formula(name, smoothing, metric, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    inputs, labels, targets = case()
    exact = [x.double().requires_grad_() for x in inputs]
    true = torch.stack([formula(name, metric, smoothing, *own, labels, targets) for own in zip(*exact, strict=True)])
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    query, support, scale, weights = inputs = [x.to(device).requires_grad_() for x in inputs]
    labels, targets = labels.to(device), targets.to(device)
    given = {"matching_loss": (targets,), "proto_loss": (targets, CLASSES), "nca_loss": ()}.get(name, (CLASSES,))
    named = {"label_smoothing": smoothing, "reduction": "none"} if name.endswith("loss") else {}
    rows = (support,) if name == "nca_loss" else (query, support)
    found = getattr(ops, name)(
        *rows, labels, *given, metric=metric, scale=scale, weights=weights, backend=backend, **named
    )
    if name.endswith("log_probs"):
        assert (found[..., -1] == -inf).all()
        found = found[..., :-1]
    torch.testing.assert_close(found.double().cpu(), true, rtol=1e-5, atol=2e-5)
    found.sum().backward(), true.sum().backward()
    for ours, theirs in list(zip(inputs, exact, strict=True))[name == "nca_loss" :]:
        torch.testing.assert_close(ours.grad.double().cpu(), theirs.grad, rtol=1e-4, atol=1e-4)


def extreme_weights(name, labels):
    factors, dtype = EXTREME_WEIGHTS[name]
    weights = torch.linspace(0.5, 2, len(labels), dtype=torch.float64) * torch.tensor(factors, dtype=float)[labels]
    return weights.index_fill(0, torch.tensor([3]), 0).to(dtype)


def assert_gradients_near(found, true, weights):
    """The weights' gradient comes last. It goes as one over the weight, so it is compared as that of the logarithm."""
    for pair in zip(found[:-1], true[:-1], strict=True):
        assert_near(*pair, min_size=1.0)
    limits = torch.finfo(weights.dtype)
    fits = weights.double() * limits.max > 100  # or the true gradient overflows too
    rounding = limits.eps * true[-1].abs().clamp(min=limits.tiny)
    errors = ((found[-1] - true[-1]).abs() - rounding) * weights
    assert (errors[fits] <= 1e-5 * max((true[-1] * weights).abs().max(), 1)).all()
    assert not found[-1].isnan().any()


@pytest.mark.parametrize("sizes", EXTREME_WEIGHTS)
@pytest.mark.parametrize(("name", "smoothing"), WITH_SMOOTHING)
def test_only_the_ratios_of_weights_matter(name, smoothing, sizes, plain_backend):
    (query, support, *_), labels, targets = case()
    weights = extreme_weights(sizes, labels)
    metric = "sqeuclidean" if name.startswith("proto") else "cosine"
    options = {"metric": metric, "backend": plain_backend} | ({"label_smoothing": smoothing} if smoothing else {})

    def ours(query, support, weights):
        return call(name, query, support, labels.to(DEVICE), targets.to(DEVICE), 3, "none", weights=weights, **options)

    def exact(query, support, weights):
        return formula(name, metric, smoothing, query, support, 1.0, weights, labels, targets)

    inputs = [query[0], support[0], weights]
    found = with_gradients(ours, [x.to(DEVICE) for x in inputs])
    true = with_gradients(exact, [x.double() for x in inputs])
    assert_near(found[0], true[0], 1e-6)
    assert_gradients_near(found[1:], true[1:], weights)


@pytest.mark.parametrize("sizes", EXTREME_WEIGHTS)
def test_prototypes_take_weights_of_any_size(sizes, plain_backend):
    (_, support, *_), labels, _ = case()
    weights = extreme_weights(sizes, labels)

    def ours(support, weights):
        return ops.prototypes(support, labels.to(DEVICE), 3, weights=weights, backend=plain_backend)

    def exact(support, weights):
        members = (labels == torch.arange(3)[:, None]) * weights * (weights > 0)
        return members / members.sum(1, keepdim=True) @ support

    found = with_gradients(ours, [support.to(DEVICE), weights.to(DEVICE)])
    true = with_gradients(exact, [support.double(), weights.double()])
    assert_near(found[0], true[0], 1e-6)
    assert_gradients_near(found[1:], true[1:], weights)


@pytest.mark.parametrize("name", ["matching_log_probs", "proto_log_probs"])
def test_unused_rows_and_the_weights_of_padding_change_nothing(name, plain_backend):
    """They are most of the rows, and so would set the centre or the weights' unit if they counted."""
    (query, support, *_), labels, _ = case()
    options = {"metric": "sqeuclidean", "backend": plain_backend}
    true = truth.episode(name, query[0].double(), support[0].double(), labels, None, 3, "sqeuclidean", 1.0)
    support = torch.cat([support[0], torch.full((30, 6), 1e6)])
    labels = torch.cat([labels, torch.tensor([0] * 28 + [-1, -1])])
    weights = torch.tensor([1e-38] * 9 + [0] * 28 + [1e38, nan])
    query, support, labels, weights = (x.to(DEVICE) for x in (query[0], support, labels, weights))
    assert_near(getattr(ops, name)(query, support, labels, 3, weights=weights, **options).cpu(), true, 1e-6)


@pytest.mark.parametrize(("name", "smoothing"), WITH_SMOOTHING)
@pytest.mark.parametrize("sizes", [(0, 5, 9), (2, 0, 9), (2, 5, 0), (0, 0, 0)], ids=str)
def test_every_option_takes_an_empty_axis(name, smoothing, sizes, plain_backend):
    episodes, queries, rows = sizes
    if name == "nca_loss":
        queries = rows = min(queries, rows)
    labels, targets = torch.arange(rows, device=DEVICE) % 3, torch.arange(queries, device=DEVICE) % 3
    metrics = ["sqeuclidean"] if plain_backend == "triton" else METRICS  # its interpreter is slow
    for metric, scales, weighted, shared, reduction in product(metrics, (0, 1), (0, 1), (0, 1), ("none", "mean")):
        if shared and name == "nca_loss":
            continue
        support_shape = (rows,) if shared else (episodes, rows)
        shapes = [(episodes, queries, 6), (*support_shape, 6), (episodes,) if scales else (), support_shape]
        query, support, scale, weights = inputs = [torch.ones(x, device=DEVICE, requires_grad=True) for x in shapes]
        options = {"metric": metric, "scale": scale, "weights": weights if weighted else None, "backend": plain_backend}
        if smoothing:
            options["label_smoothing"] = smoothing
        found = call(name, query, support, labels, targets, 3, reduction, **options)
        expected = torch.full((episodes, queries), inf, device=DEVICE)  # no support
        if name.endswith("log_probs"):
            expected = -expected[..., None].expand(-1, -1, 3)
        elif reduction == "mean":
            expected = expected.sum()
        assert torch.equal(found, expected), options
        gradients = torch.autograd.grad(found.sum(), inputs, materialize_grads=True)
        assert not any(gradient.any() for gradient in gradients), options


@pytest.mark.parametrize("shape", [(0, 9), (2, 0), (0,)], ids=str)
def test_weighted_prototypes_take_an_empty_axis(shape, plain_backend):
    support, weights = torch.ones(*shape, 6, device=DEVICE), torch.ones(shape, device=DEVICE)
    means = ops.prototypes(support, weights.long(), 3, weights=weights, backend=plain_backend)
    assert torch.equal(means.cpu(), torch.zeros(*shape[:-1], 3, 6))


@pytest.mark.parametrize("scale", [torch.tensor(1.0), torch.tensor([1.0, 0.5])], ids=["one scale", "two scales"])
@pytest.mark.parametrize("metric", ["sqeuclidean", "dot"])
def test_smoothed_nca_keeps_its_digits_beside_a_far_row(metric, scale, backend):
    """That row's score against itself dwarfs its other scores, so it must never enter the softmax."""
    planted = make_case(2, 1, 60, 8, 4)
    rows, labels = planted.support, planted.labels
    rows[:, 0] *= 1e5

    def ours(rows, scale):
        options = {"metric": metric, "scale": scale, "label_smoothing": 0.3, "reduction": "none", "backend": backend}
        return ops.nca_loss(rows, labels.to(DEVICE), **options)[:, 0]

    def exact(rows, scale):
        losses = []
        for own_rows, own_labels, own_scale in zip(rows, labels, scale.expand(2), strict=True):
            log_probs = truth.log_probs(own_rows[:1], own_rows[1:], own_labels[1:], 4, metric, own_scale)
            losses.append(functional.cross_entropy(log_probs, own_labels[:1], label_smoothing=0.3))
        return torch.stack(losses)

    found = with_gradients(ours, [rows.to(DEVICE), scale.to(DEVICE)])
    true = with_gradients(exact, [rows.double(), scale.double()])
    for pair in zip(found, true, strict=True):
        assert_near(*pair)
    assert_near(found[1][:, 0], true[1][:, 0])  # the far row's own gradient, which is small beside the others'


@pytest.mark.parametrize("name", OPERATIONS)
def test_weights_and_scales_never_wait_for_the_host(name):
    """The meta device has no values, so whatever would wait for one raises."""
    inputs, labels, targets = case()
    query, support, scale, weights = [x.to("meta").requires_grad_() for x in inputs]
    found = call(name, query, support, labels.to("meta"), targets.to("meta"), 3, scale=scale, weights=weights)
    assert torch.autograd.grad(found.sum(), weights)[0].shape == weights.shape


def test_smoothing_alone_is_pytorchs_and_weights_even_out_classes():
    (query, support, *_), labels, targets = case()
    log_probs = ops.matching_log_probs(query, support, labels, 3, scale=torch.tensor([3.0]))
    expected = functional.cross_entropy(log_probs.mT, targets.expand(2, -1), ignore_index=-1, label_smoothing=0.1)
    torch.testing.assert_close(
        ops.matching_loss(query, support, 7 * labels, 7 * targets, scale=3.0, label_smoothing=0.1), expected
    )
    weights = 1 / labels.clamp(min=0).bincount(labels >= 0).float()[labels]
    flat = ops.matching_log_probs(query[0], support[0], labels, 3, scale=0.0, weights=weights)
    torch.testing.assert_close(flat.exp(), torch.full((5, 3), 1 / 3))
    means = ops.prototypes(torch.tensor([[1.0], [5.0]]), torch.tensor([0, 0]), 2, weights=torch.tensor([3.0, 1.0]))
    assert means.tolist() == [[2.0], [0.0]]


@pytest.mark.parametrize(
    ("named", "message"),
    [
        ({"weights": -torch.ones(9)}, "not be negative"),
        ({"weights": torch.ones(8)}, "one for each row"),
        ({"weights": [1.0] * 9}, "tensor of floats"),
        ({"scale": torch.ones(3)}, "one for each episode"),
        ({"label_smoothing": 1.5}, "from 0 to 1"),
    ],
)
def test_wrong_ones_are_refused(named, message):
    (query, support, *_), labels, targets = case()
    with pytest.raises((TypeError, ValueError), match=message):
        ops.matching_loss(query, support, labels, targets, **named)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_vmap_and_grad_take_every_operation(backend):
    (query, support, *_), labels, targets = case()
    labels, targets = torch.stack([labels, labels.flip(0)]), torch.stack([targets, targets.flip(0)])
    for function in (
        lambda q, s, y, t: ops.matching_log_probs(q, s, y, 3, backend=backend),
        lambda q, s, y, t: ops.proto_log_probs(q, s, y, 3, backend=backend),
        lambda q, s, y, t: ops.matching_loss(q, s, y, t, metric="sqeuclidean", reduction="none", backend=backend),
        lambda q, s, y, t: ops.proto_loss(q, s, y, t, 3, reduction="none", label_smoothing=0.1, backend=backend),
        lambda q, s, y, t: ops.nca_loss(s, y, reduction="none", backend=backend),
        lambda q, s, y, t: ops.prototypes(s, y, 3, backend=backend),
        lambda q, s, y, t: ops.nearest(q, s, 2, backend=backend)[0],
    ):
        torch.testing.assert_close(
            torch.vmap(function)(query, support, labels, targets), function(query, support, labels, targets)
        )
    total = lambda rows: ops.prototypes(rows, labels, 3, backend=backend).square().sum()  # noqa: E731
    torch.testing.assert_close(
        torch.func.grad(total)(support), torch.autograd.grad(total(support.requires_grad_()), support)[0]
    )
    with pytest.raises(BackendError, match=r"torch\.func cannot see"):
        torch.vmap(partial(ops.prototypes, num_classes=3, backend="blocked"))(support, labels)


def test_torch_compile_takes_a_changing_float_scale_once():
    from torch._dynamo.testing import CompileCounterWithBackend

    (query, support, *_), labels, targets = case()
    torch.compiler.reset()
    loss, counter = partial(ops.proto_loss, query, support, labels, targets, 3), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda scale: loss(scale=scale), backend=counter, fullgraph=True)
    for step in range(12):
        torch.testing.assert_close(compiled(0.3 + step), loss(scale=0.3 + step))
    assert counter.frame_count <= 2  # PyTorch first tries any float as a constant


@pytest.mark.parametrize("backend", ["auto", "blocked", "reference", "triton"])
def test_rows_far_from_the_usual_get_the_answer_of_float64(backend, monkeypatch):
    if backend == "triton":
        pytest.importorskip("triton")
        from fsl_kernels.fused import tiles

        if DEVICE.type == "cpu":  # the interpreter's time goes by the number of steps
            monkeypatch.setattr(tiles, "TABLE", [("means", *"****", tiles.Tile(16, 4096, 4, 2)), *tiles.TABLE])
    device = "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"
    (query, support, *_), labels, _ = case()
    query, support, labels = (x.to(device) for x in (query, support, labels))

    def check(function, query, support):
        expected = function(query.double(), support.double(), labels, 3)
        torch.testing.assert_close(
            function(query, support, labels, 3, backend=backend).double(), expected, rtol=1e-5, atol=1e-5
        )

    check(ops.proto_log_probs, query + 1e6, support + 1e6)
    weights = torch.linspace(0.5, 2, len(labels), device=device)
    for function in (ops.proto_log_probs, ops.matching_log_probs):
        check(partial(function, metric="sqeuclidean", scale=1.0, weights=weights), query + 1e6, support + 1e6)
    for factor in (1e20, 1e-25):
        check(ops.matching_log_probs, query * factor, support * factor)
        check(partial(ops.proto_log_probs, metric="cosine"), query * factor, support * factor)
    equal = torch.full((100_000, 2), 60_000, dtype=torch.float16, device=device)
    assert ops.prototypes(equal, labels.new_zeros(100_000), 1, backend=backend).tolist() == [[60_000] * 2]


@pytest.mark.parametrize(
    ("backend", "can_read"), [("auto", True), ("blocked", True), ("blocked", False), ("reference", True)]
)
def test_one_large_class_among_small_ones_keeps_its_digits(backend, can_read, monkeypatch):
    if not can_read:  # as on a GPU
        monkeypatch.setattr("fsl_kernels.blocked.means.can_read", lambda counts: False)
    labels = torch.arange(20_000).repeat(2, 1) % 100
    labels[1, 100:] = 99
    means = ops.prototypes(torch.full((2, 20_000, 2), 0.1), labels, 100, backend=backend)
    torch.testing.assert_close(means, torch.full_like(means, 0.1), rtol=1e-6, atol=0)


def test_a_support_set_refuses_a_scale_for_each_episode():
    support = ops.prepare(torch.eye(3), torch.arange(3), 3)
    with pytest.raises(ValueError, match="takes one scale"):
        support.log_probs(torch.ones(2, 1, 3), torch.ones(2))


def test_vmap_takes_mapped_labels_with_smoothing():
    rows, labels = (
        torch.randn(2, 6, 4, generator=torch.Generator().manual_seed(0)),
        torch.tensor([[7, 0, 7, 0, 3, -1]] * 2),
    )

    def losses(x, y):
        return ops.matching_loss(x, x, y, y, label_smoothing=0.1) + ops.nca_loss(x, y, label_smoothing=0.1)

    torch.testing.assert_close(torch.vmap(losses)(rows, labels), torch.stack(list(map(losses, rows, labels))))
