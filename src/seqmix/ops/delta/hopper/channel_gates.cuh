// A gate per channel, from its tiles to the factors that decay q and k.
//
// Each of two warpgroups owns 64 key channels, and holds them transposed, [channels, tokens]. Sums over time then stay
// within four threads, and what decay makes of q and k is a product's left operand straight from registers.
#pragma once
#include "chunk.cuh"

// Log decays are in base 2, and are cut off at FLOOR.
//
// The decay from token j to token i must be split into a factor for each, which the operands' range can hold:
//
//   AT_ONCE      around the middle of the chunk's decay, M near G_C / 2, as 2^(G_i - M) 2^(M - G_j), if G_C is at least
//                MILD. The states at both edges are then taken to M.
//   BY_BLOCKS    around the middle of each of its `Blocks`, if none decays by more than BLOCK_MILD
//   BY_LEVELS    in a product for each `Level`, for any gates
//
// Later tokens decide the method and the middles, yet must not change how the forward rounds. So in bfloat16 a middle
// is a whole number, and a factor's mantissa comes from G alone: see `Exponent`. All methods then multiply the same
// mantissas, short of underflow.
enum Method { AT_ONCE, BY_BLOCKS, BY_LEVELS };
constexpr float MILD = SCALED ? -8 : -128;
constexpr float BLOCK_MILD = SCALED ? MILD : -120;  // so that a step between two middles is a normal number
constexpr int BLOCKS = CHUNK / 16, LEVELS = 6;
static_assert(1 << LEVELS == CHUNK, "the top level has one block");
enum Formula { GIVEN, SOFTPLUS, BOUNDED };

// A head's part of the formula, as `prepare_state_passes` writes it.
struct alignas(16) GateParameters {
  float dt_bias[KEY_SIZE], A_log;
};
static_assert(sizeof(GateParameters) == GATE_PARAMETERS_BYTES);

// See chunked/gates.py.
struct GateOptions {
  FIELDS_OF_GateOptions;
};

// The arguments that all kernels with a gate per channel have, apart from tensors: see kernels.py.
struct ChannelPass {
  FIELDS_OF_ChannelPass;
};

// The first of this thread's two channels. The second is 8 later.
DEVICE int own_channel() { return 16 * warp_uniform(thread_index() / 32) + lane() / 4; }
DEVICE Pair powers(Pair x) { return {fast_exp2(x.x), fast_exp2(x.y)}; }

// The nearest even number, so that ties fall alike. Two additions cost less than one conversion.
DEVICE float as_middle(float x) { return SCALED ? x : x + 0x1.8p24f - 0x1.8p24f; }

// x - middle as a whole number and a fraction, of which the fraction depends on x alone.
struct Exponent {
  static constexpr float ROUNDER = 0x1.8p23f;  // a sum with it is whole, and holds that number in its low bits
  float fraction;
  u32 whole;  // in the place of a float's exponent

  DEVICE Exponent(float x, float middle) {
    const float rounded = x + (ROUNDER - middle);
    fraction = x - (rounded - (ROUNDER - middle));
    whole = as_bits(rounded) << 23;
  }
  // 2^(x - middle) and its inverse, if both are normal numbers.
  DEVICE float power() const { return as_float(as_bits(fast_exp2(fraction)) + whole); }
  DEVICE float inverse() const { return as_float(as_bits(fast_exp2(-fraction)) - whole); }
};
// The decay from a middle to two tokens, or its inverse. With CAUSAL it is rounded as `Exponent` says.
template <bool CAUSAL>
DEVICE Pair mild_powers(Pair x, float middle, bool inverse) {
  if (!CAUSAL || SCALED) return powers(inverse ? Pair{middle, middle} - x : x - Pair{middle, middle});
  const Exponent first(x.x, middle), second(x.y, middle);
  return inverse ? Pair{first.inverse(), second.inverse()} : Pair{first.power(), second.power()};
}
// 2^(x - middle) as the forward needs it, where that may underflow or be NaN.
DEVICE float steep_power(float x, float middle) {
  if (SCALED) return fast_exp2(x - middle);
  const Exponent exponent(max_or_nan(x, middle - 127), middle);
  return fast_exp2(exponent.fraction) * as_float(as_bits(1) + exponent.whole);
}

