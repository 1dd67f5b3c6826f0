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

// The warps that take a side job. Issuing a load takes a while, so they are spread, and no warp falls far behind.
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
  Box keys[2][2][2];    // [stage][q, k][half]. dQ and dK take their place on the way out.
  Box gradients[2][2];  // [dO, dV][half]
  Box values[2];        // V, then E
  SavedState state, d_state;
  Box inverse, scores, d_pairs[2];  // dP and dL
  Factors factors[2];
  Sums sums;
  Barriers barriers;
  Tour tour;
  AllRows<2> whole_d_state, whole_scores, whole_errors, whole_d_values;
  AllRows<1> whole_d_pairs[2];
  struct {
    float state, d_state, scores, errors, d_values, d_pairs[2];
  } units;
};

struct Walker {
  const Arguments& args;
  const Piece piece;
  Shared& shared;
  int half;  // this warpgroup
  State d_state;

  // Steps count from the last chunk.
  DEVICE int chunk_at(int step) const { return piece.chunks - 1 - step; }

  DEVICE Turns turns() const { return {args.walk.course, shared.tour, half}; }

  // For a unit that both warpgroups know.
  DEVICE void keep(float& kept, Unit unit) const {
    if (half == 0) keep_unit(&kept, unit);
  }

  // ---- Loads, each by the first thread of its `Role`

  DEVICE void load_keys(int step) {
    const int chunk = chunk_at(step);
    if (chunk < 0) return;
    const u32 mbarrier = shared.barriers.keys_loaded.expect_tx(step, 4 * BOX_BYTES + sizeof(Factors));
    args.q.load<2>(shared.keys[step & 1][0], piece.keys(chunk), mbarrier);
    args.k.load<2>(shared.keys[step & 1][1], piece.keys(chunk), mbarrier);
    bulk_load(address_of(&shared.factors[step & 1]), args.walk.factors + piece.entry(chunk), sizeof(Factors), mbarrier);
  }
  DEVICE void prefetch(int step) {
    const int chunk = chunk_at(step);
    if (chunk < 0) return;
    bulk_prefetch(args.walk.inverses + piece.entry(chunk), BOX_BYTES);
    args.d_out.prefetch<2>(piece.values(chunk));
    if (MAPS) return;
    args.v.prefetch<2>(piece.values(chunk));
    bulk_prefetch(args.walk.states + piece.slice_entry(chunk), sizeof(SavedState));
  }
  DEVICE void load_inverse(int step) {
    if (chunk_at(step) < 0) return;
    const u32 mbarrier = shared.barriers.inverse_loaded.expect_tx(step, BOX_BYTES);
    bulk_load(address_of(&shared.inverse), args.walk.inverses + piece.entry(chunk_at(step)), BOX_BYTES, mbarrier);
  }
  DEVICE void load_values(int step) {
    const int chunk = chunk_at(step);
    if (chunk < 0) return;
    if (!MAPS) {
      const u32 mbarrier = shared.barriers.values_loaded.expect_tx(step, sizeof(SavedState) + 2 * BOX_BYTES);
      bulk_load(address_of(&shared.state), args.walk.states + piece.slice_entry(chunk), sizeof(SavedState), mbarrier);
      args.v.load<2>(shared.values, piece.values(chunk), mbarrier);
    }
    args.d_out.load<2>(shared.gradients[0], piece.values(chunk),
                       shared.barriers.d_out_loaded.expect_tx(step, 2 * BOX_BYTES));
  }

  // Only a piece's last chunk, the first step, can be short.
  DEVICE void clear_tails() {
    const int rows = piece.rows(chunk_at(0));
    if (rows == CHUNK) return;
    shared.barriers.keys_loaded.wait(0);
    shared.barriers.d_out_loaded.wait(0);
    clear_tail(shared.keys[0][0][half], rows);
    clear_tail(shared.keys[0][1][half], rows);
    clear_tail(shared.gradients[0][half], rows);
    if (!MAPS) {
      shared.barriers.values_loaded.wait(0);
      clear_tail(shared.values[half], rows);
    }
    sync_block();
  }

  // ---- By value channels: E, dV and the next D, all transposed

