// What KDA's two state passes share: the decayed q and k that meet the state, and the form in which P and T are kept.
#pragma once
#include "channel_gates.cuh"

enum Use { Q_IN, K_IN, K_OUT };   // the first two have the same factors
enum Edge { ENTERING, LEAVING };  // from a chunk's start to its middle, and from there to its end
enum Square { SCORES, INVERSE };

// A chunk's q and k with their decays, [tokens, channels]. The two warpgroups write it together, and then `publish`.
struct Decayed {
  struct alignas(16) ChunkScales {
    float decay[2][KEY_SIZE];  // of the state, for each `Edge`. Both are the whole chunk's unless that is mild.
    float operand_scales[2];   // of q and of k
    AllRows<2> whole[2];
    int is_mild;  // only of a `PreparedChunk`
  };
  Box (&boxes)[3][2];  // [use][wg]
  ChunkScales& scales;

  DEVICE Scale scale(int use) const { return scale_at(&scales.operand_scales[use != Q_IN]); }

  // In float16, this comes first. The scales leave room for a mild chunk's largest factor. `keys` is [q, k][wg].
  template <bool WITH_Q>
  DEVICE void find_scales(const Box (&keys)[2][2], int wg) const {
    if constexpr (SCALED) {
      UNROLL for (int i = !WITH_Q; i < 2; ++i) {
        const Scale scale = scale_of<CHUNK>(scales.whole[i], load<true, FORMAT>(keys[i][wg]));
        if (thread_index() == 0) scales.operand_scales[i] = scale.rows[0] * fast_exp2(-MILD / 2);
      }
      sync_block();
    }
  }

  // The uses from FIRST to LAST. Sixteen tokens at a time, which needs few registers.
  template <int FIRST, int LAST, class Function>
  DEVICE void write(const Box (&keys)[2][2], int wg, Function factor) const {
    const float up[2] = {SCALED ? fast_rcp(scales.operand_scales[0]) : 1,
                         SCALED ? fast_rcp(scales.operand_scales[1]) : 1};
    UNROLL for (int k_step = 0; k_step < 4; ++k_step) {
      Fragments<FORMAT, 16> raw[2];
      UNROLL for (int i = FIRST != Q_IN; i < 2; ++i)
        ldmatrix<true>(raw[i].x, matrix_row<true>(&keys[i][wg], k_step));
      Accumulator<16> factors;
      UNROLL for (int use = FIRST; use <= LAST; ++use) {
        if (use != K_IN || FIRST == K_IN) factors.fill([&](int pair) { return factor(use, 4 * k_step + pair); });
        const auto decayed = [&](int pair) { return raw[use != Q_IN][pair] * up[use != Q_IN] * factors[pair]; };
        store<true>(&boxes[use][wg], fragments<FORMAT, 16>(decayed), 16 * k_step);
      }
    }
  }
  // With `has_entering`, the first two uses are in place already.
  template <bool WITH_Q, bool CAUSAL>
  DEVICE void write_all(const Box (&keys)[2][2], int wg, const Decays& decays, bool mild,
                        bool has_entering = false) const {
    const auto write_by = [&](auto factor) { write<!WITH_Q, K_OUT>(keys, wg, factor); };
    if (has_entering) {  // what leaves a chunk that is not mild need not be causal
      write<K_OUT, K_OUT>(keys, wg, [&](int, int pair) { return decays.out(false, pair); });
    } else if (!CAUSAL || SCALED) {
      write_by([&](int use, int pair) { return use == K_OUT ? decays.out(mild, pair) : decays.in(mild, pair); });
    } else if (mild) {
      write_by([&](int use, int pair) {
        return mild_powers<true>(decays.running[pair], decays.middle(pair % 2), use == K_OUT);
      });
    } else {
      write_by([&](int use, int pair) {
        const Pair g = decays.running[pair];
        return use == K_OUT ? decays.out(false, pair) : Pair{steep_power(g.x, 0), steep_power(g.y, 0)};
      });
    }
    const int lower = lane() % 2, edge = lane() / 2 % 2;
    const float total = lower ? decays.total[1] : decays.total[0], middle = as_middle(total / 2);
    scales.decay[edge][64 * wg + own_row(lower)] = fast_exp2(!mild              ? total
                                                             : edge == ENTERING ? middle
                                                                                : total - middle);
  }

  // A state pass calls this before and after a mild chunk. In any other, it does between reading and writing the state.
  DEVICE void apply_decay(State& state, Edge edge) const {
    state.fill([&](int pair) { return state[pair] * at_columns(scales.decay[edge], pair); });
    state.pin_all();
  }
};

// All of a chunk that needs no state, as channel_prepare.cu leaves it for channel_prepared.cu.
struct PreparedChunk {
  Box operands[3][2], squares[2];
  Decayed::ChunkScales scales;
  Factors factors;
};
static_assert(sizeof(PreparedChunk) == PREPARED_CHUNK_BYTES);

// P and T are kept in one box: P up to the diagonal, and T^T, whose diagonal is all ones, above it.
DEVICE u32 scores_mask(int depth) { return pair_mask(depth >= 0, depth > 0); }

DEVICE void join_squares(Box& both, const Box& scores, const Box& inverse) {
  const Depth depth;
  auto joined = load(scores);
  const auto above = load<true>(inverse);
  UNROLL for (int pair = 0; pair < 16; ++pair)
    joined.x[pair] = (joined.x[pair] & scores_mask(depth[pair])) | (above.x[pair] & ~scores_mask(depth[pair]));
  store(&both, joined);
}

// Gives P or T^T.
DEVICE void split_square(Box& square, const Box& both, int which) {
  constexpr u32 ONES = 0x3c003c00;  // in float16
  const Depth depth;
  auto x = load(both);
  UNROLL for (int pair = 0; pair < 16; ++pair) {
    const u32 diagonal = pair_mask(depth[pair] == 0, depth[pair] == 1);
    x.x[pair] = which == INVERSE ? (x.x[pair] & ~scores_mask(depth[pair])) | (ONES & diagonal)
                                 : x.x[pair] & scores_mask(depth[pair]);
  }
  store(&square, x);
}
