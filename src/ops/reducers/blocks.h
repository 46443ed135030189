// The reducers' states as they take in a block that XLA has evaluated, one value at a time.
//
// Each field of a state has an array of its own, so that a result needs no copy. A state has:
//   add(value, label)   takes in a pair's value
//   merge(other)        takes in another state
//   fields(visit)       calls visit(the number of its array, field)
#pragma once

#include "ops/math/exponential.h"
#include "ops/reducers/logsumexp.h"
#include "ops/reducers/smallest.h"

namespace jaxops {

struct PairLabel {
  int32_t index, image;
};

template <class T>
struct SumState {
  Compensated<T> sum;

  JAXOPS_INLINE void add(T value, PairLabel) { sum.add(value); }
  JAXOPS_INLINE void merge(const SumState& other) { sum.merge(other.sum); }
  JAXOPS_INLINE void fields(auto visit) { visit(0, sum.total), visit(1, sum.rest); }
};

template <class T>
struct LogSumState {
  struct Exp {
    JAXOPS_INLINE T operator()(T x) const { return exp_logit(x); }
  };
  LogSum<T, Exp> sum;

  JAXOPS_INLINE void add(T value, PairLabel) { sum.add(value); }
  JAXOPS_INLINE void merge(const LogSumState& other) { sum.merge(other.sum); }
  JAXOPS_INLINE void fields(auto visit) {
    visit(0, sum.shift), visit(1, sum.weights.total), visit(2, sum.weights.rest);
  }
};

// Its index is the greatest that there is until it has a value.
template <class T>
struct LeastState {
  static constexpr int32_t kNone = 0x7fffffff;

  T value = infinity<T>();
  PairLabel label{kNone, 0};

  // Without branches, so that a CPU's compiler takes a vector of columns at a time.
  JAXOPS_INLINE void add(T offered, PairLabel of) {
    const auto own = key(value, label), other = key(offered, of);
    const bool is_first =
        (of.index < label.index) | ((of.index == label.index) & (of.image < label.image));
    const bool wins = (other < own) | ((other == own) & is_first);
    value = wins ? offered : value;
    label = {wins ? of.index : label.index, wins ? of.image : label.image};
  }
  JAXOPS_INLINE void merge(const LeastState& other) { add(other.value, other.label); }
  JAXOPS_INLINE void fields(auto visit) {
    visit(0, value), visit(1, label.index), visit(2, label.image);
  }

 private:
  static JAXOPS_INLINE auto key(T value, PairLabel label) {
    return label.index == kNone ? Candidate<T>::kMissing : Candidate<T>::at(value, 0).key;
  }
};

}  // namespace jaxops
