// Hopper's instructions, one function each. All inline assembly lives here and in wgmma.cuh, so that the tests can swap
// this file for an emulation and run the kernels on a CPU. Shared memory is addressed by 32-bit offsets.
#pragma once
#include "types.cuh"

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")
#define PRAGMA(text) _Pragma(#text)
#define UNROLL_BY(n) PRAGMA(unroll n)
#define OFFSET_OF(Type, field) __INTADDR__(&static_cast<Type*>(nullptr)->field)
// The CTAs of a cluster, which is a macro of the kernel. The grid must be a multiple of it.
#ifndef CLUSTER
#define CLUSTER 1
#endif
#if CLUSTER > 1
#define CLUSTER_DIMS __cluster_dims__(CLUSTER, 1, 1)
#else
#define CLUSTER_DIMS
#endif
// The CTAs that a processor must have registers for.
#ifndef OCCUPANCY
#define OCCUPANCY 1
#endif
// Whether to keep the assembler from weaving arithmetic into GEMMs, which takes more registers.
#ifndef ISOLATED_GEMMS
#define ISOLATED_GEMMS 0
#endif
#define KERNEL(name, threads, Shared, Arguments)                      \
  extern "C" {                                                        \
  __device__ Needs needs = {"seqmix needs", sizeof(Shared), threads}; \
  }                                                                   \
  ASSERT_LAYOUTS                                                      \
  static_assert(sizeof(Shared) <= 227 * 1024, "a block's limit");     \
  extern "C" __global__ CLUSTER_DIMS __launch_bounds__(threads,       \
                                                       OCCUPANCY) void name(const __grid_constant__ Arguments args)

// ---- Threads

DEVICE u32 thread_index() { return threadIdx.x; }
DEVICE int block_index() { return blockIdx.x; }
// The shuffle tells the compiler that a warp's threads agree, which moves what depends on it to uniform registers.
DEVICE int warp_uniform(int x) { return __shfl_sync(~0u, x, 0); }
template <class T>
DEVICE T shuffle_xor(T x, int lanes) {
  return __shfl_xor_sync(~0u, x, lanes);
}
template <class T>
DEVICE T from_lane(T x, int lane) {
  return __shfl_sync(~0u, x, lane);
}
DEVICE u32 ballot(bool x) { return __ballot_sync(~0u, x); }
DEVICE bool any_lane(bool x) { return __any_sync(~0u, x); }
DEVICE void sync_warp() { __syncwarp(); }
// Counts towards a `named_barrier_sync` of other threads, without waiting.
DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}
template <int N>
DEVICE void setmaxnreg_inc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N));
}
template <int N>
DEVICE void setmaxnreg_dec() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N));
}

extern __shared__ __align__(1024) char dynamic_shared[];
template <class Layout>
DEVICE Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(dynamic_shared);
}
DEVICE void shared_increment(int* counter) { atomicAdd(counter, 1); }
DEVICE u32 address_of(const void* shared) { return __cvta_generic_to_shared(shared); }

// ---- Numbers

