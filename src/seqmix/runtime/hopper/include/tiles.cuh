// Matrices of 64 rows in shared memory and in a warpgroup's registers, and their products.
#pragma once
#include "ptx.cuh"

constexpr int WARPGROUP = 128;
constexpr float LOG2_E = 1.4426950408889634f;

DEVICE u32 lane() { return thread_index() % 32; }
DEVICE u32 warp() { return thread_index() / 32 % 4; }  // within its warpgroup
DEVICE int warpgroup() { return warp_uniform(thread_index() / WARPGROUP); }
DEVICE bool leads_warpgroup() { return thread_index() % WARPGROUP == 0; }
DEVICE bool leads_warp(u32 number) { return thread_index() == 32 * number; }  // of the block's
DEVICE void sync_warpgroup() { sync_threads(1 + thread_index() / WARPGROUP, WARPGROUP); }

// An element of an array whose format is known only at run time.
DEVICE float number_at(const void* numbers, Format format, int i) {
  if (format == FP32) return static_cast<const float*>(numbers)[i];
  const u32 bits = static_cast<const unsigned short*>(numbers)[i];
  return format == FP16 ? widen_halves(bits).x : as_float(bits << 16);
}

// ---- Shared memory

// 64 x 64 elements of 16 bits. A row's eight vectors are permuted by XOR with the row's number: the 128-byte swizzle,
// which the copy engine writes and the tensor cores read, and which keeps any eight rows in different banks.
struct alignas(1024) Box {
  Vector vectors[64][8];
  DEVICE Vector& at(int row, int vector) { return vectors[row][vector ^ row % 8]; }
};
constexpr u32 BOX_BYTES = sizeof(Box);

// A product's operand in shared memory. The sum runs along the boxes' rows, or DOWN their columns, and after 64 terms
// goes on in the box STRIDE boxes later. A right operand wider than 64 goes on in the next box.
template <bool DOWN, int STRIDE> struct Operand {
  u32 first;
  DEVICE explicit Operand(u32 address) : first((address >> 4 & 0x3fff) | BOX_BYTES >> 4 << 16) {}
  DEVICE u32 descriptor(int step) const {
    return first + (step / 4 * STRIDE * BOX_BYTES + step % 4 * (DOWN ? 16 * 128 : 32)) / 16;
  }
  DEVICE Operand next_box() const {
    Operand next = *this;
    return next.first += BOX_BYTES / 16, next;
  }
};
// As a left operand `along(x)` is x and `down(x)` its transpose. As a right operand it is the other way round.
template <int STRIDE = 1> DEVICE auto along(const Box* x, int first_row = 0) {
  return Operand<false, STRIDE>(address_of(x) + first_row * 128);
}
template <int STRIDE = 1> DEVICE auto down(const Box* x) { return Operand<true, STRIDE>(address_of(x)); }

// ---- Registers

// A thread holds two rows, and in each a pair of neighbours out of every eight columns. Its pair p is in row
// `own_row(p % 2)` and starts at `own_column(p)`.
DEVICE int own_row(int half) { return 16 * warp() + lane() / 4 + 8 * half; }
DEVICE int own_column(int pair) { return 8 * (pair / 2) + 2 * (lane() % 4); }

// [64, N] in float32: what a product adds to.
template <int N> struct Accumulator {
  static constexpr int PAIRS = N / 4;
  float x[N / 2];
  DEVICE Pair operator[](int pair) const { return {x[2 * pair], x[2 * pair + 1]}; }
  DEVICE void set(int pair, Pair value) { x[2 * pair] = value.x, x[2 * pair + 1] = value.y; }
  template <class Function> DEVICE void fill(Function of_pair) {
    UNROLL for (int pair = 0; pair < PAIRS; ++pair) set(pair, of_pair(pair));
  }
  DEVICE void pin_all() { UNROLL for (int i = 0; i < N / 2; ++i) pin(x[i]); }
};

