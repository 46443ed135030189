// The target that fails if radius_pairs has too little room. It gives a back end no problem to
// solve: the handler reads the counts itself.
#pragma once

#include <functional>

#include "targets/call.h"

namespace jaxops {

// Copies bytes from the call's arrays to the host, or back. They have arrived when it returns.
using Copy = std::function<void(void* to, const void* from, size_t bytes)>;

// The result is the operand, an array of counts. Throws if one exceeds the attribute max_pairs.
void check_capacity(const Call& call, const Copy& copy);

}  // namespace jaxops
