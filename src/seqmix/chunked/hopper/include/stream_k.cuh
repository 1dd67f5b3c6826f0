// The tile scheduler of the recurrences' state passes. scheduler.py explains the macros and the arguments.
//
// A segment is a whole sequence, or a part of one if time is split. A state tile is the part of the states that one CTA
// holds. By default the schedule is data-parallel: each CTA takes one state tile through one segment.
//
// With more of those than SMs, the last wave would be partly idle, so the host may ask for Stream-K by giving
// `cta_groups`. The CTAs of a group run side by side on neighbouring state tiles, which form a work group. All work
// groups' chunks are laid end to end on a line, and each CTA group gets an equal share of that line.
//
// A CTA group works through its share from the end. Where a share's edge cuts a segment, one group therefore computes
// the first chunks at once and hands over a `PartialState`, and the next group needs that state only for its last work
// tile. The cut changes no bit of the results.
//
// With REPLAYS, each segment is one short chunk, which alone would spend its time waiting for memory. So a CTA takes
// `cta_group_size` state tiles of it, one in each iteration of its pipeline.
#pragma once
#include "pipeline.cuh"

// One record of the segment table, which `prepare_state_passes` writes. `tile_id` is the id of the segment's first
// chunk, and `offset` is the position of its first token in its sequence. It `closes` the sequence if it holds the last
// token.
struct Segment {
  int batch, start, length, tile_id, number, sequence, offset, closes;
};
static_assert(sizeof(Segment) == SEGMENT_BYTES);

// The caller's states [slots, heads, K, V], with any strides.
struct States {
  FIELDS_OF_States;
};

// The slots of a step's sequences, as runtime/slots.py describes them.
struct Pool {
  FIELDS_OF_Pool;

  DEVICE int slot_at(Integers given, i64 index) const {
    const i64 slot = given.data ? given[index] : index;
    return slot >= 0 && slot < size ? slot : -1;
  }
  DEVICE int own_slot(const Segment& segment) const {
    return size < 0 ? segment.sequence : segment.length > 0 ? slot_at(slots, segment.sequence) : -1;
  }
  DEVICE int first_slot(const Segment& segment) const {
    const int own = own_slot(segment);
    return own >= 0 && initial_slots.data ? slot_at(initial_slots, segment.sequence) : own;
  }
};

// One record for each CTA, through which CTAs wait for each other. All fields start at zero.
struct Semaphores {
  int tickets;  // the counter from which CTAs draw their tickets. Only the first record's is used.
  int handed_over;
  int chunks_done;  // in kernels whose CTA groups add to dQ and dK in order
};
// A warpgroup's state between two CTA groups, in the order of its accumulator.
struct PartialState {
  Quad quads[16][WARPGROUP];
};

struct SchedulerParams {
  FIELDS_OF_SchedulerParams;

  DEVICE int dense_chunks() const { return (length + CHUNK - 1) / CHUNK; }
  DEVICE Segment segment_at(int number) const {
    return segment_table ? segment_table[number]
                         : Segment{number, 0, length, number * dense_chunks(), number, number, 0, true};
  }
  // Finds a chunk for a kernel that runs over all chunks, whose table has a record for each. Only `batch`, `start` and
  // `length` are filled in.
  DEVICE Segment chunk(int tile_id) const {
    if (segment_table) return segment_table[tile_id];
    const int start = tile_id % dense_chunks() * CHUNK;
    return {tile_id / dense_chunks(), start, min(length - start, CHUNK)};
  }

  // On the line, a work group takes one unit for each of its chunk ids, and this many more for the time that starting
  // it takes.
  static constexpr int START_COST = 1;
  DEVICE int work_groups() const { return state_tiles / cta_group_size; }
  DEVICE int line_start(int number) const {
    if (number == 0) return 0;
    return work_groups() * ((number == segments ? tile_ids : segment_at(number).tile_id) + START_COST * number);
  }
};

// A run of chunks that a CTA takes one state tile through without a pause. The fields of `Segment` describe this run.
struct WorkTile : Segment {
  int state_tile, chunks;
  int first, last;  // the slots in `params.first` and `params.last`, or -1 for none
  int own_slot;
  bool takes_over, hands_over;
  bool opens_sequence, ends_sequence;  // in the kernel's direction of time
  bool from_identity;
};

// Hands a CTA its work tiles. It lives in shared memory, and only the first thread writes it.
struct StreamKScheduler {
  WorkTile work_tile;
  bool has_work;
  int ticket;  // a CTA only ever waits for one with a lower ticket, which has already started
  int chunks_before;
  int work_group, cta_rank;     // the state tile's work group, and this CTA's rank in its CTA group
  int low, high, last_segment;  // the part of the line that is left to do, and the last segment in it

