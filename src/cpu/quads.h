// Moves lanes, mostly 16 bytes at a time, between a vector and rows that lie anywhere.
#pragma once

#include "cpu/vector.h"

namespace jaxops::cpu {

// The vector whose lane i is of(i).
template <class T>
JAXOPS_INLINE Vec<T> by_lanes(auto of) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) JAXOPS_LAMBDA {
    return Vec<T>{of(kLane)...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// The vector whose k-th 16 bytes are those at from(k).
template <class T>
JAXOPS_INLINE Vec<T> joined(auto from) {
#if defined(__AVX2__)
  const auto quad = [&](int k) { return _mm_loadu_ps(reinterpret_cast<const float*>(from(k))); };
#endif
#if defined(__AVX512F__)
  const __m512 half = _mm512_mask_broadcast_f32x4(_mm512_castps128_ps512(quad(0)), 0xf0, quad(1));
  const __m512 most = _mm512_mask_broadcast_f32x4(half, 0xf00, quad(2));
  return Vec<T>(_mm512_mask_broadcast_f32x4(most, 0xf000, quad(3)));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_insertf128_ps(_mm256_castps128_ps256(quad(0)), quad(1), 1));
#else
  return load(from(0));
#endif
}

// Adds four floats to four doubles.
JAXOPS_INLINE void add_four(double* sums, const float* terms) {
#if defined(__AVX2__)
  _mm256_store_pd(sums, _mm256_load_pd(sums) + _mm256_cvtps_pd(_mm_loadu_ps(terms)));
#else
  for (int i = 0; i < 4; i += 2) store(sums + i, load(sums + i) + load_as_double(terms + i));
#endif
}

// The lanes of some vectors. Loading them again is cheaper than the shuffles that the compiler
// would take them out with.
template <class T, class Vectors>
JAXOPS_INLINE const T* in_memory(const Vectors& vectors) {
  const T* lanes = reinterpret_cast<const T*>(&vectors);
  asm("" : "+r"(lanes) : "m"(vectors));
  return lanes;
}

}  // namespace jaxops::cpu
