"""Runs a model on batches and measures its error against the same model with FP32 layers."""

import ctypes
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from itertools import accumulate
from statistics import fmean
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

from te_conformance.audit import census, layers
from te_conformance.audit.applying import Applied
from te_conformance.audit.errors import AuditError
from te_conformance.audit.sketch import Sketch
from te_conformance.spec import PrecisionName
from te_conformance.store.plans import Budget

Loss = Callable[[Any, Any], Tensor]
Progress = Callable[[str], None]

# As TE's modules, te.ops and Megatron's own linear layers call it.
_INTO_MAIN_GRAD = (
    "fuse_wgrad_accumulation",
    "_accumulate_into_main_grad",
    "gradient_accumulation_fusion",
)

# glibc keeps what a batch freed, in pieces that the next batch cannot use: half as much again.
_release_freed_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


class Trials:
    def __init__(
        self, model: nn.Module, batches: Iterable[Any], loss: Loss, budget: Budget, first: int = 1
    ) -> None:
        """`first` is the number of the first batch in error messages."""
        self.model, self.loss, self.budget = model, loss, budget
        free = [name for name, layer in layers.find(model).items() if not layer.why_fixed()]
        self.batches = list(batches)
        if not self.batches:
            raise AuditError("there are no batches: the iterable is empty, or was used up")
        with Applied(model, dict.fromkeys(free, "fp32"), "torch"):
            self.reference = self._results()
        for number, (value, _) in enumerate(self.reference, first):
            if not math.isfinite(value):
                raise AuditError(f"the loss is {value} on batch {number}, even with FP32 layers")
        self.reference_loss = fmean(value for value, _ in self.reference)
        self.size = _norm(sketch for _, sketch in self.reference)
        """The norm of the outputs or the gradients."""
        if not (self.reference_loss if budget.on == "loss" else self.size):
            what = "gradients' norm" if budget.on == "gradients" else budget.on
            raise AuditError(f"the {what} is 0, so its relative error is undefined")

    @cached_property
    def census(self) -> census.Census:
        """The GEMM FLOPs of the first batch."""
        with self._as_found(0), torch.no_grad(), census.counting(self.model) as counted:
            self.loss(self.model, self.batches[0])
        return counted

    def measure(self) -> tuple[float, float]:
        """The error and the mean loss of the model as it runs now."""
        results = self._results()
        loss = sum(value for value, _ in results) / len(results)
        if self.budget.on == "loss":
            return abs(loss / self.reference_loss - 1), loss
        pairs = zip(results, self.reference, strict=True)
        return _norm(got - wanted for (_, got), (_, wanted) in pairs) / self.size, loss

    def warm_up(self, precisions: Iterable[PrecisionName]) -> None:
        """Initializes delayed scales, which start at 1 and update only with gradients enabled."""
        if "fp8_delayed" in precisions:
            with torch.enable_grad(), self.running(0) as (loss, _):
                if self.budget.on == "gradients":
                    loss.backward()

    @contextmanager
    def running(
        self, index: int, use: Callable[[Any], None] = lambda _: None
    ) -> Iterator[tuple[Tensor, list[Tensor]]]:
        """A batch's loss, and its outputs if the budget is on them.

        A backward pass may follow. `use` gets each parameter before its gradient is dropped.
        """
        outputs: list[Tensor] = []

        def keep(_: nn.Module, args: object, output: object) -> None:
            if self.budget.on == "output" and (tensors := list(_floats(output))):
                outputs.append(max(tensors, key=Tensor.numel).to(torch.float32, copy=True))

        def drop(parameter: Tensor) -> None:
            if parameter.grad is not None:
                use(parameter)
            parameter.grad = None

        with self._as_found(index), ExitStack() as hooks:
            for parameter in self._trainable():
                hooks.enter_context(parameter.register_post_accumulate_grad_hook(drop))
            with self.model.register_forward_hook(keep):
                loss = self.loss(self.model, self.batches[index])
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
                raise AuditError(f"the loss must be a tensor with one element; it gave {got}")
            if self.budget.on == "output" and not outputs:
                raise AuditError("a budget on the output needs a loss that calls model(...)")
            yield loss, outputs

    def _results(self) -> list[tuple[float, Tensor]]:
        """Each batch's loss, and a sketch of what the budget is on."""
        run = self._gradients if self.budget.on == "gradients" else self._outputs
        return [run(index) for index in range(len(self.batches))]

    @torch.no_grad()
    def _outputs(self, index: int) -> tuple[float, Tensor]:
        with self.running(index) as (loss, outputs):
            offsets = list(accumulate((y.numel() for y in outputs), initial=0))
            sketch = Sketch(offsets.pop(), loss.device)
            for y, offset in zip(outputs, offsets, strict=True):
                sketch.add(y, offset)
            return loss.item(), sketch.sums.cpu()

    @torch.enable_grad()
    def _gradients(self, index: int) -> tuple[float, Tensor]:
        parameters = self._trainable()
        offsets = list(accumulate((p.numel() for p in parameters), initial=0))
        sketch = Sketch(offsets.pop(), next(self.model.parameters()).device)
        places = dict(zip(parameters, offsets, strict=True))
        with self.running(index, lambda p: sketch.add(p.grad.to_dense(), places[p])) as (loss, _):
            if not loss.requires_grad:
                raise AuditError("a budget on the gradients needs a loss that has gradients")
            loss.backward()
        return loss.item(), sketch.sums.cpu()

    def _trainable(self) -> list[nn.Parameter]:
        return [p for p in self.model.parameters() if p.requires_grad]

    @contextmanager
    def _as_found(self, seed: int) -> Iterator[None]:
        """Seeds dropout, then restores the RNG state, buffers and gradients on exit."""
        gradients = {p: p.grad for p in self.model.parameters()}
        buffers = {buffer: buffer.clone() for buffer in self.model.buffers()}
        gpus = {p.device.index for p in gradients if p.is_cuda}
        self.model.zero_grad()
        _release_freed_memory(0)
        try:
            # Compiled code does not run the hooks that were added after it was compiled.
            with (
                torch.random.fork_rng(gpus),
                torch.compiler.set_stance("force_eager"),
                _with_plain_gradients(self.model),
            ):
                for generator in (torch.default_generator, *map(_gpu_generator, gpus)):
                    generator.manual_seed(seed)
                yield
        finally:
            for parameter, gradient in gradients.items():
                parameter.grad = gradient
            for buffer, value in buffers.items():
                buffer.data.copy_(value)


@contextmanager
def _with_plain_gradients(model: nn.Module) -> Iterator[None]:
    """Weight gradients go to `.grad` at once, where they are measured. `main_grad` is the job's."""
    with ExitStack() as switches:
        for module in model.modules():
            found = [(module, name) for name in _INTO_MAIN_GRAD]
            for owner, name in [*found, (getattr(module, "wgrad_store", None), "enabled")]:
                if getattr(owner, name, False) is True:
                    switches.enter_context(mock.patch.object(owner, name, False))
        yield


def _gpu_generator(index: int) -> torch.Generator:
    return torch.cuda.default_generators[index]


def _floats(output: object) -> Iterator[Tensor]:
    if isinstance(output, Tensor) and output.is_floating_point():
        yield output
    elif isinstance(output, Mapping | list | tuple):
        for part in output.values() if isinstance(output, Mapping) else output:
            yield from _floats(part)


def _norm(tensors: Iterable[Tensor]) -> float:
    return math.hypot(*(torch.linalg.vector_norm(x, dtype=torch.float64).item() for x in tensors))
