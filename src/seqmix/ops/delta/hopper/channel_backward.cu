// The part of KDA's backward pass that walks through time. Per chunk, last to first, with D the gradient of the leaving
// state, P and T as the forward kept them, and decays as in docs/delta-rule.md:
//
//   dV = T^T (P^T dO + W D)        D <- y D + Q^T dO - K^T dV
//
// Each warpgroup decays 64 key channels of q and k, and then takes 64 value channels. D is kept for
// `channel_gradients`.
#include "channel_walk.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

// The warps that take a side job. Issuing a load takes a while, so they are spread, and no warp falls far behind.
enum Role { LOADS_GATES = 1, LOADS_KEYS = 2, LOADS_REST = 7 };

struct Barriers {
  MBarriers<1> gates_loaded, loaded;

  DEVICE void init() {
    gates_loaded.init(1);
    loaded.init(2);
  }
};

struct Shared {
  Box keys[2][2], gates[2][2];  // [q, k][half], and [half]
  Box both, squares[2];         // P and T, as they were kept and apart
  Box d_out[2][2];              // [stage][half]. dV takes its place on the way out.
  Box operands[3][2], d_value_operands[2];
  SavedState d_state;
  Decayed::Scales scales;
  Factors factors[2];
  Steepness steepness;
  Barriers barriers;
  Tour tour;
  AllRows<2> whole_d_state, whole_d_values;
};

struct Walker {
  const Arguments& args;
  const Piece piece;
  Shared& shared;
  const int half;  // this warpgroup
  State d_state;
  const Decayed decayed = {shared.operands, shared.scales};

  // ---- Loads, each by the first thread of its `Role`

  DEVICE int chunk_at(int step) const { return piece.chunks - 1 - step; }
  DEVICE void load_gates(int step) const {
    if (chunk_at(step) < 0) return;
    const GateTile tile(args.common);
    tile.fetch(args.gates, shared.gates, piece.values(chunk_at(step)),
               shared.barriers.gates_loaded.expect_tx(step, tile.bytes()));
  }
  DEVICE void load_keys(int step) const {
    const int chunk = chunk_at(step);
    if (chunk < 0) return;
    const u32 mbarrier = shared.barriers.loaded.expect_tx(step, sizeof(shared.keys));
    args.q.load<2>(shared.keys[0], piece.keys(chunk), mbarrier);
    args.k.load<2>(shared.keys[1], piece.keys(chunk), mbarrier);
  }
  DEVICE void load_rest(int step) const {
    const int chunk = chunk_at(step);
    if (chunk < 0) return;
    const u32 mbarrier = shared.barriers.loaded.expect_tx(step, 3 * BOX_BYTES + sizeof(Factors));
    args.d_out.load<2>(shared.d_out[step & 1], piece.values(chunk), mbarrier);
    bulk_load(address_of(&shared.both), args.common.walk.inverses + piece.entry(chunk), BOX_BYTES, mbarrier);
    bulk_load(address_of(&shared.factors[step & 1]), args.common.walk.factors + piece.entry(chunk), sizeof(Factors),
              mbarrier);
  }

  // All of a chunk that needs no state. Returns whether its decay is mild.
  DEVICE bool prepare(int step, int rows) const {
    shared.barriers.gates_loaded.wait(step);
    const Decays decays(args.common, piece.head, shared.gates[half], rows);
    shared.steepness.vote(decays);
    shared.barriers.loaded.wait(step);
    if (rows < CHUNK) {
      clear_tail(shared.keys[0][half], rows);
      clear_tail(shared.keys[1][half], rows);
      clear_tail(shared.d_out[step & 1][half], rows);
    }
    sync_block();
    if (leads_warp(LOADS_GATES)) load_gates(step + 1);
    const bool mild = shared.steepness.method() == AT_ONCE;
    decayed.find_units<true>(shared.keys, half);
    decayed.write_all<true>(shared.keys, half, decays, mild);
    split_square(shared.squares[half], shared.both, half);
    if (leads_warpgroup()) tma_store_wait<0>();
    publish();
    if (leads_warp(LOADS_KEYS)) load_keys(step + 1);
    if (leads_warp(LOADS_REST)) load_rest(step + 1);
    sync_warp();
    return mild;
  }

