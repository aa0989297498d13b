"""Faults that need other modules, ranks, GPUs or tools around a module."""

from importlib import import_module

import torch

from faults.fault import CATALOGUE, KERNELS, TE_PYTHON, Fault, fault
from faults.in_savings import B200, FULL, H100

_TE = "transformer_engine.pytorch"
_RING = ".attention.dot_product_attention.context_parallel"


def te(path, check, *options):
    return fault(TE_PYTHON, _TE + path, check, options=(FULL, *options))


def kernel(name, check, *options):
    return fault(KERNELS, f"transformer_engine_torch:{name}", check, options=(FULL, *options))


@te(
    f"{_RING}:flash_attn_fwd_softmax_lse_correction",
    "test_attention_split_over_ranks_matches_the_reference",
)
def ring_forgets_a_denominator(merge, lse, step):
    """The ring takes the larger of two steps' softmax denominators, and not their sum"""
    lse.copy_(lse.maximum(step))


@te(":Linear.forward", "test_a_chain_of_modules_errs_as_the_ideal_one_does")
def quantized_input_gets_half_its_gradient(forward, module, x, **options):
    """An input that is already in FP8 gets half its gradient"""
    if hasattr(x, "_quantizer"):
        x = x.dequantize()
        x.register_hook(lambda gradient: gradient / 2)
    return forward(module, x, **options)


@kernel("copy_to_kv_cache", "test_decoding_with_a_kv_cache_matches_the_full_pass")
def cache_keeps_a_finished_sequence(copy, k, v, k_cache, v_cache, table, *args):
    """When a sequence ends, the others do not move up in the KV cache"""
    copy(k, v, k_cache, v_cache, table.sort().values, *args)


@te(":Linear.forward", "test_logging_statistics_changes_no_result")
def logging_drops_the_bias(forward, module, x, **options):
    """While statistics are logged, Linear leaves its bias out"""
    state = import_module("transformer_engine.debug.pytorch.debug_state").TEDebugState
    y = forward(module, x, **options)
    return y - module.bias.detach() if state.debug_enabled else y


@fault(
    TE_PYTHON,
    "transformer_engine.debug.features.utils.stats_buffer:_Buffer.feed",
    "test_logged_statistics_match_float64",
    options=(FULL,),
)
def statistics_see_one_microbatch(feed, buffer, *args, **options):
    """The logged statistics are those of a step's first microbatch"""
    if not buffer.modified[0]:
        feed(buffer, *args, **options)


CATALOGUE["megatrons_import_is_gone"] = Fault(
    "megatrons_import_is_gone",
    TE_PYTHON,
    "A function that Megatron imports has another name",
    lambda: delattr(import_module(f"{_TE}.distributed"), "get_all_rng_states"),
    ("test_te_has_what_megatron_imports",),
    (FULL,),
)


@te(":LayerNormLinear.__init__", "test_a_checkpoint_has_the_keys_that_megatron_maps")
def checkpoint_gains_a_key(init, module, *args, **options):
    """LayerNormLinear saves a further buffer"""
    init(module, *args, **options)
    module.register_buffer("calls", torch.zeros(1))


@te(":Float8Tensor.quantize_", "test_an_update_in_place_reaches_both_copies")
def update_in_place_is_dropped(quantize, tensor, *args, **options):
    """What is written into an FP8 tensor is lost"""
    return tensor


@te(":Float8Tensor.clone", "test_a_quantized_tensor_keeps_its_shape_and_values")
def clone_loses_its_scale(clone, tensor):
    """The clone of an FP8 tensor has a scale of 1"""
    copy = clone(tensor)
    copy._scale_inv = torch.ones_like(copy._scale_inv)
    return copy


@te(".module.linear:allreduce", "test_every_parallel_mode_equals_one_rank")
def partial_products_are_not_summed(allreduce, x, *args, **options):
    """A tensor-parallel Linear skips its all-reduce"""
    return x, None


@te(":Linear.forward", "test_a_module_runs_on_a_gpu_that_is_not_current", B200)
def other_gpus_output_is_unwritten(forward, module, x, **options):
    """On a GPU that is not current, Linear's output stays zero"""
    return forward(module, x, **options) * (x.device.index == torch.cuda.current_device())


@kernel("gelu", "test_kernels_reach_past_two_billion_elements", H100)
def activation_stops_early(gelu, x, *args):
    """GELU never reaches the last tile of a tensor"""
    y = gelu(x, *args)
    y[-1] = 0
    return y


@kernel("generic_gemm", "test_no_kernel_reads_its_outputs_or_its_workspace")
def gemm_trusts_its_workspace(gemm, *args, **options):
    """The GEMM expects zeros in its workspace, and leaves zeros there"""
    workspace, results = args[12], gemm(*args, **options)
    results[0].add_(int(workspace[0] == 0xFF))
    workspace[0] = 0
    return results


@te(
    ".module.linear:set_tensor_model_parallel_attributes",
    "test_a_parameter_is_marked_as_it_is_split",
)
def split_is_always_marked_by_rows(mark, tensor, is_parallel, dim, stride):
    """Linear says that its weight is split along the first axis, also when it is row-parallel"""
    mark(tensor, is_parallel, 0, stride)
