#include "cpu/near/tiles.h"

#include <array>
#include <cmath>

namespace jaxops::cpu {
namespace {

// Tiles whose regions overlap take turns, in about this many rounds.
constexpr int64_t kRounds = 16;
// Smaller tiles would not be worth a task, and larger ones would leave the cache.
constexpr int kLeastTileRows = 96, kMostTileRows = 2048;
// A brick is cut up if it has this many times the rows that were meant.
constexpr int kMostExcess = 4;
// With more images, a tile reaches nearly all the points.
constexpr int kMostImagesTold = 125;

struct QueryBox {
  double low[kMostAxes], high[kMostAxes];
  double radius;  // The greatest.
};

}  // namespace

template <class T>
class Tiles::Cutter {
  struct Image {
    bool is_centre;
    Pack<T, kMostAxes> offset;
  };

 public:
  Cutter(Tiles& tiles, const NearSearch<T>& search, Meeting meeting)
      : tiles_(tiles),
        search_(search),
        grid_(search.columns.grid),
        meeting_(meeting),
        once_(meeting != Meeting::kBothWays),
        first_region_(tiles.region_count_) {
    list_images(search);
    if (search.columns && !images_.empty()) cut_grid();
    if (!search.columns && (!images_.empty() || search.limits.point_segments.varies))
      region_leaves_ = ceil_div(std::bit_floor(unsigned(tiles.rows)), kLeafRows);
    tiles.region_count_ += region_leaves_ ? ceil_div(search.tree.m, region_leaves_ * kLeafRows) + 1
                                          : regions_[0] * regions_[1] * regions_[2];
  }

  void run() {
    if (search_.columns && search_.groups.space().mutual) return cut_into_bricks();
    // The nodes of a tree are compact, and begin at multiples of their sizes.
    const int n = search_.groups.queries(), rows = std::bit_floor(unsigned(tiles_.rows));
    for (int begin = 0; begin < n; begin += std::min(rows, n - begin)) {
      const Places places{begin, begin + std::min(rows, n - begin)};
      tiles_.places_.push_back(places);
      if (!region_leaves_) {
        end_tile(box_of(places), 0);
        continue;
      }
      search_.for_segments({&places, 1},
                           [&](const NearSearch<T>& own, auto run) { claim_in_tree(own, run[0]); });
      close_tile();
    }
  }

 private:
  void list_images(const NearSearch<T>& search) {
    images_.clear();
    if (search.images.count() > kMostImagesTold) return;
    search.for_images(meeting_, [&](int code, const T* offset) {
      Image& image = images_.emplace_back(Image{code == search.images.centre(), {}});
      std::copy_n(offset, kMostAxes, image.offset.values);
    });
  }

  // Regions are bricks of cells that no radius spans. A tile is two by two of them, since it
  // reaches a region further each way, but only one along the first axis, where it looks only
  // ahead. So the next tile but one has no region in common with it, nor has it around the box if
  // tiles are even.
  static constexpr int kTileRegions[kColumnAxes] = {1, 2, 2};

  void cut_grid() {
    const double radius = search_.limits.query_radii.varies ? 0 : search_.radius;
    const double reach = search_.columns.widened(radius, images_[0].offset.values);
    double widths[kColumnAxes], rows = std::max(grid_.crowding - 1, 0.25);
    for (int g = 0; g < kColumnAxes; ++g) {
      widths[g] = std::ceil(reach * grid_.scale[g]);
      widths[g] = widths[g] >= 1 ? std::min<double>(widths[g], grid_.sizes[g]) : 1;
      rows *= std::min<double>(kTileRegions[g] * widths[g], grid_.sizes[g]);
    }
    // Growing along the columns first keeps the runs of memory long.
    double growth = rows < tiles_.rows ? tiles_.rows / rows : 1;
    for (int g = kColumnAxes; g-- > 0;) {
      const double most = grid_.sizes[g] / widths[g];
      const double own = std::min(std::pow(growth, 1.0 / std::max(g, 1)), most);
      const int count = most / own, pair = 2 * kTileRegions[g];
      regions_[g] = std::max(count < pair ? count : count / pair * pair, 1), growth /= own;
    }
  }
  int first_cell(int g, int region) const {
    return ceil_div(int64_t{std::min(region, regions_[g])} * grid_.sizes[g], regions_[g]);
  }

