// A warpgroup's part of a state, on its way into and out of a walk: 64 value channels by 128 keys, transposed.
#pragma once
#include "course.cuh"

using State = Accumulator<128>;
static_assert(sizeof(Relay) == WARPGROUP * sizeof(State));

// Where a warpgroup's state lies in any sequence's states. Channels past K and V are zero.
struct StateRows {
  const Course& course;
  const Tour& tour;
  int head, first_value;

  DEVICE State first() const {
    State state = {};
    const int slot = warp_uniform(tour.part.first);
    if (!PLAIN && warp_uniform(tour.part.takes_over)) {
      const Relay& relay = relay_of(tour.ticket - course.team);
      UNROLL for (int i = 0; i < 16; ++i) {
        const Quad x = load_from_l2(&relay.quads[i][thread_index() % WARPGROUP]);
        state.set(2 * i, {x.a, x.b});
        state.set(2 * i + 1, {x.c, x.d});
      }
    } else if (slot >= 0 && (PLAIN || course.first.numbers.format == FP32)) {
      each_element<float>(course.first, slot, [&](int i, const float* at) { state.x[i] = *at; });
    } else if (slot >= 0) {
      const auto read = [&](int i, const unsigned short* at) {
        state.x[i] = Numbers::widened(course.first.numbers.format, *at);
      };
      each_element<unsigned short>(course.first, slot, read);
    }
    return state;
  }

  DEVICE void store_last(const State& state) const {
    if (!PLAIN && warp_uniform(tour.part.hands_over)) {
      Relay& relay = relay_of(tour.ticket);
      UNROLL for (int i = 0; i < 16; ++i) {
        relay.quads[i][thread_index() % WARPGROUP] = {state.x[4 * i], state.x[4 * i + 1], state.x[4 * i + 2],
                                                      state.x[4 * i + 3]};
      }
    } else if (warp_uniform(tour.part.last) >= 0) {
      store(tour.part.last, state);
      store_snapshots((tour.part.length + SNAPSHOT_TOKENS - 1) / SNAPSHOT_TOKENS * SNAPSHOT_TOKENS, state);
    }
  }

  // The state after so many of the part's tokens goes to each snapshot that is taken within the next SNAPSHOT_TOKENS.
  // `stepping.finish_prefill` adds the rest.
  DEVICE void store_snapshots(int tokens, const State& state) const {
    if constexpr (SNAPSHOT_TOKENS > 1) {
      const Pool& pool = course.pool;
      const Part& part = tour.part;
      const i64 least = max(part.offset + tokens, 1);
      const i64 most = part.offset + min(tokens + SNAPSHOT_TOKENS - 1, part.length);
      NO_UNROLL for (int first = 0; first < pool.snapshots && part.own_slot >= 0; first += 32) {
        const i64 index = i64(part.sequence) * pool.snapshots + min(first + int(lane()), pool.snapshots - 1);
        const i64 count = first + int(lane()) < pool.snapshots ? pool.snapshot_counts[index] : 0;
        const int slot = count >= least && count <= most ? pool.slot_at(pool.snapshot_slots, index) : -1;
        for (u32 taken = ballot(slot >= 0); taken; taken &= taken - 1) store(from_lane(slot, lowest_bit(taken)), state);
      }
    }
  }

 private:
  DEVICE Relay& relay_of(int ticket) const { return course.relay[2 * ticket + thread_index() / WARPGROUP]; }

  template <int KEY_STRIDE, int VALUE_STRIDE, class Element, class Visit>
  DEVICE static void each_of_whole(Element* at, Visit visit) {
    UNROLL for (int i = 0; i < 64; ++i)
      visit(i, at + (i / 4 * 8 + i % 2) * KEY_STRIDE + i / 2 % 2 * 8 * VALUE_STRIDE);
  }

  // The address moves on step by step, and is pinned, or 64 offsets would be found ahead of a walk and fill registers.
  template <class Element, class Visit>
  DEVICE void each_element(const States& states, int slot, Visit visit) const {
    u32 key = own_column(0);
    pin(key);
    const int value = first_value + own_row(0);
    Element* at = static_cast<Element*>(states.numbers.data) + slot * states.slot_stride + head * states.head_stride;
    at += key * states.key_stride + value * states.value_stride;
    if (PLAIN) return each_of_whole<128, 1>(at, visit);
    if (course.key_size == 128 && course.value_size % 64 == 0 && warp_uniform(first_value) < course.value_size) {
      // A whole tile in one of the usual layouts takes a tenth of the instructions, which run once and so miss the
      // cache.
      if (states.key_stride == 128 && states.value_stride == 1) return each_of_whole<128, 1>(at, visit);
      if (states.key_stride == 1 && states.value_stride == 128) return each_of_whole<1, 128>(at, visit);
    }
    UNROLL for (int i = 0; i < 64; i += 4, key += 8, at += 8 * states.key_stride) {
      pin(at);
      UNROLL for (int j = 0; j < 4; ++j) {
        if (int(key) < course.key_size && value + j / 2 * 8 < course.value_size)
          visit(i + j, at + j % 2 * states.key_stride + j / 2 * 8 * states.value_stride);
      }
    }
  }

  DEVICE void store(int slot, const State& state) const {
    const Format format = course.last.numbers.format;
    if (PLAIN || format == FP32)
      return each_element<float>(course.last, slot, [&](int i, float* at) { *at = state.x[i]; });
    each_element<unsigned short>(course.last, slot, [&](int i, unsigned short* at) {
      *at = format == FP16 ? pack<FP16>(state.x[i], 0) : pack<BF16>(state.x[i], 0);
    });
  }
};

// Into 64 rows of a map, which splitting.py describes.
DEVICE void store_map_rows(float* rows, const State& state) {
  UNROLL for (int pair = 0; pair < State::PAIRS; ++pair) {
    *reinterpret_cast<Pair*>(rows + own_row(pair % 2) * 128 + own_column(pair)) = state[pair];
  }
}
