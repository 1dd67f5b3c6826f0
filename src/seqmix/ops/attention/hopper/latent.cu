// A step on a cache whose values are its keys' first channels, as latent attention's are. Each row is read once.
//
// This file finds a work tile's keys in the cache. The softmax package has the pipeline, the consumers and Stream-K.
#include "gather_consumers.cuh"
#include "kv_cache.cuh"
#include "split_keys.cuh"

// See latent.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

struct Shared {
  GatherShared gather;
  Share share;
};

struct Sequence {
  int number;
  Span queries;
  int keys;  // or -1 if they do not fit
  int first_key;

  DEVICE Sequence(const Arguments& args, int number) : number(number) {
    const int* bounds = args.bounds;
    queries = bounds ? Span{bounds[number], bounds[number + 1] - bounds[number]} : Span{0, args.results.tokens};
    keys = args.cache.keys(number, queries.length);
    first_key = max(args.cache.first_key(number, keys), position() - args.results.left);
  }
  DEVICE int position() const { return keys - queries.length; }
  DEVICE int rows(const Arguments& args) const { return queries.length * args.results.group; }
  DEVICE int rounds_of_head(const Arguments& args) const {
    return (rows(args) + 64 * args.team - 1) / (64 * args.team);
  }
  // A bound on every work tile's keys gives the cost.
  DEVICE Rounds rounds(const Arguments& args) const {
    const int window = args.results.left + args.results.right + min(queries.length, 62 / args.results.group + 2);
    return {rounds_of_head(args) * args.key_heads, (max(min(keys - first_key, window), 0) + 63) / 64};
  }
};

// The address of this lane's key, or null if it is not live. A key in use with no page makes the result NaN.
DEVICE const char* find_key(const Arguments& args, int sequence, int key_head, int first, int end, u32& flags) {
  const Cache& cache = args.cache;
  const int key = first + gathered_row();
  const int page = key < end ? cache.page(sequence, key) : -1;
  flags = any_lane(key < end && page < 0) && !cache.is_padding(sequence) ? StageRecord::INVALID : 0;
  if (page < 0 || (cache.key_mask && !cache.key_mask[i64(sequence) * cache.capacity + key])) return nullptr;
  return args.k_cache.at(page, u32(key) % cache.page_size, key_head);
}

DEVICE void load_work_tile(const Arguments& args, Gatherer& gatherer, const Sequence& sequence, int round, Range tiles,
                           int index, int count) {
  const Results& results = args.results;
  // Under a causal mask, later rows see more keys. Taking rounds from both ends in turn evens that out.
  const int of_head = sequence.rounds_of_head(args), key_head = round / of_head, turn = round % of_head;
  const int first_row = 64 * (args.team * (turn % 2 ? of_head - 1 - turn / 2 : turn / 2) + block_index() % args.team);
  const int rows = min(sequence.rows(args) - first_row, 64);
  if (rows <= 0) return;
  WorkTile work = {args.bounds ? 0 : sequence.number,
                   sequence.queries.start,
                   key_head * results.group,
                   key_head,
                   first_row,
                   rows,
                   sequence.position(),
                   -1,
                   index == 0 && results.sinks.data,
                   sequence.keys >= 0};
  list_piece(args.pieces, work, index, count);
  gatherer.load_queries(args.q, results, work);

  const int earliest = work.position + results.query(work, 0).token;
  const int latest = work.position + results.query(work, rows - 1).token;
  const Range seen_by_all = {latest - results.left, earliest + results.right + 1};
  const int begin = max(sequence.first_key, earliest - results.left);
  const int end = min(min(sequence.keys, latest + results.right + 1), begin + 64 * tiles.end);
  int first = begin + 64 * tiles.first;
  u32 flags;
  const char* key = find_key(args, sequence.number, key_head, first, end, flags);
  for (; first < end; first += 64) {
    const u32 own_flags = flags | (seen_by_all.holds(first, 64) ? 0 : StageRecord::CUTS_ROWS);
    const char* next = find_key(args, sequence.number, key_head, first + 64, end, flags);
    gatherer.load_keys({key}, own_flags, first);
    key = next;
  }
}

KERNEL(seqmix_attention_hopper_latent, GATHER_THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const auto rounds_of = [&](int sequence) { return Sequence(args, sequence).rounds(args); };
  if (thread_index() == 0) shared.gather.init();
  find_share<GATHER_THREADS>(shared.share, reinterpret_cast<WarpTotals*>(shared.gather.handoffs), args.sequences,
                             args.teams, block_index() / args.team, rounds_of);
  sync_after_init(GATHER_THREADS);
  run_roles(args.results, shared.gather, [&](Gatherer& gatherer) {
    clear_pieces(args.pieces);
    walk_share(shared.share, args.sequences, rounds_of,
               [&](int sequence, int round, Range tiles, int index, int count) {
                 load_work_tile(args, gatherer, Sequence(args, sequence), round, tiles, index, count);
               });
  });
}
