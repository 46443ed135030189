// Numbers for a search's images, from which their shifts in the basis of the results follow.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "ops/space/images.h"

namespace jaxops::cpu {

class ImageNumbers {
 public:
  // The basis is as in a Space, or null.
  ImageNumbers(const Images& images, const int32_t* basis, int d) : images_(images), d_(d) {
    for (int i = 0; basis && i < d * d; ++i) {
      if (basis[i] != (i % (d + 1) == 0)) basis_ = basis;
    }
  }

  // From now on, numbers ascend as those shifts do, from 0 and without gaps. Before, they are
  // codes.
  void sort() {
    if (!sorted_.empty()) return;
    images_.for_each(false, [&](int code) { sorted_.push_back(shifts_of(code)); });
    std::sort(sorted_.begin(), sorted_.end());
  }

  JAXOPS_INLINE int of(int code) const {
    if (sorted_.empty()) return code;
    return std::lower_bound(sorted_.begin(), sorted_.end(), shifts_of(code)) - sorted_.begin();
  }
  // Calls use(a function from a number and an axis to the shift), which has no choice left to make.
  JAXOPS_INLINE auto with_shifts(auto use) const {
    if (sorted_.empty()) return use([this](int code, int c) { return converted(code, c); });
    return use([table = sorted_.data()](int number, int c) { return table[number][c]; });
  }
  JAXOPS_INLINE int shift(int number, int c) const {
    return with_shifts([&](auto shift_of) { return shift_of(number, c); });
  }

 private:
  using Shifts = std::array<int32_t, kMostAxes>;

  JAXOPS_INLINE int32_t converted(int code, int c) const {
    if (code == images_.centre()) return 0;
    if (!basis_) return images_.shift(code, c);
    return images_.combined(code, d_, [&](int a) { return basis_[a * d_ + c]; });
  }
  Shifts shifts_of(int code) const {
    Shifts shifts{};
    for (int c = 0; c < d_; ++c) shifts[c] = converted(code, c);
    return shifts;
  }

  const Images images_;
  const int32_t* basis_ = nullptr;  // Null for the identity.
  const int d_;
  std::vector<Shifts> sorted_;
};

}  // namespace jaxops::cpu
