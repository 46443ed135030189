// Work on points in a few dimensions, by way of the tree of ops/space/tree.h.
#pragma once

#include "ops/space/probe.h"
#include "problems/pairs.h"

namespace jaxops {

struct TreeArrays {
  Operand rows, order, boxes, firsts;
};

// The results are the tree of the rows of y.
struct TreeProblem : PairProblem {
  Operand present;   // (m), boolean.
  Operand segments;  // (m), if any.
  TreeArrays tree;
  Operand columns;  // If they serve in all batches, the results are left unwritten.
};

// Queries, a tree, and what relates them.
struct Space {
  int d;
  Operand queries;  // (n, d)
  Operand radii;    // (n)
  int boxes = 1;    // If there are more, they are the segments'.
  Operand lattice;  // (boxes, d, d)
  Operand reaches;  // (boxes, d): see ops/space/images.h.
  TreeArrays tree;
  // As in ops/space/limits.h. They may be missing.
  Operand query_segments, point_segments, point_radii, node_radii;
  // (boxes, d, d), if results have their shifts, and the order of those, in another basis. Its row
  // a is the lattice's vector a in that basis.
  Operand basis;
  Operand order;  // (n), if the queries are to be taken in a given one.
  // As in problems/columns.h. Where they serve, the points have one segment and no radii of their
  // own, and the tree is not looked at.
  Operand columns;
  bool mutual = false;  // Whether the queries are the points, so that they have the same order.
};

enum class Search {
  kNearest,  // Each query's k nearest points, each by its nearest image.
  kWithin,   // The k nearest of the images within the radius, and the count of those.
  kPairs,    // All of those, by index and then by shift, in one list from the query's offset on.
};

struct SearchProblem : PairProblem {
  Search search;
  Norm norm;
  Space space;
  int64_t k;  // Per query, or for kPairs in all.
  // (n): each query's own index, or -1. That point is left out; within a radius, only unshifted.
  Operand excluded;
  bool half;  // Whether so is all that comes before it, by index and then by shift.
  // (n, omissions, 2), if any: more that a search within a radius leaves out. Each is a point's
  // index, or -1, and the number of one of its images.
  Operand omitted;
  int64_t omissions;
  // (n, d) and (m, d), if there is a lattice: the shifts that were taken off the rows beforehand,
  // in the basis of the results.
  Operand query_wraps, point_wraps;
  Operand offsets;  // (n + 1), for kPairs. The last is where the padding begins.

  // Results, in which what is missing has distance inf, index m and no shift.
  Operand distances, indices;
  Operand shifts;   // With d columns, or none.
  Operand counts;   // (n), unless for kPairs.
  Operand sources;  // For kPairs: each one's query.
};

// The queries are the points. The result (m) is the lowest index in each one's connected group.
struct ComponentsProblem : PairProblem {
  Space space;
  bool symmetric;  // Whether (i, j) is within its radius just if (j, i) is.
};

// The queries are the points. The result (segments, k) is each segment's farthest points, and then
// the index m.
struct FarthestProblem : PairProblem {
  Space space;
  int64_t segments, k;
  Operand firsts;  // (segments): the first of each. Any index but a point's stands for none.
};

}  // namespace jaxops
