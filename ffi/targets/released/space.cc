// The first version of the searches, which have no basis after the wraps.
#include "targets/space.h"

#include "targets/targets.h"

namespace jaxops {

std::optional<Problem> tree_neighbours_v1(const Call& call) {
  return read_neighbours(call, kWraps);
}
std::optional<Problem> tree_pairs_v1(const Call& call) { return read_pairs(call, kWraps); }

}  // namespace jaxops