DEVICE float as_float(u32 bits) { return __uint_as_float(bits); }
DEVICE u32 as_bits(float x) { return __float_as_uint(x); }
DEVICE float max_or_nan(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_log2(float x) {
  asm("lg2.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_rcp(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_rsqrt(float x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE int popcount(u32 x) { return __popc(x); }
DEVICE int lowest_bit(u32 x) { return __ffs(x) - 1; }
template <Format F>
DEVICE u32 pack(float low, float high) {
  u32 pair;
  if constexpr (F == BF16)
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
template <Format F>
DEVICE u32 multiply_packed(u32 a, u32 b) {
  if constexpr (F == BF16)
    asm("mul.rn.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  else
    asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}
DEVICE Pair widen_fp16(u32 bits) {
  Pair pair;
  asm("{.reg .b16 low, high; mov.b32 {low, high}, %2; cvt.f32.f16 %0, low; cvt.f32.f16 %1, high;}"
      : "=f"(pair.x), "=f"(pair.y)
      : "r"(bits));
  return pair;
}

// Two e4m3 numbers, from the low 16 bits, as two of float16.
DEVICE u32 widen_fp8(u32 bits) {
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(bits) : "h"(static_cast<unsigned short>(bits)));
  return bits;
}

// ---- Between blocks, through global memory

DEVICE int atomic_increment(int* counter) { return atomicAdd(counter, 1); }
DEVICE void atomic_add(Quad* to, Quad x, bool exists) {
  asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}" ::"l"(to),
               "f"(x.a), "f"(x.b), "f"(x.c), "f"(x.d), "r"(int(exists)));
}
// Whoever awaits the count also sees what this thread had written, and the stores that it had completed.
DEVICE void semaphore_release(int* count, int value) {
  asm volatile("fence.proxy.async.global; st.release.gpu.global.b32 [%0], %1;" ::"l"(count), "r"(value) : "memory");
}
DEVICE int semaphore_read(const int* count) {
  int seen;
  asm volatile("ld.acquire.gpu.global.b32 %0, [%1];" : "=r"(seen) : "l"(count) : "memory");
  return seen;
}
DEVICE void semaphore_wait(const int* count, int least) {
  while (semaphore_read(count) < least) continue;
  asm volatile("fence.proxy.async.global;" ::: "memory");
}
// By a whole warp. After one thread's loop, the compiler would no longer know that the warp's threads agree.
DEVICE void semaphore_wait_warp(const int* count, int least) {
  while (ballot(semaphore_read(count) < least)) continue;
  asm volatile("fence.proxy.async.global;" ::: "memory");
}
// Past the L1 cache, which other blocks' writes do not reach.
DEVICE Quad load_from_l2(const Quad* from) {
  Quad x;
  asm volatile("ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(x.a), "=f"(x.b), "=f"(x.c), "=f"(x.d) : "l"(from));
  return x;
}

// ---- Barriers in shared memory

DEVICE void mbarrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
// Before its memory serves as anything else, or as another barrier.
DEVICE void mbarrier_invalidate(u32 barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void mbarrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void mbarrier_expect_tx(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}
DEVICE void mbarrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{.reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY;}" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}
// Makes this thread's writes to shared memory visible to the tensor cores and TMA.
DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// ---- Between the CTAs of a cluster

DEVICE u32 cluster_rank() { return blockIdx.x % CLUSTER; }
// By all threads of the cluster, after its mbarriers have been initialised.
DEVICE void cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::
                   : "memory");
}
// The same place in another CTA's shared memory. That CTA must not exit while the address is in use.
DEVICE u32 remote_address(u32 address, u32 rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}
DEVICE void mbarrier_arrive_remote(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEVICE void fence_block() { asm volatile("fence.acq_rel.cta;" ::: "memory"); }
// Both addresses are remote. The store counts its bytes on the mbarrier, as a copy of TMA does.
DEVICE void store_async(u32 to, Quad x, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, %4}, [%5];" ::"r"(to),
               "f"(x.a), "f"(x.b), "f"(x.c), "f"(x.d), "r"(barrier)
               : "memory");
}
DEVICE void store_async(u32 to, int x, u32 barrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(to), "r"(x),
               "r"(barrier)
               : "memory");
}

// ---- A thread's asynchronous copies

// Copies 16 bytes, or writes zeros and reads nothing unless `exists`.
DEVICE void cp_async(u32 to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(exists ? 16 : 0)
               : "memory");
}
// For data that is read once, and should be the first to leave the L2 cache.
DEVICE void cp_async_streaming(u32 to, const void* from) {
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
               "l"(0x12F0000000000000ull)
               : "memory");
}
// Arrives once this thread's copies so far have landed.
DEVICE void cp_async_arrive(u32 barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(barrier) : "memory");
}
DEVICE void cp_async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void prefetch_l2(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }  // 128 bytes

// ---- TMA