// [64, N] in 16 bits, in the same order: a product's left operand.
template <Format F, int N> struct Fragments {
  u32 x[N / 4];
  DEVICE Pair operator[](int pair) const {
    if constexpr (F == FP16) return widen_halves(x[pair]);
    else return {as_float(x[pair] << 16), as_float(x[pair] & 0xffff0000)};
  }
  DEVICE void pin_all() { UNROLL for (int i = 0; i < N / 4; ++i) pin(x[i]); }
};

template <Format F, int N, class Function> DEVICE Fragments<F, N> fragments(Function of_pair) {
  Fragments<F, N> result;
  UNROLL for (int pair = 0; pair < N / 4; ++pair) {
    const Pair value = of_pair(pair);
    result.x[pair] = pack<F>(value.x, value.y);
  }
  return result;
}
template <Format F, int N> DEVICE Fragments<F, N> rounded(const Accumulator<N>& a) {
  return fragments<F, N>([&](int pair) { return a[pair]; });
}

DEVICE Pair operator+(Pair a, Pair b) { return {a.x + b.x, a.y + b.y}; }
DEVICE Pair operator-(Pair a, Pair b) { return {a.x - b.x, a.y - b.y}; }
DEVICE Pair operator*(Pair a, Pair b) { return {a.x * b.x, a.y * b.y}; }
DEVICE Pair operator*(Pair a, float b) { return {a.x * b, a.y * b}; }
DEVICE void add_dot(float& sum, Pair a, Pair b) { sum += a.x * b.x, sum += a.y * b.y; }

// The entries of a vector in shared memory at a pair's two columns.
DEVICE Pair at_columns(const float* vector, int pair) { return *reinterpret_cast<const Pair*>(vector + own_column(pair)); }
// A pair with zeros where its column is after `last_column`.
DEVICE Pair up_to(int last_column, int pair, Pair value) {
  return {own_column(pair) <= last_column ? value.x : 0, own_column(pair) < last_column ? value.y : 0};
}

// How far below the diagonal a pair's first element is. Pinned, or masks would be found ahead of a loop and fill registers.
struct Depth {
  u32 first = own_row(0) - own_column(0);
  DEVICE Depth() { pin(first); }
  DEVICE int operator[](int pair) const { return first + 8 * (pair % 2 - pair / 2); }
};
// The mask of a pair of 16-bit elements.
DEVICE u32 halves(bool first, bool second) { return (first ? 0xffff : 0) | (second ? 0xffff0000 : 0); }

// Over the four threads that share a row.
DEVICE float row_sum(float x) { return x += shuffle_xor(x, 1), x + shuffle_xor(x, 2); }
DEVICE float row_max(float x) { return x = fmaxf(x, shuffle_xor(x, 1)), fmaxf(x, shuffle_xor(x, 2)); }
DEVICE float warp_sum(float x) {
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) x += shuffle_xor(x, lanes);
  return x;
}
// Into `sums` [64], from this thread's shares of its two rows.
DEVICE void store_row_sums(float* sums, const float (&rows)[2]) {
  UNROLL for (int i = 0; i < 2; ++i) {
    const float sum = row_sum(rows[i]);
    if (lane() % 4 == 0) sums[own_row(i)] = sum;
  }
}

// A thread keeps half of its columns, and adds to them its partner's share.
template <int KEPT> DEVICE void halve_columns(float (&x)[16]) {
  const bool upper = lane() & 2 * KEPT;
  UNROLL for (int i = 0; i < KEPT; ++i) {
    const float low = x[i], high = x[i + KEPT];
    x[i] = (upper ? high : low) + shuffle_xor(upper ? low : high, 2 * KEPT);
  }
}
// Sums over this warp's 16 rows, into `sums` [64]. `x` holds this thread's own two rows already added.
DEVICE void store_column_sums(float* sums, float (&x)[16], bool add = false) {
  halve_columns<8>(x), halve_columns<4>(x), halve_columns<2>(x);
  Pair& own = *reinterpret_cast<Pair*>(sums + 2 * lane());
  own = add ? own + Pair{x[0], x[1]} : Pair{x[0], x[1]};
}

