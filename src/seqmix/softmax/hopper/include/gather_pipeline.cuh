// The pipeline of the forward kernels that gather their keys, and its producer warpgroup.
//
// One stream of stages brings a work tile's queries, then its keys 64 at a time, then the next work tile's queries. A
// stage's channels lie in two buffers:
//
//   early    the second half of the values, whose P V runs as soon as P is there
//   late     the first half, whose P V runs an iteration later, and then the other channels, which P replaces
//
// So fewer early buffers are needed. If SHARES_VALUES, the values are the keys' first channels, and else all of a key's
// channels are others. Q's late channels pass through a late buffer to registers, and its early ones have a buffer of
// their own.
#pragma once
#include "gather_results.cuh"
#include "rows.cuh"

constexpr int HALF = 64 * HALF_SLABS;  // channels
// The channels of the three runs, as products see them.
constexpr int QK_WIDTH = (QK_SIZE + 15) / 16 * 16;
constexpr int OTHER_FIRST = SHARES_VALUES ? 2 * HALF : 0, OTHER_WIDTH = clamped(QK_WIDTH - OTHER_FIRST, QK_WIDTH);
constexpr int FIRST_WIDTH = clamped(QK_WIDTH - OTHER_WIDTH, HALF), SECOND_WIDTH = QK_WIDTH - OTHER_WIDTH - FIRST_WIDTH;
static_assert(V_SIZE <= 2 * HALF && OTHER_WIDTH <= 64 * OTHER_SLABS && FIRST_WIDTH + OTHER_WIDTH <= 320);
static_assert(V_SIZE % (QUANTIZED && !SHARES_VALUES ? 16 : 8) == 0);
static_assert(QK_SIZE % (QUANTIZED ? 16 : 8) == 0, "rows are copied 16 bytes at a time");

enum Holds : u32 { KEYS, QUERIES, NOTHING };  // which ends the stream

// From the producers to the softmax warpgroup.
struct alignas(16) StageRecord {
  static constexpr u32 ALL_LIVE = 0xffff, INVALID = 1 << 16, CUTS_ROWS = 1 << 17;
  Vector flags;  // for each 16 keys: a bit for each that is live, and the flags above
  Holds holds;
  int token;  // of its first key, if it CUTS_ROWS
};
// From the softmax warpgroup to the value warpgroups. With a stage of KEYS, O is multiplied by the factors first. Any
// other stage ends the work tile before it, whose rows go to their targets times their factors.
struct Handoff {
  Pair factors[32];  // of a thread's two rows
  void* targets[64];
  Holds holds;
  bool is_partial;
};

struct GatherShared {
  // These three are boxes. Declared as such, their alignment would pad this structure.
  Vector late_buffers[STAGES][(HALF_SLABS + OTHER_SLABS) * BOX_BYTES / 16];
  Vector early_buffers[EARLY_STAGES][HALF_SLABS * BOX_BYTES / 16];
  Vector query_buffer[SHARES_VALUES ? HALF_SLABS * BOX_BYTES / 16 : 1];
  StageRecord records[STAGES];
  Handoff handoffs[STAGES];
  WorkTile work_tiles[STAGES + 1];
  Pipeline<STAGES> late_pipeline;         // which counts all stages: `iter`
  Pipeline<EARLY_STAGES> early_pipeline;  // which counts those of keys: `key_tile`
  Pipeline<1> query_pipeline;             // which counts work tiles: `number`
  MBarriers<STAGES> handed[2];            // for each value warpgroup

  DEVICE void init() {
    constexpr int PRODUCERS = WARPGROUP + 4;  // each thread's copies, and each warp's stores
    late_pipeline.full.init(PRODUCERS);
    late_pipeline.empty.init(8);  // both value warpgroups read P
    early_pipeline.full.init(PRODUCERS);
    early_pipeline.empty.init(4);
    query_pipeline.full.init(PRODUCERS);
    query_pipeline.empty.init(4);
    for (auto& barriers : handed) barriers.init(4);
  }
  DEVICE Box* late(int iter) { return reinterpret_cast<Box*>(late_buffers[u32(iter) % STAGES]); }
  DEVICE Box* early(int key_tile) { return reinterpret_cast<Box*>(early_buffers[u32(key_tile) % EARLY_STAGES]); }
  DEVICE Box* early_queries() { return reinterpret_cast<Box*>(query_buffer); }
  DEVICE Box* weights(int iter) { return late(iter) + HALF_SLABS; }
  DEVICE StageRecord& record(int iter) { return records[u32(iter) % STAGES]; }
  DEVICE Handoff& handoff(int iter) { return handoffs[u32(iter) % STAGES]; }
  DEVICE WorkTile& work_tile(int number) { return work_tiles[u32(number) % (STAGES + 1)]; }
};

// Each warp of the producer warpgroup fills 16 rows of every stage, with cp.async. A lane brings its `gathered_row`.
struct Gatherer {
  static constexpr int KEY_BYTES = QUANTIZED ? 1 : 2;  // of an element
  GatherShared& shared;
  int iter = 0, number = 0;