#define COORDINATES "l"(&map), "r"(at.channel), "r"(at.head), "r"(at.token), "r"(at.batch)
DEVICE void tma_load(u32 to, const TensorMap& map, Position at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%5], [%0, {%1, %2, %3, %4}], [%6];" ::COORDINATES,
      "r"(to), "r"(barrier)
      : "memory");
}
// To the same place and mbarrier in both CTAs of a cluster.
DEVICE void tma_multicast(u32 to, const TensorMap& map, Position at, u32 barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster "
      "[%5], [%0, {%1, %2, %3, %4}], [%6], 3;" ::COORDINATES,
      "r"(to), "r"(barrier)
      : "memory");
}
DEVICE void tma_prefetch(const TensorMap& map, Position at) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::COORDINATES : "memory");
}
DEVICE void tma_store(const TensorMap& map, Position at, u32 from) {
  asm volatile("cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::COORDINATES,
               "r"(from)
               : "memory");
}
DEVICE void tma_reduce_add(const TensorMap& map, Position at, u32 from) {
  asm volatile(
      "cp.reduce.async.bulk.tensor.4d.global.shared::cta.add.bulk_group [%0, {%1, %2, %3, %4}], [%5];" ::COORDINATES,
      "r"(from)
      : "memory");
}
#undef COORDINATES
DEVICE void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}
DEVICE void prefetch_line(const void* at) { asm volatile("prefetch.global.L1 [%0];" ::"l"(at)); }  // of 128 bytes
DEVICE void bulk_prefetch(const void* from, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes) : "memory");
}
DEVICE void bulk_store(void* to, u32 from, u32 bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}
DEVICE void bulk_add_floats(void* to, u32 from, u32 bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}
DEVICE void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
// Waits until all but this thread's last PENDING groups of stores have read their shared memory.
template <int PENDING>
DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
// Waits until all this thread's stores have reached global memory.
DEVICE void tma_store_complete() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// ---- A warp's 8 x 8 matrices

template <bool TRANSPOSED>
DEVICE void ldmatrix(u32* x, u32 row) {
#define LOAD(mode)                                                                        \
  asm volatile("ldmatrix.sync.aligned.x4" mode ".m8n8.shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(x[0]), "=r"(x[1]), "=r"(x[2]), "=r"(x[3])                           \
               : "r"(row)                                                                 \
               : "memory")
  if constexpr (TRANSPOSED)
    LOAD(".trans");
  else
    LOAD("");
#undef LOAD
}
template <bool TRANSPOSED>
DEVICE void stmatrix(u32 row, const u32* x) {
#define STORE(mode)                                                                                               \
  asm volatile("stmatrix.sync.aligned.x4" mode ".m8n8.shared.b16 [%4], {%0, %1, %2, %3};" ::"r"(x[0]), "r"(x[1]), \
               "r"(x[2]), "r"(x[3]), "r"(row)                                                                     \
               : "memory")
  if constexpr (TRANSPOSED)
    STORE(".trans");
  else
    STORE("");
#undef STORE
}

// d [16, 8] += a [16, 16] b [16, 8], in float16.
DEVICE void mma_sync(float* d, const u32* a, const u32* b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
}

// ---- A warpgroup's asynchronous products (wgmma)

// The assembler moves no instruction across this one, which only counts an event for a profiler.
DEVICE void schedule_barrier() { asm volatile("pmevent 0;" ::: "memory"); }
DEVICE void wgmma_fence() {
  if (ISOLATED_GEMMS) schedule_barrier();
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
DEVICE void wgmma_commit() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  if (ISOLATED_GEMMS) schedule_barrier();
}
template <int PENDING>
DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}
// Keeps the compiler from moving a use of a register across the instructions above.
DEVICE void pin(float& x) { asm volatile("" : "+f"(x)::"memory"); }
DEVICE void pin(u32& x) { asm volatile("" : "+r"(x)::"memory"); }
template <class T>
DEVICE void pin(T*& x) {
  asm volatile("" : "+l"(x));
}
// The assembler does not see pins, and likes to put arithmetic off until after a wait. This branch, which is never
// taken, makes it find a number first. The number must not be negative.
DEVICE void force_evaluation(float x) {
  if (ballot(x < 0)) asm volatile("trap;");
}

#include "wgmma.cuh"
