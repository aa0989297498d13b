"""Appends rows to the grid until it covers what the table asks for. `ci/grid-rows` runs it.

quick: every pair of module, recipe, option and use.
full: every pair of recipe, option and use on each module, and on Linear every pair of options and
uses under each recipe.
"""

import random
from functools import cache
from itertools import combinations, dropwhile, product

from covertable.main import Controller

from te_conformance.known_issues.stacks import Stack
from te_conformance.machine.capabilities import SUPPORTED, dotted
from te_conformance.spec.grid import PRECISIONS, ROWS_FILE, Row, committed
from te_conformance.spec.options import ATTENDING, EXTRAS, FACTORS, GEMMS, LIFE, NORMS, OPS, OPTIONS
from te_conformance.spec.recipes import RECIPES
from te_conformance.store import known_issues, unsupported

# A pair goes to the first module that takes it: the cheap ones first, but those without FP8 last.
MODULES = (*GEMMS, *OPS, *ATTENDING, *NORMS)
# Two options count as paired only under a recipe that every GPU with FP8 runs, if they can be.
PHASES = [("delayed", "current"), tuple(PRECISIONS)]

ACTIVATIONS = [option.name for option in EXTRAS if "activation" in option.init]
SWIGLUS = ["activation:swiglu", "activation:clamped_swiglu"]
LIFE_NAMES = [option.name for option in LIFE]
OF_PARAMETERS = [
    *("built_in_autocast", "load_state_dict:assign", "device:str"),
    *("Module.requires_grad_", "Module.bfloat16"),
]
MAIN_GRAD = "fuse_wgrad_accumulation:as_megatron"
OF_A_DECODER = ["enc_dec_attn_mask", "enc_dec_bottom_right_diagonal"]
BACKENDS = ["backend:fused", "backend:flash"]
OF_ATTENTION = [
    option.name
    for factor in ("dtype", "weight layout", "source", "heads", "mask", "scores", "positions")
    for option in FACTORS[factor]
    if option.changes == "result" and "MultiheadAttention" in option.modules
]
# Options that are not crossed with the others run at `full` in these rows.
UNCROSSED = [
    *product(GEMMS, PRECISIONS, [("get_cpu_offload_context", "tokens:2048")]),
    *product(["LayerNormMLP"], ["bf16", "delayed", "current"], zip(ACTIVATIONS)),
    *product(["ops.Sequential"], ["bf16", "delayed"], zip(ACTIVATIONS)),
    *product(["ops.Sequential"], ["current"], product(ACTIVATIONS, ["cache_quantized_input"])),
    *product(["ops.Sequential"], ["current"], product(SWIGLUS, ["glu_interleave_size:32"])),
    *product(["ops.Sequential"], ["bf16", "current"], [["glu_linear_offset"]]),
    *product(["ops.Linear"], ["delayed", "current"], [["Quantize:backward"]]),
    *product(MODULES, ["delayed"], zip(LIFE_NAMES)),
    *product(["Linear", "ops.Linear"], ["bf16", "current", "mxfp8"], zip(LIFE_NAMES)),
    *product(["Linear", "ops.Linear"], RECIPES, product(OF_PARAMETERS, ["quantized_model_init"])),
    *product(MODULES, ["bf16"], [["Module.requires_grad_"]]),
    *product(GEMMS, PRECISIONS, [["_order"], ["_order", "is_first_microbatch", MAIN_GRAD]]),
    *product(GEMMS, ["bf16", "delayed"], [["is_first_microbatch", MAIN_GRAD, "called_twice"]]),
    *product(["Linear"], ["current"], [["make_graphed_callables", "autocast:per_block"]]),
    *product(["TransformerLayer"], ["bf16"], product(OF_A_DECODER, ["", "mask_in_forward"])),
    *product(["MultiheadAttention"], ["bf16"], product(BACKENDS, OF_ATTENTION)),
    *product(
        ["TransformerLayer"], ["bf16", "current"], product(BACKENDS, ["", "layer_type:decoder"])
    ),
]
# The rest of a training step meets each use once, at `full`.
WITH_EVERY_USE = [
    "Linear-delayed-cast_master_weights_to_fp8",
    "LayerNormLinear-current-cast_master_weights_to_fp8",
    "GroupedLinear-block_scaling-cast_master_weights_to_fp8",
    "LayerNormMLP-bf16-FusedAdam",
    "LayerNormLinear-current-quantized_model_init+FusedAdam",
    "MultiheadAttention-current-num_gqa_groups:2+rotary_pos_emb+qkv_format:thd",
    "GroupedLinear-block_scaling-moe_permute",
    "Linear-current-parallel_cross_entropy",
]
USES = [o.name for factor in dropwhile("microbatches".__ne__, FACTORS) for o in FACTORS[factor]]
ATTEMPTS = 12

NEWEST = dotted(SUPPORTED["TE"][1])
LISTED = unsupported.Unsupported.of(unsupported.load(unsupported.SHIPPED), NEWEST)
REFUSED = [entry for entry in LISTED.entries if entry.in_grid]
ISSUES = Stack(NEWEST).listed(known_issues.shipped())
AVOIDED = REFUSED + [m for i in ISSUES if not i.harmless for m in i.match if not m.check]


@cache
def covers(row):
    """A row that the newest release refuses, or is known to fail, covers nothing."""
    names = list(row.names)
    return not row.problem() and all(
        m.culprits(row.module, row.recipe, names) is None for m in AVOIDED
    )


