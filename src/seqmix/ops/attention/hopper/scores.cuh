// What attention's consumer warpgroups share: masks and the softcap on a tile [64 outer, INNER], and storing a result.
#pragma once
#include "producers.cuh"

using Scores = Accumulator<INNER>;

// The lse and delta of 64 queries, as `prepare_rows` writes them. The lse is in base 2, and is infinite where a row has
// no weights.
struct alignas(16) Statistics {
  float lse[64], delta[64];
};

// The masks of a consumer's 64 rows of a work tile, where each row sees one range. By key, ranges need `confine_keys`.
struct RowMask {
  const WorkTile* work;
  int row;            // this thread's upper one, within the sequence
  Range all;          // what both of its rows see
  const u32* picked;  // if PICKED and not BY_KEY: the first word of its upper row

  RowMask() = default;
  DEVICE RowMask(const Common& common, const WorkTile& work, int first_row)
      : work(&work), row(work.first + first_row + own_row(0)) {
    if constexpr (PICKED) {
      if (!BY_KEY) picked = common.picked_keys(work.mask.query_tile_id + row / 64, work.at.head, 0)->of + row % 64;
      return;
    }
    const Range upper = seen(common, 0);
    const Range lower = seen(common, 1);
    all = {max(upper.first, lower.first), min(upper.end, lower.end)};
  }
  // A query past the sequence's end is never stored, and may see what it likes. Such a key must not reach dQ.
  DEVICE Range seen(const Common& common, int lower) const {
    if (row + 8 * lower < work->mask.outer.length) return work->mask.of_row(common, row + 8 * lower);
    return {0, BY_KEY ? 0 : 1 << 30};
  }

  // What an iteration must mask in this warp's rows. A consumer finds it while the GEMM of the scores is in flight.
  struct Edge {
    int token;
    bool cuts_rows, has_dead_keys;
    u32 picked[2][INNER / 32 + 1];  // its two rows' words. If BY_KEY, one word of each of two queries for each lane.
  };
  DEVICE Edge edge(const Common& common, const InnerTile& record) const {
    if constexpr (PICKED) {
      Edge found = {record.token, false, false};
      UNROLL for (int i = 0; i < INNER / 16 && !BY_KEY; ++i)
        found.picked[i % 2][i / 2] = picked[(record.token / 32 + i / 2) * 64 + i % 2 * 8];
      if (BY_KEY) {
        const auto* words = common.picked_keys(work->mask.query_tile_id + record.token / 64, record.at.head, row);
        const u64 pair = reinterpret_cast<const u64*>(words)[lane()];
        found.picked[0][0] = pair;
        found.picked[1][0] = pair >> 32;
      }
      return found;
    }
    const bool cuts_rows = !(RANGED && BY_KEY) && any_lane(!all.holds(record.token, INNER));
    return {record.token, cuts_rows, HAS_DEAD_KEYS && any_lane(record.partial)};
  }

  DEVICE void apply(const Common& common, Scores& s, const InnerTile& record, const Edge& edge) const {
    UNROLL for (int i = 0; i < INNER / 2 && PICKED && !BY_KEY; ++i) {
      const u32 bits = edge.picked[i / 2 % 2][i / 16] >> own_column(0);
      s.x[i] = bits >> (i % 16 / 4 * 8 + i % 2) & 1 ? s.x[i] : minus_infinity();
    }
    if (PICKED && BY_KEY) {
      const u32 first_key = warp() % 2 * 16;
      const u32 of_lane = (edge.picked[0][0] >> first_key & 0xffff) | edge.picked[1][0] >> first_key << 16;
      UNROLL for (int eight = 0; eight < INNER / 8; ++eight) {
        const u32 bits = from_lane(of_lane, 4 * eight + lane() % 4) >> lane() / 4;
        UNROLL for (int i = 0; i < 4; ++i) {
          float& x = s.x[4 * eight + i];
          x = bits >> (i % 2 * 16 + i / 2 * 8) & 1 ? x : minus_infinity();
        }
      }
    }
    if (edge.cuts_rows) {
      UNROLL for (int lower = 0; lower < 2; ++lower) {
        const Range own = seen(common, lower);
        confine_row(s, lower, {own.first - edge.token, own.end - edge.token});
      }
    }
    if (edge.has_dead_keys) {
      UNROLL for (int i = 0; i < INNER / 2; ++i) {
        const u32 bits = record.live[i / 16] >> own_column(0);
        s.x[i] = bits >> (i % 16 / 4 * 8 + i % 2) & 1 ? s.x[i] : minus_infinity();
      }
    }
  }
};

// The backward's weights, from a score and its query's lse. The factor of dS is the weight times the softcap's
// derivative, and is negated if dropout took the weight.
struct Weight {
  float kept, factor;

  DEVICE Weight(const Common& common, float score, float lse, bool keeps) {
    const float weight = fast_exp2(score * common.scores.to_base_2 - lse);
    const float size = common.scores.times_derivative(weight, score);
    factor = keeps ? size : -size;
    kept = !DROPOUT || HAS_TERMS ? (keeps ? weight : 0) : fmaxf(factor, 0.f);
  }
};
DEVICE float score_gradient(const Common& common, float factor, float d_weight, float delta) {
  if (DROPOUT) return fabsf(factor) * ((factor > 0 ? common.keep_scale : 0) * d_weight - delta);
  return factor * (d_weight - delta);
}

// What a consumer needs to add the other CTA's partial products to its own, if heads are SPLIT.
template <int PRODUCTS>
struct PartialScores {
  Quad inbox[SPLIT ? PRODUCTS * INNER / 8 * WARPGROUP : 1];
  Mailbox mailboxes[4];

  DEVICE void init() {
    for (Mailbox& mailbox : mailboxes) mailbox.init();
  }
  template <class... Products>
  DEVICE void add_to(int iter, Products&... products) {
    sum_over_cluster(mailboxes[warp()], reinterpret_cast<EightColumns*>(inbox), iter, products...);
    mailboxes[warp()].release();
  }
  DEVICE void close(int iters) const { mailboxes[warp()].acquire(iters); }
};

// The epilogue's target: a contiguous result [batch, time, heads, SIZE]. See kernels.py.
struct Result {
  FIELDS_OF_Result;

  // Stores the first `rows` of a warpgroup's rows, from `at` on, each times its factor.
  template <int SIZE, int N>
  DEVICE void store(Position at, int rows, const Accumulator<N>& sums, const float (&factors)[2]) const {
    Vector* first = data + ((i64(at.batch) * tokens + at.token) * heads + at.head) * (SIZE / 8) + at.channel / 8;
    const auto scaled = fragments<FORMAT, N>([&](int pair) { return sums[pair] * factors[pair % 2]; });
    store_rows(first, i64(heads) * (SIZE / 8), rows, SIZE % (16 * PARTS) == 0 ? N : SIZE - at.channel, scaled);
  }
};

DEVICE Position later(Position at, int tokens) { return {at.batch, at.token + tokens, at.head, at.channel}; }
