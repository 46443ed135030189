// The traversal of a tree: it visits the leaves in which some lane could beat its bar.
#pragma once

#include "ops/space/bounds.h"

namespace jaxops {

// How lanes that look for their nearest points go on where they disagree about the nearer child.
// Most often they stay together. But where they lie far apart for the size of a node, one that
// follows the others would meet thousands of points before its own.
template <class T>
struct Herd {
  T extent;          // The longest side of the box around the lanes.
  int least_leaves;  // A smaller node is not worth parting for.
};

// Points that have radii of their own, which add to those of the lanes.
template <class V>
struct Spheres {
  V radii;                      // Of the lanes.
  const ScalarOf<V>* of_nodes;  // The greatest in each. Null if the points have none.
};

template <class Backend, class Probe>
class TreeWalk {
  using V = typename Backend::V;
  using Keys = typename Backend::Keys;
  using T = ScalarOf<V>;

 public:
  // The bar may fall while it goes. With a herd, the nearer child comes first.
  JAXOPS_INLINE TreeWalk(const Tree<T>& tree, const Probe& probe, const Bar<Backend>& bar,
                         const Herd<T>* herd, const Spheres<V>& spheres)
      : tree_(tree),
        probe_(probe),
        bar_(bar),
        herd_(herd),
        spheres_(spheres),
        strays_(Backend::bits(bounds().is_stray())) {}

  // Calls visit(first row, end row, lanes, high) for the leaves among some places. No state above
  // `high` is of use there. No lane meets a leaf twice. A node of up to `most_leaves` goes as one.
  JAXOPS_INLINE void run(Places places, uint32_t lanes, auto visit, int most_leaves = 1) const {
    if (places.begin >= places.end) return;
    const Places leaves{places.begin / kLeafRows, (places.end - 1) / kLeafRows + 1};
    const auto make = [&](int entry, int begin, int end, uint32_t among) {
      return measured(narrowed(Node{V{}, entry, begin, end, among}, leaves));
    };
    Node stack[kMostDepth * (sizeof(V) == sizeof(T) ? 1 : 2)];
    int depth = 0;
    for (Node node = make(0, 0, ceil_div(tree_.m, kLeafRows), lanes);;) {
      node.lanes = reaching(node);
      if (node.lanes && node.end - node.begin > most_leaves) {
        const int split = split_of(node.begin, node.end);
        Node near = make(2 * split, node.begin, split, node.lanes);
        Node far = make(2 * split + 1, split, node.end, node.lanes);
        if (herd_) {
          auto [agree, differ] = vote(near, far, node.lanes & ~strays_);
          const int lead = Backend::count(agree) - Backend::count(differ);
          if (lead < 0 || (lead == 0 && first_of(far) < first_of(near))) {
            const Node other = near;
            near = far, far = other, differ = agree;
          }
          if (sizeof(V) > sizeof(T) && differ && parts(node)) {
            stack[depth] = near, stack[depth++].lanes = differ;
            near.lanes &= ~differ;
          }
        }
        stack[depth] = far, depth += within(far) != 0;
        node = near;
        continue;
      }
      if (node.lanes) {
        const int first = node.begin * kLeafRows;
        const int rows = (most_leaves > 1 ? node.end - node.begin : 1) * kLeafRows;
        visit(max(first, places.begin), first + min(rows, places.end - first), node.lanes,
              spheres_.of_nodes ? high_in(node) : bar_.high);
      }
      if (depth == 0) return;
      node = stack[--depth];
    }
  }

 private:
  static constexpr int kMostDepth = 29;

  struct Node {
    V state;  // No row in it has a smaller one.
    int entry, begin, end;
    uint32_t lanes;
  };

  JAXOPS_INLINE Bounds<Backend, Probe> bounds() const { return {probe_}; }
  JAXOPS_INLINE const T* box_of(int entry) const {
    return tree_.boxes + int64_t{2} * entry * tree_.d;
  }
  JAXOPS_INLINE int32_t first_of(const Node& node) const {
    return Backend::read(tree_.firsts + node.entry);
  }

