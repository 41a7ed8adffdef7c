"""Bad arguments get an error that names them."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from fsl_kernels import backends, ops

GOOD = {
    "query": torch.ones(4, 3),
    "support": torch.ones(6, 3),
    "labels": torch.arange(6) % 2,
    "targets": torch.zeros(4, dtype=torch.int64),
    "num_classes": 2,
}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"query": np.ones((4, 3))}, TypeError, "query must be a tensor, not ndarray"),
        ({"query": torch.ones(3)}, ValueError, r"query must have shape .* not \[3\]"),
        ({"query": torch.ones(4, 5)}, ValueError, "query has 5 values a row but support has 3"),
        ({"query": torch.ones(4, 3, device="meta")}, ValueError, "query is on meta but support is on cpu"),
        ({"support": torch.ones(6, 3, dtype=torch.uint8)}, TypeError, "support must be float32.* not torch.uint8"),
        ({"support": torch.ones(6, 0)}, ValueError, "support must have shape .* D > 0"),
        ({"support": torch.ones(2, 6, 3)}, ValueError, "support holds 2 episodes, so query must"),
        ({"support": torch.ones(2, 6, 3), "query": torch.ones(3, 4, 3)}, ValueError, "support holds 2 episodes"),
        ({"labels": [0, 1, 0, 1, 0, 1]}, TypeError, "labels must be a tensor of integers, not list"),
        ({"labels": torch.zeros(6)}, TypeError, "labels must be integers, not torch.float32"),
        ({"labels": torch.arange(5)}, ValueError, r"labels must have shape \[6\].* not \[5\]"),
        ({"labels": torch.arange(6)}, ValueError, "labels holds 5 but num_classes is 2"),
        ({"labels": torch.arange(6, device="meta")}, ValueError, "labels is on meta but support is on cpu"),
        ({"targets": torch.arange(4)}, ValueError, "targets holds 3 but num_classes is 2"),
        ({"targets": torch.arange(6)}, ValueError, r"targets must have shape \[4\]"),
        ({"num_classes": 0}, ValueError, "num_classes must be at least 1"),
        ({"num_classes": 2.0}, TypeError, "num_classes must be an int, not float"),
        ({"metric": "euclidean"}, ValueError, "metric must be one of 'cosine', 'sqeuclidean', 'dot', not 'euclidean'"),
        ({"scale": torch.ones(7)}, ValueError, r"scale must .* shape \[7\]"),
        ({"scale": "10"}, TypeError, "scale must be a float or a tensor, not str"),
        ({"reduction": "avg"}, ValueError, "reduction must be one of"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
        ({"backend": "triton", "query": torch.ones(4, 3).double()}, backends.BackendError, "float64 needs the blocked"),
    ],
)
def test_the_error_names_the_argument(changes, error, message):
    with pytest.raises(error, match=message):
        ops.proto_loss(**{**GOOD, **changes})


def test_the_other_operations_check_too():
    query, support, labels, _, _ = GOOD.values()
    with pytest.raises(ValueError, match="embeddings must have shape"):
        ops.nca_loss(torch.ones(3), labels)
    with pytest.raises(ValueError, match="one for each row of embeddings"):
        ops.nca_loss(query, labels)
    with pytest.raises(ValueError, match="k is 7 but support has only 6 rows"):
        ops.nearest(query, support, 7)
    with pytest.raises(ValueError, match="k must be at least 1"):
        ops.prepare(support, labels, 2).nearest(query, 0)
    with pytest.raises(ValueError, match="query has 2 values a row"):
        ops.prepare(support, labels, 2).log_probs(query[:, :2])
    for operation in (ops.prototypes, ops.prepare, lambda *rest: ops.matching_log_probs(query, *rest)):
        with pytest.raises(ValueError, match="labels holds 1 but num_classes is 1"):
            operation(support, labels, 1)


def test_numpy_numbers_are_numbers():
    assert ops.proto_loss(**{**GOOD, "num_classes": np.int64(2)}, scale=np.float32(2)) == pytest.approx(np.log(2))


@pytest.mark.parametrize(
    ("preamble", "message"),
    [("", "set TRITON_INTERPRET=1"), ("import sys; sys.modules['triton'] = None", "Triton cannot be imported")],
)
def test_auto_works_and_triton_explains_where_the_kernels_cannot_run(preamble, message):
    if not preamble:
        pytest.importorskip("triton")
    program = f"""{preamble}
import torch
from fsl_kernels import ops
rows, labels = torch.eye(2), torch.arange(2)
print(ops.matching_log_probs(rows, rows, labels, 2).argmax(1).tolist())
ops.matching_log_probs(rows, rows, labels, 2, backend="triton")
"""
    environment = {**os.environ, "TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert done.stdout == "[0, 1]\n"
    assert "BackendError" in done.stderr and message in done.stderr
