#include "cpu/pairs/unit_rows.h"

#include <cmath>

#include "common/list.h"
#include "cpu/plan.h"

namespace jaxops::cpu {
namespace {

// The features that a task takes at least.
constexpr int kUnitTaskFeatures = 1 << 15;

template <class T>
JAXOPS_INLINE void multiply(const T* row, int64_t d, T factor, T* to) {
  for (int64_t k = 0; k < d; k += kLanes<T>) store(to + k, load(row + k, d - k) * factor, d - k);
}

}  // namespace

template <class T>
void make_unit(Buffer from, int64_t d, T* to) {
  // In a larger sum, squares that underflowed are far less than a rounding.
  constexpr T kLeastSum = 0x1p-60;
  const T* row = view(from, d, to);
  T sum = sum_of_squares(row, d);
  if (!(sum > kLeastSum && is_finite(sum))) {
    T peak = 0;
    for (int64_t k = 0; k < d; ++k) peak = std::max(peak, std::abs(row[k]));
    const bool usable = peak >= Format<T>::kLeast && is_finite(peak);
    const int exponent = usable ? std::ilogb(std::min(peak, 1 / Format<T>::kLeast)) : 0;
    multiply(row, d, usable ? std::ldexp(T(1), -exponent) : quiet_nan<T>(), to);
    sum = sum_of_squares(row = to, d);
  }
  multiply(row, d, 1 / std::sqrt(sum), to);
}

template void make_unit(Buffer, int64_t, float*);
template void make_unit(Buffer, int64_t, double*);

Job plan(const UnitProblem& problem) {
  return visit_compute_type(problem.result.first.dtype, [&]<class T>(T) {
    const int64_t d = problem.d, rows = problem.result_size / d;
    const int64_t share = ceil_div(kUnitTaskFeatures, d + kLanes<T>);
    const auto run = [=](int64_t task) {
      T* result = static_cast<T*>(problem.result.first.data);
      for (int64_t r = task * share; r < std::min(rows, (task + 1) * share); ++r)
        make_unit(problem.rows.first + r * d, d, result + r * d);
    };
    return Job{{ceil_div(rows, share), rows * (40 + 16.0 * d / kLanes<T>), run}};
  });
}

}  // namespace jaxops::cpu
