"""Builds the kernels for one architecture, with no GPU, and prints what the compiler made of each as JSON lines.

    python tests/kernels/compile_audit.py 90 [--full]

It is a process of its own because Triton compiles nothing once its interpreter is on. The public operations are called
on meta tensors, so the real launchers choose the tiles; only the launch itself is replaced.
"""

import itertools
import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fsl_kernels import backends, ops
from fsl_kernels.fused import gpu

SIZES = {  # queries, rows, classes
    "episode": (100, 500, 20),
    "few": (1, 1_000_000, 100),
    "large": (1024, 65_536, 1000),
    "many classes": (1024, 16_384, 20_000),
}
F32, F16, BF16 = torch.float32, torch.float16, torch.bfloat16

# Between them, these reach every kernel, each of its compile-time branches, and each row of the tile table at the
# widths that need most shared memory: 128, the widest that a tile holds whole, and anything wider.
CASES = [
    ("matching_log_probs", "episode", "half", 128, "sqeuclidean"),
    ("matching_log_probs", "episode", F32, 128, "cosine"),
    ("matching_loss", "episode", "half", 64, "cosine"),
    ("matching_loss", "episode", F16, 1600, "cosine"),
    ("matching_loss", "few", "half", 64, "sqeuclidean"),
    ("proto_loss", "episode", F32, 128, "sqeuclidean"),
    ("proto_log_probs", "episode", "half", 20, "dot"),
    ("nca_loss", "large", F32, 128, "sqeuclidean"),
    ("matching_loss", "large", "half", 128, "cosine"),
    ("matching_log_probs", "large", F32, 512, "dot"),
    ("prepared_log_probs", "large", "half", 128, "cosine"),
    ("prepared_log_probs", "many classes", "half", 128, "cosine"),
    ("prepared_log_probs", "large", "half", 512, "cosine"),
    ("prepared_log_probs", "few", "half", 128, "cosine"),
    ("prepared_log_probs", "few", F32, 128, "sqeuclidean"),
    ("prepared_nearest", "few", "half", 128, "cosine"),
    ("nearest", "episode", F32, 128, "sqeuclidean"),
]
OPERATIONS = list(dict.fromkeys(case[0] for case in CASES))


def run(operation, size, dtype, width, metric):
    queries, rows, classes = SIZES[size]
    query, support = (torch.empty(n, width, dtype=dtype, device="meta", requires_grad=True) for n in (queries, rows))
    targets, labels = (torch.empty(n, dtype=torch.int64, device="meta") for n in (queries, rows))
    scale = torch.empty((), device="meta", requires_grad=True) if metric == "cosine" else 2.0
    options = {"metric": metric, "backend": "triton"}
    if operation == "nearest":
        return ops.nearest(query, support, 70, **options)
    if operation == "prepared_nearest":
        return ops.prepare(support, labels, classes, **options).nearest(query, 5)
    result = {
        "matching_log_probs": lambda: ops.matching_log_probs(query, support, labels, classes, scale=scale, **options),
        "matching_loss": lambda: ops.matching_loss(query, support, labels, targets, scale=scale, **options),
        "proto_log_probs": lambda: ops.proto_log_probs(query, support, labels, classes, scale=scale, **options),
        "proto_loss": lambda: ops.proto_loss(query, support, labels, targets, classes, reduction="none", **options),
        "nca_loss": lambda: ops.nca_loss(query, targets, scale=scale, reduction="sum", **options),
        "prepared_log_probs": lambda: ops.prepare(support, labels, classes, **options).log_probs(query, scale),
    }[operation]()
    return result.sum().backward()


def half_tiles_loaded(ttgir):
    """For each outermost loop, how many tiles of half-precision rows one pass of it loads from global memory."""
    loops = re.finditer(r"^( +)\S.*scf\.for .*\n(\1 .*\n)+", ttgir, re.MULTILINE)
    load = r"(tt\.load|async_copy_global_to_local) .*tensor<\d+x\d+x!tt\.ptr<b?f16>"
    return [len(re.findall(load, loop[0])) for loop in loops]


def resources(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "shared": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "tensor_cores": next((name for name in ("wgmma", "mma.sync") if name in compiled.asm["ptx"]), None),
        "has_atomics": bool(re.search(r"\b(atom|red)\.", compiled.asm["ptx"])),
        "half_tiles_loaded": half_tiles_loaded(compiled.asm["ttgir"]),
    }


def main(capability, full):
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )
    half = BF16 if capability >= 80 else F16
    cases = [(operation, size, half if dtype == "half" else dtype, *rest) for operation, size, dtype, *rest in CASES]
    if full:
        cases = itertools.product(OPERATIONS, SIZES, (F32, F16, BF16), (64, 128, 512), ("cosine", "sqeuclidean"))
    built = {}

    def compile_only(kernel, programs, device, **arguments):
        compiled = kernel.warmup(**arguments, **gpu.COMPILER_OPTIONS, grid=(programs,))
        if compiled.hash not in built:
            built[compiled.hash] = resources(compiled)
        tile = [arguments.get(name) for name in ("QUERIES", "ROWS", "num_warps", "num_stages")]
        dtypes = {str(arguments[name].dtype) for name in ("query", "support") if "query" in arguments}
        report = {"case": list(map(str, case)), "kernel": compiled.name, "tile": tile, "dtypes": sorted(dtypes)}
        report["one_step"] = "query" in arguments and arguments["DIM"] <= arguments["STEP"]
        print(json.dumps({**report, **built[compiled.hash]}), flush=True)

    gpu.launch = compile_only
    gpu.describe = lambda device: gpu.Properties(capability, 132)
    backends.TABLE["triton"] = backends.TABLE["triton"]._replace(why_not=lambda *_: None)
    for case in cases:
        run(*case)


if __name__ == "__main__":
    main(int(sys.argv[1]), "--full" in sys.argv)
