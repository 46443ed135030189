// Puts rows into the order of a k-d tree. Each node splits along the longest side of its box.
//
// The rows are kept as columns of integer keys, so that a whole vector of them moves at a time.
// Splitting is stable: among equal coordinates the lower indices go first, on any instruction set.
// With segments, the rows are first sorted by those. A node then moves only the rows of the segment
// that it splits in.
#pragma once

#include <memory>
#include <vector>

#include "cpu/job.h"
#include "cpu/pairs/block.h"

namespace jaxops::cpu {

template <class T>
class TreeBuilder : public std::enable_shared_from_this<TreeBuilder<T>> {
  using Key = typename Format<T>::Signed;

 public:
  // Without a tree to fill in, it goes down only as far as nodes of one vector of rows.
  TreeBuilder(Axes sets, Operand rows, Operand present, Operand segments, int m, int d,
              TreeArrays tree = {});

  Job stages();

  // Once those have run: the index of the row at each place. `batch` is any that has those rows.
  const Key* order(const Batch& batch) const;

 private:
  class Set;

  const Axes sets_;
  const Operand rows_, present_, segments_;
  const int m_, d_;
  const TreeArrays tree_;
  const int64_t stride_;  // From one column to the next.
  // Of each set: a column for each coordinate, one of indices, and two of room.
  const std::shared_ptr<Key[]> columns_;
  std::vector<int> regular_;  // Of each set: the rows that are neither masked nor hold NaN.
};

}  // namespace jaxops::cpu
