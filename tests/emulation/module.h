// The CUDA handlers, for XLA's CPU platform: what the modules of the emulation and of the PTX
// interpreter have in common.
#pragma once

#include <algorithm>

#include "cuda_call.h"
#include "cuda_watch.h"
#include "handlers.h"
#include "machine.h"

namespace jaxops::emulation {

inline std::unique_ptr<ffi::Ffi> bind(size_t target) {
  const auto handle = [target](ffi::RemainingArgs args, ffi::RemainingRets rets,
                               ffi::Dictionary attributes) {
    const std::lock_guard lock(machine.mutex);
    machine.memory.clear();
    const auto allow = [](ffi::AnyBuffer buffer) {
      machine.memory.emplace_back(static_cast<char*>(buffer.untyped_data()), buffer.size_bytes());
    };
    for (size_t i = 0; i < args.size(); ++i) {
      if (auto buffer = args.get<ffi::AnyBuffer>(i)) allow(*buffer);
    }
    for (size_t i = 0; i < rets.size(); ++i) {
      if (auto buffer = rets.get<ffi::AnyBuffer>(i)) {
        char* const result = static_cast<char*>((*buffer)->untyped_data());
        const auto operand = args.get<ffi::AnyBuffer>(i < args.size() ? i : 0);
        allow(**buffer);
        // What a kernel has not written reads as NaN, unless it works in place.
        if (!operand || operand->untyped_data() != result)
          std::fill_n(result, (*buffer)->size_bytes(), -1);
      }
    }
    // XLA's CPU platform has no initialize stage.
    using enum ffi::ExecutionStage;
    machine.loaded.clear(), machine.loads_lazily = false;
    ffi::Error error = run_on_cuda(kInitialize, target, nullptr, args, rets, attributes);
    if (error.success()) error = run_on_cuda(kExecute, target, nullptr, args, rets, attributes);
    machine.loads_lazily = true;
    return error;
  };
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(handle);
}

inline void define_module(nanobind::module_& module) {
  define_handlers<kCudaTargets, bind>(module);
  define_watch(module);
  module.def(
      "set_reversed",
      [](bool reversed) {
        const std::lock_guard lock(machine.mutex);
        machine.reversed = reversed;
      },
      "Runs blocks and threads from the last down.");
}

}  // namespace jaxops::emulation
