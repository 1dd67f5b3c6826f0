// Stands in for seqmix's ptx.cuh, so that a Hopper kernel compiles as plain C++ and runs on a CPU.
//
// Each thread is a coroutine. To expose missing waits, loads land at once while stores and products happen as late as
// they may, shared memory starts as NaN, and one warp at a time runs as far ahead as it can, in a seeded random order.
#pragma once
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <vector>

#include "types.cuh"

#define DEVICE inline
#define UNROLL
#define KERNEL(name, threads, Shared, Arguments)                                                  \
  static void name(const Arguments& args);                                                        \
  extern "C" int run(int blocks, const void* bytes, size_t size) {                                \
    Arguments args = {};                                                                          \
    std::memcpy(static_cast<void*>(&args), bytes, std::min(size, sizeof(args)));                  \
    return size <= sizeof(args) && emulation::run(blocks, threads, [&] { name(args); });          \
  }                                                                                               \
  static void name(const Arguments& args)

namespace emulation {

using Group = std::vector<std::function<void()>>;
struct Queue {
  Group open;
  std::deque<Group> committed;
  void commit() { committed.push_back(std::move(open)), open.clear(); }
  void await(size_t pending) {
    for (; committed.size() > pending; committed.pop_front())
      for (auto& action : committed.front()) action();
  }
};
struct Thread { jmp_buf place; std::vector<char> stack; Queue stores, products; bool started, done; int exchanges; };
struct Meeting { int arrived, round; };
struct Barrier { int arrivals, missing, bytes, phase; };
struct Map { char* data; i64 sizes[4], strides[3]; };  // what the tests put in a TensorMap

alignas(1024) static char shared[227 * 1024];
static std::vector<Thread> threads;
static std::array<Meeting, 16 + 32> meetings;  // the block's barriers, then each warp's
static std::map<u32, Barrier> barriers;
static std::array<u32, 8> posted[32][2][32];
static jmp_buf scheduler;
static std::function<void()> body;
static int current, block;
static long progress;
static bool illegal;

// `swapcontext` would make a system call each time, so contexts only start the threads.
__attribute__((noinline)) inline void yield() { if (!_setjmp(threads[current].place)) _longjmp(scheduler, 1); }
__attribute__((noinline)) inline void resume() {
  Thread& thread = threads[current];
  if (thread.done || _setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.place, 1);
  ucontext_t context;
  getcontext(&context), thread.started = true;
  context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
  makecontext(&context, [] { body(), threads[current].done = true, ++progress, yield(); }, 0);
  setcontext(&context);
}
inline void meet(int id, int count, bool waits = true) {
  Meeting& meeting = meetings[id];
  const int round = meeting.round;
  ++progress;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  while (waits && meeting.round == round) yield();
}
// Every lane posts its words, and gets all the lanes'.
inline const std::array<u32, 8>* exchange(std::array<u32, 8> words) {
  auto* board = posted[current / 32][threads[current].exchanges++ % 2];
  board[current % 32] = words;
  meet(16 + current / 32, 32);
  return board;
}
inline void update(u32 at, int arrivals, int bytes) {
  Barrier& barrier = barriers.at(at);
  barrier.missing -= arrivals, barrier.bytes += bytes, ++progress;
  if (barrier.missing == 0 && barrier.bytes == 0) barrier.missing = barrier.arrivals, barrier.phase ^= 1;
}

inline unsigned short& swizzled(u32 at) { return *reinterpret_cast<unsigned short*>(shared + (at ^ (at >> 7 & 7) << 4)); }
inline float widen(Format format, unsigned short bits) {
  if (format == FP16) return __builtin_bit_cast(_Float16, bits);
  return __builtin_bit_cast(float, u32(bits) << 16);
}
inline unsigned short narrow(Format format, float x) {
  if (format == FP16) return __builtin_bit_cast(unsigned short, _Float16(x));
  const u32 bits = __builtin_bit_cast(u32, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}
// Visits a box's elements in shared memory, with those in global memory that are within bounds, or else null.
template <class Visit> void each_element(const TensorMap& tensor, Position at, u32 box, Visit visit) {
  Map map;
  std::memcpy(&map, &tensor, sizeof(map));
  illegal |= !map.data;  // an empty tensor has no map
  for (int row = 0; row < 64; ++row) {
    char* start = map.data + at.head * map.strides[0] + (at.token + row) * map.strides[1] + at.batch * map.strides[2];
    for (int i = 0; i < 64; ++i)
      visit(swizzled(box + 128 * row + 2 * i),
            at.token + row < map.sizes[2] ? reinterpret_cast<unsigned short*>(start) + at.channel + i : nullptr);
  }
}
// Term k of row or column `index` of the operand that a descriptor names.
inline float element(Format format, u32 descriptor, bool down, int index, int k) {
  const u32 start = (descriptor & 0x3fff) << 4, leading = (descriptor >> 16 & 0x3fff) << 4;
  const int row = down ? k : index, column = down ? index : k;
  return widen(format, swizzled(start + row * 128 + column / 64 * leading + column % 64 * 2));
}
// Term k of one of this thread's two rows, from a warp's left operand.
inline float term(Format format, const std::array<u32, 8>* lanes, int half, int k) {
  return widen(format, lanes[current % 32 / 4 * 4 + k % 8 / 2][k / 8 * 2 + half] >> k % 2 * 16);
}
template <Format F, int N, bool B_DOWN, class Left> void queue_product(float* d, Left left, u32 b, bool add) {
  using Sums = float __attribute__((vector_size(16)));  // two rows by two columns
  const int lane = current % 32;
  threads[current].products.open.push_back([=] {
    Sums a[16];
    for (int k = 0; k < 16; ++k) {
      const float upper = left(0, k), lower = left(1, k);
      a[k] = Sums{upper, upper, lower, lower};
    }
    for (int i = 0; i < N / 8; ++i) {
      const int column = 8 * i + lane % 4 * 2;
      Sums sums = {};
      if (add) std::memcpy(&sums, d + 4 * i, sizeof(sums));
      _Pragma("GCC unroll 16") for (int k = 0; k < 16; ++k) {
        const float even = element(F, b, B_DOWN, column, k), odd = element(F, b, B_DOWN, column + 1, k);
        sums += a[k] * Sums{even, odd, even, odd};
      }
      std::memcpy(d + 4 * i, &sums, sizeof(sums));
    }
  });
}

// False on a deadlock, on a copy with no map, or if a thread ends with work in flight.
inline bool run(int blocks, int count, std::function<void()> kernel) {
  body = kernel, threads.resize(count), illegal = false;
  for (block = 0; block < blocks; ++block) {
    std::memset(shared, 0xff, sizeof(shared)), meetings = {}, barriers.clear();
    for (Thread& thread : threads)
      thread.stack.resize(1 << 16), thread.started = thread.done = false, thread.exchanges = 0, thread.stores = thread.products = {};
    std::mt19937 random(block);
    for (int stuck = 0; stuck < 500;) {
      const int first = random() % (count / 32) * 32;
      for (long before = -1; before != progress; stuck = before == progress ? stuck + 1 : 0) {
        before = progress;
        for (current = first; current < first + 32; ++current) resume();
      }
    }
    for (Thread& thread : threads)
      for (Queue* queue : {&thread.stores, &thread.products})
        if (!thread.done || !queue->open.empty() || !queue->committed.empty()) return false;
  }
  return !illegal;
}

}  // namespace emulation

using namespace emulation;
using std::max, std::min;

inline u32 thread_index() { return current; }
inline int block_index() { return block; }
inline int warp_uniform(int x) { return x; }
inline float as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float shuffle_xor(float x, int lanes) { return as_float(exchange({__builtin_bit_cast(u32, x)})[current % 32 ^ lanes][0]); }
template <class T> T from_lane(T x, int lane) { return __builtin_bit_cast(T, exchange({__builtin_bit_cast(u32, x)})[lane][0]); }
inline u32 ballot(bool x) {
  const auto* lanes = exchange({x});
  u32 bits = 0;
  for (int i = 0; i < 32; ++i) bits |= lanes[i][0] << i;
  return bits;
}
inline void sync_warp() { exchange({}); }
inline void signal_threads(int id, int count) { meet(id, count, false); }
inline void sync_threads(int id, int count) { meet(id, count); }
template <int N> void grow_registers() {}
template <int N> void shrink_registers() {}
template <class Layout> Layout& shared_memory() { return *reinterpret_cast<Layout*>(emulation::shared); }
inline u32 address_of(const void* at) { return static_cast<const char*>(at) - emulation::shared; }

inline float power_of_2(float x) { return x < -126 ? 0 : std::exp2(x); }
inline float log_2(float x) { return std::log2(x); }
inline float reciprocal(float x) { return 1 / x; }
inline float reciprocal_root(float x) { return 1 / std::sqrt(x); }
inline float hyperbolic_tangent(float x) { return std::tanh(x); }
inline int count_bits(u32 x) { return __builtin_popcount(x); }
inline int lowest_bit(u32 x) { return __builtin_ctz(x); }
template <Format F> u32 pack(float low, float high) { return narrow(F, low) | u32(narrow(F, high)) << 16; }
inline Pair widen_halves(u32 bits) { return {widen(FP16, bits), widen(FP16, bits >> 16)}; }

inline int take_number(int* counter) { return (*counter)++; }
inline void add_quad(Quad* to, Quad x) { *to = {to->a + x.a, to->b + x.b, to->c + x.c, to->d + x.d}; }

inline void barrier_init(u32 at, int arrivals) { barriers[at] = {arrivals, arrivals, 0, 0}; }
inline void barrier_arrive(u32 at) { update(at, 1, 0); }
inline void barrier_expect(u32 at, u32 bytes) { update(at, 1, bytes); }
inline void barrier_wait(u32 at, u32 parity) { while (barriers.at(at).phase == int(parity)) yield(); }
inline void fence_shared_writes() {}

inline void tensor_load(u32 to, const TensorMap& map, Position at, u32 barrier) {
  each_element(map, at, to, [](auto& near, auto* far) { near = far ? *far : 0; });
  update(barrier, 0, -8192);
}
inline void tensor_prefetch(const TensorMap&, Position) {}
inline void tensor_store(const TensorMap& map, Position at, u32 from) {
  threads[current].stores.open.push_back([=] { each_element(map, at, from, [](auto& near, auto* far) { if (far) *far = near; }); });
}
inline void tensor_add(const TensorMap& map, Position at, u32 from) {
  const auto add = [](auto& near, auto* far) { if (far) *far = narrow(BF16, widen(BF16, *far) + widen(BF16, near)); };
  threads[current].stores.open.push_back([=] { each_element(map, at, from, add); });
}
inline void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  std::memcpy(emulation::shared + to, from, bytes), update(barrier, 0, -bytes);
}
inline void bulk_prefetch(const void*, u32) {}
inline void bulk_store(void* to, u32 from, u32 bytes) {
  threads[current].stores.open.push_back([=] { std::memcpy(to, emulation::shared + from, bytes); });
}
inline void bulk_add_floats(void* to, u32 from, u32 bytes) {
  threads[current].stores.open.push_back([=] {
    for (u32 i = 0; i < bytes / 16; ++i) add_quad(static_cast<Quad*>(to) + i, reinterpret_cast<Quad*>(emulation::shared + from)[i]);
  });
}
inline void commit_stores() { threads[current].stores.commit(); }
template <int PENDING> void await_stores() { threads[current].stores.await(PENDING); }

