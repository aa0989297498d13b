"""Trains one layer, whole or sharded, and compares the two runs tensor by tensor."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, distributed, nn

from te_conformance.judge.measure import Measure
from te_conformance.judge.modules import judge_module
from te_conformance.judge.shards import fp8_error, judge_shard, with_first_miss_named
from te_conformance.spec import LayerNormLinear, LayerNormMLP, Linear, Precision
from te_conformance.targets.base import Parts, TeOptions
from te_conformance.workloads.distributed import fsdp
from te_conformance.workloads.distributed.ranks import WORLD, Ranks
from te_conformance.workloads.distributed.sharding import Sharding
from te_conformance.workloads.grid.use import Call
from te_conformance.workloads.grid.uses import uses_of
from te_conformance.workloads.modules.network import Trace, numbered
from te_conformance.workloads.modules.problems import WARMUP_STEPS, Problem


class Te(Parts, TeOptions, Protocol):
    pass


def compare(
    target: Te, ranks: Ranks, sharding: Sharding, precision: Precision, seed: int
) -> list[Measure]:
    """Holds the one-rank run to float64, and each rank's shards to the one-rank run."""
    shards = ranks.run(train, target.name, sharding, precision, seed)
    whole = train(target, None, sharding, precision, seed)
    problem, settled = sharding.draw(precision, seed), f"step {_warmup(sharding, precision)}, "
    exact, ideal = problem.exact, problem.ideal(precision)

    def against_float64(run: str, trace: Trace, rank: int | None, name: str) -> Iterator[Measure]:
        got, wanted = {name: trace[settled + name]}, {name: sharding.shard(name, exact[name], rank)}
        rounded = {n: sharding.shard(n, tensor, rank) for n, tensor in ideal.items()}
        for measure in judge_module(sharding.spec, precision, got, wanted, rounded):
            yield replace(measure, subject=f"{run}, {settled}{measure.subject}")

    def measures() -> Iterator[Measure]:
        for name in (name for name in exact if settled + name in whole):
            yield from against_float64("one rank", whole, None, name)
        for key, tensor in whole.items():
            name = key.partition(", ")[2]
            noise = fp8_error(exact, ideal) if _casts_may_differ(sharding, precision, name) else 0
            for rank, trace in enumerate(shards):
                wanted = sharding.shard(name, tensor, rank)
                yield judge_shard(f"rank {rank}, {key}", trace[key], wanted, precision.dtype, noise)
                if noise and key == settled + name and name in exact:  # Then the sharper test.
                    yield from against_float64(f"rank {rank}", trace, rank, name)

    return with_first_miss_named(measures())


def train(
    target: Te, rank: int | None, sharding: Sharding, precision: Precision, seed: int
) -> Trace:
    """Passes over one batch until delayed scales have settled, an update, and another batch."""
    first, second = sharding.draw(precision, seed), sharding.draw(precision, seed, second=True)
    run = _Run(target, rank, sharding, precision, first.weights)
    # A weight that was cached in the first pass would keep the initial scale.
    casts = [True] * _warmup(sharding, precision) + [False]
    traces = [run.step(first, cast) for cast in casts]
    if "no_grad" in sharding.options:
        traces.append(run.evaluate(first))
    # The weights grow, so that the old amax cannot pass for the new one.
    run.update({name: second.weights[name] - w / 2 for name, w in first.weights.items()})
    traces.append(run.step(second, True, through_norm_output=True))
    return numbered(dict(enumerate(traces)))


def _casts_may_differ(sharding: Sharding, precision: Precision, name: str) -> bool:
    if isinstance(sharding.spec, LayerNormMLP):  # A last bit of one GEMM flips casts of the next.
        return True
    # To save memory, TE may cast FSDP's weight again for the backward pass, with the next scale.
    recast = sharding.split == "fsdp" and "quantized_model_init" not in sharding.options
    return recast and _is_delayed(precision) and name.startswith(("grad(input", "grad(layer_norm"))


def _is_delayed(precision: Precision) -> bool:
    return precision.recipe is not None and precision.recipe.scaling == "delayed"


def _warmup(sharding: Sharding, precision: Precision) -> int:
    if not _is_delayed(precision):
        return 1
    return WARMUP_STEPS if isinstance(sharding.spec, LayerNormMLP) else 2


