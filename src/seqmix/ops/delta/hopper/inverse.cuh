// T = (I + L)^-1 for a strictly lower triangular L [64, 64], by one warpgroup.
//
// The inverses of diagonal blocks are merged two at a time, T <- T - T L_corner T, from size 1 up. Every intermediate
// is a part of the answer and stays as small as it, which lets the products run in float16.
#pragma once
#include "tiles.cuh"

// d += a b for a warp's own 16 x 16 matrices.
DEVICE void add_block_product(Accumulator<16>& d, const Fragments<FP16, 16>& a, const Fragments<FP16, 16>& b) {
  UNROLL for (int half = 0; half < 2; ++half) {
    const u32 columns[2] = {transpose_matrix(b.x[2 * half]), transpose_matrix(b.x[2 * half + 1])};
    warp_product(d.x + 4 * half, a.x, columns);
  }
}

// The first four sizes stay inside a warp's registers. `negated` is its diagonal block of -L.
DEVICE Accumulator<16> invert_block(const Accumulator<16>& negated) {
  const auto differing = [](int pair, int i) { return (own_row(pair % 2) % 16) ^ (own_column(pair) + i); };
  Accumulator<16> inverse;
  UNROLL for (int i = 0; i < 8; ++i) {
    const int bits = differing(i / 2, i % 2);
    inverse.x[i] = bits == 0 ? 1 : bits == 1 ? negated.x[i] : 0;
  }
  UNROLL for (int level = 1; level < 4; ++level) {
    const auto blocks = rounded<FP16>(inverse);
    const auto corners = fragments<FP16, 16>([&](int pair) { return differing(pair, 0) >> level == 1 ? negated[pair] : Pair{}; });
    Accumulator<16> left = {};
    add_block_product(left, blocks, corners);
    add_block_product(inverse, rounded<FP16>(left), blocks);
  }
  return inverse;
}

// `negated` holds -L in this warpgroup's registers. Afterwards its threads must synchronise before `result` is read.
DEVICE void invert(const Accumulator<64>& negated, Box& result, Box (&scratch)[2]) {
  store(&scratch[0], rounded<FP16>(negated));
  const Accumulator<16> block = invert_block(diagonal_block(negated));
  Accumulator<64> inverse, left;
  inverse.fill([&](int pair) { return pair / 4 == warp() ? block[pair % 4] : Pair{}; });
  UNROLL for (int level = 0; level < 2; ++level) {
    // The levels take turns with two boxes, so that none is overwritten while a slower warp still reads it.
    Box& current = level == 0 ? result : scratch[1];
    auto operand = rounded<FP16>(inverse);
    store(&current, operand);
    fence_shared_writes();
    sync_warpgroup();
    multiply(left, OVERWRITE, operand, down(&scratch[0]));
    finish<0>(left);
    // T is block diagonal so far, so the corners of T L are those of T L_corner.
    operand = rounded<FP16>(left);
    UNROLL for (int pair = 0; pair < 16; ++pair) operand.x[pair] = (pair / 4 ^ warp()) >> level == 1 ? operand.x[pair] : 0;
    multiply(inverse, ADD, operand, down(&current));
    finish<0>(inverse);
  }
  store(&result, rounded<FP16>(inverse));
  fence_shared_writes();
}
