// All that only nvcc understands: launches, intrinsics and PTX. The tests compile the kernels with
// a header of the same name in its place, which runs them on the CPU.
//
// A kernel is a struct. Its members are its arguments, and it has:
//   kThreads, kResident     threads per block, and the blocks that must fit on a multiprocessor
//   Shared                  the type of a block's shared memory
//   operator()(Shared&)     what each thread runs
#pragma once

#include <cstdint>
#include <type_traits>

#include "common/portable.h"

#ifndef JAXOPS_KERNELS_ONLY
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/run.h"
#include "cuda/watch.h"
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#error "jaxops15 needs sm_80 or later"
#endif

#define JAXOPS_DEVICE __device__ __forceinline__
// For rare paths, whose code would slow down the compiler and crowd the common path's registers.
#define JAXOPS_COLD inline __device__ __noinline__
#define JAXOPS_NO_UNROLL _Pragma("unroll 1")

// A kernel that is compiled at run time, and looked up by its name.
#define JAXOPS_EXPORT_KERNEL(name, Kernel)                                          \
  extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident) \
      name(const __grid_constant__ Kernel kernel) {                                 \
    jaxops::cuda::run_thread(kernel);                                               \
  }

namespace jaxops::cuda {

template <class Kernel>
JAXOPS_DEVICE void run_thread(const Kernel& kernel) {
  extern __shared__ __align__(128) char shared[];
  kernel(*reinterpret_cast<typename Kernel::Shared*>(shared));
}

#ifndef JAXOPS_KERNELS_ONLY
inline void require(cudaError_t status) {
  if (status == cudaSuccess) return;
  const bool mismatched = status == cudaErrorInsufficientDriver ||
                          status == cudaErrorUnsupportedPtxVersion ||
                          status == cudaErrorNoKernelImageForDevice;
  throw std::runtime_error(cudaGetErrorString(status) +
                           std::string(mismatched ? "; reinstall jaxops15 with CUDAARCHS=native "
                                                    "and an nvcc that is no newer than the driver"
                                                  : ""));
}

inline int device_attribute(cudaDeviceAttr attribute) {
  int ordinal, value;
  require(cudaGetDevice(&ordinal));
  require(cudaDeviceGetAttribute(&value, attribute, ordinal));
  return value;
}
inline int compute_capability() {
  return 10 * device_attribute(cudaDevAttrComputeCapabilityMajor) +
         device_attribute(cudaDevAttrComputeCapabilityMinor);
}
inline int multiprocessor_count() { return device_attribute(cudaDevAttrMultiProcessorCount); }

template <class Kernel>
__global__ void __launch_bounds__(Kernel::kThreads, Kernel::kResident)
    entry(const __grid_constant__ Kernel kernel) {
  run_thread(kernel);
}

// Launches an exported kernel, given as a cudaKernel_t, whose members are laid out like Kernel's.
template <class Kernel>
void launch_exported(const void* exported, const Device& device, int64_t blocks,
                     const Kernel& kernel, size_t shared_bytes = sizeof(typename Kernel::Shared)) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096);
  if (cudaFuncAttributes unused; device.loading)
    return require(cudaFuncGetAttributes(&unused, exported));
  if (blocks > INT32_MAX) require(cudaErrorInvalidConfiguration);
  void* arguments[] = {const_cast<Kernel*>(&kernel)};
  require(cudaLaunchKernel(exported, dim3(blocks), dim3(Kernel::kThreads), arguments, shared_bytes,
                           device.stream));
  if (device.watched) note_launch(kKernelNumber<Kernel>, blocks);
}

// A kernel that will not touch the end of its shared memory may ask for less.
template <class Kernel>
void launch(const Device& device, int64_t blocks, const Kernel& kernel,
            size_t shared_bytes = sizeof(typename Kernel::Shared)) {
  // The limit belongs to one GPU, so it is set on every launch, and always to the same value.
  if (shared_bytes > 48 << 10) {
    require(cudaFuncSetAttribute(entry<Kernel>, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 sizeof(typename Kernel::Shared)));
  }
  launch_exported(reinterpret_cast<const void*>(entry<Kernel>), device, blocks, kernel,
                  shared_bytes);
}
#endif

JAXOPS_DEVICE int thread_index() { return threadIdx.x; }
JAXOPS_DEVICE int64_t block_index() { return blockIdx.x; }

