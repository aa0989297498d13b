"""The script for a row of the grid: a short driver, and the source of the row's uses."""

import inspect
import math
from collections.abc import Mapping
from pathlib import Path
from string import Template

from te_conformance.judge.sums import sum_limit
from te_conformance.repro import sources
from te_conformance.repro.script import (
    AUTOCAST,
    DEVICE,
    RECIPES,
    TE,
    NoScript,
    Script,
    recipe_source,
)
from te_conformance.spec import CURRENT, DELAYED
from te_conformance.spec.grid import Row
from te_conformance.spec.operations import Chain
from te_conformance.spec.options import ATTENDING, GROUPED, MADE, OPS, REPEATABLE
from te_conformance.spec.te_names import constructor_arguments, spelled
from te_conformance.workloads.grid.blocks import HEADS, LENGTH, WIDTH, layer_of, size_of
from te_conformance.workloads.grid.model import GAINS
from te_conformance.workloads.grid.use import Use
from te_conformance.workloads.grid.uses import calling, kinds_of

DRIVER = Path(__file__).with_name("driver.py.in")

# Graphs need these on the device beforehand, so each is a constant of the script.
_CONSTANTS = {
    "rotary_pos_emb": f"torch.rand({LENGTH}, 1, 1, {WIDTH // HEADS // 2}).tile(2).to(device)",
    "core_attention_bias": f"torch.randn(1, {HEADS}, {LENGTH}, {LENGTH}).to(device, dtype)",
    "alibi_slopes": f"0.5 ** torch.arange(2.0, {2 + HEADS}, device=device)",
}
_NOT_IN_THE_DRIVER = "idle_expert|fp8_output|backend:*|*:tensor|*:tuple|hidden_size"
_HALVES = "[x.shape[:-1].numel() // 2] * 2"
_AMP = "torch.autocast(device, torch.bfloat16, cache_enabled=False)"
_UNLESS_PER_BLOCK = "None if AutocastPerBlock in map(type, self.uses) else recipe"
_CLEAR_MAIN_GRAD = (
    "[p.main_grad.zero_() for p in self.blocks.parameters() if 'main_grad' in vars(p)]"
)
_IN_A_SCRIPT = {
    "self.target, self.row": "",
    "self.target.": "",
    "self.row.has": "self.has",
    "self.row.precision.dtype": "dtype",
    "self.row.precision.recipe": "recipe",
}


class _Source(str):
    def __repr__(self) -> str:
        return self


def script(row: Row) -> Script:
    """It draws its own data, so it needs no file beside it."""
    recipe, layer = row.precision.recipe, layer_of(row)
    kinds = kinds_of(row)
    if layer.call != layer_of(row.plain).call or row.has(_NOT_IN_THE_DRIVER):
        raise NoScript("the script's driver cannot call its module in that way")
    constants = [f"{name} = {source}" for name, source in _CONSTANTS.items()]
    constants += [
        f"{name} = namedtuple('Precision', 'recipe')({recipe_source(precision.recipe)})"
        for name, precision in {"CURRENT": CURRENT, "DELAYED": DELAYED}.items()
        if precision.recipe
    ]
    bases = {
        base: None for kind in kinds for base in kind.__mro__[::-1] if base not in (Use, object)
    }
    uses = "\n".join([inspect.getsource(calling.inside), *map(inspect.getsource, bases)])
    for ours, own in (_IN_A_SCRIPT | {"self.row.recipe": repr(row.recipe)}).items():
        uses = uses.replace(ours, own)
    values = "values.bfloat16().to(p.device, p.dtype)"
    write = f"p.detach().copy_({values})"
    if any("write" in vars(kind) for kind in kinds):
        write = f"any(hook(p, {values}) for hook in self.hooks('write')) or {write}"
    switches = (REPEATABLE if row.module in ATTENDING else {}) | row.merged("switches")
    tokens = ["size", size_of(row).length][:: 1 if row.has("qkv_format:bshd") else -1]
    several = row.has("return_bias|return_layernorm_output*|MakeExtraOutput")
    text = Template(DRIVER.read_text()).substitute(
        imports=f"{TE}\n{RECIPES}",
        switches=f"os.environ.update({switches})" * bool(switches),
        device=DEVICE,
        dtype=row.precision.dtype,
        autocast=AUTOCAST,
        recipe=recipe and recipe_source(recipe),
        amp=_AMP if row.has("torch.autocast") else "nullcontext()",
        constants="\n".join(constants),
        uses=uses,
        call=_call(row),
        first_output="[0]" * several,
        inner="self[0][0]" if row.module in OPS else "self[0]",
        shape=", ".join(map(str, [*tokens, size_of(row).width])),
        region=_UNLESS_PER_BLOCK if row.has("autocast:per_block") else "recipe",
        seed=0 if row.has("equal_weights") else "index",
        gains=[1, -1, 1] if row.has("microbatches") else GAINS,  # `Model.update` says why.
        write=write,
        name="n[4:]" if row.has("equal_weights") else "n",  # Their gradients are added up.
        gradient=_gradient(row),
        module=_module(row),
        kinds=_names(kinds),
        options=sorted(row.names),
        plain_module=_module(row.plain),
        plain_kinds=_names(kinds_of(row.plain)),
        plain_options=sorted(row.plain.names),
        limit=_limit(row),
        clear_main_grad=_CLEAR_MAIN_GRAD * row.has("fuse_wgrad_accumulation*"),
        varied=" and ".join(name for name in row.options if name not in row.plain.names),
    )
    code = sources.shortened(text)
    if missing := sources.undefined(code):
        raise NoScript(f"its uses need {', '.join(sorted(missing))}, which only the suite has")
    return Script(code)


