// The indexer's scores, persistent and warp-specialised.
//
// A work tile is a few queries of one sequence, one group, and a run of keys. A GEMM's rows are 64 keys and its columns
// are all the queries' heads, so the sum over heads stays within a quad of threads. Two consumer warpgroups share each
// stage of keys, and take the tensor cores in turn: one sums its heads during the other's GEMM.
#include "chunks.cuh"
#include "pipeline.cuh"

// See __init__.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int WIDTH = (SIZE + 15) / 16 * 16, QUERIES = COLUMNS / HEADS, STAGES = 3;
static_assert(HEADS % 8 == 0 && QUERIES % 4 == 0 && QUERIES <= 32 && STAGE_KEYS == 128);
using Budget = RegisterBudget<2, 40>;

struct WorkTile {
  int first_query, group, first_key;
  int iters;             // below zero when no work tile is left
  int visible[QUERIES];  // 0 for a query that is not of this sequence
  alignas(8) float weights[COLUMNS];
};

struct Shared {
  Tile<COLUMNS, WIDTH> q[2];
  Tile<STAGE_KEYS, WIDTH> k[STAGES];
  WorkTile work_tiles[2];
  Pipeline<2> queries;
  Pipeline<STAGES> keys;
};

struct Producer {
  const Arguments& args;
  Shared& shared;
  int number = 0, iter = 0;

  // `visible` is that of this lane's query.
  DEVICE void load_work_tile(int first_query, int group, int first_key, int outer, int origin, int visible) {
    const int query = args.turn * args.chunks.size + first_query, end = warp_uniform(warp_max(visible));
    const int iters = (min(end - first_key, RUN) + STAGE_KEYS - 1) / STAGE_KEYS;
    shared.queries.producer_acquire(number);
    if (lane() == 0) {
      const u32 mbarrier = shared.queries.full.expect_tx(number, sizeof(shared.q[0]));
      NO_UNROLL for (int i = 0; i < QUERIES; ++i)
        args.q.load(shared.q[number % 2], {query + i, 0, group, 0}, mbarrier, i * HEADS);
    }
    WorkTile& work = shared.work_tiles[number % 2];
    UNROLL_BY(4) for (u32 first = 0; first < COLUMNS; first += 32) {
      const u32 column = first + lane();
      const int own = min(query + int(column / HEADS), args.chunks.queries - 1);
      const i64 at = (i64(own) * args.chunks.groups + group) * args.heads + min(int(column % HEADS), args.heads - 1);
      work.weights[column] = args.weights ? args.weights[at] : 1;
    }
    if (lane() < QUERIES) work.visible[lane()] = visible;
    work.first_query = first_query;
    work.group = group;
    work.first_key = first_key;
    work.iters = iters;
    shared.queries.producer_commit(number);
    ++number;
    NO_UNROLL for (int i = 0; i < iters; ++i, ++iter) {
      shared.keys.producer_acquire(iter);
      const Position at = {outer, origin + first_key + i * STAGE_KEYS, 0, 0};
      if (lane() == 0) args.k.load(shared.k[iter % STAGES], at, shared.keys.full.expect_tx(iter, sizeof(shared.k[0])));
      sync_warp();
    }
  }

  // Runs come one after another, so that neighbouring work tiles cost the same, and share their keys in the L2 cache.
  DEVICE void run() {
    const Chunks& chunks = args.chunks;
    const int tiles = (chunks.size + QUERIES - 1) / QUERIES, per_run = tiles * chunks.groups;
    const int tickets = per_run * ((chunks.width + RUN - 1) / RUN);
    const auto span_of = [&](int ticket) {
      return chunks.span(args.turn, ticket % tiles * QUERIES + lane() % QUERIES);
    };
    Span next = span_of(block_index());
    for (int ticket = block_index(); ticket < tickets; ticket += args.blocks) {
      const Span own = next;
      next = span_of(ticket + args.blocks);
      const int first_key = ticket / per_run * RUN;
      for (u32 waiting = ballot(own.visible > max(first_key, chunks.most_unscored)); waiting;) {
        const int outer = from_lane(own.outer, lowest_bit(waiting)),
                  origin = from_lane(own.origin, lowest_bit(waiting));
        const bool joins = (waiting >> lane() & 1) && own.outer == outer && own.origin == origin;
        waiting &= ~ballot(joins);
        load_work_tile(ticket % tiles * QUERIES, ticket % per_run / tiles, first_key, outer, origin,
                       joins ? own.visible : 0);
      }
    }
    shared.queries.producer_acquire(number);
    shared.work_tiles[number % 2].iters = -1;
    shared.queries.producer_commit(number);
    shared.queries.producer_commit(number);
  }
};

