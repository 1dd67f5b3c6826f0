// The highest ranks of a row, in the order of their candidates: a radix select, with a CTA for each row.
//
// Up to three histograms find a threshold. The ranks above it win, and so do the first of those that equal it. Each
// warp then counts the winners in its own part of the row, and writes them after those of the warps before it.
// A long row is read only twice: after the first histogram, a shortlist in shared memory takes its place.
#include "chunks.cuh"

// See __init__.py.
struct Arguments {
  FIELDS_OF_Arguments;
};

constexpr int WARPS = CTA_THREADS / 32, BINS = 2048, OWN_BINS = BINS / CTA_THREADS;
constexpr int BITMAP_WORDS = 8 * CTA_THREADS;
static_assert(SHORTLIST % 4 == 0);

// The winners are the keys whose bits above `shift` exceed `prefix`, and the first `ties` of those that equal it.
struct Threshold {
  u32 prefix;
  int shift, ties;
  int spare_ties;  // which do not win

  DEVICE bool is_final() const { return shift == 0 || spare_ties == 0; }
};

struct Shared {
  union {
    int histogram[BINS];
    u32 bitmap[BITMAP_WORDS];  // of the shortlist's candidates
  };
  alignas(16) u32 keys[SHORTLIST + 4];  // these two are the shortlist
  int candidates[SHORTLIST];
  int totals[2][WARPS];
  Threshold threshold;
};

struct Row {
  const int* ranks;
  int candidates, forced_end, forced_start;

  DEVICE int candidate(int place) const { return place; }
  DEVICE u32 key(int at) const { return at < forced_end || at >= forced_start ? ~0u : ranks[at] ^ u32(EXCLUDED); }
  // Four neighbours' ranks as unsigned keys, of which 0 never wins.
  DEVICE Vector keys(int first) const {
    Vector x = {};
    if (first >= candidates) return x;
    x = *reinterpret_cast<const Vector*>(ranks + first);
    const bool is_plain = first >= forced_end && first + 4 <= forced_start;
    UNROLL for (int i = 0; i < 4; ++i)
      x.words[i] ^= u32(EXCLUDED);
    if (is_plain) return x;
    UNROLL for (int i = 0; i < 4; ++i) {
      const bool is_forced = first + i < forced_end || first + i >= forced_start;
      x.words[i] = first + i >= candidates ? 0 : is_forced ? ~0u : x.words[i];
    }
    return x;
  }
};

// The part of a row that may still win, in the same order.
struct Shortlist {
  const Shared& shared;
  int candidates;

  DEVICE int candidate(int place) const { return shared.candidates[place]; }
  DEVICE Vector keys(int first) const {
    return first < candidates ? *reinterpret_cast<const Vector*>(shared.keys + first) : Vector{};
  }
};

DEVICE int inclusive_scan(int x) {
  UNROLL for (int lanes = 1; lanes < 32; lanes *= 2) {
    const int earlier = from_lane(x, max(int(lane()) - lanes, 0));
    x += int(lane()) >= lanes ? earlier : 0;
  }
  return x;
}
// The sum of the entries before this warp's.
DEVICE int of_earlier_warps(const int (&totals)[WARPS]) {
  return warp_sum(lane() < thread_index() / 32 ? totals[lane() % WARPS] : 0);
}

// Extends a threshold by up to 11 bits.
template <class Keys>
DEVICE Threshold refine(Shared& shared, const Keys& row, Threshold old) {
  const int shift = max(old.shift - 11, 0);
  UNROLL for (int i = 0; i < OWN_BINS; ++i)
    shared.histogram[i * CTA_THREADS + thread_index()] = 0;
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  const u32 base = old.prefix << (old.shift - shift), bins = 1 << (old.shift - shift);
  UNROLL_BY(4) for (int first = 4 * thread_index(); first < row.candidates; first += 4 * CTA_THREADS) {
    const Vector x = row.keys(first);
    UNROLL for (u32 key : x.words) {
      const u32 bin = (key >> shift) - base;
      if (bin < bins) shared_increment(&shared.histogram[BINS - 1 - bin]);  // the highest comes first
    }
  }
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  int counts[OWN_BINS], own = 0;
  UNROLL for (int i = 0; i < OWN_BINS; ++i)
    own += counts[i] = shared.histogram[OWN_BINS * thread_index() + i];
  int above = inclusive_scan(own);
  if (lane() == 31) shared.totals[0][thread_index() / 32] = above;
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  above += of_earlier_warps(shared.totals[0]) - own;
  UNROLL for (int i = 0; i < OWN_BINS; above += counts[i++]) {
    if (above < old.ties && above + counts[i] >= old.ties)
      shared.threshold = {base + (BINS - 1 - OWN_BINS * thread_index() - i), shift, old.ties - above,
                          above + counts[i] - old.ties};
  }
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  return shared.threshold;
}

