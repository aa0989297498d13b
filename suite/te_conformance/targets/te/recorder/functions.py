"""How a job calls TE's functions and optimizers, in the words of `known_issues/words.py`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .layers import Options
from .log import After
from .uses import Use, Uses, which_hold

HUGE = 2**31
# A loss is a few operations above the cross entropy.
DEEPEST_LOSS = 12
_WEIGHING = ("Mul", "Div", "Index", "Masked", "Where", "Slice", "Select", "Dot", "Mv")
_RECIPES = {"MXFP8Tensor": "mxfp8", "NVFP4Tensor": "nvfp4"}


def _loss(logits: Tensor, labels: Tensor, given: Options) -> set[str]:
    group = given.get("dist_process_group")
    transposed = logits.dim() == 3 and logits.transpose(0, 1).is_contiguous()
    strided = not logits.is_contiguous() and logits.stride(-1) == 1
    return which_hold(
        {
            "reduce_loss": given.get("reduce_loss"),
            "label_smoothing": given.get("label_smoothing"),
            "ignore_idx": "ignore_idx" in given,
            "split_vocabulary": group is not None and group.size() > 1,
            "large_vocabulary": logits.shape[-1] > 32768,
            "logits:bfloat16": logits.dtype == torch.bfloat16,
            "logits:transposed": strided and transposed,
            "logits:sliced": strided and not transposed,
            "labels:sliced": not labels.is_contiguous() and labels.stride(-1) == 1,
        }
    )


def _rope(x: Tensor, _: object, given: Options) -> set[str]:
    positions = given.get("start_positions") is not None
    return which_hold({"fused": given.get("fused"), "start_positions": positions})


def _router(logits: Tensor, _: object, given: Options) -> set[str]:
    return {f"{name}:{given[name]}" for name in ("topk", "score_function")}


def _permutation(tokens: Tensor, _: object, given: Options) -> set[str]:
    probs = given.get("merging_probs", given.get("probs"))
    rows = max(len(tokens), given.get("num_out_tokens") or 0)
    learns = probs is not None and probs.requires_grad
    return which_hold(
        {
            "map_type:index": given.get("map_type") == "index",
            "only_probs_require_grad": learns and not tokens.requires_grad,
            "many_experts": probs is not None and probs.shape[-1] > 32,  # More than one warp has.
            "2^31_elements": rows * tokens.shape[-1] >= HUGE,
        }
    )


FUNCTIONS: dict[str, Callable[[Any, Any, Options], set[str]]] = {
    "parallel_cross_entropy": _loss,
    "apply_rotary_pos_emb": _rope,
    "fused_topk_with_score_function": _router,
    "fused_compute_score_for_moe_aux_loss": _router,
    "moe_permute": _permutation,
    "moe_permute_with_probs": _permutation,
    "moe_permute_and_pad_with_probs": _permutation,
    "moe_unpermute": _permutation,
}


class Functions:
    def __init__(self, uses: Uses) -> None:
        self.uses = uses
        self.seen: dict[object, Use] = {}
        self.losses: dict[object, Use] = {}
        """By their nodes in autograd's graph, until the next backward pass."""

    def note(self, name: str, words: set[str], recipe: str | None = None) -> Use:
        """Calls that differ in their words are logged as separate uses."""
        use = Use(name, [recipe] if recipe else [])
        use = self.seen.setdefault((name, recipe, frozenset(words)), use)
        self.uses.add(use, words)
        return use

    def watcher(self, name: str, function: Any) -> Callable[..., After | None]:
        # Some releases publish an autograd function's `apply`, which names no arguments.
        declared = getattr(getattr(function, "__self__", None), "forward", function)
        signature, context = inspect.signature(declared), [None] * (declared is not function)

        def before(*args: object, **kwargs: object) -> After | None:
            given = dict(signature.bind(*context, *args, **kwargs).arguments)
            x, second, *_ = list(given.values())[len(context) :]
            common = {"requires_grad": x.requires_grad, "input:2d": x.dim() == 2}
            common["input:strided"] = not x.is_contiguous()
            use = self.note(name, FUNCTIONS[name](x, second, given) | which_hold(common))

            def after(loss: Any) -> None:
                self.uses.watch_gradient(loss, [use])
                if node := getattr(loss, "grad_fn", None):
                    self.losses = {node: use}

            return after if name == "parallel_cross_entropy" else None

        return before

    def on_backward(self, roots: Any) -> None:
        """Looks for a mask or weights between the tokens' losses and their sum."""
        roots = roots if isinstance(roots, list | tuple) else [roots]
        level: list[tuple[Any, bool]] = [(getattr(root, "grad_fn", None), False) for root in roots]
        for _ in range(DEEPEST_LOSS * bool(self.losses)):
            below = []
            for node, weighted in (pair for pair in level if pair[0] is not None):
                if use := self.losses.get(node):
                    self.uses.add(use, ["weighted_tokens" if weighted else "equal_tokens"])
                    continue
                kind = type(node).__name__
                weighted = not kind.startswith(("Sum", "Mean")) and (
                    weighted or kind.startswith(_WEIGHING)
                )
                below += [(following, weighted) for following, _ in node.next_functions]
            level = list(dict.fromkeys(below))
        self.losses = {}

    def on_multi_tensor(self, _: object, op: object, flag: object, lists: Any, *__: object) -> None:
        sizes = [tensor.numel() for tensor in lists[0]]
        words = {
            "empty_last_tensor": any(sizes) and not sizes[-1],
            "2^31_elements": max(sizes, default=0) >= HUGE,
        }
        self.note("multi_tensor_applier", which_hold(words))

    def on_master_cast(self, model_weights: Any, master_weights: Any, *_: Any, **__: Any) -> None:
        self.uses.add(self.uses.job, ["cast_master_weights_to_fp8"])
        owned: dict[str | None, bool] = {}
        for weight, master in zip(model_weights, master_weights, strict=True):
            recipe = _RECIPES.get(type(weight).__name__)
            owned[recipe] = owned.get(recipe, False) or master is not None
        for recipe, some in owned.items():
            self.note("cast_master_weights_to_fp8", which_hold({"no_shard": not some}), recipe)

    def on_optimizer(self, name: str, optimizer: Any, kwargs: Options) -> None:
        groups = optimizer.param_groups
        parameters = [p for group in groups for p in group["params"]]
        moments = [getattr(optimizer, f"{n}_dtype", None) for n in ("exp_avg", "exp_avg_sq")]

        def is_late(group: Options) -> bool:
            started = [bool(optimizer.state.get(p)) for p in group["params"] if p.grad is not None]
            return any(started) and not started[-1]

        words = {
            "empty_group": not all(group["params"] for group in groups),
            "several_groups": len(groups) > 1,
            "capturable": getattr(optimizer, "capturable", False),
            "master_weights": getattr(optimizer, "master_weights", False),
            "fp8_moments": torch.uint8 in moments,
            "grad_scaler": "grad_scaler" in kwargs or hasattr(optimizer, "found_inf"),
            "momentum": any(group.get("momentum") for group in groups),
            "missing_gradient": any(p.grad is None for p in parameters),
            "late_first_gradient": any(map(is_late, groups)),
        }
        dtypes = {f"params_dtype:{str(p.dtype).removeprefix('torch.')}" for p in parameters}
        self.note(name, which_hold(words) | dtypes)
