// One thread's query on its way through a tree.
#pragma once

#include "cuda/elements.h"
#include "cuda/walk.h"
#include "ops/space/limits.h"
#include "ops/space/walk.h"

#ifndef JAXOPS_KERNELS_ONLY
#include "problems/space.h"
#endif

namespace jaxops::cuda {

template <class T>
struct ThreadBackend {
  using V = T;
  using Keys = typename Format<T>::Signed;
  static constexpr bool kRescalesExactly = false;

  template <class E>
  static JAXOPS_DEVICE E read(const E* from) {
    return load(from);
  }
  static JAXOPS_DEVICE uint32_t bits(bool holds) { return holds; }
  static JAXOPS_DEVICE int count(uint32_t bits) { return bits; }
  static JAXOPS_DEVICE T root(T state) {
    if constexpr (sizeof(T) == 4) {
      return trusted_sqrt(state);
    } else {
      return sqrt(state);
    }
  }
};

// A Space, as a kernel's argument. Its arrays have the first of a Walk's offsets, in this order.
template <class T>
struct SpaceArrays {
  enum {
    kQueries,
    kRadii,
    kLattice,
    kReaches,
    kRows,
    kOrder,
    kBoxes,
    kFirsts,
    kQuerySegments,
    kPointSegments,
    kPointRadii,
    kNodeRadii,
    kCount
  };

  const T *queries, *lattice;
  const int32_t* reaches;
  Tree<T> tree;
  Limits<ThreadBackend<T>, T> limits;
  Ruler<T> ruler;
  int n;

  JAXOPS_DEVICE Limits<ThreadBackend<T>, T> limits_at(const auto& at) const {
    auto own = limits;
    own.query_segments.values += at[kQuerySegments], own.query_radii.values += at[kRadii];
    own.point_segments.values += at[kPointSegments], own.point_radii.values += at[kPointRadii];
    own.node_radii += at[kNodeRadii];
    return own;
  }

#ifndef JAXOPS_KERNELS_ONLY
  static SpaceArrays of(const PairProblem& problem, const Space& space, Norm norm) {
    const auto reals = [](const Operand& of) { return static_cast<const T*>(of.first.data); };
    const auto wholes = [](const Operand& of) {
      return static_cast<const int32_t*>(of.first.data);
    };
    T least_state = 0;
    visit_distance<T>(problem.metric, [&](const auto& metric) {
      least_state = Trust<T>(metric, space.d).least_sum;
    });
    const TreeArrays& tree = space.tree;
    return {reals(space.queries),
            reals(space.lattice),
            wholes(space.reaches),
            {reals(tree.rows), wholes(tree.order), reals(tree.boxes), wholes(tree.firsts),
             int(problem.m), space.d},
            {{wholes(space.query_segments), space.query_segments.stride != 0},
             {wholes(space.point_segments), space.point_segments.stride != 0},
             {reals(space.radii), space.radii.stride != 0},
             {reals(space.point_radii), space.point_radii.stride != 0},
             reals(space.node_radii),
             space.boxes},
            {norm, least_state},
            int(problem.n)};
  }
  // The slots of its arrays, and then those of the others.
  static std::vector<int> slots(const Space& space, std::initializer_list<Operand> others) {
    std::vector<int> slots;
    const TreeArrays& tree = space.tree;
    for (const Operand& array :
         {space.queries, space.radii, space.lattice, space.reaches, tree.rows, tree.order,
          tree.boxes, tree.firsts, space.query_segments, space.point_segments, space.point_radii,
          space.node_radii})
      slots.push_back(array.slot);
    for (const Operand& array : others) slots.push_back(array.slot);
    return slots;
  }
#endif
};

template <class T>
class Walker {
  using Backend = ThreadBackend<T>;
  using Arrays = SpaceArrays<T>;

 public:
  // The query to take in this place. Queries that are as many as the points are most often those,
  // whose order in the tree then keeps a warp's threads together. Any order is right.
  static JAXOPS_DEVICE int query_at(const Arrays& space, const auto& at, int place) {
    const Tree<T>& tree = space.tree;
    return space.n == tree.m ? tree.unmasked(load(tree.order + at[Arrays::kOrder] + place)) : place;
  }

