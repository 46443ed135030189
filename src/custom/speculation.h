// Runs scalar code on a vector of elements.
//
// No compiler vectorises a loop whose length depends on the data. So here a comparison answers for
// one lane, the leader, and drops the lanes that disagree. Those that are left at the end have done
// just what they would have done alone, and the others are run again. A vector thus takes a pass
// for each path among its elements, which is never more passes than one element at a time takes.
#pragma once

#include "custom/real.h"

namespace jaxops::custom {

// Not from cpu/vector.h, whose <immintrin.h> takes longer to read than a kernel takes to compile.
#if defined(__AVX512F__)
inline constexpr int kVectorBytes = 64;
#elif defined(__AVX2__)
inline constexpr int kVectorBytes = 32;
#else
inline constexpr int kVectorBytes = 16;
#endif

template <class S>
struct VectorType {
  typedef S Type __attribute__((vector_size(kVectorBytes)));
};
template <class S>
using Vector = typename VectorType<S>::Type;

namespace internal {

// Bit i stands for lane i.
struct Speculation {
  uint32_t leader, followers;
};
inline thread_local Speculation speculation;

template <class Mask>
JAXOPS_INLINE uint32_t bits_of(Mask mask) {
  [[maybe_unused]] constexpr bool kWide = sizeof mask[0] == 8;
#if defined(__AVX512F__)
  return kWide ? __builtin_ia32_cvtq2mask512(Vector<long long>(mask))
               : __builtin_ia32_cvtd2mask512(Vector<int>(mask));
#elif defined(__AVX2__)
  return kWide ? __builtin_ia32_movmskpd256(Vector<double>(mask))
               : __builtin_ia32_movmskps256(Vector<float>(mask));
#elif defined(__x86_64__)
  return kWide ? __builtin_ia32_movmskpd(Vector<double>(mask))
               : __builtin_ia32_movmskps(Vector<float>(mask));
#else
  uint32_t bits = 0;
  for (int l = 0; l < Element<Mask>::kLanes; ++l) bits |= mask[l] & 1 << l;
  return bits;
#endif
}

template <class V>
struct Control<V, true> {
  template <class Mask>
  static JAXOPS_INLINE bool decide(Mask condition) {
    const uint32_t bits = bits_of(condition);
    if (bits & speculation.leader) return speculation.followers &= bits, true;
    return speculation.followers &= ~bits, false;
  }

  // To an integer. The lanes that follow are those that truncate to the leader's.
  template <class U>
  static JAXOPS_INLINE U convert(V value) {
    const U chosen = U(value[__builtin_ctz(speculation.leader)]);
    const V rest = value - typename Element<V>::Type(chosen);
    speculation.followers &=
        bits_of(chosen > 0 ? rest >= 0 : rest > -1) & bits_of(chosen < U{} ? rest <= 0 : rest < 1);
    return chosen;
  }
};

}  // namespace internal
}  // namespace jaxops::custom