JAXOPS_DEVICE void sync_block() { __syncthreads(); }
// Also a barrier.
JAXOPS_DEVICE bool any_in_block(bool condition) { return __syncthreads_or(condition); }
JAXOPS_DEVICE uint32_t ballot(bool condition) { return __ballot_sync(~0u, condition); }

// The value of one member of this thread's team. Teams are `size` adjacent lanes, a power of two.
template <class T>
JAXOPS_DEVICE T shuffle(T value, int member, int size) {
  const uint32_t team = ~0u >> (32 - size) << (threadIdx.x % 32 & -size);
  return __shfl_sync(team, value, member, size);
}

JAXOPS_DEVICE int count_bits(uint64_t bits) { return __popcll(bits); }
JAXOPS_DEVICE int lowest_bit(uint64_t bits) { return __ffsll(bits) - 1; }
JAXOPS_DEVICE void atomic_add(int* to, int value) { atomicAdd(to, value); }

// Global memory is reached through these two alone, so that the emulation can check each access.
template <class V>
JAXOPS_DEVICE V load(const V* from) {
  return *from;
}
template <class V>
JAXOPS_DEVICE void store(V* to, V value) {
  *to = value;
}

JAXOPS_DEVICE float from_float16(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
// Two values rounded to nearest, the first in the low bits.
JAXOPS_DEVICE uint32_t to_float16s(float first, float second) {
  uint32_t bits;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}
JAXOPS_DEVICE uint32_t to_bfloat16s(float first, float second) {
  uint32_t bits;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(second), "f"(first));
  return bits;
}

// These are within about 2^-23 of the exact result, and flush subnormals.
JAXOPS_DEVICE float approximate_sqrt(float value) {
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
JAXOPS_DEVICE float approximate_rsqrt(float value) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
JAXOPS_DEVICE float approximate_exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
JAXOPS_DEVICE float approximate_reciprocal(float value) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}

using SharedAddress = uint32_t;
JAXOPS_DEVICE SharedAddress shared_address(const void* pointer) {
  return __cvta_generic_to_shared(pointer);
}

// Starts to copy 16 bytes. A thread commits its copies in groups, and awaits all but the last few.
JAXOPS_DEVICE void copy_async(SharedAddress to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to),
               "l"(__cvta_generic_to_global(from))
               : "memory");
}
JAXOPS_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int kPending>
JAXOPS_DEVICE void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Below, a whole warp takes part, and a lane is number q = lane % 4 of group g = lane / 4.

// Four 8 x 8 matrices of float16. Lane 8 i + r names row r of matrix i, and result[i] is elements
// (g, 2 q) and (g, 2 q + 1) of that matrix, or of its transpose.
template <bool kTransposed = false>
JAXOPS_DEVICE Pack<uint32_t, 4> load_matrices(SharedAddress row) {
  Pack<uint32_t, 4> m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])
                 : "r"(row)
                 : "memory");
  }
  return m;
}

// c (16 x 8) += a (16 x 16) b (16 x 8), in float16 with sums that are truncated to float32.
// c[e] is (g + 8 (e / 2), 2 q + e % 2); a[e] is the two from (g + 8 (e % 2), 2 q + 8 (e / 2));
// b0 and b1 are the two from (2 q, g) and from (2 q + 8, g).
JAXOPS_DEVICE void mma_16x8x16(Pack<float, 4>& c, Pack<uint32_t, 4> a, uint32_t b0, uint32_t b1) {
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// c (8 x 8) += a (8 x 4) b (4 x 8). c0 is (g, 2 q) and c1 the next; a is (g, q); b is (q, g).
JAXOPS_DEVICE void mma_8x8x4(double& c0, double& c1, double a, double b) {
  asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0,%1}, {%2}, {%3}, {%0,%1};"
               : "+d"(c0), "+d"(c1)
               : "d"(a), "d"(b));
}

JAXOPS_DEVICE bool has_mma_16x8x8() {
#if __CUDA_ARCH__ >= 900
  return true;
#else
  return false;
#endif
}

// c (16 x 8) += a (16 x 8) b (8 x 8). c is as for float16; a[e] is (g + 8 (e % 2), q + 4 (e / 2));
// b0 and b1 are (q, g) and (q + 4, g).
JAXOPS_DEVICE void mma_16x8x8([[maybe_unused]] Pack<double, 4>& c,
                              [[maybe_unused]] Pack<double, 4> a, [[maybe_unused]] double b0,
                              [[maybe_unused]] double b1) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 "
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#endif
}

}  // namespace jaxops::cuda
