#include "cpu/pairs/formulas/distances.h"

#include <algorithm>
#include <cmath>

#include "ops/space/tree.h"

namespace jaxops::cpu {
namespace {

// From this depth on, a tile takes long enough to hide fetching other lines.
constexpr int kPrefetchDepth = 32;

// Whether is_found(vector) holds for any value of the rows.
template <class T, class Test>
bool any_value(Matrix matrix, int rows, int64_t d, Test is_found) {
  T staging[kDepth];
  decltype(Vec<T>{} < 0) found{};
  if (matrix.stride == d) d *= rows, rows = 1;
  for (int r = 0; r < rows; ++r) {
    for (int64_t start = 0; start < d; start += kDepth) {
      const int length = std::min<int64_t>(kDepth, d - start);
      const T* run = view(matrix.row(r) + start, length, staging);
      for (int k = 0; k < length; k += kLanes<T>) found |= is_found(load(run + k, length - k));
    }
  }
  return any(found);
}

}  // namespace

// A tile pays for packing, and for the lanes that the columns leave empty. A lone pair pays for a
// second load per step, and for joining its lanes. But only a tile adds the features in the order
// that a tree does.
template <class T>
void Distances<T>::Constants::suit(double rows, double columns, int64_t d) {
  tiled = d <= kMostAxes ||
          std::ceil(columns / kLanes<T>) * (rows * d * cost + 30 * round_up(d, kLanes<T>)) <
              rows * columns * (ceil_div(d, kLanes<T>) * (cost + 3) + 60);
}

template <class T>
void Distances<T>::begin(const Block& block) {
  block_ = &block, has_tiny_.reset(), zeros_ = 0;
  direct_ = tiled_ && measure_.finishes_tiles && block.d <= kDepth && !block.condensed &&
            block.columns % kPanelWidth<T> == 0 && block.result.first.dtype == kDTypeOf<T>;
}

template <class T>
void Distances<T>::pack(int64_t k, int depth) {
  if (!tiled_) return;
  pack_transposed(block_->y.window(0, block_->columns, k, depth), kPanelWidth<T>, panels(k));
  if (measure_.weighted)
    measure_.scales(static_cast<const T*>(block_->weights.data) + k, depth, scales_);
}

template <class T>
void Distances<T>::fill(int i, int rows, int64_t k, int depth, States<T> strip) {
  const Block& block = *block_;
  const int columns = block.columns, first = block.first_column(i);
  if (!tiled_) {
    for (int j = first; j < columns; ++j) {
      for (int r = 0; r < rows; ++r)
        measure_.pair(pair_at(i + r, j, k, depth), strip + (r * columns + j));
    }
    return;
  }
  const int most = measure_.tile_rows, ahead = i + 2 * most;
  const bool deep = depth >= kPrefetchDepth;
  // Rows that are read side by side look like no stream to the processor.
  if (deep) prefetch(block.x.window(ahead, std::min(most, block.rows - ahead), k, depth));
  const Strided<T> x = view(block.x.window(i, rows, k, depth), panels_.values[1]);
  const int step = deep ? kPanelWidth<T> : columns;
  // After one doubt, more are likely, and each would have its strip computed twice.
  for (int j = 0; is_direct(rows) && j < columns; j += step) {
    const Window out = block.result.window(i, rows, j, step);
    if (deep) prefetch(out);
    const States<T> to{static_cast<T*>(out.first.data), 0};
    direct_ = !measure_.finish_tiles({x, panels(k) + j * depth, scales_, depth, to, out.stride},
                                     step / kPanelWidth<T>);
  }
  if (is_direct(rows)) return;
  cover_strip<T>(rows, most, first, columns, [&](int height, int vectors, int r, int j) {
    if (deep && k + depth == block.d) {
      prefetch({block.result_at(i + r, j), block.result.stride - block.condensed * (i + r), height,
                vectors * kLanes<T>});
    }
    measure_.tile(height, vectors,
                  {{x[r], x.stride},
                   panels(k) + j * depth,
                   scales_,
                   depth,
                   strip + (r * columns + j),
                   columns});
  });
}

template <class T>
void Distances<T>::consume(int i, int rows, States<T> states) {
  const Block& block = *block_;
  if (is_direct(rows)) return;
  const bool contiguous = !block.condensed && block.result.stride == block.columns;
  for (int r = 0; r < (contiguous ? 1 : rows); ++r) {
    const int j = block.first_column(i + r), first = r * block.columns + j;
    const int count = (contiguous ? rows : 1) * block.columns - j;
    write_with(block.result_at(i + r, j), count, panels_.values[1], [&](T* out) {
      if (measure_.finish(states + first, count, out))
        repair(states + first, i * block.columns + first, count, out);
    });
  }
}

template <class T>
void Distances<T>::repair(States<T> states, int first, int count, T* out) {
  if (tiled_ && measure_.careful_in_lanes) return repair_in_lanes(states, first, count, out);
  const T* last_sums = states.first + (measure_.states.width - 1) * states.plane;
  for (int p = 0; p < count; p += kLanes<T>) {
    const Vec<T> sums = load(states.first + p);
    auto doubted = measure_.trust.doubts(Pack<Vec<T>, 2>{sums, load(last_sums + p)}) &
                   (lane_numbers<T>() < T(count - p));
    if (!any(doubted)) continue;
    if (any(doubted & (sums == 0)) && zero_is_exact()) doubted &= sums != 0;
    for_each_lane(doubted, [&](int lane) {
      const int pair = first + p + lane;
      out[p + lane] =
          measure_.careful(pair_at(pair / block_->columns, pair % block_->columns, 0, block_->d));
    });
  }
}

template <class T>
void Distances<T>::repair_in_lanes(States<T> states, int first, int count, T* out) {
  const Block& block = *block_;
  // A triangle's row begins anywhere, but panels are read from their start.
  const int skipped = first % block.columns, columns = block.columns;
  T staging[kDepth], whole_row[kMostBlockColumns];
  if (skipped) std::copy_n(out, count, whole_row + skipped);
  for (int p = 0; p < count; p += columns) {
    const T* x = view(block.x.row((first + p) / columns), block.d, staging);
    measure_.repair({{x, 0}, panels(0), scales_, int(block.d), states + (p - skipped), 0}, columns,
                    !zero_is_exact(), skipped ? whole_row : out + p);
  }
  if (skipped) std::copy_n(whole_row + skipped, count, out);
}

// Looking costs as much as a careful pair per row, so it waits until zeros prove common.
template <class T>
bool Distances<T>::zero_is_exact() {
  const Block& block = *block_;
  if (!has_tiny_ && ++zeros_ * 16 > block.rows + block.columns) {
    const auto is_tiny = [trust = measure_.trust](Vec<T> values) { return trust.is_tiny(values); };
    const auto has_tiny_scale = [&](Vec<T> weights) {
      T values[kLanes<T>];
      store(values, weights);
      measure_.scales(values, kLanes<T>, values);
      return Trust<T>::is_tiny_scale(load(values));
    };
    has_tiny_ = any_value<T>(block.x, block.rows, block.d, is_tiny) ||
                any_value<T>(block.y, block.columns, block.d, is_tiny) ||
                (measure_.weighted && any_value<T>({block.weights}, 1, block.d, has_tiny_scale));
  }
  return has_tiny_ == false;
}

template class Distances<float>;
template class Distances<double>;

}  // namespace jaxops::cpu
