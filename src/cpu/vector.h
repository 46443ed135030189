// Operations on the vectors of vector_types.h. All intrinsics are here, but for those of quads.h,
// rows/split.h and pairs/sieve/.
#pragma once

#include <cstring>
#include <type_traits>
#include <utility>

#include "common/lanes.h"
#include "cpu/vector_types.h"

#if defined(__x86_64__)
// GCC 12 warns about the undefined values that its own AVX-512 header makes on purpose.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#if defined(__AVX512F__)
#define JAXOPS_X86(name) _mm512_##name
#elif defined(__AVX2__)
#define JAXOPS_X86(name) _mm256_##name
#elif defined(__x86_64__)
#define JAXOPS_X86(name) _mm_##name
#endif

namespace jaxops {

template <class T>
struct VectorLanes {
  using Scalar = T;
  using Bits = Vec<typename Format<T>::Bits>;
  using V = Vec<T>;

  static JAXOPS_INLINE V abs(V a) {
    return V(Bits(a) & ~bit_cast<typename Format<T>::Bits>(T(-0.0)));
  }
  static JAXOPS_INLINE V max_magnitude(V a, V b) {
    using Signed = Vec<std::make_signed_t<typename Format<T>::Bits>>;
    const Signed i = Signed(a), j = Signed(b);
    return V(i > j ? i : j);
  }

#ifdef JAXOPS_X86
#define JAXOPS_BY_TYPE(name, ...)              \
  if constexpr (sizeof(T) == 4) {              \
    return JAXOPS_X86(name##_ps)(__VA_ARGS__); \
  } else {                                     \
    return JAXOPS_X86(name##_pd)(__VA_ARGS__); \
  }
  static JAXOPS_INLINE V sqrt(V a) { JAXOPS_BY_TYPE(sqrt, a) }
  static JAXOPS_INLINE V min(V a, V b) { JAXOPS_BY_TYPE(min, a, b) }
  static JAXOPS_INLINE V max(V a, V b) { JAXOPS_BY_TYPE(max, a, b) }
#ifdef __AVX512F__
  // a - floor(a), which is 0 for an infinity; and a 2^floor(b).
  static JAXOPS_INLINE V fraction(V a) {
    JAXOPS_BY_TYPE(reduce, a, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC)
  }
  static JAXOPS_INLINE V times_whole_power(V a, V b) { JAXOPS_BY_TYPE(scalef, a, b) }
#elif defined(__AVX2__)
  static JAXOPS_INLINE V floor(V a) { JAXOPS_BY_TYPE(round, a, _MM_FROUND_FLOOR) }
#endif
#ifdef __FMA__
  static JAXOPS_INLINE V fma(V a, V b, V c) { JAXOPS_BY_TYPE(fmadd, a, b, c) }
#else
  static JAXOPS_INLINE V fma(V a, V b, V c) { return a * b + c; }
#endif
#else
#define JAXOPS_BY_TYPE(name, ...)   \
  if constexpr (sizeof(T) == 4) {   \
    return name##_f32(__VA_ARGS__); \
  } else {                          \
    return name##_f64(__VA_ARGS__); \
  }
  static JAXOPS_INLINE V sqrt(V a) { JAXOPS_BY_TYPE(vsqrtq, a) }
  static JAXOPS_INLINE V min(V a, V b) { return a < b ? a : b; }
  static JAXOPS_INLINE V max(V a, V b) { return a > b ? a : b; }
  static JAXOPS_INLINE V fma(V a, V b, V c) { JAXOPS_BY_TYPE(vfmaq, c, a, b) }
#endif
#undef JAXOPS_BY_TYPE
};

template <>
struct Lanes<Vec<float>> : VectorLanes<float> {};
template <>
struct Lanes<Vec<double>> : VectorLanes<double> {};

namespace cpu {

template <class T>
JAXOPS_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}
template <class T>
JAXOPS_INLINE void store(T* to, Vec<T> v) {
  std::memcpy(to, &v, sizeof v);
}

#if defined(__AVX2__) && !defined(__AVX512F__)
template <class T>
JAXOPS_INLINE __m256i first_lanes(int64_t count) {
  return __m256i(Vec<int32_t>{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count * (sizeof(T) / 4)));
}
#endif

// These two touch no more than `count` elements. The other lanes load as zero.
template <class T>
JAXOPS_INLINE Vec<T> load(const T* from, int64_t count) {
  if (count >= kLanes<T>) return load(from);
#if defined(__AVX512F__)
  return Vec<T>(_mm512_maskz_loadu_ps((1u << count * (sizeof(T) / 4)) - 1, from));
#elif defined(__AVX2__)
  return Vec<T>(_mm256_maskload_ps(reinterpret_cast<const float*>(from), first_lanes<T>(count)));
#else
  Vec<T> v{};
  for (int i = 0; i < kLanes<T> - 1; ++i) v[i] = i < count ? from[i] : 0;
  return v;
#endif
}
template <class T>
JAXOPS_INLINE void store(T* to, Vec<T> v, int64_t count) {
  if (count >= kLanes<T>) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << count * (sizeof(T) / 4)) - 1, __m512(v));
#else  // AVX2's masked store takes dozens of cycles on Zen 3.
  for (int i = 0; i < kLanes<T> - 1; ++i) {
    if (i < count) to[i] = v[i];
  }
#endif
}

// Copies of a pointer to values that are about to be broadcast, one for each use.
//
// AVX-512 broadcasts a memory operand for free, whereas on Zen 4 a broadcast into a register takes
// an arithmetic unit. Hiding that the copies are equal stops the compiler from sharing one.
template <int kUses, class T>
JAXOPS_INLINE Pack<const T*, kUses> broadcast_sources(const T* from) {
  Pack<const T*, kUses> copies;
  JAXOPS_UNROLL
  for (int i = 0; i < kUses; ++i) {
    copies[i] = from;
    if (kVectorBytes == 64) asm volatile("" : "+r"(copies[i]));
  }
  return copies;
}

// Keeps the compiler from loading a vector again for each of its uses.
template <class V>
JAXOPS_INLINE V in_register(V value) {
#ifdef __x86_64__
  asm("" : "+v"(value));
#endif
  return value;
}

// Unlike `splat`, this keeps the bits of a signalling NaN under any compiler's rules.
template <class T>
JAXOPS_INLINE Vec<T> broadcast(const T* from) {
  return [value = *from]<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Vec<T>{(void(kLane), value)...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// 0, 1, 2 and so on.
template <class T>
JAXOPS_INLINE Vec<T> lane_numbers() {
  return []<int... kLane>(std::integer_sequence<int, kLane...>) {
    return Vec<T>{kLane...};
  }(std::make_integer_sequence<int, kLanes<T>>{});
}

// Whether a comparison holds in any lane.
template <class Mask>
JAXOPS_INLINE bool any(Mask mask) {
  return bits_of(mask);
}

// The opposite of `bits_of`, for the lanes of T.
template <class T>
JAXOPS_INLINE auto mask_of(uint32_t bits) {
  using Whole = typename Format<T>::Signed;
  return ((Vec<Whole>{} + 1) << lane_numbers<Whole>() & Whole(bits)) != 0;
}

// Calls visit(lane) for each lane in which it holds, in order.
template <class Mask, class Visit>
JAXOPS_INLINE void for_each_lane(Mask mask, Visit visit) {
  for (uint32_t bits = bits_of(mask); bits; bits &= bits - 1) visit(__builtin_ctz(bits));
}

JAXOPS_INLINE Vec<double> load_as_double(const double* from) { return load(from); }
JAXOPS_INLINE Vec<double> load_as_double(const float* from) {
#if defined(__AVX512F__)
  return _mm512_cvtps_pd(_mm256_loadu_ps(from));
#elif defined(__AVX2__)
  return _mm256_cvtps_pd(_mm_loadu_ps(from));
#else
  return Vec<double>{from[0], from[1]};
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

// As many 16-bit patterns as there are float32 lanes.
using Halves = Vec<uint16_t, kLanes<float>>;

#if defined(__AVX2__)
JAXOPS_INLINE Vec<float> from_float16(Halves h) {
  return JAXOPS_X86(cvtph_ps)(Vec<long long, sizeof h / 8>(h));
}
JAXOPS_INLINE Halves to_float16(Vec<float> v) {
  return Halves(JAXOPS_X86(cvtps_ph)(v, _MM_FROUND_TO_NEAREST_INT));
}
#elif defined(__aarch64__)
JAXOPS_INLINE Vec<float> from_float16(Halves h) { return vcvt_f32_f16(float16x4_t(h)); }
JAXOPS_INLINE Halves to_float16(Vec<float> v) { return Halves(vcvt_f16_f32(v)); }
#else
// The exponent's bias changes by 112. A subnormal half is the mantissa of a float near 1/2, whose
// last bit has the same value, 2^-24; float addition then does the shifting and rounding.
JAXOPS_INLINE Vec<float> from_float16(Halves h) {
  using V = Vec<float>;
  const auto bits = __builtin_convertvector(h, BitsOf<V>), size = bits & 0x7fff;
  const V normal = V((size << 13) + (112 << 23)), special = V(size << 13 | 0x7f800000);
  const V subnormal = V(size | to_bits(0.5f)) - 0.5f;
  return times_sign(size < 0x400 ? subnormal : size < 0x7c00 ? normal : special, V(bits << 16));
}
JAXOPS_INLINE Halves to_float16(Vec<float> v) {
  const auto size = min(splat<Vec<float>>(0x1p16f), abs(v));
  const auto bits = to_bits(size);
  const auto normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const auto subnormal = to_bits(size + 0.5f) - to_bits(0.5f);
  const auto half = v != v ? 0x7e00 : size < 0x1p-14f ? subnormal : normal;
  return __builtin_convertvector(half | (to_bits(v) >> 16 & 0x8000), Halves);
}
#endif

JAXOPS_INLINE Vec<float> from_bfloat16(Halves h) {
#if defined(__AVX2__)  // GCC 12 would convert each half of the vector by itself.
  return Vec<float>(Vec<uint32_t>(JAXOPS_X86(cvtepu16_epi32)(Vec<long long, sizeof h / 8>(h)))
                    << 16);
#else
  return Vec<float>(__builtin_convertvector(h, Vec<uint32_t>) << 16);
#endif
}
JAXOPS_INLINE Halves to_bfloat16(Vec<float> v) {
  const auto bits = to_bits(v);
  const auto rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v != v ? 0x7fc0 : rounded, Halves);
}

#undef JAXOPS_X86

// Lane i is lane kSource(i) of `a` followed by `b`.
template <auto kSource, class V>
JAXOPS_INLINE V shuffle(V a, V b) {
  return [&]<int... kLane>(std::integer_sequence<int, kLane...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, kSource(kLane)...);
#else
    return __builtin_shuffle(a, b, BitsOf<V>{kSource(kLane)...});
#endif
  }(std::make_integer_sequence<int, kLanes<ScalarOf<V>>>{});
}
template <auto kSource, Integers V>
JAXOPS_INLINE V shuffle(V a, V b) {
  using Floats = Vec<std::conditional_t<sizeof a[0] == 4, float, double>>;
  return V(shuffle<kSource>(Floats(a), Floats(b)));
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
  return shuffle<kSource>(clear, set);
#endif
}

// Transposes a square, by swapping the off-diagonal halves of ever smaller squares.
template <class T, int kStep = kLanes<T> / 2>
JAXOPS_INLINE void transpose(Pack<Vec<T>, kLanes<T>>& rows) {
  constexpr auto kUpper = [](int i) -> unsigned { return i & kStep ? kLanes<T> + i - kStep : i; };
  constexpr auto kLower = [](int i) -> unsigned { return i & kStep ? kLanes<T> + i : i + kStep; };
  JAXOPS_UNROLL
  for (int r = 0; r < kLanes<T>; ++r) {
    if (r & kStep) continue;
    const Vec<T> a = rows[r], b = rows[r + kStep];
    rows[r] = shuffle<kUpper>(a, b), rows[r + kStep] = shuffle<kLower>(a, b);
  }
  if constexpr (kStep > 1) transpose<T, kStep / 2>(rows);
}

// Joins the lanes of a few vectors pairwise, by merge(Pack& into, Pack other).
template <class T, int kStep = kLanes<T> / 2, int kWidth, class Merge>
JAXOPS_INLINE Pack<T, kWidth> merge_lanes(Pack<Vec<T>, kWidth> state, Merge merge) {
  if constexpr (kStep == 0) {
    Pack<T, kWidth> first;
    for (int w = 0; w < kWidth; ++w) first[w] = state[w][0];
    return first;
  } else {
    constexpr auto kPartner = [](int i) -> unsigned { return i ^ kStep; };
    Pack<Vec<T>, kWidth> other;
    for (int w = 0; w < kWidth; ++w) other[w] = shuffle<kPartner>(state[w], state[w]);
    merge(state, other);
    return merge_lanes<T, kStep / 2>(state, merge);
  }
}

template <class T>
JAXOPS_INLINE T sum_of_lanes(Vec<T> terms) {
  return merge_lanes<T>(Pack<Vec<T>, 1>{terms}, [](auto& a, auto b) { a[0] += b[0]; })[0];
}

// The least lane of the first, and the greatest of the second.
template <class T>
JAXOPS_INLINE Pack<T, 2> range_of_lanes(Pack<Vec<T>, 2> ends) {
  return merge_lanes<T>(ends, [](auto& a, auto b) { a = {min(a[0], b[0]), max(a[1], b[1])}; });
}

}  // namespace cpu
}  // namespace jaxops
