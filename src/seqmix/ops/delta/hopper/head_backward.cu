// The gated delta rule's backward pass in one kernel, from the states S and inverses T that the forward kept. Per
// chunk, last to first, with D the gradient of the leaving state and decays as in docs/delta-rule.md:
//
//   each consumer for its 64 value channels     E = T (V - K S)      dV = T^T (P^T dO + W D)
//                                               D <- y D + Q^T dO - K^T dV
//   one consumer each                           dP = lower(dO E^T)   dL = -strict_lower(dV E^T)
//   each for its 64 key channels                dQ = dO S^T + dP W
//                                               dK = -dV S^T + dL W + beta (E D^T + dP^T Q + dL^T K)
//
// The norms' gradients are applied here. Those of beta and the gates leave as sums per token, for `finish_gates`.
//
// A load from shared memory waits behind the GEMMs that were issued before it. So what the arithmetic after a batch of
// GEMMs needs is loaded ahead of that batch.
#include "head_backward_producer.cuh"

using Budget = RegisterBudget<2, 24>;

struct Consumer : Backward {
  int wg;  // this warpgroup
  State d_state;

  DEVICE Consumer(const Arguments& args, Shared& shared) : Backward(args, shared), wg(warpgroup()) {}

  // Saves an operand's scale that both warpgroups know.
  DEVICE void keep(float& kept, Scale scale) const {
    if (wg == 0) save_scale(&kept, scale);
  }

  DEVICE void clear_tails() {
    const int rows = work.rows(chunk_at(0));
    shared.barriers.keys_loaded.wait(0);
    shared.barriers.values_loaded.wait(0);
    clear_tail(shared.keys[0][0][wg], rows);
    clear_tail(shared.keys[0][1][wg], rows);
    clear_tail(shared.gradients[0][wg], rows);
    if (!TRANSITIONS) clear_tail(shared.values[wg], rows);
    sync_block();
  }

  // ---- By value channels: E, dV and the next D, all transposed

  // Stores D and this warpgroup's half of P's columns, and finds `d_values` = K D. Returns the scale of P.
  DEVICE Scale find_scores(int iter, Accumulator<CHUNK>& d_values) {
    const Box *q = shared.keys[iter & 1][0], *k = shared.keys[iter & 1][1];
    const Factors& factors = shared.factors[iter & 1];
    shared.barriers.keys_loaded.wait(iter);
    const ByRow row_decays(factors.log_decay), q_norm(factors.q_norm);
    const auto column_decays = columns_ahead<CHUNK / 2>(factors.log_decay + 32 * wg);
    const auto writing = columns_ahead<CHUNK / 2>(factors.writing + 32 * wg);
    Accumulator<CHUNK / 2> scores;
    auto leaving = narrowed(shared.whole_d_state, d_state);
    keep(shared.operand_scales.d_state, leaving.scale);
    if constexpr (!TRANSITIONS) store(shared.d_state.boxes[wg], leaving);
    gemm<KEY_SIZE, FORMAT>(scores, OVERWRITE, k_major(q), k_major(k, 32 * wg));
    gemm(d_values, OVERWRITE, leaving, k_major(k), leaving.scale);
    const auto weights = ahead<CHUNK / 2>(
        [&](int pair) { return decay_between(row_decays[pair], column_decays[pair]) * writing[pair] * q_norm[pair]; });
    gemm_wait<1>(scores);
    const Depth depth;
    const auto weighted = narrowed<CHUNK / 2>(
        shared.whole_scores, [&](int pair) { return depth.at_least(32 * wg, pair, scores[pair] * weights[pair]); });
    store(&shared.scores, weighted, 32 * wg);
    gemm_wait<0>(d_values);
    return weighted.scale;
  }

  // Starts `v_new` as K S, and returns this thread's share of the sum of D S.
  DEVICE float recall(int iter, Accumulator<CHUNK>& v_new) {
    const Scale scale = scale_at(&args.state_pass.operand_scales[work.slice_entry(chunk_at(iter))].state);
    keep(shared.operand_scales.state, scale);
    auto state = load<false, FORMAT, KEY_SIZE>(shared.state.boxes[wg][0]);
    publish(shared.barriers.squares_ready, iter);
    gemm(v_new, OVERWRITE, state, k_major(shared.keys[iter & 1][1]), scale);
    float sums[4] = {};
    UNROLL for (int pair = 0; pair < State::PAIRS; ++pair)
      add_dot(sums[pair % 4], state[pair], d_state[pair]);
    float sum = (sums[0] + sums[1] + (sums[2] + sums[3])) * scale.rows[0];
    pin(sum);
    return sum;
  }

