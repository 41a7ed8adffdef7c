"""A simulated GPU: CPU tensors that say they are on `cuda:0`, and refuse what a GPU would refuse.

It shows mixed devices, `.numpy()` of a GPU's tensor, waits for the host inside a CUDA graph, and values that a graph
freezes. `queue` lists the waits that would idle a GPU and catches races with asynchronous copies, and `memory` can be
made to run out. Triton's kernels run in the interpreter, and autocast is the CPU's. It shows nothing of speed, several
streams, waits inside an operator, cuDNN or NCCL, and does not reach other processes or `torch.compile`.
"""

import threading
import time
import weakref
from contextlib import ExitStack, contextmanager, nullcontext
from importlib.util import find_spec
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from fsl_kernels import backends, dispatch
from tests.simulated_memory import Memory
from tests.simulated_queue import Queue

GPU, CPU, aten = torch.device("cuda", 0), torch.device("cpu"), torch.ops.aten
PROPERTIES = {Tensor.device.__get__: GPU, Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False}
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
FILLS = {aten.fill_, aten.masked_fill, aten.masked_fill_}
ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}

_on_gpu = weakref.WeakSet()  # of storages, so that a view is where its base is
_pinned = weakref.WeakSet()  # of storages too
_thread = threading.local()  # `makes_on_gpu`: where the tensors go that PyTorch makes inside the current call
state = SimpleNamespace(capture=None, pools=set(), stream=None)  # `pools`: those that the allocator is sending to
queue, memory = Queue(), Memory()


def on_gpu(tensor):
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):  # under vmap or grad
        tensor = torch._C._functorch.get_unwrapped(tensor)
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and tensor.untyped_storage() in _on_gpu


def _tensors(*values):
    return [value for value in tree_leaves(values) if isinstance(value, Tensor)]


def _names_gpu(device):
    return isinstance(device, int) or str(device).startswith("cuda")


def _storages(tensors):
    with torch._C.DisableTorchFunction():
        return [x.untyped_storage() for x in tensors if torch._C._has_storage(x)]


def _bytes(storage):
    with _for_real():
        return torch.empty(0, dtype=torch.uint8).set_(storage).numpy().tobytes()


def _pin(tensor):
    _pinned.update(_storages([tensor]))
    return tensor


def _is_pinned(tensor):
    return any(storage in _pinned for storage in _storages([tensor]))


def _wait(what, mark=None):
    """The host waits for all that is queued, or for what was queued before `mark`."""
    if state.capture:
        state.capture.is_invalid = True
        raise torch.AcceleratorError(f"CUDA error: operation not permitted when stream is capturing ({what})")
    queue.wait(what, mark or queue.mark(), _bytes)


def _copy_across(destination, source, non_blocking=False):
    """Only a non-blocking copy with pinned memory lets the host go on."""
    is_upload = on_gpu(destination)
    on_host = source if is_upload else destination
    if state.capture or not (non_blocking and _is_pinned(on_host)):
        _wait("a copy between the host and the GPU")
    else:
        (storage,) = _storages([on_host])
        queue.start_copy(storage, _bytes(storage) if is_upload else None)


@contextmanager
def _making(on_gpu):
    before, _thread.makes_on_gpu = getattr(_thread, "makes_on_gpu", False), on_gpu
    try:
        yield
    finally:
        _thread.makes_on_gpu = before


class _Transfer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, to_gpu, non_blocking):
        ctx.to_gpu = to_gpu
        with _making(to_gpu), torch._C.DisableTorchFunction():
            destination = torch.empty_like(tensor, device=CPU)
            if non_blocking and not to_gpu:  # as PyTorch does
                _pin(destination)
            return destination.copy_(tensor, non_blocking)

    @staticmethod
    def backward(ctx, upstream):
        return _Transfer.apply(upstream, not ctx.to_gpu, False), None, None


