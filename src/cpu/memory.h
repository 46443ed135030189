// Scratch space for tasks, and the paging of results.
#pragma once

#include <cstddef>
#include <new>

#include "common/array.h"

namespace jaxops::cpu {

// At least `bytes` bytes that belong to this thread, aligned to a cache line. They are kept between
// tasks, so that no task pays for page faults; the largest request is about 1 MiB.
void* thread_scratch(size_t bytes);

// An uninitialised Space, valid until this thread asks for another.
template <class Space>
Space& workspace() {
  return *new (thread_scratch(sizeof(Space))) Space;
}

// XLA hands over fresh 4 KiB pages, and faulting them in takes longer than most kernels do.
void request_huge_pages(Buffer result, int64_t elements);

}  // namespace jaxops::cpu