  void cut_into_bricks() {
    for (int x = 0; x < regions_[0]; x += kTileRegions[0]) {
      for (int y = 0; y < regions_[1]; y += kTileRegions[1]) {
        for (int z = 0; z < regions_[2]; z += kTileRegions[2]) add_brick({x, y, z});
      }
    }
  }

  // A crowded one becomes several tiles.
  void add_brick(std::array<int, kColumnAxes> corner) {
    int low[kColumnAxes], high[kColumnAxes];
    QueryBox box;
    box.radius = search_.limits.query_radii.varies ? 0 : search_.radius;
    const int floor = once_ ? first_cell(0, corner[0]) : 0;
    for (int g = 0; g < kColumnAxes; ++g) {
      low[g] = first_cell(g, corner[g]), high[g] = first_cell(g, corner[g] + kTileRegions[g]);
      const auto face = [&](int cell) { return grid_.origin[g] + cell / grid_.scale[g]; };
      box.low[grid_.axes[g]] = low[g] == 0 ? grid_.low[g] : face(low[g]);
      box.high[grid_.axes[g]] = high[g] == grid_.sizes[g] ? grid_.high[g] : face(high[g]);
    }
    const int most = kMostExcess * tiles_.rows;
    int rows = 0;
    for (int x = low[0]; x < high[0]; ++x) {
      for (int y = low[1]; y < high[1]; ++y) {
        const int column = (x * grid_.sizes[1] + y) * grid_.sizes[2];
        const int end = search_.columns.start(column + high[2]);
        for (int begin = search_.columns.start(column + low[2]); begin < end;) {
          if (rows == most) end_tile(box, floor), rows = 0;
          const int count = std::min(end - begin, most - rows);
          tiles_.places_.push_back({begin, begin + count});
          for (int i = 0; search_.limits.query_radii.varies && i < count; ++i)
            box.radius = max<double>(search_.radius_at(begin + i), box.radius);
          begin += count, rows += count;
        }
      }
    }
    if (rows) end_tile(box, floor);
  }

  QueryBox box_of(Places places) const {
    QueryBox box{};
    const int d = search_.tree.d;
    std::fill_n(box.low, d, infinity<double>()), std::fill_n(box.high, d, -infinity<double>());
    for (int place = places.begin; place < places.end; ++place) {
      const T* row = search_.position(place);
      for (int c = 0; c < d; ++c)
        box.low[c] = min<double>(row[c], box.low[c]),
        box.high[c] = max<double>(row[c], box.high[c]);
      box.radius = max<double>(search_.radius_at(place), box.radius);
    }
    return box;
  }

  // Of the unshifted image, it finds nothing in cells before `first_cell` along the first axis.
  void end_tile(const QueryBox& box, int first_cell) {
    if (images_.empty()) claim(0);
    for (const Image& image : images_) claim_cells(box, image, image.is_centre ? first_cell : 0);
    close_tile();
  }
  void close_tile() {
    tiles_.tiles_.push_back({search_.batch_number, tiles_.places_.size(), tiles_.regions_.size()});
  }
  void claim(int64_t region) { tiles_.regions_.push_back(first_region_ + region); }

  void claim_cells(const QueryBox& box, const Image& image, int first_cell) {
    const double reach = search_.columns.widened(box.radius, image.offset.values);
    double ends[kColumnAxes][2];
    for (int g = 0; g < kColumnAxes; ++g) {
      const int c = grid_.axes[g];
      ends[g][0] = box.low[c] - image.offset[c] - reach;
      ends[g][1] = box.high[c] - image.offset[c] + reach;
      if (ends[g][0] > grid_.high[g] || ends[g][1] < grid_.low[g]) return;
    }
    const auto region = [&](int g, int end) {
      const double position = (ends[g][end] - grid_.origin[g]) * grid_.scale[g];
      const double cell =
          min<double>(max<double>(position, g ? 0 : first_cell), grid_.sizes[g] - 1);
      return int(int64_t(cell) * regions_[g] / grid_.sizes[g]);
    };
    const int low[] = {region(0, 0), region(1, 0), region(2, 0)};
    const int high[] = {region(0, 1), region(1, 1), region(2, 1)};
    for (int x = low[0]; x <= high[0]; ++x) {
      for (int y = low[1]; y <= high[1]; ++y) {
        for (int z = low[2]; z <= high[2]; ++z) claim((x * regions_[1] + y) * regions_[2] + z);
      }
    }
  }

