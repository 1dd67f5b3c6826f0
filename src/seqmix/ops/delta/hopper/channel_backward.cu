// The state pass of KDA's backward. Per chunk, last to first, with D the gradient of the leaving state, P and T as the
// forward kept them, and decays as in docs/delta-rule.md:
//
//   dV = T^T (P^T dO + W D)        D <- y D + Q^T dO - K^T dV
//
// Each warpgroup decays 64 key channels of q and k, and then takes 64 value channels. D is kept for
// `channel_gradients`.
#include "channel_operands.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

// The warps that take a side task. Issuing a load takes a while, so they are spread, and no warp falls far behind.
enum Role { LOADS_GATES = 1, LOADS_KEYS = 2, LOADS_REST = 7 };

struct Barriers {
  MBarriers<1> gates_loaded, loaded;

  DEVICE void init() {
    gates_loaded.init(1);
    loaded.init(2);
  }
};

struct Shared {
  Box keys[2][2], gates[2][2];  // [q, k][wg], and [wg]
  Box both, squares[2];         // P and T, as they were kept and apart
  Box d_out[2][2];              // [stage][wg]. dV takes its place on the way out.
  Box operands[3][2], d_value_operands[2];
  SavedState d_state;
  Decayed::ChunkScales scales;
  Factors factors[2];
  Steepness steepness;
  Barriers barriers;
  StreamKScheduler scheduler;
  AllRows<2> whole_d_state, whole_d_values;
};

struct Mainloop {
  const Arguments& args;
  const UniformWorkTile work;
  Shared& shared;
  const int wg;  // this warpgroup
  State d_state;
  const Decayed decayed = {shared.operands, shared.scales};

  // ---- Loads, each by the first thread of its `Role`

  DEVICE int chunk_at(int iter) const { return work.chunks - 1 - iter; }
  DEVICE void load_gates(int iter) const {
    if (chunk_at(iter) < 0) return;
    const GateTile tile(args.common);
    tile.fetch(args.gates, shared.gates, work.values(chunk_at(iter)),
               shared.barriers.gates_loaded.expect_tx(iter, tile.bytes()));
  }
  DEVICE void load_keys(int iter) const {
    const int chunk = chunk_at(iter);
    if (chunk < 0) return;
    const u32 mbarrier = shared.barriers.loaded.expect_tx(iter, sizeof(shared.keys));
    args.q.load<2>(shared.keys[0], work.keys(chunk), mbarrier);
    args.k.load<2>(shared.keys[1], work.keys(chunk), mbarrier);
  }
  DEVICE void load_rest(int iter) const {
    const int chunk = chunk_at(iter);
    if (chunk < 0) return;
    const u32 mbarrier = shared.barriers.loaded.expect_tx(iter, 3 * BOX_BYTES + sizeof(Factors));
    args.d_out.load<2>(shared.d_out[iter & 1], work.values(chunk), mbarrier);
    bulk_load(address_of(&shared.both), args.common.state_pass.inverses + work.entry(chunk), BOX_BYTES, mbarrier);
    bulk_load(address_of(&shared.factors[iter & 1]), args.common.state_pass.factors + work.entry(chunk),
              sizeof(Factors), mbarrier);
  }

  // All of a chunk that needs no state. Returns whether its decay is mild.
  DEVICE bool prepare(int iter, int rows) const {
    shared.barriers.gates_loaded.wait(iter);
    const Decays decays(args.common, args.common.parameters + work.head, shared.gates[wg], rows);
    shared.steepness.vote(decays);
    shared.barriers.loaded.wait(iter);
    if (rows < CHUNK) {
      clear_tail(shared.keys[0][wg], rows);
      clear_tail(shared.keys[1][wg], rows);
      clear_tail(shared.d_out[iter & 1][wg], rows);
    }
    sync_block();
    if (leads_warp(LOADS_GATES)) load_gates(iter + 1);
    const bool mild = shared.steepness.method() == AT_ONCE;
    decayed.find_scales<true>(shared.keys, wg);
    decayed.write_all<true, false>(shared.keys, wg, decays, mild);
    split_square(shared.squares[wg], shared.both, wg);
    if (leads_warpgroup()) tma_store_wait<0>();
    publish();
    if (leads_warp(LOADS_KEYS)) load_keys(iter + 1);
    if (leads_warp(LOADS_REST)) load_rest(iter + 1);
    sync_warp();
    return mild;
  }

