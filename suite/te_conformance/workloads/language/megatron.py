"""A language model of Megatron's blocks, trained as NVIDIA's published recipes train theirs."""

import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from te_conformance.spec import BF16, CURRENT, NORM_EPS, Precision, Recipe
from te_conformance.targets.base import Parts
from te_conformance.workloads.language import gpt
from te_conformance.workloads.language.megatron_blocks import (
    Heads,
    Llama,
    LlamaBlock,
    Moe,
    MoeBlock,
)
from te_conformance.workloads.language.sequences import VOCABULARY
from te_conformance.workloads.language.training import SEED, Run, Trainer
from te_conformance.workloads.update.master_weights import MasterWeights

MICROBATCHES = 2
BETAS, WEIGHT_DECAY, LARGEST_NORM = (0.9, 0.95), 0.1, 1.0


@dataclass(frozen=True)
class Size(gpt.Size):
    channels: int
    """Of a head. With experts, queries and keys get half as many again, as in DeepSeek-V3."""
    groups: int
    ffn: int
    experts: int = 4
    triton: bool = True
    """Whether TE's Triton kernels are used. Without a GPU they are too slow for a long training."""

    @property
    def llama(self) -> Llama:
        return Llama(self.width, self.ffn, Heads(self.heads, self.groups, *[self.channels] * 3))

    @property
    def moe(self) -> Moe:
        rotary = self.channels // 2
        heads = Heads(self.heads, self.heads, self.channels + rotary, self.channels, rotary)
        return Moe(self.width, self.ffn, heads, self.experts, 2, self.triton)


# A GPU trains the same size as a CPU, since that is where the limits were measured.
TRAINED = Size(
    "megatron",
    width=128,
    heads=4,
    layers=1,
    length=32,
    batch=16,
    learning_rate=3e-3,
    steps=70,
    channels=32,
    groups=2,
    ffn=256,
)
RESUMED = replace(TRAINED, layers=2, length=16, batch=MICROBATCHES, steps=2)


@dataclass(frozen=True)
class Setup:
    """What a published recipe asks of TE, beyond what `MegatronTrainer` always does."""

    block: Literal["llama", "moe"]
    precision: Precision
    fp8_parameters: bool = False
    recomputed: int = 0
    """The number of layers, from the first on."""
    fused_loss: bool = False
    bf16_moments: bool = False

    @property
    def control(self) -> "Setup":
        return Setup(self.block, BF16)

    def __str__(self) -> str:
        return f"{self.block}-{self.precision}"


LLAMA_DELAYED = Setup("llama", Precision("bf16", Recipe("delayed", history=1024)), True)
"""Megatron-LM's example for Llama 3 8B."""
LLAMA_CURRENT = Setup("llama", CURRENT, True, recomputed=1, fused_loss=True)
"""Megatron-Bridge's recipe for Llama 3 on H100."""
MOE_CURRENT = Setup("moe", CURRENT, True, fused_loss=True, bf16_moments=True)
MOE_BLOCKS = Setup(
    "moe", Precision("bf16", Recipe("block_scaling")), fused_loss=True, bf16_moments=True
)
"""Its two recipes for DeepSeek-V3 on H100."""
PUBLISHED = [LLAMA_DELAYED, LLAMA_CURRENT, MOE_CURRENT, MOE_BLOCKS]
CONTROLS = [LLAMA_CURRENT.control, MOE_CURRENT.control]

TrainedAs = Callable[[Setup], Run]


class MegatronGPT(gpt.LanguageModel):
    """One seed gives one model under every setup of a block. `on_device` is as for `GPT`."""

    target: Parts

    def __init__(
        self, target: Parts, size: Size, setup: Setup, seed: int, on_device: bool = False
    ) -> None:
        super().__init__(target, size, setup.precision)
        self.setup, recipe = setup, setup.precision.recipe
        kind: Any = MoeBlock if setup.block == "moe" else LlamaBlock
        place: dict[str, Any] = {"dtype": self.precision.dtype, "device": target.device}
        generator = torch.Generator(target.device if on_device else "cpu").manual_seed(seed)

        def draw(weight: Tensor) -> None:
            drawn = torch.randn(weight.shape, generator=generator, device=generator.device)
            weight.data.copy_(drawn * gpt.WEIGHT_STD)

        linear = {"init_method": draw, "fuse_wgrad_accumulation": True} | place
        stored = recipe if setup.fp8_parameters else None
        with target.storing(stored, preserve_high_precision_init_val=True):
            layers = [
                kind(target, getattr(size, setup.block), **linear) for _ in range(size.layers)
            ]
        for layer in layers:  # Megatron sets the attribute, which TE reads from 2.6 on.
            layer.attention.proj.save_original_input = bool(recipe and recipe.scaling != "delayed")
        self.layers = nn.ModuleList(layers)
        norm = {"eps": NORM_EPS, "zero_centered_gamma": setup.block == "llama"}
        self.norm = target.part("RMSNorm")(size.width, **norm, **place)
        self.tokens = nn.Parameter(torch.empty(VOCABULARY, size.width, **place))
        self.head = nn.Parameter(torch.empty(VOCABULARY, size.width, **place))
        self.cross_entropy = _cross_entropy
        if setup.fused_loss and size.triton:
            self.cross_entropy = target.part("parallel_cross_entropy")
        for name, weight in self.named_parameters():
            if name.endswith(("tokens", "head", "router")):
                draw(weight)

    def forward(self, tokens: Tensor, first: bool | None = None) -> Tensor:
        x = F.embedding(tokens.T, self.tokens)
        with self.target.autocast(self.precision.recipe):
            for index, layer in enumerate(self.layers):
                if self.training and index < self.setup.recomputed:
                    x = self.target.checkpoint(layer, x, is_first_microbatch=first)
                else:
                    x = layer(x, is_first_microbatch=first)
        return F.linear(self.norm(x), self.head).transpose(0, 1)

    def loss(self, sequences: Tensor, first: bool | None = None) -> Tensor:
        logits = self(sequences[:, :-1], first).transpose(0, 1)
        # For one sequence `contiguous` would keep strides that TE misreads. Megatron avoids them.
        labels = sequences[:, 1:].T.clone(memory_format=torch.contiguous_format)
        return self.cross_entropy(logits, labels).mean()


