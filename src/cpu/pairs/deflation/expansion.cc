#include "cpu/pairs/deflation/expansion.h"

#include <utility>

#include "cpu/pairs/deflation/repairs.h"

namespace jaxops::cpu {
namespace {

using V = Vec<float>;

// A step takes one feature of a run, or with pairing one from each third.
constexpr int kRun = Expansion::kRun, kThird = kRun / 3, kWidth = Expansion::kWidth;
constexpr int kLine = 16, kToSecondLevel = 2;  // The floats in a cache line, and a prefetch's hint.
// A row's lines of the result are asked for this many rows ahead, which is time enough for memory.
constexpr int kRowsAhead = 12;
// The places in a row's last run.
enum { kOwnTerms, kBound, kCoordinates };
static_assert(kCoordinates + 2 * Frame::kMostDirections <= kRun);

// In roundings of 2^-24, a square may err by 162, as one of differences may (see plain_terms.h):
//
//   120   the sums of products, by the bound below
//   15    rounding the rests, which the same bound keeps within 7 times the distance together
//   23    the differences of the coordinates, their squares, and adding those
//   3     what `split` leaves inexact
//
// A rounding in a sum loses at most 2^-24 of the terms so far. A product is at most half the sum of
// its factors' squares, and a paired one at most the sum of its four features' squares. So each
// feature's square has a weight, which counts the roundings that are still to come, and a row's
// bound is the weighted sum.
constexpr float kRoundingsForSums = 120;

template <bool kPairs>
constexpr int kRows = kPairs ? 4 : kTileRows;
template <bool kPairs>
using Sums = Pack<Pack<V, kTileVectors>, kRows<kPairs>>;

template <bool kPairs>
JAXOPS_INLINE Sums<kPairs> multiply(const float* a, const float* b, int steps) {
  Sums<kPairs> sums{};
  for (const float* end = a + steps; a != end; ++a, b += kWidth) {
    const auto of_b = [&](int third) __attribute__((always_inline)) {
      Pack<V, kTileVectors> vectors;
      JAXOPS_UNROLL
      for (int v = 0; v < kTileVectors; ++v)
        vectors[v] = in_register(load(b + third * kThird * kWidth + v * kLanes<float>));
      return vectors;
    };
    if constexpr (kPairs) {
      const auto first = of_b(0), second = of_b(1);
      JAXOPS_UNROLL
      for (int r = 0; r < kRows<kPairs>; ++r) {
        const V a0 = broadcast(a + r * kRun), a1 = broadcast(a + r * kRun + kThird);
        JAXOPS_UNROLL
        for (int v = 0; v < kTileVectors; ++v)
          sums[r][v] = in_register(fma(a0 + second[v], a1 + first[v], sums[r][v]));
      }
    }
    constexpr int kPlain = kPairs ? 2 : 0;
    const auto own = of_b(kPlain);
    JAXOPS_UNROLL
    for (int r = 0; r < kRows<kPairs>; ++r) {
      const V value = broadcast(a + r * kRun + kPlain * kThird);
      JAXOPS_UNROLL
      for (int v = 0; v < kTileVectors; ++v) sums[r][v] = fma(value, own[v], sums[r][v]);
    }
  }
  return sums;
}

// The products of a block's rows with a panel, a run at a time. A run of the panel stays in the
// first-level cache while all tiles pass it, and each of them asks for a share of the next.
template <bool kPairs>
class Products {
 public:
  static constexpr int kHeight = kRows<kPairs>;

  Products(const float* rows, int count, int room, const float* panel, float* totals)
      : rows_(rows),
        panel_(panel),
        totals_(totals),
        room_(room),
        share_(ceil_div(kRunSize / kLine, ceil_div(count, kHeight)) * kLine) {}

  // Of the tile that begins with row i. `next` is the run that will be multiplied after this one.
  JAXOPS_INLINE void add(int run, int steps, int i, int next) const {
    const int begin = i / kHeight * share_, end = std::min(begin + share_, kRunSize);
    for (int at = begin; at < end; at += kLine)
      __builtin_prefetch(panel_ + next * kRunSize + at, 0, kToSecondLevel);
    const Sums<kPairs> sums =
        multiply<kPairs>(rows_ + (run * room_ + i) * kRun, panel_ + run * kRunSize, steps);
    run ? keep<false>(sums, totals_ + i * kWidth) : keep<true>(sums, totals_ + i * kWidth);
  }

 private:
  static constexpr int kRunSize = kRun * kWidth;

  template <bool kFirst>
  static JAXOPS_INLINE void keep(const Sums<kPairs>& sums, float* totals) {
    JAXOPS_UNROLL
    for (int at = 0; at < kHeight * kTileVectors; ++at, totals += kLanes<float>) {
      const V sum = sums[at / kTileVectors][at % kTileVectors];
      store(totals, kFirst ? sum : load(totals) + sum);
    }
  }

  const float *const rows_, *const panel_;
  float* const totals_;
  const int room_, share_;
};

// Goes down a panel of the result, whose rows may each be shorter than the last.
class ResultRows {
 public:
  ResultRows(const Block& block, int i, int j)
      : size_(size_of(block.result.first.dtype)),
        shrink_(block.condensed * size_),
        step_(block.result.stride * size_ - i * shrink_),
        at_(static_cast<char*>(block.result_at(i, j).data)) {}

