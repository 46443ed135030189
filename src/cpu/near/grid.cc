#include "cpu/near/grid.h"

#include <array>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/rows/quicksort.h"
#include "ops/reducers/smallest.h"

namespace jaxops::cpu {
namespace {

using Position = std::array<double, kColumnAxes>;

// A cube as wide as a column holds this many rows for each lane, so that a run is about a vector.
// Wider columns mean more candidates, and narrower ones more runs.
constexpr double kRowsPerLane = 0.29;
// The slices in such a cube. More would trim the runs further, for a larger table.
constexpr double kSlices = 4;
// Narrower columns than this many to a radius rule out too few more candidates.
constexpr double kMostColumnsPerRadius = 6;
// With more rows in a cell, a tree is faster, unless most of them are neighbours.
constexpr double kMostCrowding = 24;
// Rows often come sorted by their first coordinates. The grid keeps the order of axes whose lengths
// are within this factor, so that sorting moves the rows less far.
constexpr double kOwnOrderBonus = 1.25;
constexpr int kLeastSamples = 32, kMostSamples = 512;
constexpr int kMostRows = 1 << 28;  // So that a cell's number fits in int32.

// Finite rows from all over the array.
template <class T>
std::vector<Position> sample_of(Strided<T> rows, int m, int d) {
  const int64_t count = std::min({m, std::max(m / 16, 64), kMostSamples}), stride = m / count;
  std::vector<Position> sample;
  sample.reserve(count);
  for (int64_t s = 0; s < count; ++s) {
    const T* row = rows[s * m / count + (uint64_t(uint32_t(s * 2654435761u)) * stride >> 32)];
    Position position{};
    std::copy_n(row, d, position.begin());
    if (std::isfinite(position[0] + position[1] + position[2])) sample.push_back(position);
  }
  return sample;
}

// Cuts off what lies far from nearly all of the sample.
Extent without_outliers(Extent extent, const std::vector<Position>& sample) {
  const int count = sample.size(), outliers = count / 32;
  for (int c = 0; outliers && c < kColumnAxes; ++c) {
    using Entry = Candidate<double>;
    int64_t keys[kMostSamples], sorted[kMostSamples];
    for (int s = 0; s < count; ++s) keys[s] = Entry::at(sample[s][c], 0).key;
    quicksort(keys, sorted, count, count);
    const double low = Entry{sorted[outliers]}.limit();
    const double high = Entry{sorted[count - 1 - outliers]}.limit(), margin = (high - low) / 2;
    extent.low[c] = std::max(extent.low[c], low - margin);
    extent.high[c] = std::min(extent.high[c], high + margin);
  }
  return extent;
}

// The side of cubes of which `count` cover these lengths. A shorter length takes one.
double side_of(Position lengths, double count) {
  std::ranges::sort(lengths);
  double side = 0;
  for (int flat = 0; flat < kColumnAxes; ++flat) {
    double logarithm = -std::log(count);
    for (int g = flat; g < kColumnAxes; ++g) logarithm += std::log(lengths[g]);
    side = std::exp(logarithm / (kColumnAxes - flat));
    if (side > 0 && side <= lengths[flat]) break;
  }
  return side;
}

void cut(ColumnGrid& grid, const Position& lengths, double width, double slices, double most) {
  for (int g = 0; g < kColumnAxes; ++g) {
    const double cells = lengths[g] / width * (g == kColumnAxes - 1 ? slices : 1);
    grid.sizes[g] = cells >= 1 ? std::min(cells, most) : 1;
    grid.scale[g] = grid.sizes[g] > 1 ? grid.sizes[g] / lengths[g] : 0;
  }
}

// How many times denser the sample is around its own rows than on average.
double clumping(ColumnGrid grid, const Position& lengths, const std::vector<Position>& sample) {
  const int count = sample.size();
  if (count < kLeastSamples) return 1;
  cut(grid, lengths, side_of(lengths, count), 1, count);
  std::vector<int> cells(grid.sizes[0] * grid.sizes[1] * grid.sizes[2]);
  double meetings = 0;
  for (const Position& position : sample) {
    int cell = 0;
    for (int g = 0; g < kColumnAxes; ++g) {
      const double at = (position[grid.axes[g]] - grid.origin[g]) * grid.scale[g];
      cell = cell * grid.sizes[g] + (at > 0 ? int(std::min<double>(at, grid.sizes[g] - 1)) : 0);
    }
    meetings += cells[cell]++;
  }
  return std::max(2 * meetings * cells.size() / (count * (count - 1.0)), 1.0);
}

}  // namespace

template <class T>
ColumnGrid choose_grid(Strided<T> rows, int m, int d, const Extent& extent, T radius) {
  ColumnGrid grid{.serves = 0,
                  .finite = int(extent.rows),
                  .axes = {0, 1, 2},
                  .sizes = {1, 1, 1},
                  .origin = {},
                  .scale = {},
                  .low = {},
                  .high = {},
                  .crowding = 0};
  const double most_length = std::sqrt(std::sqrt(1 / Format<T>::kLeast));
  if (!(radius <= most_length && radius * most_length >= 1 && extent.rows && m <= kMostRows))
    return grid;

  const std::vector<Position> sample = sample_of(rows, m, d);
  const Extent bulk = without_outliers(extent, sample);
  const auto length = [&](int c) { return bulk.high[c] - bulk.low[c]; };
  std::ranges::sort(grid.axes, {}, [&](int c) { return length(c) * std::pow(kOwnOrderBonus, c); });
  Position lengths;
  for (int g = 0; g < kColumnAxes; ++g) {
    const int c = grid.axes[g];
    lengths[g] = length(c), grid.origin[g] = T(bulk.low[c]);
    grid.low[g] = extent.low[c], grid.high[g] = extent.high[c];
  }
  if (!(std::ranges::max(lengths) <= most_length * most_length)) return grid;

  const double cubes =
      std::min(extent.rows * clumping(grid, lengths, sample) / (kRowsPerLane * kLanes<T>),
               (ColumnsLayout(m, sizeof(T)).most_cells - 1) / kSlices);
  const double width = std::max(side_of(lengths, cubes), radius / kMostColumnsPerRadius);
  cut(grid, lengths, width, kSlices, Columns<T>::kMostSize);
  for (double& scale : grid.scale) scale = T(scale);
  grid.serves = true;
  return grid;
}

bool is_too_crowded(const ColumnGrid& grid, double radius) {
  // The share of a cell's rows that lie within a radius, had they been spread evenly. Those of an
  // outer cell may be spread much further.
  double share = 1;
  for (int g = 0; g < kColumnAxes; ++g)
    share *= std::min(radius * grid.sizes[g] / (grid.high[g] - grid.low[g]), 1.0);
  return grid.crowding > kMostCrowding && share < 0.5;
}

double rows_within(const ColumnGrid& grid, double radius) {
  constexpr double kSide = 1.6;  // Of a cube as large as the unit ball.
  double rows = grid.crowding - 1;
  for (int g = 0; g < kColumnAxes; ++g)
    rows *= grid.sizes[g] > 1 ? min<double>(kSide * radius * grid.scale[g], grid.sizes[g]) : 1;
  return rows;
}

template ColumnGrid choose_grid(Strided<float>, int, int, const Extent&, float);
template ColumnGrid choose_grid(Strided<double>, int, int, const Extent&, double);

}  // namespace jaxops::cpu
