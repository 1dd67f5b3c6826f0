// Attention's forward pass, persistent and warp-specialised. Each consumer warpgroup owns 64 queries, and loops over
// the keys with an online softmax:
//
//   m' = max(m, rowmax(S))      P = 2^(S - m')      l' = l 2^(m - m') + rowsum(P)      O' = O 2^(m - m') + P V
//
// A sink is the starting m, with l = 1. S, m, l and O are float32, and P is rounded to the inputs' format. An
// iteration's softmax overlaps the product P V of the iteration before, even if that belongs to the work tile before.
#include "online_softmax.cuh"
#include "scores.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int CONSUMERS = OUTER * PACKED_HEADS / 64 / (MULTICASTS ? 2 : 1);
using Budget = RegisterBudget<CONSUMERS, PRODUCER_REGISTERS>;
enum Role { SCHEDULES, LOADS_QUERIES, LOADS_KEYS, LOADS_VALUES };  // of the producer warpgroup's warps

using KPipeline = KVPipeline<QK_WIDTH, STAGES>;
using VPipeline = KVPipeline<V_WIDTH, STAGES>;

struct Shared {
  Tile<64, QK_WIDTH> q[CONSUMERS];
  KPipeline::Keys k[STAGES];
  VPipeline::Keys v[STAGES];
  PartialScores<1> partial[CONSUMERS];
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
  const PingPong<CONSUMERS> ping_pong{wg};
  int number = 0;         // of the work tile whose scores come next
  int iter = 0, end = 0;  // the next iteration, and the one after that work tile's last
  RowMask mask;
  OnlineSoftmax softmax;
  Scores s;
  Fragments<FORMAT, QK_WIDTH> q;  // if HOLDS_QUERIES
  Fragments<FORMAT, INNER> weights;
  Accumulator<V_WIDTH> out;

  DEVICE int own_first() const { return 64 * (wg + (MULTICASTS ? CONSUMERS * cluster_rank() : 0)); }
  // What to add to `own_row` for a token within the work tile, and to the work tile's head.
  DEVICE int first_row() const {
    return PACKED_HEADS > 1 ? (own_first() + 16 * warp()) % OUTER - 16 * warp() : own_first();
  }
  DEVICE int own_head() const { return PACKED_HEADS > 1 ? (own_first() + 16 * warp()) / OUTER : 0; }

  DEVICE void begin_work_tile() {
    shared.queries[wg].full.wait(number);
    if constexpr (HOLDS_QUERIES) q = load_rows<FORMAT>(shared.q[wg]);
  }
  DEVICE void reset_softmax() {
    const WorkTile& work = shared.scheduler.work_tile(number);
    mask = RowMask(common, work, first_row());
    softmax.reset(args.sinks.data ? args.sinks[work.at.head + own_head()] * LOG2_E : minus_infinity());
  }

  DEVICE void issue_qk() {
    if constexpr (HOLDS_QUERIES)
      gemm(s, OVERWRITE, q, k_major(shared.keys().tile(iter)));
    else
      gemm<QK_WIDTH, FORMAT>(s, OVERWRITE, k_major(shared.q[wg]), k_major(shared.keys().tile(iter)));
  }
  DEVICE void issue_pv() {
    shared.values().wait(iter - 1);
    gemm(out, ADD, weights, mn_major(shared.values().tile(iter - 1)));
  }

  // The exponentials take longest, so all else goes beside them: the lower row's maximum beside the upper row's, and
  // the rounding beside the lower row's. `free_weights` comes between the two.
  template <class FreeWeights>
  DEVICE void softmax_step(bool opens, const RowMask::Edge& edge, FreeWeights free_weights) {
    shared.keys().consumer_release(iter);
    if (HOLDS_QUERIES ? opens : iter + 1 == end) shared.queries[wg].consumer_release(number);
    if constexpr (SPLIT) shared.partial[wg].add_to(iter, s);
    common.scores.apply(s);
    mask.apply(common, s, shared.scheduler.inner_tile(iter), edge);
    float rescale[2] = {1, 1};
    bool rose = softmax.update_max(s, 0, common.scores.to_base_2, rescale[0]);
    softmax.exponentiate(s, 0, common.scores.to_base_2);
    rose |= softmax.update_max(s, 1, common.scores.to_base_2, rescale[1]);
    free_weights();
    if (!opens && rose) out.fill([&](int pair) { return out[pair] * rescale[pair % 2]; });
    softmax.exponentiate(s, 1, common.scores.to_base_2);
    if constexpr (DROPOUT) {
      const DropoutKeys dropout = shared.scheduler.inner_tile(iter).dropout;
      UNROLL for (int i = 0; i < INNER / 2; ++i)
        s.x[i] = dropout.keeps(common, mask.row, edge.token + own_column(0), i) ? s.x[i] : 0;
    }
    weights = to_fragments<FORMAT>(s);
  }

