// Attention's forward pass. Each consuming warpgroup owns 64 queries and walks the keys with an online softmax:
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
using Budget = RegisterBudget<CONSUMERS, HELPER_REGISTERS>;
enum Role { SCHEDULES, LOADS_QUERIES, LOADS_KEYS, LOADS_VALUES };  // of the helping warpgroup's warps

using KeysOnWay = KeyStream<QK_WIDTH, STAGES>;
using ValuesOnWay = KeyStream<V_WIDTH, STAGES>;

struct Shared {
  Tile<64, QK_WIDTH> q[CONSUMERS];
  KeysOnWay::Keys k[STAGES];
  ValuesOnWay::Keys v[STAGES];
  Schedule<STAGES> schedule;
  Ring<1> queries[CONSUMERS];
  KeysOnWay::Barriers key_barriers;
  ValuesOnWay::Barriers value_barriers;

  DEVICE KeysOnWay keys() { return {k, key_barriers}; }
  DEVICE ValuesOnWay values() { return {v, value_barriers}; }
};

// A thread's share of two rows' running softmax.
struct Softmax {
  // The maximum m is left as it is until a score exceeds it by so much, which spares most steps the rescaling of O.
  static constexpr float SLACK = 2;
  float top[2], total[2], rescale[2];

  DEVICE void reset(float sink) {
    top[0] = top[1] = sink;
    total[0] = total[1] = lane() % 4 == 0;
  }

  // From scores to weights.
  DEVICE void absorb(Scores& s, float to_base_2) {
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      Pair most = s[lower];
      UNROLL for (int pair = 2 + lower; pair < s.PAIRS; pair += 2)
        most = {fmaxf(most.x, s[pair].x), fmaxf(most.y, s[pair].y)};
      const float highest = row_max(fmaxf(most.x, most.y)) * to_base_2;
      const float new_top = highest > top[lower] + SLACK ? highest : top[lower];
      const float shift = new_top == minus_infinity() ? 0 : new_top;
      rescale[lower] = power_of_2(top[lower] - shift);
      top[lower] = new_top;
      Pair sum = {};
      UNROLL for (int pair = lower; pair < s.PAIRS; pair += 2) {
        s.set(pair, {power_of_2(s[pair].x * to_base_2 - shift), power_of_2(s[pair].y * to_base_2 - shift)});
        sum = pair == lower ? s[pair] : sum + s[pair];
      }
      total[lower] = total[lower] * rescale[lower] + (sum.x + sum.y);
    }
  }
};

// The warpgroups start their products in turn, so that one's softmax falls beside another's products.
struct Turns {
  const int consumer;

