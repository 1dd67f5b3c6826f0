// The part of KDA's forward that needs no state, as a pipeline of three warpgroups. With W = beta K, and <X, Y> and the
// decays as in docs/delta-rule.md:
//
//   the first two (`Preparer`)    the decayed q and k     P = lower<Q, W>     L = strict_lower<K, W>
//   the third (`Inverter`)        the norms               T = (I + L)^-1
#pragma once
#include "channel_pairs.cuh"
#include "inverse.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr u32 STAGES = 2, FACTOR_STAGES = 3;

using Budget = RegisterBudget<2, PREPARES ? 120 : 104>;

struct Barriers {
  MBarriers<1> keys_loaded, gates_loaded, values_loaded[2], gates_read, paired;
  MBarriers<1> measured;  // a chunk's norms are ready, and so is the inverse of the one before

  DEVICE void init() {
    keys_loaded.init(1);
    gates_loaded.init(1);
    for (auto& barriers : values_loaded) barriers.init(1);
    gates_read.init(1);
    paired.init(STATE_WARPS);
    measured.init(1);
  }
};

struct Shared {
  Box keys[2][2], gates[2][2];  // [q, k][wg], and [wg]
  Box operands[STAGES][3][2];   // S takes the place of the first two uses on its way out,
  Box values[2];                // O that of V,
  Box squares[STAGES][2];       // and E that of P and T
  Box scratch;                  // -L, and then P and T on their way out
  Decayed::ChunkScales scales[STAGES];
  Factors factors[FACTOR_STAGES];
  float own_scores[CHUNK];  // q . k of each token, which has no decay
  Steepness steepness;
  BlockSteps block_steps;
  Barriers barriers;
  StreamKScheduler scheduler;
  AllRows<1> whole_scores;
  AllRows<2> whole_state, whole_v_new;
  float score_scales[STAGES];
};

struct Inverter {
  const Arguments& args;
  const UniformWorkTile work;
  Shared& shared;

  DEVICE void load_keys(int chunk) const {
    if (chunk >= work.chunks) return;
    const u32 mbarrier = shared.barriers.keys_loaded.expect_tx(chunk, (TRANSITIONS ? 2 : 4) * BOX_BYTES + GATE_BYTES);
    args.k.load<2>(shared.keys[1], work.keys(chunk), mbarrier);
    if (!TRANSITIONS) args.q.load<2>(shared.keys[0], work.queries(chunk), mbarrier);
    bulk_load(address_of(&shared.factors[chunk % FACTOR_STAGES]), args.common.state_pass.factors + work.entry(chunk),
              GATE_BYTES, mbarrier);
  }

  // Each buffer has room for one chunk, and is free only for a part of a step. So the loads that follow find theirs in
  // L2.
  DEVICE void prefetch(int chunk) const {
    if (!PREPARES && chunk > 0 && !work.from_identity) args.v.prefetch<2>(work.values(chunk - 1));
    if (++chunk == work.chunks) return;
    args.k.prefetch<2>(work.keys(chunk));
    if (!TRANSITIONS) args.q.prefetch<2>(work.keys(chunk));
  }
  DEVICE void load_gates(int chunk) const {
    if (chunk >= work.chunks) return;
    const GateTile tile(args.common);
    tile.fetch(args.gates, shared.gates, work.values(chunk),
               shared.barriers.gates_loaded.expect_tx(chunk, tile.bytes()));
  }

  DEVICE void measure(int chunk) const {
    Box *q = shared.keys[0], *k = shared.keys[1];
    shared.barriers.keys_loaded.wait(chunk);
    clear_key_tails(q, k, work.rows(chunk));
    Accumulator<CHUNK> with_q, with_k;
    Norms(args.common.state_pass, q, k, with_q, with_k).fill(shared.factors[chunk % FACTOR_STAGES]);
    if constexpr (!TRANSITIONS) {
      gemm_wait<0>(with_q);
      const float own_score = diagonal(with_q);
      if (leads_diagonal_row()) shared.own_scores[diagonal_row()] = own_score;
    }
    if (leads_warpgroup()) tma_store_wait<0>();
    sync_warpgroup();
    if (leads_warpgroup()) shared.barriers.measured.arrive(chunk);
  }

  DEVICE void keep(int chunk) const {
    const StatePass& state_pass = args.common.state_pass;
    join_squares(shared.scratch, shared.squares[chunk % STAGES][SCORES], shared.squares[chunk % STAGES][INVERSE]);
    fence_async_proxy();
    sync_warpgroup();
    if (!leads_warpgroup()) return;
    bulk_store(state_pass.inverses + work.entry(chunk), address_of(&shared.scratch), BOX_BYTES);
    keep_factors(state_pass.factors[work.entry(chunk)], shared.factors[chunk % FACTOR_STAGES]);
    tma_store_commit();
  }

