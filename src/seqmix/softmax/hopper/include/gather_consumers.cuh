// The consumers of the forward kernels that gather their keys. O for 64 rows fills two warpgroups' registers, so the
// work is divided by GEMM:
//
//   the softmax warpgroup    holds Q, finds S = Q K^T, runs the online softmax, and leaves P in shared memory
//   two value warpgroups     each hold half of O's channels, and add P V
//
// Left alone, P V would delay the next Q K^T, and the tensor cores would then idle during its softmax. So the late
// value warpgroup gets P only once that Q K^T has been issued.
#pragma once
#include "gather_pipeline.cuh"
#include "online_softmax.cuh"

enum Half { LATE, EARLY };

struct SoftmaxWarpgroup {
  const Results& results;
  GatherShared& shared;
  int iter = 0, number = 0;
  ScoreOptions scores;
  Fragments<FORMAT, HALF> q;
  Fragments<FORMAT, 64 * OTHER_SLABS> q_others;
  OnlineSoftmax softmax;

  DEVICE Holds wait_stage() const {
    shared.late_pipeline.full.wait(iter);
    return Holds(warp_uniform(shared.record(iter).holds));
  }
  DEVICE void hand_over(Half half, int of_iter) const { shared.handed[half].arrive_warp(of_iter); }

  DEVICE void hand_over_both(Holds holds) const {
    if (leads_warpgroup()) shared.handoff(iter).holds = holds;
    hand_over(EARLY, iter);
    hand_over(LATE, iter);
  }

