// A thread's place in its block, and what the block's warpgroups share out.
#pragma once
#include "ptx.cuh"

constexpr int WARPGROUP = 128;

DEVICE u32 lane() { return thread_index() % 32; }
DEVICE u32 warp() { return thread_index() / 32 % 4; }  // within its warpgroup
DEVICE int warpgroup() { return warp_uniform(thread_index() / WARPGROUP); }
DEVICE bool leads_warpgroup() { return thread_index() % WARPGROUP == 0; }
DEVICE bool leads_warp(u32 number) { return thread_index() == 32 * number; }  // of the block's

// The hardware's 16 named barriers. Warpgroup n has WARPGROUP_BARRIERS + n, and a kernel's own start at OWN_BARRIERS.
constexpr int BLOCK_BARRIER = 0;
constexpr int WARPGROUP_BARRIERS = 1;
constexpr int OWN_BARRIERS = 8;
DEVICE void sync_warpgroup() { sync_threads(WARPGROUP_BARRIERS + thread_index() / WARPGROUP, WARPGROUP); }

// How a block's registers are dealt out, per thread, between one helping warpgroup and so many main ones.
template <int MAIN_WARPGROUPS, int PER_HELPER>
struct RegisterBudget {
  static constexpr int WARPGROUPS = MAIN_WARPGROUPS + 1;
  static constexpr int THREADS = WARPGROUPS * WARPGROUP;
  static constexpr int AT_LAUNCH = 65536 / THREADS / 8 * 8;
  static constexpr int PER_MAIN = (WARPGROUPS * AT_LAUNCH - PER_HELPER) / MAIN_WARPGROUPS / 8 * 8;
  static_assert(PER_HELPER % 8 == 0 && PER_HELPER >= 24 && PER_HELPER <= AT_LAUNCH);
  static_assert(PER_MAIN <= 256, "setmaxnreg takes multiples of 8, from 24 to 256");

  DEVICE static bool is_helper() { return warpgroup() == MAIN_WARPGROUPS; }
  DEVICE static void become_helper() { shrink_registers<PER_HELPER>(); }
  DEVICE static void become_main() { grow_registers<PER_MAIN>(); }
};
