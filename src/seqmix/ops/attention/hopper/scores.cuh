// What attention's consuming warpgroups share: masks, the softcap and dropout on a tile [64 outer, N inner], and
// storing a result. `seqmix.ops.attention.dropout` defines the dropout mask, and gives its constants as macros.
#pragma once
#include "jobs.cuh"

DEVICE float minus_infinity() { return as_float(0xff800000); }

// The dropout's two keys for one head of one sequence.
struct DropoutKeys {
  u32 first, second;

  DEVICE static u32 mix(u32 x) { return x = (x ^ x >> 16) * MIX_0, x = (x ^ x >> 13) * MIX_1, x ^ x >> 16; }
  DEVICE static DropoutKeys of(const Call& call, int sequence, int head) {
    if (!DROPOUT) return {};
    const u32 first = mix(u32(call.seed[0]) ^ mix(u32(sequence) * call.heads + head + 1));
    return {first, mix(u32(call.seed[1]) ^ first)};
  }
  DEVICE bool keeps(u32 query, u32 key, int threshold) const {
    const u32 row = first + query * QUERY_STEP, column = second + key * KEY_STEP;
    const u64 x = u64(row ^ column) * u32(MIX_0);
    return int((u32(x) ^ u32(x >> 32) ^ second) * MIX_1 + row) >= threshold;
  }
};

// Turns products into scores, short of the factor `to_base_2`, for the 64 rows of a job from `first_row` on.
template <int N> struct Scorer {
  const Job& job;
  const int first_row;
  int clear_low, clear_high;  // this warp's rows all see the whole of a tile that starts between these

  DEVICE Scorer(const Job& job, int first_row) : job(job), first_row(first_row) {
    const int row = first_row + 16 * warp();
    clear_low = job.low + row + 15;
    clear_high = row + 15 < job.rows ? min(job.high + row, job.inner.length) - N : -1;
  }

  DEVICE void score(const Call& call, Accumulator<N>& s, int token) const {
    if (SOFTCAP) UNROLL for (float& x : s.x) x = hyperbolic_tangent(x * call.cap_scale);
    if (!ballot(token < clear_low || token > clear_high)) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = first_row + own_row(half), origin = token + own_column(0);
      const int low = job.low + row - origin, high = row < job.rows ? min(job.high + row, job.inner.length) - origin : 0;
      UNROLL for (int i = 0; i < N / 4; ++i) {
        const int column = i / 2 * 8 + i % 2;
        float& x = s.x[i / 2 * 4 + 2 * half + i % 2];
        x = column >= low && column < high ? x : minus_infinity();
      }
    }
  }
};

// Stores a warpgroup's 64 rows, each times its factor, through a few boxes of its own. The last store is left running.
template <int N, int BOXES>
DEVICE void store_rows(const Tensor& x, Position at, int rows, const Accumulator<N>& sums, const float (&factors)[2], Box (&boxes)[BOXES]) {
  UNROLL for (int first = 0; first < N / 64; first += BOXES) {
    if (leads_warpgroup()) await_stores<0>();
    sync_warpgroup();
    UNROLL for (int i = 0; i < BOXES && first + i < N / 64; ++i)
      store(&boxes[i], fragments<FORMAT, 64>([&](int pair) { return sums[16 * (first + i) + pair] * factors[pair % 2]; }));
    fence_shared_writes();
    sync_warpgroup();
    UNROLL for (int i = 0; i < BOXES && first + i < N / 64; ++i, at.channel += 64) x.store(at, boxes[i], rows);
    if (leads_warpgroup()) commit_stores();
  }
}
