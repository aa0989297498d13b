"""Gives every tensor a device, and refuses the mixtures that CUDA refuses."""

from contextlib import contextmanager, nullcontext
from functools import partial, wraps

import torch
from torch.overrides import TorchFunctionMode, _get_current_function_mode_stack
from torch.utils import _device

from simulated_gpu import autocast, cublas, memory
from simulated_gpu.memory import HOST

_ANSWERS = {
    "device": lambda at: torch.device("cpu") if at == HOST else torch.device("cuda", at),
    "is_cuda": lambda at: at != HOST,
    "is_cpu": lambda at: at == HOST,
    "get_device": lambda at: at,
}
_METADATA = {
    *(getattr(torch.Tensor, name).__get__ for name in ("shape", "dtype", "requires_grad", "ndim")),
    *(getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "is_contiguous", "__len__")),
}
# These read only metadata of their other arguments, or copy between devices.
_MAY_MIX = {
    *("copy_", "view_as", "expand_as", "reshape_as", "__set__", "backward"),
    "_has_compatible_shallow_copy_type",
}
_INDEXING = {"__getitem__", "__setitem__"}
# Elsewhere a host tensor without dimensions counts as a number.
_NO_HOST_SCALARS = {"_scaled_mm", "cat", "stack"}
_GEMMS = {"linear", "matmul", "__matmul__", "mm", "bmm", "baddbmm", "scaled_dot_product_attention"}

_READ_BACK = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "masked_select", "unique"),
}

_last_errors = {}


class Generator(torch.Generator):
    def __new__(cls, device="cpu"):
        return super().__new__(cls)

    def __init__(self, device="cpu"):
        self.at = _number(device)

    @property
    def device(self):
        return _ANSWERS["device"](self.at)


class Devices(TorchFunctionMode):
    unseen = HOST
    """The device of tensors that no Python call made, such as autograd's gradients."""
    refuses_waits = False

    def __torch_function__(self, func, types, args=(), kwargs=None):
        # Dynamo traces this method, on the real CPU tensors.
        if torch.compiler.is_compiling() or func in _METADATA:
            return func(*args, **(kwargs or {}))
        return _call(func, args, dict(kwargs or {}))


def active():
    """torch takes a mode off its stack while a call runs, and some calls come back to Python."""
    running = any(isinstance(mode, Devices) for mode in _get_current_function_mode_stack())
    return nullcontext() if running else Devices()


@contextmanager
def active_in_kernel():
    with torch._C._EnableTorchFunction(), active():
        yield


def set_sync_debug_mode(mode):
    Devices.refuses_waits = mode == "error"


def wait(device=None):
    if Devices.refuses_waits:
        raise RuntimeError("called a synchronizing CUDA operation")


def leave_error(error):
    """CUDA keeps the last error of each thread until a launch from that thread reports it."""
    _last_errors[_thread()] = error


def _report_last_error():
    if _last_errors and (error := _last_errors.pop(_thread(), None)):
        raise RuntimeError(f"CUDA error: {error}")


def _thread():
    """On a GPU, autograd runs a backward pass in a thread of its own."""
    return "main" if Devices.unseen == HOST else "autograd"


def backward_pass(run_backward):
    @wraps(run_backward)
    def run(outputs, *args, **kwargs):
        at = max(map(_where, _tensors(outputs)), default=HOST)
        with _unseen_on(at), torch.cuda.device(at), active():  # Each GPU has a thread.
            _report_last_error()
            return run_backward(outputs, *args, **kwargs)

    return run


def kernel(function, guarded=False):
    """Takes tensors that are on the GPU, also inside TE's objects, and leaves its results there.

    That is the current GPU, or if it is `guarded` that of its first tensor.
    """

    @wraps(function)
    def launch(*args, **kwargs):
        gpu = torch.cuda.current_device()
        with torch._C.DisableTorchFunction():
            # A tensor without dimensions is passed as a number.
            given = [t for t in _buffers([*args, *kwargs.values()]) if t.dim() and t.numel()]
            given = [t for t in given if not _is_pinned(t)]
            if guarded and given and _where(given[0]) != HOST:
                gpu = _where(given[0])
            if strays := set(map(_where, given)) - {gpu}:
                raise _mixed(getattr(function, "__name__", "a kernel"), strays | {gpu})
            with torch.cuda.device(gpu):
                results = function(*args, **kwargs)
            for tensor in _buffers([results, *args]):
                _where(tensor, gpu)
        return results

    return launch