  DEVICE void run() const {
    if (leads_warpgroup()) {
      load_gates(0);
      load_keys(0);
    }
    for (int chunk = 0; chunk < work.chunks; ++chunk) {
      measure(chunk);
      if (leads_warpgroup()) {
        shared.barriers.gates_read.wait(chunk);
        load_gates(chunk + 1);
        prefetch(chunk);
      }
      shared.barriers.paired.wait(chunk);
      if (leads_warpgroup()) load_keys(chunk + 1);
      sync_warp();
      const auto kept = load_diagonal_block(shared.scratch);
      Accumulator<16> negated;
      negated.fill([&](int pair) { return kept[pair]; });
      invert(shared.scratch, negated, shared.squares[chunk % STAGES][INVERSE]);
      sync_warpgroup();
      if (!TRANSITIONS && args.common.state_pass.states) keep(chunk);
    }
    if (leads_warpgroup()) shared.barriers.measured.arrive(work.chunks);
  }
};

struct Preparer {
  const Arguments& args;
  const UniformWorkTile work;
  Shared& shared;
  int wg;  // this warpgroup

  DEVICE Decayed decayed_at(int chunk) const {
    return {shared.operands[chunk % STAGES], shared.scales[chunk % STAGES]};
  }

  DEVICE void store_pairs(int chunk, Accumulator<CHUNK>& pairs) const {
    const Factors& factors = shared.factors[chunk % FACTOR_STAGES];
    const Decayed decayed = decayed_at(chunk);
    const float scale = (decayed.scale(TRANSITIONS ? K_IN : wg) * decayed.scale(K_IN)).rows[0];
    const ByRow norms(wg ? factors.k_norm : factors.q_norm), own_scores(shared.own_scores);
    const ByColumn<CHUNK> writing(factors.writing);
    const Depth depth;
    pairs.fill([&](int pair) {
      const float own = TRANSITIONS || wg ? 0 : own_scores[pair];
      Pair entries = depth.at_least(1, pair, pairs[pair] * scale);
      if (may_hold_diagonal(pair)) entries = {depth[pair] == 0 ? own : entries.x, depth[pair] == 1 ? own : entries.y};
      return entries * writing[pair] * (wg ? -norms[pair] : norms[pair]);
    });
    if (wg == 1) {
      store(&shared.scratch, to_fragments<FP16>(pairs));
    } else if constexpr (!TRANSITIONS) {
      const auto scores = narrowed(shared.whole_scores, pairs);
      store(&shared.squares[chunk % STAGES][SCORES], scores);
      save_scale(&shared.score_scales[chunk % STAGES], scores.scale);
      if (args.common.state_pass.states)
        save_scale(&args.common.state_pass.operand_scales[work.entry(chunk)].scores, scores.scale);
    }
    publish(shared.barriers.paired, chunk);
  }

  // All of a chunk that needs no state. Returns whether its decay is mild. Each warpgroup's leader calls
  // `once_stored` when its earlier stores have left shared memory.
  template <class Stored>
  DEVICE bool prepare(int chunk, Stored once_stored) const {
    const Decayed decayed = decayed_at(chunk);
    shared.barriers.gates_loaded.wait(chunk);
    const Decays decays(args.common, args.common.parameters + work.head_of(chunk), shared.gates[wg], work.rows(chunk));
    shared.steepness.vote(decays);
    if (leads_warpgroup()) tma_store_wait<1>();  // of what was in `decayed`
    sync_block();
    if (thread_index() == 0) shared.barriers.gates_read.arrive(chunk);
    const Method method = shared.steepness.method();
    const bool mild = method == AT_ONCE;
    shared.barriers.keys_loaded.wait(chunk);
    if (work.rows(chunk) < CHUNK) shared.barriers.measured.wait(chunk);  // and the tails are clear
    decayed.find_scales<!TRANSITIONS>(shared.keys, wg);

    Accumulator<CHUNK> pairs = {};
    const Pairer pairer{decayed, shared.keys, wg};
    if (method == BY_BLOCKS) pairer.by_blocks(pairs, decays, shared.block_steps);
    if (method == BY_LEVELS) pairer.by_levels(pairs, decays);
    decayed.write_all<!TRANSITIONS, !TRANSITIONS>(shared.keys, wg, decays, mild, method == BY_BLOCKS && !SCALED);
    if (leads_warpgroup()) {
      tma_store_wait<0>();
      once_stored();
    }
    publish();
    if (mild) pairer.find(pairs, K_OUT);
    shared.barriers.measured.wait(chunk);
    store_pairs(chunk, pairs);
    return mild;
  }
};
