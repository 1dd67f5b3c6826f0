// Attention's backward pass in five GEMMs. Each of two consumer warpgroups owns 64 keys, and loops over the queries of
// all their heads on tiles [keys, queries]:
//
//   P = 2^(K Q^T - lse)     dS = P (V dO^T - delta)     dV += P dO     dK += dS Q     dQ += dS^T K
//
// dQ is summed over the work tiles in float32 in global memory. Where a tile of dQ is `ordered`, its semaphore makes
// the key tiles add to it from first to last. The first stores, so that nothing needs zeroing, and the last reads the
// sum and writes dQ itself. A work tile only ever waits for one with a lower ticket, which some CTA has already taken.
#include "backward_common.cuh"

// 64 queries' dQ, before its scale.
struct Sums {
  EightColumns columns[QK_WIDTH / 8];
};

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

static_assert(OUTER == 128);
static_assert(ALTERNATES || QK_WIDTH >= 128, "to share a step's dQ, each warpgroup needs 64 channels of it");
// The roles of the producer warpgroup's warps. Two add dQ, in alternate iterations, since each addition takes longer
// than an iteration.
enum Role { SCHEDULES, LOADS, ADDS };
// With ALTERNATES, one warpgroup finds an iteration's whole dQ.
constexpr int WARPS_PER_SUM = ALTERNATES ? 4 : 8;
constexpr int INNER_STAGES = TileScheduler<STAGES>::INNER_STAGES;

struct Shared {
  Operands operands;
  Tile<OUTER, INNER> d_scores[SCORE_STAGES];
  Sums d_q[SUM_STAGES];
  Records records;
  Pipeline<SCORE_STAGES> scores;
  MBarriers<INNER_STAGES> turn_came, summed;
};

