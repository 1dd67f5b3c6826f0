"""vLLM's metadata of a batch as the arguments of seqmix's steps. Nothing here reads a tensor on the host."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

NULL_BLOCK = 0  # with which vLLM pads


@dataclass
class Part:
    """The tokens of a batch that one call of a step takes."""

    rows: slice | Tensor
    places: dict[str, Any]  # `slots` is a table where there are drafts

    def of(self, x: Tensor) -> Tensor:
        """Its rows of `x` [tokens, ...], as a packed batch or as one of single tokens."""
        return x[self.rows].unsqueeze(0 if "cu_seqlens" in self.places else 1)

    @property
    def has_drafts(self) -> bool:
        return "accepted" in self.places

    def in_one_slot(self) -> "Part":
        """For a pool whose slots keep their drafts themselves."""
        return Part(self.rows, self.places | {"slots": self.places["slots"][:, 0]}) if self.has_drafts else self


def _decodes(count: int, slots: Tensor) -> Part:
    return Part(slice(0, count), {"slots": slots[:count].contiguous()})


def _drafts(rows: slice | Tensor, cu_seqlens: Tensor, table: Tensor, accepted: Tensor) -> Part:
    count = min(len(table), len(cu_seqlens) - 1)
    return Part(rows, {"cu_seqlens": cu_seqlens[: count + 1], "slots": table[:count], "accepted": accepted[:count]})


def _prefills(rows: slice | Tensor, cu_seqlens: Tensor, slots: Tensor, resumes: Tensor, checkpoint: Any) -> Part:
    places = {"cu_seqlens": cu_seqlens, "slots": slots, "initial_slots": resumes}
    if checkpoint is not None:  # whose rows may start with those of the decodes
        places["snapshot_counts"] = checkpoint.checkpoint_offsets[-len(slots) :, None]
        places["snapshot_slots"] = checkpoint.state_indices[-len(slots) :, None]
    return Part(rows, places)


def delta_parts(m: Any) -> list[Part]:
    """From a `GDNAttentionMetadata`. Decodes come first, but drafts may lie anywhere among the prefills."""
    parts: list[Part] = []
    prefilled: Any = slice(m.num_decode_tokens, m.num_decode_tokens + m.num_prefill_tokens)
    if m.spec_sequence_masks is not None:
        drafted, prefilled = (
            (m.spec_token_indx, m.non_spec_token_indx) if m.num_prefills else (slice(0, m.num_actual_tokens), None)
        )
        parts.append(_drafts(drafted, m.spec_query_start_loc, m.spec_state_indices_tensor, m.num_accepted_tokens))
    elif m.num_decodes:
        slots = m.non_spec_state_indices_tensor
        parts.append(_decodes(m.num_decode_tokens if m.num_prefills else min(m.num_actual_tokens, len(slots)), slots))
    if m.num_prefills:
        places = m.prefill_query_start_loc, m.prefill_state_indices, m.prefill_has_initial_state
        parts.append(_prefills(prefilled, *places, getattr(m, "checkpoint", None)))
    return parts


def mamba_parts(m: Any) -> list[Part]:
    """From a `Mamba2AttentionMetadata`. Decodes and drafts come first."""
    parts, first, table = [], m.num_decode_tokens, m.state_indices_tensor_d
    if m.num_decodes and m.num_accepted_tokens is not None and m.query_start_loc_d is not None:
        parts.append(_drafts(slice(0, first), m.query_start_loc_d, table, m.num_accepted_tokens))
    elif m.num_decodes:
        parts.append(_decodes(min(first, len(table)), table[:, 0]))
    if m.num_prefills:
        places = m.query_start_loc_p, m.state_indices_tensor_p, m.has_initial_states_p
        parts.append(
            _prefills(slice(first, first + m.num_prefill_tokens), *places, getattr(m, "checkpoint_meta", None))
        )
    return parts


def padding_parts(lengths: list[int], first: int, drafts: int, snapshots: bool, device: torch.device) -> list[Part]:
    """The kinds of part that sequences of these lengths can make from the row `first` on, all on the null block."""
    count, rows = len(lengths), slice(first, first + sum(lengths))
    cu_seqlens = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)
    table = cu_seqlens.new_full((count, 1 + drafts), NULL_BLOCK)
    slots = table[:, 0].contiguous()
    places = {"cu_seqlens": cu_seqlens, "slots": slots, "initial_slots": slots.bool()}
    parts = [Part(rows, places)]
    if snapshots:
        parts.append(Part(rows, places | dict.fromkeys(("snapshot_counts", "snapshot_slots"), slots[:, None])))
    if drafts:
        scattered = torch.arange(rows.start, rows.stop, device=device)
        parts += [Part(scattered, part.places) for part in parts]
        if max(lengths) <= 1 + drafts:
            parts += [_drafts(own, cu_seqlens, table, slots + 1) for own in (rows, scattered)]
    return [*parts, _decodes(count, slots)] if max(lengths) == 1 else parts
