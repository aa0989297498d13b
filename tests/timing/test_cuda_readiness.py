"""The sizes for GPUs, which the simulated card shrinks."""

import torch

from te_conformance.spec import DELAYED
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.timing.catalogue import CATALOGUE
from te_conformance.timing.workloads import Gemm, Pass
from te_conformance.workloads.language.gpt import GPT, STANDARD
from te_conformance.workloads.language.training import Trainer

# Like CUDA, the meta device refuses to mix with CPU tensors; and no value can be read back from it.
META = TorchTarget(torch.device("meta"))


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
