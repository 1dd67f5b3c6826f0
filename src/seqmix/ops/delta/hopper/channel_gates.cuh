// What KDA's two Hopper kernels share. They work on one chunk of one head at a time, and their scratch memory is laid
// out as the Triton sweeps between them need it.
//
// Each of two warpgroups owns 64 key channels, and holds them transposed, [channels, tokens]. Sums over time then stay
// within four threads, and what decay makes of q and k is a product's left operand straight from registers.
#pragma once
#include "work.cuh"

// In base 2. A log decay is cut off at FLOOR, where the decay is already zero in float32. A chunk whose decay is no
// stronger than MILD is factored as 2^G_i 2^-G_j. Any other takes LEVELS products, whose factors never exceed 1.
constexpr float FLOOR = -160, MILD = -96;
constexpr int LEVELS = 6;
enum Formula { GIVEN, SOFTPLUS, BOUNDED };

// Per token. The sweeps read the first three, and the decay.
struct alignas(16) Columns {
  float q_norm[CHUNK];  // times the scale
  float k_norm[CHUNK];
  float writing[CHUNK];  // beta k_norm
  float beta[CHUNK];
  float spare[2][CHUNK];
  float decay[SIZE];
};

// The arguments that both kernels have, apart from tensors.
struct Call {
  const Work* chunks;  // one per slot, or null for a dense batch
  Columns* columns;
  const float *A_log, *dt_bias;
  int length, heads, group, normalize;
  float scale, lower_bound;
};

struct Chunk {
  Position at;  // in a tensor of value heads
  int rows;
  int entry;    // in scratch memory

  Chunk() = default;
  DEVICE Chunk(const Call& call, int entry) : entry(entry) {
    const int slot = entry / call.heads, count = max((call.length + CHUNK - 1) / CHUNK, 1), start = slot % count * CHUNK;
    const Work work = call.chunks ? call.chunks[slot] : Work{slot / count, start, min(call.length - start, CHUNK)};
    at = {work.batch, work.start, entry % call.heads, 0}, rows = work.length;
  }
  DEVICE Position keys(const Call& call) const { return {at.batch, at.token, at.head / call.group, 0}; }
};

// The first of this thread's two channels. The second is 8 later.
DEVICE int own_channel() { return 16 * warp_uniform(thread_index() / 32) + lane() / 4; }
DEVICE float sigmoid(float x) { return reciprocal(1 + power_of_2(x * -LOG2_E)); }
DEVICE Pair powers(Pair x) { return {power_of_2(x.x), power_of_2(x.y)}; }

// This thread's gates, or their gradients, in global memory. They are float32 if WIDE_GATES, and else bfloat16.
struct GateView {
  char* first;
  i64 stride;
  int rows;  // from this thread's first token on

  DEVICE GateView(const Tensor& x, const Chunk& chunk) : stride(x.token_stride), rows(chunk.rows - own_column(0)) {
    first = x.row(chunk.at) + own_column(0) * stride + own_channel() * (WIDE_GATES ? 4 : 2);
  }
  // Elements are numbered as in an accumulator.
  DEVICE bool has(int i) const { return i / 4 * 8 + i % 2 < rows; }
  template <class T> DEVICE T& at(int i) const { return reinterpret_cast<T*>(first + (i / 4 * 8 + i % 2) * stride)[i / 2 % 2 * 8]; }
  DEVICE Accumulator<CHUNK> read() const {
    Accumulator<CHUNK> raw;
    UNROLL for (int i = 0; i < 32; ++i) raw.x[i] = !has(i) ? 0 : WIDE_GATES ? at<float>(i) : as_float(u32(at<unsigned short>(i)) << 16);
    return raw;
  }
  DEVICE void write(int i, float x) const {
    if (has(i) && WIDE_GATES) at<float>(i) = x;
    if (has(i) && !WIDE_GATES) at<unsigned short>(i) = pack<BF16>(x, 0);
  }
};

// A log decay in base 2, and the natural one's derivatives by the value given and by A_log.
struct Gate { float log_decay, by_raw, by_rate; };

struct GateFormula {
  float rate = 1, lower_bound, bias[2] = {};

