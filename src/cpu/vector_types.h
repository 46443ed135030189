// The widest vectors of the instruction set that this file is compiled for, and their comparisons.
// This is all that a user's kernel takes of vector.h, whose <immintrin.h> takes longer to read than
// such a kernel takes to compile.
#pragma once

#include "common/portable.h"

#if defined(__aarch64__)
#include <arm_neon.h>
#elif !defined(__x86_64__)
#error "jaxops15 has CPU kernels for x86-64 and AArch64 only"
#endif

#define JAXOPS_LAMBDA __attribute__((always_inline))

namespace jaxops {

#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64, kVectorRegisters = 32;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32, kVectorRegisters = 16;
#elif defined(__x86_64__)
inline constexpr int kVectorBytes = 16, kVectorRegisters = 16;
#else
inline constexpr int kVectorBytes = 16, kVectorRegisters = 32;
#endif

template <class T, int kCount>
struct VectorType {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);
template <class T, int kCount = kLanes<T>>
using Vec = typename VectorType<T, kCount>::Type;

namespace cpu {

// Bit i says whether a comparison holds in lane i, which has four or eight bytes. It is that lane's
// sign bit, and the others do not matter.
template <class Mask>
JAXOPS_INLINE uint32_t bits_of(Mask mask) {
  constexpr bool kWide = sizeof mask[0] == 8;
#if defined(__AVX512F__)
  return kWide ? __builtin_ia32_cvtq2mask512(Vec<long long>(mask))
               : __builtin_ia32_cvtd2mask512(Vec<int>(mask));
#elif defined(__AVX2__)
  return kWide ? __builtin_ia32_movmskpd256(Vec<double>(mask))
               : __builtin_ia32_movmskps256(Vec<float>(mask));
#elif defined(__x86_64__)
  return kWide ? __builtin_ia32_movmskpd(Vec<double>(mask))
               : __builtin_ia32_movmskps(Vec<float>(mask));
#else
  const uint32x4_t signs = vcltzq_s32(int32x4_t(mask));
  return vaddvq_u32(signs & (kWide ? uint32x4_t{0, 1, 0, 2} : uint32x4_t{1, 2, 4, 8}));
#endif
}

}  // namespace cpu
}  // namespace jaxops
