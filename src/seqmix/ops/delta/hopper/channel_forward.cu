// KDA's forward pass in one kernel. Per chunk, with W = beta K, and <X, Y> and the decays as in docs/delta-rule.md:
//
//   the two state warpgroups, a chunk ahead     the decayed q and k     P = lower<Q, W>     L = strict_lower<K, W>
//   the third warpgroup                         the norms               T = (I + L)^-1
//   the two state warpgroups                    E = T (V - K S)         O = Q S + P E       S' = y S + W^T E
//
// Only the output leaves the chip, unless S, E, P and T are kept for the backward.
#include "channel_pairs.cuh"
#include "inverse.cuh"

// See kernels.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr u32 STAGES = 2, FACTOR_STAGES = 3;

using Budget = RegisterBudget<2, 104>;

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
  Box keys[2][2], gates[2][2];  // [q, k][half], and [half]
  Box operands[STAGES][3][2];   // S takes the place of the first two uses on its way out,
  Box values[2];                // O that of V,
  Box squares[STAGES][2];       // and E that of P and T
  Box scratch;                  // -L, and then P and T on their way out
  Decayed::Scales scales[STAGES];
  Factors factors[FACTOR_STAGES];
  float own_scores[CHUNK];  // q . k of each token, which has no decay
  Steepness steepness;
  BlockSteps block_steps;
  Barriers barriers;
  Tour tour;
  AllRows<1> whole_scores;
  AllRows<2> whole_state, whole_errors;
  float score_units[STAGES];
};

struct Inverter {
  const Arguments& args;
  const Piece piece;
  Shared& shared;

  DEVICE void load_keys(int chunk) const {
    if (chunk >= piece.chunks) return;
    const u32 mbarrier = shared.barriers.keys_loaded.expect_tx(chunk, (MAPS ? 2 : 4) * BOX_BYTES + GATE_BYTES);
    args.k.load<2>(shared.keys[1], piece.keys(chunk), mbarrier);
    if (!MAPS) args.q.load<2>(shared.keys[0], piece.keys(chunk), mbarrier);
    bulk_load(address_of(&shared.factors[chunk % FACTOR_STAGES]), args.common.walk.factors + piece.entry(chunk),
              GATE_BYTES, mbarrier);
  }

  // Each buffer has room for one chunk, and is free only for a part of a step. So the loads that follow find theirs in
  // L2.
  DEVICE void prefetch(int chunk) const {
    if (chunk > 0 && !piece.from_identity) args.v.prefetch<2>(piece.values(chunk - 1));
    if (++chunk == piece.chunks) return;
    args.k.prefetch<2>(piece.keys(chunk));
    if (!MAPS) args.q.prefetch<2>(piece.keys(chunk));
  }
  DEVICE void load_gates(int chunk) const {
    if (chunk >= piece.chunks) return;
    const GateTile tile(args.common);
    tile.fetch(args.gates, shared.gates, piece.values(chunk),
               shared.barriers.gates_loaded.expect_tx(chunk, tile.bytes()));
  }

  DEVICE void measure(int chunk) const {
    Box *q = shared.keys[0], *k = shared.keys[1];
    shared.barriers.keys_loaded.wait(chunk);
    if (piece.rows(chunk) < CHUNK) {
      for (int half = 0; half < 2; ++half) {
        clear_tail(q[half], piece.rows(chunk));
        clear_tail(k[half], piece.rows(chunk));
      }
      sync_warpgroup();
    }
    Accumulator<CHUNK> with_q, with_k;
    find_factors(args.common.walk, shared.factors[chunk % FACTOR_STAGES], q, k, with_q, with_k);
    if constexpr (!MAPS) {
      gemm_wait<0>(with_q);
      const float own_score = diagonal(with_q);
      if (leads_diagonal_row()) shared.own_scores[diagonal_row()] = own_score;
    }
    if (leads_warpgroup()) tma_store_wait<0>();
    sync_warpgroup();
    if (leads_warpgroup()) shared.barriers.measured.arrive(chunk);
  }

  DEVICE void keep(int chunk) const {
    const Walk& walk = args.common.walk;
    join_squares(shared.scratch, shared.squares[chunk % STAGES][SCORES], shared.squares[chunk % STAGES][INVERSE]);
    fence_async_proxy();
    sync_warpgroup();
    if (!leads_warpgroup()) return;
    bulk_store(walk.inverses + piece.entry(chunk), address_of(&shared.scratch), BOX_BYTES);
    keep_factors(walk.factors[piece.entry(chunk)], shared.factors[chunk % FACTOR_STAGES]);
    tma_store_commit();
  }