  JAXOPS_INLINE char* next() {
    return std::exchange(at_, at_ + std::exchange(step_, step_ - shrink_));
  }
  JAXOPS_INLINE void prefetch_next() {
    const char* row = next();
    JAXOPS_UNROLL
    for (int at = 0; at < kWidth; at += kLine)
      __builtin_prefetch(row + at * size_, 1, kToSecondLevel);
  }

 private:
  int64_t size_, shrink_, step_;
  char* at_;
};

// Fills in the last run of a row that a frame could not split. A finite one has all its pairs
// repaired. Infinity or NaN becomes the square of each pair, and needs no repair, unless infinity
// meets infinity: only then do the two bounds overflow.
void mark_out_of_range(const float* row, int d, float* last) {
  constexpr float kHalfOfOverflow = 0x1p127f;
  V sizes{};
  for (int k = 0; k < d; k += kLanes<float>)
    sizes = max_magnitude(sizes, abs(load(row + k, d - k)));
  const bool finite = !any(~is_finite(sizes));
  last[kOwnTerms] = finite ? 0 : any(sizes != sizes) ? quiet_nan<float>() : infinity<float>();
  last[kBound] = finite ? infinity<float>() : kHalfOfOverflow;
}

}  // namespace

Expansion::Expansion(const PairProblem& problem, Square square, double splits)
    : x_(problem.x),
      y_(problem.y),
      n_(problem.n),
      m_(problem.m),
      d_(problem.d),
      runs_(ceil_div(d_, kRun)),
      square_(square),
      pairs_(has_spare_adders()),
      measure_(Measure<float>::of(problem.metric)),
      risks_(runs_ * kRun) {
  double mean = 0;
  for (int place = 0; place < runs_ * kRun; ++place) {
    const int run = place / kRun, left = steps_in(run) - place % (pairs_ ? kThird : kRun);
    if (left <= 0) continue;
    // One more is for a product that is not fused, and two are for the factors of a paired one.
    const int to_come = (pairs_ ? 2 : 1) * left + runs_ - run + 1;
    const int weight = pairs_ && place % kRun < 2 * kThird ? 2 * (to_come + 2) : to_come;
    mean += risks_[place] = (weight + (pairs_ ? 4 : 2)) / kRoundingsForSums;  // For kOwnTerms.
  }
  const double step = pairs_ ? 0.5 : 1, split = splits * d_;  // Vectors of it, for one of pairs.
  prices_ = {step * d_ + 6, (pairs_ ? 0.39 : 0.54) * d_ + 13 + 5 * split, 3 + 2 * split,
             kLanes<float> * 20.0 + 2 * d_, float(mean / d_)};
}

std::optional<Expansion> Expansion::of(const PairProblem& problem, double splits) {
  const std::optional<Square> square = Square::of(problem, false);
  if (!square) return {};
  const Expansion own(problem, *square, splits);
  // A frame's sample costs about as much as this many vectors of pairs, and may be taken twice.
  constexpr double kSampling = 2500;
  Prices prices = own.prices_;
  prices.differences *= 1 - kSampling * kLanes<float> / (double(problem.n) * problem.m);
  const auto frame = [&](const Batch& batch) { return own.frame(batch); };
  return products_pay(problem.batches, prices, frame) ? std::optional(own) : std::nullopt;
}

Frame Expansion::frame(const Batch& batch) const {
  return Frame(batch[y_], m_, batch[x_], n_, d_, prices_);
}

int Expansion::steps_in(int run) const {
  return ceil_div(std::min(kRun, d_ - run * kRun), pairs_ ? 3 : 1);
}

void Expansion::split_rows(const Frame& frame, Matrix rows, int count, int room, float* to) const {
  alignas(64) float rest[Frame::kMostFeatures + 2 * kRun];
  std::fill_n(rest + d_, 2 * kRun, 0);
  for (int i = 0; i < room; ++i, to += kRun) {
    float* const last = to + runs_ * room * kRun;
    if (i >= count) {
      for (int run = 0; run <= runs_; ++run) std::fill_n(to + run * room * kRun, kRun, 0);
      continue;
    }
    const float least = frame.split(rows.row(i), rest, last + kCoordinates);
    Vec<double> own[2] = {};
    V bound{};
    for (int run = 0; run < runs_; ++run) {
      float* const values = to + run * room * kRun;
      const int steps = steps_in(run);
      for (int k = 0; k < kRun; k += kLanes<float>) {
        const int step = pairs_ ? k % kThird : k;
        const V some = load(rest + run * kRun + (k - step) / kThird * steps + step);
        const V kept = lane_numbers<float>() < float(steps - step) ? some : 0;
        store(values + k, kept), bound = fma(kept * kept, load(&risks_[run * kRun + k]), bound);
      }
      for (int k = 0; k < kThird; k += kLanes<double>) {
        const auto a0 = load_as_double(values + k), a1 = load_as_double(values + k + kThird);
        const auto a2 = load_as_double(values + k + 2 * kThird);
        own[0] += pairs_ ? (a0 + a1) * (a0 + a1) : fma(a0, a0, a1 * a1);
        own[1] = fma(a2, a2, own[1]);
      }
    }
    last[kOwnTerms] = sum_of_lanes<double>(own[0] + own[1]);
    last[kBound] = sum_of_lanes<float>(bound) + 2 * least * least;
    if (least != least) mark_out_of_range(view(rows.row(i), d_, rest), d_, last);
  }
}

void Expansion::split_panels(const Frame& frame, Matrix rows, int count, float* staging,
                             float* to) const {
  for (int first = 0; first < count; first += kWidth) {
    split_rows(frame, rows.from(first), std::min(kWidth, count - first), kWidth, staging);
    for (int run = 0; run <= runs_; ++run, to += kRun * kWidth) {
      const int columns = run < runs_ ? kRun : kCoordinates + 2 * frame.directions();
      const Buffer from{staging + run * kWidth * kRun, DType::kFloat32};
      pack_transposed({from, kRun, kWidth, columns}, kWidth, to);
    }
  }
}

void Expansion::fill(const Frame& frame, const float* rows, const float* panels, const Block& block,
                     float* totals) const {
  const auto run = pairs_ ? &Expansion::fill_panel<true> : &Expansion::fill_panel<false>;
  for (int j = block.first_column(0) / kWidth * kWidth; j < block.columns; j += kWidth)
    (this->*run)(frame.directions(), rows, panels + j * row_size(), block, j, totals);
  jaxops15_multiplied += int64_t{block.rows} * block.columns;
}

template <bool kPairs>
void Expansion::fill_panel(int directions, const float* rows, const float* panel,
                           const Block& block, int j, float* totals) const {
  constexpr int kStep = kLanes<float>;
  const int room = round_up(block.rows, kRowUnit), runs = runs_;
  const int end =
      block.condensed ? std::min<int64_t>(block.rows, j + kWidth - block.diagonal) : block.rows;
  const Products<kPairs> products(rows, end, room, panel, totals);
  const int last = runs - 1, full_steps = steps_in(0), last_steps = steps_in(last);
  for (int run = 0; run < last; ++run) {
    for (int i = 0; i < end; i += products.kHeight) products.add(run, full_steps, i, run + 1);
  }
  rows += runs * room * kRun, panel += runs * kRun * kWidth;

  const Square square = square_;
  const bool whole = j + kWidth <= block.columns && block.result.first.dtype == DType::kFloat32;
  const int columns = std::min(kWidth, block.columns - j);
  const auto begin = [&](int i) { return std::max(block.first_column(i) - j, 0); };
  // Rows that have the whole panel go straight into the result. The others replace their totals.
  const int direct = !whole            ? 0
                     : block.condensed ? std::clamp<int64_t>(j + 1 - block.diagonal, 0, end)
                                       : end;
  const float* const staged = totals;
  Repairs repairs(*measure_, square, block, j);
  const int lead = std::min(kRowsAhead, end);
  ResultRows result(block, 0, j), coming(block, lead, j);
  for (int i = 0; i < end; ++i, rows += kRun, totals += kWidth) {
    // The last run goes along with the roots and the stores, which leave the multipliers idle.
    if (i % products.kHeight == 0) products.add(last, last_steps, i, runs + 1);
    if (i + lead == end) [[unlikely]]
      coming = ResultRows(block, 0, j + kWidth);
    coming.prefetch_next();
    Pack<V, kTileVectors> squares;
    const auto of_b = [&](int place, int v) { return load(panel + place * kWidth + v * kStep); };
    JAXOPS_UNROLL
    for (int v = 0; v < kTileVectors; ++v)
      squares[v] =
          fma(splat<V>(-2), load(totals + v * kStep), rows[kOwnTerms] + of_b(kOwnTerms, v));
    for (int c = kCoordinates; c < kCoordinates + 2 * directions; c += 2) {
      JAXOPS_UNROLL
      for (int v = 0; v < kTileVectors; ++v) {
        const V apart = (rows[c] - of_b(c, v)) + (rows[c + 1] - of_b(c + 1, v));
        squares[v] = fma(apart, apart, squares[v]);
      }
    }
    float* const out = i < direct ? reinterpret_cast<float*>(result.next()) : totals;
    uint64_t doubts = 0;
    JAXOPS_UNROLL
    for (int v = 0; v < kTileVectors; ++v) {
      doubts |= uint64_t{bits_of(squares[v] <= rows[kBound] + of_b(kBound, v))} << v * kStep;
      store(out + v * kStep, square.finish(squares[v]));
    }
    if (i >= direct) [[unlikely]]
      doubts &= ~uint64_t{0} >> (64 - columns) & ~uint64_t{0} << begin(i);
    repairs.note(i, doubts, out);
  }
  repairs.run();
  for (int i = direct; i < end; ++i) {
    if (const int first = begin(i); first < columns)
      write(staged + i * kWidth + first, columns - first, block.result_at(i, j + first));
  }
}

}  // namespace jaxops::cpu
