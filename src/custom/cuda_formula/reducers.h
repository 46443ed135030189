// The kernels: each reducer, over either kind of pairs.
#pragma once

#include "cuda/pairs/warp_list.h"
#include "custom/cuda_formula/all_pairs.h"
#include "custom/cuda_formula/near_pairs.h"
#include "ops/reducers/logsumexp.h"

namespace jaxops::formula {

template <class Formula, bool kWithin = Formula::kWithin>
struct Layout : AllPairs<Formula> {};
template <class Formula>
struct Layout<Formula, true> : NearPairs<Formula> {};

template <class Formula>
struct Lanes : Layout<Formula> {
  static constexpr int kReals = Formula::kReals, kIntegers = Formula::kIntegers;
  static constexpr int kRealColumns = kReals ? kReals : 1,
                       kIntegerColumns = kIntegers ? kIntegers : 1;
  using Result = Values<kReals, kIntegers>;
};

template <class Formula>
struct FormulaSums : Lanes<Formula> {
  using Base = Lanes<Formula>;
  // Terms that are summed plainly. With the merges, that makes under 32 roundings, or 2e-6.
  static constexpr int kPlainTerms = 16;

  JAXOPS_DEVICE void operator()(typename Base::Shared& shared) const {
    Compensated<T> reals[Base::kRealColumns];
    typename Base::Result run{};
    unsigned terms = 0;
    const auto carry_run = [&] {
      for (int c = 0; c < Base::kReals; ++c) reals[c].add(run.reals[c]), run.reals[c] = 0;
    };
    const int64_t row = this->for_pairs([&](int64_t, const typename Base::Result& values) {
      for (int c = 0; c < Base::kReals; ++c) run.reals[c] += values.reals[c];
      for (int c = 0; c < Base::kIntegers; ++c)
        run.integers[c] = plus(run.integers[c], values.integers[c]);
      if (++terms % kPlainTerms == 0) carry_run();
    });
    carry_run();

    for (int c = 0; c < Base::kRealColumns; ++c) {
      Compensated<T> sum = reals[c];
      Base::across_warps(shared, sum.total, sum.rest,
                         [&](T total, T rest) { sum.merge({total, rest}); });
      if (this->leads()) cuda::store(this->result + row * Base::kRealColumns + c, sum.total);
    }
    for (int c = 0; c < Base::kIntegerColumns; ++c) {
      Integer sum = run.integers[c];
      Base::across_warps(shared, bit_cast<T>(sum), 0,
                         [&](T word, T) { sum = plus(sum, bit_cast<Integer>(word)); });
      Integer* to = static_cast<Integer*>(this->second.data);
      if (this->leads()) cuda::store(to + row * Base::kIntegerColumns + c, sum);
    }
  }
};

template <class Formula>
struct FormulaStore : Lanes<Formula> {
  JAXOPS_DEVICE void operator()(Kernel::Shared&) const {
    T* to = this->result + this->batch() * this->m * this->n + this->own();
    this->for_pairs(
        [&](int64_t j, const auto& values) { cuda::store(to + j * this->n, values.reals[0]); });
  }
};

template <class Formula>
struct FormulaLogSumExp : Lanes<Formula> {
  using Base = Lanes<Formula>;

  struct Exp {
    JAXOPS_DEVICE T operator()(T x) const { return math::exp(x); }
  };
  using State = LogSum<T, Exp>;

  JAXOPS_DEVICE void operator()(typename Base::Shared& shared) const {
    State states[Base::kReals];
    const int64_t row = this->for_pairs([&](int64_t, const typename Base::Result& values) {
      for (int c = 0; c < Base::kReals; ++c) states[c].add(values.reals[c]);
    });
    for (int c = 0; c < Base::kReals; ++c) {
      State state = states[c];
      Base::across_warps(shared, state.shift, state.weights.total,
                         [&](T shift, T total) { state.merge({shift, {total, 0}}); });
      if (!this->leads()) continue;
      cuda::store(this->result + row * Base::kReals + c, state.shift);
      cuda::store(static_cast<T*>(this->second.data) + row * Base::kReals + c, state.weights.total);
    }
  }
};

template <class Formula, bool kWithin = Formula::kWithin>
struct FormulaSmallest : Kernel {
  static constexpr int kReals = Formula::kReals;

  JAXOPS_DEVICE void operator()(Shared&) const {
    const auto [batch, block] = blocks.divide(cuda::block_index());
    const int64_t i = block * kWarps + cuda::thread_index() / kWarp, row = batch * n + i;
    if (i >= n) return;
    const auto list = [&](int c) {
      const int64_t first = (row * kReals + c) * k;
      return cuda::Nearest<T>{result + first, second + first, k, m};
    };
    T limits[kReals];
    for (int c = 0; c < kReals; ++c) list(c).clear(), limits[c] = quiet_nan<T>();
    auto take = [&](int64_t j, const auto& values) {
      for (int c = 0; c < kReals; ++c) {
        const T value = values.reals[c];
        const bool offered = to_bits(value) != Candidate<T>::kAbsentBits && !(value > limits[c]);
        if (cuda::ballot(offered))
          limits[c] = list(c).offer(offered ? Candidate<T>::at(value, j) : Candidate<T>{});
      }
    };
    Formula::run(Thread<Formula, decltype(take), true>{*this, batches.locate(batch), i,
                                                       cuda::lane_index(), kWarp, take});
  }
};

// Within a radius, only the least is kept.
template <class Formula>
struct FormulaSmallest<Formula, true> : NearPairs<Formula> {
  JAXOPS_DEVICE void operator()(cuda::NoShared&) const {
    Candidate<T> least[Formula::kReals];
    const int64_t row = this->for_pairs([&](int64_t j, const auto& values) {
      for (int c = 0; c < Formula::kReals; ++c) {
        const Candidate<T> found = Candidate<T>::at(values.reals[c], j);
        if (to_bits(values.reals[c]) != Candidate<T>::kAbsentBits && found < least[c])
          least[c] = found;
      }
    });
    if (!this->leads()) return;
    const Images images = this->walker().images;
    const Tree<T>& tree = this->space.tree;
    for (int64_t at = row * Formula::kReals; const Candidate<T> found : least) {
      for (int c = 0; c < tree.d; ++c)
        cuda::store(this->shifts + at * tree.d + c,
                    found.is_missing() ? 0 : images.shift(uint32_t(found.index), c));
      cuda::store_index(this->second, at, found.is_missing() ? tree.m : found.index >> 32);
      cuda::store(this->result + at++, found.stored_value());
    }
  }
};

}  // namespace jaxops::formula
