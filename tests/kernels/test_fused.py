"""What is particular to the Triton backend: its loads, its merges, its offsets and its centre."""

import math
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from fsl_kernels import fused, ops, reference
from fsl_kernels.fused import centres, gpu, grouping, means, normalise, plans, terms, tiles
from fsl_kernels.fused.shapes import Shape
from tests.kernels import watch
from tests.kernels.cases import DEVICE, assert_matches_truth, assert_near, call, expected, make_case

interpreted = pytest.mark.skipif(not gpu.INTERPRETED, reason="counts the interpreter's launches and loads")


@pytest.fixture
def loads(monkeypatch):
    """For each name of a kernel's argument, how many loads each program has made from it."""
    counts, touch = defaultdict(Counter), watch.Region.touch

    def counted(region, addresses, program, is_store):
        counts[region.name][program] += not is_store
        touch(region, addresses, program, is_store)

    monkeypatch.setattr(watch.Region, "touch", counted)
    return counts


@interpreted
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 64), (torch.bfloat16, 128)])
@pytest.mark.parametrize("operation", ["matching_loss", "matching_log_probs", "prepared", "nearest", "attention"])
def test_the_queries_are_loaded_once_if_one_step_takes_them_whole(operation, dtype, width, loads, monkeypatch):
    monkeypatch.setattr(tiles, "split", lambda steps, *_: (1, steps))
    query, support, labels, targets = make_case(1, 3, 140, width, 20).to(dtype).on_device()
    if operation == "nearest":
        ops.nearest(query, support, 2, backend="triton")
    else:
        call(operation, query, support, labels, targets, 20, backend="triton")
    assert loads["support"][1] > 1
    assert loads["query"] == {1: 1}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rows", [1, 2, 8, 150])
@pytest.mark.parametrize("rows_per_program", [128, 1024], ids=["split", "one launch"])
def test_the_centre_is_the_median_wherever_taking_it_off_is_exact(rows_per_program, rows, dtype, monkeypatch):
    monkeypatch.setattr(centres, "ROWS_PER_PROGRAM", rows_per_program)
    case = make_case(rows=rows, width=40)
    case.support[..., ::2] += 30
    case.support[:, -1, 1::4] += 30
    case.support[:, :-1, 1::4] += 10
    case.labels[:, -1], case.support[:, :-1][case.labels[:, :-1] < 0] = 0, 1000
    _, support, labels, _ = case.to(dtype).on_device()
    found = fused.centre(support, labels)
    median = reference.find_centre(support, labels)
    near = ((support - median[:, None]).abs() < median[:, None].abs() / 2) | (labels[..., None] < 0)
    assert torch.equal(found.float(), median if dtype == torch.float32 else median.where(near.all(1), 0))
    assert (found[:, ::2] > 29).all()
    if dtype != torch.float32:
        moved = support.double() - found[:, None].double()
        assert torch.equal(moved.to(dtype).double()[labels >= 0], moved[labels >= 0])


def test_any_of_many_splits_can_forbid_a_centre(monkeypatch):
    monkeypatch.setattr(centres, "ROWS_PER_PROGRAM", 128)
    step = centres.SPLITS.value
    splits = [0, step - 1, step, step + 1]  # at both ends of the first step of their comparison, and in the second
    support = torch.full((1, 128 * (step + 2), 5), 30.0, dtype=torch.float16, device=DEVICE)
    for dim, split in enumerate(splits):
        support[0, 128 * split + 7, dim] = 0
    labels = torch.zeros(support.shape[:2], dtype=torch.int64, device=DEVICE)
    assert fused.centre(support, labels).tolist() == [[0, 0, 0, 0, 30]]


@pytest.mark.parametrize("operation", ["matching_loss", "proto_loss"])
def test_the_centre_and_the_means_beyond_an_episodes_size(operation, monkeypatch):
    monkeypatch.setattr(centres, "ROWS_PER_PROGRAM", 128)
    monkeypatch.setattr(means, "MAX_CLASSES", 2)
    case = make_case(queries=4, rows=140, width=80)
    case.query, case.support = case.query + 30, case.support + 30
    assert_matches_truth(operation, case.to(torch.float16), "triton", "sqeuclidean", tolerance=1e-4)


