"""A TransformerLayer with grouped queries and rotary positions, on padded or packed sequences."""

import inspect
from dataclasses import dataclass
from typing import cast

from torch import Tensor

from te_conformance.judge.measure import Measure
from te_conformance.reference.arithmetic import Exact
from te_conformance.reference.attention import AttentionFormula
from te_conformance.reference.modules import Formulas
from te_conformance.reference.packed_layer import PackedLayerFormula
from te_conformance.spec import Precision, TransformerLayer
from te_conformance.spec.attention import Call, Core, Rotation, Table
from te_conformance.spec.layers import layer_of
from te_conformance.targets.base import Missing, Parts, TeOptions
from te_conformance.workloads.attention.dot_product import is_token, lengths_of
from te_conformance.workloads.attention.rope import table_of
from te_conformance.workloads.modules import problems
from te_conformance.workloads.modules.problems import Data, Problem, Results

_CORE = Core(heads=4, kv_heads=2, channels=64)
_LLAMA = TransformerLayer(256, 256, _CORE.heads, bias="off", norm="RMSNorm", activation="swiglu")
_TABLE = Table(256, rotary_base=500000.0)


@dataclass(frozen=True, kw_only=True)
class _Layer(Problem):
    call: Call

    def _forward(self, arithmetic: Exact) -> tuple[Formulas, Tensor]:
        given = {"input": self.x} | self.weights
        formulas = Formulas({n: t.double().requires_grad_() for n, t in given.items()}, arithmetic)
        x, rotation = formulas.weights["input"], Rotation(self.call.queries, _TABLE)
        attend = AttentionFormula(_CORE, self.call)
        formula = PackedLayerFormula(formulas, layer_of(_LLAMA), attend, rotation)
        (y,) = formula.outputs(x.flatten(0, -2))
        return formulas, y.view(x.shape)

    def without_padding(self, results: Results) -> Results:
        real = is_token(self.call.queries).view(*self.call.queries.shape, 1)
        return results | {"output": results["output"].where(real, 0)}

    def solve(self, arithmetic: Exact) -> Results:
        return self.without_padding(super().solve(arithmetic))


def compare(
    target: Parts, call: Call, precision: Precision, seed: int, **options: object
) -> list[Measure]:
    """`options` go to the layer's call."""
    batch, keys = call.queries, _CORE.kv_heads * _CORE.channels
    drawn = problems.draw(_LLAMA, precision.dtype, batch.shape, Data(), seed)
    weights = {
        name: weight[:keys] if name.endswith(("key_weight", "value_weight")) else weight
        for name, weight in drawn.weights.items()
    }
    dy = drawn.dy * is_token(batch).view(*batch.shape, 1)
    problem = _Layer(_LLAMA, weights, drawn.x, dy, call=call)
    module = cast(TeOptions, target).build(
        _LLAMA,
        weights,
        num_gqa_groups=_CORE.kv_heads,
        attn_input_format=batch.layout,
        self_attn_mask_type=call.mask,
    )
    options |= lengths_of(call, target.device) | {"rotary_pos_emb": table_of(target, _TABLE)}
    for name in sorted(options.keys() - inspect.signature(module.forward).parameters.keys()):
        raise Missing(f"TransformerLayer.forward({name})")
    got = problem.run(target, module, precision.recipe, **options)
    return problem.judge(problem.without_padding(got), precision)
