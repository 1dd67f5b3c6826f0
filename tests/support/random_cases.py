"""The registry's random calls in random layouts, and how far their results may be from the definition."""

import math

from seqmix.verify import compare, registry
from seqmix.verify.random_cases import Draw
from tests.support.layouts import LAYOUTS, laid_out

MOST_ERROR = 0.07
CANCELLED = 1e-12  # what float64 leaves of terms of size 1


def size_of(x):
    return x.nan_to_num(0, 0, 0).square().mean().sqrt().item() if x.numel() else 0.0


def random_call(operator, backend, device, number):
    draw = Draw(operator, backend, device, number)
    case, layout = registry.entry(operator).random(draw), draw.recipe.choice([None, None, *LAYOUTS])
    return Call((case if layout is None else laid_out(case, layout)).with_(backend=backend), draw.make.dtype)


class Call:
    def __init__(self, case, dtype):
        self.case, self.dtype = case, dtype

    def misses(self, got=None, want=None):
        want, got = want or compare.expected(self.case), got or compare.evaluate(self.case)
        found = {
            name: compare.error(x.cpu(), want[name].cpu(), self.floor(name, want[name])) for name, x in got.items()
        }
        return compare.misses(found, self.dtype)

    def floor(self, name, want):
        """Inputs are of size 1, so a far smaller result has partly cancelled, and carries the error of its terms.

        That never excuses more than MOST_ERROR, unless it has cancelled to zero, as for a query with one key.
        """
        tokens, summed = math.prod(next(iter(self.case.floats.values())).shape[:2]), name in compare.SUMMED
        of_terms, size = 0.1 * (tokens**0.5 if summed else 1), size_of(want)
        tolerance = compare.TOLERANCES[self.dtype] * (compare.SUMMED_FACTOR if summed else 1)
        return of_terms if size < CANCELLED else min(of_terms, size * MOST_ERROR / tolerance)

    def __repr__(self):
        def brief(x):
            if hasattr(x, "dtype"):
                return f"{x.dtype}{list(x.shape)} strides {x.stride()}" if x.is_floating_point() else x.tolist()
            return getattr(x, "block_shape", x)

        return f"{self.case.operator}({', '.join(f'{name}={brief(x)}' for name, x in self.case.arguments.items())})"
