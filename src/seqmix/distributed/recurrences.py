"""The operators that carry a state. Each finds its shard's map, as `relay` describes it, with the operator itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import seqmix
from seqmix.chunked.gates import mamba_dt
from seqmix.chunked.problem import MAX_KEY_SIZE, MAX_VALUE_SIZE
from seqmix.distributed.relay import Relay
from seqmix.distributed.shards import Group, find_shards
from seqmix.ops.conv.api import checked_options
from seqmix.ops.delta import api as delta_api
from seqmix.ops.linear import api as linear_api
from seqmix.ops.scan.api import checked_gates
from seqmix.ops.scan.problem import state_shape
from seqmix.ops.selective import api as selective_api
from seqmix.runtime import checks, sequences


def delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    beta: Tensor,
    log_decay: Tensor | None = None,
    *,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """`seqmix.delta_rule` on this rank's tokens."""
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    delta_api.check_tokens(q, k, v, beta, log_decay)
    tensors = {"q": q, "v": v} | ({} if log_decay is None else {"log_decay": log_decay})
    relay = Relay(find_shards("delta_rule", tensors, 1, options, group, cu_seqlens, shard_lengths), options)
    (batch, _, heads, value_size), key_size = v.shape, k.shape[3]
    _check_initial(relay, v, (sequences.count(batch, cu_seqlens), heads, key_size, value_size))

    def operator(values: Tensor, **own: Any) -> Any:
        return seqmix.delta_rule(q, k, values, beta, log_decay, **own)

    def state_after(used: bool, bounds: Tensor | None, values: Tensor, state: Tensor | None) -> Tensor:
        own: list[Any] = [x if x is None or used else x[:, :0] for x in (q, k, values, beta, log_decay)]
        mapping: dict[str, Any] = relay.for_map(state, bounds if used else None) | {"recompute": True}
        return seqmix.delta_rule(*own, **mapping)[1]

    def advance(state: Tensor | None, both: Tensor, rank: int) -> Tensor:
        added, factor = both.split([value_size, key_size], -1)
        with torch.autocast(v.device.type, enabled=False):
            return added if state is None else factor @ state + added

    added = state_after(not relay.is_last, relay.leaving, v, relay.opening())
    identity = torch.eye(key_size, dtype=added.dtype, device=v.device).expand(batch, heads, -1, -1)
    zeros = v.new_zeros(()).expand(*v.shape[:3], key_size)
    factor = state_after(bool(relay.earlier) and not relay.is_last, relay.passing, zeros, identity)
    return relay.run(operator, v, torch.cat([added, factor], -1), advance)


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor | None = None,
    *,
    beta: Tensor | None = None,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """`seqmix.linear_attention` on this rank's tokens. Ranks exchange only a state and their whole decay."""
    q, k, v = checks.checked_qkv(q, k, v, MAX_KEY_SIZE, MAX_VALUE_SIZE)
    linear_api.check_tokens(q, k, v, log_decay, beta, *map(options.get, ("A", "dt_bias", "D")))
    per_token = {name: x for name, x in (("log_decay", log_decay), ("beta", beta)) if x is not None and x.dim() > 1}
    shards = find_shards("linear_attention", {"q": q, "v": v} | per_token, 1, options, group, cu_seqlens, shard_lengths)
    relay, (batch, length, heads, value_size) = Relay(shards, options), v.shape
    _check_initial(relay, v, (sequences.count(batch, cu_seqlens), heads, k.shape[3], value_size))

    def operator(values: Tensor, **own: Any) -> Any:
        return seqmix.linear_attention(q, k, values, log_decay, beta=beta, **own)

    def advance(state: Tensor | None, both: Tensor, rank: int) -> Tensor:
        added, factor = both.split([value_size, 1], -1)
        return added if state is None else factor * state + added

    tokens = {"q": q, "k": k, "v": v, **per_token}
    own = {"log_decay": log_decay} | {name: x[:, :0] if relay.is_last else x for name, x in tokens.items()}
    for_map = relay.for_map(relay.opening(), None if relay.is_last else relay.leaving)
    mapping: dict[str, Any] = for_map | own | {"recompute": True}
    added = seqmix.linear_attention(**mapping)[1]
    logs = log_decay
    if (A := options.get("A")) is not None and beta is not None:
        logs = A * mamba_dt(beta.to(added.dtype), *map(options.get, ("dt_bias", "dt_softplus", "dt_limit")))
    logs = added.new_zeros(heads) if logs is None else logs.to(added.dtype)
    logs = logs if logs.dim() == 4 else logs.expand(batch, length, heads)[..., None]
    if relay.passing is not None:  # F counts only where one sequence spans the shard, and must hold no other's NaN
        logs = torch.where(relay.passing[1] > relay.passing[0], logs, 0)
    factor = logs.sum(1).exp()[..., None].expand(*added.shape[:3], 1)
    return relay.run(operator, v, torch.cat([added, factor], -1), advance)


