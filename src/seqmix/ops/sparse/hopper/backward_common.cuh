// What the backward kernels on key lists share. Their values lie in the keys, so dK includes dV.
#pragma once
#include "key_lists.cuh"
#include "pipeline.cuh"

constexpr int KEY_SLABS = (QK_SIZE + 63) / 64, VALUE_SLABS = (V_SIZE + 63) / 64;
constexpr int QK_WIDTH = (QK_SIZE + 15) / 16 * 16, V_WIDTH = (V_SIZE + 15) / 16 * 16;
constexpr int LINES = (QK_SIZE + 31) / 32;  // of 128 bytes, in a key's totals
static_assert(V_SIZE <= QK_SIZE);

// Up to 64 heads of one query.
struct WorkTile {
  int list, batch, token, head, rows, key_head;
  int count;  // of its keys, or a flag of `KeyLists`
};

// P or dS for 64 heads and 64 keys, in global memory.
struct Square {
  Vector rows[64][8];
};

DEVICE Fragments<FORMAT, 16> unpacked(Vector x) { return {{x.words[0], x.words[1], x.words[2], x.words[3]}}; }

// See scattering.py.
struct Arguments {
  FIELDS_OF_Arguments;

  // `number` counts from the first of this turn's chunk.
  DEVICE WorkTile work_tile(u32 number) const {
    const u32 of_group = (group + 63) / 64, of_list = of_group * (heads / keys.groups / group);
    const u32 list = (turn * chunk + number) / of_list, round = (turn * chunk + number) % of_list;
    const u32 query = list / keys.groups, first_row = round % of_group * 64;
    const int head = list % keys.groups * (heads / keys.groups) + round / of_group * group + first_row;
    return {int(list),
            int(query / tokens),
            int(query % tokens),
            head,
            min(group - int(first_row), 64),
            int(u32(head) / keys.key_group),
            warp_uniform(list < u32(keys.lists) ? keys.counts[list] : KeyLists::PADDING)};
  }
  // CTAs take work tiles in turn, so that neighbouring queries run together and share their keys in the L2 cache.
  template <class Visit>
  DEVICE void each_work_tile(Visit visit) const {
    for (u32 number = block_index(); number < u32(chunk); number += blocks) {
      const WorkTile work = work_tile(number);
      if (work.count != KeyLists::PADDING) visit(work, number);
      sync_warp();
    }
  }

  DEVICE int key_row(const WorkTile& work, int place) const {
    return place < work.count ? keys.list(work.list)[place] : -1;
  }
  DEVICE const char* head_row(const Rows& x, const WorkTile& work, int row) const {
    return row < work.rows ? x.at(work.batch, work.token, work.head + row) : nullptr;
  }
  // P, and then dS.
  DEVICE Square* squares_of(int number, int key_tile) const {
    return squares + 2 * (i64(number) * (keys.width / 64) + key_tile);
  }

  DEVICE i64 statistic(const WorkTile& work, int row) const {
    return (i64(work.batch) * heads + work.head + row) * tokens + work.token;
  }
  // In base 2. A row that does not exist gets weights of zero.
  DEVICE float lse_of(const WorkTile& work, int row) const {
    return row < work.rows ? lse[statistic(work, row)] * LOG2_E : as_float(0x7f800000);
  }
  // Delta times the scale, from this thread's share of O . dO.
  DEVICE float finish_delta(const WorkTile& work, int row, float share) const {
    float sum = quad_sum(share);
    if (row < work.rows && d_lse) sum -= d_lse[statistic(work, row)];
    if (row < work.rows && delta && lane() % 4 == 0) delta[statistic(work, row)] = sum;
    return sum * scale;
  }

  // From S, of which so many `columns` are keys.
  DEVICE Fragments<FORMAT, 64> weights(Accumulator<64>& s, const float (&logs)[2], int columns) const {
    UNROLL for (int i = 0; i < 32; ++i)
      s.x[i] = fast_exp2(s.x[i] * (scale * LOG2_E) - logs[i / 2 % 2]);
    if (columns < 64) s.fill([&](int pair) { return up_to(columns - 1, pair, s[pair]); });
    return to_fragments<FORMAT>(s);
  }
  // dS times the scale.
  DEVICE Pair score_gradients(Pair weights, Pair d_weights, float scaled_delta) const {
    return weights * (d_weights * scale - Pair{scaled_delta, scaled_delta});
  }

  template <int N>
  DEVICE void store_query_gradients(const WorkTile& work, int first_channel, const Accumulator<N>& sums) const {
    const i64 first_row = (i64(work.batch) * tokens + work.token) * heads + work.head;
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      Vector* row = d_q + (first_row + own_row(lower)) * (QK_SIZE / 8) + first_channel / 8;
      store_row<FORMAT>(own_row(lower) < work.rows ? row : nullptr, QK_SIZE - first_channel, sums, lower,
                        work.count == KeyLists::INVALID ? as_float(~0u) : 1);
    }
  }
};

// 32 columns of dK. Atomics are a fifth faster on whole lines, so two quads swap halves and add to one row at a time.
// Within a line, the totals keep the order of the accumulators: see `_finish` in scattering.py.
struct Lines {
  float x[4][4];  // for the upper and lower rows of an even quad and of its odd neighbour

  DEVICE explicit Lines(const float* columns) {
    const bool is_odd = lane() & 4;
    UNROLL for (int i = 0; i < 8; ++i) {
      const int lower = i / 4, at = i % 4 / 2 * 4 + 2 * lower + i % 2;
      const float theirs = shuffle_xor(is_odd ? columns[at] : columns[at + 8], 4);
      pin(x[2 * lower][i % 4] = is_odd ? theirs : columns[at]);
      pin(x[2 * lower + 1][i % 4] = is_odd ? columns[at + 8] : theirs);
    }
  }
};

// Where a thread's `Lines` go.
struct Targets {
  Quad* rows[4];

  // `key_row` is that of this lane's `gathered_row`.
  DEVICE Targets(const Arguments& args, int key_head, int key_row, int first_line = 0) {
    UNROLL for (int i = 0; i < 4; ++i) {
      const int row = from_lane(key_row, i / 2 * 8 + lane() / 8 * 2 + i % 2);
      const i64 line = (i64(row) * args.key_heads + key_head) * LINES + first_line;
      rows[i] = row < 0 ? nullptr : args.totals + 8 * line + lane() % 8;
    }
  }
  DEVICE void add(const Lines& lines, int line) const {
    UNROLL for (int i = 0; i < 4; ++i)
      atomic_add(rows[i] + 8 * line, {lines.x[i][0], lines.x[i][1], lines.x[i][2], lines.x[i][3]}, rows[i]);
  }
};
