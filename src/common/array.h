// Views of the dense, row-major arrays that kernels read and write.
#pragma once

#include <cstdint>

#include "common/portable.h"

#ifndef JAXOPS_KERNELS_ONLY
#include <span>
#endif

namespace jaxops {

// The low two bits are the logarithm of the size, and the rest tell the kind.
enum class DType : uint8_t {
  kBool = 0,
  kBFloat16 = 1,
  kFloat16 = 4 + 1,
  kFloat32,
  kFloat64,
  kInt8 = 8,
  kInt16,
  kInt32,
  kInt64,
  kUInt8 = 12,
  kUInt16,
  kUInt32,
  kUInt64,
};

JAXOPS_INLINE constexpr int size_of(DType dtype) { return 1 << (int(dtype) & 3); }
JAXOPS_INLINE constexpr bool is_integer(DType dtype) { return dtype >= DType::kInt8; }
JAXOPS_INLINE constexpr bool is_floating(DType dtype) {
  return dtype != DType::kBool && !is_integer(dtype);
}

template <class T>
inline constexpr DType kDTypeOf = sizeof(T) == 8 ? DType::kFloat64 : DType::kFloat32;

// Elements whose type is known only at run time. Loops convert them to their compute type as they
// load, so a kernel is compiled for float32 and float64 alone, however its operands mix.
struct Buffer {
  void* data = nullptr;
  DType dtype = DType::kFloat32;

  JAXOPS_INLINE Buffer operator+(int64_t elements) const {
    return {static_cast<char*>(data) + elements * size_of(dtype), dtype};
  }
};

#ifndef JAXOPS_KERNELS_ONLY
using Shape = std::span<const int64_t>;

// The shape belongs to the caller and may not outlive the call; the elements do.
struct Array {
  Buffer buffer;
  Shape shape;
};

inline int64_t element_count(Shape shape) {
  int64_t count = 1;
  for (int64_t size : shape) count *= size;
  return count;
}
#endif

}  // namespace jaxops
