// What attention's consuming warpgroups share: masks, the softcap and dropout on a tile [64 outer, N inner], and
// storing a result. `seqmix.ops.attention.dropout` defines the dropout mask, and gives its constants as macros.
#pragma once
#include "jobs.cuh"

DEVICE float minus_infinity() { return as_float(0xff800000); }

// The dropout's two keys for one head of one sequence.
struct DropoutKeys {
  u32 first, second;

  DEVICE static u32 mix(u32 x) { return x = (x ^ x >> 16) * MIX_0, x = (x ^ x >> 13) * MIX_1, x ^ x >> 16; }
  DEVICE static DropoutKeys of(const Common& common, int sequence, int head) {
    if (!DROPOUT) return {};
    const u32 first = mix(u32(common.seed[0]) ^ mix(u32(sequence) * common.heads + head + 1));
    return {first, mix(u32(common.seed[1]) ^ first)};
  }
  DEVICE bool keeps(u32 query, u32 key, int threshold) const {
    const u32 row = first + query * QUERY_STEP, column = second + key * KEY_STEP;
    const u64 x = u64(row ^ column) * u32(MIX_0);
    return int((u32(x) ^ u32(x >> 32) ^ second) * MIX_1 + row) >= threshold;
  }
};

template <int N> DEVICE void cap_scores(const Common& common, Accumulator<N>& s) {
  if (SOFTCAP) {
    UNROLL for (float& x : s.x) x = hyperbolic_tangent(x * common.cap_scale);
  }
}

// Hides the columns of one of a thread's two rows that lie outside `seen`, which counts from the thread's first column.
template <int N> DEVICE void confine_row(Accumulator<N>& s, int half, Range seen) {
  UNROLL for (int i = 0; i < N / 4; ++i) {
    const int column = i / 2 * 8 + i % 2;
    float& x = s.x[i / 2 * 4 + 2 * half + i % 2];
    x = column >= seen.first && column < seen.end ? x : minus_infinity();
  }
}

// The forward's masks from the tables, for the 64 queries whose ranges these are.
template <int N> struct QueryRangeScorer {
  const QueryRanges& ranges;
  const Range all;

  // `live` has the bits of the tile's keys, if it is PARTIAL.
  DEVICE void score(const Common& common, Accumulator<N>& s, int flagged, const u64* live) const {
    const int token = without_flag(flagged);
    cap_scores(common, s);
    if (ballot(!all.holds(token, N))) {
      UNROLL for (int half = 0; half < 2; ++half) {
        const Range own = ranges.of[own_row(half)];
        confine_row(s, half, {own.first - token - own_column(0), own.end - token - own_column(0)});
      }
    }
    if (ballot(flagged & PARTIAL)) {
      UNROLL for (int word = 0; word < N / 32; ++word) {
        const u32 bits = reinterpret_cast<const u32*>(live)[word] >> own_column(0);
        UNROLL for (int i = 0; i < 16; ++i) {
          float& x = s.x[16 * word + i];
          x = bits >> (i / 4 * 8 + i % 2) & 1 ? x : minus_infinity();
        }
      }
    }
  }
};

// The backward's, on a PARTIAL tile of 64 keys from `first_key` on, whose bits are `live`.
DEVICE void confine_keys(Accumulator<64>& s, const QueryRanges& ranges, int first_key, u64 live) {
  int keys[2];
  UNROLL for (int half = 0; half < 2; ++half) keys[half] = live >> own_row(half) & 1 ? first_key + own_row(half) : -1;
  UNROLL for (int i = 0; i < 32; ++i) {
    const Range own = ranges.of[own_column(i / 2) + i % 2];
    s.x[i] = own.holds(keys[i / 2 % 2], 1) ? s.x[i] : minus_infinity();
  }
}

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

  DEVICE void score(const Common& common, Accumulator<N>& s, int token) const {
    cap_scores(common, s);
    if (!ballot(token < clear_low || token > clear_high)) return;
    UNROLL for (int half = 0; half < 2; ++half) {
      const int row = first_row + own_row(half), origin = token + own_column(0);
      const int low = job.low + row - origin, high = row < job.rows ? min(job.high + row, job.inner.length) - origin : 0;
      confine_row(s, half, {low, high});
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
