// Farthest-point sampling. Each point has a gap: its distance to the nearest sample so far. A new
// sample can narrow only the gaps of the nodes that it is nearer to than their widest gap.
//
// The nodes are those of the tree that have a vector of rows, a vector of those, and so on. So one
// comparison decides among all of a node's children.
#include <vector>

#include "cpu/memory.h"
#include "cpu/tree/group.h"

namespace jaxops::cpu {
namespace {

// Of one segment. With kAxes, that is the number of coordinates.
template <class T, int kAxes>
class Sampler {
  using V = Vec<T>;
  using Key = typename Format<T>::Signed;
  using Keys = Vec<Key>;

 public:
  Sampler(const Groups<T>& groups, const Batch& batch, int32_t segment)
      : groups_(groups),
        tree_(groups.tree(batch)),
        part_(groups.limits(batch).part_of(tree_, segment, true)),
        rows_(batch.start<T>(groups.space().queries)) {
    const Images images = groups.images(batch, part_.box);
    images.for_each(true, [&](int code) {
      const Pack<T, kMostAxes> offset = groups.offset_of(images, code, batch, part_.box);
      Image& image = images_.emplace_back();
      for (int c = 0; c < d(); ++c)
        image.ahead[c] = max(offset[c], T(0)), image.back[c] = min(offset[c], T(0));
    });
    if (part_.regular.begin < part_.regular.end && images.count()) build();
  }

  std::vector<int32_t> sample(int first, int64_t k) {
    std::vector<int32_t> chosen{first};
    Widest widest{infinity<T>(), first};
    while (std::ssize(chosen) < k && !levels_.empty()) {
      sample_ = chosen.back();
      for (const Image& image : images_) {
        if (&image == &images_[0] || reaches(image, widest.gap)) widest = narrow(image);
      }
      if (!(widest.gap >= Format<T>::kLeast) || !tree_.has(widest.index)) break;
      chosen.push_back(widest.index);
    }
    if (std::ssize(chosen) < k) add_the_rest(chosen, k);
    return chosen;
  }

 private:
  struct Image {
    T ahead[kMostAxes], back[kMostAxes];  // Its offset, shared out as in a Probe.
  };
  struct Widest {
    T gap;
    Key index;  // The lowest that has it.
  };
  // A node has a lane for each child, or at the lowest level for each row. An empty lane has a gap
  // of 0, and coordinates of NaN.
  struct Node {
    T* first;

    T* gaps() const { return first; }
    Key* indices() const { return reinterpret_cast<Key*>(first + kLanes<T>); }
    T* sides(int c) const { return first + (2 + c) * kLanes<T>; }  // Its rows, or its boxes.
  };
  struct Level {
    int64_t stride;
    int lead;  // The empty lanes ahead of the first child.
    std::shared_ptr<T[]> values;

    Node operator[](int64_t node) const { return {values.get() + node * stride}; }
  };

  JAXOPS_INLINE int d() const { return kAxes ? kAxes : tree_.d; }

  void build() {
    int64_t first = part_.regular.begin, count = part_.regular.end - first;
    do {
      const int lead = count > kLanes<T> ? first % kLanes<T> : 0;
      const int64_t nodes = ceil_div(lead + count, kLanes<T>);
      const int64_t stride = (2 + d() * (levels_.empty() ? 1 : 2)) * kLanes<T>;
      levels_.push_back({stride, lead, allocate<T>(nodes * stride)});
      for (int64_t node = 0; node < nodes; ++node) {
        const Node to = levels_.back()[node];
        std::fill_n(to.first, stride, quiet_nan<T>());
        store(to.gaps(), V{}), store(to.indices(), Keys{} - 1);
        const int64_t top = node * kLanes<T> - lead;
        for (int lane = std::max<int64_t>(-top, 0);
             lane < std::min<int64_t>(count - top, kLanes<T>); ++lane)
          levels_.size() == 1 ? put_row(to, lane, first + top + lane)
                              : put_child(to, lane, top + lane);
      }
      first /= kLanes<T>, count = nodes;
    } while (count > 1);
    enclose(levels_.size() - 1, 0, box_);
  }

  JAXOPS_INLINE void put_row(Node node, int lane, int64_t place) const {
    const T* row = tree_.rows + place * d();
    const bool is_regular = tree_.has(tree_.order[place]) && row[0] == row[0];
    for (int c = 0; c < d(); ++c) node.sides(c)[lane] = row[c];
    if (is_regular) node.gaps()[lane] = infinity<T>(), node.indices()[lane] = tree_.order[place];
  }
  JAXOPS_INLINE void put_child(Node node, int lane, int64_t child) const {
    const int level = levels_.size() - 2;
    T box[2 * kMostAxes];
    enclose(level, child, box);
    for (int c = 0; c < 2 * d(); ++c) node.sides(c)[lane] = box[c];
    put(node, lane, widest_in(levels_[level][child]));
  }
  JAXOPS_INLINE void enclose(int level, int64_t number, T* box) const {
    const Node node = levels_[level][number];
    for (int c = 0; c < d(); ++c) {
      const V low = load(node.sides(c)), high = load(node.sides(level ? d() + c : c));
      const Pack<T, 2> range =
          range_of_lanes<T>({min(low, infinity<V>()), max(high, -infinity<V>())});
      box[c] = range[0], box[d() + c] = range[1];
    }
  }

