// Plain types. NVRTC is given no system or toolkit header.
#pragma once
#include "arguments.cuh"  // written for each kernel by structs.py

using u32 = unsigned;
using u64 = unsigned long long;
using i64 = long long;

constexpr float LOG2_E = 1.4426950408889634f;

enum Format { BF16, FP16, FP32 };  // products take the first two

struct alignas(8) Pair {
  float x, y;
};
struct alignas(16) Quad {
  float a, b, c, d;
};
struct alignas(16) Vector {
  u32 words[4];
};

// The driver's description of a tensor [batch, time, heads, channels] to TMA.
struct alignas(64) TensorMap {
  u64 opaque[16];
};
struct Position {
  int batch, token, head, channel;
};

// What a kernel's launch needs. The host finds it in the machine code by its label.
struct Needs {
  char label[16];
  u32 shared_bytes, threads;
};
