// T = (I + L)^-1 for a strictly lower triangular L [64, 64], by one warpgroup.
//
// Each warp inverts its diagonal block of 16 by substitution. The blocks are then merged two at a time,
// T <- T - T L_corner T. Every intermediate is a part of the answer and stays as small as it, which lets those products
// run in float16.
#pragma once
#include "gemm.cuh"

DEVICE Fragments<FP16, 16> load_diagonal_block(const Box& box) {
  Fragments<FP16, 16> block;
  ldmatrix<false>(block.x, matrix_row<false>(&box, warp()));
  return block;
}

// A lane finds one row. This avoids the tensor cores, where each small step would wait for other warpgroups' products.
// It works in this warp's rows of `room`.
DEVICE Fragments<FP16, 16> invert_block(const Accumulator<16>& negated, Box& room) {
  u32 first = 16 * warp(), own = lane() % 16;
  pin(own);  // or the identity's row would be found ahead of the loop over chunks, and fill registers
  const auto terms = [&](u32 row) {
    return reinterpret_cast<float*>(room.vectors[first]) + 24 * row;
  };  // in different banks
  UNROLL for (int pair = 0; pair < 4; ++pair)
    *reinterpret_cast<Pair*>(terms(own_row(pair % 2) % 16) + own_column(pair)) = negated[pair];
  sync_warp();
  float row[16];
  UNROLL for (int i = 0; i < 16; ++i)
    row[i] = i == own;
  UNROLL for (int later = 15; later > 0; --later) {
    UNROLL for (int four = 0; four < later; four += 4) {
      const Quad x = *reinterpret_cast<const Quad*>(terms(later) + four);
      const float term[4] = {x.a, x.b, x.c, x.d};
      UNROLL for (int i = 0; i < 4 && four + i < later; ++i)
        row[four + i] += row[later] * term[i];
    }
  }
  sync_warp();
  Vector eight;
  UNROLL for (int i = 0; i < 4; ++i)
    eight.words[i] = lane() < 16 ? pack<FP16>(row[2 * i], row[2 * i + 1]) : pack<FP16>(row[8 + 2 * i], row[9 + 2 * i]);
  room.at(first + own, 2 * warp() + lane() / 16) = eight;
  sync_warp();
  return load_diagonal_block(room);
}

// `negated` holds -L in float16, and `own_block` is this warp's diagonal block of it. Afterwards the threads must
// synchronise before `result` is read.
DEVICE void invert(const Box& negated, const Accumulator<16>& own_block, Box& result) {
  const auto block = invert_block(own_block, result);
  Fragments<FP16, 64> inverse;
  UNROLL for (int pair = 0; pair < 16; ++pair)
    inverse.x[pair] = pair / 4 == warp() ? block.x[pair % 4] : 0;
  UNROLL for (int level = 0; level < 2; ++level) {
    store(&result, inverse);
    fence_async_proxy();
    sync_warpgroup();
    Accumulator<64> product;
    const auto in_corner = [&](int pair) { return (pair / 4 ^ warp()) >> level == 1; };
    gemm(product, OVERWRITE, inverse, mn_major(&negated));
    gemm_wait<0>(product);
    // T is block diagonal so far, so the corners of T L are those of T L_corner.
    auto corners = to_fragments<FP16>(product);
    UNROLL for (int pair = 0; pair < 16; ++pair)
      corners.x[pair] = in_corner(pair) ? corners.x[pair] : 0;
    gemm(product, OVERWRITE, corners, mn_major(&result));
    gemm_wait<0>(product);
    corners = to_fragments<FP16>(product);
    UNROLL for (int pair = 0; pair < 16; ++pair)
      inverse.x[pair] = in_corner(pair) ? corners.x[pair] : inverse.x[pair];
    sync_warpgroup();
  }
  store(&result, inverse);
  fence_async_proxy();
}
