"""Deferred and deterministic states in transformers' caches.

A slot's pending bytes follow its state, inside what the cache takes for one wider state. So it reorders, copies and
offloads them with it.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import seqmix
from seqmix.chunked.pending import split_wide, widened
from seqmix.hf import padding
from seqmix.hf.packing import packing_of
from seqmix.runtime.precision import wide

Function = Callable[..., Any]
IS_EXACT = "_seqmix_is_exact"  # an attribute of an attention layer
_NEEDS = "past_key_values can keep deferred states only under torch.no_grad() and without packing, in all its calls"


class Mode(NamedTuple):
    """Of the layer that is running. Its functions are told nothing of it or of its cache."""

    exact: bool
    in_place: bool  # the cache keeps no earlier states
    dt_limit: Any


class _Running(threading.local):
    mode: Mode | None = None


running = _Running()


def is_exact() -> bool:
    return running.mode is not None and running.mode.exact


def around(exact: bool, usual: Function | None, stock: Function, module: Any, /, *args: Any, **more: Any) -> Any:
    """`usual` is what would take the place of `stock` if the states were plain."""
    layers = [layer for layer in padding.cache_layers(more, module) if hasattr(layer, "has_previous_state")]
    can_step = not torch.is_grad_enabled() and packing_of(more) is None
    for layer in layers:  # before the convolution writes its part
        if not (is_filled := any(layer.has_previous_state.values())):
            layer.seqmix_is_deferred = can_step
        is_deferred = getattr(layer, "seqmix_is_deferred", False)
        if (is_deferred and not can_step) or (exact and is_filled and not is_deferred):
            raise ValueError(_NEEDS)
    if usual is not None and not exact and not (layers and can_step):
        return usual(stock, module, *args, **more)
    records = any([getattr(layer, "record_past", False) for layer in layers])  # noqa: C419
    running.mode = Mode(exact, not records, getattr(module, "time_step_limit", None))
    try:
        return stock(module, *args, **more)
    finally:
        running.mode = None


def takes(state: Tensor | None, plain_shape: tuple[int, ...], is_packed: bool) -> bool:
    """Whether a call that leaves a state in the cache goes to `advance`. `plain_shape` is that of a slot in stock."""
    is_wide = state is not None and state.shape[1:] != plain_shape
    can_step = running.mode is not None and not is_packed and not torch.is_grad_enabled()
    if (is_wide and not can_step) or (state is not None and not is_wide and is_exact()):
        raise ValueError(_NEEDS)
    return can_step and (is_wide or state is None)


def advance(
    step: Function, tokens: dict[str, Tensor], state: Tensor | None, real: Tensor | None, in_place: bool = False,
    **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output, and the wide state. `real` says which tokens count, and they come first in each row."""
    (batch, length, key_heads, keys), (_, _, heads, values), mode = tokens["q"].shape, tokens["v"].shape, running.mode
    assert mode is not None
    v, gates, shape = tokens["v"], tokens.get("log_decay"), (heads, values, keys)
    layout: dict[str, Any] = {"dtype": v.dtype, "channel_gates": gates is not None and gates.dim() == 4}
    size = seqmix.pending_bytes(key_heads, heads, keys, values, **layout, deterministic=mode.exact)
    if state is None:
        state = v.new_zeros(batch, *widened(shape, wide(v), size), dtype=wide(v))
    elif not (in_place or mode.in_place):
        state = state.clone()
    if real is not None:  # each row is a sequence, and then one of padding
        rows = torch.arange(batch + 1, device=v.device)
        ends = torch.stack([rows[:-1] * length + real.sum(1), rows[1:] * length], 1).flatten()
        options["cu_seqlens"] = torch.cat([rows[:1], ends])
        options["slots"] = torch.stack([rows[:-1], torch.full_like(rows[:-1], -1)], 1).flatten()
        tokens = {name: x.flatten(0, 1)[None] for name, x in tokens.items()}
    with torch.autocast(v.device.type, enabled=False):
        out = step(**tokens, **options, **split_wide(state, shape, size), deterministic=mode.exact)
    return out.view(v.shape), state
