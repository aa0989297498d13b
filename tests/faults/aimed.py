"""Faults for the checks that no other fault reaches first. Each meets only the checks it names."""

import random
from contextlib import suppress
from dataclasses import replace

import torch
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from faults.fault import KERNELS, SCALED_MM, TE_PYTHON, TORCH, TORCH_TARGET, fault

_GEMM = "torch:_scaled_mm"
_TE = "transformer_engine.pytorch"
_TARGET = "te_conformance.targets.scaled_mm"
_UPDATE = "transformer_engine_torch:fused_amax_and_scale_update_after_reduction"
_unseeded = random.SystemRandom()


@fault(SCALED_MM, _GEMM, "test_compiled_errs_as_eager_does")
def compiled_gemm_misreads_a_scale(mm, a, b, scale_a, scale_b, **options):
    """Compiled code reads a scale 2% too large"""
    return mm(a, b, scale_a * (1.02 if torch.compiler.is_compiling() else 1), scale_b, **options)


@fault(
    SCALED_MM,
    _GEMM,
    "test_training_repeats_from_a_seed",
    "test_a_linear_gives_the_same_bits_every_time",
)
def racing_sums(mm, a, b, scale_a, scale_b, **options):
    """Results vary from call to call in the last bits of FP32, as with atomic adds"""
    return mm(a, b, scale_a * (1 + _unseeded.random() * 2**-16), scale_b, **options)


