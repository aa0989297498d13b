"""A timing does not depend on what ran before it, and wastes none of the host's time."""

import gc
from dataclasses import dataclass, replace

import pytest
import torch

from machines import NO_DRIVER
from te_conformance.spec import BF16, FP32
from te_conformance.targets.scaled_mm import TorchTarget
from te_conformance.timing import measuring
from te_conformance.timing.workloads import Job, TrainingStep, Workload
from te_conformance.workloads.language import gpt

CPU = TorchTarget(torch.device("cpu"))
TINY = replace(gpt.SMALL, layers=1, batch=1)


@dataclass(frozen=True)
class Calling(Workload):
    function: object
    amount = 0

    def prepare(self, target, seed):
        return Job(lambda: self.function(torch.ones(64, 8)))


def timed(function):
    return measuring.measure(Calling("calling", FP32, function), CPU, NO_DRIVER, seed=0)


def untimed(function):
    measuring.run_once(Calling("calling", FP32, function), CPU, seed=0)


@pytest.mark.parametrize("run", [timed, untimed])
@pytest.mark.parametrize(
    ("earlier", "left"),
    [([(2,) * rank for rank in range(3, 12)], []), ([(3, 8), (5, 8)], ["any shape"])],
    ids=["recompile limit", "dynamic shapes"],
)
def test_a_compiled_function_runs_as_in_a_new_process(run, earlier, left):
    thread_counts, ran = [], []

    def counting(graph, inputs):
        dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
        thread_counts.append(torch.get_num_threads())
        return lambda *args: ran.append("any shape" if dynamic else "its shape") or graph(*args)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.tanh() * x, backend=counting)
    for shape in [*earlier, (64, 8)]:
        ran.clear()
        compiled(torch.ones(shape))
    assert ran == left

    thread_counts.clear()
    ran.clear()
    run(compiled)
    assert set(ran) == {"its shape"}
    # The CPU's timer uses one thread, and Dynamo compiles once for each number of threads.
    assert len(thread_counts) == len(set(thread_counts)) > 0


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_a_scripted_function_is_profiled_anew():
    @torch.jit.script
    def scripted(x):
        return x.tanh() * x

    def profiling():
        return "prim::profile" in str(torch.jit.last_executed_optimized_graph())

    for _ in range(3):
        scripted(torch.ones(3))
    assert not profiling()
    untimed(scripted)
    assert profiling()


def test_memory_that_only_a_first_call_takes_is_not_counted():
    scratch = iter([10**6])

    def tuned_once(x):
        torch.empty(next(scratch, 0))
        return x

    assert timed(tuned_once).result.entry.peak_memory_bytes == 64 * 8 * 4


def test_garbage_is_collected_again_after_a_workload_raises():
    with pytest.raises(ZeroDivisionError):
        timed(lambda x: 1 / 0)
    assert (gc.get_freeze_count(), gc.isenabled()) == (0, True)


def test_only_a_timed_step_draws_its_weights_on_the_device(monkeypatch):
    meta, generator, asked = TorchTarget(torch.device("meta")), torch.Generator, []
    monkeypatch.setattr(
        torch, "Generator", lambda device="cpu": asked.append(device) or generator()
    )
    TrainingStep("step", BF16, TINY).prepare(meta, seed=0)
    assert asked[0] == meta.device
    gpt.GPT(meta, TINY, BF16, seed=0)
    assert asked[-1] == "cpu"


def test_a_trained_model_starts_from_the_cpus_draws():
    generator = torch.Generator().manual_seed(3)
    weights = dict(gpt.GPT(CPU, TINY, FP32, seed=3).named_parameters())
    for name in [
        "tokens",
        "positions",
        "head",
        *(f"layers.0.{n}" for n in TINY.layer.parameters()),
    ]:
        got = weights[name]
        if got.dim() == 2:
            assert torch.equal(got, torch.randn(got.shape, generator=generator) * 0.023)
        else:
            assert (got == name.endswith("weight")).all()
