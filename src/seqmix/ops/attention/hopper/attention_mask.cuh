// The rule for what a query sees: sequences, the window, key ranges, the key mask and the block mask.
//
// A work tile has OUTER tokens of one side, and its main loop takes INNER tokens of the other side at a time. The outer
// side is the keys if BY_KEY, and else the queries. Tokens count from the start of their sequence.
#pragma once
#include "key_ranges.cuh"
#include "kv_cache.cuh"

// The channels of one CTA. Heads above 256 are SPLIT between the two CTAs of a cluster, which run the same work tiles,
// and add up their partial products Q K^T and dO V^T. Products sum 16 terms at a time. TMA fills what lies past a
// head's last channel with zeros.
constexpr bool SPLIT = CLUSTER > 1 && !MULTICASTS;
constexpr int PARTS = SPLIT ? CLUSTER : 1;
constexpr int QK_WIDTH = (QK_SIZE + 16 * PARTS - 1) / (16 * PARTS) * 16;
constexpr int V_WIDTH = (V_SIZE + 16 * PARTS - 1) / (16 * PARTS) * 16;
template <int WIDTH>
DEVICE Position own_part(Position at) {
  return {at.batch, at.token, at.head, SPLIT ? int(cluster_rank()) * WIDTH : at.channel};
}
// With PAGE_ROWS, the keys lie in a cache, from which TMA moves so many at a time.
constexpr bool PAGED = PAGE_ROWS > 0;
constexpr bool HAS_DEAD_KEYS = RANGED || PAGED;
static_assert(!PAGED || (!BY_KEY && !RANGED && PAGE_ROWS % 8 == 0 && INNER % (PAGED ? PAGE_ROWS : 1) == 0));
// A work tile of the forward may hold OUTER tokens of each of PACKED_HEADS heads that share a key head (PackGQA).
static_assert(OUTER * PACKED_HEADS % 64 == 0 && OUTER % 16 == 0 && INNER % 16 == 0);
static_assert(PACKED_HEADS == 1 || (!BY_KEY && !RANGED && !DROPOUT));
static_assert(!BY_KEY || INNER == 64, "the tables and the statistics have an entry for each 64 queries");

// The tables of `key_ranges` and `key_mask`, for tiles of 64 tokens: see triton/ranges.py. Only RANGED kernels have
// them.
struct alignas(16) QueryRanges {
  Range of[64];
};
struct alignas(16) QueryTile {
  Range any, all;
};
struct alignas(16) KeyTile {
  u32 live[2];
  Range queries;
};

// For 64 queries, a bit for each of 32 keys. In PICKED kernels these alone say which pairs count.
struct alignas(16) PickedWords {
  u32 of[64];
};
static_assert(!PICKED || (INNER % 32 == 0 && PACKED_HEADS == 1 && !PAGED));

// The queries or the keys: see kernels.py.
struct Side {
  FIELDS_OF_Side;

  DEVICE Span span(int sequence) const {
    return bounds ? Span{bounds[sequence], bounds[sequence + 1] - bounds[sequence]} : Span{0, total};
  }
  // As `seqmix.runtime.sequences.tile_ids` lays them out.
  DEVICE int first_tile_id(int sequence, int tile) const {
    return bounds ? bounds[sequence] / tile + sequence : sequence * ((total + tile - 1) / tile);
  }
};

// The arguments that all kernels have: see kernels.py.
struct Common {
  FIELDS_OF_Common;

  DEVICE const PickedWords* picked_keys(int query_tile_id, int head, int key) const {
    return picked + (i64(query_tile_id) * picked_groups + u32(u64(head) * picked_step >> 32)) * picked_words + key / 32;
  }
  DEVICE bool packed() const { return outer.bounds; }
  DEVICE const Side& queries() const { return BY_KEY ? inner : outer; }
  DEVICE const Side& keys() const { return BY_KEY ? outer : inner; }
};

struct Liveness {
  bool any, all;
};

// The mask of one sequence.
struct AttentionMask {
  int sequence;
  Span outer, inner;
  int query_tile_id, key_tile_id;  // of the sequence's first tiles of 64
  int first_key;                   // if PAGED: the first that any query sees, or -1 if the result must be NaN

  DEVICE static AttentionMask of(const Common& common, int sequence) {
    if (PAGED) {
      const Span queries = common.outer.span(sequence);
      const int keys = common.cache.keys(sequence, queries.length);
      const int first_key = max(common.cache.first_key(sequence, keys), keys - queries.length - common.outer.window);
      return {sequence, queries, {0, max(keys, 0)}, 0, 0, keys < 0 ? -1 : first_key};
    }
    const int query_tile_id = RANGED || PICKED || BY_KEY ? common.queries().first_tile_id(sequence, 64) : 0;
    const int key_tile_id = RANGED ? common.keys().first_tile_id(sequence, 64) : 0;
    return {sequence, common.outer.span(sequence), common.inner.span(sequence), query_tile_id, key_tile_id};
  }

  // ---- The window, which also keeps to the sequence. The two sides' last tokens are aligned.

