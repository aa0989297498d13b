"""The layers of an architecture that has no reader of ours, from a trace of its own model."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from te_conformance.store.jobs import AS_MEGATRON, VOCABULARY_MULTIPLE, Job
from te_conformance.store.layers import ModelLayer

if TYPE_CHECKING:
    from te_conformance.store.tracing import Gemm, Norm, Trace

_ROUTER = re.compile(r"router|(^|\.)(shared_expert_)?gate\.")
_HEADS = ("num_attention_heads", "num_key_value_heads")


class TracedRank:
    def __init__(self, trace: "Trace", job: Job) -> None:
        self.trace, self.job, self.config = trace, job, trace.config
        self.has_experts = any(gemm.experts for gemm in trace.gemms)
        self.assumed = dict.fromkeys(
            [
                "the GEMMs are those that its model in transformers runs",
                "GEMMs of one module that read the same tensor are fused, and with a norm that "
                "only they read",
                "no norm has a zero-centred gamma",
                *["tensor parallelism splits as that model's tp_plan says"] * (job.tp > 1),
                *["routers stay in BF16"] * self.has_experts,
            ]
        )

    def layers(self) -> Iterator[ModelLayer]:
        if self.job.ep > 1 and not self.has_experts:
            raise ValueError("it has no experts, so --ep must be 1")
        for name in (name for name in _HEADS if isinstance(getattr(self.config, name, None), int)):
            self.job.share(getattr(self.config, name), name.removeprefix("num_").replace("_", " "))
        groups: dict[tuple[object, ...], list[Gemm]] = {}
        for gemm in map(self.split, self.trace.gemms):
            module = gemm.weight.rsplit(".", 2)[0]
            alone = gemm.weight if gemm.experts or not self.is_quantized(gemm) else ""
            key = gemm.input, module, gemm.in_features, gemm.rows, alone
            groups.setdefault(key, []).append(gemm)
        norms = {norm.output: norm for norm in self.trace.norms}
        readers = [key[0] for key in groups]
        for first, *rest in groups.values():
            fits = (
                self.is_quantized(first) and not first.experts and readers.count(first.input) == 1
            )
            norm = norms.get(first.input)
            fuses = fits and norm and norm.only_gemms_read_it and norm.width == first.in_features
            yield self.gemm([first, *rest], norms.pop(first.input) if fuses else None)
        for norm in norms.values():
            tokens = self.tokens(norm.rows)
            tokens = -(-tokens // self.job.tp) if tokens > self.job.tokens else tokens  # By head.
            sizes = {"in_features": norm.width, "out_features": norm.width, "tokens": tokens}
            given = {"name": _short(norm.name), "module": norm.kind, "recipe": None}
            yield ModelLayer.model_validate(given | sizes)

    def gemm(self, fused: list["Gemm"], norm: "Norm | None") -> ModelLayer:
        first, quantized = fused[0], self.is_quantized(fused[0])
        module = "GroupedLinear" if first.experts else "LayerNormLinear" if norm else "Linear"
        options: dict[str, object] = {} if any(gemm.bias for gemm in fused) else {"bias": False}
        options |= {"normalization": "RMSNorm"} if norm and norm.kind == "RMSNorm" else {}
        tokens, calls = self.tokens(first.rows), 1.0
        routed = self.job.tokens * (getattr(self.config, "num_experts_per_tok", None) or math.inf)
        if first.experts and tokens > routed:
            tokens, calls = int(routed), tokens / routed
            self.assumed[
                f"transformers runs every expert on every token, which counts as {calls:g} calls "
                "on the routed tokens; a job that routes them makes one"
            ] = None
        name = "output" if first.weight == self.trace.output_weight else _short(first.weight)
        return ModelLayer.model_validate(
            {
                "name": "+".join([name, *(_leaf(gemm.weight) for gemm in fused[1:])]),
                "module": module,
                "in_features": first.in_features,
                "out_features": sum(gemm.out_features for gemm in fused),
                "experts": self.job.share(first.experts, "experts", "ep") or 1,
                "tokens": tokens,
                "calls": calls,
                "recipe": self.job.recipe if quantized else None,
                "options": options | (AS_MEGATRON if quantized else {}),
            }
        )

    def split(self, gemm: "Gemm") -> "Gemm":
        """A rank's part."""
        tp = self.job.tp
        if gemm.weight == self.trace.output_weight:
            tiles = math.ceil(gemm.out_features / (VOCABULARY_MULTIPLE * tp))
            return replace(gemm, out_features=tiles * VOCABULARY_MULTIPLE)
        if tp == 1 or not self.is_quantized(gemm):
            return gemm
        plan, path = self.config.base_model_tp_plan or {}, gemm.weight.removesuffix(".weight")
        style = next((style for glob, style in plan.items() if fnmatchcase(path, f"*{glob}")), "")
        name = f"features of {_short(gemm.weight)}"
        if "colwise" in style:
            return replace(gemm, out_features=self.job.share(gemm.out_features, name))
        if "rowwise" in style:
            return replace(gemm, in_features=self.job.share(gemm.in_features, name))
        raise ValueError(
            f"transformers does not say how tensor parallelism splits {_short(gemm.weight)}, so "
            "--tp must be 1; `te-conformance capture` finds the layers of a running job"
        )

    def is_quantized(self, gemm: "Gemm") -> bool:
        routes = self.has_experts and _ROUTER.search(gemm.weight)
        return not routes and gemm.weight != self.trace.output_weight

    def tokens(self, rows: int) -> int:
        return math.ceil(rows * self.job.tokens / self.trace.tokens)


def _short(name: str) -> str:
    """Without the layer's number, so that equal layers get equal names."""
    return re.sub(r"^(.*\.\d+|model)\.", "", name.removesuffix(".weight"))


def _leaf(name: str) -> str:
    return _short(name).rpartition(".")[2]
