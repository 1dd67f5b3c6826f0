"""The public names and keywords. Programs depend on them, so entries may be added here but never changed."""

import ast
import inspect
from pathlib import Path

import pytest

import seqmix
from seqmix.runtime import backends, protocols
from seqmix.runtime.registration import OPERATORS
from seqmix.runtime.step import StepOperator
from seqmix.verify import registry
from tools import api_reference

SCORES = "softcap=None, alibi_slopes=None, sinks=None"
STATES = "initial_state=None, return_state=False"
FUSED = "normalize_qk=False, beta_logits=False, beta_scale=1.0, A_log=None, dt_bias=None, lower_bound=None"
SPLIT = "group=None, cu_seqlens=None, shard_lengths=None"
SPANS = "cu_seqlens=None, cu_seqlens_k=None, key_ranges=None"
PLACES = (
    "slots=None, token_slots=None, cu_seqlens=None, initial_slots=None, snapshot_counts=None, snapshot_slots=None, "
    "accepted=None, padding_slot=-1"
)
DEFERRED = f"{PLACES}, pending=None, fold=False, deterministic=False, out=None"
MAMBA = "A=None, dt_bias=None, dt_softplus=False, dt_limit=None, D=None"
SELECTIVE = "x, dt, A, B, C, D=None, z=None"
DELTA_LAYER = (
    "width, heads, *, key_size=128, value_heads=None, value_size=None, conv_width=4, beta_scale=1.0, eps=1e-06"
)
SIGNATURES = {
    "BlockMask": "blocks, block_size=128",
    "attention": "q, k, v, *, causal=False, scale=None, window=None, key_ranges=None, key_mask=None, "
    f"block_mask=None, dropout=0.0, {SCORES}, cu_seqlens=None, cu_seqlens_k=None, return_lse=False, "
    "return_probs=False, deterministic=False, backend=None",
    "attention_step": "q, k=None, v=None, *, k_cache, v_cache, lengths, starts=None, slots=None, pages=None, "
    "key_mask=None, cu_seqlens=None, k_scale=None, v_scale=None, out=None, "
    f"causal=True, scale=None, window=None, {SCORES}, return_lse=False, deterministic=False, backend=None",
    "beta_sigmoid": "x, scale=1.0, *, backend=None",
    "causal_conv": f"x, weight, bias=None, *, activation=None, {STATES}, cu_seqlens=None, seq_idx=None, "
    "dilation=1, backend=None",
    "causal_conv_step": f"x, weight, bias=None, *, state, activation=None, {PLACES}, deterministic=False, out=None, "
    "dilation=1, backend=None",
    "delta_rule": f"q, k, v, beta, log_decay=None, *, scale=None, {STATES}, {FUSED}, cu_seqlens=None, "
    "recompute=False, deterministic=False, backend=None",
    "delta_rule_step": f"q, k, v, beta, log_decay=None, *, state, {DEFERRED}, scale=None, {FUSED}, backend=None",
    "explain": "function, /, *args, **kwargs",
    "gated_rms_norm": "x, gate, weight, *, activation='silu', eps=1e-06, group_size=None, norm_before_gate=True, "
    "backend=None",
    "indexer_loss": "index_q, index_k, weights, indices, *, q, k, lse, scale=None, block=1, relu=True, stride=1, "
    f"pool=1, {SPANS}, reduction='mean', deterministic=False, backend=None",
    "linear_attention": f"q, k, v, log_decay=None, *, beta=None, scale=None, {STATES}, {MAMBA}, cu_seqlens=None, "
    "recompute=False, deterministic=False, backend=None",
    "linear_attention_step": f"q, k, v, log_decay=None, *, state, {DEFERRED}, beta=None, scale=None, {MAMBA}, "
    "backend=None",
    "pending_bytes": "key_heads, value_heads, key_size, value_size, *, dtype=torch.bfloat16, channel_gates=False, "
    "drafts=0, deterministic=False",
    "warm_up": "call, max_tokens, max_sequences=1",
    "scan": f"gates, inputs, *, dim=1, {STATES}, reverse=False, log_gates=False, cu_seqlens=None, "
    "deterministic=False, backend=None",
    "select_keys": "q, k, weights=None, *, count, groups=1, relu=True, stride=1, pool=1, first=0, last=0, within=None, "
    f"{SPANS}, lengths=None, pages=None, backend=None",
    "selective_scan": f"{SELECTIVE}, *, dt_bias=None, dt_softplus=False, {STATES}, cu_seqlens=None, seq_idx=None, "
    "recompute=False, deterministic=False, backend=None",
    "selective_scan_step": f"{SELECTIVE}, *, state, {PLACES}, out=None, dt_bias=None, dt_softplus=False, backend=None",
    "sparse_attention": f"q, k, v, indices, *, block=1, causal=True, scale=None, sinks=None, {SPANS}, "
    "return_lse=False, deterministic=False, backend=None",
    "sparse_attention_step": "q, k=None, v=None, *, indices, k_cache, v_cache, lengths, slots=None, pages=None, "
    "cu_seqlens=None, k_scale=None, v_scale=None, out=None, block=1, causal=True, scale=None, sinks=None, "
    "return_lse=False, backend=None",
    "distributed.attention": f"q, k, v, *, {SPLIT}, **options",
    "distributed.causal_conv": f"x, weight, bias=None, *, {SPLIT}, **options",
    "distributed.delta_rule": f"q, k, v, beta, log_decay=None, *, {SPLIT}, **options",
    "distributed.linear_attention": f"q, k, v, log_decay=None, *, beta=None, {SPLIT}, **options",
    "distributed.scan": f"gates, inputs, *, {SPLIT}, dim=1, **options",
    "distributed.selective_scan": f"{SELECTIVE}, *, {SPLIT}, **options",
    "hf.Report": "replaced=<factory>, left=<factory>",
    "hf.disable": "model",
    "hf.enable": "model, *, verify=None, group=None, deferred=False, deterministic=False",
    "nn.Attention": "width, heads, *, key_heads=None, head_size=None, window=None, rotary_base=10000.0, dropout=0.0",
    "nn.DeltaNet": DELTA_LAYER,
    "nn.GatedDeltaNet": DELTA_LAYER,
    "nn.KimiDeltaAttention": f"{DELTA_LAYER}, gate_bias=False, lower_bound=None",
    "nn.LatentAttention": "width, heads, *, latent_size=512, head_size=128, rotary_size=64, value_size=None, "
    "query_rank=None, rotary_base=10000.0, dropout=0.0, eps=1e-06",
    "nn.Batch": "slots, cu_seqlens=None, lengths=None, pages=None, initial_slots=None, token_slots=None, "
    "snapshot_counts=None, snapshot_slots=None, accepted=None",
    "nn.Mamba": "width, *, channels=None, state_size=16, dt_rank=None, conv_width=4",
    "nn.Mamba2": "width, heads, *, head_size=64, state_size=128, groups=1, conv_width=4, eps=1e-05",
    "compat.install": "*, without=()",
    "nn.RGLRU": "width, heads, *, state_size=None, conv_width=4",
}
DELTA_WEIGHTS = {"qkv.weight": (96, 32), "conv.weight": (96, 4), "beta.weight": (2, 32), "norm_weight": (16,)}
STATE_DICTS = {
    "Attention": {"qkv.weight": (96, 32)},
    "DeltaNet": DELTA_WEIGHTS,
    "GatedDeltaNet": DELTA_WEIGHTS | {"decay.weight": (2, 32), "gate.weight": (32, 32), "A_log": (2,), "dt_bias": (2,)},
    "KimiDeltaAttention": DELTA_WEIGHTS
    | {"decay.0.weight": (16, 32), "decay.1.weight": (32, 16), "gate.0.weight": (16, 32), "gate.1.weight": (32, 16)}
    | {"A_log": (2,), "dt_bias": (2, 16)},
    "LatentAttention": {"q.weight": (160, 32), "down.weight": (576, 32), "norm.weight": (512,), "up.weight": (64, 512)},
    "Mamba": {"inputs.weight": (64, 32), "conv.weight": (32, 4), "conv.bias": (32,), "selection.weight": (34, 32)}
    | {"dt.weight": (32, 2), "dt_bias": (32,), "A_log": (32, 16), "D": (32,)},
    "Mamba2": {"inputs.weight": (82, 32), "conv.weight": (48, 4), "conv.bias": (48,), "norm_weight": (32,)}
    | dict.fromkeys(("A_log", "dt_bias", "D"), (2,)),
    "RGLRU": {"branches.weight": (64, 32), "branches.bias": (64,), "conv.weight": (32, 4), "conv.bias": (32,)}
    | {"gate_weight": (2, 2, 16, 16), "gate_bias": (2, 1, 1, 32), "rate": (32,), "out.bias": (32,)},
}


