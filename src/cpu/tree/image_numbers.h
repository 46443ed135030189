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
  ImageNumbers(const Images& images, const int32_t* basis, int d)
      : images_(images), d_(d), centre_(images.centre()) {
    for (int i = 0; basis && i < d * d; ++i) {
      if (basis[i] != (i % (d + 1) == 0)) basis_ = basis;
    }
  }

  // From now on, numbers ascend as those shifts do. Without a change of basis, codes already do.
  void sort() {
    if (!basis_ || !sorted_.empty()) return;
    images_.for_each(false, [&](int code) { sorted_.push_back(shifts_of(code)); });
    std::sort(sorted_.begin(), sorted_.end());
    centre_ = of(images_.centre());
  }

  JAXOPS_INLINE int of(int code) const {
    if (sorted_.empty()) return code;
    return std::lower_bound(sorted_.begin(), sorted_.end(), shifts_of(code)) - sorted_.begin();
  }
  JAXOPS_INLINE int shift(int number, int c) const {
    if (number == centre_) return 0;
    if (!basis_) return images_.shift(number, c);
    return sorted_.empty() ? converted(number, c) : sorted_[number][c];
  }

 private:
  using Shifts = std::array<int32_t, kMostAxes>;

  int32_t converted(int code, int c) const {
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
  int centre_;
  std::vector<Shifts> sorted_;
};

}  // namespace jaxops::cpu
