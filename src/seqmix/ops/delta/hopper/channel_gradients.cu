// KDA's gradients of q, k and the gates, for all chunks in parallel, from the entering state S, the leaving state's
// gradient D, and E and dV of the two state passes. chunked/triton/gradients.py has the equations, and says why the
// terms of N must come from the products' rounded operands.
//
// A block takes every `blocks`-th chunk. The value side is used up early, so the next chunk's loads overlap the rest.
// The keys and gates are needed to the end, so theirs come from L2 and overlap the next chunk's first products.
#include "channel_products.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

struct Chunk {
  Position at;  // in a tensor of value heads
  int rows;
  int entry;  // in scratch memory

  Chunk() = default;
  DEVICE Chunk(const StatePass& state_pass, int entry) : entry(entry) {
    const Segment segment = state_pass.params.chunk(entry / state_pass.params.heads);
    at = {segment.batch, segment.start, entry % state_pass.params.heads, 0};
    rows = segment.length;
  }
  DEVICE Position keys(const StatePass& state_pass) const {
    return {at.batch, at.token, at.head / state_pass.params.group, 0};
  }
};

// dP or dL below the diagonal, with its rows' norms, and W X transposed.
enum Own { D_PAIRS, CARRIED };
// Sums over channels, for each token.
enum ChannelSum { Q_D_Q, K_D_K, K_D_W };

// The warps that take a side task. Issuing a load takes a while, so they are spread, and no warp falls far behind.
enum Role {
  LOADS_STATES = 1,
  LOADS_GATES = 1,
  LOADS_V_NEW = 2,
  PREFETCHES_GATES = 3,
  PREFETCHES_KEYS = 5,
  LOADS_GRADIENTS = 6,
  LOADS_KEYS = 6,
  FINDS_CHUNK = 7
};

struct Shared {
  Box keys[2][2];  // [q, k][wg]. dQ and dK take their place on the way out.
  Box gates[2][2];
  Box gradients[2][2];  // [dO, dV][half of the values]
  Box v_new[2];         // E transposed, and later one level of dP and dL
  SavedState state, d_state;
  Box own[2][2];  // [wg][D_PAIRS, CARRIED]. The gates' gradients take their place on the way out.
  Factors factors[2];
  Chunk chunks[2];               // with no rows when none is left
  float d_whole[KEY_SIZE];       // the gates' gradient through the whole chunk's decay
  float diagonals[2][CHUNK];     // of dP with its row's norm, and of dV E^T
  float warp_sums[3][8][CHUNK];  // for each `ChannelSum`
  float along_keys[2][CHUNK];    // the multiples of q and k in their gradients
  AllRows<1> whole_d_pairs[2];
  float d_pair_scales[2];
  Steepness steepness;
  MBarriers<1> values_loaded, keys_loaded;
};

struct Mainloop {
  const Arguments& args;
  Shared& shared;
  int wg;
  Box (&keys)[2][2] = shared.keys;
  Accumulator<CHUNK> d_q, d_k, d_running;  // transposed. The last is N.
  Scale carried_scale;
  bool has_small_beta;  // only then is K_D_W needed

  // ---- Loads, each by the first thread of its `Role`

