// The products of channel_gradients.cu between decayed q or k [channels, tokens] and a gradient of pairs.
#pragma once
#include "channel_gates.cuh"

using DecayedHalf = Narrowed<FORMAT, CHUNK>;

// This warpgroup's half of q or k, transposed, times factors [channels, tokens].
template <class Function>
DEVICE DecayedHalf scaled(const Box& box, Function factors) {
  const auto x = load<true, FORMAT>(box);
  return narrowed<CHUNK>(EachRow{}, [&](int pair) { return x[pair] * factors(pair); });
}

// An operand, and the pairs that it multiplies.
template <class Pairs>
struct Term {
  DecayedHalf& x;
  Pairs pairs;
  Scale scale;  // of the pairs
};
template <class Pairs>
Term(DecayedHalf&, Pairs, Scale) -> Term<Pairs>;

// For factors that all tokens take around one point.
struct WholeProducts {
  template <class... Terms>
  DEVICE void sum(Accumulator<CHUNK>& d, Terms... terms) const {
    Into into = OVERWRITE;
    ((gemm(d, into, terms.x, terms.pairs, terms.x.scale * terms.scale), into = ADD), ...);
    gemm_wait<0>(d);
  }
};

// GEMMs for factors that are taken around the middle of each token's own block. A block of the operand reaches its own
// block of the result, and the later blocks if the pairs are K-major, or the earlier ones if they are MN_MAJOR. So the
// blocks come one at a time, farthest first, and before each, the sums that it reaches are taken to its middle. This
// takes no operand scales.
struct BlockProducts {
  bool one_middle;
  float steps[BLOCKS - 1][2];

  DEVICE BlockProducts(const Blocks& blocks, bool one_middle) : one_middle(one_middle) {
    UNROLL for (int i = 0; i < 2 * (BLOCKS - 1); ++i)
      steps[i / 2][i % 2] = blocks.step(i / 2, i % 2);
  }

  template <class... Terms>
  DEVICE void sum(Accumulator<CHUNK>& d, Terms... terms) const {
    if (SCALED || one_middle) return WholeProducts{}.sum(d, terms...);
    Accumulator<CHUNK> sums;
    add_blocks(d, sums, terms...);
  }

 private:
  // Adds the next block of each operand to the N columns of `sums` that it reaches. That finishes its own block of `d`.
  template <int N, bool MN_MAJOR, u32... BYTES, class... Others>
  DEVICE void add_blocks(Accumulator<CHUNK>& d, Accumulator<N>& sums, Term<Operand<MN_MAJOR, BYTES...>> first,
                         Others... others) const {
    constexpr int BLOCK = MN_MAJOR ? N / 16 - 1 : BLOCKS - N / 16;
    const auto add = [&](auto term, bool adds) {
      const u32 pairs = term.pairs.from_column(MN_MAJOR ? 0 : 16 * BLOCK).descriptor(BLOCK);
      wgmma<FORMAT, N, MN_MAJOR>(sums.x, term.x.x + 4 * BLOCK, pairs, adds);
    };
    if (N < CHUNK) sums.pin_all();
    (first.x.pin_all(), ..., others.x.pin_all());
    wgmma_fence();
    (add(first, N < CHUNK), ..., add(others, true));
    wgmma_commit();
    gemm_wait<0>(sums);
    // A plain copy would tie these registers to those of `d`, and the assembler would serialise all products.
    UNROLL for (int pair = 0; pair < 4; ++pair)
      d.set(4 * BLOCK + pair, sums[(MN_MAJOR ? 4 * BLOCK : 0) + pair] + Pair{0, 0});
    if constexpr (N > 16) {
      Accumulator<N - 16> rest;
      rest.fill(
          [&](int pair) { return sums[(MN_MAJOR ? 0 : 4) + pair] * steps[MN_MAJOR ? BLOCK - 1 : BLOCK][pair % 2]; });
      add_blocks(d, rest, first, others...);
    }
  }
};
