"""The three layers. Importing this registers them with vLLM."""

import inspect
from typing import Any

from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.mamba.gdn.kimi_gdn_linear_attn import KimiGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.gdn.qwen_gdn_linear_attn import QwenGatedDeltaNetAttention
from vllm.model_executor.layers.mamba.mamba_mixer2 import MambaMixer2

import seqmix
from seqmix.vllm import version
from seqmix.vllm.batches import Part, delta_parts, mamba_parts
from seqmix.vllm.pages import Pools
from seqmix.vllm.serving import Served


def _by_head(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size))


@QwenGatedDeltaNetAttention.register_oot
class GatedDeltaNet(Served, QwenGatedDeltaNetAttention):
    translate, clears_first_tokens = delta_parts, version() < (0, 36)
    key_heads = property(lambda self: self.num_k_heads // self.tp_size)
    conv_width = property(lambda self: self.conv_kernel_size)
    conv_activation = property(lambda self: self.activation)

    def take_over(self) -> None:
        self.enable_fused_gdn_spec_decode = self.requires_grid_checkpoint_alignment = False
        self._forward_method = self.forward_cuda  # which is portable
        if self._exact:  # vLLM 0.26's norm sums a row in an order that depends on the batch
            self.norm._forward_method = self._normed

    def _normed(self, x: Tensor, gate: Tensor) -> Tensor:
        activation = "sigmoid" if self.norm.activation == "sigmoid" else "silu"
        return seqmix.gated_rms_norm(x, gate, self.norm.weight, activation=activation, eps=self.norm.eps)

    def _forward_core(self, mixed_qkv: Tensor, b: Tensor, a: Tensor, core_attn_out: Tensor) -> None:
        self.run(core_attn_out, mixed_qkv, b, a)

    def mix(self, part: Part, pools: Pools, out: Tensor, *inputs: Tensor) -> None:
        (mixed, beta, gates), keys = inputs, self.key_heads * self.head_k_dim
        q, k, v = self.convolve(part, mixed, self.conv1d, pools.window).tensor_split([keys, 2 * keys], -1)
        self.recur(
            seqmix.delta_rule_step, part, pools, out, _by_head(q, self.head_k_dim), _by_head(k, self.head_k_dim),
            _by_head(v, self.head_v_dim), part.of(beta), part.of(gates), normalize_qk=True, beta_logits=True,
            beta_scale=getattr(self, "beta_scale", 1.0), A_log=self.A_log, dt_bias=self.dt_bias,
        )  # fmt: skip


@MambaMixer2.register_oot
class Mamba2(Served, MambaMixer2):
    translate = mamba_parts
    key_heads = property(lambda self: self.groups_ssm_state_size // self.tp_size // self.ssm_state_size)
    conv_width = property(lambda self: self.conv_kernel_size)
    conv_activation = property(lambda self: self.activation)

    def conv_ssm_forward(self, projected_states: Tensor, output: Tensor) -> None:
        mixed, dt = projected_states.tensor_split([-self.tped_dt_size], -1)
        self.run(_by_head(output, self.head_dim), mixed[:, -self.tped_conv_size :], dt)

    def mix(self, part: Part, pools: Pools, out: Tensor, *inputs: Tensor) -> None:
        x, B, C = self.split_hidden_states_B_C_fn(self.convolve(part, inputs[0], self.conv1d, pools.window))
        self.recur(
            seqmix.linear_attention_step, part, pools, out, _by_head(C, self.ssm_state_size),
            _by_head(B, self.ssm_state_size), _by_head(x, self.head_dim), beta=part.of(inputs[1]), scale=1.0, A=self.A,
            dt_bias=self.dt_bias, dt_softplus=True, D=self.D,
        )  # fmt: skip


@KimiGatedDeltaNetAttention.register_oot
class KDA(Served, KimiGatedDeltaNetAttention):
    translate, clears_first_tokens, channel_gates = delta_parts, GatedDeltaNet.clears_first_tokens, True
    key_heads = property(lambda self: self.local_num_heads)
    conv_width = property(lambda self: self.conv_size)
    conv_activation = "silu"

    def mix(self, part: Part, pools: Pools, out: Tensor, *inputs: Tensor) -> None:
        beta, gates, *projections = inputs
        options: dict[str, Any] = {"normalize_qk": True, "A_log": self.A_log.flatten(), "dt_bias": self.dt_bias}
        if len(projections) == 1:
            qkv = self.convolve(part, projections[0], self.conv1d, pools.window).chunk(3, -1)
            options |= {"beta_logits": True, "lower_bound": self.gate_lower_bound}
        else:
            apart = zip(projections, (self.q_conv1d, self.k_conv1d, self.v_conv1d), pools.window.chunk(3, -1))
            qkv = tuple(self.convolve(part, *own) for own in apart)
        heads = (_by_head(x, self.head_dim) for x in qkv)
        self.recur(seqmix.delta_rule_step, part, pools, out, *heads, part.of(beta), part.of(gates), **options)

    def _forward_apart(
        self, q_proj_states: Tensor, k_proj_states: Tensor, v_proj_states: Tensor, g1: Tensor, beta: Tensor,
        core_attn_out: Tensor,
    ) -> None:  # fmt: skip
        """Older versions have three convolutions, and apply beta's sigmoid and the norm themselves."""
        self.run(core_attn_out[0], beta[0], g1[0], q_proj_states, k_proj_states, v_proj_states)

    @eager_break_during_capture
    def _forward_joined(self, mixed_qkv: Tensor, g1: Tensor, g2: Tensor, beta: Tensor, core_attn_out: Tensor) -> None:
        out, norm = core_attn_out[0], self.o_norm
        self.run(out, beta[0], g1[0], mixed_qkv)
        out.copy_(seqmix.gated_rms_norm(out, g2, norm.weight, activation="sigmoid", eps=norm.eps))

    _is_joined = "mixed_qkv" in inspect.signature(KimiGatedDeltaNetAttention._forward).parameters
    _forward: Any = _forward_joined if _is_joined else _forward_apart
