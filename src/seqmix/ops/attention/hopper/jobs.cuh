// The scheduling warp of attention's kernels. It takes jobs, and lists their steps for all other warps.
//
// A job is one outer tile of one head. A step is one inner tile that it meets, for one query head. Blocks stay resident
// and take jobs from one counter, a few steps before they need them.
#pragma once
#include "dropout.cuh"

constexpr int LIVE_WORDS = HAS_DEAD_KEYS ? ((BY_KEY ? OUTER : INNER) + 31) / 32 : 1;
constexpr int PIECES = PAGED ? INNER / (PAGED ? PAGE_ROWS : 1) : 1;  // of a tile of keys, each within one page

struct Job {
  int steps;  // below zero when no job is left
  int first;  // its first outer token
  int rows;   // from there to the sequence's end
  Position at;
  Sight sight;
  u32 live[LIVE_WORDS];  // if RANGED and BY_KEY: a bit for each of its keys
  bool all_live;
};

struct Step {
  Position at;  // of the inner tile
  int token;    // the same within its sequence, or -1 when no step is left
  int rows;     // from there to the sequence's end
  DropoutKeys dropout;
  u32 live[LIVE_WORDS];               // if HAS_DEAD_KEYS and not BY_KEY: a bit for each of its keys
  bool partial;                       // if HAS_DEAD_KEYS: some key is not live, or BY_KEY some pair does not count
  int pages[PIECES], places[PIECES];  // if PAGED
  // The rest if BY_KEY. A turn counts the key tiles up to and including one that adds to these queries' dQ.
  bool adds_first, adds_last;
  int entry;              // in [heads][query tile ids]
  int turn_before, turn;  // both 0 if they are not ordered
};

// A step's record must outlast its place in a pipeline of DEPTH buffers, and be listed ahead of them. With tables to
// read, the next job takes several steps' time to find.
template <int DEPTH>
struct Schedule {
  static constexpr u32 JOBS = 4, STEPS = DEPTH + (RANGED && !BY_KEY ? 8 : 3);
  Job job_records[JOBS];
  Step step_records[STEPS];
  Pipeline<JOBS> jobs;
  Pipeline<STEPS> steps;

