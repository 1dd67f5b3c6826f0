"""`seqmix.picks.spans` in Triton."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.picks.spans import KeyLayout
from seqmix.runtime import sequences
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.triton.launch import kernel

# In place of a number of keys: the query's result must be NaN, or it lies in no sequence and must not be written.
INVALID, PADDING = tl.constexpr(-1), tl.constexpr(-2)


class Keys(NamedTuple):
    """A `KeyLayout` as one argument of a kernel."""

    cu_seqlens: tl.tensor
    cu_seqlens_k: tl.tensor
    key_ranges: tl.tensor
    lengths: tl.tensor
    pages: tl.tensor
    sequences: tl.tensor
    queries: tl.tensor
    outer: tl.tensor
    length: tl.tensor
    table_width: tl.tensor
    appended: tl.tensor
    stride: tl.tensor
    causal: tl.tensor


def keys_of(plan: Plan, layout: KeyLayout) -> Keys:
    return Keys(
        layout.cu_seqlens, layout.cu_seqlens_k, plan.dense(layout.key_ranges), plan.dense(layout.lengths),
        plan.dense(layout.pages), sequences.count(layout.batch, layout.cu_seqlens), layout.queries, layout.outer,
        layout.length, layout.table_width, layout.appended, layout.stride, int(layout.causal),
    )  # fmt: skip


@triton.jit
def sequence_of(given: Keys, token: tl.tensor) -> tl.tensor:
    """In a packed batch: the last sequence that starts at or before a token, or else the first."""
    sequence, candidates = tl.zeros([], tl.int32), given.sequences
    while candidates > 1:
        step = tl.cdiv(candidates, 32)
        probes = tl.minimum(sequence + step * tl.arange(0, 32), given.sequences - 1)
        sequence = tl.max(tl.where(tl.load(given.cu_seqlens + probes) <= token, probes, sequence))
        candidates = step
    return sequence


@triton.jit
def span(given: Keys, query: tl.tensor) -> tl.tuple:
    """`outer`, `origin`, `visible` and `keys` of a query, which counts through the batch. `keys` may be a flag."""
    outer, token, origin = query // given.queries, query % given.queries, tl.zeros([], tl.int32)
    queries, keys, stride = given.queries, given.length, given.stride
    inside = tl.full([], 1, tl.int1)
    if given.cu_seqlens is not None:
        sequence = sequence_of(given, token)
        first = tl.load(given.cu_seqlens + sequence)
        queries = tl.load(given.cu_seqlens + sequence + 1, given.sequences > 0, other=0) - first
        token -= first
        inside = (token >= 0) & (token < queries)
        if given.cu_seqlens_k is None:
            outer = sequence
        else:
            origin = tl.load(given.cu_seqlens_k + sequence)
            keys = tl.load(given.cu_seqlens_k + sequence + 1, inside, other=0) - origin
    valid = inside
    if given.lengths is not None:
        cached, new = (
            tl.load(given.lengths + outer, inside, other=0),
            tl.where(given.appended < 0, queries, given.appended),
        )
        valid &= (cached >= 0) & (cached < (given.table_width * given.length + 1) * stride - new)
        tokens = tl.where(valid, cached, 0).to(tl.int32) + new
        keys = tokens // stride
    else:
        tokens = tl.where(queries > (keys - 1) * stride, tl.minimum(queries, (keys + 1) * stride - 1), keys * stride)
    visible = tl.where(given.causal != 0, tl.minimum(tl.maximum(tokens - queries + token + 1, 0) // stride, keys), keys)
    if given.key_ranges is not None:
        at = given.key_ranges + 2 * query.to(tl.int64)
        origin = tl.minimum(tl.maximum(tl.load(at), 0), given.length).to(tl.int32)
        end = tl.minimum(tl.maximum(tl.load(at + 1), 0), given.length).to(tl.int32)
        visible, keys = tl.maximum(end - origin, 0), given.length - origin
    return outer, origin, tl.where(valid, visible, 0), tl.where(valid, keys, tl.where(inside, INVALID, PADDING))


@triton.jit
def names_no_page(given: Keys, sequence: tl.tensor) -> tl.tensor:
    """Such a sequence is padding, and sees nothing."""
    highest = tl.full([128], -1, tl.int64)
    for first in range(0, given.table_width, 128):
        column = first + tl.arange(0, 128)
        at = given.pages + sequence.to(tl.int64) * given.table_width + column
        highest = tl.maximum(highest, tl.load(at, column < given.table_width, other=-1).to(tl.int64))
    return tl.max(highest) < 0


@triton.jit
def rows_of(given: Keys, outer: tl.tensor, position: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """Keys' rows among the keys' first two axes, or -1 where they are not `wanted` or have no page."""
    if given.pages is None:
        rows = tl.where(wanted, outer * given.length + position, -1)
    else:
        at = given.pages + outer.to(tl.int64) * given.table_width + position // given.length
        page = tl.load(at, wanted, other=-1)
        rows = tl.where(
            (page >= 0) & (page < given.outer), page.to(tl.int32) * given.length + position % given.length, -1
        )
    return rows


@dataclass(frozen=True)
class _Config:
    warps: int = 1
    stages: int = 1


@kernel("seqmix_list_spans")
def _list_spans(given: Keys, found: tl.tensor, cfg: tl.constexpr) -> None:
    outer, origin, visible, keys = span(given, tl.program_id(0))
    if given.pages is not None:
        missing = tl.zeros([128], tl.int1)
        for first in range(0, visible, 128 * given.length):
            position = first + tl.arange(0, 128) * given.length
            missing |= (position < visible) & (rows_of(given, outer, position, position < visible) < 0)
        if tl.max(missing.to(tl.int32)) != 0:
            visible, keys = visible * 0, tl.where(names_no_page(given, outer), keys, INVALID)
    fields = outer, origin, visible, keys
    for i in tl.static_range(4):
        tl.store(found + 4 * tl.program_id(0).to(tl.int64) + i, fields[i])


def list_spans(plan: Plan, layout: KeyLayout) -> Array:
    """What `span` returns, as [queries of the batch, 4]. A query that sees a key with no page is INVALID."""
    found = plan.new("spans", (layout.batch * layout.queries, 4), torch.int32)
    plan.launch(_list_spans, found.shape[0], _Config(), given=keys_of(plan, layout), found=found)
    return found
