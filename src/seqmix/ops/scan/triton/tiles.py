"""What the scan's two kernels share: which tiles a program takes, and the scan of one tile.

A run of tokens is an affine map h -> gate * h + value, and maps compose associatively. With many rows, a program walks
one sequence tile by tile. With few, every tile gets its own program, which publishes its map and composes those before
it: one pass over memory either way. The tiles composed are fixed by position, never by timing, so results repeat bit
for bit. All arithmetic is in float32.

Where channels are neighbours in memory, a tile's consecutive `runs` of tokens lie side by side, as further columns. So
each thread scans a run in its own registers, and only the runs' maps pass between warps.
"""

import triton
import triton.language as tl

from seqmix.runtime.backends import interpreting
from seqmix.runtime.triton.arithmetic import LOG2_E
from seqmix.runtime.triton.sequences import locate, span

INTERPRETED = tl.constexpr(interpreting())
UNPUBLISHED = tl.constexpr(-1)
IDENTITY = tl.constexpr(0x3F800000 << 32)  # the word of gate 1 and value 0


@triton.jit
def _apply(gate: tl.tensor, value: tl.tensor, state: tl.tensor) -> tl.tensor:
    """A product of gates above 1 may have overflowed, and must still leave a zero state at zero."""
    return tl.where(state == 0, value, state * gate + value)


@triton.jit
def _compose(gate_a: tl.tensor, value_a: tl.tensor, gate_b: tl.tensor, value_b: tl.tensor) -> tl.tuple:
    return gate_a * gate_b, _apply(gate_b, value_b, value_a)


@triton.jit
def _compose_quickly(gate_a: tl.tensor, value_a: tl.tensor, gate_b: tl.tensor, value_b: tl.tensor) -> tl.tuple:
    """For gates that cannot overflow."""
    return gate_a * gate_b, value_a * gate_b + value_b


@triton.jit
def _compose_runs(
    gate_a: tl.tensor, value_a: tl.tensor, but_last_gate_a: tl.tensor, but_last_value_a: tl.tensor,
    gate_b: tl.tensor, value_b: tl.tensor, but_last_gate_b: tl.tensor, but_last_value_b: tl.tensor,
) -> tl.tuple:  # fmt: skip
    """The map of some runs, and that of all but the last of them."""
    gate, value = _compose(gate_a, value_a, gate_b, value_b)
    but_last_gate, but_last_value = _compose(gate_a, value_a, but_last_gate_b, but_last_value_b)
    return gate, value, but_last_gate, but_last_value


