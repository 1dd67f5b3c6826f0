// The work that is done once for each token and channel. For it, a thread has one channel, and a run of half of a
// tile's tokens.
#pragma once
#include "arrays.cuh"
#include "threads.cuh"

constexpr int RUN = TILE / 2;

DEVICE int run_channel() { return thread_index() / 2; }  // among the CTA's
DEVICE int run_half() { return thread_index() % 2; }

// Where a thread's run starts, and how many of its tokens exist. `count` may be below 0, or above RUN.
struct RunPlace {
  int batch, token, channel, count;
};

// A tensor [batch, time, channels]. Its strides count elements.
struct Strided {
  FIELDS_OF_Strided;

  template <class Element>
  DEVICE Element* at(RunPlace place) const {
    return static_cast<Element*>(data) + place.batch * batch_stride + place.channel * channel_stride +
           place.token * token_stride;
  }
};

template <Format F>
struct Bits {
  using Type = unsigned short;
};
template <>
struct Bits<FP32> {
  using Type = u32;
};

// A run as it was loaded: converting it at once would wait for the load. Tokens that do not exist are zero. If IN_RUNS,
// a run is aligned, and exists either whole or not at all.
template <Format F, bool IN_RUNS>
struct Run {
  using Element = typename Bits<F>::Type;
  static constexpr int PER_WORD = IN_RUNS && F != FP32 ? 2 : 1;
  struct alignas(RUN / PER_WORD > 2 ? 16 : 8) Words {
    u32 x[RUN / PER_WORD];
  } words;

  DEVICE void load(const Strided& from, RunPlace place) {
    const Element* at = from.at<Element>(place);
    if constexpr (IN_RUNS) {
      words = {};
      if (place.count > 0) words = *reinterpret_cast<const Words*>(at);
    } else {
      UNROLL for (int i = 0; i < RUN; ++i, at += from.token_stride)
        words.x[i] = i < place.count ? *at : 0;
    }
  }
  DEVICE float operator[](int i) const {
    const u32 word = words.x[i / PER_WORD];
    if constexpr (F == FP32) return as_float(word);
    if constexpr (F == BF16) return as_float(i % PER_WORD ? word & 0xffff0000 : word << 16);
    return i % PER_WORD ? widen_fp16(word).y : widen_fp16(word).x;
  }

  DEVICE static void store(const Strided& to, RunPlace place, const float (&values)[RUN]) {
    constexpr Format HALF = F == FP16 ? FP16 : BF16;
    Words words;
    UNROLL for (int i = 0; i < RUN; i += PER_WORD)
      words.x[i / PER_WORD] = F == FP32 ? as_bits(values[i]) : pack<HALF>(values[i], values[i + PER_WORD - 1]);
    Element* at = to.at<Element>(place);
    if constexpr (IN_RUNS) {
      if (place.count > 0) *reinterpret_cast<Words*>(at) = words;
    } else {
      UNROLL for (int i = 0; i < RUN; ++i, at += to.token_stride)
        if (i < place.count) *at = words.x[i];
    }
  }

  // To L2. Neighbouring channels take a token each, so that a warp covers its part of the tile in either layout.
  DEVICE static void prefetch(const Strided& from, RunPlace place) {
    place.token += run_channel() % RUN;
    if (place.count >= RUN) prefetch_l2(from.at<Element>(place));
  }
};

DEVICE float sigmoid(float x) { return fast_rcp(1 + fast_exp2(x * -LOG2_E)); }

// dt from its raw value, and its derivative by that.
struct TimeStep {
  float value, slope = 1;

  DEVICE explicit TimeStep(float raw) : value(raw) {
    if constexpr (SOFTPLUS) {
      // A minimax polynomial gives log(1 + e) / e to 2e-7, and spares the special function unit, which bounds the scan.
      constexpr float TERMS[] = {
          0.0449865682f, -0.109022814f, 0.17847202f, -0.245368641f, 0.332840635f, -0.499981803f, 1};
      const float e = fast_exp2(fabsf(raw) * -LOG2_E);
      float ratio = -0.00877893344f;
      UNROLL for (const float term : TERMS)
        ratio = fmaf(ratio, e, term);
      value = fmaf(ratio, e, fmaxf(raw, 0));
      slope = (raw < 0 ? e : 1) * fast_rcp(1 + e);
    }
  }
};
