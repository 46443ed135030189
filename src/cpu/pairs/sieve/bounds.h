// What the product of two rounded rows proves about the distance that the kernels would compute.
//
// A bound is on the "reach": a Euclidean length, or minus an inner product. Let x and y be the
// rows, less their centres; let rounding make them x' and y', and move them by at most e and f.
#pragma once

#include "cpu/pairs/sieve/rounding.h"

namespace jaxops::cpu {

// A query, or a vector of them.
template <class V>
struct RoundedQuery {
  V scale, norm, moved;
  V offset;  // Only for products: minus the query's own with the points' centre.
};

template <class V>
struct Interval {
  V lower, upper;
};

// Both kinds of bounds start from a pair's `estimate`, which is linear in its product. It can be
// within a reach only if estimate - slope * f is at most the bar.
template <class V>
struct Test {
  V slope, bar;
};

// By the triangle inequality, |x - y| is within e + f of |x' - y'|.
struct LengthBounds {
  Slack slack;

  float size_of(Summary y) const {
    return y.norm * y.norm * (1 - slack.square) - y.moved * y.moved;
  }
  // `cross` is the product times the point's scale.
  template <class V>
  JAXOPS_INLINE V estimate(const RoundedQuery<V>& x, V cross, float size) const {
    return fma(cross, -2 * x.scale, splat<V>(size));
  }
  template <class V>
  JAXOPS_INLINE Test<V> test(const RoundedQuery<V>& x, V reach) const {
    const V far = reach * (1 + slack.distance) + x.moved;
    return {2 * far, far * far - x.norm * x.norm * (1 - slack.square)};
  }
  // The upper end also holds if the point's norm and remainder are less than these.
  template <class V>
  JAXOPS_INLINE Interval<V> interval(const RoundedQuery<V>& x, V estimate, Summary y) const {
    const V least = estimate + y.moved * y.moved + x.norm * x.norm * (1 - slack.square);
    const V most = least + (x.norm * x.norm + y.norm * y.norm) * (2 * slack.square);
    return {sqrt(max(V{}, least)) * (1 - slack.distance) - (x.moved + y.moved),
            (sqrt(max(V{}, most)) + (x.moved + y.moved)) * (1 + slack.distance)};
  }
};

// Only the points have a centre, c. By Cauchy and Schwarz, x . y is within e |y'| + |x| f of x' .
// y'.
struct ProductBounds {
  float give;  // Times |x|, it covers the roundings that c adds to a distance and to an offset.

  float size_of(Summary y) const { return y.norm; }
  template <class V>
  JAXOPS_INLINE V estimate(const RoundedQuery<V>& x, V cross, float size) const {
    return fma(cross, -x.scale, -x.moved * size);
  }
  template <class V>
  JAXOPS_INLINE Test<V> test(const RoundedQuery<V>& x, V reach) const {
    return {x.norm + x.moved, reach - x.offset + (x.norm + x.moved) * give};
  }
  template <class V>
  JAXOPS_INLINE Interval<V> interval(const RoundedQuery<V>& x, V estimate, Summary y) const {
    const V doubt = (x.norm + x.moved) * (y.moved + give);
    return {estimate - doubt + x.offset, estimate + 2 * x.moved * y.norm + doubt + x.offset};
  }
};

}  // namespace jaxops::cpu