class MegatronTrainer(Trainer):
    """Microbatches add into BF16 `main_grad`s, and FusedAdam updates FP32 master weights.

    It needs a process group: see `master_weights.one_rank`.
    """

    model: MegatronGPT

    def __init__(self, model: MegatronGPT, seed: int = SEED) -> None:
        target = model.target
        self.parameters: list[Any] = [p for p in model.parameters() if p.numel()]
        for p in self.parameters:
            p.main_grad = torch.zeros(p.shape, dtype=torch.bfloat16, device=target.device)
            p.grad_added_to_main_grad = False
        self.masters = MasterWeights(target, self.parameters)
        flag = torch.zeros(1, dtype=torch.int, device=target.device)
        apply = target.part("multi_tensor_applier")
        self.l2norm = partial(apply, target.part("multi_tensor_l2norm"), flag)
        self.scale = partial(apply, target.part("multi_tensor_scale"), flag)
        super().__init__(model, seed)

    def new_optimizer(self) -> torch.optim.Optimizer:
        groups = [
            {
                "params": [s.master for s in self.masters.shards if s.parameter.ndim == ndim],
                "weight_decay": decay,
            }
            for ndim, decay in [(2, WEIGHT_DECAY), (1, 0.0)]
        ]
        moments = torch.bfloat16 if self.model.setup.bf16_moments else torch.float32
        options = {"exp_avg_dtype": moments, "exp_avg_sq_dtype": moments}
        adam = self.model.target.part("FusedAdam", *options)
        return adam(groups, lr=self.model.size.learning_rate, betas=BETAS, **options)

    def step(self, batch: Tensor) -> Tensor:
        for p in self.parameters:
            p.main_grad.zero_()
        microbatches = enumerate(batch.chunk(MICROBATCHES))
        losses = [self._accumulate(sequences, first=not i) for i, sequences in microbatches]
        self.update()
        return torch.stack(losses).mean()

    def update(self) -> None:
        """Turns the `main_grad`s into the model's new weights."""
        gradients = []
        for shard in self.masters.shards:
            shard.master.grad = shard.of(shard.parameter.main_grad).float()  # type: ignore[attr-defined]
            gradients.append(shard.master.grad)
        norm = self.l2norm([gradients], False)[0].item()
        if norm > LARGEST_NORM:
            self.scale([gradients, gradients], LARGEST_NORM / norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.masters.write_back()

    def weights(self) -> dict[str, Tensor]:
        names: dict[Tensor, str] = {p: name for name, p in self.model.named_parameters()}
        return {names[shard.parameter]: shard.master.clone() for shard in self.masters.shards}

    def save(self) -> bytes:
        file = io.BytesIO()
        parts = self.model.state_dict(), self.optimizer.state_dict(), self.weights()
        torch.save((*parts, self.generator.get_state()), file)
        return file.getvalue()

    def load(self, saved: bytes) -> None:
        model, optimizer, weights, generator = torch.load(io.BytesIO(saved), weights_only=False)
        self.model.target.restore(self.model, model)
        self.optimizer.load_state_dict(optimizer)
        for shard, weight in zip(self.masters.shards, weights.values(), strict=True):
            shard.master.copy_(weight)
        self.generator.set_state(generator)

    def _accumulate(self, sequences: Tensor, first: bool) -> Tensor:
        loss = self.model.loss(sequences, first)
        (loss / MICROBATCHES).backward()
        for p in self.parameters:
            if not p.grad_added_to_main_grad:  # Otherwise TE gave autograd a dummy.
                p.main_grad.add_(p.grad)
            p.grad = None
        return loss.detach()


def _cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten(), reduction="none")
