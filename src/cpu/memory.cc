#include "cpu/memory.h"

#include <sys/mman.h>

#include <vector>

namespace jaxops::cpu {

void* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines = std::vector<Line>(ceil_div(bytes, sizeof(Line)));
  return lines.data();
}

void request_huge_pages([[maybe_unused]] Buffer result, [[maybe_unused]] int64_t elements) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  const auto begin = round_up(reinterpret_cast<uintptr_t>(result.data), kHugePage);
  const int64_t end = reinterpret_cast<uintptr_t>((result + elements).data) / kHugePage * kHugePage;
  // Only advice: where the kernel refuses it, the pages are ordinary ones.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxops::cpu
