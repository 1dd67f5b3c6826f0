"""Attention's backward pass, from the weights P = exp(S - lse) computed again:

    dP = dO V^T     dS = P (dP - delta)     delta = rowsum(dO O) - dlse     dQ = dS K     dK = dS^T Q     dV = P^T dO

One kernel owns queries, and writes delta and dQ. The other owns keys and works on transposed tiles, so that no result
is transposed into a product. Nothing is added across programs, so gradients repeat bit for bit.
"""

import triton
import triton.language as tl

from seqmix.ops.attention.triton import masks, parts, ranges, scores, tiles
from seqmix.ops.attention.triton.forward import SIZES
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.launch import kernel
from seqmix.softmax.triton.scores import ScoreInputs


@triton.jit
def _score_gradients(
    products: tl.tensor, d_weights: tl.tensor, lse: tl.tensor, delta: tl.tensor, block_range: masks.BlockRange,
    rule: scores.Rule, token: tl.tensor, edge: tl.constexpr, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The weights, those that dropout kept, dS, and the softcap's derivative. `lse` is in base 2."""
    s, derivative = scores.score(products, rule, block_range.first, token, cfg)
    weights = tl.exp2(s - lse)
    if edge:
        weights = tl.where(masks.visible(block_range, token, cfg), weights, 0.0)
    if cfg.dropout:
        used = tl.where(scores.kept(rule, block_range.first, token, cfg), weights, 0.0)
        d_scores = used * (d_weights * rule.keep_scale) - weights * delta
    else:
        used, d_scores = weights, weights * (d_weights - delta)
    return weights, used, d_scores, derivative


@triton.jit
def _dq_mainloop(
    sums: tl.tuple, own: tl.tuple, keys: tiles.Matrix, values: tiles.Matrix, block_range: masks.BlockRange,
    run: masks.Run, rule: scores.Rule, edge: tl.constexpr, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Beside dQ, ALiBi needs three sums per row: of -dS distance, of P distance, and of P dP, which is dO . O."""
    d_q, d_slope, mean_distance, exact = sums
    q, d_o, lse, delta = own
    for i in range(masks.tile_count(run, edge)):
        token = masks.tile_token(block_range, run, i, edge, cfg)
        k = parts.load_keys(keys, block_range.ranges, token, cfg.inner, cfg.key_size, edge, cfg)
        v = parts.load_keys(values, block_range.ranges, token, cfg.inner, cfg.value_size, edge, cfg)
        products = parts.pair_products(q, k, cfg)
        d_weights = parts.pair_products(d_o, v, cfg)
        weights, used, d_scores, derivative = _score_gradients(
            products, d_weights, lse[:, None], delta[:, None], block_range, rule, token, edge, cfg
        )
        if cfg.terms.alibi:
            distances = scores.distances(rule, block_range.first, token, cfg)
            d_slope -= tl.sum(d_scores * distances, 1)
            mean_distance += tl.sum(weights * distances, 1)
            exact += tl.sum(used * d_weights, 1) * rule.keep_scale
        d_q = parts.add_weighted(d_q, d_scores * derivative, k, cfg)
    return d_q, d_slope, mean_distance, exact


@triton.jit
def _run_of_keys(
    sums: tl.tuple, own: tl.tuple, keys: tiles.Matrix, values: tiles.Matrix, block_range: masks.BlockRange,
    run: masks.Run, rule: scores.Rule, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    if not cfg.fine_mask:
        sums = _dq_mainloop(sums, own, keys, values, block_range, run, rule, False, cfg)
    return _dq_mainloop(sums, own, keys, values, block_range, run, rule, True, cfg)


@triton.jit
def _dkv_mainloop(
    sums: tl.tuple, own: tl.tuple, inner: tl.tuple, block_range: masks.BlockRange, run: masks.Run, rule: scores.Rule,
    edge: tl.constexpr, cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    d_k, d_v = sums
    k, v = own
    queries, d_outs, rows = inner
    for i in range(masks.tile_count(run, edge)):
        token = masks.tile_token(block_range, run, i, edge, cfg)
        q = parts.load(queries, token, cfg.inner, cfg.key_size, edge, cfg.thrifty)
        d_o = parts.load(d_outs, token, cfg.inner, cfg.value_size, edge, cfg.thrifty)
        lse, delta = tl.split(tl.load(rows + 2 * token + (2 * tl.arange(0, cfg.inner)[:, None] + tl.arange(0, 2))))
        products = parts.pair_products(k, q, cfg)
        d_weights = parts.pair_products(v, d_o, cfg)
        _, used, d_scores, derivative = _score_gradients(
            products, d_weights, lse[None, :], delta[None, :], block_range, rule, token, edge, cfg
        )
        d_v = parts.add_weighted(d_v, used, d_o, cfg)
        d_k = parts.add_weighted(d_k, d_scores * derivative, q, cfg)
    return d_k, d_v


@triton.jit
def _run_of_queries(
    sums: tl.tuple, own: tl.tuple, inner: tl.tuple, block_range: masks.BlockRange, run: masks.Run, rule: scores.Rule,
    cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    sums = _dkv_mainloop(sums, own, inner, block_range, run, rule, True, cfg)
    if not cfg.fine_mask:
        sums = _dkv_mainloop(sums, own, inner, block_range, run, rule, False, cfg)
    return sums


@kernel("seqmix_attention_query_gradients", *SIZES, "tile_ids")
def query_gradients(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    d_out: tl.tensor, d_out_strides: tl.tuple, statistics: tl.tensor, tile_ids: tl.tensor,
    out: tl.tensor, out_strides: tl.tuple, lse: tl.tensor, d_lse: tl.tensor, delta: tl.tensor,
    d_q: tl.tensor, d_q_strides: tl.tuple, d_slopes: tl.tensor,
    score_inputs: ScoreInputs, drops: scores.DropoutInputs, left: tl.tensor, right: tl.tensor,
    cu_seqlens: tl.tensor, cu_seqlens_k: tl.tensor, sequences: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    heads: tl.tensor, group: tl.tensor, l2_swizzle: tl.tensor, lists: tl.tensor, blocks: tl.tensor,
    mask_planes: tl.tensor, mask_heads: tl.tensor, outer_blocks: tl.tensor, inner_blocks: tl.tensor,
    row_ranges: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    """`delta`, if given, and `d_slopes`, each query's share of its slope's gradient, are shaped like lse."""
    layout, layout_k = (cu_seqlens, sequences, total_q), (cu_seqlens_k, sequences, total_k)
    sparse = masks.Blocks(lists, blocks, mask_planes, mask_heads, outer_blocks, inner_blocks)
    sequence, head, first = tiles.assign(layout, heads, l2_swizzle, cfg)
    key_lead, value_lead = parts.leads(head // group, cfg)
    queries = tiles.aligned_matrix(q, q_strides, layout, sequence, head, key_lead)
    if first < queries.rows:
        keys = tiles.aligned_matrix(k, k_strides, layout_k, sequence, head // group, key_lead)
        values = tiles.aligned_matrix(v, v_strides, layout_k, sequence, head // group, value_lead)
        outs, d_outs = (
            tiles.aligned_matrix(out, out_strides, layout, sequence, head, value_lead),
            tiles.aligned_matrix(d_out, d_out_strides, layout, sequence, head, value_lead),
        )
        row = first + tl.arange(0, cfg.outer)
        at, inside = tiles.row_start(layout, sequence, heads, head) + row, row < queries.rows
        q_tile = parts.load(queries, first, cfg.outer, cfg.key_size, True)
        d_o = parts.load(d_outs, first, cfg.outer, cfg.value_size, True)
        o = parts.load(outs, first, cfg.outer, cfg.value_size, True)
        rounded = parts.row_products(o, d_o)
        row_sums = rounded
        if d_lse is not None:
            row_sums -= tl.load(d_lse + at, inside, other=0.0)
        if delta is not None:
            tl.store(delta + at, row_sums, inside)
        own = q_tile, d_o, tl.load(lse + at, inside, other=0.0) * LOG2_E, row_sums
        pairs = tiles.statistics_start(statistics, layout, sequence, head, tile_ids, cfg) + 2 * row
        tl.store(pairs, own[2])
        tl.store(pairs + 1, row_sums)
        own_ranges = ranges.of_sequence(row_ranges, query_tiles, key_tiles, layout, layout_k, sequence)
        block_range = masks.find_block_range(
            first, queries.rows, keys.rows, left, right, sparse, own_ranges, sequence, head, cfg
        )
        rule = scores.make_rule(score_inputs, drops, keys.rows - queries.rows, sequence, heads, head, cfg)
        zeros = tl.zeros([cfg.outer], tl.float32)
        sums = parts.zeros(cfg.outer, cfg.key_size), zeros, zeros, zeros
        if cfg.ranged:
            start = block_range.run.begin
            while start < block_range.run.end:
                run = masks.next_run(block_range, start, cfg)
                sums, start = _run_of_keys(sums, own, keys, values, block_range, run, rule, cfg), run.end
        else:
            sums = _run_of_keys(sums, own, keys, values, block_range, block_range.run, rule, cfg)
        d_query, d_slope, mean_distance, exact = sums
        target = tiles.result_matrix(d_q, d_q_strides, layout, sequence, head, cfg.key_size, key_lead)
        parts.store(target, first, parts.scaled(d_query, score_inputs.scale), cfg.key_size)
        if cfg.terms.alibi:
            if o[0].dtype != tl.float32:  # the distances would magnify the rounding of O in delta
                d_slope += (exact - rounded) * mean_distance
            tl.store(d_slopes + at, d_slope, inside)


@kernel("seqmix_attention_key_gradients", *SIZES, "tile_ids")
def key_gradients(
    q: tl.tensor, q_strides: tl.tuple, k: tl.tensor, k_strides: tl.tuple, v: tl.tensor, v_strides: tl.tuple,
    d_out: tl.tensor, d_out_strides: tl.tuple, statistics: tl.tensor, tile_ids: tl.tensor,
    d_k: tl.tensor, d_k_strides: tl.tuple, d_v: tl.tensor, d_v_strides: tl.tuple,
    score_inputs: ScoreInputs, drops: scores.DropoutInputs, left: tl.tensor, right: tl.tensor,
    cu_seqlens: tl.tensor, cu_seqlens_k: tl.tensor, sequences: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    heads: tl.tensor, group: tl.tensor, l2_swizzle: tl.tensor, lists: tl.tensor, blocks: tl.tensor,
    mask_planes: tl.tensor, mask_heads: tl.tensor, outer_blocks: tl.tensor, inner_blocks: tl.tensor,
    row_ranges: tl.tensor, query_tiles: tl.tensor, key_tiles: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    layout, layout_k = (cu_seqlens, sequences, total_q), (cu_seqlens_k, sequences, total_k)
    sparse = masks.Blocks(lists, blocks, mask_planes, mask_heads, outer_blocks, inner_blocks)
    sequence, key_head, first = tiles.assign(layout_k, heads // group, l2_swizzle, cfg)
    key_lead, value_lead = parts.leads(key_head * group, cfg)
    keys = tiles.aligned_matrix(k, k_strides, layout_k, sequence, key_head, key_lead)
    if first < keys.rows:
        values = tiles.aligned_matrix(v, v_strides, layout_k, sequence, key_head, value_lead)
        own_ranges = ranges.of_sequence(row_ranges, query_tiles, key_tiles, layout, layout_k, sequence)
        k_tile = parts.load_keys(keys, own_ranges, first, cfg.outer, cfg.key_size, True, cfg)
        own = k_tile, parts.load_keys(values, own_ranges, first, cfg.outer, cfg.value_size, True, cfg)
        sums = parts.zeros(cfg.outer, cfg.key_size), parts.zeros(cfg.outer, cfg.value_size)
        for member in range(group):
            head = key_head * group + member
            queries = tiles.aligned_matrix(q, q_strides, layout, sequence, head, key_lead)
            d_outs = tiles.aligned_matrix(d_out, d_out_strides, layout, sequence, head, value_lead)
            inner = queries, d_outs, tiles.statistics_start(statistics, layout, sequence, head, tile_ids, cfg)
            block_range = masks.find_block_range(
                first, queries.rows, keys.rows, left, right, sparse, own_ranges, sequence, head, cfg
            )
            rule = scores.make_rule(score_inputs, drops, keys.rows - queries.rows, sequence, heads, head, cfg)
            if cfg.ranged:
                start = block_range.run.begin
                while start < block_range.run.end:
                    run = masks.next_run(block_range, start, cfg)
                    sums, start = _run_of_queries(sums, own, inner, block_range, run, rule, cfg), run.end
            else:
                sums = _run_of_queries(sums, own, inner, block_range, block_range.run, rule, cfg)
        # The products of a gradient that is not stored are dead code, and the compiler drops them.
        if d_k is not None:
            target = tiles.result_matrix(d_k, d_k_strides, layout_k, sequence, key_head, cfg.key_size, key_lead)
            parts.store(target, first, parts.scaled(sums[0], score_inputs.scale), cfg.key_size)
        if d_v is not None:
            target = tiles.result_matrix(d_v, d_v_strides, layout_k, sequence, key_head, cfg.value_size, value_lead)
            parts.store(target, first, parts.scaled(sums[1], drops.keep_scale), cfg.value_size)
