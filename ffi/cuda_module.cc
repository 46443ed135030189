// jaxops15._cuda: the CUDA handlers. Importing it makes no CUDA call, so it needs no driver.
#include "cuda_call.h"
#include "cuda_watch.h"
#include "handlers.h"

namespace jaxops {
namespace {

std::unique_ptr<ffi::Ffi> bind(size_t target) {
  const auto handle = [target](CUstream_st* stream, ffi::RemainingArgs args,
                               ffi::RemainingRets rets, ffi::Dictionary attributes) {
    return run_on_cuda(target, stream, args, rets, attributes);
  };
  auto binding = ffi::Ffi::Bind()
                     .Ctx<ffi::PlatformStream<CUstream_st*>>()
                     .RemainingArgs()
                     .RemainingRets()
                     .Attrs();
  // A user's kernel may be compiled and loaded by its first call, which a capture must not see.
  // Nor can a capture wait for a count.
  if (target >= kCustomTarget || target == kCapacityTarget) return binding.To(handle);
  return binding.To(handle, {ffi::Traits::kCmdBufferCompatible});
}

}  // namespace
}  // namespace jaxops

NB_MODULE(_cuda, module) {
  jaxops::define_handlers<jaxops::bind, jaxops::kCudaTargets>(module);
  jaxops::define_watch(module);
}