// A chunk's gates, or their gradients, in shared memory. Each warpgroup has two boxes of float32, or one of bfloat16.
struct GateTile {
  bool wide;

  DEVICE explicit GateTile(const ChannelPass& common) : wide(common.gate.is_wide) {}
  DEVICE u32 bytes() const { return (wide ? 4 : 2) * BOX_BYTES; }
  DEVICE void fetch(const Tensor& x, Box (&boxes)[2][2], Position at, u32 mbarrier) const {
    UNROLL for (int wg = 0; wg < 2; ++wg, at.channel += wide ? 128 : 64)
      wide ? x.load<2>(boxes[wg], at, mbarrier) : x.load<1>(boxes[wg], at, mbarrier);
  }
  DEVICE void prefetch(const Tensor& x, Position at) const { wide ? x.prefetch<4>(at) : x.prefetch<2>(at); }

  // Elements are numbered as in an accumulator.
  DEVICE static float& element(Box (&boxes)[2], int i) {
    const u32 channel = own_row(i / 2 % 2);
    return reinterpret_cast<float*>(
        &boxes[channel / 32].at(own_column(0) + i % 2, channel % 32 / 4))[channel % 4 + i / 4 * 8 * 32];
  }
  DEVICE Accumulator<CHUNK> read(Box (&boxes)[2]) const {
    Accumulator<CHUNK> raw;
    if (wide) {
      UNROLL for (int i = 0; i < 32; ++i)
        raw.x[i] = element(boxes, i);
    } else {
      const auto x = load<true>(boxes[0]);
      raw.fill([&](int pair) { return x[pair]; });
    }
    return raw;
  }
  // A whole warpgroup calls this, and must `publish` before it calls `send`.
  DEVICE void write(Box (&boxes)[2], const Accumulator<CHUNK>& a) const {
    if (wide) {
      UNROLL for (int i = 0; i < 32; ++i)
        element(boxes, i) = a.x[i];
    } else
      store<true>(boxes, to_fragments<BF16>(a));
  }
  DEVICE void send(const Tensor& x, Box (&boxes)[2], Position at, int wg, int rows) const {
    for (int i = 0; i <= wide; ++i) x.store({at.batch, at.token, at.head, 64 * ((wg << wide) + i)}, boxes[i], rows);
  }
};

// Zeroes the tokens from `rows` on.
DEVICE void clear_after(int rows, Accumulator<CHUNK>& a) {
  if (rows < CHUNK) a.fill([&](int pair) { return up_to(rows - 1, pair, a[pair]); });
}

// A log decay in base 2 and its derivative by A_log, and the natural log decay's derivative by the value given.
struct Gate {
  float log_decay, by_rate, by_raw;
};

template <Formula FORMULA>
struct GateFormula {
  float rate = 1, lower_bound, bias[2] = {};  // the bias is in base 2

