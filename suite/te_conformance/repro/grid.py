"""What the template of the grid needs to know of a row, as pieces of Python source."""

import textwrap
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from te_conformance.repro.scripts import NoScript, literal
from te_conformance.spec.grid import Row
from te_conformance.spec.operations import Chain
from te_conformance.spec.options import GROUPED, MADE, NORMS, OPS
from te_conformance.spec.te_names import SPELLINGS
from te_conformance.workloads.grid.blocks import (
    HEADS,
    INITIAL,
    LENGTH,
    WIDTH,
    arguments_of,
    size_of,
)
from te_conformance.workloads.grid.stages import STAGES


class Code(str):
    def __repr__(self) -> str:
        return self


@dataclass(frozen=True)
class Pair:
    """A row and its plain run in one script, whose variable `varied` tells them apart."""

    row: Row

    def __post_init__(self) -> None:
        if stages := STAGES.keys() & self.row.names:
            raise NoScript(f"{min(stages)} has no short form inside a row of the grid")

    def pick(self, pattern: str, then: object, otherwise: object) -> str:
        return self.either(lambda row: str(then if row.has(pattern) else otherwise))

    def either(self, expression: Callable[[Row], str]) -> str:
        varied, plain = expression(self.row), expression(self.row.plain)
        return plain if varied == plain else f"({varied} if varied else {plain})"

    def when(self, pattern: str, caller: Callable[[], str]) -> str:
        """Statements for the runs that have such an option."""
        return self.each(lambda row: caller() if row.has(pattern) else "")

    def each(self, caller: Callable[[Row], str]) -> str:
        """Statements that depend on the run's row."""
        varied, plain = caller(self.row), caller(self.row.plain)
        if varied == plain:
            return plain
        margin = varied[: len(varied) - len(varied.lstrip(" "))]
        branches = {"if varied": varied, "else": plain}
        return "".join(
            f"{margin}{head}:\n{textwrap.indent(body, '    ')}"
            for head, body in branches.items()
            if body
        )


@dataclass(frozen=True)
class Module:
    """The source expects `device` and `dtype` at construction, and `x` and `first` at a call."""

    row: Row

    def construction(self) -> str:
        if self.row.module in OPS:
            steps = (_call(f"te.ops.{s.kind}", *s.args, **s.options) for s in self.chain.steps())
            return _call("te.ops.Sequential", *map(Code, steps))
        init = dict(self._init)
        if self.row.module in NORMS:
            del init["normalization"]
        if "init_method" in init:
            names = list(INITIAL)[: 1 + ("hidden_size" in init)]
            init |= {n: Code(f"lambda w: nn.init.constant_(w, {INITIAL[n]})") for n in names}
        return _call(f"te.{self.row.module}", **self._spelled(init))

    def call(self) -> str:
        row, made = self.row, self._made()
        call = {name: Code(made[name]) if v is MADE else v for name, v in self._call.items()}
        inputs, splits = ["x.view_as(x)"], "[tokens // 2] * 2"
        if row.has("idle_expert"):
            splits = "[tokens, 0] if first else [0, tokens]"
        if row.module == "ops.GroupedLinear":
            inputs = ["x.flatten(0, -2)", f"torch.tensor({splits}, device=DEVICE)"]
        elif row.module in GROUPED:
            inputs.append(splits)
        if row.has("AddExtraInput"):
            inputs.append(f"x.tile({self.chain.widening})")
        flag = [Code("**flag")] * row.has("is_first_microbatch")
        return _call("self.module", *map(Code, inputs), *flag, **self._spelled(call))

    @cached_property
    def chain(self) -> Chain:
        return Chain(self.row.module, self._init)

    @cached_property
    def _init(self) -> dict[str, Any]:
        init = arguments_of(self.row)[0] | {"device": Code("device"), "params_dtype": Code("dtype")}
        made = {"tp_group": "torch.distributed.group.WORLD", "get_rng_state_tracker": "tracker()"}
        return init | {name: Code(code) for name, code in made.items() if name in init}

    @cached_property
    def _call(self) -> dict[str, Any]:
        return arguments_of(self.row)[1]

    def _spelled(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        spelling = SPELLINGS.get(self.row.module, {})
        return {spelling.get(name, name): value for name, value in arguments.items()}

    def _made(self) -> dict[str, str]:
        """In capitals are the template's constants: a graph's capture cannot copy to the device."""
        size, arbitrary = size_of(self.row), self.row.has("attn_mask_type:arbitrary")
        return {
            "encoder_output": "x.flip(-1)",
            "out": f"x.new_full((tokens, {size.out}), torch.nan)",
            "dgrad_out": f"x.new_full((tokens, {size.width}), torch.nan)",
            "attention_mask": "MASK[:batch]" if arbitrary else "PADDING[:batch, None, None]",
            "core_attention_bias": "SCORE_BIAS",
            "alibi_slopes": "SLOPES",
            "rotary_pos_emb": "ROPE",
            **dict.fromkeys(["cu_seqlens_q", "cu_seqlens_kv"], "ENDS[: batch + 1]"),
            **dict.fromkeys(["max_seqlen_q", "max_seqlen_kv"], str(LENGTH)),
        }

    @property
    def channels(self) -> int:
        return self._init.get("kv_channels", WIDTH // HEADS)


def _call(function: str, /, *args: object, **options: object) -> str:
    keywords = (f"{name}={literal(value)}" for name, value in options.items())
    return f"{function}({', '.join([*map(literal, args), *keywords])})"
