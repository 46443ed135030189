// The distances of a chunk, with the own rows in the lanes.
#pragma once

#include "cpu/pairs/deflation/chunks.h"
#include "cpu/pairs/formulas/distances.h"

namespace jaxops::cpu {

template <class T>
class DistanceChunks {
 public:
  using Constants = typename Distances<T>::Constants;

  DistanceChunks(const PairProblem& problem, const Constants& constants, const Share& share,
                 int most_rows, const std::optional<Expansion>& expansion = {})
      : problem_(problem),
        own_count_(share.count),
        filler_(constants),
        values_(most_rows * share.width) {
    if (expansion) products_.emplace(*expansion, share, most_rows);
  }

  // `own` begins with the share's rows, and `others` with row `first` of the chunk. Other row j
  // has its distances from j * chunk.width on. Lanes without an own row mean nothing.
  const T* fill(const Chunk& chunk, Matrix own, Matrix others, bool again) {
    const Block block{others,
                      own.from(chunk.lane),
                      {{values_.data(), kDTypeOf<T>}, chunk.width},
                      chunk.batch[problem_.weights].first,
                      problem_.d,
                      chunk.count,
                      std::min(chunk.width, own_count_ - chunk.lane)};
    products_ ? products_->compute(block, again) : filler_.compute(block, again);
    return values_.data();
  }

 private:
  const PairProblem& problem_;
  const int own_count_;
  Filler<Distances<T>> filler_;
  std::optional<ProductChunks> products_;
  Aligned<T> values_;
};

}  // namespace jaxops::cpu