// The keys that reach a threshold, of which there are `length`.
DEVICE Shortlist shortlist(Shared& shared, const Row& row, Threshold threshold, int length) {
  const u32 least = threshold.prefix << threshold.shift;
  const int words = (row.candidates + 31) / 32, share = (words + CTA_THREADS - 1) / CTA_THREADS;
  UNROLL_BY(2) for (int byte = thread_index(); byte < 4 * words; byte += CTA_THREADS) {
    const Vector x[2] = {row.keys(8 * byte), row.keys(8 * byte + 4)};
    u32 bits = 0;
    UNROLL for (int i = 0; i < 8; ++i)
      bits |= x[i / 4].words[i % 4] >= least ? 1 << i : 0;
    reinterpret_cast<unsigned char*>(shared.bitmap)[byte] = bits;
  }
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  const int begin = thread_index() * share, end = min(begin + share, words);
  int own = 0;
  for (int word = begin; word < end; ++word) own += popcount(shared.bitmap[word]);
  int place = inclusive_scan(own);
  if (lane() == 31) shared.totals[0][thread_index() / 32] = place;
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  place += of_earlier_warps(shared.totals[0]) - own;
  for (int word = begin; word < end; ++word) {
    for (u32 bits = shared.bitmap[word]; bits; bits &= bits - 1)
      shared.candidates[place++] = 32 * word + lowest_bit(bits);
  }
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  UNROLL_BY(4)
  for (int i = thread_index(); i < length + 3; i += CTA_THREADS)
    shared.keys[i] = i < length ? row.key(shared.candidates[i]) : 0;
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  return {shared, length};
}

// Returns how many winners there are.
template <class Keys>
DEVICE int write_winners(Shared& shared, const Keys& row, Threshold threshold, int* target) {
  while (!threshold.is_final()) threshold = refine(shared, row, threshold);
  const int share = (row.candidates + 128 * WARPS - 1) / (128 * WARPS) * 128, begin = thread_index() / 32 * share;
  const int end = min(begin + share, row.candidates);
  // Whether a key is above the threshold, in the low 16 bits, or equals it, in the high ones.
  const auto judge = [&](u32 key) {
    return key == 0                                    ? 0
           : key >> threshold.shift > threshold.prefix ? 1
                                                       : int(key >> threshold.shift == threshold.prefix) << 16;
  };
  const auto tally = [&](Vector x) {
    return judge(x.words[0]) + judge(x.words[1]) + judge(x.words[2]) + judge(x.words[3]);
  };
  int above = 0, ties = 0;
  UNROLL_BY(4) for (int first = begin; first < end; first += 128) {
    const int own = tally(row.keys(first + 4 * lane()));
    above += own & 0xffff;
    ties += own >> 16;
  }
  above = warp_sum(above);
  ties = warp_sum(ties);
  if (lane() == 0) {
    shared.totals[0][thread_index() / 32] = above;
    shared.totals[1][thread_index() / 32] = ties;
  }
  named_barrier_sync(BLOCK_BARRIER, CTA_THREADS);
  above = of_earlier_warps(shared.totals[0]);
  ties = of_earlier_warps(shared.totals[1]);
  UNROLL_BY(2) for (int first = begin; first < end; first += 128) {
    const Vector x = row.keys(first + 4 * lane());
    const int own = tally(x), through = inclusive_scan(own), whole = from_lane(through, 31);
    int own_above = above + ((through - own) & 0xffff), own_ties = ties + ((through - own) >> 16);
    UNROLL for (int i = 0; i < 4; ++i) {
      const int verdict = judge(x.words[i]);
      if (verdict == 1 || (verdict > 1 && own_ties < threshold.ties))
        target[own_above + min(own_ties, threshold.ties)] = row.candidate(first + 4 * lane() + i);
      own_above += verdict & 1;
      own_ties += verdict >> 16;
    }
    above += whole & 0xffff;
    ties += whole >> 16;
  }
  const auto total = [](const int (&totals)[WARPS]) { return warp_sum(lane() < WARPS ? totals[lane() % WARPS] : 0); };
  return total(shared.totals[0]) + min(total(shared.totals[1]), threshold.ties);
}

KERNEL(seqmix_select_hopper_top_k, CTA_THREADS, Shared, Arguments) {
  Shared& shared = shared_memory<Shared>();
  const Chunks& chunks = args.chunks;
  const int query = block_index() / chunks.groups, group = block_index() % chunks.groups;
  const Span span = chunks.span(args.turn, query);
  if (span.keys == Span::PADDING) return;
  const bool is_valid = span.keys != Span::INVALID && !(args.faults && args.faults[block_index()]);
  const int candidates = is_valid ? (span.visible + args.pool - 1) / args.pool : 0;
  int* target = args.out + (i64(args.turn) * chunks.size * chunks.groups + block_index()) * args.count;
  int written = 0, listed = candidates;
  if (candidates > chunks.most_unscored) {
    const Row row = {chunks.row(query, group), candidates, args.first_forced, candidates - args.last_forced};
    Threshold threshold = {0, 31, candidates, 0};
    if (candidates > args.count) threshold = {0, 32, args.count, candidates - args.count};
    const auto fits = [&] {
      const int length = args.count + threshold.spare_ties;
      return threshold.prefix > 0 && length <= min(SHORTLIST, candidates / 2) && candidates <= 32 * BITMAP_WORDS;
    };
    while (!threshold.is_final() && !fits()) threshold = refine(shared, row, threshold);
    listed = written = fits()
                           ? write_winners(shared, shortlist(shared, row, threshold, args.count + threshold.spare_ties),
                                           threshold, target)
                           : write_winners(shared, row, threshold, target);
  }
  for (int place = written + thread_index(); place < args.count; place += CTA_THREADS)
    target[place] = place < listed ? place : is_valid ? -1 : INVALID_PICK;
}
