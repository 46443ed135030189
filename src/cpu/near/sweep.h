// Finds the pairs within a radius in columns.
#pragma once

#include "cpu/near/block.h"
#include "cpu/near/columns.h"

namespace jaxops::cpu {

// Some queries, with a vector of room after each axis's coordinates.
template <class T>
struct QueryStrip {
  static constexpr int kMost = 256;

  int count = 0;
  typename Format<T>::Signed places[kMost + kLanes<T>];
  T coordinates[kColumnAxes][kMost + kLanes<T>];
  bool has_radii = false;
  T radii[kMost + kLanes<T>];
};

// Gives the packer the pairs with the image of the points that lies at `offset`. With `only_later`,
// the queries are the points, and each finds only those at later places. If they have radii
// of their own, none exceeds `radius`.
//
// A pair's test has the very roundings of ops/space/probe.h.
template <class T>
void sweep(const Columns<T>& columns, T radius, const QueryStrip<T>& queries, const T* offset,
           bool only_later, BlockPacker<T>& packer);

}  // namespace jaxops::cpu
