// What the kernels that own keys share: their buffers and loads, and the weights on a tile [64 keys, 64 queries].
#pragma once
#include "scores.cuh"

// See kernels.py.
struct BackwardArguments {
  FIELDS_OF_BackwardArguments;
};

constexpr int CONSUMER_WARPS = 8;
using Budget = RegisterBudget<2, PRODUCER_REGISTERS>;

struct Operands {
  Tile<OUTER, QK_WIDTH> k;
  Tile<OUTER, V_WIDTH> v;
  Tile<INNER, QK_WIDTH> q[STAGES];
  Tile<INNER, V_WIDTH> d_out[STAGES];
};

// Records and barriers. They are kept apart from the tiles, whose alignment would waste shared memory.
struct Records {
  Statistics statistics[STAGES];
  QueryRanges ranges[RANGED ? STAGES : 1];  // of a partial iteration
  TileScheduler<STAGES> scheduler;
  Pipeline<1> keys;
  Pipeline<STAGES> queries;
  MBarriers<1> landed;

  DEVICE void init() {
    scheduler.init(CONSUMER_WARPS + 1);  // and the producer warp
    keys.init(CONSUMER_WARPS);
    queries.init(CONSUMER_WARPS);
    landed.init(1);
  }
};

struct Loader {
  const BackwardArguments& args;
  Operands& operands;
  Records& records;
  const bool frees_inner_tiles;
  ClearingLoader loader{records.landed};

  DEVICE void load_keys(int number) {
    const WorkTile& work = records.scheduler.work_tile(number);
    const auto start = [&](u32 mbarrier) {
      args.k.load(operands.k, own_part<QK_WIDTH>(work.at), mbarrier);
      args.v.load(operands.v, own_part<V_WIDTH>(work.at), mbarrier);
    };
    const bool ragged = RANGED ? !work.all_live : args.common.packed() && work.rows < OUTER;
    records.keys.producer_acquire(number);
    loader.fill(records.keys.full.at(number), sizeof(operands.k) + sizeof(operands.v), start, ragged,
                {work.rows, RANGED ? work.live : nullptr}, operands.k, operands.v);
    records.scheduler.work_pipeline.consumer_release(number);
  }

  DEVICE void load_queries(int iter) {
    records.queries.producer_acquire(iter);
    if (frees_inner_tiles && iter >= STAGES) records.scheduler.inner_pipeline.consumer_release(iter - STAGES);
    const InnerTile& record = records.scheduler.wait_inner_tile(iter);
    const u32 stage = u32(iter) % STAGES;
    const u32 range_bytes = RANGED && record.partial ? sizeof(QueryRanges) : 0;
    const auto start = [&](u32 mbarrier) {
      args.q.load(operands.q[stage], own_part<QK_WIDTH>(record.at), mbarrier);
      args.d_out.load(operands.d_out[stage], own_part<V_WIDTH>(record.at), mbarrier);
      bulk_load(address_of(&records.statistics[stage]), args.statistics + record.entry, sizeof(Statistics), mbarrier);
      if (range_bytes == 0) return;
      const QueryRanges* ranges = args.common.ranges + (record.entry - record.at.head * args.common.query_tile_ids);
      bulk_load(address_of(&records.ranges[stage]), ranges, range_bytes, mbarrier);
    };
    const u32 bytes = sizeof(operands.q[0]) + sizeof(operands.d_out[0]) + sizeof(Statistics) + range_bytes;
    loader.fill(records.queries.full.at(iter), bytes, start, args.common.packed() && record.rows < INNER,
                {record.rows, nullptr}, operands.q[stage], operands.d_out[stage]);
  }

