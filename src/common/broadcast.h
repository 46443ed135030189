// Broadcast plans: one walk over several arrays, in as few dimensions as will do.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "common/array.h"

namespace jaxops {

struct Axis {
  int64_t size;
  std::vector<int64_t> strides;  // In elements, one per array; 0 where the array repeats.
};

// Axes from the outermost in. Contiguous arrays of any rank make one axis; a row or a column
// against a matrix makes two, with strides (0, 1) or (1, 0).
using Axes = std::vector<Axis>;

// The axes over which shapes of equal rank broadcast, where an element of shapes[a] is a block of
// units[a] values. Throws std::invalid_argument if they do not broadcast.
Axes broadcast(std::span<const Shape> shapes, std::span<const int64_t> units);

// Drops axes of size one, and merges neighbours along which every array runs on without a jump.
Axes collapse(const Axes& axes);

// Whether a step along `outer` continues every array where `inner` ends.
bool continues(const Axis& outer, const Axis& inner);

// The axes along which an array moves, and those along which it repeats. A result sums over the
// latter.
struct Partition {
  Axes kept, summed;
};
Partition partition(const Axes& axes, size_t result);

inline int64_t volume(const Axes& axes) {
  int64_t count = 1;
  for (const Axis& axis : axes) count *= axis.size;
  return count;
}

// Adds to each array's offset that of position `index`, counted in row-major order.
inline void advance(const Axes& axes, int64_t index, std::span<int64_t> offsets) {
  for (size_t i = axes.size(); i-- > 0;) {
    int64_t step = index;
    if (i > 0) step %= axes[i].size, index /= axes[i].size;
    for (size_t a = 0; a < offsets.size(); ++a) offsets[a] += step * axes[i].strides[a];
  }
}

}  // namespace jaxops
