"""Faults that cost memory or time, and change no result."""

import torch

from faults.fault import TE_PYTHON, fault
from faults.running import ROOT

FULL, H100, B200 = "--level=full", "--card=h100", "--card=b200"
KEPT = []


def te(path, check, *options):
    return fault(TE_PYTHON, f"transformer_engine.pytorch{path}", check, options=options)


def _keeping_its_input(forward, module, x, **options):
    vars(module)["last_input"] = x
    return forward(module, x, **options)


@te(":Linear.forward", "test_a_layer_holds_only_what_it_needs")
def input_outlives_the_step(*args, **options):
    """Linear keeps its last input"""
    return _keeping_its_input(*args, **options)


@te(
    ":Linear.forward",
    "test_a_models_layer_frees_its_activations",
    f"--model={ROOT}/tests/model/configs/small.json",
)
def models_input_outlives_the_step(*args, **options):
    """The same, in a user's model"""
    return _keeping_its_input(*args, **options)


@te(":get_cpu_offload_context", "test_a_layer_holds_only_what_it_needs", H100)
def offload_does_nothing(context, enabled, *args, **options):
    """Offloading is silently off"""
    return context(False, *args, **options)


@te(".module.linear:gather_along_first_dim", "test_a_rank_holds_only_its_share", FULL, B200)
def gathered_input_is_kept(gather, *args, **options):
    """Under sequence parallelism, the input of all ranks stays after the GEMM"""
    KEPT.append(gather(*args, **options))
    return KEPT[-1]


@te(".optimizers:FusedAdam.__init__", "test_optimizer_state_takes_the_bytes_of_its_dtypes", FULL)
def narrow_moments_stay_fp32(init, *args, exp_avg_dtype=None, **options):
    """FusedAdam ignores `exp_avg_dtype`"""
    init(*args, **options)


@te(":Linear.forward", "test_host_memory_does_not_grow", FULL)
def every_call_leaks_an_object(forward, *args, **options):
    """Each call of Linear leaves a small object behind"""
    KEPT.append(object())
    return forward(*args, **options)


@te(":Linear.forward", "test_every_quantized_copy_is_read")
def input_is_cast_twice(forward, module, x, **options):
    """Linear casts its input once more, and drops the result"""
    y = forward(module, x, **options)
    module.quantizers["scaling_fwd"][0](x.detach())
    return y


@te(":Linear.forward", "test_a_cached_weight_is_not_cast_again")
def cache_is_never_read(forward, module, x, is_first_microbatch=None, **options):
    """Linear takes every microbatch for the first"""
    return forward(module, x, is_first_microbatch=True, **options)


@te(":Linear.forward", "test_a_step_never_waits_for_the_device", H100)
def input_is_checked_on_the_host(forward, module, x, **options):
    """Linear reads back whether its input is finite"""
    assert torch.isfinite(x).all()
    return forward(module, x, **options)
