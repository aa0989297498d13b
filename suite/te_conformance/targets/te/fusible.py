"""Reaches the linear operations of te.ops, which a Sequential runs without calling them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

_PACKAGE = "transformer_engine.pytorch.ops."
_PLAIN = {"Linear", "BasicLinear", "GroupedLinear", "Bias"}
_EXTRAS = {
    "tensor_parallel_mode": "it is tensor-parallel",
    "_accumulate_into_main_grad": "it accumulates into main_grad",
    "_scale_bias": "it scales its bias",
    "single_grouped_bias": "it keeps its biases in one tensor",
}


def kind_of(module: nn.Module) -> str | None:
    """The name of the class from te.ops that the module is. It does not import TE."""
    return next(
        (k.__name__ for k in type(module).__mro__ if k.__module__.startswith(_PACKAGE)), None
    )


def extra_work(operation: nn.Module) -> str | None:
    """What a linear operation does beyond its GEMMs and bias."""
    for part in operation.modules():
        if (kind := kind_of(part)) and kind not in _PLAIN:
            return f"it includes {kind}"
        for attribute, cause in _EXTRAS.items():
            if getattr(part, attribute, None):
                return cause
    return None


def delayed_scales(operation: nn.Module, prefixes: list[str]) -> dict[str, Tensor]:
    """By operand. `prefixes` has one entry for each group."""
    basic: Any = next(m for m in operation.modules() if kind_of(m) != "Linear" and kind_of(m))
    if basic._quantizers is None:
        return {}
    quantizers = {
        prefix + operand: basic.get_quantizer(direction, index)
        for i, prefix in enumerate(prefixes)
        for operand, direction, index in [
            ("input", "forward", 2 * i),
            ("weight", "forward", 2 * i + 1),
            ("gradient", "backward", i),
        ]
    }
    return {n: q.scale for n, q in quantizers.items() if hasattr(q, "amax") and hasattr(q, "scale")}


def why_inseparable(sequential: nn.Module) -> str | None:
    if any(any(getattr(op, "_extra_input_channels", ())) for op in sequential.modules()):
        return "its Sequential passes tensors through named channels"
    if not type(sequential).forward.__module__.startswith(_PACKAGE):
        return "its Sequential has a forward of its own"
    return None


@contextmanager
def unfused(sequential: nn.Module) -> Iterator[None]:
    """Makes a Sequential call each operation. These contexts may end in any order."""
    own = vars(sequential)
    if not isinstance(forward := own.get("forward"), _OneByOne):
        forward = own["forward"] = _OneByOne(sequential, forward)
    forward.users += 1
    try:
        yield
    finally:
        forward.users -= 1
        if not forward.users:
            del own["forward"]
            own.update({"forward": forward.replaced} if forward.replaced else {})


class _OneByOne:
    def __init__(self, sequential: Any, replaced: object) -> None:
        self.sequential, self.replaced, self.users = sequential, replaced, 0

    def __call__(self, input: Tensor, *extra_inputs: Tensor, op_kwargs: Any = None) -> Any:
        x, extra_outputs, given = input, [], op_kwargs or {}
        kwargs = {self.sequential[k] if isinstance(k, int) else k: given[k] for k in given}
        for op in self.sequential:
            count = getattr(op, "num_extra_inputs", 0)
            x = op(x, *extra_inputs[:count], **kwargs.get(op, {}))
            extra_inputs = extra_inputs[count:]
            if isinstance(x, tuple) and hasattr(op, "num_extra_outputs"):
                x, *extra = x
                extra_outputs += extra
        return (x, *extra_outputs) if extra_outputs else x
