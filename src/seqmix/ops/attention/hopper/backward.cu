// Attention's backward pass in five products. A block owns keys and walks the queries of all their heads, 64 at a time,
// on tiles [keys, queries]:
//
//   P = 2^(K Q^T - lse)     dS = P (V dO^T - delta)     dV += P dO     dK += dS Q     dQ += dS^T K
//
// dQ is added to float32 sums in global memory, in an order that varies from run to run. Up to a head size of 128, each
// of two warpgroups owns 64 keys. Beyond it one warpgroup cannot hold both dK and dV, so the two share 64 keys: one
// finds P and dV, and hands P to the other, which finds dS and dK.
#include "scores.cuh"

// Per query, as `prepare_rows` writes them. The lse is in base 2, and is infinite where a row has no weights.
struct alignas(16) Statistics { float lse[64], delta[64]; };
// 64 queries by 64 channels, in the order of the accumulators: [warp][eight columns][lane].
struct Sums { Quad quads[4][8][32]; };

struct Arguments { FIELDS_OF_Arguments; };  // see kernels.py

constexpr bool SHARES_KEYS = QK_SIZE > 128;
constexpr int KEYS = SHARES_KEYS ? 64 : 128, QUERIES = 64, STAGES = QK_SIZE > 64 ? 2 : 4;
// Heads of 64 leave registers for K and V.
constexpr bool HOLDS_KEYS = QK_SIZE == 64;
// dQ goes through shared memory to a bulk sum. Heads of 64 are faster without, and those of 256 have no room for it.
#define STAGES_SUMS (QK_SIZE == 128 || QK_SIZE == 192)
constexpr int PRODUCER_REGISTERS = RANGED && QK_SIZE < 256 ? 40 : 24, CONSUMER_REGISTERS = (504 - PRODUCER_REGISTERS) / 2;
enum Barrier { WEIGHTS_READY = 8, JOB_DONE, SCORES_READY };  // the last is one of two, by the step's parity

struct alignas(16) Step { int token, entry; DropoutKeys dropout; };

