// The shared memory of head_backward.cu, and its producer warpgroup, which moves all data and waits for other CTAs.
//
// There is room for two chunks of q and k only, so the rest is prefetched to L2 and loaded as room comes free.
#pragma once
#include "head_gradients.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int SUMMING_WARPS = TRANSITIONS ? 0 : CHUNK / 32;

// The consumers arrive at each of their barriers as early as they can, and wait as late as they can. So one warpgroup
// can run ahead, and do its arithmetic during the other's GEMMs.
struct Barriers {
  MBarriers<2> keys_loaded;
  MBarriers<1> values_loaded;  // and dO and S
  MBarriers<1> squares_ready;  // P is stored and T is loaded. `Sums` is free by then too.
  MBarriers<1> solved;         // E, dV and D are stored, and T is free
  MBarriers<1> pairs_stored;   // dP and dL
  MBarriers<1> values_free;    // and dO, dV and S
  MBarriers<1> summed;         // `Sums` is whole, and no GEMM reads q or k any more
  MBarriers<2> finished;       // dQ and dK are stored, and the factors are free

  DEVICE void init() {
    keys_loaded.init(1);
    values_loaded.init(1);
    squares_ready.init(STATE_WARPS + SUMMING_WARPS + 1);
    solved.init(STATE_WARPS);
    pairs_stored.init(STATE_WARPS);
    values_free.init(STATE_WARPS);
    summed.init(STATE_WARPS);
    finished.init(STATE_WARPS + SUMMING_WARPS);
  }
};

struct Shared {
  Box keys[2][2][2];    // [stage][q, k][wg]. dQ and dK take their place on the way out.
  Box gradients[2][2];  // [dO, dV][wg]
  Box values[2];        // V, then E
  SavedState state, d_state;
  Box inverse, scores, d_pairs[2];  // dP and dL
  Factors factors[2];
  Sums sums;
  Barriers barriers;
  StreamKScheduler scheduler;
  AllRows<2> whole_d_state, whole_scores, whole_v_new, whole_d_values;
  AllRows<1> whole_d_pairs[2];
  struct {
    float state, d_state, v_new, d_values, d_pairs[2];
  } operand_scales;
};

// Iterations count from a work tile's last chunk, which alone can be short.
struct Backward : TileContext<Arguments, Shared> {
  using TileContext::TileContext;

  DEVICE int chunk_at(int iter) const { return work.chunks - 1 - iter; }
  DEVICE bool is_short(int iter) const { return work.rows(chunk_at(iter)) < CHUNK; }
  // TMA cannot stop at a sequence's end. And with a scale, the result dV has room only for a moment.
  DEVICE bool consumers_store_d_values(int iter) const { return SCALED || is_short(iter); }
  DEVICE int cta_rank() const { return warp_uniform(shared.scheduler.cta_rank); }
  // dQ and dK have a head for each CTA group.
  DEVICE Position key_gradients_at(int iter, int wg) const {
    Position at = work.keys(chunk_at(iter));
    at.head = shared.scheduler.work_group;
    at.channel = 64 * wg;
    return at;
  }
};

struct Producer : Backward {
  using Backward::Backward;
  enum Role { MOVES_KEYS, MOVES_VALUES };  // and the other two warps sum

  DEVICE void run() {
    const int role = warp_uniform(warp());
    if (role == MOVES_KEYS)
      move_keys();
    else if (role == MOVES_VALUES)
      move_values();
    else if (!TRANSITIONS)
      sum_tokens();
  }

 private:
  DEVICE void load_keys(int iter) {
    const int chunk = chunk_at(iter);
    if (chunk < 0 || lane() != 0) return;
    const u32 mbarrier = shared.barriers.keys_loaded.expect_tx(iter, 4 * BOX_BYTES + sizeof(Factors));
    args.q.load<2>(shared.keys[iter & 1][0], work.keys(chunk), mbarrier);
    args.k.load<2>(shared.keys[iter & 1][1], work.keys(chunk), mbarrier);
    bulk_load(address_of(&shared.factors[iter & 1]), args.state_pass.factors + work.entry(chunk), sizeof(Factors),
              mbarrier);
  }

