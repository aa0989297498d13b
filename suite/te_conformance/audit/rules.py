"""The rules of thumb that trainers use in place of a plan."""

import re
from collections import Counter
from collections.abc import Mapping

_BLOCK = re.compile(r"(?P<stack>|.*?\.)(?P<number>\d+)(\.|$)")


def exceptions(flops: Mapping[str, int]) -> dict[str, set[str]]:
    """The layers that each rule keeps in BF16. `flops` lists the layers in the model's order."""
    numbered = {name: match for name in flops if (match := _BLOCK.match(name))}
    stacks: Counter[str] = Counter()
    for name, match in numbered.items():
        stacks[match["stack"]] += flops[name]
    stack = max(stacks, key=stacks.__getitem__, default=None)
    blocks = {name: int(m["number"]) for name, m in numbered.items() if m["stack"] == stack}
    names, ends = list(flops), (min(blocks.values(), default=0), max(blocks.values(), default=0))
    head = set(names[names.index(list(blocks)[-1]) + 1 :] if blocks else names[-1:])
    outer = {name for name, number in blocks.items() if number in ends}
    return {
        "all FP8": set(),
        "all but the head": head,
        "all but the first and last blocks": outer,
        "all but the head and those blocks": head | outer,
    }
