// Stands in for src/cuda/platform.h, which says what each of these means.
#pragma once

#include <bit>
#include <cmath>
#include <cstring>
#include <type_traits>
#include <typeinfo>

#include "common/portable.h"
#include "machine.h"

#ifndef JAXOPS_KERNELS_ONLY
#include "common/check.h"
#include "cuda/run.h"
#include "cuda/watch.h"
#endif

#define JAXOPS_DEVICE inline
#define JAXOPS_COLD inline __attribute__((cold))
#define JAXOPS_NO_UNROLL
// Unrolling would only slow down the build.
#undef JAXOPS_UNROLL
#define JAXOPS_UNROLL

#define JAXOPS_EXPORT_KERNEL(name, Kernel)                         \
  extern "C" JAXOPS_EXPORTED void name(const void* kernel) {       \
    jaxops::cuda::run_thread(*static_cast<const Kernel*>(kernel)); \
  }

namespace jaxops::cuda {

using emulation::machine;

template <class Kernel>
void run_thread(const Kernel& kernel) {
  kernel(*reinterpret_cast<typename Kernel::Shared*>(machine.shared.data()));
}

#ifndef JAXOPS_KERNELS_ONLY
inline int compute_capability() { return 90; }
// So that small arrays take the paths that large ones take on a GPU.
inline int multiprocessor_count() { return 1; }

template <class Kernel>
void emulate(const void* handle, const Device& device, int64_t blocks, size_t shared_bytes,
             const std::function<void()>& thread) {
  static_assert(std::is_trivially_copyable_v<Kernel> && sizeof(Kernel) <= 4096);
  if (device.loading) return machine.loaded.push_back(handle);
  check(machine.can_launch(handle), "the kernel was not loaded");
  machine.capability = device.capability;
  emulation::run_grid(typeid(Kernel).name(), blocks, Kernel::kThreads, shared_bytes, thread);
  if (device.watched)
    note_launch(kKernelNumber<Kernel>, blocks, Work{machine.barriers, machine.products});
}

template <class Kernel>
void launch(const Device& device, int64_t blocks, const Kernel& kernel,
            size_t shared_bytes = sizeof(typename Kernel::Shared)) {
  emulate<Kernel>(&typeid(Kernel), device, blocks, shared_bytes, [&] { run_thread(kernel); });
}

template <class Kernel>
void launch_exported(const void* exported, const Device& device, int64_t blocks,
                     const Kernel& kernel) {
  const auto thread = reinterpret_cast<void (*)(const void*)>(const_cast<void*>(exported));
  emulate<Kernel>(exported, device, blocks, sizeof(typename Kernel::Shared),
                  [&] { thread(&kernel); });
}
#endif

inline int thread_index() { return machine.thread; }
inline int64_t block_index() { return machine.block; }

JAXOPS_EXPORTED void sync_block();
bool any_in_block(bool condition);
JAXOPS_EXPORTED uint32_t ballot(bool condition);
JAXOPS_EXPORTED uint64_t shuffle_bits(uint64_t bits, int member, int size);

template <class T>
T shuffle(T value, int member, int size) {
  using Bits = std::conditional_t<sizeof(T) == 8, uint64_t, uint32_t>;
  return bit_cast<T>(Bits(shuffle_bits(bit_cast<Bits>(value), member, size)));
}

inline int count_bits(uint64_t bits) { return std::popcount(bits); }
inline int lowest_bit(uint64_t bits) { return std::countr_zero(bits); }

template <class V>
V load(const V* from) {
  emulation::check_access(from, sizeof(V), alignof(V));
  return *from;
}
template <class V>
void store(V* to, V value) {
  emulation::check_access(to, sizeof(V), alignof(V));
  *to = value;
}
inline void atomic_add(int* to, int value) { store(to, load(to) + value); }

JAXOPS_EXPORTED float from_float16(uint16_t bits);
JAXOPS_EXPORTED uint32_t to_float16s(float first, float second);
JAXOPS_EXPORTED uint32_t to_bfloat16s(float first, float second);
JAXOPS_EXPORTED float approximate_sqrt(float value);
JAXOPS_EXPORTED float approximate_rsqrt(float value);
float approximate_exp2(float value);
float approximate_reciprocal(float value);

using SharedAddress = uint32_t;
inline SharedAddress shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - machine.shared.data();
}

inline void copy_async(SharedAddress to, const void* from) {
  emulation::start_copy(emulation::shared_bytes_at(to), from);
}
using emulation::commit_copies;
template <int kPending>
void await_copies() {
  emulation::await_copies(kPending);
}

template <bool kTransposed = false>
Pack<uint32_t, 4> load_matrices(SharedAddress row);

void mma_16x8x16(Pack<float, 4>& c, Pack<uint32_t, 4> a, uint32_t b0, uint32_t b1);
void mma_8x8x4(double& c0, double& c1, double a, double b);
inline bool has_mma_16x8x8() { return machine.capability >= 90; }
void mma_16x8x8(Pack<double, 4>& c, Pack<double, 4> a, double b0, double b1);

}  // namespace jaxops::cuda
