// The gated delta rule's forward pass in one kernel. Per chunk, with W = beta K and decays as in docs/delta-rule.md:
//
//   the preparing warpgroup, a chunk ahead      P = lower<Q, W>      T = (I + strict_lower<K, W>)^-1
//   the two state warpgroups                    E = T (V - K S)      O = Q S + P E      S' = y S + W^T E
//
// P and T never leave the chip, unless T and S are kept for the backward. If PREPARED, head_prepare.cu has found them,
// and the preparing warpgroup only loads them.
#include "head_squares.cuh"
#include "incoming_state.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr u32 KEY_STAGES = 3, STAGES = 2;
constexpr int BUFFERED_KEYS = REPLAYS ? 96 : 32;

using Budget = RegisterBudget<2, SCALED ? 104 : 120>;
// The state's warps that take a side task. The preparing warpgroup sets the pace, so it takes none.
enum Role { LOADS_KEYS = 1, KEEPS_INVERSE = 5, PREFETCHES = 6 };

struct Barriers {
  MBarriers<KEY_STAGES> keys_loaded;
  MBarriers<STAGES> values_loaded[2], prepared, consumed;

  DEVICE void init() {
    keys_loaded.init(1);
    for (auto& barriers : values_loaded) barriers.init(1);
    prepared.init(1);
    consumed.init(STATE_WARPS);
  }
};

struct Shared {
  Box q[KEY_STAGES][2], k[KEY_STAGES][2];
  Box v[2][STAGES];  // per state warpgroup. O takes the place of V on its way out.
  Box scores[STAGES], inverse[STAGES], scratch;
  union {
    SavedState state;
    StateBuffer<BUFFERED_KEYS> incoming[2];  // with REPLAYS
  };
  Factors factors[KEY_STAGES];
  Barriers barriers;
  StreamKScheduler scheduler;
  AllRows<1> whole_scores;
  AllRows<2> whole_state[2];
  float score_scales[STAGES];
};

DEVICE void load_keys(const Arguments& args, const UniformWorkTile& work, Shared& shared, int chunk) {
  if (chunk >= work.chunks) return;
  const int stage = chunk % KEY_STAGES;
  constexpr u32 FACTOR_BYTES = PREPARED ? sizeof(Factors) : GATE_BYTES;
  const u32 mbarrier = shared.barriers.keys_loaded.expect_tx(chunk, (TRANSITIONS ? 2 : 4) * BOX_BYTES + FACTOR_BYTES);
  args.k.load<2>(shared.k[stage], work.keys(chunk), mbarrier);
  if (!TRANSITIONS) args.q.load<2>(shared.q[stage], work.queries(chunk), mbarrier);
  bulk_load(address_of(&shared.factors[stage]), args.state_pass.factors + work.entry(chunk), FACTOR_BYTES, mbarrier);
}

DEVICE void load_values(const Arguments& args, const UniformWorkTile& work, Shared& shared, int wg, int chunk) {
  if (chunk >= work.chunks || work.from_identity) return;
  const u32 mbarrier = shared.barriers.values_loaded[wg].expect_tx(chunk, BOX_BYTES);
  args.v.load<1>(&shared.v[wg][chunk % STAGES], work.values(chunk, wg), mbarrier);
}

DEVICE void load_squares(const Arguments& args, const UniformWorkTile& work, Shared& shared, int chunk) {
  const u32 mbarrier = shared.barriers.prepared.expect_tx(chunk, (TRANSITIONS ? 1 : 2) * BOX_BYTES);
  const i64 entry = work.entry(chunk);
  bulk_load(address_of(&shared.inverse[chunk % STAGES]), args.state_pass.inverses + entry, BOX_BYTES, mbarrier);
  if (!TRANSITIONS) bulk_load(address_of(&shared.scores[chunk % STAGES]), args.scores + entry, BOX_BYTES, mbarrier);
}

