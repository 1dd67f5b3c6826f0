"""The mask that a switched model hands to its layers: linear in size for seqmix, and stock's for any other reader."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix.hf import origins, packing, rules
from seqmix.hf.deferred import Deferred, as_stock
from seqmix.hf.rules import FAR, Reach
from seqmix.hf.split import Split
from seqmix.runtime import private

MOST_STEPPED = 8  # queries that go to `attention_step`
WEIGHTS_WANTED = "the attention weights were asked for"


class Mask(Deferred):
    """`arguments` are those of the mask interface `stock`. `refusal` says why seqmix cannot serve it, if it cannot."""

    ndim = 4
    split: Split | None = None  # if its options are those of the whole, of which a rank has some tokens

    def __init__(self, stock: Callable[..., Any], arguments: dict[str, Any], wants_weights: bool) -> None:
        self.stock, self.arguments, self.device = stock, arguments, arguments["device"]
        self.shape = torch.Size([arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]])
        self.tensor: Any = None
        self.sequences = self._sequences()
        firsts = None if self.sequences is None else self.sequences.first
        reach = rules.reach_of(arguments["mask_function"], rules.Queries(self._places, firsts, self._real()))
        self.reach = reach if reach is None or self.sequences is None else reach.within(self.sequences)
        self.refusal = "seqmix does not know its mask" if reach is None else WEIGHTS_WANTED if wants_weights else None
        self.key_mask = self._key_mask()
        # All layers share the work of turning a reach into arguments.
        self.step = self._step_options() if self.refusal is None and not torch.is_grad_enabled() else None
        self.options = self.attention_options() if self.refusal is None and self.step is None else None

    def _places(self) -> Tensor:
        places = torch.arange(self.shape[2], device=self.device) + self.arguments["q_offset"]
        return places.expand(self.shape[0], -1)

    def _real(self) -> Tensor | None:
        return self.arguments["attention_mask"]

    def _sequences(self) -> Reach | None:
        call = packing.thread.call
        if call is None or call.packing is None or call.packing.numbers.shape != (self.shape[0], self.shape[2]):
            return None
        call.packing.in_mask = True
        first, end = rules.runs(call.packing.numbers.to(self.device))
        offset = self.arguments["q_offset"]
        return Reach(first=torch.where(first == 0, 0, first + offset), end=end + offset)  # the first goes on a cache

    def _key_mask(self) -> Tensor | None:
        real, first, keys = self._real(), self.arguments["kv_offset"], self.shape[3]
        if real is None:
            return None
        if real.shape[1] < first + keys:
            real = F.pad(real, (0, first + keys - real.shape[1]))
        return real[: self.shape[0], first : first + keys].expand(self.shape[0], keys)

    def _lead(self) -> Any:
        """The first query's place among the keys. A static cache keeps it on the device."""
        return self.arguments["q_offset"] - self.arguments["kv_offset"]

    def _is_aligned(self, reach: Reach) -> bool:
        """Whether the window is the same if the last query is taken to stand at the last key."""
        lead = self._lead()
        unlimited = reach.left == FAR and reach.right == FAR
        return unlimited or (not isinstance(lead, Tensor) and lead == self.shape[3] - self.shape[2])

    def ranges(self, reach: Reach) -> Tensor:
        return (torch.stack(reach.bounds(self._places()), -1) - self.arguments["kv_offset"]).clamp(0, self.shape[3])

    def attention_options(self) -> dict[str, Any]:
        """For `seqmix.attention`."""
        reach = self.reach
        assert reach is not None
        aligned = self._is_aligned(reach)
        ranges = None if aligned and reach.first is None else self.ranges(reach)
        return {"key_mask": self.key_mask, "key_ranges": ranges} | (_window(reach) if aligned else {})

    def _step_options(self) -> dict[str, Any] | None:
        """For `seqmix.attention_step`, if that can serve."""
        (batch, _, queries, keys), reach = self.shape, self.reach
        if reach is None or queries > MOST_STEPPED or keys == 0:
            return None
        if reach.first is None and (self._is_aligned(reach) or reach.right == 0):
            end = keys if self._is_aligned(reach) else self._lead() + queries
            if isinstance(end, Tensor):
                return {"key_mask": self.key_mask, "lengths": end.expand(batch)} | _window(reach)
            if end <= keys:
                lengths = torch.full((batch,), end, device=self.device)
                return {"key_mask": self.key_mask, "lengths": lengths} | _window(reach)
        if queries > 1:
            return None
        first, end = self.ranges(reach)[:, 0].unbind(-1)
        return {"key_mask": self.key_mask, "lengths": end, "starts": torch.minimum(first, end), "causal": False}

    def dense(self) -> Any:
        """The mask that the model's own attention takes, which also keeps packed sequences apart."""
        if self.tensor is not None:
            return self.tensor
        arguments = self.arguments | {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        if self.sequences is not None:
            unknown = arguments["mask_function"] if self.reach is None else None
            first, end = (self.sequences if self.reach is None else self.reach).bounds(self._places())
            arguments["mask_function"] = partial(_sees, first, end, arguments["q_offset"], unknown)
        tensor = self.stock(**arguments)
        if not torch.compiler.is_compiling():  # where a checkpointed layer may change nothing outside itself
            self.tensor = tensor
        return tensor

    def to(self, *args: Any, **kwargs: Any) -> Any:
        """A move to another device keeps the mask small: accelerate makes one before every layer."""
        if len(args) != 1 or isinstance(args[0], (torch.dtype, Tensor)) or "dtype" in kwargs or self.refusal:
            return self.dense().to(*args, **kwargs)
        moved = copy.copy(self)
        moved.step, moved.options = private.tree_map_only(Tensor, lambda x: x.to(args[0]), (self.step, self.options))
        return moved

    @property
    def dtype(self) -> torch.dtype:
        is_additive = getattr(self.stock, "__name__", "") == "eager_mask"
        return self.arguments["dtype"] if is_additive else self.dense().dtype

    def dim(self) -> int:
        return self.ndim

    def contiguous(self) -> "Mask":
        return self


def stock_keywords(keywords: dict[str, Any]) -> dict[str, Any]:
    """As code that knows nothing of the switch expects them."""
    return {name: as_stock(x) for name, x in keywords.items() if name not in (packing.KEYWORD, packing.REAL)}


def _window(reach: Reach) -> dict[str, Any]:
    sides = None if reach.left == FAR else reach.left, None if reach.right == FAR else reach.right
    return {"causal": reach.right == 0, "window": sides}


def _sees(first: Tensor, end: Tensor, offset: Any, also: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
    inside = (key >= first[batch, query - offset]) & (key < end[batch, query - offset])
    return inside if also is None else inside & also(batch, head, query, key)


class _SplitMask(Mask):
    """Its options are those of the whole, and its shape is this rank's."""

    def __init__(self, stock: Callable[..., Any], arguments: dict[str, Any], split: Split, wants_weights: bool) -> None:
        self.split, total = split, split.numbers.shape[1]
        whole = {"q_length": total, "kv_length": total, "attention_mask": split.real}
        super().__init__(stock, arguments | whole, wants_weights)
        self.shape = torch.Size([arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"]])

    def _sequences(self) -> Reach | None:
        assert self.split is not None
        return Reach(FAR, FAR, *rules.runs(self.split.numbers.to(self.device))) if self.split.is_packed else None

    def _step_options(self) -> None:
        return None

    def dense(self) -> Any:
        raise RuntimeError("the model reads its attention mask itself, and so cannot be split across ranks")


def _of_the_whole(stock: Callable[..., Any], arguments: dict[str, Any], call: Any) -> Mask:
    if not call.attends or not rules.is_windowed(arguments["mask_function"]):
        raise RuntimeError("the model cannot be split across ranks with this call's mask or attention function")
    call.packing.in_mask = True
    return _SplitMask(stock, arguments, call.packing.split, call.wants_weights)


def _make(stock: Callable[..., Any], implementation: str, **arguments: Any) -> Any:
    real, rule, call = arguments["attention_mask"], arguments["mask_function"], packing.thread.call
    if call is not None and call.packing is not None and call.packing.split is not None:
        return _of_the_whole(stock, arguments, call)
    unusual = (real is not None and real.ndim != 2) or isinstance(arguments["kv_offset"], Tensor)
    if unusual or (call is not None and not call.attends):
        return stock(**arguments)
    if isinstance(arguments["q_offset"], Tensor):
        arguments["q_offset"] = arguments["q_offset"].clone()  # the cache advances it in place
    wants_weights = call is not None and call.wants_weights and implementation == "eager"
    mask = Mask(stock, arguments, wants_weights)
    sees_all = isinstance(rule, rules.Window) and rule.left == FAR and rule.right == FAR
    unmasked = sees_all and real is None and mask.sequences is None and not wants_weights
    return None if unmasked and arguments.get("allow_is_bidirectional_skip") else mask


class Registry:
    """Stands in for transformers' table of mask interfaces."""

    def __init__(self, stock: Any) -> None:
        self.stock, self._global_mapping = stock, stock._global_mapping

    def __getitem__(self, implementation: str) -> Callable[..., Any]:
        stock = self.stock[implementation]
        return partial(_make, stock, implementation) if origins.uses_stock_attention(implementation) else stock


def preprocess(
    stock: Callable[..., Any], config: Any, inputs_embeds: Any, attention_mask: Any, *args: Any, **kwargs: Any
) -> Any:
    """`generate` builds masks and passes them in again. Those that are ready come back at once, as tensors do."""
    if isinstance(attention_mask, Mask):
        return True, attention_mask, None, None, None, None, None
    return stock(config, inputs_embeds, attention_mask, *args, **kwargs)


def recurrent_mask(
    stock: Any, config: Any, inputs_embeds: Tensor, attention_mask: Any, *args: Any, **kwargs: Any
) -> Any:
    """The factors by which a recurrent layer clears its padding, with no wait to learn whether all are 1."""
    if attention_mask is None or attention_mask.ndim != 2:
        return None
    call = packing.thread.call
    if inputs_embeds.shape[1] == 1 and (call is None or call.real is None):  # a decoding step with no padding
        return None
    return attention_mask[:, -inputs_embeds.shape[1] :].clamp(max=1).to(attention_mask.dtype)  # it may number samples
