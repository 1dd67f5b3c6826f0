"""`select_keys`, for checks, tests and the benchmark."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.ops.select import reference
from seqmix.verify import picking
from seqmix.verify.cases import Case, Maker
from seqmix.verify.random_cases import Draw
from seqmix.verify.registry import Check, Entry
from seqmix.verify.workloads import Workload

_BAND_ELEMENTS = 2**26


def case(
    make: Maker, batch: int = 1, lengths: tuple[int, int] = (70, 70), heads: int = 8, size: int = 32, *,
    count: int = 20, weighted: bool = True, bounds: Sequence[int] | None = None, bounds_k: Sequence[int] | None = None,
    ranges: bool = False, confined: tuple[int, int] | None = None, **options: Any,
) -> Case:  # fmt: skip
    """`confined` is the number of picks in `within`, and their size."""
    queries, keys = lengths
    arguments: dict[str, Any] = {
        "q": make.normal(batch, queries, heads, size),
        "k": make.normal(batch, keys, size),
        "weights": make.normal(batch, queries, heads) if weighted else None,
        "count": count,
        "cu_seqlens": make.boundaries(bounds),
        "cu_seqlens_k": make.boundaries(bounds_k),
        "key_ranges": picking.sequence_ranges(make, batch, queries, keys) if ranges else None,
    }
    made = Case("select_keys", arguments | options)
    if confined is not None:
        visible = picking.visible_keys(made["q"], list(_runs(**made.arguments)))
        runs = -(-visible // (options.get("pool", 1) * confined[1]))
        made = made.with_(within=(picking.random_picks(make, runs, 1, confined[0]).flip(3), confined[1]))
    return made


def _runs(
    q: Tensor, k: Tensor, cu_seqlens: Tensor | None = None, cu_seqlens_k: Tensor | None = None,
    key_ranges: Tensor | None = None, stride: int = 1, **others: Any,
) -> Iterator[picking.Run]:  # fmt: skip
    return picking.runs(q, k.shape[1], cu_seqlens, cu_seqlens_k, key_ranges, stride)


def _scores(
    q: Tensor, k: Tensor, weights: Tensor | None = None, **options: Any
) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """For bands of queries: their index in [batch, time], their scores, and how many candidates they see."""
    terms = {name: options[name] for name in ("groups", "relu", "pool") if name in options}
    for run in _runs(q, k, **options):
        keys, size = k[run.row, run.keys], max(_BAND_ELEMENTS // max(k.shape[1] * q.shape[2], 1), 1)
        for first in range(run.queries.start, run.queries.stop, size):
            at = run.row, slice(first, min(first + size, run.queries.stop))
            visible = run.visible[first - run.queries.start :][:size]
            own = reference.scores(q[at], keys, None if weights is None else weights[at], visible, **terms)
            yield at, own, -(-visible // terms.get("pool", 1))


def definition(q: Tensor, *, count: int, within: Any = None, first: int = 0, last: int = 0, **others: Any) -> Tensor:
    out = torch.full((*q.shape[:2], others.get("groups", 1), count), -1, dtype=torch.int32, device=q.device)
    for at, scores, candidates in _scores(q, **others):
        own = None if within is None else (within[0][at], within[1])
        out[at] = reference.choose(scores, candidates, count=count, first=first, last=last, within=own)
    return out


@torch.no_grad()
def _judged(made: Case, picks: Tensor) -> Tensor:
    """The picks' exact scores in falling order, and NaN for a row that does not ascend and end in -1."""
    found = torch.zeros_like(picks, dtype=torch.float64)
    for at, scores, _ in _scores(**made.arguments | {name: x.double() for name, x in made.floats.items()}):
        own = F.pad(scores, (1, 0), value=-torch.inf).gather(2, picks[at].long().clamp(-1, scores.shape[2] - 1) + 1)
        found[at] = own.sort(2, descending=True).values
    is_listed = (picks[..., 1:] == -1) | ((picks[..., 1:] > picks[..., :-1]) & (picks[..., :-1] >= 0))
    return found.masked_fill(~is_listed.all(3, keepdim=True), torch.nan)


def _checks(make: Maker) -> Iterator[Check]:
    yield Check("select_keys", case(make, 1, (150, 150), 16, 128, count=32, first=1, last=2, bounds=[0, 20, 150]), True)


def _random(draw: Draw) -> Case:
    recipe, own, (batch, queries, bounds) = draw.recipe, draw.own, draw.batch(draw.longest)
    groups, stride, count = recipe.choice([1, 1, 2, 4]), own.choice([1, 1, 3, 4]), own.choice([1, 7, 16, 64])
    keys, bounds_k = queries if stride == 1 else queries // stride, None
    if own.random() < 0.4:
        keys = draw.length(4 * draw.longest)
        bounds_k = bounds and draw.boundaries(keys, len(bounds) - 1)
    options: dict[str, Any] = {
        "groups": groups, "stride": stride, "relu": draw.chance(0.7), "weighted": draw.chance(0.7),
        "pool": recipe.choice([1, 1, 1, 4, 24, 128]), "ranges": bounds is None and draw.chance(0.3),
        "first": own.randint(0, count // 2), "last": own.randint(0, count // 2),
        "confined": (own.randint(1, 12), recipe.choice([1, 16])) if draw.chance(0.25) else None,
    }  # fmt: skip
    heads, size = groups * recipe.choice([1, 4, 12, 16, 64]), recipe.choice([16, 40, 64, 128])
    return case(
        draw.make, batch, (queries, keys), heads, size, count=count, bounds=bounds, bounds_k=bounds_k, **options
    )


def _compiled(chip: str, everything: bool) -> Iterator[tuple[str, Case]]:
    half, numbers = Maker(torch.bfloat16), torch.zeros(2, 4, dtype=torch.int32)
    yield "tokens", case(half, 1, (64, 2048), 64, 128, confined=(4, 16), bounds=[0, 64], bounds_k=[0, 2048])
    yield (
        "pools in float32",
        case(Maker(torch.float32), 1, (64, 64), 16, 256, groups=4, pool=128, relu=False, ranges=True),
    )
    yield "pages", case(half, 2, (1, 64), 64, 128).with_(lengths=numbers[:, 0], pages=numbers)


def _workload(name: str, tokens: int, heads: int = 64, count: int = 2048, **options: Any) -> Workload:
    def build(make: Maker, shrink: int) -> Case:
        length = max(tokens // shrink, 256)
        return case(make, 1, (length, length), heads, 128, count=max(count // shrink, 1), **options)

    return Workload(name, torch.bfloat16, build)


def _flops(made: Case) -> float:
    """Queries with no more candidates than they pick need no scores."""
    visible = picking.visible_keys(made["q"], list(_runs(**made.arguments)))
    scored = visible[visible > made["count"] * made.arguments.get("pool", 1)]
    return 2.0 * scored.sum().item() * made["q"].shape[2] * made["q"].shape[3]


_WORKLOADS = (
    _workload("select-8k", 8192),
    _workload("select-32k", 32768),
    _workload("select-blocks-32k", 32768, 4, 16, groups=4, relu=False, pool=128, last=1, weighted=False),
)
ENTRY = Entry(
    case, definition, _checks, _random, _compiled, _WORKLOADS, flops=_flops, on_hopper=True, weight=2,
    constants=("q", "k", "weights"), judged=_judged,
)  # fmt: skip
