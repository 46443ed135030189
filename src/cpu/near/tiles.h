// Cuts a search into tasks, and finds which of the points each one may reach.
#pragma once

#include "cpu/near/search.h"

namespace jaxops::cpu {

// A tile is some neighbouring queries of one batch. A region is some neighbouring points.
class Tiles {
 public:
  // With `with_regions`, the queries' order must be known already.
  template <class T>
  Tiles(const Groups<T>& groups, Meeting meeting, bool with_regions);

  int64_t size() const { return tiles_.size() - 1; }
  int64_t batch_number(int64_t tile) const { return tiles_[tile + 1].batch_number; }
  std::span<const Places> queries(int64_t tile) const {
    return {places_.data() + tiles_[tile].places_end, places_.data() + tiles_[tile + 1].places_end};
  }

  // They are numbered through all batches.
  int64_t region_count() const { return region_count_; }
  std::span<const int64_t> regions(int64_t tile) const {
    return {regions_.data() + tiles_[tile].regions_end,
            regions_.data() + tiles_[tile + 1].regions_end};
  }

  int rows = 0;  // Of a usual tile.

 private:
  template <class T>
  class Cutter;

  struct Tile {
    int64_t batch_number;
    size_t places_end, regions_end;
  };

  std::vector<Tile> tiles_{{}};
  std::vector<Places> places_;
  std::vector<int64_t> regions_;
  int64_t region_count_ = 0;
};

}  // namespace jaxops::cpu
