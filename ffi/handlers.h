// What every nanobind module offers.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <type_traits>
#include <utility>

#include "calls.h"
#include "custom.h"

namespace jaxops {

// XLA's handlers are plain functions, so each target gets its own, around what kBind(target) makes.
template <auto kBind, size_t kTarget>
nanobind::capsule handler_for() {
  XLA_FFI_Handler* handler = [](XLA_FFI_CallFrame* frame) {
    static const ffi::Ffi* bound = kBind(kTarget).release();
    return bound->Call(frame);
  };
  return nanobind::capsule(reinterpret_cast<void*>(handler));
}

// A target's handlers by stage, as jax.ffi.register_ffi_target takes them.
template <size_t kTarget, auto kExecute, auto kInitialize>
nanobind::dict stages_of() {
  nanobind::dict stages;
  stages["execute"] = handler_for<kExecute, kTarget>();
  if constexpr (!std::is_null_pointer_v<decltype(kInitialize)>)
    stages["initialize"] = handler_for<kInitialize, kTarget>();
  return stages;
}

inline void define_custom_kernels(nanobind::module_& module) {
  module.def("add_custom_kernel", [](const std::string& digest, int order, bool float64,
                                     int capability, int arguments, int outputs, bool indexed,
                                     double instructions, uintptr_t entry, uintptr_t flat) {
    const CustomCode code{reinterpret_cast<const void*>(entry), reinterpret_cast<const void*>(flat),
                          instructions};
    add_custom_kernel({digest, order, float64, capability}, {arguments, outputs, indexed, code});
  });
  using namespace nanobind::literals;
  using Counts = std::pair<int64_t, int64_t>;
  module.def(
      "add_formula",
      [](const std::string& digest, int capability, uintptr_t entry, int reducer, bool float64,
         bool within, int64_t own, int64_t other, int64_t parameters, int64_t pairs, Counts for_own,
         Counts for_other, bool mutual, int64_t totals, int64_t deposits, int64_t deposited,
         int64_t scratch, double instructions) {
        add_formula(digest, capability,
                    {reinterpret_cast<const void*>(entry),
                     FormulaReducer(reducer),
                     float64,
                     within,
                     own,
                     other,
                     parameters,
                     pairs,
                     {for_own.first, for_own.second},
                     {for_other.first, for_other.second},
                     mutual,
                     totals,
                     deposits,
                     deposited,
                     scratch,
                     instructions});
      },
      "digest"_a, "capability"_a, "entry"_a, "reducer"_a, "float64"_a, "within"_a, "own"_a,
      "other"_a, "parameters"_a, "pairs"_a, "for_own"_a, "for_other"_a, "mutual"_a, "totals"_a,
      "deposits"_a, "deposited"_a, "scratch"_a, "instructions"_a);
  module.def("set_formula_provider", [](nanobind::callable function) {
    set_formula_provider([call = function.release()](const std::string& digest,
                                                     const std::string& steps, int capability) {
      const nanobind::gil_scoped_acquire gil;
      return nanobind::cast<std::string>(
          call(digest, nanobind::bytes(steps.data(), steps.size()), capability));
    });
  });
  // These references are never dropped: by the time that statics are destroyed, Python has gone.
  module.def("set_custom_provider", [](nanobind::callable function) {
    set_custom_provider([call = function.release()](const CustomKey& key, const std::string& name) {
      const nanobind::gil_scoped_acquire gil;
      return nanobind::cast<std::string>(
          call(name, key.digest, key.order, key.float64, key.capability));
    });
  });
}

// Gives a module `handlers`, from kernel names to stages, `ffi_version`, and `custom_handler`
// and `formula_handler` with the functions that give them users' code.
template <size_t kCount, auto kExecute, auto kInitialize = nullptr>
void define_handlers(nanobind::module_& module) {
  nanobind::dict handlers;
  [&]<size_t... kTarget>(std::index_sequence<kTarget...>) {
    ((handlers[std::string(target_name(kTarget)).c_str()] =
          stages_of<kTarget, kExecute, kInitialize>()),
     ...);
  }(std::make_index_sequence<kCount>{});
  module.attr("handlers") = handlers;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
  module.attr("custom_handler") = stages_of<kCustomTarget, kExecute, kInitialize>();
  module.attr("formula_handler") = stages_of<kFormulaTarget, kExecute, kInitialize>();
  define_custom_kernels(module);
}

}  // namespace jaxops
