// TMA loads for a producer warp, after which the rows that a kernel must not use are zero.
#pragma once
#include "pipeline.cuh"

// The rows of a tile that a kernel may use. The others belong to the next sequence, or are keys that are not live.
struct UsableRows {
  int count;
  const u32* bits;  // a bit for each usable row. If given, it replaces `count`.

  DEVICE bool has(int row) const { return bits ? bits[row / 32] >> row % 32 & 1 : row < count; }
};

template <int ROWS, int CHANNELS>
DEVICE void clear_other_rows(Tile<ROWS, CHANNELS>& tile, UsableRows usable) {
  NO_UNROLL for (int row = (usable.bits ? 0 : usable.count) + lane() / 8; row < ROWS; row += 4) {
    if (usable.has(row)) continue;
    UNROLL for (auto& slab : tile.slabs)
      slab.vectors[row][lane() % 8] = {};
  }
}

// Fills a pipeline's stages. Even a product with zero would spread the NaNs of rows that are not usable. So for a
// `ragged` tile the producer warp waits for the copy itself, and zeroes those rows before it marks the stage as full.
struct ClearingLoader {
  MBarriers<1>& landed;
  int ragged_tiles = 0;

  template <class Load, class... Tiles>
  DEVICE void fill(u32 full, u32 bytes, Load load, bool ragged, UsableRows usable, Tiles&... tiles) {
    if (lane() == 0) {
      const u32 mbarrier = ragged ? landed.at(0) : full;
      mbarrier_expect_tx(mbarrier, bytes);
      load(mbarrier);
    }
    if (!ragged) return;
    landed.wait(ragged_tiles++);
    (clear_other_rows(tiles, usable), ...);
    fence_async_proxy();
    sync_warp();
    if (lane() == 0) mbarrier_arrive(full);
  }
};