  DEVICE explicit Turns(int consumer) : consumer(consumer) {
    if (consumer == CONSUMERS - 1) pass();
  }
  DEVICE void take() const { sync_threads(OWN_BARRIERS + consumer, 2 * WARPGROUP); }
  DEVICE void pass() const { signal_threads(OWN_BARRIERS + (consumer + 1) % CONSUMERS, 2 * WARPGROUP); }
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
    shared.queries[consumer].filled.wait(number);
    if constexpr (HOLDS_QUERIES) q = load_rows<FORMAT>(shared.q[consumer]);
  }
  DEVICE void open_softmax() {
    const Job& job = shared.schedule.job(number);
    mask = RowMask(common, job, 64 * consumer);
    softmax.reset(args.sinks.data ? args.sinks[job.at.head] * LOG2_E : minus_infinity());
  }

  DEVICE void start_scores() {
    if constexpr (HOLDS_QUERIES)
      multiply(s, OVERWRITE, q, along(shared.keys().tile(step)));
    else
      multiply<QK_WIDTH, FORMAT>(s, OVERWRITE, along(shared.q[consumer]), along(shared.keys().tile(step)));
  }
  DEVICE void start_output() {
    shared.values().wait(step - 1);
    multiply(out, ADD, weights, down(shared.values().tile(step - 1)));
  }

  DEVICE void weigh(bool opens, int token) {
    const Step& record = shared.schedule.step(step);
    shared.keys().release(step);
    if (HOLDS_QUERIES ? opens : step + 1 == end) shared.queries[consumer].release(number);
    cap_scores(common, s);
    mask.apply(common, s, record, token);
    softmax.absorb(s, common.to_base_2);
    if constexpr (DROPOUT) {
      const DropoutKeys dropout = record.dropout;
      UNROLL for (int i = 0; i < INNER / 2; ++i)
        s.x[i] = dropout.keeps(common, mask.row, token + own_column(0), i) ? s.x[i] : 0;
    }
  }

  // A step with no other before it.
  DEVICE void take_first_step() {
    shared.keys().wait(step);
    start_scores();
    const int token = shared.schedule.step(step).token;
    finish<0>(s);
    weigh(true, token);
    weights = rounded<FORMAT>(s);
    ++step;
  }

  // If it OPENS a job, it closes the one before.
  template <bool OPENS>
  DEVICE void take_step() {
    if (OPENS) open_job();
    shared.keys().wait(step);
    const int token = shared.schedule.step(step).token;
    turns.take();
    start_scores();
    start_output();
    turns.pass();
    float factors[2];
    if (OPENS) {
      store_statistics(number - 1, factors);
      open_softmax();
    }
    finish<1>(s);
    weigh(OPENS, token);
    find_first(softmax.total[0] + softmax.total[1]);
    finish<0>(out);
    shared.values().release(step - 1);
    weights = rounded<FORMAT>(s);
    if (OPENS) {
      store_output(number - 1, factors);
    } else if (ballot(softmax.rescale[0] != 1 || softmax.rescale[1] != 1)) {
      out.fill([&](int pair) { return out[pair] * softmax.rescale[pair % 2]; });
    }
    ++step;
  }

  // Stores the lse, and finds what O must be multiplied by.
  DEVICE void store_statistics(int closed, float (&factors)[2]) const {
    const Job& job = shared.schedule.job(closed);
    float* lse = args.lse + (i64(job.at.batch) * common.heads + job.at.head) * common.outer.total + job.at.token;
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const float sum = row_sum(softmax.total[lower]);
      const float total = PAGED && job.sight.first_key < 0 ? as_float(~0u) : sum;  // NaN, if its keys do not fit
      const int row = 64 * consumer + own_row(lower);
      factors[lower] = total == 0 ? 0 : common.keep_scale * reciprocal(total);
      if (lane() % 4 == 0 && row < job.rows) lse[row] = (softmax.top[lower] + log_2(total)) * (1 / LOG2_E);
    }
  }
  DEVICE void store_output(int closed, const float (&factors)[2]) {
    const Job& job = shared.schedule.job(closed);
    args.out.store<V_SIZE>(later(job.at, 64 * consumer), job.rows - 64 * consumer, out, factors);
    shared.schedule.jobs.release(closed);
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
    finish<0>(out);
    shared.values().release(step - 1);
  }

  DEVICE void run() {
    out = {};
    for (int steps; (steps = shared.schedule.await_job(number)) >= 0; ++number) {
      open_job();
      open_softmax();
      if (steps > 0)
        stream_jobs(steps);
      else
        shared.queries[consumer].release(number);
      float factors[2];
      store_statistics(number, factors);
      store_output(number, factors);
    }
    if (consumer == 0) turns.take();
  }
};

DEVICE void help(const Arguments& args, Shared& shared) {
  const int role = warp_uniform(warp());
  if (role == SCHEDULES) {
    list_jobs(args.common, shared.schedule);
  } else if (role == LOADS_QUERIES) {
    const auto prefetch = [&](Position at) { args.q.prefetch<Tile<64, QK_WIDTH>::SLABS>(at); };
    const auto load = [&](int consumer, Position at, u32 event) { args.q.load(shared.q[consumer], at, event); };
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
    for (auto& ring : shared.queries) ring.init(4);
    shared.key_barriers.init(4 * CONSUMERS);
    shared.value_barriers.init(4 * CONSUMERS);
    fence_shared_writes();
  }
  sync_threads(BLOCK_BARRIER, Budget::THREADS);
  if (Budget::is_helper()) {
    Budget::become_helper();
    help(args, shared);
  } else {
    Budget::become_main();
    Consumer{args, shared, warpgroup()}.run();
  }
}