def _move(function, tensor, *args, **kwargs):
    """`to`, `cuda` and `cpu`."""
    target = kwargs.pop("device", None)
    if function is not Tensor.to:
        target, args = GPU if function is Tensor.cuda else CPU, ()
    elif args and isinstance(args[0], Tensor):
        target, args = GPU if on_gpu(args[0]) else args[0].device, (args[0].dtype,)
    elif args and not isinstance(args[0], torch.dtype):
        target, *args = args
    if str(target) == "meta":
        return tensor.to(target, *args, **kwargs)
    if target is not None and _names_gpu(target) != on_gpu(tensor):
        tensor = _Transfer.apply(tensor, _names_gpu(target), kwargs.get("non_blocking", False))
    return tensor.to(CPU if target is not None else tensor.device, *args, **kwargs)


class _Functions(TorchFunctionMode):
    """What Python sees: a tensor's device, and the arguments that name one."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), getattr(function, "__name__", "")
        if name in ("__get__", "__set__"):
            return PROPERTIES[function] if function in PROPERTIES and on_gpu(args[0]) else function(*args)
        if function in (Tensor.to, Tensor.cuda, Tensor.cpu):
            return _move(function, *args, **kwargs)
        if function in (torch.device, torch._C._nn._parse_to, torch.from_file):  # the last may get a name as bytes
            with _for_real():
                return function(*args, **kwargs)
        is_on_gpu = any(map(on_gpu, _tensors(args, kwargs)))
        if function is Tensor.is_pinned:
            return _is_pinned(args[0])
        if function is Tensor.pin_memory:
            if is_on_gpu:
                raise RuntimeError("cannot pin a tensor of the device: only dense CPU tensors can be pinned")
            return args[0] if _is_pinned(args[0]) else _pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return _pin(function(*args, **kwargs))
        if name in ("numpy", "__array__", "tolist"):  # which read without the dispatcher
            queue.check_arrived(_storages(args[:1]))
        if is_on_gpu and name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy. Use Tensor.cpu() first.")
        if is_on_gpu and name in READS:
            _wait(name)
        if (device := kwargs.get("device")) is not None:
            if name in ("as_tensor", "asarray") and isinstance(args[0], Tensor):
                return _move(Tensor.to, args[0], device, kwargs.get("dtype"))
            is_on_gpu = _names_gpu(device)
            kwargs["device"] = CPU if is_on_gpu else device
            if is_on_gpu and name in ("tensor", "as_tensor", "asarray"):
                return _Transfer.apply(function(*args, **kwargs), True, False)
        if is_on_gpu and (generator := kwargs.get("generator")) and not isinstance(generator, _Generator):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        with _making(is_on_gpu):
            return function(*args, **kwargs)


class _Operators(TorchDispatchMode):
    """What the dispatcher sees, backward passes included: it checks the operands, and marks the results."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs, kind = kwargs or {}, operator.overloadpacket
        operands = _tensors(args, kwargs)
        are_on_gpu = list(map(on_gpu, operands))
        is_on_gpu = any(are_on_gpu)
        is_transfer = kind is aten.copy_ and are_on_gpu[0] != are_on_gpu[1]
        if queue.in_flight and not operator.is_view:
            queue.check_arrived(_storages(operands))
        if is_transfer:
            _copy_across(*args, **kwargs)
        elif is_on_gpu and not all(are_on_gpu):
            _check_mixture(operator, operands, are_on_gpu)
        if is_on_gpu and torch.Tag.dynamic_output_shape in operator.tags and _has_dynamic_shape(kind, operands):
            _wait(operator)
        run = state.capture.record if state.capture and (is_on_gpu or not operands) else lambda f, a, k: f(*a, **k)
        result = run(operator, args, kwargs)
        if not operands or kind is aten.lift_fresh or (kwargs.get("device") and kind is not aten._to_copy):
            is_on_gpu = getattr(_thread, "makes_on_gpu", False)
        if is_on_gpu and kind is not aten.copy_:
            for storage in (x.untyped_storage() for x in _tensors(result) if x.is_cpu and x.layout == torch.strided):
                if storage not in _on_gpu:
                    memory.allocate(storage)
                    _on_gpu.add(storage)
        if is_on_gpu and not (is_transfer or operator.is_view or kind in ALLOCATIONS):
            queue.operators += 1
        return result


