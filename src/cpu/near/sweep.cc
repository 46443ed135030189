// A vector of queries first lists its runs: for each query and each column around it, the cells
// that the sphere touches. One loop then tests a vector of each run, with no branch to mispredict.
#include "cpu/near/sweep.h"

#include <cmath>

#include "ops/space/probe.h"

namespace jaxops::cpu {
namespace {

template <class T, bool kMovesPoints, bool kHasRadii>
class Sweep {
  using V = Vec<T>;
  using Whole = typename Format<T>::Signed;
  using Words = Vec<int32_t>;
  using Cells = typename ColumnAxis<T>::Cells;
  static constexpr int kMostRuns = 256, kRoom = kMostRuns + 2 * kLanes<int32_t>;

  // Each has the lane of its query.
  struct Runs {
    int32_t lanes[kRoom], begins[kRoom], ends[kRoom];
  };
  // The first vector of each run, with a bit for each of its lanes that has a candidate.
  struct Heads {
    int32_t lanes[kRoom], begins[kRoom], among[kRoom];
  };

 public:
  Sweep(const Columns<T>& columns, T radius, const T* offset, bool only_later,
        BlockPacker<T>& packer)
      : columns_(columns),
        axes_{{columns.grid, 0}, {columns.grid, 1}, {columns.grid, 2}},
        limit_(greatest_state(radius)),
        reach_(columns.widened(radius, offset)),
        slack_(2 * (reach_ - radius)),
        only_later_(only_later),
        packer_(packer) {
    for (int c = 0; c < kColumnAxes; ++c)
      ahead_[c] = max(offset[c], T(0)), back_[c] = min(offset[c], T(0));
    fit_window(reach_);
  }

  void run(const QueryStrip<T>& given) {
    keep_near(given);
    for (int first = 0; first < near_.count; first += kLanes<T>) search(first);
  }

 private:
  void fit_window(T reach) {
    for (int g = 0; g < 2; ++g) {
      const T span = (only_later_ && g == 0 ? 1 : 2) * reach * axes_[g].scale;
      window_[g] = span >= 0 && span + 2 < axes_[g].size ? int(span) + 2 : axes_[g].size;
    }
  }
  JAXOPS_INLINE V reaches_of(const QueryStrip<T>& strip, int first) const {
    return kHasRadii ? load(strip.radii + first) + slack_ : splat<V>(reach_);
  }

  // A moved query's coordinate among the unmoved points, along an axis of the grid.
  JAXOPS_INLINE V among_points(const V* moved, int g) const {
    const int c = columns_.grid.axes[g];
    return moved[c] - back_[c];
  }

  // Moves the queries, and keeps those that come near the points at all.
  void keep_near(const QueryStrip<T>& given) {
    const ColumnGrid& grid = columns_.grid;
    int kept = 0;
    for (int i = 0; i < given.count; i += kLanes<T>) {
      V moved[kColumnAxes], left = reaches_of(given, i) * reaches_of(given, i);
      for (int c = 0; c < kColumnAxes; ++c) moved[c] = load(given.coordinates[c] + i) - ahead_[c];
      for (int g = 0; g < kColumnAxes; ++g) {
        const V at = among_points(moved, g);
        const V gap = max(V{}, max(T(grid.low[g]) - at, at - T(grid.high[g])));
        left -= gap * gap;
      }
      const uint32_t near = bits_of(left >= 0) & first_bits(given.count - i);
      const auto append = [&](auto* to, auto values) {
        store(reinterpret_cast<Whole*>(to + kept),
              only_lanes<Whole>(bit_cast<Vec<Whole>>(values), near));
      };
      for (int c = 0; c < kColumnAxes; ++c) append(near_.coordinates[c], moved[c]);
      append(near_.places, load(given.places + i)), append(left_, left);
      if (kHasRadii) append(near_.radii, load(given.radii + i));
      kept += std::popcount(near);
    }
    near_.count = kept;
  }

