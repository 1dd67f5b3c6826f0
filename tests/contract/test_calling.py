"""Layouts, sizes, streams and threads."""

import contextlib
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from seqmix.verify import compare
from tests.support.layouts import LAYOUTS, laid_out
from tests.support.samples import over_operators, per_token, sample
from tests.support.targets import MAIN, ON_GPU, large, over


def assert_alike(target, got, want):
    for name in want:
        target.close(got[name], want[name])


@over(MAIN)
@over_operators
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strided_inputs(target, operator, layout):
    case = sample(operator, target, 40, 2)
    assert_alike(target, compare.evaluate(laid_out(case, layout)), compare.evaluate(case))


@over(MAIN)
@over_operators
def test_output_gradients_with_stride_zero(target, operator):
    case = sample(operator, target)
    leaves = [x.requires_grad_() for x in case.floats.values()]
    results = case()
    got = torch.autograd.grad(results[0].sum() + results[1].sum(), leaves, retain_graph=True)
    want = torch.autograd.grad(results, leaves, [torch.ones_like(x) for x in results])
    assert_alike(target, dict(enumerate(got)), dict(enumerate(want)))


@over(MAIN)
@over_operators
def test_inputs_are_left_unchanged(target, operator):
    case = sample(operator, target)
    before = {name: x.clone() for name, x in case.floats.items()}
    compare.evaluate(case)
    assert all(torch.equal(x, case[name]) for name, x in before.items())


@over(MAIN)
@pytest.mark.parametrize("operator", ["attention", "gated-delta"])
def test_an_integer_scale(target, operator):
    case = sample(operator, target)
    assert torch.equal(case(scale=1)[0], case(scale=1.0)[0])


@over(ON_GPU)
@over_operators
@large
def test_offsets_beyond_32_bits(target, operator):
    case = sample(operator, target, 65536)
    projection, views, used = target.tensor(0).new_zeros(1, 65536, 36864), {}, 0
    for name, x in per_token(case).items():
        if x.dtype == target.dtype:
            views[name] = projection[..., used : used + x[0, 0].numel()].view_as(x).copy_(x)
            used += 256
    assert_alike(target, compare.evaluate(case.with_(**views)), compare.evaluate(case))


@over(ON_GPU)
@pytest.mark.parametrize("operator", ["attention", "delta_rule"])
@large
def test_more_programs_than_a_grid_axis_holds(target, operator):
    case = getattr(target.make, operator)(2049, (3, 3) if operator == "attention" else 3, (32, 32), (16, 16))
    few = case.with_(**{name: x[::1024] for name, x in case.floats.items()})
    got = compare.evaluate(case, lambda **arguments: case(**arguments, backend=target.backend)[::1024])
    for name, want in compare.expected(few).items():
        target.close(got[name] if name == "out" else got[name][::1024], want, floor=0.1)


@over(ON_GPU)
@over_operators
def test_new_lengths_compile_nothing(target, operator, monkeypatch):
    import triton

    for length in (1, 2, 16, 17, 144, 145):
        compare.evaluate(sample(operator, target, length, 2))
    compiled = []
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_post_compile_hook", lambda **details: compiled.append(details["repr"])
    )
    monkeypatch.setattr("triton.runtime.jit.serialize_specialization_data", lambda *args: "")
    for length in range(20, 320, 3):
        compare.evaluate(sample(operator, target, length, 2 + length % 3))
    assert compiled == []


@over(ON_GPU)
@over_operators
def test_side_streams_in_two_threads(target, operator):
    case = sample(operator, target, 200)
    want = case()[0]
    torch.cuda.synchronize()

    def run(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            copies = {name: torch.zeros_like(x) for name, x in case.floats.items()}
            torch.cuda._sleep(10**7)  # a kernel on the wrong stream would see the zeros
            results = [case(**{name: x.copy_(case[name]) for name, x in copies.items()})[0] for _ in range(20)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(2) as pool:
        assert all(torch.equal(got, want) for results in pool.map(run, range(2)) for got in results)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@over(ON_GPU)
@over_operators
def test_a_gpu_that_is_not_current(target, operator):
    case = sample(operator, target)
    assert torch.equal(case(**{name: x.to("cuda:1") for name, x in case.floats.items()})[0].cpu(), case()[0].cpu())


@over(MAIN)
def test_numpys_numbers_serve_for_every_option(target):
    make, number, integer = target.make, np.float64, np.int64
    limit = tuple(np.array([0, np.inf]))
    for case, options in (
        (make.linear_attention(gate="dt"), dict(dt_limit=limit, scale=np.float32(0.5))),
        (make.delta_rule(formula="bounded", beta_logits=True), dict(beta_scale=integer(2), lower_bound=number(-3))),
        (make.attention(), dict(window=(integer(9), np.int32(0)), softcap=number(3), scale=np.float16(0.25))),
        (make.causal_conv(), dict(dilation=integer(2))),
        (make.scan(), dict(dim=integer(1), reverse=np.True_)),
        (make.gated_rms_norm(), dict(eps=number(1e-3), group_size=integer(32))),
        (make.beta_sigmoid(), dict(scale=number(2))),
    )[: 3 if target.backend == "hopper" else None]:
        plain = {name: np.array(x).tolist() for name, x in options.items()}
        assert torch.equal(case(**options, backend=target.backend), case(**plain, backend=target.backend))


@functools.cache  # kernels that were loaded in a context do not outlive it
def green_context(processors):
    from torch.cuda.green_contexts import GreenContext

    return GreenContext.create(num_sms=processors, device_id=0)


@over(ON_GPU)
@over_operators
@pytest.mark.parametrize("entered", ["stream", "context"])
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_green_context(target, operator, entered):
    """Kernels that wait for one another must also finish on a few of the GPU's processors."""
    attends = operator in ("attention", "sparse")
    heads = {} if operator in ("scan", "selective", "conv") else dict(heads=(32, 8) if attends else (8, 32))
    case = sample(operator, target, 1024, 5, **heads)
    leaves = {name: x.requires_grad_() for name, x in case.floats.items()}
    d_out = torch.randn_like(out[0] if isinstance(out := case(), tuple) else out)

    def evaluate():
        out = result[0] if isinstance(result := case(), tuple) else result
        return dict(zip(["out", *leaves], [out.detach(), *torch.autograd.grad(out, list(leaves.values()), d_out)]))

    want = evaluate()
    for context in map(green_context, (8, 64)):
        torch.cuda.synchronize()
        with contextlib.ExitStack() as stack:
            if entered == "stream":
                stack.enter_context(torch.cuda.stream(context.Stream()))
            else:
                context.set_context()
                stack.callback(context.pop_context)
            found = [evaluate() for _ in range(3)]
            torch.cuda.synchronize()
        for got in found:
            for name in want:
                target.close(got[name], want[name])