  // The first iteration, which has no earlier P V to overlap with.
  DEVICE void prologue() {
    shared.keys().wait(iter);
    issue_qk();
    const auto edge = mask.edge(common, shared.scheduler.inner_tile(iter));
    gemm_wait<0>(s);
    softmax_step(true, edge, [] {});
    ++iter;
  }

  // One iteration. If it OPENS a work tile, it also runs the epilogue of the one before.
  template <bool OPENS>
  DEVICE void iterate() {
    if (OPENS) begin_work_tile();
    shared.keys().wait(iter);
    ping_pong.wait_turn();
    issue_qk();
    RowMask::Edge edge;
    if (!OPENS) edge = mask.edge(common, shared.scheduler.inner_tile(iter));
    issue_pv();
    ping_pong.pass_turn();
    float factors[2];
    if (OPENS) {
      store_lse(number - 1, factors);
      reset_softmax();
      edge = mask.edge(common, shared.scheduler.inner_tile(iter));
    }
    gemm_wait<1>(s);
    softmax_step(OPENS, edge, [&] {
      gemm_wait<0>(out);
      shared.values().consumer_release(iter - 1);
    });
    if (OPENS) epilogue(number - 1, factors);
    ++iter;
  }

  // Stores the lse, and finds what O must be multiplied by.
  DEVICE void store_lse(int closed, float (&factors)[2]) const {
    const WorkTile& work = shared.scheduler.work_tile(closed);
    const int head = work.at.head + own_head();
    float* lse = args.lse + (i64(work.at.batch) * common.heads + head) * common.outer.total + work.at.token;
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const float sum = quad_sum(softmax.row_sum[lower]);
      const float row_sum = PAGED && work.mask.first_key < 0 ? as_float(~0u) : sum;  // NaN, for a bad length or page
      const int row = first_row() + own_row(lower);
      factors[lower] = row_sum == 0 ? 0 : common.keep_scale * fast_rcp(row_sum);
      if (lane() % 4 == 0 && row < work.rows && !(SPLIT && cluster_rank()))
        lse[row] = (softmax.row_max[lower] + fast_log2(row_sum)) * (1 / LOG2_E);
    }
  }
  DEVICE void epilogue(int closed, const float (&factors)[2]) {
    const WorkTile& work = shared.scheduler.work_tile(closed);
    const Position at = {work.at.batch, work.at.token + first_row(), work.at.head + own_head(), work.at.channel};
    args.out.store<V_SIZE>(own_part<V_WIDTH>(at), work.rows - first_row(), out, factors);
    shared.scheduler.work_pipeline.consumer_release(closed);
    out = {};
    // After those branches, the compiler no longer knows that a warp's threads agree on these.
    number = warp_uniform(number);
    iter = warp_uniform(iter);
    end = warp_uniform(end);
  }

  // Takes work tiles as long as they have iterations, with no pause between them.
  DEVICE void mainloop(int iters) {
    end = iter + iters;
    prologue();
    while (true) {
      while (iter < end) iterate<false>();
      iters = shared.scheduler.wait_work_tile(number + 1);
      if (iters <= 0) break;
      ++number;
      end += iters;
      iterate<true>();
    }
    issue_pv();
    gemm_wait<0>(out);
    shared.values().consumer_release(iter - 1);
  }

  DEVICE void run() {
    out = {};
    for (int iters; (iters = shared.scheduler.wait_work_tile(number)) >= 0; ++number) {
      begin_work_tile();
      reset_softmax();
      if (iters > 0)
        mainloop(iters);
      else
        shared.queries[wg].consumer_release(number);
      float factors[2];
      store_lse(number, factors);
      epilogue(number, factors);
    }
    if (wg == 0) ping_pong.wait_turn();
    if (SPLIT) shared.partial[wg].close(iter);
  }
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  const int role = warp_uniform(warp());
  if (role == SCHEDULES) {
    run_scheduler(args.common, shared.scheduler);
  } else if (role == LOADS_QUERIES) {
    const auto prefetch = [&](Position at) { args.q.prefetch<Tile<64, QK_WIDTH>::SLABS>(own_part<QK_WIDTH>(at)); };
    const auto load = [&](int wg, int row, Position at, u32 mbarrier) {
      args.q.load(shared.q[wg], own_part<QK_WIDTH>(at), mbarrier, row);
    };
    load_queries(shared.scheduler, shared.queries, sizeof(shared.q[0]), prefetch, load);
  } else if (role == LOADS_KEYS) {
    shared.keys().load(args.common, args.k, shared.scheduler, /*clears=*/false, /*frees_inner_tiles=*/false);
  } else {
    shared.values().load(args.common, args.v, shared.scheduler, /*clears=*/true, /*frees_inner_tiles=*/true);
  }
}

KERNEL(seqmix_attention_hopper_forward, Budget::THREADS, Shared, Arguments) {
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
