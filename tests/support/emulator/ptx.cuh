// Stands in for seqmix's ptx.cuh, so that a Hopper kernel compiles as plain C++ and runs on the machine beside this
// file.
#pragma once
#include "machine.h"

#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define UNROLL_BY(n)
#define OFFSET_OF __builtin_offsetof
#ifndef CLUSTER
#define CLUSTER 1
#endif
#define KERNEL(name, threads, Shared, Arguments)                                                                 \
  ASSERT_LAYOUTS                                                                                                 \
  static_assert(sizeof(Shared) <= 227 * 1024, "a block's limit");                                                \
  static void name(const Arguments& args);                                                                       \
  extern "C" __attribute__((visibility("default"))) const char* launch(int blocks, const void* bytes) {          \
    Arguments args;                                                                                              \
    __builtin_memcpy(static_cast<void*>(&args), bytes, sizeof(args));                                            \
    return run(blocks, CLUSTER, threads, [](const void* x) { name(*static_cast<const Arguments*>(x)); }, &args); \
  }                                                                                                              \
  static void name(const Arguments& args)

using namespace emulation;

template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}
extern "C" {
float fminf(float, float) noexcept;
float fmaxf(float, float) noexcept;
float fabsf(float) noexcept;
float fmaf(float, float, float) noexcept;
float rintf(float) noexcept;
}

inline u32 thread_index() { return current; }
inline int block_index() { return block; }
inline int warp_uniform(int x) { return x; }
inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
template <class T>
T shuffle_xor(T x, int lanes) {
  return __builtin_bit_cast(T, exchange({__builtin_bit_cast(u32, x)})[current % 32 ^ lanes].x[0]);
}
template <class T>
T from_lane(T x, int lane) {
  return __builtin_bit_cast(T, exchange({__builtin_bit_cast(u32, x)})[lane].x[0]);
}
inline u32 ballot(bool x) {
  const auto* lanes = exchange({x});
  u32 bits = 0;
  for (int i = 0; i < 32; ++i) bits |= lanes[i].x[0] << i;
  return bits;
}
inline void sync_warp() { exchange({}); }
inline void named_barrier_arrive(int id, int count) { meet(id, count, false); }
inline void named_barrier_sync(int id, int count) { meet(id, count, true); }
template <int N>
void setmaxnreg_inc() {}
template <int N>
void setmaxnreg_dec() {}
template <class Layout>
Layout& shared_memory() {
  return *reinterpret_cast<Layout*>(emulation::shared);
}
inline u32 address_of(const void* at) { return static_cast<const char*>(at) - emulation::shared; }

inline u32 as_bits(float x) { return __builtin_bit_cast(u32, x); }
inline float max_or_nan(float a, float b) { return a < b || b != b ? b : a; }
inline void shared_increment(int* counter) { ++*counter; }
inline float fast_exp2(float x) { return x < -126 ? 0 : __builtin_exp2f(x); }
inline float fast_log2(float x) { return __builtin_log2f(x); }
inline float fast_rcp(float x) { return 1 / x; }
inline float fast_rsqrt(float x) { return 1 / __builtin_sqrtf(x); }
inline float fast_tanh(float x) { return __builtin_tanhf(x); }
inline int popcount(u32 x) { return __builtin_popcount(x); }
inline int lowest_bit(u32 x) { return __builtin_ctz(x); }
template <Format F>
u32 pack(float low, float high) {
  return narrow(F, low) | u32(narrow(F, high)) << 16;
}
template <Format F>
u32 multiply_packed(u32 a, u32 b) {
  return pack<F>(widen(F, a) * widen(F, b), widen(F, a >> 16) * widen(F, b >> 16));
}
inline Pair widen_fp16(u32 bits) { return {widen(FP16, bits), widen(FP16, bits >> 16)}; }
inline u32 widen_fp8(u32 bits) {
  const auto one = [](u32 code) {
    const float scaled = widen(FP16, (code & 0x80) << 8 | (code & 0x7f) << 7);
    return (code & 0x7f) == 0x7f ? as_float(~0u) : 256 * scaled;
  };
  return pack<FP16>(one(bits), one(bits >> 8));
}

inline int atomic_increment(int* counter) { return (*counter)++; }
inline void atomic_add(Quad* to, Quad x, bool exists) {
  if (exists) *to = {to->a + x.a, to->b + x.b, to->c + x.c, to->d + x.d};
}
inline void semaphore_release(int* count, int value) { *count = value; }
void semaphore_wait(const int* count, int least);
inline void semaphore_wait_warp(const int* count, int least) { semaphore_wait(count, least); }
inline Quad load_from_l2(const Quad* from) { return *from; }

