// A chunk's two squares with a gate per head: P = lower<Q, W> and T = (I + strict_lower<K, W>)^-1.
#pragma once
#include "chunk.cuh"
#include "inverse.cuh"

// From `qk` = Q K^T and `kk` = K K^T, by one warpgroup, which must synchronise afterwards. Returns the scale of P.
DEVICE Scale find_squares(const Factors& factors, const Accumulator<CHUNK>& qk, const Accumulator<CHUNK>& kk,
                          Box& scores, Box& inverse, Box& scratch, AllRows<1>& whole_scores) {
  const Depth depth;
  Accumulator<CHUNK> with_q, with_k;
  UNROLL for (int pair = 0; pair < CHUNK / 4; ++pair) {
    const int row = own_row(pair % 2);
    const Pair weight = factors.pair_weight(row, pair);
    if (!TRANSITIONS) with_q.set(pair, depth.at_least(!may_hold_diagonal(pair), pair, qk[pair] * weight * factors.q_norm[row]));
    with_k.set(pair, depth.at_least(1, pair, kk[pair] * weight * -factors.k_norm[row]));
  }
  Scale scale;
  if constexpr (!TRANSITIONS) {
    const auto operand = narrowed(whole_scores, with_q);
    store(&scores, operand);
    scale = operand.scale;
  }
  store(&scratch, to_fragments<FP16>(with_k));
  invert(scratch, diagonal_block(with_k), inverse);
  return scale;
}
