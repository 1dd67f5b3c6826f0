// The gated delta rule's forward pass in one kernel. Per chunk, with W = beta K and decays as in docs/delta-rule.md:
//
//   the preparing warpgroup, a chunk ahead      P = lower<Q, W>      T = (I + strict_lower<K, W>)^-1
//   the two state warpgroups                    E = T (V - K S)      O = Q S + P E      S' = y S + W^T E
//
// A fourth warpgroup is the producer. P and T never leave the chip, unless T and S are kept for the backward. If
// PREPARED, head_prepare.cu has found them, and the preparing warpgroup only loads them.
#include "head_forward_producer.cuh"
#include "head_squares.cuh"

// For each thread of a warpgroup. With two state warpgroups, these are all that an SM has.
constexpr int STATE_REGISTERS = 192, PREPARING_REGISTERS = 104, PRODUCER_REGISTERS = 24;
enum Warpgroup { PREPARING = 2, PRODUCER, WARPGROUPS };

struct Preparer : Forward {
  using Forward::Forward;

  DEVICE void load_squares(int chunk) {
    const u32 mbarrier = shared.barriers.prepared.expect_tx(chunk, (TRANSITIONS ? 1 : 2) * BOX_BYTES);
    const i64 entry = work.entry(chunk);
    bulk_load(address_of(&shared.inverse[chunk % STAGES]), args.state_pass.inverses + entry, BOX_BYTES, mbarrier);
    if (!TRANSITIONS) bulk_load(address_of(&shared.scores[chunk % STAGES]), args.scores + entry, BOX_BYTES, mbarrier);
  }

  DEVICE void await_room(int chunk) {
    if (chunk >= STAGES) shared.barriers.consumed.wait(chunk - STAGES);
  }

  DEVICE void run() {
    for (int chunk = 0; chunk < work.chunks; ++chunk) {
      Box* q = shared.q[chunk % KEY_STAGES];
      Box* k = shared.k[chunk % KEY_STAGES];
      Factors& factors = shared.factors[chunk % KEY_STAGES];
      shared.barriers.keys_loaded.wait(chunk);
      clear_key_tails(q, k, work.rows(chunk));
      if constexpr (PREPARED) {
        await_room(chunk);
        sync_warpgroup();
        if (leads_warpgroup()) load_squares(chunk);
        continue;
      }

      Accumulator<CHUNK> qk, kk;
      gemm<KEY_SIZE, FORMAT>(kk, OVERWRITE, k_major(k), k_major(k));
      if constexpr (!TRANSITIONS) gemm<KEY_SIZE, FORMAT>(qk, OVERWRITE, k_major(q), k_major(k));
      // Only now, so that these GEMMs run ahead of the state's, which wait for this.
      if (chunk > 0) shared.barriers.prepared.arrive_warp(chunk - 1);
      gemm_wait<!TRANSITIONS>(kk);
      const float square = diagonal(kk);
      factors.fill_key(diagonal_row(), args.state_pass.normalize ? inverse_norm(square) : 1);
      await_room(chunk);
      if constexpr (!TRANSITIONS) shared.barriers.queries_measured.wait(chunk);
      sync_warpgroup();
      if constexpr (!TRANSITIONS) gemm_wait<0>(qk);
      const Scale scale = find_squares(factors, qk, kk, shared.scores[chunk % STAGES], shared.inverse[chunk % STAGES],
                                       shared.scratch, shared.whole_scores);
      save_scale(&shared.score_scales[chunk % STAGES], scale);
    }
    if (!PREPARED && work.chunks > 0) shared.barriers.prepared.arrive_warp(work.chunks - 1);
  }
};

struct Consumer : Forward {
  using Forward::Forward;