  static JAXOPS_INLINE void put(Node node, int lane, Widest widest) {
    node.gaps()[lane] = widest.gap, node.indices()[lane] = widest.index;
  }
  static JAXOPS_INLINE Widest widest_in(Node node) {
    const V gaps = load(node.gaps());
    const T gap =
        merge_lanes<T>(Pack<V, 1>{gaps}, [](auto& a, auto b) { a[0] = max(a[0], b[0]); })[0];
    const uint32_t lanes = bits_of(gaps == gap);
    if (std::has_single_bit(lanes)) [[likely]]
      return {gap, node.indices()[std::countr_zero(lanes)]};
    const Keys tied = gaps == gap ? load(node.indices()) : kNoIndex;
    return {gap, range_of_lanes<Key>({tied, tied})[0]};
  }

  // Whether the sample's image may be nearer to a box than `gap`. In that unit, no square that
  // matters leaves the range.
  template <class U>
  JAXOPS_INLINE auto is_near(const Image& image, U gap, auto side) const {
    const U unit = 1 / gap;
    U sum{};
    for (int c = 0; c < d(); ++c) {
      const T at = rows_[int64_t{sample_} * d() + c] + image.back[c];
      const U beyond =
          max(max((side(c) - image.ahead[c]) - at, at - (side(d() + c) - image.ahead[c])), U{});
      sum = fma(beyond * unit, beyond * unit, sum);
    }
    return sum < 1 + Bar<VectorBackend<T>>::kSlack;
  }
  JAXOPS_INLINE bool reaches(const Image& image, T gap) const {
    return is_near(image, gap, [&](int c) { return box_[c]; });
  }

  Widest narrow(const Image& image) const {
    return levels_.size() == 1 ? narrow_rows(image, 0) : narrow_node(image, levels_.size() - 1, 0);
  }
  Widest narrow_node(const Image& image, int level, int64_t number) const {
    const Node node = levels_[level][number];
    const int64_t top = number * kLanes<T> - levels_[level].lead;
    const auto near = is_near(image, load(node.gaps()), [&](int c) { return load(node.sides(c)); });
    for_each_lane(near, [&](int lane) JAXOPS_LAMBDA {
      put(node, lane,
          level == 1 ? narrow_rows(image, top + lane) : narrow_node(image, level - 1, top + lane));
    });
    return widest_in(node);
  }

  // The rows are a Probe's queries, and the sample is its point.
  JAXOPS_INLINE Widest narrow_rows(const Image& image, int64_t number) const {
    const Node node = levels_[0][number];
    const T* const row = rows_ + int64_t{sample_} * d();
    V states{};
    for (int c = 0; c < d(); ++c) {
      const V difference = (row[c] + image.back[c]) - (load(node.sides(c)) - image.ahead[c]);
      states = fma(difference, difference, states);
    }
    const auto is_sample = load(node.indices()) == sample_;
    V distances = sqrt(states);
    if (groups_.doubts(states) & ~bits_of(is_sample)) [[unlikely]]
      distances = repaired(image, node, states);
    store(node.gaps(), is_sample ? V{} : min(distances, load(node.gaps())));
    return widest_in(node);
  }
  __attribute__((noinline)) V repaired(const Image& image, Node node, V states) const {
    Probe<VectorBackend<T>> probe{groups_.ruler(), d(), {}, {}};
    for (int c = 0; c < d(); ++c)
      probe.queries[c] = load(node.sides(c)) - image.ahead[c], probe.back[c] = image.back[c];
    return groups_.repaired(probe, sqrt(states), states, rows_ + int64_t{sample_} * d());
  }

  // Those that coincide with samples, and then those with NaN, each by index.
  void add_the_rest(std::vector<int32_t>& chosen, int64_t k) const {
    std::vector<int32_t> taken = chosen;
    std::ranges::sort(taken);
    std::vector<int64_t> rest;
    for (const auto [begin, end] : {part_.regular, part_.with_nan}) {
      for (int64_t place = begin; place < end; ++place) {
        const int32_t index = tree_.order[place];
        const int64_t has_nan = tree_.rows[place * d()] != tree_.rows[place * d()];
        if (tree_.has(index) && !std::ranges::binary_search(taken, index))
          rest.push_back(has_nan << 32 | index);
      }
    }
    const auto end = rest.begin() + std::min(k - std::ssize(chosen), std::ssize(rest));
    std::partial_sort(rest.begin(), end, rest.end());
    for (const int64_t key : std::span(rest.begin(), end)) chosen.push_back(uint32_t(key));
  }

  const Groups<T>& groups_;
  const Tree<T> tree_;
  const TreePart part_;
  const T* const rows_;  // In their own order.
  std::vector<Image> images_;
  std::vector<Level> levels_;  // From the rows up.
  T box_[2 * kMostAxes];
  int sample_;
};

template <class T>
void sample(const FarthestProblem& problem, const Groups<T>& groups, int64_t task) {
  const Batch batch = groups.batch(task / problem.segments);
  const int32_t segment = task % problem.segments;
  const int64_t first = batch[problem.firsts].index(segment);
  std::vector<int32_t> chosen;
  if (first >= 0 && first < problem.m) {
    chosen = problem.d == 3 ? Sampler<T, 3>(groups, batch, segment).sample(first, problem.k)
                            : Sampler<T, 0>(groups, batch, segment).sample(first, problem.k);
  }
  for (int64_t i = 0; i < problem.k; ++i)
    put_index(batch[problem.result].row(segment), i,
              i < std::ssize(chosen) ? chosen[i] : problem.m);
}

}  // namespace

Job plan(const FarthestProblem& given) {
  return visit_compute_type(given.compute, [&]<class T>(T) -> Job {
    const auto problem = std::make_shared<const FarthestProblem>(given);
    const auto groups = std::make_shared<const Groups<T>>(given, given.space, Norm::kEuclidean);
    const double instructions = 40.0 * groups->batch_count() * given.m + 1000.0 * given.result_size;
    return {{groups->batch_count() * given.segments, instructions,
             [=](int64_t task) { sample(*problem, *groups, task); }}};
  });
}

}  // namespace jaxops::cpu
