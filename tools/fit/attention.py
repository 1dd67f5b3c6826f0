"""For seqmix.ops.attention.hopper."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product, zip_longest
from typing import Any

from seqmix.bench import workloads
from seqmix.ops.attention.hopper import tiling
from tools.fit.trials import NAMED, Trial

HOPPER = {"backend": "hopper"}
_THREE = {"outer": 192, "helper_registers": 32, "holds_queries": False}  # consuming warpgroups
_LOOSE = [{"overlaps": False}, {"takes_turns": False}]
_WIDE = {"holds_queries": False, "stages": 2}
# For each workload, changes to the forward's tiles and to the backward's.
_CANDIDATES: dict[str, tuple[list[dict[str, Any]], list[dict[str, Any]]]] = {
    "attn-causal": (
        [*_LOOSE, {"holds_queries": False}, {"stages": 2}, {**_WIDE, "inner": 176}, {**_THREE, "inner": 64}],
        [
            {"lags": False},
            {"score_stages": 1, "sum_stages": 2},
            {"score_stages": 1, "stages": 3},
            {"thrifty": True},
            {"held": 1, "thrifty": True, "helper_registers": 24},
            {"helper_registers": 24},
        ],
    ),
    "attn-d64": (
        [
            *_LOOSE,
            {"holds_queries": False},
            _THREE,
            {**_THREE, "takes_turns": False},
            {"inner": 192},
            {**_THREE, "holds_queries": True, "inner": 96},
        ],
        [
            {"lags": False},
            {"held": 0},
            {"held": 1},
            {"stages": 4, "sum_stages": 3},
            {"stages": 4, "sum_stages": 4, "score_stages": 3},
        ],
    ),
    "attn-d96": (
        [*_LOOSE, {**_THREE, "stages": 2}, {**_THREE, "inner": 96}, {**_WIDE, "inner": 176}],
        [
            {"lags": False},
            {"held": 0},
            {"score_stages": 1, "sum_stages": 2},
            {"score_stages": 1, "sum_stages": 1, "stages": 3},
        ],
    ),
    "attn-mla": ([*_LOOSE, {"inner": 96, "holds_queries": True}], [{"thrifty": False}]),
    "attn-d256": ([*_LOOSE, {"inner": 64}], []),
}
for like, names in {
    "causal": ("full", "short", "sft", "window"),
    "d64": ("narrow", "dropout"),
    "d96": ("vision",),
}.items():
    _CANDIDATES |= {f"attn-{name}": _CANDIDATES[f"attn-{like}"] for name in names}


def with_tiles(name: str, forward: dict[str, Any], backward: dict[str, Any]) -> Trial:
    usual_forward, usual_backward = tiling.forward, tiling.backward

    def changed(tiles: tiling.Tiles, changes: dict[str, Any]) -> tiling.Tiles:
        return replace(tiles, **{field: x for field, x in changes.items() if hasattr(tiles, field)})

    patches = {
        "ops.attention.hopper.tiling.forward": lambda *sizes: changed(usual_forward(*sizes), forward),
        "ops.attention.hopper.tiling.backward": lambda *sizes: tuple(
            changed(x, backward) for x in usual_backward(*sizes)
        ),
    }
    label = " | ".join(
        " ".join(f"{field[:7]}={x:d}" for field, x in changes.items()) for changes in (forward, backward)
    )
    return Trial(NAMED[name], label, patches, HOPPER)


def tiles() -> Iterator[Trial]:
    """Tiles and buffers for each head size."""
    for name, (forwards, backwards) in _CANDIDATES.items():
        for forward, backward in zip_longest([{}, *forwards], [{}, *backwards], fillvalue={}):
            yield with_tiles(name, forward, backward)


def order() -> Iterator[Trial]:
    """The order of the jobs, and whether they take turns at dQ."""
    config = "ops.attention.hopper.config"
    for name in ("causal", "full", "long-gqa", "packed", "window", "short", "sft", "narrow"):
        workload = NAMED[f"attn-{name}"]
        yield Trial(workload, "as fitted", {}, HOPPER)
        yield Trial(workload, "no turns", {f"{config}.ordered": lambda p: False}, HOPPER)
        yield Trial(workload, "no waves", {f"{config}.wave": lambda p: 0}, HOPPER)
        for mebibytes in (8, 128):
            patches = {f"{config}._SECTION_BYTES": mebibytes << 20, f"{config}._LEAST_SECTION": 1}
            yield Trial(workload, f"sections of {mebibytes} MiB", patches, HOPPER)


def routes() -> Iterator[Trial]:
    """Small calls on both back ends."""
    shapes = (1, 512, (8, 8)), (1, 1024, (16, 2)), (256, 64, (16, 16)), (64, 256, (16, 4))
    for size, (batch, length, heads) in product((64, 128, 256), shapes):
        workload = workloads.attention(
            f"{batch}x{length} {heads[0]}/{heads[1]} {size}", batch, length, heads, (size, size)
        )
        yield from (Trial(workload, name, {}, {"backend": name}) for name in ("hopper", "triton"))


EXPERIMENTS = tiles, order, routes