  // The first chunk with rows from `entry` on.
  DEVICE void find_chunk(int entry, int iter) const {
    Chunk chunk = {};
    for (; entry < args.entries && (chunk = Chunk(args.common.state_pass, entry)).rows == 0;) entry += args.blocks;
    shared.chunks[iter & 1] = chunk;
  }
  template <class Load>
  DEVICE void by_warp(Role role, int iter, Load load) const {
    if (leads_warp(role) && shared.chunks[iter & 1].rows > 0) load(shared.chunks[iter & 1]);
    sync_warp();
  }
  DEVICE void load_values(int iter) const {
    by_warp(LOADS_STATES, iter, [&](const Chunk& chunk) {
      const u32 mbarrier = shared.values_loaded.expect_tx(iter, 2 * sizeof(SavedState) + sizeof(Factors));
      bulk_load(address_of(&shared.state), args.common.state_pass.states + chunk.entry, sizeof(SavedState), mbarrier);
      bulk_load(address_of(&shared.d_state), args.d_states + chunk.entry, sizeof(SavedState), mbarrier);
      bulk_load(address_of(&shared.factors[iter & 1]), args.common.state_pass.factors + chunk.entry, sizeof(Factors),
                mbarrier);
    });
    by_warp(LOADS_GRADIENTS, iter, [&](const Chunk& chunk) {
      const u32 mbarrier = shared.values_loaded.expect_tx(iter, sizeof(shared.gradients));
      args.d_out.load<2>(shared.gradients[0], chunk.at, mbarrier);
      args.d_v.load<2>(shared.gradients[1], chunk.at, mbarrier);
    });
  }
  DEVICE void load_v_new(int iter) const {
    by_warp(LOADS_V_NEW, iter, [&](const Chunk& chunk) {
      const u32 mbarrier = shared.values_loaded.expect_tx(iter, sizeof(shared.v_new));
      bulk_load(address_of(shared.v_new), args.common.v_new + 2 * i64(chunk.entry), sizeof(shared.v_new), mbarrier);
    });
  }
  DEVICE void prefetch_keys(int iter) const {
    by_warp(PREFETCHES_GATES, iter, [&](const Chunk& chunk) { GateTile(args.common).prefetch(args.gates, chunk.at); });
    by_warp(PREFETCHES_KEYS, iter, [&](const Chunk& chunk) {
      args.q.prefetch<2>(chunk.keys(args.common.state_pass));
      args.k.prefetch<2>(chunk.keys(args.common.state_pass));
    });
  }
  DEVICE void load_keys(int iter) const {
    by_warp(LOADS_GATES, iter, [&](const Chunk& chunk) {
      const GateTile tile(args.common);
      tile.fetch(args.gates, shared.gates, chunk.at, shared.keys_loaded.expect_tx(iter, tile.bytes()));
    });
    by_warp(LOADS_KEYS, iter, [&](const Chunk& chunk) {
      const u32 mbarrier = shared.keys_loaded.expect_tx(iter, sizeof(shared.keys));
      args.q.load<2>(shared.keys[0], chunk.keys(args.common.state_pass), mbarrier);
      args.k.load<2>(shared.keys[1], chunk.keys(args.common.state_pass), mbarrier);
    });
  }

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
    const Depth depth;
    const auto operand = narrowed<CHUNK>(shared.whole_d_pairs[wg], [&](int pair) {
      const int row = own_row(pair % 2);
      return depth.at_least(1, pair, d_pairs[pair] * (wg ? -factors.k_norm[row] : factors.q_norm[row]));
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
    const auto writers = [&] {
      return scaled(keys[1][wg], [&](int pair) { return earlier(pair) * at_columns(factors.writing, pair); });
    };
    const Scale of_p = scale_at(&shared.d_pair_scales[0]);
    const Scale of_l = scale_at(&shared.d_pair_scales[1]);
    Accumulator<CHUNK> by;
    auto w = writers();
    products.sum(by, Term{w, k_major(&d_p), of_p});
    auto q = scaled(keys[0][wg], later);
    add_rows(d_q, by, q);
    products.sum(by, Term{w, k_major(&d_l), of_l});
    auto k = scaled(keys[1][wg], later);
    add_rows(d_k, by, k);
    products.sum(by, Term{q, mn_major(&d_p), of_p}, Term{k, mn_major(&d_l), of_l});
    w = writers();  // there were no registers to keep them
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      d_running.set(pair, d_running[pair] - by[pair] * w.value(pair));
      by.set(pair, by[pair] * earlier(pair));
      d_k.set(pair, d_k[pair] + by[pair] * at_columns(factors.writing, pair));
    }
    if (!has_small_beta) return;
    const auto raw_k = load<true, FORMAT>(keys[1][wg]);
    sum_channels(K_D_W, ADD, [&](int pair) { return by[pair] * raw_k[pair]; });
  }

  // The two usual methods share their code, since the instruction cache could not hold a copy for each.
  DEVICE void through_pairs(const Factors& factors, const Decays& decays, Method method) {
    Accumulator<CHUNK> decay;
    const auto own = [&](int pair) { return decay[pair]; };
    const auto inverse = [&](int pair) { return Pair{fast_rcp(decay[pair].x), fast_rcp(decay[pair].y)}; };
    if (method == AT_ONCE || (method == BY_BLOCKS && !SCALED)) {
      const Blocks blocks(decays, method == AT_ONCE);
      decay.fill([&](int pair) { return blocks.from_middle<false>(decays, pair); });
      const BlockProducts products(blocks, method == AT_ONCE);
      return add_pairs(factors, shared.own[0][D_PAIRS], shared.own[1][D_PAIRS], own, inverse, products);
    }
    NO_UNROLL for (Level level = {0}; level.number < LEVELS; ++level.number) {
      auto d_pairs = load(shared.own[wg][D_PAIRS]);
      UNROLL for (int i = 0; i < 16; ++i)
        d_pairs.x[i] &= pair_mask(level.has(2 * i), level.has(2 * i + 1));
      store(&shared.v_new[wg], d_pairs);
      decay.fill([&](int pair) { return decays.level_factors<false>(level, pair); });
      publish();
      add_pairs(factors, shared.v_new[0], shared.v_new[1], own, own, WholeProducts{});
      sync_block();
    }
  }

