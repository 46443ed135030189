// The pairs of a panel that are too close for products, and their distances from differences.
//
// They lie anywhere, so a branch for each would be mispredicted. They are listed without one, and
// a vector of them shares the steps across lanes and the root.
#pragma once

#include <bit>
#include <cstring>
#include <utility>

#include "cpu/pairs/deflation/choice.h"
#include "cpu/pairs/formulas/measure.h"
#include "cpu/pairs/lane_sums.h"

namespace jaxops::cpu {

class Repairs {
  using V = Vec<float>;
  static constexpr int kStep = kLanes<float>;

 public:
  // Of the block's panel that begins with column `first`.
  Repairs(const Measure<float>& measure, Square square, const Block& block, int first)
      : measure_(measure), square_(square), x_(block.x), y_(block.y.from(first)), d_(block.d) {}

  // Once for each row at most. `doubts` has a bit for each of its `values` that is to be replaced.
  JAXOPS_INLINE void note(int row, uint64_t doubts, float* values) {
    rows_[count_] = {doubts, values, row}, count_ += doubts != 0;
  }

  void run() {
    Pair pairs[kStep];
    int listed = 0;
    while (count_) {  // Each round takes one pair of every row that has some left.
      for (int r = 0, end = std::exchange(count_, 0); r < end; ++r) {
        const auto [doubts, values, row] = rows_[r];
        const int column = std::countr_zero(doubts);
        pairs[listed++] = {values + column, row, column};
        note(row, doubts & (doubts - 1), values);
        if (listed == kStep) repair(pairs, std::exchange(listed, 0));
      }
    }
    if (listed) repair(pairs, listed);
  }

 private:
  struct Row {
    uint64_t doubts;
    float* values;
    int number;
  };
  struct Pair {
    float* value;
    int row, column;
  };

  void repair(const Pair* pairs, int count) const {
    V squares[kStep];
    for (int p = count; p < kStep; ++p) squares[p] = splat<V>(1);
    if (x_.first.dtype == DType::kFloat32 && y_.first.dtype == DType::kFloat32) {
      const Strided<float> x = x_.as<float>(), y = y_.as<float>();
      for (int p = 0; p < count; ++p) squares[p] = in_lanes(x[pairs[p].row], y[pairs[p].column]);
    } else {
      float staging[2][Frame::kMostFeatures];
      for (int p = 0; p < count; ++p) {
        squares[p] = in_lanes(view(x_.row(pairs[p].row), d_, staging[0]),
                              view(y_.row(pairs[p].column), d_, staging[1]));
      }
    }
    const V sums = sums_of_lanes<float>(squares, 1);
    float distances[kStep];
    store(distances, square_.finish(sums));
    for (int p = 0; p < count; ++p) *pairs[p].value = distances[p];
    for_each_lane(measure_.trust.doubts(Pack<V, 1>{sums}), [&](int p) {
      const RowPair rows{x_.row(pairs[p].row), y_.row(pairs[p].column), {}, d_};
      if (sums[p] != 0 || !are_copies(rows)) *pairs[p].value = measure_.careful(rows);
    });
    if (jaxops15_forced_products) jaxops15_repaired += count;
  }

  // Their square is 0 without having underflowed.
  static bool are_copies(const RowPair& rows) {
    return rows.x.dtype == rows.y.dtype &&
           !std::memcmp(rows.x.data, rows.y.data, rows.d * size_of(rows.x.dtype));
  }

  // A pair's square, as a share in each lane. With the most features and the fewest lanes, there
  // are 32 runs of 32 terms, which is fewer roundings than plain_terms.h allows.
  JAXOPS_INLINE V in_lanes(const float* a, const float* b) const {
    constexpr int kRun = 32 * kStep;
    const int whole = d_ / kStep * kStep;
    V total{};
    if (whole < d_) {
      const V apart = load(a + whole, d_ - whole) - load(b + whole, d_ - whole);
      total = apart * apart;
    }
    for (int k = 0; k < whole;) {
      V run{};
      for (const int end = std::min(k + kRun, whole); k < end; k += kStep) {
        const V apart = load(a + k) - load(b + k);
        run = fma(apart, apart, run);
      }
      total += run;
    }
    return total;
  }

  const Measure<float>& measure_;
  const Square square_;
  const Matrix x_, y_;
  const int64_t d_;
  Row rows_[kBlockRows];
  int count_ = 0;
};

}  // namespace jaxops::cpu
