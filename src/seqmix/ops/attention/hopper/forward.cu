// Attention's forward pass. Each consumer warpgroup owns 64 queries and walks the keys with an online softmax:
//
//   m' = max(m, rowmax(S))      P = 2^(S - m')      l' = l 2^(m - m') + rowsum(P)      O' = O 2^(m - m') + P V
//
// A sink is the starting m, with l = 1. S, m, l and O are float32, and P is rounded to the inputs' format. A step's
// softmax overlaps the product P V of the step before, even if that belongs to the job before.
#include "scores.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int CONSUMERS = OUTER / 64;
using Budget = RegisterBudget<CONSUMERS, PRODUCER_REGISTERS>;
enum Role { SCHEDULES, LOADS_QUERIES, LOADS_KEYS, LOADS_VALUES };  // of the producer warpgroup's warps

using KeysOnWay = KeyStream<QK_WIDTH, STAGES>;
using ValuesOnWay = KeyStream<V_WIDTH, STAGES>;

struct Shared {
  Tile<64, QK_WIDTH> q[CONSUMERS];
  KeysOnWay::Keys k[STAGES];
  ValuesOnWay::Keys v[STAGES];
  Schedule<STAGES> schedule;
  Pipeline<1> queries[CONSUMERS];
  KeysOnWay::Barriers key_barriers;
  ValuesOnWay::Barriers value_barriers;

  DEVICE KeysOnWay keys() { return {k, key_barriers}; }
  DEVICE ValuesOnWay values() { return {v, value_barriers}; }
};

// A thread's share of two rows' running softmax.
struct Softmax {
  // The maximum m is left as it is until a score exceeds it by so much. So most steps neither share their maxima among
  // threads nor rescale O.
  static constexpr float SLACK = 6;
  float top[2], total[2];

  DEVICE void reset(float sink) {
    top[0] = top[1] = sink;
    total[0] = total[1] = lane() % 4 == 0;
  }

  // Makes room for a row's scores. Returns whether any m of the warp rose, and if so sets what O must be multiplied by.
  DEVICE bool raise(const Scores& s, int lower, float to_base_2, float& rescale) {
    float most[4];
    UNROLL for (int i = 0; i < INNER / 4; ++i) {
      const float x = s.x[i / 2 * 4 + 2 * lower + i % 2];
      most[i % 4] = i < 4 ? x : fmaxf(most[i % 4], x);
    }
    const float own = fmaxf(fmaxf(most[0], most[1]), fmaxf(most[2], most[3])) * to_base_2;
    if (!any_lane(own > top[lower] + SLACK)) return false;
    if (lower) force_evaluation(total[0]);  // or the upper row's weights would be put off until after this branch
    const float highest = quad_max(own);
    if (highest > top[lower] + SLACK) {
      rescale = fast_exp2(top[lower] - highest);
      top[lower] = highest;
      total[lower] *= rescale;
    }
    return true;
  }

  // From a row's scores to its weights.
  DEVICE void absorb(Scores& s, int lower, float to_base_2) {
    const float shift = top[lower] == minus_infinity() ? 0 : top[lower];
    Pair sum = {};
    UNROLL for (int pair = lower; pair < s.PAIRS; pair += 2) {
      s.set(pair, {fast_exp2(s[pair].x * to_base_2 - shift), fast_exp2(s[pair].y * to_base_2 - shift)});
      sum = pair == lower ? s[pair] : sum + s[pair];
    }
    total[lower] += sum.x + sum.y;
  }
};

// The warpgroups start their products in turn, so that one's softmax falls beside another's products.
struct Turns {
  const int consumer;