  DEVICE void step_state(int step) {
    const Box* q = shared.keys[step & 1][0];
    const Box* k = shared.keys[step & 1][1];
    const Factors& factors = shared.factors[step & 1];
    auto leaving = narrowed(shared.whole_d_state, d_state);
    keep(shared.units.d_state, leaving.unit);
    if (!MAPS) keep(shared.units.state, unit_at(&args.walk.units[piece.slice_entry(chunk_at(step))].state));
    shared.barriers.keys_loaded.wait(step);
    Accumulator<CHUNK / 2> scores;  // half of the columns
    Accumulator<CHUNK> d_values, errors;
    gemm<KEY_SIZE, FORMAT>(scores, OVERWRITE, k_major(q), k_major(k, 32 * half));
    gemm(d_values, OVERWRITE, leaving, k_major(k), leaving.unit);
    gemm_wait<1>(scores);
    const Depth depth;
    const auto weighted = narrowed<CHUNK / 2>(shared.whole_scores, [&](int own) {
      const int pair = 8 * half + own, row = own_row(own % 2);
      return depth.at_least(32 * half, own, scores[own] * factors.pair_weight(row, pair) * factors.q_norm[row]);
    });
    store(&shared.scores, weighted, 32 * half);
    gemm_wait<0>(d_values);
    if constexpr (!MAPS) store(shared.d_state.boxes[half], leaving);
    if (leads_warpgroup()) tma_store_wait<0>();
    publish();
    if (leads_warp(LOADS_KEYS)) load_keys(step + 1);
    if (leads_warp(PREFETCHES)) prefetch(step + 1);

    if constexpr (!MAPS) {
      shared.barriers.values_loaded.wait(step);
      gemm<KEY_SIZE>(errors, OVERWRITE, k_major(shared.state.boxes[half]), k_major(k), unit_at(&shared.units.state));
      sum_decay_gradient();
    }
    const float decay = factors.decay();
    d_state.fill([&](int pair) { return d_state[pair] * decay; });
    d_values.fill([&](int pair) { return d_values[pair] * at_columns(factors.k_out, pair); });
    shared.barriers.d_out_loaded.wait(step);
    shared.barriers.inverse_loaded.wait(step);
    Fragments<FORMAT, CHUNK> d_out = {};
    if (!piece.from_identity) d_out = load<true, FORMAT>(shared.gradients[0][half]);
    auto read = narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_out[pair] * at_columns(factors.q_in, pair); });
    gemm(d_values, ADD, d_out, mn_major(&shared.scores), weighted.unit);
    gemm(d_state, ADD, read, mn_major(q), read.unit);

    Solve solve_errors, solve_values;
    if constexpr (!MAPS) {
      gemm_wait<2>(errors);
      const auto v = load<true, FORMAT>(shared.values[half]);
      errors.fill([&](int pair) { return v[pair] - errors[pair] * at_columns(factors.k_in, pair); });
      solve_errors.start(errors, k_major(&shared.inverse));
    }
    gemm_wait<MAPS ? 0 : 1>(d_values, d_state);
    solve_values.start(d_values, mn_major(&shared.inverse));
    if constexpr (!MAPS) {
      gemm_wait<1>(errors);
      solve_errors.result(errors);
      const auto operand = narrowed(shared.whole_errors, errors);
      store<true>(&shared.values[half], operand);
      keep(shared.units.errors, operand.unit);
    }
    gemm_wait<0>(d_values);
    solve_values.result(d_values);
    auto recalled =
        narrowed<CHUNK>(EachRow{}, [&](int pair) { return d_values[pair] * at_columns(factors.k_in, pair) * -1; });
    gemm(d_state, ADD, recalled, mn_major(k), recalled.unit);
    if constexpr (!MAPS) {
      const auto operand = narrowed(shared.whole_d_values, d_values);
      store<true>(&shared.gradients[1][half], operand);
      keep(shared.units.d_values, operand.unit);
      if constexpr (SCALED) store<true>(&leaving_d_values(), to_fragments<FORMAT>(d_values));
    }
    publish();
    gemm_wait<0>(d_state);
    if (leads_warp(LOADS_INVERSE)) load_inverse(step + 1);
  }

  // The operand dV serves as the result too, unless it has a unit. Then the result borrows the room of dP or dL.
  DEVICE Box& leaving_d_values() const { return SCALED ? shared.d_pairs[half] : shared.gradients[1][half]; }

  DEVICE void sum_decay_gradient() {
    float sums[2] = {};
    UNROLL for (int box = 0; box < 2; ++box) {
      const auto state = load<false, FORMAT>(shared.state.boxes[half][box]);
      UNROLL for (int pair = 0; pair < 16; ++pair)
        add_dot(sums[pair % 2], state[pair], d_state[16 * box + pair]);
    }
    const float sum = warp_sum(sums[0] + sums[1]);
    if (lane() == 0) shared.sums.decay[half][warp()] = sum * unit_at(&shared.units.state).rows[0];
  }

  // ---- dP by warpgroup 0 and dL by warpgroup 1, with decay, norms and beta folded in

  DEVICE void finish_pairs(const Factors& factors, Accumulator<CHUNK>& d_pairs, Accumulator<CHUNK>& products) {
    const float* row_norms = half ? factors.k_norm : factors.q_norm;
    float rows[2] = {}, columns[16] = {};
    const float own_score = diagonal(products) * factors.q_norm[diagonal_row()] * factors.k_norm[diagonal_row()];
    const float own = diagonal(d_pairs) * (half ? 1 : own_score);
    if (leads_diagonal_row()) shared.sums.own[half][diagonal_row()] = own;
    sync_warp();
    const Depth depth;
    UNROLL for (int pair = 0; pair < CHUNK / 4; ++pair) {
      const int row = own_row(pair % 2);
      const Pair decay = factors.pair_decay(factors.log_decay[row], pair);
      const Pair beta = at_columns(factors.beta, pair);
      const Pair weighted =
          d_pairs[pair] * decay * at_columns(factors.k_norm, pair) * (half ? -row_norms[row] : row_norms[row]);
      const Pair by_beta = depth.at_least(1, pair, weighted * products[pair]);
      d_pairs.set(pair, depth.at_least(half, pair, weighted * beta));
      add_dot(rows[pair % 2], by_beta, beta);
      columns[pair / 2 * 2] += by_beta.x;
      columns[pair / 2 * 2 + 1] += by_beta.y;
    }
    if (SCALED && leads_warpgroup()) {
      tma_store_commit();
      tma_store_wait<0>();  // dV has left
    }
    const auto operand = narrowed(shared.whole_d_pairs[half], d_pairs);
    store(&shared.d_pairs[half], operand);
    keep_unit(&shared.units.d_pairs[half], operand.unit);
    store_row_sums(shared.sums.pair_rows[half], rows);
    store_column_sums(shared.sums.pair_columns[half][warp()], columns);
  }

  // ---- By key channels: dQ and dK

  DEVICE void step_keys(int step) {
    Box *q = shared.keys[step & 1][0], *k = shared.keys[step & 1][1];
    const Factors& factors = shared.factors[step & 1];
    const int chunk = chunk_at(step), rows = piece.rows(chunk);
    args.d_v.store(piece.values(chunk, half), leaving_d_values(), rows);
    const Unit state = unit_at(&shared.units.state);
    const Unit errors = unit_at(&shared.units.errors);
    const Unit d_state = unit_at(&shared.units.d_state);
    const Unit d_values = unit_at(&shared.units.d_values);

    Accumulator<CHUNK> d_pairs, products, d_q, d_k, d_w;
    gemm<VALUE_SIZE>(d_pairs, OVERWRITE, k_major(shared.gradients[half]), k_major(shared.values),
                     half ? d_values * errors : errors);
    gemm<KEY_SIZE, FORMAT>(products, OVERWRITE, k_major(shared.keys[step & 1][half]), k_major(k));
    gemm<VALUE_SIZE>(d_q, OVERWRITE, k_major(shared.gradients[0]), mn_major<2>(&shared.state.boxes[0][half]), state);
    turns().pass(step);
    gemm_wait<1>(d_pairs, products);
    finish_pairs(factors, d_pairs, products);
    gemm<VALUE_SIZE>(d_k, OVERWRITE, k_major(shared.gradients[1]), mn_major<2>(&shared.state.boxes[0][half]),
                     d_values * state);
    gemm<VALUE_SIZE>(d_w, OVERWRITE, k_major(shared.values), mn_major<2>(&shared.d_state.boxes[0][half]),
                     errors * d_state);

    float reading[2] = {}, writing[2] = {};
    const auto own_q = load<false, FORMAT>(q[half]);
    gemm_wait<2>(d_q);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      d_q.set(pair, d_q[pair] * factors.q_in[own_row(pair % 2)]);
      add_dot(reading[pair % 2], d_q[pair], own_q[pair]);
    }
    gemm_wait<0>(d_k, d_w);
    publish();
    if (leads_warp(LOADS_VALUES)) load_values(step + 1);

    const Unit d_pair_units[2] = {unit_at(&shared.units.d_pairs[0]), unit_at(&shared.units.d_pairs[1])};
    gemm<CHUNK>(d_q, ADD, k_major(&shared.d_pairs[0]), mn_major(&k[half]), d_pair_units[0]);
    const auto own_k = load<false, FORMAT>(k[half]);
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
    add_term(d_k, mn_major(&shared.d_pairs[0]), q[half], d_pair_units[0]);
    add_term(d_k, k_major(&shared.d_pairs[1]), k[half], d_pair_units[1]);
    add_term(d_k, mn_major(&shared.d_pairs[1]), k[half], d_pair_units[1]);
    if constexpr (!SCALED) wgmma_commit();
    store_row_sums(shared.sums.reading[half], reading);
    store_row_sums(shared.sums.writing[half], writing);
    turns().take(step);
    gemm_wait<1>(d_q);
    sum_radial(shared.sums.q_radial[half], d_q, own_q);
    gemm_wait<0>(d_k);
    sum_radial(shared.sums.k_radial[half], d_k, own_k);
    sync_block();

    stage_gradient(args.walk, q[half], d_q, own_q, shared.sums.q_radial, factors.q_norm, args.walk.scale, rows);
    stage_gradient(args.walk, k[half], d_k, own_k, shared.sums.k_radial, factors.k_norm, 1, rows);
    fence_async_proxy();
    sync_warpgroup();
    turns().store(args.d_q, piece.keys(chunk), q[half], rows);
    turns().store(args.d_k, piece.keys(chunk), k[half], rows);
    if (leads_warpgroup()) tma_store_commit();
    if (warp_uniform(thread_index() / CHUNK) == STORES_TOKEN_SUMS / 2)
      store_token_gradients(shared.sums, factors, args.token_sums[piece.slice_entry(chunk)]);
  }

  // Without units, a sum's terms are one group of products.
  template <class Pairs>
  DEVICE static void add_term(Accumulator<64>& sum, Pairs d_pairs, const Box& x, Unit unit) {
    if constexpr (SCALED)
      gemm<CHUNK>(sum, ADD, d_pairs, mn_major(&x), unit);
    else
      gemm_append<CHUNK>(sum, ADD, d_pairs, mn_major(&x));
  }

  DEVICE void run() {
    if (thread_index() == 0) {
      load_keys(0);
      load_inverse(0);
      load_values(0);
    }
    d_state = first_state(args.walk.course, shared.tour, half);
    if (piece.chunks > 0) clear_tails();
    for (int step = 0; step < piece.chunks; ++step) {
      // Found anew, or the descriptors that depend on it would be kept, and crowd the uniform registers.
      if (!SCALED && !PLAIN) half = warpgroup();
      step_state(step);
      if constexpr (!MAPS)
        step_keys(step);
      else if (leads_warp(LOADS_VALUES))
        load_values(step + 1);
    }
    store_last_state(args.walk.course, shared.tour, half, d_state);
    if (!MAPS) turns().pass(piece.chunks);
    if (leads_warpgroup()) tma_store_wait<0>();
  }
};

KERNEL(seqmix_delta_head_backward, 2 * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return next_part<2 * WARPGROUP, /*REVERSED=*/true>(args.walk, shared, is_first);
  };
  if (!next(true)) return;
  do {  // in any other form of this loop, the compiler loses track of what a warp's threads agree on
    Walker{args, Piece(args.walk.course, shared.tour.part), shared, warpgroup()}.run();
  } while (next(false));
}
