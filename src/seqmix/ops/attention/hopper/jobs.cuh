// What the producing warp of attention's Hopper kernels does: it takes jobs, walks their tiles and loads them.
//
// A job is one tile of the outer side, which is the queries in the forward and the keys in the backward. Its walk is
// the inner side's tiles that any of its rows sees. Blocks stay resident and take jobs from one counter.
#pragma once
#include "pipeline.cuh"

constexpr int QK_BOXES = QK_SIZE / 64, V_BOXES = V_SIZE / 64;

struct Span { int start, length; };

// The tables of `key_ranges` and `key_mask`, for tiles of 64 tokens: see triton/ranges.py. Only RANGED kernels have them.
struct Range {
  int first, end;
  DEVICE bool meets(int from, int count) const { return first < from + count && end > from; }
  DEVICE bool holds(int from, int count) const { return first <= from && end >= from + count; }
};
struct alignas(16) QueryRanges { Range of[64]; };
struct alignas(16) QueryTile { Range any, all; };
struct alignas(16) KeyTile { u64 live; Range queries; };

// A walk's tiles start at multiples of 64, which leaves the low bit of their first token for a flag. In the forward it
// says that some of the tile's keys are not live, and in the backward that some pairs do not count.
constexpr int PARTIAL = 1;

// The arguments that both directions have. Arrays of two are [outer, inner].
struct Call {
  int* counter;                 // starts at zero, or is null if each block has one job
  const void* bounds[2];        // null for a dense batch
  const unsigned char* blocks;  // the block mask, or null
  const i64* seed;
  const QueryRanges* ranges;
  const QueryTile* query_tiles;
  const KeyTile* key_tiles;
  int bounds_are_wide[2], totals[2];
  int sequences, heads, group;
  int slots, tracks, section;   // a track is a head with all its slots: of a packed batch, or of one dense sequence
  int before, after;            // the window, as the outer side sees it
  int mask_planes, mask_heads, mask_sizes[2], mask_strides[2], block_sizes[2];
  int threshold;
  float cap_scale, to_base_2;   // a score in base 2 is to_base_2 (q . k), or to_base_2 tanh(cap_scale (q . k))
  float keep_scale;

  DEVICE int boundary(int side, int i) const {
    const i64 token = bounds_are_wide[side] ? static_cast<const i64*>(bounds[side])[i] : static_cast<const int*>(bounds[side])[i];
    return token < 0 ? 0 : token > totals[side] ? totals[side] : int(token);
  }
  DEVICE Span span(int side, int sequence) const {
    if (!bounds[0]) return {0, totals[side]};
    const int start = boundary(side, sequence);
    return {start, max(boundary(side, sequence + 1) - start, 0)};
  }
  // As `seqmix.runtime.sequences.slots` lays them out.
  DEVICE int first_slot(int side, int sequence, int tile) const {
    return bounds[0] ? boundary(side, sequence) / tile + sequence : sequence * ((totals[side] + tile - 1) / tile);
  }
  // The last sequence that starts at or before an outer slot. Each round of the search is one load by the warp.
  DEVICE int owner(int slot, int tile) const {
    int sequence = 0;
    for (int candidates = sequences; candidates > 1;) {
      candidates = (candidates + 31) / 32;
      const int probe = sequence + candidates * lane();
      sequence += candidates * count_bits(ballot(lane() > 0 && probe < sequences && first_slot(0, probe, tile) <= slot));
    }
    return min(sequence, sequences - 1);
  }
};

struct Job {
  int steps;             // below zero when no job is left
  int sequence;
  Position at;           // of the first row
  int first, rows;       // the first row's place in its sequence, and the rows from there to the sequence's end
  Span inner;
  int low, high;         // row r sees the inner tokens from low + r up to high + r
  int origin, stride, tiles;  // of the walk: its tile n starts at the token origin + n stride
#if RANGED
  int query_slot, key_slot;  // in the tables, of the sequence's first tiles
#endif

