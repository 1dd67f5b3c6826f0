// Linear attention's walk through time, in either direction. Per step of 64 tokens, with W = beta K, P = lower<Q, W>
// and decays as in docs/linear-attention.md:
//
//   forward      O = Q S + P V + D V            S' = y S + W^T V
//   BACKWARDS    dV = W dS + P^T dO + D dO      dS' = y dS + Q^T dO
//
// So q and k change places: one reads the state, and the other writes it. A block's track is two strands that share q
// and k, one for each warpgroup. With MAPS, it finds only the state, and the whole decay.
#include "strands.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int STEP = 64, STAGES = 3;
using Budget = RegisterBudget<2, 40>;

struct Stage {
  Tile<STEP, KEYS> q, k;
  Tile<STEP, VALUES> values[2];  // V or dO, for each warpgroup
};
struct Own {  // a warpgroup's
  Box scores, out;
  SavedState state;
};
// Per token of a step: of a query that reads the entering state, and of a key that writes to the leaving one.
struct alignas(16) Factors {
  float q_in[STEP], k_out[STEP];
};
struct Barriers {
  Pipeline<STAGES> pipeline;
  MBarriers<1> landed;

  DEVICE void init() {
    pipeline.init(8);
    landed.init(1);
  }
};
struct Shared {
  Stage stages[STAGES];
  Own own[2];
  Gates gates[STAGES][2];
  Factors factors[2][2];  // [warpgroup][step % 2]
  Barriers barriers;
  Tour tour;
};

// What a walk needs of its `Part` at every step.
struct Piece {
  const Course& course;
  int batch, start, length, tile_id, steps, key_head, first_strand, strands;

  DEVICE Piece(const Arguments& args, const Part& part) : course(args.course) {
    batch = warp_uniform(part.batch);
    start = warp_uniform(part.start);
    length = warp_uniform(part.length);
    tile_id = warp_uniform(part.tile_id);
    steps = (length + STEP - 1) / STEP;
    const int per_key_head = course.group * course.slices, tracks = (per_key_head + 1) / 2;
    const int within = part.track % tracks * 2;
    key_head = warp_uniform(args.first_key_head + part.track / tracks);
    first_strand = warp_uniform(key_head * per_key_head + within);
    strands = warp_uniform(min(per_key_head - within, 2));
  }
  // Where a track has one strand, the second warpgroup repeats it, and stores nothing.
  DEVICE Strand strand(int warpgroup) const { return {course, first_strand + min(warpgroup, strands - 1)}; }
  DEVICE int token(int step) const { return (BACKWARDS ? steps - 1 - step : step) * STEP; }
  DEVICE Position values(int token, Strand strand) const {
    return {batch, start + token, strand.head, strand.first_value};
  }
};

DEVICE void load_steps(const Arguments& args, const Piece piece, Shared& shared) {
  ClearingLoader loader{shared.barriers.landed};
  const Strand strands[2] = {piece.strand(0), piece.strand(1)};
  for (int step = 0; step < piece.steps; ++step) {
    Stage& stage = shared.stages[step % STAGES];
    const int token = piece.token(step);
    const auto start = [&](u32 mbarrier) {
      const Position keys = {piece.batch, piece.start + token, piece.key_head, 0};
      if (!MAPS || BACKWARDS) args.q.load(stage.q, keys, mbarrier);
      if (!MAPS || !BACKWARDS) args.k.load(stage.k, keys, mbarrier);
      UNROLL for (int i = 0; i < 2; ++i) {
        const Gates* gates = args.gates + i64(piece.tile_id + token / CHUNK) * args.course.heads + strands[i].head;
        args.values.load(stage.values[i], piece.values(token, strands[i]), mbarrier);
        bulk_load(address_of(&shared.gates[step % STAGES][i]), gates, sizeof(Gates), mbarrier);
      }
    };
    const u32 bytes = sizeof(Stage) - MAPS * sizeof(stage.q) + 2 * sizeof(Gates);
    const int rows = piece.length - token;
    shared.barriers.pipeline.producer_acquire(step);
    loader.fill(shared.barriers.pipeline.full.at(step), bytes, start, rows < STEP, {rows, nullptr}, stage.q, stage.k,
                stage.values[0], stage.values[1]);
  }
}

struct Walker {
  const Arguments& args;
  const Piece piece;
  Shared& shared;
  const int number;  // of this warpgroup
  const Strand strand = piece.strand(number);
  const bool stores = number < piece.strands;
  const StateRows rows{args.course, shared.tour, strand.head, strand.first_value};
  Own& own = shared.own[number];
  State state;  // transposed, like each result
  float skips[2], whole_log_decay = 0;

  // Returns the step's log decay.
  DEVICE float find_factors(Factors& factors, const Gates& gates, int first) const {
    const int token = thread_index() % STEP;
    const float before = first == 0 ? 0 : gates.log_decay[first - 1];
    const float running = gates.log_decay[first + token];
    const float after = gates.log_decay[first + STEP - 1];
    if (warp() < 2)
      factors.q_in[token] = args.scale * fast_exp2(running - before);
    else
      factors.k_out[token] = gates.beta[first + token] * fast_exp2(after - running);
    return after - before;
  }