// This warp's 16 x 16 block on the diagonal.
DEVICE Accumulator<16> diagonal_block(const Accumulator<64>& a) {
  Accumulator<16> block;
  UNROLL for (int i = 0; i < 8; ++i)
    block.x[i] = warp() < 2 ? (warp() == 0 ? a.x[i] : a.x[8 + i]) : (warp() == 2 ? a.x[16 + i] : a.x[24 + i]);
  return block;
}
// The diagonal's entry in one of this thread's rows. Only a thread that `holds_diagonal` has it.
DEVICE bool holds_diagonal() { return lane() % 4 == lane() / 8; }
DEVICE float diagonal(const Accumulator<64>& a, int half) {
  const Pair pair = diagonal_block(a)[3 * half];
  return lane() / 4 % 2 ? pair.y : pair.x;
}

// ---- Between the two

// Where this lane points for the `step`-th 16 columns of the registers' matrix.
template <bool TRANSPOSED> DEVICE u32 matrix_row(const Box* boxes, int step) {
  const u32 row = TRANSPOSED ? lane() / 16 * 8 + lane() % 8 : 16 * warp() + lane() % 16;
  const u32 vector = TRANSPOSED ? 2 * warp() + lane() / 8 % 2 : 2 * (step % 4) + lane() / 16;
  return address_of(boxes) + (TRANSPOSED ? step * 16 * 128 : step / 4 * BOX_BYTES) + row * 128 + (vector ^ lane() % 8) * 16;
}
template <bool TRANSPOSED = false, Format F = BF16, int N = 64> DEVICE Fragments<F, N> load(const Box& box) {
  Fragments<F, N> result;
  UNROLL for (int step = 0; step < N / 16; ++step) load_matrices<TRANSPOSED>(result.x + 4 * step, matrix_row<TRANSPOSED>(&box, step));
  return result;
}
template <bool TRANSPOSED = false, Format F, int N> DEVICE void store(Box* boxes, const Fragments<F, N>& f, int first_column = 0) {
  UNROLL for (int step = 0; step < N / 16; ++step)
    store_matrices<TRANSPOSED>(matrix_row<TRANSPOSED>(boxes, first_column / 16 + step), f.x + 4 * step);
}

// ---- Products. Each call starts one group, and `finish` waits for groups in the order in which they were started.

enum Into { OVERWRITE, ADD };

template <int N, Format F, int TERMS, bool DOWN, int STRIDE>
DEVICE void multiply(Accumulator<N>& d, Into into, Fragments<F, TERMS>& a, Operand<DOWN, STRIDE> b) {
  a.pin_all();
  if (into == ADD) d.pin_all();
  begin_products();
  UNROLL for (int step = 0; step < TERMS / 16; ++step) {
    const bool add = into == ADD || step > 0;
    wgmma<F, N < 128 ? N : 128, DOWN>(d.x, a.x + 4 * step, b.descriptor(step), add);
    if constexpr (N > 128) wgmma<F, N - 128, DOWN>(d.x + 64, a.x + 4 * step, b.descriptor(step) + 2 * BOX_BYTES / 16, add);
  }
  commit_products();
}

// One more term of a sum that is under way. It joins the group that the next `commit_products` closes.
template <int TERMS, Format F = BF16, int N, bool A_DOWN, int A_STRIDE, bool B_DOWN, int B_STRIDE>
DEVICE void append(Accumulator<N>& d, Into into, Operand<A_DOWN, A_STRIDE> a, Operand<B_DOWN, B_STRIDE> b) {
  UNROLL for (int step = 0; step < TERMS / 16; ++step)
    wgmma<F, N, A_DOWN, B_DOWN>(d.x, a.descriptor(step), b.descriptor(step), into == ADD || step > 0);
}
template <int TERMS, Format F = BF16, int N, class A, class B>
DEVICE void multiply(Accumulator<N>& d, Into into, A a, B b) {
  if (into == ADD) d.pin_all();
  begin_products();
  append<TERMS, F>(d, into, a, b);
  commit_products();
}

// Waits for all but the last PENDING groups. Name the accumulators that this makes ready.
template <int PENDING, class... Ready> DEVICE void finish(Ready&... ready) {
  await_products<PENDING>();
  (ready.pin_all(), ...);
}
