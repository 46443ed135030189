// Argument checks. The FFI layer turns their exceptions into XLA errors.
#pragma once

#include <ostream>
#include <sstream>
#include <stdexcept>

#include "common/array.h"

namespace jaxops {

inline std::ostream& operator<<(std::ostream& out, Shape shape) {
  out << '(';
  for (size_t i = 0; i < shape.size(); ++i) out << (i ? ", " : "") << shape[i];
  return out << ')';
}

template <class... Parts>
void check(bool condition, const Parts&... message) {
  if (condition) return;
  std::ostringstream text;
  (text << ... << message);
  throw std::invalid_argument(text.str());
}

}  // namespace jaxops
