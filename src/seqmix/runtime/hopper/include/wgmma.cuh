// The instruction wgmma, for each width that is a multiple of 16. Inline assembly must be a literal that numbers every
// operand, so the widths are a table: the accumulator's registers come first, and then seven other operands.
#pragma once

// clang-format off
#define BIND(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define BIND_16 BIND(0)
#define BIND_32 BIND_16, BIND(8)
#define BIND_48 BIND_32, BIND(16)
#define BIND_64 BIND_48, BIND(24)
#define BIND_80 BIND_64, BIND(32)
#define BIND_96 BIND_80, BIND(40)
#define BIND_112 BIND_96, BIND(48)
#define BIND_128 BIND_112, BIND(56)
#define BIND_144 BIND_128, BIND(64)
#define BIND_160 BIND_144, BIND(72)
#define BIND_176 BIND_160, BIND(80)
#define BIND_192 BIND_176, BIND(88)
#define BIND_208 BIND_192, BIND(96)
#define BIND_224 BIND_208, BIND(104)
#define BIND_240 BIND_224, BIND(112)
#define BIND_256 BIND_240, BIND(120)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define NAMES_32 NAMES_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_48 NAMES_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define NAMES_64 NAMES_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_80 NAMES_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define NAMES_96 NAMES_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_112 NAMES_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define NAMES_128 NAMES_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define NAMES_144 NAMES_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define NAMES_160 NAMES_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define NAMES_176 NAMES_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define NAMES_192 NAMES_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define NAMES_208 NAMES_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define NAMES_224 NAMES_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define NAMES_240 NAMES_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define NAMES_256 NAMES_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define EACH_WIDTH(USE) \
  USE(16, "%8", "%9", "%10", "%11", "%12", "%13", "%14") \
  USE(32, "%16", "%17", "%18", "%19", "%20", "%21", "%22") \
  USE(48, "%24", "%25", "%26", "%27", "%28", "%29", "%30") \
  USE(64, "%32", "%33", "%34", "%35", "%36", "%37", "%38") \
  USE(80, "%40", "%41", "%42", "%43", "%44", "%45", "%46") \
  USE(96, "%48", "%49", "%50", "%51", "%52", "%53", "%54") \
  USE(112, "%56", "%57", "%58", "%59", "%60", "%61", "%62") \
  USE(128, "%64", "%65", "%66", "%67", "%68", "%69", "%70") \
  USE(144, "%72", "%73", "%74", "%75", "%76", "%77", "%78") \
  USE(160, "%80", "%81", "%82", "%83", "%84", "%85", "%86") \
  USE(176, "%88", "%89", "%90", "%91", "%92", "%93", "%94") \
  USE(192, "%96", "%97", "%98", "%99", "%100", "%101", "%102") \
  USE(208, "%104", "%105", "%106", "%107", "%108", "%109", "%110") \
  USE(224, "%112", "%113", "%114", "%115", "%116", "%117", "%118") \
  USE(240, "%120", "%121", "%122", "%123", "%124", "%125", "%126") \
  USE(256, "%128", "%129", "%130", "%131", "%132", "%133", "%134")

// A descriptor's upper word says: the 128-byte swizzle, and 1024 bytes from one group of 8 rows to the next.
#define DESCRIBE(name, lower_word) ".reg .b64 " name "; mov.b64 " name ", {" lower_word ", 0x40000040}; "
#define IN_FORMAT(n, type, add, setup, operands, ...)                                                   \
  asm volatile("{.reg .pred add; setp.ne.b32 add, " add ", 0; " setup                                   \
               "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" NAMES_##n "}, "     \
               operands ";}" : BIND_##n : __VA_ARGS__)
#define IF_WIDTH(n, ...)                                                   \
  if constexpr (N == n && F == BF16) IN_FORMAT(n, "bf16", __VA_ARGS__);    \
  if constexpr (N == n && F == FP16) IN_FORMAT(n, "f16", __VA_ARGS__);
#define FROM_REGISTERS(n, ADD, A0, A1, A2, A3, B, TRANSPOSE_B)                                            \
  IF_WIDTH(n, ADD, DESCRIBE("b", B), "{" A0 ", " A1 ", " A2 ", " A3 "}, b, add, 1, 1, " TRANSPOSE_B,      \
           "r"(int(add)), "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b), "n"(int(B_MN_MAJOR)))
#define FROM_SHARED(n, ADD, A, B, TRANSPOSE_A, TRANSPOSE_B, ...)                                            \
  IF_WIDTH(n, ADD, DESCRIBE("a", A) DESCRIBE("b", B), "a, b, add, 1, 1, " TRANSPOSE_A ", " TRANSPOSE_B,     \
           "r"(int(add)), "r"(a), "r"(b), "n"(int(A_MN_MAJOR)), "n"(int(B_MN_MAJOR)))
// clang-format on

// d [64, N] = a [64, 16] b [16, N], plus d if `add`. An operand in shared memory is given by its descriptor's lower
// word, and is MN_MAJOR if the sum runs down its columns instead of along its rows.
template <Format F, int N, bool B_MN_MAJOR>
DEVICE void wgmma(float* d, const u32* a, u32 b, bool add) {
  static_assert(N % 16 == 0 && N > 0 && N <= 256);
  EACH_WIDTH(FROM_REGISTERS)
}
template <Format F, int N, bool A_MN_MAJOR, bool B_MN_MAJOR>
DEVICE void wgmma(float* d, u32 a, u32 b, bool add) {
  static_assert(N % 16 == 0 && N > 0 && N <= 256);
  EACH_WIDTH(FROM_SHARED)
}
