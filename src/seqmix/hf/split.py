"""One call of a model whose tokens are split across ranks.

Each rank gathers all ranks' positions, and so knows where the sequences of the whole begin. Attention gets a mask of
the whole. A recurrence runs as one dense row, whose state decays to zero at each of those beginnings.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqmix import distributed
from seqmix.distributed.collectives import gather
from seqmix.distributed.shards import Shards
from seqmix.hf import positions as stated
from seqmix.runtime import checks

IS_SPLIT = "_seqmix_is_split"  # marks the attention layers that must not run on one rank's tokens alone
_IGNORED = -100  # a label that has no loss
_REFUSED = "past_key_values", "cache", "cache_params", "cu_seq_lens_q", "seq_idx", "encoder_hidden_states"


class Ranks:
    """A process group that copies of a model share."""

    def __init__(self, group: Any) -> None:
        self.group = group

    def __deepcopy__(self, memo: Any) -> "Ranks":
        return self


class Split:
    """`numbers` has the sequence of each token [batch, time] in the whole, and `real` which are not padding.

    `served` notes the operators that have run through `run`, so that a layer can be shown to have used it.
    """

    def __init__(self, shards: Shards, numbers: Tensor, real: Tensor | None, is_packed: bool) -> None:
        self.shards, self.numbers, self.real, self.is_packed = shards, numbers, real, is_packed
        self.served: list[str] | None = None

    def noting(self) -> "Split":
        fresh = Split(self.shards, self.numbers, self.real, self.is_packed)
        fresh.served = []
        return fresh

    def own(self, x: Tensor) -> Tensor:
        """This rank's tokens of x [batch, time in the whole]."""
        return x.narrow(1, self.shards.first_token, self.shards.lengths[self.shards.rank])

    def run(self, operator: str, /, *args: Any, **options: Any) -> Any:
        if self.served is not None:
            self.served.append(operator)
        return getattr(distributed, operator)(*args, **options, shard_lengths=self.shards)


@torch.compiler.disable  # the shards' lengths, and the checks, are read on the host
def begin(ranks: Ranks, given: dict[str, Any], shifts_labels: bool) -> tuple[Split, dict[str, Any]]:
    """The call's split, and the arguments that change. `shifts_labels` says whether its loss takes `shift_labels`."""
    tokens: Any = given.get("input_ids") if given.get("inputs_embeds") is None else given["inputs_embeds"]
    checks.check_tensor("input_ids", tokens)
    (batch, length), positions, mask = tokens.shape[:2], given.get("position_ids"), given.get("attention_mask")
    labels = given.get("labels") if given.get("shift_labels") is None else None
    for name in (*_REFUSED, *["use_cache"] * bool(given.get("use_cache"))):
        if given.get(name) is not None:
            raise ValueError(
                f"{name} must be left out when tokens are split across ranks, got {type(given[name]).__name__}"
            )
    if not isinstance(positions, Tensor) or positions.dim() not in (2, 3) or positions.shape[-1] != length:
        got = list(positions.shape) if isinstance(positions, Tensor) else positions
        raise ValueError(
            f"position_ids must give each of this rank's {length} tokens its position in its sequence, got {got}"
        )
    if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (batch, length)):
        raise ValueError(f"attention_mask must have shape [batch, this rank's tokens] = {[batch, length]}, got another")
    if labels is not None and not shifts_labels:
        raise ValueError("labels must be left out, as this model's loss cannot take them across ranks, got some")
    axes = positions[None] if positions.dim() == 2 else positions[:1] if len(positions) == 4 else positions
    ones = torch.ones(batch, length, dtype=torch.long, device=tokens.device)
    columns = [ones if mask is None else mask != 0, ones if labels is None else labels, *axes]
    table = torch.stack([x.to(ones).expand(batch, length) for x in columns], 2)
    shards = Shards({"input_ids": table}, 1, f"model {labels is None}", ranks.group, None, None)
    if 0 in shards.lengths:
        raise ValueError(f"input_ids must have a token on every rank, got {shards.lengths}")
    parts = gather(F.pad(table, (0, 0, 0, max(shards.lengths) - length)), shards.ranks, shards.group)
    whole = torch.cat([part[:, :n] for part, n in zip(parts, shards.lengths)], 1)
    split = _split_of(shards, whole[..., 2:].movedim(2, 0), None if whole[..., 0].all() else whole[..., 0].bool())
    changes: dict[str, Any] = {"use_cache": False}
    if labels is not None:
        following = F.pad(whole[:, 1:, 1], (0, 1), value=_IGNORED)
        changes["shift_labels"] = split.own(following).contiguous()
        if given.get("num_items_in_batch") is None:
            changes["num_items_in_batch"] = (following != _IGNORED).sum()
    return split, changes


def _split_of(shards: Shards, axes: Tensor, real: Tensor | None) -> Split:
    starts = stated.restarts(axes[0], real, 0, real is not None) & (axes == axes[0]).all(0)
    if real is not None:  # padding before a sequence is one of its own, and padding behind it reaches nothing
        follows_padding = F.pad(real[:, 1:] & ~real[:, :-1], (1, 0))
        if (follows_padding & ~starts & (real.cumsum(1) > 1)).any():
            raise ValueError("attention_mask must have no padding within a sequence when tokens are split, got some")
        starts |= follows_padding
    return Split(shards, starts.cumsum(1, dtype=torch.int32), real, bool(starts.any()))
