"""Faults that only a model's own sizes meet. They show with `--model`, and nowhere else."""

from pathlib import Path

from faults.fault import SCALED_MM, TE_PYTHON, fault

_CONFIGS = Path(__file__).parents[1] / "model" / "configs"
CONFIG_OF = {}


def in_model(config, place, wrapping, check):
    def declare(function):
        CONFIG_OF[function.__name__] = _CONFIGS / f"{config}.json"
        return fault(place, wrapping, f"test_a_models_{check}")(function)

    return declare


@in_model("llama3-8b", SCALED_MM, "torch:_scaled_mm", "gemm_is_right_in_every_tile")
def tile_spoiled_at_k_14336(mm, a, *operands, **options):
    """One 16x16 tile holds its neighbour's values, only if K is 14336"""
    result = mm(a, *operands, **options)
    if a.shape[1] == 14336:
        result[80:96, 2992:3008] = result[64:80, 2992:3008].clone()
    return result


@in_model(
    "small",
    TE_PYTHON,
    "transformer_engine.pytorch:LayerNormLinear.forward",
    "layer_errs_as_the_ideal_one_does",
)
def fused_gradient_gain_at_one_width(forward, module, x, **options):
    """LayerNormLinear's input gradient is 2% too large, only with 1408 outputs"""
    if module.out_features == 1408 and x.requires_grad:
        x = x.view_as(x)
        x.register_hook(lambda gradient: gradient * 1.02)
    return forward(module, x, **options)


@in_model(
    "small",
    TE_PYTHON,
    "transformer_engine.pytorch:Linear.forward",
    "options_change_nothing_they_should_not",
)
def main_grad_edge_lost_at_one_width(forward, module, x, **options):
    """The last 64 columns of `main_grad` stay zero, only with 704 inputs"""
    y = forward(module, x, **options)
    if module.in_features == 704 and module.fuse_wgrad_accumulation and y.grad_fn:

        def lose(*_):
            module.weight.main_grad[:, -64:] = 0

        y.grad_fn.register_hook(lose)
    return y