  // Takes jobs until one has rows. Neighbouring numbers share a section of tracks, few enough to stay in the L2 cache,
  // and go through its slots in order of falling work under a causal mask.
  template <int OUTER, int INNER, bool BY_KEY> DEVICE bool take(const Call& call, bool is_first, int wave = 0) {
    for (; call.counter || is_first; is_first = false) {
      const int number = call.counter ? from_lane(lane() == 0 ? take_number(call.counter) : 0, 0) : block_index();
      const int from_end = call.slots * call.tracks - 1 - number;  // so that a short section comes first
      if (from_end < 0) break;
      const int base = from_end / call.slots / call.section * call.section, width = min(call.section, call.tracks - base);
      const int within = from_end - base * call.slots, track = base + within % width;
      const int heads = BY_KEY ? call.heads / call.group : call.heads;
      int slot = BY_KEY ? call.slots - 1 - within / width : within / width;
      sequence = call.bounds[0] ? call.owner(slot, OUTER) : track / heads;
      if (call.bounds[0]) slot -= call.first_slot(0, sequence, OUTER);
      const Span outer = call.span(0, sequence);
      if (slot < 0 || slot >= (outer.length + OUTER - 1) / OUTER) continue;
      first = slot * OUTER, rows = outer.length - first, inner = call.span(1, sequence);
      at = {call.bounds[0] ? 0 : sequence, outer.start + first, track % heads, 0};
      low = inner.length - rows - call.before, high = inner.length - rows + call.after + 1;
#if RANGED
      query_slot = call.first_slot(BY_KEY, sequence, 64), key_slot = call.first_slot(!BY_KEY, sequence, 64);
      const Range seen = reach<OUTER, BY_KEY>(call);
#else
      const Range seen = {max(low, 0), min(high + min(rows, OUTER) - 1, inner.length)};
#endif
      const int begin = seen.first / INNER, end = (seen.end + INNER - 1) / INNER;
      // The backward's jobs under a causal mask all reach the last query. A wave that starts together walks down from
      // there, and the next, which ends together, up. So a wave's jobs meet the same queries while the L2 cache has them.
      const bool down = wave > 0 && number / wave % 2 == 0;
      origin = (down ? end - 1 : begin) * INNER, stride = down ? -INNER : INNER, tiles = end - begin;
      return true;
    }
    return false;
  }

#if RANGED
  DEVICE const QueryTile& query_tile(const Call& call, int query) const { return call.query_tiles[query_slot + query / 64]; }
  // The bits of the 64 keys from `key` on, in a sequence of `keys`.
  DEVICE u64 live(const Call& call, int key, int keys) const { return key < keys ? call.key_tiles[key_slot + key / 64].live : 0; }

  // The inner tokens that the job's rows see.
  template <int OUTER, bool BY_KEY> DEVICE Range reach(const Call& call) const {
    Range whole = {inner.length, 0};
    UNROLL for (int row = 0; row < OUTER; row += 64) {
      if (row >= rows || (BY_KEY && !live(call, first + row, first + rows))) continue;
      const Range own = BY_KEY ? call.key_tiles[key_slot + (first + row) / 64].queries : query_tile(call, first + row).any;
      whole = {min(whole.first, own.first), max(whole.end, own.end)};
    }
    return whole;
  }

  // Whether the inner tile at `token` counts, and whether it is PARTIAL.
  template <int OUTER, int INNER, bool BY_KEY> DEVICE bool meets(const Call& call, int token, bool& partial) const {
    constexpr int QUERIES = BY_KEY ? INNER : OUTER, KEYS = BY_KEY ? OUTER : INNER;
    const int query = BY_KEY ? token : first, key = BY_KEY ? first : token;
    bool any_sees = false, any_live = false;
    UNROLL for (int i = 0; i < QUERIES; i += 64) {
      if (!BY_KEY && i >= rows) continue;
      const QueryTile tile = query_tile(call, query + i);
      any_sees |= tile.any.meets(key, KEYS);
      partial |= BY_KEY && !tile.all.holds(key, KEYS);
    }
    UNROLL for (int i = 0; i < KEYS; i += 64) {
      const u64 bits = live(call, key + i, BY_KEY ? first + rows : inner.length);
      any_live |= bits != 0;
      partial |= ~bits != 0;
    }
    return any_sees && any_live;
  }
#endif

