"""The modules of other packages that seqmix stands in for, and where their names come from."""

import importlib
from typing import Any

# Those whose interfaces seqmix follows. The metadata in stand_ins/ repeats them.
VERSIONS = {
    "flash_attn": "2.8.3",
    "causal_conv1d": "1.7.0",
    "accelerated_scan": "0.3.1",
    "mamba_ssm": "2.3.0",
    "fla": "0.6.2",
}
KEPT = ("fla",)  # if installed, since it has much that seqmix lacks

_FLA_OPS = {
    "delta_rule": "chunk_delta_rule fused_recurrent_delta_rule",
    "gated_delta_rule": "chunk_gated_delta_rule fused_recurrent_gated_delta_rule",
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

# For each module, "a module of seqmix.compat: names", or without the names all that it exports. A name may be
# "theirs=ours".
MODULES = {
    "flash_attn": "flash_attn",
    "flash_attn.flash_attn_interface": "flash_attn; flash_attn.blocks",
    "flash_attn.flash_blocksparse_attn_interface": (
        "flash_attn.first_release: flash_blocksparse_attn_func convert_blockmask"
    ),
    "flash_attn.bert_padding": "flash_attn.padding",
    "flash_attn.layers": "",
    "flash_attn.layers.rotary": "rotary: apply_rotary_emb apply_rotary_emb_func=apply_rotary_emb",
    "causal_conv1d": "causal_conv1d",
    "causal_conv1d.causal_conv1d_interface": "causal_conv1d",
    "causal_conv1d.causal_conv1d_varlen": "causal_conv1d: causal_conv1d_varlen_states",
    "accelerated_scan": "",
    "accelerated_scan.scalar": "accelerated_scan: scan=scalar_scan",
    "accelerated_scan.complex": "accelerated_scan: scan=scalar_scan",
    "accelerated_scan.triton": "accelerated_scan: scan",
    "accelerated_scan.warp": "accelerated_scan: scan",
    "accelerated_scan.ref": "accelerated_scan: scan",
    **dict.fromkeys(("mamba_ssm", "mamba_ssm.ops", "mamba_ssm.ops.triton"), ""),
    "mamba_ssm.ops.triton.ssd_combined": "mamba_ssm: mamba_chunk_scan_combined mamba_split_conv1d_scan_combined",
    "mamba_ssm.ops.triton.selective_state_update": "mamba_ssm: selective_state_update",
    "mamba_ssm.ops.triton.layernorm_gated": "mamba_ssm: rmsnorm_fn RMSNorm",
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


def contents(module: str) -> dict[str, Any]:
    found = {}
    for entry in filter(None, MODULES[module].split("; ")):
        place, _, names = entry.partition(": ")
        source = importlib.import_module(f"seqmix.compat.{place}")
        for name in names.split() or source.__all__:
            found[name.partition("=")[0]] = getattr(source, name.rpartition("=")[2])
    return found
