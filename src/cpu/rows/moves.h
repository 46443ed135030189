// Copies of elements, for which only their size matters.
#pragma once

#include <memory>

#include "cpu/job.h"

namespace jaxops::cpu {

// Calls visitor(U{}) with the unsigned type that is as large as a dtype.
template <class Visitor>
JAXOPS_INLINE auto visit_size(DType dtype, Visitor visitor) {
  if (size_of(dtype) == 4) return visitor(uint32_t{});
  if (size_of(dtype) == 8) return visitor(uint64_t{});
  return size_of(dtype) == 2 ? visitor(uint16_t{}) : visitor(uint8_t{});
}

// to[i * to_step] = from[i * from_step]
void copy_strided(Buffer from, int64_t from_step, int64_t count, void* to, int64_t to_step);

// Elements that are `step` apart, side by side: in place if they are, and otherwise in `staging`.
JAXOPS_INLINE Buffer gathered(Buffer from, int64_t step, int64_t count, void* staging) {
  if (step == 1) return from;
  copy_strided(from, step, count, staging, 1);
  return {staging, from.dtype};
}

// Has produce(Buffer) make elements side by side, which end up `step` apart.
template <class Produce>
JAXOPS_INLINE void scattered(Buffer to, int64_t step, int64_t count, void* staging,
                             Produce produce) {
  const Buffer place{step == 1 ? to.data : staging, to.dtype};
  produce(place);
  if (step != 1) copy_strided(place, 1, count, to.data, step);
}

// to[i] = from[positions[i]]
template <class K>
void take(Buffer from, const K* positions, int64_t count, Buffer to);

// Writes integers to a buffer of any integer dtype, modulo its range.
template <class K>
void write_integers(const K* from, int64_t count, Buffer to);

// Turns (count, height, width) into (count, width, height). The stage keeps `owner` alive.
Stage transposition(Buffer from, int64_t count, int64_t height, int64_t width, void* to,
                    std::shared_ptr<void> owner);

}  // namespace jaxops::cpu