  // The lowest node that has all of this one's share of the leaves.
  static JAXOPS_INLINE Node narrowed(Node node, Places leaves) {
    while ((node.begin < leaves.begin || node.end > leaves.end) && node.end - node.begin > 1) {
      const int split = split_of(node.begin, node.end);
      if (split > leaves.begin && split < leaves.end) break;
      const bool is_second = split <= leaves.begin;
      node.entry = 2 * split + is_second;
      is_second ? node.begin = split : node.end = split;
    }
    return node;
  }
  JAXOPS_INLINE Node measured(Node node) const {
    node.state = probe_.to_box(box_of(node.entry));
    if (spheres_.of_nodes) node.lanes &= ~Backend::bits(node.state > high_in(node));
    return node;
  }
  JAXOPS_INLINE V high_in(const Node& node) const {
    return bar_.high_at(probe_.ruler,
                        spheres_.radii + Backend::read(spheres_.of_nodes + node.entry));
  }

  struct Votes {
    uint32_t for_first, for_second;
  };
  // The lanes to which each is the nearer. States that have both left the range do not tell.
  JAXOPS_INLINE Votes vote(const Node& first, const Node& second, uint32_t lanes) const {
    const auto compare = [](V a, V b, uint32_t among) {
      return Votes{Backend::bits(a < b) & among, Backend::bits(b < a) & among};
    };
    const Votes sure = compare(first.state, second.state, lanes);
    uint32_t tied = lanes & ~(sure.for_first | sure.for_second);
    if (!tied || !probe_.ruler.squares()) [[likely]]
      return sure;
    tied &= Backend::bits((first.state == 0) | (first.state == infinity<V>()));
    if (!tied) return sure;
    const auto roughly = [&](const Node& node) {
      return bounds().rough(probe_.widest_to_box(box_of(node.entry)));
    };
    const Votes rest = compare(roughly(first), roughly(second), tied);
    return {sure.for_first | rest.for_first, sure.for_second | rest.for_second};
  }

  JAXOPS_INLINE uint32_t within(const Node& node) const {
    return ~Backend::bits(node.state > bar_.high) & node.lanes;
  }
  JAXOPS_INLINE uint32_t reaching(const Node& node) const {
    const uint32_t lanes = within(node);
    if (!lanes || Backend::bits(node.state < bar_.low) & lanes & ~strays_) return lanes;
    return lanes & exactly(node);
  }

  // For ties, and for states that are out of range. This is what keeps duplicates and NaN fast.
  JAXOPS_INLINE uint32_t exactly(const Node& node) const {
    const T* box = box_of(node.entry);
    const Ruler<T>& ruler = probe_.ruler;
    const int32_t first = first_of(node);
    V bound = node.state;
    if (ruler.squares()) {
      const auto trusted = (bound >= ruler.least_state) & is_finite(4 * bound);
      if (ruler.norm == Norm::kEuclidean) bound = Backend::root(bound);
      if (node.lanes & ~strays_ & ~Backend::bits(trusted))
        bound = trusted ? bound : bounds().rescaled(box, node.state);
    }
    if (node.lanes & strays_) bound = bounds().is_stray() ? bounds().of_strays(box) : bound;
    if (Backend::read(box) > Backend::read(box + tree_.d)) bound = quiet_nan<V>();
    const Keys key = Candidate<T>::template keys_of<Keys>(bound);
    const auto beats = (key < bar_.key) | ((key == bar_.key) & (first <= bar_.index));
    return first == kNoIndex ? 0 : Backend::bits(beats);
  }

  JAXOPS_INLINE bool parts(const Node& node) const {
    if (node.end - node.begin < herd_->least_leaves) return false;
    const T* box = box_of(node.entry);
    T side = 0;
    for (int c = 0; c < tree_.d; ++c)
      side = max(Backend::read(box + tree_.d + c) - Backend::read(box + c), side);
    return side < 2 * herd_->extent;
  }

  const Tree<T> tree_;
  const Probe& probe_;
  const Bar<Backend>& bar_;
  const Herd<T>* const herd_;
  const Spheres<V>& spheres_;
  const uint32_t strays_;
};

}  // namespace jaxops