  DEVICE GateFormula(const ChannelPass& common, const GateParameters* parameters)
      : lower_bound(common.gate.lower_bound) {
    if (FORMULA == GIVEN) return;
    const GateParameters& own = *parameters;
    rate = fast_exp2(own.A_log * LOG2_E);
    bias[0] = own.dt_bias[own_channel()] * LOG2_E;
    bias[1] = own.dt_bias[own_channel() + 8] * LOG2_E;
  }
  DEVICE Gate operator()(float raw, int i) const {
    const float x = FORMULA == GIVEN ? raw * LOG2_E : fmaf(raw, LOG2_E, bias[i / 2 % 2]);
    Gate gate = {x, 0, 1};
    if (FORMULA == SOFTPLUS) {
      // A minimax polynomial gives log2(1 + e) / e to 8e-6.
      constexpr float TERMS[] = {0.146032903f, -0.303036242f, 0.469174094f, -0.720426172f, 1.44268292f};
      const float e = fast_exp2(-fabsf(x));
      float ratio = -0.0344359033f;
      UNROLL for (const float term : TERMS)
        ratio = fmaf(ratio, e, term);
      const float g = -rate * fmaf(ratio, e, fmaxf(x, 0));
      gate = {g, g, (x < 0 ? e * -rate : -rate) * fast_rcp(1 + e)};
    } else if (FORMULA == BOUNDED) {
      const float g = lower_bound * fast_rcp(1 + fast_exp2(-rate * x));
      const float by_raw = g * rate * fast_rcp(1 + fast_exp2(rate * x));
      gate = {g * LOG2_E, by_raw == 0 ? 0 : by_raw * x, by_raw};
    }
    const bool is_cut = gate.log_decay < FLOOR;
    return {max_or_nan(gate.log_decay, FLOOR), is_cut ? 0 : gate.by_rate, is_cut ? 0 : gate.by_raw};
  }
};
template <class Use>
DEVICE void with_formula(const ChannelPass& common, const GateParameters* parameters, Use use) {
#ifdef ONLY_FORMULA
  return use(GateFormula<Formula(ONLY_FORMULA)>(common, parameters));
#endif
  if (common.gate.formula == GIVEN)
    use(GateFormula<GIVEN>(common, parameters));
  else if (common.gate.formula == SOFTPLUS)
    use(GateFormula<SOFTPLUS>(common, parameters));
  else
    use(GateFormula<BOUNDED>(common, parameters));
}

// Replaces each element by the sum of those before it in time, or AFTER it, and itself if INCLUSIVE. `carry` is added
// to all, and ends up with each row's total added.
template <bool AFTER, bool INCLUSIVE>
DEVICE void sum_over_time(Accumulator<CHUNK>& a, float (&carry)[2]) {
  const float takes_next = bool(lane() & 1) != AFTER, takes_far = bool(lane() & 2) != AFTER;
  UNROLL for (int i = 0; i < a.PAIRS; ++i) {
    const int pair = AFTER ? a.PAIRS - 1 - i : i;
    const Pair x = AFTER ? Pair{a[pair].y, a[pair].x} : a[pair];
    const float own = x.x + x.y;
    const float next = shuffle_xor(own, 1);
    const float far = shuffle_xor(own + next, 2);
    const float base = fmaf(takes_next, next, fmaf(takes_far, far, carry[pair % 2]));
    const Pair sums = INCLUSIVE ? Pair{base + x.x, base + own} : Pair{base, base + x.x};
    a.set(pair, AFTER ? Pair{sums.y, sums.x} : sums);
    carry[pair % 2] += own + next + far;
  }
}

// Cut a chunk into blocks of 2 << number tokens. A level has the pairs of tokens that straddle the middle of a block.
// Their decay is a factor for each side, and neither exceeds 1 by more than the rounding of that middle.
struct Level {
  int number;

  // Of a tile [tokens, tokens], element `i` if it is below the diagonal.
  DEVICE bool has(int i) const {
    const int first = (own_row(i / 2 % 2) >> number ^ 1) << number;
    return u32(i / 4 * 8 + i % 2 - (first - own_column(0))) < 1 << number;
  }
  // A bit for each of this thread's eight pairs of tokens: whether its factor leads from the middle, or to it.
  DEVICE u32 after_middle() const {
    constexpr u32 ALL = 0xff;
    // From level 3 on, a side is made of whole eights of tokens: every second one, every second two, or the last four.
    constexpr u32 BY_LEVEL = 0b10101010 | 0b11001100 << 8 | 0b11110000 << 16;
    return number == 0 ? ALL : number < 3 ? -(own_column(0) >> number & 1) : BY_LEVEL >> 8 * (number - 3);
  }
};

// G, the running sum of the log decays.
struct Decays {
  Accumulator<CHUNK> running;
  float total[2];

