// Linear attention's state pass, in either direction. Per subchunk of 64 tokens, with W = beta K, P = lower<Q, W>, and
// decays as in docs/linear-attention.md:
//
//   forward      O = Q S + P V + D V            S' = y S + W^T V
//   BACKWARDS    dV = W dS + P^T dO + D dO      dS' = y dS + Q^T dO
//
// So q and k change places: one reads the state, and the other writes it. A block's state tile is two V slices that
// share q and k, one for each warpgroup. If keys are WIDE, it is the two key slices of one V slice: the second
// warpgroup then finds P, and hands it to the first with its own part of the output.
//
// With TRANSITIONS, it finds only the state, and the whole decay.
#include "incoming_state.cuh"
#include "v_slices.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr bool WIDE = KEY_SLICES > 1;
constexpr int SUBCHUNK = 64, STAGES = WIDE || REPLAYS ? 2 : 3, V_SLICES = 2 / KEY_SLICES;
constexpr bool BUFFERS_STATES = REPLAYS && !WIDE;
constexpr int BUFFERED_KEYS = BUFFERS_STATES ? KEYS : 32;
constexpr int HANDED_OVER = OWN_BARRIERS + 1, TAKEN = OWN_BARRIERS + 2;  // named barriers, if WIDE
using Budget = RegisterBudget<2, 40>;

struct Stage {
  Tile<SUBCHUNK, KEY_SLICES * KEYS> q, k;
  Tile<SUBCHUNK, VALUES> values[V_SLICES];  // V or dO
};
struct Own {        // a warpgroup's
  Box scores, out;  // if WIDE, the second's hold its part of the output in float32
  union {
    SavedState state;
    StateBuffer<BUFFERED_KEYS> incoming;
  };
};
// Per token of an iteration: of a query that reads the entering state, and of a key that writes to the leaving one.
struct alignas(16) Factors {
  float q_in[SUBCHUNK], k_out[SUBCHUNK];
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
  Gates gates[STAGES][V_SLICES];
  Factors factors[2][2];  // [warpgroup][iteration % 2]
  Barriers barriers;
  StreamKScheduler scheduler;
};

// The fields of a `WorkTile` that every subchunk needs, in uniform registers.
struct UniformWorkTile {
  const SchedulerParams& params;
  int batch, start, length, tile_id, iters, key_head, first_v_slice, v_slices;

  DEVICE UniformWorkTile(const Arguments& args, const WorkTile& work_tile, int later_tiles = 0) : params(args.params) {
    batch = warp_uniform(work_tile.batch);
    start = warp_uniform(work_tile.start);
    length = warp_uniform(work_tile.length);
    tile_id = warp_uniform(work_tile.tile_id);
    iters = (length + SUBCHUNK - 1) / SUBCHUNK * (REPLAYS ? params.cta_group_size : 1);
    const u32 state_tile = work_tile.state_tile + later_tiles;
    const int per_key_head = params.group * params.slices, state_tiles = (per_key_head + V_SLICES - 1) / V_SLICES;
    const int within = state_tile % state_tiles * V_SLICES;
    key_head = warp_uniform(args.first_key_head + state_tile / state_tiles);
    first_v_slice = warp_uniform(key_head * per_key_head + within);
    v_slices = warp_uniform(min(per_key_head - within, V_SLICES));
  }
  // Where a state tile has one V slice, the second warpgroup repeats it. Unless WIDE, it then stores nothing.
  DEVICE VSlice v_slice(int warpgroup) const { return {params, first_v_slice + min(warpgroup, v_slices - 1)}; }
  DEVICE int token(int iter) const { return (REPLAYS ? 0 : BACKWARDS ? iters - 1 - iter : iter) * SUBCHUNK; }
  DEVICE Position values(int token, VSlice v_slice) const {
    return {batch, start + token, v_slice.head, v_slice.first_value};
  }
};

