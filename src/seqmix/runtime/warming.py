"""`seqmix.warm_up`."""

from collections.abc import Callable, Iterator

from seqmix.runtime import checks


def warm_up(call: Callable[[list[int]], object], max_tokens: int, max_sequences: int = 1) -> None:
    """Compile ahead of time the kernels that `call` needs for any batch within these limits.

    Which kernels serve a call depends on its size, so this runs `call` on some hundreds of sizes.

    Args:
        call: takes a list of sequences' lengths, and runs seqmix on such a batch as later calls will: with the same
            dtypes, heads, layouts and options, and with a backward if there will be one. Give steps padding slots.
        max_tokens, max_sequences: of a batch.
    """
    max_tokens = checks.checked_integer("max_tokens", max_tokens, 1, None)
    max_sequences = checks.checked_integer("max_sequences", max_sequences, 1, None)
    for sequences in _rising(1, min(max_sequences, max_tokens)):
        for tokens in _rising(sequences, max_tokens):
            call([tokens // sequences + (i < tokens % sequences) for i in range(sequences)])


def _rising(least: int, most: int) -> Iterator[int]:
    """By a third at a time. Triton compiles for whether 16 divides a stride, so both kinds of size come."""
    size = least
    while size < most:
        yield size
        larger = size + (size + 2) // 3
        size = larger + -larger % 16 if size >= 48 and size % 16 else larger | (size >= 48)
    yield most
