// The persistent tile scheduler of attention's kernels. One warp runs it, and lists the work for all other warps.
//
// A work tile is one outer tile of one head: queries in the forward, and keys if BY_KEY. Each iteration of its main
// loop takes one inner tile of the other side, for one query head. CTAs are persistent, and draw tickets for work tiles
// from one atomic counter, a few iterations before they need them.
#pragma once
#include "dropout.cuh"
#include "mailbox.cuh"

constexpr int LIVE_WORDS = HAS_DEAD_KEYS ? ((BY_KEY ? OUTER : INNER) + 31) / 32 : 1;
constexpr int PAGE_RUNS = PAGED ? INNER / (PAGED ? PAGE_ROWS : 1) : 1;  // of a tile of keys, each within one page

struct WorkTile {
  int iters;  // of its main loop. Below zero when no work tile is left.
  int first;  // its first outer token
  int rows;   // from there to the sequence's end
  Position at;
  AttentionMask mask;
  u32 live[LIVE_WORDS];  // if RANGED and BY_KEY: a bit for each of its keys
  bool all_live;
};

struct InnerTile {
  Position at;  // of the inner tile
  int token;    // the same within its sequence, or -1 when no iteration is left
  int rows;     // from there to the sequence's end
  DropoutKeys dropout;
  u32 live[LIVE_WORDS];  // if HAS_DEAD_KEYS and not BY_KEY: a bit for each of its keys
  bool partial;          // if HAS_DEAD_KEYS: some key is not live, or BY_KEY some pair does not count
  int pages[PAGE_RUNS], places[PAGE_RUNS];  // if PAGED
  // The rest is used only if BY_KEY. Where dQ is summed in order, a tile of queries has a semaphore. A key tile waits
  // until that holds `turn_before`, adds its dQ, and sets it to `turn`.
  bool adds_first, adds_last;
  int entry;              // in [heads][query tile ids]
  int turn_before, turn;  // both 0 if they are not ordered
};

// Draws tickets, by a whole warp. `drawn` counts the calls. A lone CTA needs no shared memory for that.
template <bool IN_CLUSTER>
struct TicketOffice {
  DEVICE void open() {}
  DEVICE static int draw(const Common& common, int& drawn) {
    if (!common.counter) return block_index();
    return from_lane(lane() == 0 ? atomic_increment(common.counter + BY_KEY) : 0, 0);
  }
  DEVICE void close(int drawn) const {}
};
// A cluster's first CTA draws for both.
template <>
struct TicketOffice<true> {
  Mailbox mailbox;
  int ticket;

  DEVICE void open() { mailbox.init(); }
  DEVICE int draw(const Common& common, int& drawn) {
    if (!common.counter) return block_index() / CLUSTER;
    if (cluster_rank() == 1) {
      mailbox.receive(drawn++, sizeof(ticket));
      const int received = warp_uniform(ticket);
      mailbox.release();
      return received;
    }
    const int own = TicketOffice<false>::draw(common, drawn);
    mailbox.acquire(drawn++);
    sync_warp();
    if (lane() == 0) mailbox.send(ticket, own);
    return own;
  }
  DEVICE void close(int drawn) const {
    if (cluster_rank() == 0) mailbox.acquire(drawn);
  }
};
using Tickets = TicketOffice<(CLUSTER > 1)>;

// The records that the scheduler warp writes, in two pipelines. An inner tile's record must outlast its data in a
// pipeline of DEPTH stages, and be written ahead of it. With mask tables to read, finding the next work tile takes the
// time of several iterations, so the scheduler then runs further ahead.
template <int DEPTH>
struct TileScheduler : Tickets {
  static constexpr u32 WORK_STAGES = 4, INNER_STAGES = DEPTH + (RANGED && !BY_KEY ? 8 : SPLIT ? 2 : 3);
  WorkTile work_tiles[WORK_STAGES];
  InnerTile inner_tiles[INNER_STAGES];
  Pipeline<WORK_STAGES> work_pipeline;
  Pipeline<INNER_STAGES> inner_pipeline;