DEVICE void load_subchunks(const Arguments& args, const UniformWorkTile first, Shared& shared) {
  ClearingLoader loader{shared.barriers.landed};
  const VSlice of_first[2] = {first.v_slice(0), first.v_slice(1)};
  for (int iter = 0; iter < first.iters; ++iter) {
    const UniformWorkTile work = REPLAYS ? UniformWorkTile(args, shared.scheduler.work_tile, iter) : first;
    const VSlice v_slices[2] = {REPLAYS ? work.v_slice(0) : of_first[0], REPLAYS ? work.v_slice(1) : of_first[1]};
    Stage& stage = shared.stages[iter % STAGES];
    const int token = work.token(iter);
    const auto start = [&](u32 mbarrier) {
      const Position keys = {work.batch, work.start + token, work.key_head, 0};
      // With REPLAYS, `batch` is a slot and `tile_id` the sequence, whose one query must land in the last row.
      const Position queries = REPLAYS ? Position{work.tile_id, 1 - work.length, work.key_head, 0} : keys;
      if (!TRANSITIONS || BACKWARDS) args.q.load(stage.q, queries, mbarrier);
      if (!TRANSITIONS || !BACKWARDS) args.k.load(stage.k, keys, mbarrier);
      UNROLL for (int i = 0; i < V_SLICES; ++i) {
        const Gates* gates = args.gates + i64(work.tile_id + token / CHUNK) * args.params.heads + v_slices[i].head;
        args.values.load(stage.values[i], work.values(token, v_slices[i]), mbarrier);
        bulk_load(address_of(&shared.gates[iter % STAGES][i]), gates, sizeof(Gates), mbarrier);
      }
    };
    const u32 bytes = sizeof(Stage) - TRANSITIONS * sizeof(stage.q) + V_SLICES * sizeof(Gates);
    const int rows = work.length - token;
    shared.barriers.pipeline.producer_acquire(iter);
    loader.fill(shared.barriers.pipeline.full.at(iter), bytes, start, rows < SUBCHUNK, {rows, nullptr}, stage.q,
                stage.k, stage.values[0], stage.values[V_SLICES - 1]);
  }
}

struct Mainloop {
  const Arguments& args;
  const UniformWorkTile work;
  Shared& shared;
  const int number;  // of this warpgroup
  State& state;      // transposed, like each result
  const VSlice v_slice = work.v_slice(number);
  const bool stores = WIDE || number < work.v_slices;
  const int key_slice = WIDE ? number : 0, member = WIDE ? 0 : number;
  const StateRows rows{args.params, shared.scheduler, v_slice.head, v_slice.first_value, KEYS * key_slice};
  Own& own = shared.own[number];
  float skips[2], whole_log_decay = 0;

  // Returns the iteration's log decay.
  DEVICE float find_factors(Factors& factors, const Gates& gates, int first) const {
    const int token = thread_index() % SUBCHUNK;
    const float running = gates.log_decay[first + token];
    const float after = gates.log_decay[first + SUBCHUNK - 1];
    if (warp() < 2)
      factors.q_in[token] = args.scale * fast_exp2(running);
    else
      factors.k_out[token] = gates.beta[first + token] * fast_exp2(after - running);
    return after;
  }

  DEVICE void store_scores(const Accumulator<SUBCHUNK>& products, const Gates& gates, int first) const {
    const Depth depth;
    const float running[2] = {gates.log_decay[first + own_row(0)], gates.log_decay[first + own_row(1)]};
    const auto weighted = fragments<BF16, SUBCHUNK>([&](int pair) {
      const Pair columns = at_columns(gates.log_decay + first, pair);
      const Pair decay = {fast_exp2(running[pair % 2] - columns.x), fast_exp2(running[pair % 2] - columns.y)};
      const Pair x = products[pair] * decay * at_columns(gates.beta + first, pair) * args.scale;
      return Pair{depth[pair] >= 0 ? x.x : 0, depth[pair] > 0 ? x.y : 0};
    });
    store(&shared.own[member].scores, weighted);
  }

