// What sorts and scans need of vectors beyond cpu/vector.h. All their intrinsics are here.
#pragma once

#include <array>
#include <bit>

#include "cpu/vector.h"

namespace jaxops::cpu {

// `shuffle`, for integers too.
template <auto kSource, class V>
JAXOPS_INLINE V permute(V a, V b) {
  using Floats = Vec<std::conditional_t<sizeof a[0] == 4, float, double>>;
  return V(shuffle<kSource>(Floats(a), Floats(b)));
}

template <class V>
JAXOPS_INLINE V lesser(V a, V b) {
  return a < b ? a : b;
}
template <class V>
JAXOPS_INLINE V greater(V a, V b) {
  return a < b ? b : a;
}

// Lane i is that of `set` where i has the bit kBit, and otherwise that of `clear`.
template <int kBit, class K>
JAXOPS_INLINE Vec<K> blend(Vec<K> clear, Vec<K> set) {
#ifdef __AVX512F__  // A mask, which the instruction that makes `set` can apply for free.
  constexpr unsigned kMask = 0xffff / ((1 << kBit) + 1) << kBit;
  if constexpr (sizeof(K) == 4) {
    return Vec<K>(_mm512_mask_mov_epi32(__m512i(clear), __mmask16(kMask), __m512i(set)));
  } else {
    return Vec<K>(_mm512_mask_mov_epi64(__m512i(clear), __mmask8(kMask), __m512i(set)));
  }
#else
  constexpr auto kSource = [](int i) -> unsigned { return i & kBit ? kLanes<K> + i : i; };
  return permute<kSource>(clear, set);
#endif
}

// Sums of float32 are kept in float64. Other types are their own.
template <class T>
using Wide = std::conditional_t<std::is_same_v<T, float>, double, T>;

// As `load` and `store` with a count, for one vector of Wide<T>.
template <class T>
JAXOPS_INLINE Vec<Wide<T>> load_wide(const T* from, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    if (count >= kLanes<double>) return load_as_double(from);
    float padded[kLanes<float>];
    store(padded, load(from, count));
    return load_as_double(padded);
  } else {
    return load(from, count);
  }
}
template <class T>
JAXOPS_INLINE void store_wide(T* to, Vec<Wide<T>> v, int64_t count) {
  if constexpr (std::is_same_v<T, float>) {
    const auto narrow = __builtin_convertvector(v, Vec<float, kLanes<double>>);
    if (count >= kLanes<double>) return void(std::memcpy(to, &narrow, sizeof narrow));
    Vec<float> padded{};
    std::memcpy(&padded, &narrow, sizeof narrow);
    store(to, padded, count);
  } else {
    store(to, v, count);
  }
}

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
#if defined(__AVX2__) || defined(__aarch64__)
  const Vec<K> pivots = Vec<K>{} + pivot;
  const auto both_ends = [&](auto ordered, unsigned mask) {
    store(low, Vec<K>(ordered)), store(high - kLanes<K>, Vec<K>(ordered));
    return std::popcount(mask);
  };
#endif
#if defined(__AVX512F__)
  if constexpr (sizeof(K) == 4) {  // Compressing straight to memory is microcoded on Zen 4.
    const __mmask16 mask = _mm512_cmpgt_epi32_mask(__m512i(keys), __m512i(pivots));
    const int64_t above = std::popcount(unsigned(mask));
    _mm512_storeu_si512(
        low, _mm512_mask_compress_epi32(__m512i(keys), _knot_mask16(mask), __m512i(keys)));
    _mm512_mask_storeu_epi32(high - above, (1u << above) - 1,
                             _mm512_mask_compress_epi32(__m512i(keys), mask, __m512i(keys)));
    return above;
  } else {
    const unsigned mask = _mm512_cmpgt_epi64_mask(__m512i(keys), __m512i(pivots));
    const __m512i order = _mm512_cvtepu8_epi64(_mm_loadu_si64(&kSetLanesLast<8, 1>[mask]));
    return both_ends(_mm512_permutexvar_epi64(order, __m512i(keys)), mask);
  }
#elif defined(__AVX2__)
  const unsigned mask = sizeof(K) == 4 ? _mm256_movemask_ps(__m256(keys > pivots))
                                       : _mm256_movemask_pd(__m256d(keys > pivots));
  const auto& order = kSetLanesLast<kLanes<K>, sizeof(K) / 4>[mask];
  return both_ends(
      _mm256_permutevar8x32_epi32(__m256i(keys), _mm256_cvtepu8_epi32(_mm_loadu_si64(&order))),
      mask);
#elif defined(__aarch64__)
  const Vec<K> bits = (keys > pivots) & (Vec<K>{} + 1) << lane_numbers<K>();
  const unsigned mask = vaddvq_u32(uint32x4_t(bits));
  const auto& order = kSetLanesLast<kLanes<K>, sizeof(K)>[mask];
  return both_ends(vqtbl1q_u8(uint8x16_t(keys), vld1q_u8(order.data())), mask);
#else
  return split_one(keys, pivot, low, high);
#endif
}

}  // namespace jaxops::cpu
