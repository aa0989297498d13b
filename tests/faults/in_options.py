"""Faults that need an option or a way of calling, planted in TE 2.21 for the grid to find."""

import torch

from faults.fault import TE_PYTHON, fault


def te(path):
    return fault(TE_PYTHON, f"transformer_engine.pytorch{path}", "test_grid")


@te(":LayerNormMLP.__init__")
def epsilon_ignored(init, module, *args, eps=None, **options):
    """LayerNormMLP ignores `eps`"""
    init(module, *args, **options)


@te(":Linear.forward")
def saved_input_overwritten(forward, module, x, **options):
    """With `save_original_input`, the backward pass rounds the caller's input in place"""
    y = forward(module, x, **options)
    if module.save_original_input and getattr(y, "grad_fn", None):

        def overwrite(*_):
            x.data.round_()

        y.grad_fn.register_hook(overwrite)
    return y


@te(":LayerNormLinear.forward")
def cached_weight_cast_again(forward, module, x, is_first_microbatch=None, **options):
    """A cached weight is cast for every microbatch, with the right result"""
    flag = None if is_first_microbatch is None else not module.fuse_wgrad_accumulation
    return forward(module, x, is_first_microbatch=is_first_microbatch or flag, **options)


@te(":GroupedLinear.forward")
def grouped_main_grad_overwritten(
    forward, module, x, m_splits, is_first_microbatch=None, **options
):
    """GroupedLinear takes every microbatch for the first, and overwrites `main_grad`"""
    flag = module.fuse_wgrad_accumulation or is_first_microbatch
    return forward(module, x, m_splits, flag, **options)


@te(".distributed:_set_cuda_rng_state")
def recompute_draws_new_dropout(restore, state, **options):
    """Recompute does not restore the random state, so dropout drops other elements"""
    torch.manual_seed(0)


@te(":Linear.forward")
def frozen_weight_gets_a_gradient(forward, module, x, **options):
    """Linear gives a frozen weight a gradient of zeros, which weight decay then acts on"""
    for weight in module.parameters():
        if not weight.requires_grad:
            weight.grad = torch.zeros(weight.shape, dtype=weight.dtype, device=weight.device)
    return forward(module, x, **options)


@te(":LayerNormMLP.__init__")
def output_init_method_ignored(init, module, *args, output_layer_init_method=None, **options):
    """LayerNormMLP ignores `output_layer_init_method`"""
    init(module, *args, **options)


@te(":GroupedLinear.forward")
def output_in_the_dtype_of_the_weights(forward, module, x, m_splits, *args, **options):
    """Under `torch.autocast`, GroupedLinear returns FP32"""
    y = forward(module, x, m_splits, *args, **options)
    return y.to(module.weight0.dtype) if isinstance(y, torch.Tensor) else y


@fault(TE_PYTHON, "transformer_engine.common.recipe:Float8CurrentScaling.__init__", "test_grid")
def power_of_two_scales_ignored(init, recipe, use_power_2_scales=False, **options):
    """Current scaling ignores `use_power_2_scales`"""
    init(recipe, **options)


@te(":LayerNormLinear.reset_parameters")
def norm_bias_never_written(reset, module, **options):
    """The bias of LayerNormLinear's norm starts as whatever its memory held"""
    reset(module, **options)
    if module.layer_norm_bias is not None:
        module.layer_norm_bias.data = torch.empty_like(module.layer_norm_bias)
