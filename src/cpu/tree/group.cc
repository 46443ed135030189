#include "cpu/tree/group.h"

#include "cpu/plan.h"
#include "cpu/rows/split.h"

namespace jaxops::cpu {

template <class T>
Groups<T>::Groups(const PairProblem& problem, const Space& space, Norm norm)
    : batches_(problem.batches),
      space_(space),
      n_(problem.n),
      m_(problem.m),
      measure_(Measure<T>::of(problem.metric)),
      ruler_{norm, measure_->trust.least_sum} {
  if (n_ == 0 || space.order || space.mutual || (!space.columns && queries_are_points())) return;
  builder_ =
      std::make_shared<TreeBuilder<T>>(partition(batches_, space.queries.slot).kept, space.queries,
                                       Operand{}, space.query_segments, n_, space.d);
}

template <class T>
Tree<T> Groups<T>::tree(const Batch& batch) const {
  return {batch.start<T>(space_.tree.rows),
          batch.start<int32_t>(space_.tree.order),
          batch.start<T>(space_.tree.boxes),
          batch.start<int32_t>(space_.tree.firsts),
          m_,
          space_.d};
}

template <class T>
Limits<VectorBackend<T>, T> Groups<T>::limits(const Batch& batch) const {
  const auto per_row = [&]<class E>(const Operand& operand, E) {
    return PerRow<VectorBackend<T>, E>{batch.start<E>(operand), operand.stride != 0};
  };
  return {per_row(space_.query_segments, 0), per_row(space_.point_segments, 0),
          per_row(space_.radii, T()),        per_row(space_.point_radii, T()),
          batch.start<T>(space_.node_radii), space_.boxes};
}

template <class T>
Images Groups<T>::images(const Batch& batch, int box) const {
  return {space_.d, [&](int c) { return batch[space_.reaches].template as<int32_t>()[box][c]; }};
}

template <class T>
Pack<T, kMostAxes> Groups<T>::offset_of(const Images& images, int code, const Batch& batch,
                                        int box) const {
  const Probe<VectorBackend<T>> probe{{}, space_.d, {}, {}};
  const T* lattice = batch[space_.lattice].template as<T>()[box];
  Pack<T, kMostAxes> offset{};
  probe.for_axes([&](int c) { offset[c] = probe.offset_of(images, code, lattice, c); });
  return offset;
}

template <class T>
auto Groups<T>::order(const Batch& batch) const -> Order {
  if (builder_) return {nullptr, builder_->order(batch), n_};
  const bool is_given = space_.order && !space_.mutual;
  return {batch.start<int32_t>(is_given ? space_.order : space_.tree.order), nullptr, n_};
}

// Any order is right, so a sample will do.
template <class T>
bool Groups<T>::queries_are_points() const {
  constexpr int kSamples = 16;
  // Points are kept apart by the sizes of their radii, which helps only queries that have such too.
  if (n_ != m_ || (space_.point_radii.stride && !space_.radii.stride)) return false;
  const Tree<T> tree = this->tree({});
  const T* queries = Batch{}.start<T>(space_.queries);
  for (int64_t s = 0; s < kSamples; ++s) {
    const int64_t place = s * m_ / kSamples, index = tree.unmasked(tree.order[place]);
    const T coordinate = tree.rows[place * tree.d];
    if (coordinate == coordinate && coordinate != queries[index * tree.d]) return false;
  }
  return true;
}

// Tasks are many, since the density of points decides how long each takes.
template <class T>
int64_t Groups<T>::task_rows() const {
  return round_up(ceil_div(volume(batches_) * std::max(n_, 1), 8 * kEnoughTasks), kLanes<T>);
}

template <class T>
void Groups<T>::for_task(int64_t task, const Visit& visit) const {
  const int64_t rows = task_rows(), per_batch = ceil_div(n_, rows);
  const int64_t first = task % per_batch * rows, end = std::min<int64_t>(first + rows, n_);
  const Batch own = batch(task / per_batch);
  for_segments(own, {int(first), int(end)}, [&](Places places, int32_t segment) {
    Group<T> group(*this, own, limits(own).part_of(tree(own), segment, true));
    group.for_vectors(places, [&] { visit(group); });
  });
}

template <class T>
double Groups<T>::vectors_of_pairs() const {
  return double(volume(batches_)) * ceil_div(n_, kLanes<T>) * std::min(m_, 1000);
}

template <class T>
Group<T>::Group(const Groups<T>& groups, const Batch& own_batch, const TreePart& own_part)
    : batch(own_batch),
      part(own_part),
      images(groups.images(batch, part.box)),
      groups_(groups),
      tree_(groups.tree(batch)),
      limits_(groups.limits(batch)),
      probe_{groups.ruler_, tree_.d, {}, {}} {
  if (tree_.m) enclose();
}

// A small segment shares its nodes with others, so their boxes would rule out few of its images.
template <class T>
void Group<T>::enclose() {
  constexpr int kMostEnclosed = 512;
  const auto [begin, end] = part.regular;
  const int d = tree_.d;
  std::copy_n(tree_.boxes, 2 * d, box_);
  if (!limits_.point_segments.varies || images.count() == 1 || end - begin > kMostEnclosed) return;
  for (int c = 0; c < d; ++c) {
    T low = infinity<T>(), high = -low;
    for (int64_t place = begin; place < end; ++place)
      low = min(tree_.rows[place * d + c], low), high = max(tree_.rows[place * d + c], high);
    box_[c] = low, box_[d + c] = high;
  }
}

template <class T>
void Group<T>::list_images() {
  constexpr int kMostListed = 1 << 12;
  if (!listed_.empty() || images.centre() > kMostListed) return;
  images.for_each(true, [&](int code) { listed_.push_back(image_of(code)); });
}

template <class T>
void Group<T>::point_at(int begin, int end) {
  first = begin, count = end - begin;
  const auto order = groups_.order(batch);
  const Strided<T> rows = batch[groups_.space_.queries].template as<T>();
  for (int lane = 0; lane < kLanes<T>; ++lane) {
    queries[lane] = order[first + std::min(lane, count - 1)];
    for (int c = 0; c < tree_.d; ++c) unmoved_[c][lane] = rows[queries[lane]][c];
  }
}

template <class T>
void Group<T>::find_nearest(int64_t k, const Take& take) {
  T extent = 0;
  for (int c = 0; c < tree_.d; ++c) {
    const Pack<T, 2> range = range_of_lanes<T>({unmoved_[c], unmoved_[c]});
    extent = max(range[1] - range[0], extent);
  }
  const Herd<T> herd{extent, int(std::min<int64_t>(16 + k / 2, kNoIndex))};
  walk((1u << count) - 1, &herd, take);
}

template <class T>
auto Group<T>::keys_of_strays() -> std::optional<Keys> {
  probe_.queries = unmoved_;
  if (any(~Bounds<Backend, Probe<Backend>>{probe_}.is_stray())) return std::nullopt;
  return Candidate<T>::template keys_of<Keys>(probe_.has_nan() ? quiet_nan<V>() : infinity<V>());
}

template <class T>
void Group<T>::find_within(const Take& take) {
  if (part.regular.begin >= part.regular.end) return;
  V radii = splat<V>(limits_.radius_of(queries[0]));
  for (int lane = 1; limits_.query_radii.varies && lane < kLanes<T>; ++lane)
    radii[lane] = limits_.radius_of(queries[lane]);
  spheres_ = {radii, limits_.point_radii.varies ? limits_.node_radii : nullptr};
  const V widest = spheres_.of_nodes ? radii + *spheres_.of_nodes : radii;
  lower_bar(Candidate<T>::template keys_of<Keys>(widest), Keys{} + kNoIndex);
  probe_.queries = unmoved_;
  walk(first_bits(count) & bits_of(radii >= 0) & ~bits_of(probe_.has_nan()), nullptr, take);
}

// Larger nodes have more rows that are too far, and spare the tests of their children. So they grow
// by a leaf for every so many rows that the queries before these have met.
template <class T>
void Group<T>::find_around(const Take& take) {
  constexpr int kRowsPerLeaf = 128, kMostLeaves = Hits<T>::kMost / kLeafRows;
  unmoved_[0] = lane_numbers<T>() < T(count) ? unmoved_[0] : quiet_nan<V>();
  whole_leaves_ = std::max(whole_leaves_, 1);
  int64_t rows = 0;
  find_within([&](const Hits<T>& hits) { rows += hits.count, take(hits); });
  whole_leaves_ = std::min<int64_t>(1 + rows / kRowsPerLeaf, kMostLeaves);
}

template <class T>
void Group<T>::walk(uint32_t lanes, const Herd<T>* herd, const Take& take) {
  using enum Norm;
  if (groups_.ruler_.norm == kCityblock) return walk<0, kCityblock>(lanes, herd, take);
  if (groups_.ruler_.norm == kChebyshev) return walk<0, kChebyshev>(lanes, herd, take);
  if (tree_.d == 2) return walk<2, kSquared>(lanes, herd, take);
  if (tree_.d == 3) return walk<3, kSquared>(lanes, herd, take);
  walk<0, kSquared>(lanes, herd, take);
}

template <class T>
template <int kAxes, Norm kNorm>
void Group<T>::walk(uint32_t lanes, const Herd<T>* herd, const Take& take) {
  probe_.queries = unmoved_;
  const uint32_t strays = bits_of(Bounds<Backend, Probe<Backend>>{probe_}.is_stray());
  const uint32_t in_other_images = herd ? lanes & ~strays : lanes;
  const auto visit = [&](const Image& image) {
    if (meets_once && image.code < images.centre()) return;
    const uint32_t wanted = image.code == images.centre() ? lanes : in_other_images;
    Probe<Backend, kAxes, true, kNorm> probe{probe_.ruler, kAxes ? kAxes : tree_.d, {}, {}};
    probe.move(unmoved_, [&](int c) { return image.offset[c]; });
    if (!(~bits_of(probe.to_box(box_) > bar_.high) & wanted)) return;
    bool moves_points = kAxes == 0;
    probe.for_axes([&](int c) {
      probe_.queries[c] = probe.queries[c], probe_.back[c] = probe.back[c];
      moves_points |= probe.back[c] != 0;
    });
    hits_.code = image.code;
    moves_points ? walk_image<kAxes, true, kNorm>(wanted, herd, take)
                 : walk_image<kAxes, kAxes == 0, kNorm>(wanted, herd, take);
  };
  if (tree_.m == 0) return;
  if (listed_.empty()) images.for_each(true, [&](int code) { visit(image_of(code)); });
  for (const Image& image : listed_) visit(image);
}

template <class T>
template <int kAxes, bool kMovesPoints, Norm kNorm>
void Group<T>::walk_image(uint32_t wanted, const Herd<T>* herd, const Take& take) {
  Probe<Backend, kAxes, kMovesPoints, kNorm> probe{probe_.ruler, kAxes ? kAxes : tree_.d, {}, {}};
  probe.for_axes(
      [&](int c) { probe.queries[c] = probe_.queries[c], probe.back[c] = probe_.back[c]; });
  Tree<T> tree = tree_;
  tree.d = probe.d;
  int found = 0;
  Places regular = part.regular;
  if (meets_once && hits_.code == images.centre()) regular.begin = std::max(regular.begin, first);
  const int whole_leaves = whole_leaves_;
  const auto flush = [&] {
    hits_.count = std::exchange(found, 0);
    whole_leaves ? take(hits_) : hand_over(!herd, take);
  };
  const auto visit = [&](int first, int end, uint32_t lanes, V high) JAXOPS_LAMBDA {
    const T* rows = tree.rows + int64_t{first} * probe.d;
    if (whole_leaves) {
      if (found + (end - first) > Hits<T>::kMost) flush();
#pragma GCC unroll 4
      for (int place = first; place < end; ++place, ++found, rows += probe.d)
        hits_.states[found] = probe.to_row(rows), hits_.places[found] = place;
      return;
    }
    // All are measured before any is stored, since a store's place depends on those before it.
    V states[kLeafRows];
    if (end - first == kLeafRows) [[likely]] {
      JAXOPS_UNROLL
      for (int i = 0; i < kLeafRows; ++i) states[i] = probe.to_row(rows + i * probe.d);
    } else {
      for (int i = 0; i < kLeafRows; ++i)
        states[i] = probe.to_row(rows + std::min(i, end - first - 1) * probe.d);
    }
    JAXOPS_UNROLL
    for (int i = 0; i < kLeafRows; ++i) {
      const uint32_t near = ~bits_of(states[i] > high) & lanes;
      hits_.states[found] = states[i], hits_.lanes[found] = near, hits_.places[found] = first + i;
      found += (near != 0) & (i < end - first);
    }
    if (found > (herd ? 0 : Hits<T>::kMost - kLeafRows)) flush();
  };
  const TreeWalk walk(tree, probe, bar_, herd, spheres_);
#pragma GCC unroll 1
  for (int turn = 0; turn < 2; ++turn)
    walk.run(turn ? part.with_nan : regular, wanted, visit, std::max(whole_leaves, 1));
  if (found) flush();
}

template <class T>
void Group<T>::hand_over(bool within, const Take& take) {
  const V low = bar_.low;
  for (int h = 0; h < hits_.count; ++h) {
    const int32_t index = tree_.order[hits_.places[h]];
    hits_.indices[h] = tree_.has(index) ? index : 0, hits_.lanes[h] &= -uint32_t{tree_.has(index)};
    if (spheres_.of_nodes) {
      const V radii = spheres_.radii + limits_.point_radii[hits_.indices[h]];
      hits_.lanes[h] &= bits_of(distances(hits_, h) <= radii);
    } else if (within && hits_.lanes[h] & ~bits_of(hits_.states[h] < low)) [[unlikely]] {
      hits_.lanes[h] &= bits_of(distances(hits_, h) <= bit_cast<V>(bar_.key));
    }
  }
  take(hits_);
}

template <class T>
auto Groups<T>::repaired(const Probe<VectorBackend<T>>& probe, V distances, V states,
                         const T* row) const -> V {
  if (!any((probe.widest_to_row(row) != 0) & (states == 0)) &&
      !any((states != 0) & measure_->trust.doubts(Pack<V, 1>{states}))) {
    return distances;
  }
  T moved[kMostAxes], sums[kLanes<T>], found[kLanes<T>];
  for (int c = 0; c < probe.d; ++c) moved[c] = row[c] + probe.back[c];
  store(sums, states), store(found, distances);
  const T* queries = reinterpret_cast<const T*>(&probe.queries);
  measure_->repair({{moved, 0}, queries, nullptr, probe.d, {sums, 0}, 0}, kLanes<T>, true, found);
  return load(found);
}

template class Groups<float>;
template class Groups<double>;
template class Group<float>;
template class Group<double>;

}  // namespace jaxops::cpu
