"""Mamba-1's layers.

transformers' scan is told nothing of packing, of padding or of the state in the cache. So a layer of a known form skips
its own code for `forward` below. Any other calls the three stand-ins, which take transformers' function first.
"""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.compat import mamba_ssm
from seqmix.hf import recurrent
from seqmix.hf.packing import REAL, packing_of
from seqmix.hf.recurrent import Function
from seqmix.ops.selective.problem import MAX_STATE_SIZE
from seqmix.runtime import private
from seqmix.runtime.precision import wide

_NORMS = "dt_layernorm", "b_layernorm", "c_layernorm"


def whole_layer(stock: Function, *args: Any, **more: Any) -> None:
    """With no result, a layer goes on to call its convolution and its scan."""


def scan(
    stock: Function, hidden_states: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor | None = None,
    z: Tensor | None = None, delta_bias: Tensor | None = None, delta_softplus: bool = False,
    return_last_state: bool = False, **more: Any,
) -> Any:  # fmt: skip
    return mamba_ssm.selective_scan_fn(hidden_states, dt, A, B, C, D, z, delta_bias, delta_softplus, return_last_state)


def state_update(stock: Function, state: Tensor, hidden_states: Tensor, *args: Any, **more: Any) -> Tensor:
    """A step has no gradient."""
    return (stock if torch.is_grad_enabled() else mamba_ssm.selective_state_update)(state, hidden_states, *args, **more)


def fits(module: Any) -> bool:
    return not hasattr(module, "A_log") or module.A_log.shape[-1] <= MAX_STATE_SIZE


def has_the_form(module: Any, forward: Function) -> bool:
    """Layers with these parts may still differ in what they do with them. So try a tiny one, with `forward`."""
    with torch.device("cpu"), torch.no_grad(), torch.autocast("cpu", enabled=False), torch.random.fork_rng([]):
        trial, (modules, _), heads = copy.copy(module), private.members(module), (2,) * _has_heads(module)
        sizes = {
            "intermediate_size": 6,
            "ssm_state_size": 3,
            "time_step_rank": 2,
            "n_mamba_heads": 2,
            "mamba_head_dim": 3,
        }
        vars(trial).update(sizes, training=False)
        parts = {"in_proj": nn.Linear(5, 12), "conv1d": nn.Conv1d(6, 6, 4, groups=6), "out_proj": nn.Linear(6, 5)}
        parts |= {"x_proj": nn.Linear(6, 8), "dt_proj": nn.Linear(2, 6), **{name: nn.Softsign() for name in _NORMS}}
        shapes = {"A_log": (3, 3), "D": (3,), "x_proj_weight": (8, 3), "dt_proj_weight": (3, 2), "dt_proj_bias": (3,)}
        parameters = {name: torch.randn(*heads, *shape) for name, shape in shapes.items()}
        parameters = parameters if heads else {"A_log": torch.randn(6, 3), "D": torch.randn(6)}
        private.set_members(trial, {name: parts.get(name, x) for name, x in modules.items()}, parameters)
        x = torch.randn(2, 7, 5)
        try:
            return torch.allclose(forward(trial, x), _mix(trial, x, None, None, {}), rtol=1e-3, atol=1e-5)
        except Exception:  # it needs more than the tiny layer has
            return False


def _has_heads(module: Any) -> bool:
    """Zamba's layer has a B and a C for each head."""
    return hasattr(module, "x_proj_weight")


def forward(stock: Function, module: Any, /, hidden_states: Tensor, **more: Any) -> Tensor:
    """`padding.around_mixer` has named all arguments."""
    cache, real = more.get("cache", more.get("cache_params")), more.get(REAL)
    if real is None and (mask := more.get("attention_mask")) is not None:
        real = mask[:, -hidden_states.shape[1] :] != 0
    read = [x for x in (module.conv1d, getattr(module, "dt_proj", None)) if hasattr(x, "_hf_hook")]
    for child in read:  # accelerate would bring their weights only if they were called
        vars(child)["_hf_hook"].pre_forward(child)
    out = _mix(module, hidden_states, cache, real, more)
    for child in read:
        vars(child)["_hf_hook"].post_forward(child, ())
    return out


