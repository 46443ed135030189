// The CPU's loops around a user's formula, whose compute type is JAXOPS_SCALAR.
//
// A formula is a struct with the numbers of its columns and values, and a function run(lanes). That
// takes the steps that depend on the own rows alone, and passes the rest to lanes.each(), as a
// function from another row to the pair's Values.
#pragma once

#include "cpu/pairs/formulas/compiled_chunk.h"
#include "cpu/vector.h"
#include "ops/reducers/sum.h"

#define JAXOPS_STEP JAXOPS_INLINE
// Otherwise more than 16 values would go through memory at each turn.
#define JAXOPS_UNROLL_VALUES _Pragma("GCC unroll 128")

namespace jaxops::formula {

using T = JAXOPS_SCALAR;
using Real = Vec<T>;
using Integer = Vec<Format<T>::Signed>;
using Unsigned = Vec<Format<T>::Bits>;
using Truth = Integer;

template <class To, class From>
JAXOPS_STEP To convert(From from) {
  return __builtin_convertvector(from, To);
}
JAXOPS_STEP bool any_lane(Truth truth) { return cpu::any(truth); }

}  // namespace jaxops::formula

#include "custom/steps.h"

namespace jaxops::formula {

// GCC makes a comparison's vector by a masked load of a constant. If no lane is set and nothing
// else has read that page, such a load takes hundreds of cycles each time.
JAXOPS_STEP void touch_constants() {
  static const char kAmongThem = 1;
  [[maybe_unused]] const char read = *static_cast<const volatile char*>(&kAmongThem);
}

// Moving a word as a real keeps its bits.
JAXOPS_STEP Real word(const T* from) { return real(bit_cast<Format<T>::Bits>(*from)); }

// What all pairs share.
template <class Formula>
struct Parameters {
  const T* const words;

  JAXOPS_STEP Real parameter(int c) const { return word(words + c); }
  JAXOPS_STEP Real lookup(Integer given) const {
    const Integer places = below(Formula::kTable, given);
    const T* const table = words + Formula::kParameters;
    Unsigned found;
    for (int i = 0; i < kLanes<T>; ++i) found[i] = bit_cast<Format<T>::Bits>(table[places[i]]);
    return bit_cast<Real>(found);
  }
};

// Vectors of pairs that are taken together, so that their chains of steps hide each other's
// latency.
template <class Formula>
inline constexpr int kTogether = Formula::kCost <= 48    ? 4
                                 : Formula::kCost <= 120 ? 2
                                                         : 1;

// A map over packed pairs, in which the own row changes from lane to lane too.
template <class Formula>
struct PackedLanes : Parameters<Formula> {
  static constexpr int kQuad = 16 / sizeof(T);

  const cpu::CompiledBlock<T> block;

  struct Row {
    const Real *owns, *others;

    JAXOPS_STEP Real own(int c) const { return owns[c]; }
    JAXOPS_STEP Real other(int c) const { return others[c]; }
  };

  JAXOPS_STEP Real shift(int c) const { return word(block.shift + c); }
  JAXOPS_STEP Real* scratch() const { return block.scratch; }

  template <class Body>
  JAXOPS_STEP void each(Real absent, Body body) const {
    Row row{block.own, block.other};
    Real* out = block.out;
    Real totals[Formula::kTotals + 1] = {};
    for (int v = 0; v < block.vectors; ++v) {
      auto values = body(row);
      values.keep &= Truth(block.present[v]);
      values.mask(absent);
      JAXOPS_UNROLL_VALUES
      for (int c = 0; c < Formula::kReals; ++c) {
        const int total = c - (Formula::kReals - Formula::kDeposits - Formula::kTotals);
        total >= 0 && total < Formula::kTotals ? totals[total] += values.reals[c]
                                               : * out++ = values.reals[c];
      }
      JAXOPS_UNROLL_VALUES
      for (int c = 0; c < Formula::kIntegers; ++c) *out++ = Real(values.integers[c]);
      row.owns += round_up(Formula::kOwn, kQuad), row.others += round_up(Formula::kOther, kQuad);
    }
    JAXOPS_UNROLL_VALUES
    for (int c = 0; c < Formula::kTotals; ++c) block.totals[c] = totals[c];
  }
};

// One vector of own rows against a chunk.
template <class Formula, bool kSums>
struct Lanes : Parameters<Formula> {
  // Those for the own rows. The other rows' follow them, and then the deposits and their places.
  static constexpr int kReals = Formula::kReals - Formula::kOtherReals - Formula::kDeposits;
  static constexpr int kIntegers =
      Formula::kIntegers - Formula::kOtherIntegers - Formula::kDeposits;
  static constexpr int kOthers = Formula::kOtherReals + Formula::kOtherIntegers;
  using Result = Values<Formula::kReals, Formula::kIntegers>;

  const cpu::CompiledChunk<T> chunk;
  const int lane;

  struct Row {
    const Lanes& lanes;
    int j;

    JAXOPS_STEP Real other(int c) const {
      return word(lanes.chunk.other + int64_t{j} * Formula::kOther + c);
    }
    JAXOPS_STEP Real pair(int c) const {
      const cpu::CompiledChunk<T>& chunk = lanes.chunk;
      const T* from = chunk.pairs + c * chunk.pair_plane + j * chunk.pair_stride + lanes.lane;
      return cpu::load(from, chunk.count - lanes.lane);
    }
  };

