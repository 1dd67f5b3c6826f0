// What the delta rule's Hopper kernels share.
//
// A block's state tile is one slice of VALUE_SIZE channels of one value head. The state is held transposed, [V, K], in
// float32, and each of two warpgroups owns 64 of its value channels. TMA pads narrower heads with zeros. Raw q and k
// are the products' operands, in FORMAT. Norms, scale, beta and a decay per head multiply the results. operands.cuh
// rounds the other operands.
//
// With TRANSITIONS, a kernel finds a segment's affine transition instead of its results. Even blocks start from a zero
// state, and odd ones from the identity with zero values.
#pragma once
#include "operands.cuh"
#include "states.cuh"

constexpr float NORM_EPSILON = 1e-6f;
// A log decay in base 2 below which the decay is zero in float32, whose least number is 2^-149.
constexpr float FLOOR = -160;
// Beta's gradient has two equal forms. One does not cancel when keys repeat, but divides by beta, which must exceed
// this.
constexpr float CLEAR_BETA = 1.f / 16;

// From a pair's two columns to its row, given their G. Meaningless above the diagonal.
DEVICE Pair decay_between(float row, Pair columns) { return {fast_exp2(row - columns.x), fast_exp2(row - columns.y)}; }

// Per token of a chunk. `prepare_state_passes` writes the first two, and the forward the rest.
struct alignas(16) Factors {
  float log_decay[CHUNK];  // G: the running sum, in base 2. Zero with a gate per channel.
  float beta[CHUNK];
  float q_norm[CHUNK];  // times the scale
  float k_norm[CHUNK];
  float writing[CHUNK];  // beta k_norm: from k to W, the key that writes
  float q_in[CHUNK];     // q_norm 2^G: a query that reads the entering state
  float k_in[CHUNK];     // k_norm 2^G
  float k_out[CHUNK];    // writing 2^(G_C - G): a key that writes to the leaving state

  DEVICE float decay() const { return fast_exp2(log_decay[CHUNK - 1]); }
  // These two fill in a `diagonal_row`'s factors after the first two.
  DEVICE void fill_query(int token, float norm) {
    const float since_start = fast_exp2(log_decay[token]);
    if (!leads_diagonal_row()) return;
    q_norm[token] = norm;
    q_in[token] = norm * since_start;
  }
  DEVICE void fill_key(int token, float norm) {
    const float running = log_decay[token], own_beta = beta[token];
    const float since_start = fast_exp2(running), until_end = fast_exp2(log_decay[CHUNK - 1] - running);
    if (!leads_diagonal_row()) return;
    k_norm[token] = norm;
    writing[token] = own_beta * norm;
    k_in[token] = norm * since_start;
    k_out[token] = own_beta * norm * until_end;
  }
};
static_assert(sizeof(Factors) == FACTORS_BYTES);
constexpr u32 GATE_BYTES = 2 * CHUNK * sizeof(float);
static_assert(GATE_BYTES % 16 == 0 && sizeof(Factors) % 16 == 0, "bulk copies move multiples of 16 bytes");

// A transposed state in FORMAT, [half of the values][half of the keys].
struct SavedState {
  Box boxes[VALUE_SIZE / 64][KEY_SIZE / 64];
};
// Of what a chunk keeps in float16. With a gate per head, that is only the state.
struct OperandScales {
  float state, v_new, scores;
};
static_assert(sizeof(OperandScales) == OPERAND_SCALES_BYTES);

// The arguments that both directions have: see kernels.py.
struct StatePass {
  FIELDS_OF_StatePass;
};

// The fields of a `WorkTile` that every chunk needs, in uniform registers.
struct UniformWorkTile {
  // The "chunks" are then the same tokens of one head after another.
  static constexpr bool ACROSS_HEADS = REPLAYS || PREPARES;
  const SchedulerParams& params;
  int batch, start, length, tile_id, chunks, head, slice, key_head;
  bool from_identity;