DEVICE void prepare_chunks(const Arguments& args, const UniformWorkTile& work, Shared& shared) {
  if (leads_warpgroup()) {
    load_keys(args, work, shared, 0);
    load_keys(args, work, shared, 1);
  }
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    Box* q = shared.q[chunk % KEY_STAGES];
    Box* k = shared.k[chunk % KEY_STAGES];
    Factors& factors = shared.factors[chunk % KEY_STAGES];
    if (chunk >= STAGES) shared.barriers.consumed.wait(chunk - STAGES);
    shared.barriers.keys_loaded.wait(chunk);
    clear_key_tails(q, k, work.rows(chunk));
    if constexpr (PREPARED) {
      sync_warpgroup();
      if (leads_warpgroup()) load_squares(args, work, shared, chunk);
      continue;
    }

    Accumulator<CHUNK> qk, kk;
    Norms(args.state_pass, q, k, qk, kk).fill(factors);
    sync_warpgroup();
    if constexpr (!TRANSITIONS) gemm_wait<0>(qk);
    const Scale scale = find_squares(factors, qk, kk, shared.scores[chunk % STAGES], shared.inverse[chunk % STAGES],
                                     shared.scratch, shared.whole_scores);
    save_scale(&shared.score_scales[chunk % STAGES], scale);
    sync_warpgroup();
    if (leads_warpgroup()) shared.barriers.prepared.arrive(chunk);
  }
}

DEVICE void keep_inverse(const Arguments& args, const UniformWorkTile& work, Shared& shared, int chunk) {
  bulk_store(args.state_pass.inverses + work.entry(chunk), address_of(&shared.inverse[chunk % STAGES]), BOX_BYTES);
  keep_factors(args.state_pass.factors[work.entry(chunk)], shared.factors[chunk % KEY_STAGES]);
  tma_store_commit();
}

DEVICE void prefetch(const Arguments& args, const UniformWorkTile& work, int chunk) {
  if (chunk < work.chunks && !work.from_identity) args.v.prefetch<2>(work.values(chunk));
}