  DEVICE void take_chunk(int iter) {
    const int chunk = chunk_at(iter), rows = work.rows(chunk);
    const i64 entry = work.entry(chunk);
    Box& values = shared.d_out[iter & 1][wg];
    const Factors& factors = shared.factors[iter & 1];
    const bool mild = prepare(iter, rows);
    if (mild) decayed.apply_decay(d_state, LEAVING);
    auto leaving = narrowed(shared.whole_d_state, d_state);
    if (!mild) decayed.apply_decay(d_state, LEAVING);
    if constexpr (!TRANSITIONS) {
      store(shared.d_state.boxes[wg], leaving);
      fence_async_proxy();
      if (wg == 0) save_scale(&args.d_operand_scales[entry].state, leaving.scale);
    }

    Accumulator<CHUNK> d_values;  // transposed, like the state
    gemm(d_values, OVERWRITE, leaving, k_major(decayed.boxes[K_OUT]), leaving.scale * decayed.scale(K_OUT));
    Fragments<FORMAT, CHUNK> d_out = {};
    if (!work.from_identity) d_out = load<true, FORMAT>(values);
    auto read = narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_out[pair] * at_columns(factors.q_norm, pair); });
    gemm_wait<0>(d_values);
    if constexpr (!TRANSITIONS) {
      sync_warpgroup();
      if (leads_warpgroup())
        bulk_store(args.d_states[entry].boxes[wg], address_of(shared.d_state.boxes[wg]), 2 * BOX_BYTES);
    }
    d_values.fill([&](int pair) { return d_values[pair] * at_columns(factors.writing, pair); });
    gemm(d_values, ADD, d_out, mn_major(&shared.squares[SCORES]),
         scale_at(&args.common.state_pass.operand_scales[entry].scores));
    gemm(d_state, ADD, read, mn_major(decayed.boxes[Q_IN]), read.scale * decayed.scale(Q_IN));
    gemm_wait<0>(d_values, d_state);
    Solve solve;
    solve.start(d_values, k_major(&shared.squares[INVERSE]));
    gemm_wait<0>(d_values);
    solve.result(d_values);
    auto recalled =
        narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_values[pair] * at_columns(factors.k_norm, pair) * -1; });
    gemm(d_state, ADD, recalled, mn_major(decayed.boxes[K_IN]), recalled.scale * decayed.scale(K_IN));

    if constexpr (!TRANSITIONS) {
      store<true>(&values, to_fragments<FORMAT>(d_values));
      if constexpr (SCALED) {
        const auto operand = narrowed(shared.whole_d_values, d_values);
        store<true>(&shared.d_value_operands[wg], operand);
        if (wg == 0) save_scale(&args.d_operand_scales[entry].v_new, operand.scale);
      }
      fence_async_proxy();
      sync_warpgroup();
    }
    gemm_wait<0>(d_state);
    if constexpr (!TRANSITIONS) {
      args.d_v.store(work.values(chunk, wg), values, rows);
      if constexpr (SCALED) args.d_v_operand.store(work.values(chunk, wg), shared.d_value_operands[wg], rows);
      if (leads_warpgroup()) tma_store_commit();
    }
    if (mild) decayed.apply_decay(d_state, ENTERING);
  }

  DEVICE void run() {
    if (thread_index() == 0) {
      load_gates(0);
      load_keys(0);
      load_rest(0);
    }
    d_state = first_state(args.common.state_pass.params, shared.scheduler, wg);
    for (int iter = 0; iter < work.chunks; ++iter) take_chunk(iter);
    store_last_state(args.common.state_pass.params, shared.scheduler, wg, d_state);
    if (leads_warpgroup()) tma_store_wait<0>();
  }
};

KERNEL(seqmix_delta_channel_backward, 2 * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const StatePass& state_pass = args.common.state_pass;
  const auto next = [&](bool is_first) {
    return next_work_tile<2 * WARPGROUP, /*REVERSED=*/true>(state_pass, shared, is_first);
  };
  if (!next(true)) return;
  do {
    Mainloop{args, UniformWorkTile(state_pass.params, shared.scheduler.work_tile), shared, warpgroup()}.run();
  } while (next(false));
}