def _mix(module: Any, tokens: Tensor, cache: Any, real: Tensor | None, more: dict[str, Any]) -> Tensor:
    layer = None if cache is None else cache.layers[module.layer_idx]
    state = layer.recurrent_states[0] if layer is not None and layer.has_previous_state[0] else None
    decodes = state is not None and tokens.shape[1] == 1 and not getattr(layer, "record_past", False)
    both = module.in_proj(tokens if real is None else tokens * real[..., None])
    x, z = both.unflatten(-1, (-1, 2)).unbind(-1) if _has_heads(module) else both.chunk(2, -1)
    x = _convolved(module, x, cache, decodes, more)
    dt, B, C, bias = _selection(module, x)
    if real is not None:  # with a dt of zero, padding neither decays the state nor writes to it
        dt = dt.masked_fill(~real[..., None], -torch.inf)
    given = {"x": x, "dt": dt, "B": B, "C": C, "z": z}
    options = {"A": -module.A_log.to(wide(x)).exp().flatten(0, -2), "D": module.D.flatten()}
    options |= {"dt_bias": None if bias is None else bias.flatten(), "dt_softplus": True}
    if state is not None and decodes and not torch.is_grad_enabled():
        out = seqmix.selective_scan_step(**given, **options, state=state.view(len(x), -1, B.shape[-1]))
    elif (packing := packing_of(more)) is not None and packing.split is not None:
        out = packing.split.run("selective_scan", **given, **options, seq_idx=packing.split.numbers.to(x.device))
    else:
        given |= {} if packing is None else {"seq_idx": packing.numbers.to(x.device)}
        out = (
            seqmix.selective_scan(**given, **options)
            if cache is None
            else _on_cache(module, cache, state, given, options)
        )
    return module.out_proj(out.to(tokens.dtype))


def _convolved(module: Any, x: Tensor, cache: Any, decodes: bool, more: dict[str, Any]) -> Tensor:
    conv, index = module.conv1d, module.layer_idx
    options = conv.weight[:, 0], conv.bias, module.activation
    if decodes:
        if hasattr(cache, "increase_count"):
            cache.increase_count(index, 0)
        return recurrent.convolve_step(None, x.mT, cache.layers[index].conv_states[0], *options).mT
    history = x.mT if cache is None else cache.update_conv_state(x.mT, index, conv_kernel_size=conv.kernel_size[0])
    return recurrent.convolve(None, history, *options, **more).mT[:, -x.shape[1] :]


def _selection(module: Any, x: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """dt before its bias, B, C, and that bias."""
    sizes = [module.time_step_rank, module.ssm_state_size, module.ssm_state_size]
    if _has_heads(module):
        by_head = x.unflatten(-1, (module.n_mamba_heads, -1))
        dt, B, C = torch.einsum("bthi,hoi->btho", by_head, module.x_proj_weight).split(sizes, -1)
        return torch.einsum("bthi,hoi->btho", dt, module.dt_proj_weight).flatten(2), B, C, module.dt_proj_bias
    parts = module.x_proj(x).split(sizes, -1)
    dt, B, C = (getattr(module, name)(y) if hasattr(module, name) else y for name, y in zip(_NORMS, parts))
    if hasattr(module.config, "_is_quantized"):  # so its weight cannot be read
        return module.dt_proj(dt), B, C, None
    return F.linear(dt, module.dt_proj.weight), B, C, module.dt_proj.bias


def _on_cache(module: Any, cache: Any, state: Tensor | None, given: dict[str, Any], options: dict[str, Any]) -> Tensor:
    """To take back rejected drafts, a cache may ask for the states before each of the last few tokens too."""
    length, outputs, states = given["x"].shape[1], [], []
    kept = cache.get_recurrent_states_to_keep(module.layer_idx) if hasattr(cache, "get_recurrent_states_to_keep") else 0
    ends = range(max(length - kept, 1), length + 1) if kept else [length]
    state = None if state is None else state.flatten(1, -2).clone()
    for start, end in zip([0, *ends], ends):
        own: dict[str, Any] = {name: y[:, start:end] for name, y in given.items()}
        if start and "seq_idx" in given and state is not None:
            state = state.masked_fill((given["seq_idx"][:, start] != given["seq_idx"][:, start - 1])[:, None, None], 0)
        out, state = seqmix.selective_scan(**own, **options, initial_state=state, return_state=True)
        outputs.append(out)
        states.append(state.view(len(out), *module.A_log.shape))
    cache.update_recurrent_state(states if kept else states[0], module.layer_idx)
    return torch.cat(outputs, 1) if kept else outputs[0]
