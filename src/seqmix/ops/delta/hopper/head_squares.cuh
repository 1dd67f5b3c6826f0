// A chunk's two squares with a gate per head: P = lower<Q, W> and T = (I + strict_lower<K, W>)^-1.
#pragma once
#include "chunk.cuh"
#include "inverse.cuh"

// From `qk` = Q K^T and `kk` = K K^T, by one warpgroup, which must synchronise afterwards. Returns the scale of P.
DEVICE Scale find_squares(const Factors& factors, const Accumulator<CHUNK>& qk, const Accumulator<CHUNK>& kk,
                          Box& scores, Box& inverse, Box& scratch, AllRows<1>& whole_scores) {
  const ByRow row_decays(factors.log_decay), q_norm(factors.q_norm), k_norm(factors.k_norm);
  const int own = warp_uniform(warp());
  const Depth depth;
  const BlockAddress at;
  Accumulator<CHUNK> with_q;  // only with SCALED, until the scale is known
  Accumulator<16> own_block;
  ByColumn<16> column_decays(factors.log_decay), writing(factors.writing);
  // A warp's rows are blocks of 16 x 16. Only the one on the diagonal needs a mask, and those after it are zero.
  UNROLL for (int block = 0; block < CHUNK / 16; ++block) {
    Fragments<FORMAT, 16> own_scores;
    Fragments<FP16, 16> negated;
    const auto find = [&](auto masked) {
      Accumulator<16> with_k;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int pair = 4 * block + i;
        const Pair weight = decay_between(row_decays[i], column_decays[i]) * writing[i];
        with_k.set(i, masked(1, i, kk[pair] * weight * -k_norm[i]));
        if (!TRANSITIONS) with_q.set(pair, masked(0, i, qk[pair] * weight * q_norm[i]));
      }
      negated = to_fragments<FP16>(with_k);
      if (!TRANSITIONS && !SCALED) own_scores = fragments<FORMAT, 16>([&](int i) { return with_q[4 * block + i]; });
      return with_k;
    };
    if (block < own) {
      find([](int, int, Pair x) { return x; });
    } else if (block == own) {
      own_block = find([&](int least, int i, Pair x) {
        return may_hold_diagonal(i) ? depth.at_least(least, 4 * block + i, x) : i % 2 ? x : Pair{};
      });
    } else {
      find([](int, int, Pair) { return Pair{}; });
    }
    if (const int next = 16 * (block + 1); next < CHUNK) {  // ahead of the stores, which no load passes
      column_decays = ByColumn<16>(factors.log_decay + next);
      writing = ByColumn<16>(factors.writing + next);
    }
    stmatrix<false>(at.of(scratch, own, block), negated.x);
    if (!TRANSITIONS && !SCALED) stmatrix<false>(at.of(scores, own, block), own_scores.x);
  }
  Scale scale;
  if constexpr (!TRANSITIONS && SCALED) {
    const auto operand = narrowed(whole_scores, with_q);
    store(&scores, operand);
    scale = operand.scale;
  }
  invert(scratch, own_block, inverse);
  return scale;
}
