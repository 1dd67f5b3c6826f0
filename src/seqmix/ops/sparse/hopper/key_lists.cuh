// The keys that each query attends to: see picks/triton/listing.py.
#pragma once
#include "rows.cuh"

// See gathered.py.
struct KeyLists {
  FIELDS_OF_KeyLists;
  static constexpr int INVALID = -1, PADDING = -2;  // as counts

  DEVICE const int* list(int number) const { return rows + i64(number) * width; }
  DEVICE Source source(int row, int key_head) const {
    if (row < 0) return {};
    const int outer = u32(row) / length, token = u32(row) % length;
    return {k.at(outer, token, key_head), SHARES_VALUES ? nullptr : v.at(outer, token, key_head)};
  }
};
