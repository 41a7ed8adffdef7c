"""Runs the plans through Triton's real launchers, down to a stand-in CUDA driver, and prints what reached it as JSON.

It is a process of its own because Triton compiles nothing once its interpreter is on.
"""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import triton
from triton.backends.nvidia import driver as nvidia

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
from compiled_kernels import pretend

from fsl_kernels import ops, tasks
from fsl_kernels.fused import plans

CALLBACK = ctypes.CFUNCTYPE(
    None, ctypes.c_size_t, *[ctypes.c_uint] * 3, ctypes.c_size_t, ctypes.POINTER(ctypes.c_void_p)
)


class Current(threading.local):
    device = 0
    stream = 0


current, launches, parameter_types = Current(), [], []


@CALLBACK
def on_launch(function, programs, threads, shared, stream, parameters):
    values = [kind.from_address(parameters[i]).value for i, kind in enumerate(parameter_types[function - 1])]
    launches.append(
        {"kernel": [function, programs, threads, shared], "stream": stream, "device": current.device, "values": values}
    )


def make_launcher(source, metadata):
    kinds = {"i32": ctypes.c_int32, "fp32": ctypes.c_float}
    parameter_types.append([kinds.get(x, ctypes.c_uint64) for x in source.signature.values() if x != "constexpr"])
    return nvidia.CudaLauncher(source, metadata)


@contextmanager
def on_device(device):
    before, current.device = current.device, device.index or 0
    yield
    current.device = before


def install_driver(folder):
    library, source = Path(folder, "libcuda.so.1"), Path(__file__).with_name("stand_in_driver.c")
    options = ["-shared", "-fPIC", f"-Wl,-soname,{library.name}", f"-I{nvidia.include_dirs[0]}"]
    subprocess.run(["cc", *options, source, "-o", library], check=True)
    ctypes.c_void_p.in_dll(ctypes.CDLL(library), "on_launch").value = ctypes.cast(on_launch, ctypes.c_void_p).value
    sys.setdlopenflags(os.RTLD_LAZY)  # Triton names more functions than it calls
    triton.knobs.nvidia.libcuda_path = folder
    pretend(90)
    driver = triton.runtime.driver.active
    driver.utils, driver.launcher_cls = nvidia.CudaUtils(), make_launcher
    driver.get_current_device, driver.get_current_stream = lambda: current.device, lambda device: current.stream
    torch.cuda.device, tasks._check_ranges = on_device, lambda task: None


def launches_in(call, memory):
    """Each call is given the same `memory`, so that addresses can be compared."""
    empty, unused = torch.empty, iter(list(memory))

    def same_memory(*args, **kwargs):
        tensor = next(unused, None)
        if tensor is None:
            memory.append(tensor := empty(*args, **kwargs))
        return tensor.detach()

    launches.clear()
    with patch.object(torch, "empty", same_memory):
        call()
    return list(launches)


def main():
    query, support = (torch.zeros(n, 64, requires_grad=True) for n in (100, 500))
    targets, labels, upstream = torch.zeros(100, dtype=torch.int64), torch.zeros(500, dtype=torch.int64), torch.ones(())

    def step(query=query):
        loss = ops.proto_loss(query, support, labels, targets, 20, scale=2.5, backend="triton")
        torch.autograd.grad(loss, [query, support], upstream)

    def on_stream(stream):
        current.stream = stream
        step()

    found, memory = {}, []
    current.device = 1  # so the kernels are also built while another GPU is the current one
    found["other GPU"] = launches_in(step, memory)
    current.device = 0
    found["planned"] = launches_in(step, memory)
    with ThreadPoolExecutor(1) as thread:
        found["other thread"] = launches_in(lambda: thread.submit(on_stream, 7).result(), memory)
    found["misaligned"] = launches_in(lambda: step(torch.zeros(6401, requires_grad=True)[1:].view(100, 64)), [])
    plans.forget()
    with patch.object(plans.Plan, "build", lambda plan: plan):
        found["ordinary"] = launches_in(step, memory)
    print(json.dumps(found))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        install_driver(temporary)
        main()
