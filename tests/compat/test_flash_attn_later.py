"""FlashAttention-3 and 4, and flash-attn's small functions."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F

from seqmix.compat import fla, flash_attn_3, flash_attn_4, residual_norms, rotary
from seqmix.compat.flash_attn import blocks, flash_attn_with_kvcache, small
from seqmix.verify import oracle
from seqmix.verify.cases import Maker

assert_close = torch.testing.assert_close


@pytest.fixture
def make():
    return Maker(torch.float64)


def test_dense_calls_and_the_latent(make):
    q, k, v, qv, sinks = *make.normal(2, 2, 9, 2, 8), *make.normal(2, 2, 9, 2, 16), make.normal(2)
    want = oracle.attention(q, k, v, causal=True, window=(3, 0), return_lse=True)
    assert_close(flash_attn_3.flash_attn_func(q, k, v, None, True, window_size=(3, -1), return_attn_probs=True), want)
    assert_close(flash_attn_4.flash_attn_func(q, k, v, window_size=(3, 0), return_lse=True), want)
    assert_close(flash_attn_4.flash_attn_func(q, k, v, learnable_sink=sinks)[0], oracle.attention(q, k, v, sinks=sinks))
    scores = (torch.einsum("bqhd,bkhd->bhqk", q, k) + torch.einsum("bqhd,bkhd->bhqk", qv, v)) / 24**0.5
    want = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(3), v)
    assert_close(flash_attn_3.flash_attn_func(q, k, v, qv=qv), want)
    assert_close(flash_attn_4.flash_attn_func(q, k, v, qv, return_lse=True), (want, scores.logsumexp(3).mT))


@pytest.mark.parametrize("chunk", [0, 4])
def test_used_lengths_and_chunks_with_gradients(make, chunk):
    q, k, v = (x.requires_grad_() for x in (make.normal(12, 2, 8), *make.normal(2, 20, 1, 8)))
    bounds, bounds_k, used, used_k = (torch.tensor(x) for x in ([0, 5, 12], [0, 9, 20], [3, 7], [9, 8]))
    got = flash_attn_3.flash_attn_varlen_func(
        q, k, v, bounds, bounds_k, 7, 11, used, used_k, causal=True, attention_chunk=chunk
    )
    parts = []
    for (start, end), first, n, keys in zip(pairwise(bounds), bounds_k, used, used_k):
        places = torch.arange(n) + keys - n
        ranges = torch.stack([places // chunk * chunk if chunk else 0 * places, places + 1], 1)[None]
        own = q[None, start : start + n], *(x[None, first : first + keys] for x in (k, v))
        parts.append(F.pad(oracle.attention(*own, key_ranges=ranges)[0], (0, 0, 0, 0, 0, end - start - n)))
    assert_close(*([x, *torch.autograd.grad(x.square().sum(), (q, k, v))] for x in (got, torch.cat(parts))))
    with pytest.raises(ValueError, match="^seqused_k"):
        flash_attn_3.flash_attn_varlen_func(q, k, v, bounds, bounds_k, 7, 11, used, used_k + 1)


def test_pages_and_a_dense_batch_with_used_keys(make):
    q, (k, v), used = make.normal(2, 3, 2, 8), make.normal(2, 2, 8, 2, 8), torch.tensor([8, 5])
    want = torch.cat(
        [oracle.attention(q[i, None], k[i, None, :n], v[i, None, :n], causal=True) for i, n in enumerate(used)]
    )
    assert_close(flash_attn_4.flash_attn_varlen_func(q, k, v, seqused_k=used, causal=True)[0], want)
    paged, table = (k.view(4, 4, 2, 8), v.view(4, 4, 2, 8)), torch.arange(4).view(2, 2)
    assert_close(flash_attn_4.flash_attn_varlen_func(q, *paged, seqused_k=used, page_table=table, causal=True)[0], want)
    bounds = torch.tensor([0, 3, 6])
    found = blocks._flash_attn_varlen_forward(
        q.flatten(0, 1), *paged, bounds, bounds, 3, 8, 0.0, None, True, block_table=table, seqused_k=used
    )
    assert_close(found[0], want.flatten(0, 1))
    with pytest.raises(ValueError, match="^page_table"):
        flash_attn_4.flash_attn_varlen_func(q.requires_grad_(), *paged, seqused_k=used, page_table=table)


@pytest.mark.parametrize("causal", [False, True])
def test_a_packed_step_is_the_second_versions_dense_one(make, causal):
    (q, k, v), caches, (cos, sin) = make.normal(3, 2, 3, 2, 8), make.normal(2, 2, 12, 2, 8), make.normal(2, 12, 2)
    options = dict(rotary_cos=cos, rotary_sin=sin, cache_seqlens=torch.tensor([2, 9]), causal=causal)
    copies, bounds = caches.clone(), torch.tensor([0, 3, 6])
    want = flash_attn_with_kvcache(q, *copies, k, v, **options)
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    got = flash_attn_3.flash_attn_with_kvcache(
        q, *caches, k, v, cu_seqlens_q=bounds, cu_seqlens_k_new=bounds.clone(), **options
    )
    assert_close((got, caches), (want.flatten(0, 1), copies))


@pytest.mark.parametrize("joined", [False, True])
def test_latent_decoding(make, joined):
    rows, q, qv = make.normal(2, 7, 1, 24), make.normal(2, 1, 4, 8), make.normal(2, 1, 4, 16)
    cache = F.pad(rows[:, :6], (0, 0, 0, 0, 0, 3))
    v_cache, k_cache = (x if joined else x.clone() for x in cache.split([16, 8], 3))
    v, k = rows[:, 6:].split([16, 8], 3)
    got = flash_attn_3.flash_attn_with_kvcache(q, k_cache, v_cache, k, v, qv, cache_seqlens=6)
    assert_close(got, oracle.attention(torch.cat([qv, q], 3), rows, rows[..., :16]))
    assert torch.equal(torch.cat([v_cache, k_cache], 3)[:, :7], rows)


def test_the_other_private_functions(make):
    *leaves, d_out = make.normal(4, 9, 2, 8)
    bounds, leaves = torch.tensor([0, 4, 9]), [x.requires_grad_() for x in leaves]
    want = oracle.attention(*(x[None] for x in leaves), causal=True, cu_seqlens=bounds)[0]
    d_want, found = torch.autograd.grad(want, leaves, d_out), torch.empty(3, 9, 2, 8, dtype=make.dtype).unbind()
    out, lse, *_ = flash_attn_3._flash_attn_forward(*leaves, cu_seqlens_q=bounds, cu_seqlens_k=bounds, causal=True)
    flash_attn_3._flash_attn_backward(
        d_out, *leaves, out, lse, bounds, bounds, None, None, 5, 5, *found, is_causal=True
    )
    assert_close((out, *found), (want, *d_want))
    options = bounds, bounds, None, 5, 5, 0.0, 8**-0.5, False, True, -1, -1, 0.0, False, None, None
    assert_close(blocks.varlen_bwd(d_out, *leaves, out, lse, None, None, None, *options)[:3], d_want)


def test_what_is_lacking_is_refused_by_name(make):
    q = make.normal(1, 3, 1, 8)
    for function, name in ((flash_attn_3.flash_attn_func, "k_descale"), (flash_attn_4.flash_attn_func, "score_mod")):
        with pytest.raises(ValueError, match=f"^{name}"):
            function(q, q, q, **{name: q})


def test_the_residual_norms(make):
    (x, residual, x1), (weight, bias) = make.normal(3, 5, 8), make.normal(2, 8)
    y, total, kept, kept1 = residual_norms.layer_norm_fn(
        x, weight, bias, residual, x1, dropout_p=0.5, prenorm=True, return_dropout_mask=True
    )
    assert_close(total, 2 * (x * kept + x1 * kept1) + residual)
    assert_close(y, F.layer_norm(total, (8,), weight, bias, 1e-6))
    y, total = residual_norms.RMSNorm(8, zero_centered_weight=True)(x.half(), prenorm=True, residual_in_fp32=True)
    assert_close((y, total), (F.rms_norm(total, (8,), eps=1e-5).half(), x.half().float()))
    got = residual_norms.dropout_add_rms_norm(x, residual, weight, None, 0.0, 1e-5, layerscale=bias)
    assert_close(got, F.rms_norm(x * bias + residual, (8,), weight, 1e-5))


def test_the_cross_entropy(make):
    logits, labels = make.normal(5, 7), torch.tensor([1, -100, 6, 0, 3])
    loss, z_loss = small.CrossEntropyLoss(label_smoothing=0.1, logit_scale=2, lse_square_scale=0.3, return_z_loss=True)(
        logits, labels
    )
    assert_close(z_loss, 0.3 * (2 * logits[labels >= 0]).logsumexp(1).square().mean())
    assert_close(loss, F.cross_entropy(2 * logits, labels, label_smoothing=0.1) + z_loss)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_rotary_module(interleaved):
    qkv, module, offsets = (
        torch.randn(2, 5, 3, 2, 8),
        rotary.RotaryEmbedding(8, interleaved=interleaved),
        torch.tensor([0, 4]),
    )
    angles = (offsets[:, None] + torch.arange(5))[..., None, None, None] * 1e4 ** (-torch.arange(4) / 4)
    angles = angles.repeat_interleave(2, -1) if interleaved else torch.cat([angles, angles], -1)
    want = qkv.clone()
    want[:, :, :2] = (qkv * angles.cos() + rotary.rotate_half(qkv, interleaved) * angles.sin())[:, :, :2]
    assert_close(module(qkv[:, :, 0].clone(), qkv[:, :, 1:].clone(), offsets), (want[:, :, 0], want[:, :, 1:]))
    assert module(qkv, seqlen_offset=offsets) is qkv
    assert_close(qkv, want)


def test_delta_product(make):
    q, (k, v), g, beta = (
        make.normal(1, 4, 1, 3),
        make.normal(2, 1, 8, 1, 3) / 2,
        -make.normal(1, 4, 1).abs(),
        make.normal(1, 8, 1).sigmoid(),
    )
    got, final = fla.chunk_gated_delta_product(q, k, v, g, beta, 2, 1.0, None, True, cu_seqlens=torch.tensor([0, 1, 4]))
    for t in range(4):
        state = torch.zeros(3, 3, dtype=q.dtype) if t < 2 else state * g[0, t].exp()  # noqa: F821
        for i in (2 * t, 2 * t + 1):
            state = state + beta[0, i] * torch.outer(k[0, i, 0], v[0, i, 0] - k[0, i, 0] @ state)
        assert_close(got[0, t, 0], q[0, t, 0] @ state)
    assert_close(final[1, 0], state)