  DEVICE static Range in_window(int first, int count, int length, int other_length, int before, int after) {
    const int position = first + other_length - length;
    return {max(position - before, 0), min(position + min(count, length - first) + after, other_length)};
  }
  DEVICE Range window_of_outer(const Common& common, int first, int count) const {
    return in_window(first, count, outer.length, inner.length, common.outer.window, common.inner.window);
  }
  DEVICE Range window_of_inner(const Common& common, int first, int count) const {
    return in_window(first, count, inner.length, outer.length, common.inner.window, common.outer.window);
  }

  // ---- The tables, which have the window in them

  DEVICE const QueryTile& query_tile(const Common& common, int query) const {
    return common.query_tiles[query_tile_id + query / 64];
  }
  DEVICE const KeyTile& key_tile(const Common& common, int key) const {
    return common.key_tiles[key_tile_id + key / 64];
  }
  // A bit for each of the 32 keys from a multiple of 32 on.
  DEVICE u32 aligned_live_bits(const Common& common, int key) const {
    return key < (BY_KEY ? outer : inner).length ? key_tile(common, key).live[key / 32 % 2] : 0;
  }
  DEVICE u32 live_bits(const Common& common, int key) const {
    const u64 low = aligned_live_bits(common, key & -32);
    const u64 high = aligned_live_bits(common, (key & -32) + 32);
    return (high << 32 | low) >> key % 32;
  }
  DEVICE bool has_live_keys(const Common& common, int key) const {
    const KeyTile& tile = key_tile(common, key);
    return tile.live[0] | tile.live[1];
  }
  // Whether any or all keys of an inner tile are live, judged by the whole words that hold their bits. No read waits
  // for another.
  DEVICE Liveness liveness(const Common& common, int key) const {
    u32 any = 0, all = ~0u;
    UNROLL for (int offset = 0; offset < INNER + 31; offset += 32) {
      const u32 bits = aligned_live_bits(common, min(key + offset, key + INNER - 1) & -32);
      any |= bits;
      all &= bits;
    }
    return {any != 0, all == ~0u};
  }

  // ---- All together

  // The inner tokens that one outer token sees, live or not. By key, the tables cannot say.
  DEVICE Range of_row(const Common& common, int row) const {
    if (RANGED && !BY_KEY) return common.ranges[query_tile_id + row / 64].of[row % 64];
    return window_of_outer(common, row, 1);
  }

  // Prefetches the outer tile's key ranges into L1, since its consumers would otherwise wait for them.
  DEVICE void prefetch_rows(const Common& common, int first) const {
    const int row = first + 16 * lane();
    if (RANGED && !BY_KEY && row < min(first + OUTER, outer.length))
      prefetch_line(&common.ranges[query_tile_id + row / 64].of[row % 64]);
  }

  // A bound on the inner tokens that the outer tile from `first` on sees.
  DEVICE Range block_range(const Common& common, int first) const {
    const Range window = window_of_outer(common, first, OUTER);
    if (!RANGED) return {PAGED ? max(window.first, first_key) : window.first, window.end};
    Range whole = {inner.length, 0};
    NO_UNROLL for (int row = first; row < min(first + OUTER, outer.length); row += 64) {
      if (BY_KEY && !has_live_keys(common, row)) continue;
      const Range own = BY_KEY ? key_tile(common, row).queries : query_tile(common, row).any;
      whole = {min(whole.first, own.first), max(whole.end, own.end)};
    }
    return whole;
  }

  // Whether a work tile must visit an inner tile that the window allows, for one query head. If so, the tile lies
  // within `block_range`. Unless BY_KEY, it must also have some `liveness`.
  DEVICE bool meets(const Common& common, int head, int first, int token) const {
    if (RANGED) {
      bool seen = false;
      NO_UNROLL for (int row = first; row < min(first + OUTER, outer.length); row += 64) {
        if (BY_KEY) seen |= query_tile(common, token).any.meets(row, 64) && has_live_keys(common, row);
        if (!BY_KEY) seen |= query_tile(common, row).any.meets(token, INNER);
      }
      if (!seen) return false;
    }
    if (!common.blocks) return true;
    const int row = first / common.outer.block_size;
    const int column = token / common.inner.block_size;
    if (row >= common.outer.mask_size || column >= common.inner.mask_size) return false;
    const i64 plane =
        i64(common.mask_planes > 1 ? sequence : 0) * common.mask_heads + (common.mask_heads > 1 ? head : 0);
    const i64 within = i64(row) * common.outer.mask_stride + i64(column) * common.inner.mask_stride;
    return common.blocks[plane * common.outer.mask_size * common.inner.mask_size + within];
  }

  // Whether the key tiles add to the dQ of a tile of queries in order, through its semaphore.
  DEVICE bool is_ordered(const Common& common, int token) const {
    const Range keys = RANGED ? query_tile(common, token).any : Range{};
    return keys.end - keys.first <= common.ordered_keys;
  }
  // By key: the first token of the nearest other tile of keys that meets these queries, or -1. `stride` is OUTER or
  // -OUTER.
  DEVICE int neighbour(const Common& common, int head, int first, int token, int stride) const {
    const Range keys = RANGED ? query_tile(common, token).any : window_of_inner(common, token, INNER);
    NO_UNROLL for (int other = first + stride; keys.meets(other, OUTER); other += stride)
      if (meets(common, head, other, token)) return other;
    return -1;
  }
};
