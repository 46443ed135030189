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
    const int64_t own_size = problem.d * share.width;
    // Weights are prepared along with the columns, for one run of features at a time.
    if (!expansion && constants.tiled && !constants.measure->weighted && problem.d > kDepth &&
        own_size * int64_t{sizeof(T)} <= kMostPackedBytes) {
      packed_ = allocate<T>(own_size);
    }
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
    if (products_) {
      products_->compute(block, again);
    } else {
      packed_ ? filler_.compute_with(packed_.get(), block, again) : filler_.compute(block, again);
    }
    return values_.data();
  }

 private:
  // Every strip reads all of a packed copy of the own rows, so it must fit the second-level cache.
  static constexpr int64_t kMostPackedBytes = 512 << 10;

  const PairProblem& problem_;
  const int own_count_;
  Filler<Distances<T>> filler_;
  std::optional<ProductChunks> products_;
  std::shared_ptr<T[]> packed_;
  Aligned<T> values_;
};

}  // namespace jaxops::cpu