  DEVICE void init(int work_readers) {
    open();
    work_pipeline.init(work_readers);
    inner_pipeline.init(1);
  }
  DEVICE WorkTile& work_tile(int number) { return work_tiles[u32(number) % WORK_STAGES]; }
  DEVICE InnerTile& inner_tile(int number) { return inner_tiles[u32(number) % INNER_STAGES]; }
  // Returns the work tile's number of iterations.
  DEVICE int wait_work_tile(int number) {
    work_pipeline.full.wait(number);
    return warp_uniform(work_tile(number).iters);
  }
  DEVICE const InnerTile& wait_inner_tile(int number) {
    inner_pipeline.full.wait(number);
    return inner_tile(number);
  }
};

// The last sequence that starts at or before an outer tile id. Each round of the search is one load by the warp.
DEVICE int owner(const Common& common, int tile_id) {
  int sequence = 0;
  for (int candidates = common.sequences; candidates > 1;) {
    candidates = (candidates + 31) / 32;
    const int probe = sequence + candidates * lane();
    const bool starts = lane() > 0 && probe < common.sequences && common.outer.first_tile_id(probe, OUTER) <= tile_id;
    sequence += candidates * popcount(ballot(starts));
  }
  return min(sequence, common.sequences - 1);
}

// Fills in the work tile of a ticket, and returns whether it has any rows. Neighbouring tickets share `l2_swizzle`
// batch-heads, which are few enough to stay in the L2 cache, and take their tiles longest first under a causal mask. So
// if BY_KEY, a tile's ticket is higher than those of the tiles before it.
DEVICE bool decode_work_tile(const Common& common, int ticket, WorkTile& work) {
  const u32 from_end = common.tile_ids * common.batch_heads - 1 - ticket;  // so that a short swizzle group comes first
  const u32 first_batch_head = from_end / (common.tile_ids * common.l2_swizzle) * common.l2_swizzle;
  const u32 width = min(u32(common.l2_swizzle), common.batch_heads - first_batch_head);
  const u32 within = from_end - first_batch_head * common.tile_ids;
  const u32 batch_head = first_batch_head + within % width;
  const u32 heads = BY_KEY ? common.heads / common.group : common.heads / PACKED_HEADS;
  int tile = BY_KEY ? common.tile_ids - 1 - within / width : within / width;
  const int sequence = common.packed() ? owner(common, tile) : batch_head / heads;
  if (common.packed()) tile -= common.outer.first_tile_id(sequence, OUTER);

  const Span outer = common.outer.span(sequence);
  if (PAGED && outer.length <= common.cache.most_short) return false;
  if (tile < 0 || tile >= (outer.length + OUTER - 1) / OUTER) return false;
  if (lane() == 0) {
    work.first = tile * OUTER;
    work.rows = outer.length - work.first;
    work.at = {common.packed() ? 0 : sequence, outer.start + work.first, int(batch_head % heads) * PACKED_HEADS, 0};
    work.mask = AttentionMask::of(common, sequence);
  }
  sync_warp();
  return true;
}

// Fills in a bit for each of COUNT keys, and returns whether all are set.
template <int COUNT>
DEVICE bool list_live_keys(const Common& common, const AttentionMask& mask, int key, u32 (&live)[LIVE_WORDS]) {
  bool missing = false;
  if (lane() < LIVE_WORDS) {
    const u32 bits = live[lane()] = mask.live_bits(common, key + 32 * lane());
    missing = ~bits << max(32 * int(lane() + 1) - COUNT, 0);
  }
  return !ballot(missing);
}

// The inner tiles that a work tile may have to visit. If BY_KEY, each comes once for every query head of the group.
struct BlockRange {
  int origin, stride, count;

