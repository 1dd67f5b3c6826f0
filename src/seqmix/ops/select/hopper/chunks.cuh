// The ranks of a chunk of queries: see triton/chunks.py.
#pragma once
#include "threads.cuh"

constexpr int EXCLUDED = -2147483647 - 1, NAN_RANK = 2147483646, FORCED = 2147483647;

// A query's keys: see picks/triton/spans.py.
struct alignas(16) Span {
  static constexpr int INVALID = -1, PADDING = -2;
  int outer, origin, visible, keys;
};

struct Chunks {
  FIELDS_OF_Chunks;

  // Of a query that counts from its chunk's first.
  DEVICE Span span(int turn, int query) const {
    Span found = {0, 0, 0, Span::PADDING};
    if (query < size && turn * size + query < queries) found = spans[turn * size + query];
    return found;
  }
  DEVICE int* row(int query, int group) const { return ranks + (i64(query) * groups + group) * width; }
};

DEVICE int rank_of(float score) {
  const int bits = as_bits(score + 0.f);  // which makes -0 equal to 0
  return score != score ? NAN_RANK : bits ^ (bits >> 31 & 0x7fffffff);
}