struct Consumer {
  const Arguments& args;
  Shared& shared;
  const int wg;
  Pair weights[COLUMNS / 8];

  // This thread's share of one query's score, in one of its two rows.
  DEVICE float weighted_sum(const Accumulator<COLUMNS>& products, int query, int lower) const {
    const auto cut = [](float x) { return RELU ? max_or_nan(x, 0) : x; };
    float sum = 0;
    UNROLL for (int i = 0; i < HEADS / 8; ++i) {
      const int eight = query * HEADS / 8 + i;
      const Pair pair = products[2 * eight + lower];
      add_dot(sum, {cut(pair.x), cut(pair.y)}, weights[eight]);
    }
    return sum;
  }

  // A quad sums four queries' shares, and each of its threads ends with one query.
  DEVICE void store_ranks(const Accumulator<COLUMNS>& products, const WorkTile& work, int first_key) const {
    UNROLL for (int first = 0; first < QUERIES; first += 4) {
      const int query = first + lane() % 4;
      int* row = args.chunks.row(work.first_query + query, work.group) + first_key;
      const int visible = work.visible[query] - first_key;
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        float sums[4];
        UNROLL for (int i = 0; i < 4; ++i)
          sums[i] = weighted_sum(products, first + i, lower);
        const auto fold = [](float low, float high, int lanes) {
          return (lane() & lanes ? high : low) + shuffle_xor(lane() & lanes ? low : high, lanes);
        };
        const float sum = fold(fold(sums[0], sums[2], 2), fold(sums[1], sums[3], 2), 1);
        if (own_row(lower) < visible) row[own_row(lower)] = rank_of(sum);
      }
    }
  }

  DEVICE void run() {
    const PingPong<2> ping_pong{wg};
    for (int number = 0, iter = 0;; ++number) {
      shared.queries.full.wait(number);
      const WorkTile& work = shared.work_tiles[number % 2];
      const int iters = warp_uniform(work.iters);
      if (iters < 0) break;
      UNROLL for (int eight = 0; eight < COLUMNS / 8; ++eight)
        weights[eight] = at_columns(work.weights, 2 * eight);
      for (int i = 0; i < iters; ++i, ++iter) {
        Accumulator<COLUMNS> products;
        shared.keys.full.wait(iter);
        ping_pong.wait_turn();
        gemm<WIDTH, FORMAT>(products, OVERWRITE, k_major(shared.k[u32(iter) % STAGES], 64 * wg),
                            k_major(shared.q[number % 2]));
        ping_pong.pass_turn();
        gemm_wait<0>(products);
        shared.keys.consumer_release(iter);
        store_ranks(products, work, work.first_key + i * STAGE_KEYS + 64 * wg);
        sync_warp();
      }
      shared.queries.consumer_release(number);
      sync_warp();
    }
    if (wg == 0) ping_pong.wait_turn();
  }
};

KERNEL(seqmix_select_hopper_scores, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  if (thread_index() == 0) {
    shared.queries.full.init(2);  // for Q, and for the record
    shared.queries.empty.init(8);
    shared.keys.init(8);
    fence_async_proxy();
  }
  sync_after_init(Budget::THREADS);
  if (Budget::is_producer()) {
    Budget::become_producer();
    if (warp_uniform(warp()) == 0) Producer{args, shared}.run();
  } else {
    Budget::become_consumer();
    Consumer{args, shared, warpgroup()}.run();
  }
}
