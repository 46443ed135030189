// A custom call to the CUDA kernels, whose last result is scratch.
#pragma once

#include "calls.h"
#include "common/check.h"
#include "cuda/copy.h"
#include "cuda/run.h"
#include "custom.h"
#include "targets/capacity.h"

namespace jaxops {

// CUDA loads a kernel at its first launch and may wait for the whole GPU to do so, which hangs
// beside a running collective. XLA initializes every call of a program before it executes any. So
// that stage goes through the call too, and loads the kernels that it would launch.
inline ffi::Error run_on_cuda(ffi::ExecutionStage stage, size_t target, CUstream_st* stream,
                              ffi::RemainingArgs args, ffi::RemainingRets rets,
                              ffi::Dictionary attributes) {
  const bool loading = stage == ffi::ExecutionStage::kInitialize;
  try {
    const XlaCall call(args, rets, attributes, 1);
    auto scratch = rets.get<ffi::AnyBuffer>(rets.size() - 1);
    check(scratch.has_value() && (*scratch)->element_type() == ffi::U8,
          "the last result must be scratch, of dtype uint8");
    if (target == kCapacityTarget) {
      if (!loading) check_capacity(call, std::bind_front(cuda::copy_and_wait, stream));
      return ffi::Error::Success();
    }
    const auto problem =
        target >= kCustomTarget
            ? make_custom_problem(target, call, cuda::current_device(stream).real_capability)
            : make_problem(target, call);
    if (problem) {
      cuda::Device device = cuda::current_device(stream);
      device.loading = loading;
      cuda::run_any(*problem, device,
                    cuda::Scratch((*scratch)->untyped_data(), (*scratch)->size_bytes()));
    }
    return ffi::Error::Success();
  } catch (const std::exception&) {
    return current_error(name_of(target));
  }
}

}  // namespace jaxops
