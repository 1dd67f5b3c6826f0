"""Finding where packed sequences begin, once for each call of a model.

Attention learns of them through its mask, and the recurrent layers through a keyword. Only the way from a model's
`forward` to the making of its masks has no argument to carry them, so there they are kept for the thread. No layer
reads that, so a layer may be compiled or recomputed alone.
"""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.hf import notices, origins
from seqmix.hf import positions as stated
from seqmix.hf.deferred import Deferred
from seqmix.hf.split import Ranks, Split, begin
from seqmix.runtime import private, sequences

KEYWORD, REAL = "seqmix_packing", "seqmix_real"  # the second is [batch, time]: which tokens are not padding


class Packing:
    """The sequences in the rows of a batch, or with a `split` in this rank's part of them."""

    def __init__(self, starts: Tensor, boundaries: Tensor | None = None, split: Split | None = None) -> None:
        self.split = split
        self.starts = starts  # [batch, time]: which tokens begin a sequence that is not their row's first
        self.numbers = starts.cumsum(1, dtype=torch.int32)
        self.boundaries = boundaries  # of the rows laid end to end, if the host knows how many there are
        self.in_mask = False


class Carrier(Deferred):
    """Brings keywords to a layer in the place of `attention_mask`, where a model or a block passes on nothing else."""

    def __init__(self, mask: Tensor | None, keywords: dict[str, Any]) -> None:
        self.mask, self.keywords = mask, keywords

    def dense(self) -> Tensor | None:
        return self.mask

    def to(self, *args: Any, **kwargs: Any) -> "Carrier":
        return Carrier(None if self.mask is None else self.mask.to(*args, **kwargs), self.keywords)


class Call:
    """What one call of a model was given."""

    def __init__(self, positions: Tensor | None, wants_weights: bool, attends: bool) -> None:
        self.positions, self.wants_weights, self.attends = positions, wants_weights, attends
        self.shape: tuple[int, int] | None = None  # of the tokens, once their packing has been looked for
        self.packing: Packing | None = None
        self.real: Tensor | None = None  # only for recurrent layers, and None if all tokens are
        # transformers also ends a sequence where positions skip ahead. None leaves it to look for that itself.
        self.may_skip: bool | None = None
        self.skip_numbers: Tensor | None = None


class Model(NamedTuple):
    """What to do around a model's `forward`."""

    parameters: tuple[str, ...]
    keywords: tuple[str, ...]  # through which its layers take the packing
    warning: str  # for packed input, if a mixer cannot keep sequences apart
    attends: bool  # whether any of its attention runs on seqmix
    runs_attention: bool  # and whether it runs that itself, and not through a model inside it
    needs_carrier: bool
    ranks: Ranks | None  # across which its tokens are split
    shifts_labels: bool  # whether its loss takes `shift_labels`


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None


thread = _Thread()