  DEVICE void store_scores(const Accumulator<STEP>& products, const Gates& gates, int first) const {
    const Depth depth;
    const float running[2] = {gates.log_decay[first + own_row(0)], gates.log_decay[first + own_row(1)]};
    const auto weighted = fragments<BF16, STEP>([&](int pair) {
      const Pair columns = at_columns(gates.log_decay + first, pair);
      const Pair decay = {fast_exp2(running[pair % 2] - columns.x), fast_exp2(running[pair % 2] - columns.y)};
      const Pair x = products[pair] * decay * at_columns(gates.beta + first, pair) * args.scale;
      return Pair{depth[pair] >= 0 ? x.x : 0, depth[pair] > 0 ? x.y : 0};
    });
    store(&own.scores, weighted);
  }

  DEVICE void take_step(int step) {
    const Stage& stage = shared.stages[u32(step) % STAGES];
    const Gates& gates = shared.gates[u32(step) % STAGES][number];
    Factors& factors = shared.factors[number][step & 1];
    const int token = piece.token(step), first = token % CHUNK;
    const bool opens_chunk = BACKWARDS ? first > 0 || step == 0 : first == 0;
    const bool keeps = !MAPS && args.kept.states && stores && opens_chunk;
    if (stores) rows.store_snapshots(token, state);
    auto entering = to_fragments<BF16>(state);
    shared.barriers.pipeline.full.wait(step);

    const float log_decay = find_factors(factors, gates, first);
    const float decay = fast_exp2(log_decay);
    whole_log_decay += log_decay;
    state.fill([&](int pair) { return state[pair] * decay; });
    state.pin_all();

    Accumulator<STEP> products, out;
    if constexpr (!MAPS) {
      gemm<KEYS>(products, OVERWRITE, k_major(stage.q), k_major(stage.k));
      gemm(out, OVERWRITE, entering, k_major(BACKWARDS ? stage.k : stage.q));
      gemm_wait<1>(products);
      store_scores(products, gates, first);
      if (leads_warpgroup()) tma_store_wait<0>();
      fence_async_proxy();
    }
    sync_warpgroup();

    auto values = load<true>(stage.values[number].slabs[0]);
    if constexpr (!MAPS) {
      gemm_wait<0>(out);
      if (keeps) store(own.state.slabs, entering);
      const float* reading = BACKWARDS ? factors.k_out : factors.q_in;
      out.fill([&](int pair) { return out[pair] * at_columns(reading, pair) + values[pair] * skips[pair % 2]; });
      if constexpr (BACKWARDS)
        gemm(out, ADD, values, mn_major(&own.scores));
      else
        gemm(out, ADD, values, k_major(&own.scores));
    }
    const float* writing = BACKWARDS ? factors.q_in : factors.k_out;
    auto written = fragments<BF16, STEP>([&](int pair) { return values[pair] * at_columns(writing, pair); });
    gemm(state, ADD, written, mn_major(BACKWARDS ? stage.q : stage.k));
    if constexpr (!MAPS) {
      gemm_wait<1>(out);
      store<true>(&own.out, to_fragments<BF16>(out));
      fence_async_proxy();
      sync_warpgroup();
    }
    gemm_wait<0>(state);
    shared.barriers.pipeline.consumer_release(step);
    if (MAPS || !stores) return;
    if (args.out.data) args.out.store(piece.values(token, strand), own.out, piece.length - token);
    if (leads_warpgroup()) {
      if (keeps)
        bulk_store(args.kept.at(piece.tile_id + token / CHUNK, strand), address_of(&own.state), sizeof(own.state));
      tma_store_commit();
    }
  }

  DEVICE void store_map() const {
    const i64 index = i64(shared.tour.part.number) * args.course.heads * args.course.slices + strand.number;
    float* map = args.course.maps + index * (VALUES + 1) * KEYS;
    store_map_rows(map, state);
    map[VALUES * KEYS + thread_index() % KEYS] = fast_exp2(whole_log_decay);
  }

  DEVICE void run() {
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const int value = strand.first_value + own_row(lower);
      const i64 index = args.skip_by_channel ? i64(strand.head) * args.course.value_size + value : strand.head;
      skips[lower] = args.skip.data && value < args.course.value_size ? args.skip[index] : 0;
    }
    state = MAPS || !stores ? State{} : rows.first();
    for (int step = 0; step < piece.steps; ++step) take_step(warp_uniform(step));
    if (stores) MAPS ? store_map() : rows.store_last(state);
    if (leads_warpgroup()) tma_store_wait<0>();
  }
};

KERNEL(seqmix_linear_walk, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return shared.tour.next<Budget::THREADS, BACKWARDS>(args.course, is_first, shared.barriers);
  };
  // No piece needs the map of the one that ends the walk.
  if (!next(true) || (MAPS && (shared.tour.part.ends_walk || shared.tour.part.chunks == 0))) return;
  if (Budget::is_producer()) {
    Budget::become_producer();
    do {
      if (warp_uniform(warp()) == 0) load_steps(args, Piece(args, shared.tour.part), shared);
    } while (next(false));
  } else {
    Budget::become_consumer();
    do {
      Walker{args, Piece(args, shared.tour.part), shared, warpgroup()}.run();
    } while (next(false));
  }
}
