"""The other parts of mamba-ssm's language model: attention, the gated MLP, and the residual block."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import seqmix
from seqmix.compat.mamba_ssm.generation import InferenceParams
from seqmix.compat.mamba_ssm.layers import convolved, depthwise
from seqmix.compat.rotary import RotaryEmbedding


def rounded_up(size: int, multiple: int) -> int:
    return size + -size % multiple


class MHA(nn.Module):
    """Attention, with an optional convolution of q, k and v, and an optional gated MLP beside it."""

    def __init__(
        self, embed_dim: int, num_heads: int, num_heads_kv: int | None = None, head_dim: int | None = None,
        mlp_dim: int = 0, qkv_proj_bias: bool = True, out_proj_bias: bool = True, softmax_scale: float | None = None,
        causal: bool = False, layer_idx: int | None = None, d_conv: int = 0, rotary_emb_dim: int = 0,
        rotary_emb_base: float = 10000.0, rotary_emb_interleaved: bool = False, device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        made = {"device": device, "dtype": dtype}
        self.num_heads, self.num_heads_kv = num_heads, num_heads_kv or num_heads
        self.head_dim, self.mlp_dim = head_dim or embed_dim // num_heads, rounded_up(mlp_dim, 256)
        self.softmax_scale, self.causal, self.layer_idx = softmax_scale, causal, layer_idx
        self.embed_dim, self.d_conv, self.rotary_emb_dim = embed_dim, d_conv, rotary_emb_dim
        self.qkv_dim = self.head_dim * (num_heads + 2 * self.num_heads_kv)
        if rotary_emb_dim:
            self.rotary_emb = RotaryEmbedding(rotary_emb_dim, rotary_emb_base, rotary_emb_interleaved)
        self.in_proj = nn.Linear(embed_dim, self.qkv_dim + self.mlp_dim, qkv_proj_bias, **made)
        if d_conv:
            self.conv1d = depthwise(self.qkv_dim, d_conv, True, **made)
        self.out_proj = nn.Linear(self.head_dim * num_heads + self.mlp_dim // 2, embed_dim, out_proj_bias, **made)

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None) -> tuple[Tensor, Any]:
        """Keys and values [batch, max_seqlen, 2, heads, dim], and the convolution's last inputs."""
        kv = self.out_proj.weight.new_zeros(batch_size, max_seqlen, 2, self.num_heads_kv, self.head_dim, dtype=dtype)
        return kv, kv.new_zeros(batch_size, self.qkv_dim, self.d_conv) if self.d_conv else None

    def forward(self, x: Tensor, inference_params: InferenceParams | None = None) -> Tensor:
        qkv, mlp = self.in_proj(x).split([self.qkv_dim, self.mlp_dim], -1)
        cache, window, lengths = (None, None, 0) if inference_params is None else self._cached(qkv, inference_params)
        if self.d_conv:
            qkv = convolved(
                self.conv1d, qkv, window, inference_params is not None and inference_params.seqlen_offset > 0
            )
        q, kv = qkv.unflatten(-1, (-1, self.head_dim)).split([self.num_heads, 2 * self.num_heads_kv], 2)
        kv = kv.unflatten(2, (2, -1))
        if self.rotary_emb_dim:
            q, kv = self.rotary_emb(q, kv, lengths, None if cache is None else cache.shape[1])
        options: dict[str, Any] = {"causal": self.causal, "scale": self.softmax_scale}
        if cache is None:
            out = seqmix.attention(q, kv[:, :, 0], kv[:, :, 1], **options)
        else:
            options |= {"k_cache": cache[:, :, 0], "v_cache": cache[:, :, 1], "lengths": lengths}
            out = seqmix.attention_step(q, kv[:, :, 0], kv[:, :, 1], **options)
        value, gate = mlp.tensor_split(2, -1)
        return self.out_proj(torch.cat([out.flatten(2), value * F.silu(gate)], -1) if self.mlp_dim else out.flatten(2))

    def _cached(self, x: Tensor, params: InferenceParams) -> tuple[Tensor, Tensor | None, Any]:
        """These rows' caches and lengths."""
        if self.layer_idx is None:
            raise ValueError("layer_idx must say which of inference_params' caches is this layer's, got None")
        if self.layer_idx not in params.key_value_memory_dict:
            made = self.allocate_inference_cache(len(x), params.max_seqlen, x.dtype)
            params.key_value_memory_dict[self.layer_idx] = made
        rows = slice(params.batch_size_offset, params.batch_size_offset + len(x))
        (kv, window), lengths = params.key_value_memory_dict[self.layer_idx], params.lengths_per_sample
        lengths = torch.full((len(x),), params.seqlen_offset, device=x.device) if lengths is None else lengths[rows]
        return kv[rows], None if window is None else window[rows], lengths


class GatedMLP(nn.Module):
    def __init__(
        self, in_features: int, hidden_features: int | None = None, out_features: int | None = None,
        activation: Callable[[Tensor], Tensor] = F.silu, bias: bool = False, multiple_of: int = 128, device: Any = None,
        dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        hidden = rounded_up(hidden_features or 8 * in_features // 3, multiple_of)
        self.fc1, self.activation = nn.Linear(in_features, 2 * hidden, bias, device, dtype), activation
        self.fc2 = nn.Linear(hidden, out_features or in_features, bias, device, dtype)

    def forward(self, x: Tensor) -> Tensor:
        value, gate = self.fc1(x).chunk(2, -1)
        return self.fc2(value * self.activation(gate))


def add_and_normalize(norm: Any, x: Tensor, residual: Tensor | None, in_fp32: bool) -> tuple[Tensor, Tensor]:
    total = x if residual is None else x + residual
    return norm(total.to(norm.weight.dtype)), total.float() if in_fp32 else total


class Block(nn.Module):
    """It leaves adding its output to the next block, and so takes and returns a pair. `fused_add_norm` is a hint."""

    def __init__(
        self, dim: int, mixer_cls: Any, mlp_cls: Any, norm_cls: Any = nn.LayerNorm, fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:  # fmt: skip
        super().__init__()
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.norm, self.mixer = norm_cls(dim), mixer_cls(dim)
        self.norm2: Any = None if mlp_cls is nn.Identity else norm_cls(dim)
        self.mlp: Any = None if mlp_cls is nn.Identity else mlp_cls(dim)

    def forward(
        self, hidden_states: Tensor, residual: Tensor | None = None, inference_params: InferenceParams | None = None,
        **mixer_kwargs: Any,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        x, residual = add_and_normalize(self.norm, hidden_states, residual, self.residual_in_fp32)
        x = self.mixer(x, inference_params=inference_params, **mixer_kwargs)
        if self.mlp is None:
            return x, residual
        x, residual = add_and_normalize(self.norm2, x, residual, self.residual_in_fp32)
        return self.mlp(x), residual

    def allocate_inference_cache(self, batch_size: int, max_seqlen: int, dtype: Any = None, **more: Any) -> Any:
        return self.mixer.allocate_inference_cache(batch_size, max_seqlen, dtype=dtype, **more)


class FirstBlock(Block):
    """That of mamba-ssm 1, which has no MLP."""

    def __init__(
        self, dim: int, mixer_cls: Any, norm_cls: Any = nn.LayerNorm, fused_add_norm: bool = False,
        residual_in_fp32: bool = False,
    ) -> None:  # fmt: skip
        super().__init__(dim, mixer_cls, nn.Identity, norm_cls, fused_add_norm, residual_in_fp32)
