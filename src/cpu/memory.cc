#include "cpu/memory.h"

#include <sys/mman.h>

#include <vector>

namespace jaxops::cpu {
namespace {

constexpr size_t kHugePage = 2 << 20;
// More would spare more tasks an allocation, but every thread keeps it for good.
constexpr size_t kMostThreadScratch = 1 << 20;

}  // namespace

void* thread_scratch(size_t bytes) {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * sizeof(Line) < bytes) lines = std::vector<Line>(ceil_div(bytes, sizeof(Line)));
  return lines.data();
}

std::shared_ptr<void> allocate_bytes(size_t bytes) {
  const size_t unit = bytes < kHugePage ? 64 : kHugePage, size = round_up(bytes, unit);
  void* data = operator new(size, std::align_val_t(unit));
  request_huge_pages({data, DType::kUInt8}, size);
  return {data, [unit](void* owned) { operator delete(owned, std::align_val_t(unit)); }};
}

Scratch::Scratch(size_t bytes)
    : own_(bytes > kMostThreadScratch ? allocate_bytes(bytes) : nullptr),
      data_(own_ ? own_.get() : thread_scratch(bytes)) {}

void request_huge_pages([[maybe_unused]] Buffer result, [[maybe_unused]] int64_t elements) {
#ifdef MADV_HUGEPAGE
  const auto begin = round_up(reinterpret_cast<uintptr_t>(result.data), kHugePage);
  const int64_t end = reinterpret_cast<uintptr_t>((result + elements).data) / kHugePage * kHugePage;
  // Only advice: where the kernel refuses it, the pages are ordinary ones.
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace jaxops::cpu
