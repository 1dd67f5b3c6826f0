// Loading the state of a replay's next head while the current one runs. Straight to registers, each load would touch
// eight cache lines, and the L1 cache has room for only a quarter of a state in flight. So the first KEYS keys, as many
// as shared memory has room for, go there by asynchronous copies.
#pragma once
#include "states.cuh"

// A warpgroup's. Each warp uses its own 16 rows alone.
template <int KEYS>
struct StateBuffer {
  static_assert(KEYS % 32 == 0);
  Quad quads[64][KEYS / 4];

  // Swizzled, so that the pairs of four rows lie in different banks.
  DEVICE Quad& at(int row, int quad) { return quads[row][quad ^ row % 4 * 2]; }
};

template <int KEYS>
struct IncomingState {
  static constexpr int BUFFERED = KEYS / 4;  // of a thread's pairs
  Pair rest[State::PAIRS - BUFFERED + 1];

  DEVICE void start(const StateRows& rows, StateBuffer<KEYS>& buffer) {
    const float* first = rows.first_if_packed();
    if (!first) return;
    sync_warp();  // the last state has been read
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = 16 * warp() + 4 * i + lane() / 8;
      UNROLL for (int quad = 0; quad < KEYS / 4; quad += 8)
        cp_async(address_of(&buffer.at(row, lane() % 8) + quad), first + row * 128 + 4 * (quad + lane() % 8), true);
    }
    UNROLL for (int pair = BUFFERED; pair < State::PAIRS; ++pair)
      rest[pair - BUFFERED] = at_columns(first + own_row(pair % 2) * 128, pair);
  }

  // `rows` are those that `start` was given.
  DEVICE State finish(const StateRows& rows, StateBuffer<KEYS>& buffer) const {
    if (!rows.first_if_packed()) return rows.first();
    cp_async_wait();
    sync_warp();
    State state;
    state.fill([&](int pair) {
      if (pair >= BUFFERED) return rest[pair - BUFFERED];
      const Quad* quad = &buffer.at(own_row(0), pair / 2 % 4 * 2 + lane() % 4 / 2) + pair % 2 * 2 * KEYS + pair / 8 * 8;
      return reinterpret_cast<const Pair*>(quad)[lane() % 2];
    });
    return state;
  }
};