  DEVICE GateFormula(const Call& call, int head) : lower_bound(call.lower_bound) {
    if (FORMULA == GIVEN) return;
    rate = power_of_2(call.A_log[head] * LOG2_E);
    const int channel = head * SIZE + own_channel();
    if (call.dt_bias) bias[0] = call.dt_bias[channel], bias[1] = call.dt_bias[channel + 8];
  }
  DEVICE Gate operator()(float raw, int i, bool inside) const {
    Gate gate = {raw, 1, 0};
    raw += bias[i / 2 % 2];
    if (FORMULA == SOFTPLUS) {
      const float e = power_of_2(fabsf(raw) * -LOG2_E), series = e * (1 - e * (1.f / 2 - e * (1.f / 3 - e / 4)));
      const float g = -rate * (fmaxf(raw, 0) + (e < 0.03f ? series : log_2(1 + e) * (1 / LOG2_E)));  // 1 + e rounds a small e away
      gate = {g, -rate * (raw < 0 ? e : 1) * reciprocal(1 + e), g};
    } else if (FORMULA == BOUNDED) {
      const float g = lower_bound * sigmoid(rate * raw), by_raw = g * rate * sigmoid(-rate * raw);
      gate = {g, by_raw, by_raw == 0 ? 0 : by_raw * raw};
    }
    gate.log_decay *= LOG2_E;
    return !inside ? Gate{} : gate.log_decay < FLOOR ? Gate{FLOOR, 0, 0} : gate;
  }
};

// Replaces each element by the sum of those before it in time, or AFTER it, and itself if INCLUSIVE. `carry` is added
// to all, and ends up with each row's total added.
template <bool AFTER, bool INCLUSIVE> DEVICE void sum_over_time(Accumulator<CHUNK>& a, float (&carry)[2]) {
  UNROLL for (int i = 0; i < a.PAIRS; ++i) {
    const int pair = AFTER ? a.PAIRS - 1 - i : i;
    const Pair x = AFTER ? Pair{a[pair].y, a[pair].x} : a[pair];
    const float own = x.x + x.y, next = shuffle_xor(own, 1), far = shuffle_xor(own + next, 2);
    const float base = carry[pair % 2] + (bool(lane() & 2) != AFTER ? far : 0) + (bool(lane() & 1) != AFTER ? next : 0);
    const Pair sums = INCLUSIVE ? Pair{base + x.x, base + own} : Pair{base, base + x.x};
    a.set(pair, AFTER ? Pair{sums.y, sums.x} : sums);
    carry[pair % 2] += own + next + far;
  }
}

// G, the running sum of the log decays.
struct Decays {
  Accumulator<CHUNK> running;
  float total[2];

  DEVICE Decays(const Accumulator<CHUNK>& raw, const GateView& view, const GateFormula& formula) : total{} {
    UNROLL for (int i = 0; i < 32; ++i) running.x[i] = formula(raw.x[i], i, view.has(i)).log_decay;
    sum_over_time<false, true>(running, total);
  }
  DEVICE Pair since_start(int pair) const { return powers(running[pair]); }
  DEVICE Pair since_middle(int pair) const { return powers(running[pair] - Pair{total[pair % 2], total[pair % 2]} * 0.5f); }
  DEVICE Pair until_end(int pair) const { return powers(Pair{total[pair % 2], total[pair % 2]} - running[pair]); }

  // For tokens i > j whose highest differing bit is `level`, the decay from j to i is the product of their two factors.
  // Such a pair straddles the middle of a block, and each factor covers one side of it.
  DEVICE Pair level_factors(int level, int pair) const {
    const auto last_of = [&](int eight) { return running[2 * eight + pair % 2].y; };
    const int eight = pair / 2;
    const float own = level < 3 ? last_of(eight) : level == 3 ? last_of(eight & 6) : level == 4 ? last_of((eight & 4) + 1) : last_of(3);
    const float middle = from_lane(own, level == 1 ? lane() & 30 : (lane() & 28) + (level == 2 ? 1 : 3));
    const Pair g = running[pair];
    return powers(level == 0 ? Pair{0, g.y - g.x} : (g - Pair{middle, middle}) * ((8 * eight >> level | own_column(0) >> level) & 1 ? 1 : -1));
  }
};

// This warpgroup's half of q or k, transposed, times factors [channels, tokens].
template <class Factors> DEVICE Fragments<BF16, CHUNK> scaled(const Box& box, Factors factors) {
  const auto x = load<true>(box);
  return fragments<BF16, CHUNK>([&](int pair) { return x[pair] * factors(pair); });
}

// Whether all channels' decay is mild. Each warp votes, and after a `sync_block` all read the outcome.
struct Mildness {
  int votes[8];
  DEVICE void vote(const Decays& decays) {
    const u32 strong = ballot(!(decays.total[0] >= MILD && decays.total[1] >= MILD));
    if (lane() == 0) votes[thread_index() / 32] = strong;
  }
  DEVICE bool outcome() const { return !ballot(votes[lane() % 8]); }
};

// Whether element `i` of a tile [tokens, tokens] lies in `count` columns from `first` on.
DEVICE bool in_columns(int i, int first, int count) { return u32(i / 4 * 8 + i % 2 - (first - own_column(0))) < count; }
// The first of the 2^level tokens whose highest bit that differs from `token` is `level`.
DEVICE int level_start(int token, int level) { return (token >> level ^ 1) << level; }
