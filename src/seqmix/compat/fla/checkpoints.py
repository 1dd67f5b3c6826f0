"""From fla's layers to those of `seqmix.nn`."""

import copy
from typing import Any

import torch
from torch import nn

import seqmix

# The options that a layer of seqmix.nn fixes, where fla's layer has them.
_FIXED = {"use_short_conv": True, "use_beta": True, "qk_activation": "silu", "qk_norm": "l2"}
# The activation of each layer's output gate.
_GATES = {"DeltaNet": None, "GatedDeltaNet": "silu", "KimiDeltaAttention": "sigmoid"}


def convert_layer(layer: Any) -> nn.Module:
    """The `seqmix.nn` layer with the outputs of an fla `DeltaNet`, `GatedDeltaNet` or `KimiDeltaAttention`.

    Its parameters are copies, with their dtypes and devices.
    """
    kind = next((base.__name__ for base in type(layer).__mro__ if base.__name__ in _GATES), None)
    if kind is None or not hasattr(layer, "q_proj"):
        raise TypeError(f"layer must be fla's {', '.join(_GATES)} or a subclass, got {type(layer)}")
    gate = getattr(layer.o_norm, "activation", None)
    for name, value in _FIXED.items():
        if getattr(layer, name, value) != value:
            raise ValueError(f"layer must have {name}={value!r}, got {getattr(layer, name)!r}")
    if ("silu" if gate == "swish" else gate) != _GATES[kind]:
        raise ValueError(f"layer's output gate (use_gate and its activation) must be {_GATES[kind]!r}, got {gate!r}")
    with torch.device("meta"):
        ours = getattr(seqmix.nn, kind)(layer.hidden_size, layer.num_heads, **_options(layer, kind))

    def joined(suffix: str, name: str) -> nn.Parameter:
        parts = [getattr(getattr(layer, f"{x}_{suffix}"), name) for x in "qkv"]
        return nn.Parameter(torch.cat(parts).detach().squeeze(1 if suffix == "conv1d" and name == "weight" else ()))

    ours.qkv.weight, ours.conv.weight = joined("proj", "weight"), joined("conv1d", "weight")
    ours.conv.bias = None if layer.q_conv1d.bias is None else joined("conv1d", "bias")
    ours.beta, ours.norm_weight, ours.out = copy.deepcopy((layer.b_proj, layer.o_norm.weight, layer.o_proj))
    if kind != "DeltaNet":
        decay = layer.a_proj if kind == "GatedDeltaNet" else layer.f_proj
        ours.decay, ours.gate, ours.A_log = copy.deepcopy((decay, layer.g_proj, layer.A_log))
        ours.dt_bias = nn.Parameter(layer.dt_bias.detach().clone().view(ours.dt_bias.shape))
    return ours.train(layer.training)


def _options(layer: Any, kind: str) -> dict[str, Any]:
    options = {
        "key_size": layer.head_k_dim,
        "value_heads": getattr(layer, "num_v_heads", None),
        "value_size": layer.head_v_dim,
        "conv_width": layer.conv_size,
        "beta_scale": 2.0 if getattr(layer, "allow_neg_eigval", False) else 1.0,
        "eps": layer.o_norm.eps,
    }
    if kind == "KimiDeltaAttention":
        options |= {"gate_bias": layer.g_proj[1].bias is not None, "lower_bound": getattr(layer, "lower_bound", None)}
    return options
