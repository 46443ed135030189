// All that a user's library holds for the CPU: an inner loop for cpu/map/map.cc.
#pragma once

#include "cpu/map/inner_loop.h"
#include "custom/functor.h"
#include "custom/speculation.h"

// Clang inlines a long function only if it is static, and otherwise cannot vectorise the loop.
#define JAXOPS_BODY static inline

#define JAXOPS_EXPORT(Op, Scalar)                                        \
  extern "C" __attribute__((visibility("default"))) void jaxops15_entry( \
      const jaxops::cpu::MapBlock<Scalar>& block) {                      \
    jaxops::custom::inner_loop<Op>(block);                               \
  }

namespace jaxops::custom {

// A plain loop, which the compiler vectorises if the source has no loops or calls. Only parameters
// can tell it that the results overlap nothing.
template <class Op, class S, class... Results>
[[gnu::flatten, gnu::noinline]] void run_elements(Pack<const S*, Op::kArity> inputs, int count,
                                                  const int64_t* positions, Selection selection,
                                                  Results* __restrict... results) {
  for (int i = 0; i < count; ++i) {
    Pack<S, Op::kArity> operands;
    JAXOPS_UNROLL
    for (int a = 0; a < Op::kArity; ++a) operands[a] = inputs[a][i];
    const auto values = Op::apply(operands, Op::kIndexed ? positions[i] : 0, selection);
    int r = 0;
    ((results[i] = values[r++]), ...);
  }
}

// A vector at a time, with a pass for each path that its lanes take.
template <class Op, class S, class... Results>
[[gnu::flatten]] void run_vectors(Pack<const S*, Op::kArity> inputs, int count, Selection selection,
                                  Results*... results) {
  using V = Vec<S>;
  decltype(V{} == V{}) lane_bits;
  for (int l = 0; l < kLanes<S>; ++l) lane_bits[l] = 1 << l;
  Pack<V, Op::kArity> operands{};

  for (int i = 0; i < count; i += kLanes<S>) {
    const int lanes = count - i < kLanes<S> ? count - i : kLanes<S>;
    const auto copy = [lanes](void* to, const void* from) {
      lanes == kLanes<S> ? __builtin_memcpy(to, from, sizeof(V))
                         : __builtin_memcpy(to, from, lanes * sizeof(S));
    };
    JAXOPS_UNROLL
    for (int a = 0; a < Op::kArity; ++a) copy(&operands[a], inputs[a] + i);

    Pack<V, Op::kResults> finished{};
    for (uint32_t pending = (1u << lanes) - 1; pending;) {
      internal::speculation = {pending & -pending, pending};
      const auto values = Op::apply(operands, 0, selection);
      const int done = internal::speculation.leader | internal::speculation.followers;
      JAXOPS_UNROLL
      for (int r = 0; r < Op::kResults; ++r) {
        finished[r] = (lane_bits & done) != 0 ? values[r] : finished[r];
      }
      pending &= ~done;
    }
    int r = 0;
    (copy(results + i, &finished[r++]), ...);
  }
}

template <class Op, class S, class... Results>
void inner_loop(const cpu::MapBlock<S>& block, Results*... results) {
  if constexpr (sizeof...(Results) < Op::kResults) {
    inner_loop<Op>(block, results..., block.results[sizeof...(Results)]);
  } else {
    for (int64_t i = 0; i < block.count; i += cpu::kUniformCopies) {
      const int count =
          block.count - i < cpu::kUniformCopies ? block.count - i : cpu::kUniformCopies;
      Pack<const S*, Op::kArity> inputs;
      for (int a = 0; a < Op::kArity; ++a) {
        inputs[a] = block.inputs[a].data + (i & block.inputs[a].mask);
      }
      if constexpr (requires { requires Op::T::kLanes > 1; }) {
        run_vectors<Op>(inputs, count, block.selection, results + i...);
      } else {
        const int64_t* positions = Op::kIndexed ? block.positions + i : nullptr;
        run_elements<Op>(inputs, count, positions, block.selection, results + i...);
      }
    }
  }
}

}  // namespace jaxops::custom
