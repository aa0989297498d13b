"""CUDA graphs on the CPU: the same operations on the same buffers, with no Python in between."""

from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class Stream:
    def __init__(self, *args, **kwargs):
        pass

    def __getattr__(self, name):
        """Waiting and recording: a CPU runs everything in order."""
        return lambda *args: None


class Graph:
    capturing = False

    def __init__(self):
        self.operations = []

    @contextmanager
    def capture(self):
        recorder, Graph.capturing = _Recorder(self.operations), True
        try:
            with recorder:
                yield
        finally:
            Graph.capturing = False
        for buffer, content in reversed(recorder.overwritten):  # A real capture runs nothing.
            buffer.copy_(content)

    def replay(self):
        with torch.no_grad(), torch._C.DisableTorchFunction(), torch.autocast("cpu", enabled=False):
            for operation, args, kwargs, outputs in self.operations:
                results = tree_leaves(operation(*args, **kwargs))
                for output, result in zip(outputs, results, strict=True):
                    if isinstance(output, torch.Tensor) and result is not output:
                        output.copy_(result)

    def reset(self):
        self.operations.clear()


def _reads_back(operation, args):
    """A value, or a shape that depends on values."""
    aten = torch.ops.aten
    if operation is aten.index.Tensor:
        return any(index is not None and index.dtype == torch.bool for index in args[1])
    return operation.overloadpacket in (aten._local_scalar_dense, aten.nonzero, aten.masked_select)


class _Recorder(TorchDispatchMode):
    def __init__(self, operations):
        super().__init__()
        self.operations, self.overwritten = operations, []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(kind not in (torch.Tensor, torch.nn.Parameter) for kind in types):
            return NotImplemented  # A quantized tensor turns this into plain operations first.
        if _reads_back(operation, args):
            raise RuntimeError("a value was read back while a graph was being captured")
        with torch._C.DisableTorchFunction():  # Devices are judged by the call that led here.
            return self._record(operation, args, kwargs or {})

    def _record(self, operation, args, kwargs):
        if operation._schema.is_mutable and isinstance(args[0], torch.Tensor):
            self.overwritten.append((args[0].data, args[0].clone()))
        result = operation(*args, **kwargs)
        if not operation.is_view:
            # TE frees a tensor by swapping its data, so the graph holds the buffers themselves.
            held = tree_map_only(
                torch.Tensor, lambda t: t.data, (args, kwargs, tree_leaves(result))
            )
            self.operations.append((operation, *held))
        return result
