"""The YAML that Megatron takes as `--te-precision-config-file`."""

import re
from collections.abc import Mapping

import yaml

from te_conformance.export.errors import Inexpressible
from te_conformance.spec import PRECISIONS as DESCRIBED
from te_conformance.spec import PrecisionName, is_fp8
from te_conformance.store.plans import Kind, Plan

_RECIPES = {"fp8_current": "tensorwise", "block_scaling": "blockwise", "mxfp8": "mxfp8"}
PRECISIONS: tuple[PrecisionName, ...] = ("fp8_current", "block_scaling", "mxfp8", "bf16")

_BLOCK = re.compile(
    r"(?:(?:module|_orig_mod|model|language_model|transformer|gpt_neox|decoder)\.)*"
    r"(?:layers|h)\.(\d+)\.(.+)"
)
_MOE, _FC1, _FC2 = "(mlp|block_sparse_moe)", "(gate_up|gate|up)_proj|w[13]", "down_proj|w2"
# Names within a block. The star covers experts with and without grouped GEMM.
_MODULES = {
    r"self_attn\.(q|k|v|qkv)_proj": "self_attention.linear_qkv",
    r"attn\.c_attn|attention\.query_key_value": "self_attention.linear_qkv",
    r"self_attn\.o_proj|attn\.c_proj|attention\.dense": "self_attention.linear_proj",
    rf"mlp\.({_FC1}|c_fc|dense_h_to_4h)": "mlp.linear_fc1",
    rf"mlp\.({_FC2}|c_proj|dense_4h_to_h)": "mlp.linear_fc2",
    rf"{_MOE}\.experts": "mlp.experts.*linear_fc[12]",
    rf"{_MOE}\.experts\.\d+\.({_FC1})": "mlp.experts.*linear_fc1",
    rf"{_MOE}\.experts\.\d+\.({_FC2})": "mlp.experts.*linear_fc2",
    rf"mlp\.shared_experts?\.({_FC1})": "mlp.shared_experts.linear_fc1",
    rf"mlp\.shared_experts?\.({_FC2})": "mlp.shared_experts.linear_fc2",
}
_OWN = re.compile(r"(self_attention|mlp)(\.\w+)*\.linear_\w+")
_NUMBERED = re.compile(r"decoder\.layers\.(\d+)\.(.+)")

Blocks = dict[int, dict[str, PrecisionName]]
"""The precision of each module, by the number of its block."""


def module_of(layer: str) -> str:
    return _pattern(layer) or layer


def why_not(layer: str, precision: PrecisionName, kinds: Mapping[str, Kind | None]) -> str | None:
    if precision not in PRECISIONS:
        lacking = "delayed scaling" if is_fp8(precision) else precision.upper()
        return f"Megatron cannot give one layer {lacking}"
    if not is_fp8(precision):
        return None
    if layer.rpartition(".")[2] in ("lm_head", "embed_out", "output_layer"):
        return "Megatron's output layer does not run on TE"
    if _pattern(layer) is None:
        return "no module of Megatron's GPTModel is known to stand for it"
    parent, _, own = layer.rpartition(".")
    for fused in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):
        lacks = [name for name in fused if own in fused and f"{parent}.{name}" not in kinds]
        if lacks == ["gate_proj"] and not any(name.endswith("gate_proj") for name in kinds):
            continue  # The model's MLPs have no gate.
        if lacks:
            return f"Megatron fuses it with {lacks[0]}, which is not in the plan"
    return None


def text(plan: Plan, stages: int | None) -> str:
    """The first matcher that fits wins, so BF16 for everything else comes last."""
    blocks: Blocks = {}
    for name, precision in plan.precisions.items():
        if found := _NUMBERED.fullmatch(module_of(name)):
            blocks.setdefault(int(found[1]), {})[found[2]] = precision
    stage, note = _one_stage(blocks, stages)
    patterns = {
        f"decoder.layers.{number}.{module}": precision
        for number, modules in stage.items()
        for module, precision in modules.items()
        if is_fp8(precision)
    }
    patterns["*"] = "bf16"
    content = {
        "configs": {precision: _config(precision) for precision in patterns.values()},
        "matchers": {
            pattern: {"type": "glob", "pattern": pattern, "config": precision, "enabled": True}
            for pattern, precision in patterns.items()
        },
    }
    return f"# {note}\n{yaml.safe_dump(content, sort_keys=False)}"


def _one_stage(blocks: Blocks, stages: int | None) -> tuple[Blocks, str]:
    """Megatron numbers the blocks of every pipeline stage from 0, and gives all the same file."""
    count = max(blocks, default=0) + 1
    if stages == 1:
        return blocks, "For a run without pipeline parallelism."
    if stages is None:
        # A plan that names one block says nothing of the others.
        in_fp8 = any(map(is_fp8, (p for modules in blocks.values() for p in modules.values())))
        if in_fp8 and (count == 1 or _conflict(blocks, range(count))):
            raise Inexpressible(
                "the plan differs between layers, and Megatron numbers the layers of each pipeline "
                "stage from 0. Give the job's pipeline size with --pp, and --pp=1 if it has none"
            )
        every = dict.fromkeys(range(count), _merged(blocks, range(count)))
        return every, f"For a model of {count} layers, under any pipeline size."
    if count % stages:
        raise Inexpressible(f"the plan's {count} layers do not make {stages} equal pipeline stages")
    length = count // stages
    for first in range(length):
        if conflict := _conflict(blocks, range(first, count, length)):
            raise Inexpressible(
                f"{conflict}, but in {stages} pipeline stages Megatron calls both layer {first}. "
                "Give them one precision"
            )
    stage = {first: _merged(blocks, range(first, count, length)) for first in range(length)}
    return stage, f"For {stages} pipeline stages of {length} layers each, and no other split."


def _merged(blocks: Blocks, numbers: range) -> dict[str, PrecisionName]:
    return {name: p for number in numbers for name, p in blocks.get(number, {}).items()}


def _conflict(blocks: Blocks, numbers: range) -> str | None:
    """A module that a plan does not name is BF16. An MLP is either dense or has experts."""
    for module in _merged(blocks, numbers):
        seen: dict[PrecisionName, int] = {}
        for number in numbers:
            own = blocks.get(number, {})
            kinds = {"experts" in name for name in own if name.startswith("mlp.")}
            if not (module.startswith("mlp.") and kinds == {"experts" not in module}):
                seen.setdefault(own.get(module, "bf16"), number)
        if len(seen) > 1:
            (one, first), (other, second), *_ = seen.items()
            return f"{module} is {one} in layer {first} and {other} in layer {second}"
    return None


def _config(precision: PrecisionName) -> dict[str, object]:
    """A module's config, which applies whether or not the run has an FP8 autocast of its own."""
    training: dict[str, object] = {}
    if recipe := DESCRIBED[precision].recipe:
        training = {
            "fp8_quantization_recipe": _RECIPES[precision],
            "fp8_format": recipe.format.lower(),
            "override_nonquantized_autocast": True,
        }
    return {"transformer_engine_config_type": "TEQuantizationParams", "training_recipe": training}


def _pattern(layer: str) -> str | None:
    if not (block := _BLOCK.fullmatch(layer)):
        return None
    number, part = block.groups()
    known = (module for names, module in _MODULES.items() if re.fullmatch(names, part))
    module = part if _OWN.fullmatch(part) else next(known, None)
    return module and f"decoder.layers.{number}.{module}"