  // Visits the walk of one query head, 32 tiles at a time: the first of them, a bit for each that counts, and one for
  // each that is PARTIAL.
  template <int OUTER, int INNER, bool BY_KEY, class Visit> DEVICE void each_run(const Call& call, int head, Visit visit) const {
    _Pragma("unroll 1") for (int run = 0; run < tiles; run += 32) {
      bool counts = run + int(lane()) < tiles, partial = false;
#if RANGED
      counts = counts && meets<OUTER, INNER, BY_KEY>(call, origin + (run + int(lane())) * stride, partial);
#endif
      if (call.blocks && counts) {
        const int row = first / call.block_sizes[0], column = (origin + (run + int(lane())) * stride) / call.block_sizes[1];
        const i64 plane = i64(call.mask_planes > 1 ? sequence : 0) * call.mask_heads + (call.mask_heads > 1 ? head : 0);
        const i64 index = plane * call.mask_sizes[0] * call.mask_sizes[1] + i64(row) * call.mask_strides[0] + i64(column) * call.mask_strides[1];
        counts = row < call.mask_sizes[0] && column < call.mask_sizes[1] && call.blocks[index];
      }
      visit(run, ballot(counts), RANGED ? ballot(partial) : 0);
    }
  }
  template <int OUTER, int INNER, bool BY_KEY> DEVICE int count_steps(const Call& call, int head) const {
    int count = 0;
    each_run<OUTER, INNER, BY_KEY>(call, head, [&](int, u32 bits, u32) { count += count_bits(bits); });
    return count;
  }
  // Visits each tile's first token, with its flag.
  template <int OUTER, int INNER, bool BY_KEY, class Visit> DEVICE void each_tile(const Call& call, int head, Visit visit) const {
    each_run<OUTER, INNER, BY_KEY>(call, head, [&](int run, u32 bits, u32 partial) {
      for (; bits; bits &= bits - 1) visit(origin + (run + lowest_bit(bits)) * stride + (partial >> lowest_bit(bits) & PARTIAL));
    });
  }
};

DEVICE int without_flag(int token) { return RANGED ? token & ~PARTIAL : token; }

// Rows of boxes that lie [64 tokens][64 channels].
template <int ROWS, int BOXES> DEVICE void load_tile(const Tensor& x, Box (&tile)[ROWS][BOXES], Position at, u32 event) {
  UNROLL for (int i = 0; i < ROWS; ++i, at.token += 64) x.load<BOXES>(tile[i], at, event);
}
template <int ROWS, int BOXES> DEVICE void clear_tile(Box (&tile)[ROWS][BOXES], int rows) {
  _Pragma("unroll 1") for (int i = 8 * rows + lane(); i < 8 * 64 * ROWS; i += 32)
    UNROLL for (int box = 0; box < BOXES; ++box) tile[i / 512][box].vectors[i / 8 % 64][i % 8] = {};
}

// Clears the rows whose bits are zero.
template <int BOXES> DEVICE void clear_rows(Box (&boxes)[BOXES], u64 live) {
  if (~live == 0) return;
  _Pragma("unroll 1") for (int row = lane() / 8; row < 64; row += 4)
    if (!(live >> row & 1)) {
      UNROLL for (int box = 0; box < BOXES; ++box) boxes[box].vectors[row][lane() % 8] = {};
    }
}

// Fills a ring's buffer. A ragged tile of a packed batch brings rows of the next sequence, whose NaNs even a product
// with zero would spread. So the warp waits for such a tile itself, and clears them before it hands the tile on.
// The same goes for keys that are not live.
struct Filler {
  Events<1>& landed;
  int ragged_tiles = 0;

  template <class Load, class Clear> DEVICE void fill(u32 filled, u32 bytes, bool ragged, Load load, Clear clear) {
    if (lane() == 0) {
      const u32 event = ragged ? landed.at(0) : filled;
      barrier_expect(event, bytes), load(event);
    }
    if (ragged) {
      landed.wait(ragged_tiles++);
      clear(), fence_shared_writes(), sync_warp();
      if (lane() == 0) barrier_arrive(filled);
    }
  }
};
