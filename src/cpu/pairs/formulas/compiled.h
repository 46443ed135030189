// A user's formula, whose code was compiled while the program ran.
#pragma once

#include "cpu/memory.h"
#include "cpu/pairs/formulas/compiled_chunk.h"
#include "cpu/pairs/pack.h"
#include "cpu/pairs/shares.h"

namespace jaxops::cpu {

template <class T>
class Compiled {
 public:
  // `deposits` are those of this share's task, for all batches.
  Compiled(const FormulaProblem& problem, const Share& share, int most_rows, Sum<T>* deposits)
      : problem_(problem),
        share_(share),
        deposits_(deposits),
        own_size_(problem.code.own * share.width),
        scratch_size_(problem.code.scratch * kLanes<T>),
        room_((own_size_ + scratch_size_ +
               (problem.code.reals + problem.code.integers) * share.width *
                   (problem.code.reducer == FormulaReducer::kSum ? 1 : most_rows)) *
              sizeof(T)) {}

  const T* fill(const Chunk& chunk) {
    T *const own = room_.as<T>(), *const scratch = own + own_size_;
    if (!chunk.again) pack_own(chunk.batch[problem_.x], own);
    const auto start = [&](const Operand& operand) { return chunk.batch.start<T>(operand); };
    T shift[kMostAxes];
    for (int c = 0; share_.images && c < kMostAxes; ++c)
      shift[c] = share_.images->shift(chunk.near.image, c);
    const int64_t n = problem_.n;
    reinterpret_cast<CompiledEntry<T>>(const_cast<void*>(problem_.code.entry))({
        .count = share_.count,
        .width = share_.width,
        .rows = chunk.count,
        .own = own,
        .other = start(problem_.y) + chunk.first * problem_.y.stride,
        .parameters = start(problem_.parameters),
        .pairs = problem_.pairs ? start(problem_.pairs) + chunk.first * n + share_.first : nullptr,
        .pair_stride = n,
        .pair_plane = n * problem_.m,
        .scratch = scratch,
        .out = scratch + scratch_size_,
        .deposits = deposits_ + chunk.batch.offsets[problem_.deposits.slot],
        .within = {chunk.near.indices, chunk.near.lanes, shift},
    });
    return scratch + scratch_size_;
  }

 private:
  void pack_own(Matrix from, T* to) const {
    const int64_t columns = problem_.code.own;
    for (int lane = 0; share_.indices && lane < share_.width; ++lane) {
      const T* row = from.as<T>()[share_.indices[lane]];
      for (int64_t c = 0; c < columns; ++c)
        std::memcpy(to + c * share_.width + lane, row + c, sizeof(T));
    }
    for (int64_t c = 0; !share_.indices && c < columns; c += kDepth) {
      const int count = std::min<int64_t>(kDepth, columns - c);
      pack_transposed(from.window(share_.first, share_.count, c, count), share_.width,
                      to + c * share_.width);
    }
  }

  const FormulaProblem& problem_;
  const Share& share_;
  Sum<T>* const deposits_;
  const int64_t own_size_, scratch_size_;
  const Scratch room_;
};

}  // namespace jaxops::cpu
