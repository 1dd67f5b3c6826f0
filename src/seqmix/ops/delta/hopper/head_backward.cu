// The gated delta rule's backward pass in one kernel, from the states S and inverses T that the forward kept. Per
// chunk, last to first, with D the gradient of the leaving state and decays as in docs/delta-rule.md:
//
//   each warpgroup for its 64 value channels    E = T (V - K S)      dV = T^T (P^T dO + W D)
//                                               D <- y D + Q^T dO - K^T dV
//   one warpgroup each                          dP = lower(dO E^T)   dL = -strict_lower(dV E^T)
//   each for its 64 key channels                dQ = dO S^T + dP W
//                                               dK = -dV S^T + dL W + beta (E D^T + dP^T Q + dL^T K)
//
// The norms' gradients are applied here. Those of beta and the gates leave as sums per token, for `finish_gates`.
// Shared memory has room for two chunks of q and k only, so the rest is prefetched to L2 and loaded as room comes free.
#include "head_gradients.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

// The warps that take a side task. Issuing a load takes a while, so they are spread, and no warp falls far behind.
enum Role {
  LOADS_KEYS = 1,
  LOADS_INVERSE = 3,
  LOADS_VALUES = 5,
  PREFETCHES = 6,
  STORES_TOKEN_SUMS = 6  // and the next
};

struct Barriers {
  MBarriers<2> keys_loaded;
  MBarriers<1> inverse_loaded, values_loaded, d_out_loaded;

  DEVICE void init() {
    keys_loaded.init(1);
    inverse_loaded.init(1);
    values_loaded.init(1);
    d_out_loaded.init(1);
  }
};

struct Shared {
  Box keys[2][2][2];    // [stage][q, k][wg]. dQ and dK take their place on the way out.
  Box gradients[2][2];  // [dO, dV][wg]
  Box values[2];        // V, then E
  SavedState state, d_state;
  Box inverse, scores, d_pairs[2];  // dP and dL
  Factors factors[2];
  Sums sums;
  Barriers barriers;
  StreamKScheduler scheduler;
  AllRows<2> whole_d_state, whole_scores, whole_v_new, whole_d_values;
  AllRows<1> whole_d_pairs[2];
  struct {
    float state, d_state, scores, v_new, d_values, d_pairs[2];
  } operand_scales;
};

struct Mainloop {
  const Arguments& args;
  const UniformWorkTile work;
  Shared& shared;
  int wg;  // this warpgroup
  State d_state;

  // Iterations count from the last chunk.
  DEVICE int chunk_at(int iter) const { return work.chunks - 1 - iter; }

  DEVICE GradientSemaphore semaphore() const { return {args.state_pass.params, shared.scheduler, wg}; }

  // Saves an operand's scale that both warpgroups know.
  DEVICE void keep(float& kept, Scale scale) const {
    if (wg == 0) save_scale(&kept, scale);
  }

  // ---- Loads, each by the first thread of its `Role`

