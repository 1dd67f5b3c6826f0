// Producer-consumer pipelines on mbarriers, and TMA copies between global and shared memory.
#pragma once
#include "gemm.cuh"

// An mbarrier for each of a pipeline's DEPTH stages. Iteration n uses stage n % DEPTH, and its phase must not complete
// before every waiter has seen that of iteration n - DEPTH.
template <int DEPTH>
struct MBarriers {
  u64 barriers[DEPTH];
  DEVICE u32 at(int iter) const { return address_of(&barriers[u32(iter) % DEPTH]); }
  DEVICE void init(int arrivals) {
    UNROLL for (int i = 0; i < DEPTH; ++i)
      mbarrier_init(at(i), arrivals);
  }
  DEVICE void arrive(int iter) { mbarrier_arrive(at(iter)); }
  // One arrival for a whole warp.
  DEVICE void arrive_warp(int iter) {
    sync_warp();
    if (lane() == 0) arrive(iter);
  }
  // Arrives, and makes the phase also wait for `bytes` of copies. Returns the mbarrier's address, which the copies
  // take.
  DEVICE u32 expect_tx(int iter, u32 bytes) {
    mbarrier_expect_tx(at(iter), bytes);
    return at(iter);
  }
  DEVICE void wait(int iter) const { mbarrier_wait(at(iter), u32(iter) / DEPTH % 2); }
};

// The barriers of stages that one producer warp fills and consumer warps empty. All of a warp's threads call the
// methods.
template <int DEPTH>
struct Pipeline {
  MBarriers<DEPTH> full, empty;
  DEVICE void init(int consumer_warps) {
    full.init(1);
    empty.init(consumer_warps);
  }
  DEVICE void producer_acquire(int iter) const {
    if (iter >= DEPTH) empty.wait(iter - DEPTH);
    sync_warp();
  }
  // Marks a stage as full after the producer warp has written it with ordinary stores. TMA's copies use
  // `full.expect_tx`.
  DEVICE void producer_commit(int iter) { full.arrive_warp(iter); }
  DEVICE void consumer_release(int iter) { empty.arrive_warp(iter); }
};

// Shares a box's vectors among a warpgroup's threads.
template <class Visit>
DEVICE void each_vector(Visit visit) {
  UNROLL for (u32 row = 0; row < 64; row += 16)
    visit(row + thread_index() % WARPGROUP / 8, thread_index() % 8);
}

// A 16-bit tensor [batch, time, heads, channels] in global memory. Strides are in bytes.
struct Tensor {
  TensorMap map;
  char* data;
  i64 batch_stride, token_stride, head_stride;
  int channels;

  DEVICE char* row(Position at) const {
    return data + at.batch * batch_stride + at.token * token_stride + at.head * head_stride;
  }

  // Loads BOXES boxes that lie side by side, each of 64 tokens by 64 channels.
  template <int BOXES>
  DEVICE void load(Box* boxes, Position at, u32 mbarrier) const {
    UNROLL for (int i = 0; i < BOXES; ++i, at.channel += 64)
      tma_load(address_of(boxes + i), map, at, mbarrier);
  }
  template <int BOXES>
  DEVICE void prefetch(Position at) const {
    UNROLL for (int i = 0; i < BOXES; ++i, at.channel += 64)
      tma_prefetch(map, at);
  }

  // Loads as many of a tile's rows as the tensor map's box has tokens. What lies outside the tensor loads as zeros.
  template <int ROWS, int CHANNELS>
  DEVICE void load(Tile<ROWS, CHANNELS>& tile, Position at, u32 mbarrier, int first_row = 0) const {
    UNROLL for (int i = 0; i < tile.SLABS; ++i, at.channel += 64)
      tma_load(address_of(tile.slabs[i].vectors[first_row]), map, at, mbarrier);
  }

  // Stores a box's first `rows` rows. A whole warpgroup calls this, and its leader must then commit the store. TMA
  // cannot stop at the end of a packed sequence, so there the threads do the work.
  DEVICE void store(Position at, Box& box, int rows) const {
    if (rows >= 64) {
      if (leads_warpgroup()) tma_store(map, at, address_of(&box));
      return;
    }
    char* first = row(at) + 2 * at.channel;
    each_vector([&](u32 row, u32 vector) {
      if (int(row) < rows && at.channel + 8 * int(vector) < channels)
        reinterpret_cast<Vector*>(first + row * token_stride)[vector] = box.at(row, vector);
    });
    sync_warpgroup();
  }

  // Stores one row of a box, to the token `at`. A whole warpgroup calls this.
  DEVICE void store_row(Position at, Box& box, int own_row) const {
    const int vector = thread_index() % WARPGROUP;
    if (vector < 8 && at.channel + 8 * vector < channels)
      reinterpret_cast<Vector*>(row(at) + 2 * at.channel)[vector] = box.at(own_row, vector);
  }
};

// Zeroes the rows from `rows` on, which a load took from the next sequence: a product with zero would still spread its
// NaNs. A whole warpgroup calls this, and must synchronise afterwards.
DEVICE void clear_tail(Box& box, int rows) {
  each_vector([&](u32 row, u32 vector) {
    if (int(row) >= rows) box.at(row, vector) = {};
  });
  fence_async_proxy();
}