  void search(int first) {
    const int lanes = std::min(near_.count - first, kLanes<T>);
    V moved[kColumnAxes], at[kColumnAxes];
    for (int c = 0; c < kColumnAxes; ++c)
      store(queries_[c], moved[c] = load(near_.coordinates[c] + first));
    for (int g = 0; g < kColumnAxes; ++g) at[g] = axes_[g].position(among_points(moved, g));
    for (int lane = 0; lane < lanes; ++lane) {
      packer_.aim(lane, near_.places[first + lane]);
      floors_[lane] = only_later_ ? near_.places[first + lane] + 1 : 0;
    }

    const V reach = reaches_of(near_, first);
    if (kHasRadii) {
      const V own = lane_numbers<Whole>() < lanes ? reach : 0;
      fit_window(range_of_lanes<T>({own, own})[1]);
      store(limits_, greatest_state(load(near_.radii + first)));
    }

    const ColumnAxis<T> x = axes_[0], y = axes_[1], z = axes_[2];
    const Cells first_x = x.cell(at[0] - (only_later_ ? V{} : reach * x.scale));
    const Cells first_y = y.cell(at[1] - reach * y.scale);
    const T width_x = x.width(), width_y = y.width();
    const auto gap = [](Cells cell, V position, int size, T width) {
      const V beyond = __builtin_convertvector(cell, V) - position;
      const V length = max(max(beyond, -1 - beyond), V{}) * width;
      return __builtin_convertvector(cell, V) < T(size) ? length * length : quiet_nan<V>();
    };
    int runs = 0;
    for (int i = 0; i < window_[0]; ++i) {
      const V left = load(left_ + first) - gap(first_x + i, at[0], x.size, width_x);
      for (int j = 0; j < window_[1]; ++j) {
        const V rest = left - gap(first_y + j, at[1], y.size, width_y);
        const V height = sqrt(rest) * z.scale;
        uint32_t touch = bits_of(rest >= 0) & first_bits(lanes);
        if (only_later_ && i == 0) touch &= bits_of(widened(first_y + j >= y.cell(at[1])));
        const Cells column = ((first_x + i) * y.size + first_y + j) * z.size;
        keep(runs_.lanes + runs, lane_numbers<int32_t>(), touch);
        keep(runs_.begins + runs, widened(column + z.cell(at[2] - height)), touch);
        keep(runs_.ends + runs, widened(column + z.cell(at[2] + height) + 1), touch);
        if ((runs += std::popcount(touch)) >= kMostRuns) test(std::exchange(runs, 0));
      }
    }
    test(runs);
    packer_.empty_lists(lanes);
  }

  static JAXOPS_INLINE void keep(int32_t* to, Words words, uint32_t bits) {
    store(to, only_lanes<int32_t>(words, bits));
  }
  static JAXOPS_INLINE Words widened(Cells cells) {
    Words words{};
    return std::memcpy(&words, &cells, sizeof cells), words;
  }

  // From cells to places. It drops the empty runs and sets the long ones aside, so that the loop
  // that tests them has little else to do. Returns how many heads and long runs there are.
  JAXOPS_INLINE std::pair<int, int> look_up(int runs) {
    const int32_t* const starts = columns_.starts;
    int32_t floors[kRoom];
    for (int r = 0; r < runs; ++r) {
      runs_.begins[r] = starts[runs_.begins[r]], runs_.ends[r] = starts[runs_.ends[r]];
      floors[r] = floors_[runs_.lanes[r]];
    }
    int heads = 0, long_runs = 0;
    for (int r = 0; r < runs; r += kLanes<int32_t>) {
      const Words begin = max(load(runs_.begins + r), load(floors + r));
      const Words end = min(max(load(runs_.ends + r), Words{}), Words{} + columns_.m);
      const Words lanes = load(runs_.lanes + r), length = end > begin ? end - begin : 0;
      const uint32_t has_rows = bits_of(end > begin) & first_bits(runs - r);
      const uint32_t is_long = bits_of(length > kLanes<T>) & has_rows;
      const Words among = (1 << min(length, Words{} + kLanes<T>)) - 1;
      keep(heads_.lanes + heads, lanes, has_rows), keep(heads_.begins + heads, begin, has_rows);
      keep(heads_.among + heads, among, has_rows), keep(long_.lanes + long_runs, lanes, is_long);
      keep(long_.begins + long_runs, begin, is_long), keep(long_.ends + long_runs, end, is_long);
      heads += std::popcount(has_rows), long_runs += std::popcount(is_long);
    }
    return {heads, long_runs};
  }

