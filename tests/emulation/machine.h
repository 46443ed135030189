// A GPU, as far as kernels can tell. Blocks run one after another, and a block's threads are fibers
// that each run until they must wait for others. It checks what kernels compute, never how fast.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <mutex>
#include <span>
#include <vector>

// Users' kernels are libraries of their own, which link to this module for what has this mark.
#define JAXOPS_EXPORTED __attribute__((visibility("default")))

namespace jaxops::emulation {

// Whoever reads or changes the machine, or launches on it, holds its mutex.
struct JAXOPS_EXPORTED Machine {
  std::mutex mutex;
  int capability = 90;
  bool reversed = false;
  std::vector<std::span<const char>> memory;  // All that kernels may touch.

  // A handler may launch only the kernels that its initialize stage has loaded.
  bool loads_lazily = true;
  std::vector<const void*> loaded;
  bool can_launch(const void* kernel) const {
    for (const void* other : loaded) {
      if (other == kernel) return true;
    }
    return loads_lazily;
  }

  // What is running.
  int thread = 0;
  int64_t block = 0;
  std::span<char> shared;
  int64_t barriers = 0, products = 0;  // Of this launch: see Work in src/cuda/watch.h.
};
JAXOPS_EXPORTED extern Machine machine;

// Calls body() as each thread of each block. Throws std::runtime_error for what a GPU would refuse.
void run_grid(const char* mangled_name, int64_t blocks, int threads, size_t shared_bytes,
              const std::function<void()>& body);

// The rest is for kernels' threads.

// Abandons the launch.
[[noreturn]] void fail(const char* reason);

JAXOPS_EXPORTED void check_access(const void* address, size_t size, size_t alignment);
char* shared_bytes_at(uint32_t address);  // 16 of them.

// Waits for `size` adjacent threads, or the whole block for a size of 0, to come here with the same
// action. The last to arrive calls it on all their operands.
using Action = void (*)(std::span<void* const> operands);
void meet(int size, void* operand, Action action);

// A copy lands only once it is awaited, and until then its destination is poisoned.
void start_copy(char* to, const void* from);
void commit_copies();
void await_copies(size_t pending);

}  // namespace jaxops::emulation