def around_model(model: Model, forward: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, outer = dict(zip(model.parameters, args)) | kwargs, thread.call
    call, changes = _examine(model, module, given, outer), {}
    if model.ranks is not None and (call.packing is None or call.packing.split is None):
        split, changes = begin(model.ranks, given, model.shifts_labels)
        call.packing = Packing(split.own(F.pad(split.numbers.diff() != 0, (1, 0))), split=split)
        call.shape = len(split.numbers), call.packing.starts.shape[1]
    if model.ranks is not None:
        call.real, call.may_skip, changes["use_cache"] = None, False, False
    if call.packing is not None:
        if model.warning:
            starts = notices.warn_if_any(call.packing.starts, notices.number_of(module), model.warning)
            call.packing.numbers = starts.cumsum(1, dtype=torch.int32)
        if KEYWORD in model.keywords:
            kwargs[KEYWORD] = call.packing
        if "seq_idx" in model.keywords and kwargs.get("seq_idx") is None:
            kwargs["seq_idx"] = call.packing.numbers
    if call.real is not None and KEYWORD in model.keywords:
        kwargs[REAL] = call.real
    if model.needs_carrier:
        changes |= _carried(given | kwargs)
    if changes:
        args, kwargs = (), dict(zip(model.parameters, args)) | kwargs | changes
    thread.call = call
    try:
        result = forward(module, *args, **kwargs)
    finally:
        thread.call = outer
    packing = call.packing
    if packing is not None and packing.boundaries is not None and given.get("cu_seq_lens_q") is not None:
        result = _unless_invalid(result, packing.boundaries)
    if (
        call.attends
        and model.runs_attention
        and given.get("attention_mask") is None
        and packing is not None
        and not packing.in_mask
    ):
        message = f"sequences may leak into each other if the input is packed: {type(module).__name__} makes no mask"
        notices.warn_once(notices.number_of(module), message)
    return result


def around_block(
    parameters: tuple[str, ...], forward: Callable[..., Any], module: Any, /, *args: Any, **more: Any
) -> Any:
    """For a block that takes keywords, and does not pass them to its mixer."""
    given = dict(zip(parameters, args)) | more
    return forward(module, **given | _carried(given))


def _carried(given: dict[str, Any]) -> dict[str, Any]:
    keywords = {name: given[name] for name in (KEYWORD, REAL) if name in given}
    return {"attention_mask": Carrier(given.get("attention_mask"), keywords)} if keywords else {}


def _unless_invalid(result: Any, boundaries: Tensor) -> Any:
    """NaN for hidden states, if a GPU could not refuse the boundaries. Attention saw only the starts made of them."""
    if (states := getattr(result, "last_hidden_state", None)) is not None:
        result.last_hidden_state = states.masked_fill(boundaries[0].to(states.device) == sequences.INVALID, torch.nan)
    return result


def _examine(model: Model, module: Any, given: dict[str, Any], outer: Call | None) -> Call:
    positions, mask, weights = given.get("position_ids"), given.get("attention_mask"), given.get("output_attentions")
    if weights is None:
        weights = getattr(getattr(module, "config", None), "output_attentions", False)
    implementation = origins.implementation_of(module)
    call = Call(positions, bool(weights), model.attends and origins.uses_stock_attention(implementation))
    if "position_ids" in model.parameters:
        call.may_skip = positions is not None
    tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if "input_ids" not in model.parameters or not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return call
    batch, length = tokens.shape[:2]
    if model.ranks is not None:
        is_inner = outer is not None and outer.shape == (batch, length)
        call.packing, call.shape = (outer.packing, outer.shape) if outer is not None and is_inner else (None, None)
        return call
    boundaries, numbers = given.get("cu_seq_lens_q"), given.get("seq_idx")
    cached, dense_starts = cached_tokens(given) if length > 1 else 0, None
    if KEYWORD in model.keywords:
        call.real, dense_starts = _read_mask(mask, batch, length, cached)
    if length < 2:
        call.may_skip = False
    elif given.get("encoder_hidden_states") is not None or "decoder_input_ids" in model.parameters:
        return call  # nothing says which of the encoder's tokens belong to which sequence
    elif outer is not None and outer.shape == (batch, length) and (outer.packing is not None or dense_starts is None):
        call.packing = outer.packing
        call.may_skip = outer.may_skip if outer.positions is positions and outer.may_skip is not None else call.may_skip
    elif boundaries is not None:
        call.packing = _from_boundaries(boundaries.to(tokens.device), batch, length)
    elif numbers is not None and numbers.shape == (batch, length):
        call.packing = from_numbers(numbers.to(tokens.device))
    elif isinstance(positions, Tensor) and (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)):
        _read_positions(call, positions.to(tokens.device), mask, (batch, length), cached)
    elif dense_starts is not None:
        call.packing = Packing(dense_starts.to(tokens.device))
    else:
        return call
    call.shape = batch, length
    return call


def cached_tokens(given: dict[str, Any]) -> Any:
    """How many tokens a call goes on from. A static cache keeps that on the device."""
    cache = given.get("past_key_values") if given.get("cache") is None else given["cache"]
    if cache is None or not hasattr(cache, "get_seq_length"):
        return 0
    try:
        return cache.get_seq_length()
    except ValueError:  # it has no attention layer to ask
        return 0


