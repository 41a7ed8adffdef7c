"""The linear layer in 8 bits, in each instruction set that this processor has."""

from math import inf, nan

import pytest
import torch
from torch.nn import functional

from fsl_kernels.native import library
from fsl_kernels.native.int8 import Int8Linear

pytestmark = pytest.mark.unwatched


@pytest.fixture(autouse=True, params=library.instruction_sets())
def native(request, monkeypatch):
    chosen = library.load(request.param)  # never skipped: a wrong kernel also fails to load
    monkeypatch.setattr(library, "current", lambda: chosen)
    return request.param


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed + shape[0]))


@pytest.mark.parametrize(("count", "inputs", "outputs"), [(1, 32, 32), (5, 96, 64), (131, 384, 160), (66, 1536, 32)])
def test_native_int8_is_as_near_as_rounding_allows(count, inputs, outputs):
    rows, weight, bias = randn(count, inputs) + 2, randn(outputs, inputs, seed=1), randn(outputs, seed=2)
    rows *= torch.logspace(-3, 3, count)[:, None]  # each row has its own range
    found, truth = Int8Linear(weight, bias)(rows), functional.linear(rows.double(), weight.double(), bias.double())
    assert ((found - truth).norm(dim=1) < 0.025 * (truth - bias).norm(dim=1)).all()


@pytest.mark.parametrize("count", [1, 7, 8, 9, 131])
def test_native_int8_is_exact_on_whole_numbers_that_span_the_ranges(count):
    generator = torch.Generator().manual_seed(count)
    rows = torch.randint(256, (count, 96), generator=generator).float()
    weight = torch.randint(-31, 32, (64, 96), generator=generator).float()
    rows[:, :2], weight[:, :8] = torch.tensor([0.0, 255]), 126 * torch.eye(8)[1]
    rows -= 100 + torch.arange(count)[:, None]  # each row has its own lowest value
    assert Int8Linear(weight, None)(rows).equal((rows.double() @ weight.double().T).float())


def test_native_int8_gives_the_same_bits_with_avx512_as_with_avx2(native, monkeypatch):
    if native != "avx512":
        pytest.skip("compares the AVX-512 build")
    weight, bias, rows = randn(160, 384), randn(160), randn(131, 384)
    found = Int8Linear(weight, bias)(rows)
    monkeypatch.setattr(library, "current", lambda: library.load("avx2"))
    assert Int8Linear(weight, bias)(rows).equal(found)


@pytest.mark.parametrize("sign", [1, -1])
def test_native_int8_does_not_overflow_where_all_products_are_largest(sign):
    rows = torch.ones(3, 2048).index_fill(1, torch.tensor([0]), 0)
    found = Int8Linear(torch.full((32, 2048), float(sign)), None)(rows)
    torch.testing.assert_close(found, torch.full((3, 32), sign * 2047.0), rtol=0.02, atol=0)


def test_native_int8_gelu_is_exact():
    layer, rows = Int8Linear(randn(64, 32), randn(64)), randn(50, 32)
    torch.testing.assert_close(layer(rows, gelu=True), functional.gelu(layer(rows)), rtol=0, atol=5e-6)


def test_native_int8_rows_depend_neither_on_each_other_nor_on_threads(monkeypatch):
    layer, rows = Int8Linear(randn(32, 64), None), randn(2, 70, 128)[..., ::2]
    whole = layer(rows)
    assert layer(rows[1, 7]).equal(whole[1, 7]) and layer(rows[:0]).shape == (0, 70, 32)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 5)
    assert layer(rows).equal(whole)


@pytest.mark.parametrize("value", [nan, inf, -inf])
def test_native_int8_does_not_hide_what_is_not_finite(value):
    rows, weight = randn(3, 32), randn(32, 32)
    rows[1, 5] = weight[2, 9] = value
    is_finite = Int8Linear(weight, None)(rows).isfinite()
    assert not is_finite[1].any() and not is_finite[:, 2].any() and is_finite.sum() == 2 * 31


def test_native_int8_takes_constant_rows_and_refuses_other_shapes():
    layer = Int8Linear(torch.zeros(32, 32), bias := randn(32))
    assert layer(torch.zeros(32)).equal(bias)
    with pytest.raises(ValueError, match="rows of 32 values"):
        layer(torch.zeros(64))
    with pytest.raises(ValueError, match="no int8 layer"):
        Int8Linear(torch.zeros(32, 40), None)