// A replay ADVANCES the states only if its chunk is full.
template <bool ADVANCES>
DEVICE void carry_state(const Arguments& args, const UniformWorkTile& work, Shared& shared, int wg) {
  const bool keeps_states = !TRANSITIONS && !REPLAYS && args.state_pass.states;
  if (leads_warpgroup()) load_values(args, work, shared, wg, 0);
  State state;
  IncomingState<BUFFERED_KEYS> incoming;
  const auto replayed = [&](int chunk) { return state_rows(args.state_pass.params, shared.scheduler, wg, chunk); };
  if constexpr (REPLAYS)
    incoming.start(replayed(0), shared.incoming[wg]);
  else
    state = first_state(args.state_pass.params, shared.scheduler, wg);
  for (int chunk = 0; chunk < work.chunks; ++chunk) {
    const Box* q = shared.q[chunk % KEY_STAGES];
    const Box* k = shared.k[chunk % KEY_STAGES];
    const Factors& factors = shared.factors[chunk % KEY_STAGES];
    Box& values = shared.v[wg][chunk % STAGES];
    if (!TRANSITIONS) state_rows(args.state_pass.params, shared.scheduler, wg).store_snapshots(chunk * CHUNK, state);
    if constexpr (REPLAYS) state = incoming.finish(replayed(chunk), shared.incoming[wg]);
    auto entering = narrowed(shared.whole_state[chunk % 2], state);
    if (REPLAYS && chunk + 1 < work.chunks) incoming.start(replayed(chunk + 1), shared.incoming[wg]);
    shared.barriers.keys_loaded.wait(chunk);
    if constexpr (ADVANCES) {
      const float decay = factors.decay();
      state.fill([&](int pair) { return state[pair] * decay; });
      state.pin_all();
    }
    shared.barriers.prepared.wait(chunk);

    Accumulator<CHUNK> v_new, out;  // both transposed, like the state
    gemm(v_new, OVERWRITE, entering, k_major(k), entering.scale);
    if constexpr (!TRANSITIONS) gemm(out, OVERWRITE, entering, k_major(q), entering.scale);
    if (!PREPARED && leads_warp(KEEPS_INVERSE) && keeps_states && work.slice == 0)
      keep_inverse(args, work, shared, chunk);
    if (leads_warp(PREFETCHES)) prefetch(args, work, chunk + 2);
    if (leads_warpgroup()) tma_store_wait<0>();
    if (!work.from_identity) {
      shared.barriers.values_loaded[wg].wait(chunk);
      if (work.rows(chunk) < CHUNK) clear_tail(values, work.rows(chunk));
    }
    sync_warpgroup();  // the last chunk's output and state have left
    if (leads_warpgroup()) load_values(args, work, shared, wg, chunk + 1);
    if (leads_warp(LOADS_KEYS)) {
      if (chunk > 0) shared.barriers.consumed.wait(chunk - 1);
      load_keys(args, work, shared, chunk + 2);
    }
    if constexpr (TRANSITIONS)
      gemm_wait<0>(v_new);
    else
      gemm_wait<0>(v_new, out);
    if (keeps_states) store(shared.state.boxes[wg], entering);
    if (keeps_states && wg == 0)
      save_scale(&args.state_pass.operand_scales[work.slice_entry(chunk)].state, entering.scale);

    Fragments<FORMAT, CHUNK> v = {};
    if (!work.from_identity) v = load<true, FORMAT>(values);
    v_new.fill([&](int pair) { return v[pair] - v_new[pair] * at_columns(factors.k_in, pair); });
    Solve solve;
    solve.start(v_new, k_major(&shared.inverse[chunk % STAGES]));
    if constexpr (!TRANSITIONS) out.fill([&](int pair) { return out[pair] * at_columns(factors.q_in, pair); });
    gemm_wait<0>(v_new);
    solve.result(v_new);

    if constexpr (!TRANSITIONS) {
      auto read = narrowed(EachRow{}, v_new);
      const Scale scale = read.scale * scale_at(&shared.score_scales[chunk % STAGES]);
      gemm(out, ADD, read, k_major(&shared.scores[chunk % STAGES]), scale);
    }
    if constexpr (ADVANCES) {
      auto written =
          narrowed<CHUNK>(EachRow{}, [&](int pair) { return v_new[pair] * at_columns(factors.k_out, pair); });
      gemm(state, ADD, written, mn_major(k), written.scale);
    }
    if constexpr (!TRANSITIONS) {
      gemm_wait<ADVANCES>(out);
      store<true>(&values, to_fragments<FORMAT>(out));
      fence_async_proxy();
      sync_warpgroup();
    }
    if constexpr (ADVANCES) gemm_wait<0>(state);
    if (leads_warp(KEEPS_INVERSE)) tma_store_wait<0>();
    if (lane() == 0) shared.barriers.consumed.arrive(chunk);
    if constexpr (!TRANSITIONS) {
      work.store_output(args.out, chunk, wg, values);
      if (leads_warpgroup()) {
        Box* kept = args.state_pass.states[work.slice_entry(chunk)].boxes[wg];
        if (keeps_states) bulk_store(kept, address_of(shared.state.boxes[wg]), 2 * BOX_BYTES);
        tma_store_commit();
      }
    }
    if constexpr (REPLAYS && ADVANCES) replayed(chunk).store_last(state);
  }
  if (!REPLAYS) store_last_state(args.state_pass.params, shared.scheduler, wg, state);
}

KERNEL(seqmix_delta_head_forward, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return next_work_tile<Budget::THREADS, /*REVERSED=*/false>(args.state_pass, shared, is_first);
  };
  if (!next(true)) return;
  if (Budget::is_producer()) {
    Budget::become_producer();
    do {
      prepare_chunks(args, UniformWorkTile(args.state_pass.params, shared.scheduler.work_tile), shared);
    } while (next(false));
  } else {
    Budget::become_consumer();
    do {
      const UniformWorkTile work(args.state_pass.params, shared.scheduler.work_tile);
      if (!REPLAYS || warp_uniform(shared.scheduler.work_tile.last) >= 0)
        carry_state<true>(args, work, shared, warpgroup());
      else
        carry_state<!REPLAYS>(args, work, shared, warpgroup());
      if (leads_warpgroup()) tma_store_wait<0>();
    } while (next(false));
  }
}
