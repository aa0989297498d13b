"""What a CPU lets pass and a GPU would not."""

import pytest
import torch

from support import run_pytest
from te_conformance.checks.cases import FUSED, LINEAR, NORMS
from te_conformance.spec import CURRENT, DELAYED, FP16
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.workloads.catalogue import CATALOGUE
from te_conformance.workloads.gpt import GPT, STANDARD
from te_conformance.workloads.timed import Gemm, Pass
from te_conformance.workloads.training import Trainer

# Like CUDA, the meta device refuses to mix with CPU tensors; and no value can be read back from it.
META = TorchTarget(torch.device("meta"))


def test_the_checks_obey_cudas_gemm_rules(tmp_path):
    selection = ("-m", "quantized and not training and not distributed", "-k", "not perplexity")
    run = run_pytest(tmp_path, "-pcuda_rules", "--target=torch", "--benchmark-disable", *selection)
    assert run.status == 0, run.output


@pytest.mark.parametrize("precision", [FP16, DELAYED, CURRENT], ids=str)
@pytest.mark.parametrize(
    "case", [c for c in LINEAR + NORMS + FUSED if c.label in ("plain", "padding_causal")], ids=str
)
def test_modules_stay_on_their_device(case, precision):
    problem = case.draw(precision, seed=0)
    module, x = META.build(problem.spec, problem.weights), problem.x.to("meta").requires_grad_()
    mask = [] if problem.padding is None else [problem.padding[:, None, None].to("meta")]
    with META.autocast(precision.recipe):
        y = module(x, *mask)
    y.backward(problem.dy.to("meta"))
    assert all(tensor.grad.is_meta for tensor in (x, *module.parameters()))


def test_the_standard_gpt_trains_and_generates_without_reading_anything_back():
    trainer = Trainer(GPT(META, STANDARD, DELAYED, seed=0))
    assert trainer.step(trainer.batch()).is_meta
    assert trainer.model.generate(trainer.batch()[:3, :7], count=2).shape == (3, 2)


def test_every_timed_gemm_has_a_shape_that_cuda_takes():
    for workload in (entry.workload for entry in CATALOGUE):
        if isinstance(workload, Gemm):
            assert {n % 16 for n in (workload.tokens, *workload.linear.parameters()["weight"])} == {
                0
            }
        if isinstance(workload, Pass):
            assert workload.tokens[0] * workload.tokens[1] % 16 == workload.spec.width % 16 == 0
