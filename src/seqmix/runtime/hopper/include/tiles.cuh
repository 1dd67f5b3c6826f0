// Matrices in shared memory and in a warpgroup's registers.
#pragma once
#include "arrays.cuh"
#include "threads.cuh"

// ---- Shared memory

// Rows of 64 elements of 16 bits. A row's eight vectors are permuted by XOR with the row's number: the 128-byte
// swizzle, which TMA writes and the tensor cores read, and which keeps any eight rows in different banks.
constexpr u32 ROW_BYTES = 128;
template <int ROWS>
struct alignas(1024) Slab {
  static_assert(ROWS % 8 == 0, "the swizzle repeats every eight rows");
  static_assert(ROWS <= 256, "the most that one TMA instruction moves");
  Vector vectors[ROWS][8];
  DEVICE Vector& at(int row, int vector) { return vectors[row][vector ^ row % 8]; }
};
using Box = Slab<64>;
constexpr u32 BOX_BYTES = sizeof(Box);
static_assert(BOX_BYTES == 64 * ROW_BYTES);

// Rows of any width, as slabs of 64 channels.
template <int ROWS, int CHANNELS>
struct Tile {
  static constexpr int SLABS = (CHANNELS + 63) / 64;
  Slab<ROWS> slabs[SLABS];
};

// ---- Registers

// A thread holds two rows, and in each a pair of neighbours out of every eight columns. Its pair p is in row
// `own_row(p % 2)` and starts at `own_column(p)`.
DEVICE int own_row(int lower) { return 16 * warp() + lane() / 4 + 8 * lower; }
DEVICE int own_column(int pair) { return 8 * (pair / 2) + 2 * (lane() % 4); }

// [64, N] in float32: what a product adds to.
template <int N>
struct Accumulator {
  static constexpr int PAIRS = N / 4;
  float x[N / 2];
  DEVICE Pair operator[](int pair) const { return {x[2 * pair], x[2 * pair + 1]}; }
  DEVICE void set(int pair, Pair value) {
    x[2 * pair] = value.x;
    x[2 * pair + 1] = value.y;
  }
  template <class Function>
  DEVICE void fill(Function of_pair) {
    UNROLL for (int pair = 0; pair < PAIRS; ++pair)
      set(pair, of_pair(pair));
  }
  DEVICE void pin_all() {
    UNROLL for (int i = 0; i < N / 2; ++i)
      pin(x[i]);
  }
};

// [64, N] in 16 bits, in the same order: a product's left operand.
template <Format F, int N>
struct Fragments {
  u32 x[N / 4];
  DEVICE Pair operator[](int pair) const {
    if constexpr (F == FP16)
      return widen_fp16(x[pair]);
    else
      return {as_float(x[pair] << 16), as_float(x[pair] & 0xffff0000)};
  }
  DEVICE void pin_all() {
    UNROLL for (int i = 0; i < N / 4; ++i)
      pin(x[i]);
  }
};

template <Format F, int N, class Function>
DEVICE Fragments<F, N> fragments(Function of_pair) {
  Fragments<F, N> result;
  UNROLL for (int pair = 0; pair < N / 4; ++pair) {
    const Pair value = of_pair(pair);
    result.x[pair] = pack<F>(value.x, value.y);
  }
  return result;
}
template <Format F, int N>
DEVICE Fragments<F, N> to_fragments(const Accumulator<N>& a) {
  return fragments<F, N>([&](int pair) { return a[pair]; });
}

