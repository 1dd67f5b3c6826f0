// Messages between the two CTAs of a cluster, through distributed shared memory.
#pragma once
#include "pipeline.cuh"

// The barriers of a channel with room for one message, from a warp to the same warp of the other CTA. Both CTAs have it
// at the same address. All of a warp's threads call the methods, and `number` counts messages.
struct Mailbox {
  MBarriers<1> full, empty;

  DEVICE static u32 at_peer(const void* own) { return remote_address(address_of(own), cluster_rank() ^ 1); }
  DEVICE void init() {
    full.init(1);
    empty.init(1);
  }
  // Waits until the peer has released all earlier messages. A sender also calls this before it exits, since a release
  // must find it still there.
  DEVICE void acquire(int number) const {
    if (number > 0) empty.wait(number - 1);
  }
  template <class Value>
  DEVICE void send(Value& slot, Value x) {
    store_async(at_peer(&slot), x, at_peer(&full));
  }
  DEVICE void receive(int number, u32 bytes) {
    if (lane() == 0) full.expect_tx(number, bytes);
    full.wait(number);
  }
  // A remote arrival overtakes reads of shared memory that are still queued, so those must finish first.
  DEVICE void release() {
    fence_block();
    sync_warp();
    if (lane() == 0) mbarrier_arrive_remote(at_peer(&empty));
  }
};

// Adds to a warpgroup's accumulators those of the same warpgroup in the other CTA. Both get the same bits. The caller
// releases its warp's mailbox when it is done with `inbox`.
template <int N, class... Others>
DEVICE void sum_over_cluster(Mailbox& mailbox, EightColumns* inbox, int number, Accumulator<N>& first,
                             Others&... others) {
  Accumulator<N>* const all[] = {&first, &others...};
  constexpr int QUADS = (1 + sizeof...(Others)) * N / 8;
  mailbox.acquire(number);
  UNROLL for (int i = 0; i < QUADS; ++i) {
    const float* x = all[i / (N / 8)]->x + i % (N / 8) * 4;
    mailbox.send(inbox[i].own(), Quad{x[0], x[1], x[2], x[3]});
  }
  mailbox.receive(number, QUADS * 32 * sizeof(Quad));
  UNROLL for (int i = 0; i <= int(sizeof...(Others)); ++i)
    add_columns(*all[i], inbox + i * N / 8);
}
