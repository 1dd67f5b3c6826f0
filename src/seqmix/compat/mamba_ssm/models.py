"""mamba-ssm's language model, and its checkpoints: a folder with config.json and pytorch_model.bin."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqmix.compat.mamba_ssm.blocks import MHA, Block, GatedMLP, add_and_normalize, rounded_up
from seqmix.compat.mamba_ssm.generation import GenerationMixin, InferenceParams
from seqmix.compat.mamba_ssm.layers import Mamba, Mamba2
from seqmix.compat.residual_norms import RMSNorm

_LAYERS = {"Mamba1": Mamba, "Mamba2": Mamba2}
_CONFIG, _WEIGHTS = "config.json", "pytorch_model.bin"


@dataclass
class MambaConfig:
    d_model: int = 2560
    d_intermediate: int = 0
    n_layer: int = 64
    vocab_size: int = 50277
    ssm_cfg: dict[str, Any] = field(default_factory=dict)
    attn_layer_idx: list[int] = field(default_factory=list)
    attn_cfg: dict[str, Any] = field(default_factory=dict)
    rms_norm: bool = True
    residual_in_fp32: bool = True
    fused_add_norm: bool = True
    pad_vocab_size_multiple: int = 8
    tie_embeddings: bool = True


class CausalLMOutput(NamedTuple):
    logits: Tensor


def create_block(
    d_model: int, d_intermediate: int, ssm_cfg: dict[str, Any] | None = None,
    attn_layer_idx: Sequence[int] | None = None, attn_cfg: dict[str, Any] | None = None, norm_epsilon: float = 1e-5,
    rms_norm: bool = False, residual_in_fp32: bool = False, fused_add_norm: bool = False, layer_idx: int | None = None,
    device: Any = None, dtype: Any = None,
) -> Block:  # fmt: skip
    made, attends = {"device": device, "dtype": dtype}, layer_idx in (attn_layer_idx or ())
    options = dict((attn_cfg if attends else ssm_cfg) or {})
    if (name := options.pop("layer", "Mamba1")) not in _LAYERS:
        raise ValueError(f"ssm_cfg['layer'] must be one of {list(_LAYERS)}, got {name!r}")
    mixer = partial(MHA if attends else _LAYERS[name], layer_idx=layer_idx, **options, **made)
    mlp = partial(GatedMLP, hidden_features=d_intermediate, **made) if d_intermediate else nn.Identity
    norm = partial(RMSNorm if rms_norm else nn.LayerNorm, eps=norm_epsilon, **made)
    block = Block(d_model, mixer, mlp, norm, fused_add_norm, residual_in_fp32)
    vars(block)["layer_idx"] = layer_idx
    return block


@torch.no_grad()
def _init_weights(
    module: nn.Module, n_layer: int, initializer_range: float = 0.02, rescale_prenorm_residual: bool = True,
    n_residuals_per_layer: int = 1,
) -> None:  # fmt: skip
    """For `Module.apply`. Projections into the residual stream shrink with the root of their number."""
    if isinstance(module, nn.Embedding):
        module.weight.normal_(0, initializer_range)
    if isinstance(module, nn.Linear) and module.bias is not None and not getattr(module.bias, "_no_reinit", False):
        module.bias.zero_()
    for name, child in module.named_children() if rescale_prenorm_residual else ():
        if name in ("out_proj", "fc2") and isinstance(child, nn.Linear):
            bound = 1 / math.sqrt(child.in_features * n_residuals_per_layer * n_layer)
            child.weight.uniform_(-bound, bound)


class MixerModel(nn.Module):
    def __init__(
        self, d_model: int, n_layer: int, d_intermediate: int, vocab_size: int, ssm_cfg: dict[str, Any] | None = None,
        attn_layer_idx: Sequence[int] | None = None, attn_cfg: dict[str, Any] | None = None, norm_epsilon: float = 1e-5,
        rms_norm: bool = False, initializer_cfg: dict[str, Any] | None = None, fused_add_norm: bool = False,
        residual_in_fp32: bool = False, device: Any = None, dtype: Any = None,
    ) -> None:  # fmt: skip
        super().__init__()
        made = {"device": device, "dtype": dtype}
        self.fused_add_norm, self.residual_in_fp32 = fused_add_norm, residual_in_fp32
        self.embedding = nn.Embedding(vocab_size, d_model, **made)
        shared = d_model, d_intermediate, ssm_cfg, attn_layer_idx, attn_cfg, norm_epsilon, rms_norm, residual_in_fp32
        self.layers = nn.ModuleList([create_block(*shared, fused_add_norm, i, **made) for i in range(n_layer)])
        self.norm_f = (RMSNorm if rms_norm else nn.LayerNorm)(d_model, eps=norm_epsilon, **made)
        options: dict[str, Any] = {"n_residuals_per_layer": 2 if d_intermediate else 1} | (initializer_cfg or {})
        self.apply(partial(_init_weights, n_layer=n_layer, **options))

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: Any = None, **more: Any
    ) -> dict[int, Any]:
        blocks: Any = self.layers
        return {i: x.allocate_inference_cache(batch_size, max_seqlen, dtype, **more) for i, x in enumerate(blocks)}

    def forward(
        self, input_ids: Tensor, inference_params: InferenceParams | None = None, **mixer_kwargs: Any
    ) -> Tensor:
        x, residual = self.embedding(input_ids), None
        for block in self.layers:
            x, residual = block(x, residual, inference_params=inference_params, **mixer_kwargs)
        return add_and_normalize(self.norm_f, x, residual, False)[0]


class MambaLMHeadModel(nn.Module, GenerationMixin):
    def __init__(
        self, config: MambaConfig, initializer_cfg: dict[str, Any] | None = None, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.config, words = config, rounded_up(config.vocab_size, config.pad_vocab_size_multiple)
        self.backbone = MixerModel(
            config.d_model, config.n_layer, config.d_intermediate, words, config.ssm_cfg, config.attn_layer_idx,
            config.attn_cfg, 1e-5, config.rms_norm, {"n_residuals_per_layer": 1} | (initializer_cfg or {}),
            config.fused_add_norm, config.residual_in_fp32, device, dtype,
        )  # fmt: skip
        self.lm_head = nn.Linear(config.d_model, words, False, device, dtype)
        self.tie_weights()

    def tie_weights(self) -> None:
        if self.config.tie_embeddings:
            self.lm_head.weight = self.backbone.embedding.weight

    def allocate_inference_cache(
        self, batch_size: int, max_seqlen: int, dtype: Any = None, **more: Any
    ) -> dict[int, Any]:
        return self.backbone.allocate_inference_cache(batch_size, max_seqlen, dtype, **more)

    def forward(
        self, input_ids: Tensor, position_ids: Tensor | None = None, inference_params: InferenceParams | None = None,
        num_last_tokens: int = 0, **mixer_kwargs: Any,
    ) -> CausalLMOutput:  # fmt: skip
        """As in mamba-ssm, `position_ids` is not read."""
        x = self.backbone(input_ids, inference_params=inference_params, **mixer_kwargs)
        return CausalLMOutput(self.lm_head(x[:, -max(num_last_tokens, 0) :]))

    @classmethod
    def from_pretrained(cls, pretrained_model_name: Any, device: Any = None, dtype: Any = None, **more: Any) -> Any:
        model = cls(MambaConfig(**load_config_hf(pretrained_model_name)), device=device, dtype=dtype, **more)
        model.load_state_dict(load_state_dict_hf(pretrained_model_name))
        return model

    def save_pretrained(self, save_directory: Any) -> None:
        (folder := Path(save_directory)).mkdir(parents=True, exist_ok=True)
        torch.save(self.state_dict(), folder / _WEIGHTS)
        (folder / _CONFIG).write_text(json.dumps(vars(self.config), indent=4))


def _file(model_name: Any, name: str) -> Path:
    """In a folder, or else from the Hugging Face Hub."""
    if Path(model_name).is_dir():
        return Path(model_name, name)
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(model_name, name))


def load_config_hf(model_name: Any) -> dict[str, Any]:
    return json.loads(_file(model_name, _CONFIG).read_bytes())


def load_state_dict_hf(model_name: Any, device: Any = None, dtype: Any = None) -> dict[str, Tensor]:
    found = torch.load(_file(model_name, _WEIGHTS), map_location="cpu", weights_only=True)
    return {name: x.to(device, dtype) for name, x in found.items()}
