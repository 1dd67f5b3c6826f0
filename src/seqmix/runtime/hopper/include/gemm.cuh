// A warpgroup's GEMMs. Each `gemm` commits one group of wgmma instructions, and `gemm_wait` waits for groups in that
// order.
#pragma once
#include "tiles.cuh"

// The descriptor of an operand in shared memory. The GEMM's K axis runs along the operand's rows, or down its columns
// if it is MN_MAJOR, and goes on TERM_BYTES later after every 64 terms. An MN-major B operand that is wider than 64
// goes on WIDTH_BYTES later.
template <bool MN_MAJOR, u32 TERM_BYTES, u32 WIDTH_BYTES = BOX_BYTES>
struct Operand {
  u32 first;  // a descriptor's lower word: the address and WIDTH_BYTES, each in 14 bits that count vectors

  DEVICE explicit Operand(u32 address) : first((address / 16 & 0x3fff) | WIDTH_BYTES / 16 << 16) {}
  // The descriptor of the `k_step`-th 16 terms.
  DEVICE u32 descriptor(int k_step) const {
    return first + (k_step / 4 * TERM_BYTES + k_step % 4 * (MN_MAJOR ? 16 * ROW_BYTES : 32)) / 16;
  }
  // The B operand from `column` on, which must be a multiple of 16, and 0 if the operand is MN-major.
  DEVICE Operand from_column(int column) const {
    Operand rest = *this;
    rest.first += column * ROW_BYTES / 16;
    return rest;
  }
  // The operand from `term` on along the K axis, which must be a multiple of 64.
  DEVICE Operand from_term(int term) const {
    Operand rest = *this;
    rest.first += term / 64 * TERM_BYTES / 16;
    return rest;
  }
  DEVICE Operand next_box(int boxes = 1) const {
    Operand next = *this;
    next.first += boxes * WIDTH_BYTES / 16;
    return next;
  }
};

// As the A operand, `k_major(x)` is x and `mn_major(x)` is its transpose. As the B operand it is the other way round.
// Among boxes, the K axis goes on STRIDE boxes later.
DEVICE auto k_major(const Box* x, int first_row = 0) {
  return Operand<false, BOX_BYTES>(address_of(x) + first_row * ROW_BYTES);
}
template <int STRIDE = 1>
DEVICE auto mn_major(const Box* x) {
  return Operand<true, STRIDE * BOX_BYTES>(address_of(x));
}
template <int ROWS, int CHANNELS>
DEVICE auto k_major(const Tile<ROWS, CHANNELS>& x, int first_row = 0) {
  return Operand<false, sizeof(Slab<ROWS>)>(address_of(&x) + first_row * ROW_BYTES);
}
template <int ROWS, int CHANNELS>
DEVICE auto mn_major(const Tile<ROWS, CHANNELS>& x, int first_slab = 0) {
  return Operand<true, 64 * ROW_BYTES, sizeof(Slab<ROWS>)>(address_of(&x.slabs[first_slab]));
}

enum Into { OVERWRITE, ADD };

template <int N, Format F, int TERMS, bool MN_MAJOR, u32... BYTES>
DEVICE void gemm(Accumulator<N>& d, Into into, Fragments<F, TERMS>& a, Operand<MN_MAJOR, BYTES...> b) {
  static_assert(TERMS % 16 == 0);
  a.pin_all();
  if (into == ADD) d.pin_all();
  wgmma_fence();
  UNROLL for (int k_step = 0; k_step < TERMS / 16; ++k_step) {
    const bool adds = into == ADD || k_step > 0;
    wgmma<F, (N < 256 ? N : 256), MN_MAJOR>(d.x, a.x + 4 * k_step, b.descriptor(k_step), adds);
    if constexpr (N > 256) {  // which is the most that one instruction takes
      static_assert(MN_MAJOR);
      wgmma<F, N - 256, MN_MAJOR>(d.x + 128, a.x + 4 * k_step, b.next_box(4).descriptor(k_step), adds);
    }
  }
  wgmma_commit();
}

// Adds one more GEMM to an accumulator that is in flight. It joins the group that the next `wgmma_commit` closes.
template <int TERMS, Format F = BF16, int N, bool A_MN_MAJOR, u32... A_BYTES, bool B_MN_MAJOR, u32... B_BYTES>
DEVICE void gemm_append(Accumulator<N>& d, Into into, Operand<A_MN_MAJOR, A_BYTES...> a,
                        Operand<B_MN_MAJOR, B_BYTES...> b) {
  static_assert(TERMS % 16 == 0);
  UNROLL for (int k_step = 0; k_step < TERMS / 16; ++k_step)
    wgmma<F, N, A_MN_MAJOR, B_MN_MAJOR>(d.x, a.descriptor(k_step), b.descriptor(k_step), into == ADD || k_step > 0);
}
template <int TERMS, Format F = BF16, int N, class A, class B>
DEVICE void gemm(Accumulator<N>& d, Into into, A a, B b) {
  if (into == ADD) d.pin_all();
  wgmma_fence();
  gemm_append<TERMS, F>(d, into, a, b);
  wgmma_commit();
}

// Has these tiles found before whatever follows. The compiler would put their arithmetic off until after a wait, where
// no GEMM hides it.
template <class... Tiles>
DEVICE void evaluate(Tiles&... tiles) {
  (tiles.pin_all(), ...);
  schedule_barrier();
}

// Waits for all but the last PENDING groups. Name the accumulators that this makes ready.
template <int PENDING, class... Ready>
DEVICE void gemm_wait(Ready&... ready) {
  wgmma_wait<PENDING>();
  (ready.pin_all(), ...);
}
