"""The delta rule, the convolution, the gated norm and the RG-LRU of transformers' hybrid models.

Their layers call functions of their modelling module, which all models of a kind share. Those are replaced by
wrappers that use seqmix only while an enabled layer is running on the calling thread, and are otherwise transparent.
"""

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import seqmix
from seqmix.hf.packing import KEYWORD, end_to_end, remember

_KINDS = ("GatedDeltaNet", "DeltaAttention", "RMSNormGated", "RecurrentGemmaRecurrentBlock", "Mixer")
_ACTIVATIONS = {None: None, "silu": "silu", "swish": "silu"}


class _Running(threading.local):
    layer: Any = None
    bounds: Tensor | None = None
    length = 0


_running = _Running()


def is_mixer(module: Any) -> bool:
    kind = type(module).__name__
    return kind.endswith(_KINDS) or (kind.endswith("LinearAttention") and hasattr(module, "conv_kernel_size"))


def switch(module: Any) -> str | None:
    """Returns why a mixer cannot be switched, or None once it is."""
    kind, home = type(module).__name__, sys.modules[type(module).__module__]
    if kind == "RecurrentGemmaRecurrentBlock":
        if not 2 <= module.conv1d_width <= 4:
            return f"its convolution's width is {module.conv1d_width}, not 2 to 4"
        _override(module.rg_lru, "_rnn_scan", _rnn_scan)
        _override(module.conv_1d, "forward", functools.partial(_conv_module, module.conv_1d))
    elif kind.endswith("RMSNormGated"):
        if getattr(module, "activation", None) not in ("silu", "swish", "sigmoid") or not _has_delta_rule(home):
            return "it is not the norm of a delta-rule layer"
        _override(module, "forward", functools.partial(_gated_norm, module))
        return None
    elif not _has_delta_rule(home):
        return "seqmix has no kernel for this kind of mixer"
    elif not 2 <= module.conv_kernel_size <= 4 or module.activation not in _ACTIVATIONS:
        return f"its convolution has width {module.conv_kernel_size} and {module.activation}, not 2 to 4 and SiLU"
    else:
        for name, ours in _FUNCTIONS.items():
            if hasattr(home, name) and not hasattr(getattr(home, name), "seqmix_stock"):
                setattr(home, name, _wrapped(getattr(home, name), ours))
    hooks = (
        module.register_forward_pre_hook(_enter, with_kwargs=True),
        module.register_forward_hook(_leave, always_call=True),
    )
    remember(module, *hooks)
    return None


def _has_delta_rule(home: Any) -> bool:
    return hasattr(home, "torch_chunk_gated_delta_rule") or hasattr(home, "chunk_kimi_delta_attention")


def _override(module: Any, name: str, function: Callable[..., Any]) -> None:
    setattr(module, name, function)
    remember(module, name)


def _enter(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _running.layer, _running.bounds = layer, kwargs.get(KEYWORD)
    _running.length = (
        args[0] if args else kwargs["hidden_states" if "hidden_states" in kwargs else "input_states"]
    ).shape[1]


def _leave(layer: Any, args: Any, output: Any) -> None:
    _running.layer = _running.bounds = None


def _wrapped(stock: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return (stock if _running.layer is None else ours)(*args, **kwargs)

    wrapper.seqmix_stock = stock  # type: ignore[attr-defined]
    return wrapper


def _delta_rule(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, initial_state: Tensor | None = None,
    output_final_state: bool = False, use_qk_l2norm_in_kernel: bool = False, **unused: Any,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    tensors, bounds, (batch, length) = (q, k, v, beta, g), _running.bounds, q.shape[:2]
    if bounds is not None:
        if initial_state is not None:
            raise ValueError("past_key_values must be empty for packed sequences, got a cache that holds a state")
        out, states = seqmix.delta_rule(
            *map(end_to_end, tensors), normalize_qk=use_qk_l2norm_in_kernel, cu_seqlens=bounds, return_state=True
        )
        # A cache holds one state a row: that of the row's last sequence.
        last = torch.bucketize(torch.arange(1, batch + 1, device=q.device) * length, bounds.long()) - 1
        return out.view_as(v), states[last.clamp(0, len(states) - 1)] if output_final_state else None
    if length == 1 and initial_state is not None and not torch.is_grad_enabled():
        state = initial_state.to(torch.promote_types(q.dtype, torch.float32), copy=True)
        return seqmix.delta_rule_step(*tensors, state=state, normalize_qk=use_qk_l2norm_in_kernel), state
    options = {
        "initial_state": initial_state,
        "normalize_qk": use_qk_l2norm_in_kernel,
        "return_state": output_final_state,
    }
    results = seqmix.delta_rule(*tensors, **options)  # type: ignore[arg-type]
    return results if output_final_state else (results, None)


def _conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None, **unused: Any
) -> Tensor:
    """On [batch, channels, time]. A cache may have put tokens in front, whose outputs the layer drops."""
    x, activation = x.mT, _ACTIVATIONS[activation]
    if _running.bounds is None:
        return seqmix.causal_conv(x, weight, bias, activation=activation).mT
    extra = x.shape[1] - _running.length
    out = seqmix.causal_conv(end_to_end(x[:, extra:]), weight, bias, activation=activation, cu_seqlens=_running.bounds)
    out = out.view(len(x), _running.length, -1)
    return (F.pad(out, (0, 0, extra, 0)) if extra else out).mT


def _conv_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    if not torch.is_grad_enabled():
        return seqmix.causal_conv_step(x.mT, weight, bias, state=state.mT, activation=_ACTIVATIONS[activation]).mT
    history = torch.cat([state, x], -1)
    state.copy_(history[..., -state.shape[-1] :])
    return _conv(history, weight, bias, activation)[..., -x.shape[-1] :]


def _conv_module(module: Any, x: Tensor) -> Tensor:
    return _conv(x, module.weight[:, 0], module.bias)


def _gated_norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    activation = "sigmoid" if module.activation == "sigmoid" else "silu"
    return seqmix.gated_rms_norm(hidden_states, gate, module.weight, activation=activation, eps=module.variance_epsilon)


def _rnn_scan(
    hidden_states: Tensor, recurrent_gate: Tensor, reset: Tensor, recurrent_states: Tensor | None, **unused: Any
) -> Any:
    if _running.bounds is not None:
        starts = reset.new_zeros(hidden_states.shape[0] * hidden_states.shape[1] + 1).index_fill_(
            0, _running.bounds.long(), True
        )
        reset = reset | starts[:-1].view(*hidden_states.shape[:2], 1)
    return seqmix.scan(recurrent_gate * ~reset, hidden_states, initial_state=recurrent_states, return_state=True)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "torch_recurrent_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "recurrent_kimi_delta_attention": _delta_rule,
    "causal_conv1d_fn": _conv,
    "causal_conv1d_update": _conv_update,
}
