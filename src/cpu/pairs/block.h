// Some rows of x against some rows of y, and the sizes in which loops take them.
#pragma once

#include "cpu/pairs/pack.h"

// For a tile's inner loop, whose counting would otherwise take turns from its arithmetic.
#define JAXOPS_UNROLL_TWICE _Pragma("GCC unroll 2")

namespace jaxops::cpu {

// A register tile is kTileRows x kTileVectors accumulators, which leaves registers for a vector
// per column, a row's value and a difference. Its rows stay in the first-level cache.
inline constexpr int kTileRows = 6, kTileVectors = kVectorRegisters / 8;
template <class T>
inline constexpr int kPanelWidth = kTileVectors * kLanes<T>;

// A block's packed columns stay in the second-level cache. More rows spread the cost of packing
// them, but the totals of rows longer than kDepth must fit there too.
inline constexpr int kBlockRows = 192, kBlockRowsWithoutTotals = 768, kFewestBlockRows = 24;
template <class T>
inline constexpr int kBlockColumns = 1024 / sizeof(T);
// Short rows leave room for more columns, and so for longer runs of stores.
inline constexpr int kMostBlockColumns = 2048;

// The least multiple of `unit` that cuts `size` into as few pieces as `most` does.
inline int64_t even_piece(int64_t size, int64_t most, int64_t unit) {
  return round_up(ceil_div(size, ceil_div(size, most)), unit);
}

// Each matrix begins where the block does.
struct Block {
  Matrix x, y, result;
  Buffer weights;
  int64_t d;
  int rows, columns;
  Matrix seed{}, distances{};  // For a tangent.

  // Where only pairs above a diagonal are wanted, row i begins at column i + diagonal, and each row
  // of the result is one shorter than the last.
  bool condensed = false;
  int64_t diagonal = 0;

  int first_column(int i) const { return condensed ? std::max<int64_t>(i + diagonal, 0) : 0; }
  Buffer result_at(int i, int j) const {
    return result.first + (i * result.stride + j - (condensed ? i * (i - 1) / 2 : 0));
  }
};

// The states of consecutive pairs, row after row with no gaps, as one plane per member. A plane
// has room for a vector to run past its end.
template <class T>
struct States {
  T* first;
  int64_t plane;

  States operator+(int64_t pairs) const { return {first + pairs, plane}; }
  template <int kWidth>
  JAXOPS_INLINE Pack<Vec<T>, kWidth> get(int64_t pair) const {
    Pack<Vec<T>, kWidth> state;
    JAXOPS_UNROLL
    for (int w = 0; w < kWidth; ++w) state[w] = load(first + w * plane + pair);
    return state;
  }
  template <int kWidth>
  JAXOPS_INLINE void set(int64_t pair, Pack<Vec<T>, kWidth> state) const {
    JAXOPS_UNROLL
    for (int w = 0; w < kWidth; ++w) store(first + w * plane + pair, state[w]);
  }
};

// Takes a strip of states into running totals. After the last, the strip holds them.
template <class Reducer, class T = typename Reducer::Scalar>
void absorb_strip(States<T> totals, States<T> rests, States<T> strip, int pairs, bool first,
                  bool last) {
  constexpr int kWidth = Reducer::kWidth;
  for (int p = 0; p < pairs; p += kLanes<T>) {
    Pack<Vec<T>, kWidth> total = strip.template get<kWidth>(p), rest{};
    if (!first) {
      Reducer::merge(rest = total, rests.template get<kWidth>(p));
      Reducer::absorb(total = totals.template get<kWidth>(p), rest);
    }
    if (last) {
      strip.set(p, total);
    } else {
      totals.set(p, total), rests.set(p, rest);
    }
  }
}

// What a loop needs to know of the states that it holds.
template <class T>
struct StateType {
  int width;
  void (*absorb)(States<T> totals, States<T> rests, States<T> strip, int pairs, bool first,
                 bool last);

  template <class Reducer>
  static StateType of() {
    return {Reducer::kWidth, absorb_strip<Reducer>};
  }
};

// Calls tile(height, vectors, i, j) to cover a strip from column `first` on, with tiles of
// `most_rows` where they fit and of one row elsewhere, and of kTileVectors or one vector.
//
// A strip has no gaps, so a row's last vector may spill into the start of the next row. Going from
// right to left, and down each tile, lets the right values arrive later.
template <class T, class Tile>
JAXOPS_INLINE void cover_strip(int rows, int most_rows, int first, int columns, Tile tile) {
  const int height = rows == most_rows ? rows : 1;
  for (int j = round_up(columns, kLanes<T>); j > first;) {
    const int vectors = j % kPanelWidth<T> ? 1 : kTileVectors;
    j -= vectors * kLanes<T>;
    for (int i = 0; i < rows; i += height) tile(height, vectors, i, j);
  }
}

}  // namespace jaxops::cpu
