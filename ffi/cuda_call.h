// A custom call to the CUDA kernels, whose last result is scratch.
#pragma once

#include "calls.h"
#include "common/check.h"
#include "cuda/copy.h"
#include "cuda/run.h"
#include "custom.h"
#include "targets/capacity.h"

namespace jaxops {

inline ffi::Error run_on_cuda(size_t target, CUstream_st* stream, ffi::RemainingArgs args,
                              ffi::RemainingRets rets, ffi::Dictionary attributes) {
  try {
    const XlaCall call(args, rets, attributes, 1);
    auto scratch = rets.get<ffi::AnyBuffer>(rets.size() - 1);
    check(scratch.has_value() && (*scratch)->element_type() == ffi::U8,
          "the last result must be scratch, of dtype uint8");
    if (target == kCapacityTarget) {
      check_capacity(call, std::bind_front(cuda::copy_and_wait, stream));
      return ffi::Error::Success();
    }
    const auto problem =
        target >= kCustomTarget
            ? make_custom_problem(target, call, cuda::current_device(stream).real_capability)
            : make_problem(target, call);
    if (problem) {
      cuda::run_any(*problem, cuda::current_device(stream),
                    cuda::Scratch((*scratch)->untyped_data(), (*scratch)->size_bytes()));
    }
    return ffi::Error::Success();
  } catch (const std::exception&) {
    return current_error(name_of(target));
  }
}

}  // namespace jaxops
