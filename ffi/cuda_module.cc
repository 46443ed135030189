// jaxops15._cuda: the CUDA handlers. Importing it makes no CUDA call, so it needs no driver.
#include "cuda_call.h"
#include "cuda_watch.h"
#include "handlers.h"

namespace jaxops {
namespace {

template <ffi::ExecutionStage kStage>
std::unique_ptr<ffi::Ffi> bind(size_t target) {
  const auto handle = [target](CUstream_st* stream, ffi::RemainingArgs args,
                               ffi::RemainingRets rets, ffi::Dictionary attributes) {
    return run_on_cuda(kStage, target, stream, args, rets, attributes);
  };
  auto binding = ffi::Ffi::Bind<kStage>()
                     .template Ctx<ffi::PlatformStream<CUstream_st*>>()
                     .RemainingArgs()
                     .RemainingRets()
                     .Attrs();
  // Finding a user's kernel may compile it, which a capture must not see. Nor can a capture wait
  // for a count.
  if (target >= kCustomTarget || target == kCapacityTarget) return binding.To(handle);
  return binding.To(handle, {ffi::Traits::kCmdBufferCompatible});
}

}  // namespace
}  // namespace jaxops

NB_MODULE(_cuda, module) {
  using namespace jaxops;
  using enum ffi::ExecutionStage;
  define_handlers<kCudaTargets, bind<kExecute>, bind<kInitialize>>(module);
  define_watch(module);
}