  // A work tile's keys have room only when the work tile before has ended. Until then they go to the L2 cache, and its
  // first queries to their buffer.
  DEVICE void run() {
    for (int number = 0, iter = 0, iters; (iters = records.scheduler.wait_work_tile(number)) >= 0; ++number) {
      if (lane() == 0) {
        args.k.prefetch<Tile<OUTER, QK_WIDTH>::SLABS>(own_part<QK_WIDTH>(records.scheduler.work_tile(number).at));
        args.v.prefetch<Tile<OUTER, V_WIDTH>::SLABS>(own_part<V_WIDTH>(records.scheduler.work_tile(number).at));
      }
      NO_UNROLL for (int i = 0; i < max(iters, 1); ++i) {
        if (i < iters) load_queries(iter++);
        if (i == 0) load_keys(number);
      }
    }
  }
};

// The lse or delta of an inner tile's queries, at this thread's columns. If it is read EARLY, that is while a GEMM is
// in flight.
template <bool EARLY>
struct Columns {
  const float* all;
  Pair own[INNER / 8];

  DEVICE explicit Columns(const float* all) : all(all) {
    UNROLL for (int i = 0; i < INNER / 8 && EARLY; ++i)
      own[i] = at_columns(all, 2 * i);
  }
  DEVICE Pair operator[](int pair) const { return EARLY ? own[pair / 2] : at_columns(all, pair); }
};

// Recomputes P and finds dS, for a consumer's 64 keys of a work tile from `first_row` on.
struct SoftmaxBackward {
  const Common& common;
  const Records& records;
  const int first_row;
  const RowMask mask;

  DEVICE SoftmaxBackward(const Common& common, const Records& records, const WorkTile& work, int first_row)
      : common(common), records(records), first_row(first_row), mask(common, work, first_row) {}

  DEVICE void confine_keys(Scores& s, const QueryRanges& ranges) const {
    const u32 bits = mask.work->live[first_row / 32 + warp() / 2] >> own_row(0) % 32;
    const int keys[2] = {bits & 1 ? mask.row : -1, bits >> 8 & 1 ? mask.row + 8 : -1};
    UNROLL for (int i = 0; i < INNER / 2; ++i) {
      const Range own = ranges.of[own_column(i / 2) + i % 2];
      s.x[i] = own.holds(keys[i / 2 % 2], 1) ? s.x[i] : minus_infinity();
    }
  }

  // Waits for the scores. Returns the weights that dropout kept, and leaves in `s` the factors of dS.
  DEVICE Fragments<FORMAT, INNER> probabilities(Scores& s, const InnerTile& record, u32 stage) const {
    const auto edge = mask.edge(common, record);
    const int token = edge.token;
    const Columns<(READS_EARLY > 0)> all_lse(records.statistics[stage].lse);
    gemm_wait<0>(s);
    common.scores.apply(s);
    if (!RANGED || PICKED) mask.apply(common, s, record, edge);
    if (RANGED && edge.has_dead_keys) confine_keys(s, records.ranges[stage]);
    const DropoutKeys dropout = record.dropout;
    const auto one = [&](int i, float lse) {
      const Weight weight(common, s.x[i], lse, !DROPOUT || dropout.keeps(common, mask.row, token + own_column(0), i));
      s.x[i] = weight.factor;
      return weight.kept;
    };
    return fragments<FORMAT, INNER>([&](int pair) {
      const Pair lse = all_lse[pair];
      return Pair{one(2 * pair, lse.x), one(2 * pair + 1, lse.y)};
    });
  }

  // Waits for dP, with PENDING later products.
  template <int PENDING, class Factors>
  DEVICE Fragments<FORMAT, INNER> score_gradients(const Factors& factors, Scores& d_weights, u32 stage) const {
    const Columns<(READS_EARLY > 1)> all_delta(records.statistics[stage].delta);
    gemm_wait<PENDING>(d_weights);
    return fragments<FORMAT, INNER>([&](int pair) {
      const Pair delta = all_delta[pair];
      return Pair{score_gradient(common, factors[pair].x, d_weights[pair].x, delta.x),
                  score_gradient(common, factors[pair].y, d_weights[pair].y, delta.y)};
    });
  }
};
