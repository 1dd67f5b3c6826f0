// KDA's gradients of q, k and the gates, for all chunks in parallel, from the entering state S, the leaving state's
// gradient D, and E and dV of the two sweeps. triton/gradients.py has the equations, and says why the terms of N must
// come from the products' rounded operands.
//
// A block takes every `blocks`-th chunk. The value side is used up early, so the next chunk's loads overlap the rest.
#include "channel_gates.cuh"

struct Arguments {
  Tensor q, k, gates, d_out, d_v, errors, states, d_states, d_q, d_k, d_gates;
  float* token_sums;  // [entry, 3, CHUNK], of which the last is beta's gradient
  float* gate_sums;   // [entry, 2, SIZE]: the shares of the gradients of A_log and dt_bias. Null without a formula.
  Call call;
  int entries, blocks;
};

struct Shared {
  Box keys[2][2][2];              // [stage][q, k][half]. dQ and dK take their place on the way out.
  Box gradients[2][2];            // [dO, dV][half of the values]
  Box errors[2];                  // E transposed, and later one level of dP and dL
  Box state[2][2], d_state[2][2];  // transposed, [half of the values][half of the keys]
  Box d_pairs[2];                 // dP and dL below the diagonal, with their rows' norms
  Box carried[2];                 // W X, transposed
  Columns columns[2];
  Chunk chunks[2];                // with no rows when none is left
  float d_whole[SIZE];            // the gates' gradient through the whole chunk's decay
  float diagonals[2][CHUNK];      // of dP with its row's norm, and of dV E^T
  float by_warp[3][8][CHUNK];     // sums over channels: q dQ, k dK and k dW
  Mildness mildness;
  Events<1> loaded;
};

struct Worker {
  const Arguments& args;
  Shared& shared;
  const int half;
  Accumulator<CHUNK> d_q, d_k, d_running;  // transposed. The last is N.

  // ---- Loads, by one thread. The errors come later than the rest.

  // Takes the first chunk with rows from `entry` on.
  DEVICE void load_chunk(int entry, int step) {
    Chunk chunk = {};
    for (; entry < args.entries && (chunk = Chunk(args.call, entry)).rows == 0;) entry += args.blocks;
    shared.chunks[step & 1] = chunk;
    if (chunk.rows == 0) return;
    const u32 event = shared.loaded.expect(step, 18 * BOX_BYTES + sizeof(Columns));
    args.gates.prefetch<WIDE_GATES ? 4 : 2>(chunk.at);
    args.d_out.load<2>(shared.gradients[0], chunk.at, event), args.d_v.load<2>(shared.gradients[1], chunk.at, event);
    UNROLL for (int i = 0; i < 2; ++i) {
      const Position at = {entry, 64 * i, 0, 0};
      args.states.load<2>(shared.state[i], at, event), args.d_states.load<2>(shared.d_state[i], at, event);
      args.errors.prefetch<1>(at);
    }
    args.q.load<2>(shared.keys[step & 1][0], chunk.keys(args.call), event);
    args.k.load<2>(shared.keys[step & 1][1], chunk.keys(args.call), event);
    bulk_load(address_of(&shared.columns[step & 1]), args.call.columns + entry, sizeof(Columns), event);
  }
  DEVICE void load_errors(int step) {
    const Chunk& chunk = shared.chunks[step & 1];
    UNROLL for (int i = 0; i < 2 && chunk.rows > 0; ++i) args.errors.load<1>(&shared.errors[i], {chunk.entry, 64 * i, 0, 0}, shared.loaded.at(0));
  }

  // Adds up a warp's channels for each token.
  template <class Terms> DEVICE void sum_channels(int which, Into into, Terms terms) {
    float columns[16];
    UNROLL for (int eight = 0; eight < 8; ++eight) {
      const Pair sum = terms(2 * eight) + terms(2 * eight + 1);
      columns[2 * eight] = sum.x, columns[2 * eight + 1] = sum.y;
    }
    store_column_sums(shared.by_warp[which][thread_index() / 32], columns, into == ADD);
  }
  DEVICE float channel_sum(int which, int token) const {
    float sum = 0;
    UNROLL for (int i = 0; i < 8; ++i) sum += shared.by_warp[which][i][token];
    return sum;
  }

  // dP by warpgroup 0, and dL by warpgroup 1.
  DEVICE void store_pairs(const Columns& columns, const Accumulator<CHUNK>& d_pairs) {
    if (holds_diagonal()) UNROLL for (int i = 0; i < 2; ++i)
      shared.diagonals[half][own_row(i)] = diagonal(d_pairs, i) * (half ? 1 : columns.q_norm[own_row(i)]);
    store(&shared.d_pairs[half], fragments<BF16, CHUNK>([&](int pair) {
      const int row = own_row(pair % 2);
      return up_to(row - 1, pair, d_pairs[pair] * (half ? -columns.k_norm[row] : columns.q_norm[row]));
    }));
  }