  // If BY_KEY under a causal mask, all work tiles need the last query. A wave of work tiles that starts together goes
  // down from there, and the next wave, which ends together, goes up. So the work tiles of a wave read the same queries
  // while the L2 cache holds them.
  DEVICE BlockRange(const Common& common, const WorkTile& work, int ticket) {
    const Range seen = work.mask.block_range(common, work.first);
    const int alignment = BY_KEY || PICKED || common.aligned ? INNER : PAGED ? INNER / PAGE_RUNS : 1;
    const int begin = seen.first / alignment * alignment;
    const int tiles = seen.first < seen.end ? (seen.end - begin + INNER - 1) / INNER : 0;
    const bool down = BY_KEY && (common.wave == 0 || ticket / common.wave % 2 == 0);
    origin = down ? begin + (tiles - 1) * INNER : begin;
    stride = down ? -INNER : INNER;
    count = BY_KEY ? tiles * common.group : tiles;
  }
  DEVICE int token(const Common& common, u32 i) const { return origin + int(BY_KEY ? i / common.group : i) * stride; }
  DEVICE int head(const Common& common, const WorkTile& work, u32 i) const {
    return BY_KEY ? work.at.head * common.group + i % common.group : work.at.head;
  }
  // For 32 candidates, a bit that says whether each is visited, and unless BY_KEY a bit that says whether all its keys
  // are known to be live.
  struct Batch {
    u32 visited, whole;
  };
  DEVICE Batch batch(const Common& common, const WorkTile& work, int first) const {
    const int i = first + lane();
    const Liveness live = RANGED && !BY_KEY ? work.mask.liveness(common, token(common, i)) : Liveness{true, true};
    const bool meets = i < count && work.mask.meets(common, head(common, work, i), work.first, token(common, i));
    return {ballot(meets && live.any), RANGED && !BY_KEY ? ballot(live.all) : ~0u};
  }
};

// Finds a tile's pages and live keys. A missing page loads as zeros, and if it is in use the work tile gives NaN.
DEVICE void list_pages(const Cache& cache, AttentionMask& mask, int token, InnerTile& record) {
  constexpr int ROWS = INNER / PAGE_RUNS;
  const int first_of_run = token + min(int(lane()), PAGE_RUNS - 1) * ROWS;
  const int page = first_of_run < mask.inner.length ? cache.page(mask.sequence, first_of_run) : -1;
  if (lane() < PAGE_RUNS) {
    record.pages[lane()] = page;
    record.places[lane()] = first_of_run % cache.page_size;
  }
  const u32 missing = ballot(page < 0);
  const bool in_use = first_of_run < mask.inner.length && first_of_run + ROWS > mask.first_key;
  if (ballot(page < 0 && in_use) && !cache.is_padding(mask.sequence)) {
    if (lane() == 0) mask.first_key = -1;
    sync_warp();
  }
  const bool partial = missing || cache.key_mask || token < mask.first_key || token + INNER > mask.inner.length;
  if (lane() == 0) record.partial = partial;
  NO_UNROLL for (int row = lane(); row < 32 * LIVE_WORDS && partial; row += 32) {
    const int key = token + row;
    bool live = row < INNER && !(missing >> row / ROWS & 1) && key >= mask.first_key && key < mask.inner.length;
    if (live && cache.key_mask) live = cache.key_mask[i64(mask.sequence) * cache.capacity + key];
    const u32 bits = ballot(live);
    if (lane() == 0) record.live[row / 32] = bits;
  }
}

// What the mask's tables say about an inner tile, if BY_KEY. The reads depend on each other, so each lane looks up a
// tile of its own if the warp has the registers for that.
struct Lookup {
  static constexpr bool BY_LANE = PRODUCER_REGISTERS > 24;
  bool partial = false, ordered = false, last = false;
  int before = -1;  // the first key of the tile whose turn comes before

  Lookup() = default;
  DEVICE Lookup(const Common& common, const WorkTile& work, int head, int token) {
    partial = RANGED && (!work.all_live || !work.mask.query_tile(common, token).all.holds(work.first, OUTER));
    if constexpr (ADDS_D_Q) ordered = work.mask.is_ordered(common, token);
    if (ordered) {
      before = work.mask.neighbour(common, head, work.first, token, -OUTER);
      last = work.mask.neighbour(common, head, work.first, token, OUTER) < 0;
    }
  }
  DEVICE void write(const WorkTile& work, InnerTile& record) const {
    if (RANGED) record.partial = partial;
    record.adds_first = ordered && before < 0;
    record.adds_last = last;
    record.turn_before = before < 0 ? 0 : before / OUTER + 1;
    record.turn = ordered ? work.first / OUTER + 1 : 0;
  }
};

