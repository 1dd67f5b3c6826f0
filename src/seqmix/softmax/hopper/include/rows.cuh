// Tensors whose rows cp.async gathers.
#pragma once
#include "tiles.cuh"

// A tensor [batch, time, heads, channels] with contiguous channels. Strides are in bytes.
struct Rows {
  FIELDS_OF_Rows;

  DEVICE const char* at(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// The address of a row, or null for a row of zeros. `value` serves unless SHARES_VALUES.
struct Source {
  const char *key, *value;
};

constexpr int clamped(int x, int most) { return x < 0 ? 0 : x < most ? x : most; }

// When a warpgroup gathers 64 rows, each warp copies 16, and this lane finds the address of this one.
DEVICE int gathered_row() { return 16 * warp() + lane() % 16; }

// Eight lanes copy a run of WIDTH channels from FIRST on, of a row with SIZE channels, to `to` in the run's first slab.
// Elements of one byte land in every other slab.
template <int BYTES, int SIZE, int FIRST, int WIDTH>
DEVICE void copy_run(u32 to, const char* row) {
  constexpr int END = BYTES * clamped(SIZE - FIRST, WIDTH);
  UNROLL for (int byte = 0; byte < BYTES * WIDTH; byte += 128) {
    const bool exists = row && (byte + 128 <= END || byte + 16 * int(lane() % 8) < END);
    cp_async(to + byte / (64 * BYTES) * BOX_BYTES, row + 16 * (lane() % 8) + BYTES * FIRST + byte, exists);
  }
}

// By a warpgroup, for SLABS slabs of 64 rows of 16-bit elements. `row` is the address of this lane's `gathered_row`.
template <int SIZE, int FIRST_SLAB, int SLABS>
DEVICE void gather_rows(Box* boxes, const char* row) {
  UNROLL for (u32 first = 0; first < 16; first += 4) {
    const u32 to = address_of(&boxes[FIRST_SLAB].at(16 * warp() + first + lane() / 8, lane() % 8));
    copy_run<2, SIZE, 64 * FIRST_SLAB, 64 * SLABS>(to, pointer_from_lane(row, first + lane() / 8));
  }
}

// To the L2 cache, by the two lanes that have this `gathered_row`.
template <int BYTES>
DEVICE void prefetch_row(const char* row) {
  UNROLL for (int byte = 0; byte < BYTES; byte += 256) {
    const int own = byte + 128 * (lane() / 16);
    if (row && own < BYTES) prefetch_l2(row + own);
  }
}
