// Attention's forward pass. Each consuming warpgroup owns 64 queries and walks the keys with an online softmax:
//
//   m' = max(m, rowmax(S))      P = 2^(S - m')      l' = l 2^(m - m') + rowsum(P)      O' = O 2^(m - m') + P V
//
// A sink is the starting m, with l = 1. S, m, l and O are float32, and P is rounded to the inputs' format. A tile's
// softmax overlaps the product P V of the tile before, and the other warpgroups' products.
#include "scores.cuh"

struct Arguments { FIELDS_OF_Arguments; };  // see kernels.py

constexpr int CONSUMERS = 2, QUERIES = 64 * CONSUMERS, KEYS = V_SIZE > 128 ? 64 : 128, STAGES = QK_SIZE > 64 ? 2 : 4;
// A narrow head leaves registers for Q, and its softmax takes longer than its products. So it rescales O only when a
// maximum has changed, where a wide one rescales while the scores' product runs.
constexpr bool NARROW = QK_SIZE <= 128;

struct Assignment {
  Job job;
  DropoutKeys dropout;
  float sink;
#if RANGED
  QueryRanges ranges[CONSUMERS];
  QueryTile tiles[CONSUMERS];
#endif
};

struct Shared {
  Box q[CONSUMERS][QK_BOXES];
  Box k[STAGES][QK_BOXES][KEYS / 64];  // a product needs a tile's keys evenly spaced
  Box v[STAGES][KEYS / 64][V_BOXES];
  Box out[CONSUMERS][QK_SIZE == 64 || QK_SIZE == 192 ? 1 : 2];
  Assignment assignments[2];           // a job's is still read after its queries are released
  int tokens[STAGES];
  u64 live[STAGES][KEYS / 64];
  Ring<1> queries;
  Ring<STAGES> keys, values;
  Events<1> landed;
};

DEVICE void produce(const Arguments& args, Shared& shared) {
  const Common& common = args.common;
  Filler filler{shared.landed};
  for (int number = 0, step = 0;; ++number) {
    Job job;
    const bool found = job.take<QUERIES, KEYS, false>(common, number == 0);
    job.steps = found ? job.count_steps<QUERIES, KEYS, false>(common, job.at.head) : -1;
    shared.queries.await_room(number);
    if (lane() == 0) {
      Assignment& assignment = shared.assignments[number % 2];
      assignment.job = job;
      if (found) {
        assignment.dropout = DropoutKeys::of(common, job.sequence, job.at.head);
        assignment.sink = args.sinks ? number_at(args.sinks, args.sink_format, job.at.head) * LOG2_E : minus_infinity();
#if RANGED
        const int tiles = min((job.rows + 63) / 64, CONSUMERS), slot = job.query_slot + job.first / 64;
        const u32 range_bytes = tiles * sizeof(QueryRanges), tile_bytes = tiles * sizeof(QueryTile);
        const u32 event = shared.queries.filled.expect(number, sizeof(shared.q) + range_bytes + tile_bytes);
        bulk_load(address_of(assignment.ranges), common.ranges + slot, range_bytes, event);
        bulk_load(address_of(assignment.tiles), common.query_tiles + slot, tile_bytes, event);
#else
        const u32 event = shared.queries.filled.expect(number, sizeof(shared.q));
#endif
        load_tile(args.q, shared.q, job.at, event);
      } else {
        shared.queries.filled.arrive(number);
      }
    }
    if (!found) return;

    const int key_head = job.at.head / common.group;
    const auto load_values = [&](int step, int flagged) {
      auto& tile = shared.v[u32(step) % STAGES];
      const int token = without_flag(flagged), rows = job.inner.length - token;
      shared.values.await_room(step);
      filler.fill(
          shared.values.filled.at(step), sizeof(tile), RANGED ? flagged & PARTIAL : common.packed() && rows < KEYS,
          [&](u32 event) { load_tile(args.v, tile, {job.at.batch, job.inner.start + token, key_head, 0}, event); },
          [&] {
#if RANGED
            UNROLL for (int i = 0; i < KEYS / 64; ++i) clear_rows(tile[i], job.live(common, token + 64 * i, job.inner.length));
#else
            clear_tile(tile, rows);
#endif
          });
    };
    // Values are needed one step later than their keys, so they are asked for one step later.
    int last_token = -1;
    job.each_tile<QUERIES, KEYS, false>(common, job.at.head, [&](int flagged) {
      const int token = without_flag(flagged);
      shared.keys.await_room(step);
      if (lane() == 0) {
        auto& tile = shared.k[u32(step) % STAGES];
        shared.tokens[u32(step) % STAGES] = flagged;
#if RANGED
        if (flagged & PARTIAL) {
          UNROLL for (int i = 0; i < KEYS / 64; ++i)
            shared.live[u32(step) % STAGES][i] = job.live(common, token + 64 * i, job.inner.length);
        }
#endif
        const u32 event = shared.keys.filled.expect(step, sizeof(tile));
        UNROLL for (int box = 0; box < QK_BOXES; ++box)
          UNROLL for (int i = 0; i < KEYS / 64; ++i)
            args.k.load<1>(&tile[box][i], {job.at.batch, job.inner.start + token + 64 * i, key_head, 64 * box}, event);
      }
      if (last_token >= 0) load_values(step - 1, last_token);
      last_token = flagged, ++step;
    });
    if (last_token >= 0) load_values(step - 1, last_token);
  }
}

