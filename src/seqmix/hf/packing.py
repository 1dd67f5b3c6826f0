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

from seqmix.hf import notices

KEYWORD = "seqmix_packing"


class Packing:
    """The sequences in the rows of a batch."""

    def __init__(self, starts: Tensor, boundaries: Tensor | None = None) -> None:
        self.starts = starts  # [batch, time]: which tokens begin a sequence that is not their row's first
        self.numbers = starts.cumsum(1, dtype=torch.int32)
        self.boundaries = boundaries  # of the rows laid end to end, if the host knows how many there are
        self.in_mask = False


class Call:
    """What one call of a model was given."""

    def __init__(self, positions: Tensor | None, wants_weights: bool, attends: bool) -> None:
        self.positions, self.wants_weights, self.attends = positions, wants_weights, attends
        self.shape: tuple[int, int] | None = None  # of the tokens, once their packing has been looked for
        self.packing: Packing | None = None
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


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None


thread = _Thread()


def around_model(model: Model, forward: Callable[..., Any], module: Any, /, *args: Any, **kwargs: Any) -> Any:
    given, outer = dict(zip(model.parameters, args)) | kwargs, thread.call
    call = _examine(model, module, given, outer)
    if call.packing is not None:
        if model.warning:
            starts = notices.warn_if_any(call.packing.starts, notices.number_of(module), model.warning)
            call.packing.numbers = starts.cumsum(1, dtype=torch.int32)
        if KEYWORD in model.keywords:
            kwargs[KEYWORD] = call.packing
        if "seq_idx" in model.keywords and kwargs.get("seq_idx") is None:
            kwargs["seq_idx"] = call.packing.numbers
    thread.call = call
    try:
        result = forward(module, *args, **kwargs)
    finally:
        thread.call = outer
    packing = call.packing
    if model.runs_attention and given.get("attention_mask") is None and packing is not None and not packing.in_mask:
        message = f"sequences may leak into each other if the input is packed: {type(module).__name__} makes no mask"
        notices.warn_once(notices.number_of(module), message)
    return result


def _examine(model: Model, module: Any, given: dict[str, Any], outer: Call | None) -> Call:
    positions, mask, weights = given.get("position_ids"), given.get("attention_mask"), given.get("output_attentions")
    if weights is None:
        weights = getattr(getattr(module, "config", None), "output_attentions", False)
    call = Call(positions, bool(weights), model.attends)
    if "position_ids" in model.parameters:
        call.may_skip = positions is not None
    tokens = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    if "input_ids" not in model.parameters or not isinstance(tokens, Tensor) or tokens.dim() < 2:
        return call
    batch, length = tokens.shape[:2]
    boundaries, numbers = given.get("cu_seq_lens_q"), given.get("seq_idx")
    if length < 2:
        call.may_skip = False
    elif given.get("encoder_hidden_states") is not None or "decoder_input_ids" in model.parameters:
        return call  # nothing says which of the encoder's tokens belong to which sequence
    elif outer is not None and outer.shape == (batch, length):
        call.packing = outer.packing
        call.may_skip = outer.may_skip if outer.positions is positions and outer.may_skip is not None else call.may_skip
    elif boundaries is not None:
        call.packing = _from_boundaries(boundaries.to(tokens.device), batch, length)
    elif numbers is not None and numbers.shape == (batch, length):
        call.packing = from_numbers(numbers.to(tokens.device))
    elif isinstance(positions, Tensor) and (mask is None or (isinstance(mask, Tensor) and mask.dim() == 2)):
        _read_positions(call, positions.to(tokens.device), mask, batch, length)
    else:
        return call
    call.shape = batch, length
    return call


def from_numbers(numbers: Tensor) -> Packing:
    return Packing(F.pad(numbers.diff() != 0, (1, 0)))


def _from_boundaries(boundaries: Tensor, batch: int, length: int) -> Packing:
    flags = torch.zeros(batch * length + 1, dtype=torch.bool, device=boundaries.device)
    flags = flags.index_fill(0, boundaries.long().clamp(0, batch * length), True)
    return Packing(F.pad(flags[:-1].view(batch, length)[:, 1:], (1, 0)), boundaries)


def _read_positions(call: Call, positions: Tensor, mask: Tensor | None, batch: int, length: int) -> None:
    if positions.dim() == 3 and positions.shape[0] == 4:  # text positions come before an image's three
        positions = positions[0]
    if positions.dim() != 2 or positions.shape[1] != length or (mask is not None and mask.shape[1] < length):
        return
    positions = positions.expand(batch, length)
    starts = _restarts(positions, None if mask is None else mask[:, -length:].to(positions.device) != 0)
    if torch.compiler.is_compiling() or (starts.is_cuda and torch.cuda.is_current_stream_capturing()):
        call.packing = Packing(starts)
        return
    skips = (positions.diff() != 1) & ~starts[:, 1:]
    count, skipping = torch.stack([starts.sum(), skips.sum()]).tolist()  # the call's one wait for the GPU
    call.may_skip = skipping > 0
    if count:
        firsts = F.pad(F.pad(starts[:, 1:], (1, 0), value=True).flatten(), (0, 1), value=True)
        call.packing = Packing(starts, firsts.nonzero_static(size=count + batch + 1)[:, 0])


def _restarts(positions: Tensor, real: Tensor | None) -> Tensor:
    """Where a real token's position is below that of the real token before, or both have the row's lowest.

    Other repeats begin nothing: some models give one position to all the tokens of an image.
    """
    if real is None:
        before, follows, lowest = positions[:, :-1], True, positions.amin(1, keepdim=True)
    else:
        last_real = torch.where(real, torch.arange(real.shape[1], device=real.device), -1).cummax(1).values[:, :-1]
        before, follows = positions.gather(1, last_real.clamp(min=0)), real[:, 1:] & (last_real >= 0)  # type: ignore[assignment]
        lowest = torch.where(real, positions, positions.amax(1, keepdim=True)).amin(1, keepdim=True)
    own = positions[:, 1:]
    return F.pad(((own < before) | (own == lowest)) & follows, (1, 0))


def find_sequences(stock: Callable[..., Any], position_ids: Tensor) -> Tensor | None:
    """transformers' `find_packed_sequence_indices`, less its wait for the GPU. `Packing` already has the restarts."""
    call = thread.call
    if call is None or call.may_skip is None or not call.attends:
        return stock(position_ids)
    if not call.may_skip:
        return None
    call.skip_numbers = F.pad(position_ids.diff() != 1, (1, 0)).cumsum(-1)
    return call.skip_numbers
