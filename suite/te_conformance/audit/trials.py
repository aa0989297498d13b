"""Runs a model on batches and measures its error against the same model with FP32 layers."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.audit import layers
from te_conformance.audit.applying import Applied
from te_conformance.audit.errors import AuditError
from te_conformance.store.plans import Budget

Loss = Callable[[Any, Any], Tensor]
Progress = Callable[[str], None]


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
        self._size = _norm(output for _, output in self.reference)
        if not (self._size if budget.on == "output" else self.reference_loss):
            raise AuditError(f"the {budget.on} is 0, so its relative error is undefined")

    def measure(self) -> tuple[float, float]:
        """The error and the mean loss of the model as it runs now."""
        results = self._results()
        loss = sum(value for value, _ in results) / len(results)
        if self.budget.on == "loss":
            return abs(loss / self.reference_loss - 1), loss
        pairs = zip(results, self.reference, strict=True)
        return _norm(got - wanted for (_, got), (_, wanted) in pairs) / self._size, loss

    def warm_up(self) -> None:
        """Initializes delayed scales, which start at 1 and update only with gradients enabled."""
        with torch.enable_grad(), self.running(0):
            pass

    @contextmanager
    def running(self, index: int) -> Iterator[tuple[Tensor, Tensor]]:
        """A batch's loss, and its output if the budget is on that. A backward pass may follow."""
        outputs: list[Tensor] = []

        def keep(_: nn.Module, args: object, output: object) -> None:
            if self.budget.on == "output" and (tensors := list(_floats(output))):
                outputs.append(max(tensors, key=Tensor.numel).flatten().float().clone())

        # Compiled code does not run the hooks that were added after it was compiled.
        with _undisturbed(self.model, seed=index), torch.compiler.set_stance("force_eager"):
            with self.model.register_forward_hook(keep):
                loss = self.loss(self.model, self.batches[index])
            if not isinstance(loss, Tensor) or loss.numel() != 1:
                got = f"shape {tuple(loss.shape)}" if isinstance(loss, Tensor) else repr(type(loss))
                raise AuditError(f"the loss must be a tensor with one element; it gave {got}")
            if self.budget.on == "output" and not outputs:
                raise AuditError("a budget on the output needs a loss that calls model(...)")
            yield loss, torch.cat(outputs) if outputs else torch.zeros(0)

    @torch.no_grad()
    def _results(self) -> list[tuple[float, Tensor]]:
        results = []
        for index in range(len(self.batches)):
            with self.running(index) as (loss, output):
                results.append((loss.item(), output.cpu()))
        return results


@contextmanager
def _undisturbed(model: nn.Module, seed: int) -> Iterator[None]:
    """Seeds dropout, then restores the RNG state, buffers and gradients on exit."""
    gradients = {p: p.grad for p in model.parameters()}
    buffers = {buffer: buffer.clone() for buffer in model.buffers()}
    gpus = {p.device.index for p in gradients if p.is_cuda}
    model.zero_grad()
    try:
        with torch.random.fork_rng(gpus):
            for generator in (torch.default_generator, *map(_gpu_generator, gpus)):
                generator.manual_seed(seed)
            yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
        for buffer, value in buffers.items():
            buffer.data.copy_(value)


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
