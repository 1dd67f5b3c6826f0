from itertools import pairwise

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from seqmix import nn
from tests.support.targets import GPU

LAYERS = {
    "attention": lambda: nn.Attention(32, 4, key_heads=2, window=20),
    "latent": lambda: nn.LatentAttention(32, 4, latent_size=24, head_size=8, rotary_size=8, query_rank=16),
    "delta": lambda: nn.DeltaNet(32, 2, key_size=16, conv_width=2),
    "gated-delta": lambda: nn.GatedDeltaNet(32, 1, key_size=16, value_heads=2, value_size=24, beta_scale=2),
    "kda": lambda: nn.KimiDeltaAttention(32, 2, key_size=16),
    "mamba": lambda: nn.Mamba2(32, 4, head_size=8, state_size=16, groups=2),
    "mamba-1": lambda: nn.Mamba(32, channels=40, state_size=4),
    "rglru": lambda: nn.RGLRU(32, 2, state_size=48),
}
CHUNKED = "gated-delta", "kda", "mamba"
DEVICE = "cuda" if GPU else "cpu"
pytestmark = [pytest.mark.gpu] if GPU else []


@pytest.fixture(params=LAYERS)
def layer(request):
    torch.manual_seed(0)
    return LAYERS[request.param]().to(DEVICE)


def assert_close(got, want):
    torch.testing.assert_close(got, want, atol=2e-5, rtol=1e-4)


def test_packed_equals_solo_with_gradients(layer):
    x, bounds = torch.randn(1, 80, 32, device=DEVICE), [0, 2, 2, 47, 80]
    packed = layer(x, cu_seqlens=torch.tensor(bounds, device=DEVICE))
    solo = torch.cat([layer(x[:, start:end]) for start, end in pairwise(bounds)], 1)
    assert_close(packed, solo)
    for got, want in zip(*(torch.autograd.grad(y.square().sum(), layer.parameters()) for y in (packed, solo))):
        assert want.norm() > 0
        assert (got - want).norm() < 1e-3 * want.norm()


@torch.no_grad()
def test_a_prompt_and_then_steps_equal_one_pass(layer):
    x, cache = torch.randn(2, 50, 32, device=DEVICE), layer.new_cache(2, 50)
    assert_close(torch.cat([layer(part, cache=cache) for part in x.split([30, 1, 1, 3, 15], 1)], 1), layer(x))


@torch.no_grad()
@pytest.mark.parametrize("kind", CHUNKED)
def test_a_deferred_cache_gives_what_one_pass_does(kind):
    layer, x = LAYERS[kind]().to(DEVICE), torch.randn(2, 60, 32, device=DEVICE)
    cache = layer.new_cache(2, deferred=True)
    assert_close(torch.cat([layer(part, cache=cache) for part in x.split([25, *[1] * 20, 3, 12], 1)], 1), layer(x))
    before = {name: part.clone() for name, part in cache.items()}
    with pytest.raises(ValueError, match="pending"):
        layer(x, cache=cache | {"pending": cache["pending"][:, 16:]})
    with torch.enable_grad(), pytest.raises((ValueError, RuntimeError), match="grad"):
        layer(x, cache=cache)
    assert all(torch.equal(cache[name], before[name]) for name in cache)


@torch.no_grad()
@pytest.mark.parametrize("kind", CHUNKED)
def test_a_deferred_pool_forgets_rejected_drafts(kind):
    layer, (x, wrong) = LAYERS[kind]().to(DEVICE), torch.randn(2, 1, 14, 32, device=DEVICE)
    pool = layer.new_cache(2, deferred=True, drafts=2)

    def serve(tokens, accepted=None):
        slots, bounds, lengths = (torch.tensor(y, device=DEVICE) for y in ([1], [0, tokens.shape[1]], [0]))
        count = None if accepted is None else torch.tensor([accepted], device=DEVICE)
        return layer.serve(tokens, pool, nn.Batch(slots, bounds, lengths, accepted=count))

    serve(x[:, :9])
    serve(torch.cat([x[:, 9:11], wrong[:, :1]], 1), 1)
    assert_close(serve(x[:, 11:], 2), layer(x)[:, 11:])


