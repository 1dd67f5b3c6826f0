// dK and dV for heads that are too wide for backward.cu. One warpgroup cannot hold both, so two share 64 keys, and loop
// over the queries of all their heads on tiles [keys, queries]:
//
//   the first     P = 2^(K Q^T - lse)        dV += P dO
//   the second    dS = P (V dO^T - delta)    dK += dS Q
#include "backward_common.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

static_assert(OUTER == 64);
enum Role { SCHEDULES, LOADS };  // of the producer warpgroup's warps
constexpr u32 HANDED_STAGES = SPLIT ? 1 : 2;

// A thread hands its factors to the same thread of the other warpgroup, so each pair of warps has its own pipeline.
template <bool HAS_PEER>
struct Barriers {
  Pipeline<HANDED_STAGES> handed[4];

  DEVICE void init() {
    for (auto& pipeline : handed) pipeline.init(1);
  }
};
template <>
struct Barriers<true> : Barriers<false> {
  Mailbox mailboxes[2][4];

  DEVICE void init() {
    Barriers<false>::init();
    for (int i = 0; i < 8; ++i) mailboxes[i / 4][i % 4].init();
  }
};

struct Shared {
  Operands operands;
  // The stages of dS's factors. If heads are SPLIT, these are the two warpgroups' inboxes, and the factors replace the
  // partial scores in the first.
  EightColumns columns[2][INNER / 8];
  Records records;
  Barriers<SPLIT> barriers;
};

template <bool FINDS_VALUES>
struct Consumer {
  const BackwardArguments& args;
  Shared& shared;
  Operands& operands = shared.operands;
  Records& records = shared.records;
  static constexpr int WIDTH = FINDS_VALUES ? V_WIDTH : QK_WIDTH;
  Accumulator<WIDTH> sums;

  // Only if heads are SPLIT.
  DEVICE Mailbox& mailbox(int wg = !FINDS_VALUES) const {
    return reinterpret_cast<Barriers<true>&>(shared.barriers).mailboxes[wg][warp()];
  }
  DEVICE void add_partial(Scores& products, int iter) const {
    gemm_wait<0>(products);
    sum_over_cluster(mailbox(), shared.columns[!FINDS_VALUES], iter, products);
  }

  DEVICE void iterate(const SoftmaxBackward& softmax, int number, int iter, bool closes) {
    const u32 stage = u32(iter) % STAGES;
    EightColumns* factors = shared.columns[u32(iter) % HANDED_STAGES];
    auto& handed = shared.barriers.handed[warp()];
    Scores s;
    records.queries.full.wait(iter);
    if constexpr (FINDS_VALUES) {
      gemm<QK_WIDTH, FORMAT>(s, OVERWRITE, k_major(operands.k), k_major(operands.q[stage]));
      if constexpr (SPLIT) add_partial(s, iter);
      auto weights = softmax.probabilities(s, records.scheduler.inner_tile(iter), stage);
      if (closes) records.keys.consumer_release(number);
      handed.producer_acquire(iter);
      write_columns(factors, s);
      handed.producer_commit(iter);
      gemm(sums, ADD, weights, mn_major(operands.d_out[stage]));
    } else {
      Scores d_weights;
      gemm<V_WIDTH, FORMAT>(d_weights, OVERWRITE, k_major(operands.v), k_major(operands.d_out[stage]));
      if constexpr (SPLIT) {
        add_partial(d_weights, iter);
        mailbox().release();
      }
      handed.full.wait(iter);
      UNROLL for (int i = 0; i < INNER / 8; ++i) {
        const Quad x = factors[i].own();
        s.set(2 * i, {x.a, x.b});
        s.set(2 * i + 1, {x.c, x.d});
      }
      handed.consumer_release(iter);
      if (SPLIT) mailbox(0).release();
      auto d_scores = softmax.score_gradients<0>(s, d_weights, stage);
      if (closes) records.keys.consumer_release(number);
      gemm(sums, ADD, d_scores, mn_major(operands.q[stage]));
    }
    gemm_wait<0>(sums);
    records.queries.consumer_release(iter);
  }

  DEVICE void run() {
    int iter = 0;
    for (int number = 0, iters; (iters = records.scheduler.wait_work_tile(number)) >= 0; ++number) {
      const WorkTile& work = records.scheduler.work_tile(number);
      const SoftmaxBackward softmax(args.common, records, work, 0);
      sums = {};
      records.keys.full.wait(number);
      for (const int end = iter + iters; iter < end; ++iter) iterate(softmax, number, iter, iter + 1 == end);
      if (iters == 0) records.keys.consumer_release(number);
      const float factor = FINDS_VALUES ? args.common.keep_scale : args.scale;
      (FINDS_VALUES ? args.d_v : args.d_k)
          .store<(FINDS_VALUES ? V_SIZE : QK_SIZE)>(own_part<WIDTH>(work.at), work.rows, sums, {factor, factor});
      records.scheduler.work_pipeline.consumer_release(number);
    }
    if (SPLIT) mailbox().acquire(iter);
  }
};

KERNEL(seqmix_attention_hopper_key_gradients, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.records.init();
    shared.barriers.init();
    fence_async_proxy();
  }
  sync_after_init(Budget::THREADS);
  if (Budget::is_producer()) {
    Budget::become_producer();
    const int role = warp_uniform(warp());
    if (role == SCHEDULES) run_scheduler(args.backward.common, shared.records.scheduler);
    if (role == LOADS) Loader{args.backward, shared.operands, shared.records, /*frees_inner_tiles=*/true}.run();
  } else {
    Budget::become_consumer();
    if (warpgroup() == 0)
      Consumer<true>{args.backward, shared}.run();
    else
      Consumer<false>{args.backward, shared}.run();
  }
}