  template <int BYTES, bool IS_LATE, bool HAS_VALUES = !SHARES_VALUES>
  DEVICE static void copy(Box* buffer, Source source) {
    UNROLL for (u32 first = 0; first < 16; first += 4) {
      const char* row = pointer_from_lane(source.key, first + lane() / 8);
      const u32 to = address_of(&buffer->at(16 * warp() + first + lane() / 8, lane() % 8));
      copy_run<BYTES, QK_SIZE, IS_LATE ? 0 : HALF, IS_LATE ? FIRST_WIDTH : SECOND_WIDTH>(to, row);
      if (IS_LATE) copy_run<BYTES, QK_SIZE, OTHER_FIRST, OTHER_WIDTH>(to + HALF_SLABS * BOX_BYTES, row);
      if (HAS_VALUES)
        copy_run<BYTES, V_SIZE, IS_LATE ? 0 : HALF, HALF>(to, pointer_from_lane(source.value, first + lane() / 8));
    }
  }
  template <int DEPTH>
  DEVICE static void commit(Pipeline<DEPTH>& pipeline, int count) {
    cp_async_arrive(pipeline.full.at(count));
    pipeline.producer_commit(count);
  }

  // From the bytes of a row in every other slab, to 16 bits in all slabs.
  template <int WIDTH>
  DEVICE static void widen_run(Box* slabs, u32 row) {
    constexpr int SLABS = (WIDTH + 63) / 64;
    u64 codes[SLABS + 1];
    UNROLL for (int i = 0; i < SLABS; ++i)
      codes[i] = reinterpret_cast<const u64*>(&slabs[i / 2 * 2].at(row, i % 2 * 4 + lane() % 8 / 2))[lane() % 2];
    sync_warp();
    UNROLL for (int i = 0; i < SLABS; ++i) {
      Vector wide;
      UNROLL for (int word = 0; word < 4; ++word) {
        const u32 halves = widen_fp8(codes[i] >> 16 * word);
        wide.words[word] = FORMAT == FP16 ? halves : pack<FORMAT>(widen_fp16(halves).x, widen_fp16(halves).y);
      }
      slabs[i].at(row, lane() % 8) = wide;
    }
  }
  template <bool IS_LATE>
  DEVICE static void widen(Box* buffer) {
    NO_UNROLL for (u32 first = 0; first < 4; ++first) {
      const u32 row = 16 * warp() + first + lane() / 8 * 4;  // neighbouring groups of lanes read different banks
      widen_run<!SHARES_VALUES ? HALF : IS_LATE ? FIRST_WIDTH : SECOND_WIDTH>(buffer, row);
      if (IS_LATE) widen_run<OTHER_WIDTH>(buffer + HALF_SLABS, row);
    }
    fence_async_proxy();
  }

  DEVICE void load_queries(const Rows& q, const Results& results, const WorkTile& work) {
    const auto own = results.query(work, gathered_row());
    const char* source = gathered_row() < work.rows ? q.at(work.batch, work.token + own.token, own.head) : nullptr;
    shared.late_pipeline.producer_acquire(iter);
    if (leads_warpgroup()) {
      shared.work_tile(number) = work;
      shared.record(iter).holds = QUERIES;
    }
    copy<2, true, false>(shared.late(iter), {source});
    commit(shared.late_pipeline, iter++);
    shared.query_pipeline.producer_acquire(number);
    copy<2, false, false>(shared.early_queries(), {source});
    commit(shared.query_pipeline, number++);
  }

  // `flags` are those of `StageRecord`.
  DEVICE void load_keys(Source source, u32 flags, int token) {
    const int key_tile = iter - number;
    flags |= ballot(source.key) & StageRecord::ALL_LIVE;
    shared.late_pipeline.producer_acquire(iter);
    if (lane() == 0) shared.record(iter).flags.words[warp()] = flags;
    if (leads_warpgroup()) {
      shared.record(iter).holds = KEYS;
      shared.record(iter).token = token;
    }
    copy<KEY_BYTES, true>(shared.late(iter), source);
    if (!QUANTIZED) commit(shared.late_pipeline, iter);
    shared.early_pipeline.producer_acquire(key_tile);
    copy<KEY_BYTES, false>(shared.early(key_tile), source);
    if (!QUANTIZED) commit(shared.early_pipeline, key_tile);
    if (QUANTIZED) {
      cp_async_wait();
      sync_warp();
      widen<true>(shared.late(iter));
      commit(shared.late_pipeline, iter);
      widen<false>(shared.early(key_tile));
      commit(shared.early_pipeline, key_tile);
    }
    ++iter;
  }

  DEVICE void finish() const {
    shared.late_pipeline.producer_acquire(iter);
    if (leads_warpgroup()) shared.record(iter).holds = NOTHING;
    commit(shared.late_pipeline, iter);
    cp_async_wait();
  }
};
