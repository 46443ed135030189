// A vector of neighbouring queries of one segment, which walk a tree together. So a leaf is a dense
// block of pairs.
#pragma once

#include <bit>

#include "cpu/pairs/formulas/measure.h"
#include "cpu/pairs/shares.h"
#include "cpu/tree/builder.h"
#include "ops/space/cursor.h"
#include "ops/space/limits.h"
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
  int64_t label(int h) const { return int64_t{indices[h]} << 32 | code; }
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

  // Calls visit(group) for the queries of one of the tasks that have all of them.
  using Visit = std::function<void(Group<T>&)>;
  int64_t tasks() const { return volume(batches_) * ceil_div(n_, task_rows()); }
  void for_task(int64_t task, const Visit& visit) const;
  double vectors_of_pairs() const;  // A guess.

  // The index of the query at each place of one batch. It is not for mutual columns.
  struct Order {
    const int32_t* given;
    const typename Format<T>::Signed* built;
    int n;

    JAXOPS_INLINE int operator[](int place) const {
      return given ? query_of(given[place], n) : built[place];
    }
  };
  Order order(const Batch& batch) const;

  // Calls visit(places, segment) for each run of some queries that is of one segment.
  void for_segments(const Batch& batch, Places places, auto visit) const {
    const auto segments = limits(batch).query_segments;
    if (!segments.varies) return visit(places, segments[0]);
    const Order queries = order(batch);
    for (int begin = places.begin, end = begin; begin < places.end; begin = end) {
      const int32_t segment = segments[queries[begin]];
      while (++end < places.end && segments[queries[end]] == segment) continue;
      visit(Places{begin, end}, segment);
    }
  }

  // The distances of some states, and the lanes in which those may have left the range.
  using V = Vec<T>;
  JAXOPS_INLINE V plain_distances(V states) const {
    return ruler_.norm == Norm::kEuclidean ? sqrt(states) : states;
  }
  JAXOPS_INLINE uint32_t doubts(V states) const {
    return ruler_.squares() ? bits_of((states < ruler_.least_state) | (states == infinity<V>()))
                            : 0;
  }
  // Then these are the distances, from a probe's queries to a row.
  V repaired(const Probe<VectorBackend<T>>& probe, V distances, V states, const T* row) const;

  const Ruler<T>& ruler() const { return ruler_; }
  const Space& space() const { return space_; }
  int queries() const { return n_; }
  int points() const { return m_; }
  int64_t batch_count() const { return volume(batches_); }
  Batch batch(int64_t number) const { return Batch{}.moved(batches_, number); }
  Tree<T> tree(const Batch& batch) const;
  Limits<VectorBackend<T>, T> limits(const Batch& batch) const;
  Images images(const Batch& batch, int box) const;
  Pack<T, kMostAxes> offset_of(const Images& images, int code, const Batch& batch, int box) const;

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

  Group(const Groups<T>& groups, const Batch& batch, const TreePart& part);

  // Points it at each vector of some queries of its segment, and calls visit().
  void for_vectors(Places places, auto visit) {
    const bool are_many = places.end - places.begin > kLanes<T>;
    if (are_many) list_images();
    // A node of the queries' order begins at a multiple of a vector.
    for (int begin = places.begin; begin < places.end; begin += count)
      point_at(begin, are_many ? std::min<int64_t>(round_up(begin + 1, kLanes<T>), places.end)
                               : places.end),
          visit();
  }

  // Gives `take` the points that may beat the bar, a leaf at a time, so that it can lower the bar.
  void find_nearest(int64_t k, const Take& take);
  // If all the queries are stray: for each, the key that none of its distances is below.
  std::optional<Keys> keys_of_strays();
  // Gives it exactly the pairs within the radius.
  void find_within(const Take& take);
  // Gives it those among others, which is faster. Hits have only states and places, and lanes
  // without a query are NaN.
  void find_around(const Take& take);

  void lower_bar(Keys keys, Keys indices) { bar_.set(groups_.ruler_, keys, indices); }

  // The distances of a hit's lanes, with the bits that measuring all pairs would give.
  JAXOPS_INLINE V distances(const Hits<T>& hits, int h) const {
    return distances(hits.states[h], hits.places[h], hits.lanes[h]);
  }
  JAXOPS_INLINE V distances(V states, int64_t place, uint32_t lanes = ~0u) const {
    const V found = groups_.plain_distances(states);
    if (!(groups_.doubts(states) & lanes)) return found;
    return groups_.repaired(probe_, found, states, tree_.rows + place * tree_.d);
  }
  JAXOPS_INLINE int index(int place) const { return tree_.unmasked(tree_.order[place]); }

  // Hits have states, of which those below the least may have underflowed.
  static constexpr bool kHasStates = true;
  T least_state() const { return groups_.ruler_.least_state; }

  const Batch batch;
  const TreePart part;
  const Images images;
  int first, count;        // Its place in its batch, and the lanes that have a query.
  int queries[kLanes<T>];  // Their indices.
  // If the queries are the points: whether to skip what the other end of a pair finds too. That is
  // the images before the unshifted one, and in that one the leaves before the queries'.
  bool meets_once = false;

 private:
  struct Image {
    int code;
    Pack<T, kMostAxes> offset;
  };

  void point_at(int begin, int end);
  void list_images();
  Image image_of(int code) const {
    return {code, groups_.offset_of(images, code, batch, part.box)};
  }
  void enclose();
  template <int kAxes, bool kMovesPoints, Norm kNorm>
  void walk_image(uint32_t lanes, const Herd<T>* herd, const Take& take);
  template <int kAxes, Norm kNorm>
  void walk(uint32_t lanes, const Herd<T>* herd, const Take& take);
  void walk(uint32_t lanes, const Herd<T>* herd, const Take& take);
  void hand_over(bool within, const Take& take);

  const Groups<T>& groups_;
  const Tree<T> tree_;
  const Limits<Backend, T> limits_;
  T box_[2 * kMostAxes];  // Around its part of the tree.
  Spheres<V> spheres_{};
  Pack<V, kMostAxes> unmoved_{};
  Probe<Backend> probe_;
  std::vector<Image> listed_;  // All of them, the unshifted one first, unless they are very many.
  Bar<Backend> bar_;
  Hits<T> hits_;
  int whole_leaves_ = 0;  // For find_around: the most in a node whose rows are all handed over.
};

}  // namespace jaxops::cpu
