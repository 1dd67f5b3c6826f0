// KDA's forward through one prepared chunk, by each of two warpgroups for its 64 value channels:
//
//   E = T (V - K S)         O = Q S + P E       S' = y S + W^T E
#pragma once
#include "channel_operands.cuh"

// Where a chunk lies in shared memory, for one warpgroup.
struct Stage {
  Decayed decayed;
  const Factors& factors;
  const Box* squares;  // for each `Square`
  const float* score_scale;
  Box& values;  // O takes the place of V on its way out
  // For S and E, if they are kept. They may take the places of the first two uses, and of the squares.
  Box* leaving_state;
  Box& leaving_v_new;
};

// `await_values` runs while the first products do.
template <class Arguments, class Shared, class Await>
DEVICE void advance(const Arguments& args, const UniformWorkTile& work, Shared& shared, const Stage& stage, int wg,
                    int chunk, bool mild, State& state, Await await_values) {
  const StatePass& state_pass = args.common.state_pass;
  const bool keeps = !TRANSITIONS && !REPLAYS && state_pass.states;
  const Decayed decayed = stage.decayed;
  const Factors& factors = stage.factors;
  Box& values = stage.values;
  if (!TRANSITIONS) state_rows(state_pass.params, shared.scheduler, wg).store_snapshots(chunk * CHUNK, state);
  if (mild) decayed.apply_decay(state, ENTERING);
  auto entering = narrowed(shared.whole_state, state);
  if (!mild) decayed.apply_decay(state, ENTERING);

  Accumulator<CHUNK> v_new, out;  // both transposed, like the state
  gemm(v_new, OVERWRITE, entering, k_major(decayed.boxes[K_IN]), entering.scale * decayed.scale(K_IN));
  if constexpr (!TRANSITIONS) gemm(out, OVERWRITE, entering, k_major(decayed.boxes[Q_IN]));
  const Scale of_out = entering.scale * decayed.scale(Q_IN);  // applied later, when more registers are free
  await_values();
  if (!work.from_identity && work.rows(chunk) < CHUNK) {
    clear_tail(values, work.rows(chunk));
    sync_warpgroup();
  }
  if constexpr (TRANSITIONS)
    gemm_wait<0>(v_new);
  else
    gemm_wait<0>(v_new, out);
  if (keeps) {
    sync_block();
    store(stage.leaving_state, entering);
    if (wg == 0) save_scale(&state_pass.operand_scales[work.entry(chunk)].state, entering.scale);
    fence_async_proxy();
    sync_warpgroup();
    if (leads_warpgroup()) {
      bulk_store(state_pass.states[work.entry(chunk)].boxes[wg], address_of(stage.leaving_state), 2 * BOX_BYTES);
      tma_store_commit();
    }
  }

  Fragments<FORMAT, CHUNK> v = {};
  if (!work.from_identity) v = load<true, FORMAT>(values);
  v_new.fill([&](int pair) { return v[pair] - v_new[pair] * at_columns(factors.k_norm, pair); });
  Solve solve;
  solve.start(v_new, k_major(&stage.squares[INVERSE]));
  if constexpr (!TRANSITIONS)
    out.fill([&](int pair) { return out[pair] * of_out.rows[pair % 2] * at_columns(factors.q_norm, pair); });
  gemm_wait<0>(v_new);
  solve.result(v_new);

  Narrowed<FORMAT, CHUNK> read;
  if constexpr (!TRANSITIONS) {
    read = narrowed(shared.whole_v_new, v_new);
    gemm(out, ADD, read, k_major(&stage.squares[SCORES]), read.scale * scale_at(stage.score_scale));
  }
  auto written = narrowed<CHUNK>(EachRow{}, [&](int pair) { return v_new[pair] * at_columns(factors.writing, pair); });
  gemm(state, ADD, written, mn_major(decayed.boxes[K_OUT]), written.scale * decayed.scale(K_OUT));
  if constexpr (!TRANSITIONS) {
    gemm_wait<1>(out);
    store<true>(&values, to_fragments<FORMAT>(out));
    if (keeps) {
      sync_block();
      store(&stage.leaving_v_new, read);
    }
    if (keeps && wg == 0) save_scale(&state_pass.operand_scales[work.entry(chunk)].v_new, read.scale);
    fence_async_proxy();
    sync_warpgroup();
  }
  gemm_wait<0>(state);
  if constexpr (!TRANSITIONS) {
    work.store_output(args.out, chunk, wg, values);
    if (leads_warpgroup()) {
      if (keeps)
        bulk_store(args.common.v_new + 2 * work.entry(chunk) + wg, address_of(&stage.leaving_v_new), BOX_BYTES);
      tma_store_commit();
    }
  }
  if (mild) decayed.apply_decay(state, LEAVING);
}
