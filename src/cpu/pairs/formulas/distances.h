// The formula that fills a block with distances, by way of the careful path where need be.
#pragma once

#include <optional>

#include "cpu/pairs/formulas/filler.h"
#include "cpu/pairs/formulas/measure.h"

namespace jaxops::cpu {

template <class T>
class Distances {
 public:
  using Scalar = T;
  struct Constants {
    std::shared_ptr<const Measure<T>> measure;
    StateType<T> states;
    int cost;
    // Whether lanes run across pairs, and not along the features. Only this and d decide a
    // distance's bits, unless its rows are cut into slices.
    bool tiled = true;

    explicit Constants(const MetricChoice& metric)
        : measure(Measure<T>::of(metric)), states(measure->states), cost(measure->cost) {}

    // Takes the faster way for blocks of about this size.
    void suit(double rows, double columns, int64_t d);
    void add_operands(Block&, const Batch&, int64_t, int64_t) const {}
  };

  Distances(const Constants& constants, Panels<T>& panels)
      : measure_(*constants.measure), tiled_(constants.tiled), panels_(panels) {}

  int strip_rows() const { return tiled_ ? measure_.tile_rows : kTileRows; }
  int strip_features() const { return tiled_ ? kDepth : 32 * kDepth; }

  void begin(const Block& block);
  void pack_into(T* room) { room_ = room; }
  void pack(int64_t k, int depth);
  void fill(int i, int rows, int64_t k, int depth, States<T> strip);
  void consume(int i, int rows, States<T> states);

 private:
  RowPair pair_at(int i, int j, int64_t k, int64_t depth) const {
    return {block_->x.row(i) + k, block_->y.row(j) + k,
            block_->weights + (measure_.weighted ? k : 0), depth};
  }
  // The packed columns, from feature k on.
  T* panels(int64_t k) const {
    return room_ ? room_ + k * round_up(block_->columns, kLanes<T>) : panels_.values[0];
  }
  // After a strip's fill, whether its distances are in the result already.
  bool is_direct(int rows) const { return direct_ && rows == measure_.tile_rows; }
  void repair(States<T> states, int first, int count, T* out);
  void repair_in_lanes(States<T> states, int first, int count, T* out);
  bool zero_is_exact();

  const Measure<T>& measure_;
  const bool tiled_;
  Panels<T>& panels_;
  T* room_ = nullptr;
  const Block* block_ = nullptr;
  T scales_[kDepth];
  std::optional<bool> has_tiny_;
  int zeros_ = 0;
  bool direct_ = false;  // Whether full tiles may go straight into the result.
};

}  // namespace jaxops::cpu