// A thread's share of two rows' running softmax.
struct Softmax {
  float top[2], total[2], rescale[2];

  DEVICE explicit Softmax(float sink) : top{sink, sink} { total[0] = total[1] = lane() % 4 == 0; }

  // From scores to weights.
  DEVICE void absorb(Accumulator<KEYS>& s, float to_base_2) {
    UNROLL for (int half = 0; half < 2; ++half) {
      Pair most = s[half], sum = {};
      UNROLL for (int pair = 2 + half; pair < s.PAIRS; pair += 2) most = {fmaxf(most.x, s[pair].x), fmaxf(most.y, s[pair].y)};
      const float new_top = fmaxf(top[half], row_max(fmaxf(most.x, most.y)) * to_base_2);
      const float shift = new_top == minus_infinity() ? 0 : new_top;
      rescale[half] = power_of_2(top[half] - shift), top[half] = new_top;
      UNROLL for (int pair = half; pair < s.PAIRS; pair += 2) {
        s.set(pair, {power_of_2(s[pair].x * to_base_2 - shift), power_of_2(s[pair].y * to_base_2 - shift)});
        sum = pair == half ? s[pair] : sum + s[pair];
      }
      total[half] = total[half] * rescale[half] + (sum.x + sum.y);
    }
  }
};

// The warpgroups start their products in turn, so that one's softmax falls beside another's products. With heads of 64
// that only makes them wait.
struct Turns {
  static constexpr bool TAKEN = QK_SIZE > 64;
  const int consumer;
  DEVICE explicit Turns(int consumer) : consumer(consumer) { if (consumer == CONSUMERS - 1) pass(); }
  DEVICE void take() const { if (TAKEN) sync_threads(8 + consumer, 2 * WARPGROUP); }
  DEVICE void pass() const { if (TAKEN) signal_threads(8 + (consumer + 1) % CONSUMERS, 2 * WARPGROUP); }
};

