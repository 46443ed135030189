// jaxops15._cuda: the CUDA handlers. Importing it makes no CUDA call, so it needs no driver.
#include "cuda_call.h"
#include "handlers.h"

namespace jaxops {
namespace {

std::unique_ptr<ffi::Ffi> bind(size_t target) {
  const auto handle = [target](CUstream_st* stream, ffi::RemainingArgs args,
                               ffi::RemainingRets rets, ffi::Dictionary attributes) {
    return run_on_cuda(target, stream, args, rets, attributes);
  };
  return ffi::Ffi::Bind()
      .Ctx<ffi::PlatformStream<CUstream_st*>>()
      .RemainingArgs()
      .RemainingRets()
      .Attrs()
      .To(handle, {ffi::Traits::kCmdBufferCompatible});
}

}  // namespace
}  // namespace jaxops

NB_MODULE(_cuda, module) { jaxops::define_handlers<jaxops::bind, jaxops::kCudaTargets>(module); }