  DEVICE void store_key_gradients(int iter, bool adds) {
    if (lane() != 0) return;
    UNROLL for (int box = 0; box < 4; ++box) {
      const TensorMap& map = box < 2 ? args.d_q.map : args.d_k.map;
      const u32 from = address_of(&shared.keys[iter & 1][box / 2][box % 2]);
      adds ? tma_reduce_add(map, key_gradients_at(iter, box % 2), from)
           : tma_store(map, key_gradients_at(iter, box % 2), from);
    }
    tma_store_commit();
    tma_store_wait<0>();
  }

  // The CTAs of a group share q and k, and sum their gradients in global memory, in one order. The first stores each
  // chunk's, and each of the others adds its own once the one before has.
  DEVICE void move_keys() {
    const SchedulerParams& params = args.state_pass.params;
    const StreamKScheduler& scheduler = shared.scheduler;
    const int rank = cta_rank();
    load_keys(0);
    load_keys(1);
    for (int iter = 0; iter < work.chunks; ++iter) {
      const int done = scheduler.chunks_before + iter + 1;
      shared.barriers.finished.wait(iter);
      if (!TRANSITIONS && rank > 0) semaphore_wait_warp(&params.semaphores[scheduler.ticket - 1].chunks_done, done);
      if (!TRANSITIONS && (rank > 0 || !is_short(iter))) store_key_gradients(iter, rank > 0);
      sync_warp();
      load_keys(iter + 2);
      if (!TRANSITIONS && lane() == 0 && rank + 1 < params.cta_group_size) {
        tma_store_complete();
        semaphore_release(&params.semaphores[scheduler.ticket].chunks_done, done);
      }
    }
  }

  DEVICE void prefetch(int iter) {
    const int chunk = chunk_at(iter);
    if (chunk < 0) return;
    bulk_prefetch(args.state_pass.inverses + work.entry(chunk), BOX_BYTES);
    args.d_out.prefetch<2>(work.values(chunk));
    if (TRANSITIONS) return;
    args.v.prefetch<2>(work.values(chunk));
    bulk_prefetch(args.state_pass.states + work.slice_entry(chunk), sizeof(SavedState));
  }
  DEVICE void load_inverse(int iter) {
    if (chunk_at(iter) < 0) return;
    const u32 mbarrier = shared.barriers.squares_ready.expect_tx(iter, BOX_BYTES);
    bulk_load(address_of(&shared.inverse), args.state_pass.inverses + work.entry(chunk_at(iter)), BOX_BYTES, mbarrier);
  }
  DEVICE void load_values(int iter) {
    const int chunk = chunk_at(iter);
    if (chunk < 0) return;
    constexpr u32 BYTES = TRANSITIONS ? 2 * BOX_BYTES : 4 * BOX_BYTES + sizeof(SavedState);
    const u32 mbarrier = shared.barriers.values_loaded.expect_tx(iter, BYTES);
    args.d_out.load<2>(shared.gradients[0], work.values(chunk), mbarrier);
    if (TRANSITIONS) return;
    args.v.load<2>(shared.values, work.values(chunk), mbarrier);
    bulk_load(address_of(&shared.state), args.state_pass.states + work.slice_entry(chunk), sizeof(SavedState),
              mbarrier);
  }

  DEVICE void move_values() {
    if (lane() != 0) return;
    load_inverse(0);
    load_values(0);
    NO_UNROLL for (int iter = 0; iter < work.chunks; ++iter) {
      prefetch(iter + 1);
      shared.barriers.solved.wait(iter);
      load_inverse(iter + 1);
      if constexpr (!TRANSITIONS) {
        if (!consumers_store_d_values(iter)) {
          UNROLL for (int wg = 0; wg < 2; ++wg)
            tma_store(args.d_v.map, work.values(chunk_at(iter), wg), address_of(&shared.gradients[1][wg]));
          tma_store_commit();
          tma_store_wait<0>();
        }
        shared.barriers.values_free.wait(iter);
      }
      load_values(iter + 1);
    }
  }

  DEVICE void sum_tokens() {
    for (int iter = 0; iter < work.chunks; ++iter) {
      shared.barriers.squares_ready.arrive_warp(iter);
      shared.barriers.summed.wait(iter);
      store_token_gradients(shared.sums, shared.factors[iter & 1], args.token_sums[work.slice_entry(chunk_at(iter))]);
      shared.barriers.finished.arrive_warp(iter);
    }
  }
};
