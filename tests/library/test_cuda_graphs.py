"""A capture that fails must leave the GPU as it found it."""

import pytest
import torch

from fsl_fast._utils.cuda_graphs import capture_graph
from tests import simulated_gpu


def interrupt(rows):
    raise KeyboardInterrupt


def wait_on_another_stream(rows):
    try:
        rows.sum().item()
    finally:
        torch.cuda.set_stream(torch.cuda.Stream())


FAULTS = {
    "item": lambda rows: rows.sum().item(),
    "mask": lambda rows: rows[rows > 0],
    "download": lambda rows: rows.cpu(),
    "upload": lambda rows: torch.tensor([1.0, 2.0], device=rows.device),
    "interrupt": interrupt,
    "another stream": wait_on_another_stream,
}


@pytest.mark.parametrize("fault", FAULTS)
def test_after_a_failed_capture_the_gpu_works_and_captures_again(fault, gpu):
    rows, stream = torch.eye(3, device=gpu), torch.cuda.current_stream()
    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else RuntimeError) as failure:
        capture_graph(lambda: FAULTS[fault](rows * 2), lambda: None, gpu)
    assert "previous error" not in str(failure.value)  # the cause, and not what ending the capture then says
    assert torch.cuda.current_stream() == stream and not simulated_gpu.state.capture and not simulated_gpu.state.pools
    assert torch.rand(3, device=gpu).max().item() < 1
    graph, total = capture_graph(rows.sum, rows.sum, gpu)
    graph.replay()
    assert total.item() == 3
