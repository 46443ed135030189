// Near pairs, packed. A search makes these, and knows nothing of what is done with them.
#pragma once

#include <functional>

#include "cpu/rows/split.h"
#include "ops/space/tree.h"

namespace jaxops::cpu {

// Pairs of one image, in bundles that each have one query and fill 16 bytes of a vector. So few
// lanes are idle however few pairs a query has, and no loop's length depends on that number.
template <class T>
struct NearBlock {
  static constexpr int kBundle = 16 / sizeof(T), kBundlesPerVector = kLanes<T> / kBundle;
  static constexpr int kMostPairs = 2048, kSpare = 512;

  int image;                                         // Its code.
  bool is_diagonal;                                  // Whether each pair is of a row and itself.
  int bundles;                                       // Empty ones follow, to the end of a vector.
  int32_t queries[(kMostPairs + kSpare) / kBundle];  // Places.
  int32_t sizes[(kMostPairs + kSpare) / kBundle];    // Its query's pairs, from it on.
  int32_t points[kMostPairs + kSpare];               // Places. Idle lanes repeat a point.

  // Calls visit(query, its first pair, their number). A query may have several turns.
  JAXOPS_INLINE void for_each_query(auto visit) const {
    for (int b = 0; b < bundles; b += (sizes[b] + kBundle - 1u) / kBundle)
      visit(queries[b], b * kBundle, sizes[b]);
  }
  JAXOPS_INLINE void for_each_pair(int first, int count, auto visit) const {
    for (int b = first; b < first + count; ++b) {
      for (int k = 0; k < std::min(sizes[b], kBundle); ++k) visit(b, b * kBundle + k);
    }
  }
};

// Collects the points that a vector of queries finds, in any order, and hands them on in blocks.
template <class T>
class BlockPacker {
  using Block = NearBlock<T>;
  using Words = Vec<int32_t>;
  static constexpr int kWords = kLanes<int32_t>;
  // A query's list is moved to the block once it is this long. The first kUsual of its places are
  // copied without a look at its length.
  static constexpr int kLongest = 128, kUsual = 48;

 public:
  using Take = std::function<void(const Block&)>;

  explicit BlockPacker(const Take& take) : take_(take) { block_.bundles = 0, block_.image = -1; }

  // These three need the lists to be empty.
  void turn_to(int image, bool is_diagonal = false) {
    if (image != block_.image || is_diagonal != block_.is_diagonal) flush();
    block_.image = image, block_.is_diagonal = is_diagonal;
  }
  void aim(int lane, int query) { queries_[lane] = query; }
  void add_itself(int place) {
    const int bundle = block_.bundles++;
    block_.queries[bundle] = place, block_.sizes[bundle] = 1;
    std::fill_n(block_.points + bundle * Block::kBundle, Block::kBundle, place);
    if (block_.bundles * Block::kBundle >= Block::kMostPairs) flush();
  }

  // The places in the lanes that `found` has a bit for.
  JAXOPS_INLINE void add(size_t lane, Words places, uint32_t found) {
    const uint32_t size = sizes_[lane];
    store(lists_[lane] + size, only_lanes<int32_t>(places, found));
    if ((sizes_[lane] = size + std::popcount(found)) >= kLongest) [[unlikely]]
      empty_early(lane);
  }
  void empty_lists(int lanes) {
    for (int lane = 0; lane < lanes; ++lane) empty(lane);
  }

  void flush() {
    if (block_.bundles == 0) return;
    for (int b = block_.bundles; b % Block::kBundlesPerVector; ++b) {
      block_.queries[b] = block_.queries[0], block_.sizes[b] = 0;
      std::fill_n(block_.points + b * Block::kBundle, Block::kBundle, block_.points[0]);
    }
    take_(block_);
    block_.bundles = 0;
  }

 private:
  __attribute__((noinline)) void empty_early(int lane) { empty(lane); }

  JAXOPS_INLINE void empty(int lane) {
    const int size = std::exchange(sizes_[lane], 0), first = block_.bundles;
    const int32_t* const list = lists_[lane];
    int32_t* const points = block_.points + first * Block::kBundle;
    const Words query = Words{} + queries_[lane];
    const auto copy = [&](int i) { store(points + i, load(list + i)); };
    const auto describe = [&](int b) {
      store(block_.queries + first + b, query);
      store(block_.sizes + first + b, size - (lane_numbers<int32_t>() + b) * Block::kBundle);
    };
    int i = 0, b = 0;
    for (; i < kUsual; i += kWords) copy(i);
    for (; b * Block::kBundle < kUsual; b += kWords) describe(b);
    if (size > kUsual) {
      for (; i < size; i += kWords) copy(i);
      for (; b * Block::kBundle < size; b += kWords) describe(b);
    }
    std::fill_n(points + size, Block::kBundle, list[0]);
    block_.bundles = first + (size + Block::kBundle - 1u) / Block::kBundle;
    if (block_.bundles * Block::kBundle >= Block::kMostPairs) [[unlikely]]
      flush();
  }

  const Take& take_;
  uint32_t sizes_[kLanes<T>] = {};
  int32_t queries_[kLanes<T>] = {};
  alignas(64) int32_t lists_[kLanes<T>][kLongest + 16];
  alignas(64) Block block_;
};

}  // namespace jaxops::cpu
