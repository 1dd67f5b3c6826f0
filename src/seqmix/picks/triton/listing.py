"""Key lists on the GPU.

Indices that ascend, as those of `select_keys` do, are listed as they stand. Any others go through a bitmap, in which a
pick's place in the list is the number of bits before its own.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from seqmix.picks.spans import KeyLayout
from seqmix.picks.triton import spans
from seqmix.picks.triton.spans import INVALID, Keys
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Plan
from seqmix.runtime.plans.symbols import sym_max, sym_min
from seqmix.runtime.triton.launch import ceil_div, kernel, power_of_two

_TILE = 1024  # keys at a time
_WORDS = tl.constexpr(512)  # of the bitmap at a time
_PROGRAMS_PER_PROCESSOR, _MOST_SCRATCH_WORDS = 12, 2**23


class KeyLists(NamedTuple):
    """For each query and group, in that order."""

    rows: Array  # [lists, width]. Only the first `counts` of each are written.
    counts: Array  # [lists], or one of the flags of `spans`


@dataclass(frozen=True)
class _Config:
    block: int
    picks: int  # at a time,
    keys: int  # and so many keys of each
    warps: int = 4
    stages: int = 1


@triton.jit
def popcount(x: tl.tensor) -> tl.tensor:
    x -= x >> 1 & 0x55555555
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    x = x + (x >> 4) & 0x0F0F0F0F
    x += x >> 8
    return x + (x >> 16) & 63


@triton.jit
def load_picks(
    at: tl.tensor, place: tl.tensor, count: tl.tensor, visible: tl.tensor, keys: tl.tensor, block: tl.constexpr
) -> tl.tuple:
    """The picks, with -1 for those that name no visible key, and which of them are out of range."""
    picks = tl.load(at + place, (place >= 0) & (place < count), other=-1)
    seen = (picks >= 0) & (picks < (visible + block - 1) // block)
    return tl.where(seen, picks, -1).to(tl.int32), (picks < -1) | (picks >= (tl.maximum(keys, 0) + block - 1) // block)


@triton.jit
def _list_blocks(
    target: tl.tensor, place: tl.tensor, picks: tl.tensor, given: Keys, span: tl.tuple, cfg: tl.constexpr
) -> tl.tuple:
    """Write each pick's keys from its `place` on. Returns where each pick's keys end, and whether one has no page."""
    outer, origin, visible, _ = span
    missing = tl.zeros([cfg.picks], tl.int32)
    for first in range(0, cfg.block, cfg.keys):
        within = first + tl.arange(0, cfg.keys)[None, :]
        key = picks[:, None] * cfg.block + within
        wanted = (picks[:, None] >= 0) & (within < cfg.block) & (key < visible)
        rows = spans.rows_of(given, outer, origin + key, wanted)
        tl.store(target + place[:, None] * cfg.block + within, rows, wanted)
        if given.pages is not None:
            missing |= tl.max((wanted & (rows < 0)).to(tl.int32), 1)
    return tl.where(picks >= 0, place * cfg.block + tl.minimum(visible - picks * cfg.block, cfg.block), 0), missing


@triton.jit
def _mark(
    bitmap: tl.tensor, words: tl.tensor, at: tl.tensor, count: tl.tensor, span: tl.tuple, cfg: tl.constexpr
) -> None:
    """Set the picks' bits. Each word of the bitmap is followed by the number of bits before it."""
    tl.debug_barrier()  # the last list's readers are done
    for first in range(0, words, _WORDS):
        word = first + tl.arange(0, _WORDS)
        tl.store(bitmap + 2 * word, 0, word < words)
    tl.debug_barrier()
    for first in range(0, count, cfg.picks):
        picks, _ = load_picks(at, first + tl.arange(0, cfg.picks), count, span[2], span[3], cfg.block)
        tl.atomic_or(bitmap + 2 * (picks >> 5), 1 << (picks & 31), picks >= 0, sem="relaxed")
    tl.debug_barrier()
    before = tl.zeros([], tl.int32)
    for first in range(0, words, _WORDS):
        word = first + tl.arange(0, _WORDS)
        bits = popcount(tl.load(bitmap + 2 * word, word < words, other=0, volatile=True))
        tl.store(bitmap + 2 * word + 1, before + tl.cumsum(bits, 0) - bits, word < words)
        before += tl.sum(bits)
    tl.debug_barrier()