def _module(row: Row) -> str:
    place = {"device": _Source("device"), "params_dtype": _Source("dtype")}
    init = {**layer_of(row).init, **place}
    if row.module not in OPS:
        return f"te.{row.module}({_keywords(constructor_arguments(row.module, init))})"
    operations = (
        f"te.ops.{step.kind}({', '.join([*map(repr, step.args), _keywords(step.options)])})"
        for step in Chain(row.module, init).steps()
    )
    return f"te.ops.Sequential({', '.join(operations)})"


def _call(row: Row) -> str:
    if row.module == "ops.GroupedLinear":
        return f"x.flatten(0, -2), torch.tensor({_HALVES}, device=x.device)"
    made = {name: _Source(name) for name in _CONSTANTS} | {"encoder_output": _Source("x.flip(-1)")}
    given = {n: made.get(n, v) if v is MADE else v for n, v in layer_of(row).call.items()}
    given |= {"m_splits": _Source(_HALVES)} if row.module in GROUPED else {}
    extra = (
        [f"x.tile({Chain(row.module, layer_of(row).init).widening})"]
        if row.has("AddExtraInput")
        else []
    )
    return ", ".join(filter(None, ["x.view_as(x)", *extra, _keywords(spelled(row.module, given))]))


def _keywords(arguments: Mapping[str, object]) -> str:
    for name in (name for name, value in arguments.items() if value is MADE):
        raise NoScript(f"the script's driver has no value for {name}")
    return ", ".join(f"{name}={value!r}" for name, value in arguments.items())


def _gradient(row: Row) -> str:
    own = "(p.grad.double() if p.grad is not None else torch.zeros(p.shape, device=device))"
    if not row.has("fuse_wgrad_accumulation*"):
        return own
    return f"(p.main_grad.double() if hasattr(p, 'main_grad') else {own})"


def _limit(row: Row) -> str:
    """Only parameters' gradients may differ, and only where they are summed in another order."""
    if not (row.has("microbatches") or any(option.changes == "sums" for option in row.chosen)):
        return "0"
    # The norms of independent terms add up to sqrt(terms) times that of their sum.
    terms = (1 + row.has("microbatches")) * (1 + row.has("equal_weights"))
    share = sum_limit(terms, row.precision.dtype) * math.sqrt(terms)
    return f"(0 if 'microbatch' in name else {share:.2g} * expected[name].norm())"


def _names(kinds: list[type[Use]]) -> str:
    return f"[{', '.join(kind.__name__ for kind in kinds)}]"
