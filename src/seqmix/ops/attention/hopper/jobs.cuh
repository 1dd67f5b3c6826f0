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

// The queries or the keys: see kernels.py.
struct Side {
  FIELDS_OF_Side;

  DEVICE int boundary(int i) const {
    const i64 token = bounds_are_wide ? static_cast<const i64*>(bounds)[i] : static_cast<const int*>(bounds)[i];
    return token < 0 ? 0 : token > total ? total : int(token);
  }
  DEVICE Span span(int sequence) const {
    if (!bounds) return {0, total};
    const int start = boundary(sequence);
    return {start, max(boundary(sequence + 1) - start, 0)};
  }
  // As `seqmix.runtime.sequences.slots` lays them out.
  DEVICE int first_slot(int sequence, int tile) const {
    return bounds ? boundary(sequence) / tile + sequence : sequence * ((total + tile - 1) / tile);
  }
};

// The arguments that both directions have: see kernels.py.
struct Common {
  FIELDS_OF_Common;

  DEVICE bool packed() const { return outer.bounds; }
  // The last sequence that starts at or before an outer slot. Each round of the search is one load by the warp.
  DEVICE int owner(int slot, int tile) const {
    int sequence = 0;
    for (int candidates = sequences; candidates > 1;) {
      candidates = (candidates + 31) / 32;
      const int probe = sequence + candidates * lane();
      sequence += candidates * count_bits(ballot(lane() > 0 && probe < sequences && outer.first_slot(probe, tile) <= slot));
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
  template <int OUTER, int INNER, bool BY_KEY> DEVICE bool take(const Common& common, bool is_first, int wave = 0) {
    for (; common.counter || is_first; is_first = false) {
      const int number = common.counter ? from_lane(lane() == 0 ? take_number(common.counter) : 0, 0) : block_index();
      const int from_end = common.slots * common.tracks - 1 - number;  // so that a short section comes first
      if (from_end < 0) break;
      const int base = from_end / common.slots / common.section * common.section, width = min(common.section, common.tracks - base);
      const int within = from_end - base * common.slots, track = base + within % width;
      const int heads = BY_KEY ? common.heads / common.group : common.heads;
      int slot = BY_KEY ? common.slots - 1 - within / width : within / width;
      sequence = common.packed() ? common.owner(slot, OUTER) : track / heads;
      if (common.packed()) slot -= common.outer.first_slot(sequence, OUTER);
      const Span outer = common.outer.span(sequence);
      if (slot < 0 || slot >= (outer.length + OUTER - 1) / OUTER) continue;
      first = slot * OUTER, rows = outer.length - first, inner = common.inner.span(sequence);
      at = {common.packed() ? 0 : sequence, outer.start + first, track % heads, 0};
      low = inner.length - rows - common.outer.window, high = inner.length - rows + common.inner.window + 1;
#if RANGED
      query_slot = (BY_KEY ? common.inner : common.outer).first_slot(sequence, 64), key_slot = (BY_KEY ? common.outer : common.inner).first_slot(sequence, 64);
      const Range seen = reach<OUTER, BY_KEY>(common);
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
  DEVICE const QueryTile& query_tile(const Common& common, int query) const { return common.query_tiles[query_slot + query / 64]; }
  // The bits of the 64 keys from `key` on, in a sequence of `keys`.
  DEVICE u64 live(const Common& common, int key, int keys) const { return key < keys ? common.key_tiles[key_slot + key / 64].live : 0; }

  // The inner tokens that the job's rows see.
  template <int OUTER, bool BY_KEY> DEVICE Range reach(const Common& common) const {
    Range whole = {inner.length, 0};
    UNROLL for (int row = 0; row < OUTER; row += 64) {
      if (row >= rows || (BY_KEY && !live(common, first + row, first + rows))) continue;
      const Range own = BY_KEY ? common.key_tiles[key_slot + (first + row) / 64].queries : query_tile(common, first + row).any;
      whole = {min(whole.first, own.first), max(whole.end, own.end)};
    }
    return whole;
  }

  // Whether the inner tile at `token` counts, and whether it is PARTIAL.
  template <int OUTER, int INNER, bool BY_KEY> DEVICE bool meets(const Common& common, int token, bool& partial) const {
    constexpr int QUERIES = BY_KEY ? INNER : OUTER, KEYS = BY_KEY ? OUTER : INNER;
    const int query = BY_KEY ? token : first, key = BY_KEY ? first : token;
    bool any_sees = false, any_live = false;
    UNROLL for (int i = 0; i < QUERIES; i += 64) {
      if (!BY_KEY && i >= rows) continue;
      const QueryTile tile = query_tile(common, query + i);
      any_sees |= tile.any.meets(key, KEYS);
      partial |= BY_KEY && !tile.all.holds(key, KEYS);
    }
    UNROLL for (int i = 0; i < KEYS; i += 64) {
      const u64 bits = live(common, key + i, BY_KEY ? first + rows : inner.length);
      any_live |= bits != 0;
      partial |= ~bits != 0;
    }
    return any_sees && any_live;
  }
#endif

  // Visits the walk of one query head, 32 tiles at a time: the first of them, a bit for each that counts, and one for
  // each that is PARTIAL.
  template <int OUTER, int INNER, bool BY_KEY, class Visit> DEVICE void each_run(const Common& common, int head, Visit visit) const {
    NO_UNROLL for (int run = 0; run < tiles; run += 32) {
      bool counts = run + int(lane()) < tiles, partial = false;
#if RANGED
      counts = counts && meets<OUTER, INNER, BY_KEY>(common, origin + (run + int(lane())) * stride, partial);
#endif
      if (common.blocks && counts) {
        const int row = first / common.outer.block_size, column = (origin + (run + int(lane())) * stride) / common.inner.block_size;
        const i64 plane = i64(common.mask_planes > 1 ? sequence : 0) * common.mask_heads + (common.mask_heads > 1 ? head : 0);
        const i64 index = plane * common.outer.mask_size * common.inner.mask_size + i64(row) * common.outer.mask_stride + i64(column) * common.inner.mask_stride;
        counts = row < common.outer.mask_size && column < common.inner.mask_size && common.blocks[index];
      }
      visit(run, ballot(counts), RANGED ? ballot(partial) : 0);
    }
  }
  template <int OUTER, int INNER, bool BY_KEY> DEVICE int count_steps(const Common& common, int head) const {
    int count = 0;
    each_run<OUTER, INNER, BY_KEY>(common, head, [&](int, u32 bits, u32) { count += count_bits(bits); });
    return count;
  }
  // Visits each tile's first token, with its flag.
  template <int OUTER, int INNER, bool BY_KEY, class Visit> DEVICE void each_tile(const Common& common, int head, Visit visit) const {
    each_run<OUTER, INNER, BY_KEY>(common, head, [&](int run, u32 bits, u32 partial) {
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
  NO_UNROLL for (int i = 8 * rows + lane(); i < 8 * 64 * ROWS; i += 32)
    UNROLL for (int box = 0; box < BOXES; ++box) tile[i / 512][box].vectors[i / 8 % 64][i % 8] = {};
}

// Clears the rows whose bits are zero.
template <int BOXES> DEVICE void clear_rows(Box (&boxes)[BOXES], u64 live) {
  if (~live == 0) return;
  NO_UNROLL for (int row = lane() / 8; row < 64; row += 4)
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