  // A replay ADVANCES the states only if its chunk is full.
  template <bool ADVANCES>
  DEVICE void run(int wg) {
    const SchedulerParams& params = args.state_pass.params;
    State state;
    IncomingState<BUFFERED_KEYS> incoming;
    const auto replayed = [&](int chunk) { return state_rows(params, shared.scheduler, wg, chunk); };
    if constexpr (REPLAYS)
      incoming.start(replayed(0), shared.incoming[wg]);
    else
      state = first_state(params, shared.scheduler, wg);
    for (int chunk = 0; chunk < work.chunks; ++chunk) {
      const Box* q = shared.q[chunk % KEY_STAGES];
      const Box* k = shared.k[chunk % KEY_STAGES];
      const Factors& factors = shared.factors[chunk % KEY_STAGES];
      Box& values = shared.v[chunk % STAGES][wg];
      if (!TRANSITIONS) state_rows(params, shared.scheduler, wg).store_snapshots(chunk * CHUNK, state);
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
      if (!work.from_identity) {
        shared.barriers.values_loaded.wait(chunk);
        if (work.rows(chunk) < CHUNK) {
          clear_tail(values, work.rows(chunk));
          sync_warpgroup();
        }
      }
      if (keeps_states() && chunk > 0) shared.barriers.state_left.wait(chunk - 1);
      if constexpr (TRANSITIONS)
        gemm_wait<0>(v_new);
      else
        gemm_wait<0>(v_new, out);
      if (keeps_states()) store(shared.state.boxes[wg], entering);
      if (keeps_states() && wg == 0)
        save_scale(&args.state_pass.operand_scales[work.slice_entry(chunk)].state, entering.scale);

      Fragments<FORMAT, CHUNK> v = {};
      if (!work.from_identity) v = load<true, FORMAT>(values);
      v_new.fill([&](int pair) { return v[pair] - v_new[pair] * at_columns(factors.k_in, pair); });
      const auto q_in = columns_ahead(factors.q_in);
      Solve solve;
      solve.start(v_new, k_major(&shared.inverse[chunk % STAGES]));
      const auto k_out = columns_ahead(factors.k_out);
      if constexpr (!TRANSITIONS) {
        out.fill([&](int pair) { return out[pair] * q_in[pair]; });
        evaluate(out);
      }
      gemm_wait<0>(v_new);
      solve.result(v_new);

      if constexpr (!TRANSITIONS) {
        auto read = narrowed(EachRow{}, v_new);
        const Scale scale = read.scale * scale_at(&shared.score_scales[chunk % STAGES]);
        gemm(out, ADD, read, k_major(&shared.scores[chunk % STAGES]), scale);
      }
      if constexpr (ADVANCES) {
        auto written = narrowed<CHUNK>(EachRow{}, [&](int pair) { return v_new[pair] * k_out[pair]; });
        gemm(state, ADD, written, mn_major(k), written.scale);
      }
      if constexpr (!TRANSITIONS) {
        gemm_wait<ADVANCES>(out);
        store<true>(&values, to_fragments<FORMAT>(out));
        fence_async_proxy();
      }
      if (!TRANSITIONS && consumers_store_output(chunk)) {
        sync_warpgroup();
        work.store_output(args.out, chunk, wg, values);
      }
      if constexpr (ADVANCES) gemm_wait<0>(state);  // ahead of that branch, this crashes NVRTC 12.8
      shared.barriers.consumed.arrive_warp(chunk);
      if constexpr (REPLAYS && ADVANCES) replayed(chunk).store_last(state);
    }
    if (!REPLAYS) store_last_state(params, shared.scheduler, wg, state);
  }
};

KERNEL(seqmix_delta_head_forward, WARPGROUPS* WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return next_work_tile<WARPGROUPS * WARPGROUP, /*REVERSED=*/false>(args.state_pass, shared, is_first);
  };
  if (!next(true)) return;
  if (warpgroup() == PRODUCER) {
    setmaxnreg_dec<PRODUCER_REGISTERS>();
    do {
      Producer(args, shared).run();
    } while (next(false));
  } else if (warpgroup() == PREPARING) {
    setmaxnreg_dec<PREPARING_REGISTERS>();
    do {
      Preparer(args, shared).run();
    } while (next(false));
  } else {
    setmaxnreg_inc<STATE_REGISTERS>();
    do {
      Consumer consumer(args, shared);
      if (!REPLAYS || warp_uniform(shared.scheduler.work_tile.last) >= 0)
        consumer.run<true>(warpgroup());
      else
        consumer.run<!REPLAYS>(warpgroup());
    } while (next(false));
  }
}
