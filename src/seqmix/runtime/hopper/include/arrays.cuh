// Arrays in global memory whose dtypes are known only at run time: see launch.py.
#pragma once
#include "ptx.cuh"

struct Integers {
  const void* data;
  int wide;

  DEVICE i64 operator[](i64 i) const {
    return wide ? static_cast<const i64*>(data)[i] : static_cast<const int*>(data)[i];
  }
};

struct Numbers {
  void* data;
  Format format;

  DEVICE static float widened(Format format, u32 bits) {
    return format == FP16 ? widen_fp16(bits).x : as_float(bits << 16);
  }
  DEVICE float operator[](i64 i) const {
    return format == FP32 ? static_cast<float*>(data)[i] : widened(format, static_cast<unsigned short*>(data)[i]);
  }
};
