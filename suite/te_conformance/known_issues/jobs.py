"""Whether a known issue hits a user's job, may hit it, or does not."""

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from te_conformance.known_issues import words
from te_conformance.known_issues.stacks import Stack
from te_conformance.spec import RECIPES
from te_conformance.spec.patterns import matching
from te_conformance.store.known_issues import SERIOUS, Condition, Issue, Match, within
from te_conformance.store.layers import ModelLayer
from te_conformance.store.models import Model

Seen = Literal["step", "modules", "architecture", "nothing"]
"""How much of a use the model file tells."""
_CLOSED = {"bf16", "fp8", *RECIPES}
_IMPLIED = {
    "checkpoint": ("checkpoint:nested", "checkpoint:keywords"),
    "no_grad": ("no_grad:after_training",),
    "cached_in_evaluation": ("no_grad", "inference_mode"),
    "unquantized_first": ("no_grad:unquantized",),
    "inference_mode:first": ("inference_mode",),
    "fresh_gradients": ("make_graphed_callables",),
    "frozen:bias": ("frozen:vectors",),
    "params_dtype:float32": ("torch.autocast",),
    "state_dict": ("resume", "resume:into_a_used_model"),
    "resume": ("resume:into_a_used_model",),
    "quantized_model_init": ("quantized_model_init:raw_update", "quantized_model_init:on_resume"),
    "fuse_wgrad_accumulation": ("fuse_wgrad_accumulation:as_megatron",),
}
"""For each word, the grid's uses that amount to it."""


class Exposure(NamedTuple):
    depends: list[str]
    """What is not known of the job. Each is enough by itself to make the issue hit."""

    @property
    def state(self) -> Literal["hits", "may hit"]:
        return "may hit" if self.depends else "hits"

    def stops_the_job(self, issue: Issue, accepted: Collection[str]) -> bool:
        return not self.depends and issue.effect in SERIOUS and issue.id not in accepted

    def __str__(self) -> str:
        return self.state + f" if {'; or if '.join(self.depends)}" * bool(self.depends)


@dataclass(frozen=True)
class _Use:
    of: str
    recipe: str
    words: frozenset[str]
    seen: Seen

    def is_a(self, subjects: str) -> bool:
        return any(self.of in words.GROUPS.get(name, [name]) for name in subjects.split("|"))

    def has(self, pattern: str) -> bool:
        own = {*self.words, self.recipe, *["fp8"] * (self.recipe != "bf16")}
        return bool(matching(pattern, own))

    def may_have(self, word: str) -> bool:
        if word in _CLOSED or (self.seen == "step" and word not in words.LATER):
            return False
        if self.seen == "modules":
            return word in words.LATER or word in words.OF_THE_STEP
        return self.seen != "architecture" or not word.startswith(words.OF_THE_ARCHITECTURE)


class Job:
    def __init__(self, model: Model) -> None:
        self.model = model
        switches = {f"{name}:{value}" for name, value in model.switches.items()}
        self.uses = [
            _Use(of, recipe, frozenset({*own, *switches}), seen)
            for of, recipe, own, seen in _uses(model)
        ]

    @property
    def gap(self) -> str | None:
        """Why more issues are undecided than a capture would leave."""
        if self.model.observed:
            return None if self.model.observed.whole else "its capture could not see every call"
        return "its file lists only modules; `te-conformance capture` records the whole step"

    def exposure(self, issue: Issue, stack: Stack) -> Exposure | None:
        """Whether the issue hits this job, given a TE that has the bug. None if it cannot."""
        shared = _open_ranges(stack, torch=issue.torch, capability=issue.capability)
        ways = [
            list(dict.fromkeys([*way, *(shared or [])]))
            for way in self._ways(issue, stack)
            if shared is not None
        ]
        if [] in ways:
            return Exposure([])
        least = [way for way in ways if not any(set(other) < set(way) for other in ways)]
        depends = list(dict.fromkeys(", and ".join(way) for way in least))
        return Exposure(depends) if depends else None

    def _ways(self, issue: Issue, stack: Stack) -> Iterator[list[str]]:
        """For each use that could trigger the bug, the conditions that are still undecided."""
        conditions = issue.job or [c for match in issue.match for c in _as_conditions(match)]
        if not issue.job and any(not match.in_grid for match in issue.match):
            yield ["it uses TE in the same way as the checks that the entry names"]
        for condition in (c for c in conditions if within(c.te, stack.te)):
            ranges = _open_ranges(stack, capability=condition.capability, cublas=condition.cublas)
            for use in (use for use in self.uses if use.is_a(condition.uses[0])):
                if (
                    ranges is not None
                    and (left := _open_words(condition.uses[1:], use)) is not None
                ):
                    unseen = [f"the job calls {use.of}"] * (use.seen == "nothing")
                    yield [*unseen, *left, *filter(None, [condition.depends]), *ranges]


