"""For seqmix.ops.attention."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product, zip_longest
from typing import Any

from seqmix.ops.attention.hopper import tiling
from seqmix.ops.attention.triton import step_config
from seqmix.ops.attention.triton.config import choose
from seqmix.verify.operators import attention
from tools.fit.trials import NAMED, Trial

HOPPER = {"backend": "hopper"}
_FORWARDS = [{"holds_queries": False, "inner": keys} for keys in (128, 160, 176)]
_BACKWARDS = [{"thrifty": True}, {"score_stages": 1}, {"held": 0}]
# For each workload, changes to the forward's tiles and to the backward's.
_CANDIDATES: dict[str, tuple[list[dict[str, Any]], list[dict[str, Any]]]] = {
    **dict.fromkeys(("attn-causal", "attn-full", "attn-long-gqa", "attn-short"), (_FORWARDS, _BACKWARDS[:2])),
    **dict.fromkeys(("attn-d64", "attn-narrow", "attn-d96", "attn-vision"), ([{"stages": 2}], _BACKWARDS)),
}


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
    """The order of the work tiles, and whether a semaphore orders their sums of dQ."""
    config = "ops.attention.hopper.config"
    for name in ("causal", "full", "long-gqa", "packed", "window", "short", "sft", "narrow"):
        workload = NAMED[f"attn-{name}"]
        yield Trial(workload, "as fitted", {}, HOPPER)
        for label, keys in (("dQ in any order", 0), ("dQ in order", 2**30)):
            yield Trial(workload, label, {f"{config}._MOST_ORDERED_KEYS": keys}, HOPPER)
        yield Trial(workload, "no waves", {f"{config}.wave": lambda p: 0}, HOPPER)
        for mebibytes in (16, 64):
            yield Trial(workload, f"an L2 swizzle of {mebibytes} MiB", {f"{config}._L2_BYTES": mebibytes << 20}, HOPPER)


def routes() -> Iterator[Trial]:
    """Small calls on both back ends."""
    shapes = (1, 512, (8, 8)), (1, 1024, (16, 2)), (256, 64, (16, 16)), (64, 256, (16, 4))
    for size, (batch, length, heads) in product((64, 128, 256), shapes):
        workload = attention.workload(
            f"{batch}x{length} {heads[0]}/{heads[1]} {size}", batch, length, heads, (size, size)
        )
        yield from (Trial(workload, name, {}, {"backend": name}) for name in ("hopper", "triton"))


def portable() -> Iterator[Trial]:
    """The Triton back end's tiles. A trial gives all three kernels the same, so read each kernel's time."""
    candidates = (64, 32, 4, 3), (64, 64, 4, 3), (128, 32, 8, 3), (128, 64, 8, 3), (128, 128, 8, 3)
    module, triton = "ops.attention.triton.config", {"backend": "triton"}
    for name in ("d64", "d96", "causal", "mla", "d256"):
        yield Trial(NAMED[f"attn-{name}"], "as fitted", {}, triton)
        for tile in candidates:
            patches = {f"{module}._tiles": lambda *_, tile=tile: (tile,) * 3, f"{module}.choose": choose.__wrapped__}
            yield Trial(NAMED[f"attn-{name}"], str(tile), patches, triton)


def steps() -> Iterator[Trial]:
    """The tiles and splits of short sequences on a cache."""
    config, usual = "ops.attention.triton.step_config", step_config.choose
    candidates = {
        "decode": [(16, 64, 4, 3)],
        "decode-fp8": [(16, 128, 2, 2), (16, 64, 2, 2), (16, 256, 4, 2), (16, 64, 1, 2)],
        "decode-d256": [(16, 32, 4, 3), (16, 128, 4, 2), (16, 64, 2, 2)],
        "decode-small": [(16, 64, 4, 2)],
        "verify": [(64, 64, 4, 3), (64, 128, 4, 2), (32, 64, 4, 2)],
    }
    for name, choices in candidates.items():
        workload = NAMED[f"paged-{name}"]
        for programs, tile in product((8, 3), [None, *choices]):
            changes = dict(zip(("rows", "inner", "warps", "stages"), tile or ()))
            patches = {
                f"{config}.choose": lambda *given, changes=changes, **named: replace(usual(*given, **named), **changes),
                f"{config}._PROGRAMS_PER_PROCESSOR": programs,
                f"{config}._FP8_PROGRAMS": programs,
            }
            yield Trial(workload, f"{tile} programs={programs}", patches)


EXPERIMENTS = tiles, order, routes, portable, steps