  DEVICE void begin_work_tile(const WorkTile& work) {
    if (SHARES_VALUES) q = load_rows<FORMAT>(*reinterpret_cast<const Tile<64, HALF>*>(shared.late(iter)));
    if (OTHER_WIDTH > 0)
      q_others =
          load_rows<FORMAT>(*reinterpret_cast<const Tile<64, 64 * OTHER_SLABS>*>(shared.late(iter) + HALF_SLABS));
    scores = QUANTIZED ? results.scores.times(results.k_scale.of(work.key_head)) : results.scores;
    softmax.reset(minus_infinity());
    const bool has_sinks = warp_uniform(work.has_sinks);
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      if (has_sinks) softmax.row_max[lower] = results.sinks[results.query(work, own_row(lower)).head] * LOG2_E;
      if (!work.is_valid) softmax.row_sum[lower] = as_float(~0u);
    }
  }

  template <int WIDTH, int N>
  DEVICE static void append_qk(Accumulator<64>& s, Into into, const Fragments<FORMAT, N>& queries, const Box* keys) {
    UNROLL for (int k_step = 0; k_step < WIDTH / 16; ++k_step)
      wgmma<FORMAT, 64, false>(s.x, queries.x + 4 * k_step, k_major(keys).descriptor(k_step),
                               into == ADD || k_step > 0);
  }
  DEVICE void issue_qk(Accumulator<64>& s) {
    const int key_tile = iter - number - 1;
    shared.early_pipeline.full.wait(key_tile);
    fence_async_proxy();  // for the writes of cp.async
    wgmma_fence();
    append_qk<FIRST_WIDTH>(s, OVERWRITE, q, shared.late(iter));
    append_qk<OTHER_WIDTH>(s, SHARES_VALUES ? ADD : OVERWRITE, q_others, shared.late(iter) + HALF_SLABS);
    gemm_append<SECOND_WIDTH, FORMAT>(s, ADD, k_major(shared.early_queries()), k_major(shared.early(key_tile)));
    wgmma_commit();
  }

  DEVICE void mask(Accumulator<64>& s, const WorkTile& work) {
    const StageRecord& record = shared.record(iter);
    if (any_lane(record.flags.words[0] & StageRecord::CUTS_ROWS)) {
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const int own = work.position + results.query(work, own_row(lower)).token - record.token;
        confine_row(s, lower, {own - results.left, own + results.right + 1});
      }
    }
    UNROLL for (int sixteen = 0; sixteen < 4; ++sixteen) {
      const u32 flags = record.flags.words[sixteen], live = flags >> own_column(0);
      if (flags & StageRecord::INVALID) softmax.row_sum[0] = softmax.row_sum[1] = as_float(~0u);
      UNROLL for (int i = 0; i < 8; ++i) {
        float& x = s.x[8 * sixteen + i];
        x = live >> (i / 4 * 8 + i % 2) & 1 ? x : minus_infinity();
      }
    }
  }

  DEVICE void iterate(const WorkTile& work, bool opens) {
    Accumulator<64> s;
    issue_qk(s);
    if (!opens) hand_over(LATE, iter - 1);
    const bool masks = any_lane(shared.record(iter).flags.words[lane() % 4] != StageRecord::ALL_LIVE);
    gemm_wait<0>(s);
    scores.apply(s);
    if (masks) mask(s, work);
    float rescale[2] = {1, 1};
    UNROLL for (int lower = 0; lower < 2; ++lower)
      softmax.update_max<false>(s, lower, scores.to_base_2, rescale[lower]);
    UNROLL for (int lower = 0; lower < 2; ++lower)
      softmax.exponentiate(s, lower, scores.to_base_2);
    Handoff& handoff = shared.handoff(iter);
    if (lane() % 4 == 0) handoff.factors[thread_index() % WARPGROUP / 4] = {rescale[0], rescale[1]};
    if (leads_warpgroup()) handoff.holds = KEYS;
    if (OTHER_WIDTH > 0) sync_warpgroup();  // until then, another warp's Q K^T may read that slab
    store(shared.weights(iter), to_fragments<FORMAT>(s));
    fence_async_proxy();
    hand_over(EARLY, iter);
    sync_warp();  // or the compiler would no longer know that the warp agrees, and do without uniform registers
  }

  // Stores the lse, and tells the value warpgroups where O goes.
  DEVICE void end_work_tile(const WorkTile& work) const {
    Handoff& handoff = shared.handoff(iter);
    const float v_scale = QUANTIZED ? results.v_scale.of(work.key_head) : 1;
    float factors[2];
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const float sum = quad_sum(softmax.row_sum[lower]), lse = softmax.row_max[lower] + fast_log2(sum);
      const int row = own_row(lower);
      factors[lower] = sum == 0 ? 0 : v_scale * fast_rcp(sum);
      const auto query = results.query(work, row);
      const int partial_row = work.piece * results.piece_rows + row;
      const bool is_partial = work.piece >= 0, stores = lane() % 4 == 0 && row < work.rows;
      void* target =
          is_partial ? static_cast<void*>(results.partials + i64(partial_row) * V_SIZE) : results.out_row(work, query);
      if (lane() % 4 == 0) handoff.targets[row] = stores ? target : nullptr;
      float* own_lse = is_partial ? results.partial_lse + partial_row : results.lse_of(work, query);
      if (stores) *own_lse = is_partial ? lse : lse * (1 / LOG2_E);
    }
    if (lane() % 4 == 0) handoff.factors[thread_index() % WARPGROUP / 4] = {factors[0], factors[1]};
    if (leads_warpgroup()) handoff.is_partial = work.piece >= 0;
    sync_warp();
  }

  DEVICE void run() {
    for (; wait_stage() == QUERIES; iter = warp_uniform(iter), number = warp_uniform(number + 1)) {
      const WorkTile& work = shared.work_tile(number);
      begin_work_tile(work);
      hand_over_both(QUERIES);
      shared.query_pipeline.full.wait(number);
      bool opens = true;
      for (++iter; wait_stage() == KEYS; ++iter, opens = false) iterate(work, opens);
      shared.query_pipeline.consumer_release(number);
      if (!opens) hand_over(LATE, iter - 1);
      end_work_tile(work);
    }
    hand_over_both(NOTHING);
  }
};

template <Half WHICH>
struct ValueWarpgroup {
  static constexpr int FIRST = WHICH == LATE ? 0 : HALF, COLUMNS = clamped(V_SIZE - FIRST, HALF);
  GatherShared& shared;
  Accumulator<HALF> out;

