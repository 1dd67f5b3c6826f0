"""A Gated DeltaNet layer of Qwen3.5's form, on the path that `seqmix.nn` takes.

Training and decoding skip the layer's own code, and with it the joined gradients, the repeated heads, the separate
gates and the copies of the state. Every other call runs that code.
"""

import copy
from typing import Any

import torch
from torch import Tensor, nn

import seqmix
from seqmix.hf.packing import packing_of
from seqmix.hf.recurrent import Function
from seqmix.nn import projection
from seqmix.runtime import private

_PROJECTIONS = "in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"
_SIZES = {"num_k_heads": 1, "num_v_heads": 2, "head_k_dim": 4, "head_v_dim": 3, "key_dim": 4, "value_dim": 6}


def has_the_form(module: Any, forward: Function) -> bool:
    """Layers with these parts may still differ in what they do with them. So try a tiny one, with `forward`."""
    parts = {*_PROJECTIONS, "conv1d", "norm", "out_proj"}
    if set(private.members(module)[0]) - {"act"} != parts or not all(
        hasattr(module, name) for name in (*_SIZES, "A_log", "dt_bias")
    ):
        return False
    if getattr(module, "activation", None) not in ("silu", "swish") or module.conv1d.dilation != (1,):
        return False
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        trial, width = copy.copy(module), module.conv1d.kernel_size[0]
        vars(trial).update(_SIZES, conv_dim=14)
        linear = {name: nn.Linear(5, size) for name, size in zip(_PROJECTIONS, (14, 6, 2, 2))}
        others = {"conv1d": nn.Conv1d(14, 14, width, groups=14), "norm": _Product(), "out_proj": nn.Identity()}
        parameters = {"A_log": torch.randn(2), "dt_bias": torch.randn(2)}
        private.set_members(trial, private.members(module)[0] | linear | others, parameters)
        x = torch.randn(2, 7, 5)
        try:
            return torch.allclose(forward(trial, x), _train(trial, x, None), rtol=1e-3, atol=1e-5)
        except Exception:  # it needs more than the tiny layer has
            return False


class _Product(nn.Module):
    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return x * gate


def forward(stock: Function, module: Any, /, hidden_states: Tensor, *args: Any, **more: Any) -> Tensor:
    cache: Any = more.get("cache", more.get("cache_params"))
    mask = more.get("attention_mask")
    pools = None if cache is None or hidden_states.shape[1] != 1 or torch.is_grad_enabled() else _pools(module, cache)
    is_split = (packing := packing_of(more)) is not None and packing.split is not None
    if args or is_split or (cache is not None and pools is None) or private.has_hooks(module.conv1d):
        return stock(module, hidden_states, *args, **more)
    if mask is not None:
        hidden_states = (hidden_states * mask[:, :, None]).to(hidden_states.dtype)
    if pools is None:
        return _train(module, hidden_states, packing)
    if hasattr(cache, "increase_count"):
        cache.increase_count(module.layer_idx, 0)
    qkv, *others = (getattr(module, name)(hidden_states) for name in _PROJECTIONS)
    qkv = seqmix.causal_conv_step(
        qkv, module.conv1d.weight[:, 0], module.conv1d.bias, state=pools[0].mT, activation="silu"
    )
    return _finish(module, seqmix.delta_rule_step, [*qkv.split(_splits(module), -1), *others], state=pools[1])


def _pools(module: Any, cache: Any) -> tuple[Tensor, Tensor] | None:
    """The layer's states, if a step may update them in place."""
    layers = getattr(cache, "layers", ())
    layer: Any = layers[module.layer_idx] if module.layer_idx < len(layers) else None
    if getattr(layer, "record_past", True) or getattr(cache, "offloading", False) or not layer.has_previous_state[0]:
        return None
    return layer.conv_states[0], layer.recurrent_states[0]


def _splits(module: Any) -> list[int]:
    return [module.key_dim, module.key_dim, module.value_dim]


def _train(module: Any, x: Tensor, packing: Any) -> Tensor:
    modules, (batch, length, _), options = [getattr(module, name) for name in _PROJECTIONS], x.shape, {}
    if packing is not None and packing.boundaries is not None:
        x, options = x.flatten(0, 1)[None], {"cu_seqlens": packing.boundaries.to(x.device)}
    numbers = None if packing is None or options else packing.numbers.to(x.device)
    weights = module.conv1d.weight[:, 0], module.conv1d.bias
    if projection.is_joinable(modules):
        q, k, v, gate, beta, raw = projection.project(x, modules, _splits(module))
        parts = projection.convolve_parts((q, k, v), *weights, activation="silu", seq_idx=numbers, **options)
    else:
        qkv, gate, beta, raw = (own(x) for own in modules)
        parts = seqmix.causal_conv(qkv, *weights, activation="silu", seq_idx=numbers, **options).split(
            _splits(module), -1
        )
    if numbers is not None:  # a decay of zero ends a sequence too, and needs no count of them
        raw = raw.masked_fill(packing.starts[..., None].to(x.device), torch.inf)
    return _finish(module, seqmix.delta_rule, [*parts, gate, beta, raw], **options).view(batch, length, -1)


def _finish(module: Any, rule: Function, parts: list[Tensor], **options: Any) -> Tensor:
    (*qkv, gate, beta, raw), size = parts, module.head_v_dim
    q, k, v = (x.unflatten(-1, (-1, n)) for x, n in zip(qkv, (module.head_k_dim, module.head_k_dim, size)))
    out = rule(
        q, k, v, beta, raw, normalize_qk=True, beta_logits=True, A_log=module.A_log, dt_bias=module.dt_bias, **options
    )
    return module.out_proj(module.norm(out, gate.unflatten(-1, (-1, size))).flatten(2))