def _read_mask(mask: Any, batch: int, length: int, cached: Any) -> tuple[Tensor | None, Tensor | None]:
    """Which tokens are real, and from a mask of four axes also which begin a sequence."""
    if isinstance(mask, dict):
        mask = mask.get("full_attention")
    if not isinstance(mask, Tensor) or mask.shape[-1] < length:
        return None, None
    if mask.dim() == 4 and mask.shape[2] == length > 1:
        real, starts = stated.from_dense_mask(mask, length, cached)
        return real.expand(batch, length), starts.expand(batch, length)
    if mask.dim() != 2:
        return None, None
    real = mask[:, -length:] != 0
    # Keeping a state through a padded token costs a copy of it. A decoding step would rather wait, to learn of none.
    return None if length == 1 and not must_not_wait(real) and real.all() else real, None


def must_not_wait(x: Tensor) -> bool:
    return torch.compiler.is_compiling() or (x.is_cuda and torch.cuda.is_current_stream_capturing())


def packing_of(more: dict[str, Any]) -> Packing | None:
    """From a layer's keywords. Some layers pass on only the one that transformers knows."""
    if more.get(KEYWORD) is not None or more.get("seq_idx") is None:
        return more.get(KEYWORD)
    return more["seq_idx"] if isinstance(more["seq_idx"], Packing) else from_numbers(more["seq_idx"])


def from_numbers(numbers: Tensor) -> Packing:
    return Packing(F.pad(numbers.diff() != 0, (1, 0)))


def _from_boundaries(boundaries: Tensor, batch: int, length: int) -> Packing:
    valid = sequences.is_valid(boundaries, batch * length)
    if valid.is_cpu:
        private.assert_on_device(valid, "cu_seq_lens_q must rise from 0 or more to at most the number of tokens")
    boundaries = torch.where(valid, sequences.canonical(boundaries), sequences.INVALID)
    flags = torch.zeros(batch * length + 1, dtype=torch.bool, device=boundaries.device)
    flags = flags.index_fill(0, boundaries.clamp(min=0), True)
    return Packing(F.pad(flags[:-1].view(batch, length)[:, 1:], (1, 0)), boundaries)


def _read_positions(call: Call, positions: Tensor, mask: Tensor | None, shape: tuple[int, int], cached: Any) -> None:
    """Positions may have an axis in front, for an image's time, height and width. A sequence restarts all of them."""
    (batch, length), axes = shape, positions[None] if positions.dim() == 2 else positions
    if axes.dim() != 3 or axes.shape[2] != length or (mask is not None and mask.shape[1] < length):
        return
    if axes.shape[1] not in (1, batch):
        return
    axes = (axes[:1] if axes.shape[0] == 4 else axes).expand(-1, batch, length)  # text positions come before the three
    real = None if mask is None else mask[:, -length:].to(axes.device) != 0
    # Only the time axis is orderly: the other two fall within an image.
    starts = stated.restarts(axes[0], real, cached, mask is not None) & (axes == axes[0]).all(0)
    if must_not_wait(starts):
        call.packing = Packing(starts)
        return
    skips = (axes[0].diff() != 1) & ~starts[:, 1:]
    count, skipping = torch.stack([starts.sum(), skips.sum()]).tolist()  # the call's one wait for the GPU
    call.may_skip = skipping > 0 or len(axes) > 1
    if count:
        firsts = F.pad(F.pad(starts[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True)
        call.packing = Packing(starts, firsts.nonzero_static(size=count + batch + 1)[:, 0])


def find_sequences(stock: Callable[..., Any], position_ids: Tensor) -> Tensor | None:
    """transformers' `find_packed_sequence_indices`, less its wait for the GPU. `Packing` already has the restarts."""
    call = thread.call
    if call is None or call.may_skip is None or not call.attends:
        return stock(position_ids)
    if not call.may_skip:
        return None
    call.skip_numbers = F.pad(position_ids.diff() != 1, (1, 0)).cumsum(-1)
    return call.skip_numbers
