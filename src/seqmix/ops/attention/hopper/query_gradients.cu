// dQ for heads that are too wide for backward.cu. Each of two warpgroups owns 64 queries and loops over the keys:
//
//   P = 2^(Q K^T - lse)     dS = P (dO V^T - delta)     dQ += dS K
#include "scores.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int CONSUMERS = OUTER / 64;
using Budget = RegisterBudget<CONSUMERS, PRODUCER_REGISTERS>;
enum Role { SCHEDULES, LOADS_QUERIES, LOADS_KEYS, LOADS_VALUES };  // of the producer warpgroup's warps

using KPipeline = KVPipeline<QK_WIDTH, STAGES>;
using VPipeline = KVPipeline<V_WIDTH, VALUE_STAGES>;
static_assert(VALUE_STAGES <= STAGES);

struct Shared {
  Tile<64, QK_WIDTH> q[CONSUMERS];
  Tile<64, V_WIDTH> d_out[CONSUMERS];
  KPipeline::Keys k[STAGES];
  VPipeline::Keys v[VALUE_STAGES];
  PartialScores<2> partial[CONSUMERS];
  TileScheduler<STAGES> scheduler;
  Pipeline<1> queries[CONSUMERS];
  KPipeline::Barriers key_barriers;
  VPipeline::Barriers value_barriers;

  DEVICE KPipeline keys() { return {k, key_barriers}; }
  DEVICE VPipeline values() { return {v, value_barriers}; }
};

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int wg;
  const Common& common = args.common;
  float lse[2], delta[2];
  Accumulator<QK_WIDTH> d_q;

  DEVICE void load_statistics(const WorkTile& work) {
    const int first_row = work.first + 64 * wg;
    const int tile_id = common.outer.first_tile_id(work.mask.sequence, 64) + first_row / 64;
    const Statistics& own = args.statistics[work.at.head * common.query_tile_ids + tile_id];
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      lse[lower] = work.rows > 64 * wg ? own.lse[own_row(lower)] : 0;
      delta[lower] = work.rows > 64 * wg ? own.delta[own_row(lower)] : 0;
    }
  }

  DEVICE void iterate(const RowMask& mask, int number, int iter, bool closes) {
    Scores s, d_weights;
    shared.values().wait(iter);
    gemm<V_WIDTH, FORMAT>(d_weights, OVERWRITE, k_major(shared.d_out[wg]), k_major(shared.values().tile(iter)));
    shared.keys().wait(iter);
    gemm<QK_WIDTH, FORMAT>(s, OVERWRITE, k_major(shared.q[wg]), k_major(shared.keys().tile(iter)));
    const InnerTile& record = shared.scheduler.inner_tile(iter);
    const auto edge = mask.edge(common, record);
    gemm_wait<1>(d_weights);
    shared.values().consumer_release(iter);
    gemm_wait<0>(s);
    if (closes) shared.queries[wg].consumer_release(number);

    if constexpr (SPLIT) shared.partial[wg].add_to(iter, s, d_weights);
    common.scores.apply(s);
    mask.apply(common, s, record, edge);
    const DropoutKeys dropout = record.dropout;
    const auto gradient = [&](int i) {
      const bool keeps = !DROPOUT || dropout.keeps(common, mask.row, edge.token + own_column(0), i);
      const Weight weight(common, s.x[i], lse[i / 2 % 2], keeps);
      return score_gradient(common, weight.factor, d_weights.x[i], delta[i / 2 % 2]);
    };
    auto d_scores =
        fragments<FORMAT, INNER>([&](int pair) { return Pair{gradient(2 * pair), gradient(2 * pair + 1)}; });
    gemm(d_q, ADD, d_scores, mn_major(shared.keys().tile(iter)));
    gemm_wait<0>(d_q);
    shared.keys().consumer_release(iter);
  }

  DEVICE void run() {
    int iter = 0;
    for (int number = 0, iters; (iters = shared.scheduler.wait_work_tile(number)) >= 0; ++number) {
      const WorkTile& work = shared.scheduler.work_tile(number);
      const RowMask mask(common, work, 64 * wg);
      load_statistics(work);
      d_q = {};
      shared.queries[wg].full.wait(number);
      for (const int end = iter + iters; iter < end; ++iter) iterate(mask, number, iter, iter + 1 == end);
      if (iters == 0) shared.queries[wg].consumer_release(number);
      args.d_q.store<QK_SIZE>(own_part<QK_WIDTH>(later(work.at, 64 * wg)), work.rows - 64 * wg, d_q,
                              {args.scale, args.scale});
      shared.scheduler.work_pipeline.consumer_release(number);
    }
    if (SPLIT) shared.partial[wg].close(iter);
  }
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  const int role = warp_uniform(warp());
  if (role == SCHEDULES) {
    run_scheduler(args.common, shared.scheduler);
  } else if (role == LOADS_QUERIES) {
    const auto prefetch = [&](Position at) {
      args.q.prefetch<Tile<64, QK_WIDTH>::SLABS>(own_part<QK_WIDTH>(at));
      args.d_out.prefetch<Tile<64, V_WIDTH>::SLABS>(own_part<V_WIDTH>(at));
    };
    const auto load = [&](int wg, int, Position at, u32 mbarrier) {
      args.q.load(shared.q[wg], own_part<QK_WIDTH>(at), mbarrier);
      args.d_out.load(shared.d_out[wg], own_part<V_WIDTH>(at), mbarrier);
    };
    load_queries(shared.scheduler, shared.queries, sizeof(shared.q[0]) + sizeof(shared.d_out[0]), prefetch, load);
  } else if (role == LOADS_KEYS) {
    shared.keys().load(args.common, args.k, shared.scheduler, /*clears=*/true, /*frees_inner_tiles=*/true);
  } else {
    shared.values().load(args.common, args.v, shared.scheduler, /*clears=*/true, /*frees_inner_tiles=*/false);
  }
}

KERNEL(seqmix_attention_hopper_query_gradients, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.scheduler.init(4 * CONSUMERS + 3);  // and the producer warps
    for (auto& pipeline : shared.queries) pipeline.init(4);
    shared.key_barriers.init(4 * CONSUMERS);
    shared.value_barriers.init(4 * CONSUMERS);
    for (int wg = 0; wg < CONSUMERS && SPLIT; ++wg) shared.partial[wg].init();
    fence_async_proxy();
  }
  sync_after_init(Budget::THREADS);
  if (Budget::is_producer()) {
    Budget::become_producer();
    produce(args, shared);
  } else {
    Budget::become_consumer();
    Consumer{args, shared, warpgroup()}.run();
  }
}