// Element `i` of this lane's pair in matrix `m`, given each lane's row address.
template <bool TRANSPOSED> unsigned short& matrix_element(const std::array<u32, 8>* rows, int m, int i) {
  const int row = current % 32 / 4, column = current % 4 * 2 + i;
  return reinterpret_cast<unsigned short*>(emulation::shared + rows[8 * m + (TRANSPOSED ? column : row)][0])[TRANSPOSED ? row : column];
}
template <bool TRANSPOSED> void load_matrices(u32* x, u32 row) {
  const auto* rows = exchange({row});
  for (int m = 0; m < 4; ++m) x[m] = matrix_element<TRANSPOSED>(rows, m, 0) | u32(matrix_element<TRANSPOSED>(rows, m, 1)) << 16;
}
template <bool TRANSPOSED> void store_matrices(u32 row, const u32* x) {
  const auto* rows = exchange({row});
  for (int i = 0; i < 8; ++i) matrix_element<TRANSPOSED>(rows, i / 2, i % 2) = x[i / 2] >> i % 2 * 16;
}

inline void begin_products() {}
inline void commit_products() { threads[current].products.commit(); }
template <int PENDING> void await_products() { threads[current].products.await(PENDING), exchange({}); }
inline void pin(float&) {}
inline void pin(u32&) {}
template <Format F, int N, bool B_DOWN> void wgmma(float* d, const u32* a, u32 b, bool add) {
  const auto* lanes = exchange({a[0], a[1], a[2], a[3]});
  std::array<float, 32> rows;
  for (int i = 0; i < 32; ++i) rows[i] = term(F, lanes, i / 16, i % 16);
  queue_product<F, N, B_DOWN>(d, [=](int half, int k) { return rows[16 * half + k]; }, b, add);
}
template <Format F, int N, bool A_DOWN, bool B_DOWN> void wgmma(float* d, u32 a, u32 b, bool add) {
  const int row = current / 32 % 4 * 16 + current % 32 / 4;
  queue_product<F, N, B_DOWN>(d, [=](int half, int k) { return element(F, a, A_DOWN, row + 8 * half, k); }, b, add);
}
