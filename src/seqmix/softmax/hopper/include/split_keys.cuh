// Stream-K over key tiles, decided on the device, since only the device knows the lengths.
//
// A `team` of neighbouring CTAs runs side by side on the same keys, each for a work tile of its own, and so shares them
// in the L2 cache. A sequence is a number of such rounds, of equal cost. All rounds lie end to end, and each team takes
// an equal share. A round that a share's edge cuts gives a partial result for each piece, and combine.cu weighs those
// together. A CTA has at most two pieces: one that another CTA began, and one that it begins.
#pragma once
#include "gather_results.cuh"

constexpr int ROUND_OVERHEAD = 1;  // in key tiles: loading Q and storing O
constexpr int LEAST_SHARE = 3;
constexpr int CUT_COST = 8;  // in key tiles, roughly: two more rounds, their partial results, and combining them

struct Rounds {
  int count, key_tiles;
  DEVICE int cost() const { return key_tiles + ROUND_OVERHEAD; }
};

// Pieces are listed two for each CTA. `count` is 0 in an entry that is not used.
struct Piece {
  WorkTile work;
  int index, count;  // among the pieces of its round
};
static_assert(sizeof(Piece) == 4 * PIECE_WORDS);
// The entry of piece `index` of the round to which entry `own` belongs.
DEVICE int piece_entry(int own, int own_index, int index, int team) {
  return 2 * (own / 2 + (index - own_index) * team) + (index == 0);
}

// Where a team's share starts.
struct Share {
  int sequence, round, offset;  // into that round's cost
  int size;
};

// a / b, bit by bit. A division of 64 bits would be a call that threads leave at different times.
DEVICE int quotient(i64 a, int b) {
  int low = 0;
  UNROLL for (int bit = 30; bit >= 0; --bit)
    low += i64(low + (1 << bit)) * b <= a ? 1 << bit : 0;
  return low;
}

// Run by all THREADS of a CTA. `scratch` has an entry for each warp.
struct WarpTotals {
  i64 cost;
  int least, most;
};
template <int THREADS, class RoundsOf>
DEVICE void find_share(Share& share, WarpTotals* scratch, int sequences, int teams, int team, RoundsOf rounds_of) {
  // The loops are the same for all threads. Otherwise the compiler would not know that a warp agrees in all that
  // follows.
  const int each = (sequences + THREADS - 1) / THREADS, first = thread_index() * each;
  const auto own_rounds = [&](int i) {
    const Rounds rounds = rounds_of(min(first + i, sequences - 1));
    return Rounds{first + i < sequences ? rounds.count : 0, rounds.key_tiles};
  };
  WarpTotals own = {0, 1 << 30, 0};
  NO_UNROLL for (int i = 0; i < each; ++i) {
    const Rounds rounds = own_rounds(i);
    own.cost += i64(rounds.count) * rounds.cost();
    own.least = rounds.count ? min(own.least, rounds.cost()) : own.least;
    own.most = rounds.count ? max(own.most, rounds.cost()) : own.most;
  }
  i64 end = own.cost;
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
    const i64 earlier = wide_from_lane(end, max(int(lane()) - lanes, 0));
    end += int(lane()) >= lanes ? earlier : 0;
    own.least = min(own.least, shuffle_xor(own.least, lanes));
    own.most = max(own.most, shuffle_xor(own.most, lanes));
  }
  if (lane() == 31) scratch[thread_index() / 32] = {end, own.least, own.most};
  if (thread_index() == 0) share = {sequences};
  named_barrier_sync(BLOCK_BARRIER, THREADS);

  WarpTotals all = {0, 1 << 30, 0};
  UNROLL for (u32 i = 0; i < THREADS / 32; ++i) {
    if (i == thread_index() / 32) end += all.cost;
    all = {all.cost + scratch[i].cost, min(all.least, scratch[i].least), max(all.most, scratch[i].most)};
  }
  int size = max(quotient(all.cost + teams - 1, teams), LEAST_SHARE);
  if (all.least == all.most) {  // equal rounds need no cut if they almost fill the shares
    const int uncut = (size + all.most - 1) / all.most * all.most;
    if (uncut - size <= min(CUT_COST, size / 4)) size = uncut;
  }
  i64 offset = i64(team) * size - (end - own.cost);
  NO_UNROLL for (int i = 0; i < each; ++i) {
    const Rounds rounds = own_rounds(i);
    const i64 cost = i64(rounds.count) * rounds.cost();
    const int round = quotient(max(min(offset, cost), i64(0)), rounds.cost());
    if (offset >= 0 && offset < cost) share = {first + i, round, int(offset - i64(round) * rounds.cost()), size};
    offset -= cost;
  }
}

// Walks through a share. `visit` takes the sequence, the round, a range of its key tiles and the piece's `index` and
// `count`.
template <class RoundsOf, class Visit>
DEVICE void walk_share(const Share& share, int sequences, RoundsOf rounds_of, Visit visit) {
  int sequence = warp_uniform(share.sequence), round = warp_uniform(share.round), offset = warp_uniform(share.offset);
  for (int left = warp_uniform(share.size); left > 0 && sequence < sequences;) {
    const Rounds rounds = rounds_of(sequence);
    if (round >= rounds.count) {
      ++sequence;
      round = 0;
      continue;
    }
    const int end = min(rounds.cost(), offset + left);
    const int index = (offset + share.size - 1) / share.size;
    const int count = index + 1 + (rounds.cost() - end + share.size - 1) / share.size;
    left -= end - offset;
    visit(sequence, round++, Range{max(offset - ROUND_OVERHEAD, 0), end - ROUND_OVERHEAD}, index, count);
    offset = 0;
  }
}

// Lists a piece, and says in its work tile where the partial result goes.
DEVICE void list_piece(Piece* pieces, WorkTile& work, int index, int count) {
  work.piece = count > 1 ? 2 * block_index() + (index == 0) : -1;
  if (count > 1 && leads_warpgroup()) pieces[work.piece] = {work, index, count};
}
DEVICE void clear_pieces(Piece* pieces) {
  if (leads_warpgroup()) pieces[2 * block_index()].count = pieces[2 * block_index() + 1].count = 0;
}
