#include "cuda/copy.h"

#include "cuda/platform.h"

namespace jaxops::cuda {

void copy_and_wait(CUstream_st* stream, void* to, const void* from, size_t bytes) {
  require(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  require(cudaStreamSynchronize(stream));
}

}  // namespace jaxops::cuda
