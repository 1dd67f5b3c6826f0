"""What fla's recurrences have in common: hints, the layout of states, and the ways to get them back."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

import seqmix
from seqmix.compat.fla import ranks
from seqmix.runtime import checks, sequences
from seqmix.runtime.precision import wide

_HINTS = (
    "cu_seqlens_cpu",
    "chunk_indices",
    "chunk_size",
    "safe_gate",
    "disable_recompute",
    "max_seqlen",
    "max_num_seqs",
    "use_graph",
)
# Features that seqmix lacks, or lacks in some functions, which callers often pass switched off.
_ONLY_OFF = ("head_first", "return_intermediate_states", "cp_context")
_USUAL_CHUNK = 64


def check_hints(hints: dict[str, Any]) -> None:
    for name, value in hints.items():
        if name not in _HINTS and not (name in _ONLY_OFF and (value is None or value is False)):
            raise TypeError(f"{name} is not supported, got {name}={value!r}; the extra keywords allowed are {_HINTS}")


def check_gate(g: Tensor | None, rank: int, meaning: str, name: str = "g") -> None:
    if isinstance(g, Tensor) and g.dim() != rank:
        raise ValueError(f"{name} must have shape {meaning}, got {list(g.shape)}")


class Call(NamedTuple):
    initial_state: Tensor | None  # in seqmix's layout
    return_state: bool
    v_first: bool
    context: Any  # of context parallelism
    chunk: int  # if not 0, also return the state that enters each run of so many tokens

    @classmethod
    def of(
        cls, initial_state: Tensor | None, return_state: bool, v_first: bool, hints: dict[str, Any],
        context: Any = None, intermediates: bool = False,
    ) -> "Call":  # fmt: skip
        if "transpose_state_layout" in hints and v_first:
            raise ValueError("transpose_state_layout is the older name of state_v_first, got both")
        v_first = hints.pop("transpose_state_layout", v_first)
        check_hints(hints)
        if context is not None and (initial_state is not None or return_state or intermediates):
            raise ValueError("cp_context cannot go with initial, final or intermediate states, got one of those")
        if intermediates and torch.is_grad_enabled():
            raise ValueError("return_intermediate_states needs gradients to be disabled, got them enabled")
        state = initial_state.mT if v_first and initial_state is not None else initial_state
        return cls(
            state, return_state, v_first, context, (hints.get("chunk_size") or _USUAL_CHUNK) if intermediates else 0
        )

    def run(self, operator: str, *tensors: Any, **options: Any) -> Any:
        """`tensors` start with q, k and v."""
        dtypes = [x.dtype for x in tensors[:3] if isinstance(x, Tensor) and x.is_floating_point()]
        if len(dtypes) == 3 and len(set(dtypes)) > 1 and not torch.is_autocast_enabled(tensors[0].device.type):
            widest = torch.promote_types(torch.promote_types(*dtypes[:2]), dtypes[2])
            out, *rest = self.run(operator, *(x.to(widest) for x in tensors[:3]), *tensors[3:], **options)
            return out.to(dtypes[2]), *rest
        if operator == "delta_rule" and isinstance(tensors[3], Tensor) and tensors[3].dim() == 4:
            return self._with_beta_per_channel(*tensors, **options)
        if self.context is not None:
            return getattr(seqmix.distributed, operator)(*tensors, **options | ranks.layout(self.context)), None
        if self.chunk:
            return self._with_intermediates(operator, tensors, options)
        q, state = tensors[0], self.initial_state
        decoding = options["cu_seqlens"] is None and not torch.is_grad_enabled()
        if state is not None and decoding and q.dim() == 4 and q.shape[1] == 1 and len(state) == len(q):
            state = state.to(wide(q), copy=True)
            return getattr(seqmix, f"{operator}_step")(*tensors, state=state, **options), self._final(state)
        results = getattr(seqmix, operator)(*tensors, initial_state=state, return_state=self.return_state, **options)
        return (results[0], self._final(results[1])) if self.return_state else (results, None)

    def _with_beta_per_channel(
        self, q: Tensor, k: Tensor, v: Tensor, beta: Tensor, g: Tensor | None = None, **options: Any
    ) -> Any:
        """The columns of a state do not mix, so each value channel is taken as a head of its own."""
        checks.check_shape("beta", beta, "[batch, time, value heads] or like v", v.shape)
        if self.chunk:
            raise ValueError("return_intermediate_states needs one beta for each head, got one for each channel")
        heads, size = v.shape[2:]
        for name in ("A_log", "dt_bias"):
            if options.get(name) is not None:
                options[name] = options[name].view(heads, -1).repeat_interleave(size, 0).flatten()
        state = None if self.initial_state is None else self.initial_state.mT.flatten(1, 2)[..., None]
        gates = None if g is None else g.repeat_interleave(size, 2)
        by_channel = self._replace(initial_state=state, v_first=False)
        out, final = by_channel.run("delta_rule", q, k, v.flatten(2)[..., None], beta.flatten(2), gates, **options)
        return out.view(v.shape), None if final is None else self._final(final[..., 0].unflatten(1, (heads, size)).mT)

    def _final(self, state: Tensor) -> Tensor | None:
        return None if not self.return_state else state.mT.contiguous() if self.v_first else state

    def _with_intermediates(self, operator: str, tensors: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """They are snapshots, in a pool whose first slots are the sequences' own."""
        (q, k, v), bounds = tensors[:3], options["cu_seqlens"]
        (batch, length, heads, value_size), count = v.shape, sequences.count(len(v), bounds)
        lengths = (
            torch.full((batch,), length, device=v.device) if bounds is None else sequences.canonical(bounds).diff()
        )
        chunks = -(-lengths // self.chunk)
        numbers = torch.arange(int(chunks.max()), device=v.device)
        slots = (count + chunks.cumsum(0) - chunks)[:, None] + numbers
        pool = v.new_zeros(count + int(chunks.sum()), heads, q.shape[3], value_size, dtype=wide(v))
        if self.initial_state is not None:
            checks.check_optional("initial_state", self.initial_state, v.device, "[N, HV, K, V]", pool[:count].shape)
            pool[:count] = self.initial_state
            pool[slots[chunks > 0, :1].flatten()] = pool[:count][chunks > 0]
        if len(numbers) > 1:
            taken = slots.where(numbers < chunks[:, None], -1)[:, 1:]
            options |= {"snapshot_counts": (self.chunk * numbers[1:]).expand_as(taken), "snapshot_slots": taken}
        out = getattr(seqmix, f"{operator}_step")(*tensors, state=pool, **options)
        entering = pool[count:].unflatten(0, (batch, -1))
        return (
            out,
            self._final(pool[:count].clone()),
            (entering.mT if self.v_first else entering).to(k.dtype).contiguous(),
        )
