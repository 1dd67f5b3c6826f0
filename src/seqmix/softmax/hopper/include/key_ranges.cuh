// Ranges of tokens, and masking a tile of scores with them.
#pragma once
#include "score_terms.cuh"

struct Span {
  int start, length;
};
struct alignas(8) Range {
  int first, end;
  DEVICE bool meets(int from, int count) const { return max(first, from) < min(end, from + count); }
  DEVICE bool holds(int from, int count) const { return first <= from && end >= from + count; }
};

// Hides the columns of one of a thread's two rows that lie outside `seen`, which counts from the tile's first.
template <int N>
DEVICE void confine_row(Accumulator<N>& s, int lower, Range seen) {
  // A bit for each of this thread's elements, among 128 columns, that lies before a column.
  const auto before = [](int column) {
    const int own = max(min(column - own_column(0), 128), 0);
    return u32((u64(1) << (own / 8 * 2 + min(own % 8, 2))) - 1);
  };
  UNROLL for (int first = 0; first < N; first += 128) {
    const u32 bits = before(seen.end - first) & ~before(seen.first - first);
    UNROLL for (int i = 0; i < 32 && first + 4 * i < N; ++i) {
      float& x = s.x[first / 2 + i / 2 * 4 + 2 * lower + i % 2];
      x = bits >> i & 1 ? x : minus_infinity();
    }
  }
}
