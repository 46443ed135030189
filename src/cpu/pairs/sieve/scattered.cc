#include "cpu/pairs/sieve/scattered.h"

#include "cpu/pairs/unit_rows.h"

namespace jaxops::cpu {
namespace {

using RowPointers = const float * [kLanes<float>];

// One pair's state in each lane, over some features. A tile takes them in the same order.
template <bool kOfProducts>
Vec<float> sum_in_lanes(const RowPointers& x, const RowPointers& y, int64_t k, int64_t end) {
  constexpr int kSide = kLanes<float>;
  Pack<Vec<float>, 1> state{};
  const auto take = [&](int64_t left) JAXOPS_LAMBDA {
    Pack<Vec<float>, kSide> a, b;
    JAXOPS_UNROLL
    for (int i = 0; i < kSide; ++i) {
      a[i] = load(x[i] + k, left), b[i] = load(y[i] + k, left);
      if (!kOfProducts) a[i] -= b[i];  // So that only one square is transposed.
    }
    transpose<float>(a);
    if (kOfProducts) transpose<float>(b);
    JAXOPS_UNROLL
    for (int i = 0; i < kSide; ++i) {
      kOfProducts ? Dot<float>().step(state, a[i], b[i])
                  : SqEuclidean<float>::step(state, a[i], Vec<float>{});
    }
  };
  for (; k + kSide <= end; k += kSide) take(kSide);
  if (k < end) take(end - k);
  return state[0];
}

}  // namespace

void measure_scattered(const NeighbourProblem& problem,
                       const Distances<float>::Constants& constants, bool of_products,
                       Matrix queries, Matrix points, std::span<Suspect> pairs) {
  constexpr int kSide = kLanes<float>;
  const Measure<float>& measure = *constants.measure;
  const int64_t d = problem.d, size = pairs.size();
  const bool in_place = !problem.raw_points && queries.first.dtype == DType::kFloat32 &&
                        points.first.dtype == DType::kFloat32;
  std::vector<float> staging(in_place ? 0 : 2 * kSide * d);
  Filler<Distances<float>> filler(constants);

  for (int64_t first = 0; first < size; first += kSide) {
    const int count = std::min<int64_t>(kSide, size - first);
    RowPointers x, y;
    for (int i = 0; i < count; ++i) {
      if (first + kSide + i < size)
        prefetch(points.window(pairs[first + kSide + i].point, 1, 0, d));
      float* room = in_place ? nullptr : &staging[2 * i * d];
      const Buffer point = points.row(pairs[first + i].point);
      y[i] = problem.raw_points ? (make_unit(point, d, room), room) : view(point, d, room);
      x[i] = view(queries.row(pairs[first + i].query), d, in_place ? nullptr : room + d);
    }
    std::fill(x + count, x + kSide, x[0]), std::fill(y + count, y + kSide, y[0]);

    float sums[kSide], totals[kSide], rests[kSide], distances[kSide];
    uint32_t alone = ~0u;
    if (constants.tiled) {
      for (int64_t k = 0; k < d; k += kDepth) {
        const int64_t end = std::min(d, k + kDepth);
        store(sums, (of_products ? sum_in_lanes<true> : sum_in_lanes<false>)(x, y, k, end));
        if (d > kDepth)
          measure.states.absorb({totals, 0}, {rests, 0}, {sums, 0}, kSide, k == 0, end == d);
      }
      const bool doubts = measure.finish({sums, 0}, kSide, distances);
      alone = doubts ? bits_of(measure.trust.doubts(Pack<Vec<float>, 1>{load(sums)})) : 0;
    }
    for (int i = 0; i < count; ++i) {
      const auto matrix = [d](const float* row) { return Matrix{{const_cast<float*>(row)}, d}; };
      if (alone >> i & 1)
        filler.compute({matrix(y[i]), matrix(x[i]), {{distances + i}, 1}, {}, d, 1, 1});
      pairs[first + i].distance = distances[i];
    }
  }
}

}  // namespace jaxops::cpu