  // For some queries of one segment. It does not pay to look closely at a few regions.
  void claim_in_tree(const NearSearch<T>& search, Places queries) {
    const auto [begin, end] = search.part.regular;
    if (begin >= end) return;
    const Places leaves{begin / kLeafRows, (end - 1) / kLeafRows + 1};
    const int first = leaves.begin / region_leaves_, last = (leaves.end - 1) / region_leaves_;
    if (last - first < 2 || search.images.count() > kMostImagesTold) {
      for (int region = first; region <= last; ++region) claim(region);
      return;
    }
    if (search.groups.space().boxes > 1) list_images(search);
    const QueryBox box = box_of(queries);
    for (const Image& image : images_) {
      const int floor = once_ && image.is_centre ? queries.begin / kLeafRows : 0;
      claim_nodes(box, image, {std::max(leaves.begin, floor), leaves.end}, 0, 0,
                  ceil_div(search.tree.m, kLeafRows));
    }
  }

  // The gaps round as a Probe's do, and the reach allows for the squares that it flushes.
  void claim_nodes(const QueryBox& box, const Image& image, Places leaves, int entry, int begin,
                   int end) {
    if (end <= leaves.begin || begin >= leaves.end) return;
    const auto& limits = search_.limits;
    const T radius = T(box.radius) + (limits.point_radii.varies ? limits.node_radii[entry] : 0);
    const int d = search_.tree.d;
    const T* sides = search_.tree.boxes + int64_t{2} * entry * d;
    const T reach = T(1.01) * radius + sqrt(sqrt(Format<T>::kLeast));
    for (int c = 0; c < d; ++c) {
      const T ahead = max(T(image.offset[c]), T(0)), back = min(T(image.offset[c]), T(0));
      if ((sides[c] + back) - (T(box.high[c]) - ahead) > reach) return;
      if ((T(box.low[c]) - ahead) - (sides[d + c] + back) > reach) return;
    }
    if (end - begin <= region_leaves_) return claim(begin / region_leaves_);
    const int split = split_of(begin, end);
    claim_nodes(box, image, leaves, 2 * split, begin, split);
    claim_nodes(box, image, leaves, 2 * split + 1, split, end);
  }

  Tiles& tiles_;
  const NearSearch<T>& search_;
  const ColumnGrid& grid_;
  const Meeting meeting_;
  const bool once_;
  const int64_t first_region_;
  std::vector<Image> images_;             // Empty if all the points are one region.
  int regions_[kColumnAxes] = {1, 1, 1};  // Of columns: along each axis of the grid.
  int region_leaves_ = 0;                 // Of a tree.
};

template <class T>
Tiles::Tiles(const Groups<T>& groups, Meeting meeting, bool with_regions) {
  const int n = groups.queries();
  const int64_t enough = ceil_div(groups.batch_count() * n, kRounds * kEnoughTasks);
  // Few queries among many points may have much work each.
  const int least = n < groups.points() ? kLanes<T> : kLeastTileRows;
  rows = std::clamp<int64_t>(enough, least, kMostTileRows);
  for (int64_t batch = 0; batch < groups.batch_count(); ++batch) {
    if (with_regions) Cutter<T>(*this, NearSearch<T>(groups, batch), meeting).run();
    for (int64_t begin = 0, step = round_up(rows, kLanes<T>); !with_regions && begin < n;
         begin += step) {
      places_.push_back({int(begin), int(std::min<int64_t>(begin + step, n))});
      tiles_.push_back({batch, places_.size(), 0});
    }
  }
  if (size() == 0) tiles_.push_back({0, 0, 0});  // A stage needs a task.
}

template Tiles::Tiles(const Groups<float>&, Meeting, bool);
template Tiles::Tiles(const Groups<double>&, Meeting, bool);

}  // namespace jaxops::cpu