def _check_mixture(operator, operands, are_on_gpu):
    """A GPU's operator takes indices from the host, and an elementwise one takes single numbers."""
    kind, strays = operator.overloadpacket, [x for x, there in zip(operands, are_on_gpu, strict=True) if not there]
    if kind in INDEXING and are_on_gpu[0] and (kind is aten.index or are_on_gpu[-1] or operands[-1].ndim == 0):
        return _wait("indices from the host")
    takes_numbers = torch.Tag.pointwise in operator.tags or kind in FILLS
    if not (takes_numbers and all(x.ndim == 0 for x in strays) and (are_on_gpu[0] or not operator._schema.is_mutable)):
        raise RuntimeError(f"Expected all tensors to be on the same device, but {operator} got cuda:0 and cpu")


def _has_dynamic_shape(kind, operands):
    return kind is not aten.index or any(x.dtype == torch.bool for x in operands[1:])


class _Generator(torch.Generator):
    """The GPU's. Its numbers are the CPU's."""

    def graphsafe_set_state(self, other):
        self.set_state(other.get_state())


class _MakesGenerators(type):
    """Of the class that stands in for `torch.Generator`."""

    def __call__(cls, device="cpu"):
        return _Generator() if _names_gpu(device) else torch._C.Generator(device)

    def __instancecheck__(cls, thing):
        return isinstance(thing, torch._C.Generator)


class _Graph:
    """Replays the operators that it recorded, and no Python. The capture itself leaves every tensor as it was."""

    def __init__(self):
        self.calls, self.contents, self.is_invalid = [], {}, False

    def capture_begin(self, pool=None, **_):
        assert not state.capture and state.stream is not None, "a capture needs a stream of its own"
        state.capture, self.stream, self.pool = self, state.stream, pool
        state.pools.add(pool)

    def record(self, function, args, kwargs):
        for storage in (x.untyped_storage() for x in _tensors(args, kwargs)):
            if storage not in self.contents:
                self.contents[storage] = storage.clone()
        result = function(*args, **kwargs)
        if torch.Tag.inplace_view not in getattr(function, "tags", ()):
            self.calls.append(tree_map_only(Tensor, Tensor.detach, (function, args, kwargs, _tensors(result))))
        return result

    def capture_end(self):
        if state.capture is not self or state.stream is not self.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        state.capture = None
        with _for_real():
            for storage, content in self.contents.items():
                storage.copy_(content)
        if self.is_invalid:  # like torch 2.11, it has not yet told the allocator
            raise torch.AcceleratorError("CUDA error: operation failed due to a previous error during capture")
        state.pools.remove(self.pool)

    def replay(self):
        with _for_real(), torch._C._DisableAutocast():
            for function, args, kwargs, results in self.calls:
                for old, new in zip(results, _tensors(function(*args, **kwargs)), strict=True):
                    if old.untyped_storage() is not new.untyped_storage():
                        old.copy_(new)

    def reset(self):
        self.calls.clear()


class _Stream:
    def __init__(self, device=None):
        self.device = GPU

    def wait_stream(self, other):
        pass


class _Event:
    def __init__(self, enable_timing=False, blocking=False):
        self.time = self.mark = None

    def record(self, stream=None):
        self.time, self.mark = time.perf_counter(), queue.mark()

    def synchronize(self):
        if self.mark:  # one that was never recorded waits for nothing
            _wait("an event", self.mark)

    def elapsed_time(self, end):
        return 1000 * (end.time - self.time)


@contextmanager
def _stream(stream):
    before, state.stream = state.stream, stream
    try:
        yield
    finally:
        state.stream = before


@contextmanager
def _capturing(graph, stream):
    with _stream(stream):
        graph.capture_begin()
        yield
        graph.capture_end()


def _end_pool(index, pool):
    if pool not in state.pools:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
    state.pools.remove(pool)


@contextmanager
def _for_real():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