  DEVICE void take_chunk(int step) {
    const int chunk = chunk_at(step), rows = piece.rows(chunk);
    const i64 entry = piece.entry(chunk);
    Box& values = shared.d_out[step & 1][half];
    const Factors& factors = shared.factors[step & 1];
    const bool mild = prepare(step, rows);
    if (mild) decayed.apply_decay(d_state);
    auto leaving = narrowed(shared.whole_d_state, d_state);
    if (!mild) decayed.apply_decay(d_state);
    if constexpr (!MAPS) {
      store(shared.d_state.boxes[half], leaving);
      fence_async_proxy();
      if (half == 0) keep_unit(&args.d_units[entry].state, leaving.unit);
    }

    Accumulator<CHUNK> d_values;  // transposed, like the state
    gemm(d_values, OVERWRITE, leaving, k_major(decayed.boxes[K_OUT]), leaving.unit * decayed.unit(K_OUT));
    Fragments<FORMAT, CHUNK> d_out = {};
    if (!piece.from_identity) d_out = load<true, FORMAT>(values);
    auto read = narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_out[pair] * at_columns(factors.q_norm, pair); });
    gemm_wait<0>(d_values);
    if constexpr (!MAPS) {
      sync_warpgroup();
      if (leads_warpgroup())
        bulk_store(args.d_states[entry].boxes[half], address_of(shared.d_state.boxes[half]), 2 * BOX_BYTES);
    }
    d_values.fill([&](int pair) { return d_values[pair] * at_columns(factors.writing, pair); });
    gemm(d_values, ADD, d_out, mn_major(&shared.squares[SCORES]), unit_at(&args.common.walk.units[entry].scores));
    gemm(d_state, ADD, read, mn_major(decayed.boxes[Q_IN]), read.unit * decayed.unit(Q_IN));
    gemm_wait<0>(d_values, d_state);
    Solve solve;
    solve.start(d_values, k_major(&shared.squares[INVERSE]));
    gemm_wait<0>(d_values);
    solve.result(d_values);
    auto recalled =
        narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_values[pair] * at_columns(factors.k_norm, pair) * -1; });
    gemm(d_state, ADD, recalled, mn_major(decayed.boxes[K_IN]), recalled.unit * decayed.unit(K_IN));

    if constexpr (!MAPS) {
      store<true>(&values, to_fragments<FORMAT>(d_values));
      if constexpr (SCALED) {
        const auto operand = narrowed(shared.whole_d_values, d_values);
        store<true>(&shared.d_value_operands[half], operand);
        if (half == 0) keep_unit(&args.d_units[entry].errors, operand.unit);
      }
      fence_async_proxy();
      sync_warpgroup();
    }
    gemm_wait<0>(d_state);
    if constexpr (!MAPS) {
      args.d_v.store(piece.values(chunk, half), values, rows);
      if constexpr (SCALED) args.d_v_operand.store(piece.values(chunk, half), shared.d_value_operands[half], rows);
      if (leads_warpgroup()) tma_store_commit();
    }
    if (mild) decayed.apply_decay(d_state);
  }

  DEVICE void run() {
    if (thread_index() == 0) {
      load_gates(0);
      load_keys(0);
      load_rest(0);
    }
    d_state = first_state(args.common.walk.course, shared.tour, half);
    for (int step = 0; step < piece.chunks; ++step) take_chunk(step);
    store_last_state(args.common.walk.course, shared.tour, half, d_state);
    if (leads_warpgroup()) tma_store_wait<0>();
  }
};

KERNEL(seqmix_delta_channel_backward, 2 * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const Walk& walk = args.common.walk;
  const auto next = [&](bool is_first) { return next_part<2 * WARPGROUP, /*REVERSED=*/true>(walk, shared, is_first); };
  if (!next(true)) return;
  do {
    Walker{args, Piece(walk.course, shared.tour.part), shared, warpgroup()}.run();
  } while (next(false));
}
