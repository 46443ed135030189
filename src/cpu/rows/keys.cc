// These loops are left to the compiler's vectoriser, which also widens and narrows well.
#include "cpu/rows/keys.h"

#include <limits>

namespace jaxops::cpu {

template <class K>
Keys<K>::Keys(DType dtype, Order order) : ceiling_(std::numeric_limits<K>::max()) {
  const Bits unit = Bits(1) << 8 * (sizeof(K) - size_of(dtype)), all = -unit;
  const Bits sign = Bits(1) << (8 * sizeof(K) - 1);
  const bool mirrored = order.nans == Order::kLeast;
  mirror_ = mirrored ? all : 0;
  flip_ = mirrored != order.descending ? all : 0;
  if (!is_floating(dtype)) {
    if (dtype == DType::kBool || dtype >= DType::kUInt8) rotation_ = sign;
    return;
  }
  const Bits infinity = infinity_bits(dtype) >> (64 - 8 * sizeof(K));
  magnitude_ = all - sign;
  if (order.nans != Order::kBySign) rotation_ = magnitude_ - infinity;
  merged_ = zero_ = -rotation_;
  minus_zero_ = zero_ - unit, infinity_ = infinity - rotation_;
  if (order.ties) merged_ = minus_zero_, ceiling_ = infinity_ + unit;
}

template <class K>
K Keys<K>::encode(Buffer from, int64_t count, K* to) const {
  return visit_size(from.dtype, [=, this]<class U>(U) {
    K least = std::numeric_limits<K>::max();
    if constexpr (sizeof(U) <= sizeof(K)) {
      const U* elements = static_cast<const U*>(from.data);
      const Keys local = *this;  // Unlike the members, no store can change this.
      for (int64_t i = 0; i < count; ++i) {
        const K key = to[i] = local.key(elements[i]);
        least = key < least ? key : least;
      }
    }
    return least;
  });
}

template <class K>
void Keys<K>::decode(const K* from, int64_t count, Buffer to) const {
  visit_size(to.dtype, [=, this]<class U>(U) {
    if constexpr (sizeof(U) <= sizeof(K)) {
      const Keys local = *this;
      U* element = static_cast<U*>(to.data);
      for (const K *key = from, *end = from + count; key < end; ++key) {
        const K folded = (Bits(*key ^ local.flip_) + local.rotation_) ^ local.mirror_;
        *element++ = local.fold(folded) >> kUnused<U>;
      }
    }
  });
}

template <class K>
bool Keys<K>::any_unusual(const K* keys, int64_t count) const {
  K found = 0;
  for (int64_t i = 0; i < count; ++i) {
    const K key = keys[i] ^ flip_;
    found |= -K((key == minus_zero_) | (key > infinity_));
  }
  return found;
}

template class Keys<int32_t>;
template class Keys<int64_t>;

}  // namespace jaxops::cpu
