// The online softmax on a warpgroup's tile of scores, in base 2.
#pragma once
#include "score_terms.cuh"

// A thread's share of two rows' running softmax.
struct OnlineSoftmax {
  // The maximum m is left as it is until a score exceeds it by so much. So most iterations neither share their maxima
  // among threads nor rescale O.
  static constexpr float SLACK = 6;
  float row_max[2], row_sum[2];

  DEVICE void reset(float sink) {
    row_max[0] = row_max[1] = sink;
    row_sum[0] = row_sum[1] = lane() % 4 == 0;
  }

  // Makes room for a row's scores. Returns whether any m of the warp rose, and if so sets what O must be multiplied by.
  // With INTERLEAVED, the upper row has been exponentiated before the lower row comes here.
  template <bool INTERLEAVED = true, int N>
  DEVICE bool update_max(const Accumulator<N>& s, int lower, float to_base_2, float& rescale) {
    float maxima[4];
    UNROLL for (int i = 0; i < N / 4; ++i) {
      const float x = s.x[i / 2 * 4 + 2 * lower + i % 2];
      maxima[i % 4] = i < 4 ? x : fmaxf(maxima[i % 4], x);
    }
    const float own = fmaxf(fmaxf(maxima[0], maxima[1]), fmaxf(maxima[2], maxima[3])) * to_base_2;
    if (!any_lane(own > row_max[lower] + SLACK)) return false;
    if (INTERLEAVED && lower)
      force_evaluation(row_sum[0]);  // or the upper row's weights would be put off until after this branch
    const float highest = quad_max(own);
    if (highest > row_max[lower] + SLACK) {
      rescale = fast_exp2(row_max[lower] - highest);
      row_max[lower] = highest;
      row_sum[lower] *= rescale;
    }
    return true;
  }

  // From a row's scores to its weights.
  template <int N>
  DEVICE void exponentiate(Accumulator<N>& s, int lower, float to_base_2) {
    const float shift = row_max[lower] == minus_infinity() ? 0 : row_max[lower];
    Pair sum = {};
    UNROLL for (int pair = lower; pair < s.PAIRS; pair += 2) {
      s.set(pair, {fast_exp2(s[pair].x * to_base_2 - shift), fast_exp2(s[pair].y * to_base_2 - shift)});
      sum = pair == lower ? s[pair] : sum + s[pair];
    }
    row_sum[lower] += sum.x + sum.y;
  }
};
