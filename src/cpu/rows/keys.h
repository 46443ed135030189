// Every dtype and every order as ascending integers, so that one sort serves them all.
#pragma once

#include <type_traits>

#include "cpu/rows/moves.h"

namespace jaxops::cpu {

struct Order {
  enum Nans {
    kBySign,    // IEEE 754's total order: -NaN < -inf and inf < NaN
    kGreatest,  // whatever their signs
    kLeast,
  };
  Nans nans;
  bool descending;
  // Whether -0 and 0 have one key, and all NaNs another. Otherwise keys can be decoded.
  bool ties;
};

// An element's bits fill the top of its key, an int32 or int64, and the rest are zero. Negative
// floats have their magnitudes inverted, which gives the total order. Subtracting the number of
// negative NaNs then wraps those around to the top. No float is compared, so none is flushed.
template <class K>
class Keys {
 public:
  Keys(DType dtype, Order order);

  // Returns the least key.
  K encode(Buffer from, int64_t count, K* to) const;
  void decode(const K* from, int64_t count, Buffer to) const;

  K at(Buffer element) const {
    return visit_size(element.dtype,
                      [&]<class U>(U) { return key(*static_cast<U*>(element.data)); });
  }

  // Whether any of these keys is -0's or a NaN's, in an order with Order::kGreatest.
  bool any_unusual(const K* keys, int64_t count) const;

 private:
  using Bits = std::make_unsigned_t<K>;
  template <class U>
  static constexpr int kUnused = sizeof(U) < sizeof(K) ? 8 * (sizeof(K) - sizeof(U)) : 0;

  JAXOPS_INLINE K fold(K bits) const { return bits ^ (bits >> (8 * sizeof(K) - 1) & magnitude_); }

  template <class U>
  JAXOPS_INLINE K key(U element) const {
    K key = Bits(fold(Bits(element) << kUnused<U>) ^ mirror_) - rotation_;
    key = key == merged_ ? zero_ : key;
    return (key < ceiling_ ? key : ceiling_) ^ flip_;
  }

  // In the order of use. A step that a dtype or an order does not need changes nothing.
  K magnitude_ = 0;          // The bits that a negative element inverts.
  K mirror_ = 0;             // Reverses the order before NaNs go to the top.
  Bits rotation_ = 0;        // The number of negative NaNs, or half the range of unsigned integers.
  K merged_ = 0, zero_ = 0;  // The first of these keys becomes the second.
  K ceiling_;                // All keys from here up tie.
  K flip_ = 0;               // Reverses the order at the end.

  K minus_zero_ = 0, infinity_ = 0;  // Their keys, before the flip.
};

// The bits of infinity, at the top of 64.
constexpr uint64_t infinity_bits(DType dtype) {
  const int exponent = dtype == DType::kFloat16 ? 5 : dtype == DType::kFloat64 ? 11 : 8;
  return ((uint64_t(1) << exponent) - 1) << (63 - exponent);
}

}  // namespace jaxops::cpu
