"""Bad arguments get an error that names them and says what they were."""

import subprocess
import sys
import warnings

import pytest
import torch

import seqmix
from seqmix.verify import steps
from seqmix.verify.cases import Maker
from tests.support.targets import TRITON, needs_gpu

Z = torch.zeros
BOUNDS = torch.tensor([0, 70])
BAD = {
    "attention": [
        ("q", {"q": [1.0]}),
        ("q", {"q": Z(1, 70, 2, 64, dtype=torch.int32)}),
        ("q", {"q": Z(70, 2, 64)}),
        ("q", {"q": Z(1, 70, 3, 64)}),
        ("q", {"q": Z(1, 70, 2, 584), "k": Z(1, 70, 2, 584)}),
        ("k", {"k": Z(1, 70, 2, 64).half()}),
        ("k", {"k": Z(1, 70, 2, 64, device="meta")}),
        ("k", {"k": Z(1, 70, 2, 32)}),
        ("v", {"v": Z(1, 71, 2, 64)}),
        *[("dropout", {"dropout": value}) for value in (-0.1, 1, float("nan"), "0.1")],
        *[("window", {"window": value}) for value in (0, (1, 2, 3), (-2, 0), 1.5)],
        ("scale", {"scale": float("inf")}),
        ("scale", {"scale": 1e39}),
        *[("softcap", {"softcap": value}) for value in (-1, 1e39, 1e-50)],
        ("sinks", {"sinks": Z(3)}),
        ("alibi_slopes", {"alibi_slopes": Z(2, 2)}),
        ("key_ranges", {"key_ranges": Z(1, 70, 2)}),
        ("key_ranges", {"key_ranges": Z(1, 70).long()}),
        ("key_mask", {"key_mask": Z(1, 70).long()}),
        ("key_mask", {"key_mask": Z(1, 71).bool()}),
        ("block_mask", {"block_mask": Z(1, 1).bool()}),
        ("block_mask", {"block_mask": seqmix.BlockMask(Z(2, 1).bool())}),
        ("block_mask", {"block_mask": seqmix.BlockMask(Z(3, 1, 1).bool())}),
        ("block_mask", {"block_mask": seqmix.BlockMask(Z(1, 1).bool(), 16), "cu_seqlens": BOUNDS}),
        ("cu_seqlens", {"cu_seqlens": [0, 70]}),
        ("cu_seqlens_k", {"cu_seqlens_k": BOUNDS}),
        ("cu_seqlens_k", {"cu_seqlens": BOUNDS, "cu_seqlens_k": torch.tensor([0, 1, 70])}),
        ("cu_seqlens_k", {"cu_seqlens": BOUNDS, "k": Z(1, 9, 2, 64), "v": Z(1, 9, 2, 64)}),
        ("backend", {"backend": "cuda"}),
    ],
    "delta_rule": [
        ("v", {"q": Z(1, 70, 2, 64), "k": Z(1, 70, 2, 64)}),
        ("k", {"k": Z(1, 70, 1, 32)}),
        ("beta", {"beta": Z(1, 70)}),
        ("beta", {"beta": None}),
        ("log_decay", {"log_decay": Z(1, 70, 1, 1)}),
        ("initial_state", {"initial_state": Z(2, 1, 64, 64)}),
        ("beta_scale", {"beta_scale": 2}),
        ("A_log", {"A_log": Z(2)}),
        ("A_log", {"A_log": Z(1), "log_decay": None}),
        ("dt_bias", {"dt_bias": Z(1)}),
        ("dt_bias", {"A_log": Z(1), "dt_bias": Z(64)}),
        ("lower_bound", {"A_log": Z(1), "lower_bound": 5}),
        ("lower_bound", {"A_log": Z(1), "lower_bound": -1e39}),
    ],
    "scan": [
        ("gates", {"gates": Z(2, 37, 4)}),
        ("dim", {"dim": 3}),
        ("dim", {"dim": 0, "cu_seqlens": BOUNDS}),
        ("cu_seqlens", {"cu_seqlens": BOUNDS}),
        ("initial_state", {"initial_state": Z(2, 37)}),
    ],
    "beta_sigmoid": [("x", {"x": Z(3).long()}), ("scale", {"scale": None})],
    "gated_rms_norm": [("eps", {"eps": -1}), ("eps", {"eps": 1e39})],
}


@pytest.mark.parametrize(("operator", "name", "changes"), [(op, *row) for op, rows in BAD.items() for row in rows])
def test_the_error_names_the_argument(operator, name, changes):
    with pytest.raises((ValueError, TypeError), match=rf"^{name} .*, got "):
        getattr(Maker(), operator)()(**changes)