  DEVICE UniformWorkTile(const SchedulerParams& params, const WorkTile& work_tile) : params(params) {
    batch = warp_uniform(work_tile.batch);
    start = warp_uniform(work_tile.start);
    length = warp_uniform(work_tile.length);
    tile_id = warp_uniform(work_tile.tile_id);
    chunks = (length + CHUNK - 1) / CHUNK * (ACROSS_HEADS ? params.cta_group_size : 1);
    head = warp_uniform(work_tile.state_tile / params.slices);
    slice = warp_uniform(work_tile.state_tile % params.slices);
    key_head = warp_uniform(head / params.group);
    from_identity = TRANSITIONS && warp_uniform(work_tile.from_identity);
  }
  DEVICE static int later_chunks(int chunk) { return ACROSS_HEADS ? 0 : chunk; }
  DEVICE int head_of(int chunk) const { return ACROSS_HEADS ? head + chunk : head; }
  DEVICE int key_head_of(int chunk) const { return ACROSS_HEADS ? u32(head + chunk) / params.group : key_head; }
  DEVICE int rows(int chunk) const { return length - later_chunks(chunk) * CHUNK; }
  // In scratch memory: of what the head's slices share, which the first keeps, and of what each has for itself.
  DEVICE i64 entry(int chunk) const { return i64(tile_id + later_chunks(chunk)) * params.heads + head_of(chunk); }
  DEVICE i64 slice_entry(int chunk) const { return entry(chunk) * params.slices + slice; }
  DEVICE Position keys(int chunk) const { return {batch, start + later_chunks(chunk) * CHUNK, key_head_of(chunk), 0}; }
  DEVICE Position values(int chunk, int wg = 0) const {
    return {batch, start + later_chunks(chunk) * CHUNK, head_of(chunk), VALUE_SIZE * slice + 64 * wg};
  }
  // With REPLAYS, `batch` is a slot and `tile_id` the sequence, whose one query must land in the last row.
  DEVICE Position queries(int chunk) const {
    return REPLAYS ? Position{tile_id, 1 - length, key_head_of(chunk), 0} : keys(chunk);
  }
  DEVICE void store_output(const Tensor& out, int chunk, int wg, Box& box) const {
    if (REPLAYS)
      out.store_row({tile_id, 0, head_of(chunk), values(0, wg).channel}, box, length - 1);
    else if (out.data)
      out.store(values(chunk, wg), box, rows(chunk));
  }
};

// The squared norm of the `diagonal_row` of a chunk's q or k, or of the one that is `later` rows on.
DEVICE float squared_norm(const Box* x, int later = 0) {
  float sums[2][2] = {};
  u32 first = matrix_row<false>(x, 0) + later * ROW_BYTES;
  pin(first);
  UNROLL for (int k_step = 0; k_step < KEY_SIZE / 16; ++k_step) {
    Fragments<FORMAT, 16> part;
    ldmatrix<false>(part.x, (first ^ k_step % 4 * 32) + k_step / 4 * BOX_BYTES);
    UNROLL for (int pair = 0; pair < 4; ++pair)
      add_dot(sums[pair % 2][pair / 2], part[pair], part[pair]);
  }
  const float upper = quad_sum(sums[0][0] + sums[0][1]), lower = quad_sum(sums[1][0] + sums[1][1]);
  return lane() % 2 ? lower : upper;
}
DEVICE float inverse_norm(float square) { return fast_rsqrt(square + NORM_EPSILON); }

// Of the `diagonal_row`: the factors that normalise q and k, the first with the scale.
struct Norms {
  float q, k;

  // Leaves K K^T in `kk`, and without TRANSITIONS leaves Q K^T running in `qk`.
  DEVICE Norms(const StatePass& state_pass, const Box* queries, const Box* keys, Accumulator<CHUNK>& qk,
               Accumulator<CHUNK>& kk)
      : q(state_pass.scale) {
    gemm<KEY_SIZE, FORMAT>(kk, OVERWRITE, k_major(keys), k_major(keys));
    if constexpr (!TRANSITIONS) {
      gemm<KEY_SIZE, FORMAT>(qk, OVERWRITE, k_major(queries), k_major(keys));
      if (state_pass.normalize) q *= inverse_norm(squared_norm(queries));
    }
    gemm_wait<!TRANSITIONS>(kk);
    const float square = diagonal(kk);
    k = state_pass.normalize ? inverse_norm(square) : 1;
  }

  DEVICE void fill(Factors& factors) const {
    factors.fill_query(diagonal_row(), q);
    factors.fill_key(diagonal_row(), k);
  }
};
DEVICE void keep_factors(Factors& kept, const Factors& factors) {
  bulk_store(kept.q_norm, address_of(factors.q_norm), sizeof(Factors) - GATE_BYTES);
}

