"""The whole step as one CUDA graph: a Conv-4 step is so short that launching its kernels costs more than they do."""

import warnings
from collections.abc import Callable

from torch import Tensor

from fsl_fast._utils.cuda_graphs import capture_graph
from fsl_fast.training.step import Step

WARM_UP_STEPS = 3


def graphed(step: Step) -> Callable[[], Tensor]:
    """Return a function that does what `step` does. On a GPU each call overwrites the tensor that the last returned."""
    # Images in a memory-mapped file are gathered by the host, which a graph cannot do.
    if step.device.type != "cuda" or not isinstance(step.sampler.data.images, Tensor):
        return step
    try:
        return _capture(step)
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        warnings.warn(f"The step cannot be captured as a CUDA graph, so it runs without one: {cause}", stacklevel=2)
        return step


def _capture(step: Step) -> Callable[[], Tensor]:
    def warm_up() -> None:
        with step.rolled_back():
            for _ in range(WARM_UP_STEPS):
                step()
        step.optimizer.zero_grad()

    def call() -> Tensor:
        # A fused update ignores this flag, but Adam refuses a capture without it, and warns outside one with it.
        for group in step.optimizer.param_groups:
            group["capturable"] = True
        try:
            return step()
        finally:
            for group in step.optimizer.param_groups:
                group["capturable"] = False

    graph, loss = capture_graph(call, warm_up, step.device)

    def replay(step: Step = step) -> Tensor:  # the graph holds only addresses, so keep their owner alive
        graph.replay()
        return loss

    return replay
