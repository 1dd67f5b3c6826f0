"""The ways in which FlashAttention's versions lay out a batch, as one call of seqmix."""

from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.ops.attention.masks import Window
from seqmix.runtime import checks, sequences


def refuse(**arguments: Any) -> None:
    """Arguments for features that seqmix lacks."""
    for name, x in arguments.items():
        if x is not None:
            raise ValueError(f"{name} must be None, as seqmix does not have that feature, got {type(x).__name__}")


def needs_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in tensors)


def key_lengths(cu_seqlens_k: Tensor, device: torch.device) -> Tensor:
    """Invalid boundaries that a GPU cannot refuse give lengths of which a step makes NaN."""
    checks.check_cu_seqlens("cu_seqlens_k", cu_seqlens_k, device, 1)
    bounds = sequences.checked("cu_seqlens_k", cu_seqlens_k, 2**31 - 1)
    return bounds.diff().masked_fill(bounds[0] == sequences.INVALID, -1)


def with_latent(q: Tensor, k: Tensor, v: Tensor, qv: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`qv` adds `qv . v` to the scores. So the keys are [v, k], which is a view where those lie side by side."""
    checks.check_float("qv", qv, q.device)
    checks.check_shape("qv", qv, "[..., heads, DV]", (*q.shape[:-1], v.shape[-1]))
    checks.check_shape("v", v, "like k", (*k.shape[:-1], v.shape[-1]))
    if not torch.compiler.is_compiling() and not needs_gradient(k, v) and _lie_side_by_side(v, k):
        rows = v.as_strided((*v.shape[:-1], v.shape[-1] + k.shape[-1]), v.stride())
    else:
        rows = torch.cat([v, k], -1)
    return torch.cat([qv, q], -1), rows, rows[..., : v.shape[-1]]


def _lie_side_by_side(first: Tensor, second: Tensor) -> bool:
    alike = first.stride() == second.stride() and first.stride(-1) == 1 and first.dtype == second.dtype
    one_storage = first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
    return alike and one_storage and bool(second.storage_offset() == first.storage_offset() + first.shape[-1])


def attend(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], *, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    pages: Tensor | None = None, chunk: int = 0,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """The output and the log-sum-exp. `options` are those of `seqmix.attention`.

    A side with boundaries is [total, heads, dim]. `seqused` counts the first tokens of each sequence that are real.
    With `chunk`, a query sees only the keys in its own run of so many positions.
    """
    packed_keys = cu_seqlens_k is not None and pages is None
    for name, x, is_packed in (("q", q, cu_seqlens_q is not None), ("k", k, packed_keys), ("v", v, packed_keys)):
        checks.check_tensor(name, x)
        if x.dim() != 4 - is_packed:
            raise ValueError(
                f"{name} must have shape [{'total' if is_packed else 'batch, time'}, heads, dim], got {list(x.shape)}"
            )
    shape, q = q.shape, q if cu_seqlens_q is None else q[None]
    if pages is not None:
        refuse(seqused_q=seqused_q, attention_chunk=chunk or None)
        out, lse = _on_pages(q, k, v, options, cu_seqlens_q, cu_seqlens_k, seqused_k, pages)
    elif seqused_q is None and seqused_k is None and not chunk and (cu_seqlens_q is None) == (cu_seqlens_k is None):
        k, v = (x[None] if packed_keys else x for x in (k, v))
        out, lse = seqmix.attention(
            q, k, v, **options, cu_seqlens=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, return_lse=True
        )
    else:
        queries, keys = (
            _Side("q", q, cu_seqlens_q, seqused_q),
            _Side("k", k[None] if packed_keys else k, cu_seqlens_k, seqused_k),
        )
        out, lse = _in_ranges(q, k.flatten(0, -3)[None], v.flatten(0, -3)[None], options, queries, keys, chunk)
    return out.view(*shape[:-1], -1), lse if cu_seqlens_q is None else lse.squeeze(0)


def _on_pages(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None,
    lengths: Tensor | None, pages: Tensor,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if needs_gradient(q, k, v, options.get("sinks")):
        raise ValueError("page_table cannot go with gradients, got inputs that require them")
    if lengths is None and cu_seqlens_k is not None:
        lengths = key_lengths(cu_seqlens_k, q.device)
    elif lengths is None:
        lengths = torch.full((len(pages),), pages.shape[1] * k.shape[1], device=q.device)
    options = {name: x for name, x in options.items() if name != "deterministic"}
    return seqmix.attention_step(
        q, k_cache=k, v_cache=v, lengths=lengths, pages=pages, cu_seqlens=cu_seqlens_q, **options, return_lse=True
    )


class _Side:
    """The queries or keys [batch, time, ...], with their rows laid end to end."""

    def __init__(self, name: str, x: Tensor, cu_seqlens: Tensor | None, used: Tensor | None) -> None:
        self.total = x.shape[0] * x.shape[1]
        if cu_seqlens is None:
            self.bounds = torch.arange(len(x) + 1, device=x.device) * x.shape[1]
        else:
            checks.check_cu_seqlens(f"cu_seqlens_{name}", cu_seqlens, x.device, 1)
            self.bounds = sequences.checked(f"cu_seqlens_{name}", cu_seqlens, self.total)
        room = self.bounds.diff()
        checks.check_integers(f"seqused_{name}", used, x.device, "[sequences]", room.shape)
        self.lengths = room if used is None else used.long()
        fits = (self.lengths >= 0) & (self.lengths <= room)
        if x.is_cpu and not torch.compiler.is_compiling() and not fits.all():
            raise ValueError(
                f"seqused_{name} must be from 0 to each sequence's {room.tolist()}, got {self.lengths.tolist()}"
            )
        self.valid = fits.all() & (self.bounds[0] != sequences.INVALID)


def _in_ranges(
    q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], queries: _Side, keys: _Side, chunk: int
) -> tuple[Tensor, Tensor]:
    """All sequences in one row, with a range of keys for each query."""
    refuse(alibi_slopes=options.get("alibi_slopes"))
    checks.check_shape("cu_seqlens_k", keys.bounds, "[sequences + 1]", queries.bounds.shape)
    window, own = Window.checked(options["window"], options["causal"]), sequences.owners(queries.bounds, queries.total)
    number, count, length = (
        torch.arange(queries.total, device=q.device) - queries.bounds[own],
        queries.lengths[own],
        keys.lengths[own],
    )
    place = number + length - count
    first, end = (place - window.left).clamp(min=0), torch.minimum(place + window.right + 1, length)
    if chunk:
        first, end = torch.maximum(first, place // chunk * chunk), torch.minimum(end, (place // chunk + 1) * chunk)
    is_real = (number >= 0) & (number < count)
    ranges = (torch.stack([first, end], 1) + keys.bounds[own, None]) * is_real[:, None]
    unmasked = {name: x for name, x in options.items() if name not in ("window", "causal")}
    row = q.flatten(0, 1).where(is_real[:, None, None], 0)[None]
    out, lse = seqmix.attention(row, k, v, **unmasked, key_ranges=ranges[None], return_lse=True)
    return out.where(queries.valid & keys.valid, torch.nan), lse[0].unflatten(1, q.shape[:2]).transpose(0, 1)
