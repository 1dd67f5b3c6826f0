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
  template <class Pairs>
  DEVICE void start(Accumulator<CHUNK>& d, Into into, DecayedHalf& x, Pairs pairs, Unit unit) const {
    multiply(d, into, x, pairs, unit);
  }
};

// For factors around the middle of each token's own block. A block of the operand is taken to the middle of each block
// of the result that it reaches: its own and the later ones along the pairs, or its own and the earlier ones DOWN them.
struct BlockProducts {
  u32 steps[BLOCKS - 1][2];

  DEVICE explicit BlockProducts(const Blocks& blocks) {
    UNROLL for (int i = 0; i < 2 * (BLOCKS - 1); ++i) steps[i / 2][i % 2] = blocks.step(i / 2, i % 2);
  }

  template <class Pairs>
  DEVICE void start(Accumulator<CHUNK>& d, Into into, DecayedHalf& x, Pairs pairs, Unit unit) const {
    if constexpr (!SCALED) return start(d, into, x, pairs);
    Accumulator<CHUNK> part;
    start(part, OVERWRITE, x, pairs);
    finish<0>(part);
    d.fill([&](int pair) { return part[pair] * unit.rows[pair % 2] + (into == ADD ? d[pair] : Pair{}); });
  }

  template <bool DOWN, u32... BYTES>
  DEVICE void start(Accumulator<CHUNK>& d, Into into, DecayedHalf& x, Operand<DOWN, BYTES...> pairs) const {
    constexpr int ONWARD = DOWN ? -1 : 1;
    const auto exists = [](int block) { return block >= 0 && block < BLOCKS; };
    u32 moved[BLOCKS][BLOCKS][4];  // [distance][block of the operand]
    UNROLL for (int i = 0; i < BLOCKS * BLOCKS * 4; ++i) {
      const int distance = i / 16, block = i / 4 % 4, target = block + ONWARD * distance;
      if (!exists(target)) continue;
      u32& own = moved[distance][block][i % 4];
      own = distance == 0 ? x.x[i] : multiply_packed<FORMAT>(moved[distance - 1][block][i % 4], steps[target - !DOWN][i % 2]);
      pin(own);
    }
    if (into == ADD) d.pin_all();
    begin_products();
    UNROLL for (int i = 0; i < BLOCKS * BLOCKS; ++i) {
      const int distance = i / 4, block = i % 4, target = block + ONWARD * distance;
      if (!exists(target)) continue;
      const u32 right = pairs.from_column(16 * target).descriptor(block);
      wgmma<FORMAT, 16, DOWN>(d.x + 8 * target, moved[distance][block], right, into == ADD || distance > 0);
    }
    commit_products();
  }
};
