"""Attention's forward pass. A program owns a tile of queries and visits the keys with an online softmax:

    m' = max(m, rowmax(S))      P = 2^(S - m')      l' = l 2^(m - m') + rowsum(P)      O' = O 2^(m - m') + P V

A sink is the starting m, with l = 1. Scores, m, l and O are float32. P is rounded to the inputs' dtype for its product.
"""

import triton
import triton.language as tl

from seqmix.ops.attention.triton import masks, parts, ranges, scores, tiles
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import kernel
from seqmix.softmax.triton import online
from seqmix.softmax.triton.scores import ScoreInputs

SIZES = (
    "left", "right", "sequences", "total_q", "total_k", "heads", "l2_swizzle",
    "mask_planes", "mask_heads", "outer_blocks", "inner_blocks",
)  # fmt: skip


@triton.jit
def _mainloop(
    sums: tl.tuple, q: tl.tuple, keys: tiles.Matrix, values: tiles.Matrix, block_range: masks.BlockRange,
    run: masks.Run, rule: scores.Rule, edge: tl.constexpr, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    row_max, row_sum, out = sums
    for i in range(masks.tile_count(run, edge)):
        token = masks.tile_token(block_range, run, i, edge, cfg)
        k = parts.load(keys, token, cfg.inner, cfg.key_size, edge)
        products = parts.pair_products(q, k, cfg)
        s, _ = scores.score(products, rule, block_range.first, token, cfg)
        if edge:
            s = tl.where(masks.visible(block_range, token, cfg), s, float("-inf"))
        if edge or not cfg.monotonic:
            new_max = tl.maximum(row_max, tl.max(s, 1))
        else:
            # The products' maximum, so that their scaling fuses with the subtraction below.
            new_max = tl.maximum(row_max, tl.max(products, 1) * rule.head.scale)
        weights, rescale, row_sum = online.absorb(s, row_max, new_max, row_sum)
        row_max = new_max
        if cfg.dropout:
            weights = tl.where(scores.kept(rule, block_range.first, token, cfg), weights, 0.0)
        v = parts.load_keys(values, block_range.ranges, token, cfg.inner, cfg.value_size, edge, cfg)
        out = parts.add_weighted(parts.scaled(out, rescale[:, None]), weights, v, cfg)
    return row_max, row_sum, out


@triton.jit
def _visit_run(
    sums: tl.tuple, q: tl.tuple, keys: tiles.Matrix, values: tiles.Matrix, block_range: masks.BlockRange,
    run: masks.Run, rule: scores.Rule, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if not cfg.fine_mask:
        sums = _mainloop(sums, q, keys, values, block_range, run, rule, False, cfg)
    return _mainloop(sums, q, keys, values, block_range, run, rule, True, cfg)


@kernel("seqmix_attention_forward", *SIZES)
def attend(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    out: tl.tensor, out_strides: tl.tuple, lse: tl.tensor, sinks: tl.tensor,
    score_inputs: ScoreInputs, drops: scores.DropoutInputs, left: tl.tensor, right: tl.tensor,
    cu_seqlens: tl.tensor, cu_seqlens_k: tl.tensor, sequences: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    heads: tl.tensor, group: tl.tensor, l2_swizzle: tl.tensor, lists: tl.tensor, blocks: tl.tensor,
    mask_planes: tl.tensor, mask_heads: tl.tensor, outer_blocks: tl.tensor, inner_blocks: tl.tensor,
    row_ranges: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    layout, layout_k = (cu_seqlens, sequences, total_q), (cu_seqlens_k, sequences, total_k)
    sparse = masks.Blocks(lists, blocks, mask_planes, mask_heads, outer_blocks, inner_blocks)
    sequence, head, first = tiles.assign(layout, heads, l2_swizzle, cfg)
    key_lead, value_lead = parts.leads(head // group, cfg)
    queries = tiles.aligned_matrix(q, q_strides, layout, sequence, head, key_lead)
    if first < queries.rows:
        keys = tiles.aligned_matrix(k, k_strides, layout_k, sequence, head // group, key_lead)
        values = tiles.aligned_matrix(v, v_strides, layout_k, sequence, head // group, value_lead)
        q_tile = parts.load(queries, first, cfg.outer, cfg.key_size, True)
        own_ranges = ranges.of_sequence(row_ranges, query_tiles, key_tiles, layout, layout_k, sequence)
        block_range = masks.find_block_range(
            first, queries.rows, keys.rows, left, right, sparse, own_ranges, sequence, head, cfg
        )
        rule = scores.make_rule(score_inputs, drops, keys.rows - queries.rows, sequence, heads, head, cfg)
        row_max, row_sum = tl.full([cfg.outer], float("-inf"), tl.float32), tl.zeros([cfg.outer], tl.float32)
        if sinks is not None:
            row_max, row_sum = row_sum + tl.load(sinks + head).to(tl.float32) * LOG2_E, row_sum + 1.0
        sums = row_max, row_sum, parts.zeros(cfg.outer, cfg.value_size)
        if cfg.ranged:
            start = block_range.run.begin
            while start < block_range.run.end:
                run = masks.next_run(block_range, start, cfg)
                sums, start = _visit_run(sums, q_tile, keys, values, block_range, run, rule, cfg), run.end
        else:
            sums = _visit_run(sums, q_tile, keys, values, block_range, block_range.run, rule, cfg)
        row_max, row_sum, o = sums
        target = tiles.result_matrix(out, out_strides, layout, sequence, head, cfg.value_size, value_lead)
        factors = tl.where(row_sum == 0, 0.0, drops.keep_scale / row_sum)[:, None]
        parts.store(target, first, parts.scaled(o, factors), cfg.value_size)
        row = first + tl.arange(0, cfg.outer)
        at = lse + tiles.row_start(layout, sequence, heads, head) + row
        tl.store(at, (row_max + tl.log2(row_sum)) * (1 / LOG2_E), row < queries.rows)
