// The prologue and epilogue of a state pass: loading and storing a warpgroup's part of a state, which is 64 value
// channels by 128 keys, transposed.
#pragma once
#include "stream_k.cuh"

using State = Accumulator<128>;
static_assert(sizeof(PartialState) == WARPGROUP * sizeof(State));

// Stores a state into 64 rows of so many keys, such as those of a segment's transition, which splitting.py describes.
DEVICE void store_state_rows(float* rows, const State& state, int keys = 128) {
  UNROLL for (int pair = 0; pair < State::PAIRS; ++pair) {
    *reinterpret_cast<Pair*>(rows + own_row(pair % 2) * keys + own_column(pair)) = state[pair];
  }
}

// Where a warpgroup's state lies in any sequence's states. Channels past K and V are zero.
struct StateRows {
  const SchedulerParams& params;
  const StreamKScheduler& scheduler;
  int head, first_value;
  int first_key = 0;

  DEVICE State first() const {
    State state = {};
    const int slot = warp_uniform(scheduler.work_tile.first);
    if (!PLAIN && warp_uniform(scheduler.work_tile.takes_over)) {
      const PartialState& partial_states = partial_state_of(scheduler.ticket - params.cta_group_size);
      UNROLL for (int i = 0; i < 16; ++i) {
        const Quad x = load_from_l2(&partial_states.quads[i][thread_index() % WARPGROUP]);
        state.set(2 * i, {x.a, x.b});
        state.set(2 * i + 1, {x.c, x.d});
      }
    } else if (const float* packed = REPLAYS ? first_if_packed() : nullptr) {
      state.fill([&](int pair) { return at_columns(packed + own_row(pair % 2) * 128, pair); });
    } else if (slot >= 0 && (PLAIN || REPLAYS || params.first.numbers.format == FP32)) {
      each_element<float>(params.first, slot, [&](int i, const float* at) { state.x[i] = *at; });
    } else if (slot >= 0) {
      const auto read = [&](int i, const unsigned short* at) {
        state.x[i] = Numbers::widened(params.first.numbers.format, *at);
      };
      each_element<unsigned short>(params.first, slot, read);
    }
    return state;
  }

  // For a replay, whose states are in float32: the first state's rows if they lie in one piece, and otherwise null.
  DEVICE const float* first_if_packed() const {
    return if_packed(params.first, warp_uniform(scheduler.work_tile.first));
  }

  // To L2. A whole warp calls this.
  DEVICE void prefetch() const {
    const float* packed = first_if_packed();
    if (packed && lane() == 0) bulk_prefetch(packed, 64 * 128 * sizeof(float));
  }

  DEVICE void store_last(const State& state) const {
    if (!PLAIN && warp_uniform(scheduler.work_tile.hands_over)) {
      PartialState& partial_states = partial_state_of(scheduler.ticket);
      UNROLL for (int i = 0; i < 16; ++i) {
        partial_states.quads[i][thread_index() % WARPGROUP] = {state.x[4 * i], state.x[4 * i + 1], state.x[4 * i + 2],
                                                               state.x[4 * i + 3]};
      }
    } else if (warp_uniform(scheduler.work_tile.last) >= 0) {
      if (SNAPSHOT_TOKENS == 1 || !params.pool.only_snapshots) store(scheduler.work_tile.last, state);
    }
    // A tile that ends inside a chunk has the sequence's last token, even if it hands over to an empty one.
    const int length = scheduler.work_tile.length;
    if (SNAPSHOT_TOKENS > 1 && warp_uniform(scheduler.work_tile.last >= 0 || length % CHUNK != 0))
      store_snapshots((length + SNAPSHOT_TOKENS - 1) / SNAPSHOT_TOKENS * SNAPSHOT_TOKENS, state);
  }

