// A vector of neighbouring queries, which walk a tree together. So a leaf is a dense block of
// pairs.
#pragma once

#include <bit>

#include "cpu/pairs/formulas/measure.h"
#include "cpu/pairs/shares.h"
#include "cpu/tree/builder.h"
#include "cpu/tree/image_numbers.h"
#include "ops/space/walk.h"

namespace jaxops::cpu {

template <class T>
struct VectorBackend {
  using V = Vec<T>;
  using Keys = Vec<typename Format<T>::Signed>;
  static constexpr bool kRescalesExactly = true;  // See careful_lanes.

  template <class E>
  static JAXOPS_INLINE E read(const E* from) {
    return *from;
  }
  static JAXOPS_INLINE uint32_t bits(auto mask) { return bits_of(mask); }
  static JAXOPS_INLINE int count(uint32_t bits) { return std::popcount(bits); }
  static JAXOPS_INLINE V root(V state) { return sqrt(state); }
};

// Points of one image, each of which may be of use to some lanes.
template <class T>
struct Hits {
  static constexpr int kMost = Shares::kChunkRows;

  int count, code;
  Vec<T> states[kMost];
  uint32_t lanes[kMost];
  int32_t places[kMost], indices[kMost];  // In the tree, and among the points.

  // It orders the images of all points, by index and then by shift.
  int64_t label(int h) const { return label(h, code); }
  int64_t label(int h, int image) const { return int64_t{indices[h]} << 32 | image; }
};

template <class T>
class Group;

// What all the groups of a call share.
template <class T>
class Groups {
 public:
  Groups(const PairProblem& problem, const Space& space, Norm norm);

  // These put the queries in order, and must come first.
  Job stages() const { return builder_ ? builder_->stages() : Job{}; }

  // Calls visit(group) for the queries at some places in that order, counted through all batches.
  using Visit = std::function<void(Group<T>&)>;
  void for_each(int64_t begin, int64_t end, const Visit& visit) const;

  // The same for one of the tasks that have all of them.
  int64_t tasks() const { return volume(batches_) * ceil_div(n_, task_rows()); }
  void for_task(int64_t task, const Visit& visit) const;
  double vectors_of_pairs() const;  // A guess.

 private:
  friend Group<T>;

  bool queries_are_points() const;
  int64_t task_rows() const;

  const Axes batches_;
  const Space space_;
  const int n_, m_;
  const std::shared_ptr<const Measure<T>> measure_;
  const Ruler<T> ruler_;
  std::shared_ptr<TreeBuilder<T>> builder_;  // Null where a given order or the tree's serves.
};

template <class T>
class Group {
  using Backend = VectorBackend<T>;

 public:
  using V = Vec<T>;
  using Keys = typename Backend::Keys;
  using Take = std::function<void(const Hits<T>&)>;

  Group(const Groups<T>& groups, int64_t batch_number);
  void point_at(int begin, int end);
  int64_t place() const { return batch_number * groups_.n_ + first; }

  // Gives `take` the points that may beat the bar, a leaf at a time, so that it can lower the bar.
  void find_nearest(int64_t k, const Take& take);
  // If all the queries are stray: for each, the key that none of its distances is below.
  std::optional<Keys> keys_of_strays();
  // Gives it exactly the pairs within the radius, among the lanes in `wanted`.
  void find_within(const Take& take, uint32_t wanted = ~0u);

  void lower_bar(Keys keys, Keys indices) { bar_.set(groups_.ruler_, keys, indices); }

  // The distances of a hit's lanes, with the bits that measuring all pairs would give.
  JAXOPS_INLINE V distances(const Hits<T>& hits, int h) const {
    const Ruler<T>& ruler = groups_.ruler_;
    const V states = hits.states[h], found = ruler.norm == Norm::kEuclidean ? sqrt(states) : states;
    const uint32_t doubted =
        bits_of((states < ruler.least_state) | (states == infinity<V>())) & hits.lanes[h];
    return doubted && ruler.squares() ? repaired(found, states, hits.places[h]) : found;
  }

  const Batch batch;
  const int64_t batch_number;
  const Images images;
  ImageNumbers numbers;
  int first, count;        // Its place in its batch, and the lanes that have a query.
  int queries[kLanes<T>];  // Their indices.

 private:
  struct Image {
    int code;
    Pack<T, kMostAxes> offset;
  };

  Image image_of(int code) const;
  template <int kAxes, bool kMovesPoints, Norm kNorm>
  void walk_image(uint32_t lanes, const Herd<T>* herd, const Take& take);
  template <int kAxes, Norm kNorm>
  void walk(uint32_t lanes, const Herd<T>* herd, const Take& take);
  void walk(uint32_t lanes, const Herd<T>* herd, const Take& take);
  void hand_over(bool within, const Take& take);
  V repaired(V distances, V states, int place) const;

  const Groups<T>& groups_;
  const Tree<T> tree_;
  Pack<V, kMostAxes> unmoved_{};
  Probe<Backend> probe_;
  std::vector<Image> listed_;  // All of them, the unshifted one first, unless they are very many.
  Bar<Backend> bar_;
  Hits<T> hits_;
};

}  // namespace jaxops::cpu