@pytest.mark.parametrize("kind", ["latent", "mamba-1", "rglru"])
def test_a_deterministic_layer_with_no_such_step_refuses_a_cache(kind):
    layer, x = LAYERS[kind]().to(DEVICE), torch.randn(1, 9, 32, device=DEVICE)
    want, layer.deterministic = layer(x), True
    assert_close(layer(x), want)
    with pytest.raises(ValueError, match="cache must be None for a deterministic"):
        layer(x, cache=layer.new_cache(1, 9))


@torch.no_grad()
def test_packed_prompts_fill_a_cache(layer):
    x, cache = torch.randn(2, 31, 32, device=DEVICE), layer.new_cache(2, 31)
    layer(torch.cat([x[:1, :30], x[1:, :7]], 1), cu_seqlens=torch.tensor([0, 30, 37], device=DEVICE), cache=cache)
    assert_close(layer(x[[0, 1], [30, 7], None], cache=cache)[:, 0], layer(x)[[0, 1], [30, 7]])


def test_a_bad_call_leaves_the_cache_unchanged(layer):
    cache = layer.new_cache(2, 8)
    for name, x in (("cache", torch.ones(3, 1, 32)), ("x", torch.ones(2, 1, 31))):
        with pytest.raises(ValueError, match=f"^{name}"):
            layer(x.to(DEVICE), cache=cache)
    assert not any(part.any() for part in cache.values())


def test_rotary_attention_matches_complex_rotation():
    layer, x = nn.Attention(16, 2), torch.randn(1, 9, 16)
    q, k, v = layer.qkv(x).view(1, 9, 3, 2, 8).permute(2, 0, 3, 1, 4)
    turns = torch.polar(torch.ones(9, 4), torch.arange(9.0)[:, None] * 10000 ** -(torch.arange(4) / 4))
    q, k = (torch.view_as_real(torch.complex(*y.chunk(2, -1)) * turns).flatten(-2) for y in (q, k))
    want = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    assert_close(layer(x), layer.out(want.transpose(1, 2).flatten(2)))


class Bent(torch.nn.Module):
    """An adapter that is not linear."""

    def __init__(self, base):
        super().__init__()
        self.base = base

    def forward(self, x):
        return self.base(x + x.tanh())


@torch.no_grad()
@pytest.mark.parametrize("adapter", [None, "lora", "bent", "hook"])
def test_latent_prefills_and_steps_go_on_from_a_cache_with_any_adapter(adapter):
    layer, x = LAYERS["latent"](), torch.randn(2, 300, 32, device=DEVICE)
    if adapter == "lora":
        peft = pytest.importorskip("peft")
        peft.inject_adapter_in_model(peft.LoraConfig(target_modules=["up"], init_lora_weights=False), layer)
    elif adapter == "bent":
        layer.up = Bent(layer.up)
    elif adapter == "hook":
        layer.up.register_forward_hook(lambda module, given, out: out.relu())
    cache = layer.to(DEVICE).new_cache(2, 300)
    assert_close(torch.cat([layer(part, cache=cache) for part in x.split([140, 1, 150, 9], 1)], 1), layer(x))


