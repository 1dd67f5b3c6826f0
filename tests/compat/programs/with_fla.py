"""fla's own layers and models on seqmix, on a CPU. With the argument "late", fla is imported before the installing."""

import copy
import importlib
import sys
from unittest import mock

import torch
import torch.nn.functional as F

import seqmix
from seqmix.compat.fla import convert_layer, modules

SMALL = dict(hidden_size=32, num_heads=2, head_dim=16)


def close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-3)


def naive(kind):
    """fla's definitions, behind the keywords with which its layers call the kernels."""
    ops = importlib.import_module(f"fla.ops.{kind}")

    def call(q, k, v, g, beta, A_log, dt_bias, **_):
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        if kind == "kda":
            return ops.naive_recurrent_kda(q, k, v, ops.naive_kda_gate(g, A_log, dt_bias), beta.sigmoid())
        return ops.naive_recurrent_gated_delta_rule(q, k, v, beta.sigmoid(), ops.naive_gdn_gate(g, A_log, dt_bias))

    return call


def losses(model, tokens):
    optimizer, found = torch.optim.SGD(model.parameters(), 0.3), []
    for _ in range(4):
        found.append(model(tokens, labels=tokens).loss)
        found[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(found)


def check_models(models):
    tokens = torch.randint(64, (2, 70))
    for name, layer, kind in (("GatedDeltaNet", "gated_deltanet", "gated_delta_rule"), ("KDA", "kda", "kda")):
        config = getattr(models, f"{name}Config")(**SMALL, num_hidden_layers=2, vocab_size=64, intermediate_size=48)
        ours = getattr(models, f"{name}ForCausalLM")(config)
        plain = copy.deepcopy(ours)
        with mock.patch.object(seqmix, "delta_rule", wraps=seqmix.delta_rule) as spy:
            got = losses(ours, tokens)
        with mock.patch(f"fla.layers.{layer}.chunk_{kind}", naive(kind)):
            close(got, losses(plain, tokens))
        assert spy.call_count == 8 and got[-1] < got[0]
        close(list(ours.parameters()), list(plain.parameters()))
        with torch.no_grad():
            cache = ours.eval()(tokens[:, :-1], use_cache=True).past_key_values
            last = ours(tokens[:, -1:], past_key_values=cache, use_cache=True).logits
            close(last, ours(tokens).logits[:, -1:])


def check_conversion(layers):
    x = torch.randn(2, 70, 32)
    for layer in (
        layers.DeltaNet(hidden_size=32, num_heads=2, allow_neg_eigval=True),
        layers.GatedDeltaNet(**SMALL, num_v_heads=4, conv_bias=True),
        layers.KimiDeltaAttention(**SMALL),
        layers.KimiDeltaAttention(**SMALL, expand_v=2, lower_bound=-5.0, conv_size=3),
    ):
        close(convert_layer(layer)(x), layer(x)[0])


def check_modules(theirs):
    """The modules that stand in where fla is not installed."""
    x, bounds = torch.randn(1, 9, 2, 8), torch.tensor([0, 4, 9])
    for name, sizes, tensors, options in (
        ("ShortConvolution", (16, 4), [x.flatten(2)], dict(output_final_state=True, cu_seqlens=bounds)),
        ("FusedRMSNormGated", (8,), [x, x.flip(1)], {}),
        ("RMSNorm", (8,), [x, x.flip(1)], dict(prenorm=True)),
        ("RotaryEmbedding", (4,), [x, x.flip(1)], dict(seqlen_offset=3, cu_seqlens=bounds)),
    ):
        real, ours = getattr(theirs, name)(*sizes), getattr(modules, name)(*sizes)
        ours.load_state_dict(real.state_dict())
        close(ours(*tensors, **options), real(*tensors, **options))
    angles, definition = torch.randn(9, 3), importlib.import_module("fla.modules.rotary.ops").rotary_embedding_ref
    for interleaved in (False, True):
        tables = angles.cos(), angles.sin(), interleaved
        close(modules.rotary_embedding(x, *tables), definition(x, *tables))
    close(modules.l2norm(x), F.normalize(x, dim=-1))


if __name__ == "__main__":
    torch.manual_seed(0)
    if "late" in sys.argv:
        importlib.import_module("fla")
    print(seqmix.compat.install()["fla"])
    check_models(importlib.import_module("fla.models"))
    check_conversion(importlib.import_module("fla.layers"))
    check_modules(importlib.import_module("fla.modules"))
