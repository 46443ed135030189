// The distances of pairs that share no tile, with the very bits that a tile would give them.
#pragma once

#include <span>

#include "cpu/pairs/formulas/distances.h"

namespace jaxops::cpu {

// A pair that the sieve could not rule out, with the bounds on its reach.
struct Suspect {
  int64_t point;
  int32_t query;
  float lower, upper;
  float distance;  // Once it is measured.
};

// For the metrics that the sieve serves. It uses this thread's scratch.
void measure_scattered(const NeighbourProblem& problem,
                       const Distances<float>::Constants& constants, bool of_products,
                       Matrix queries, Matrix points, std::span<Suspect> pairs);

}  // namespace jaxops::cpu
