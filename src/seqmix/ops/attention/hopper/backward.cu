// Attention's backward pass in five products. Each of two warpgroups owns 64 keys, and walks the queries of all their
// heads on tiles [keys, queries]:
//
//   P = 2^(K Q^T - lse)     dS = P (V dO^T - delta)     dV += P dO     dK += dS Q     dQ += dS^T K
//
// dQ is summed over the jobs in float32 in global memory. Where a tile of dQ is `ordered`, the key tiles take their
// turns at it from first to last. The first stores, so that nothing needs zeroing, and the last reads the sum and
// writes dQ itself. A job only ever waits for one with a lower ticket, which some block has already taken.
#include "by_key.cuh"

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
// Of the producer warpgroup's warps. Two add dQ, in alternate steps, since each addition takes longer than a step.
enum Role { SCHEDULES, LOADS, ADDS };
// With ALTERNATES, one warpgroup finds a step's whole dQ.
constexpr int WARPS_PER_SUM = ALTERNATES ? 4 : 8;
constexpr int STEPS = Schedule<STAGES>::STEPS;

struct Shared {
  Operands operands;
  Tile<OUTER, INNER> d_scores[SCORE_STAGES];
  Sums d_q[SUM_STAGES];
  Records records;
  Pipeline<SCORE_STAGES> scores;
  MBarriers<STEPS> turn_came, summed;
};

