// Quicksort's step: it moves a vector of keys to the two sides of a pivot.
#pragma once

#include <algorithm>
#include <array>
#include <bit>

#include "cpu/vector.h"

namespace jaxops::cpu {

// For each mask of kCount lanes, the order that puts those with a set bit last. Each lane is
// kParts consecutive entries, for instructions that move smaller pieces.
template <int kCount, int kParts>
inline constexpr auto kSetLanesLast = [] {
  std::array<std::array<uint8_t, kCount * kParts>, 1 << kCount> orders{};
  for (int mask = 0; mask < 1 << kCount; ++mask) {
    int next = 0;
    for (int set = 0; set < 2; ++set) {
      for (int part = 0; part < kCount * kParts; ++part) {
        if ((mask >> part / kParts & 1) == set) orders[mask][next++] = part;
      }
    }
  }
  return orders;
}();

// What `split` takes. SSE2 has no shuffle whose order is a run-time value, so there it is one key.
#if defined(__AVX2__) || defined(__aarch64__)
template <class K>
using Splittable = Vec<K>;
#else
template <class K>
using Splittable = K;
#endif

// The lanes whose bits are clear, in order. What follows them means nothing, unless kSetLanesLast
// serves: then it is the others.
template <class K>
JAXOPS_INLINE Vec<K> without_lanes(Vec<K> keys, unsigned bits) {
#if defined(__AVX512F__)
  if constexpr (sizeof(K) == 4) {  // Compressing straight to memory is microcoded on Zen 4.
    return Vec<K>(_mm512_mask_compress_epi32(__m512i(keys), _knot_mask16(bits), __m512i(keys)));
  } else {
    const __m512i order = _mm512_cvtepu8_epi64(_mm_loadu_si64(&kSetLanesLast<8, 1>[bits]));
    return Vec<K>(_mm512_permutexvar_epi64(order, __m512i(keys)));
  }
#elif defined(__AVX2__)
  const auto& order = kSetLanesLast<kLanes<K>, sizeof(K) / 4>[bits];
  return Vec<K>(
      _mm256_permutevar8x32_epi32(__m256i(keys), _mm256_cvtepu8_epi32(_mm_loadu_si64(&order))));
#elif defined(__aarch64__)
  const auto& order = kSetLanesLast<kLanes<K>, sizeof(K)>[bits];
  return Vec<K>(vqtbl1q_u8(uint8x16_t(keys), vld1q_u8(order.data())));
#else
  Vec<K> ordered;
  for (int i = 0; i < kLanes<K>; ++i) ordered[i] = keys[kSetLanesLast<kLanes<K>, 1>[bits][i]];
  return ordered;
#endif
}

// Likewise, those whose bits are set.
template <class K>
JAXOPS_INLINE Vec<K> only_lanes(Vec<K> keys, unsigned bits) {
#if defined(__AVX512F__)
  if constexpr (sizeof(K) == 4)
    return Vec<K>(_mm512_mask_compress_epi32(__m512i(keys), bits, __m512i(keys)));
#endif
  return without_lanes<K>(keys, bits ^ ((1u << kLanes<K>)-1));
}

// A bit for each of the first `count` lanes. That may be more than there are, but not negative.
JAXOPS_INLINE uint32_t first_bits(int count) { return (1u << std::min(count, 16)) - 1; }

// Of the lanes that `among` has a bit for, those in which a is at most b.
template <class V>
JAXOPS_INLINE uint32_t bits_at_most(V a, V b, uint32_t among) {
#if defined(__AVX512F__)
  if constexpr (sizeof a[0] == 4) {
    return _mm512_mask_cmp_ps_mask(among, a, b, _CMP_LE_OQ);
  } else {
    return _mm512_mask_cmp_pd_mask(among, a, b, _CMP_LE_OQ);
  }
#else
  return bits_of(a <= b) & among;
#endif
}

// Puts a key at `low` if it is at most `pivot`, and otherwise before `high`. Returns 1 for that.
template <class K>
JAXOPS_INLINE int64_t split_one(K key, K pivot, K* low, K* high) {
  *low = high[-1] = key;
  return key > pivot;
}

// The same for several keys. It may spoil as many places at each end of the gap from `low` to
// `high`, which must be a multiple of their number. Returns how many exceed the pivot.
template <class K>
JAXOPS_INLINE int64_t split(Splittable<K> keys, K pivot, K* low, K* high) {
#if defined(__AVX512F__)
  const __m512i pivots = __m512i(Vec<K>{} + pivot);
  if constexpr (sizeof(K) == 4) {
    const __mmask16 mask = _mm512_cmpgt_epi32_mask(__m512i(keys), pivots);
    const int64_t above = std::popcount(unsigned(mask));
    store(low, without_lanes<K>(keys, mask));
    _mm512_mask_storeu_epi32(high - above, (1u << above) - 1,
                             _mm512_mask_compress_epi32(__m512i(keys), mask, __m512i(keys)));
    return above;
  }
  // GCC 12 may spill a comparison's 8 bits and load 32, unless they pass through a register.
  __mmask8 mask = _mm512_cmpgt_epi64_mask(__m512i(keys), pivots);
  asm("" : "+r"(mask));
  const unsigned bits = mask;
#elif defined(__AVX2__) || defined(__aarch64__)
  const unsigned bits = bits_of(keys > pivot);
#endif
#if defined(__AVX2__) || defined(__aarch64__)
  const Vec<K> ordered = without_lanes<K>(keys, bits);
  store(low, ordered), store(high - kLanes<K>, ordered);
  return std::popcount(bits);
#else
  return split_one(keys, pivot, low, high);
#endif
}

}  // namespace jaxops::cpu
