"""The operations in C++, for CPUs. src/ is the source, and calls.py the way into it."""

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fsl_kernels import reference
from fsl_kernels.native import calls, library
from fsl_kernels.problem import Gradients, Needs, Prepared, Problem, Prototypes, Saved, Task, take_rows


def why_not(device: torch.device, dtype: torch.dtype) -> str | None:
    if device != calls.CPU and device.type != "cpu":
        return f"the tensors are on {device}, and it runs on a CPU"
    if dtype is torch.float64:
        return "it takes float32, float16 and bfloat16; float64 needs the blocked or the reference backend"
    # These follow PyTorch's operators, and would miss the compiled code in silence. torch.compile is told about it.
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing() or forward_ad._current_level >= 0:
        return "a dispatch mode, torch.jit.trace or forward-mode differentiation cannot see inside it"
    if torch.compiler.is_exporting():
        return "an exported program may run where it is not built"
    return library.failure()


def centre(support: Tensor, labels: Tensor) -> Tensor:
    found = calls.empty(support.shape[0], support.shape[2])
    _on_rows("fsl_centre", support, labels, 0, found)
    return found


def solve(problem: Problem, reduction: str) -> tuple[Tensor, Saved]:
    result, lse, _ = calls.forward(*_arguments(problem, reduction), save=True, may_keep=False)
    assert lse is not None
    if problem.targets is None:
        return result, Saved(lse)
    return result, Saved(lse, reference.loss_divisor(reference.counted_queries(problem, lse), reduction, lse.dtype))


def gradients(problem: Problem, saved: Saved, upstream: Tensor, needs: Needs) -> Gradients:
    assert saved.lse is not None
    if problem.targets is not None:
        assert saved.divisor is not None
        upstream = upstream / saved.divisor
    arguments = _arguments(problem, "none" if upstream.ndim else "sum")
    query, support, scale, values = calls.backward(*arguments, saved.lse, upstream, needs)
    return (
        None if query is None else query.to(problem.query.dtype),
        None if support is None else support.to(problem.support.dtype),
        scale,
        None if values is None or problem.values is None else values.to(problem.values.dtype),
    )


def prototypes(support: Tensor, labels: Tensor, num_classes: int, origin: Tensor | None) -> Prototypes:
    means = calls.empty(support.shape[0], num_classes, support.shape[2])
    counts = calls.empty(support.shape[0], num_classes, dtype=torch.int64)
    _on_rows("fsl_prototypes", support, labels, num_classes, means, counts, origin=origin)
    return Prototypes(means, counts, reference.class_labels(counts))


def unit_prototypes(support: Tensor, labels: Tensor, num_classes: int) -> Tensor:
    """Return the class means of `[S, D]` rows at unit length, with no copy of them."""
    means, counts = calls.empty(num_classes, support.shape[1]), calls.empty(num_classes, dtype=torch.int64)
    task = Task(labels, None, "cosine", "none", num_classes)
    calls.call("fsl_prototypes", support[:1], support, 1.0, task, None, calls.operands_of(means, counts))
    return means


def prototypes_gradient(upstream: Tensor, labels: Tensor, counts: Tensor, dtype: torch.dtype) -> Tensor:
    gradient = calls.empty(*labels.shape, upstream.shape[2])
    tensors = calls.materialised(upstream), counts.contiguous(), gradient
    _on_rows("fsl_prototypes_gradient", gradient, labels, counts.shape[1], *tensors)
    return gradient.to(dtype)


def nearest(problem: Problem, order: Tensor | None, k: int) -> tuple[Tensor, Tensor]:
    query, support, _, task, origin = _arguments(problem, "none")
    return calls.nearest(query, support, task, origin, order, k)


def prepare(support: Tensor, labels: Tensor, num_classes: int, metric: str, centre: Tensor | None) -> Prepared:
    """Sort the rows, and leave them in their dtype: norms cost little beside reading them, and halves read less."""
    labels, order = labels.sort(dim=1, stable=True)
    return Prepared(take_rows(support, order), labels, order, None, centre, None, ())


def _arguments(problem: Problem, reduction: str) -> tuple[Tensor, Tensor, float, Task, Tensor | None]:
    query, origin = problem.query, problem.centre
    if origin is None and problem.metric == "sqeuclidean":  # or the library would choose one
        origin = query.new_zeros(query.shape[0], query.shape[2])
    return query, problem.support, float(problem.scale), problem.task(reduction), origin


def _on_rows(
    function: str, rows: Tensor, labels: Tensor, num_classes: int, *tensors: Tensor, origin: Tensor | None = None
) -> None:
    """Call a function of the library that takes labelled rows and no queries."""
    task = Task(labels, None, "dot", "none", num_classes)
    calls.call(function, rows[:, :1], rows, 1.0, task, origin, calls.operands_of(*tensors))
