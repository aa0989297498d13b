"""Importing this, as `pytest -p simulated_gpu.plugin` does, gives the process its card."""

import os
from functools import partial, partialmethod

import pytest
import torch
import torch._dynamo  # It inspects torch.cuda while it loads.

from simulated_gpu import devices, memory, nvml, runtime, sizes
from simulated_gpu.cards import CARD
from te_conformance.targets import ao


def _wrapper_on_cpu(make, *args, **kwargs):
    return make(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))


def _over_gloo(init, backend=None, *args, **kwargs):
    return init("gloo", *args, **kwargs)


def _one_by_one(gather, group, outputs, inputs, *options):
    """Unlike NCCL, gloo would convert them all to the first one's dtype."""
    for output, own in zip(outputs, inputs, strict=True):
        (work := gather(group, [output], [own], *options)).wait()
    return work


vars(torch.cuda).update(runtime.functions(CARD), SIMULATED=True)
torch.cuda.random.get_rng_state = torch.cuda.get_rng_state
ao.import_problem = lambda: "it cannot run on a simulated GPU"
torch.version.cuda = "13.0"
torch.jit.script = lambda function: function  # TorchScript would run past the mode.
torch.range = lambda first, last, **options: torch.arange(
    first, last + 1, **options
)  # No mode sees it.
torch.Generator = devices.Generator
torch.Tensor._make_wrapper_subclass = partial(_wrapper_on_cpu, torch.Tensor._make_wrapper_subclass)
torch.autograd._engine_run_backward = devices.backward_pass(torch.autograd._engine_run_backward)
torch.distributed.init_process_group = partial(_over_gloo, torch.distributed.init_process_group)
_group = torch.distributed.ProcessGroup
_group.all_gather_single_coalesced = partialmethod(
    partial(_one_by_one, _group.all_gather_single_coalesced)
)
torch.UntypedStorage.clone = memory.cloned(torch.UntypedStorage.clone)
torch.UntypedStorage.resize_ = memory.resized(torch.UntypedStorage.resize_)
torch.serialization.register_package(0, memory.saved_location, memory.restored)
nvml.install(pytest.MonkeyPatch(), CARD)
os.environ["ACCELERATE_TORCH_DEVICE"] = "cuda"  # It asks torch.accelerator, which sees none.
if CARD.mig:
    os.environ["CUDA_VISIBLE_DEVICES"] = nvml.SLICE
sizes.shrink_constants()
devices.Devices().__enter__()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if any(marker.args[0] == "cuda" for marker in item.iter_markers("only_on")):
        parameters = item.callspec.params
        parameters.update({name: sizes.shrunk(name, value) for name, value in parameters.items()})
