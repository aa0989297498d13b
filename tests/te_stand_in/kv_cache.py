"""Appends keys and values to the cache for decoding."""

from itertools import pairwise


def copy_to_kv_cache(
    k, v, k_cache, v_cache, table, new_bounds, cached_bounds, layout, batch, longest, capacity,
    pages, unpaged,
):  # fmt: skip
    """Without pages, `table` says in which row of the cache each sequence has been until now."""
    layout, size = layout.name.removeprefix("NVTE_"), capacity // pages
    new, cached = list(pairwise(new_bounds.tolist())), cached_bounds.diff().tolist()
    for tokens, cache in ((k, k_cache), (v, v_cache)):
        for i, (start, end) in enumerate(new[:batch]):
            earlier = cached[i] - (end - start)
            if unpaged:
                cache[i, :earlier] = cache[table[i], :earlier].clone()
            own = tokens[start:end] if layout == "THD" else tokens.select(int(layout == "SBHD"), i)
            for position in range(earlier, cached[i]):
                page = i if unpaged else table.view(-1, pages)[i, position // size]
                cache[page, position % size] = own[position - earlier]


KERNELS = {"copy_to_kv_cache": copy_to_kv_cache}