  DEVICE Decays(const ChannelPass& common, const GateParameters* parameters, Box (&gates)[2], int rows)
      : running(GateTile(common).read(gates)), total{} {
    with_formula(common, parameters, [&](auto formula) {
      UNROLL for (int i = 0; i < 32; ++i)
        running.x[i] = formula(running.x[i], i).log_decay;
    });
    clear_after(rows, running);
    sum_over_time<false, true>(running, total);
  }
  DEVICE float middle(int lower) const { return as_middle(total[lower] / 2); }
  // From the entering state to a token, and from a token to the leaving state.
  DEVICE Pair in(bool mild, int pair) const {
    const float start = mild ? middle(pair % 2) : 0;
    return powers(running[pair] - Pair{start, start});
  }
  DEVICE Pair out(bool mild, int pair) const {
    const float end = mild ? middle(pair % 2) : total[pair % 2];
    return powers(Pair{end, end} - running[pair]);
  }

  DEVICE float at_end_of_block(int block, int lower) const {
    return block < 0 ? 0 : from_lane(running[4 * block + 2 + lower].y, lane() | 3);
  }

  template <bool CAUSAL>
  DEVICE Pair level_factors(Level level, int pair) const {
    const auto last_of = [&](int eight) { return running[2 * eight + pair % 2].y; };
    const int eight = pair / 2, number = level.number;
    const Pair g = running[pair];
    float own = number == 0 ? g.x : g.y;
    own = number == 3 ? last_of(eight & 6) : own;
    own = number == 4 ? last_of((eight & 4) + 1) : own;
    own = number == 5 ? last_of(3) : own;
    const int holder = number == 0 ? lane() : number == 1 ? lane() & 30 : (lane() & 28) + (number == 2 ? 1 : 3);
    const float middle = from_lane(own, holder);
    const float sign = level.after_middle() >> eight & 1 ? 1 : -1;
    if (!CAUSAL) return powers((g - Pair{middle, middle}) * sign);
    const float first_sign = number == 0 ? -1 : sign, whole = as_middle(middle);
    return {steep_power(g.x * first_sign, whole * first_sign), steep_power(g.y * sign, whole * sign)};
  }
};

// Blocks of 16 tokens, each with the middle of its decay for this thread's two channels. The middles are whole numbers,
// so an operand goes from one to another by a power of two, with no rounding. With `one_middle`, all have the chunk's.
struct Blocks {
  float middles[BLOCKS][2];

  DEVICE explicit Blocks(const Decays& decays, bool one_middle = false) {
    UNROLL for (int lower = 0; lower < 2; ++lower) {
      float start = 0;
      UNROLL for (int block = 0; block < BLOCKS; ++block) {
        const float end = decays.at_end_of_block(block, lower);
        middles[block][lower] = one_middle ? decays.middle(lower)
                                : SCALED   ? rintf((start + end) / 2)
                                           : as_middle((start + end) / 2);
        start = end;
      }
    }
  }
  template <bool CAUSAL>
  DEVICE Pair from_middle(const Decays& decays, int pair, bool inverse = false) const {
    return mild_powers<CAUSAL>(decays.running[pair], middles[pair / 4][pair % 2], inverse);
  }
  // The decay from a block's middle to the next one's. Block -1 stands for the entering state.
  DEVICE float step(int block, int lower) const {
    return fast_exp2(middles[block + 1][lower] - (block < 0 ? 0 : middles[block][lower]));
  }
};

// The `Method` that a chunk needs. Each warp votes, and after a `sync_block` all can read it.
struct Steepness {
  int votes[8];

  DEVICE void vote(const Decays& decays) {
    int method = AT_ONCE;
    if (ballot(!(decays.total[0] >= MILD && decays.total[1] >= MILD))) {
      bool steep = false;
      UNROLL for (int i = 0; i < 2 * BLOCKS; ++i) {
        steep |= !(decays.at_end_of_block(i / 2, i % 2) - decays.at_end_of_block(i / 2 - 1, i % 2) >= BLOCK_MILD);
      }
      method = ballot(steep) ? BY_LEVELS : BY_BLOCKS;
    }
    if (lane() == 0) votes[thread_index() / 32] = method;
  }
  DEVICE Method method() const {
    const int own = votes[lane() % 8];
    return ballot(own == BY_LEVELS) ? BY_LEVELS : ballot(own == BY_BLOCKS) ? BY_BLOCKS : AT_ONCE;
  }
};
