"""The YAML that Megatron takes as `--te-precision-config-file`."""

import re
from collections.abc import Mapping

import yaml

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
_NOTE = "# Layers are numbered as in a model without pipeline parallelism.\n"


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


def text(plan: Plan) -> str:
    """The first matcher that fits wins, so BF16 for everything else comes last."""
    patterns = {module_of(name): p for name, p in plan.precisions.items() if is_fp8(p)}
    patterns["*"] = "bf16"
    content = {
        "configs": {precision: _config(precision) for precision in patterns.values()},
        "matchers": {
            pattern: {"type": "glob", "pattern": pattern, "config": precision, "enabled": True}
            for pattern, precision in patterns.items()
        },
    }
    return _NOTE + yaml.safe_dump(content, sort_keys=False)


def _config(precision: PrecisionName) -> dict[str, object]:
    """It holds whether or not the run has an FP8 autocast of its own."""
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