  DEVICE explicit Turns(int consumer) : consumer(consumer) {
    if (consumer == CONSUMERS - 1) pass();
  }
  DEVICE void take() const { named_barrier_sync(OWN_BARRIERS + consumer, 2 * WARPGROUP); }
  DEVICE void pass() const { named_barrier_arrive(OWN_BARRIERS + (consumer + 1) % CONSUMERS, 2 * WARPGROUP); }
};

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int consumer;
  const Common& common = args.common;
  const Turns turns{consumer};
  int number = 0;         // of the job whose scores come next
  int step = 0, end = 0;  // the next step, and the one after that job's last
  RowMask mask;
  Softmax softmax;
  Scores s;
  Fragments<FORMAT, QK_WIDTH> q;  // if HOLDS_QUERIES
  Fragments<FORMAT, INNER> weights;
  Accumulator<V_WIDTH> out;

  DEVICE void open_job() {
    shared.queries[consumer].full.wait(number);
    if constexpr (HOLDS_QUERIES) q = load_rows<FORMAT>(shared.q[consumer]);
  }
  DEVICE void open_softmax() {
    const Job& job = shared.schedule.job(number);
    mask = RowMask(common, job, 64 * consumer);
    softmax.reset(args.sinks.data ? args.sinks[job.at.head] * LOG2_E : minus_infinity());
  }

  DEVICE void start_scores() {
    if constexpr (HOLDS_QUERIES)
      gemm(s, OVERWRITE, q, k_major(shared.keys().tile(step)));
    else
      gemm<QK_WIDTH, FORMAT>(s, OVERWRITE, k_major(shared.q[consumer]), k_major(shared.keys().tile(step)));
  }
  DEVICE void start_output() {
    shared.values().wait(step - 1);
    gemm(out, ADD, weights, mn_major(shared.values().tile(step - 1)));
  }

  // The exponentials take longest, so all else goes beside them: the lower row's maximum beside the upper row's, and
  // the rounding beside the lower row's. `free_weights` comes between the two.
  template <class FreeWeights>
  DEVICE void weigh(bool opens, const RowMask::Edge& edge, FreeWeights free_weights) {
    shared.keys().consumer_release(step);
    if (HOLDS_QUERIES ? opens : step + 1 == end) shared.queries[consumer].consumer_release(number);
    cap_scores(common, s);
    mask.apply(common, s, shared.schedule.step(step), edge);
    float rescale[2] = {1, 1};
    bool rose = softmax.raise(s, 0, common.to_base_2, rescale[0]);
    softmax.absorb(s, 0, common.to_base_2);
    rose |= softmax.raise(s, 1, common.to_base_2, rescale[1]);
    free_weights();
    if (!opens && rose) out.fill([&](int pair) { return out[pair] * rescale[pair % 2]; });
    softmax.absorb(s, 1, common.to_base_2);
    if constexpr (DROPOUT) {
      const DropoutKeys dropout = shared.schedule.step(step).dropout;
      UNROLL for (int i = 0; i < INNER / 2; ++i)
        s.x[i] = dropout.keeps(common, mask.row, edge.token + own_column(0), i) ? s.x[i] : 0;
    }
    weights = to_fragments<FORMAT>(s);
  }

  // A step with no other before it.
  DEVICE void take_first_step() {
    shared.keys().wait(step);
    start_scores();
    const auto edge = mask.edge(shared.schedule.step(step));
    gemm_wait<0>(s);
    weigh(true, edge, [] {});
    ++step;
  }

  // If it OPENS a job, it closes the one before.
  template <bool OPENS>
  DEVICE void take_step() {
    if (OPENS) open_job();
    shared.keys().wait(step);
    turns.take();
    start_scores();
    RowMask::Edge edge;
    if (!OPENS) edge = mask.edge(shared.schedule.step(step));
    start_output();
    turns.pass();
    float factors[2];
    if (OPENS) {
      store_statistics(number - 1, factors);
      open_softmax();
      edge = mask.edge(shared.schedule.step(step));
    }
    gemm_wait<1>(s);
    weigh(OPENS, edge, [&] {
      gemm_wait<0>(out);
      shared.values().consumer_release(step - 1);
    });
    if (OPENS) store_output(number - 1, factors);
    ++step;
  }

  // Stores the lse, and finds what O must be multiplied by.
  DEVICE void store_statistics(int closed, float (&factors)[2]) const {
    const Job& job = shared.schedule.job(closed);
    float* lse = args.lse + (i64(job.at.batch) * common.heads + job.at.head) * common.outer.total + job.at.token;
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const float sum = quad_sum(softmax.total[lower]);
      const float total = PAGED && job.sight.first_key < 0 ? as_float(~0u) : sum;  // NaN, for a bad length or page
      const int row = 64 * consumer + own_row(lower);
      factors[lower] = total == 0 ? 0 : common.keep_scale * fast_rcp(total);
      if (lane() % 4 == 0 && row < job.rows) lse[row] = (softmax.top[lower] + fast_log2(total)) * (1 / LOG2_E);
    }
  }
  DEVICE void store_output(int closed, const float (&factors)[2]) {
    const Job& job = shared.schedule.job(closed);
    args.out.store<V_SIZE>(later(job.at, 64 * consumer), job.rows - 64 * consumer, out, factors);
    shared.schedule.jobs.consumer_release(closed);
    out = {};
    // After those branches, the compiler no longer knows that a warp's threads agree on these.
    number = warp_uniform(number);
    step = warp_uniform(step);
    end = warp_uniform(end);
  }

  // Takes jobs as long as they have steps, with no pause between them.
  DEVICE void stream_jobs(int steps) {
    end = step + steps;
    take_first_step();
    while (true) {
      while (step < end) take_step<false>();
      steps = shared.schedule.await_job(number + 1);
      if (steps <= 0) break;
      ++number;
      end += steps;
      take_step<true>();
    }
    start_output();
    gemm_wait<0>(out);
    shared.values().consumer_release(step - 1);
  }

  DEVICE void run() {
    out = {};
    for (int steps; (steps = shared.schedule.await_job(number)) >= 0; ++number) {
      open_job();
      open_softmax();
      if (steps > 0)
        stream_jobs(steps);
      else
        shared.queries[consumer].consumer_release(number);
      float factors[2];
      store_statistics(number, factors);
      store_output(number, factors);
    }
    if (consumer == 0) turns.take();
  }
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  const int role = warp_uniform(warp());
  if (role == SCHEDULES) {
    list_jobs(args.common, shared.schedule);
  } else if (role == LOADS_QUERIES) {
    const auto prefetch = [&](Position at) { args.q.prefetch<Tile<64, QK_WIDTH>::SLABS>(at); };
    const auto load = [&](int consumer, Position at, u32 mbarrier) { args.q.load(shared.q[consumer], at, mbarrier); };
    load_queries(shared.schedule, shared.queries, sizeof(shared.q[0]), prefetch, load);
  } else if (role == LOADS_KEYS) {
    shared.keys().load(args.common, args.k, shared.schedule, /*clears=*/false, /*frees_steps=*/false);
  } else {
    shared.values().load(args.common, args.v, shared.schedule, /*clears=*/true, /*frees_steps=*/true);
  }
}

KERNEL(seqmix_attention_hopper_forward, Budget::THREADS, Shared, Arguments) {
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
