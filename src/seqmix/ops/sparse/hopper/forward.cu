// Attention to key lists. A work tile is up to 64 heads of one query.
//
// This file finds a work tile's keys. The softmax package has the pipeline, the consumers and Stream-K, which serves
// if there are few queries. Otherwise CTAs take work tiles in turn, so that neighbouring queries run together and share
// their keys in the L2 cache.
#include "gather_consumers.cuh"
#include "key_lists.cuh"
#include "split_keys.cuh"

// See gathered.py.
struct Arguments {
  FIELDS_OF_Arguments;

  DEVICE int rounds_of_group() const { return (results.group + 64 * team - 1) / (64 * team); }
  DEVICE int rounds_of_list() const { return rounds_of_group() * (results.heads / keys.groups / results.group); }
  DEVICE WorkTile work_tile(int list, int round) const {
    const int query = u32(list) / keys.groups, rounds = rounds_of_group();
    const int head = u32(list) % keys.groups * (results.heads / keys.groups) + u32(round) / rounds * results.group;
    const int first_row = 64 * (u32(round) % rounds * team + (SPLITS_KEYS ? block_index() % team : 0));
    return {int(u32(query) / results.tokens),
            int(u32(query) % results.tokens),
            head,
            int(u32(head) / keys.key_group),
            first_row,
            min(results.group - first_row, 64),
            0,
            -1};
  }
};

struct Shared {
  GatherShared gather;
  Share share;
};

DEVICE void load_work_tile(const Arguments& args, Gatherer& gatherer, int list, int round, Range tiles, int index,
                           int pieces) {
  const int count = args.keys.counts[list], end = min(count, 64 * tiles.end);
  const int* rows = args.keys.list(list) + gathered_row();
  const auto row_at = [&](int first) { return first + gathered_row() < end ? rows[first] : -1; };
  WorkTile work = args.work_tile(list, round);
  if (work.rows <= 0 || count == KeyLists::PADDING) return;
  int row = row_at(64 * tiles.first);
  work.has_sinks = index == 0 && args.results.sinks.data;
  work.is_valid = count != KeyLists::INVALID;
  if (SPLITS_KEYS) list_piece(args.pieces, work, index, pieces);
  gatherer.load_queries(args.q, args.results, work);
  for (int first = 64 * tiles.first; first < end; first += 64) {
    const Source source = args.keys.source(row, work.key_head);
    row = row_at(first + 64);
    gatherer.load_keys(source, 0, 0);
  }
}

// The work tile after the one that is about to be loaded.
DEVICE void prefetch_work_tile(const Arguments& args, int list, int round) {
  const WorkTile work = args.work_tile(list, round);
  const int head = work.head + work.first_row + min(gathered_row(), work.rows - 1);
  prefetch_row<2 * QK_SIZE>(args.q.at(work.batch, work.token, head));
  prefetch_l2(args.keys.list(list) + max(min(32 * int(thread_index() % WARPGROUP), args.keys.width - 1), 0));
  prefetch_line(args.keys.counts + list);
}

KERNEL(seqmix_sparse_attention_hopper_forward, GATHER_THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto rounds_of = [&](int list) {
    const int count = args.keys.counts[list];
    return Rounds{count == KeyLists::PADDING ? 0 : args.rounds_of_list(), (count + 63) / 64};
  };
  if (thread_index() == 0) shared.gather.init();
  if (SPLITS_KEYS) {
    WarpTotals* scratch = reinterpret_cast<WarpTotals*>(shared.gather.handoffs);
    find_share<GATHER_THREADS>(shared.share, scratch, args.keys.lists, args.teams, block_index() / args.team,
                               rounds_of);
  }
  sync_after_init(GATHER_THREADS);
  run_roles(args.results, shared.gather, [&](Gatherer& gatherer) {
    if (SPLITS_KEYS) {
      clear_pieces(args.pieces);
      return walk_share(shared.share, args.keys.lists, rounds_of,
                        [&](int list, int round, Range tiles, int index, int count) {
                          load_work_tile(args, gatherer, list, round, tiles, index, count);
                        });
    }
    const u32 rounds = args.rounds_of_list();
    for (u32 list = block_index() / rounds, round = block_index() % rounds; list < u32(args.keys.lists);) {
      const u32 next_list = list + (round + args.teams) / rounds, next_round = (round + args.teams) % rounds;
      if (next_list < u32(args.keys.lists)) prefetch_work_tile(args, next_list, next_round);
      load_work_tile(args, gatherer, list, round, {0, 1 << 24}, 0, 1);
      list = next_list;
      round = next_round;
    }
  });
}