@torch.compiler.disable
def _call(func, args, kwargs):
    name = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__
    tensors = _tensors([*args, *kwargs.values()])
    materializes = name.endswith("_like") and kwargs.get("device") is not None
    if name == "_parse_to" or (not materializes and any(tensor.is_meta for tensor in tensors)):
        return func(*args, **kwargs)
    if func is torch.device and args and isinstance(args[0], int):  # A bare number means a GPU.
        return func("cuda", *args)
    if name == "type" and len(args) == 1 and not kwargs and _where(args[0]) != HOST:
        return func(*args).replace("torch.", "torch.cuda.")
    if name in _ANSWERS and tensors:
        return _ANSWERS[name](_where(tensors[0]))
    if name in ("to", "cuda", "cpu"):
        return _moved(name, *args, **kwargs)

    at = _common_device(name, tensors)
    if name == "copy_" and not kwargs.get("non_blocking") and len(set(map(_where, tensors))) > 1:
        wait()
    if _device.CURRENT_DEVICE and func in _device._device_constructors():
        kwargs["device"] = kwargs.get("device") or _device.CURRENT_DEVICE
    if kwargs.get("device") is not None and (asked := _number(kwargs["device"])) is not None:
        at, kwargs["device"] = asked, torch.device("cpu")
    if (generator := kwargs.get("generator")) and getattr(generator, "at", HOST) != at:
        raise RuntimeError(f"{name}: the generator is on another device than the tensor")

    if at != HOST:
        if name in ("tensor", "as_tensor") and not tensors:
            _refuse_in_a_capture()
            wait()
        if name in _READ_BACK:
            wait()
        if func.__name__ != "__get__":
            _report_last_error()
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert a CUDA tensor to numpy")
        if torch.is_autocast_enabled("cuda"):
            args, kwargs = autocast.cast_arguments(name, args, kwargs)
        if name == "_scaled_mm":
            func = cublas.scaled_mm
        elif name in _GEMMS:
            func = partial(cublas.in_fp32, func)
        if torch.is_autocast_enabled("cpu"):
            func = torch.autocast("cpu", enabled=False)(func)
    results = func(*args, **kwargs)
    for tensor in _tensors([results]):
        _where(getattr(tensor, "_local_tensor", tensor), at)  # A DTensor's is made past this mode.
    if name == "empty_like" and _is_wrapper(results):  # It was told "cpu", whatever was asked.
        for buffer in _tensors(vars(results).values()):
            memory.move(buffer.untyped_storage(), at)
            buffer.untyped_storage().pinned = at == HOST  # As TE's offloading asks.
    return results


def _common_device(name, tensors):
    if not tensors:
        return HOST
    first = _where(tensors[0])
    if name in _MAY_MIX or (name in _INDEXING and first != HOST):
        return first
    scalars_mix = name not in _NO_HOST_SCALARS
    places = {
        at
        for tensor in tensors
        if (at := _where(tensor)) != HOST or tensor.dim() or not scalars_mix
    }
    if len(places) > 1 or (first == HOST and places - {HOST} and name.endswith("_")):
        if name.startswith("__") and len(places) == 1:
            return places.pop()
        raise _mixed(name, places | {first})
    return places.pop() if places else HOST


def _moved(name, tensor, *args, copy=False, **kwargs):
    if name == "to":
        if isinstance(kwargs.get("device"), int):
            kwargs["device"] = torch.device("cuda", kwargs["device"])
        device, dtype, queued, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        like = next(iter(_tensors(args)), tensor if device is None else None)
        at = _number(device) if like is None else _where(like)
    else:
        dtype, memory_format, queued = None, None, kwargs.get("non_blocking")
        at = _number(name)
    if at is None:
        return tensor.to(*args, **kwargs)
    if at != _where(tensor):
        _refuse_in_a_capture()
        copy = True
        if not queued:
            wait()
    result = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)
    _where(result, at)
    return result


def _refuse_in_a_capture():
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError("a copy from or to pageable memory while a graph was being captured")


def _number(device):
    """None for the meta device."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cuda":
        return torch.cuda.current_device() if device.index is None else device.index
    return HOST if device.type == "cpu" else None


def _where(tensor, default=None):
    if _is_wrapper(tensor):
        return torch.cuda.current_device()
    return memory.locate(tensor.untyped_storage(), Devices.unseen if default is None else default)


def _is_wrapper(tensor):
    """TE's quantized tensors have no storage of their own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def _is_pinned(tensor):
    """Kernels can reach pinned memory."""
    return not _is_wrapper(tensor) and getattr(tensor.untyped_storage(), "pinned", False)


def _tensors(values):
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += _tensors(value)
    return found


def _buffers(values):
    found = _tensors(values)
    for value in values:
        if isinstance(value, list | tuple):
            found += _buffers(value)
        elif type(value).__module__.startswith("transformer_engine."):
            found += _tensors(vars(value).values())
    return found


def _mixed(name, places):
    devices = " and ".join(str(_ANSWERS["device"](at)) for at in sorted(places))
    return RuntimeError(f"Expected all tensors to be on the same device, but {name} got {devices}")


@contextmanager
def _unseen_on(device):
    outer, Devices.unseen = Devices.unseen, device
    try:
        yield
    finally:
        Devices.unseen = outer