// The main loop of a thread that adds dQ to global memory. When it frees an inner tile's record, that iteration's `d_q`
// is free too.
DEVICE void add_sums(const Arguments& args, Shared& shared, int first_iter) {
  auto& scheduler = shared.records.scheduler;
  for (int iter = first_iter;; iter += 2) {
    const InnerTile& record = scheduler.wait_inner_tile(iter);
    if (record.token < 0) return;
    const int entry = record.entry, turn = record.turn;
    const bool adds = !record.adds_last;
    if (record.turn_before > 0) semaphore_wait(args.dq_semaphore + entry, record.turn_before);
    shared.turn_came.arrive(iter);
    shared.summed.wait(iter);
    if (adds) {
      const u32 staged = address_of(&shared.d_q[u32(iter) % SUM_STAGES]);
      if (record.adds_first)
        bulk_store(args.sums + entry, staged, sizeof(Sums));
      else
        bulk_add_floats(args.sums + entry, staged, sizeof(Sums));
      tma_store_commit();
      tma_store_wait<0>();
    }
    scheduler.inner_pipeline.empty.arrive(iter);
    if (adds && turn > 0) {
      tma_store_complete();
      semaphore_release(args.dq_semaphore + entry, turn);
    }
  }
}

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int wg;
  Operands& operands = shared.operands;
  Records& records = shared.records;
  // dQ needs both warpgroups' dS. Given the room, the first finds it an iteration late, which lets it run ahead of the
  // second, so that one's arithmetic falls beside the other's products.
  const int lag = SCORE_STAGES > 1 && wg == 0;
  Accumulator<V_WIDTH> d_v;
  Accumulator<QK_WIDTH> d_k;
  Fragments<FORMAT, QK_WIDTH> k;  // if HELD > 0
  Fragments<FORMAT, V_WIDTH> v;   // if HELD > 1

  // ---- dQ

  DEVICE bool has_turn(int iter) const { return u32(iter) % 2 == wg; }

  template <int N>
  DEVICE void start_part(Accumulator<N>& d_q, int iter, int slab) const {
    gemm<OUTER, FORMAT>(d_q, OVERWRITE, mn_major(shared.d_scores[u32(iter) % SCORE_STAGES]),
                        mn_major(operands.k, slab));
  }
  template <int N>
  DEVICE void deliver_part(Accumulator<N>& d_q, int iter, int slab) const {
    const InnerTile& record = records.scheduler.inner_tile(iter);
    if (!ballot(record.adds_last)) {
      write_columns(shared.d_q[u32(iter) % SUM_STAGES].columns + 8 * slab, d_q);
      fence_async_proxy();
      return;
    }
    if (ballot(!record.adds_first)) {
      shared.turn_came.wait(iter);
      UNROLL for (int i = 0; i < N / 8; ++i) {
        const Quad x = load_from_l2(&args.sums[record.entry].columns[8 * slab + i].own());
        d_q.set(2 * i, d_q[2 * i] + Pair{x.a, x.b});
        d_q.set(2 * i + 1, d_q[2 * i + 1] + Pair{x.c, x.d});
      }
    }
    Position at = record.at;
    at.channel = 64 * slab;
    args.d_q.store<QK_SIZE>(at, record.rows, d_q, {args.backward.scale, args.backward.scale});
  }

  // This warpgroup's share of an iteration's dQ. `meanwhile` runs beside its first product.
  template <class Meanwhile>
  DEVICE void find_query_gradients(int iter, Meanwhile meanwhile) const {
    constexpr int REST = ALTERNATES ? 0 : QK_WIDTH - 128;  // channels, which the two take in turn
    Accumulator<ALTERNATES ? QK_WIDTH : 64> d_q;
    shared.scores.full.wait(iter);
    start_part(d_q, iter, ALTERNATES ? 0 : wg);
    meanwhile();
    if (iter >= SUM_STAGES) records.scheduler.inner_pipeline.empty.wait(iter - SUM_STAGES);
    gemm_wait<0>(d_q);
    if (REST == 0) shared.scores.consumer_release(iter);
    deliver_part(d_q, iter, ALTERNATES ? 0 : wg);
    if constexpr (REST > 0) {
      if (has_turn(iter)) {
        Accumulator<(REST > 0 ? REST : 16)> rest;
        start_part(rest, iter, 2);
        gemm_wait<0>(rest);
        deliver_part(rest, iter, 2);
      }
      shared.scores.consumer_release(iter);
    }
    shared.summed.arrive_warp(iter);
  }

  // ---- dK and dV

  DEVICE void start_weight_gradients(Scores& d_weights, u32 stage) {
    if constexpr (HELD > 1)
      gemm(d_weights, OVERWRITE, v, k_major(operands.d_out[stage]));
    else
      gemm<V_WIDTH, FORMAT>(d_weights, OVERWRITE, k_major(operands.v, 64 * wg), k_major(operands.d_out[stage]));
  }

  // Leaves dV's product running.
  DEVICE Fragments<FORMAT, INNER> find_score_gradients(const SoftmaxBackward& softmax, int iter) {
    const u32 stage = u32(iter) % STAGES;
    Scores s, d_weights;
    if constexpr (HELD > 0)
      gemm(s, OVERWRITE, k, k_major(operands.q[stage]));
    else
      gemm<QK_WIDTH, FORMAT>(s, OVERWRITE, k_major(operands.k, 64 * wg), k_major(operands.q[stage]));
    auto weights = softmax.probabilities(s, records.scheduler.inner_tile(iter), stage);
    // Short of registers, dP takes the place of the scores, and the factors of dS are rounded.
    const auto factors = DROPOUT || HAS_TERMS ? to_fragments<FORMAT>(s) : weights;
    start_weight_gradients(d_weights, stage);
    gemm(d_v, ADD, weights, mn_major(operands.d_out[stage]));
    if constexpr (THRIFTY)
      return softmax.score_gradients<1>(factors, d_weights, stage);
    else
      return softmax.score_gradients<1>(s, d_weights, stage);
  }

  DEVICE void iterate(const SoftmaxBackward& softmax, int iter, bool opens) {
    records.queries.full.wait(iter);
    auto d_scores = find_score_gradients(softmax, iter);
    shared.scores.producer_acquire(iter);
    store(reinterpret_cast<Box*>(&shared.d_scores[u32(iter) % SCORE_STAGES]) + wg, d_scores);
    gemm(d_k, ADD, d_scores, mn_major(operands.q[u32(iter) % STAGES]));
    fence_async_proxy();
    shared.scores.producer_commit(iter);

    gemm_wait<0>(d_k, d_v);
    records.queries.consumer_release(iter);
    if (!(lag && opens) && (!ALTERNATES || has_turn(iter - lag))) find_query_gradients(iter - lag, [] {});
  }

  DEVICE void run() {
    const BackwardArguments& backward = args.backward;
    for (int number = 0, iter = 0, iters; (iters = records.scheduler.wait_work_tile(number)) >= 0; ++number) {
      const WorkTile& work = records.scheduler.work_tile(number);
      const SoftmaxBackward softmax(backward.common, records, work, 64 * wg);
      d_k = {};
      d_v = {};
      records.keys.full.wait(number);
      if constexpr (HELD > 0) k = load_rows<FORMAT>(operands.k, 64 * wg);
      if constexpr (HELD > 1) v = load_rows<FORMAT>(operands.v, 64 * wg);
      for (const int first = iter; iter < first + iters; ++iter) iterate(softmax, iter, iter == first);

      const bool owes = lag && iters > 0 && (!ALTERNATES || has_turn(iter - 1));
      if (!owes) records.keys.consumer_release(number);
      const Position at = later(work.at, 64 * wg);
      backward.d_v.store<V_SIZE>(at, work.rows - 64 * wg, d_v,
                                 {backward.common.keep_scale, backward.common.keep_scale});
      backward.d_k.store<QK_SIZE>(at, work.rows - 64 * wg, d_k, {backward.scale, backward.scale});
      records.scheduler.work_pipeline.consumer_release(number);
      if (owes) {
        find_query_gradients(iter - 1, [&] {
          wgmma_wait<0>();
          if (QK_WIDTH <= 128) records.keys.consumer_release(number);
        });
        if (QK_WIDTH > 128) records.keys.consumer_release(number);
      }
    }
  }
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  auto& scheduler = shared.records.scheduler;
  const int role = warp_uniform(warp());
  if (role == SCHEDULES) {
    const int end = run_scheduler(args.backward.common, scheduler);
    NO_UNROLL for (int iter = end; iter < end + 2; ++iter) {  // for each adding warp
      scheduler.inner_pipeline.producer_acquire(iter);
      if (lane() == 0) scheduler.inner_tile(iter).token = -1;
      scheduler.inner_pipeline.producer_commit(iter);
    }
  } else if (role == LOADS) {
    Loader{args.backward, shared.operands, shared.records, /*frees_inner_tiles=*/false}.run();
  } else if (lane() == 0) {
    add_sums(args, shared, role - ADDS);
  }
}

KERNEL(seqmix_attention_hopper_backward, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.records.init();
    shared.scores.full.init(CONSUMER_WARPS);
    shared.scores.empty.init(WARPS_PER_SUM);
    shared.turn_came.init(1);
    shared.summed.init(WARPS_PER_SUM);
    fence_async_proxy();
  }
  named_barrier_sync(BLOCK_BARRIER, Budget::THREADS);
  if (Budget::is_producer()) {
    Budget::become_producer();
    produce(args, shared);
  } else {
    Budget::become_consumer();
    Consumer{args, shared, warpgroup()}.run();
  }
}
