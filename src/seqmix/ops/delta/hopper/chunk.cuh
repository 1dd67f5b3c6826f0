// What the delta rule's Hopper kernels share.
//
// A block's track is one slice of VALUE_SIZE channels of one value head. The state is held transposed, [V, K], in
// float32, and each of two warpgroups owns 64 of its value channels. TMA pads narrower heads with zeros. Raw q and k
// are the products' operands, in FORMAT. Norms, scale, beta and a decay per head multiply the results. operands.cuh
// rounds the other operands.
//
// With MAPS, a kernel finds a piece's affine map instead of its results. Even blocks start from a zero state, and odd
// ones from the identity with zero values.
#pragma once
#include "operands.cuh"
#include "states.cuh"

constexpr float NORM_EPSILON = 1e-6f;
// A log decay in base 2 below which the decay is zero in float32, whose least number is 2^-149.
constexpr float FLOOR = -160;
// Beta's gradient has two equal forms. One does not cancel when keys repeat, but divides by beta, which must exceed
// this.
constexpr float CLEAR_BETA = 1.f / 16;

// Per token of a chunk. `prepare_walks` writes the first two, and the forward the rest.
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
  // From a pair's two columns to `row`. Meaningless above the diagonal.
  DEVICE Pair pair_decay(float row_log_decay, int pair) const {
    const Pair columns = at_columns(log_decay, pair);
    return {fast_exp2(row_log_decay - columns.x), fast_exp2(row_log_decay - columns.y)};
  }
  DEVICE Pair pair_weight(int row, int pair) const {
    return pair_decay(log_decay[row], pair) * at_columns(writing, pair);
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
struct Units {
  float state, errors, scores;
};
static_assert(sizeof(Units) == UNITS_BYTES);

// The arguments that both directions have: see kernels.py.
struct Walk {
  FIELDS_OF_Walk;
};

// What a walk needs of its `Part` at every chunk.
struct Piece {
  const Course& course;
  int batch, start, length, tile_id, chunks, head, slice, key_head;
  bool from_identity;

  DEVICE Piece(const Course& course, const Part& part) : course(course) {
    batch = warp_uniform(part.batch);
    start = warp_uniform(part.start);
    length = warp_uniform(part.length);
    tile_id = warp_uniform(part.tile_id);
    chunks = (length + CHUNK - 1) / CHUNK;
    head = warp_uniform(part.track / course.slices);
    slice = warp_uniform(part.track % course.slices);
    key_head = warp_uniform(head / course.group);
    from_identity = MAPS && warp_uniform(part.from_identity);
  }
  DEVICE int rows(int chunk) const { return length - chunk * CHUNK; }
  // In scratch memory: of what the head's slices share, which the first keeps, and of what each has for itself.
  DEVICE i64 entry(int chunk) const { return i64(tile_id + chunk) * course.heads + head; }
  DEVICE i64 slice_entry(int chunk) const { return entry(chunk) * course.slices + slice; }
  DEVICE Position keys(int chunk) const { return {batch, start + chunk * CHUNK, key_head, 0}; }
  DEVICE Position values(int chunk, int half = 0) const {
    return {batch, start + chunk * CHUNK, head, VALUE_SIZE * slice + 64 * half};
  }
};

// Fills in the factors after the first two. The squared norms are the diagonals of Q Q^T and K K^T. Leaves the latter
// in `kk`, and without MAPS leaves Q K^T running in `qk`.
DEVICE void find_factors(const Walk& walk, Factors& factors, const Box* q, const Box* k, Accumulator<CHUNK>& qk,
                         Accumulator<CHUNK>& kk) {
  if constexpr (!MAPS) gemm<KEY_SIZE, FORMAT>(qk, OVERWRITE, k_major(q), k_major(q));
  gemm<KEY_SIZE, FORMAT>(kk, OVERWRITE, k_major(k), k_major(k));
  const int token = diagonal_row();
  const float running = factors.log_decay[token], beta = factors.beta[token];
  const float since_start = fast_exp2(running);
  const float until_end = fast_exp2(factors.log_decay[CHUNK - 1] - running);
  float q_norm = walk.scale;
  if constexpr (!MAPS) {
    gemm_wait<1>(qk);
    const float square = diagonal(qk);
    q_norm *= walk.normalize ? fast_rsqrt(square + NORM_EPSILON) : 1;
    pin(q_norm);
    gemm<KEY_SIZE, FORMAT>(qk, OVERWRITE, k_major(q), k_major(k));
  }
  gemm_wait<!MAPS>(kk);
  const float square = diagonal(kk);
  const float k_norm = walk.normalize ? fast_rsqrt(square + NORM_EPSILON) : 1;
  if (leads_diagonal_row()) {
    factors.q_norm[token] = q_norm;
    factors.k_norm[token] = k_norm;
    factors.writing[token] = beta * k_norm;
    factors.q_in[token] = q_norm * since_start;
    factors.k_in[token] = k_norm * since_start;
    factors.k_out[token] = beta * k_norm * until_end;
  }
}
DEVICE void keep_factors(Factors& kept, const Factors& factors) {
  bulk_store(kept.q_norm, address_of(factors.q_norm), sizeof(Factors) - GATE_BYTES);
}

DEVICE StateRows state_rows(const Course& course, const Tour& tour, int half) {
  return {course, tour, tour.part.track / course.slices, tour.part.track % course.slices * VALUE_SIZE + 64 * half};
}

DEVICE State first_state(const Course& course, const Tour& tour, int half) {
  if (!MAPS) return state_rows(course, tour, half).first();
  State state;
  state.fill([&](int pair) -> Pair {
    const int diagonal = tour.part.from_identity ? 64 * half + own_row(pair % 2) : -1;
    return {float(own_column(pair) == diagonal), float(own_column(pair) + 1 == diagonal)};
  });
  return state;
}

DEVICE void store_last_state(const Course& course, const Tour& tour, int half, const State& state) {
  if (!MAPS) return state_rows(course, tour, half).store_last(state);
  const i64 map = i64(tour.part.number) * course.tracks + tour.part.track;
  store_map_rows(course.maps + ((2 * map + tour.part.from_identity) * VALUE_SIZE + 64 * half) * KEY_SIZE, state);
}

// With MAPS, whether this block's work would be wasted. No piece needs the map of the one that ends the walk. F is
// stored as zero for the piece that opens it, if that is from a zero state, and where the decay alone makes it zero in
// float32. Unit keys cannot make it grow.
DEVICE bool skips_map(const Walk& walk, const Tour& tour) {
  const Piece piece(walk.course, tour.part);
  if (tour.part.ends_walk || piece.chunks == 0) return true;
  if (!piece.from_identity) return false;
  float log_decay = 0;
  for (int chunk = lane(); chunk < piece.chunks; chunk += 32)
    log_decay += walk.factors[piece.entry(chunk)].log_decay[CHUNK - 1];
  const bool from_zero = tour.part.opens_walk && tour.part.first < 0;
  if (!ballot((warp_sum(log_decay) < FLOOR && walk.normalize) || from_zero)) return false;
  if (thread_index() < 2 * WARPGROUP) store_last_state(walk.course, tour, thread_index() / WARPGROUP, State{});
  return true;
}

// Moves a block on to its next part, if it has one. `Shared` has a `tour`, and the `barriers` that each part needs
// anew.
template <int THREADS, bool REVERSED, class Shared>
DEVICE bool next_part(const Walk& walk, Shared& shared, bool is_first) {
  const bool has_part = shared.tour.template next<THREADS, REVERSED, 2>(walk.course, is_first, shared.barriers);
  return has_part && !(MAPS && skips_map(walk, shared.tour));
}
