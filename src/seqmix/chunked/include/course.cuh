// Which parts of which walks a block takes. course.py explains the macros and the arguments.
//
// A walk is one track of one piece. A piece is a sequence or a segment of one, and a track is what one block holds the
// state of. Unless there are `teams`, each block takes one whole walk.
//
// With more walks than processors, that would leave the last wave partly idle. So a team of blocks takes neighbouring
// tracks side by side, such bundles of walks lie end to end on a line, and each team gets an equal share of the line. A
// team goes through its share from the end. So of a walk that is cut, one team takes the first chunks at once, and
// hands the state to the next, which takes the rest last of all. That changes no bit of the results.
#pragma once
#include "pipeline.cuh"

// A piece, as `prepare_walks` writes it. `tile_id` is its first chunk's, and `offset` its first token's in its
// sequence.
struct Work {
  int batch, start, length, tile_id, number, sequence, offset, closes;
};
static_assert(sizeof(Work) == WORK_BYTES);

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
  DEVICE int own_slot(const Work& work) const {
    return size < 0 ? work.sequence : work.length > 0 ? slot_at(slots, work.sequence) : -1;
  }
  DEVICE int first_slot(const Work& work) const {
    const int own = own_slot(work);
    return own >= 0 && initial_slots.data ? slot_at(initial_slots, work.sequence) : own;
  }
};

// What blocks tell each other. They start at zero.
struct Counts {
  int tickets;  // only the first record's counts
  int handed_over;
  int chunks_done[2];  // by each warpgroup, for kernels whose teams take turns
};
// A warpgroup's state between two teams, in the order of its accumulator.
struct Relay {
  Quad quads[16][WARPGROUP];
};

struct Course {
  FIELDS_OF_Course;

  DEVICE int dense_chunks() const { return (length + CHUNK - 1) / CHUNK; }
  DEVICE Work piece(int number) const {
    return work ? work[number] : Work{number, 0, length, number * dense_chunks(), number, number, 0, true};
  }
  // For a kernel over all chunks, whose `work` lists those. Only the first three fields count.
  DEVICE Work chunk(int tile_id) const {
    if (work) return work[tile_id];
    const int start = tile_id % dense_chunks() * CHUNK;
    return {tile_id / dense_chunks(), start, min(length - start, CHUNK)};
  }

  // A walk's room on the line is its chunk ids, and so much more for the time that starting it takes.
  static constexpr int START_COST = 1;
  DEVICE int bundles() const { return tracks / team; }
  DEVICE int line_start(int number) const {
    if (number == 0) return 0;
    return bundles() * ((number == pieces ? tile_ids : piece(number).tile_id) + START_COST * number);
  }
};

// What a block walks without a pause. The fields of `Work` are cut down to it.
struct Part : Work {
  int track, chunks;
  int first, last;  // in the course's states of those names, or -1
  int own_slot;
  bool takes_over, hands_over;
  bool opens_walk, ends_walk;  // of the whole sequence, in the kernel's direction
  bool from_identity;
};

// A block's way through its parts. It lives in shared memory, where the first thread keeps it.
struct Tour {
  Part part;
  bool has_part;
  int ticket;  // a block only ever waits for one with a lower ticket, which has started
  int chunks_before;
  int bundle, member;    // the part's track, as its team's and its place in that
  int low, high, piece;  // what is left of its share, and the last piece in that

