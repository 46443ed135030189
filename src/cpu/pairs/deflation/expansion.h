// The distances of a block, from rows that a frame has split.
//
// With spare adders, two thirds of the features go by Winograd's pairing. (a0 + b1)(a1 + b0) is
// a0 b0 + a1 b1 and two terms that depend on one row each, for one multiplication and two
// additions. That keeps both kinds of unit busy, and takes three features in the time of two.
#pragma once

#include "cpu/pairs/deflation/choice.h"
#include "cpu/pairs/formulas/measure.h"

namespace jaxops::cpu {

class Expansion {
 public:
  // A split row is a few runs of this many features, and then one with all else about it. Longer
  // runs are faster, but their sums may err by more, so that more pairs need repairs.
  static constexpr int kRun = 48;
  // Any tile's height divides this.
  static constexpr int kRowUnit = 12, kWidth = kPanelWidth<float>;

  // Empty if differences are faster. A pair is to pay for `splits` rows.
  static std::optional<Expansion> of(const PairProblem& problem, double splits);

  Frame frame(const Batch& batch) const;

  // The floats that a split row takes.
  int64_t row_size() const { return (runs_ + 1) * kRun; }
  // As [run][row][kRun], with rows of zeros up to `room`.
  void split_rows(const Frame& frame, Matrix rows, int count, int room, float* to) const;
  // As [panel][run][kRun][kWidth]. `staging` has room for kWidth rows.
  void split_panels(const Frame& frame, Matrix rows, int count, float* staging, float* to) const;

  // Of the block's rows, with room up to a multiple of kRowUnit, against its columns in panels.
  // `totals` has kWidth floats for each row of that room.
  void fill(const Frame& frame, const float* rows, const float* panels, const Block& block,
            float* totals) const;

 private:
  Expansion(const PairProblem& problem, Square square, double splits);

  int steps_in(int run) const;
  template <bool kPairs>
  void fill_panel(int directions, const float* rows, const float* panel, const Block& block, int j,
                  float* totals) const;

  Operand x_, y_;
  int64_t n_, m_;
  int d_, runs_;
  Square square_;
  bool pairs_;
  Prices prices_;
  std::shared_ptr<const Measure<float>> measure_;
  std::vector<float> risks_;  // For each place in a split row: what its square adds to the bound.
};

}  // namespace jaxops::cpu
