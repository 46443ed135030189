// The users' kernels that a module has been given, and how a call from XLA finds its own.
#pragma once

#include <compare>
#include <functional>
#include <string>

#include "calls.h"
#include "custom/problem.h"

namespace jaxops {

// One target serves all users' kernels. It is numbered after the built-in ones.
inline constexpr size_t kCustomTarget = kTargets;

inline std::string_view name_of(size_t target) {
  return target == kCustomTarget ? "elementwise" : target_name(target);
}

struct CustomKey {
  std::string digest;  // Of the definition. A program never holds the source itself.
  int order;
  bool float64;
  int capability;  // Of the GPU, or 0.

  auto operator<=>(const CustomKey&) const = default;
};

// The code must stay loaded for good.
void add_custom_kernel(const CustomKey& key, const CustomKernel& kernel);
void forget_custom_kernels();

// Lowering adds a kernel, but an exported program is not lowered again. So a call that misses asks
// this to add it, and gets back the reason if it cannot.
using CustomProvider = std::function<std::string(const CustomKey& key, const std::string& name)>;
void set_custom_provider(CustomProvider provider);

// Like make_problem.
std::optional<Problem> make_custom_problem(const XlaCall& call, int capability);

}  // namespace jaxops