struct Shared {
  Box k[KEYS / 64][QK_BOXES], v[KEYS / 64][V_BOXES];
  Box q[STAGES][1][QK_BOXES], d_out[STAGES][1][V_BOXES];
  Box pairs[2][2];  // per warpgroup: dS by the step's parity, or P in float32. dK and dV leave through them.
#if STAGES_SUMS
  Sums d_q[QK_SIZE == 192 ? 3 : 2];
#endif
  Statistics statistics[STAGES];
#if RANGED
  QueryRanges ranges[STAGES];  // of a PARTIAL tile
  u64 live[4][KEYS / 64];      // with each of `jobs`
#endif
  Step steps[STAGES];
  Job jobs[4];      // one is taken before its keys have room, and one is still read after they are released
  Ring<1> keys;
  Ring<STAGES> queries;
  Events<1> landed;
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  const Common& common = args.common;
  Filler filler{shared.landed};
  for (int number = 0, step = 0;; ++number) {
    Job& job = shared.jobs[u32(number) % 4];  // this warp has few registers. All its lanes write the same.
    const bool found = job.take<KEYS, QUERIES, true>(common, number == 0, args.wave);
    sync_warp();
    int steps = found ? 0 : -1;
    NO_UNROLL for (int i = 0; found && i < common.group; ++i) steps += job.count_steps<KEYS, QUERIES, true>(common, job.at.head * common.group + i);
    if (lane() == 0) job.steps = steps;
    shared.keys.await_room(number);
    if (!found) {
      if (lane() == 0) shared.keys.filled.arrive(number);
      return;
    }
#if RANGED
    u64* live = shared.live[u32(number) % 4];
    if (lane() < KEYS / 64) live[lane()] = job.live(common, job.first + 64 * lane(), job.first + job.rows);
    sync_warp();
    const bool ragged = ~(live[0] & live[KEYS / 64 - 1]) != 0;
    const auto clear = [&] {
      NO_UNROLL for (int i = 0; i < KEYS / 64; ++i) clear_rows(shared.k[i], live[i]), clear_rows(shared.v[i], live[i]);
    };
#else
    const bool ragged = common.packed() && job.rows < KEYS;
    const auto clear = [&] { clear_tile(shared.k, job.rows), clear_tile(shared.v, job.rows); };
#endif
    filler.fill(
        shared.keys.filled.at(number), sizeof(shared.k) + sizeof(shared.v), ragged,
        [&](u32 event) { load_tile(args.k, shared.k, job.at, event), load_tile(args.v, shared.v, job.at, event); },
        clear);

    const int first_slot = common.inner.first_slot(job.sequence, QUERIES);
    const auto load_step = [&](int head, int flagged) {
      const u32 stage = u32(step) % STAGES, range_bytes = RANGED && flagged & PARTIAL ? sizeof(QueryRanges) : 0;
      const int token = without_flag(flagged);
      const int entry = head * args.query_slots + first_slot + token / QUERIES, rows = job.inner.length - token;
      shared.queries.await_room(step);
      if (lane() == 0) shared.steps[stage] = {flagged, entry, DropoutKeys::of(common, job.sequence, head)};
      filler.fill(
          shared.queries.filled.at(step++), sizeof(shared.q[0]) + sizeof(shared.d_out[0]) + sizeof(Statistics) + range_bytes,
          common.packed() && rows < QUERIES,
          [&](u32 event) {
            const Position at = {job.at.batch, job.inner.start + token, head, 0};
            load_tile(args.q, shared.q[stage], at, event), load_tile(args.d_out, shared.d_out[stage], at, event);
            bulk_load(address_of(&shared.statistics[stage]), args.statistics + entry, sizeof(Statistics), event);
#if RANGED
            if (range_bytes) bulk_load(address_of(&shared.ranges[stage]), common.ranges + first_slot + token / QUERIES, range_bytes, event);
#endif
          },
          [&] { clear_tile(shared.q[stage], rows), clear_tile(shared.d_out[stage], rows); });
    };
    // Jobs stay in step only if they take all heads of a tile together, which heads with masks of their own cannot do.
    const int sharing = common.mask_heads > 1 || args.wave == 0 ? 1 : common.group;
    for (int first = job.at.head * common.group; first < (job.at.head + 1) * common.group; first += sharing)
      job.each_tile<KEYS, QUERIES, true>(common, first, [&](int token) {
        NO_UNROLL for (int i = 0; i < sharing; ++i) load_step(first + i, token);
      });
  }
}

template <int N> DEVICE Quad quad(const Accumulator<N>& a, int i) { return {a.x[4 * i], a.x[4 * i + 1], a.x[4 * i + 2], a.x[4 * i + 3]}; }

