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

// For factors that all tokens take around one point.
struct WholeProducts {
  static constexpr bool ADDS = true;  // whether it can add to an earlier product

  template <class Pairs>
  DEVICE void start(Accumulator<CHUNK>& d, Into into, DecayedHalf& x, Pairs pairs, Unit unit) const {
    multiply(d, into, x, pairs, unit);
  }
};

// For factors around the middle of each token's own block. A block of the operand reaches its own block of the result,
// and the later ones along the pairs or the earlier ones DOWN them. So the blocks come one at a time, farthest first, and
// before each, the sums that it reaches are taken to its middle.
struct BlockProducts {
  static constexpr bool ADDS = false;
  float steps[BLOCKS - 1][2];

  DEVICE explicit BlockProducts(const Blocks& blocks) {
    UNROLL for (int i = 0; i < 2 * (BLOCKS - 1); ++i) steps[i / 2][i % 2] = blocks.step(i / 2, i % 2);
  }

  template <class Pairs>
  DEVICE void start(Accumulator<CHUNK>& d, Into, DecayedHalf& x, Pairs pairs, Unit unit) const {
    Accumulator<CHUNK> sums;
    add_blocks(d, sums, x, pairs);
    if constexpr (SCALED) d.fill([&](int pair) { return d[pair] * unit.rows[pair % 2]; });
  }

  // Adds the next block of `x` to the N columns of `sums` that it reaches. That finishes its own block of `d`.
  template <int N, bool DOWN, u32... BYTES>
  DEVICE void add_blocks(Accumulator<CHUNK>& d, Accumulator<N>& sums, DecayedHalf& x, Operand<DOWN, BYTES...> pairs) const {
    constexpr int BLOCK = DOWN ? N / 16 - 1 : BLOCKS - N / 16;
    if (N < CHUNK) sums.pin_all();
    x.pin_all();
    begin_products();
    wgmma<FORMAT, N, DOWN>(sums.x, x.x + 4 * BLOCK, pairs.from_column(DOWN ? 0 : 16 * BLOCK).descriptor(BLOCK), N < CHUNK);
    commit_products();
    finish<0>(sums);
    UNROLL for (int pair = 0; pair < 4; ++pair) d.set(4 * BLOCK + pair, sums[(DOWN ? 4 * BLOCK : 0) + pair]);
    if constexpr (N > 16) {
      Accumulator<N - 16> rest;
      rest.fill([&](int pair) { return sums[(DOWN ? 0 : 4) + pair] * steps[DOWN ? BLOCK - 1 : BLOCK][pair % 2]; });
      add_blocks(d, rest, x, pairs);
    }
  }
};
