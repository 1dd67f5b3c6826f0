"""The route that gathers each query's keys."""

import functools
from pathlib import Path

from seqmix.ops.sparse.problem import Problem, Step
from seqmix.picks.triton.listing import list_keys
from seqmix.runtime.hopper.launch import Kernel
from seqmix.runtime.hopper.structs import Struct
from seqmix.runtime.plans.buffers import Array
from seqmix.runtime.plans.plan import Arguments, Plan
from seqmix.runtime.plans.symbols import sym_min
from seqmix.softmax.hopper import INCLUDE, gathering
from seqmix.softmax.kv_cache import FP8

KEY_LISTS = Struct(
    "KeyLists",
    rows="const int*",
    counts="const int*",
    k=gathering.ROWS,
    v=gathering.ROWS,
    lists="int",
    groups="int",
    width="int",
    length="int",  # of the keys' second axis
    key_group="int",  # the heads for each key head
)
_FORWARD = Struct(
    "Arguments",
    q=gathering.ROWS,
    keys=KEY_LISTS,
    results=gathering.RESULTS,
    pieces="Piece*",
    team="int",
    teams="int",  # or if keys are not split, the blocks
)
_MOST_SPLIT_WAVES = 8  # of work tiles. With more, the last wave wastes little.


def _variant(p: Problem | Step) -> gathering.Variant:
    sizes = int(p.q.shape[3]), int(p.values.shape[3])
    return gathering.Variant(p.q.dtype, *sizes, p.scores.terms, p.keys.dtype == FP8, p.values_lie_in_keys)


def unsupported(p: Problem | Step) -> str | None:
    if not _variant(p).fits():
        return "it needs rows of whole 16 bytes, and values that lie in the keys if either is wider than 256"
    if isinstance(p, Step) and not (gathering.can_gather(p.keys) and gathering.can_gather(p.values)):
        return "it needs a cache with contiguous channels, and rows at multiples of 16 bytes"
    return None


@functools.cache
def forward_kernel(variant: gathering.Variant, splits: bool) -> Kernel:
    macros, path = variant.macros() | {"SPLITS_KEYS": splits}, Path(__file__).parent / "forward.cu"
    return Kernel("seqmix_sparse_attention_hopper_forward", path, _FORWARD, macros, (INCLUDE,))


def key_lists(plan: Plan, p: Problem | Step) -> Arguments:
    """The value of KEY_LISTS."""
    lists, k = list_keys(plan, p.layout, p.indices, p.block), gathering.rows(plan, p.keys)
    return lists._asdict() | {
        "k": k,
        "v": k if p.values_lie_in_keys else gathering.rows(plan, p.values),
        "lists": lists.counts.shape[0],
        "groups": p.indices.shape[2],
        "width": lists.rows.shape[1],
        "length": p.keys.shape[1],
        "key_group": p.q.shape[2] // p.keys.shape[2],
    }


def attend(plan: Plan, p: Problem | Step, out: Array, lse: Array) -> None:
    if out.numel() == 0:
        return
    variant, results = _variant(p), gathering.results(plan, p.q, p.scores, out, lse, p.group)
    if isinstance(p, Step):
        results |= gathering.scales(plan, p.cache)
    arguments = {"q": gathering.rows(plan, p.q), "keys": key_lists(plan, p)}
    work_tiles = lse.numel() // p.group * -(-p.group // 64)
    if work_tiles <= _MOST_SPLIT_WAVES * plan.gpu.processors and not (isinstance(p, Problem) and p.deterministic):
        gathering.launch_with_split_keys(
            plan, forward_kernel(variant, True), variant, p.group, p.group, results, **arguments
        )
    else:
        blocks = sym_min(work_tiles, plan.gpu.processors)
        plan.launch(
            forward_kernel(variant, False), blocks, **arguments, results=results, pieces=None, team=1, teams=blocks
        )
