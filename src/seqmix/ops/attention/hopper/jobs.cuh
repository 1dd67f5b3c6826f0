// What the producing warp of attention's Hopper kernels does: it takes jobs, walks their tiles and loads them.
//
// A job is one tile of the outer side, which is the queries in the forward and the keys in the backward. Its walk is
// the inner side's tiles that any of its rows sees. Blocks stay resident and take jobs from one counter.
#pragma once
#include "pipeline.cuh"

constexpr int QK_BOXES = QK_SIZE / 64, V_BOXES = V_SIZE / 64;

struct Span { int start, length; };

// The arguments that both directions have. Arrays of two are [outer, inner].
struct Call {
  int* counter;                 // starts at zero, or is null if each block has one job
  const void* bounds[2];        // null for a dense batch
  const unsigned char* blocks;  // the block mask, or null
  const i64* seed;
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
      const int begin = max(low, 0) / INNER, end = (min(high + min(rows, OUTER) - 1, inner.length) + INNER - 1) / INNER;
      // The backward's jobs under a causal mask all reach the last query. A wave that starts together walks down from
      // there, and the next, which ends together, up. So a wave's jobs meet the same queries while the L2 cache has them.
      const bool down = wave > 0 && number / wave % 2 == 0;
      origin = (down ? end - 1 : begin) * INNER, stride = down ? -INNER : INNER, tiles = end - begin;
      return true;
    }
    return false;
  }

  // Visits the walk of one query head, 32 tiles at a time: the first of them, and a bit for each that counts.
  template <class Visit> DEVICE void each_run(const Call& call, int head, Visit visit) const {
    _Pragma("unroll 1") for (int run = 0; run < tiles; run += 32) {
      bool counts = run + int(lane()) < tiles;
      if (call.blocks && counts) {
        const int row = first / call.block_sizes[0], column = (origin + (run + int(lane())) * stride) / call.block_sizes[1];
        const i64 plane = i64(call.mask_planes > 1 ? sequence : 0) * call.mask_heads + (call.mask_heads > 1 ? head : 0);
        const i64 index = plane * call.mask_sizes[0] * call.mask_sizes[1] + i64(row) * call.mask_strides[0] + i64(column) * call.mask_strides[1];
        counts = row < call.mask_sizes[0] && column < call.mask_sizes[1] && call.blocks[index];
      }
      visit(run, ballot(counts));
    }
  }
  DEVICE int count_steps(const Call& call, int head) const {
    int count = 0;
    each_run(call, head, [&](int, u32 bits) { count += count_bits(bits); });
    return count;
  }
  // Visits each tile's first token.
  template <class Visit> DEVICE void each_tile(const Call& call, int head, Visit visit) const {
    each_run(call, head, [&](int run, u32 bits) {
      for (; bits; bits &= bits - 1) visit(origin + (run + lowest_bit(bits)) * stride);
    });
  }
};

// Rows of boxes that lie [64 tokens][64 channels].
template <int ROWS, int BOXES> DEVICE void load_tile(const Tensor& x, Box (&tile)[ROWS][BOXES], Position at, u32 event) {
  UNROLL for (int i = 0; i < ROWS; ++i, at.token += 64) x.load<BOXES>(tile[i], at, event);
}
template <int ROWS, int BOXES> DEVICE void clear_tile(Box (&tile)[ROWS][BOXES], int rows) {
  _Pragma("unroll 1") for (int i = 8 * rows + lane(); i < 8 * 64 * ROWS; i += 32)
    UNROLL for (int box = 0; box < BOXES; ++box) tile[i / 512][box].vectors[i / 8 % 64][i % 8] = {};
}

// Fills a ring's buffer. A ragged tile of a packed batch brings rows of the next sequence, whose NaNs even a product
// with zero would spread. So the warp waits for such a tile itself, and clears them before it hands the tile on.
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
