// Copies between the host and a GPU. Any C++ compiler can read this header.
#pragma once

#include <cstddef>

struct CUstream_st;

namespace jaxops::cuda {

// In either direction, after the stream's earlier work. A CUDA graph cannot record this.
void copy_and_wait(CUstream_st* stream, void* to, const void* from, size_t bytes);

}  // namespace jaxops::cuda
