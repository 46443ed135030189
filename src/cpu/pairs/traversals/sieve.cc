#include "cpu/pairs/traversals/sieve.h"

#include <algorithm>
#include <cmath>

#include "cpu/memory.h"
#include "ops/metrics/list.h"

namespace jaxops::cpu {
namespace {

using V = Vec<float>;
constexpr int kStep = kLanes<float>;

// With fewer features or queries, rounding and testing cost what the products save. Among the first
// points, or with fewer per neighbour, too many pass.
constexpr int kLeastFeatures = 24, kLeastQueries = 48, kLeastPointsPerNeighbour = 256;
// A row's integers have this norm before they are rounded, and at most half the root of kLongestRow
// more after. So they fit in 16 bits, and any sum of their products in 32.
constexpr float kNorm = 32000;
constexpr int kLongestRow = 1 << 16;
// Rows per task, when points are rounded; and the rows whose median is the centre.
constexpr int kTaskRows = 512, kSample = 15;

// Allowances for float32's own roundings: in a squared norm, in a distance, and near underflow.
constexpr float kSquareSlack = 1 - 0x1p-19f, kDistanceSlack = 1 + 0x1p-15f, kLeastNorm = 0x1p-50f;

float sum_of(V lanes) {
  return merge_lanes<float>(Pack<V, 1>{lanes},
                            [](auto& sum, auto other) { sum[0] += other[0]; })[0];
}

}  // namespace

std::atomic<int64_t> jaxops15_sifted_out;

std::shared_ptr<Sieve> Sieve::of(const NeighbourProblem& problem, const Shares& shares) {
  std::shared_ptr<Sieve> sieve;
  if (!kHasPairedProducts || problem.d < kLeastFeatures || problem.d > kLongestRow ||
      shares.usual_own < kLeastQueries ||
      shares.usual_other / kLeastPointsPerNeighbour < problem.k + 4) {
    return sieve;
  }
  visit_distance<float>(problem.metric, [&]<class Metric>(const Metric& metric) {
    if constexpr (std::is_same_v<Metric, Euclidean<float>>)
      sieve = std::make_shared<Sieve>(problem, 0);
    if constexpr (std::is_same_v<Metric, SqEuclidean<float>>)
      sieve = std::make_shared<Sieve>(problem, metric.factor);
  });
  return sieve;
}

Sieve::Sieve(const NeighbourProblem& problem, float factor)
    : problem_(problem),
      sets_(partition(problem.batches, problem.y.slot).kept),
      factor_(factor),
      pairs_per_row_(ceil_div(problem.d, 2)),
      centres_(volume(sets_) * problem.d),
      pairs_(allocate<int32_t>(volume(sets_) * problem.m * pairs_per_row_)),
      summaries_(allocate<Summary>(volume(sets_) * problem.m)) {}

Job Sieve::stages() {
  const int64_t sets = volume(sets_), m = problem_.m, runs = ceil_div(m, kTaskRows);
  const auto round_points = [=, this](int64_t task) {
    const int64_t set = task / runs, first = task % runs * kTaskRows;
    const Matrix y = Batch{}.moved(sets_, set)[problem_.y];
    for (int64_t j = first; j < std::min(m, first + kTaskRows); ++j) {
      summaries_[set * m + j] = round(y.row(j), set, &pairs_[(set * m + j) * pairs_per_row_]);
    }
  };
  return {{sets, 200.0 * centres_.size(), [this](int64_t set) { find_centre(set); }},
          {sets * runs, 2.0 * sets * m * problem_.d, round_points}};
}

// Any centre is right. One amid the points makes their norms small, and so their roundings.
void Sieve::find_centre(int64_t index) {
  const Batch batch = Batch{}.moved(sets_, index);
  const auto* mask = batch.start<uint8_t>(problem_.present);
  std::vector<int64_t> rows;
  for (int64_t s = 0, m = problem_.m; s < kSample; ++s) {
    const uint8_t* end = mask + m * (s + 1) / kSample;
    const uint8_t* found = std::find(mask + m * s / kSample, end, 1);
    if (found != end) rows.push_back(found - mask);
  }
  for (int64_t k = 0; k < problem_.d; ++k) {
    float values[kSample] = {}, *end = values;
    for (int64_t row : rows) {
      if (const float value = read_one<float>(batch[problem_.y].row(row) + k); is_finite(value))
        *end++ = value;
    }
    float* middle = values + (end - values) / 2;
    std::nth_element(values, middle, end);
    centres_[index * problem_.d + k] = *middle;
  }
}

Sieve::Summary Sieve::round(Buffer row, int64_t set, int32_t* pairs) const {
  const int64_t d = problem_.d;
  const float* centre = &centres_[set * d];
  const auto for_each_vector = [&](auto visit) __attribute__((always_inline)) {
    float staging[kDepth];
    for (int64_t start = 0; start < d; start += kDepth) {
      const int length = std::min<int64_t>(kDepth, d - start);
      const float* values = view(row + start, length, staging);
      for (int k = 0; k < length; k += kStep)
        visit(start + k, load(values + k, length - k) - load(centre + start + k, length - k));
    }
  };
  V squares{}, residuals{};
  for_each_vector([&](int64_t, V values) { squares = fma(values, values, squares); });
  const float norm = std::sqrt(sum_of(squares)) + kLeastNorm;
  if (!(norm < 1 / kLeastNorm)) {  // Nothing is known of it, so it always passes.
    std::fill_n(pairs, pairs_per_row_, 0);
    return {0, 0, INFINITY};
  }

  const float scale = norm / kNorm, inverse = kNorm / norm;
  Vec<int32_t> exact_squares{};
  for_each_vector([&](int64_t k, V values) {
    const V whole = (values * inverse + kRounder<V>)-kRounder<V>, residual = values - whole * scale;
    const auto integers = __builtin_convertvector(whole, Vec<int32_t>);
    const auto narrow = __builtin_convertvector(integers, Vec<int16_t, kStep>);
    residuals = fma(residual, residual, residuals), exact_squares += integers * integers;
    const int64_t left = 4 * (pairs_per_row_ - k / 2);
    left >= int64_t{sizeof narrow} ? std::memcpy(pairs + k / 2, &narrow, sizeof narrow)
                                   : std::memcpy(pairs + k / 2, &narrow, left);
  });
  int32_t square = 0;
  for (int lane = 0; lane < kStep; ++lane) square += exact_squares[lane];
  return {scale, square * scale * scale * kSquareSlack,
          std::sqrt(sum_of(residuals)) * 1.01f + norm * 0x1p-20f + kLeastNorm};
}

Sieve::Queries::Queries(const Sieve& sieve, const Share& share)
    : sieve_(sieve),
      set_(share.batch.offsets[sieve.problem_.y.slot] / (sieve.problem_.m * sieve.problem_.d)),
      origin_(set_ * sieve.problem_.m),
      width_(share.width),
      pairs_(width_ * sieve.pairs_per_row_),
      scales_(width_),
      squares_(width_),
      moved_(width_),
      reaches_(width_) {
  const Matrix x = share.batch[sieve.problem_.x].from(share.first);
  std::vector<int32_t> row(sieve.pairs_per_row_);
  std::fill_n(squares_.data(), width_, Format<float>::kEpsilon / Format<float>::kLeast);  // Far.
  for (int q = 0; q < share.count; ++q) {
    const Summary summary = sieve.round(x.row(q), set_, row.data());
    scales_[q] = 2 * summary.scale, squares_[q] = summary.square, moved_[q] = summary.moved;
    limit(q, NAN);
    for (size_t p = 0; p < row.size(); ++p)
      pairs_[(q / kStep * row.size() + p) * kStep + q % kStep] = row[p];
  }
}

void Sieve::Queries::limit(int query, float distance) {
  const float norm = sieve_.factor_ ? std::sqrt(distance / sieve_.factor_) : distance;
  reaches_[query] = norm * kDistanceSlack + moved_[query];
}

void Sieve::Queries::sift(int64_t first, int count, std::vector<int64_t>* passed) const {
  for (int lane = 0, step; lane < width_; lane += step) {
    const bool wide = lane + kPanelWidth<float> <= width_;
    step = wide ? kPanelWidth<float> : kStep;
    int64_t j = first;
    for (; j + kTileRows <= first + count; j += kTileRows)
      wide ? tile<kTileRows, kTileVectors>(j, lane, passed) : tile<kTileRows, 1>(j, lane, passed);
    for (; j < first + count; ++j)
      wide ? tile<1, kTileVectors>(j, lane, passed) : tile<1, 1>(j, lane, passed);
  }
}

template <int kRows, int kVectors>
__attribute__((noinline)) void Sieve::Queries::tile(int64_t point, int lane,
                                                    std::vector<int64_t>* passed) const {
  const int64_t depth = sieve_.pairs_per_row_;
  const int32_t *y = &sieve_.pairs_[(origin_ + point) * depth], *x = pairs_.data() + lane * depth;
  Pack<Pack<Vec<int32_t>, kVectors>, kRows> products{};
  for (const int32_t* end = y + depth; y != end; ++y, x += kStep) {
    JAXOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v)
        products[r][v] += paired_products(load(x + v * depth * kStep), broadcast(y + r * depth));
    }
  }

  uint32_t passing = 0;
  JAXOPS_UNROLL
  for (int r = 0; r < kRows; ++r) {
    const Summary& summary = sieve_.summaries_[origin_ + point + r];
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      const int at = lane + v * kStep;
      const V product = __builtin_convertvector(products[r][v], V) * load(scales_.data() + at);
      const V square =
          fma(product, splat<V>(-summary.scale), load(squares_.data() + at) + summary.square);
      const V reach = load(reaches_.data() + at) + summary.moved;
      passing |= uint32_t(any(!(square > reach * reach))) << (r * kVectors + v);
    }
  }
  for (; passing; passing &= passing - 1) {
    const int bit = __builtin_ctz(passing);
    passed[lane / kStep + bit % kVectors].push_back(point + bit / kVectors);
  }
}

}  // namespace jaxops::cpu
