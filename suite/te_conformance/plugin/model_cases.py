"""The cases that the layers of users' models give, and which of them fit the device."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import pytest

from te_conformance.machine.description import Machine
from te_conformance.spec import BF16, Linear
from te_conformance.spec.grid import Row
from te_conformance.spec.models import NamedRow, Sized
from te_conformance.store import recordings
from te_conformance.store.layers import MOST_TOKENS, ModelLayer
from te_conformance.store.models import Model

Value = Sized | Row | NamedRow

CPU_TOKENS = 128
# Bytes for each token do not depend on how many there are.
COUNTED_TOKENS = 256
# The other uses would only add their own buffers to the count.
SAVING_USES = (
    *("quantized_model_init", "is_first_microbatch", "checkpoint", "frozen:matrices"),
    *("save_original_input", "LayerNormMLP.checkpoint"),
)
# At `full`, each is added to the job's own options.
COMMON_USES = (
    *("microbatches", "no_grad", "checkpoint", "resume", "quantized_model_init"),
    *("make_graphed_callables", "get_cpu_offload_context"),
)


class Room(NamedTuple):
    gpu_bytes: int
    """Estimated, for each 16-bit weight and activation of a layer: copies, casts and gradients."""
    cpu_weights: int
    """The most that a CPU gets through in a minute or so."""


ONE_PASS, TRAINING, TIMING = Room(24, 2**27), Room(64, 2**22), Room(24, 2**22)


class ModelCase(NamedTuple):
    value: Value
    skip: str | None = None
    full: bool = False


@dataclass(frozen=True)
class ModelCases:
    models: Sequence[Model]
    machine: Machine

    @property
    def gpu_bytes(self) -> int | None:
        gpu = self.machine.gpu
        return gpu.memory if gpu and not gpu.simulated else None

    @property
    def most_tokens(self) -> int:
        return MOST_TOKENS if self.gpu_bytes else CPU_TOKENS

    def values(self, argument: str) -> dict[Value, ModelCase]:
        """`argument` is that of a check, such as `model_layer`."""
        cases: dict[Value, ModelCase] = {}
        for model in self.models:
            for layer in model.layers:
                for case in getattr(self, f"_{argument}")(model, layer):
                    both = [cases.get(case.value, case), case]
                    cases[case.value] = min(both, key=lambda c: (c.skip is not None, c.full))
        return cases

    def of(self, argument: str) -> list[object]:
        return [
            pytest.param(
                value,
                marks=[
                    pytest.mark.skipif(bool(skip), reason=skip or ""),
                    *[pytest.mark.full] * full,
                ],
            )
            for value, skip, full in self.values(argument).values()
        ]

    def _model_gemm(self, _: Model, layer: ModelLayer) -> Iterator[ModelCase]:
        for gemm in layer.sized(self.most_tokens).gemms:
            yield ModelCase(gemm, self._why_not(layer, gemm, ONE_PASS))

    def _model_layer(self, _: Model, layer: ModelLayer) -> Iterator[ModelCase]:
        sized = layer.sized(self.most_tokens)
        if not isinstance(sized.spec, Linear):  # That is its GEMM.
            yield ModelCase(sized, self._why_not(layer, sized, ONE_PASS))

    def _model_pass(self, _: Model, layer: ModelLayer) -> Iterator[ModelCase]:
        sized = layer.sized(self.most_tokens)
        for timed in (replace(sized, precision=BF16), sized):
            yield ModelCase(timed, self._why_not(layer, sized, TIMING, "to time on"))

    def _model_row(self, model: Model, layer: ModelLayer) -> Iterator[ModelCase]:
        """Runs at the grid's size for the float64 reference, and at the model's for its kernels."""
        rows = model.rows_of(layer)
        added = (rows[0].only([*rows[0].options, use]) for use in COMMON_USES if layer.recipe)
        why_not = self._why_not(layer, layer.in_the_grid(self.most_tokens), TRAINING, "to train on")
        for row in [*rows, *(row for row in added if not row.problem())]:
            yield ModelCase(row, full=row not in rows)
            if row.names != row.plain.names:  # Or there is no other run to compare it with.
                yield ModelCase(layer.at_its_size(row, self.most_tokens), why_not, row not in rows)

    def _model_memory(self, model: Model, layer: ModelLayer) -> Iterator[ModelCase]:
        row = model.rows_of(layer)[0]
        row = row.only([*row.plain.options, *(name for name in row.names if name in SAVING_USES)])
        sized = layer.at_its_size(row)
        sized = replace(sized, size=sized.size._replace(length=COUNTED_TOKENS // 2))
        why_not = self._why_not(layer, layer.in_the_grid(COUNTED_TOKENS), TRAINING, "to train on")
        yield ModelCase(NamedRow(sized, layer.name), why_not)

    def _model_recording(self, _: Model, layer: ModelLayer) -> Iterator[ModelCase]:
        """With two experts at most, and narrowed until a recording takes it."""
        tokens = min(self.most_tokens, recordings.MOST_TOKENS)
        while layer.in_the_grid(tokens).weights > recordings.MOST_WEIGHTS:
            side = "out_features" if layer.out_features >= layer.in_features else "in_features"
            layer = layer.model_copy(update={side: getattr(layer, side) // 256 * 128})
        sized = layer.in_the_grid(tokens)
        yield ModelCase(sized, self._why_not(layer, sized, TRAINING, "to train on"))

    def _why_not(
        self, layer: ModelLayer, sized: Sized, room: Room, what: str = "for"
    ) -> str | None:
        if layer.refusal:
            return f"{layer.name}: {layer.refusal}"
        if self.gpu_bytes is None:
            fits = sized.weights <= room.cpu_weights and sized.activations <= room.cpu_weights * 4
            return None if fits else f"{layer.name} is too big {what} a CPU"
        each = room.gpu_bytes * sized.precision.dtype.itemsize / 2
        needed = each * (sized.weights + sized.activations) / (1 if sized.precision.recipe else 2)
        return None if needed <= self.gpu_bytes else f"{layer.name} is too big {what} this GPU"
