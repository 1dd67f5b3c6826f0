// The part of KDA that needs no state, with a block for each chunk and head. With W = beta K and <X, Y> as in
// docs/delta-rule.md, one warpgroup finds P = lower<Q, W> and the other T = (I + strict_lower<K, W>)^-1. Both write the
// sweeps' operands: q 2^G, k 2^G and k 2^(G_C - G).
#define RESIDENT_BLOCKS 2  // so that one computes while the other waits for memory
#include "channel_gates.cuh"
#include "inverse.cuh"

struct Arguments {
  Tensor q, k, gates, operands, squares;
  const float* beta;        // contiguous
  Vector *states, *errors;  // null if the forward keeps nothing
  Call call;
  int beta_logits;
  float beta_scale;
};

struct Shared {
  Box keys[2][2];      // [q, k][half]. P and T take the place of q on their way out.
  Box operands[4][2];  // the last is k 2^-G
  Columns columns;
  Mildness mildness;
  Events<1> loaded;
};

// No sweep visits a spare slot. It is zeroed so that all that the operator returns is defined.
template <int VECTORS> DEVICE void clear_entry(Vector* x) {
  for (int i = thread_index(); i < VECTORS; i += 2 * WARPGROUP) x[i64(block_index()) * VECTORS + i] = {};
}

// The first two operands, from q and k with the same factors. Sixteen tokens at a time, which needs few registers.
template <class Factors> DEVICE void store_both(Shared& shared, int half, Factors factors) {
  UNROLL for (int step = 0; step < 4; ++step) {
    Accumulator<16> own;
    own.fill([&](int pair) { return factors(4 * step + pair); });
    UNROLL for (int i = 0; i < 2; ++i) {
      Fragments<BF16, 16> x;
      load_matrices<true>(x.x, matrix_row<true>(&shared.keys[i][half], step));
      store<true>(&shared.operands[i][half], fragments<BF16, 16>([&](int pair) { return x[pair] * own[pair]; }), 16 * step);
    }
  }
}

KERNEL(channel_prepare, 2 * WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const Call& call = args.call;
  const int entry = block_index(), half = warpgroup();
  const Chunk chunk(call, entry);
  Columns& columns = shared.columns;
  if (thread_index() == 0) {
    shared.loaded.init(1), fence_shared_writes();
    const u32 event = shared.loaded.expect(0, sizeof(shared.keys));
    args.q.load<2>(shared.keys[0], chunk.keys(call), event), args.k.load<2>(shared.keys[1], chunk.keys(call), event);
  }
  const GateView view(args.gates, chunk);
  const auto raw = view.read();
  if (const int token = thread_index(); token < CHUNK) {
    const i64 at = (i64(chunk.at.batch) * call.length + chunk.at.token + token) * call.heads + chunk.at.head;
    columns.beta[token] = token >= chunk.rows ? 0 : args.beta_logits ? args.beta_scale * sigmoid(args.beta[at]) : args.beta[at];
    columns.spare[0][token] = columns.spare[1][token] = 0;
  }
  const Decays decays(raw, view, GateFormula(call, chunk.at.head));
  shared.mildness.vote(decays);
  if (lane() % 4 == 0) UNROLL for (int i = 0; i < 2; ++i) columns.decay[64 * half + own_row(i)] = power_of_2(decays.total[i]);
  sync_block();
  const bool mild = shared.mildness.outcome();
  shared.loaded.wait(0);
  if (chunk.rows < CHUNK) {
    clear_tail(shared.keys[0][half], chunk.rows), clear_tail(shared.keys[1][half], chunk.rows);
    if (chunk.rows == 0 && args.states) clear_entry<SIZE * SIZE / 8>(args.states), clear_entry<SIZE * CHUNK / 8>(args.errors);
    sync_block();
  }

  // Warpgroup 0 takes the rows of Q, and 1 those of K. A token with itself has no decay, and its square is its norm's.
  Accumulator<CHUNK> pairs;
  multiply<SIZE>(pairs, OVERWRITE, along(shared.keys[half]), along(shared.keys[half]));
  finish<0>(pairs);
  if (holds_diagonal()) UNROLL for (int i = 0; i < 2; ++i) {
    const float norm = call.normalize ? reciprocal_root(diagonal(pairs, i) + NORM_EPSILON) : 1;
    if (half == 0) columns.q_norm[own_row(i)] = call.scale * norm;
    else columns.k_norm[own_row(i)] = norm, columns.writing[own_row(i)] = norm * columns.beta[own_row(i)];
  }
  const Box& k = shared.keys[1][half];
  store_both(shared, half, [&](int pair) { return decays.since_start(pair); });
  store<true>(&shared.operands[2][half], scaled(k, [&](int pair) { return decays.until_end(pair); }));
  if (mild) store<true>(&shared.operands[3][half], scaled(k, [&](int pair) { return powers(decays.running[pair] * -1); }));
  multiply<SIZE>(pairs, OVERWRITE, along(shared.keys[half]), along(shared.keys[1]));
  publish();
  if (thread_index() == 0) {
    UNROLL for (int i = 0; i < 6; ++i)
      tensor_store(args.operands.map, {entry, i / 2 * CHUNK, 0, i % 2 * 64}, address_of(&shared.operands[i / 2][i % 2]));
    bulk_store(call.columns + entry, address_of(&columns), sizeof(Columns));
    commit_stores();
    if (!mild) await_stores<0>();
  }
  finish<0>(pairs);

  _Pragma("unroll 1") for (int level = 0; level < (mild ? 1 : LEVELS); ++level) {
    if (!mild) {
      sync_block();
      store_both(shared, half, [&](int pair) { return decays.level_factors(level, pair); });
      publish();
    }
    Accumulator<CHUNK> decayed;
    multiply<SIZE>(decayed, OVERWRITE, along(shared.operands[half]), along(shared.operands[mild ? 3 : 1]));
    finish<0>(decayed);
    UNROLL for (int i = 0; i < 32; ++i) {
      const int row = own_row(i / 2 % 2);
      if (in_columns(i, mild ? 0 : level_start(row, level), mild ? row : 1 << level)) pairs.x[i] = decayed.x[i];
    }
  }
  sync_block();  // raw q and k are free

  pairs.fill([&](int pair) {
    const int row = own_row(pair % 2);
    return up_to(row - half, pair, pairs[pair] * at_columns(columns.writing, pair) * (half ? -columns.k_norm[row] : columns.q_norm[row]));
  });
  Box& square = shared.keys[0][half];
  if (half == 0) store(&square, rounded<BF16>(pairs)), fence_shared_writes();
  else invert(pairs, square, shared.keys[1]);
  sync_warpgroup();
  if (leads_warpgroup()) {
    tensor_store(args.squares.map, {entry, (1 - half) * CHUNK, 0, 0}, address_of(&square));
    commit_stores(), await_stores<0>();
  }
}
