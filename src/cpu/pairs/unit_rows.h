// Rows of norm 1, which are what the cosine distance measures.
#pragma once

#include <vector>

#include "cpu/pairs/pack.h"

namespace jaxops::cpu {

template <class T>
JAXOPS_INLINE T sum_of_squares(const T* row, int64_t d) {
  constexpr int kChains = 4, kStep = kLanes<T>, kRun = kPlainRows * kChains * kStep;
  Vec<T> total{}, rest{};
  for (int64_t k = 0; k < d;) {
    Pack<Vec<T>, kChains> sums{};
    const auto add = [&](int chain, Vec<T> v) { sums[chain] = fma(v, v, sums[chain]); };
    const int64_t end = std::min(d, k + kRun);
    for (; k + kChains * kStep <= end; k += kChains * kStep) {
      JAXOPS_UNROLL
      for (int c = 0; c < kChains; ++c) add(c, load(row + k + c * kStep));
    }
    for (; k < end; k += kStep) add(0, load(row + k, end - k));
    rest += (sums[0] + sums[1]) + (sums[2] + sums[3]);
    if (d <= kRun) return sum_of_lanes<T>(rest);
    carry(total, rest);
  }
  return sum_of_lanes<T>(total);
}

// Its bits depend on the row alone. A row that is zero, or not finite, becomes NaN.
template <class T>
void make_unit(Buffer row, int64_t d, T* to);

// Room for some such rows.
template <class T>
class UnitRows {
 public:
  explicit UnitRows(int64_t d) : d_(d) {}

  // Valid until the next call.
  Matrix of(Matrix rows, int count) {
    if (std::ssize(values_) < count * d_) values_.resize(count * d_);
    for (int r = 0; r < count; ++r) make_unit(rows.row(r), d_, &values_[r * d_]);
    return {{values_.data(), kDTypeOf<T>}, d_};
  }

 private:
  const int64_t d_;
  std::vector<T> values_;
};

}  // namespace jaxops::cpu