DEVICE Pair operator+(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
DEVICE Pair operator-(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
DEVICE Pair operator*(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }
DEVICE Pair operator*(Pair a, float b) { return {a.x * b, a.y * b}; }
DEVICE void add_dot(float& sum, Pair a, Pair b) {
  sum += a.x * b.x;
  sum += a.y * b.y;
}

// The entries of a vector in shared memory at a pair's two columns.
DEVICE Pair at_columns(const float* vector, int pair) {
  return *reinterpret_cast<const Pair*>(vector + own_column(pair));
}
// Such a vector in registers, so that it can be loaded ahead of a GEMM. Both are indexed by pair.
template <int N>
struct ByColumn {
  Pair x[N / 8];
  DEVICE explicit ByColumn(const float* vector) {
    UNROLL for (int i = 0; i < N / 8; ++i)
      x[i] = at_columns(vector, 2 * i);
  }
  DEVICE Pair operator[](int pair) const { return x[pair / 2]; }
};
struct ByRow {
  float x[2];
  DEVICE explicit ByRow(const float* vector) : x{vector[own_row(0)], vector[own_row(1)]} {}
  DEVICE float operator[](int pair) const { return x[pair % 2]; }
};
// A pair with zeros where its column is after `last_column`.
DEVICE Pair up_to(int last_column, int pair, Pair value) {
  return {own_column(pair) <= last_column ? value.x : 0, own_column(pair) < last_column ? value.y : 0};
}

// How far below the diagonal a pair's first element is. Pinned, or masks would be found ahead of a loop and fill
// registers.
struct Depth {
  u32 first = own_row(0) - own_column(0);
  DEVICE Depth() { pin(first); }
  DEVICE int operator[](int pair) const { return first + 8 * (pair % 2 - pair / 2); }
  // A pair with zeros where it lies less deep.
  DEVICE Pair at_least(int depth, int pair, Pair value) const {
    const int least = depth - 8 * (pair % 2 - pair / 2);
    return {int(first) >= least ? value.x : 0, int(first) > least ? value.y : 0};
  }
};
// The mask of a pair of 16-bit elements.
DEVICE u32 pair_mask(bool first, bool second) { return (first ? 0xffff : 0) | (second ? 0xffff0000 : 0); }

// Over the four threads that share a row.
DEVICE float quad_sum(float x) {
  x += shuffle_xor(x, 1);
  return x + shuffle_xor(x, 2);
}
DEVICE float quad_max(float x) {
  x = fmaxf(x, shuffle_xor(x, 1));
  return fmaxf(x, shuffle_xor(x, 2));
}
// Into `sums` [64], from this thread's shares of its two rows.
DEVICE void store_row_sums(float* sums, const float (&rows)[2]) {
  UNROLL for (int i = 0; i < 2; ++i) {
    const float sum = quad_sum(rows[i]);
    if (lane() % 4 == 0) sums[own_row(i)] = sum;
  }
}

// A thread keeps one half of its columns, and adds to them its partner's share.
template <int KEPT>
DEVICE void halve_columns(float (&x)[16]) {
  const bool upper = lane() & 2 * KEPT;
  UNROLL for (int i = 0; i < KEPT; ++i) {
    const float low = x[i], high = x[i + KEPT];
    x[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, 2 * KEPT);
  }
}
// Sums over this warp's 16 rows, into `sums` [64]. `x` holds this thread's own two rows already added.
DEVICE void store_column_sums(float* sums, float (&x)[16], bool add = false) {
  halve_columns<8>(x);
  halve_columns<4>(x);
  halve_columns<2>(x);
  Pair& own = *reinterpret_cast<Pair*>(sums + 2 * lane());
  own = add ? own + Pair{x[0], x[1]} : Pair{x[0], x[1]};
}

// The diagonal's entry in this thread's `diagonal_row`. Two threads have each row.
DEVICE int diagonal_row() {
  u32 thread = thread_index();
  pin(thread);
  return thread / 32 % 4 * 16 + thread % 32 / 4 + thread % 2 * 8;
}
DEVICE bool leads_diagonal_row() { return lane() % 4 < 2; }
DEVICE constexpr bool may_hold_diagonal(int pair) { return pair % 4 == 0 || pair % 4 == 3; }
// The diagonal's entries in this thread's two rows, which only the row's thread number `lane() / 8` has.
DEVICE Pair diagonal_pair(const Accumulator<64>& a) {
  float rows[2] = {};
  UNROLL for (int i = 0; i < 8; ++i) {
    const Pair pair = a[i / 2 * 4 + i % 2 * 3];
    float own = lane() / 4 % 2 ? pair.y : pair.x;
    pin(own);  // or the choice among the warps would be a chain of branches
    rows[i % 2] = i < 2 || warp() == i / 2 ? own : rows[i % 2];
  }
  return {rows[0], rows[1]};
}
DEVICE void store_diagonal(float* vector, Pair entries) {
  if (lane() % 4 != lane() / 8) return;
  vector[own_row(0)] = entries.x;
  vector[own_row(1)] = entries.y;
}
DEVICE float diagonal(const Accumulator<64>& a) {
  const Pair entries = diagonal_pair(a);
  const int holder = lane() / 4 * 4 + lane() / 8;
  const float upper = from_lane(entries.x, holder), lower = from_lane(entries.y, holder);
  return lane() % 2 ? lower : upper;
}

// ---- Between the two

// Where this lane points for the `k_step`-th 16 columns of the registers' matrix.
template <bool TRANSPOSED>
DEVICE u32 matrix_row(const Box* boxes, int k_step) {
  const u32 row = TRANSPOSED ? lane() / 16 * 8 + lane() % 8 : 16 * warp() + lane() % 16;
  const u32 vector = TRANSPOSED ? 2 * warp() + lane() / 8 % 2 : 2 * (k_step % 4) + lane() / 16;
  return address_of(boxes) + (TRANSPOSED ? k_step * 16 * ROW_BYTES : k_step / 4 * BOX_BYTES) + row * ROW_BYTES +
         (vector ^ lane() % 8) * 16;
}
template <bool TRANSPOSED = false, Format F = BF16, int N = 64>
DEVICE Fragments<F, N> load(const Box& box) {
  Fragments<F, N> result;
  UNROLL for (int k_step = 0; k_step < N / 16; ++k_step)
    ldmatrix<TRANSPOSED>(result.x + 4 * k_step, matrix_row<TRANSPOSED>(&box, k_step));
  return result;
}
template <bool TRANSPOSED = false, Format F, int N>
DEVICE void store(Box* boxes, const Fragments<F, N>& f, int first_column = 0) {
  UNROLL for (int k_step = 0; k_step < N / 16; ++k_step)
    stmatrix<TRANSPOSED>(matrix_row<TRANSPOSED>(boxes, first_column / 16 + k_step), f.x + 4 * k_step);
}

// A warpgroup's 64 rows of a tile, from `first_row` on.
template <Format F, int ROWS, int N>
DEVICE Fragments<F, N> load_rows(const Tile<ROWS, N>& tile, int first_row = 0) {
  Fragments<F, N> result;
  UNROLL for (int k_step = 0; k_step < N / 16; ++k_step) {
    const Box* rows = reinterpret_cast<const Box*>(tile.slabs[k_step / 4].vectors[first_row]);
    ldmatrix<false>(result.x + 4 * k_step, matrix_row<false>(rows, k_step % 4));
  }
  return result;
}

// Float32 numbers for 64 rows and 8 columns, in the order of the accumulators.
struct EightColumns {
  Quad quads[WARPGROUP];

  DEVICE Quad& own() { return quads[thread_index() % WARPGROUP]; }
};
template <int N>
DEVICE void write_columns(EightColumns* to, const Accumulator<N>& a) {
  UNROLL for (int i = 0; i < N / 8; ++i)
    to[i].own() = {a.x[4 * i], a.x[4 * i + 1], a.x[4 * i + 2], a.x[4 * i + 3]};
}

template <int N>
DEVICE void add_columns(Accumulator<N>& a, EightColumns* from) {
  UNROLL for (int i = 0; i < N / 8; ++i) {
    const Quad x = from[i].own();
    a.set(2 * i, a[2 * i] + Pair{x.a, x.b});
    a.set(2 * i + 1, a[2 * i + 1] + Pair{x.c, x.d});
  }
}

// ---- From registers straight to global memory

// The four threads of a row swap words: thread t gets word t of each.
DEVICE Vector transposed(Vector x) {
  UNROLL for (int bit = 1; bit <= 2; bit *= 2) {
    const bool upper = lane() & bit;
    UNROLL for (int low = 0; low < 4; ++low) {
      if (low & bit) continue;
      const u32 theirs = shuffle_xor(upper ? x.words[low] : x.words[low + bit], bit);
      x.words[low] = upper ? theirs : x.words[low];
      x.words[low + bit] = upper ? x.words[low + bit] : theirs;
    }
  }
  return x;
}

// Stores the first `columns` columns of one of this thread's two rows, times a factor, unless `row` is null.
template <Format F, int N>
DEVICE void store_row(Vector* row, int columns, const Accumulator<N>& a, int lower, float factor) {
  static_assert(N % 32 == 0);
  UNROLL for (int eight = 0; eight < N / 8; eight += 4) {
    Vector own;
    UNROLL for (int i = 0; i < 4; ++i) {
      const Pair pair = a[2 * (eight + i) + lower] * factor;
      own.words[i] = pack<F>(pair.x, pair.y);
    }
    const Vector whole = transposed(own);
    if (row && 8 * (eight + int(lane() % 4)) < columns) row[eight + lane() % 4] = whole;
  }
}

// Stores the first `rows` rows and `columns` columns, 16 bytes at a time. `stride` counts vectors.
template <Format F, int N>
DEVICE void store_rows(Vector* first, i64 stride, int rows, int columns, const Fragments<F, N>& f) {
  static_assert(N % 16 == 0);
  constexpr int EIGHTS = N / 8;  // a thread has one word of each, in its upper row and then in its lower
  UNROLL for (int word = 0; word < 2 * EIGHTS; word += 4) {
    Vector own;
    UNROLL for (int i = 0; i < 4; ++i)
      own.words[i] = f.x[(word + i) % EIGHTS * 2 + (word + i) / EIGHTS];
    const Vector whole = transposed(own);
    const bool lower = word >= EIGHTS || (word + 3 >= EIGHTS && word + lane() % 4 >= EIGHTS);
    const int eight = word + lane() % 4 - (lower ? EIGHTS : 0);
    if (own_row(lower) < rows && (columns >= N || 8 * eight < columns)) first[own_row(lower) * stride + eight] = whole;
  }
}