def group(labels, classes):
    """The table, each class's first column and the largest label."""
    rows = torch.zeros(*labels.shape, 1, device=DEVICE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fsl_kernels.fused.steps.plan_preparation", lambda *_, **__: None)
        return fused.prepare(rows, labels.to(DEVICE), classes, "dot", None).groups


@pytest.mark.parametrize("counts", [[1000, 1, 0, 33], [0, 0, 5], [64] * 3, [0, 0], [1, 0, 40, 33] * 4, [2] * 35])
def test_columns_hold_each_row_once_and_one_class_each(counts, monkeypatch):
    monkeypatch.setattr(grouping, "BLOCK", 16)
    labels = torch.cat([torch.full((7,), -1), torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))])
    table, first_of_class, _ = (x.cpu() for x in group(labels[None], len(counts)))
    members = [list(range(first, first + step * length, step)) for first, step, length in table[0].T.tolist()]
    assert sorted(row for column in members for row in column) == list(range(7, len(labels)))
    assert max(map(len, members)) <= grouping.column_length(len(labels))
    for label, (first, last) in enumerate(zip(first_of_class[0, :-1], first_of_class[0, 1:], strict=True)):
        assert all((labels[column] == label).all() for column in members[first:last])


def merge_random_parts(counts, queries, splits):
    """Checks the merge for episodes whose classes have these numbers of rows."""
    classes = len(counts[0])
    labels = torch.stack([torch.arange(classes).repeat_interleave(torch.tensor(each)) for each in counts])
    table, first_of_class, largest_label = group(labels, classes)
    shape = (len(counts), queries, table.shape[2], splits)
    parts = 3 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    plan, rows = plans.Plan(DEVICE), (len(counts), queries, 1)
    given = plan.given(torch.float32), plan.given(torch.int32), plan.given(torch.int64)
    out = normalise.LogProbBuffers(
        plan.output(len(counts), queries, classes),
        plan.output(len(counts), queries, classes),
        plan.scratch(len(counts) * terms.QUERY_PLANES.value * terms.plane_length(queries)),
    )
    sizes = Shape(DEVICE, rows, rows, torch.float32, torch.float32, torch.int64, 2, classes=classes)
    normalise.plan_normalise(plan, sizes, normalise.Parts(given[0], *shape[2:], *given[1:]), out)
    log_probs, lse = plan.build().run(parts.to(DEVICE) / math.log(2), first_of_class, largest_label)
    for episode, widths in enumerate(first_of_class.diff().tolist()):
        of_classes = parts[episode, :, : sum(widths)].double().split(widths, 1)
        true = torch.stack([some.logsumexp((1, 2)) for some in of_classes], 1)
        assert_near(lse[episode].cpu() * math.log(2), true)
        assert_near(log_probs[episode].cpu(), true.log_softmax(1))


@pytest.mark.gpu_check
def test_large_classes_are_merged_wherever_they_lie():
    """Of equal size, after an empty class, at either end of a tile of classes, and elsewhere in the next episode."""
    counts = [20_000, 0, 20_000, *[3] * 124, 9000, 5000, 0, 7, 3000]
    merge_random_parts([counts, counts[::-1]], queries=3, splits=3)


