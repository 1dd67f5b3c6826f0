// What linear attention's two kernels share. Everything is linear in the values, so a value head is cut into V slices
// of 64 channels, which are numbered through all heads. Keys are likewise cut into KEY_SLICES of 128 channels, whose
// results add up. TMA pads narrower heads with zeros.
#pragma once
#include "clearing_loader.cuh"
#include "states.cuh"

constexpr int KEYS = 128, VALUES = 64;
static_assert(CHUNK == 128, "a chunk is the rows of two products");

// Per token of a chunk and head, as `prepare_state_passes` writes them.
struct alignas(16) Gates {
  float log_decay[CHUNK];  // G: the running sum within each half of the chunk, in base 2
  float beta[CHUNK];

  DEVICE float of_half(int half) const { return log_decay[64 * half + 63]; }
};

// The transposed state of a V slice and a key slice, in bfloat16.
using SavedState = Tile<VALUES, KEYS>;

struct VSlice {
  int number, head, first_value;

  DEVICE VSlice(const SchedulerParams& params, int number)
      : number(number), head(number / params.slices), first_value(number % params.slices * VALUES) {}
};

// [chunk id][V slices][KEY_SLICES] states, for the V slices from `first_v_slice` on: see kernels.py.
struct SavedStates {
  FIELDS_OF_SavedStates;

  DEVICE SavedState* at(int tile_id, VSlice v_slice, int key_slice) const {
    return states + (i64(tile_id) * v_slices + (v_slice.number - first_v_slice)) * KEY_SLICES + key_slice;
  }
};
