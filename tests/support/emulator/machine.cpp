// Runs a kernel's clusters one after another, with a coroutine for each thread.
//
// To expose missing waits, loads, stores and products happen as late as they may, and a load turns its target to NaN at
// once. Shared memory starts as NaN too, and one warp at a time runs as far ahead as it can, in a seeded random order.
// To expose a phase that a waiter can miss, some waits on mbarriers start only when no other thread can go on.
// To expose missing fences, TMA and the tensor cores refuse what a warp has written since its last one.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <random>
#include <utility>
#include <vector>

#include "ptx.cuh"

namespace emulation {

using Group = std::vector<std::function<void()>>;
struct Deferred {
  Group open;
  std::deque<Group> committed;
};
struct Thread {
  jmp_buf place;
  std::vector<char> stack;
  std::array<Deferred, 2> queues;
  Group landing;  // bulk stores that have been read, and not yet written
  Group copies;   // of cp.async, which nothing waits for yet
  bool started, done;
  int exchanges;
};
struct Meeting {
  int arrived, round;
};
struct Barrier {
  int arrivals, missing, bytes, phase, unfenced_by;
  Group loads;
};
// What the tests put in a TensorMap.
struct Map {
  char* data;
  i64 sizes[4], strides[3], rows, is_float16;
};

constexpr u32 SHARED_BYTES = 227 * 1024, LINE = 16, PAGE = 1024;
constexpr u32 SLEEPS = 16;         // one wait in so many
constexpr u32 ANY_WARP = 1 << 31;  // for what cp.async wrote, which its reader fences
struct Cta {
  alignas(1024) char shared[SHARED_BYTES];
  // For each 16 bytes of shared memory: what they last held, and a bit for each warp with an unfenced write to them.
  char seen[SHARED_BYTES];
  u32 unfenced[SHARED_BYTES / LINE];
  std::vector<Thread> threads;
  std::array<Meeting, 16 + 32> meetings;  // the named barriers, then each warp's
  std::map<u32, Barrier> barriers;
  Words posted[32][2][32];
};

char* shared;
int current, block;
static Cta ctas[2], *cta;
static int cluster_size;
static Meeting cluster_meeting;
static jmp_buf scheduler;
static void (*body)(const void*);
static const void* arguments;
static long progress;
static const char* fault;

static bool fencing;
static std::mt19937 draw;
static std::vector<bool*> sleepers;

static void enter(int rank) {
  block += rank - (cta - ctas);
  cta = ctas + rank;
  shared = cta->shared;
}

// Puts all changes since the last call down to one warp. If it has fenced since, that covers them.
static void note_writes(int warp) {
  for (u32 page = 0; page < SHARED_BYTES; page += PAGE) {
    if (!std::memcmp(shared + page, cta->seen + page, PAGE)) continue;
    for (u32 at = page; at < page + PAGE; at += LINE)
      if (std::memcmp(shared + at, cta->seen + at, LINE)) cta->unfenced[at / LINE] |= 1 << warp;
    std::memcpy(cta->seen + page, shared + page, PAGE);
  }
  if (!fencing) return;
  for (auto& warps : cta->unfenced) warps &= ~(1 << warp | ANY_WARP);
  fencing = false;
}
static void check_fenced(u32 first, u32 bytes) {
  if (fencing) note_writes(current / 32);
  for (u32 at = first; at < first + bytes; at += LINE)
    if (cta->unfenced[at / LINE]) fault = "let TMA or a product read shared memory with no fence after its write";
}
static void note_load(u32 first, u32 bytes) {
  std::memcpy(cta->seen + first, shared + first, bytes);
  std::memset(cta->unfenced + first / LINE, 0, bytes / LINE * sizeof(*cta->unfenced));
}

// `swapcontext` would make a system call each time, so contexts only start the threads.
__attribute__((noinline)) static void yield() {
  if (!_setjmp(cta->threads[current].place)) _longjmp(scheduler, 1);
}
__attribute__((noinline)) static void resume() {
  Thread& thread = cta->threads[current];
  if (thread.done || _setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.place, 1);
  ucontext_t context;
  getcontext(&context);
  thread.started = true;
  context.uc_stack = {thread.stack.data(), 0, thread.stack.size()};
  makecontext(&context, [] { body(arguments), cta->threads[current].done = true, ++progress, yield(); }, 0);
  setcontext(&context);
}
static void reset(int count) {
  std::memset(shared, 0xff, SHARED_BYTES);
  cta->meetings = {};
  cta->barriers.clear();
  note_load(0, SHARED_BYTES);
  cta->threads.resize(count);
  for (Thread& thread : cta->threads) {
    thread.stack.resize(1 << 16);
    thread.started = thread.done = false;
    thread.exchanges = 0;
    thread.queues = {};
    thread.copies = {};
  }
}
static const char* check_ending() {
  for (Thread& thread : cta->threads) {
    if (!thread.done) return "deadlocked";
    for (const Deferred& queue : thread.queues)
      if (!queue.open.empty() || !queue.committed.empty()) return "ended with a store or a product in flight";
    if (!thread.copies.empty()) return "ended with a copy in flight";
    for (auto& land : std::exchange(thread.landing, {})) land();
  }
  for (const auto& [at, barrier] : cta->barriers)
    if (!barrier.loads.empty()) return "ended with a load in flight";
  return nullptr;
}
const char* run(int blocks, int cluster, int count, void (*kernel)(const void*), const void* given) {
  body = kernel;
  arguments = given;
  fault = nullptr;
  cluster_size = cluster;
  if (blocks % cluster) return "has a grid that is no multiple of its cluster";
  for (int first_block = 0; first_block < blocks; first_block += cluster) {
    cta = ctas;
    block = first_block;
    for (int rank = 0; rank < cluster; ++rank) enter(rank), reset(count);
    draw.seed(first_block);
    for (int stuck = 0; stuck < 500 * cluster;) {
      if (stuck > 40 && !sleepers.empty()) {
        std::swap(sleepers[draw() % sleepers.size()], sleepers.back());
        *sleepers.back() = false;
        sleepers.pop_back();
        stuck = 0;
      }
      const int warp = draw() % (cluster * count / 32), first = warp * 32 % count;
      enter(warp * 32 / count);
      const long at_start = progress;
      for (long before = -1; before != progress; stuck = before == progress ? stuck + 1 : 0) {
        before = progress;
        for (current = first; current < first + 32; ++current) resume();
        if (fencing) note_writes(first / 32);
      }
      if (progress != at_start) note_writes(first / 32);
    }
    for (int rank = 0; rank < cluster; ++rank) {
      enter(rank);
      if (const char* reason = check_ending()) return reason;
    }
  }
  return fault;
}

static void meet(Meeting& meeting, int count, bool waits) {
  const int round = meeting.round;
  ++progress;
  if (++meeting.arrived == count) meeting = {0, round + 1};
  while (waits && meeting.round == round) yield();
}
void meet(int id, int count, bool waits) { meet(cta->meetings[id], count, waits); }
const Words* exchange(Words words) {
  Words* board = cta->posted[current / 32][cta->threads[current].exchanges++ % 2];
  board[current % 32] = words;
  meet(16 + current / 32, 32, true);
  return board;
}
static void update(u32 at, int arrivals, int bytes) {
  Barrier& barrier = cta->barriers.at(at);
  barrier.missing -= arrivals;
  barrier.bytes += bytes;
  ++progress;
  if (barrier.missing == 0 && barrier.bytes == 0) {
    barrier.missing = barrier.arrivals;
    barrier.phase ^= 1;
  }
}

static void defer(Queue queue, std::function<void()> action) {
  cta->threads[current].queues[queue].open.push_back(std::move(action));
}
void commit(Queue queue) {
  auto& [open, committed] = cta->threads[current].queues[queue];
  committed.push_back(std::move(open));
  open.clear();
}
void await(Queue queue, int pending) {
  for (auto& committed = cta->threads[current].queues[queue].committed; int(committed.size()) > pending;
       committed.pop_front())
    for (auto& action : committed.front()) action();
}

static unsigned short& swizzled(u32 at) {
  return *reinterpret_cast<unsigned short*>(shared + (at ^ (at >> 7 & 7) << 4));
}
// Visits a box's elements in shared memory, with those in global memory that are within bounds, or else null.
template <class Visit>
static void each_element(const TensorMap& tensor, Position at, u32 box, Visit visit) {
  Map map;
  std::memcpy(&map, &tensor, sizeof(map));
  if (!map.data) fault = "used the map of an empty tensor, which has none";
  for (int row = 0; row < map.rows; ++row) {
    const int token = at.token + row;
    const bool inside = token >= 0 && token < map.sizes[2] && at.batch >= 0 && at.batch < map.sizes[3];
    char* start = map.data + at.head * map.strides[0] + token * map.strides[1] + at.batch * map.strides[2];
    auto* far = reinterpret_cast<unsigned short*>(start) + at.channel;
    for (int i = 0; i < 64; ++i)
      visit(swizzled(box + 128 * row + 2 * i), inside && at.channel + i < map.sizes[0] ? far + i : nullptr);
  }
}
static u32 box_bytes(const TensorMap& tensor) {
  Map map;
  std::memcpy(&map, &tensor, sizeof(map));
  return map.rows * 128;
}
// Term k of row or column `index` of the operand that a descriptor names.
static inline unsigned short& operand_at(u32 descriptor, bool down, int index, int k) {
  const u32 start = (descriptor & 0x3fff) << 4;
  const u32 leading = (descriptor >> 16 & 0x3fff) << 4;
  const int row = down ? k : index, column = down ? index : k;
  return swizzled(start + row * 128 + column / 64 * leading + column % 64 * 2);
}
static inline float element(Format format, u32 descriptor, bool down, int index, int k) {
  return widen(format, operand_at(descriptor, down, index, k));
}
// Term k of one of this thread's two rows, from a warp's left operand.
static inline float term(Format format, const Words* lanes, int half, int k) {
  return widen(format, lanes[current % 32 / 4 * 4 + k % 8 / 2].x[k / 8 * 2 + half] >> k % 2 * 16);
}
// Terms are read from registers at once, and from shared memory when the product is awaited.
template <Format F, bool B_MN_MAJOR>
static void queue_product_of(const Product& p) {
  using Sums = float __attribute__((vector_size(16)));  // two rows by two columns
  const int lane = current % 32, row = current / 32 % 4 * 16 + lane / 4;
  std::array<float, 32> held = {};
  for (int i = 0; p.lanes && i < 32; ++i) held[i] = term(F, p.lanes, i / 16, i % 16);
  defer(PRODUCTS, [=] {
    const auto left = [&](int half, int k) {
      return p.lanes ? held[16 * half + k] : element(F, p.a, p.a_mn_major, row + 8 * half, k);
    };
    Sums a[16];
    for (int k = 0; k < 16; ++k) {
      const float upper = left(0, k), lower = left(1, k);
      a[k] = Sums{upper, upper, lower, lower};
    }
    for (int i = 0; i < p.columns / 8; ++i) {
      const int column = 8 * i + lane % 4 * 2;
      Sums sums = {};
      if (p.add) std::memcpy(&sums, p.d + 4 * i, sizeof(sums));
      _Pragma("GCC unroll 16") for (int k = 0; k < 16; ++k) {
        const float even = element(F, p.b, B_MN_MAJOR, column, k);
        const float odd = element(F, p.b, B_MN_MAJOR, column + 1, k);
        sums += a[k] * Sums{even, odd, even, odd};
      }
      std::memcpy(p.d + 4 * i, &sums, sizeof(sums));
    }
  });
}
// Checks an operand's 16 terms, for so many rows or columns from `first` on.
static void check_operand(u32 descriptor, bool down, int first, int count) {
  const int index_step = down ? 8 : 1, term_step = down ? 1 : 8;
  for (int index = first; index < first + count; index += index_step)
    for (int k = 0; k < 16; k += term_step)
      check_fenced(reinterpret_cast<char*>(&operand_at(descriptor, down, index, k)) - shared, 1);
}
void queue_product(const Product& p) {
  if (current % 32 == 0) {
    if (!p.lanes) check_operand(p.a, p.a_mn_major, current / 32 % 4 * 16, 16);
    check_operand(p.b, p.b_mn_major, 0, p.columns);
  }
  if (p.format == FP16) return p.b_mn_major ? queue_product_of<FP16, true>(p) : queue_product_of<FP16, false>(p);
  return p.b_mn_major ? queue_product_of<BF16, true>(p) : queue_product_of<BF16, false>(p);
}

static void defer_load(u32 to, u32 bytes, u32 barrier, std::function<void()> copy) {
  if (cta->barriers.at(barrier).unfenced_by >= 0) fault = "gave TMA a barrier with no fence after its initialisation";
  std::memset(shared + to, 0xff, bytes);
  note_load(to, bytes);
  ++progress;
  cta->barriers.at(barrier).loads.push_back([=] { copy(), note_load(to, bytes), update(barrier, 0, -bytes); });
}
static void defer_store(u32 from, u32 bytes, std::function<void()> copy) {
  check_fenced(from, bytes);
  defer(STORES, std::move(copy));
}

// Runs `action` in the CTA that a remote address names, on the address there.
template <class Action>
static void in_cta_of(u32 remote, Action action) {
  const int own = cta - ctas;
  enter((remote >> RANK_SHIFT) - 1);
  if (std::all_of(cta->threads.begin(), cta->threads.end(), [](const Thread& x) { return x.done; }))
    fault = "reached into a CTA that had exited";
  action(remote % (1 << RANK_SHIFT));
  enter(own);
}

}  // namespace emulation