  // Stores the state after `tokens` of the work tile's tokens to each snapshot that is taken within the next
  // SNAPSHOT_TOKENS. `decoding.finish_prefill` then advances it to the snapshot's exact count.
  DEVICE void store_snapshots(int tokens, const State& state) const {
    if constexpr (SNAPSHOT_TOKENS > 1) {
      const Pool& pool = params.pool;
      const WorkTile& work_tile = scheduler.work_tile;
      const i64 least = max(work_tile.offset + tokens, 1);
      const i64 most = work_tile.offset + min(tokens + SNAPSHOT_TOKENS - 1, work_tile.length);
      NO_UNROLL for (int first = 0; first < pool.snapshots && work_tile.own_slot >= 0; first += 32) {
        const i64 index = i64(work_tile.sequence) * pool.snapshots + min(first + int(lane()), pool.snapshots - 1);
        const i64 count = first + int(lane()) < pool.snapshots ? pool.snapshot_counts[index] : 0;
        const int slot = count >= least && count <= most ? pool.slot_at(pool.snapshot_slots, index) : -1;
        for (u32 taken = ballot(slot >= 0); taken; taken &= taken - 1) store(from_lane(slot, lowest_bit(taken)), state);
      }
    }
  }

 private:
  DEVICE float* if_packed(const States& states, int slot) const {
    const u64 offsets = reinterpret_cast<u64>(states.numbers.data) / 4 | states.slot_stride | states.head_stride;
    const bool has_whole_rows = states.key_stride == 1 && states.value_stride == 128 && params.key_size == 128;
    if (slot < 0 || !has_whole_rows || offsets % 4 != 0 || warp_uniform(first_value) + 64 > params.value_size)
      return nullptr;
    return static_cast<float*>(states.numbers.data) + slot * states.slot_stride + head * states.head_stride +
           first_value * 128;
  }

  DEVICE PartialState& partial_state_of(int ticket) const {
    return params.partial_states[2 * ticket + thread_index() / WARPGROUP];
  }

  template <int KEY_STRIDE, int VALUE_STRIDE, class Element, class Visit>
  DEVICE static void each_of_whole(Element* at, Visit visit) {
    UNROLL for (int i = 0; i < 64; ++i)
      visit(i, at + (i / 4 * 8 + i % 2) * KEY_STRIDE + i / 2 % 2 * 8 * VALUE_STRIDE);
  }

  // Visits the address of each element that this thread holds. The address advances incrementally and is pinned.
  // Otherwise the compiler would hoist 64 offsets out of the main loop, and run out of registers.
  template <class Element, class Visit>
  DEVICE void each_element(const States& states, int slot, Visit visit) const {
    u32 key = first_key + own_column(0);
    pin(key);
    const int value = first_value + own_row(0);
    Element* at = static_cast<Element*>(states.numbers.data) + slot * states.slot_stride + head * states.head_stride;
    at += key * states.key_stride + value * states.value_stride;
    if (PLAIN) return each_of_whole<128, 1>(at, visit);
    const bool is_whole = params.key_size >= first_key + 128 && params.value_size % 64 == 0;
    if (is_whole && warp_uniform(first_value) < params.value_size) {
      // A whole tile in one of the usual layouts takes a tenth of the instructions, which run once and so miss the
      // cache.
      if (states.key_stride == 128 && states.value_stride == 1) return each_of_whole<128, 1>(at, visit);
      if (states.key_stride == 1 && states.value_stride == 128) return each_of_whole<1, 128>(at, visit);
    }
    UNROLL for (int i = 0; i < 64; i += 4, key += 8, at += 8 * states.key_stride) {
      pin(at);
      UNROLL for (int j = 0; j < 4; ++j) {
        if (int(key) < params.key_size && value + j / 2 * 8 < params.value_size)
          visit(i + j, at + j % 2 * states.key_stride + j / 2 * 8 * states.value_stride);
      }
    }
  }

  DEVICE void store(int slot, const State& state) const {
    const Format format = params.last.numbers.format;
    if (float* packed = REPLAYS ? if_packed(params.last, slot) : nullptr) return store_state_rows(packed, state);
    if (PLAIN || REPLAYS || format == FP32)
      return each_element<float>(params.last, slot, [&](int i, float* at) { *at = state.x[i]; });
    each_element<unsigned short>(params.last, slot, [&](int i, unsigned short* at) {
      *at = format == FP16 ? pack<FP16>(state.x[i], 0) : pack<BF16>(state.x[i], 0);
    });
  }
};