  // Moves on to the next work tile, and returns whether there is one. All THREADS of the CTA must call this. The
  // `barriers` are initialised anew, so all loads and stores of the last work tile must have finished. With
  // TRANSITIONS, each state tile of a segment has BLOCKS_PER_TRANSITION CTAs.
  template <int THREADS, bool REVERSED, int BLOCKS_PER_TRANSITION = 1, class Barriers>
  DEVICE bool next(const SchedulerParams& params, bool is_first, Barriers& barriers) {
    if (!is_first && (TRANSITIONS || PLAIN || REPLAYS || params.cta_groups == 0)) return false;
    if (!is_first) named_barrier_sync(OWN_BARRIERS, THREADS);
    if (thread_index() == 0) {
      if (is_first) ticket = params.semaphores ? atomic_increment(&params.semaphores->tickets) : block_index();
      chunks_before = is_first ? 0 : chunks_before + work_tile.chunks;
      if (TRANSITIONS || PLAIN || REPLAYS || params.cta_groups == 0) {
        const int state_pass = TRANSITIONS ? ticket / BLOCKS_PER_TRANSITION
                               : REPLAYS   ? ticket * params.cta_group_size
                                           : ticket;
        open<REVERSED>(params, params.segment_at(state_pass / params.state_tiles), state_pass % params.state_tiles, 0,
                       WHOLE);
        work_tile.from_identity = TRANSITIONS && ticket % BLOCKS_PER_TRANSITION;
      } else {
        next_stream_k<REVERSED>(params, is_first);
      }
      for (u32 at = 0; at < sizeof(barriers) && !is_first; at += sizeof(u64))
        mbarrier_invalidate(address_of(&barriers) + at);
      barriers.init();
      fence_async_proxy();
    }
    named_barrier_sync(OWN_BARRIERS, THREADS);
    return warp_uniform(has_work);
  }

 private:
  static constexpr int WHOLE = 1 << 30;

  // Makes a work tile of a segment's units on the line from `begin` up to `end`, or to its last if `end` is WHOLE.
  template <bool REVERSED>
  DEVICE void open(const SchedulerParams& params, const Segment segment, int state_tile, int begin, int end) {
    const int chunks = (segment.length + CHUNK - 1) / CHUNK;
    const int first_iter = min(max(begin - SchedulerParams::START_COST, 0), chunks);
    const int end_iter = min(max(end - SchedulerParams::START_COST, 0), chunks);
    const int first_chunk = REVERSED ? chunks - end_iter : first_iter;
    has_work = true;
    static_cast<Segment&>(work_tile) = segment;
    work_tile.state_tile = state_tile;
    work_group = state_tile / params.cta_group_size;
    cta_rank = state_tile % params.cta_group_size;
    work_tile.chunks = end_iter - first_iter;
    work_tile.start += first_chunk * CHUNK;
    work_tile.offset += first_chunk * CHUNK;
    work_tile.tile_id += first_chunk;
    work_tile.length = max(min(segment.length - first_chunk * CHUNK, work_tile.chunks * CHUNK), 0);
    work_tile.takes_over = begin > 0;
    work_tile.hands_over = end != WHOLE;
    work_tile.opens_sequence = REVERSED ? segment.closes : segment.offset == 0;
    work_tile.ends_sequence = REVERSED ? segment.offset == 0 : segment.closes;
    work_tile.from_identity = false;
    work_tile.own_slot = params.pool.own_slot(segment);
    work_tile.first = !params.first.numbers.data ? -1
                      : params.first_by_segment  ? segment.number
                                                 : params.pool.first_slot(segment);
    work_tile.last =
        params.last.numbers.data && work_tile.ends_sequence && !work_tile.hands_over ? work_tile.own_slot : -1;
    if (params.first_by_segment && segment.length == 0 && !segment.closes)
      work_tile.first = -1;  // a spare segment has no start
  }

  template <bool REVERSED>
  DEVICE void next_stream_k(const SchedulerParams& params, bool is_first) {
    if (is_first) {
      const i64 length = params.line_start(params.segments);
      low = length * (ticket / params.cta_group_size) / params.cta_groups;
      high = length * (ticket / params.cta_group_size + 1) / params.cta_groups;
      last_segment = 0;
      for (int end = params.segments; end - last_segment > 1;) {
        const int middle = (last_segment + end) / 2;
        if (params.line_start(middle) < high)
          last_segment = middle;
        else
          end = middle;
      }
    }
    // An empty share would have to pass a state on, so the host makes no more CTA groups than the line is long.
    if (!is_first) semaphore_release(&params.semaphores[ticket].handed_over, 1);
    has_work = high > low;
    if (!has_work) return;
    while (params.line_start(last_segment) >= high) --last_segment;
    const int origin = params.line_start(last_segment);
    const int room = (params.line_start(last_segment + 1) - origin) / params.work_groups();
    const int groups_before = (high - 1 - origin) / room;
    const int start = origin + groups_before * room;
    const int state_tile = groups_before * params.cta_group_size + ticket % params.cta_group_size;
    open<REVERSED>(params, params.segment_at(last_segment), state_tile, max(low - start, 0),
                   high - start < room ? high - start : WHOLE);
    if (work_tile.takes_over) semaphore_wait(&params.semaphores[ticket - params.cta_group_size].handed_over, 1);
    high = start;
  }
};
