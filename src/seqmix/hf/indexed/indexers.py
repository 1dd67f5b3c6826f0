"""MiniMax-M3's and Kolibri's indexers, whose own code makes tensors of [queries, keys] beside the scores."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.hf import origins
from seqmix.hf.deferred import Movable, as_stock
from seqmix.hf.indexed.counts import Counts, counts_of
from seqmix.hf.indexed.picks import Picks, tokens_of, with_unfinished

Function = Callable[..., Any]
_LARGE = 2.0**15  # which float16 holds, and whose square no score reaches


def pick_blocks(
    rotate: Function, stock: Function, module: Any, hidden_states: Tensor, position_embeddings: Any,
    attention_mask: Any, cache: Any = None, **more: Any,
) -> Any:  # fmt: skip
    """MiniMax-M3. Its blocks are of positions, padding included."""
    counts = counts_of(attention_mask, hidden_states.shape[1])
    # A local block that is all padding gives its place to another, which `last` would not do.
    if counts is None or (counts.is_shifted and module.local_blocks > 1 and counts.first is None):
        return stock(module, hidden_states, position_embeddings, as_stock(attention_mask), cache, **more)
    if origins.implementation_of(module) not in ("eager", "sdpa"):  # whose kernel takes the blocks
        return stock(module, hidden_states, position_embeddings, counts.dense(), cache, **more)
    size, table = module.head_dim, counts.table
    q = module.q_norm(module.q_proj(hidden_states).unflatten(2, (-1, size))).transpose(1, 2)
    k = module.k_norm(module.k_proj(hidden_states).unflatten(2, (1, size))).transpose(1, 2)
    q, k = rotate(q, k, *(x[..., :size] for x in position_embeddings))
    q, k, steps = q.transpose(1, 2), k[:, 0], torch.arange(table.shape[1], device=table.device) + table[:, :1]
    if cache is not None:
        k = cache.update_compressed_states(k, module.layer_idx, steps, counts.tokens)
    first, end = counts.of_earlier_sequences(steps[:, -counts.tokens - 1 :]), steps[:, -counts.tokens :]
    if counts.is_shifted:  # one more channel makes padding's scores the lowest
        places = (torch.arange(k.shape[1], device=k.device) - table[:, :1]).clamp(max=table.shape[1] - 2)
        real = table.diff().gather(1, places) > 0
        q, k = F.pad(q, (0, 8), value=_LARGE), F.pad(k, (0, 8)).where(real[..., None], _penalty(k))
    ranges, count = torch.stack([first, torch.where(counts.real, end, first)], -1), module.topk_blocks
    blocks = seqmix.select_keys(
        q, k.to(q.dtype), count=count, groups=q.shape[2], relu=False, pool=module.block_size,
        last=min(module.local_blocks, count), key_ranges=ranges,
    )  # fmt: skip
    picks = Picks(blocks, module.block_size, ranges, counts.keys if counts.first is None else None, has_groups=True)
    if counts.is_shifted:
        tokens = picks.tokens()
        is_real = real.gather(1, tokens.flatten(1).clamp(min=0).long()).view_as(tokens)
        picks = Picks(tokens.where(is_real, -1), has_groups=True)
    return blocks.transpose(1, 2), picks


def _penalty(k: Tensor) -> Tensor:
    return F.pad(k.new_zeros(k.shape[2]), (0, 8), value=-_LARGE)


class Pool(Movable):
    """Kolibri's picked runs of keys, [batch, queries, 1, n], among so many."""

    def __init__(self, runs: Tensor, count: int) -> None:
        self.runs, self.count = runs, count

    def dense(self) -> Tensor:
        seen = self.runs.new_zeros(*self.runs.shape[:2], self.count + 1, dtype=torch.bool)
        return seen.scatter(2, self.runs[:, :, 0].long() + 1, True)[..., 1:]


