// Reads the arrays of a call on pairs of rows, and checks their shapes against each other.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "problems/problem.h"
#include "targets/call.h"

namespace jaxops {

// An array's `core` has a letter for each of its last one to three dimensions, ahead of which come
// the batch's. The first array with a letter settles its size. A digit is that size, and a capital
// is its letter's size or 1, which broadcasts.
class Reader {
 public:
  enum Type { kAny, kFloating, kCompute, kWord, kBoolean, kIndex, kInt32 };

  // With `may_be_weighted`, the call may have one more operand than that.
  Reader(const Call& call, size_t operands, size_t results, bool may_be_weighted);

  Operand operand(size_t index, std::string_view core, Type type);
  Operand result(size_t index, std::string_view core, Type type);
  // A result that may lack any of the batch dimensions, whatever the others do.
  Operand total(size_t index, std::string_view core, Type type);
  // The first result's dtype settles this, unless it is set.
  DType& compute() { return compute_; }
  int64_t& size(char letter) { return sizes_[letter]; }

  // Reads x and y, which are the operands from `first` on, and the weights.
  void rows(PairProblem& problem, size_t first, std::string_view x_core, std::string_view y_core,
            Type type = kFloating);

  // Reads the points that each query leaves out, and any spans, which follow them in its row.
  Exclusions exclusions(PairProblem& problem, size_t index);

  // These find the problem's metric in either list, given the rows.
  using Filter = bool (*)(size_t index);
  void distance(PairProblem& problem, Filter allowed = nullptr) const;
  void slope(PairProblem& problem, bool may_be_of_weights = false) const;

  // Comes last. With `may_sum`, the result may lack batch dimensions. There is no work if result
  // number `sized` is empty.
  template <class Specific>
  std::optional<Problem> finish(Specific& problem, bool may_sum = false, int sized = 0) const {
    problem.batches = batches(may_sum);
    problem.result_size = element_count(call_.results[sized].shape);
    return problem.result_size ? std::optional<Problem>(std::move(problem)) : std::nullopt;
  }

 private:
  Operand read(const Array& array, std::string_view core, Type type);
  Axes batches(bool may_sum) const;
  DType word() const { return compute_ == DType::kFloat64 ? DType::kUInt64 : DType::kUInt32; }

  const Call& call_;
  bool weighted_, words_ = false;
  DType compute_;
  std::array<int64_t, 128> sizes_;  // By letter. A map's allocations would show in a small call.
  // By slot.
  std::array<Shape, kMostSlots> batch_shapes_;
  std::array<int64_t, kMostSlots> units_{};
  std::array<bool, kMostSlots> is_result_{}, is_total_{};
  int slots_ = 1;
};

// The position of an attribute's text among `names`.
size_t choice(const Call& call, std::string_view attribute,
              std::initializer_list<std::string_view> names);

}  // namespace jaxops