@triton.jit
def pick(x: tl.tensor, chosen: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """The one chosen element along an axis. Adding -0.0 changes nothing, so the compiler may drop it."""
    minus_zero = tl.full([], -(2**31), tl.int32).to(tl.float32, bitcast=True)
    return tl.sum(tl.where(chosen, x, minus_zero), axis, keep_dims=True)


@triton.jit
def take_ticket(board: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """This program's number. To look back, it must be higher than those of all programs that have started.

    CUDA does not promise that of a block's index. The counter is the board's last word, which starts at UNPUBLISHED.
    """
    if cfg.window > 0:
        counter = board + tl.num_programs(0).to(tl.int64) * cfg.channels
        program = (tl.atomic_add(counter, 1, sem="relaxed") - UNPUBLISHED).to(tl.int32)
    else:
        program = tl.program_id(0)
    return program


@triton.jit
def assign(layout: tl.tuple, program: tl.tensor, planes: tl.tensor, channels: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """This program's sequence, plane, first channel, first token and length, its first tile and how many it has."""
    blocks = tl.cdiv(channels, cfg.channels)
    block, plane, row = program % blocks, program // blocks % planes, program // blocks // planes
    if cfg.window > 0:
        sequence, begin = locate(layout, row, cfg.tokens)
    else:
        sequence, begin = row, 0
    _, start, length = span(layout, sequence)
    tiles = tl.cdiv(length, cfg.tokens)
    if cfg.window > 0:
        tiles = (begin < tiles).to(tl.int32)  # in a form from which the compiler sees that there is no loop
    return sequence.to(tl.int64), plane.to(tl.int64), block.to(tl.int64) * cfg.channels, start, length, begin, tiles


@triton.jit
def columns(first_channel: tl.tensor, runs: tl.constexpr, cfg: tl.constexpr) -> tl.tensor:
    """The channel of each of a tile's columns, or with one run of each of a state's."""
    channel = first_channel + tl.arange(0, runs * cfg.channels) % cfg.channels
    if cfg.axis == 0 and runs * cfg.channels >= 32 * cfg.warps:
        channel = tl.max_contiguous(channel, runs * cfg.channels // (32 * cfg.warps))  # spread a row over all threads
    return tl.expand_dims(channel, cfg.axis)


@triton.jit
def ends_walk(begin: tl.tensor, tiles: tl.tensor, length: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Whether this program holds its sequence's last state."""
    return (begin + tiles == tl.cdiv(length, cfg.tokens)) & ((tiles > 0) | (begin == 0))


@triton.jit
def positions(number: tl.tensor, length: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """Where in its sequence each run of the tile that is walked `number`-th starts, and its tokens' offsets."""
    length_of_run: tl.constexpr = cfg.tokens // cfg.runs
    offsets, run = tl.arange(0, length_of_run), 0
    if cfg.runs > 1:
        run = (tl.arange(0, cfg.runs * cfg.channels) // cfg.channels)[None, :]
    if cfg.backwards:
        number = tl.cdiv(length, cfg.tokens) - 1 - number
        if cfg.axis == 0:  # rows load in any order, which saves a reversed scan's shuffles
            offsets, run = length_of_run - 1 - offsets, cfg.runs - 1 - run
    return number * cfg.tokens + run * length_of_run, tl.expand_dims(offsets, 1 - cfg.axis)


@triton.jit
def address(x: tl.tensor, strides: tl.tuple, place: tl.tuple, cfg: tl.constexpr, shift: tl.constexpr = 0) -> tl.tensor:
    """`place` is (plane, first token, token offsets, channels)."""
    plane, token, offsets, channel = place
    first = x + (plane * strides[0] + (token + shift) * strides[1])
    at = first + channel * strides[2] + offsets.to(tl.int64) * strides[1]
    if cfg.scalar:
        at = tl.max_contiguous(at, [1, 1])
    return at


@triton.jit
def load_gates(at: tl.tensor, mask: tl.tensor, cfg: tl.constexpr) -> tl.tensor:
    """Gates, which are 1 outside the mask."""
    if cfg.log_gates:
        gates = tl.exp2(tl.load(at, mask, other=0.0).to(tl.float32) * LOG2_E)
    else:
        gates = tl.load(at, mask, other=1.0).to(tl.float32)
    return gates


@triton.jit
def load_state(state: tl.tensor, at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.zeros(at.shape, tl.float32) if state is None else tl.load(state + at, mask, other=0.0).to(tl.float32)


@triton.jit
def _store_relaxed(at: tl.tensor, words: tl.tensor) -> None:
    """A plain store would race with the readers. Triton has no relaxed one, and its interpreter no assembly."""
    if INTERPRETED:
        tl.store(at, words)
    else:
        store: tl.constexpr = "st.relaxed.gpu.global.b64 [$1], $2; mov.b32 $0, 0;"
        tl.inline_asm_elementwise(store, "=r,l,l", [at, words], tl.int32, is_pure=False, pack=1)


@triton.jit
def _publish(at: tl.tensor, gate: tl.tensor, value: tl.tensor) -> None:
    """Publish a map as one 64-bit word, so that no reader sees half of it and no fence is needed."""
    word = gate.to(tl.uint32, bitcast=True).to(tl.int64) << 32 | value.to(tl.uint32, bitcast=True).to(tl.int64)
    word = tl.where(word == UNPUBLISHED, UNPUBLISHED - 1, word)  # both are pairs of NaNs
    _store_relaxed(at, word)


@triton.jit
def _poll(at: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """The words, and whether any is still missing. A window gives each thread its own words, so all warps agree."""
    words = tl.load(at, mask, other=IDENTITY, volatile=True)
    return words, tl.max((words == UNPUBLISHED).to(tl.int32)) > 0


@triton.jit
def _look_back(
    board: tl.tensor, stride: tl.tensor, number: tl.tensor, gate: tl.tensor, value: tl.tensor, state: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The state that enters tile `number`, whose own map is (gate, value). `state` enters the sequence.

    Every `window`-th tile publishes the state that leaves it, as a constant map. The others publish their own maps
    at once. A program waits only for lower-numbered ones, which have started. `board` points at its own words.
    """
    mine = board + tl.expand_dims(tl.arange(0, cfg.channels), cfg.axis)
    if number % cfg.window != 0:
        _publish(mine, gate, value)
    if number > 0:
        entry = tl.expand_dims(tl.arange(0, cfg.window), 1 - cfg.axis)
        count = (number - 1) % cfg.window + 1
        theirs = mine + (entry - count).to(tl.int64) * stride * cfg.channels
        words, missing = _poll(theirs, entry < count)
        while missing:
            words, missing = _poll(theirs, entry < count)
        gates = (words >> 32).to(tl.int32).to(tl.float32, bitcast=True)
        values = words.to(tl.int32).to(tl.float32, bitcast=True)
        _, states = tl.associative_scan((gates, values), cfg.axis, _compose)
        state = pick(states, entry == cfg.window - 1, cfg.axis)
    if number % cfg.window == 0:
        _publish(mine, tl.zeros_like(gate), _apply(gate, value, state))
    return state


@triton.jit
def _join_runs(gates: tl.tensor, values: tl.tensor, cfg: tl.constexpr) -> tl.tuple:
    """From the runs' maps, the whole tile's, and for each run that of the runs before it."""
    gates, values = tl.reshape(gates, [cfg.runs, cfg.channels]), tl.reshape(values, [cfg.runs, cfg.channels])
    maps = gates, values, tl.full(gates.shape, 1.0, tl.float32), tl.zeros_like(values)
    gates, values, before_gates, before_values = tl.associative_scan(maps, 0, _compose_runs)
    last = tl.arange(0, cfg.runs)[:, None] == cfg.runs - 1
    return pick(gates, last, 0), pick(values, last, 0), before_gates, before_values


@triton.jit
def scan_tile(
    gates: tl.tensor, values: tl.tensor, state: tl.tensor, board: tl.tensor, stride: tl.tensor, number: tl.tensor,
    cfg: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The state after each token of a tile, and the last of them."""
    reverse: tl.constexpr = cfg.backwards and cfg.axis == 1
    run: tl.constexpr = cfg.tokens // cfg.runs
    order = tl.expand_dims(tl.arange(0, run), 1 - cfg.axis)
    first, last = order == (run - 1 if reverse else 0), order == (0 if reverse else run - 1)
    if cfg.window == 0:
        values = tl.where(first, gates * state + values, values)
    if tl.max(tl.abs(gates)) > 1:
        gates, values = tl.associative_scan((gates, values), cfg.axis, _compose, reverse=reverse)
    else:
        gates, values = tl.associative_scan((gates, values), cfg.axis, _compose_quickly, reverse=reverse)
    value = pick(values, last, cfg.axis)
    if cfg.window > 0:
        gate = pick(gates, last, cfg.axis)
        if cfg.runs > 1:
            gate, value, before_gates, before_values = _join_runs(gate, value, cfg)
        state = _look_back(board, stride, number, gate, value, state, cfg)
        entering = state
        if cfg.runs > 1:
            entering = tl.reshape(_apply(before_gates, before_values, state), [1, cfg.runs * cfg.channels])
        values, value = _apply(gates, values, entering), _apply(gate, value, state)
    return values, value
