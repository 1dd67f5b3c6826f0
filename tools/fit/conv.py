"""For seqmix.ops.conv.triton."""

from collections.abc import Iterator
from dataclasses import replace

from seqmix.ops.conv import triton
from tools.fit.trials import NAMED, Trial


def tiles() -> Iterator[Trial]:
    """The channels and tokens of a program, and the rows that it loads at a time."""
    usual = triton._config
    yield Trial(NAMED["conv-train"], "as fitted", {})
    for tile in (
        (512, 4, 125, 8),
        (512, 4, 253, 8),
        (512, 4, 125, 4),
        (256, 4, 125, 8),
        (256, 4, 125, 16),
        (256, 4, 253, 16),
        (1024, 4, 125, 4),
        (128, 1, 125, 8),
    ):
        changes = dict(zip(("channels", "warps", "tokens", "burst"), tile))
        patches = {"ops.conv.triton._config": lambda *given, changes=changes: replace(usual(*given), **changes)}
        yield Trial(NAMED["conv-train"], str(tile), patches)


EXPERIMENTS = (tiles,)