@kernel("seqmix_list_keys", "lists", "groups", "words")
def _list_keys(
    indices: tl.tensor, given: Keys, rows: tl.tensor, counts: tl.tensor, bitmaps: tl.tensor, lists: tl.tensor,
    groups: tl.tensor, count: tl.tensor, width: tl.tensor, words: tl.tensor, cfg: tl.constexpr,
) -> None:  # fmt: skip
    bitmap = bitmaps + 2 * tl.program_id(0).to(tl.int64) * words
    for number in range(tl.program_id(0), lists, tl.num_programs(0)):
        span = spans.span(given, number // groups)
        outer, _origin, visible, keys = span
        at, target = indices + tl.cast(number, tl.int64) * count, rows + tl.cast(number, tl.int64) * width
        ends, faults = tl.zeros([cfg.picks], tl.int32), tl.zeros([cfg.picks], tl.int32)
        out_of_range, unordered, no_page = 4, 2, 1
        for first in range(0, count, cfg.picks):
            place = first + tl.arange(0, cfg.picks)
            picks, bad = load_picks(at, place, count, visible, keys, cfg.block)
            earlier, _bad = load_picks(at, place - 1, count, visible, keys, cfg.block)
            falls = (picks >= 0) & (place > 0) & ((earlier < 0) | (earlier >= picks))
            own_ends, missing = _list_blocks(target, place, picks, given, span, cfg)
            ends = tl.maximum(ends, own_ends)
            faults |= tl.where(bad, out_of_range, 0) | tl.where(falls, unordered, 0) | missing * no_page
        worst, listed = tl.max(faults), tl.max(ends)
        if (worst & (out_of_range | unordered)) == unordered:
            _mark(bitmap, tl.cdiv(visible, 32 * cfg.block), at, count, span, cfg)
            ends = tl.zeros([cfg.picks], tl.int32)
            for first in range(0, count, cfg.picks):
                picks, _bad = load_picks(at, first + tl.arange(0, cfg.picks), count, visible, keys, cfg.block)
                bits = tl.load(bitmap + 2 * (picks >> 5), picks >= 0, other=0, volatile=True)
                before = tl.load(bitmap + 2 * (picks >> 5) + 1, picks >= 0, other=0, volatile=True)
                place = before + popcount(bits & ~(-1 << (picks & 31)))
                ends = tl.maximum(ends, _list_blocks(target, place, picks, given, span, cfg)[0])
            listed = tl.max(ends)
        if given.pages is not None:
            if tl.max(faults & no_page) != 0:
                listed = tl.where(spans.names_no_page(given, outer), 0, INVALID)
        tl.store(counts + number, tl.where(keys < 0, keys, tl.where(worst >= out_of_range, INVALID, listed)))


def list_keys(plan: Plan, layout: KeyLayout, indices: Array, block: int) -> KeyLists:
    (batch, queries, groups, count), block = indices.shape, int(block)
    lists, words = batch * queries * groups, ceil_div(layout.capacity, 32 * block)
    width = ceil_div(count * block, 64) * 64
    found = KeyLists(plan.new("key_lists", (lists, width), torch.int32), plan.new("counts", (lists,), torch.int32))
    most = sym_max(_MOST_SCRATCH_WORDS // sym_max(words, 1), 1)
    programs = sym_min(lists, _PROGRAMS_PER_PROCESSOR * plan.gpu.processors, most)
    keys = min(power_of_two(block), 128)
    plan.launch(
        _list_keys, programs, _Config(block, _TILE // keys, keys), indices=plan.dense(indices),
        given=spans.keys_of(plan, layout), **found._asdict(), lists=lists, groups=groups, count=count, width=width,
        bitmaps=plan.new("bitmaps", (programs, words, 2), torch.int32), words=words,
    )  # fmt: skip
    return found


@triton.jit
def load_rows(key_list: tl.tensor, first: tl.tensor, end: tl.tensor, length: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Keys' places on their first two axes, and which of them exist, each [inner, 1]."""
    place = first + tl.arange(0, cfg.inner)[:, None]
    row = tl.load(key_list + place, place < end, other=0)
    return (row // length).to(tl.int64), (row % length).to(tl.int64), place < end