  DEVICE void load_keys(int iter) {
    const int chunk = chunk_at(iter);
    if (chunk < 0) return;
    const u32 mbarrier = shared.barriers.keys_loaded.expect_tx(iter, 4 * BOX_BYTES + sizeof(Factors));
    args.q.load<2>(shared.keys[iter & 1][0], work.keys(chunk), mbarrier);
    args.k.load<2>(shared.keys[iter & 1][1], work.keys(chunk), mbarrier);
    bulk_load(address_of(&shared.factors[iter & 1]), args.state_pass.factors + work.entry(chunk), sizeof(Factors),
              mbarrier);
  }
  DEVICE void prefetch(int iter) {
    const int chunk = chunk_at(iter);
    if (chunk < 0) return;
    bulk_prefetch(args.state_pass.inverses + work.entry(chunk), BOX_BYTES);
    args.d_out.prefetch<2>(work.values(chunk));
    if (TRANSITIONS) return;
    args.v.prefetch<2>(work.values(chunk));
    bulk_prefetch(args.state_pass.states + work.slice_entry(chunk), sizeof(SavedState));
  }
  DEVICE void load_inverse(int iter) {
    if (chunk_at(iter) < 0) return;
    const u32 mbarrier = shared.barriers.inverse_loaded.expect_tx(iter, BOX_BYTES);
    bulk_load(address_of(&shared.inverse), args.state_pass.inverses + work.entry(chunk_at(iter)), BOX_BYTES, mbarrier);
  }
  DEVICE void load_values(int iter) {
    const int chunk = chunk_at(iter);
    if (chunk < 0) return;
    if (!TRANSITIONS) {
      const u32 mbarrier = shared.barriers.values_loaded.expect_tx(iter, sizeof(SavedState) + 2 * BOX_BYTES);
      bulk_load(address_of(&shared.state), args.state_pass.states + work.slice_entry(chunk), sizeof(SavedState),
                mbarrier);
      args.v.load<2>(shared.values, work.values(chunk), mbarrier);
    }
    args.d_out.load<2>(shared.gradients[0], work.values(chunk),
                       shared.barriers.d_out_loaded.expect_tx(iter, 2 * BOX_BYTES));
  }

  // Only a segment's last chunk, the first iteration, can be short.
  DEVICE void clear_tails() {
    const int rows = work.rows(chunk_at(0));
    if (rows == CHUNK) return;
    shared.barriers.keys_loaded.wait(0);
    shared.barriers.d_out_loaded.wait(0);
    clear_tail(shared.keys[0][0][wg], rows);
    clear_tail(shared.keys[0][1][wg], rows);
    clear_tail(shared.gradients[0][wg], rows);
    if (!TRANSITIONS) {
      shared.barriers.values_loaded.wait(0);
      clear_tail(shared.values[wg], rows);
    }
    sync_block();
  }

  // ---- By value channels: E, dV and the next D, all transposed

