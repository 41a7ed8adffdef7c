"""Checks the public functions' arguments, and lays them out as a batch of episodes."""

from numbers import Integral, Real

import torch
from torch import Tensor

METRICS = ("cosine", "sqeuclidean", "dot")
REDUCTIONS = ("mean", "sum", "none")
FLOATS = (torch.float32, torch.float16, torch.bfloat16, torch.float64)
INTEGERS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def check_choice(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_count(name: str, value: int) -> int:
    """Return a count of at least 1 as an int, or as a symbolic one under `torch.compile`."""
    if type(value) is int and value > 0:
        return value
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, Integral)):
        raise TypeError(f"{name} must be an int, not {type(value).__name__}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return value if isinstance(value, (int, torch.SymInt)) else int(value)


def check_rows(name: str, rows: Tensor) -> torch.Size:
    """Check a tensor of rows, and return its shape.

    These checks take a tenth of an episode's time, so each reads an attribute only once.
    """
    if not isinstance(rows, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(rows).__name__}")
    if rows.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, float16, bfloat16 or float64, not {rows.dtype}")
    shape = rows.shape
    if len(shape) not in (2, 3) or shape[-1] == 0:
        raise ValueError(f"{name} must have shape [rows, D] or [episodes, rows, D] with D > 0, not {list(shape)}")
    return shape


def check_pair(query: Tensor, support: Tensor) -> None:
    query_shape, shape = check_rows("query", query), check_rows("support", support)
    if query.device != support.device:
        raise ValueError(f"query is on {query.device} but support is on {support.device}; move them to one device")
    if query_shape[-1] != shape[-1]:
        raise ValueError(f"query has {query_shape[-1]} values a row but support has {shape[-1]}")
    if len(shape) == 3:
        _check_episodes("support", shape[0], query_shape)


def _check_episodes(name: str, episodes: int, query_shape: torch.Size) -> None:
    if len(query_shape) == 2 or episodes not in (1, query_shape[0]):
        raise ValueError(
            f"{name} holds {episodes} episodes, so query must have shape [{episodes}, Q, D], not {list(query_shape)}"
        )


def check_labels(name: str, labels: Tensor | None, rows_name: str, rows: Tensor) -> None:
    """Check that there is one integer for each row. A batch of episodes may share one list of them."""
    if not isinstance(labels, Tensor):
        raise TypeError(f"{name} must be a tensor of integers, not {type(labels).__name__}")
    if labels.dtype not in INTEGERS:
        raise TypeError(f"{name} must be integers, not {labels.dtype}")
    _check_one_a_row(name, labels, rows_name, rows)


def check_values(values: Tensor, query: Tensor, support: Tensor) -> None:
    """Check that there is one vector for each support row. Episodes may share the vectors, the rows or both."""
    if not isinstance(values, Tensor) or values.dtype not in FLOATS:
        raise TypeError(f"values must be a tensor of floats, not {getattr(values, 'dtype', type(values).__name__)}")
    _check_device("values", values, "support", support)
    shape, rows = values.shape, support.shape[-2]
    if len(shape) not in (2, 3) or shape[-2] != rows:
        raise ValueError(
            f"values must have shape [{rows}, V] or [episodes, {rows}, V], one vector for each row of support, "
            f"not {list(shape)}"
        )
    if len(shape) == 3:
        _check_episodes("values", shape[0], query.shape)


def check_probabilities(targets: Tensor, query: Tensor, num_classes: int) -> int:
    """Check targets that are class probabilities, and return the number of classes. With 0, any number will do."""
    _check_device("targets", targets, "query", query)
    shape, count = targets.shape, query.shape[-2]
    fits_queries = shape[:-1] == (count,) or shape[:-1] == query.shape[:-1]
    if not fits_queries or shape[-1] == 0 or num_classes not in (0, shape[-1]):
        wanted = ", ".join(map(str, [*query.shape[:-1], num_classes or "classes"]))
        raise ValueError(
            f"targets must be integers, or class probabilities of shape [{wanted}], not floats of shape {list(shape)}"
        )
    return shape[-1]


def _check_device(name: str, tensor: Tensor, rows_name: str, rows: Tensor) -> None:
    if tensor.device != rows.device:
        raise ValueError(f"{name} is on {tensor.device} but {rows_name} is on {rows.device}; move them to one device")


def _check_one_a_row(name: str, labels: Tensor, rows_name: str, rows: Tensor) -> None:
    _check_device(name, labels, rows_name, rows)
    shape, rows_shape = labels.shape, rows.shape
    if shape != (rows_shape[-2],) and shape != rows_shape[:-1]:
        raise ValueError(
            f"{name} must have shape {list(rows_shape[:-1])}, one for each row of {rows_name}, not {list(shape)}"
        )


def can_read(values: Tensor) -> bool:
    """Return whether a check may read the values: they are on a CPU, and outside a compiler or `torch.vmap`."""
    return values.is_cpu and values.numel() > 0 and not (torch.compiler.is_compiling() or is_transformed())


def is_transformed() -> bool:
    return torch._C._are_functorch_transforms_active()


def check_weights(weights: Tensor, support: Tensor) -> None:
    if not isinstance(weights, Tensor) or not weights.is_floating_point():
        raise TypeError(f"weights must be a tensor of floats, not {getattr(weights, 'dtype', type(weights).__name__)}")
    _check_one_a_row("weights", weights, "support", support)
    if can_read(weights) and bool((weights < 0).any()):
        raise ValueError("weights must not be negative; give probabilities, and not their logarithms")


def check_scales(scale: float | Tensor, query: Tensor) -> None:
    if not isinstance(scale, Tensor):
        split_scale(scale, query.device, query.dtype)  # which refuses anything but a number
    elif scale.numel() != 1 and (query.ndim != 3 or not scale.numel() == len(scale) == len(query)):
        raise ValueError(f"scale must be one value, or one for each episode, not a tensor of shape {list(scale.shape)}")


def check_fraction(name: str, value: float) -> float:
    if not isinstance(value, (float, int, Real)) or not 0 <= value <= 1:
        raise ValueError(f"{name} must be a number from 0 to 1, not {value!r}")
    return value


def check_range(name: str, labels: Tensor, num_classes: int) -> None:
    """Refuse a label of `num_classes` or more. On a GPU that would wait for the device, so the backends answer NaN."""
    if can_read(labels):
        largest = int(labels.max())
        if largest >= num_classes:
            raise ValueError(
                f"{name} holds {largest} but num_classes is {num_classes}; classes are numbered 0 to {num_classes - 1}"
            )


def split_scale(scale: float | Tensor, device: torch.device, dtype: torch.dtype) -> tuple[Tensor | None, float]:
    """Return the scale as `(learned_scale, fixed_scale)`: a 0-d tensor and 1, or None and a float."""
    if type(scale) is float:
        if torch.compiler.is_compiling():
            # The compiler would take a float in a custom operator for a constant, and compile again for each value.
            return torch.ones((), dtype=dtype, device=device) * scale, 1.0
        return None, scale
    if isinstance(scale, Tensor):
        scale = scale.reshape(()) if scale.ndim else scale
        if scale.device != device and not scale.is_cpu:
            raise ValueError(f"scale is on {scale.device} but query is on {device}; move them to one device")
        return scale.to(device, dtype), 1.0
    if not isinstance(scale, (float, int, Real)):
        raise TypeError(f"scale must be a float or a tensor, not {type(scale).__name__}")
    return None, float(scale)


def batch_support(support: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the support set and its int64 labels, each with an axis of episodes."""
    support = support if support.ndim == 3 else support[None]
    return support, labels.long().expand(support.shape[:2]).contiguous()


def no_padding(support: Tensor) -> Tensor:
    """Return labels of 0 for rows that have none, so that no row counts as padding."""
    return torch.zeros(support.shape[:-1], dtype=torch.int64, device=support.device)


def same_episodes(support: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Return the support set and the values. Where the episodes share only one, that is repeated for each."""
    if support.shape[:-2] == values.shape[:-2]:
        return support, values
    if values.ndim == 2 or (support.ndim == 3 and values.shape[0] == 1):
        return support, values.expand(support.shape[0], -1, -1)
    return support.expand(values.shape[0], -1, -1), values


def batch_queries(query: Tensor, episodes: int) -> Tensor:
    """Return the queries with an axis of episodes. Those that share one support set become one long episode."""
    if query.ndim == 2:
        return query[None]
    return query if query.shape[0] == episodes else query.flatten(0, 1)[None]


def check_k(k: int, support: Tensor) -> int:
    k = check_count("k", k)
    if k > support.shape[-2]:
        raise ValueError(f"k is {k} but support has only {support.shape[-2]} rows")
    return k
