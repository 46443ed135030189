// jaxops15._cuda_emulated: the CUDA handlers, for XLA's CPU platform. It is for tests alone.
#include <cstring>

#include "cuda_call.h"
#include "faults.h"
#include "handlers.h"
#include "machine.h"

namespace jaxops {
namespace {

using emulation::machine;

std::unique_ptr<ffi::Ffi> bind(size_t target) {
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
        allow(**buffer);
        // What a kernel has not written reads as NaN.
        std::fill_n(static_cast<char*>((*buffer)->untyped_data()), (*buffer)->size_bytes(), -1);
      }
    }
    return run_on_cuda(target, nullptr, args, rets, attributes);
  };
  return ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(handle);
}

void set_reversed(bool reversed) {
  const std::lock_guard lock(machine.mutex);
  machine.reversed = reversed;
}

void set_device(int capability, int multiprocessors) {
  const std::lock_guard lock(machine.mutex);
  machine.capability = capability, machine.multiprocessors = multiprocessors;
}

nanobind::list take_launches() {
  const std::lock_guard lock(machine.mutex);
  nanobind::list launches;
  for (const emulation::Launch& l : std::exchange(machine.launches, {})) {
    launches.append(nanobind::make_tuple(l.kernel.c_str(), l.blocks, l.barriers, l.products));
  }
  return launches;
}

void commit_fault(const char* name) {
  const std::lock_guard lock(machine.mutex);
  cuda::commit_fault(name);
}

}  // namespace
}  // namespace jaxops

NB_MODULE(_cuda_emulated, module) {
  using namespace nanobind::literals;
  jaxops::define_handlers<jaxops::bind, jaxops::kCudaTargets>(module);
  module.def("set_reversed", jaxops::set_reversed, "Runs blocks and threads from the last down.");
  module.def("set_device", jaxops::set_device, "capability"_a = 90, "multiprocessors"_a = 1,
             "Chooses the GPU to imitate.");
  module.def(
      "take_launches", jaxops::take_launches,
      "(kernel, blocks, barriers, tensor-core products) of each launch since the last call.");
  module.def("commit_fault", jaxops::commit_fault, "Launches a kernel that is wrong on purpose.");
}
