"""Faults that have no place below the `torch` target."""

from faults.fault import TORCH_TARGET, fault

_PACKAGE = "te_conformance.targets.scaled_mm"


@fault(TORCH_TARGET, f"{_PACKAGE}.linear:autocast")
def torch_silent_bf16(autocast, recipe):
    """autocast does not switch FP8 on"""
    return autocast(None)


@fault(TORCH_TARGET, f"{_PACKAGE}.modules:TransformerLayer.forward")
def torch_layer_gain(forward, *args, **options):
    """A whole layer's output is 2% too small"""
    return forward(*args, **options) * 0.98


@fault(TORCH_TARGET, f"{_PACKAGE}.casts:Caster.update")
def scales_frozen(update, *args):
    """Delayed scales stay at 1"""