@interpreted
@pytest.mark.parametrize(
    ("counts", "splits", "max_steps"),
    [
        ([65] * 1000, 1, 8),
        ([64_537] + [1] * 999, 1, 12),
        ([8754 // rank for rank in range(1, 1001)], 1, 24),
        ([10_000] * 100, 15, 20),
        ([999_901] + [1] * 99, 15, 16),
    ],
    ids=["even", "one large", "Zipf", "even, split", "one large, split"],
)
def test_the_merge_takes_few_steps_however_skewed_the_classes(counts, splits, max_steps, loads):
    merge_random_parts([counts], queries=1, splits=splits)
    assert loads["parts"][1] <= max_steps


def test_one_class_with_most_of_the_rows(monkeypatch):
    monkeypatch.setattr(grouping, "MIN_LENGTH", 2)
    case = make_case(episodes=1, queries=3, rows=120, classes=20)
    case.labels[:, 20:] = 7
    assert_matches_truth("prepared", case, "triton", "cosine")


def test_tf32_only_where_the_user_allowed_it(monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Properties(90, 132))
    query, support, labels, targets = make_case().on_device()

    def precisions(dtype):
        with plans.dry_run() as launches:
            ops.matching_loss(query.to(dtype), support.to(dtype), labels, targets, **options)
        return {launch.arguments["PRECISION"] for launch in launches if "PRECISION" in launch.arguments}

    options = {"metric": "sqeuclidean", "backend": "triton"}
    assert precisions(torch.float32) == {"tf32x3"}
    before = torch.backends.cuda.matmul.fp32_precision  # monkeypatch cannot undo this property
    torch.backends.cuda.matmul.fp32_precision = "tf32"
    try:
        assert precisions(torch.float32) == {"tf32"}
        assert precisions(torch.bfloat16) == {"tf32x3"}  # these rows are centred in float32, which the user never sees
    finally:
        torch.backends.cuda.matmul.fp32_precision = before


def test_few_queries_split_the_support_axis_to_fill_the_gpu(monkeypatch):
    monkeypatch.setattr(gpu, "describe", lambda device: gpu.Properties(90, 132))
    tile = tiles.Tile(128, 128, 8, 3)
    assert tiles.split(512, 8, tile, DEVICE) == (32, 16)
    assert tiles.split(2048, 16, tile, DEVICE) == (16, 128)  # a 17th part would start a third wave
    assert tiles.split(512, 136, tile, DEVICE) == (3, 171)
    assert tiles.split(512, 264, tile, DEVICE) == (1, 512)


@pytest.mark.unwatched
@pytest.mark.parametrize("operation", ["matching_log_probs", "matching_loss", "proto_loss"])
def test_offsets_beyond_32_bits(operation, monkeypatch):
    """Only the last of 2²⁰ + 1 episodes holds data. The interpreter skips the others' programs and pages."""
    episodes, rows, width, dtype = 2**20 + 1, 32, 64, torch.float16
    if DEVICE.type == "cuda" and torch.cuda.mem_get_info()[0] < 30e9:
        pytest.skip("needs 30 GB on the GPU")
    if DEVICE.type == "cpu":
        monkeypatch.setattr(gpu, "launch", launch_last_episode(episodes))
    case = make_case(1, 1, rows, width, classes=2, padding=False).to(dtype)
    case.targets = 1 - case.targets  # so that the loss and its gradient are far from zero
    query, support, labels, targets = (
        torch.empty(episodes, *x.shape[1:], dtype=x.dtype, device=DEVICE) for x in case.on_device()
    )
    labels.zero_(), targets.zero_()
    query[-1], support[-1], labels[-1], targets[-1] = (x[0] for x in case.on_device())
    assert support.numel() > 2**31
    result = call(
        operation,
        query,
        support.requires_grad_(),
        labels,
        targets,
        2,
        "none",
        metric="sqeuclidean",
        scale=case.scale,
        backend="triton",
    )
    upstream = torch.ones_like(result)
    small = expected(operation, case, "sqeuclidean", upstream=upstream[:1].cpu())
    assert_near(result[-1:].detach().cpu(), small[0])
    assert_near(torch.autograd.grad(result, support, upstream)[0][-1:].cpu(), small[2], tolerance=1e-3)


def launch_last_episode(episodes):
    def launch(kernel, programs, device, **arguments):
        chosen = [0, *range(programs - gpu.cdiv(programs, episodes), programs)]  # the first writes a loss's divisor

        def program_id(builder, axis):
            return TensorHandle(np.array([chosen[builder.grid_idx[0]]], np.int32), tl.int32)

        with pytest.MonkeyPatch.context() as patch, np.errstate(all="ignore"):
            patch.setattr(InterpreterBuilder, "create_get_program_id", program_id)
            kernel[(len(chosen),)](**arguments)

    return launch
