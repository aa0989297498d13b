"""How the compiled part sees tensors."""

import torch

_TYPES = {
    "kByte": (0, torch.uint8),
    "kInt32": (2, torch.int32),
    "kFloat32": (4, torch.float32),
    "kFloat16": (5, torch.float16),
    "kBFloat16": (6, torch.bfloat16),
    "kFloat8E4M3": (7, torch.float8_e4m3fn),
    "kFloat8E5M2": (8, torch.float8_e5m2),
}
DTYPE_IDS = {name: number for name, (number, _) in _TYPES.items()}
_TORCH_TYPES = dict(_TYPES.values())


def torch_dtype(te_dtype):
    return _TORCH_TYPES[int(te_dtype)]


def rows(x):
    return x.reshape(x.shape[:-1].numel(), x.shape[-1:].numel())


def dense(x):
    """Most kernels take a pointer and a shape, and know nothing of strides."""
    return x.detach().as_strided(x.shape, torch.empty(x.shape, device="meta").stride())


def last_axis_first(data):
    return data.movedim(-1, 0).contiguous()


def overwrite(old, new):
    """In place where possible: graphs and parameters hold the old buffer."""
    if old is None or new is None:
        return new
    old.data.copy_(new.view_as(old))
    return old