  DEVICE void run() const {
    if (leads_warpgroup()) {
      load_gates(0);
      load_keys(0);
    }
    for (int chunk = 0; chunk < piece.chunks; ++chunk) {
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
      if (!MAPS && args.common.walk.states) keep(chunk);
    }
    if (leads_warpgroup()) shared.barriers.measured.arrive(piece.chunks);
  }
};

struct Walker {
  const Arguments& args;
  const Piece piece;
  Shared& shared;
  int half;  // this warpgroup
  State state;

  DEVICE Decayed decayed_at(int chunk) const {
    return {shared.operands[chunk % STAGES], shared.scales[chunk % STAGES]};
  }

  // After this warpgroup's stores have been awaited.
  DEVICE void load_values(int chunk) const {
    if (chunk < 0 || piece.from_identity) return;
    args.v.load<1>(&shared.values[half], piece.values(chunk, half),
                   shared.barriers.values_loaded[half].expect_tx(chunk, BOX_BYTES));
  }

  DEVICE void store_pairs(int chunk, Accumulator<CHUNK>& pairs) const {
    const Factors& factors = shared.factors[chunk % FACTOR_STAGES];
    const Decayed decayed = decayed_at(chunk);
    const float unit = (decayed.unit(MAPS ? K_IN : half) * decayed.unit(K_IN)).rows[0];
    const Depth depth;
    pairs.fill([&](int pair) {
      const int row = own_row(pair % 2);
      const float own = MAPS || half ? 0 : shared.own_scores[row];
      const float norm = half ? -factors.k_norm[row] : factors.q_norm[row];
      const auto entry = [&](int below, float x) { return below > 0 ? x * unit : below == 0 ? own : 0; };
      return Pair{entry(depth[pair], pairs[pair].x), entry(depth[pair] - 1, pairs[pair].y)} *
             at_columns(factors.writing, pair) * norm;
    });
    if (half == 1) {
      store(&shared.scratch, to_fragments<FP16>(pairs));
    } else if constexpr (!MAPS) {
      const auto scores = narrowed(shared.whole_scores, pairs);
      store(&shared.squares[chunk % STAGES][SCORES], scores);
      keep_unit(&shared.score_units[chunk % STAGES], scores.unit);
      if (args.common.walk.states) keep_unit(&args.common.walk.units[piece.entry(chunk)].scores, scores.unit);
    }
    fence_async_proxy();
    sync_warp();
    if (lane() == 0) shared.barriers.paired.arrive(chunk);
  }

  // All of a chunk that needs no state. Returns whether its decay is mild.
  DEVICE bool prepare(int chunk) {
    const Decayed decayed = decayed_at(chunk);
    shared.barriers.gates_loaded.wait(chunk);
    const Decays decays(args.common, piece.head, shared.gates[half], piece.rows(chunk));
    shared.steepness.vote(decays);
    if (leads_warpgroup()) tma_store_wait<1>();  // the state that was in `decayed`
    sync_block();
    if (thread_index() == 0) shared.barriers.gates_read.arrive(chunk);
    const Method method = shared.steepness.method();
    const bool mild = method == AT_ONCE;
    shared.barriers.keys_loaded.wait(chunk);
    if (piece.rows(chunk) < CHUNK) shared.barriers.measured.wait(chunk);  // and the tails are clear
    decayed.find_units<!MAPS>(shared.keys, half);

    Accumulator<CHUNK> pairs = {};
    const Pairer pairer{decayed, shared.keys, half};
    if (method == BY_BLOCKS) pairer.by_blocks(pairs, decays, shared.block_steps);
    if (method == BY_LEVELS) pairer.by_levels(pairs, decays);
    decayed.write_all<!MAPS>(shared.keys, half, decays, mild);
    if (leads_warpgroup()) {
      tma_store_wait<0>();
      load_values(chunk - 1);
    }
    publish();
    if (mild) pairer.find(pairs, K_OUT);
    shared.barriers.measured.wait(chunk);
    store_pairs(chunk, pairs);
    return mild;
  }