  DEVICE void store_gate_gradients(const Chunk chunk, int iter) {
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
    with_formula(args.common, chunk.at.head, [&](auto formula) {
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
    if (leads_warpgroup()) tma_store_wait<0>();
    publish();
    load_keys(iter + 1);
    tile.send(args.d_gates, shared.own[wg], chunk.at, wg, chunk.rows);
    if (leads_warpgroup()) tma_store_commit();
  }

  // Removes the part of a gradient that would only change the token's norm.
  DEVICE void stage_gradient(Box& box, const Accumulator<CHUNK>& gradient, const float* along_x) const {
    const auto x = load<true, FORMAT>(box);
    store<true>(
        &box, fragments<FORMAT, CHUNK>([&](int pair) { return gradient[pair] - x[pair] * at_columns(along_x, pair); }));
  }

  DEVICE void store_key_gradients(const Chunk& chunk, const Factors& factors) {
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
    fence_async_proxy();
    sync_warpgroup();
    const Position at = {chunk.at.batch, chunk.at.token, chunk.at.head, 64 * wg};
    args.d_q.store(at, keys[0][wg], chunk.rows);
    args.d_k.store(at, keys[1][wg], chunk.rows);
    if (leads_warpgroup()) tma_store_commit();
  }

  DEVICE void take_chunk(int iter) {
    wg = warpgroup();  // anew, as in head_backward.cu
    const Chunk& chunk = shared.chunks[iter & 1];
    const Factors& factors = shared.factors[iter & 1];
    shared.values_loaded.wait(iter);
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
    if (leads_warpgroup()) tma_store_wait<0>();
    sync_warpgroup();
    store_pairs(factors, d_pairs);
    shared.keys_loaded.wait(iter);
    const Decays decays(args.common, chunk.at.head, shared.gates[wg], chunk.rows);
    shared.steepness.vote(decays);
    gemm_wait<0>(d_q, d_k, d_w);
    if (chunk.rows < CHUNK) {
      clear_tail(keys[0][wg], chunk.rows);
      clear_tail(keys[1][wg], chunk.rows);
    }
    if (leads_warp(FINDS_CHUNK)) find_chunk(chunk.entry + args.blocks, iter + 1);
    publish();
    load_values(iter + 1);
    const Method method = shared.steepness.method();
    const bool mild = method == AT_ONCE;  // in which case the states have their decays to the middle already
    const float whole_decay = mild ? 1 : fast_exp2(lane() % 2 ? decays.total[1] : decays.total[0]);
    if (leads_diagonal_row()) shared.d_whole[64 * wg + diagonal_row()] = d_whole * whole_decay;
    sync_warp();

    has_small_beta = any_lane(!(factors.beta[lane()] > CLEAR_BETA && factors.beta[32 + lane()] > CLEAR_BETA));
    through_states(factors, decays, mild, d_w);
    through_pairs(factors, decays, method);
    load_v_new(iter + 1);
    prefetch_keys(iter + 1);
    store_key_gradients(chunk, factors);
    store_gate_gradients(chunk, iter);
  }

  DEVICE void run() {
    if (thread_index() == 0) {
      shared.values_loaded.init(3);
      shared.keys_loaded.init(2);
      find_chunk(block_index(), 0);
    }
    publish();
    load_values(0);
    load_v_new(0);
    load_keys(0);
    for (int iter = 0; warp_uniform(shared.chunks[iter & 1].rows) > 0; ++iter) take_chunk(warp_uniform(iter));
    if (leads_warpgroup()) tma_store_wait<0>();
  }
};

KERNEL(seqmix_delta_channel_gradients, 2 * WARPGROUP, Shared, Arguments) {
  Mainloop{args, shared_memory<Shared>(), warpgroup()}.run();
}