  DEVICE Mainloop replay_of(int iter) const {
    return {args, UniformWorkTile(args, shared.scheduler.work_tile, iter), shared, number, state};
  }
  DEVICE void load_skips() {
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const int value = v_slice.first_value + own_row(lower);
      const i64 index = args.skip_by_channel ? i64(v_slice.head) * args.params.value_size + value : v_slice.head;
      skips[lower] = args.skip.data && value < args.params.value_size ? args.skip[index] : 0;
    }
  }

  // A replay ADVANCES the state only if its chunk is full.
  template <bool FINDS_SCORES, bool OUTPUTS, bool ADVANCES = true>
  DEVICE void take_subchunk(int iter) {
    const Stage& stage = shared.stages[u32(iter) % STAGES];
    const Gates& gates = shared.gates[u32(iter) % STAGES][member];
    Factors& factors = shared.factors[number][iter & 1];
    const int token = work.token(iter), first = token % CHUNK;
    const bool opens_chunk = BACKWARDS ? first > 0 || iter == 0 : first == 0;
    const bool keeps = !TRANSITIONS && !REPLAYS && args.kept.states && stores && opens_chunk;
    if (stores) rows.store_snapshots(token, state);
    auto entering = to_fragments<BF16>(state);
    shared.barriers.pipeline.full.wait(iter);

    const float log_decay = find_factors(factors, gates, first);
    const float decay = fast_exp2(log_decay);
    whole_log_decay += log_decay;
    if constexpr (ADVANCES) {
      state.fill([&](int pair) { return state[pair] * decay; });
      state.pin_all();
    }

    Accumulator<SUBCHUNK> products, out;
    if constexpr (FINDS_SCORES) gemm<KEY_SLICES * KEYS>(products, OVERWRITE, k_major(stage.q), k_major(stage.k));
    if constexpr (!TRANSITIONS)
      gemm(out, OVERWRITE, entering, k_major(BACKWARDS ? stage.k : stage.q).from_term(KEYS * key_slice));
    EightColumns* part = reinterpret_cast<EightColumns*>(&shared.own[1]);
    if constexpr (FINDS_SCORES) {
      if (WIDE && iter > 0) named_barrier_sync(TAKEN, 2 * WARPGROUP);
      gemm_wait<1>(products);
      store_scores(products, gates, first);
      fence_async_proxy();
    }
    if (!TRANSITIONS && leads_warpgroup()) tma_store_wait<0>();
    sync_warpgroup();

    auto values = load<true>(stage.values[member].slabs[0]);
    if constexpr (!TRANSITIONS) {
      gemm_wait<0>(out);
      if constexpr (!OUTPUTS) {
        write_columns(part, out);
        named_barrier_arrive(HANDED_OVER, 2 * WARPGROUP);
      }
      if (keeps) store(own.state.slabs, entering);
    }
    if constexpr (OUTPUTS) {
      if constexpr (WIDE) {
        named_barrier_sync(HANDED_OVER, 2 * WARPGROUP);
        add_columns(out, part);
      }
      const float* reading = BACKWARDS ? factors.k_out : factors.q_in;
      out.fill([&](int pair) { return out[pair] * at_columns(reading, pair) + values[pair] * skips[pair % 2]; });
      if constexpr (BACKWARDS)
        gemm(out, ADD, values, mn_major(&own.scores));
      else
        gemm(out, ADD, values, k_major(&own.scores));
    }
    if constexpr (ADVANCES) {
      const float* writing = BACKWARDS ? factors.q_in : factors.k_out;
      auto written = fragments<BF16, SUBCHUNK>([&](int pair) { return values[pair] * at_columns(writing, pair); });
      gemm(state, ADD, written, mn_major(BACKWARDS ? stage.q : stage.k, KEYS / 64 * key_slice));
    }
    if constexpr (OUTPUTS) {
      gemm_wait<ADVANCES>(out);
      if (WIDE && iter + 1 < work.iters) named_barrier_arrive(TAKEN, 2 * WARPGROUP);
      store<true>(&own.out, to_fragments<BF16>(out));
    }
    if constexpr (!TRANSITIONS) {
      fence_async_proxy();
      sync_warpgroup();
    }
    if constexpr (ADVANCES) gemm_wait<0>(state);
    shared.barriers.pipeline.consumer_release(iter);
    if (TRANSITIONS || !stores) return;
    if (OUTPUTS && REPLAYS)
      args.out.store_row({work.tile_id, 0, v_slice.head, v_slice.first_value}, own.out, work.length - 1);
    else if (OUTPUTS && args.out.data)
      args.out.store(work.values(token, v_slice), own.out, work.length - token);
    if (leads_warpgroup()) {
      if (keeps)
        bulk_store(args.kept.at(work.tile_id + token / CHUNK, v_slice, key_slice), address_of(&own.state),
                   sizeof(own.state));
      tma_store_commit();
    }
  }

  template <bool FINDS_SCORES, bool OUTPUTS, bool ADVANCES>
  DEVICE void replay_all() const {
    IncomingState<BUFFERED_KEYS> incoming;
    if (BUFFERS_STATES && work.iters > 0) incoming.start(rows, own.incoming);
    for (int iter = 0; iter < work.iters; ++iter) {
      Mainloop tile = replay_of(iter);
      tile.load_skips();
      state = BUFFERS_STATES ? incoming.finish(tile.rows, own.incoming) : tile.rows.first();
      if (BUFFERS_STATES && iter + 1 < work.iters) incoming.start(replay_of(iter + 1).rows, own.incoming);
      tile.take_subchunk<FINDS_SCORES, OUTPUTS, ADVANCES>(warp_uniform(iter));
      if (ADVANCES && tile.stores) tile.rows.store_last(state);
    }
  }

  template <bool FINDS_SCORES, bool OUTPUTS>
  DEVICE void take_all() {
    if constexpr (REPLAYS) {
      const bool is_full = warp_uniform(shared.scheduler.work_tile.last) >= 0;
      return is_full ? replay_all<FINDS_SCORES, OUTPUTS, true>() : replay_all<FINDS_SCORES, OUTPUTS, false>();
    }
    load_skips();
    for (int iter = 0; iter < work.iters; ++iter) take_subchunk<FINDS_SCORES, OUTPUTS>(warp_uniform(iter));
  }

  DEVICE void store_transition() const {
    const i64 index = i64(shared.scheduler.work_tile.number) * args.params.heads * args.params.slices + v_slice.number;
    constexpr int WIDTH = KEY_SLICES * KEYS;
    float* transition = args.params.transitions + index * (VALUES + 1) * WIDTH + KEYS * key_slice;
    store_state_rows(transition, state, WIDTH);
    transition[VALUES * WIDTH + thread_index() % KEYS] = fast_exp2(whole_log_decay);
  }

  DEVICE void run() {
    if (!REPLAYS) state = TRANSITIONS || !stores ? State{} : rows.first();
    if constexpr (TRANSITIONS || !WIDE)
      take_all<!TRANSITIONS, !TRANSITIONS>();
    else
      number ? take_all<true, false>() : take_all<false, true>();
    if (stores && !REPLAYS) TRANSITIONS ? store_transition() : rows.store_last(state);
    if (leads_warpgroup()) tma_store_wait<0>();
  }
};

KERNEL(seqmix_linear_state_pass, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return shared.scheduler.next<Budget::THREADS, BACKWARDS>(args.params, is_first, shared.barriers);
  };
  // No segment needs the transition of the one that ends the state pass.
  if (!next(true) ||
      (TRANSITIONS && (shared.scheduler.work_tile.ends_sequence || shared.scheduler.work_tile.chunks == 0)))
    return;
  if (Budget::is_producer()) {
    Budget::become_producer();
    do {
      if (warp_uniform(warp()) == 0) load_subchunks(args, UniformWorkTile(args, shared.scheduler.work_tile), shared);
    } while (next(false));
  } else {
    Budget::become_consumer();
    do {
      State state;
      Mainloop{args, UniformWorkTile(args, shared.scheduler.work_tile), shared, warpgroup(), state}.run();
    } while (next(false));
  }
}
