"""The modules of other packages that seqmix stands in for, and where their names come from."""

import importlib
from types import ModuleType
from typing import Any

_FLA_OPS = {
    "delta_rule": "chunk_delta_rule fused_recurrent_delta_rule",
    "gated_delta_rule": "chunk_gated_delta_rule fused_recurrent_gated_delta_rule",
    "gated_delta_product": "chunk_gated_delta_product",
    "kda": "chunk_kda fused_recurrent_kda fused_kda_gate",
    "gla": "chunk_gla fused_recurrent_gla",
    "simple_gla": "chunk_simple_gla fused_chunk_simple_gla fused_recurrent_simple_gla",
    "lightning_attn": "chunk_lightning_attn fused_recurrent_lightning_attn",
    "hgrn": "chunk_hgrn fused_recurrent_hgrn",
    "attn": "parallel_attn",
}
_FLA_CONV = "fla.modules: ShortConvolution causal_conv1d causal_conv1d_update"
_FLA_NORMS = {
    "fused_norm_gate": "fla.modules: FusedRMSNormGated FusedRMSNormSwishGate rms_norm_gated",
    "layernorm": "fla.modules: RMSNorm rms_norm",
    "l2norm": "fla.modules: l2norm",
}

_FUSED_NORMS = "residual_norms; references: layer_norm_ref rms_norm_ref"
_ROTARY = (
    "RotaryEmbedding apply_rotary_emb apply_rotary_emb_kv_ apply_rotary_emb_qkv_ apply_rotary_emb_torch rotate_half"
)
_SELECTIVE = "mamba_ssm: selective_scan_fn mamba_inner_fn"
_FOLDERS = """flash_attn.layers flash_attn.losses flash_attn.ops flash_attn.ops.triton accelerated_scan mamba_ssm.models
    mamba_ssm.modules mamba_ssm.ops mamba_ssm.ops.triton mamba_ssm.utils flash_attn.utils flash_attn_3"""

