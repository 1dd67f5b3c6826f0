// KDA's gradients of q, k and the gates, for all chunks in parallel, from the entering state S, the leaving state's
// gradient D, and E and dV of the two state passes. chunked/triton/gradients.py has the equations, and says why the
// terms of N must come from the products' rounded operands.
#include "channel_gradients_producer.cuh"
#include "channel_products.cuh"

using Budget = RegisterBudget<2, 24>;

struct Consumer {
  const Arguments& args;
  Shared& shared;
  int wg;
  Box (&keys)[2][2] = shared.keys;
  Accumulator<CHUNK> d_q, d_k, d_running;  // transposed. The last is N.
  Scale carried_scale;
  bool has_small_beta;  // only then is K_D_W needed

  // Adds up a warp's channels for each token.
  template <class Terms>
  DEVICE void sum_channels(int which, Into into, Terms terms) {
    float columns[16];
    UNROLL for (int eight = 0; eight < 8; ++eight) {
      const Pair sum = terms(2 * eight) + terms(2 * eight + 1);
      columns[2 * eight] = sum.x;
      columns[2 * eight + 1] = sum.y;
    }
    store_column_sums(shared.warp_sums[which][thread_index() / 32], columns, into == ADD);
  }
  DEVICE float channel_sum(int which, int token) const {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; ++i)
      sum += shared.warp_sums[which][i][token];
    return sum;
  }

  // dP by warpgroup 0, and dL by warpgroup 1.
  DEVICE void store_pairs(const Factors& factors, const Accumulator<CHUNK>& d_pairs) {
    const float own = diagonal(d_pairs) * (wg ? 1 : factors.q_norm[diagonal_row()]);
    if (leads_diagonal_row()) shared.diagonals[wg][diagonal_row()] = own;
    const ByRow norms(wg ? factors.k_norm : factors.q_norm);
    const Depth depth;
    const auto operand = narrowed<CHUNK>(shared.whole_d_pairs[wg], [&](int pair) {
      return depth.at_least(1, pair, d_pairs[pair] * (wg ? -norms[pair] : norms[pair]));
    });
    store(&shared.own[wg][D_PAIRS], operand);
    save_scale(&shared.d_pair_scales[wg], operand.scale);
  }

  // d_q, d_k and `d_w` come in as dO S^T, dV S^T and E D^T. Adds the diagonal of dP too.
  DEVICE void through_states(const Factors& factors, const Decays& decays, bool mild, Accumulator<CHUNK>& d_w) {
    const auto q = load<true, FORMAT>(keys[0][wg]);
    const auto k = load<true, FORMAT>(keys[1][wg]);
    const auto carried = narrowed<CHUNK>(EachRow{}, [&](int pair) {
      const Pair in = decays.in(mild, pair);
      const Pair writing = at_columns(factors.writing, pair);
      const Pair read = d_q[pair] * in * at_columns(factors.q_norm, pair);
      const Pair own = at_columns(shared.diagonals[0], pair);
      const Pair recalled = d_k[pair] * in * at_columns(factors.k_norm, pair);
      const Pair x = d_w[pair] * decays.out(mild, pair);
      d_running.set(pair, read * q[pair] - recalled * k[pair]);
      d_w.set(pair, x + own * q[pair]);
      d_q.set(pair, read + own * writing * k[pair]);
      d_k.set(pair, d_w[pair] * writing - recalled);
      return x * writing * k[pair];
    });
    store(&shared.own[wg][CARRIED], carried);
    carried_scale = carried.scale;
    if (has_small_beta) sum_channels(K_D_W, OVERWRITE, [&](int pair) { return d_w[pair] * k[pair]; });
  }

  // Adds the share of the pairs in dP and dL, whose decay is later(i) earlier(j).
  template <class Later, class Earlier, class Products>
  DEVICE void add_pairs(const Factors& factors, const Box& d_p, const Box& d_l, Later later, Earlier earlier,
                        Products products) {
    const auto add_rows = [&](Accumulator<CHUNK>& d_x, const Accumulator<CHUNK>& by, const Narrowed<FORMAT, CHUNK>& x) {
      UNROLL for (int pair = 0; pair < 16; ++pair) {
        d_x.set(pair, d_x[pair] + by[pair] * later(pair));
        d_running.set(pair, d_running[pair] + by[pair] * x.value(pair));
      }
    };
    const Scale of_p = scale_at(&shared.d_pair_scales[0]);
    const Scale of_l = scale_at(&shared.d_pair_scales[1]);
    Accumulator<CHUNK> by;
    auto w = scaled(keys[1][wg], [&](int pair) { return earlier(pair, 1) * at_columns(factors.writing, pair); });
    products.sum(by, Term{w, k_major(&d_p), of_p});
    auto q = scaled(keys[0][wg], later);
    add_rows(d_q, by, q);
    products.sum(by, Term{w, k_major(&d_l), of_l});
    auto k = scaled(keys[1][wg], later);
    add_rows(d_k, by, k);
    products.sum(by, Term{q, mn_major(&d_p), of_p}, Term{k, mn_major(&d_l), of_l});
    if (has_small_beta) {
      const auto raw_k = load<true, FORMAT>(keys[1][wg]);
      sum_channels(K_D_W, ADD, [&](int pair) { return by[pair] * earlier(pair, -1) * raw_k[pair]; });
    }
    w = scaled(keys[1][wg], [&](int pair) {  // there were no registers to keep them
      const Pair factor = earlier(pair, -1) * at_columns(factors.writing, pair);
      d_k.set(pair, d_k[pair] + by[pair] * factor);
      return factor;
    });
    d_running.fill([&](int pair) { return d_running[pair] - by[pair] * w.value(pair); });
  }

  DEVICE static bool takes_levels(Method method) { return method == BY_LEVELS || (method == BY_BLOCKS && SCALED); }

  // The two usual methods share their code, since the instruction cache could not hold a copy for each.
  DEVICE void through_pairs(const Factors& factors, Decays decays, Method method) {
    Accumulator<CHUNK> decay;
    const auto own = [&](int pair, float = 1) { return decay[pair]; };
    // The sign changes no bit. It keeps the compiler from holding one call's results in registers for the next.
    const auto inverse = [&](int pair, float sign) {
      return Pair{fast_rcp(sign * decay[pair].x), fast_rcp(sign * decay[pair].y)} * sign;
    };
    if (!takes_levels(method)) {
      const Blocks blocks(decays, method == AT_ONCE);
      decay.fill([&](int pair) { return blocks.from_middle<false>(decays, pair); });
      const BlockProducts products(blocks, method == AT_ONCE);
      return add_pairs(factors, shared.own[0][D_PAIRS], shared.own[1][D_PAIRS], own, inverse, products);
    }
    write_columns(shared.running[wg], decays.running);
    NO_UNROLL for (Level level = {0}; level.number < LEVELS; ++level.number) {
      auto d_pairs = load(shared.own[wg][D_PAIRS]);
      UNROLL for (int i = 0; i < 16; ++i)
        d_pairs.x[i] &= pair_mask(level.has(2 * i), level.has(2 * i + 1));
      store(&shared.v_new[wg], d_pairs);
      decays.running = {};
      add_columns(decays.running, shared.running[wg]);
      decay.fill([&](int pair) { return decays.level_factors<false>(level, pair); });
      publish();
      add_pairs(factors, shared.v_new[0], shared.v_new[1], own, own, WholeProducts{});
      sync_block();
    }
  }

  DEVICE void finish_gates(const Chunk chunk, int iter) {
    const GateTile tile(args.common);
    const Narrowed<FORMAT, CHUNK> rounded_carried = {load<false, FORMAT>(shared.own[wg][CARRIED]), carried_scale};
    Accumulator<CHUNK> carried;
    carried.fill([&](int pair) { return rounded_carried.value(pair); });
    float d_whole[2] = {shared.d_whole[64 * wg + own_row(0)], shared.d_whole[64 * wg + own_row(1)]};
    float zeros[2] = {};
    sum_over_time<false, false>(carried, d_whole);
    sum_over_time<true, true>(d_running, zeros);
    auto raw = tile.read(shared.gates[wg]);
    d_running.fill([&](int pair) { return d_running[pair] + carried[pair]; });
    clear_after(chunk.rows, raw);
    clear_after(chunk.rows, d_running);
    with_formula(args.common, &shared.parameters, [&](auto formula) {
      float sums[2][2] = {};
      UNROLL for (int i = 0; i < 32; ++i) {
        const Gate gate = formula(raw.x[i], i);
        const float d_gate = d_running.x[i];
        d_running.x[i] = d_gate * gate.by_raw;
        sums[0][i / 2 % 2] += d_gate * gate.by_rate;
        sums[1][i / 2 % 2] += d_running.x[i];
      }
      if (args.common.gate.formula != GIVEN) {
        sums[0][0] *= 1 / LOG2_E;
        sums[0][1] *= 1 / LOG2_E;
        UNROLL for (int i = 0; i < 2; ++i)
          store_row_sums(args.gate_sums + (2 * i64(chunk.entry) + i) * KEY_SIZE + 64 * wg, sums[i]);
      }
    });
    sync_warpgroup();  // no warp still reads W X
    tile.write(shared.own[wg], d_running);
    if (chunk.rows < CHUNK) {
      sync_warpgroup();
      tile.send(args.d_gates, shared.own[wg], chunk.at, wg, chunk.rows);
    }
    publish(shared.barriers.gates_stored, iter);
  }

  // Removes the part of a gradient that would only change the token's norm.
  DEVICE void stage_gradient(Box& box, const Accumulator<CHUNK>& gradient, const float* along_x) const {
    const auto x = load<true, FORMAT>(box);
    store<true>(
        &box, fragments<FORMAT, CHUNK>([&](int pair) { return gradient[pair] - x[pair] * at_columns(along_x, pair); }));
  }

  DEVICE void finish_keys(const Chunk& chunk, const Factors& factors, int iter) {
    const StatePass& state_pass = args.common.state_pass;
    const auto q = load<true, FORMAT>(keys[0][wg]);
    const auto k = load<true, FORMAT>(keys[1][wg]);
    sum_channels(Q_D_Q, OVERWRITE, [&](int pair) { return d_q[pair] * q[pair]; });
    sum_channels(K_D_K, OVERWRITE, [&](int pair) { return d_k[pair] * k[pair]; });
    sync_block();
    const int token = thread_index() % CHUNK;
    const int task = thread_index() / CHUNK;
    if (task < 2) {
      const float norm = task                    ? factors.k_norm[token]
                         : state_pass.scale == 0 ? 0
                                                 : factors.q_norm[token] * fast_rcp(state_pass.scale);
      shared.along_keys[task][token] = state_pass.normalize ? channel_sum(task, token) * norm * norm : 0;
    } else if (task == 2) {
      const float beta = factors.beta[token];
      args.token_sums[(3 * i64(chunk.entry) + 2) * CHUNK + token] =
          beta > CLEAR_BETA ? shared.diagonals[1][token] * fast_rcp(beta)
                            : channel_sum(K_D_W, token) * factors.k_norm[token];
    }
    sync_block();
    stage_gradient(keys[0][wg], d_q, shared.along_keys[0]);
    stage_gradient(keys[1][wg], d_k, shared.along_keys[1]);
    if (chunk.rows < CHUNK) {
      sync_warpgroup();
      store_key_gradients(args, shared, chunk, wg, chunk.rows);
    }
    publish(shared.barriers.keys_stored, iter);
  }

  DEVICE void take_chunk(int iter) {
    wg = warpgroup();  // found anew for each part, or the addresses that depend on it would be kept, and spill
    const Chunk& chunk = shared.chunks[iter & 1];
    const Factors& factors = shared.factors[iter & 1];
    shared.barriers.values_loaded.wait(iter);
    if (chunk.rows < CHUNK) {
      clear_tail(shared.gradients[0][wg], chunk.rows);
      clear_tail(shared.gradients[1][wg], chunk.rows);
      sync_block();
    }

    const OperandScales* operand_scales = args.common.state_pass.operand_scales + chunk.entry;
    const OperandScales* d_operand_scales = args.d_operand_scales + chunk.entry;
    const Scale of_state = scale_at(&operand_scales->state);
    const Scale of_v_new = scale_at(&operand_scales->v_new);
    const Scale of_d_state = scale_at(&d_operand_scales->state);
    const Scale of_d_values = scale_at(&d_operand_scales->v_new);
    Accumulator<CHUNK> d_pairs, both_states, d_w;
    const auto state = mn_major<2>(&shared.state.boxes[0][wg]);
    const auto d_state = mn_major<2>(&shared.d_state.boxes[0][wg]);
    gemm<VALUE_SIZE>(d_pairs, OVERWRITE, k_major(shared.gradients[wg]), mn_major(shared.v_new),
                     wg ? of_d_values * of_v_new : of_v_new);
    gemm<VALUE_SIZE>(both_states, OVERWRITE, state, d_state, of_state * of_d_state);
    gemm<VALUE_SIZE>(d_q, OVERWRITE, state, k_major(shared.gradients[0]), of_state);
    gemm<VALUE_SIZE>(d_k, OVERWRITE, state, k_major(shared.gradients[1]), of_state * of_d_values);
    gemm<VALUE_SIZE>(d_w, OVERWRITE, d_state, mn_major(shared.v_new), of_d_state * of_v_new);
    gemm_wait<3>(d_pairs, both_states);
    const float d_whole = diagonal(both_states);
    shared.barriers.keys_loaded.wait(iter);
    store_pairs(factors, d_pairs);
    const Decays decays(args.common, &shared.parameters, shared.gates[wg], chunk.rows);
    shared.steepness.vote(decays);
    gemm_wait<0>(d_q, d_k, d_w);
    if (chunk.rows < CHUNK) {
      clear_tail(keys[0][wg], chunk.rows);
      clear_tail(keys[1][wg], chunk.rows);
    }
    publish();
    const Method method = shared.steepness.method();
    if (thread_index() == 0 && !takes_levels(method)) shared.barriers.values_free.arrive(iter);
    const bool mild = method == AT_ONCE;  // in which case the states have their decays to the middle already
    const float whole_decay = mild ? 1 : fast_exp2(lane() % 2 ? decays.total[1] : decays.total[0]);
    if (leads_diagonal_row()) shared.d_whole[64 * wg + diagonal_row()] = d_whole * whole_decay;
    sync_warp();

    has_small_beta = any_lane(!(factors.beta[lane()] > CLEAR_BETA && factors.beta[32 + lane()] > CLEAR_BETA));
    wg = warpgroup();
    through_states(factors, decays, mild, d_w);
    wg = warpgroup();
    through_pairs(factors, decays, method);
    if (thread_index() == 0 && takes_levels(method)) shared.barriers.values_free.arrive(iter);
    if (thread_index() == 0) shared.barriers.v_new_free.arrive(iter);
    wg = warpgroup();
    finish_keys(chunk, factors, iter);
    wg = warpgroup();
    finish_gates(chunk, iter);
  }

  DEVICE void run() {
    for (int iter = 0;; iter = warp_uniform(iter + 1)) {
      shared.barriers.chunk_found.wait(iter);
      if (warp_uniform(shared.chunks[iter & 1].rows) == 0) return;
      take_chunk(iter);
    }
  }
};

KERNEL(seqmix_delta_channel_gradients, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  init_barriers<Budget::THREADS>(shared.barriers);
  if (Budget::is_producer()) {
    Budget::become_producer();
    Producer{args, shared}.run();
  } else {
    Budget::become_consumer();
    Consumer{args, shared, warpgroup()}.run();
  }
}