DEVICE StateRows state_rows(const SchedulerParams& params, const StreamKScheduler& scheduler, int wg,
                            int later_heads = 0) {
  return {params, scheduler, scheduler.work_tile.state_tile / params.slices + later_heads,
          scheduler.work_tile.state_tile % params.slices * VALUE_SIZE + 64 * wg};
}

DEVICE State first_state(const SchedulerParams& params, const StreamKScheduler& scheduler, int wg) {
  if (!TRANSITIONS) return state_rows(params, scheduler, wg).first();
  State state;
  state.fill([&](int pair) -> Pair {
    const int diagonal = scheduler.work_tile.from_identity ? 64 * wg + own_row(pair % 2) : -1;
    return {float(own_column(pair) == diagonal), float(own_column(pair) + 1 == diagonal)};
  });
  return state;
}

DEVICE void store_last_state(const SchedulerParams& params, const StreamKScheduler& scheduler, int wg,
                             const State& state) {
  if (!TRANSITIONS) return state_rows(params, scheduler, wg).store_last(state);
  const i64 transition = i64(scheduler.work_tile.number) * params.state_tiles + scheduler.work_tile.state_tile;
  store_state_rows(
      params.transitions + ((2 * transition + scheduler.work_tile.from_identity) * VALUE_SIZE + 64 * wg) * KEY_SIZE,
      state);
}

// With TRANSITIONS, whether this block's work would be wasted. No segment needs the transition of the one that ends the
// state pass. F is stored as zero for the segment that opens it, if that is from a zero state, and where the decay
// alone makes it zero in float32. Unit keys cannot make it grow.
DEVICE bool skips_transition(const StatePass& state_pass, const StreamKScheduler& scheduler) {
  const UniformWorkTile work(state_pass.params, scheduler.work_tile);
  if (scheduler.work_tile.ends_sequence || work.chunks == 0) return true;
  if (!work.from_identity) return false;
  float log_decay = 0;
  for (int chunk = lane(); chunk < work.chunks; chunk += 32)
    log_decay += state_pass.factors[work.entry(chunk)].log_decay[CHUNK - 1];
  const bool from_zero = scheduler.work_tile.opens_sequence && scheduler.work_tile.first < 0;
  if (!ballot((warp_sum(log_decay) < FLOOR && state_pass.normalize) || from_zero)) return false;
  if (thread_index() < 2 * WARPGROUP)
    store_last_state(state_pass.params, scheduler, thread_index() / WARPGROUP, State{});
  return true;
}

// Moves a CTA on to its next work tile, if it has one. `Shared` has a `scheduler`, and the `barriers` that each work
// tile needs anew.
template <int THREADS, bool REVERSED, class Shared>
DEVICE bool next_work_tile(const StatePass& state_pass, Shared& shared, bool is_first) {
  const bool has_work =
      shared.scheduler.template next<THREADS, REVERSED, 2>(state_pass.params, is_first, shared.barriers);
  if (REPLAYS && has_work && shared.scheduler.work_tile.length == 0) return false;
  return has_work && !(TRANSITIONS && skips_transition(state_pass, shared.scheduler));
}

// The prologue of a kernel that has no work tiles.
template <int THREADS, class Barriers>
DEVICE void init_barriers(Barriers& barriers) {
  if (thread_index() == 0) {
    barriers.init();
    fence_async_proxy();
  }
  named_barrier_sync(OWN_BARRIERS, THREADS);
}

// What each role of a state pass knows of its work tile.
template <class Arguments, class Shared>
struct TileContext {
  const Arguments& args;
  const UniformWorkTile work;
  Shared& shared;

  DEVICE TileContext(const Arguments& args, Shared& shared)
      : args(args), work(args.state_pass.params, shared.scheduler.work_tile), shared(shared) {}
};

// Zeroes the tokens of a chunk's q and k from `rows` on. A whole warpgroup calls this.
DEVICE void clear_key_tails(Box* q, Box* k, int rows) {
  if (rows >= CHUNK) return;
  for (int wg = 0; wg < 2; ++wg) {
    clear_tail(q[wg], rows);
    clear_tail(k[wg], rows);
  }
  sync_warpgroup();
}