void mbarrier_init(u32 at, int arrivals) { cta->barriers[at] = {arrivals, arrivals, 0, 0, current, {}}; }
void mbarrier_invalidate(u32 at) {
  if (!cta->barriers.at(at).loads.empty()) fault = "retired a barrier with a load in flight";
  cta->barriers.erase(at);
}
void mbarrier_arrive(u32 at) { update(at, 1, 0); }
void mbarrier_expect_tx(u32 at, u32 bytes) { update(at, 1, bytes); }
void mbarrier_wait(u32 at, u32 parity) {
  bool asleep = current % 32 == 0 && draw() % SLEEPS == 0;
  if (asleep) sleepers.push_back(&asleep);
  while (asleep) yield();
  for (Barrier& barrier = cta->barriers.at(at); barrier.phase == int(parity);) {
    if (barrier.missing > 0 || barrier.loads.empty())
      yield();
    else
      for (auto& land : std::exchange(barrier.loads, {})) land();
  }
}
void fence_async_proxy() {
  fencing = true;
  for (auto& [at, barrier] : cta->barriers)
    if (barrier.unfenced_by == current) barrier.unfenced_by = -1;
}

void cluster_sync() { meet(cluster_meeting, cluster_size * cta->threads.size(), true); }
void mbarrier_arrive_remote(u32 at) { in_cta_of(at, mbarrier_arrive); }
void store_remote(u32 to, const void* from, u32 bytes, u32 barrier) {
  Words value;
  std::memcpy(&value, from, bytes);
  to %= 1 << RANK_SHIFT;
  in_cta_of(barrier, [&](u32 at) { defer_load(to, bytes, at, [=] { std::memcpy(shared + to, &value, bytes); }); });
}

