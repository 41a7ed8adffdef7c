"""The simulated GPU itself: it must catch planted faults, allow what a GPU allows, and leave nothing behind."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from fsl_fast._utils.cuda_graphs import capture_graph
from fsl_kernels import ops
from tests.simulated_gpu import GPU, memory, queue, simulated_gpu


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
    plans = pytest.importorskip("fsl_kernels.fused.plans")
    rows, labels, scale = torch.eye(3, device=simulated), torch.arange(3, device=simulated), torch.ones(())
    assert ops.matching_loss(rows, rows, labels, labels, scale=scale).isfinite()  # the operation moves it
    run = plans.Plan.run
    monkeypatch.setattr(plans.Plan, "run", lambda plan, query, *rest: run(plan, query.cpu(), *rest))
    with pytest.raises(ValueError, match="query cannot be accessed"):
        ops.matching_loss(rows, rows, labels, labels)


def test_a_graph_does_nothing_until_it_is_replayed_and_freezes_pythons_values(gpu):
    total, amounts = torch.zeros((), device=gpu), iter([1, 10, 100])
    graph, doubled = capture_graph(lambda: total.add_(next(amounts)) * 2, lambda: None, gpu)
    assert total.item() == 0
    graph.replay()
    graph.replay()
    assert (total.item(), doubled.item()) == (2, 4)


WAITS = {
    "item": lambda rows: rows.sum().item(),
    "a condition": lambda rows: bool(rows.isfinite().all()),
    "a mask": lambda rows: rows[rows > 0],
    "a download": lambda rows: rows.cpu(),
    "an upload": lambda rows: torch.ones(3).to(rows.device),
    "a list": lambda rows: torch.tensor([1, 2], device=rows.device),
    "pinned, but blocking": lambda rows: torch.ones(3).pin_memory().to(rows.device),
    "non-blocking, but not pinned": lambda rows: torch.ones(3).to(rows.device, non_blocking=True),
    "into memory that is not pinned": lambda rows: torch.empty(3, 3).copy_(rows, non_blocking=True),
    "an event with nothing behind it": lambda rows: recorded().synchronize(),
}


def recorded():
    event = torch.cuda.Event()
    event.record()
    return event


@pytest.mark.parametrize("wait", WAITS)
def test_it_counts_the_waits_that_would_idle_a_gpu(wait, simulated):
    WAITS[wait](torch.eye(3, device=simulated))
    assert len(queue.stalls) == 1


def test_pinned_copies_and_a_wait_with_work_behind_it_do_not_count(simulated):
    rows = torch.ones(3, pin_memory=True).to(simulated, non_blocking=True)
    doubled, event = (2 * rows).to("cpu", non_blocking=True), recorded()
    rows.add_(1)
    event.synchronize()
    assert doubled.is_pinned() and doubled.tolist() == [2, 2, 2] and queue.stalls == []


@pytest.mark.parametrize("read", [torch.Tensor.tolist, torch.Tensor.numpy, torch.clone, lambda rows: float(rows[0])])
def test_a_download_may_not_be_read_before_its_own_event(read, simulated):
    too_early = recorded()
    rows = torch.ones(3, device=simulated).to("cpu", non_blocking=True)
    too_early.synchronize()
    torch.cuda.Event().synchronize()
    with pytest.raises(RuntimeError, match="destination of an asynchronous copy"):
        read(rows)


@pytest.mark.parametrize("write", [torch.Tensor.zero_, lambda rows: rows.numpy().fill(0)])
def test_the_source_of_an_upload_may_not_be_reused_before_a_wait(write, simulated):
    source = torch.ones(3).pin_memory()
    source.to(simulated, non_blocking=True)
    write(source)
    with pytest.raises(RuntimeError, match="source of an asynchronous copy"):
        torch.cuda.synchronize()


def test_its_memory_runs_out_and_comes_back(simulated):
    with memory.limited(1000):
        rows = torch.ones(200, device=simulated)
        assert rows[:100].add_(1).is_cuda and torch.cuda.mem_get_info()[0] == 200
        with pytest.raises(torch.OutOfMemoryError):
            rows + 1
        del rows
        assert torch.cuda.mem_get_info()[0] == 1000 and memory.refusals == 1


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU is in use already")
def test_it_leaves_nothing_behind():
    with simulated_gpu():
        rows = torch.eye(3, device=GPU)
    assert not torch.cuda.is_available() and (rows + torch.ones(3)).is_cpu and torch.Generator is torch._C.Generator
