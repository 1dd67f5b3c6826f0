// A thread's place in its block, and what the block's warpgroups share out.
#pragma once
#include "ptx.cuh"

constexpr int WARPGROUP = 128;

DEVICE u32 lane() { return thread_index() % 32; }
DEVICE u32 warp() { return thread_index() / 32 % 4; }  // within its warpgroup
DEVICE int warpgroup() { return warp_uniform(thread_index() / WARPGROUP); }
DEVICE bool leads_warpgroup() { return thread_index() % WARPGROUP == 0; }
DEVICE bool leads_warp(u32 number) { return thread_index() == 32 * number; }  // of the block's

DEVICE i64 wide_from_lane(i64 x, int lane) {
  return i64(u64(from_lane(u32(x >> 32), lane)) << 32 | from_lane(u32(x), lane));
}
template <class T>
DEVICE T* pointer_from_lane(T* x, int lane) {
  return reinterpret_cast<T*>(wide_from_lane(reinterpret_cast<i64>(x), lane));
}
template <class T>
DEVICE T warp_sum(T x) {
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
    x += shuffle_xor(x, lanes);
  return x;
}
template <class T>
DEVICE T warp_max(T x) {
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
    x = max(x, shuffle_xor(x, lanes));
  return x;
}

// The hardware's 16 named barriers. Warpgroup n has WARPGROUP_BARRIERS + n, and a kernel's own start at OWN_BARRIERS.
constexpr int BLOCK_BARRIER = 0;
constexpr int WARPGROUP_BARRIERS = 1;
constexpr int OWN_BARRIERS = 8;
DEVICE void sync_warpgroup() { named_barrier_sync(WARPGROUP_BARRIERS + thread_index() / WARPGROUP, WARPGROUP); }
// Ends a kernel's prologue, in which one thread has initialised the mbarriers.
DEVICE void sync_after_init(int threads) {
  if constexpr (CLUSTER > 1)
    cluster_sync();
  else
    named_barrier_sync(BLOCK_BARRIER, threads);
}

// How `setmaxnreg` divides a CTA's registers between one producer warpgroup and the consumer warpgroups. Counts are per
// thread.
template <int CONSUMER_WARPGROUPS, int PER_PRODUCER>
struct RegisterBudget {
  static constexpr int WARPGROUPS = CONSUMER_WARPGROUPS + 1;
  static constexpr int THREADS = WARPGROUPS * WARPGROUP;
  static constexpr int AT_LAUNCH = 65536 / THREADS / 8 * 8;
  static constexpr int PER_CONSUMER = (WARPGROUPS * AT_LAUNCH - PER_PRODUCER) / CONSUMER_WARPGROUPS / 8 * 8;
  static_assert(PER_PRODUCER % 8 == 0 && PER_PRODUCER >= 24 && PER_PRODUCER <= AT_LAUNCH);
  static_assert(PER_CONSUMER <= 256, "setmaxnreg takes multiples of 8, from 24 to 256");

  DEVICE static bool is_producer() { return warpgroup() == CONSUMER_WARPGROUPS; }
  DEVICE static void become_producer() { setmaxnreg_dec<PER_PRODUCER>(); }
  DEVICE static void become_consumer() { setmaxnreg_inc<PER_CONSUMER>(); }
};

// Ping-pong scheduling: the warpgroups issue their GEMMs in turn, so that one's arithmetic overlaps another's GEMMs.
template <int CONSUMERS>
struct PingPong {
  const int wg;

  DEVICE explicit PingPong(int wg) : wg(wg) {
    if (wg == CONSUMERS - 1) pass_turn();
  }
  DEVICE void wait_turn() const { named_barrier_sync(OWN_BARRIERS + wg, 2 * WARPGROUP); }
  DEVICE void pass_turn() const { named_barrier_arrive(OWN_BARRIERS + (wg + 1) % CONSUMERS, 2 * WARPGROUP); }
};