void mbarrier_init(u32 at, int arrivals);
void mbarrier_invalidate(u32 at);
void mbarrier_arrive(u32 at);
void mbarrier_expect_tx(u32 at, u32 bytes);
void mbarrier_wait(u32 at, u32 parity);
void fence_async_proxy();

#define cluster_rank() u32(block_index() % CLUSTER)
void cluster_sync();
inline u32 remote_address(u32 address, u32 rank) { return address | (rank + 1) << RANK_SHIFT; }
void mbarrier_arrive_remote(u32 at);
inline void fence_block() {}
void store_remote(u32 to, const void* from, u32 bytes, u32 barrier);
template <class Value>
void store_async(u32 to, Value x, u32 barrier) {
  store_remote(to, &x, sizeof(x), barrier);
}

void cp_async(u32 to, const void* from, bool exists);
inline void cp_async_streaming(u32 to, const void* from) { cp_async(to, from, true); }
void cp_async_arrive(u32 barrier);
void cp_async_wait();
inline void prefetch_l2(const void*) {}

void tma_load(u32 to, const TensorMap& map, Position at, u32 barrier);
void tma_multicast(u32 to, const TensorMap& map, Position at, u32 barrier);
inline void tma_prefetch(const TensorMap&, Position) {}
void tma_store(const TensorMap& map, Position at, u32 from);
void tma_reduce_add(const TensorMap& map, Position at, u32 from);
void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier);
inline void prefetch_line(const void*) {}
inline void bulk_prefetch(const void*, u32) {}
void bulk_store(void* to, u32 from, u32 bytes);
void bulk_add_floats(void* to, u32 from, u32 bytes);
inline void tma_store_commit() { commit(STORES); }
template <int PENDING>
void tma_store_wait() {
  await(STORES, PENDING);
}
void tma_store_complete();

// Element `i` of this lane's pair in matrix `m`, given each lane's row address.
template <bool TRANSPOSED>
unsigned short& matrix_element(const Words* rows, int m, int i) {
  const int row = current % 32 / 4, column = current % 4 * 2 + i;
  return reinterpret_cast<unsigned short*>(emulation::shared +
                                           rows[8 * m + (TRANSPOSED ? column : row)].x[0])[TRANSPOSED ? row : column];
}
template <bool TRANSPOSED>
void ldmatrix(u32* x, u32 row) {
  const auto* rows = exchange({row});
  for (int m = 0; m < 4; ++m)
    x[m] = matrix_element<TRANSPOSED>(rows, m, 0) | u32(matrix_element<TRANSPOSED>(rows, m, 1)) << 16;
}
template <bool TRANSPOSED>
void stmatrix(u32 row, const u32* x) {
  const auto* rows = exchange({row});
  for (int i = 0; i < 8; ++i) matrix_element<TRANSPOSED>(rows, i / 2, i % 2) = x[i / 2] >> i % 2 * 16;
}

inline void mma_sync(float* d, const u32* a, const u32* b) {
  Words rows[4];  // of the four threads that share this thread's two rows
  __builtin_memcpy(rows, exchange({a[0], a[1], a[2], a[3]}) + current % 32 / 4 * 4, sizeof(rows));
  const Words* columns = exchange({b[0], b[1]}) + current % 4 * 8;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 16; ++k) {
      d[i] += widen(FP16, rows[k % 8 / 2].x[k / 8 * 2 + i / 2] >> k % 2 * 16) *
              widen(FP16, columns[i % 2 * 4 + k % 8 / 2].x[k / 8] >> k % 2 * 16);
    }
  }
}

inline void wgmma_fence() {}
inline void wgmma_commit() { commit(PRODUCTS); }
template <int PENDING>
void wgmma_wait() {
  await(PRODUCTS, PENDING);
  exchange({});
}
inline void pin(float&) {}
inline void pin(u32&) {}
template <class T>
void pin(T*&) {}
inline bool any_lane(bool x) { return ballot(x) != 0; }
inline void schedule_barrier() {}
inline void force_evaluation(float x) {
  if (x < 0) __builtin_trap();
}
template <Format F, int N, bool B_MN_MAJOR>
void wgmma(float* d, const u32* a, u32 b, bool add) {
  queue_product({F, N, d, exchange({a[0], a[1], a[2], a[3]}), 0, b, false, B_MN_MAJOR, add});
}
template <Format F, int N, bool A_MN_MAJOR, bool B_MN_MAJOR>
void wgmma(float* d, u32 a, u32 b, bool add) {
  queue_product({F, N, d, nullptr, a, b, A_MN_MAJOR, B_MN_MAJOR, add});
}