def _torch_cuda():
    name, capability, generator = "Simulated GPU", (9, 0), _Generator()
    properties = SimpleNamespace(name=name, major=capability[0], minor=capability[1], multi_processor_count=2)
    answers = {"is_available": True, "device_count": 1, "current_device": 0, "get_device_name": name}
    answers |= {"get_device_capability": capability, "get_device_properties": properties, "is_bf16_supported": True}
    answers |= {"memory_reserved": 0, "memory_allocated": 0, "max_memory_allocated": 0}
    answers |= dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "reset_peak_memory_stats"])
    return {key: lambda *_, answer=answer, **__: answer for key, answer in answers.items()} | {
        "CUDAGraph": _Graph,
        "Event": _Event,
        "Stream": _Stream,
        "current_stream": lambda device=None: state.stream,
        "default_generators": (generator,),
        "device": nullcontext,
        "get_rng_state": lambda device=None: generator.get_state(),
        "graph": _capturing,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: bool(state.capture) and state.stream is state.capture.stream,
        "mem_get_info": memory.info,
        "set_rng_state": lambda new, device=None: generator.set_state(new),
        "set_stream": lambda stream: setattr(state, "stream", stream),
        "stream": _stream,
        "synchronize": lambda device=None: _wait("synchronize"),
    }


def _run_thread(run, thread):
    with _Functions(), _Operators():
        run(thread)


def _run_backward(run, outputs, *args, **kwargs):
    """The engine is called from inside `_Functions`, which is then off; but a custom backward pass needs it."""
    with _Functions():
        return run(outputs, *args, **kwargs)


def _autocast(start, autocast, device_type, *args, **kwargs):
    start(autocast, "cpu" if device_type == "cuda" else device_type, *args, **kwargs)


def _is_autocast_enabled(ask, device_type="cuda"):
    return ask("cpu" if device_type == "cuda" else device_type)


def _group_by_device(group, *args, **kwargs):
    found = group(*args, **kwargs).items()
    return {(GPU if on_gpu(lists[0][0][0]) else device, dtype): lists for (device, dtype), lists in found}


def _launch(launch, kernel, programs, device, **arguments):
    if strays := [key for key, x in arguments.items() if isinstance(x, Tensor) and on_gpu(x) != (device == GPU)]:
        raise ValueError(f"Pointer argument {strays[0]} cannot be accessed from Triton (cpu tensor?)")
    with _for_real():
        if state.capture:
            return state.capture.record(launch, (kernel, programs, device), arguments)
        return launch(kernel, programs, device, **arguments)


@contextmanager
def simulated_gpu(auto="triton"):
    """`auto` is the backend that `"auto"` takes on it. Long jobs need `"blocked"`, since the interpreter is slow."""

    def resolve(choose, backend, device, *dtype):
        return choose("blocked" if backend == "auto" and device.type == "cuda" else backend, device, *dtype)

    with ExitStack() as stack:

        def wrap(owner, name, wrapper):
            original = getattr(owner, name)
            stack.enter_context(patch.object(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs)))

        caches = [backends._unsuitable_device]
        if find_spec("triton"):
            from fsl_kernels import first_use
            from fsl_kernels.fused import gpu

            caches.append(gpu.describe)
            wrap(gpu, "launch", _launch)
            stack.enter_context(patch.object(first_use, "_verdicts", {GPU: None}))  # it has tests of its own
        for cached in caches:
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        stack.enter_context(patch.multiple(torch.cuda, **_torch_cuda()))
        stream = SimpleNamespace(is_capturing=torch.cuda.is_current_stream_capturing)  # for the optimisers' own check
        stack.enter_context(patch.object(torch.accelerator, "current_stream", lambda device=None: stream))
        stack.enter_context(patch.object(torch, "Generator", _MakesGenerators("Generator", (), {})))
        pools = {"_cuda_endAllocateToPool": _end_pool, "_cuda_releasePool": lambda index, pool: None}
        stack.enter_context(patch.multiple(torch._C, create=True, **pools))
        stack.enter_context(patch.dict(vars(state), capture=None, pools=set(), stream=None))
        stack.enter_context(patch.dict(vars(queue), vars(Queue())))
        stack.enter_context(patch.object(torch.backends.cudnn, "is_acceptable", lambda tensor: False, create=True))
        if auto == "blocked":
            wrap(dispatch, "resolve", resolve)
        wrap(threading.Thread, "run", _run_thread)
        wrap(torch.autograd, "_engine_run_backward", _run_backward)
        wrap(torch.autocast, "__init__", _autocast)
        wrap(torch, "is_autocast_enabled", _is_autocast_enabled)
        wrap(torch._C, "_group_tensors_by_device_and_dtype", _group_by_device)
        with _Functions(), _Operators():
            yield GPU
