// Handing buffers between TMA and warpgroups, and moving boxes to and from global memory.
#pragma once
#include "products.cuh"

// One event per step of a loop, for a ring of DEPTH buffers. Step n uses buffer n % DEPTH, and its event may not
// happen before everyone has seen that of step n - DEPTH.
template <int DEPTH>
struct Events {
  u64 barriers[DEPTH];
  DEVICE u32 at(int step) const { return address_of(&barriers[u32(step) % DEPTH]); }
  DEVICE void init(int arrivals) {
    UNROLL for (int i = 0; i < DEPTH; ++i)
      barrier_init(at(i), arrivals);
  }
  DEVICE void arrive(int step) { barrier_arrive(at(step)); }
  // Arrives, and makes the event wait for so many bytes too. Returns what the copies report to.
  DEVICE u32 expect(int step, u32 bytes) {
    barrier_expect(at(step), bytes);
    return at(step);
  }
  DEVICE void wait(int step) const { barrier_wait(at(step), u32(step) / DEPTH % 2); }
};

// Buffers that one warp fills and other warps empty. All of a warp's threads call these.
template <int DEPTH>
struct Ring {
  Events<DEPTH> filled, emptied;
  DEVICE void init(int emptying_warps) {
    filled.init(1);
    emptied.init(emptying_warps);
  }
  DEVICE void await_room(int step) const {
    if (step >= DEPTH) emptied.wait(step - DEPTH);
    sync_warp();
  }
  // For a buffer that the warp has filled by itself.
  DEVICE void announce(int step) {
    sync_warp();
    if (lane() == 0) filled.arrive(step);
  }
  DEVICE void release(int step) {
    sync_warp();
    if (lane() == 0) emptied.arrive(step);
  }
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

  // 64 tokens of 64 channels, for each box.
  template <int BOXES>
  DEVICE void load(Box* boxes, Position at, u32 event) const {
    UNROLL for (int i = 0; i < BOXES; ++i, at.channel += 64)
      tensor_load(address_of(boxes + i), map, at, event);
  }
  template <int BOXES>
  DEVICE void prefetch(Position at) const {
    UNROLL for (int i = 0; i < BOXES; ++i, at.channel += 64)
      tensor_prefetch(map, at);
  }

  // The tensor must have been described for so many ROWS. What lies outside it loads as zeros.
  template <int ROWS, int CHANNELS>
  DEVICE void load(Tile<ROWS, CHANNELS>& tile, Position at, u32 event) const {
    UNROLL for (int i = 0; i < tile.SLABS; ++i, at.channel += 64)
      tensor_load(address_of(&tile.slabs[i]), map, at, event);
  }

  // Stores a box's first `rows` rows. A whole warpgroup calls this, and its leader must then commit the store. TMA
  // cannot stop at the end of a packed sequence, so there the threads do the work.
  DEVICE void store(Position at, Box& box, int rows) const {
    if (rows >= 64) {
      if (leads_warpgroup()) tensor_store(map, at, address_of(&box));
      return;
    }
    char* first = row(at) + 2 * at.channel;
    each_vector([&](u32 row, u32 vector) {
      if (int(row) < rows && at.channel + 8 * int(vector) < channels)
        reinterpret_cast<Vector*>(first + row * token_stride)[vector] = box.at(row, vector);
    });
    sync_warpgroup();
  }
};

// Zeroes the rows from `rows` on, which a load took from the next sequence: a product with zero would still spread its
// NaNs. A whole warpgroup calls this, and must synchronise afterwards.
DEVICE void clear_tail(Box& box, int rows) {
  each_vector([&](u32 row, u32 vector) {
    if (int(row) >= rows) box.at(row, vector) = {};
  });
  fence_shared_writes();
}
