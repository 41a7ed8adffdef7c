"""Attention: a running softmax over the blocks, and what the backward pass needs to know about it."""

import torch
from torch import Tensor

from fsl_kernels.arguments import can_read
from fsl_kernels.blocked.blocks import Blocks, SupportBlock, exp_
from fsl_kernels.blocked.products import add_products_
from fsl_kernels.problem import Problem, Saved, slices, sum_dtype

CPU_RUN = 512  # rows in one product: a CPU's libraries add them up one by one, which loses digits


def solve(problem: Problem) -> tuple[Tensor, Saved]:
    assert problem.values is not None
    episodes, queries, rows, _ = problem.sizes
    blocks, dtype = Blocks(problem), problem.result_dtype
    run = min(CPU_RUN, blocks.rows) if problem.query.is_cpu else blocks.rows
    maxima = problem.query.new_full((episodes, queries, 1), torch.finfo(dtype).min, dtype=dtype)
    totals = maxima.new_zeros(maxima.shape, dtype=sum_dtype(maxima, rows // run))
    sums = totals.new_zeros(episodes, queries, problem.num_classes)
    for block in blocks.support_blocks():
        values = problem.values[block.episodes, block.span].to(dtype)
        for span, query_rows in blocks.query_blocks(block.episodes):
            own = block.episodes, span
            scores = blocks.scores(block, span, query_rows).mT
            new_maxima = torch.maximum(maxima[own], scores.amax(2, keepdim=True))
            ratios, shares = exp_(maxima[own] - new_maxima), exp_(scores.sub_(new_maxima))
            maxima[own] = new_maxima
            totals[own].mul_(ratios).add_(shares.sum(2, keepdim=True))
            own_sums = sums[own].mul_(ratios)
            for some in slices(values.shape[1], run):
                own_sums.add_(shares[..., some] @ values[:, some])
    result = (sums / totals).to(dtype)
    return result, Saved(torch.cat([result, maxima, totals.to(dtype)], -1))


class AttentionWeights:
    """The scores' gradients, or weights: `share · upstream · (value − result)`. It adds up the values' gradient too."""

    def __init__(self, blocks: Blocks, saved: Saved, upstream: Tensor, needs_values: bool) -> None:
        values = blocks.problem.values
        assert values is not None and saved.lse is not None
        result, self._maxima, totals = saved.lse[..., :-2], saved.lse[..., -2], saved.lse[..., -1:]
        self._blocks, self._values = blocks, values
        self._upstream = upstream / totals  # which spares each share that division
        self._means = (self._upstream * result).sum(-1)
        # Where one row has all the attention, its value is the result, but the two products are rounded differently.
        noise = 4 * torch.finfo(result.dtype).eps * (self._upstream * result).abs().sum(-1)
        self._noise = noise.where(totals[..., 0] == 1, 0)
        self._has_noise = not can_read(noise) or bool(self._noise.any())
        self._gradient = result.new_zeros(values.shape) if needs_values else None

    def top_scores(self) -> Tensor:
        return self._maxima

    def start(self, block: SupportBlock) -> None:
        self._block_values = self._values[block.episodes, block.span].to(self._upstream.dtype)

    def weigh_(self, scores: Tensor, block: SupportBlock, span: slice) -> Tensor:
        upstream = self._upstream[block.episodes, span]
        shares = exp_(scores.sub_(self._maxima[block.episodes, None, span]).clamp_(max=0))
        if self._gradient is not None:
            add_products_(self._gradient[block.episodes, block.span], shares, upstream)
        products = torch.bmm(self._block_values, upstream.mT, out=self._blocks.buffer("spread", *shares.shape))
        products.sub_(self._means[block.episodes, None, span])
        if self._has_noise:
            products.masked_fill_(products.abs() < self._noise[block.episodes, None, span], 0)
        return shares.mul_(products)

    def values_gradient(self) -> Tensor | None:
        return None if self._gradient is None else self._gradient.to(self._values.dtype)
