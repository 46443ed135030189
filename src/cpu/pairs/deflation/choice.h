// Whether a problem is done by products or by differences. No timing has a say.
#pragma once

#include <atomic>
#include <optional>

#include "cpu/pairs/deflation/frame.h"

namespace jaxops::cpu {

// Whether a processor has adders beside its multipliers, as AMD's have. Differences then cost no
// more than products.
bool has_spare_adders();

// The metric of a problem that products can serve.
struct Square {
  bool rooted;
  float factor, limit;  // Unless it is rooted.

  JAXOPS_INLINE Vec<float> finish(Vec<float> squares) const {
    return rooted ? sqrt(squares) : min(splat<Vec<float>>(limit), squares * factor);
  }

  // `slopes` says which of the metric's two indices the problem has set.
  static std::optional<Square> of(const PairProblem& problem, bool slopes);
};

// For tests. Unless the first is 0 it overrides the choice: -1 is for differences, 1 for products
// as without spare adders, and 2 as with them. The others count pairs, repairs only under an
// override.
extern "C" {
__attribute__((visibility("default"))) extern std::atomic<int64_t> jaxops15_forced_products,
    jaxops15_multiplied, jaxops15_repaired;
}

// Whether products are faster, by the frame(batch) of a few batches.
bool products_pay(const Axes& batches, const Prices& prices, const auto& frame) {
  constexpr int kAsked = 3;
  constexpr double kMargin = 0.95;
  if (jaxops15_forced_products) return jaxops15_forced_products > 0;
  if (prices.products > kMargin * prices.differences) return false;
  const int64_t count = volume(batches), asked = std::min<int64_t>(count, kAsked);
  double total = 0;
  for (int64_t i = 0; i < asked; ++i)
    total += frame(Batch{}.moved(batches, (2 * i + 1) * count / (2 * asked))).price();
  return total < kMargin * asked * prices.differences;
}

}  // namespace jaxops::cpu