  JAXOPS_STEP Real own(int c) const { return cpu::load(chunk.own + c * chunk.width + lane); }
  JAXOPS_STEP Real* scratch() const { return reinterpret_cast<Real*>(chunk.scratch); }

  template <class Body>
  JAXOPS_STEP void each(Real absent, Body body) const {
    Result total{};
    for (int j = 0; j < chunk.rows;) {
      const int end = chunk.rows < j + kPlainRows ? chunk.rows : j + kPlainRows;
      Result run{};
      for (constexpr int kRows = kTogether<Formula>; kRows > 1 && j + kRows <= end; j += kRows)
        take<kRows>(absent, body, j, run);
      for (; j < end; ++j) take<1>(absent, body, j, run);
      if (kSums) add(total, run);
    }
    if (kSums) put(total, chunk.out + lane, chunk.width);
  }

 private:
  template <int kRows, class Body>
  JAXOPS_STEP void take(Real absent, Body& body, int j, Result& run) const {
    Result results[kRows];
    JAXOPS_UNROLL
    for (int r = 0; r < kRows; ++r) results[r] = body(Row{*this, j + r});
    JAXOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      if (kOthers) results[r].keep &= has_row();
      if (kOthers || Formula::kMasks) results[r].mask(absent);
      if (kOthers) add_to_other(results[r], chunk.other_sums + (j + r) * kOthers);
      if (Formula::kDeposits) deposit(results[r]);
      kSums ? add(run, results[r])
            : put(results[r], chunk.out + (j + r) * chunk.width + lane, chunk.rows * chunk.width);
    }
  }

  JAXOPS_STEP Truth has_row() const { return cpu::lane_numbers<T>() < T(chunk.count - lane); }

  static JAXOPS_STEP void add_to_other(const Result& values, Real* sums) {
    JAXOPS_UNROLL_VALUES
    for (int c = 0; c < Formula::kOtherReals; ++c) *sums++ += values.reals[kReals + c];
    JAXOPS_UNROLL_VALUES
    for (int c = 0; c < Formula::kOtherIntegers; ++c, ++sums)
      *sums = Real(plus(Integer(*sums), values.integers[kIntegers + c]));
  }

  JAXOPS_STEP void deposit(const Result& values) const {
    constexpr int kFirstTerm = Formula::kReals - Formula::kDeposits;
    constexpr int kFirstPlace = Formula::kIntegers - Formula::kDeposits;
    Integer places[Formula::kDeposits + 1];
    for (int k = 0; k < Formula::kDeposits; ++k)
      places[k] = below(Formula::kDeposited, values.integers[kFirstPlace + k]);
    cpu::for_each_lane(values.keep & has_row(), [&](int i) {
      for (int k = 0; k < Formula::kDeposits; ++k)
        chunk.deposits[places[k][i]].add(chunk.weight * values.reals[kFirstTerm + k][i]);
    });
  }

  static JAXOPS_STEP void add(Result& sums, const Result& terms) {
    JAXOPS_UNROLL_VALUES
    for (int c = 0; c < kReals; ++c) sums.reals[c] += terms.reals[c];
    JAXOPS_UNROLL_VALUES
    for (int c = 0; c < kIntegers; ++c)
      sums.integers[c] = plus(sums.integers[c], terms.integers[c]);
  }
  static JAXOPS_STEP void put(const Result& values, T* to, int64_t stride) {
    JAXOPS_UNROLL_VALUES
    for (int c = 0; c < kReals; ++c) cpu::store(to + c * stride, values.reals[c]);
    JAXOPS_UNROLL_VALUES
    for (int c = 0; c < kIntegers; ++c)
      cpu::store(to + (kReals + c) * stride, bit_cast<Real>(values.integers[c]));
  }
};

template <class Formula, bool kSums>
JAXOPS_STEP void run(const void* work) {
  touch_constants();
  if constexpr (Formula::kWithin) {
    const auto& block = *static_cast<const cpu::CompiledBlock<T>*>(work);
    Formula::run(PackedLanes<Formula>{{block.parameters}, block});
  } else {
    const auto& chunk = *static_cast<const cpu::CompiledChunk<T>*>(work);
    for (int lane = 0; lane < chunk.width; lane += kLanes<T>)
      Formula::run(Lanes<Formula, kSums>{{chunk.parameters}, chunk, lane});
  }
}

}  // namespace jaxops::formula

// GCC interleaves independent chains only when asked.
#ifdef __clang__
#define JAXOPS_INTERLEAVED
#else
#define JAXOPS_INTERLEAVED \
  __attribute__((optimize("schedule-insns", "sched-pressure", "fp-contract=off")))
#endif

#define JAXOPS_EXPORT_LANES(Formula, kSums)                                                 \
  extern "C" __attribute__((visibility("default"))) JAXOPS_INTERLEAVED void jaxops15_entry( \
      const void* work) {                                                                   \
    jaxops::formula::run<Formula, kSums>(work);                                             \
  }
#define JAXOPS_EXPORT_sum(Formula) JAXOPS_EXPORT_LANES(Formula, true)
#define JAXOPS_EXPORT_store(Formula) JAXOPS_EXPORT_LANES(Formula, false)
#define JAXOPS_EXPORT_logsumexp(Formula) JAXOPS_EXPORT_LANES(Formula, false)
#define JAXOPS_EXPORT_smallest(Formula) JAXOPS_EXPORT_LANES(Formula, false)
