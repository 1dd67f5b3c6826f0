// From products q . k to scores: softmax/scores.py in CUDA. Each of its `Terms` is a macro.
#pragma once
#include "pipeline.cuh"

constexpr bool HAS_TERMS = SOFTCAP;

DEVICE float minus_infinity() { return as_float(0xff800000); }

struct ScoreOptions {
  FIELDS_OF_ScoreOptions;

  // For products that must first be multiplied by a positive `factor`.
  DEVICE ScoreOptions times(float factor) const {
    return SOFTCAP ? ScoreOptions{cap_scale * factor, to_base_2} : ScoreOptions{cap_scale, to_base_2 * factor};
  }
  // Turns products into scores, short of the factor `to_base_2`.
  template <int N>
  DEVICE void apply(Accumulator<N>& s) const {
    if (SOFTCAP) {
      UNROLL for (float& x : s.x)
        x = fast_tanh(x * cap_scale);
    }
  }
  // `x` times the derivative of a score by its scaled product. `score` is as `apply` leaves it.
  DEVICE float times_derivative(float x, float score) const { return SOFTCAP ? x * fmaxf(1 - score * score, 0.f) : x; }
};