  // The assembler refuses an instruction that needs more registers than a thread has at the launch, as N = 256 would.
  DEVICE void add_values(const Box* weights, const Box* values) {
    constexpr int N = HALF > 192 ? 128 : HALF;
    out.pin_all();
    wgmma_fence();
    UNROLL for (int i = 0; i < 4 * HALF / N; ++i) {
      const int k_step = i / (HALF / N), column = i % (HALF / N) * N;
      const u32 b = mn_major(values).next_box(column / 64).descriptor(k_step);
      wgmma<FORMAT, N, false, true>(out.x + column / 2, k_major(weights).descriptor(k_step), b, true);
    }
    wgmma_commit();
    gemm_wait<0>(out);
  }
  DEVICE void epilogue(void* target, int lower, float factor, bool is_partial) const {
    if (!is_partial) {
      Vector* row = target ? static_cast<Vector*>(target) + FIRST / 8 : nullptr;
      return store_row<FORMAT>(row, COLUMNS, out, lower, factor);
    }
    Pair* row = static_cast<Pair*>(target) + FIRST / 2 + lane() % 4;
    UNROLL for (int eight = 0; 8 * eight < COLUMNS; ++eight) {
      if (target) row[4 * eight] = out[2 * eight + lower] * factor;
    }
  }

  DEVICE Holds wait_stage(int iter) const {
    shared.handed[WHICH].wait(iter);
    return Holds(warp_uniform(shared.handoff(iter).holds));
  }
  DEVICE Pair factors(int iter) const { return shared.handoff(iter).factors[thread_index() % WARPGROUP / 4]; }

  DEVICE void run() {
    Holds holds = wait_stage(0);
    shared.late_pipeline.consumer_release(0);
    for (int iter = 1, key_tile = 0; holds == QUERIES;
         iter = warp_uniform(iter + 1), key_tile = warp_uniform(key_tile)) {
      out = {};
      for (; (holds = wait_stage(iter)) == KEYS; ++iter, ++key_tile) {
        const Pair rescale = factors(iter);
        if (any_lane(rescale.x != 1 || rescale.y != 1))
          out.fill([&](int pair) { return out[pair] * (pair % 2 ? rescale.y : rescale.x); });
        add_values(shared.weights(iter), WHICH == LATE ? shared.late(iter) : shared.early(key_tile));
        if (WHICH == EARLY) shared.early_pipeline.consumer_release(key_tile);
        shared.late_pipeline.consumer_release(iter);
      }
      const Handoff& handoff = shared.handoff(iter);
      const Pair last = factors(iter);
      void *upper = handoff.targets[own_row(0)], *lower = handoff.targets[own_row(1)];
      const bool is_partial = warp_uniform(handoff.is_partial);
      shared.late_pipeline.consumer_release(iter);
      epilogue(upper, 0, last.x, is_partial);
      epilogue(lower, 1, last.y, is_partial);
    }
  }
};

constexpr int GATHER_THREADS = 4 * WARPGROUP;

// A kernel's body, after its prologue. `produce` takes a `Gatherer`.
template <class Produce>
DEVICE void run_roles(const Results& results, GatherShared& shared, Produce produce) {
  // A product's registers start at the 24th, so 128 of O need 160.
  constexpr int PER_VALUES = 160, PER_PRODUCER = 40, PER_SOFTMAX = 512 - 2 * PER_VALUES - PER_PRODUCER;
  const int role = warpgroup();
  if (role == 0) {
    setmaxnreg_inc<PER_SOFTMAX>();
    SoftmaxWarpgroup{results, shared}.run();
  } else if (role == 1) {
    setmaxnreg_inc<PER_VALUES>();
    ValueWarpgroup<LATE>{shared}.run();
  } else if (role == 2) {
    setmaxnreg_inc<PER_VALUES>();
    ValueWarpgroup<EARLY>{shared}.run();
  } else {
    setmaxnreg_dec<PER_PRODUCER>();
    Gatherer gatherer{shared};
    produce(gatherer);
    gatherer.finish();
  }
}
