"""Faults in the optimizers, in clipping, and on the way back into quantized parameters."""

import torch

from faults.fault import KERNELS, TE_PYTHON, fault

_TEX = "transformer_engine_torch"
_TE = "transformer_engine.pytorch"
_ADAM = f"{_TE}.optimizers.fused_adam:FusedAdam"
_APPLIER = f"{_TE}.optimizers.multi_tensor_apply:MultiTensorApply.__call__"
_UTILS = f"{_TE}.tensor.utils"
_FORMULA = "test_an_optimizer_follows_its_formula"
_CLIPPING = "test_clipping_finds_the_norm_and_scales_every_gradient"
_first_rates = {}


@fault(KERNELS, "te_stand_in.optimizers:adam", _FORMULA)
def epsilon_is_corrected_too(adam, gradient, weight, mean, square, options, skip=None):
    """Adam adds its epsilon before the bias correction"""
    lr, beta1, beta2, eps, step, *others = options
    options = (lr, beta1, beta2, eps / (1 - beta2**step) ** 0.5, step, *others)
    return adam(gradient, weight, mean, square, options, skip)


@fault(KERNELS, f"{_TEX}:multi_tensor_adam_param_remainder", _FORMULA)
def remainder_loses_its_low_bits(adam, chunk, flag, lists, *options):
    """A master weight's remainder keeps only its upper 8 bits"""
    adam(chunk, flag, lists, *options)
    for remainder in lists[4]:
        remainder &= -256


@fault(TE_PYTHON, f"{_ADAM}.load_state_dict", "test_an_optimizer_resumes_from_its_state")
def state_loads_through_bf16(load, optimizer, state):
    """Loading rounds the state to the parameters' dtype, as PyTorch's own loading does"""
    load(optimizer, state)
    for parameter, own in optimizer.state.items():
        own["exp_avg"].copy_(own["exp_avg"].to(parameter.dtype))


@fault(TE_PYTHON, f"{_ADAM}.step", "test_any_ranks_groups_resume_an_optimizer")
def empty_group_counts_no_steps(step, optimizer, *args, **options):
    """A group without parameters does not count steps"""
    step(optimizer, *args, **options)
    for group in optimizer.param_groups:
        group["step"] *= bool(group["params"])


@fault(TE_PYTHON, f"{_ADAM}.zero_grad", "test_a_parameter_without_a_gradient_is_left_alone")
def gradients_stay_as_zeros(zero_grad, optimizer):
    """`zero_grad()` keeps the gradients, so a parameter without one goes on moving"""
    for parameter in (p for group in optimizer.param_groups for p in group["params"]):
        if parameter.grad is not None:
            parameter.grad = torch.zeros_like(parameter)


@fault(TE_PYTHON, _APPLIER, "test_a_gradient_of_zeros_is_a_gradient")
def zero_gradients_are_skipped(apply, applier, kernel, flag, lists, *args):
    """A parameter whose gradient is zero gets neither its momentum nor its decay"""
    kept = [[x for x, first in zip(xs, lists[0], strict=True) if first.any()] for xs in lists]
    return apply(applier, kernel, flag, kept, *args)


@fault(TE_PYTHON, _APPLIER, "test_an_empty_parameter_does_not_disturb_the_others")
def empty_tensor_ends_the_list(apply, applier, kernel, flag, lists, *args):
    """The tensors after an empty one are left out"""
    end = [*(x.numel() for x in lists[0]), 0].index(0)
    return apply(applier, kernel, flag, [tensors[:end] for tensors in lists], *args)


@fault(TE_PYTHON, _APPLIER, "test_every_one_of_many_parameters_is_updated", _CLIPPING)
def tensor_lost_between_launches(apply, applier, kernel, flag, lists, *args):
    """The 37th tensor of a list is left out"""
    return apply(applier, kernel, flag, [xs[:36] + xs[37:] for xs in lists], *args)


@fault(
    TE_PYTHON,
    _APPLIER,
    "test_each_gradient_has_its_norm",
    "test_scaling_converts_between_dtypes",
    "test_a_huge_parameter_is_clipped_and_updated_to_its_end",
)
def last_element_is_not_reached(apply, applier, kernel, flag, lists, *args):
    """The multi-tensor kernels miss the last element of a tensor of over 10,000"""
    cut = [[x.view(-1)[:-1] if x.numel() > 10_000 else x for x in xs] for xs in lists]
    return apply(applier, kernel, flag, cut, *args)


@fault(
    KERNELS,
    f"{_TEX}:multi_tensor_adam_capturable",
    "test_a_step_that_overflows_is_not_taken_or_counted",
)
def overflow_flag_is_ignored(adam, chunk, flag, *args):
    """Capturable Adam takes a step whose gradients overflowed"""
    adam(chunk, flag * 0, *args)


@fault(TE_PYTHON, _APPLIER, _FORMULA)
def learning_rate_is_read_once(apply, applier, kernel, flag, lists, *args):
    """Adam keeps each group's first learning rate, as a graph does with a number"""
    if "adam" in kernel.__name__:
        args = (_first_rates.setdefault(args[1], args[0] + 0), *args[1:])
    return apply(applier, kernel, flag, lists, *args)


@fault(
    KERNELS, f"{_TEX}:multi_tensor_l2norm", "test_a_gradient_that_is_not_finite_shows_in_the_norm"
)
def norm_skips_nan(norm, chunk, flag, lists, *args):
    """The norm leaves out gradients that are NaN"""
    return norm(chunk, flag, [[x.masked_fill(x.isnan(), 0) for x in lists[0]]], *args)


@fault(
    TE_PYTHON,
    f"{_UTILS}:post_all_gather_processing",
    "test_master_weights_reach_parameters_in_a_buffer",
)
def transpose_is_not_remade(process, weights):
    """After the gather, the backward pass still reads the old transposed copy"""


@fault(
    KERNELS, f"{_TEX}:mxfp8_scaling_partial_cast", "test_master_weights_reach_parameters_in_place"
)
def master_cast_skips_the_columns(cast, shard, rowwise, columnwise, *args):
    """The cast of master weights to MXFP8 writes only the row-wise copy"""
    cast(shard, rowwise, columnwise.clone(), *args)


@fault(KERNELS, f"{_TEX}:fp8_block_scaling_partial_cast", "test_a_shard_is_cast_into_its_place")
def shard_starts_at_zero(cast, shard, out, scales, height, width, start, *args):
    """A shard is cast with the scales of the weight's first blocks"""
    cast(shard, out, scales, height, width, 0, *args)


@fault(
    TE_PYTHON,
    f"{_TE}.quantization:FP8GlobalStateManager.with_high_precision_init_val",
    "test_master_weights_start_from_the_unquantized_values",
)
def initial_values_are_not_kept(asked):
    """`preserve_high_precision_init_val` has no effect"""
    return False


@fault(TE_PYTHON, f"{_TE}:Float8Tensor.quantize_", "test_fused_adam_updates_quantized_parameters")
def step_does_not_reach_the_parameter(quantize, parameter, values, **options):
    """Adam updates its master weights and never casts them back"""
    return parameter
