// Rounding what a kernel has computed to a product's 16-bit operand.
//
// States and gradients outgrow float16 at both ends. So a float16 operand is divided by a scale that brings its largest
// element near 2^14, and the product is multiplied by that scale in float32. The scale is a power of two, so how an
// element is rounded does not depend on the others, short of underflow. In bfloat16 all of this compiles to nothing.
#pragma once
#include "pipeline.cuh"

static_assert(CHUNK == 64, "a chunk is the rows of one Box, and of one product");
static_assert(VALUE_SIZE == 2 * 64, "each of two warpgroups holds 64 value channels of the state");
static_assert(KEY_SIZE == VALUE_SIZE, "a transition's F replaces a state, and the warpgroups also halve the keys");

// For the two warpgroups that hold the state.
constexpr int STATE_WARPS = 8;
DEVICE void sync_block() { named_barrier_sync(BLOCK_BARRIER, 2 * WARPGROUP); }
DEVICE void publish() {
  fence_async_proxy();
  sync_block();
}
// The same without waiting: this warp's stores to shared memory are done.
template <int DEPTH>
DEVICE void publish(MBarriers<DEPTH>& barriers, int iter) {
  fence_async_proxy();
  barriers.arrive_warp(iter);
}

constexpr bool SCALED = FORMAT == FP16;
constexpr u32 EXPONENT_BITS = 0x7f800000;  // of a float32
constexpr float OPERAND_TOP = 16384;  // the largest element's power of two, which leaves one bit below float16's limit
constexpr float LEAST_TOP = 1e-30f;   // so that a tile of zeros has a scale too

// The float32 factor that undoes an operand's scaling, for this thread's two rows.
struct Scale {
  float rows[2] = {1, 1};
  DEVICE Scale operator*(Scale other) const { return {rows[0] * other.rows[0], rows[1] * other.rows[1]}; }
};
DEVICE Scale scale_at(const float* kept) { return SCALED ? Scale{*kept, *kept} : Scale{}; }
DEVICE void save_scale(float* kept, Scale scale) {
  if (SCALED && leads_warpgroup()) *kept = scale.rows[0];
}

// Who shares a scale. A left operand's rows can each have their own, but any other operand needs one for all.
struct EachRow {
  DEVICE void gather(const float (&)[2]) const {}
  DEVICE float largest(float own) const { return quad_max(own); }
};
// This lives in shared memory. The warpgroups must synchronise between two uses of it.
template <int WARPGROUPS>
struct AllRows {
  float warps[4 * WARPGROUPS];
  DEVICE void gather(const float (&own)[2]) {
    float top = fmaxf(own[0], own[1]);
    UNROLL for (int lanes = 1; lanes < 32; lanes *= 2)
      top = fmaxf(top, shuffle_xor(top, lanes));
    if (lane() == 0) warps[thread_index() / 32 % (4 * WARPGROUPS)] = top;
    WARPGROUPS == 1 ? sync_warpgroup() : sync_block();
  }
  DEVICE float largest(float) const {
    float top = warps[0];
    UNROLL for (int i = 1; i < 4 * WARPGROUPS; ++i)
      top = fmaxf(top, warps[i]);
    return top;
  }
};

// Finds the scale for the elements of a tile in registers.
template <int N, class Sharing, class Tile>
DEVICE Scale scale_of(Sharing&& share, const Tile& x) {
  float top[2] = {LEAST_TOP, LEAST_TOP};
  UNROLL for (int pair = 0; pair < N / 4; ++pair)
    top[pair % 2] = fmaxf(top[pair % 2], fmaxf(fabsf(x[pair].x), fabsf(x[pair].y)));
  share.gather(top);
  const auto scale = [&](float own) { return as_float(as_bits(share.largest(own)) & EXPONENT_BITS) / OPERAND_TOP; };
  return {{scale(top[0]), scale(top[1])}};
}

template <Format F, int N>
struct Narrowed : Fragments<F, N> {
  Scale scale;
  DEVICE Pair value(int pair) const { return (*this)[pair] * scale.rows[pair % 2]; }
};

template <int N, Format F = FORMAT, class Sharing, class Function>
DEVICE Narrowed<F, N> narrowed(Sharing&& share, Function of_pair) {
  if constexpr (F == BF16) {
    return {fragments<F, N>(of_pair), {}};
  } else {
    Accumulator<N> x;
    x.fill(of_pair);
    const Scale scale = scale_of<N>(share, x);
    const float up[2] = {fast_rcp(scale.rows[0]), fast_rcp(scale.rows[1])};
    return {fragments<F, N>([&](int pair) { return x[pair] * up[pair % 2]; }), scale};
  }
}
template <Format F = FORMAT, int N, class Sharing>
DEVICE Narrowed<F, N> narrowed(Sharing&& share, const Accumulator<N>& x) {
  return narrowed<N, F>(share, [&](int pair) { return x[pair]; });
}

// A tile's values, found now so that a GEMM can hide them. With SCALED, each GEMM waits for itself and needs their
// registers, as a replay does for its next state. They are then found where they are used.
template <class Function>
struct OnDemand {
  Function of_pair;
  DEVICE Pair operator[](int pair) const { return of_pair(pair); }
  DEVICE void pin_all() {}
};
template <int N, class Function>
DEVICE auto ahead(Function of_pair) {
  if constexpr (SCALED || REPLAYS) {
    return OnDemand<Function>{of_pair};
  } else {
    Accumulator<N> x;
    x.fill(of_pair);
    return x;
  }
}
template <int N = CHUNK>
DEVICE auto columns_ahead(const float* vector) {
  return ahead<N>([=](int pair) { return at_columns(vector, pair); });
}

// Either form of `gemm`: TERMS is given for a left operand in shared memory.
template <int TERMS, int N, class A, class B>
DEVICE void start_gemm(Accumulator<N>& d, Into into, A& a, B b) {
  if constexpr (TERMS == 0)
    gemm(d, into, a, b);
  else
    gemm<TERMS, FORMAT>(d, into, a, b);
}
// For operands whose scales multiply to `scale`. In float16 this waits for the product, and so for all earlier ones.
template <int TERMS = 0, int N, class A, class B>
DEVICE void gemm(Accumulator<N>& d, Into into, A&& a, B b, Scale scale) {
  if constexpr (!SCALED) return start_gemm<TERMS>(d, into, a, b);
  UNROLL for (int first = 0; first < N / 4; first += 16, b = b.next_box()) {
    Accumulator<64> term_sums;
    start_gemm<TERMS>(term_sums, OVERWRITE, a, b);
    gemm_wait<0>(term_sums);
    UNROLL for (int pair = 0; pair < 16; ++pair) {
      const Pair term = term_sums[pair] * scale.rows[pair % 2];
      d.set(first + pair, into == ADD ? d[first + pair] + term : term);
    }
  }
}

// A product with the inverse. When keys repeat, an inverse rounded to bfloat16 would cause most of the error, so this
// one is in float16 whatever the inputs are.
struct Solve {
  Narrowed<FP16, CHUNK> operand;

  // Starts x = x T or x T^T. Once that is finished, `result` gives x its scale back.
  template <class Inverse>
  DEVICE void start(Accumulator<CHUNK>& x, Inverse inverse) {
    operand = narrowed<FP16>(EachRow{}, x);
    gemm(x, OVERWRITE, operand, inverse);
  }
  DEVICE void result(Accumulator<CHUNK>& x) const {
    x.fill([&](int pair) { return x[pair] * operand.scale.rows[pair % 2]; });
  }
};
