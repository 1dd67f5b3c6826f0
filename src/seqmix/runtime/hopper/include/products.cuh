// A warpgroup's products. Each `multiply` starts one group, and `finish` waits for groups in the order of their starts.
#pragma once
#include "tiles.cuh"

// A product's operand in shared memory. The sum runs along its rows, or DOWN its columns, and after 64 terms goes on
// TERM_BYTES later. A right operand that runs down and is wider than 64 goes on WIDTH_BYTES later.
template <bool DOWN, u32 TERM_BYTES, u32 WIDTH_BYTES = BOX_BYTES>
struct Operand {
  u32 first;  // a descriptor's lower word: the address and WIDTH_BYTES, each in 14 bits that count vectors

  DEVICE explicit Operand(u32 address) : first((address / 16 & 0x3fff) | WIDTH_BYTES / 16 << 16) {}
  // For the `step`-th 16 terms.
  DEVICE u32 descriptor(int step) const {
    return first + (step / 4 * TERM_BYTES + step % 4 * (DOWN ? 16 * ROW_BYTES : 32)) / 16;
  }
  // As a right operand, from a column on that is a multiple of 16. It must be 0 if the sum runs DOWN.
  DEVICE Operand from_column(int column) const {
    Operand rest = *this;
    rest.first += column * ROW_BYTES / 16;
    return rest;
  }
  // From a term on that is a multiple of 64.
  DEVICE Operand from_term(int term) const {
    Operand rest = *this;
    rest.first += term / 64 * TERM_BYTES / 16;
    return rest;
  }
  DEVICE Operand next_box() const {
    Operand next = *this;
    next.first += WIDTH_BYTES / 16;
    return next;
  }
};

// As a left operand `along(x)` is x and `down(x)` its transpose. As a right operand it is the other way round. Among
// boxes, the sum goes on STRIDE boxes later.
DEVICE auto along(const Box* x, int first_row = 0) {
  return Operand<false, BOX_BYTES>(address_of(x) + first_row * ROW_BYTES);
}
template <int STRIDE = 1>
DEVICE auto down(const Box* x) {
  return Operand<true, STRIDE * BOX_BYTES>(address_of(x));
}
template <int ROWS, int CHANNELS>
DEVICE auto along(const Tile<ROWS, CHANNELS>& x, int first_row = 0) {
  return Operand<false, sizeof(Slab<ROWS>)>(address_of(&x) + first_row * ROW_BYTES);
}
template <int ROWS, int CHANNELS>
DEVICE auto down(const Tile<ROWS, CHANNELS>& x, int first_slab = 0) {
  return Operand<true, 64 * ROW_BYTES, sizeof(Slab<ROWS>)>(address_of(&x.slabs[first_slab]));
}

enum Into { OVERWRITE, ADD };

template <int N, Format F, int TERMS, bool DOWN, u32... BYTES>
DEVICE void multiply(Accumulator<N>& d, Into into, Fragments<F, TERMS>& a, Operand<DOWN, BYTES...> b) {
  static_assert(TERMS % 16 == 0);
  a.pin_all();
  if (into == ADD) d.pin_all();
  begin_products();
  UNROLL for (int step = 0; step < TERMS / 16; ++step)
    wgmma<F, N, DOWN>(d.x, a.x + 4 * step, b.descriptor(step), into == ADD || step > 0);
  commit_products();
}

// One more term of a sum that is under way. It joins the group that the next `commit_products` closes.
template <int TERMS, Format F = BF16, int N, bool A_DOWN, u32... A_BYTES, bool B_DOWN, u32... B_BYTES>
DEVICE void append(Accumulator<N>& d, Into into, Operand<A_DOWN, A_BYTES...> a, Operand<B_DOWN, B_BYTES...> b) {
  static_assert(TERMS % 16 == 0);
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
template <int PENDING, class... Ready>
DEVICE void finish(Ready&... ready) {
  await_products<PENDING>();
  (ready.pin_all(), ...);
}
