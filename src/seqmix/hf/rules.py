"""transformers' mask functions, in a form that also gives each query's range of keys.

transformers builds a mask from functions of (batch, head, query, key). In a switched model its factories return a
`Rule`, which is still that function. Any other callable is a mask that seqmix does not know.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.hf import packing

FAR = 2**29  # beyond every token
Function = Callable[..., Any]


class Queries(NamedTuple):
    places: Callable[[], Tensor]  # [batch, queries], counted like the keys from a row's first token
    origins: Tensor | None  # the places at which their packed sequences begin
    real: Tensor | None  # [batch, keys]


class Reach(NamedTuple):
    """A query sees `left` keys before its place and `right` after, as far as they lie from `first` up to `end`.

    It either sees its own place, or has first = FAR and end = -FAR. So a union of reaches has no gap.
    """

    left: int = FAR
    right: int = FAR
    first: Tensor | None = None
    end: Tensor | None = None

    def bounds(self, places: Tensor) -> tuple[Tensor, Tensor]:
        first, end = places - self.left, places + self.right + 1
        if self.first is None or self.end is None:
            return first, end
        return torch.maximum(first, self.first), torch.minimum(end, self.end)

    def within(self, other: "Reach") -> "Reach":
        first, end = (other.first, other.end) if self.first is None else (self.first, self.end)
        if first is not None and end is not None and other.first is not None and other.end is not None:
            first, end = torch.maximum(first, other.first), torch.minimum(end, other.end)
        return Reach(min(self.left, other.left), min(self.right, other.right), first, end)


class Rule:
    def __init__(self, function: Function) -> None:
        self.function = function

    def __call__(self, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return self.function(batch, head, query, key)

    def reach(self, queries: Queries) -> Reach | None:
        """None unless each query is known to see one range of keys."""
        raise NotImplementedError


def reach_of(function: Function, queries: Queries) -> Reach | None:
    return function.reach(queries) if isinstance(function, Rule) else None


def runs(numbers: Tensor) -> tuple[Tensor, Tensor]:
    """First and end of each token's run, in rows of numbers that never fall."""
    return torch.searchsorted(numbers, numbers), torch.searchsorted(numbers, numbers, right=True)


class Window(Rule):
    def __init__(self, function: Function, left: int, right: int) -> None:
        super().__init__(function)
        self.left, self.right = left, right

    def reach(self, queries: Queries) -> Reach | None:
        if isinstance(self.left, int) and isinstance(self.right, int) and self.left >= 0 and self.right >= 0:
            return Reach(min(self.left, FAR), min(self.right, FAR))
        return None


class Intersection(Rule):
    def __init__(self, factory: Function, *parts: Function) -> None:
        super().__init__(factory(*parts))
        self.parts = parts

    def reach(self, queries: Queries) -> Reach | None:
        whole = Reach()
        for part in self.parts:
            if (reach := reach_of(part, queries)) is None:
                return None
            whole = whole.within(reach)
        return whole


class Union(Intersection):
    def reach(self, queries: Queries) -> Reach | None:
        places = queries.places()
        first, end = torch.full_like(places, FAR), torch.full_like(places, -FAR)
        for part in self.parts:
            if (reach := reach_of(part, queries)) is None:
                return None
            own_first, own_end = reach.bounds(places)
            first, end = torch.minimum(first, own_first), torch.maximum(end, own_end)
        return Reach(first=first, end=end)


class Chunks(Rule):
    def __init__(self, factory: Function, chunk_size: int, left_padding: Tensor) -> None:
        super().__init__(factory(chunk_size, left_padding))
        self.size, self.padding = chunk_size, left_padding

    def reach(self, queries: Queries) -> Reach | None:
        origins = self.padding[:, None]
        if queries.origins is not None:
            origins = torch.maximum(origins, queries.origins)
        first = origins + (queries.places() - origins) // self.size * self.size
        return Reach(first=first, end=first + self.size)


class Blocks(Rule):
    """Tokens with one number, unless that is negative, see each other."""

    def __init__(self, factory: Function, block_sequence_ids: Tensor) -> None:
        super().__init__(factory(block_sequence_ids))
        self.numbers = block_sequence_ids

    def reach(self, queries: Queries) -> Reach | None:
        if torch.compiler.is_compiling():
            return None  # only the values tell whether a block is in one piece
        places = queries.places()
        numbers = self.numbers.to(places.device).expand(len(places), -1)
        real = torch.ones_like(numbers, dtype=torch.bool)
        if queries.real is not None:
            real = F.pad(queries.real, (0, numbers.shape[1] - queries.real.shape[1]))
        numbers = torch.where(real, numbers, -1)
        ordered, order = numbers.sort(dim=1, stable=True)
        own = numbers.gather(1, places)
        low, high = torch.searchsorted(ordered, own), torch.searchsorted(ordered, own, right=True)
        first, end = order.gather(1, low), order.gather(1, high - 1) + 1
        real_before = F.pad(real.cumsum(1), (1, 0))
        if ((own >= 0) & (real_before.gather(1, end) - real_before.gather(1, first) != high - low)).any():
            return None
        return Reach(first=torch.where(own < 0, FAR, first), end=torch.where(own < 0, -FAR, end))


class Sequences(Rule):
    def __init__(self, factory: Function, packed_sequence_mask: Tensor) -> None:
        super().__init__(factory(packed_sequence_mask))
        self.numbers = packed_sequence_mask

    def reach(self, queries: Queries) -> Reach | None:
        call = packing.thread.call
        if call is None or call.skip_numbers is not self.numbers:
            return None  # a model's own numbers may fall
        first, end = runs(self.numbers)
        return Reach(first=first, end=end)


class OnPositions(Rule):
    """A rule on positions instead of places. transformers confines it to sequences, in which both rise alike."""

    def __init__(self, factory: Function, mask_function: Function, position_ids: Tensor) -> None:
        super().__init__(factory(mask_function, position_ids))
        self.rule, self.positions = mask_function, position_ids

    def reach(self, queries: Queries) -> Reach | None:
        reach = reach_of(self.rule, Queries(lambda: self.positions, None, None))
        if reach is None or reach.first is None or reach.end is None:
            return reach
        shift = queries.places() - self.positions
        return Reach(reach.left, reach.right, reach.first + shift, reach.end + shift)


def is_windowed(rule: Function) -> bool:
    """Whether a rule holds no tensor, and so is the same for one rank's tokens as for all."""
    return all(map(is_windowed, rule.parts)) if isinstance(rule, Intersection) else isinstance(rule, Window)


def _backward_window(factory: Function, sliding_window: int) -> Rule:
    return Window(factory(sliding_window), sliding_window - 1, FAR)


def _two_sided_window(factory: Function, sliding_window: int) -> Rule:
    return Window(factory(sliding_window), sliding_window, sliding_window)


WINDOWS = {"causal_mask_function": (FAR, 0), "bidirectional_mask_function": (FAR, FAR)}
FACTORIES: dict[str, Function] = {
    "and_masks": Intersection,
    "or_masks": Union,
    "sliding_window_overlay": _backward_window,
    "sliding_window_bidirectional_overlay": _two_sided_window,
    "chunked_overlay": Chunks,
    "blockwise_overlay": Blocks,
    "packed_sequence_mask_function": Sequences,
    "remap_positions_for_packed_sequence": OnPositions,
}
