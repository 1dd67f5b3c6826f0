// The shared memory of head_forward.cu, and its producer warpgroup, which moves all data and finds the queries' norms.
#pragma once
#include "chunk.cuh"
#include "incoming_state.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr u32 KEY_STAGES = 3, STAGES = 2;
constexpr int BUFFERED_KEYS = REPLAYS ? 96 : 32;
constexpr int MEASURING_WARPS = TRANSITIONS || PREPARED ? 0 : 2;

struct Barriers {
  MBarriers<KEY_STAGES> keys_loaded, queries_measured;
  MBarriers<STAGES> values_loaded, prepared;
  MBarriers<STAGES> consumed;  // O and the state are stored, and the chunk's other buffers are free
  MBarriers<1> state_left;

  DEVICE void init() {
    keys_loaded.init(1);
    if (MEASURING_WARPS) queries_measured.init(MEASURING_WARPS);
    values_loaded.init(1);
    prepared.init(PREPARED ? 1 : 4);
    consumed.init(STATE_WARPS + 2);  // and the two warps that move data
    state_left.init(1);
  }
};

struct Shared {
  Box q[KEY_STAGES][2], k[KEY_STAGES][2];
  Box v[STAGES][2];  // O takes the place of V on its way out
  Box scores[STAGES], inverse[STAGES], scratch;
  union {
    SavedState state;
    StateBuffer<BUFFERED_KEYS> incoming[2];  // with REPLAYS
  };
  Factors factors[KEY_STAGES];
  Barriers barriers;
  StreamKScheduler scheduler;
  AllRows<1> whole_scores;
  AllRows<2> whole_state[2];
  float score_scales[STAGES];
};

struct Forward : TileContext<Arguments, Shared> {
  using TileContext::TileContext;

  DEVICE bool keeps_states() const { return !TRANSITIONS && !REPLAYS && args.state_pass.states; }
  // TMA cannot stop at a sequence's end.
  DEVICE bool consumers_store_output(int chunk) const { return REPLAYS || work.rows(chunk) < CHUNK; }
};

struct Producer : Forward {
  using Forward::Forward;
  enum Role { MOVES_KEYS = 2, MOVES_VALUES };  // and the first two warps measure

  DEVICE void run() {
    const int role = warp_uniform(warp());
    if (role < MEASURING_WARPS) measure_queries();
    if (role == MOVES_KEYS) move_keys();
    if (role == MOVES_VALUES) move_values();
    sync_warp();
  }

 private:
  DEVICE void load_keys(int chunk) {
    const int stage = chunk % KEY_STAGES;
    constexpr u32 FACTOR_BYTES = PREPARED ? sizeof(Factors) : GATE_BYTES;
    const u32 mbarrier = shared.barriers.keys_loaded.expect_tx(chunk, (TRANSITIONS ? 2 : 4) * BOX_BYTES + FACTOR_BYTES);
    args.k.load<2>(shared.k[stage], work.keys(chunk), mbarrier);
    if (!TRANSITIONS) args.q.load<2>(shared.q[stage], work.queries(chunk), mbarrier);
    bulk_load(address_of(&shared.factors[stage]), args.state_pass.factors + work.entry(chunk), FACTOR_BYTES, mbarrier);
  }

  DEVICE void keep_inverse(int chunk) {
    shared.barriers.prepared.wait(chunk);
    if (lane() != 0) return;
    bulk_store(args.state_pass.inverses + work.entry(chunk), address_of(&shared.inverse[chunk % STAGES]), BOX_BYTES);
    keep_factors(args.state_pass.factors[work.entry(chunk)], shared.factors[chunk % KEY_STAGES]);
    tma_store_commit();
    tma_store_wait<0>();
  }

  DEVICE void await_consumers(int chunk) {
    shared.barriers.consumed.arrive_warp(chunk);
    shared.barriers.consumed.wait(chunk);
  }

  DEVICE void move_keys() {
    NO_UNROLL for (int chunk = -int(KEY_STAGES); chunk < work.chunks; ++chunk) {
      const int next = chunk + KEY_STAGES;
      const bool loads = next < work.chunks && lane() == 0;
      if (chunk >= 0) {
        if (loads) args.k.prefetch<2>(work.keys(next));
        if (loads && !TRANSITIONS && !REPLAYS) args.q.prefetch<2>(work.keys(next));
        if (!PREPARED && keeps_states() && work.slice == 0) keep_inverse(chunk);
        await_consumers(chunk);
      }
      if (loads) load_keys(next);
    }
  }

  DEVICE void store_results(int chunk) {
    if (keeps_states()) {
      bulk_store(args.state_pass.states + work.slice_entry(chunk), address_of(&shared.state), sizeof(SavedState));
      tma_store_commit();
    }
    if (args.out.data && !consumers_store_output(chunk)) {
      UNROLL for (int wg = 0; wg < 2; ++wg)
        tma_store(args.out.map, work.values(chunk, wg), address_of(&shared.v[chunk % STAGES][wg]));
    }
    tma_store_commit();
    tma_store_wait<1>();
    shared.barriers.state_left.arrive(chunk);
    tma_store_wait<0>();
  }

  DEVICE void move_values() {
    NO_UNROLL for (int chunk = -int(STAGES); chunk < work.chunks; ++chunk) {
      const int next = chunk + STAGES;
      const bool loads = next < work.chunks && !work.from_identity && lane() == 0;
      if (chunk >= 0) {
        if (loads) args.v.prefetch<2>(work.values(next));
        await_consumers(chunk);
        if (!TRANSITIONS && !REPLAYS && lane() == 0) store_results(chunk);
      }
      if (loads) {
        const u32 mbarrier = shared.barriers.values_loaded.expect_tx(next, 2 * BOX_BYTES);
        args.v.load<2>(shared.v[next % STAGES], work.values(next), mbarrier);
      }
    }
  }

  // The rows past a sequence's end count as zeros, which they may not have been set to yet.
  DEVICE void measure_queries() {
    const StatePass& state_pass = args.state_pass;
    for (int chunk = 0; chunk < work.chunks; ++chunk) {
      shared.barriers.keys_loaded.wait(chunk);
      NO_UNROLL for (int later = 0; later < CHUNK; later += 16 * MEASURING_WARPS) {
        float norm = state_pass.scale;
        // A replay has one query, in its last row.
        if (state_pass.normalize && (!REPLAYS || (work.length - 1) / 16 == warp_uniform(warp()) + later / 16)) {
          const float square = squared_norm(shared.q[chunk % KEY_STAGES], later);
          norm *= inverse_norm(diagonal_row() + later < work.rows(chunk) ? square : 0);
        }
        shared.factors[chunk % KEY_STAGES].fill_query(diagonal_row() + later, norm);
      }
      publish(shared.barriers.queries_measured, chunk);
    }
  }
};
