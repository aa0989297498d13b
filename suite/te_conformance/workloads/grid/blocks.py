"""The module of a row of the grid: its sizes, weights and further inputs."""

import zlib
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from te_conformance.spec.grid import Row
from te_conformance.spec.layers import Layer
from te_conformance.spec.models import Size, SizedRow
from te_conformance.spec.options import GROUPED, MADE, NORMS
from te_conformance.targets.base import Configurable

WIDTH, OUT, HEADS, LENGTH = 128, 256, 4, 32
# NVFP4 needs whole multiples of 128 rows in each group.
GROUPED_LENGTH = 128
# Simulated TE interprets Triton's kernels, token by token.
STAGED_LENGTH = 16
# Every recipe holds these exactly.
INITIAL = {"init_method": 2.0**-6, "output_layer_init_method": 2.0**-5}

_LINEAR = {"in_features": WIDTH, "out_features": OUT}
_MLP = {"hidden_size": WIDTH, "ffn_hidden_size": OUT}
_ATTENTION = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "attention_dropout": 0.0}
_SIZES: dict[str, dict[str, Any]] = {
    "GroupedLinear": _LINEAR | {"num_gemms": 2},
    # Its bias gradient is a Triton kernel, which needs a C compiler at run time.
    "ops.GroupedLinear": _LINEAR | {"num_gemms": 2, "bias": False},
    "LayerNormMLP": _MLP,
    "MultiheadAttention": _ATTENTION,
    "TransformerLayer": _MLP | _ATTENTION | {"hidden_dropout": 0.0},
    **{norm: {"normalized_shape": WIDTH, "normalization": norm} for norm in NORMS},
}
_ALSO_OF_FORWARD = (
    *("attn_mask_type", "window_size", "bottom_right_diagonal", "softcap"),
    *("enc_dec_attn_mask_type", "enc_dec_window_size", "enc_dec_bottom_right_diagonal"),
)


