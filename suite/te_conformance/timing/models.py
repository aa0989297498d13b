"""The timing of a layer of a user's model."""

from dataclasses import dataclass

from torch import Tensor

from te_conformance.spec import GroupedLinear
from te_conformance.spec.models import TIMED, Sized
from te_conformance.targets.base import Target
from te_conformance.timing.workloads import Job, Workload, _drawer


@dataclass(frozen=True)
class LayerPass(Workload):
    """A forward and backward pass that casts the weights."""

    layer: Sized

    @staticmethod
    def of(layer: Sized) -> "LayerPass":
        return LayerPass(TIMED + layer.shape, layer.precision, layer)

    @property
    def amount(self) -> float:
        return 6e-12 * self.layer.tokens * self.layer.weights / self.layer.groups

    def prepare(self, target: Target, seed: int) -> Job:
        spec, draw = self.layer.spec, _drawer(target, self.precision, seed)
        shapes = spec.parameters()
        drawn = {s: draw(*s) / s[-1] ** 0.5 for s in dict.fromkeys(shapes.values())}
        module = target.build(spec, {name: drawn[shape] for name, shape in shapes.items()})
        x = draw(self.layer.tokens, spec.width).requires_grad_()
        dy = draw(self.layer.tokens, getattr(spec, "out", spec.width))
        splits = [list(spec.rows)] if isinstance(spec, GroupedLinear) else []

        def call() -> Tensor:
            module.zero_grad()
            x.grad = None
            with target.autocast(self.precision.recipe):
                y = module(x, *splits)
            y.backward(dy)
            return y.detach()

        return Job(call)
