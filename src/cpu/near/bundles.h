// Between rows in memory and vectors that have a lane for each pair of a block.
//
// Rows move in quads: 16 bytes of their columns, which are as many as a bundle has pairs.
#pragma once

#include "cpu/near/block.h"
#include "cpu/quads.h"

namespace jaxops::cpu {

template <class T>
struct Bundles {
  using V = Vec<T>;
  static constexpr int kSize = NearBlock<T>::kBundle, kPerVector = NearBlock<T>::kBundlesPerVector;
  using Quad = Vec<T, kSize>;
  using Square = Pack<V, kSize>;

  // In each bundle's lanes: from a vector for each column to one for each pair, or back.
  static JAXOPS_INLINE Square transposed(Square rows) {
    constexpr auto kLow = [](int i) -> unsigned {
      return i / kSize * kSize + i % kSize / 2 + i % 2 * kLanes<T>;
    };
    constexpr auto kHigh = [](int i) -> unsigned {
      return i / kSize * kSize + (i % kSize + kSize) / 2 + i % 2 * kLanes<T>;
    };
    JAXOPS_UNROLL
    for (int left = kSize; left > 1; left /= 2) {
      const Square old = rows;
      JAXOPS_UNROLL
      for (int r = 0; r < kSize / 2; ++r) {
        rows[2 * r] = shuffle<kLow>(old[r], old[r + kSize / 2]);
        rows[2 * r + 1] = shuffle<kHigh>(old[r], old[r + kSize / 2]);
      }
    }
    return rows;
  }

  // A vector for each column of a quad, of the rows that a vector's lanes name.
  static JAXOPS_INLINE void gather_points(const T* rows, size_t stride, const int32_t* places,
                                          V* to) {
    Square quads;
    JAXOPS_UNROLL
    for (int k = 0; k < kSize; ++k)
      quads[k] = joined<T>([&](int b) { return rows + uint32_t(places[b * kSize + k]) * stride; });
    quads = transposed(quads);
    JAXOPS_UNROLL
    for (int c = 0; c < kSize; ++c) to[c] = quads[c];
  }
  // Likewise, of those that its bundles name.
  static JAXOPS_INLINE void gather_queries(const T* rows, size_t stride, const int32_t* places,
                                           V* to) {
    const V quads = joined<T>([&](int b) { return rows + uint32_t(places[b]) * stride; });
    [&]<int... kColumn>(std::integer_sequence<int, kColumn...>) {
      ((to[kColumn] = shuffle<kColumnOf<kColumn>>(quads, quads)), ...);
    }(std::make_integer_sequence<int, kSize>{});
  }

  // Each lane gets those of its bundle, joined two at a time.
  static JAXOPS_INLINE V merged(V lanes, auto join) {
    lanes = join(lanes, shuffle<kPartner<1>>(lanes, lanes));
    return kSize == 2 ? lanes : join(lanes, shuffle<kPartner<kSize / 2>>(lanes, lanes));
  }

  // The lanes that have a pair, from the sizes of a vector's bundles.
  static JAXOPS_INLINE auto present(const int32_t* sizes) {
    using Words = Vec<int32_t>;
    constexpr auto kOwnBundle = [](int i) -> unsigned { return i / 4; };
    const Words all = load(sizes), ranks = (lane_numbers<int32_t>() & 3) / (4 / kSize);
    return V(shuffle<kOwnBundle>(all, all) > ranks);
  }

 private:
  template <int kDistance>
  static constexpr auto kPartner = [](int i) -> unsigned { return i ^ kDistance; };
  template <int kColumn>
  static constexpr auto kColumnOf = [](int i) -> unsigned { return i / kSize * kSize + kColumn; };
};

}  // namespace jaxops::cpu
