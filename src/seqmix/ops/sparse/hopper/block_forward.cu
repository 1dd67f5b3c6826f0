// The forward by block of keys, for one work tile: see triton/by_block. Its K and V stay in shared memory, and each
// warpgroup takes 64 of its rows at a time. A row has just this one tile of keys, so there is no online softmax to
// pipeline. Instead two CTAs share a processor, and their four warpgroups overlap by themselves.
#include "key_ranges.cuh"
#include "online_softmax.cuh"
#include "rows.cuh"

struct WorkTile {
  int group, first_entry, entries, outer, token, keys;
};
struct Entry {
  u32 query : 11, last_key : 7, place : 14;
};

// See by_block.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int WARPGROUPS = 2, QK_WIDTH = (QK_SIZE + 15) / 16 * 16, V_WIDTH = (V_SIZE + 31) / 32 * 32;

struct Shared {
  Tile<KEYS, QK_WIDTH> k;
  Tile<KEYS, V_WIDTH> v;
  Tile<64, QK_WIDTH> q[WARPGROUPS];  // each warp writes and reads its own rows
};

// With zeros for the keys that no entry sees.
template <int SIZE, int WIDTH>
DEVICE void load_block(Tile<KEYS, WIDTH>& tile, const Rows& x, const WorkTile& work, int head) {
  for (int key = thread_index() / 8; key < KEYS; key += WARPGROUPS * WARPGROUP / 8) {
    const char* row = key < work.keys ? x.at(work.outer, work.token + key, head) : nullptr;
    UNROLL for (int slab = 0; slab < tile.SLABS; ++slab) {
      const int vector = 8 * slab + lane() % 8;
      cp_async(address_of(&tile.slabs[slab].at(key, lane() % 8)), row + 16 * vector, row && 8 * vector < SIZE);
    }
  }
}

struct Warpgroup {
  const Arguments& args;
  Shared& shared;
  const Entry* entries;
  const int rows, first_head, outer, wg;

  DEVICE Entry entry_of(int row) const { return entries[u32(min(row, rows - 1)) / GROUP]; }
  DEVICE void load_queries(int first_row, Entry entry) const {
    const int row = first_row + gathered_row(), token = args.turn * args.size - outer * args.tokens + entry.query;
    const char* source = row < rows ? args.q.at(outer, token, first_head + u32(row) % GROUP) : nullptr;
    gather_rows<QK_SIZE, 0, Tile<64, QK_WIDTH>::SLABS>(shared.q[wg].slabs, source);
  }

  DEVICE void attend(int first_row) const {
    const int next_row = first_row + 64 * WARPGROUPS;
    const Entry next = entry_of(next_row + gathered_row());
    const Entry own[2] = {entry_of(first_row + own_row(0)), entry_of(first_row + own_row(1))};
    Accumulator<KEYS> s;
    auto q = load_rows<FORMAT>(shared.q[wg]);
    gemm(s, OVERWRITE, q, k_major(shared.k));
    gemm_wait<0>(s, q);
    if (next_row < rows) load_queries(next_row, next);
    OnlineSoftmax softmax;
    softmax.reset(minus_infinity());
    const bool masks = any_lane(own[0].last_key < KEYS - 1 || own[1].last_key < KEYS - 1);
    if (masks) {
      UNROLL for (int lower = 0; lower < 2; ++lower)
        confine_row(s, lower, {0, int(own[lower].last_key) + 1});
    }
    float unused;
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      softmax.update_max<false>(s, lower, args.scores.to_base_2, unused);
      softmax.exponentiate(s, lower, args.scores.to_base_2);
    }
    auto weights = to_fragments<FORMAT>(s);
    Accumulator<V_WIDTH> out;
    gemm(out, OVERWRITE, weights, mn_major(shared.v));
    gemm_wait<0>(out, weights);
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      const int row = first_row + own_row(lower);
      const i64 at = i64(own[lower].query * args.picks + own[lower].place) * args.heads + first_head + u32(row) % GROUP;
      const float sum = quad_sum(softmax.row_sum[lower]);
      if (row < rows && lane() % 4 == 0) args.partial_lse[at] = softmax.row_max[lower] + fast_log2(sum);
      store_row<FORMAT>(row < rows ? args.partials + at * (V_SIZE / 8) : nullptr, V_SIZE, out, lower, fast_rcp(sum));
    }
  }
};

KERNEL(seqmix_sparse_attention_hopper_block_forward, WARPGROUPS* WARPGROUP, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const int number = u32(block_index()) / args.sets;
  if (number >= args.counters[args.turn]) return;
  const WorkTile work = args.work_tiles[number];
  const int first_head = (work.group * args.sets + u32(block_index()) % args.sets) * GROUP;
  load_block<QK_SIZE>(shared.k, args.k, work, u32(first_head) / args.key_group);
  load_block<V_SIZE>(shared.v, args.v, work, u32(first_head) / args.key_group);
  const Warpgroup own = {
      args,       shared,     args.entries + work.first_entry, warp_uniform(work.entries * GROUP), first_head,
      work.outer, warpgroup()};
  own.load_queries(64 * own.wg, own.entry_of(64 * own.wg + gathered_row()));
  cp_async_wait();
  fence_async_proxy();
  named_barrier_sync(BLOCK_BARRIER, WARPGROUPS * WARPGROUP);
  for (int first_row = 64 * own.wg; first_row < own.rows; first_row += 64 * WARPGROUPS) {
    own.attend(first_row);
    cp_async_wait();
    sync_warp();
  }
}