def pairs_of(row, level):
    """At `quick`, only rows that every GPU with FP8 runs pair an option with more than a recipe."""
    own = {frozenset(pair) for pair in combinations([row.recipe, *row.options], 2)}
    if level == "full":
        return {pair | {row.module} for pair in own}
    everywhere = row.recipe in PHASES[0]
    with_module = {frozenset([row.module, word]) for word in [row.recipe, *row.options]}
    return {pair for pair in own | with_module if everywhere or row.recipe in pair}


def needed(module, recipes, level, covered):
    """For each pair that is still to be covered on this module, the smallest rows that hold it."""
    factors = [[o.name for o in options if module in o.modules] for options in FACTORS.values()]
    singles = [(name,) for names in factors for name in names]
    doubles = [pair for two in combinations(factors, 2) for pair in product(*two)]
    starts = {}
    for names, recipe in product([(), *singles, *doubles], recipes):
        row = Row(module, recipe, names)
        for pair in pairs_of(row, level) - covered:
            if pair >= set(names) and covers(row):
                starts.setdefault(pair if level == "quick" else pair - {module}, []).append(row)
    return starts


class MostNewPairs:
    """A criterion for covertable, whose own is too slow for this many factors and constraints.

    A row grows by the option that adds most pairs, and stops when none adds any.
    """

    def __init__(self, table, starts):
        self.serial = {
            word: serial
            for factor, words in table.factors.items()
            for word, serial in zip(words, table.serials[factor], strict=True)
        }
        self.starts = {self.key(pair): rows for pair, rows in starts.items()}
        table.incomplete = {pair: pair for pair in table.incomplete if pair in self.starts}
        table.criterion = self

    def key(self, words):
        return tuple(sorted(self.serial[word] for word in words))

    def extract(self, table):
        starts = self.starts[next(iter(table.incomplete))]
        rows = [self.grown(random.choice(starts), table.incomplete) for _ in range(ATTEMPTS)]
        keys = [self.key([row.module, row.recipe, *row.options]) for row in rows]
        yield max(keys, key=lambda key: sum(p in table.incomplete for p in combinations(key, 2)))

    def grown(self, row, left):
        words = [row.module, row.recipe, *row.options]
        gains = {
            n: sum(self.key([n, w]) in left for w in words) for n in self.serial if n in OPTIONS
        }
        while any(gains.values()):
            name = max(gains, key=lambda name: gains[name] + random.random())
            del gains[name]
            if name not in row.options and covers(row.only([*row.options, name])):
                row = row.only([*row.options, name])
                gains = {n: gain + (self.key([n, name]) in left) for n, gain in gains.items()}
        return row


def covering(module, recipes, level, covered):
    factors = {"module": [module], "precision": list(recipes)}
    for factor, options in FACTORS.items():
        factors[factor] = [None, *(o.name for o in options if module in o.modules)]
    table = Controller(factors)
    MostNewPairs(table, needed(module, recipes, level, covered))
    return [Row(module, row["precision"]).only(row.values()) for row in table.make_async()]


def examples(match):
    """The smallest rows that a refusal or a known issue applies to, so that it is still seen."""
    wanted = [entry for entry in match.options if not entry.startswith("!")]
    choices = [[name for name in OPTIONS if Row("", "", (name,)).has(entry)] for entry in wanted]
    for module, recipe in product(MODULES, [*PHASES[0], *PHASES[1]]):
        rows = (Row(module, recipe).only(names) for names in product(*choices))
        meeting = (r for r in rows if match.culprits(module, recipe, list(r.names)) is not None)
        if row := next((row for row in meeting if not row.problem()), None):
            yield row


def with_every_use(base):
    def takes(row, use):
        wider = row.only([*row.options, use])
        # A simulated graph does not record the kernels that Triton interprets.
        graphed = use == "make_graphed_callables" and row.has("parallel_cross_entropy")
        return covers(wider) and wider.names > row.names and not graphed

    left = [use for use in USES if takes(base, use)]
    while left:
        row = base
        for use in left:
            row = row.only([*row.options, use]) if takes(row, use) else row
        left = [use for use in left if use not in row.names]
        yield row


def additions(levels):
    """Rows, with their levels, that cover what `levels` leaves uncovered."""
    random.seed(0)
    levels = dict(levels)
    for match in AVOIDED:
        for index, row in enumerate(examples(match)):
            if row not in levels:
                yield row, levels.setdefault(row, "full" if index else "quick")
    uncrossed = [Row(module, recipe).only(names) for module, recipe, names in UNCROSSED]
    uncrossed += [row for text in WITH_EVERY_USE for row in with_every_use(Row.parse(text))]
    for row in uncrossed:
        if row not in levels and not row.problem():
            yield row, levels.setdefault(row, "full")
    rounds = [(*r, PRECISIONS) for r in product(["quick", "full"], PHASES, MODULES)]
    rounds += [("full", [recipe], "Linear", [recipe]) for recipe in PRECISIONS]
    for level, recipes, module, counting in rounds:
        counted = (r for r, at in levels.items() if at in ("quick", level) and r.recipe in counting)
        covered = {pair for row in counted if covers(row) for pair in pairs_of(row, level)}
        for row in covering(module, recipes, level, covered):
            yield row, levels.setdefault(row, level)


if __name__ == "__main__":
    lines = [f"{level} {row}\n" for row, level in additions(committed())]
    with ROWS_FILE.open("a") as file:
        file.writelines(lines)
    print(f"added {len(lines)} rows")
