// Each query's nearest among a few points, such as the centres of k-means, in one loop.
#pragma once

#include <functional>

#include "cpu/pairs/shares.h"

namespace jaxops::cpu {

// It stores a share's results, with the bits that tiles give. Or it returns false, because some
// query needs the general loop: it leaves out a point, or has a distance that is in doubt.
using Shortcut = std::function<bool(const Share&)>;

// Empty unless it serves the problem.
Shortcut nearest_of_few(const NeighbourProblem& problem);

}  // namespace jaxops::cpu