  DEVICE void advance(int chunk, bool mild) {
    const Walk& walk = args.common.walk;
    const bool keeps = !MAPS && walk.states;
    const Decayed decayed = decayed_at(chunk);
    const Factors& factors = shared.factors[chunk % FACTOR_STAGES];
    Box& values = shared.values[half];
    Box* squares = shared.squares[chunk % STAGES];
    if (!MAPS) state_rows(walk.course, shared.tour, half).store_snapshots(chunk * CHUNK, state);
    if (mild) decayed.apply_decay(state);
    auto entering = narrowed(shared.whole_state, state);
    if (!mild) decayed.apply_decay(state);

    Accumulator<CHUNK> errors, out;  // both transposed, like the state
    gemm(errors, OVERWRITE, entering, k_major(decayed.boxes[K_IN]), entering.unit * decayed.unit(K_IN));
    if constexpr (!MAPS) gemm(out, OVERWRITE, entering, k_major(decayed.boxes[Q_IN]));
    const Unit of_out = entering.unit * decayed.unit(Q_IN);  // applied later, when more registers are free
    if (!piece.from_identity) {
      shared.barriers.values_loaded[half].wait(chunk);
      if (piece.rows(chunk) < CHUNK) {
        clear_tail(values, piece.rows(chunk));
        sync_warpgroup();
      }
    }
    if constexpr (MAPS)
      gemm_wait<0>(errors);
    else
      gemm_wait<0>(errors, out);
    if (keeps) {
      sync_block();
      store(decayed.boxes[half], entering);
      if (half == 0) keep_unit(&walk.units[piece.entry(chunk)].state, entering.unit);
      fence_async_proxy();
      sync_warpgroup();
      if (leads_warpgroup()) {
        bulk_store(walk.states[piece.entry(chunk)].boxes[half], address_of(decayed.boxes[half]), 2 * BOX_BYTES);
        tma_store_commit();
      }
    }

    Fragments<FORMAT, CHUNK> v = {};
    if (!piece.from_identity) v = load<true, FORMAT>(values);
    errors.fill([&](int pair) { return v[pair] - errors[pair] * at_columns(factors.k_norm, pair); });
    Solve solve;
    solve.start(errors, k_major(&squares[INVERSE]));
    if constexpr (!MAPS)
      out.fill([&](int pair) { return out[pair] * of_out.rows[pair % 2] * at_columns(factors.q_norm, pair); });
    gemm_wait<0>(errors);
    solve.result(errors);

    Narrowed<FORMAT, CHUNK> read;
    if constexpr (!MAPS) {
      read = narrowed(shared.whole_errors, errors);
      gemm(out, ADD, read, k_major(&squares[SCORES]), read.unit * unit_at(&shared.score_units[chunk % STAGES]));
    }
    auto written =
        narrowed<CHUNK>(EachRow{}, [&](int pair) { return errors[pair] * at_columns(factors.writing, pair); });
    gemm(state, ADD, written, mn_major(decayed.boxes[K_OUT]), written.unit * decayed.unit(K_OUT));
    if constexpr (!MAPS) {
      gemm_wait<1>(out);
      store<true>(&values, to_fragments<FORMAT>(out));
      if (keeps) {
        sync_block();
        store(&squares[half], read);
      }
      if (keeps && half == 0) keep_unit(&walk.units[piece.entry(chunk)].errors, read.unit);
      fence_async_proxy();
      sync_warpgroup();
    }
    gemm_wait<0>(state);
    if constexpr (!MAPS) {
      if (args.out.data) args.out.store(piece.values(chunk, half), values, piece.rows(chunk));
      if (leads_warpgroup()) {
        if (keeps)
          bulk_store(args.common.errors + 2 * piece.entry(chunk) + half, address_of(&squares[half]), BOX_BYTES);
        tma_store_commit();
      }
    }
    if (mild) decayed.apply_decay(state);
  }

  DEVICE void run() {
    state = first_state(args.common.walk.course, shared.tour, half);
    bool mild = false;
    for (int chunk = -1; chunk < piece.chunks; ++chunk) {
      if (!PLAIN) half = warpgroup();  // found anew, or what depends on it would be kept, and spill
      bool next_mild = false;
      if (chunk + 1 < piece.chunks) {
        next_mild = prepare(chunk + 1);
      } else if (chunk >= 0) {
        sync_block();
        if (leads_warpgroup()) {
          tma_store_wait<0>();
          load_values(chunk);
        }
        shared.barriers.measured.wait(chunk + 1);
      }
      if (chunk >= 0) advance(chunk, mild);
      mild = next_mild;
    }
    store_last_state(args.common.walk.course, shared.tour, half, state);
  }
};

KERNEL(seqmix_delta_channel_forward, Budget::THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto next = [&](bool is_first) {
    return next_part<Budget::THREADS, /*REVERSED=*/false>(args.common.walk, shared, is_first);
  };
  if (!next(true)) return;
  if (Budget::is_producer()) {
    Budget::become_producer();
    do {
      Inverter{args, Piece(args.common.walk.course, shared.tour.part), shared}.run();
      if (leads_warpgroup()) tma_store_wait<0>();
    } while (next(false));
  } else {
    Budget::become_consumer();
    do {
      Walker{args, Piece(args.common.walk.course, shared.tour.part), shared, warpgroup()}.run();
      if (leads_warpgroup()) tma_store_wait<0>();
    } while (next(false));
  }
}