  JAXOPS_DEVICE Walker(const Arrays& space, const auto& at, int query, bool nearest = false)
      : tree_{space.tree.rows + at[Arrays::kRows],
              space.tree.order + at[Arrays::kOrder],
              space.tree.boxes + at[Arrays::kBoxes],
              space.tree.firsts + at[Arrays::kFirsts],
              space.tree.m,
              space.tree.d},
        limits_(space.limits_at(at)),
        part_(limits_.part_of(tree_, limits_.query_segments[query], nearest)),
        lattice_(space.lattice + at[Arrays::kLattice] + box() * tree_.d * tree_.d),
        probe_{space.ruler, tree_.d, {}, {}},
        query(query),
        images(tree_.d, [&](int c) {
          return load(space.reaches + at[Arrays::kReaches] + box() * tree_.d + c);
        }) {
    const T* row = space.queries + at[Arrays::kQueries] + int64_t{query} * tree_.d;
    probe_.for_axes([&](int c) { unmoved_[c] = load(row + c); });
  }

  JAXOPS_DEVICE int64_t box() const { return part_.box; }
  JAXOPS_DEVICE void lower_bar(Candidate<T> to) { bar_.set(probe_.ruler, to.key, to.index); }

  // Calls take(candidate) for each point of an image that may beat the bar. For a bar at the
  // radius, those are exactly the points within it.
  JAXOPS_DEVICE void find(int code, bool nearer_first, auto take) {
    const Herd<T> alone{};
    probe_.move(unmoved_, [&](int c) { return probe_.offset_of(images, code, lattice_, c); });
    const bool is_stray = Bounds<Backend, Probe<Backend>>{probe_}.is_stray();
    if (nearer_first && is_stray && code != images.centre()) return;
    const auto visit = [&](int first, int end, uint32_t, T high) {
      JAXOPS_NO_UNROLL
      for (int place = first; place < end; ++place) {
        const T* row = tree_.rows + int64_t{place} * tree_.d;
        const T state = probe_.to_row(row);
        if (state > high) continue;
        const int32_t index = load(tree_.order + place);
        const T length = distance(row, state);
        const Candidate<T> found = Candidate<T>::at(length, index);
        if (!tree_.has(index) || found.key > bar_.key) continue;
        if (!spheres_.of_nodes || length <= spheres_.radii + limits_.point_radii[index])
          take(found);
      }
    };
    const TreeWalk walk(tree_, probe_, bar_, nearer_first ? &alone : nullptr, spheres_);
    JAXOPS_NO_UNROLL
    for (int turn = 0; turn <= nearer_first; ++turn)
      walk.run(turn ? part_.with_nan : part_.regular, 1, visit);
  }

  // Returns whether anything can be within it.
  JAXOPS_DEVICE bool aim_at_radius() {
    if (part_.regular.begin >= part_.regular.end) return false;
    const T radius = limits_.radius_of(query);
    spheres_ = {radius, limits_.point_radii.varies ? limits_.node_radii : nullptr};
    lower_bar(
        Candidate<T>::at(spheres_.of_nodes ? radius + load(spheres_.of_nodes) : radius, kNoIndex));
    return radius >= 0;
  }

 private:
  // It has the bits that the direct kernels give.
  JAXOPS_DEVICE T distance(const T* row, T state) const {
    const Ruler<T>& ruler = probe_.ruler;
    const bool roots = ruler.norm == Norm::kEuclidean;
    if (!ruler.squares() || !(state < ruler.least_state || state == infinity<T>()))
      return roots ? Backend::root(state) : state;
    const T scale = probe_.widest_to_row(row);
    if (scale == 0 || !is_finite(scale)) return scale;
    Pack<T, kMostAxes / kRun> runs{};
    probe_.for_axes([&](int c) {
      runs[c / kRun] =
          Ruler<T>::step(Norm::kSquared, runs[c / kRun], probe_.difference(row, c) / scale);
    });
    return roots ? sqrt(runs[0] + runs[1]) * scale : (runs[0] + runs[1]) * scale * scale;
  }

  const Tree<T> tree_;
  const Limits<Backend, T> limits_;
  const TreePart part_;
  const T* const lattice_;
  Spheres<T> spheres_{};
  Pack<T, kMostAxes> unmoved_{};
  Probe<Backend> probe_;
  Bar<Backend> bar_;

 public:
  const int query;
  const Images images;
};

}  // namespace jaxops::cuda