class Block(nn.Module):
    """Joins the module's outputs, and as a residual block adds them to its input."""

    def __init__(self, target: Configurable, row: Row, device: object, dtype: torch.dtype) -> None:
        super().__init__()
        self.row, self.size = row, size_of(row)
        layer = layer_of(row)
        init, self.call = dict(layer.init), layer.call
        self.init = _sizes(row) | row.merged("init")
        if row.has("normalized_shape:tuple"):
            init["normalized_shape"] = (init["normalized_shape"],)
        if row.has("hidden_size"):
            init["hidden_size"] = init.pop("normalized_shape")
        if "tp_group" in init:
            init["tp_group"] = torch.distributed.group.WORLD
        if "init_method" in init:
            has_two = "hidden_size" in init
            names = list(INITIAL)[: 1 + has_two]
            init |= {name: partial(nn.init.constant_, val=INITIAL[name]) for name in names}
        self.module: Any = target.configure(
            row.module, init | {"device": device, "params_dtype": dtype}
        )

    def forward(self, x: Tensor, idle_group: int = 0, **flag: bool) -> Tensor:
        """`flag` is `is_first_microbatch`, if the row has it."""
        # With a view of its own, the module's gradient is whole before the residual's is added.
        y = self.joined(self.module(x.view_as(x), **self.arguments(x, idle_group), **flag))
        if missing := -y.shape[-1] % self.size.width:
            y = nn.functional.pad(y, (0, missing))
        return sum((part / 2 for part in y.split(self.size.width, -1)), x)

    def backward_dw(self) -> None:
        """A graph replaces this method too."""
        self.module.backward_dw()

    def joined(self, outputs: list[Tensor]) -> Tensor:
        y = torch.cat(outputs, -1)
        if "padding" not in self.init.get("attn_mask_type", ""):
            return y
        # Outputs at padded positions mean nothing.
        padding = _made("padding", self.row, self._batch(y), y.device)
        return y.masked_fill((padding if self._batch_first else padding.T)[..., None], 0)

    def arguments(self, x: Tensor, idle_group: int = 0) -> dict[str, Any]:
        """The arguments of the module's `forward`."""
        tokens = x.shape[:-1].numel()
        live: dict[str, Callable[[], Tensor]] = {
            "encoder_output": lambda: x.flip(-1),
            "out": lambda: x.new_full((tokens, self.size.out), torch.nan),
            "dgrad_out": lambda: x.new_full((tokens, self.size.width), torch.nan),
        }
        arguments = dict(self.call)
        for name in (name for name, value in self.call.items() if value is MADE):
            made = live.get(name, partial(_made, name, self.row, self._batch(x), x.device))
            arguments[name] = made()
        if self.row.module in GROUPED:
            busy = [tokens * (group != idle_group) for group in range(2)]
            arguments["m_splits"] = busy if self.row.has("idle_expert") else [tokens // 2] * 2
        if self.row.has("m_splits:tensor"):
            arguments["m_splits"] = torch.tensor(arguments["m_splits"], device=x.device)
        return arguments

    def parts(self) -> dict[str, list[nn.Parameter]]:
        """Each weight or bias, as the parameters that its rows are split into."""
        return {
            name: [getattr(*slot) for slot in slots] for name, slots in self.module.slots().items()
        }

    def draw(self, seed: int) -> dict[str, Tensor]:
        """Values that BF16 and FP16 both hold, and that do not depend on how they are split."""
        shapes = {name: (sum(map(len, ps)), *ps[0].shape[1:]) for name, ps in self.parts().items()}
        centred = self.init.get("zero_centered_gamma", False)
        return {name: drawn_weight(name, shape, centred, seed) for name, shape in shapes.items()}

    @property
    def _batch_first(self) -> bool:
        return self.init.get("qkv_format") == "bshd"

    def _batch(self, x: Tensor) -> int:
        return x.shape[0 if self._batch_first else 1]


def layer_of(row: Row) -> Layer:
    init, call = _sizes(row) | row.merged("init"), row.merged("call")
    if row.has("mask_in_forward"):
        call |= {name: init.pop(name) for name in _ALSO_OF_FORWARD if name in init}
    return Layer(row.module, init, call)


def size_of(row: Row) -> Size:
    length = GROUPED_LENGTH if row.module in GROUPED else LENGTH
    if row.has("moe_permute|parallel_cross_entropy"):
        length = STAGED_LENGTH
    return row.size if isinstance(row, SizedRow) else Size(WIDTH, OUT, length)


def _sizes(row: Row) -> dict[str, Any]:
    sizes = _SIZES.get(row.module, _LINEAR)
    if not isinstance(row, SizedRow):
        return sizes
    own = dict.fromkeys(["in_features", "hidden_size", "normalized_shape"], row.size.width)
    own |= dict.fromkeys(["out_features", "ffn_hidden_size"], row.size.out)
    return {name: own.get(name, value) for name, value in sizes.items()}


def tokens_of(row: Row, batch: int) -> tuple[int, int]:
    length = size_of(row).length
    return (batch, length) if row.has("qkv_format:bshd") else (length, batch)


def gaussian(shape: tuple[int, ...], seed: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@lru_cache(maxsize=256)
def drawn_weight(name: str, shape: tuple[int, ...], zero_centered: bool, seed: int) -> Tensor:
    values = gaussian(shape, seed + zlib.crc32(name.encode()))
    if len(shape) == 2:
        return (values / shape[1] ** 0.5).bfloat16().half().bfloat16()
    is_gamma = "weight" in name and (not zero_centered or "_norm." in name)
    return (values / 4 + is_gamma).bfloat16().half().bfloat16()


forget_weights = drawn_weight.cache_clear


@lru_cache(maxsize=64)  # A graph's capture must find them on the device already.
@torch.inference_mode(False)
def _made(name: str, row: Row, batch: int, device: torch.device) -> Any:
    init, position = row.merged("init"), torch.arange(LENGTH)
    lengths = torch.linspace(LENGTH, LENGTH // 2, batch).int()
    padding = position >= lengths[:, None]
    match name:
        case "padding":
            made = padding
        case "attention_mask" | "enc_dec_attn_mask" if "arbitrary" in init.values():
            made = (gaussian((batch, 1, LENGTH, LENGTH), 0) > 0) & (position != position[:, None])
        case "attention_mask":
            made = padding[:, None, None, :]
        case "cu_seqlens_q" | "cu_seqlens_kv":
            made = nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
        case "max_seqlen_q" | "max_seqlen_kv":
            return LENGTH
        case "core_attention_bias":
            made = gaussian((1, HEADS, LENGTH, LENGTH), 0).to(row.precision.dtype)
        case "alibi_slopes":
            made = 0.5 ** torch.arange(2.0, 2 + HEADS)
        case "rotary_pos_emb":
            pairs = init.get("kv_channels", WIDTH // HEADS) // 2
            angles = position[:, None] * 0.8 ** torch.arange(pairs)
            twice = (
                angles.repeat_interleave(2, 1)
                if "rotary_pos_interleaved" in init
                else angles.tile(2)
            )
            made = twice[:, None, None, :]
        case _:
            raise ValueError(f"no value is made for {name}")
    return made.to(device)
