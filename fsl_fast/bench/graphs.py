"""A call as a CUDA graph, which takes the cost of launching from Python out of it."""

import torch
from torch import Tensor

from fsl_fast._utils.cuda_graphs import capture_graph
from fsl_fast.bench.inputs import Call

WARM_UP_CALLS = 2


def capture(call: Call, device: torch.device) -> Call:
    """Raises RuntimeError if `call` cannot be captured. Each replay overwrites the results of the last."""

    def warm_up() -> None:
        for _ in range(WARM_UP_CALLS):
            call()

    graph, results = capture_graph(call, warm_up, device)
    for result in results:  # or what the warm-up left in that memory could pass for a replay's work
        result.fill_(torch.nan if result.is_floating_point() else 0)

    def replay(call: Call = call) -> tuple[Tensor, ...]:  # the graph holds only addresses, so keep their owner alive
        graph.replay()
        return results

    return replay
