"""Prepares attention's results for the statistical comparison."""

from collections.abc import Mapping

from torch import Tensor

# A token's rounding errors grow with its attention weights, which show in these results.
_SIZED_BY = {
    "output": "output",
    "grad(query)": "output",
    "grad(key)": "grad(value)",
    "grad(value)": "grad(value)",
}


def levelled(results: Mapping[str, Tensor], exact: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Scales down, by powers of two, the tokens whose weights are larger than the average.

    A query that sees few keys errs several times as much as the rest, and by so few roundings that
    the ideal result, which is one draw of them, does not tell how much.
    """
    scaled = {}
    for name, tensor in results.items():
        squares = exact[_SIZED_BY[name]].square().mean(-1, keepdim=True)
        steps = (squares / squares.mean()).nan_to_num().clamp(min=1).sqrt().log2().round()
        scaled[name] = tensor.cpu() / steps.exp2().to(tensor.dtype)
    return scaled