void cp_async(u32 to, const void* from, bool exists) {
  if (to % 16 || (exists && reinterpret_cast<u64>(from) % 16)) fault = "gave cp.async an address that is not aligned";
  std::memset(shared + to, 0xff, LINE);
  note_load(to, LINE);
  cta->threads[current].copies.push_back([=] {
    exists ? std::memcpy(shared + to, from, LINE) : std::memset(shared + to, 0, LINE);
    note_load(to, LINE);
    cta->unfenced[to / LINE] = ANY_WARP;
  });
}
void cp_async_arrive(u32 at) {
  cta->barriers.at(at).loads.push_back([=, copies = std::exchange(cta->threads[current].copies, {})] {
    for (auto& land : copies) land();
    update(at, 0, -1);
  });
  update(at, 1, 1);
}
void cp_async_wait() {
  for (auto& land : std::exchange(cta->threads[current].copies, {})) land();
}

void semaphore_wait(const int* count, int least) {
  while (*static_cast<const volatile int*>(count) < least) yield();
}

void tma_load(u32 to, const TensorMap& map, Position at, u32 barrier) {
  defer_load(to, box_bytes(map), barrier,
             [=] { each_element(map, at, to, [](auto& near, auto* far) { near = far ? *far : 0; }); });
}
void tma_multicast(u32 to, const TensorMap& map, Position at, u32 barrier) {
  for (u32 rank : {0, 1}) in_cta_of(remote_address(barrier, rank), [&](u32 own) { tma_load(to, map, at, own); });
}
void tma_store(const TensorMap& map, Position at, u32 from) {
  defer_store(from, box_bytes(map), [=] {
    each_element(map, at, from, [](auto& near, auto* far) {
      if (far) *far = near;
    });
  });
}
void tma_reduce_add(const TensorMap& map, Position at, u32 from) {
  const Format format = reinterpret_cast<const Map&>(map).is_float16 ? FP16 : BF16;
  const auto add = [=](auto& near, auto* far) {
    if (far) *far = narrow(format, widen(format, *far) + widen(format, near));
  };
  defer_store(from, box_bytes(map), [=] { each_element(map, at, from, add); });
}
void bulk_load(u32 to, const void* from, u32 bytes, u32 barrier) {
  defer_load(to, bytes, barrier, [=] { std::memcpy(shared + to, from, bytes); });
}
template <class Write>
static void defer_bulk_store(u32 from, u32 bytes, Write write) {
  defer_store(from, bytes, [=] {
    std::vector<float> read(bytes / 4);
    std::memcpy(read.data(), shared + from, bytes);
    cta->threads[current].landing.push_back([=] { write(read); });
  });
}
void bulk_store(void* to, u32 from, u32 bytes) {
  defer_bulk_store(from, bytes, [=](const auto& read) { std::memcpy(to, read.data(), bytes); });
}
void bulk_add_floats(void* to, u32 from, u32 bytes) {
  defer_bulk_store(from, bytes, [=](const auto& read) {
    for (u32 i = 0; i < read.size(); ++i) static_cast<float*>(to)[i] += read[i];
  });
}
void tma_store_complete() {
  await(STORES, 0);
  for (auto& land : std::exchange(cta->threads[current].landing, {})) land();
  ++progress;
}
