#include "common/broadcast.h"

#include "common/check.h"

namespace jaxops {

Axes broadcast(std::span<const Shape> shapes, std::span<const int64_t> units) {
  const size_t rank = shapes[0].size();
  Axes axes(rank, {1, std::vector<int64_t>(shapes.size())});
  for (size_t a = 0; a < shapes.size(); ++a) {
    check(shapes[a].size() == rank, "arrays must have equal ranks, but have leading shapes ",
          shapes[0], " and ", shapes[a]);
    int64_t stride = units[a];
    for (size_t i = rank; i-- > 0;) {
      const int64_t size = shapes[a][i];
      if (size == 1) continue;
      check(axes[i].size == 1 || axes[i].size == size, "dimension ", i, " of shape ", shapes[a],
            " does not broadcast with size ", axes[i].size);
      axes[i].size = size;
      axes[i].strides[a] = stride;
      stride *= size;
    }
  }
  return axes;
}

bool continues(const Axis& outer, const Axis& inner) {
  for (size_t a = 0; a < outer.strides.size(); ++a) {
    if (outer.strides[a] != inner.strides[a] * inner.size) return false;
  }
  return true;
}

Axes collapse(const Axes& axes) {
  Axes collapsed;
  for (const Axis& axis : axes) {
    if (axis.size == 1) continue;
    // An empty axis stands alone: merging it would take a result's axis with it.
    if (!collapsed.empty() && axis.size > 0 && continues(collapsed.back(), axis)) {
      collapsed.back() = {collapsed.back().size * axis.size, axis.strides};
    } else {
      collapsed.push_back(axis);
    }
  }
  return collapsed;
}

Partition partition(const Axes& axes, size_t result) {
  Partition parts;
  for (const Axis& axis : axes) (axis.strides[result] ? parts.kept : parts.summed).push_back(axis);
  return parts;
}

}  // namespace jaxops
