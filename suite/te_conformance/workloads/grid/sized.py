"""The grid's runs at a model's sizes, where whole results are too large to keep."""

from torch import Tensor

from te_conformance.judge.gemm import split_k_noise
from te_conformance.spec.grid import Row
from te_conformance.spec.models import SizedRow
from te_conformance.workloads.grid.blocks import forget_weights
from te_conformance.workloads.grid.training import Trace, Training
from te_conformance.workloads.modules.comparing import ELEMENT_STRIDE
from te_conformance.workloads.modules.linear_gemms import sample_of


class SampledTraining(Training):
    """Keeps one element of every tile of each matrix."""

    def run(self) -> Trace:
        try:
            return super().run()
        finally:
            forget_weights()

    def step(self, step: int) -> None:
        results, gradients = self.trace.results, self.trace.gradients
        earlier = {*results, *gradients}
        try:
            super().step(step)
        finally:
            for name in results.keys() - earlier:
                results[name] = _sampled(results[name])
            for name in gradients.keys() - earlier:
                gradients[name] = [_sampled(term) for term in gradients[name]]


def split_k_slack(row: Row) -> float:
    """What split-K may add to the weight gradients of two runs. The grid's own K is too short."""
    if not isinstance(row, SizedRow):
        return 0.0
    width, out, length = row.size
    return 2 * split_k_noise(out, width, 4 * length, row.precision.dtype)  # The largest batch.


def _sampled(x: Tensor) -> Tensor:
    return sample_of(x, ELEMENT_STRIDE) if x.dim() == 2 else x