@pytest.mark.parametrize(
    ("name", "blocks", "size"),
    [("blocks", Z(2, 2), 16), ("blocks", Z(2).bool(), 16), ("block_size", Z(2, 2).bool(), (16, 24))],
)
def test_a_bad_block_mask(name, blocks, size):
    with pytest.raises((ValueError, TypeError), match=rf"^{name} .*, got "):
        seqmix.BlockMask(blocks, size)


def stepping(operator):
    make, T = Maker(), torch.tensor
    if operator == "paged":  # two sequences of 20 cached keys, in pages of 16
        step = steps.as_step(make.attention(2, (1, 1)))
        caches = {name: make.normal(4, 16, 2, 64) for name in ("k_cache", "v_cache")}
        return step.with_(**caches, lengths=T([20, 20]), pages=T([[0, 1], [2, 3]]))
    cases = {"attention": make.attention(2, (2, 9)), "delta": make.delta_rule(2, 2, state=True)}
    return steps.as_step(cases.get(operator, make.causal_conv((2, 2, 4), state=True)))


SHARED = Z(2, 9, 2, 64)


@pytest.mark.parametrize(
    ("operator", "name", "changes"),
    [
        ("paged", "pages", dict(pages=[[-1, 1], [2, 3]])),
        ("paged", "pages", dict(pages=[[0, -1], [2, 3]])),
        ("paged", "pages", dict(pages=[[0, 1], [2, 1]])),
        ("attention", "v_cache", dict(k_cache=SHARED, v_cache=SHARED)),
        ("attention", "v_cache", dict(k_cache=SHARED, v_cache=SHARED[:])),
        *[(operator, "slots", dict(slots=[1, 1])) for operator in ("attention", "delta", "conv")],
        *[(operator, "token_slots", dict(token_slots=[[0, 0], [-1, 0]])) for operator in ("delta", "conv")],
        ("delta", "token_slots", dict(token_slots=[[-1, 1], [-1, -1]])),
    ],
)
def test_steps_whose_writes_would_collide_or_be_lost(operator, name, changes):
    step = stepping(operator).with_(**{key: torch.as_tensor(x) for key, x in changes.items()})
    before = {key: x.clone() for key, x in step.floats.items()}
    with pytest.raises(ValueError, match=rf"^{name} .*, got "):
        step()
    torch.testing.assert_close(step.floats, before, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "changes", [dict(pages=[[0, 1], [-1, -1]]), dict(pages=[[-1, 1], [2, 3]], window=5), dict(pages=[[0, 1], [0, 3]])]
)
def test_pages_may_be_padding_freed_or_shared(changes):
    pages = torch.tensor(changes["pages"])
    want = stepping("paged")(window=changes.get("window"))
    assert torch.equal(stepping("paged")(pages=pages, window=changes.get("window"))[0], want[0])


def test_a_forced_back_end_says_why_it_cannot_serve(monkeypatch):
    monkeypatch.setenv("SEQMIX_BACKEND", "triton")
    with pytest.raises(ValueError, match="'triton' cannot serve this call: .*(float64|GPU|installed)"):
        Maker(torch.float64).scan()()
    assert Maker(torch.float64).scan()(backend="eager").dtype == torch.float64


@pytest.mark.skipif(not TRITON, reason="needs Triton")
def test_triton_refuses_heads_that_pass_a_small_gpus_shared_memory():
    from tests.support import offline  # it imports Triton

    narrow, wide = Z(1, 64, 1, 256), Z(1, 64, 1, 512)
    with offline.planning_for("sm_89"):
        assert seqmix.explain(seqmix.attention, narrow, narrow, wide, backend="triton").forward.backend == "triton"
        with pytest.raises(ValueError, match="too little shared memory"):
            seqmix.explain(seqmix.attention, wide, wide, wide, backend="triton")


@needs_gpu
@pytest.mark.gpu
@pytest.mark.skipif(not TRITON, reason="needs Triton")
def test_falling_to_eager_on_a_gpu_warns_once():
    case = Maker(torch.float64, "cuda").beta_sigmoid()
    with pytest.warns(UserWarning, match="float64"):
        case()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        case()


def test_importing_loads_neither_triton_nor_cuda():
    code = (
        "import sys, torch; before = set(sys.modules); import seqmix, seqmix.compat.fla; "
        "loaded = [name for name in set(sys.modules) - before if name.startswith(('triton', 'cuda'))]; "
        "sys.exit(torch.cuda.is_initialized() or bool(loaded))"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
