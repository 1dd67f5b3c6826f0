// Handing buffers between the copy engine and warpgroups, and moving boxes to and from global memory.
#pragma once
#include "tiles.cuh"

// One event per step of a loop, for a ring of STAGES buffers. Step n uses buffer n % STAGES, and its event may not
// happen before everyone has seen that of step n - STAGES.
template <int STAGES> struct Events {
  u64 barriers[STAGES];
  DEVICE u32 at(int step) const { return address_of(&barriers[u32(step) % STAGES]); }
  DEVICE void init(int arrivals) { UNROLL for (int i = 0; i < STAGES; ++i) barrier_init(at(i), arrivals); }
  DEVICE void arrive(int step) { barrier_arrive(at(step)); }
  // Arrives, and makes the event wait for so many bytes too. Returns what the copies report to.
  DEVICE u32 expect(int step, u32 bytes) { return barrier_expect(at(step), bytes), at(step); }
  DEVICE void wait(int step) const { barrier_wait(at(step), u32(step) / STAGES % 2); }
};

// Buffers that one warp fills and other warps empty. All of a warp's threads call these.
template <int STAGES> struct Ring {
  Events<STAGES> filled, emptied;
  DEVICE void init(int emptying_warps) { filled.init(1), emptied.init(emptying_warps); }
  DEVICE void await_room(int step) const {
    if (step >= STAGES) emptied.wait(step - STAGES);
    sync_warp();
  }
  DEVICE void release(int step) {
    sync_warp();
    if (lane() == 0) emptied.arrive(step);
  }
};

// Shares a box's vectors among a warpgroup's threads.
template <class Visit> DEVICE void each_vector(Visit visit) {
  UNROLL for (u32 row = 0; row < 64; row += 16) visit(row + thread_index() % WARPGROUP / 8, thread_index() % 8);
}

// A 16-bit tensor [batch, time, heads, channels] in global memory. Strides are in bytes.
struct Tensor {
  TensorMap map;
  char* data;
  i64 batch_stride, token_stride, head_stride;

  DEVICE char* row(Position at) const { return data + at.batch * batch_stride + at.token * token_stride + at.head * head_stride; }

  // 64 tokens of 64 channels, for each box.
  template <int BOXES> DEVICE void load(Box* boxes, Position at, u32 event) const {
    UNROLL for (int i = 0; i < BOXES; ++i, at.channel += 64) tensor_load(address_of(boxes + i), map, at, event);
  }
  template <int BOXES> DEVICE void prefetch(Position at) const {
    UNROLL for (int i = 0; i < BOXES; ++i, at.channel += 64) tensor_prefetch(map, at);
  }

  // Stores a box's first `rows` rows. A whole warpgroup calls this, and its leader must then commit the store. The
  // copy engine cannot stop at the end of a packed sequence, so there the threads do the work.
  DEVICE void store(Position at, Box& box, int rows) const {
    if (rows >= 64) {
      if (leads_warpgroup()) tensor_store(map, at, address_of(&box));
      return;
    }
    char* first = row(at) + 2 * at.channel;
    each_vector([&](u32 row, u32 vector) {
      if (int(row) < rows) reinterpret_cast<Vector*>(first + row * token_stride)[vector] = box.at(row, vector);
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
