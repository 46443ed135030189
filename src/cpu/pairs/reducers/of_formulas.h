// The reducers, as they take a user's formula with its several values.
#pragma once

#include "cpu/pairs/reducers/logsumexp.h"
#include "cpu/pairs/reducers/smallest.h"

namespace jaxops::cpu {

// Each has finish(problem, share, row), which stores the results of one of the share's rows.

// Reals are compensated, and integers wrap around.
template <class T>
class FormulaSums {
  using Word = typename Format<T>::Bits;

 public:
  FormulaSums(const FormulaProblem& problem, const Share& share)
      : reals_(share, std::max<int64_t>(problem.code.for_own.reals, 1)),
        integers_(std::max<int64_t>(problem.code.for_own.integers, 1) * share.width),
        code_(problem.code),
        width_(share.width) {}

  void add(const Chunk& chunk, const T* sums) {
    for (int64_t c = 0; c < code_.for_own.reals; ++c) {
      for (int lane = 0; lane < chunk.width; lane += kLanes<T>, sums += kLanes<T>)
        reals_.at(c, lane).add(load(sums));
    }
    for (int64_t i = 0; i < code_.for_own.integers * chunk.width; ++i)
      integers_[i] += to_bits(sums[i]);
  }
  void merge(const FormulaSums& other) {
    reals_.merge(other.reals_);
    for (size_t i = 0; i < integers_.size(); ++i) integers_[i] += other.integers_[i];
  }
  void finish(const FormulaProblem& problem, const Share& share, int row) {
    const int64_t to = share.row + row;
    const int64_t reals = problem.result.stride, integers = integers_.size() / width_;
    for (int64_t c = 0; c < reals; ++c)
      static_cast<T*>(problem.result.first.data)[to * reals + c] = reals_.total(c, row);
    for (int64_t c = 0; c < integers; ++c)
      static_cast<Word*>(problem.second.first.data)[to * integers + c] =
          integers_[c * width_ + row];
  }

 private:
  Sums<T> reals_;
  std::vector<Word> integers_;  // [value][width]
  const FormulaCode& code_;
  int width_;
};

template <class T>
class FormulaStore {
 public:
  FormulaStore(const FormulaProblem& problem, const Share& share)
      : to_(static_cast<T*>(share.batch[problem.result].first.data) + share.first),
        stride_(problem.n),
        count_(share.count) {}

  void add(const Chunk& chunk, const T* values) {
    for (int j = 0; j < chunk.count; ++j)
      std::copy_n(values + j * chunk.width, count_, to_ + (chunk.first + j) * stride_);
  }
  void merge(const FormulaStore&) {}
  void finish(const FormulaProblem&, const Share&, int) {}

 private:
  T* to_;
  int64_t stride_;
  int count_;
};

// One value of a chunk, as each of the other two reducers takes it.
template <class T>
struct AsLogits {
  const T* first;
  int stride, count;
  Strided<T> values{};
  static constexpr bool is_plain = true;

  AsLogits at(int lane) const { return {first + lane, stride, count}; }
  JAXOPS_INLINE Vec<T> logit(int j) const { return load(first + j * stride); }
  JAXOPS_INLINE Vec<T> plain_logit(int j) const { return logit(j); }
  JAXOPS_INLINE Vec<T> height(int) const { return splat<Vec<T>>(1); }
};
template <class T>
struct AsCandidates {
  const T* values;
  int stride, count;

  bool has(int64_t) const { return true; }
  bool may_refuse(int64_t) const { return true; }
  bool allows(int, int64_t, T value) const { return to_bits(value) != Candidate<T>::kAbsentBits; }
};

// A reducer for each of the formula's values.
template <class T, class Reducer, class View>
class EachValue {
 public:
  EachValue(const FormulaProblem& problem, const Share& share) {
    for (int64_t c = 0; c < problem.code.for_own.reals; ++c) {
      if constexpr (std::is_same_v<Reducer, Smallest<T>>) {
        reducers_.emplace_back(share.count, problem.k, problem.m);
      } else {
        reducers_.emplace_back(share, 0, 0, true);
      }
    }
  }

  void add(const Chunk& chunk, const T* values) {
    for (Reducer& reducer : reducers_) {
      reducer.add(chunk, View{values, chunk.width, chunk.count});
      values += chunk.count * chunk.width;
    }
  }
  void merge(EachValue& other) {
    for (size_t c = 0; c < reducers_.size(); ++c) reducers_[c].merge(other.reducers_[c]);
  }
  void finish(const FormulaProblem& problem, const Share& share, int row) {
    T* const result = static_cast<T*>(problem.result.first.data);
    for (int64_t at = (share.row + row) * problem.result.stride; Reducer& reducer : reducers_) {
      if constexpr (std::is_same_v<Reducer, Smallest<T>>) {
        reducer.for_each(row, [&](int64_t, Candidate<T> found) {
          put_index(problem.second.first, at, found.stored_index(problem.m));
          result[at++] = found.stored_value();
        });
      } else {
        static_cast<T*>(problem.second.first.data)[at] = reducer.total(row);
        result[at++] = reducer.shift(row);
      }
    }
  }

 private:
  std::vector<Reducer> reducers_;
};

// Calls visitor(std::type_identity<Reducer>, T{}) for a problem's.
auto visit_formula_reducer(const FormulaProblem& problem, auto visitor) {
  return visit_compute_type(problem.compute, [&]<class T>(T zero) {
    switch (problem.code.reducer) {
      case FormulaReducer::kSum:
        return visitor(std::type_identity<FormulaSums<T>>{}, zero);
      case FormulaReducer::kStore:
        return visitor(std::type_identity<FormulaStore<T>>{}, zero);
      case FormulaReducer::kLogSumExp:
        return visitor(std::type_identity<EachValue<T, ExponentialSums<T>, AsLogits<T>>>{}, zero);
      default:
        return visitor(std::type_identity<EachValue<T, Smallest<T>, AsCandidates<T>>>{}, zero);
    }
  });
}

}  // namespace jaxops::cpu