def scan(
    gates: Tensor,
    inputs: Tensor,
    *,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    dim: int = 1,
    **options: Any,
) -> Any:
    """`seqmix.scan` on this rank's tokens."""
    gates, dim = checked_gates(gates, inputs, dim)
    shards = find_shards("scan", {"inputs": inputs, "gates": gates}, dim, options, group, cu_seqlens, shard_lengths)
    relay = Relay(shards, options, bool(options.get("reverse")))
    _check_initial(relay, inputs, state_shape(inputs, dim, cu_seqlens))

    def operator(values: Tensor, **own: Any) -> Any:
        return seqmix.scan(gates, values, dim=dim, **own)

    def state_after(used: bool, bounds: Tensor | None, values: Tensor, state: Tensor | None) -> Tensor:
        own = [x if used else x.narrow(dim, 0, 0) for x in (gates, values)]
        return seqmix.scan(*own, dim=dim, **relay.for_map(state, bounds if used else None))[1]

    added = state_after(not relay.is_last, relay.leaving, inputs, relay.opening())
    zeros = inputs.new_zeros(()).expand(inputs.shape)
    factor = state_after(bool(relay.earlier) and not relay.is_last, relay.passing, zeros, torch.ones_like(added))
    return relay.run(operator, inputs, torch.stack([added, factor]), _advance_elementwise)


def _advance_elementwise(state: Tensor | None, both: Tensor, rank: int) -> Tensor:
    added, factor = both
    if state is None:
        return added
    return torch.where(factor.isinf() & (state == 0), 0, factor) * state + added  # growing gates may overflow


def selective_scan(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor | None = None,
    z: Tensor | None = None,
    *,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """`seqmix.selective_scan` on this rank's tokens."""
    selective_api.checked_tokens(x, dt, A, B, C, D, z, options.get("dt_bias"))
    shards = find_shards("selective_scan", {"x": x, "B": B}, 1, options, group, cu_seqlens, shard_lengths)
    numbers = None if options.get("seq_idx") is None else shards.numbers(options["seq_idx"], x, 1)
    relay = Relay(shards, options if numbers is None else options | {"seq_idx": numbers[:, 1:]})
    _check_initial(relay, x, (sequences.count(len(x), cu_seqlens), *A.shape))

    def operator(values: Tensor, *, initial_state: Tensor | None, **own: Any) -> Any:
        if numbers is not None and initial_state is not None:  # a sequence may begin with the shard
            initial_state = initial_state.masked_fill((numbers[:, :2].diff() != 0).any(1)[:, None, None], 0)
        return seqmix.selective_scan(values, dt, A, B, C, D, z, initial_state=initial_state, **own)

    mapping = relay.for_map(relay.opening(), None if relay.is_last else relay.leaving)
    tokens = {"x": x, "dt": dt, "B": B, "C": C} | ({} if numbers is None else {"seq_idx": numbers[:, 1:]})
    mapping.update({name: y[:, :0] if relay.is_last else y for name, y in tokens.items()}, A=A, recompute=True)
    added = seqmix.selective_scan(**mapping)[1]
    steps = mamba_dt(dt.to(added.dtype), options.get("dt_bias"), options.get("dt_softplus"), None)
    # F counts only where one sequence spans the shard, and must hold no other's NaN.
    if relay.passing is not None:
        steps = steps.where(relay.passing[1] > relay.passing[0], 0)
    passes = torch.ones(1, dtype=torch.bool, device=x.device) if numbers is None else (numbers.diff() == 0).all(1)
    passes = passes[:, None, None]
    factor = (steps.where(passes, 0).sum(1)[..., None] * A).exp().where(passes, 0).to(added.dtype)
    return relay.run(operator, x, torch.stack([added, factor]), _advance_elementwise)


def causal_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: Group = None,
    cu_seqlens: Tensor | None = None,
    shard_lengths: Sequence[int] | None = None,
    **options: Any,
) -> Any:
    """`seqmix.causal_conv` on this rank's tokens. Ranks exchange only their last few tokens."""
    dilation, _ = checked_options(x, weight, bias, options.get("activation"), options.get("dilation", 1))
    shards = find_shards("causal_conv", {"x": x}, 1, options, group, cu_seqlens, shard_lengths)
    (batch, length, channels), kept, numbers = x.shape, (weight.shape[1] - 1) * dilation, None
    if options.get("seq_idx") is not None:
        numbers = shards.numbers(options["seq_idx"], x, kept)
        options["seq_idx"] = numbers[:, kept:]
    relay = Relay(shards, options)
    _check_initial(relay, x, (sequences.count(batch, cu_seqlens), kept, channels))
    places = torch.arange(kept, device=x.device)

    def shifted(state: Tensor, count: Any) -> Tensor:
        """What is left of a state after so many more tokens."""
        moved = state.index_select(1, (places + count).clamp(max=kept - 1))
        return torch.where((places + count < kept)[:, None], moved, 0)

    def advance(state: Tensor | None, halo: Tensor, rank: int) -> Tensor:
        return halo if state is None else shifted(state, shards.lengths[rank]) + halo

    # The sequence that leaves ends where the shard does.
    count = length if relay.leaving is None else relay.leaving[1] - relay.leaving[0]
    last = torch.cat([x.new_zeros(batch, kept, channels), x[:, -kept:]], 1)[:, -kept:]
    halo = torch.where((places + count >= kept)[:, None], last, 0)
    if (opening := relay.opening()) is not None:
        halo = halo + shifted(opening, count)

    def operator(tokens: Tensor, **own: Any) -> Any:
        if numbers is None or not relay.earlier:
            return seqmix.causal_conv(tokens, weight, bias, **own)
        # A state has one number, and the tokens before this shard may have several. So they go in front of it.
        tokens, own["seq_idx"] = torch.cat([own.pop("initial_state").to(x.dtype), tokens], 1), numbers
        return seqmix.causal_conv(tokens, weight, bias, **own)[:, kept:]

    return relay.run(operator, x, halo, advance)


def _check_initial(relay: Relay, x: Tensor, shape: Sequence[int]) -> None:
    checks.check_optional("initial_state", relay.initial, x.device, "[sequences in the whole, ...]", shape)
