// Some queries on their way through a tree: a vector of them on a CPU, and one on a GPU.
//
// A pair's state is its distance, but for a Euclidean one's root. States are cheap, and decide most
// questions. Distances decide the rest, so that a tree changes no result, not even a tie.
//
// A back end says how it works, as a struct with:
//   V, Keys                     lanes of reals, and of integers as wide
//   read(pointer)               an element of an operand
//   bits(mask)                  a comparison's result as a bit for each lane
//   count(bits)                 how many are set
//   root(state)                 the square root that its Euclidean distances take
#pragma once

#include "ops/reducers/smallest.h"
#include "ops/space/images.h"

namespace jaxops {

enum class Norm { kEuclidean, kSquared, kCityblock, kChebyshev };

// What a search needs to know of its metric.
template <class T>
struct Ruler {
  Norm norm;
  T least_state;  // A smaller sum of squares may have underflowed.

  JAXOPS_INLINE bool squares() const { return norm <= Norm::kSquared; }

  // Takes in one coordinate, as the metrics of ops/metrics/norms.h do.
  template <class V>
  static JAXOPS_INLINE V step(Norm norm, V state, V difference) {
    if (norm == Norm::kCityblock) return state + abs(difference);
    if (norm == Norm::kChebyshev) return max_magnitude(state, abs(difference));
    return fma(difference, difference, state);
  }
};

// The greatest sum of squares whose rounded root is within the radius.
template <class V>
JAXOPS_INLINE V greatest_state(V radius) {
  V state = radius * radius;
  for (int i = 0; i < 4; ++i) {
    const V next = bit_cast<V>(to_bits(state) + 1);
    state = sqrt(next) <= radius ? next : state;
  }
  return state;
}

// What a pair must beat, or equal, to be of any use to each lane.
template <class Backend>
struct Bar {
  using V = typename Backend::V;
  using Keys = typename Backend::Keys;
  using T = ScalarOf<V>;

  Keys key, index;  // As of a Candidate.
  V low, high;      // A state below the one beats it for sure, and none above the other does.

  static constexpr T kSlack = 32 * Format<T>::kEpsilon;

  static JAXOPS_INLINE V state_at(const Ruler<T>& ruler, V distance) {
    return ruler.norm == Norm::kEuclidean ? distance * distance : distance;
  }
  static JAXOPS_INLINE V high_at(const Ruler<T>& ruler, V distance) {
    return max(state_at(ruler, distance) * (1 + kSlack), splat<V>(2 * ruler.least_state));
  }

  JAXOPS_INLINE void set(const Ruler<T>& ruler, Keys new_key, Keys new_index) {
    key = new_key, index = new_index;
    const V distance = key < Candidate<T>::kNan ? bit_cast<V>(key) : infinity<V>();
    const V state = state_at(ruler, distance);
    high = high_at(ruler, distance);
    const auto is_sure = (state >= 2 * ruler.least_state) & is_finite(high);
    low = is_sure ? state * (1 - kSlack) : is_finite(distance) ? V{} : distance;
  }
};

// With kAxes, that is the number of coordinates. With kNorm, states are those of that norm.
// Without kMovesPoints, no offset is negative.
template <class Backend, int kAxes = 0, bool kMovesPoints = true, Norm... kNorm>
struct Probe {
  using V = typename Backend::V;
  using T = ScalarOf<V>;

  Ruler<T> ruler;
  int d;
  // An image's offset is shared out, so that each side moves towards zero. Where a pair straddles
  // the face of a box, one of those moves is then exact, and so most often is the difference.
  Pack<V, kMostAxes> queries;  // Less the positive part of the offset.
  Pack<T, kMostAxes> back;     // Its negative part, which goes to the points.

  JAXOPS_INLINE void for_axes(auto visit) const {
    JAXOPS_UNROLL
    for (int c = 0; c < (kAxes ? kAxes : kMostAxes); ++c) {
      if (kAxes || c < d) visit(c);
    }
  }

  // An image's offset along axis c. The lattice is (d, d), with a vector in each row.
  JAXOPS_INLINE T offset_of(const Images& images, int code, const T* lattice, int c) const {
    T offset = 0;
    if (code != images.centre()) {
      for_axes([&](int a) {
        offset = fma(T(images.shift(code, a)), Backend::read(lattice + a * d + c), offset);
      });
    }
    return offset;
  }
  JAXOPS_INLINE void move(const Pack<V, kMostAxes>& from, auto offset_along) {
    for_axes([&](int c) {
      const T offset = offset_along(c);
      queries[c] = from[c] - max(offset, T(0)), back[c] = min(offset, T(0));
    });
  }

  JAXOPS_INLINE V moved(const T* row, int c) const {
    return kMovesPoints ? splat<V>(Backend::read(row + c)) + back[c]
                        : splat<V>(Backend::read(row + c));
  }
  JAXOPS_INLINE V difference(const T* row, int c) const { return moved(row, c) - queries[c]; }
  // Rounding is monotone, so no row in the box has a smaller difference. NaN makes it 0.
  JAXOPS_INLINE V gap(const T* box, int c) const {
    return max(max(difference(box, c), queries[c] - moved(box + d, c)), V{});
  }

  JAXOPS_INLINE V to_row(const T* row) const {
    return reduce([&](int c) { return difference(row, c); }, own_norm());
  }
  JAXOPS_INLINE V to_box(const T* box) const {
    return reduce([&](int c) { return gap(box, c); }, own_norm());
  }
  // The greatest difference, which neither overflows nor underflows.
  JAXOPS_INLINE V widest_to_row(const T* row) const {
    return reduce([&](int c) { return difference(row, c); }, Norm::kChebyshev);
  }
  JAXOPS_INLINE V widest_to_box(const T* box) const {
    return reduce([&](int c) { return gap(box, c); }, Norm::kChebyshev);
  }

  JAXOPS_INLINE auto has_nan() const {
    const V widest = reduce([&](int c) { return queries[c]; }, Norm::kChebyshev);
    return widest != widest;
  }

 private:
  JAXOPS_INLINE Norm own_norm() const {
    return Pack<Norm, 2>{ruler.norm, kNorm...}[sizeof...(kNorm)];
  }
  JAXOPS_INLINE V reduce(auto term, Norm norm) const {
    V state{};
    for_axes([&](int c) { state = Ruler<T>::step(norm, state, term(c)); });
    return state;
  }
};

}  // namespace jaxops
