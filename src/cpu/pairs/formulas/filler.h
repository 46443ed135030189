// Fills a block with the values of a formula that is a reduction over each pair's features.
//
// Such a formula is made as Formula(constants, panels), and supplies
//   constants.states, constants.cost     the states' type, and the instructions per feature
//   strip_rows(), strip_features()       the most that one fill takes
//   begin(block)                         comes before the other three
//   pack(k, depth)                       prepares the block's columns for some features
//   fill(i, rows, k, depth, strip)       gives the states of a few rows over those features
//   consume(i, rows, states)             takes the states of a few rows over all features
//   pack_into(room)                      only for compute_with
#pragma once

#include <algorithm>

#include "cpu/memory.h"
#include "cpu/pairs/block.h"

namespace jaxops::cpu {

// Room for packing, two sets of panels.
template <class T>
struct Panels {
  alignas(64) T values[2][kBlockColumns<T> * kDepth];
};

// A formula at work in this thread's scratch.
template <class Formula>
class Filler {
  using T = typename Formula::Scalar;

 public:
  explicit Filler(const typename Formula::Constants& constants)
      : type_(constants.states),
        panels_(*new (thread_scratch(sizeof(Panels<T>) +
                                     type_.width * (kStripPlane + 2 * kTotalsPlane) * sizeof(T)))
                    Panels<T>),
        formula_(constants, panels_),
        strip_{reinterpret_cast<T*>(&panels_ + 1), kStripPlane},
        totals_{strip_.first + type_.width * kStripPlane, kTotalsPlane},
        rests_(totals_ + type_.width * kTotalsPlane) {}

  // Computes a block. With `again`, its columns and weights are those of the one before.
  void compute(const Block& block, bool again = false) {
    take_features(block, 0, block.d, again,
                  [&](int i, int rows) { formula_.consume(i, rows, strip_); });
  }

  // The same for rows of several fills, if `room` can hold the columns with all their features.
  // They are then packed only once, and each strip is finished while its totals are in the cache.
  void compute_with(T* room, const Block& block, bool again) {
    const int64_t run = formula_.strip_features();
    formula_.begin(block), formula_.pack_into(room);
    for (int64_t k = 0; !again && k < block.d; k += run)
      formula_.pack(k, std::min(run, block.d - k));
    for (int i = 0, most = formula_.strip_rows(); i < block.rows; i += most) {
      const int rows = std::min(most, block.rows - i);
      for (int64_t k = 0; k < block.d; k += run) {
        formula_.fill(i, rows, k, std::min(run, block.d - k), strip_);
        type_.absorb(totals_, rests_, strip_, rows * block.columns, k == 0, k + run >= block.d);
      }
      formula_.consume(i, rows, strip_);
    }
  }

  // Leaves the block's states over some features.
  void compute_slice(const Block& block, int64_t begin, int64_t end, States<T> to) {
    take_features(block, begin, end, false, [&](int i, int rows) {
      for (int w = 0; w < type_.width; ++w) {
        std::copy_n(strip_.first + w * strip_.plane, rows * block.columns,
                    to.first + w * to.plane + i * block.columns);
      }
    });
  }

  // Completes a block from the states of its slices, which are `step` apart.
  void join(const Block& block, States<T> slices, int64_t count, int64_t step) {
    for (int64_t s = 0; s < count; ++s) {
      type_.absorb(totals_, rests_, slices + s * step, block.rows * block.columns, s == 0,
                   s + 1 == count);
    }
    formula_.begin(block);
    for (int i = 0, most = formula_.strip_rows(); i < block.rows; i += most) {
      formula_.consume(i, std::min(most, block.rows - i),
                       slices + ((count - 1) * step + i * block.columns));
    }
  }

 private:
  static constexpr int kStripPlane = kTileRows * kMostBlockColumns + kLanes<T>;
  // Each strip's totals begin on a vector, so that none runs into the next.
  static constexpr int kTotalsPlane = kBlockRows * kBlockColumns<T>;

  template <class Emit>
  void take_features(const Block& block, int64_t begin, int64_t end, bool again, Emit emit) {
    const int64_t run = formula_.strip_features();
    const int most_rows = formula_.strip_rows();
    formula_.begin(block);
    for (int64_t k = begin; k == begin || k < end; k += run) {
      const int depth = std::min(run, end - k);
      const bool first = k == begin, last = k + run >= end;
      if (!(again && first && last)) formula_.pack(k, depth);
      for (int i = 0, at = 0; i < block.rows; i += most_rows) {
        const int rows = std::min(most_rows, block.rows - i), pairs = rows * block.columns;
        formula_.fill(i, rows, k, depth, strip_);
        if (!(first && last)) {
          type_.absorb(totals_ + at, rests_ + at, strip_, pairs, first, last);
          at += round_up(pairs, kLanes<T>);
        }
        if (last) emit(i, rows);
      }
    }
  }

  const StateType<T> type_;
  Panels<T>& panels_;
  Formula formula_;
  const States<T> strip_, totals_, rests_;
};

}  // namespace jaxops::cpu