def signature(function):
    parameters = [p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()]
    return str(inspect.Signature(parameters))[1:-1]


def test_names_and_keywords():
    modules = {"": seqmix, "distributed.": seqmix.distributed, "hf.": seqmix.hf, "nn.": seqmix.nn}
    modules["compat."] = seqmix.compat
    found = {
        prefix + name: signature(getattr(module, name)) for prefix, module in modules.items() for name in module.__all__
    }
    assert found == SIGNATURES


@pytest.mark.parametrize("name", STATE_DICTS)
def test_layers_calls_and_state_dicts(name):
    sizes = {"Mamba2": dict(head_size=16, state_size=8), "LatentAttention": dict(head_size=16)}
    options = dict(key_size=16) if "Delta" in name else sizes.get(name, {})
    layer = seqmix.nn.Mamba(32, channels=32) if name == "Mamba" else getattr(seqmix.nn, name)(32, 2, **options)
    assert signature(layer.forward) == "x, *, cu_seqlens=None, cache=None, group=None, shard_lengths=None"
    assert list(inspect.signature(layer.new_cache).parameters)[:2] == ["sequences", "capacity"]
    assert {key: x.shape for key, x in layer.state_dict().items()} == STATE_DICTS[name] | {"out.weight": (32, 32)}


def test_the_api_reference_is_current():
    assert api_reference.PAGE.read_text() == api_reference.page(), "run python -m tools.api_reference"


def test_every_operator_is_in_the_registry_and_its_back_ends_are_whole():
    pytest.importorskip("triton")
    for operator in OPERATORS.values():
        is_step = isinstance(operator, StepOperator)
        assert registry.entry(operator.name.removesuffix("_step")).on_hopper == ("hopper" in operator.modules)
        for name, module in operator.modules.items():
            training = protocols.EagerBackend if name == "eager" else protocols.PlanningBackend
            assert isinstance(backends.load(module), protocols.StepBackend if is_step else training), module


def test_private_apis_stand_in_one_file():
    allowed = {"_replace", "_asdict", "_fields", "_nested", "_global_mapping"}  # Python's and transformers'
    allowed |= {"_forward", "_forward_method"}  # vLLM's
    found = []
    for path in Path(seqmix.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())) if path.name != "private.py" else ():
            if isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[:2] != "__":
                is_own = ast.unparse(node.value) in ("self", "cls", "super()") or node.attr.startswith("_seqmix")
                found += [] if is_own or node.attr in allowed else [f"{path}: {ast.unparse(node)}"]
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                text = ast.unparse(node)
                found += [f"{path}: {text}"] * (("torch" in text and "._" in text) or "from triton." in text)
    assert not found
