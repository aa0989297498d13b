"""A TransformerLayer with grouped queries and rotary positions, on sequences of any lengths."""

from dataclasses import dataclass

from torch import Tensor

from te_conformance.reference import rope
from te_conformance.reference.attention import AttentionFormula
from te_conformance.reference.layers import LayerFormula
from te_conformance.spec.attention import Rotation


@dataclass(frozen=True)
class PackedLayerFormula(LayerFormula):
    """Its input is [token, width]."""

    attend: AttentionFormula
    rotation: Rotation

    def context(
        self, name: str, projected: Tensor, key_value: Tensor | None, prefix: str
    ) -> Tensor:
        core, store = self.attend.core, self.store
        heads = projected.unflatten(-1, (-1, core.channels))
        query, key, value = heads.split([core.heads, core.kv_heads, core.kv_heads], 1)
        by = rope.angles(self.rotation.table)[rope.positions(self.rotation)]
        query, key = (store(rope.rotate(store(t), by, False)) for t in (query, key))
        return self.attend(self.formulas.arithmetic, query, key, value).flatten(1)