def _open_words(entries: list[str], use: _Use) -> list[str] | None:
    """The conditions that are still undecided, or None if the use cannot meet them."""
    left = []
    for entry in entries:
        alternatives, unwanted = entry.removeprefix("!").split("|"), entry.startswith("!")
        if any(map(use.has, alternatives)):
            if unwanted:
                return None
        elif not unwanted:
            if not (possible := list(filter(use.may_have, alternatives))):
                return None
            left.append(_either(possible))
    return left


def _either(possible: list[str]) -> str:
    if "no_grad" in possible:  # Its phrase covers this one.
        possible = [word for word in possible if word != "inference_mode"]
    phrases = words.LATER | words.OF_THE_STEP
    return " or ".join(phrases.get(word, f"it uses {word}") for word in possible)


def _open_ranges(stack: Stack, **ranges: str | None) -> list[str] | None:
    """The ranges whose version is unknown, or None if a known version is outside its range."""
    names = {"capability": "the GPU's compute capability", "cublas": "cuBLAS", "torch": "torch"}
    given = [(name, wanted, getattr(stack, name)) for name, wanted in ranges.items() if wanted]
    if any(version and not within(wanted, version) for _, wanted, version in given):
        return None
    return [f"{names[name]} is {wanted}" for name, wanted, version in given if not version]


def _as_conditions(match: Match) -> Iterator[Condition]:
    """A site's entry may name only the rows of the grid that show it."""
    if match.in_grid:
        subjects = "|".join(match.modules).replace("ops.Sequential", "ops") or "layer|norm|ops"
        recipes = ["|".join(match.recipes)] * bool(match.recipes)
        yield Condition.model_validate(
            {"uses": [subjects, *recipes, *match.options], "te": match.te}
        )


def _uses(model: Model) -> Iterator[tuple[str, str, Iterable[str], Seen]]:
    observed, recipes = model.observed, {layer.recipe or "bf16" for layer in model.layers}
    unseen = list(words.FUNCTIONS)
    if observed:
        yield from ((use.of, use.recipe, use.words, "step") for use in observed.uses)
        unseen = [] if observed.whole else _missed_by_the_capture(model)
        recipes = {"bf16", *RECIPES}
    else:
        seen: Seen = "architecture" if model.parameters else "modules"
        for layer in model.layers:
            if "te.ops" not in layer.options:
                yield layer.module, layer.recipe or "bf16", _words_of(model, layer), seen
        for call in model.other_calls:
            own = [name if v is True else f"{name}:{v}" for name, v in call.options.items()]
            of_ops = call.module == "ops.Sequential"  # The file does not say what it holds.
            for of in words.GROUPS["ops"] if of_ops else [call.module]:
                yield of, call.recipe or "bf16", own, "nothing" if of_ops else "architecture"
        if model.parameters:
            has_experts = any(layer.experts > 1 for layer in model.layers)
            unseen = [name for name in unseen if has_experts or name not in words.OF_EXPERTS]
            unseen += ["DotProductAttention", *["Fp8Padding"] * has_experts]
    yield from ((of, recipe, [], "nothing") for of in unseen for recipe in sorted(recipes))


def _missed_by_the_capture(model: Model) -> list[str]:
    """Anything, unless every gap names a module or function that holds no other."""
    modules = [name for group in words.GROUPS.values() for name in group]
    subjects = [*modules, "DotProductAttention", *words.FUNCTIONS]
    gaps = re.findall(r"^calls (?:of )?(\S+)", "\n".join(model.not_covered), re.MULTILINE)
    return gaps if gaps and {*gaps} <= {*subjects} else subjects


def _words_of(model: Model, layer: ModelLayer) -> set[str]:
    own = {*layer.words}
    if not model.parameters:  # Its rows are how the checks read it.
        own = own.union(*(row.names for row in model.rows_of(layer)))
    return own | {"trained"} | {word for word, uses in _IMPLIED.items() if own & {*uses}}