def pick_in_pool(
    quantize: Function, stock: Function, module: Any, query_states: Tensor, key_states: Tensor, attention_mask: Any,
    index_pool: Any = None, **more: Any,
) -> Any:  # fmt: skip
    """Kolibri. Some layers first pick runs of keys by their means, to which they and later layers then keep."""
    counts = counts_of(attention_mask, query_states.shape[2])
    if counts is None or isinstance(index_pool, Tensor):
        return stock(module, query_states, key_states, *as_stock((attention_mask, index_pool)), **more)
    q, keys = quantize(query_states[:, : module.num_heads].detach()).transpose(1, 2), key_states[:, 0].detach()
    size, first, last = module.compression, module.num_sink_tokens, module.num_local_tokens
    count = module.topk + first + last
    if module.is_pool_source and keys.shape[1] > max(module.pool_size, count):
        grouped = _by_rank(keys, counts, counts.in_groups(size)).float()
        means = quantize(F.pad(grouped, (0, 0, 0, -keys.shape[1] % size)).unflatten(1, (-1, size)).mean(2))
        ranges = counts.group_ranges(size)
        runs = seqmix.select_keys(q, means.to(q.dtype), count=module.pool_size // size, key_ranges=ranges)
        index_pool = Pool(with_unfinished(runs, size, counts), means.shape[1])
    tokens = seqmix.select_keys(
        q, quantize(_by_rank(keys, counts, counts.table)).to(q.dtype), count=count, first=first, last=last,
        within=None if index_pool is None else (index_pool.runs, size), key_ranges=counts.group_ranges(1),
    )  # fmt: skip
    if index_pool is not None and module.pool_size < count:  # a query that has room for all its keys ignores the pool
        every = torch.arange(count, device=q.device, dtype=tokens.dtype).expand_as(tokens)
        every = tokens_of(every, 1, counts.lengths * counts.real, counts.before * 0)
        tokens = torch.where((counts.lengths <= count)[..., None, None], every, tokens)
    return Picks.of_ranks(tokens, 1, counts), index_pool


def _by_rank(keys: Tensor, counts: Counts, table: Tensor) -> Tensor:
    if not counts.is_shifted and table is counts.table:
        return keys
    ranks = torch.arange(keys.shape[1], device=keys.device).expand(len(keys), -1)
    places = counts.positions(ranks, table).clamp(max=keys.shape[1] - 1).long()
    return keys.gather(1, places[..., None].expand_as(keys))


# For each of these, the helper of its module that it calls, and the names that its `forward` was written with.
_FORMS: dict[Any, tuple[str, frozenset[str]]] = {
    pick_blocks: (
        "apply_rotary_pos_emb",
        frozenset(
            """F _attn_implementation amax apply_rotary_pos_emb arange block_size clamp clamp_max clamp_min config
            device diff expand flatten float gather head_dim k_norm k_proj layer_idx local_blocks masked_fill
            matmul num_heads pad q_norm q_proj select_topk_indices shape squeeze topk_blocks torch transpose
            unflatten unsqueeze update_compressed_states view""".split()
        ),
    ),
    pick_in_pool: (
        "nvfp4_fake_quantize",
        frozenset(
            """arange build_selection_mask clamp_max compression device expand expand_as float functional gather
            head_weight is_pool_source masked_fill matmul mean nn num_heads num_local_tokens num_sink_tokens
            nvfp4_fake_quantize pad pool_size relu repeat_interleave select_compression_indices shape sum topk
            torch transpose unflatten unsqueeze""".split()
        ),
    ),
}


def replacement_for(forward: Function) -> Function | None:
    """What to put around an indexer's `forward`, if that is one of the two that are known."""
    inner = inspect.unwrap(forward)
    for ours, (helper, names) in _FORMS.items():
        if set(inner.__code__.co_names) == names:
            return partial(_with_helper, ours, inner.__module__, helper)
    return None


def _with_helper(
    ours: Function, home: str, helper: str, stock: Function, module: Any, /, *args: Any, **more: Any
) -> Any:
    with torch.no_grad():
        return ours(getattr(sys.modules[home], helper), stock, module, *args, **more)