class _Run:
    def __init__(
        self,
        target: Te,
        rank: int | None,
        sharding: Sharding,
        precision: Precision,
        weights: Mapping[str, Tensor],
    ) -> None:
        self.target, self.rank, self.sharding, self.precision = target, rank, sharding, precision
        self.options, self.in_fsdp = sharding.options, sharding.split == "fsdp" and rank is not None
        self.row = sharding.row(precision)
        self.uses = uses_of(target, self.row)
        self.module = self._build(weights)
        named = (pair for pair in self.module.named_parameters() if pair[1].numel())
        self.trained: dict[str, Any] = {_Pair.NAMES.get(name, name): p for name, p in named}
        for use in self.uses:
            for parameter in self.trained.values():
                use.prepare(parameter, 0)
        self.trained = {name: p for name, p in self.trained.items() if p.requires_grad}
        if "FusedAdam" in self.options:
            adam = target.part("FusedAdam")
            self.optimizer = adam(self.trained.values(), lr=0.03, master_weights=True)
        else:  # On a GPU, torch would choose `foreach` for FSDP's parameters too.
            self.optimizer = torch.optim.SGD(self.trained.values(), lr=0.5, foreach=self.in_fsdp)

    def step(self, batch: Problem, cast: bool, through_norm_output: bool = False) -> Trace:
        x, dy = self._own("input", batch.x).requires_grad_(), self._own("output", batch.dy)
        outputs = self._forward(x, cast)
        trace = {name: y.detach().clone() for name, y in outputs.items()}
        pairs = [(outputs["output"], dy)]
        if through_norm_output and "norm output" in outputs:
            pairs.append((outputs["norm output"], self._own("input", batch.x.flip(0))))
        tensors, gradients = zip(*pairs, strict=True)
        torch.autograd.backward(tensors, gradients)
        assert x.grad is not None
        trace["grad(input)"] = x.grad
        trace |= {f"grad({name})": self._gradient(name) for name in reversed(self.trained)}
        for name, state in self.target.scaling_state(self.module).items():
            trace |= {f"{name} amax": state.history[-1].clone(), f"{name} scale": state.scale + 0}
        return trace

    @torch.no_grad()
    def evaluate(self, batch: Problem) -> Trace:
        outputs = self._forward(self._own("input", batch.x), True)
        if self.in_fsdp:  # Only a backward pass would drop the gathered parameters by itself.
            self.module.reshard()  # type: ignore[operator]
        return outputs

    def update(self, gradients: Mapping[str, Tensor]) -> None:
        """Steps along given gradients: the runs' own differ in their last bits."""
        for name, parameter in self.trained.items():
            gradient = self._own(name, gradients[name])
            parameter.grad = fsdp.like(parameter, gradient) if self.in_fsdp else gradient
        self.optimizer.step()
        self.module.zero_grad()

    def _build(self, weights: Mapping[str, Tensor]) -> nn.Module:
        target, spec, layer = self.target, self.sharding.spec, self.sharding.layer
        stored_as = self.precision.recipe if "quantized_model_init" in self.options else None
        own = {name: self._own(name, weight) for name, weight in weights.items()}
        reshard = "no_reshard" not in self.options
        if self.in_fsdp and "device:meta" in self.options:
            return fsdp.deferred(target, spec, own, stored_as, reshard)
        if self.in_fsdp:
            return fsdp.sharded(target.build(spec, weights, stored_as), reshard)

        def build(spec: Any, weights: Mapping[str, Tensor], mode: str) -> nn.Module:
            given = self.row.merged("init")
            if self.rank is not None:
                given |= {"tp_group": distributed.group.WORLD, "tp_size": WORLD}
                given["sequence_parallel"] = self.sharding.split == "sequence"
                given |= {"set_parallel_mode": True} if mode == "mlp" else {"parallel_mode": mode}
            return target.build(spec, weights, stored_as, **given)

        if layer != "pair":
            return build(spec, own, layer.rpartition("_")[2])
        assert isinstance(spec, LayerNormMLP)
        return _Pair(
            build(LayerNormLinear(spec.width, spec.ffn), _Pair.weights("fc1", own), "column"),
            build(Linear(spec.ffn, spec.width), _Pair.weights("fc2", own), "row"),
        )

    def _forward(self, x: Tensor, cast: bool) -> Trace:
        call: Call = self.module
        options: dict[str, Any] = {}
        for use in self.uses:
            call = use.wrap_block(call, 0, self.precision.recipe)
            options |= use.arguments(cast)
        if self.row.has("checkpoint") and self.sharding.split == "tensor" and self.rank is not None:
            options |= {"distribute_saved_activations": True, "tp_group": distributed.group.WORLD}
            x = x.clone()  # TE empties the tensor that it saves.
        with self.target.autocast(self.precision.recipe):
            y: Any = call(x, **options)
        if isinstance(y, Tensor):
            return {"output": y}
        gathered = "return_layernorm_output_gathered" in self.options
        return {"gathered norm output" if gathered else "norm output": y[1], "output": y[0]}

    def _gradient(self, name: str) -> Tensor:
        """Takes the gradient, reduced as a trainer would."""
        parameter = self.trained[name]
        gradient, parameter.grad = getattr(parameter, "main_grad", parameter.grad), None
        assert gradient is not None, f"{name} got no gradient"
        if self.in_fsdp:
            return gradient.to_local() * WORLD  # FSDP takes the mean.
        if hasattr(parameter, "main_grad"):
            parameter.main_grad = torch.zeros_like(gradient)
        if self.rank is not None and getattr(parameter, "sequence_parallel", False):
            distributed.all_reduce(gradient)
        return gradient

    def _own(self, name: str, whole: Tensor) -> Tensor:
        shard = self.sharding.shard(name, whole, self.rank).contiguous()
        return shard.to(self.target.device, copy=True)


class _Pair(nn.Module):
    """Megatron's MLP, whose parameters answer to LayerNormMLP's names."""

    NAMES: Mapping[str, str] = {
        **{f"fc1.layer_norm_{kind}": f"layer_norm_{kind}" for kind in ("weight", "bias")},
        **{f"fc{i}.{kind}": f"fc{i}_{kind}" for i in "12" for kind in ("weight", "bias")},
    }

    def __init__(self, fc1: nn.Module, fc2: nn.Module) -> None:
        super().__init__()
        self.fc1, self.fc2 = fc1, fc2

    @classmethod
    def weights(cls, part: str, of_mlp: Mapping[str, Tensor]) -> Trace:
        paths = (path for path in cls.NAMES if path.startswith(part))
        return {path.partition(".")[2]: of_mlp[cls.NAMES[path]] for path in paths}

    def forward(self, x: Tensor, **options: object) -> Tensor:
        return self.fc2(F.gelu(self.fc1(x, **options), approximate="tanh"), **options)
