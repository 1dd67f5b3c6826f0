// What linear attention's two kernels share. Everything is linear in the values, so a value head is cut into strands of
// 64 channels, which are numbered through all heads. TMA pads narrower heads with zeros.
#pragma once
#include "clearing_loader.cuh"
#include "states.cuh"

constexpr int KEYS = 128, VALUES = 64;
static_assert(CHUNK == 128, "a chunk is the rows of two products");

// Per token of a chunk and head, as `prepare_walks` writes them.
struct alignas(16) Gates {
  float log_decay[CHUNK];  // G: the running sum, in base 2
  float beta[CHUNK];
};

// A strand's transposed state, in bfloat16.
using SavedState = Tile<VALUES, KEYS>;

struct Strand {
  int number, head, first_value;

  DEVICE Strand(const Course& course, int number)
      : number(number), head(number / course.slices), first_value(number % course.slices * VALUES) {}
};

// [chunk id][strands] states, for the strands from `first_strand` on: see kernels.py.
struct Kept {
  FIELDS_OF_Kept;

  DEVICE SavedState* at(int tile_id, Strand strand) const {
    return states + i64(tile_id) * strands + (strand.number - first_strand);
  }
};
