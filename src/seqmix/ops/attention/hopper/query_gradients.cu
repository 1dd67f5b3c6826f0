// dQ for heads that are too wide for backward.cu. Each of two warpgroups owns 64 queries and walks the keys:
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

using KeysOnWay = KeyStream<QK_WIDTH, STAGES>;
using ValuesOnWay = KeyStream<V_WIDTH, VALUE_STAGES>;
static_assert(VALUE_STAGES <= STAGES);

struct Shared {
  Tile<64, QK_WIDTH> q[CONSUMERS];
  Tile<64, V_WIDTH> d_out[CONSUMERS];
  KeysOnWay::Keys k[STAGES];
  ValuesOnWay::Keys v[VALUE_STAGES];
  Schedule<STAGES> schedule;
  Pipeline<1> queries[CONSUMERS];
  KeysOnWay::Barriers key_barriers;
  ValuesOnWay::Barriers value_barriers;

  DEVICE KeysOnWay keys() { return {k, key_barriers}; }
  DEVICE ValuesOnWay values() { return {v, value_barriers}; }
};

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int consumer;
  const Common& common = args.common;
  float lse[2], delta[2];
  Accumulator<QK_WIDTH> d_q;

  DEVICE void load_statistics(const Job& job) {
    const int first_row = job.first + 64 * consumer;
    const int tile_id = common.outer.first_tile_id(job.sight.sequence, 64) + first_row / 64;
    const Statistics& own = args.statistics[job.at.head * common.query_tile_ids + tile_id];
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      lse[lower] = job.rows > 64 * consumer ? own.lse[own_row(lower)] : 0;
      delta[lower] = job.rows > 64 * consumer ? own.delta[own_row(lower)] : 0;
    }
  }

  DEVICE void take_step(const RowMask& mask, int number, int step, bool closes) {
    Scores s, d_weights;
    shared.values().wait(step);
    gemm<V_WIDTH, FORMAT>(d_weights, OVERWRITE, k_major(shared.d_out[consumer]), k_major(shared.values().tile(step)));
    shared.keys().wait(step);
    gemm<QK_WIDTH, FORMAT>(s, OVERWRITE, k_major(shared.q[consumer]), k_major(shared.keys().tile(step)));
    const Step& record = shared.schedule.step(step);
    const auto edge = mask.edge(record);
    gemm_wait<1>(d_weights);
    shared.values().consumer_release(step);
    gemm_wait<0>(s);
    if (closes) shared.queries[consumer].consumer_release(number);

    cap_scores(common, s);
    mask.apply(common, s, record, edge);
    const DropoutKeys dropout = record.dropout;
    const auto gradient = [&](int i) {
      const bool keeps = !DROPOUT || dropout.keeps(common, mask.row, edge.token + own_column(0), i);
      const Weight weight(common, s.x[i], lse[i / 2 % 2], keeps);
      return score_gradient(common, weight.factor, d_weights.x[i], delta[i / 2 % 2]);
    };
    auto d_scores =
        fragments<FORMAT, INNER>([&](int pair) { return Pair{gradient(2 * pair), gradient(2 * pair + 1)}; });
    gemm(d_q, ADD, d_scores, mn_major(shared.keys().tile(step)));
    gemm_wait<0>(d_q);
    shared.keys().consumer_release(step);
  }

  DEVICE void run() {
    for (int number = 0, step = 0, steps; (steps = shared.schedule.await_job(number)) >= 0; ++number) {
      const Job& job = shared.schedule.job(number);
      const RowMask mask(common, job, 64 * consumer);
      load_statistics(job);
      d_q = {};
      shared.queries[consumer].full.wait(number);
      for (const int end = step + steps; step < end; ++step) take_step(mask, number, step, step + 1 == end);
      if (steps == 0) shared.queries[consumer].consumer_release(number);
      args.d_q.store<QK_SIZE>(later(job.at, 64 * consumer), job.rows - 64 * consumer, d_q, {args.scale, args.scale});
      shared.schedule.jobs.consumer_release(number);
    }
  }
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  const int role = warp_uniform(warp());
  if (role == SCHEDULES) {
    list_jobs(args.common, shared.schedule);
  } else if (role == LOADS_QUERIES) {
    const auto prefetch = [&](Position at) {
      args.q.prefetch<Tile<64, QK_WIDTH>::SLABS>(at);
      args.d_out.prefetch<Tile<64, V_WIDTH>::SLABS>(at);
    };
    const auto load = [&](int consumer, Position at, u32 mbarrier) {
      args.q.load(shared.q[consumer], at, mbarrier);
      args.d_out.load(shared.d_out[consumer], at, mbarrier);
    };
    load_queries(shared.schedule, shared.queries, sizeof(shared.q[0]) + sizeof(shared.d_out[0]), prefetch, load);
  } else if (role == LOADS_KEYS) {
    shared.keys().load(args.common, args.k, shared.schedule, /*clears=*/true, /*frees_steps=*/true);
  } else {
    shared.values().load(args.common, args.v, shared.schedule, /*clears=*/true, /*frees_steps=*/false);
  }
}

KERNEL(seqmix_attention_hopper_query_gradients, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.schedule.init(4 * CONSUMERS + 3);  // and the loading warps
    for (auto& pipeline : shared.queries) pipeline.init(4);
    shared.key_barriers.init(4 * CONSUMERS);
    shared.value_barriers.init(4 * CONSUMERS);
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