  // All the block's THREADS call this, and it returns whether `part` is to be walked. Each part gets new `barriers`, so
  // all of a part's loads and stores must have been awaited. With MAPS, each walk has BLOCKS_PER_MAP blocks.
  template <int THREADS, bool REVERSED, int BLOCKS_PER_MAP = 1, class Barriers>
  DEVICE bool next(const Course& course, bool is_first, Barriers& barriers) {
    if (!is_first && (MAPS || PLAIN || course.teams == 0)) return false;
    if (!is_first) named_barrier_sync(OWN_BARRIERS, THREADS);
    if (thread_index() == 0) {
      if (is_first) ticket = course.counts ? atomic_increment(&course.counts->tickets) : block_index();
      chunks_before = is_first ? 0 : chunks_before + part.chunks;
      if (MAPS || PLAIN || course.teams == 0) {
        const int walk = MAPS ? ticket / BLOCKS_PER_MAP : ticket;
        open<REVERSED>(course, course.piece(walk / course.tracks), walk % course.tracks, 0, WHOLE);
        part.from_identity = MAPS && ticket % BLOCKS_PER_MAP;
      } else {
        follow_line<REVERSED>(course, is_first);
      }
      for (u32 at = 0; at < sizeof(barriers) && !is_first; at += sizeof(u64))
        mbarrier_invalidate(address_of(&barriers) + at);
      barriers.init();
      fence_async_proxy();
    }
    named_barrier_sync(OWN_BARRIERS, THREADS);
    return warp_uniform(has_part);
  }

 private:
  static constexpr int WHOLE = 1 << 30;

  // The walk's steps from `begin` up to `end`, or to its last if that is WHOLE.
  template <bool REVERSED>
  DEVICE void open(const Course& course, const Work work, int track, int begin, int end) {
    const int chunks = (work.length + CHUNK - 1) / CHUNK;
    const int first_step = min(max(begin - Course::START_COST, 0), chunks);
    const int end_step = min(max(end - Course::START_COST, 0), chunks);
    const int first_chunk = REVERSED ? chunks - end_step : first_step;
    has_part = true;
    static_cast<Work&>(part) = work;
    part.track = track;
    bundle = track / course.team;
    member = track % course.team;
    part.chunks = end_step - first_step;
    part.start += first_chunk * CHUNK;
    part.offset += first_chunk * CHUNK;
    part.tile_id += first_chunk;
    part.length = max(min(work.length - first_chunk * CHUNK, part.chunks * CHUNK), 0);
    part.takes_over = begin > 0;
    part.hands_over = end != WHOLE;
    part.opens_walk = REVERSED ? work.closes : work.offset == 0;
    part.ends_walk = REVERSED ? work.offset == 0 : work.closes;
    part.from_identity = false;
    part.own_slot = course.pool.own_slot(work);
    part.first = !course.first.numbers.data ? -1 : course.first_by_piece ? work.number : course.pool.first_slot(work);
    part.last = course.last.numbers.data && part.ends_walk && !part.hands_over ? part.own_slot : -1;
    if (course.first_by_piece && work.length == 0 && !work.closes) part.first = -1;  // a spare piece has no start
  }

  template <bool REVERSED>
  DEVICE void follow_line(const Course& course, bool is_first) {
    if (is_first) {
      const i64 length = course.line_start(course.pieces);
      low = length * (ticket / course.team) / course.teams;
      high = length * (ticket / course.team + 1) / course.teams;
      piece = 0;
      for (int end = course.pieces; end - piece > 1;) {
        const int middle = (piece + end) / 2;
        if (course.line_start(middle) < high)
          piece = middle;
        else
          end = middle;
      }
    }
    // An empty share would have to pass a state on, so the host makes no more teams than the line is long.
    if (!is_first) semaphore_release(&course.counts[ticket].handed_over, 1);
    has_part = high > low;
    if (!has_part) return;
    while (course.line_start(piece) >= high) --piece;
    const int origin = course.line_start(piece);
    const int room = (course.line_start(piece + 1) - origin) / course.bundles();
    const int walks_before = (high - 1 - origin) / room;
    const int start = origin + walks_before * room;
    const int track = walks_before * course.team + ticket % course.team;
    open<REVERSED>(course, course.piece(piece), track, max(low - start, 0), high - start < room ? high - start : WHOLE);
    if (part.takes_over) semaphore_wait(&course.counts[ticket - course.team].handed_over, 1);
    high = start;
  }
};