  DEVICE void state_gradient(int iter) {
    const Box* q = shared.keys[iter & 1][0];
    const Box* k = shared.keys[iter & 1][1];
    const Factors& factors = shared.factors[iter & 1];
    auto leaving = narrowed(shared.whole_d_state, d_state);
    keep(shared.operand_scales.d_state, leaving.scale);
    if (!TRANSITIONS)
      keep(shared.operand_scales.state,
           scale_at(&args.state_pass.operand_scales[work.slice_entry(chunk_at(iter))].state));
    shared.barriers.keys_loaded.wait(iter);
    Accumulator<CHUNK / 2> scores;  // half of the columns
    Accumulator<CHUNK> d_values, v_new;
    gemm<KEY_SIZE, FORMAT>(scores, OVERWRITE, k_major(q), k_major(k, 32 * wg));
    gemm(d_values, OVERWRITE, leaving, k_major(k), leaving.scale);
    gemm_wait<1>(scores);
    const Depth depth;
    const auto weighted = narrowed<CHUNK / 2>(shared.whole_scores, [&](int own) {
      const int pair = 8 * wg + own, row = own_row(own % 2);
      return depth.at_least(32 * wg, own, scores[own] * factors.pair_weight(row, pair) * factors.q_norm[row]);
    });
    store(&shared.scores, weighted, 32 * wg);
    gemm_wait<0>(d_values);
    if constexpr (!TRANSITIONS) store(shared.d_state.boxes[wg], leaving);
    if (leads_warpgroup()) tma_store_wait<0>();
    publish();
    if (leads_warp(LOADS_KEYS)) load_keys(iter + 1);
    if (leads_warp(PREFETCHES)) prefetch(iter + 1);

    if constexpr (!TRANSITIONS) {
      shared.barriers.values_loaded.wait(iter);
      gemm<KEY_SIZE>(v_new, OVERWRITE, k_major(shared.state.boxes[wg]), k_major(k),
                     scale_at(&shared.operand_scales.state));
      sum_decay_gradient();
    }
    const float decay = factors.decay();
    d_state.fill([&](int pair) { return d_state[pair] * decay; });
    d_values.fill([&](int pair) { return d_values[pair] * at_columns(factors.k_out, pair); });
    shared.barriers.d_out_loaded.wait(iter);
    shared.barriers.inverse_loaded.wait(iter);
    Fragments<FORMAT, CHUNK> d_out = {};
    if (!work.from_identity) d_out = load<true, FORMAT>(shared.gradients[0][wg]);
    auto read = narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_out[pair] * at_columns(factors.q_in, pair); });
    gemm(d_values, ADD, d_out, mn_major(&shared.scores), weighted.scale);
    gemm(d_state, ADD, read, mn_major(q), read.scale);

    Solve solve_v_new, solve_values;
    if constexpr (!TRANSITIONS) {
      gemm_wait<2>(v_new);
      const auto v = load<true, FORMAT>(shared.values[wg]);
      v_new.fill([&](int pair) { return v[pair] - v_new[pair] * at_columns(factors.k_in, pair); });
      solve_v_new.start(v_new, k_major(&shared.inverse));
    }
    gemm_wait<TRANSITIONS ? 0 : 1>(d_values, d_state);
    solve_values.start(d_values, mn_major(&shared.inverse));
    if constexpr (!TRANSITIONS) {
      gemm_wait<1>(v_new);
      solve_v_new.result(v_new);
      const auto operand = narrowed(shared.whole_v_new, v_new);
      store<true>(&shared.values[wg], operand);
      keep(shared.operand_scales.v_new, operand.scale);
    }
    gemm_wait<0>(d_values);
    solve_values.result(d_values);
    auto recalled =
        narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_values[pair] * at_columns(factors.k_in, pair) * -1; });
    gemm(d_state, ADD, recalled, mn_major(k), recalled.scale);
    if constexpr (!TRANSITIONS) {
      const auto operand = narrowed(shared.whole_d_values, d_values);
      store<true>(&shared.gradients[1][wg], operand);
      keep(shared.operand_scales.d_values, operand.scale);
      if constexpr (SCALED) store<true>(&leaving_d_values(), to_fragments<FORMAT>(d_values));
    }
    publish();
    gemm_wait<0>(d_state);
    if (leads_warp(LOADS_INVERSE)) load_inverse(iter + 1);
  }

  // The operand dV serves as the result too, unless it has a scale. Then the result borrows the room of dP or dL.
  DEVICE Box& leaving_d_values() const { return SCALED ? shared.d_pairs[wg] : shared.gradients[1][wg]; }

  DEVICE void sum_decay_gradient() {
    float sums[2] = {};
    UNROLL for (int box = 0; box < 2; ++box) {
      const auto state = load<false, FORMAT>(shared.state.boxes[wg][box]);
      UNROLL for (int pair = 0; pair < 16; ++pair)
        add_dot(sums[pair % 2], state[pair], d_state[16 * box + pair]);
    }
    const float sum = warp_sum(sums[0] + sums[1]);
    if (lane() == 0) shared.sums.decay[wg][warp()] = sum * scale_at(&shared.operand_scales.state).rows[0];
  }

  // ---- dP by warpgroup 0 and dL by warpgroup 1, with decay, norms and beta folded in

  DEVICE void finish_pairs(const Factors& factors, Accumulator<CHUNK>& d_pairs, Accumulator<CHUNK>& products) {
    const float* row_norms = wg ? factors.k_norm : factors.q_norm;
    float rows[2] = {}, columns[16] = {};
    const float own_score = diagonal(products) * factors.q_norm[diagonal_row()] * factors.k_norm[diagonal_row()];
    const float own = diagonal(d_pairs) * (wg ? 1 : own_score);
    if (leads_diagonal_row()) shared.sums.own[wg][diagonal_row()] = own;
    sync_warp();
    const Depth depth;
    UNROLL for (int pair = 0; pair < CHUNK / 4; ++pair) {
      const int row = own_row(pair % 2);
      const Pair decay = factors.pair_decay(factors.log_decay[row], pair);
      const Pair beta = at_columns(factors.beta, pair);
      const Pair weighted =
          d_pairs[pair] * decay * at_columns(factors.k_norm, pair) * (wg ? -row_norms[row] : row_norms[row]);
      const Pair by_beta = depth.at_least(1, pair, weighted * products[pair]);
      d_pairs.set(pair, depth.at_least(wg, pair, weighted * beta));
      add_dot(rows[pair % 2], by_beta, beta);
      columns[pair / 2 * 2] += by_beta.x;
      columns[pair / 2 * 2 + 1] += by_beta.y;
    }
    if (SCALED && leads_warpgroup()) {
      tma_store_commit();
      tma_store_wait<0>();  // dV has left
    }
    const auto operand = narrowed(shared.whole_d_pairs[wg], d_pairs);
    store(&shared.d_pairs[wg], operand);
    save_scale(&shared.operand_scales.d_pairs[wg], operand.scale);
    store_row_sums(shared.sums.pair_rows[wg], rows);
    store_column_sums(shared.sums.pair_columns[wg][warp()], columns);
  }

  // ---- By key channels: dQ and dK

  DEVICE void key_gradients(int iter) {
    Box *q = shared.keys[iter & 1][0], *k = shared.keys[iter & 1][1];
    const Factors& factors = shared.factors[iter & 1];
    const int chunk = chunk_at(iter), rows = work.rows(chunk);
    args.d_v.store(work.values(chunk, wg), leaving_d_values(), rows);
    const Scale state = scale_at(&shared.operand_scales.state);
    const Scale v_new = scale_at(&shared.operand_scales.v_new);
    const Scale d_state = scale_at(&shared.operand_scales.d_state);
    const Scale d_values = scale_at(&shared.operand_scales.d_values);

    Accumulator<CHUNK> d_pairs, products, d_q, d_k, d_w;
    gemm<VALUE_SIZE>(d_pairs, OVERWRITE, k_major(shared.gradients[wg]), k_major(shared.values),
                     wg ? d_values * v_new : v_new);
    gemm<KEY_SIZE, FORMAT>(products, OVERWRITE, k_major(shared.keys[iter & 1][wg]), k_major(k));
    gemm<VALUE_SIZE>(d_q, OVERWRITE, k_major(shared.gradients[0]), mn_major<2>(&shared.state.boxes[0][wg]), state);
    semaphore().release(iter);
    gemm_wait<1>(d_pairs, products);
    finish_pairs(factors, d_pairs, products);
    gemm<VALUE_SIZE>(d_k, OVERWRITE, k_major(shared.gradients[1]), mn_major<2>(&shared.state.boxes[0][wg]),
                     d_values * state);
    gemm<VALUE_SIZE>(d_w, OVERWRITE, k_major(shared.values), mn_major<2>(&shared.d_state.boxes[0][wg]),
                     v_new * d_state);

    float reading[2] = {}, writing[2] = {};
    const auto own_q = load<false, FORMAT>(q[wg]);
    gemm_wait<2>(d_q);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      d_q.set(pair, d_q[pair] * factors.q_in[own_row(pair % 2)]);
      add_dot(reading[pair % 2], d_q[pair], own_q[pair]);
    }
    gemm_wait<0>(d_k, d_w);
    publish();
    if (leads_warp(LOADS_VALUES)) load_values(iter + 1);

    const Scale d_pair_scales[2] = {scale_at(&shared.operand_scales.d_pairs[0]),
                                    scale_at(&shared.operand_scales.d_pairs[1])};
    gemm<CHUNK>(d_q, ADD, k_major(&shared.d_pairs[0]), mn_major(&k[wg]), d_pair_scales[0]);
    const auto own_k = load<false, FORMAT>(k[wg]);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      const Pair recalled = d_k[pair] * -factors.k_in[own_row(pair % 2)];
      add_dot(reading[pair % 2], recalled, own_k[pair]);
      add_dot(writing[pair % 2], d_w[pair], own_k[pair]);
      d_k.set(pair, recalled + d_w[pair] * factors.k_out[own_row(pair % 2)]);
    }
    if constexpr (!SCALED) {
      d_k.pin_all();
      wgmma_fence();
    }
    add_term(d_k, mn_major(&shared.d_pairs[0]), q[wg], d_pair_scales[0]);
    add_term(d_k, k_major(&shared.d_pairs[1]), k[wg], d_pair_scales[1]);
    add_term(d_k, mn_major(&shared.d_pairs[1]), k[wg], d_pair_scales[1]);
    if constexpr (!SCALED) wgmma_commit();
    store_row_sums(shared.sums.reading[wg], reading);
    store_row_sums(shared.sums.writing[wg], writing);
    semaphore().acquire(iter);
    gemm_wait<1>(d_q);
    sum_radial(shared.sums.q_radial[wg], d_q, own_q);
    gemm_wait<0>(d_k);
    sum_radial(shared.sums.k_radial[wg], d_k, own_k);
    sync_block();

    stage_gradient(args.state_pass, q[wg], d_q, own_q, shared.sums.q_radial, factors.q_norm, args.state_pass.scale,
                   rows);
    stage_gradient(args.state_pass, k[wg], d_k, own_k, shared.sums.k_radial, factors.k_norm, 1, rows);
    fence_async_proxy();
    sync_warpgroup();
    semaphore().store(args.d_q, work.keys(chunk), q[wg], rows);
    semaphore().store(args.d_k, work.keys(chunk), k[wg], rows);
    if (leads_warpgroup()) tma_store_commit();
    if (warp_uniform(thread_index() / CHUNK) == STORES_TOKEN_SUMS / 2)
      store_token_gradients(shared.sums, factors, args.token_sums[work.slice_entry(chunk)]);
  }

  // Without scales, a sum's terms are one group of products.
  template <class Pairs>
  DEVICE static void add_term(Accumulator<64>& sum, Pairs d_pairs, const Box& x, Scale scale) {
    if constexpr (SCALED)
      gemm<CHUNK>(sum, ADD, d_pairs, mn_major(&x), scale);
    else
      gemm_append<CHUNK>(sum, ADD, d_pairs, mn_major(&x));
  }

  DEVICE void run() {
    if (thread_index() == 0) {
      load_keys(0);
      load_inverse(0);
      load_values(0);
    }
    d_state = first_state(args.state_pass.params, shared.scheduler, wg);
    if (work.chunks > 0) clear_tails();
    for (int iter = 0; iter < work.chunks; ++iter) {
      // Found anew, or the descriptors that depend on it would be kept, and crowd the uniform registers.
      if (!SCALED && !PLAIN) wg = warpgroup();
      state_gradient(iter);
      if constexpr (!TRANSITIONS)
        key_gradients(iter);
      else if (leads_warp(LOADS_VALUES))
        load_values(iter + 1);
    }
    store_last_state(args.state_pass.params, shared.scheduler, wg, d_state);
    if (!TRANSITIONS) semaphore().release(work.chunks);
    if (leads_warpgroup()) tma_store_wait<0>();
  }
};

KERNEL(seqmix_delta_head_backward, 2 * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return next_work_tile<2 * WARPGROUP, /*REVERSED=*/true>(args.state_pass, shared, is_first);
  };
  if (!next(true)) return;
  do {  // in any other form of this loop, the compiler no longer knows what a warp's threads agree on
    Mainloop{args, UniformWorkTile(args.state_pass.params, shared.scheduler.work_tile), shared, warpgroup()}.run();
  } while (next(false));
}
