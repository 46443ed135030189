#include "cpu/convert.h"

#include <algorithm>
#include <cstring>

#include "cpu/vector.h"

namespace jaxops::cpu {
namespace {

// Applies a function from one vector to another, of as many lanes, to `count` elements.
template <class From, class To, class Convert>
void convert_run(const From* from, int64_t count, To* to, Convert convert) {
  constexpr int kStep = kLanes<float>;
  const auto step = [&](int64_t i, int64_t lanes) {
    Vec<From, kStep> source{};
    std::memcpy(&source, from + i, lanes * sizeof(From));
    const Vec<To, kStep> converted = convert(source);
    std::memcpy(to + i, &converted, lanes * sizeof(To));
  };
  if (count < kStep) return step(0, count);
  for (int64_t i = 0; i < count; i += kStep) step(std::min(i, count - kStep), kStep);
}

}  // namespace

template <class T>
void read(Buffer from, int64_t count, T* to) {
  if (from.dtype == kDTypeOf<T>) {
    std::copy_n(static_cast<const T*>(from.data), count, to);
  } else if (from.dtype == DType::kBool) {
    std::copy_n(static_cast<const uint8_t*>(from.data), count, to);
  } else if constexpr (std::is_same_v<T, float>) {
    const auto* halves = static_cast<const uint16_t*>(from.data);
    if (from.dtype == DType::kFloat16) {
      convert_run(halves, count, to, [](Halves h) { return from_float16(h); });
    } else {
      convert_run(halves, count, to, [](Halves h) { return from_bfloat16(h); });
    }
  }
}

template <class T>
void write(const T* from, int64_t count, Buffer to) {
  if (to.dtype == kDTypeOf<T>) {
    std::copy_n(from, count, static_cast<T*>(to.data));
  } else if constexpr (std::is_same_v<T, float>) {
    auto* halves = static_cast<uint16_t*>(to.data);
    if (to.dtype == DType::kFloat16) {
      convert_run(from, count, halves, [](Vec<float> v) { return to_float16(v); });
    } else {
      convert_run(from, count, halves, [](Vec<float> v) { return to_bfloat16(v); });
    }
  }
}

template void read(Buffer, int64_t, float*);
template void read(Buffer, int64_t, double*);
template void write(const float*, int64_t, Buffer);
template void write(const double*, int64_t, Buffer);

}  // namespace jaxops::cpu
