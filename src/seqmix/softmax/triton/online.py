"""The online softmax, in base 2."""

import triton
import triton.language as tl

from seqmix.runtime.triton.arithmetic import LOG2_E


@triton.jit
def absorb(scores: tl.tensor, row_max: tl.tensor, new_max: tl.tensor, row_sum: tl.tensor) -> tl.tuple:
    """A tile's weights, the factor for the rows' earlier output, and the new row sums."""
    shift = tl.where(new_max == float("-inf"), 0.0, new_max)
    weights, rescale = tl.exp2(scores - shift[:, None]), tl.exp2(row_max - shift)
    return weights, rescale, row_sum * rescale + tl.sum(weights, 1)


@triton.jit
def with_sink(logs: tl.tensor, largest: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tuple:
    """From the splits' lse and their maximum: the splits' weights, the sink's, and the shift of both."""
    sink = float("-inf") if sinks is None else tl.load(sinks + head).to(tl.float32) * LOG2_E
    shift = tl.maximum(largest, sink)
    shift = tl.where(shift == float("-inf"), 0.0, shift)
    return tl.exp2(logs - shift), tl.exp2(sink - shift), shift
