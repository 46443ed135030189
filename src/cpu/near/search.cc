#include "cpu/near/search.h"

#include "cpu/near/sweep.h"
#include "cpu/quads.h"

namespace jaxops::cpu {

template <class T>
NearSearch<T>::NearSearch(const Groups<T>& of, int64_t number, std::optional<int32_t> segment)
    : groups(of),
      batch_number(number),
      batch(groups.batch(number)),
      columns(batch.start<int32_t>(groups.space().columns), groups.points()),
      tree(groups.tree(batch)),
      limits(groups.limits(batch)),
      part(part_of(segment)),
      images(groups.images(batch, part.box)),
      radius(groups.queries() ? limits.radius_of(0) : 0),
      queries_(groups.order(batch)) {}

template <class T>
TreePart NearSearch<T>::part_of(std::optional<int32_t> given) const {
  if (!columns) return limits.part_of(tree, given.value_or(0), false);
  const int32_t own = limits.point_segments[columns.index(0)], segment = given.value_or(own);
  return {segment, limits.box_of(segment), {0, segment == own ? tree.m : 0}, {}};
}

template <class T>
void NearSearch<T>::find(std::span<const Places> queries, Meeting meeting, const Take& take) const {
  if (!images.count() || part.regular.begin >= part.regular.end) return;
  if (!limits.query_radii.varies && !(radius >= 0)) return;
  BlockPacker<T> packer(take);
  columns ? by_columns(queries, meeting, packer) : by_tree(queries, meeting, packer);
  if (meeting == Meeting::kOnceAndItself) diagonal(queries, packer);
  packer.flush();
}

template <class T>
void NearSearch<T>::by_columns(std::span<const Places> queries, Meeting meeting,
                               BlockPacker<T>& packer) const {
  using V = Vec<T>;
  QueryStrip<T> strip;
  strip.has_radii = limits.query_radii.varies;
  const auto sweep_images = [&] {
    Pack<T, 2> ranges[kColumnAxes];
    for (int c = 0; c < kColumnAxes; ++c) {
      Pack<V, 2> range{infinity<V>(), -infinity<V>()};
      store(strip.coordinates[c] + strip.count, quiet_nan<V>());
      for (int i = 0; i < strip.count; i += kLanes<T>) {
        const V x = load(strip.coordinates[c] + i);
        range = {min(x, range[0]), max(x, range[1])};
      }
      ranges[c] = range_of_lanes<T>(range);
    }
    T widest = strip.has_radii ? 0 : radius;
    for (int i = 0; strip.has_radii && i < strip.count; ++i) widest = max(strip.radii[i], widest);
    for_images(meeting, [&](int code, const T* offset) {
      for (int g = 0; g < kColumnAxes; ++g) {  // Rounding is monotone, as in a Probe.
        const int c = columns.grid.axes[g];
        const T ahead = max(offset[c], T(0)), back = min(offset[c], T(0));
        const T gap = max((T(columns.grid.low[g]) + back) - (ranges[c][1] - ahead),
                          (ranges[c][0] - ahead) - (T(columns.grid.high[g]) + back));
        if (gap > widest) return;
      }
      packer.turn_to(code);
      const bool only_later = meeting != Meeting::kBothWays && code == images.centre();
      sweep(columns, widest, strip, offset, only_later, packer);
    });
    strip.count = 0;
  };

  for (auto [begin, end] : queries) {
    while (begin < end) {
      const int first = strip.count, count = std::min(end - begin, strip.kMost - first);
      for (int i = 0; i < count; i += kLanes<T>) {
        store(strip.places + first + i, lane_numbers<typename Format<T>::Signed>() + (begin + i));
        for (int c = 0; c < kColumnAxes; ++c) {
          store(strip.coordinates[c] + first + i,
                groups.space().mutual ? load(columns.coordinates[c] + begin + i) : V{});
        }
      }
      for (int i = 0; !groups.space().mutual && i < count; ++i) {
        const T* row = position(begin + i);
        for (int c = 0; c < tree.d; ++c) strip.coordinates[c][first + i] = row[c];
      }
      for (int i = 0; strip.has_radii && i < count; ++i)
        strip.radii[first + i] = radius_at(begin + i);
      begin += count;
      if ((strip.count += count) == strip.kMost) sweep_images();
    }
  }
  if (strip.count) sweep_images();
}

template <class T>
void NearSearch<T>::by_tree(std::span<const Places> queries, Meeting meeting,
                            BlockPacker<T>& packer) const {
  Group<T> group(groups, batch, part);
  group.meets_once = meeting != Meeting::kBothWays;
  int image = -1;
  const typename Group<T>::Take take = [&](const Hits<T>& hits) {
    if (std::exchange(image, hits.code) != hits.code)
      packer.empty_lists(group.count), packer.turn_to(image);
    const bool only_later = group.meets_once && image == images.centre();
    for (int h = 0; h < hits.count; h += kLanes<int32_t>) {
      const Vec<int32_t> places = load(hits.places + h, hits.count - h);
      const auto lanes = Vec<int32_t>(load(hits.lanes + h, hits.count - h));
      for (int lane = 0; lane < group.count; ++lane) {
        const auto is_later = places > (only_later ? group.first + lane : -1);
        packer.add(lane, places, bits_of((lanes << (31 - lane)) & is_later));
      }
    }
  };
  for (const Places places : queries) {
    group.for_vectors(places, [&] {
      for (int lane = 0; lane < group.count; ++lane) packer.aim(lane, group.first + lane);
      group.find_within(take);
      packer.empty_lists(group.count);
    });
  }
}

// With a tree, the lists also take the other norms.
template <class T>
void NearSearch<T>::measure(const NearBlock<T>& block, T* distances) const {
  using V = Vec<T>;
  const Pack<T, kMostAxes> offset = offset_of(block.image);
  const size_t stride = columns ? 1 : tree.d;
  Probe<VectorBackend<T>> probe{groups.ruler(), tree.d, {}, {}};
  Pack<V, kMostAxes> queries{}, points{};
  for (int first = 0; first < block.bundles * block.kBundle; first += kLanes<T>) {
    const T* rows[NearBlock<T>::kBundlesPerVector];
    for (int b = 0; b < block.kBundlesPerVector; ++b)
      rows[b] = position(block.queries[first / block.kBundle + b]);
    V states{}, widest{};
    for (int c = 0; c < tree.d; ++c) {
      const T* const axis = columns ? columns.coordinates[c] : tree.rows + c;
      points[c] = by_lanes<T>([&](int i) { return axis[block.points[first + i] * stride]; });
      queries[c] = by_lanes<T>([&](int i) { return rows[i / block.kBundle][c]; });
      const V difference = (points[c] + min(offset[c], T(0))) - (queries[c] - max(offset[c], T(0)));
      states = Ruler<T>::step(probe.ruler.norm, states, difference);
      widest = max(widest, abs(difference));
    }
    const V plain = groups.plain_distances(states);
    store(distances + first, plain);
    uint32_t doubted = groups.doubts(states) & bits_of(widest != 0);
    if (doubted) probe.move(queries, [&](int c) { return offset[c]; });
    for (; doubted; doubted &= doubted - 1) {
      const int lane = std::countr_zero(doubted);
      T row[kMostAxes];
      for (int c = 0; c < tree.d; ++c) row[c] = points[c][lane];
      Probe<VectorBackend<T>> alone = probe;
      for (int c = 0; c < tree.d; ++c) alone.queries[c] = splat<V>(probe.queries[c][lane]);
      distances[first + lane] =
          groups.repaired(alone, splat<V>(plain[lane]), splat<V>(states[lane]), row)[0];
    }
  }
}

template <class T>
void NearSearch<T>::diagonal(std::span<const Places> queries, BlockPacker<T>& packer) const {
  packer.turn_to(images.centre(), true);
  for (const auto [begin, end] : queries) {
    for (int place = begin; place < end; ++place) {
      const bool is_found =
          columns ? place < columns.grid.finite
                  : std::all_of(position(place), position(place) + tree.d, is_finite<T>);
      if (is_found) packer.add_itself(place);
    }
  }
}

template class NearSearch<float>;
template class NearSearch<double>;

}  // namespace jaxops::cpu
