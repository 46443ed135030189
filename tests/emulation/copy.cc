// Stands in for src/cuda/copy.cu.
#include "cuda/copy.h"

#include <cstring>

namespace jaxops::cuda {

void copy_and_wait(CUstream_st*, void* to, const void* from, size_t bytes) {
  std::memcpy(to, from, bytes);
}

}  // namespace jaxops::cuda