# For each module, "a module of seqmix.compat: names", or without the names all that it exports. A name may be
# "theirs=ours".
MODULES = {
    **dict.fromkeys(_FOLDERS.split(), ""),
    "flash_attn": "flash_attn",
    "flash_attn_2_cuda": "flash_attn.blocks: varlen_bwd",
    **dict.fromkeys(("flash_attn_interface", "flash_attn_3.flash_attn_interface"), "flash_attn_3"),
    **dict.fromkeys(("flash_attn.cute", "flash_attn.cute.interface"), "flash_attn_4"),
    "flash_attn.flash_attn_interface": "flash_attn; flash_attn.blocks",
    "flash_attn.flash_blocksparse_attn_interface": (
        "flash_attn.first_release: flash_blocksparse_attn_func convert_blockmask"
    ),
    "flash_attn.bert_padding": "flash_attn.padding",
    "flash_attn.losses.cross_entropy": "flash_attn.small: CrossEntropyLoss",
    "flash_attn.ops.activations": "flash_attn.small: swiglu bias_gelu_impl fast_gelu_impl sqrelu_fwd",
    "flash_attn.ops.layer_norm": "residual_norms: dropout_add_layer_norm",
    "flash_attn.ops.rms_norm": "residual_norms: rms_norm dropout_add_rms_norm RMSNorm",
    "flash_attn.ops.triton.cross_entropy": "flash_attn.small: cross_entropy_loss",
    "flash_attn.ops.triton.layer_norm": _FUSED_NORMS,
    "flash_attn.utils.distributed": "flash_attn.small: all_gather",
    "flash_attn.ops.triton.rotary": "rotary: apply_rotary",
    "flash_attn.layers.rotary": f"rotary: {_ROTARY} apply_rotary_emb_func=apply_rotary_emb",
    "causal_conv1d": "causal_conv1d",
    "causal_conv1d.causal_conv1d_interface": "causal_conv1d; references: causal_conv1d_ref causal_conv1d_update_ref",
    "causal_conv1d.causal_conv1d_varlen": "causal_conv1d: causal_conv1d_varlen_states",
    "accelerated_scan.scalar": "accelerated_scan: scan=scalar_scan",
    "accelerated_scan.complex": "accelerated_scan: scan=scalar_scan",
    "accelerated_scan.triton": "accelerated_scan: scan",
    "accelerated_scan.warp": "accelerated_scan: scan",
    "accelerated_scan.ref": "accelerated_scan: scan",
    "mamba_ssm": f"{_SELECTIVE} Mamba Mamba2 MambaLMHeadModel",
    "mamba_ssm.models.config_mamba": "mamba_ssm: MambaConfig",
    "mamba_ssm.models.mixer_seq_simple": (
        "mamba_ssm.models: MambaConfig MambaLMHeadModel MixerModel Block Mamba Mamba2 create_block _init_weights"
    ),
    "mamba_ssm.modules.block": "mamba_ssm.blocks: Block",
    "mamba_ssm.modules.mamba2": "mamba_ssm: Mamba2",
    "mamba_ssm.modules.mamba_simple": "mamba_ssm: Mamba; mamba_ssm.blocks: Block=FirstBlock",
    "mamba_ssm.modules.mha": "mamba_ssm.blocks: MHA",
    "mamba_ssm.modules.mlp": "mamba_ssm.blocks: GatedMLP",
    "mamba_ssm.utils.generation": "mamba_ssm.generation: GenerationMixin InferenceParams decode sample",
    "mamba_ssm.utils.hf": "mamba_ssm.models: load_config_hf load_state_dict_hf",
    "mamba_ssm.ops.selective_scan_interface": f"{_SELECTIVE}; references: selective_scan_ref mamba_inner_ref",
    **dict.fromkeys(("mamba_ssm.ops.triton.layer_norm", "mamba_ssm.ops.triton.layernorm"), _FUSED_NORMS),
    "mamba_ssm.ops.triton.ssd_combined": "mamba_ssm: mamba_chunk_scan_combined mamba_split_conv1d_scan_combined",
    "mamba_ssm.ops.triton.selective_state_update": (
        "mamba_ssm: selective_state_update; references: selective_state_update_ref"
    ),
    "mamba_ssm.ops.triton.layernorm_gated": (
        "mamba_ssm: rmsnorm_fn RMSNorm; references: rms_norm_ref=gated_rms_norm_ref"
    ),
    "fla": "",
    "fla.ops": f"fla: {' '.join(_FLA_OPS.values())}",
    **{f"fla.ops.{family}": f"fla: {names}" for family, names in _FLA_OPS.items()},
    **{
        f"fla.ops.{family}.{kind}": f"fla: {kind}_{family}"
        for family, names in _FLA_OPS.items()
        for kind in ("chunk", "fused_chunk", "fused_recurrent", "parallel")
        if f"{kind}_{family}" in names.split()
    },
    "fla.ops.kda.gate": "fla: fused_kda_gate",
    "fla.ops.cp": "fla.ranks: FLACPContext build_cp_context",
    "fla.modules": "fla.modules: FusedRMSNormGated FusedRMSNormSwishGate RMSNorm RotaryEmbedding ShortConvolution",
    **dict.fromkeys(("fla.modules.convolution", "fla.modules.causal_conv1d"), _FLA_CONV),
    "fla.modules.norm": "; ".join(_FLA_NORMS.values()),
    **{f"fla.modules.{folder}{name}": x for name, x in _FLA_NORMS.items() for folder in ("", "norm.")},
    "fla.modules.rotary": "fla.modules: RotaryEmbedding rotary_embedding",
}

# Programs take these from a module that has imported them itself.
_FROM_EINOPS = "flash_attn.bert_padding.rearrange", "flash_attn.bert_padding.repeat"


def contents(module: str) -> dict[str, Any]:
    found = {}
    for entry in filter(None, MODULES[module].split("; ")):
        place, _, names = entry.partition(": ")
        source = importlib.import_module(f"seqmix.compat.{place}")
        for name in names.split() or source.__all__:
            found[name.partition("=")[0]] = getattr(source, name.rpartition("=")[2])
    return found


def fill(module: ModuleType) -> None:
    """Make an empty module the stand-in of its name."""

    def attribute(name: str) -> Any:
        if (child := f"{module.__name__}.{name}") in MODULES:
            return importlib.import_module(child)
        if child in _FROM_EINOPS:
            return getattr(importlib.import_module("einops"), name)
        package = child.partition(".")[0]
        raise AttributeError(
            f"seqmix stands in for {package} here and has no {child}. seqmix's docs/migrating.md lists what it has."
        )

    vars(module).update(contents(module.__name__), __getattr__=attribute)
