"""The simulated GPU itself: it must catch planted faults, allow what a GPU allows, and leave nothing behind."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fsl_fast._utils.cuda_graphs import capture_graph
from fsl_kernels import ops
from tests.simulated_gpu import GPU, simulated_gpu


class StrayInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, rows):
        return rows.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * torch.ones(3)


def in_a_thread(function):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function).result()


FAULTS = {
    "a sum": lambda rows: rows + torch.ones(3),
    "a view": lambda rows: rows.T[0] + torch.ones(3),
    "a product": lambda rows: torch.ones(3, 3) @ rows,
    "a stack of numbers": lambda rows: torch.stack([rows.sum(), torch.ones(())]),
    "a sum kept on the host": lambda rows: torch.zeros(()).add_(rows.sum()),
    "the GPU's indices": lambda rows: torch.ones(3)[rows.argmax(0)],
    "index_select": lambda rows: rows.index_select(0, torch.arange(2)),
    "a layer": lambda rows: torch.nn.Linear(3, 3)(rows),
    "a copy on the host": lambda rows: rows.cpu() + rows,
    "a backward pass": lambda rows: StrayInBackward.apply(rows.requires_grad_()).sum().backward(),
    "a thread": lambda rows: in_a_thread(lambda: rows + torch.ones(3)),
    "a generator": lambda rows: torch.rand(3, device=rows.device, generator=torch.Generator()),
    "numpy": lambda rows: rows.numpy(),
    "asarray": lambda rows: np.asarray(rows * 2),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_refuses_what_a_gpu_refuses(fault, gpu):
    FAULTS[fault](torch.eye(3))
    with pytest.raises((RuntimeError, TypeError), match=r"device"):
        FAULTS[fault](torch.eye(3, device=gpu))


def test_it_allows_what_a_gpu_allows(gpu):
    on_host = torch.eye(3, requires_grad=True)
    rows, layer = on_host.to(gpu), torch.nn.Linear(3, 3).to(gpu)
    loss = (layer(rows)[torch.arange(2)] * torch.tensor(2.0)).sum()
    loss.backward()
    made = [loss, layer.weight.grad, rows.new_zeros(2), torch.tensor([1], device="cuda"), torch.ones(3).to(rows)]
    assert {tensor.device for tensor in made} == {gpu} and loss.is_cuda and not loss.is_cpu
    assert on_host.is_cpu and on_host.grad.is_cpu and torch.empty(3, 3).copy_(rows.detach()).numpy().trace() == 3


def test_a_kernel_refuses_a_tensor_of_the_host(simulated, monkeypatch):
    pytest.importorskip("triton")
    stray = {"learned_scale": torch.ones(()), "fixed_scale": 1.0}
    monkeypatch.setattr("fsl_kernels.fused.scoring.scale_operands", lambda problem: stray)
    rows, labels = torch.eye(3, device=simulated), torch.arange(3, device=simulated)
    with pytest.raises(ValueError, match="learned_scale cannot be accessed"):
        ops.matching_loss(rows, rows, labels, labels)


def test_a_graph_does_nothing_until_it_is_replayed_and_freezes_pythons_values(gpu):
    total, amounts = torch.zeros((), device=gpu), iter([1, 10, 100])
    graph, doubled = capture_graph(lambda: total.add_(next(amounts)) * 2, lambda: None, gpu)
    assert total.item() == 0
    graph.replay()
    graph.replay()
    assert (total.item(), doubled.item()) == (2, 4)


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is in use already")
def test_it_leaves_nothing_behind():
    with simulated_gpu():
        rows = torch.eye(3, device=GPU)
    assert not torch.cuda.is_available() and (rows + torch.ones(3)).is_cpu and torch.Generator is torch._C.Generator