// A consuming warpgroup, which finds dV, dK or both.
template <bool FINDS_VALUES, bool FINDS_KEYS> struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int consumer;
  Accumulator<FINDS_VALUES ? V_SIZE : 4> d_v;
  Accumulator<FINDS_KEYS ? QK_SIZE : 4> d_k;
  Fragments<FORMAT, 64> k, v;

  DEVICE int key_box() const { return SHARES_KEYS ? 0 : consumer; }

  // Returns the weights that dropout kept. Leaves in `s` the factor of dS: P times the softcap's derivative, negated
  // where dropped.
  DEVICE Fragments<FORMAT, QUERIES> weigh(Accumulator<QUERIES>& s, const Scorer<QUERIES>& scorer, u32 stage) const {
    const Common& common = args.common;
    const Step step = shared.steps[stage];
#if RANGED
    cap_scores(common, s);
    if (ballot(step.token & PARTIAL))
      confine_keys(s, shared.ranges[stage], scorer.job.first + scorer.first_row, shared.live[&scorer.job - shared.jobs][key_box()]);
#else
    scorer.score(common, s, step.token);
#endif
    const int key = scorer.job.first + scorer.first_row + own_row(0), query = without_flag(step.token) + own_column(0);
    return fragments<FORMAT, QUERIES>([&](int pair) {
      const auto one = [&](int i, float lse) {
        float& x = s.x[2 * pair + i];
        const float weight = power_of_2(x * common.to_base_2 - lse), factor = SOFTCAP ? weight * fmaxf(1 - x * x, 0.f) : weight;
        const bool kept = !DROPOUT || step.dropout.keeps(query + pair / 2 * 8 + i, key + pair % 2 * 8, common.threshold);
        x = kept ? factor : -factor;
        return !DROPOUT || SOFTCAP ? (kept ? weight : 0) : fmaxf(x, 0.f);
      };
      const Pair lse = at_columns(shared.statistics[stage].lse, pair);
      return Pair{one(0, lse.x), one(1, lse.y)};
    });
  }

  DEVICE Fragments<FORMAT, QUERIES> score_gradients(const Accumulator<QUERIES>& factors, const Accumulator<QUERIES>& d_weights, u32 stage) const {
    const auto one = [&](float factor, float d_weight, float delta) {
      return DROPOUT ? fabsf(factor) * ((factor > 0 ? args.common.keep_scale : 0) * d_weight - delta) : factor * (d_weight - delta);
    };
    return fragments<FORMAT, QUERIES>([&](int pair) {
      const Pair delta = at_columns(shared.statistics[stage].delta, pair);
      return Pair{one(factors[pair].x, d_weights[pair].x, delta.x), one(factors[pair].y, d_weights[pair].y, delta.y)};
    });
  }

  template <int N> DEVICE void add_query_gradients(const Accumulator<N>& d_q, int entry, int first_box) {
    Sums* sums = args.d_q + i64(entry) * QK_BOXES + first_box;
#if STAGES_SUMS
    Sums* staged = shared.d_q + (SHARES_KEYS ? first_box : consumer);
    const int own_warp = warp_uniform(warp());
    if (lane() == 0) await_stores<0>();
    sync_warp();
    UNROLL for (int i = 0; i < N / 8; ++i) staged[i / 8].quads[warp()][i % 8][lane()] = quad(d_q, i);
    fence_shared_writes(), sync_warp();
    if (lane() == 0) {
      UNROLL for (int box = 0; box < N / 64; ++box)
        bulk_add_floats(sums[box].quads[own_warp], address_of(staged[box].quads[own_warp]), sizeof(Sums) / 4);
      commit_stores();
    }
#else
    UNROLL for (int i = 0; i < N / 8; ++i) add_quad(&sums[i / 8].quads[warp()][i % 8][lane()], quad(d_q, i));
#endif
  }

  DEVICE void take_step(const Scorer<QUERIES>& scorer, int step) {
    const u32 stage = u32(step) % STAGES, parity = u32(step) % 2;
    const Box *q = shared.q[stage][0], *d_out = shared.d_out[stage][0];
    Sums& handed = reinterpret_cast<Sums&>(shared.pairs[0]);
    Accumulator<QUERIES> s, d_weights;
    shared.queries.filled.wait(step);
    if constexpr (HOLDS_KEYS) {
      multiply(s, OVERWRITE, k, along(q));
      multiply(d_weights, OVERWRITE, v, along(d_out));
    } else {
      if constexpr (FINDS_VALUES) multiply<QK_SIZE, FORMAT>(s, OVERWRITE, along(shared.k[key_box()]), along(q));
      if constexpr (FINDS_KEYS) multiply<V_SIZE, FORMAT>(d_weights, OVERWRITE, along(shared.v[key_box()]), along(d_out));
    }

    Fragments<FORMAT, QUERIES> weights, d_scores;
    if constexpr (FINDS_VALUES) {
      finish<FINDS_KEYS>(s);
      weights = weigh(s, scorer, stage);
      if constexpr (!FINDS_KEYS) {
        UNROLL for (int i = 0; i < 8; ++i) handed.quads[warp()][i][lane()] = quad(s, i);
        signal_threads(WEIGHTS_READY, 2 * WARPGROUP);
      }
      multiply(d_v, ADD, weights, down(d_out));
    } else {
      sync_threads(WEIGHTS_READY, 2 * WARPGROUP);
      UNROLL for (int i = 0; i < 8; ++i) {
        const Quad x = handed.quads[warp()][i][lane()];
        s.set(2 * i, {x.a, x.b}), s.set(2 * i + 1, {x.c, x.d});
      }
    }
    const int entry = warp_uniform(shared.steps[stage].entry);
    if constexpr (FINDS_KEYS) {
      finish<FINDS_VALUES>(d_weights);
      d_scores = score_gradients(s, d_weights, stage);
      store(&shared.pairs[consumer][parity], d_scores);
      fence_shared_writes();
    }
    const auto start_key_gradients = [&] { if constexpr (FINDS_KEYS) multiply(d_k, ADD, d_scores, down(q)); };

    // dQ is shared out by channels. With one box of them, the warpgroups take turns.
    if (QK_BOXES > 1 || parity == consumer) {
      Accumulator<!SHARES_KEYS ? 64 : FINDS_VALUES ? 128 : QK_SIZE - 128> d_q;
      const int first_box = SHARES_KEYS ? 2 * FINDS_KEYS : QK_BOXES > 1 ? consumer : 0;
      sync_threads(SCORES_READY + parity, 2 * WARPGROUP);
      multiply<KEYS, FORMAT>(d_q, OVERWRITE, down<2>(&shared.pairs[SHARES_KEYS][parity]), down<QK_BOXES>(&shared.k[0][first_box]));
      if (!FINDS_KEYS) {
        finish<1>(d_k, d_v);
        shared.queries.release(step);
        finish<0>(d_q);
        add_query_gradients(d_q, entry, first_box);
      } else {
        start_key_gradients();
        finish<1>(d_v, d_q);
        add_query_gradients(d_q, entry, first_box);
        finish<0>(d_k);
        shared.queries.release(step);
      }
    } else {
      signal_threads(SCORES_READY + parity, 2 * WARPGROUP);
      start_key_gradients();
      sync_warpgroup();  // no warp still reads the last step's dS, whose place the next step takes
      finish<0>(d_k, d_v);
      shared.queries.release(step);
    }
  }

  DEVICE void run() {
    for (int number = 0, step = 0;; ++number) {
      shared.keys.filled.wait(number);
      if (leads_warpgroup()) await_stores<0>();
      sync_warpgroup();  // the last job's results have left `pairs`
      const Job& job = shared.jobs[u32(number) % 4];
      const int steps = warp_uniform(job.steps);
      if (steps < 0) break;
      const Scorer<QUERIES> scorer(job, 64 * key_box());
      if constexpr (HOLDS_KEYS) k = load<false, FORMAT>(shared.k[consumer][0]), v = load<false, FORMAT>(shared.v[consumer][0]);
      d_k = {}, d_v = {};
      for (const int end = step + steps; step < end; ++step) take_step(scorer, step);
      shared.keys.release(number);
      sync_threads(JOB_DONE, 2 * WARPGROUP);  // neither warpgroup reads the other's `pairs` any more

      Position at = job.at;
      at.token += 64 * key_box();
      const int rows = job.rows - 64 * key_box();
      const float keep_scale = args.common.keep_scale;
      if constexpr (FINDS_VALUES) store_rows(args.d_v, at, rows, d_v, {keep_scale, keep_scale}, shared.pairs[consumer]);
      if constexpr (FINDS_KEYS) store_rows(args.d_k, at, rows, d_k, {args.scale, args.scale}, shared.pairs[consumer]);
    }
    if (lane() == 0) await_stores<0>();
  }
};

KERNEL(seqmix_attention_hopper_backward, 3 * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.keys.init(8), shared.queries.init(8), shared.landed.init(1);
    fence_shared_writes();
  }
  sync_threads(0, 3 * WARPGROUP);
  if (warpgroup() == 2) {
    shrink_registers<PRODUCER_REGISTERS>();
    if (warp_uniform(warp()) == 0) produce(args, shared);
  } else {
    grow_registers<CONSUMER_REGISTERS>();
    if constexpr (!SHARES_KEYS) Consumer<true, true>{args, shared, warpgroup()}.run();
    else if (warpgroup() == 0) Consumer<true, !SHARES_KEYS>{args, shared, 0}.run();
    else Consumer<!SHARES_KEYS, true>{args, shared, 1}.run();
  }
}
