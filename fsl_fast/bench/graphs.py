"""A call as a CUDA graph, which takes the cost of launching from Python out of it."""

import torch
from torch import Tensor

from fsl_fast.bench.inputs import Call

WARM_UP_CALLS = 2


def capture(call: Call, device: torch.device) -> Call:
    """Raises RuntimeError if `call` cannot be captured. Each replay overwrites the results of the last."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
    generator = torch.cuda.default_generators[device.index]
    random_state = generator.clone_state()
    torch.cuda.synchronize(device)
    # This outer context restores the caller's stream, which `torch.cuda.graph` does not do when it fails.
    with torch.cuda.stream(stream):
        for _ in range(WARM_UP_CALLS):  # libraries allocate a workspace for each stream on first use
            call()
        try:
            with torch.cuda.graph(graph, stream=stream):
                results = call()
        except RuntimeError:
            generator.graphsafe_set_state(random_state)  # a failed capture leaves the generator unusable
            raise
    torch.cuda.synchronize(device)
    for result in results:  # or what the warm-up left in that memory could pass for a replay's work
        result.fill_(torch.nan if result.is_floating_point() else 0)

    def replay(call: Call = call) -> tuple[Tensor, ...]:  # the graph holds only addresses, so keep their owner alive
        graph.replay()
        return results

    return replay
