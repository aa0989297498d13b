"""What context parallelism does to packed sequences, of which each rank has two chunks."""

from itertools import pairwise

import torch


def _indices(bounds, half=None):
    """The tokens of each sequence's first or second half, or of all of it."""
    whole = [torch.arange(start, end) for start, end in pairwise(bounds.tolist())]
    return torch.cat([own if half is None else own.view(2, -1)[half] for own in whole])


def _by_token(lse, bounds, packed, half=None):
    """An index of `lse` whose result is [token, head]."""
    heads = torch.arange(lse.shape[0 if packed else 1])
    tokens = _indices(bounds, half)[:, None]
    if packed:
        return heads, tokens
    sequence = torch.searchsorted(bounds.long(), tokens, right=True) - 1
    return sequence, heads, tokens - bounds[sequence]


def thd_read_half_tensor(x, bounds, half):
    taken = x.index_select(-3, _indices(bounds, half))
    padding = x.shape[-3] // 2 - taken.shape[-3]
    return torch.nn.functional.pad(taken, (0, 0, 0, 0, 0, padding), value=torch.nan)


def thd_second_half_lse_correction(lse, step, bounds, packed):
    late = _by_token(lse, bounds, packed, 1)
    lse[late] = lse[late].logaddexp(step[_by_token(step, bounds // 2, packed)].to(lse.dtype))


def thd_read_second_half_lse(lse, bounds, packed, length):
    half = lse.new_zeros(*lse.shape[:-1], length)
    half[_by_token(half, bounds // 2, packed)] = lse[_by_token(lse, bounds, packed, 1)]
    return half


def thd_out_correction(y, step, *args):
    """Later releases merge after each step, and so also give the log-sum-exp before it."""
    *earlier, lse, step_lse, bounds, second_half, packed = args
    half, step_bounds = (1, bounds // 2) if second_half else (None, bounds)
    own = step_lse[_by_token(step_lse, step_bounds, packed)]
    place, tokens = _by_token(lse, bounds, packed, half), _indices(bounds, half)

    def weighted(part, its_lse):
        return (part * (its_lse - lse[place]).exp()[..., None]).where(part != 0, 0)

    so_far = weighted(y[tokens], earlier[0][place]) if earlier else y[tokens]
    y[tokens] = (so_far + weighted(step[: len(own)], own)).to(y.dtype)


def thd_grad_correction(gradient, step, bounds, *operations):
    for half, operation in enumerate(operations):
        own = _indices(bounds, half)
        part = step[..., slice(len(own)) if "none" in operations else own, :, :]
        if operation != "none":
            gradient[..., own, :, :] = (
                part + gradient[..., own, :, :] if operation == "add" else part
            )


def thd_get_partitioned_indices(bounds, tokens, ranks, rank):
    chunks = (torch.arange(*ends).view(2 * ranks, -1) for ends in pairwise(bounds.tolist()))
    return torch.cat([own[[rank, -1 - rank]].flatten() for own in chunks]).int()


def _by_rank(bounds, ranks):
    return torch.cat([thd_get_partitioned_indices(bounds, 0, ranks, r) for r in range(ranks)])


def thd_sequence_order_to_cp_rank_order(x, bounds, ranks, tokens):
    return x[_by_rank(bounds, ranks)]


def thd_cp_rank_order_to_sequence_order(x, bounds, ranks, tokens):
    return x[_by_rank(bounds, ranks).argsort()]


def thd_copy_valid_tokens_from_per_split_to_rank_local(out, x, padded, bounds):
    for start, length in zip(padded.tolist(), bounds.diff().tolist(), strict=False):
        out[start : start + length] = x[start : start + length]


KERNELS = {name: kernel for name, kernel in dict(vars()).items() if name.startswith("thd_")}