@fault(KERNELS, "te_stand_in.casts:amax_of", "test_fused_modules_record_the_amax_of_each_operand")
def amax_skips_a_third(amax_of, x):
    """amax skips the last third of a tensor"""
    return amax_of(x.flatten()[: x.numel() * 2 // 3])


@fault(SCALED_MM, _GEMM, "test_fp8_tracks_bf16", "test_greedy_generation_continues_the_stride")
def fp8_gradients_vanish(mm, a, b, scale_a, scale_b, **options):
    """Gradient GEMMs give zeros, so FP8 layers learn nothing"""
    return mm(a, b, scale_a * (a.dtype != torch.float8_e5m2), scale_b, **options)


@fault(
    TORCH,
    "torch.nn.functional:scaled_dot_product_attention",
    "test_loss_needs_attention_and_no_sight_of_the_future",
    "test_later_tokens_do_not_change_earlier_logits",
)
def attention_sees_the_future(attend, query, key, value, *args, **options):
    """Attention ignores its mask"""
    return attend(query, key, value)


@fault(
    TORCH,
    "torch.nn.parallel:DistributedDataParallel.__init__",
    "test_ddp_gradients_are_the_mean_of_each_rank_alone",
)
def ddp_skips_the_end_of_a_bucket(construct, model, *args, **options):
    """The last 64 gradients of each bucket are left out of the reduction"""

    def hook(group, bucket):
        own = bucket.buffer()[-64:].clone()
        return allreduce_hook(group, bucket).then(lambda done: torch.cat([done.value()[:-64], own]))

    construct(model, *args, **options)
    model.register_comm_hook(None, hook)


@fault(KERNELS, "te_stand_in.casts:to_codes", "test_a_huge_cast_reaches_its_last_element")
def cast_offsets_wrap(cast, scaled, dtype):
    """A cast's offsets wrap, here at 2^17 elements"""
    return cast(scaled.take(torch.arange(scaled.numel()) % 2**17).view(scaled.shape), dtype)


@fault(KERNELS, _UPDATE, "test_layers_that_sit_out_steps_come_back_unchanged")
def idle_scales_reset(update, reduced, histories, scales, *args):
    """The scale of an operand that saw no data goes back to 1"""
    idle = (reduced == 0).split([len(scale) for scale in scales])
    update(reduced, histories, scales, *args)
    for scale, where in zip(scales, idle, strict=True):
        scale.data[where] = 1


@fault(
    TE_PYTHON,
    f"{_TE}.quantization:FP8GlobalStateManager.autocast_enter",
    "test_calibration_does_not_quantize",
)
def calibration_quantizes(enter, enabled=False, calibrating=False, **options):
    """Calibration switches FP8 on"""
    enter(enabled=enabled or calibrating, calibrating=calibrating, **options)


@fault(
    TE_PYTHON,
    f"{_TE}:Linear.forward",
    "test_accumulated_gradients_are_the_sum_of_the_separate_ones",
)
def weight_gradient_overwritten(forward, module, *args, **options):
    """Each microbatch replaces the weight's gradient"""
    module.weight.grad = None
    return forward(module, *args, **options)


@fault(TE_PYTHON, f"{_TE}:LayerNorm.forward", "test_fp8_leaves_a_norm_unquantized")
def norm_output_through_fp8(forward, *args, **options):
    """Under autocast, a lone LayerNorm's output passes through E4M3"""
    from transformer_engine.pytorch.quantization import FP8GlobalStateManager as state

    y = forward(*args, **options)
    return y + (y.to(torch.float8_e4m3fn).to(y.dtype) - y).detach() * state.is_fp8_enabled()


@fault(
    TE_PYTHON,
    f"{_TE}:LayerNormMLP.forward",
    "test_a_layer_does_not_read_memory_that_it_never_wrote",
)
def output_buffer_not_cleared(forward, *args, **options):
    """A result is added to zero times a buffer that was never written"""
    y, *rest = forward(*args, **options)
    return (y + 0 * torch.empty_like(y), *rest)


@fault(TORCH_TARGET, f"{_TARGET}.casts:Caster.forward", "test_evaluation_does_not_change_training")
def evaluation_moves_the_scales(cast, caster, x, recipe, training=True):
    """A pass under `no_grad` updates the delayed scales"""
    return cast(caster, x, recipe, True)


@fault(
    TORCH_TARGET,
    f"{_TARGET}.casts:Caster.update",
    "test_a_new_margin_takes_effect",
    "test_delayed_scales_move_again_after_another_precision",
    "test_no_scale_collapses_or_keeps_saturating",
)
def scales_set_only_once(update, caster, *args):
    """Delayed scales keep the value of their first step"""
    if not caster.history.any():
        update(caster, *args)


@fault(
    TORCH_TARGET, f"{_TARGET}.modules:store_in_fp8", "test_fp8_weights_keep_perplexity_and_accuracy"
)
def stored_weights_scale_halved(store, root, recipe):
    """Weights stored in FP8 keep an inverse scale that is one binade too small"""
    store(root, recipe)
    for name, buffer in root.named_buffers():
        if name.endswith("_scale_inv"):
            buffer /= 2


@fault(TORCH_TARGET, f"{_TARGET}.linear:autocast", "test_pure_e5m2_is_refused")
def e5m2_becomes_hybrid(autocast, recipe):
    """Pure E5M2 silently runs as HYBRID"""
    return autocast(recipe and replace(recipe, format="HYBRID"))


@fault(
    TE_PYTHON,
    f"{_TE}.module.base:TransformerEngineBaseModule.set_extra_state",
    "test_a_plain_load_restores_the_scales_or_says_how_to",
)
def refused_state_dropped_silently(restore, module, state):
    """Pickled scales are skipped without a word, where they should be refused"""
    with suppress(RuntimeError):
        restore(module, state)


@fault(KERNELS, _UPDATE, "test_scales_follow_an_amax_to_the_end_of_fp32_and_back")
def overflowing_scale_becomes_infinite(update, reduced, histories, scales, *args):
    """A scale that overflows becomes Inf instead of FP32's largest number"""
    update(reduced, histories, scales, *args)
    for scale in scales:
        scale.data[scale == torch.finfo(torch.float32).max] = torch.inf


@fault(KERNELS, "transformer_engine_torch:quantize", "test_casts_are_exact_at_the_end_of_fp32")
def subnormal_inputs_flushed(quantize, x, *args, **options):
    """A cast reads FP32's subnormals as zero, as under fast math"""
    return quantize(x * (x.abs() >= torch.finfo(torch.float32).tiny), *args, **options)
