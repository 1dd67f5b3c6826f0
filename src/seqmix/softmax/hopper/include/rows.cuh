// Tensors whose rows cp.async gathers.
#pragma once
#include "threads.cuh"

// A tensor [batch, time, heads, channels] with contiguous channels. Strides are in bytes.
struct Rows {
  FIELDS_OF_Rows;

  DEVICE const char* at(int batch, int token, int head) const {
    return data + batch * batch_stride + token * token_stride + head * head_stride;
  }
};

// The address of a row, or null for a row of zeros. `value` serves unless SHARES_VALUES.
struct Source {
  const char *key, *value;
};
