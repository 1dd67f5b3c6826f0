"""Random calls of every operator, each a function of its number alone.

Runs of VARIATIONS numbers share a recipe: the choices that a kernel is compiled for. Each number then draws its own
lengths, boundaries and values.
"""

import math
from random import Random

from seqmix.verify import compare
from seqmix.verify.cases import Maker
from tests.support.layouts import LAYOUTS, laid_out
from tests.support.targets import BF16, FP16, FP32

VARIATIONS, LINEAR_EVERY = 12, 5
SIZES = (8, 16, 24, 32, 48, 64, 64, 72, 96, 100, 128, 128, 128, 160, 192, 200, 256)
MOST_ERROR = 0.07
CANCELLED = 1e-12  # what float64 leaves of terms of size 1


def size_of(x):
    return x.nan_to_num(0, 0, 0).square().mean().sqrt().item() if x.numel() else 0.0


class Draw:
    def __init__(self, backend, device, number):
        self.recipe, self.own = Random(f"{backend} {number // VARIATIONS}"), Random(number)
        self.on_hopper, self.longest = backend == "hopper", 600 if device == "cuda" else 150
        kinds = ["attention", "delta_rule"] * 3 + ([] if self.on_hopper else ["scan", "scan", "conv", "norm"])
        kind = self.recipe.choice(kinds)
        if number // VARIATIONS % LINEAR_EVERY == 2:
            kind = "linear_attention"
        dtypes = [BF16, BF16, FP16] + ([] if self.on_hopper else [FP32])
        dtype = self.recipe.choice(dtypes)
        self.make = Maker(BF16 if self.on_hopper and kind == "linear_attention" else dtype, device, number)
        case, layout = getattr(self, kind)(), self.recipe.choice([None, None, *LAYOUTS])
        self.case = (case if layout is None else laid_out(case, layout)).with_(backend=backend)

    def chance(self, probability=0.5):
        return self.recipe.random() < probability

    def length(self, most):
        """Half of the time next to the edge of a tile."""
        if self.own.random() < 0.5:
            return self.own.randint(2, most)
        return self.own.choice([n for n in (16, 32, 64, 128, 192, 256, 512) if n < most]) + self.own.randint(-1, 1)

    def boundaries(self, length, count):
        inner = [self.own.choice([0, length, self.own.randint(0, length), self.own.randint(0, length)]) for _ in "ab"]
        return sorted(inner + [self.own.randint(0, length) for _ in range(count - 1)])

    def batch(self, most):
        """(batch, length, boundaries)."""
        length = self.length(most)
        if self.chance():
            return 1, length, self.boundaries(length, self.own.randint(2, 6))
        return self.own.randint(1, 3), length, None

    def attention(self):
        recipe, own, (batch, queries, bounds) = self.recipe, self.own, self.batch(self.longest)
        sizes = (recipe.choice(SIZES),) * 2 if self.chance() else (recipe.choice(SIZES), recipe.choice(SIZES))
        if self.on_hopper:
            usual = recipe.choice([(64, 64), (128, 128), (192, 128), (256, 256)])
            sizes = usual if sizes[0] % 8 or sizes[1] % 8 or sizes[0] == sizes[1] else sizes
        keys, bounds_k, count = queries, None, batch if bounds is None else len(bounds) - 1
        if own.random() < 0.5:
            keys = self.length(self.longest)
            bounds_k = bounds and self.boundaries(keys, count)
        key_heads, group = recipe.choice([1, 2, 3]), recipe.choice([1, 1, 2, 4])
        options = dict(
            causal=own.random() < 0.5,
            window=own.choice([None, None, own.randint(2, 300), (own.randint(-1, 200), own.randint(1, 200))]),
            scale=own.choice([0.5, 1, 1.5]) * sizes[0] ** -0.5 * (-1 if self.chance(0.1) and not self.on_hopper else 1),
            softcap=own.choice([0.5, 3.0, 50.0]) if self.chance(0.25) else None,
            dropout=own.choice([0.1, 0.5]) if self.chance(0.25) else 0.0,
            alibi=self.chance(0.2) and not self.on_hopper,
            sinks=self.chance(0.3),
            return_lse=self.chance(),
            deterministic=self.chance(0.3),
        )
        if self.chance(0.3):
            shapes = [(128, 128), (256, 128)] + ([] if self.on_hopper else [(16, 256), (64, 32), (48, 80)])
            planes = own.choice([(), (key_heads * group,), (count, 1), (count, key_heads * group)])
            options |= dict(blocks=recipe.choice(shapes), mask_planes=planes, density=own.choice([0.3, 0.7]))
        if self.chance(0.35):
            options |= dict(ranges=recipe.choice([None, "rows", "runs", "runs"]), holes=self.chance())
        heads = key_heads * group, key_heads
        return self.make.attention(batch, (queries, keys), heads, sizes, bounds=bounds, bounds_k=bounds_k, **options)

    def delta_rule(self):
        recipe, (batch, length, bounds) = self.recipe, self.batch(min(self.longest, 260))
        sizes = (recipe.choice(SIZES),) * 2 if self.chance() else (recipe.choice(SIZES), recipe.choice(SIZES))
        gate = recipe.choice([None, "head", "head"] + ["channel"] * 3)
        key_heads, group, logits = recipe.choice([1, 2]), recipe.choice([1, 2, 3]), self.chance()
        formula = gate and recipe.choice([None, None, "softplus", "bounded"])
        case = self.make.delta_rule(
            batch, length, (key_heads, key_heads * group), (128, 128) if self.on_hopper else sizes, gate=gate,
            formula=formula, state=self.chance(), bounds=bounds, normalize_qk=self.chance(), beta_logits=logits,
            beta_scale=self.own.choice([1, 2]) if logits else 1, recompute=self.chance(0.2), scale=1.0,
            deterministic=self.chance(0.3),
        )  # fmt: skip
        if gate and not formula:
            case = case.with_(log_decay=case["log_decay"] * self.own.choice([0.01, 1, 1, 30]))
        return case

    def linear_attention(self):
        recipe, (batch, length, bounds) = self.recipe, self.batch(self.longest)
        served = [size for size in SIZES if size % 8 == 0 or not self.on_hopper]
        sizes = recipe.choice([size for size in served if size <= 128 or not self.on_hopper]), recipe.choice(served)
        gate = recipe.choice([None, "constant", "head", "dt", "dt"] + ["channel"] * (not self.on_hopper))
        key_heads, group = recipe.choice([1, 2]), recipe.choice([1, 2, 5])
        return self.make.linear_attention(
            batch, length, (key_heads, key_heads * group), sizes, gate=gate, beta=self.chance(), state=self.chance(),
            skip=recipe.choice([None, "head", "channel"]), bounds=bounds, recompute=self.chance(0.2), scale=1.0,
            deterministic=self.chance(0.3),
        )  # fmt: skip

    def scan(self):
        batch, length, bounds = self.batch(self.longest * 2)
        channels = self.recipe.choice([(1,), (5,), (64,), (200,), (2, 48)])
        shape, dim = ((batch, *channels, length), -1) if self.chance() else ((batch, length, *channels), 1)
        options = {name: self.chance() for name in ("state", "log_gates", "reverse", "deterministic")}
        return self.make.scan(shape, dim=dim, bounds=bounds, **options)

    def conv(self):
        batch, length, bounds = self.batch(self.longest)
        shape, width = (batch, length, self.recipe.choice([3, 64, 130, 768])), self.recipe.randint(2, 8)
        options = dict(bias=self.chance(), state=self.chance(), activation=self.recipe.choice([None, "silu"]))
        return self.make.causal_conv(shape, width, bounds=bounds, dilation=self.recipe.choice([1, 1, 3]), **options)

    def norm(self):
        shape = self.own.randint(1, 3), self.length(self.longest), self.recipe.randint(1, 3), self.recipe.choice(SIZES)
        return self.make.gated_rms_norm(shape, activation=self.recipe.choice(["silu", "sigmoid"]))

    def misses(self, got=None, want=None):
        want, got = want or compare.expected(self.case), got or compare.evaluate(self.case)
        found = {
            name: compare.error(x.cpu(), want[name].cpu(), self.floor(name, want[name])) for name, x in got.items()
        }
        return compare.misses(found, self.make.dtype)

    def floor(self, name, want):
        """Inputs are of size 1, so a far smaller result has partly cancelled, and carries the error of its terms.

        That never excuses more than MOST_ERROR, unless it has cancelled to zero, as for a query with one key.
        """
        tokens, summed = math.prod(next(iter(self.case.floats.values())).shape[:2]), name in compare.SUMMED
        of_terms, size = 0.1 * (tokens**0.5 if summed else 1), size_of(want)
        tolerance = compare.TOLERANCES[self.make.dtype] * (compare.SUMMED_FACTOR if summed else 1)
        return of_terms if size < CANCELLED else min(of_terms, size * MOST_ERROR / tolerance)

    def __repr__(self):
        def brief(x):
            if hasattr(x, "dtype"):
                return f"{x.dtype}{list(x.shape)} strides {x.stride()}" if x.is_floating_point() else x.tolist()
            return getattr(x, "block_shape", x)

        return f"{self.case.operator}({', '.join(f'{name}={brief(x)}' for name, x in self.case.arguments.items())})"
