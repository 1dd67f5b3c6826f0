// The products of a chunk's pairs of tokens, with a decay per channel inside the sums, for channel_forward.cu.
#pragma once
#include "channel_operands.cuh"

// `Blocks::step` for each key channel, in FORMAT.
struct alignas(4) BlockSteps {
  unsigned short factors[BLOCKS][KEY_SIZE];  // the last row is all ones
  unsigned short entering[KEY_SIZE];
};

// Warpgroup 0 takes the rows of Q, and 1 those of K. Only the entries below the diagonal mean anything.
struct Pairer {
  const Decayed& decayed;
  const Box (&keys)[2][2];
  const int wg;

  DEVICE Box* rows() const { return decayed.boxes[TRANSITIONS ? K_IN : wg]; }

  template <int N>
  DEVICE void find(Accumulator<N>& pairs, Use columns, int first = 0) const {
    gemm<KEY_SIZE, FORMAT>(pairs, OVERWRITE, k_major(rows()), k_major(decayed.boxes[columns], first));
    gemm_wait<0>(pairs);
  }

  // A warp's rows are one block. They go back from its middle to that of each earlier block, and meet that block there.
  // In bfloat16 they go on to the chunk's start, and so become the operands that meet the entering state.
  DEVICE void by_blocks(Accumulator<CHUNK>& pairs, const Decays& decays, BlockSteps& steps) const {
    const Blocks blocks(decays);
    decayed.write<TRANSITIONS, K_OUT>(
        keys, wg, [&](int use, int pair) { return blocks.from_middle<!TRANSITIONS>(decays, pair, use == K_OUT); });
    UNROLL for (int i = 0; i < 2 * BLOCKS; ++i) {
      const u32 step = pack<FORMAT>(i / 2 + 1 < BLOCKS ? blocks.step(i / 2, i % 2) : 1, 0);
      if (lane() % 4 == 0) steps.factors[i / 2][64 * wg + own_row(i % 2)] = step;
    }
    const u32 entering = pack<FORMAT>(blocks.step(-1, 0), blocks.step(-1, 1));
    if (!SCALED && lane() % 4 < 2) steps.entering[64 * wg + own_row(lane() % 2)] = entering >> lane() % 2 * 16;
    publish();

    const Depth depth;
    auto own = load<false, FORMAT, KEY_SIZE>(*rows());
    const auto step_back = [&](const unsigned short* factors) {
      UNROLL for (int pair = 0; pair < KEY_SIZE / 4; ++pair)
        own.x[pair] = multiply_packed<FORMAT>(own.x[pair], *reinterpret_cast<const u32*>(factors + own_column(pair)));
    };
    UNROLL for (int block = BLOCKS - 1; block >= 0; --block) {
      Accumulator<16> columns;
      if (block + 1 < BLOCKS) step_back(steps.factors[int(warp()) > block ? block : BLOCKS - 1]);
      if (PREPARES) evaluate(own);  // or the assembler would weave the step into the GEMM, and serialise it
      gemm(columns, OVERWRITE, own, k_major(decayed.boxes[K_OUT], 16 * block));
      gemm_wait<0>(columns, own);
      // A plain copy would tie these registers to those of `pairs`, and the assembler would serialise all products.
      UNROLL for (int i = 0; i < 8; ++i)
        pairs.x[8 * block + i] = depth[4 * block + i / 2] > i % 2 ? columns.x[i] : 0;
    }
    sync_block();
    if (SCALED || (TRANSITIONS && wg == 0)) return;
    step_back(steps.entering);
    store(rows(), own);
  }

  DEVICE void by_levels(Accumulator<CHUNK>& pairs, const Decays& decays) const {
    NO_UNROLL for (Level level = {0}; level.number < LEVELS; ++level.number) {
      decayed.write<TRANSITIONS, K_IN>(keys, wg,
                                       [&](int, int pair) { return decays.level_factors<!TRANSITIONS>(level, pair); });
      publish();
      UNROLL for (int first = 0; first < CHUNK; first += 32) {  // there are no registers for all columns at once
        Accumulator<32> all;
        find(all, K_IN, first);
        UNROLL for (int i = first / 2; i < first / 2 + 16; ++i)
          pairs.x[i] = level.has(i) ? all.x[i % 16] : pairs.x[i];
      }
      sync_block();
    }
  }
};
