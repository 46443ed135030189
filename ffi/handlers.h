// What every nanobind module offers.
#pragma once

#include <nanobind/nanobind.h>

#include <utility>

#include "calls.h"

namespace jaxops {

// Gives a module `handlers`, from kernel names to capsules, and `ffi_version`. XLA's handlers are
// plain functions, so each target gets its own, around what kBind(target) makes.
template <auto kBind, size_t kCount>
void define_handlers(nanobind::module_& module) {
  nanobind::dict handlers;
  const auto define = [&]<size_t kTarget>() {
    XLA_FFI_Handler* handler = [](XLA_FFI_CallFrame* frame) {
      static const ffi::Ffi* bound = kBind(kTarget).release();
      return bound->Call(frame);
    };
    handlers[std::string(target_name(kTarget)).c_str()] =
        nanobind::capsule(reinterpret_cast<void*>(handler));
  };
  [&]<size_t... kTarget>(std::index_sequence<kTarget...>) {
    (define.template operator()<kTarget>(), ...);
  }(std::make_index_sequence<kCount>{});
  module.attr("handlers") = handlers;
  module.attr("ffi_version") = nanobind::make_tuple(XLA_FFI_API_MAJOR, XLA_FFI_API_MINOR);
}

}  // namespace jaxops