  // d_q, d_k and `d_w` come in as dO S^T, dV S^T and E D^T. Adds the diagonal of dP too.
  DEVICE void through_states(const Columns& columns, const Box (&keys)[2][2], const Decays& decays, Accumulator<CHUNK>& d_w) {
    const auto q = load<true>(keys[0][half]), k = load<true>(keys[1][half]);
    const auto carried = fragments<BF16, CHUNK>([&](int pair) {
      const Pair since_start = decays.since_start(pair), writing = at_columns(columns.writing, pair);
      const Pair read = d_q[pair] * since_start * at_columns(columns.q_norm, pair), own = at_columns(shared.diagonals[0], pair);
      const Pair recalled = d_k[pair] * since_start * at_columns(columns.k_norm, pair), x = d_w[pair] * decays.until_end(pair);
      d_running.set(pair, read * q[pair] - recalled * k[pair]);
      d_w.set(pair, x + own * q[pair]);
      d_q.set(pair, read + own * writing * k[pair]), d_k.set(pair, d_w[pair] * writing - recalled);
      return x * writing * k[pair];
    });
    store(&shared.carried[half], carried);
    sum_channels(2, OVERWRITE, [&](int pair) { return d_w[pair] * k[pair]; });
  }

  // Adds the share of the pairs in `d_pairs`, whose decay is later[i] earlier[j].
  DEVICE void add_pairs(const Columns& columns, const Box (&keys)[2][2], const Box* d_pairs, const Accumulator<CHUNK>& later, bool mild) {
    const auto earlier = [&](int pair) { return mild ? Pair{reciprocal(later[pair].x), reciprocal(later[pair].y)} : later[pair]; };
    const auto add_rows = [&](Accumulator<CHUNK>& d_x, const Accumulator<CHUNK>& by, const Fragments<BF16, CHUNK>& x) {
      UNROLL for (int pair = 0; pair < 16; ++pair)
        d_x.set(pair, d_x[pair] + by[pair] * later[pair]), d_running.set(pair, d_running[pair] + by[pair] * x[pair]);
    };
    Accumulator<CHUNK> by;
    auto w = scaled(keys[1][half], [&](int pair) { return earlier(pair) * at_columns(columns.writing, pair); });
    multiply(by, OVERWRITE, w, along(&d_pairs[0]));
    auto q = scaled(keys[0][half], [&](int pair) { return later[pair]; });
    finish<0>(by);
    add_rows(d_q, by, q);
    multiply(by, OVERWRITE, q, down(&d_pairs[0]));
    finish<0>(by);
    auto k = scaled(keys[1][half], [&](int pair) { return later[pair]; });
    multiply(by, ADD, k, down(&d_pairs[1]));
    finish<0>(by);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      d_running.set(pair, d_running[pair] - by[pair] * w[pair]);
      by.set(pair, by[pair] * earlier(pair));
      d_k.set(pair, d_k[pair] + by[pair] * at_columns(columns.writing, pair));
    }
    k = load<true>(keys[1][half]);
    sum_channels(2, ADD, [&](int pair) { return by[pair] * k[pair]; });
    multiply(by, OVERWRITE, w, along(&d_pairs[1]));
    finish<0>(by);
    add_rows(d_k, by, scaled(keys[1][half], [&](int pair) { return later[pair]; }));
  }

  DEVICE void through_pairs(const Columns& columns, const Box (&keys)[2][2], const Decays& decays) {
    Accumulator<CHUNK> later;
    if (shared.mildness.outcome()) {
      later.fill([&](int pair) { return decays.since_middle(pair); });
      return add_pairs(columns, keys, shared.d_pairs, later, true);
    }
    _Pragma("unroll 1") for (int level = 0; level < LEVELS; ++level) {
      const auto all = load(shared.d_pairs[half]);
      store(&shared.errors[half], fragments<BF16, CHUNK>([&](int pair) {
        const auto counts = [&](int i) { return in_columns(2 * pair + i, level_start(own_row(pair % 2), level), 1 << level); };
        return Pair{counts(0) ? all[pair].x : 0, counts(1) ? all[pair].y : 0};
      }));
      later.fill([&](int pair) { return decays.level_factors(level, pair); });
      publish();
      add_pairs(columns, keys, shared.errors, later, false);
      sync_block();
    }
  }

  DEVICE void store_gate_gradients(const Chunk chunk) {
    const GateView view(args.gates, chunk), target(args.d_gates, chunk);
    const GateFormula formula(args.call, chunk.at.head);
    const auto raw = view.read();
    const auto rounded_carried = load(shared.carried[half]);
    Accumulator<CHUNK> carried;
    carried.fill([&](int pair) { return rounded_carried[pair]; });
    float d_whole[2] = {shared.d_whole[64 * half + own_row(0)], shared.d_whole[64 * half + own_row(1)]};
    float zeros[2] = {}, sums[2][2] = {};
    sum_over_time<false, false>(carried, d_whole), sum_over_time<true, true>(d_running, zeros);
    UNROLL for (int i = 0; i < 32; ++i) {
      const Gate gate = formula(raw.x[i], i, view.has(i));
      const float d_gate = d_running.x[i] + carried.x[i];
      target.write(i, d_gate * gate.by_raw);
      sums[0][i / 2 % 2] += d_gate * gate.by_rate, sums[1][i / 2 % 2] += d_gate * gate.by_raw;
    }
    if (FORMULA != GIVEN) UNROLL for (int i = 0; i < 2; ++i) store_row_sums(args.gate_sums + (2 * i64(chunk.entry) + i) * SIZE + 64 * half, sums[i]);
  }

  // Removes the part of a gradient that would only change the token's norm.
  DEVICE void stage_gradient(Box& box, const Accumulator<CHUNK>& gradient, const float* along_x) const {
    const auto x = load<true>(box);
    store<true>(&box, fragments<BF16, CHUNK>([&](int pair) { return gradient[pair] - x[pair] * at_columns(along_x, pair); }));
  }

  DEVICE void store_key_gradients(const Chunk& chunk, Columns& columns, Box (&keys)[2][2]) {
    const auto q = load<true>(keys[0][half]), k = load<true>(keys[1][half]);
    sum_channels(0, OVERWRITE, [&](int pair) { return d_q[pair] * q[pair]; });
    sum_channels(1, OVERWRITE, [&](int pair) { return d_k[pair] * k[pair]; });
    sync_block();
    const int token = thread_index() % CHUNK, task = thread_index() / CHUNK;
    if (task < 2) {
      const float scale = args.call.scale, norm = task ? columns.k_norm[token] : scale == 0 ? 0 : columns.q_norm[token] * reciprocal(scale);
      columns.spare[task][token] = args.call.normalize ? channel_sum(task, token) * norm * norm : 0;
    } else if (task == 2) {
      // The two forms are equal. The first does not cancel when keys repeat, but needs a beta clear of zero.
      const float beta = columns.beta[token];
      args.token_sums[(3 * i64(chunk.entry) + 2) * CHUNK + token] =
          beta > 1.f / 16 ? shared.diagonals[1][token] * reciprocal(beta) : channel_sum(2, token) * columns.k_norm[token];
    }
    sync_block();
    stage_gradient(keys[0][half], d_q, columns.spare[0]), stage_gradient(keys[1][half], d_k, columns.spare[1]);
    fence_shared_writes();
    sync_warpgroup();
    const Position at = {chunk.at.batch, chunk.at.token, chunk.at.head, 64 * half};
    args.d_q.store(at, keys[0][half], chunk.rows), args.d_k.store(at, keys[1][half], chunk.rows);
    if (leads_warpgroup()) commit_stores();
  }

  DEVICE void take_chunk(int step) {
    const Chunk& chunk = shared.chunks[step & 1];
    const GateView view(args.gates, chunk);
    auto& keys = shared.keys[step & 1];
    Columns& columns = shared.columns[step & 1];
    const Decays decays(view.read(), view, GateFormula(args.call, chunk.at.head));
    shared.mildness.vote(decays);
    shared.loaded.wait(step);
    if (chunk.rows < CHUNK) {
      UNROLL for (int i = 0; i < 2; ++i) clear_tail(keys[i][half], chunk.rows), clear_tail(shared.gradients[i][half], chunk.rows);
      sync_block();
    }

    Accumulator<CHUNK> d_pairs, both_states, d_w;
    const auto state = down<2>(&shared.state[0][half]), d_state = down<2>(&shared.d_state[0][half]);
    multiply<SIZE>(d_pairs, OVERWRITE, along(shared.gradients[half]), down(shared.errors));
    multiply<SIZE>(both_states, OVERWRITE, state, d_state);
    multiply<SIZE>(d_q, OVERWRITE, state, along(shared.gradients[0]));
    multiply<SIZE>(d_k, OVERWRITE, state, along(shared.gradients[1]));
    multiply<SIZE>(d_w, OVERWRITE, d_state, down(shared.errors));
    finish<3>(d_pairs, both_states);
    store_pairs(columns, d_pairs);
    if (holds_diagonal()) UNROLL for (int i = 0; i < 2; ++i)
      shared.d_whole[64 * half + own_row(i)] = diagonal(both_states, i) * power_of_2(decays.total[i]);
    finish<0>(d_q, d_k, d_w);
    if (leads_warpgroup()) await_stores<0>();
    publish();
    if (thread_index() == 0) load_chunk(chunk.entry + args.blocks, step + 1);
    sync_warp();

    through_states(columns, keys, decays, d_w);
    through_pairs(columns, keys, decays);
    if (thread_index() == 0) load_errors(step + 1);
    store_key_gradients(chunk, columns, keys);
    store_gate_gradients(chunk);
  }

  DEVICE void run() {
    if (thread_index() == 0) shared.loaded.init(1), fence_shared_writes(), load_chunk(block_index(), 0), load_errors(0);
    sync_block();
    for (int step = 0; warp_uniform(shared.chunks[step & 1].rows) > 0; ++step) take_chunk(warp_uniform(step));
    if (leads_warpgroup()) await_stores<0>();
  }
};

KERNEL(channel_gradients, 2 * WARPGROUP, Shared, Arguments) { Worker{args, shared_memory<Shared>(), warpgroup()}.run(); }