  __attribute__((noinline)) void test(int runs) {
    const auto [heads, long_runs] = look_up(runs);
    const T* const planes[] = {columns_.coordinates[0], columns_.coordinates[1],
                               columns_.coordinates[2]};
    BlockPacker<T>& packer = packer_;
    const V limit = splat<V>(limit_);
    const V back[] = {splat<V>(back_[0]), splat<V>(back_[1]), splat<V>(back_[2])};
    const auto test_vector = [&](uint32_t lane, uint32_t begin, uint32_t among) JAXOPS_LAMBDA {
      V state{};
      JAXOPS_UNROLL
      for (int c = 0; c < kColumnAxes; ++c) {
        const V point = load(planes[c] + begin);
        const V difference = (kMovesPoints ? point + back[c] : point) - queries_[c][lane];
        state = c ? fma(difference, difference, state) : difference * difference;
      }
      packer.add(lane, lane_numbers<int32_t>() + int(begin),
                 bits_at_most(state, kHasRadii ? splat<V>(limits_[lane]) : limit, among));
    };
    for (int r = 0; r < heads; ++r) test_vector(heads_.lanes[r], heads_.begins[r], heads_.among[r]);
    for (int r = 0; r < long_runs; ++r) {
      for (int begin = long_.begins[r] + kLanes<T>, end = long_.ends[r]; begin < end;
           begin += kLanes<T>)
        test_vector(long_.lanes[r], begin, first_bits(end - begin));
    }
  }

  const Columns<T>& columns_;
  const ColumnAxis<T> axes_[kColumnAxes];
  const T limit_, reach_;
  const T slack_;  // It makes a reach of a query's own radius.
  const bool only_later_;
  BlockPacker<T>& packer_;
  T ahead_[kColumnAxes], back_[kColumnAxes];  // An image's offset, shared out as in a Probe.
  int window_[2];                             // The columns that a query may touch, each way.

  QueryStrip<T> near_;
  T left_[QueryStrip<T>::kMost + kLanes<T>];  // The squared reach that each has left at the points.

  T queries_[kColumnAxes][kLanes<T>];
  T limits_[kLanes<T>];
  int32_t floors_[kLanes<T>];  // The first place that each may find.
  Runs runs_, long_;
  Heads heads_;
};

}  // namespace

template <class T>
void sweep(const Columns<T>& columns, T radius, const QueryStrip<T>& queries, const T* offset,
           bool only_later, BlockPacker<T>& packer) {
  if (queries.has_radii)
    return Sweep<T, true, true>(columns, radius, offset, only_later, packer).run(queries);
  if (offset[0] < 0 || offset[1] < 0 || offset[2] < 0)
    return Sweep<T, true, false>(columns, radius, offset, only_later, packer).run(queries);
  Sweep<T, false, false>(columns, radius, offset, only_later, packer).run(queries);
}

template void sweep(const Columns<float>&, float, const QueryStrip<float>&, const float*, bool,
                    BlockPacker<float>&);
template void sweep(const Columns<double>&, double, const QueryStrip<double>&, const double*, bool,
                    BlockPacker<double>&);

}  // namespace jaxops::cpu
