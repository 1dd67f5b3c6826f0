// T = (I + L)^-1 for a strictly lower triangular L [64, 64], by one warpgroup.
//
// A warp finds 16 rows of T, as blocks of 16 x 16. It inverts its diagonal block by substitution, and then goes left:
// T_wj = -(sum over m > j of T_wm L_mj) T_jj. The operands are parts of the answer and stay as small as it, which lets
// the products run in float16.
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

// Where a lane points to move the 16 x 16 blocks of a box. It is pinned, or all blocks' addresses would be found ahead
// of the loop over chunks, and fill registers.
struct BlockAddress {
  u32 first = lane() % 16 * ROW_BYTES + (lane() / 16 ^ lane() % 8) * 16;

  DEVICE BlockAddress() { pin(first); }
  DEVICE u32 of(const Box& box, int row, int column) const {
    return address_of(&box) + 16 * row * ROW_BYTES + (first ^ 32 * column);
  }
};

// One warp's d += a b, where b is the block at an address.
DEVICE void add_product(Accumulator<16>& d, const Fragments<FP16, 16>& a, u32 address) {
  u32 b[4];
  ldmatrix<true>(b, address);
  mma_sync(d.x, a.x, b);
  mma_sync(d.x + 4, a.x, b + 2);
}

// `negated` holds -L in float16, and `own_block` is this warp's diagonal block of it. Afterwards the threads must
// synchronise before `result` is read.
DEVICE void invert(const Box& negated, const Accumulator<16>& own_block, Box& result) {
  constexpr int BLOCKS = 4;
  auto block = invert_block(own_block, result);
  sync_warpgroup();
  const int own = warp_uniform(warp());
  const BlockAddress at;
  Accumulator<16> sums[BLOCKS - 1] = {};
  UNROLL for (int column = BLOCKS - 1; column > 0; --column) {
    if (column > own) {
      stmatrix<false>(at.of(result, own, column), Fragments<FP16, 16>{}.x);
      continue;
    }
    UNROLL for (int left = column - 1; left >= 0; --left)
      add_product(sums[left], block, at.of(negated, column, left));
    Accumulator<16> next = {};
    add_product(next, to_fragments<FP16>(sums[column - 1]), at.of(result, column - 1, column - 1));
    block = to_fragments<FP16>(next);
    stmatrix<false>(at.of(result, own, column - 1), block.x);
  }
  fence_async_proxy();
}
