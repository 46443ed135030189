// The CUDA back end's entry point. Any C++ compiler can read this header.
#pragma once

#include <algorithm>
#include <cstdint>

#include "cuda/sizes.h"
#include "problems/problem.h"

struct CUstream_st;

namespace jaxops::cuda {

struct Device {
  CUstream_st* stream;
  int capability;  // 90 for sm_90.
  int multiprocessors;
  int real_capability;   // What code must be compiled for, when a test has set another.
  bool watched = false;  // See watch.h.
  bool loading = false;  // A launch only loads its kernel.

  // The others run float64 at a thirty-second of float32's rate, or less.
  bool has_fast_float64() const {
    return capability == 80 || capability == 90 || capability == 100;
  }
};

// The GPU that is current on this thread, which XLA makes the one that owns the stream.
Device current_device(CUstream_st* stream);

// Uninitialised device memory, of any size, that lasts as long as a call's kernels do.
class Scratch {
 public:
  Scratch() = default;
  Scratch(void* data, int64_t bytes)
      : next_(reinterpret_cast<intptr_t>(data)), end_(next_ + bytes) {}

  template <class T>
  int64_t room_for() const {
    return std::max<int64_t>(end_ - round_up(next_, kScratchAlignment), 0) / int64_t{sizeof(T)};
  }

  // Null if there is too little left.
  template <class T>
  T* take(int64_t count) {
    if (count > room_for<T>()) return nullptr;
    const intptr_t first = round_up(next_, kScratchAlignment);
    next_ = first + count * sizeof(T);
    return reinterpret_cast<T*>(first);
  }

 private:
  intptr_t next_ = 0, end_ = 0;
};

// These enqueue kernels on the device's stream, and neither wait nor allocate. They throw if a
// launch is refused.
void run_any(const Problem& problem, const Device& device, Scratch scratch);
void run(const MapProblem& problem, const Device& device, Scratch scratch);
void run(const DistanceProblem& problem, const Device& device, Scratch scratch);
void run(const PairedProblem& problem, const Device& device, Scratch scratch);
void run(const GradientProblem& problem, const Device& device, Scratch scratch);
void run(const TangentProblem& problem, const Device& device, Scratch scratch);
void run(const NeighbourProblem& problem, const Device& device, Scratch scratch);
void run(const SquareformProblem& problem, const Device& device, Scratch scratch);
void run(const KernelSumProblem& problem, const Device& device, Scratch scratch);
void run(const KernelGradientProblem& problem, const Device& device, Scratch scratch);
void run(const FormulaProblem& problem, const Device& device, Scratch scratch);
void run_within_radius(const FormulaProblem& problem, const Device& device);
void run(const StretchProblem& problem, const Device& device, Scratch scratch);
void run(const BlockProblem& problem, const Device& device, Scratch scratch);
void run(const SearchProblem& problem, const Device& device, Scratch scratch);

// result[i] = the sum over p of partials[p][i], in a fixed order.
void sum_parts(Buffer partials, int64_t parts, Buffer result, int64_t size, const Device& device);

}  // namespace jaxops::cuda
