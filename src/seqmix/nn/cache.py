"""The layers' caches: what is checked before any part of one is written, and how it is written."""

import torch
from torch import Tensor

from seqmix.runtime import checks, private
from seqmix.runtime.effects import Effect

Cache = dict[str, Tensor]


def new_cache(**parts: Tensor) -> Cache:
    """A cache that is made anew while a checkpoint is recomputed may be used there."""
    if not torch.compiler.is_compiling() and private.backward_pass() >= 0:
        for part in parts.values():
            part._seqmix_backward_pass = private.backward_pass()  # type: ignore[attr-defined]
    return parts


def checked_count(count: int) -> int:
    return checks.checked_integer("sequences", count, 0, checks.MAX_SEQUENCES)


def check_cache(x: Tensor, count: int | None, cache: Cache, shapes: dict[str, tuple[int, ...]]) -> None:
    """`count` is that of the sequences, or None for a pool. `shapes` has the last sizes of each part."""
    if not isinstance(cache, dict) or cache.keys() != shapes.keys():
        got = list(cache) if isinstance(cache, dict) else type(cache).__name__
        raise ValueError(f"cache must come from this layer's new_cache, with {list(shapes)}, got {got}")
    for key, last in shapes.items():
        name, part = f"cache[{key!r}]", cache[key]
        (checks.check_tensor if key in ("lengths", "pending") else checks.check_float)(name, part, x.device)
        count = part.shape[0] if count is None and part.dim() else count
        checks.check_shape(name, part, "[sequences, ...]", (count or 0, *part.shape[1 : part.dim() - len(last)], *last))
        checks.check_writable(name, part)
    if torch.is_grad_enabled():
        _check_not_recomputed(part)


@Effect
def _check_not_recomputed(part: Tensor) -> None:
    """An operator, so that a compiled layer inside a checkpoint checks it too."""
    if private.backward_pass() not in (-1, getattr(part, "_seqmix_backward_pass", -1)):
        raise RuntimeError(
            "cache must be None under activation checkpointing, got one: "
            "the backward would run the call again, on a cache that has already advanced"
        )


_check_not_recomputed.op.register_fake(lambda part: None)


def commit(cache: Cache, staged: Cache) -> None:
    """Copy into `cache` each part that a call has replaced in its own shallow copy."""
    for key, part in staged.items():
        if part is not cache[key]:
            with checks.writing(cache[key]):
                cache[key].copy_(part.detach())
