// How near a row in a box can be, where states do not tell: for squares that have left the range,
// and for stray queries.
//
// A stray query has a coordinate that is not finite. Its distances are infinite or NaN in every
// image, and indices decide among them.
//
// A back end also has kRescalesExactly: whether it brings a sum of squares into range by a power of
// two.
#pragma once

#include "ops/space/probe.h"

namespace jaxops {

template <class Backend, class Probe>
struct Bounds {
  using V = typename Backend::V;
  using T = ScalarOf<V>;

  const Probe& probe;

  JAXOPS_INLINE auto is_stray() const { return !is_finite(widest_coordinate()); }
  // Infinity is at NaN from itself.
  JAXOPS_INLINE V of_strays(const T* box) const {
    V bound = widest_coordinate();
    probe.for_axes([&](int c) {
      const T side = Backend::read(box + c);
      if (!is_finite(side) && side == Backend::read(box + probe.d + c))
        bound = probe.queries[c] == side ? quiet_nan<V>() : bound;
    });
    return bound;
  }

  // For squares, from the widest gap alone.
  JAXOPS_INLINE V rough(V widest) const { return roots() ? widest : widest * widest; }

  // For squares, given the box's state.
  //
  // Powers of two change no rounding. So where the back end scales by them too, this is the very
  // distance of a row at the gaps, and settles ties. Only terms that the row's own sum might flush
  // could spoil that: negligible ones, and any of a sum that is just large enough to be trusted.
  JAXOPS_INLINE V rescaled(const T* box, V state) const {
    constexpr T kNegligible = Format<T>::kEpsilon * Format<T>::kEpsilon;
    constexpr T kBelowAnyRounding = 1 - 32 * Format<T>::kEpsilon;
    const V widest = probe.widest_to_box(box);
    const BitsOf<V> exponent =
        to_bits(min(widest, splat<V>(1 / Format<T>::kLeast))) & to_bits(infinity<T>());
    const V scale = bit_cast<V>(exponent), inverse = bit_cast<V>(2 * to_bits(T(1)) - exponent);
    V sum{};
    probe.for_axes([&](int c) {
      const V gap = probe.gap(box, c) * inverse;
      sum = Ruler<T>::step(Norm::kSquared, sum, gap < kNegligible ? V{} : gap);
    });
    const T least = probe.ruler.least_state;
    const V lowered = sum * kBelowAnyRounding;
    sum = Backend::kRescalesExactly ? (((4 * state >= least) & (state < least)) ? lowered : sum)
                                    : lowered;
    return max(roots() ? sqrt(sum) * scale : sum * scale * scale, rough(widest));
  }

 private:
  JAXOPS_INLINE bool roots() const { return probe.ruler.norm == Norm::kEuclidean; }
  JAXOPS_INLINE V widest_coordinate() const {
    V widest{};
    probe.for_axes([&](int c) { widest = max_magnitude(widest, abs(probe.queries[c])); });
    return widest;
  }
};

}  // namespace jaxops
