"""Keeping padding out of a recurrent layer, so that each row gets what it would alone.

transformers zeroes a padded token, but lets it decay the state and take a place in the convolution's window. Here each
row's real tokens move to its front, where nothing after them can reach their outputs. With a cache, the recurrences
also skip the padding behind them, and the convolution's state is cut where the real tokens end.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.hf.packing import KEYWORD, REAL, Carrier, Packing, packing_of

Function = Callable[..., Any]
_MASKS, _CACHES = ("attention_mask", "conv_mask"), ("cache", "cache_params", "past_key_values")


class Compaction:
    """The order [batch, time] that puts each row's real tokens first."""

    def __init__(self, real: Tensor) -> None:
        tokens = torch.arange(real.shape[1], device=real.device)
        self._before = F.pad(real.cumsum(1), (1, 0))
        self.counts = self._before[:, -1:]
        self.real = tokens < self.counts  # in the new order
        self._places = torch.where(real, self._before[:, :-1], self.counts + tokens - self._before[:, :-1])
        self._order = torch.empty_like(self._places).scatter(1, self._places, tokens.expand_as(real))

    def apply(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, self._order, self._places) if x.requires_grad else _rows(x, self._order)

    def undo(self, x: Tensor) -> Tensor:
        return _Permute.apply(x, self._places, self._order) if x.requires_grad else _rows(x, self._places)

    def packing(self, packing: Packing) -> Packing:
        """The padding joins each row's last real sequence."""
        numbers, length = self.apply(packing.numbers.to(self.real.device)), self.real.shape[1]
        starts, bounds = F.pad(numbers.diff() != 0, (1, 0)) & self.real, packing.boundaries
        if bounds is not None:
            bounds, before = bounds.to(numbers.device), F.pad(self._before, (0, 0, 0, 1))
            row, column = bounds.clamp(min=0) // length, bounds.clamp(min=0) % length
            ends_row = (before[row, column] == before[row, -1]) & (column > 0)
            bounds = torch.where(bounds < 0, bounds, row * length + torch.where(ends_row, length, before[row, column]))
        return Packing(starts, bounds)


def _rows(x: Tensor, order: Tensor) -> Tensor:
    return x[torch.arange(len(x), device=x.device)[:, None], order]


class _Permute(torch.autograd.Function):
    """Its gradient is a gather too, where PyTorch's would sort the indices or add atomically."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return _rows(x, order)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None, None]:
        return _rows(d_out, ctx.saved_tensors[0]), None, None


def window_before(history: Tensor, padding: Tensor, size: int) -> Tensor:
    """Of a convolution's inputs [batch, channels, time], the last `size` before each row's `padding` [batch, 1]."""
    places = torch.arange(size, device=history.device) + (history.shape[2] - padding)
    return F.pad(history, (size, 0)).gather(2, places[:, None].expand(-1, history.shape[1], -1))


class _CuttingCache:
    """Stands in for a cache, for rows that end in so many tokens of `padding`."""

    def __init__(self, cache: Any, padding: Tensor) -> None:
        self._cache, self._padding = cache, padding

    def update_conv_state(self, inputs: Tensor, layer_idx: int, state_idx: int = 0, **more: Any) -> Tensor:
        history = self._cache.update_conv_state(inputs, layer_idx, state_idx=state_idx, **more)
        state = self._cache.layers[layer_idx].conv_states[state_idx]
        if state.dim() == 3:
            state.copy_(window_before(history, self._padding, state.shape[2]))
        else:  # the token ids of an n-gram, before which stands the id that the model gives to padding
            filler = inputs[:, -1:]
            state.copy_(window_before((history - filler)[:, None], self._padding, state.shape[1])[:, 0] + filler)
        return history

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)


def around_mixer(
    parameters: tuple[str, ...], inner: Function | None, stock: Function, module: Any, /, *args: Any, **more: Any
) -> Any:
    """`parameters` are those of the layer's `forward`, and `inner` is what else goes around that."""
    given = dict(zip(parameters, args)) | more
    if isinstance(carrier := given.get("attention_mask"), Carrier):
        given |= {"attention_mask": carrier.mask} | carrier.keywords
    x, real = given[parameters[0]], _real_tokens(given, parameters[0])
    cache_name = next((name for name in _CACHES if given.get(name) is not None), None)
    cache = None if cache_name is None else given[cache_name]

    def call(changes: dict[str, Any]) -> Any:
        changed = {name: x for name, x in (given | changes).items() if name != REAL or x is not None}
        tokens = changed.pop(parameters[0])
        return stock(module, tokens, **changed) if inner is None else inner(stock, module, tokens, **changed)

    if (packing := packing_of(given)) is not None and packing.split is not None:  # which has seen to the padding
        return call({})
    layers = [] if cache is None else [x for x in _layers_of(cache, module) if hasattr(x, "conv_states")]
    if real is None or any(getattr(layer, "record_past", False) for layer in layers):  # which may be cropped by place
        return call({REAL: None} if REAL in given else {})
    if x.shape[1] == 1:
        return _step(call, {parameters[0]: x * real[..., None]}, real, layers)
    order = Compaction(real)
    changes: dict[str, Any] = {parameters[0]: order.apply(x).where(order.real[..., None], 0)}
    changes |= {name: None for name in _MASKS if isinstance(given.get(name), Tensor)}
    if isinstance(ids := given.get("input_ids"), Tensor):
        changes["input_ids"] = order.apply(ids)
    if packing is not None:
        moved = order.packing(packing)
        changes |= {name: x for name, x in ((KEYWORD, moved), ("seq_idx", moved.numbers)) if name in given}
    if cache_name is not None:
        changes[cache_name] = _CuttingCache(cache, x.shape[1] - order.counts)
    if REAL in given or (cache is not None and "**" in parameters):
        changes[REAL] = None if cache is None else order.real
    result = call(changes)
    return (order.undo(result[0]), *result[1:]) if isinstance(result, tuple) else order.undo(result)


def _real_tokens(given: dict[str, Any], name: str) -> Tensor | None:
    """`generate` may hand the model ready masks, of which only the layer's own tells."""
    x, found = given[name], [given.get(source) for source in (REAL, *_MASKS)]
    for mask in found:
        if isinstance(mask, Tensor) and x.dim() == 3 and mask.shape == x.shape[:2]:
            return mask.to(x.device) != 0
    return None


def cache_layers(given: dict[str, Any], module: Any) -> list[Any]:
    """The layer's part of the cache among its arguments, if there is one."""
    return [x for name in _CACHES if given.get(name) is not None for x in _layers_of(given[name], module)]


def _layers_of(cache: Any, module: Any) -> list[Any]:
    index = getattr(module, "layer_idx", None)
    return [] if index is None else list(getattr(cache, "layers", ()))[index : index + 1]


def _step(call: Function, changes: dict[str, Any], real: Tensor, layers: list[Any]) -> Any:
    """One token, after which the rows where it is padding get their states back."""
    tables = [table for layer in layers for table in (layer.conv_states, layer.recurrent_states)]
    before = [(table, key, x.clone()) for table in tables for key, x in table.items() if x is not None]
    result = call(changes)
    for table, key, x in before:
        table[key].copy_(table[key].where(real.view(-1, *[1] * (x.dim() - 1)), x))
    return result
