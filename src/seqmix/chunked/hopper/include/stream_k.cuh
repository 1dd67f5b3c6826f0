// Which parts of which state passes a block takes. scheduler.py explains the macros and the arguments.
//
// A state pass is one state tile of one segment. A segment is a sequence or a segment of one, and a state tile is what
// one block holds the state of. Unless there are `cta_groups`, each block takes one whole state pass.
//
// With more state passes than processors, that would leave the last wave partly idle. So a CTA group of blocks takes
// neighbouring state tiles side by side, such work groups of state passes lie end to end on a line, and each CTA group
// gets an equal share of the line. A CTA group goes through its share from the end. So of a state pass that is cut, one
// CTA group takes the first chunks at once, and hands the state to the next, which takes the rest last of all. That
// changes no bit of the results.
#pragma once
#include "pipeline.cuh"

// A segment, as `prepare_state_passes` writes it. `tile_id` is its first chunk's, and `offset` its first token's in its
// sequence.
struct Segment {
  int batch, start, length, tile_id, number, sequence, offset, closes;
};
static_assert(sizeof(Segment) == SEGMENT_BYTES);

// [slots, heads, K, V].
struct States {
  FIELDS_OF_States;
};

// As in runtime/triton/slots.py.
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

// What blocks tell each other. They start at zero.
struct Semaphores {
  int tickets;  // only the first record's counts
  int handed_over;
  int chunks_done[2];  // by each warpgroup, for kernels whose CTA groups take turns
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
  // For a kernel over all chunks, whose `segment` lists those. Only the first three fields count.
  DEVICE Segment chunk(int tile_id) const {
    if (segment_table) return segment_table[tile_id];
    const int start = tile_id % dense_chunks() * CHUNK;
    return {tile_id / dense_chunks(), start, min(length - start, CHUNK)};
  }

  // A state pass's room on the line is its chunk ids, and so much more for the time that starting it takes.
  static constexpr int START_COST = 1;
  DEVICE int work_groups() const { return state_tiles / cta_group_size; }
  DEVICE int line_start(int number) const {
    if (number == 0) return 0;
    return work_groups() * ((number == segments ? tile_ids : segment_at(number).tile_id) + START_COST * number);
  }
};

// What a block state passes without a pause. The fields of `Segment` are cut down to it.
struct WorkTile : Segment {
  int state_tile, chunks;
  int first, last;  // in the scheduler's states of those names, or -1
  int own_slot;
  bool takes_over, hands_over;
  bool opens_sequence, ends_sequence;  // of the whole sequence, in the kernel's direction
  bool from_identity;
};

// A block's way through its parts. It lives in shared memory, where the first thread keeps it.
struct StreamKScheduler {
  WorkTile work_tile;
  bool has_work;
  int ticket;  // a block only ever waits for one with a lower ticket, which has started
  int chunks_before;
  int work_group, cta_rank;     // the part's state tile, as its CTA group's and its place in that
  int low, high, last_segment;  // what is left of its share, and the last segment in that

  // All the block's THREADS call this, and it returns whether `work_tile` is to be walked. Each part gets new
  // `barriers`, so all of a part's loads and stores must have been awaited. With TRANSITIONS, each state pass has
  // BLOCKS_PER_TRANSITION blocks.
  template <int THREADS, bool REVERSED, int BLOCKS_PER_TRANSITION = 1, class Barriers>
  DEVICE bool next(const SchedulerParams& params, bool is_first, Barriers& barriers) {
    if (!is_first && (TRANSITIONS || PLAIN || params.cta_groups == 0)) return false;
    if (!is_first) named_barrier_sync(OWN_BARRIERS, THREADS);
    if (thread_index() == 0) {
      if (is_first) ticket = params.semaphores ? atomic_increment(&params.semaphores->tickets) : block_index();
      chunks_before = is_first ? 0 : chunks_before + work_tile.chunks;
      if (TRANSITIONS || PLAIN || params.cta_groups == 0) {
        const int state_pass = TRANSITIONS ? ticket / BLOCKS_PER_TRANSITION : ticket;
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

  // The state pass's steps from `begin` up to `end`, or to its last if that is WHOLE.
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
