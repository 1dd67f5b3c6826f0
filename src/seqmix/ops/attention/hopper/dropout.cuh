// `seqmix.ops.attention.dropout` defines the dropout mask, and gives its constants as macros.
#pragma once
#include "attention_mask.cuh"

// The two keys for one head of one sequence.
struct DropoutKeys {
  u32 first, second;

  DEVICE static u32 mix(u32 x) {
    x = (x ^ x >> 16) * MIX_0;
    x = (x ^ x >> 13) * MIX_1;
    return x ^ x >> 16;
  }
  DEVICE static DropoutKeys of(const Common& common, int sequence, int head) {
    const u32 first = mix(u32(common.seed[0]) ^ mix(u32(sequence) * common.heads + head + 1));
    return {first, mix(u32(common.seed[1]) ^ first)};
  }
  // For element `i` of a tile whose first element, in this thread, is at these outer and inner tokens.
  DEVICE bool keeps(const Common& common, int outer, int inner, int i) const {
    outer += i / 2 % 2 * 8;
    inner += i / 4 * 8 + i % 2;
    const u32 row = first + u32(BY_KEY ? inner : outer) * QUERY_STEP;
    const u32 column = second + u32(BY_KEY ? outer : inner) * KEY_STEP;
    const u64 x = u64(row ^ column) * u32(MIX_0);
    return int((u32(x) ^ u32(x >> 32) ^ second) * MIX_1 + row) >= common.threshold;
  }
};
