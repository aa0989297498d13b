"""A Python module with the filter that torchao's `convert_to_float8_training` takes."""

from collections.abc import Mapping

from te_conformance.spec import PrecisionName, is_fp8
from te_conformance.store.plans import Kind, Plan

PRECISIONS: tuple[PrecisionName, ...] = ("fp8_current", "bf16")

_MODULE = '''\
"""The layers that torchao runs in FP8, with tensorwise scaling. Train the others in BF16."""

FP8_LAYERS = frozenset([
{names}])


def module_filter_fn(module, fqn):
    return fqn in FP8_LAYERS


def convert(model, config=None):
    """Like torchao's function with the filter, but fails unless it finds every planned layer."""
    from torch import nn
    from torchao.float8 import convert_to_float8_training

    linear = {{fqn for fqn, module in model.named_modules() if isinstance(module, nn.Linear)}}
    if missing := sorted(FP8_LAYERS - linear):
        raise ValueError(f"{{missing[0]!r}} is planned in FP8, but is no nn.Linear of the model")
    return convert_to_float8_training(model, module_filter_fn=module_filter_fn, config=config)
'''


def module_of(layer: str) -> str:
    return layer


def why_not(layer: str, precision: PrecisionName, kinds: Mapping[str, Kind | None]) -> str | None:
    if precision not in PRECISIONS:
        return "torchao's filter chooses only between FP8 with current scaling and BF16"
    if is_fp8(precision) and kinds[layer] not in ("nn.Linear", None):
        return f"torchao converts only nn.Linear, and its kind is {kinds[layer]}"
    return None


def text(plan: Plan, stages: int | None) -> str:
    """The filter uses the layers' full names, so `convert` must be given the whole model."""
    names = (f"    {name!a},\n" for name, p in plan.precisions.items() if is_fp8(p))
    return _MODULE.format(names="".join(names))