  DEVICE void init(int job_readers) {
    jobs.init(job_readers);
    steps.init(1);
  }
  DEVICE Job& job(int number) { return job_records[u32(number) % JOBS]; }
  DEVICE Step& step(int number) { return step_records[u32(number) % STEPS]; }
  // Returns its steps.
  DEVICE int await_job(int number) {
    jobs.full.wait(number);
    return warp_uniform(job(number).steps);
  }
  DEVICE const Step& await_step(int number) {
    steps.full.wait(number);
    return step(number);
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

// Finds the job that has a ticket, and returns whether it has rows. Neighbouring tickets share a section of tracks, few
// enough to stay in the L2 cache, and go through its tiles in order of falling work under a causal mask. So by key, a
// tile's ticket is higher than those of the tiles before it.
DEVICE bool find_job(const Common& common, int ticket, Job& job) {
  const u32 from_end = common.tile_ids * common.tracks - 1 - ticket;  // so that a short section comes first
  const u32 first_track = from_end / (common.tile_ids * common.section) * common.section;
  const u32 width = min(u32(common.section), common.tracks - first_track);
  const u32 within = from_end - first_track * common.tile_ids;
  const u32 track = first_track + within % width;
  const u32 heads = BY_KEY ? common.heads / common.group : common.heads;
  int tile = BY_KEY ? common.tile_ids - 1 - within / width : within / width;
  const int sequence = common.packed() ? owner(common, tile) : track / heads;
  if (common.packed()) tile -= common.outer.first_tile_id(sequence, OUTER);

  const Span outer = common.outer.span(sequence);
  if (PAGED && outer.length <= common.cache.most_short) return false;
  if (tile < 0 || tile >= (outer.length + OUTER - 1) / OUTER) return false;
  if (lane() == 0) {
    job.first = tile * OUTER;
    job.rows = outer.length - job.first;
    job.at = {common.packed() ? 0 : sequence, outer.start + job.first, int(track % heads), 0};
    job.sight = Sight::of(common, sequence);
  }
  sync_warp();
  return true;
}

// Fills in a bit for each of COUNT keys, and returns whether all are set.
template <int COUNT>
DEVICE bool list_live_keys(const Common& common, const Sight& sight, int key, u32 (&live)[LIVE_WORDS]) {
  bool missing = false;
  if (lane() < LIVE_WORDS) {
    const u32 bits = live[lane()] = sight.live_bits(common, key + 32 * lane());
    missing = ~bits << max(32 * int(lane() + 1) - COUNT, 0);
  }
  return !ballot(missing);
}

// The pairs of an inner tile and a query head that a job may meet, tile by tile.
struct Walk {
  int origin, stride, count;

  // By key under a causal mask, all jobs reach the last query. A wave of jobs that starts together walks down from
  // there, and the next, which ends together, up. So a wave's jobs meet the same queries while the L2 cache has them.
  DEVICE Walk(const Common& common, const Job& job, int ticket) {
    const Range reach = job.sight.reach(common, job.first);
    const int alignment = BY_KEY || common.blocks ? INNER : PAGED ? INNER / PIECES : 1;
    const int begin = reach.first / alignment * alignment;
    const int tiles = reach.first < reach.end ? (reach.end - begin + INNER - 1) / INNER : 0;
    const bool down = BY_KEY && (common.wave == 0 || ticket / common.wave % 2 == 0);
    origin = down ? begin + (tiles - 1) * INNER : begin;
    stride = down ? -INNER : INNER;
    count = BY_KEY ? tiles * common.group : tiles;
  }
  DEVICE int token(const Common& common, u32 i) const { return origin + int(BY_KEY ? i / common.group : i) * stride; }
  DEVICE int head(const Common& common, const Job& job, u32 i) const {
    return BY_KEY ? job.at.head * common.group + i % common.group : job.at.head;
  }
  // A bit for each of 32 pairs: whether it is a step, and by query whether its keys are known to be live.
  struct Batch {
    u32 steps, whole;
  };
  DEVICE Batch batch(const Common& common, const Job& job, int first) const {
    const int i = first + lane();
    const Liveness live = RANGED && !BY_KEY ? job.sight.liveness(common, token(common, i)) : Liveness{true, true};
    const bool meets = i < count && job.sight.meets(common, head(common, job, i), job.first, token(common, i));
    return {ballot(meets && live.any), RANGED && !BY_KEY ? ballot(live.all) : ~0u};
  }
};

// Finds a tile's pages and live keys. A missing page loads as zeros, and if it is in use the job gives NaN.
DEVICE void list_pages(const Cache& cache, Sight& sight, int token, Step& step) {
  constexpr int ROWS = INNER / PIECES;
  const int first_of_piece = token + min(int(lane()), PIECES - 1) * ROWS;
  const int page = first_of_piece < sight.inner.length ? cache.page(sight.sequence, first_of_piece) : -1;
  if (lane() < PIECES) {
    step.pages[lane()] = page;
    step.places[lane()] = first_of_piece % cache.page_size;
  }
  const u32 missing = ballot(page < 0);
  const bool in_use = first_of_piece < sight.inner.length && first_of_piece + ROWS > sight.first_key;
  if (ballot(page < 0 && in_use) && !cache.is_padding(sight.sequence)) {
    if (lane() == 0) sight.first_key = -1;
    sync_warp();
  }
  const bool partial = missing || cache.key_mask || token < sight.first_key || token + INNER > sight.inner.length;
  if (lane() == 0) step.partial = partial;
  NO_UNROLL for (int row = lane(); row < 32 * LIVE_WORDS && partial; row += 32) {
    const int key = token + row;
    bool live = row < INNER && !(missing >> row / ROWS & 1) && key >= sight.first_key && key < sight.inner.length;
    if (live && cache.key_mask) live = cache.key_mask[i64(sight.sequence) * cache.capacity + key];
    const u32 bits = ballot(live);
    if (lane() == 0) step.live[row / 32] = bits;
  }
}

// What the tables say of a step by key. The reads depend on each other, so each lane looks up a step of its own, if the
// warp has the registers for that.
struct Lookup {
  static constexpr bool BY_LANE = PRODUCER_REGISTERS > 24;
  bool partial = false, ordered = false, last = false;
  int before = -1;  // the first key of the tile whose turn comes before

  Lookup() = default;
  DEVICE Lookup(const Common& common, const Job& job, int head, int token) {
    partial = RANGED && (!job.all_live || !job.sight.query_tile(common, token).all.holds(job.first, OUTER));
    if constexpr (ADDS_D_Q) ordered = job.sight.is_ordered(common, token);
    if (ordered) {
      before = job.sight.neighbour(common, head, job.first, token, -OUTER);
      last = job.sight.neighbour(common, head, job.first, token, OUTER) < 0;
    }
  }
  DEVICE void write(const Job& job, Step& step) const {
    if (RANGED) step.partial = partial;
    step.adds_first = ordered && before < 0;
    step.adds_last = last;
    step.turn_before = before < 0 ? 0 : before / OUTER + 1;
    step.turn = ordered ? job.first / OUTER + 1 : 0;
  }
};

DEVICE void describe_step(const Common& common, Job& job, int head, int token, bool whole, Step& step) {
  Sight& sight = job.sight;
  if (lane() == 0) {
    step.at = {job.at.batch, sight.inner.start + token, BY_KEY ? head : head / common.group, 0};
    step.token = token;
    step.rows = sight.inner.length - token;
    if (DROPOUT) step.dropout = DropoutKeys::of(common, sight.sequence, head);
    if (BY_KEY) step.entry = head * common.query_tile_ids + sight.query_tile_id + token / 64;
  }
  if (PAGED) {
    list_pages(common.cache, sight, token, step);
  } else if (RANGED && !BY_KEY) {
    const bool all_live = whole || list_live_keys<INNER>(common, sight, token, step.live);
    if (lane() == 0) step.partial = !all_live;
  }
}

// The ticket of the next job that has rows, or -1. Where there are as many blocks as tickets, each takes only one.
DEVICE int take_job(const Common& common, bool is_first, Job& job) {
  for (; is_first || common.tile_ids * common.tracks > common.blocks_launched; is_first = false) {
    const int ticket =
        common.counter ? from_lane(lane() == 0 ? atomic_increment(common.counter + BY_KEY) : 0, 0) : block_index();
    if (ticket >= common.tile_ids * common.tracks) break;
    if (find_job(common, ticket, job)) return ticket;
  }
  return -1;
}

// Returns the number of steps in all jobs.
template <int DEPTH>
DEVICE int list_jobs(const Common& common, Schedule<DEPTH>& schedule) {
  for (int number = 0, step = 0;; ++number) {
    Job& job = schedule.job(number);
    schedule.jobs.producer_acquire(number);
    const int ticket = take_job(common, number == 0, job);
    if (ticket < 0) {
      if (lane() == 0) job.steps = -1;
      schedule.jobs.producer_commit(number);
      return step;
    }
    job.sight.prefetch_rows(common, job.first);
    const Walk walk(common, job, ticket);
    int steps = walk.count;
    Walk::Batch batch = {};
    if (RANGED || common.blocks) {  // backwards, which leaves the first batch at hand
      steps = 0;
      NO_UNROLL for (int first = (walk.count - 1) & -32; first >= 0; first -= 32) {
        batch = walk.batch(common, job, first);
        steps += popcount(batch.steps);
      }
    }
    const bool all_live = !(RANGED && BY_KEY) || list_live_keys<OUTER>(common, job.sight, job.first, job.live);
    if (lane() == 0) {
      job.steps = steps;
      job.all_live = all_live;
    }
    schedule.jobs.producer_commit(number);

    NO_UNROLL for (int first = 0; first < walk.count; first += 32) {
      if (!RANGED || first > 0) batch = walk.batch(common, job, first);
      u32 bits = batch.steps;
      Lookup own;
      if (BY_KEY && Lookup::BY_LANE && bits >> lane() & 1)
        own = Lookup(common, job, walk.head(common, job, first + lane()), walk.token(common, first + lane()));
      for (; bits; bits &= bits - 1, ++step) {
        const int i = first + lowest_bit(bits);
        schedule.steps.producer_acquire(step);
        if (BY_KEY && !Lookup::BY_LANE) own = Lookup(common, job, walk.head(common, job, i), walk.token(common, i));
        const bool whole = batch.whole >> lowest_bit(bits) & 1;
        describe_step(common, job, walk.head(common, job, i), walk.token(common, i), whole, schedule.step(step));
        if (BY_KEY && lane() == lowest_bit(bits)) own.write(job, schedule.step(step));
        schedule.steps.producer_commit(step);
      }
    }
  }
}