@torch.no_grad()
@pytest.mark.parametrize("prompt", [20, 600])
def test_a_latent_layer_serves_a_ragged_batch_on_pages(prompt):
    layer, x = LAYERS["latent"]().to(DEVICE), torch.randn(2, prompt + 1, 32, device=DEVICE)
    pool, pages = layer.new_cache(80, 16), torch.randperm(80, device=DEVICE).view(2, 40)
    pages = torch.cat([pages, pages[:1] * 0 - 1])

    def serve(parts, lengths):
        bounds = torch.tensor([0, *map(len, parts)], device=DEVICE).cumsum(0)
        batch = nn.Batch(pages[:, 0], bounds, torch.tensor(lengths, device=DEVICE), pages)
        return layer.serve(torch.cat(parts)[None], pool, batch)[0].split(list(map(len, parts)))

    serve([x[0, :prompt], x[1, :3], x[1, :0]], [0, 0, 0])
    decoded, prefilled, padding = serve([x[0, prompt:], x[1, 3:], x[1, :2]], [prompt, 3, 0])
    assert_close((decoded, prefilled), (layer(x)[0, prompt:], layer(x)[1, 3:]))
    assert not padding.any()


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("each_module", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_a_layer_from_the_meta_device_is_like_a_fresh_one(name, each_module):
    def summary(layers):
        values = zip(*(x.parameters() for x in layers))
        return [torch.stack(x).float().flatten().quantile(torch.tensor([0.1, 0.5, 0.9])) for x in values]

    def from_meta():
        with torch.device("meta"):
            layer = LAYERS[name]().bfloat16()
        for x in layer.to_empty(device="cpu").parameters():
            x.detach().fill_(torch.nan)
        for module in layer.modules() if each_module else [layer]:
            if list(module.parameters(recurse=False)) or module is layer:
                module.reset_parameters()
        assert all(x.isfinite().all() for x in layer.parameters())
        return layer

    torch.manual_seed(0)
    for got, want in zip(summary([from_meta() for _ in range(300)]), summary([LAYERS[name]() for _ in range(300)])):
        assert (got - want).abs().max() <= 0.2 * (want[2] - want[0])


@pytest.mark.parametrize("how", ["plain", "reentrant", "compiled"])
def test_a_cache_is_refused_under_checkpointing(layer, how):
    x, cache = torch.randn(2, 20, 32, device=DEVICE, requires_grad=True), layer.new_cache(2, 50)
    torch.compiler.reset()
    call = torch.compile(layer, backend="aot_eager") if how == "compiled" else layer
    out = checkpoint(lambda y: call(y, cache=cache).square(), x, use_reentrant=how == "reentrant")
    once = {name: part.clone() for name, part in cache.items()}
    with pytest.raises(RuntimeError, match="^cache .*checkpointing"):
        out.sum().backward()
    torch.testing.assert_close(cache, once, rtol=0, atol=0)


def test_a_cache_made_inside_a_checkpoint_is_allowed():
    layer, x = LAYERS["gated-delta"]().to(DEVICE), torch.randn(2, 20, 32, device=DEVICE, requires_grad=True)
    out = checkpoint(lambda y: layer(y, cache=layer.new_cache(2)), x, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (out, layer(x))))


def test_a_call_that_fails_late_leaves_the_cache_unchanged(layer):
    cache, x = layer.new_cache(2, 50), torch.randn(2, 20, 32, device=DEVICE)
    if isinstance(layer, (nn.Attention, nn.LatentAttention)):
        layer, x = layer.bfloat16(), x.bfloat16()
    else:
        layer.out.bfloat16()
    with pytest.raises((TypeError, RuntimeError)):
        layer(x, cache=cache)
    assert not any(part.any() for part in cache.values())


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(nn.GatedDeltaNet, x) for x in ({"key_size": 9999}, {"value_size": 9999}, {"eps": -1}, {"beta_scale": "2"})],
        *[(nn.Attention, x) for x in ({"head_size": 9998}, {"window": 0}, {"dropout": 1}, {"rotary_base": -1.0})],
        *[(nn.LatentAttention, x) for x in ({"latent_size": 513}, {"rotary_size": 66}, {"rotary_size": 3})],
        (nn.RGLRU, {"conv_width": 4.5}),
    ],
)
def test_a_bad_option_is_refused_when_the_layer_is_built(kind, options):
    with pytest.raises((ValueError, TypeError), match=f"^{next(iter(options))} .*, got "):
        kind(32, 2, **options)


@pytest.mark.parametrize("kind", [nn.Attention, nn.KimiDeltaAttention, nn.RGLRU])
def test_numpy_sizes(kind):
    layer = kind(np.int64(32), np.int32(2))
    assert layer(torch.ones(1, 3, 32), cache=layer.new_cache(np.int64(1), np.int64(3))).shape == (1, 3, 32)
