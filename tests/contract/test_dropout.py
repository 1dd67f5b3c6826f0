import pytest
import torch
from torch.utils.checkpoint import checkpoint

import seqmix
from seqmix.ops.attention import dropout
from tests.support.targets import MAIN, ON_GPU, over


def mask_reader(target):
    """With q = 0 and v = identity, the output shows which weights were kept."""
    v = torch.eye(64, device=target.device, dtype=target.dtype)[None, :, None].expand(1, 64, 2, 64)
    return lambda: seqmix.attention(v * 0, v, v, dropout=0.5, backend=target.backend) > 0


@over(MAIN)
def test_each_call_draws_a_new_mask_that_the_seed_repeats(target):
    read = mask_reader(target)
    torch.manual_seed(0)
    first, second = read(), read()
    torch.manual_seed(0)
    assert torch.equal(read(), first)
    assert (first == second).float().mean().item() == pytest.approx(0.5, abs=0.03)


@over(ON_GPU)
def test_each_graph_replay_draws_a_new_mask(target):
    read, graph = mask_reader(target), torch.cuda.CUDAGraph()
    read()
    with torch.cuda.graph(graph):
        mask = read()
    graph.replay()
    first = mask.clone()
    graph.replay()
    assert (first == mask).float().mean().item() == pytest.approx(0.5, abs=0.03)


@over(MAIN)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_regenerates_the_same_mask(target, reentrant):
    case, grads = target.make.attention(dropout=0.5, backend=target.backend), []
    for wrap in (lambda f, q: f(q), lambda f, q: checkpoint(f, q, use_reentrant=reentrant)):
        torch.manual_seed(0)
        q = case["q"].clone().requires_grad_()
        wrap(lambda q: case(q=q), q).square().sum().backward()
        grads.append(q.grad)
    target.close(*grads)


@over(ON_GPU)
def test_distant_heads_of_a_long_sequence_differ(target):
    case = target.make.attention(lengths=(8192, 8192), heads=(1, 1), dropout=0.5, backend=target.backend)
    out = case(**{name: x.expand(1, 8192, 65, 64) for name, x in case.floats.items()})
    assert (out[:, :, 0] == out[:, :, 64]).float().mean() < 0.1


@pytest.mark.parametrize("seed", [(0, 0), (1, 0), (123456789, 2**32 - 1)])
@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_the_mask_looks_independent(seed, probability):
    """Each statistic would be a standard normal for independent draws."""
    i = torch.arange(1024)
    kept = dropout.kept(torch.tensor(seed), torch.arange(2)[:, None, None], i[:, None], i, probability)
    z = (kept.float() - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    squares = [z[:, n:, n:] * z[:, :-n, n:] * z[:, n:, :-n] * z[:, :-n, :-n] for n in (1, 2, 64)]
    for terms in (z, z[0] * z[1], *squares):
        assert abs(terms.sum() / terms.numel() ** 0.5) < 5
    for x in (z[0], z[0].T):  # between all pairs of rows, and of columns
        correlations = (x @ x.T / 32).fill_diagonal_(0)
        assert correlations.abs().max() < 7
        assert correlations.std().item() == pytest.approx(1, abs=0.02)
    spectrum = torch.fft.fft2(z[0]).abs().square() / 1024**2  # exponential, so about 14 at most
    assert spectrum.max() < 22