  // Returns `recall`'s share. The last GEMM into D is left to the caller, whose operand is `recalled`.
  DEVICE float solve(int iter, Narrowed<FORMAT, CHUNK>& recalled) {
    const Factors& factors = shared.factors[iter & 1];
    Accumulator<CHUNK> d_values, v_new;
    const Scale scores = find_scores(iter, d_values);
    shared.barriers.values_loaded.wait(iter);
    const float decay = factors.decay();
    const auto k_out = columns_ahead(factors.k_out), q_in = columns_ahead(factors.q_in);
    Fragments<FORMAT, CHUNK> d_out = {}, v;
    if (!work.from_identity) d_out = load<true, FORMAT>(shared.gradients[0][wg]);
    float by_decay = 0;
    if constexpr (TRANSITIONS)
      publish(shared.barriers.squares_ready, iter);
    else
      by_decay = recall(iter, v_new);
    d_values.fill([&](int pair) { return d_values[pair] * k_out[pair]; });
    if constexpr (!TRANSITIONS) {
      evaluate(d_values);
      gemm_wait<0>(v_new);
      v = load<true, FORMAT>(shared.values[wg]);
    }
    const auto k_in = columns_ahead(factors.k_in);
    d_state.fill([&](int pair) { return d_state[pair] * decay; });
    auto read = narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_out[pair] * q_in[pair]; });
    evaluate(d_state, read);

    shared.barriers.squares_ready.wait(iter);
    gemm(d_values, ADD, d_out, mn_major(&shared.scores), scores);
    gemm(d_state, ADD, read, mn_major(shared.keys[iter & 1][0]), read.scale);
    Solve solve_v_new, solve_values;
    if constexpr (!TRANSITIONS) {
      v_new.fill([&](int pair) { return v[pair] - v_new[pair] * k_in[pair]; });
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
    if constexpr (!TRANSITIONS) {
      const auto operand = narrowed(shared.whole_d_values, d_values);
      store<true>(&shared.gradients[1][wg], operand);
      keep(shared.operand_scales.d_values, operand.scale);
      if constexpr (SCALED) store<true>(&leaving_d_values(), to_fragments<FORMAT>(d_values));
    }
    recalled = narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_values[pair] * k_in[pair] * -1; });
    return by_decay;
  }

  // The operand dV serves as the result too, unless it has a scale. Then the result borrows the room of dP or dL.
  DEVICE Box& leaving_d_values() const { return SCALED ? shared.d_pairs[wg] : shared.gradients[1][wg]; }

  // ---- dP by warpgroup 0 and dL by warpgroup 1, with decay, norms and beta folded in

  // Finishes D, and starts `d_q` as dO S^T. This thread's shares of the row sums of dP P or dL L go to `reading`.
  DEVICE void find_pairs(int iter, Narrowed<FORMAT, CHUNK>& recalled, Accumulator<CHUNK>& d_q, float (&reading)[2]) {
    const Box* k = shared.keys[iter & 1][1];
    const Factors& factors = shared.factors[iter & 1];
    const ByRow row_decays(factors.log_decay), row_norms(wg ? factors.k_norm : factors.q_norm);
    const auto column_decays = columns_ahead(factors.log_decay), writing = columns_ahead(factors.writing);
    publish(shared.barriers.solved, iter);
    Accumulator<CHUNK> products, d_pairs;
    gemm(d_state, ADD, recalled, mn_major(k), recalled.scale);
    gemm<KEY_SIZE, FORMAT>(products, OVERWRITE, k_major(shared.keys[iter & 1][wg]), k_major(k));
    const Depth depth;
    auto weights = ahead<CHUNK>([&](int pair) {
      const Pair decay = decay_between(row_decays[pair], column_decays[pair]);
      return depth.at_least(wg, pair, decay * (wg ? -row_norms[pair] : row_norms[pair]));
    });
    evaluate(weights);
    shared.barriers.solved.wait(iter);
    if (consumers_store_d_values(iter))
      args.d_v.store(work.values(chunk_at(iter), wg), leaving_d_values(), work.rows(chunk_at(iter)));
    const Scale v_new = scale_at(&shared.operand_scales.v_new);
    gemm_wait<1>(d_state);
    gemm<VALUE_SIZE>(d_pairs, OVERWRITE, k_major(shared.gradients[wg]), k_major(shared.values),
                     wg ? scale_at(&shared.operand_scales.d_values) * v_new : v_new);
    gemm<VALUE_SIZE>(d_q, OVERWRITE, k_major(shared.gradients[0]), mn_major<2>(&shared.state.boxes[0][wg]),
                     scale_at(&shared.operand_scales.state));
    gemm_wait<1>(products, d_pairs);
    store_diagonal(shared.sums.own[wg], diagonal_pair(d_pairs) * (wg ? Pair{1, 1} : diagonal_pair(products)));

    float columns[16] = {};
    UNROLL for (int pair = 0; pair < CHUNK / 4; ++pair) {
      const Pair by_row = d_pairs[pair] * weights[pair];
      const Pair product = may_hold_diagonal(pair) ? depth.at_least(1, pair, products[pair]) : products[pair];
      d_pairs.set(pair, by_row * writing[pair]);
      add_dot(reading[pair % 2], d_pairs[pair], product);
      columns[pair / 2 * 2] += by_row.x * product.x;
      columns[pair / 2 * 2 + 1] += by_row.y * product.y;
    }
    if (SCALED && leads_warpgroup()) {
      tma_store_commit();
      tma_store_wait<0>();  // dV has left
    }
    const auto operand = narrowed(shared.whole_d_pairs[wg], d_pairs);
    store(&shared.d_pairs[wg], operand);
    save_scale(&shared.operand_scales.d_pairs[wg], operand.scale);
    store_column_sums(shared.sums.columns[4 * wg + warp()], columns);
  }

  // ---- By key channels: dQ and dK

  DEVICE void key_gradients(int iter, Narrowed<FORMAT, CHUNK>& recalled, float by_decay) {
    Box *q = shared.keys[iter & 1][0], *k = shared.keys[iter & 1][1];
    const Factors& factors = shared.factors[iter & 1];
    float reading[2] = {}, writing[2] = {};
    Accumulator<CHUNK> d_q, d_k, d_w;
    shared.sums.decay[thread_index()] = by_decay;
    find_pairs(iter, recalled, d_q, reading);

    auto own_q = load<false, FORMAT>(q[wg]), own_k = load<false, FORMAT>(k[wg]);
    // With SCALED, the compiler would keep them widened from one use to the next, and spill.
    const auto reload = [](Fragments<FORMAT, 64>& x, const Box& box) {
      if constexpr (SCALED) x = load<false, FORMAT>(box);
    };
    const ByRow q_in(factors.q_in), k_in(factors.k_in), k_out(factors.k_out);
    publish(shared.barriers.pairs_stored, iter);
    gemm<VALUE_SIZE>(d_k, OVERWRITE, k_major(shared.gradients[1]), mn_major<2>(&shared.state.boxes[0][wg]),
                     scale_at(&shared.operand_scales.d_values) * scale_at(&shared.operand_scales.state));
    gemm<VALUE_SIZE>(d_w, OVERWRITE, k_major(shared.values), mn_major<2>(&shared.d_state.boxes[0][wg]),
                     scale_at(&shared.operand_scales.v_new) * scale_at(&shared.operand_scales.d_state));
    gemm_wait<2>(d_q);
    reload(own_q, q[wg]);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      d_q.set(pair, d_q[pair] * q_in[pair]);
      add_dot(reading[pair % 2], d_q[pair], own_q[pair]);
    }
    pin(reading[0]);
    pin(reading[1]);
    evaluate(d_q);
    shared.barriers.pairs_stored.wait(iter);
    const Scale d_scores = scale_at(&shared.operand_scales.d_pairs[0]);
    const Scale d_lower = scale_at(&shared.operand_scales.d_pairs[1]);
    const auto finish_d_q = [&] { gemm<CHUNK>(d_q, ADD, k_major(&shared.d_pairs[0]), mn_major(&k[wg]), d_scores); };
    if constexpr (!SCALED) finish_d_q();  // with scales, it must wait for the registers of `d_w`
    gemm_wait<!SCALED>(d_k, d_w);
    shared.barriers.values_free.arrive_warp(iter);
    reload(own_k, k[wg]);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      const Pair recalled = d_k[pair] * -k_in[pair];
      add_dot(reading[pair % 2], recalled, own_k[pair]);
      add_dot(writing[pair % 2], d_w[pair], own_k[pair]);
      d_k.set(pair, recalled + d_w[pair] * k_out[pair]);
    }
    own_q = load<false, FORMAT>(q[wg]);  // there were no registers to keep it
    d_k.pin_all();
    if constexpr (SCALED)
      finish_d_q();
    else
      wgmma_fence();
    add_term(d_k, mn_major(&shared.d_pairs[0]), q[wg], d_scores);
    add_term(d_k, k_major(&shared.d_pairs[1]), k[wg], d_lower);
    add_term(d_k, mn_major(&shared.d_pairs[1]), k[wg], d_lower);
    if constexpr (!SCALED) wgmma_commit();
    shared.sums.reading.store(wg, reading);
    shared.sums.writing.store(wg, writing);
    gemm_wait<1>(d_q);
    reload(own_k, k[wg]);
    sum_radial(shared.sums.q_radial, wg, d_q, own_q);
    schedule_barrier();
    gemm_wait<0>(d_k);
    sum_radial(shared.sums.k_radial, wg, d_k, own_k);
    store_key_gradients(iter, d_q, d_k, own_q, own_k);
  }

  DEVICE void store_key_gradients(int iter, const Accumulator<CHUNK>& d_q, const Accumulator<CHUNK>& d_k,
                                  const Fragments<FORMAT, 64>& own_q, const Fragments<FORMAT, 64>& own_k) {
    Box *q = shared.keys[iter & 1][0], *k = shared.keys[iter & 1][1];
    const Factors& factors = shared.factors[iter & 1];
    shared.barriers.summed.arrive_warp(iter);
    shared.barriers.summed.wait(iter);
    const StatePass& state_pass = args.state_pass;
    const auto q_result = tangential(state_pass, d_q, own_q, shared.sums.q_radial, factors.q_norm, state_pass.scale);
    const auto k_result = tangential(state_pass, d_k, own_k, shared.sums.k_radial, factors.k_norm, 1);
    store(&q[wg], q_result);
    store(&k[wg], k_result);
    if (is_short(iter)) finish_short_chunk();
    publish(shared.barriers.finished, iter);
  }

  // Without scales, a sum's terms are one group of products.
  template <class Pairs>
  DEVICE static void add_term(Accumulator<64>& sum, Pairs d_pairs, const Box& x, Scale scale) {
    if constexpr (SCALED)
      gemm<CHUNK>(sum, ADD, d_pairs, mn_major(&x), scale);
    else
      gemm_append<CHUNK>(sum, ADD, d_pairs, mn_major(&x));
  }

  DEVICE void finish_short_chunk() {
    const int rows = work.rows(chunk_at(0));
    sync_warpgroup();
    NO_UNROLL for (int i = 0; i < 2; ++i) {
      if (cta_rank() == 0)
        (i ? args.d_k : args.d_q).store(key_gradients_at(0, wg), shared.keys[0][i][wg], rows);
      else
        neutralize_tail(shared.keys[0][i][wg], rows);
    }
  }

  DEVICE void run() {
    d_state = first_state(args.state_pass.params, shared.scheduler, wg);
    if (work.chunks > 0 && is_short(0)) clear_tails();
    for (int iter = 0; iter < work.chunks; ++iter) {
      wg = warpgroup();  // found anew, or the addresses that depend on it would be kept, and spill
      Narrowed<FORMAT, CHUNK> recalled;
      const float by_decay = solve(iter, recalled);
      if constexpr (TRANSITIONS) {
        shared.barriers.solved.arrive_warp(iter);
        gemm(d_state, ADD, recalled, mn_major(shared.keys[iter & 1][1]), recalled.scale);
        gemm_wait<0>(d_state);
        shared.barriers.finished.arrive_warp(iter);
        shared.barriers.solved.wait(iter);  // P is free
      } else {
        key_gradients(iter, recalled, by_decay);
      }
    }
    store_last_state(args.state_pass.params, shared.scheduler, wg, d_state);
  }
};

KERNEL(seqmix_delta_head_backward, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return next_work_tile<Budget::THREADS, /*REVERSED=*/true>(args.state_pass, shared, is_first);
  };
  if (!next(true)) return;
  if (Budget::is_producer()) {
    Budget::become_producer();
    do {
      Producer(args, shared).run();
      sync_warp();
    } while (next(false));
  } else {
    Budget::become_consumer();
    do {
      Consumer(args, shared).run();
    } while (next(false));
  }
}