DEVICE void consume(const Arguments& args, Shared& shared, int consumer) {
  const Common& common = args.common;
  const Turns turns(consumer);
  for (int number = 0, step = 0;; ++number) {
    shared.queries.filled.wait(number);
    const Assignment& assignment = shared.assignments[number % 2];
    const Job& job = assignment.job;
    const int steps = warp_uniform(job.steps);
    if (steps < 0) break;
    step = warp_uniform(step);
#if RANGED
    // A warpgroup with no rows gets no ranges, and may make of its scores what it likes.
    const QueryRangeScorer<KEYS> scorer = {assignment.ranges[consumer], assignment.tiles[consumer].all};
#else
    const Scorer<KEYS> scorer(job, 64 * consumer);
#endif
    Softmax softmax(assignment.sink);
    Accumulator<V_SIZE> out = {};
    Accumulator<KEYS> s;
    Fragments<FORMAT, QK_SIZE> q;
    if constexpr (NARROW) q = load<false, FORMAT, QK_SIZE>(shared.q[consumer][0]);

    const auto start_scores = [&] {
      const auto keys = along<KEYS / 64>(shared.k[u32(step) % STAGES][0]);
      if constexpr (NARROW) multiply(s, OVERWRITE, q, keys);
      else multiply<QK_SIZE, FORMAT>(s, OVERWRITE, along(shared.q[consumer]), keys);
    };
    const auto start_output = [&](Fragments<FORMAT, KEYS>& weights) {
      shared.values.filled.wait(step - 1);
      multiply(out, ADD, weights, down<V_BOXES>(shared.v[u32(step - 1) % STAGES][0]));
    };
    const auto weigh = [&](int token) {
#if RANGED
      scorer.score(common, s, token, shared.live[u32(step) % STAGES]);
      shared.keys.release(step);
#else
      shared.keys.release(step);
      scorer.score(common, s, token);
#endif
      softmax.absorb(s, common.to_base_2);
      if constexpr (DROPOUT) {
        const DropoutKeys dropout = assignment.dropout;
        const int query = job.first + 64 * consumer + own_row(0), key = without_flag(token) + own_column(0);
        UNROLL for (int i = 0; i < KEYS / 2; ++i)
          s.x[i] = dropout.keeps(query + i / 2 % 2 * 8, key + i / 4 * 8 + i % 2, common.threshold) ? s.x[i] : 0;
      }
    };
    const auto rescale = [&] { out.fill([&](int pair) { return out[pair] * softmax.rescale[pair % 2]; }); };

    if (steps > 0) {
      shared.keys.filled.wait(step);
      start_scores();
      const int first_token = shared.tokens[u32(step) % STAGES], end = step + steps;
      finish<0>(s);
      if (NARROW) shared.queries.release(number);
      weigh(first_token);
      auto weights = rounded<FORMAT>(s);
      if (step + 1 < end) shared.keys.filled.wait(step + 1);
      while (++step < end) {
        const int token = shared.tokens[u32(step) % STAGES];
        turns.take();
        start_scores();
        if (!NARROW) rescale();
        start_output(weights);
        turns.pass();
        finish<1>(s);
        weigh(token);
        s.pin_all();
        // Waiting here also keeps the assembler from moving the wait for the product up, in front of the softmax.
        if (step + 1 < end) shared.keys.filled.wait(step + 1);
        finish<0>(out);
        shared.values.release(step - 1);
        weights = rounded<FORMAT>(s);
        if (NARROW && ballot(softmax.rescale[0] != 1 || softmax.rescale[1] != 1)) rescale();
      }
      if (!NARROW) shared.queries.release(number);
      if (!NARROW) rescale();
      start_output(weights);
      finish<0>(out);
      shared.values.release(step - 1);
    } else {
      shared.queries.release(number);
    }

    Position at = job.at;
    at.token += 64 * consumer;
    const int rows = job.rows - 64 * consumer;
    float* lse = args.lse + (i64(at.batch) * common.heads + at.head) * common.outer.total + at.token;
    float factors[2];
    UNROLL for (int half = 0; half < 2; ++half) {
      const float total = row_sum(softmax.total[half]);
      factors[half] = total == 0 ? 0 : common.keep_scale * reciprocal(total);
      if (lane() % 4 == 0 && own_row(half) < rows) lse[own_row(half)] = (softmax.top[half] + log_2(total)) * (1 / LOG2_E);
    }
    store_rows(args.out, at, rows, out, factors, shared.out[consumer]);
  }
  if (consumer == 0) turns.take();
  if (leads_warpgroup()) await_stores<0>();
}

KERNEL(seqmix_attention_hopper_forward, (CONSUMERS + 1) * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.queries.init(4 * CONSUMERS), shared.keys.init(4 * CONSUMERS), shared.values.init(4 * CONSUMERS);
    shared.landed.init(1);
    fence_shared_writes();
  }
  sync_threads(0, (CONSUMERS + 1) * WARPGROUP);
  if (warpgroup() == CONSUMERS) {
    shrink_registers<56>();
    if (warp_uniform(warp()) == 0) produce(args, shared);
  } else {
    grow_registers<224>();
    consume(args, shared, warpgroup());
  }
}
