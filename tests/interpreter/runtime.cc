#include "runtime.h"

#include <cuda_runtime_api.h>
#include <cxxabi.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "common/check.h"
#include "emulation/machine.h"
#include "program.h"

namespace jaxops::emulation {
Machine machine;
}

namespace jaxops::ptx {
namespace {

using emulation::machine;

// What a kernel gets without asking, and the least that any GPU from sm_80 on lets it ask for.
constexpr size_t kDefaultSharedBytes = 48 << 10, kMostSharedBytes = 99 << 10;
constexpr size_t kMostWatched = 1 << 16;

// Nothing is parsed or decoded before its first launch.
struct Library {
  std::string text;
  std::unique_ptr<Module> module = {};
};

struct Kernel {
  Library& library;
  std::string name;
  size_t most_shared_bytes = kDefaultSharedBytes;
  std::optional<Program> program = {};

  const Program& decoded() {
    if (!library.module) library.module = std::make_unique<Module>(library.text);
    if (!program) program = decode(*library.module, name);
    return *program;
  }

  std::string readable_name() const {
    const std::unique_ptr<char, void (*)(void*)> text(
        abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr), std::free);
    return text ? text.get() : name;
  }
};

// It has a lock of its own, since a handler that holds the machine's may load a user's kernel.
class Registry {
 public:
  void add(const void* handle, Library& library, std::string name) {
    const std::lock_guard lock(mutex_);
    kernels_.emplace(handle, Kernel{library, std::move(name)});
  }
  Kernel& at(const void* handle) {
    const std::lock_guard lock(mutex_);
    return kernels_.at(handle);
  }

 private:
  std::mutex mutex_;
  std::map<const void*, Kernel> kernels_;
};

// Other files' initialisers fill this, perhaps before this file's have run.
Registry& kernels() {
  static Registry registry;
  return registry;
}

std::string last_error;

cudaError_t refuse(cudaError_t status, const Kernel& kernel, const char* reason) {
  last_error = reason + (" in " + kernel.readable_name());
  return status;
}

void launch(Kernel& kernel, dim3 blocks, dim3 threads, void** arguments, size_t shared_bytes) {
  const Program& program = kernel.decoded();
  check(
      blocks.y == 1 && blocks.z == 1 && threads.y == 1 && threads.z == 1 && threads.x % kWarp == 0,
      "the interpreter knows only one dimension and whole warps");
  check(blocks.x > 0 && blocks.x <= INT32_MAX, "empty or oversized grid");
  check(threads.x > 0 && threads.x <= unsigned(program.most_threads), "empty or oversized block");
  check(shared_bytes <= kernel.most_shared_bytes, "too much shared memory");

  const cuda::Device device = cuda::current_device(nullptr);
  const cuda::Work work = run(program, {blocks.x, int(threads.x), shared_bytes, arguments,
                                        machine.memory, device.capability, machine.reversed});
  if (device.watched) watched_work.push_back(work);
  if (watched_work.size() > kMostWatched) watched_work.pop_front();
}

}  // namespace

std::deque<cuda::Work> watched_work;

const void* load_kernel(std::string text, std::string name) {
  Library* library = new Library{std::move(text)};
  kernels().add(library, *library, std::move(name));
  return library;
}

}  // namespace jaxops::ptx

using namespace jaxops::ptx;

extern "C" {

// With one uncompressed architecture, a fat binary is a header and then the PTX, if there is any.
void** __cudaRegisterFatBinary(void* wrapper) {
  struct Header {
    uint32_t magic;
    uint16_t version, size;
    uint64_t content_size;
  };
  struct Wrapper {
    int32_t magic, version;
    const Header* header;
  };
  const Header* header = static_cast<Wrapper*>(wrapper)->header;
  const Text content(reinterpret_cast<const char*>(header) + header->size, header->content_size);
  const Text text = content.substr(std::min(content.find(".version"), content.size()));
  return reinterpret_cast<void**>(new Library{std::string(text.substr(0, text.find('\0')))});
}

void __cudaRegisterFunction(void** library, const char* handle, char*, const char* name, int,
                            uint3*, uint3*, dim3*, dim3*, int*) {
  kernels().add(handle, *reinterpret_cast<Library*>(library), name);
}

void __cudaRegisterFatBinaryEnd(void**) {}
void __cudaUnregisterFatBinary(void**) {}
char __cudaInitModule(void**) { return true; }

// nvcc's stubs for <<<...>>> refer to these, and platform.h calls none.
void __cudaPopCallConfiguration() { std::abort(); }
void __cudaGetKernel() { std::abort(); }
void __cudaLaunchKernel() { std::abort(); }

const char* cudaGetErrorString(cudaError_t) { return last_error.c_str(); }

cudaError_t cudaGetDevice(int* ordinal) { return *ordinal = 0, cudaSuccess; }

// One multiprocessor sends small arrays down the paths of large ones.
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return *value = JAXOPS_CAPABILITY / 10, cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
      return *value = JAXOPS_CAPABILITY % 10, cudaSuccess;
    case cudaDevAttrMultiProcessorCount:
      return *value = 1, cudaSuccess;
    default:
      return last_error = "unknown attribute of a device", cudaErrorInvalidValue;
  }
}

cudaError_t cudaFuncSetAttribute(const void* handle, cudaFuncAttribute attribute, int value) {
  Kernel& kernel = kernels().at(handle);
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize)
    return refuse(cudaErrorInvalidValue, kernel, "unknown attribute");
  if (size_t(value) > kMostSharedBytes)
    return refuse(cudaErrorInvalidValue, kernel, "too much shared memory");
  kernel.most_shared_bytes = value;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void* handle) {
  return machine.loaded.push_back(handle), cudaSuccess;
}

cudaError_t cudaLaunchKernel(const void* handle, dim3 blocks, dim3 threads, void** arguments,
                             size_t shared_bytes, cudaStream_t) {
  Kernel& kernel = kernels().at(handle);
  try {
    jaxops::check(machine.can_launch(handle), "the kernel was not loaded");
    launch(kernel, blocks, threads, arguments, shared_bytes);
    return cudaSuccess;
  } catch (const std::exception& error) {
    return refuse(cudaErrorLaunchFailure, kernel, error.what());
  }
}

}  // extern "C"
