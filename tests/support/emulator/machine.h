// An SM, as far as the kernels need one. The standard library stays behind this header, as each kernel includes it
// and would otherwise take several times as long to compile.
#pragma once
#include "types.cuh"

namespace emulation {

struct Words {
  u32 x[4];
};
enum Queue { STORES, PRODUCTS };
// d (+)= a b, with `columns` columns and 16 terms. `a` is in a warp's registers if `lanes` is set, else a descriptor.
struct Product {
  Format format;
  int columns;
  float* d;
  const Words* lanes;
  u32 a, b;
  bool a_mn_major, b_mn_major, add;
};

// Of the thread that is running.
extern char* shared;
extern int current, block;
constexpr u32 RANK_SHIFT = 24;  // a remote address holds its CTA's rank, plus one, in the bits from here on

// Null, or what the kernel did wrong.
const char* run(int blocks, int cluster, int threads, void (*kernel)(const void*), const void* arguments);
void meet(int id, int count, bool waits);
// Every lane posts its words, and gets all the lanes'.
const Words* exchange(Words words);
void queue_product(const Product& product);
void commit(Queue queue);
void await(Queue queue, int pending);

inline float widen(Format format, unsigned short bits) {
  if (format == FP16) return __builtin_bit_cast(_Float16, bits);
  return __builtin_bit_cast(float, u32(bits) << 16);
}
inline unsigned short narrow(Format format, float x) {
  if (format == FP16) return __builtin_bit_cast(unsigned short, _Float16(x));
  const u32 bits = __builtin_bit_cast(u32, x);
  return x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

}  // namespace emulation