DEVICE void describe_inner_tile(const Common& common, WorkTile& work, int head, int token, bool whole,
                                InnerTile& record) {
  AttentionMask& mask = work.mask;
  if (lane() == 0) {
    record.at = {work.at.batch, mask.inner.start + token, BY_KEY ? head : head / common.group, 0};
    record.token = token;
    record.rows = mask.inner.length - token;
    if (DROPOUT) record.dropout = DropoutKeys::of(common, mask.sequence, head);
    if (BY_KEY) record.entry = head * common.query_tile_ids + mask.query_tile_id + token / 64;
  }
  if (PICKED && lane() < OUTER * INNER / 1024) {  // the bits of 32 queries and 32 keys fill a line of the L1 cache
    constexpr int RUNS = (BY_KEY ? INNER : OUTER) / 32;
    const int query = (BY_KEY ? token : work.first) + lane() % RUNS * 32,
              key = (BY_KEY ? work.first : token) + lane() / RUNS * 32;
    prefetch_line(common.picked_keys(mask.query_tile_id + query / 64, head, key)->of + query % 64);
  }
  if (PAGED) {
    list_pages(common.cache, mask, token, record);
  } else if (RANGED && !BY_KEY) {
    const bool all_live = whole || list_live_keys<INNER>(common, mask, token, record.live);
    if (lane() == 0) record.partial = !all_live;
  }
}

// The ticket of the next work tile that has rows, or -1. Where there are as many clusters as tickets, each takes only
// one.
DEVICE int fetch_work_tile(const Common& common, Tickets& tickets, int& drawn, bool is_first, WorkTile& work) {
  for (; is_first || common.tile_ids * common.batch_heads > common.clusters; is_first = false) {
    const int ticket = tickets.draw(common, drawn);
    if (ticket >= common.tile_ids * common.batch_heads) break;
    if (decode_work_tile(common, ticket, work)) return ticket;
  }
  return -1;
}

// The scheduler warp's main loop. Returns the number of iterations in all of this CTA's work tiles.
template <int DEPTH>
DEVICE int run_scheduler(const Common& common, TileScheduler<DEPTH>& scheduler) {
  for (int number = 0, iter = 0, drawn = 0;; ++number) {
    WorkTile& work = scheduler.work_tile(number);
    scheduler.work_pipeline.producer_acquire(number);
    const int ticket = fetch_work_tile(common, scheduler, drawn, number == 0, work);
    if (ticket < 0) {
      if (lane() == 0) work.iters = -1;
      scheduler.work_pipeline.producer_commit(number);
      scheduler.close(drawn);
      return iter;
    }
    work.mask.prefetch_rows(common, work.first);
    const BlockRange range(common, work, ticket);
    int iters = range.count;
    BlockRange::Batch batch = {};
    if (RANGED || common.blocks) {  // backwards, which leaves the first batch at hand
      iters = 0;
      NO_UNROLL for (int first = (range.count - 1) & -32; first >= 0; first -= 32) {
        batch = range.batch(common, work, first);
        iters += popcount(batch.visited);
      }
    }
    const bool all_live = !(RANGED && BY_KEY) || list_live_keys<OUTER>(common, work.mask, work.first, work.live);
    if (lane() == 0) {
      work.iters = iters;
      work.all_live = all_live;
    }
    scheduler.work_pipeline.producer_commit(number);

    NO_UNROLL for (int first = 0; first < range.count; first += 32) {
      if (!RANGED || first > 0) batch = range.batch(common, work, first);
      u32 bits = batch.visited;
      Lookup own;
      if (BY_KEY && Lookup::BY_LANE && bits >> lane() & 1)
        own = Lookup(common, work, range.head(common, work, first + lane()), range.token(common, first + lane()));
      for (; bits; bits &= bits - 1, ++iter) {
        const int i = first + lowest_bit(bits);
        scheduler.inner_pipeline.producer_acquire(iter);
        if (BY_KEY && !Lookup::BY_LANE) own = Lookup(common, work, range.head(common, work, i), range.token(common, i));
        const bool whole = batch.whole >> lowest_bit(bits) & 1;
        describe_inner_tile(common, work, range.head(common, work, i), range.token(common, i), whole,
                            scheduler.inner_tile(iter));
        if (BY_KEY && lane() == lowest_bit(bits)) own.write(work, scheduler.inner_tile(iter));
        scheduler.inner_pipeline.producer_commit(iter);
      }
    }
  }
}
