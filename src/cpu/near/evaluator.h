// Runs a user's formula on blocks of near pairs.
#pragma once

#include "cpu/near/sums.h"
#include "cpu/pairs/formulas/compiled_chunk.h"

namespace jaxops::cpu {

// A side's rows, each filled up to whole quads. They are by place, unless `unsorted` has them.
template <class T>
struct QuadRows {
  const T* sorted;
  Strided<T> unsorted;

  static int64_t stride_of(int64_t columns) { return round_up(columns, Bundles<T>::kSize); }
  // Moving them as bytes keeps the bits of words.
  static JAXOPS_INLINE void copy(const T* from, int64_t columns, T* to) {
    for (int64_t c = 0; c < columns; c += Bundles<T>::kSize) {
      const Vec<T> quad = load(from + c, std::min<int64_t>(columns - c, Bundles<T>::kSize));
      std::memcpy(to + c, &quad, sizeof(typename Bundles<T>::Quad));
    }
  }
};

// It takes a block in rounds whose arguments and values stay in the first-level cache.
template <class T>
class Evaluator {
  using V = Vec<T>;
  using Block = NearBlock<T>;
  static constexpr int kSize = Bundles<T>::kSize, kPerVector = Bundles<T>::kPerVector;
  static constexpr int64_t kRoundBytes = 24 << 10;

 public:
  Evaluator(const FormulaProblem& problem, const NearSearch<T>& search, const T* queries,
            QuadRows<T> points, Sum<T>* deposits)
      : code_(problem.code),
        search_(search),
        parameters_(search.batch.template start<T>(problem.parameters)),
        queries_(queries),
        points_(points),
        deposits_(deposits + search.batch.offsets[problem.deposits.slot]),
        own_(QuadRows<T>::stride_of(code_.own)),
        other_(QuadRows<T>::stride_of(code_.other)),
        reals_(code_.for_own.reals + code_.for_other.reals + code_.deposits),
        values_(reals_ + code_.for_own.integers + code_.for_other.integers + code_.deposits),
        vectors_(std::clamp<int64_t>(kRoundBytes / ((own_ + other_ + 1 + values_) * kVectorBytes),
                                     1, PackedValues<T>::kMostVectors)),
        room_((vectors_ * (own_ + other_ + 1 + values_) + kSize + code_.totals + code_.scratch +
               other_) *
              kVectorBytes) {}

  // Calls take(the values for the queries, those for the points) for each round.
  void run(const Block& block, auto take) {
    V *const own = room_.as<V>(), *const other = own + vectors_ * own_;
    V *const present = other + vectors_ * other_, *const out = present + vectors_;
    V *const totals = out + vectors_ * values_ + kSize, *const scratch = totals + code_.totals;
    T shift[kMostAxes];
    for (int c = 0; c < search_.tree.d; ++c) shift[c] = search_.images.shift(block.image, c);

    for (int first = 0; first < block.bundles; first += vectors_ * kPerVector) {
      const int vectors = std::min(ceil_div(block.bundles - first, kPerVector), vectors_);
      gather_queries(block, first, vectors, own, present);
      gather_points(block.points + first * kSize, vectors, other, scratch + code_.scratch);
      call_compiled(code_.entry, CompiledBlock<T>{vectors, own, other, present, parameters_, shift,
                                                  scratch, out, totals});

      const V *reals = out, *integers = out + reals_;
      const auto values_of = [&](ValueCounts counts) {
        return PackedValues<T>{search_,
                               block,
                               first,
                               vectors,
                               std::exchange(reals, reals + counts.reals),
                               std::exchange(integers, integers + counts.integers),
                               values_};
      };
      const PackedValues<T> for_queries = values_of(code_.for_own);
      take(for_queries, values_of(code_.for_other));
      // Both ways of a pair with itself are the same one.
      const T weight = block.is_diagonal ? 0.5 : 1;
      for (int64_t c = 0; c < code_.totals; ++c)
        deposits_[code_.deposited + c].add(weight * sum_of_lanes<T>(totals[c]));
      add_deposits(values_of({code_.deposits, code_.deposits}), weight);
    }
  }

 private:
  // Calls visit(stride), which is a constant in the commonest case.
  static JAXOPS_INLINE void with_stride(size_t stride, auto visit) {
    stride == kSize ? visit(std::integral_constant<size_t, kSize>{}) : visit(stride);
  }

  void gather_queries(const Block& block, int first, int vectors, V* to, V* present) const {
    with_stride(own_, [&, rows = queries_](auto stride) JAXOPS_LAMBDA {
      for (int v = 0, b = first; v < vectors; ++v, b += kPerVector) {
        present[v] = Bundles<T>::present(block.sizes + b);
        for (size_t c = 0; c < stride; c += kSize, to += kSize)
          Bundles<T>::gather_queries(rows + c, stride, block.queries + b, to);
      }
    });
  }

  void gather_points(const int32_t* places, int vectors, V* to, V* room) const {
    const auto gather = [&](const T* rows, auto stride, const int32_t* named) JAXOPS_LAMBDA {
      for (size_t c = 0; c < stride; c += kSize, to += kSize)
        Bundles<T>::gather_points(rows + c, stride, named, to);
    };
    if (const T* rows = points_.sorted) {
      return with_stride(other_, [&](auto stride) JAXOPS_LAMBDA {
        for (int v = 0; v < vectors; ++v) gather(rows, stride, places + v * kLanes<T>);
      });
    }
    T* const rows = reinterpret_cast<T*>(room);
    int32_t numbers[kLanes<T>];
    for (int v = 0; v < vectors; ++v) {
      for (int i = 0; i < kLanes<T>; ++i) {
        const T* row = points_.unsorted[search_.point(*places++)];
        QuadRows<T>::copy(row, code_.other, rows + (numbers[i] = i) * other_);
      }
      gather(rows, size_t(other_), numbers);
    }
  }

  void add_deposits(const PackedValues<T>& values, T weight) const {
    if (code_.deposits == 0) return;
    const int64_t to_places = values.integers - values.reals;
    values.for_each_pair(values.reals, [&](int, int, auto value) {
      for (int64_t k = 0; k < code_.deposits; ++k) {
        const uint64_t place = to_bits(value(to_places + k));
        deposits_[place < uint64_t(code_.deposited) ? place : 0].add(weight * value(k));
      }
    });
  }

  const FormulaCode& code_;
  const NearSearch<T>& search_;
  const T *const parameters_, *const queries_;
  const QuadRows<T> points_;
  Sum<T>* const deposits_;
  const int64_t own_, other_;     // The columns of a row.
  const int64_t reals_, values_;  // Of a pair.
  const int64_t vectors_;         // Of a round.
  const Scratch room_;
};

}  // namespace jaxops::cpu