// One thread's whole work. When it frees a step's record, that step's `d_q` is free too.
DEVICE void add_sums(const Arguments& args, Shared& shared, int first_step) {
  auto& schedule = shared.records.schedule;
  for (int step = first_step;; step += 2) {
    const Step& record = schedule.await_step(step);
    if (record.token < 0) return;
    const int entry = record.entry, turn = record.turn;
    const bool adds = !record.adds_last;
    if (record.turn_before > 0) semaphore_wait(args.turns + entry, record.turn_before);
    shared.turn_came.arrive(step);
    shared.summed.wait(step);
    if (adds) {
      const u32 staged = address_of(&shared.d_q[u32(step) % SUM_STAGES]);
      if (record.adds_first)
        bulk_store(args.sums + entry, staged, sizeof(Sums));
      else
        bulk_add_floats(args.sums + entry, staged, sizeof(Sums));
      tma_store_commit();
      tma_store_wait<0>();
    }
    schedule.steps.empty.arrive(step);
    if (adds && turn > 0) {
      tma_store_complete();
      semaphore_release(args.turns + entry, turn);
    }
  }
}

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int consumer;
  Operands& operands = shared.operands;
  Records& records = shared.records;
  // dQ needs both warpgroups' dS. Given the room, the first finds it a step late, which lets it run ahead of the
  // second, so that one's arithmetic falls beside the other's products.
  const int lag = SCORE_STAGES > 1 && consumer == 0;
  Accumulator<V_WIDTH> d_v;
  Accumulator<QK_WIDTH> d_k;
  Fragments<FORMAT, QK_WIDTH> k;  // if HELD > 0
  Fragments<FORMAT, V_WIDTH> v;   // if HELD > 1

  // ---- dQ

  DEVICE bool has_turn(int step) const { return u32(step) % 2 == consumer; }

  template <int N>
  DEVICE void start_part(Accumulator<N>& d_q, int step, int slab) const {
    gemm<OUTER, FORMAT>(d_q, OVERWRITE, mn_major(shared.d_scores[u32(step) % SCORE_STAGES]),
                        mn_major(operands.k, slab));
  }
  template <int N>
  DEVICE void deliver_part(Accumulator<N>& d_q, int step, int slab) const {
    const Step& record = records.schedule.step(step);
    if (!ballot(record.adds_last)) {
      write_columns(shared.d_q[u32(step) % SUM_STAGES].columns + 8 * slab, d_q);
      fence_async_proxy();
      return;
    }
    if (ballot(!record.adds_first)) {
      shared.turn_came.wait(step);
      UNROLL for (int i = 0; i < N / 8; ++i) {
        const Quad x = load_from_l2(&args.sums[record.entry].columns[8 * slab + i].own());
        d_q.set(2 * i, d_q[2 * i] + Pair{x.a, x.b});
        d_q.set(2 * i + 1, d_q[2 * i + 1] + Pair{x.c, x.d});
      }
    }
    Position at = record.at;
    at.channel = 64 * slab;
    args.d_q.store<QK_SIZE>(at, record.rows, d_q, {args.walk.scale, args.walk.scale});
  }

  // This warpgroup's share of a step's dQ. `meanwhile` runs beside its first product.
  template <class Meanwhile>
  DEVICE void find_query_gradients(int step, Meanwhile meanwhile) const {
    constexpr int REST = ALTERNATES ? 0 : QK_WIDTH - 128;  // channels, which the two take in turn
    Accumulator<ALTERNATES ? QK_WIDTH : 64> d_q;
    shared.scores.full.wait(step);
    start_part(d_q, step, ALTERNATES ? 0 : consumer);
    meanwhile();
    if (step >= SUM_STAGES) records.schedule.steps.empty.wait(step - SUM_STAGES);
    gemm_wait<0>(d_q);
    if (REST == 0) shared.scores.consumer_release(step);
    deliver_part(d_q, step, ALTERNATES ? 0 : consumer);
    if constexpr (REST > 0) {
      if (has_turn(step)) {
        Accumulator<(REST > 0 ? REST : 16)> rest;
        start_part(rest, step, 2);
        gemm_wait<0>(rest);
        deliver_part(rest, step, 2);
      }
      shared.scores.consumer_release(step);
    }
    sync_warp();
    if (lane() == 0) shared.summed.arrive(step);
  }

  // ---- dK and dV

  DEVICE void start_weight_gradients(Scores& d_weights, u32 stage) {
    if constexpr (HELD > 1)
      gemm(d_weights, OVERWRITE, v, k_major(operands.d_out[stage]));
    else
      gemm<V_WIDTH, FORMAT>(d_weights, OVERWRITE, k_major(operands.v, 64 * consumer), k_major(operands.d_out[stage]));
  }

  // Leaves dV's product running.
  DEVICE Fragments<FORMAT, INNER> find_score_gradients(const Weigher& weigher, int step) {
    const u32 stage = u32(step) % STAGES;
    Scores s, d_weights;
    if constexpr (HELD > 0)
      gemm(s, OVERWRITE, k, k_major(operands.q[stage]));
    else
      gemm<QK_WIDTH, FORMAT>(s, OVERWRITE, k_major(operands.k, 64 * consumer), k_major(operands.q[stage]));
    auto weights = weigher.weigh(s, records.schedule.step(step), stage);
    // Short of registers, dP takes the place of the scores, and the factors of dS are rounded.
    const auto factors = DROPOUT || SOFTCAP ? to_fragments<FORMAT>(s) : weights;
    start_weight_gradients(d_weights, stage);
    gemm(d_v, ADD, weights, mn_major(operands.d_out[stage]));
    if constexpr (THRIFTY)
      return weigher.score_gradients<1>(factors, d_weights, stage);
    else
      return weigher.score_gradients<1>(s, d_weights, stage);
  }

  DEVICE void take_step(const Weigher& weigher, int step, bool opens) {
    records.queries.full.wait(step);
    auto d_scores = find_score_gradients(weigher, step);
    shared.scores.producer_acquire(step);
    store(reinterpret_cast<Box*>(&shared.d_scores[u32(step) % SCORE_STAGES]) + consumer, d_scores);
    gemm(d_k, ADD, d_scores, mn_major(operands.q[u32(step) % STAGES]));
    fence_async_proxy();
    shared.scores.producer_commit(step);

    gemm_wait<0>(d_k, d_v);
    records.queries.consumer_release(step);
    if (!(lag && opens) && (!ALTERNATES || has_turn(step - lag))) find_query_gradients(step - lag, [] {});
  }

  DEVICE void run() {
    const KeyWalk& walk = args.walk;
    for (int number = 0, step = 0, steps; (steps = records.schedule.await_job(number)) >= 0; ++number) {
      const Job& job = records.schedule.job(number);
      const Weigher weigher(walk.common, records, job, 64 * consumer);
      d_k = {};
      d_v = {};
      records.keys.full.wait(number);
      if constexpr (HELD > 0) k = load_rows<FORMAT>(operands.k, 64 * consumer);
      if constexpr (HELD > 1) v = load_rows<FORMAT>(operands.v, 64 * consumer);
      for (const int first = step; step < first + steps; ++step) take_step(weigher, step, step == first);

      const bool owes = lag && steps > 0 && (!ALTERNATES || has_turn(step - 1));
      if (!owes) records.keys.consumer_release(number);
      const Position at = later(job.at, 64 * consumer);
      walk.d_v.store<V_SIZE>(at, job.rows - 64 * consumer, d_v, {walk.common.keep_scale, walk.common.keep_scale});
      walk.d_k.store<QK_SIZE>(at, job.rows - 64 * consumer, d_k, {walk.scale, walk.scale});
      records.schedule.jobs.consumer_release(number);
      if (owes) {
        find_query_gradients(step - 1, [&] {
          wgmma_wait<0>();
          if (QK_WIDTH <= 128) records.keys.consumer_release(number);
        });
        if (QK_WIDTH > 128) records.keys.consumer_release(number);
      }
    }
  }
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  auto& schedule = shared.records.schedule;
  const int role = warp_uniform(warp());
  if (role == SCHEDULES) {
    const int end = list_jobs(args.walk.common, schedule);
    NO_UNROLL for (int step = end; step < end + 2; ++step) {  // for each adding warp
      schedule.steps.producer_acquire(step);
      if (lane() == 0) schedule.step(step).token = -1;
      schedule.steps.producer_commit(step);
    }
  } else if (role == LOADS) {
    Loader{args.walk, shared.operands, shared.records, /*frees_steps=*/false}.run();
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
