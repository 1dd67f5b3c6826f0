// The work tiles of the forward kernels that gather their keys, and where their results go. A work tile is 64 rows,
// which are the queries of all the heads that share a key head.
#pragma once
#include "key_ranges.cuh"

// The scale of a cache in 8 bits.
struct Scale {
  FIELDS_OF_Scale;

  DEVICE float of(int head) const {
    const float x = values.data ? values[head * stride] : factor;
    return x > 0 ? x : as_float(~0u);
  }
};

struct WorkTile {
  int batch, token, head;  // of row 0
  int key_head;
  int first_row, rows;  // from there. Row r is the query r / group of the head r % group.
  int position;         // of that sequence's first query among its keys
  int piece;            // -1, or if its keys are split, its index among the partial results
  bool has_sinks, is_valid;
};

// The arguments of the consumers and of combine.cu: see softmax/hopper/gathering.py.
struct Results {
  FIELDS_OF_Results;

  struct Query {
    int token, head;
  };
  DEVICE Query query(const WorkTile& work, int row) const {
    const u32 number = work.first_row + row;
    return {int(number / group), work.head + int(number % group)};
  }
  DEVICE Vector* out_row(const WorkTile& work, Query of) const {
    return out + ((i64(work.batch) * tokens + work.token + of.token) * heads + of.head) * (V_SIZE / 8);
  }
  DEVICE float* lse_of(const WorkTile& work, Query of) const {
    return lse + (i64(work.batch) * heads + of.head) * tokens + work.token + of.token;
  }
};
