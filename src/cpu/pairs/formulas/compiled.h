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
        other_size_(problem.code.for_other.all() * most_rows * kLanes<T>),
        room_((other_size_ + own_size_ + scratch_size_ +
               problem.code.for_own.all() * share.width *
                   (problem.code.reducer == FormulaReducer::kSum ? 1 : most_rows)) *
              sizeof(T)) {}

  // After a fill, as [other row][value]. Their lanes are still to be added up.
  const Vec<T>* other_sums() const { return room_.as<Vec<T>>(); }

  // The deposits count `weight` times.
  const T* fill(const Chunk& chunk, T weight = 1) {
    T *const own = room_.as<T>() + other_size_, *const scratch = own + own_size_;
    std::fill_n(room_.as<T>(), other_size_, T(0));
    if (!chunk.again) pack_own(chunk.batch[problem_.x], own);
    const auto start = [&](const Operand& operand) { return chunk.batch.start<T>(operand); };
    const int64_t n = problem_.n;
    call_compiled(
        problem_.code.entry,
        CompiledChunk<T>{
            .count = share_.count,
            .width = share_.width,
            .rows = chunk.count,
            .own = own,
            .other = start(problem_.y) + chunk.first * problem_.y.stride,
            .parameters = start(problem_.parameters),
            .pairs =
                problem_.pairs ? start(problem_.pairs) + chunk.first * n + share_.first : nullptr,
            .pair_stride = n,
            .pair_plane = n * problem_.m,
            .scratch = scratch,
            .out = scratch + scratch_size_,
            .other_sums = room_.as<Vec<T>>(),
            .deposits = deposits_ + chunk.batch.offsets[problem_.deposits.slot],
            .weight = weight,
        });
    return scratch + scratch_size_;
  }

 private:
  void pack_own(Matrix from, T* to) const {
    const int64_t columns = problem_.code.own;
    for (int64_t c = 0; c < columns; c += kDepth) {
      const int count = std::min<int64_t>(kDepth, columns - c);
      pack_transposed(from.window(share_.first, share_.count, c, count), share_.width,
                      to + c * share_.width);
    }
  }

  const FormulaProblem& problem_;
  const Share& share_;
  Sum<T>* const deposits_;
  const int64_t own_size_, scratch_size_, other_size_;
  const Scratch room_;
};

}  // namespace jaxops::cpu
