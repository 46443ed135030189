// What code that is shared by the CPU and CUDA back ends needs from either compiler.
//
// JAXOPS_KERNELS_ONLY is defined where a user's CUDA kernel is compiled. It leaves out the host's
// part of a header, since NVRTC has no standard library beyond the stand-ins in custom/nvrtc.
#pragma once

#include <cstdint>

#ifdef __CUDACC__
#define JAXOPS_INLINE __host__ __device__ __forceinline__
#ifdef __CUDA_ARCH__
#define JAXOPS_UNROLL _Pragma("unroll")
#else
#define JAXOPS_UNROLL  // The host's compiler does not know the pragma.
#endif
#else
#define JAXOPS_INLINE inline __attribute__((always_inline))
#define JAXOPS_UNROLL _Pragma("GCC unroll 32")
#endif

namespace jaxops {

template <class To, class From>
JAXOPS_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
#ifdef __CUDACC_RTC__
  memcpy(&to, &from, sizeof to);
#else
  __builtin_memcpy(static_cast<void*>(&to), &from, sizeof to);
#endif
  return to;
}

JAXOPS_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
JAXOPS_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// A few values that live in registers. Unlike std::array, it works in device code.
template <class V, int kSize>
struct Pack {
  V values[kSize];
  JAXOPS_INLINE V& operator[](int i) { return values[i]; }
  JAXOPS_INLINE const V& operator[](int i) const { return values[i]; }
};

}  // namespace jaxops
