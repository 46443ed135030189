#include "cpu/pairs/nearest_of_few.h"

#include "cpu/pairs/unit_rows.h"

namespace jaxops::cpu {
namespace {

constexpr int kMostFewPoints = 96;
// A step takes two points and this many vectors of queries, which hides the latency of its sums.
constexpr int kFewVectors = 4, kFewQueries = kFewVectors * kLanes<float>;
// The features of the queries that are packed at a time, and stay in the first-level cache.
constexpr int kPackedFeatures = 4096;

template <class Metric>
class NearestOfFew {
  using V = Vec<float>;
  // A root takes longer than all else, so only the least square gets one.
  static constexpr bool kDefersRoot = std::is_same_v<Metric, Euclidean<float>>;

  struct Best {
    V value = infinity<V>(), second = value;
    Vec<int32_t> index{};
  };
  using Bests = Pack<Best, kFewVectors>;

 public:
  NearestOfFew(const NeighbourProblem& problem, const Metric& metric, const Trust<float>& trust)
      : problem_(problem), metric_(metric), trust_(trust), d_(problem.d), unit_(d_) {}

  bool run(const Share& share) {
    if (!read_points(share)) return false;
    const Matrix queries = share.batch[problem_.x].from(share.first);
    const int most = std::max(kPackedFeatures / d_ / kFewQueries, 1) * kFewQueries;
    const int row_bytes = d_ * size_of(queries.first.dtype);
    for (int first = 0; first < share.count; first += most) {
      const int count = std::min(most, share.count - first), whole = round_up(count, kLanes<float>);
      pack_transposed(queries.window(first, count, 0, d_), kLanes<float>, packed_);
      std::fill(packed_ + whole * d_, packed_ + round_up(count, kFewQueries) * d_, 0);
      for (int q = 0; q < count; q += kFewQueries) {
        later_ =
            static_cast<const char*>(queries.first.data) + int64_t{first + most + q} * row_bytes;
        if (!answer(packed_ + q * d_, share.row + first + q, count - q)) return false;
      }
    }
    return true;
  }

 private:
  bool read_points(const Share& share) {
    const Matrix excluded = share.batch[problem_.excluded].from(share.first);
    for (int q = 0; q < (excluded.stride ? share.count : 1); ++q) {
      if (uint64_t(excluded.index(q)) < uint64_t(problem_.m)) return false;
    }
    const uint8_t* present = share.batch.start<uint8_t>(problem_.present);
    for (int j = 0; j < problem_.m; ++j) indices_[count_] = j, count_ += present[j] != 0;
    const Matrix given = share.batch[problem_.y];
    const Matrix rows = problem_.raw_points ? unit_.of(given, problem_.m) : given;
    if (rows.first.dtype != DType::kFloat32) staging_.resize(problem_.m * d_);
    points_ = view(rows.window(0, problem_.m, 0, d_), staging_.data());
    spread_ = ceil_div(2 * kFewVectors * kVectorBytes, std::max(count_, 1));
    return count_ > 0;
  }

  // Of the finished distances, or else of their sums.
  template <bool kFinishes>
  JAXOPS_INLINE Bests least(const float* x) {
    const int d = d_, spread = spread_;
    const char* later = later_;
    Bests best;
    for (int j = 0; j < count_; j += 2) {
      const int pair[2] = {indices_[j], indices_[std::min(j + 1, count_ - 1)]};
      const float* y[2] = {points_[pair[0]], points_[pair[1]]};
      Pack<Pack<StateOf<Metric, V>, kFewVectors>, 2> states{};
      for (int k = 0; k < d; ++k, later += spread) {
        __builtin_prefetch(later, 0, 2), __builtin_prefetch(later + spread / 2, 0, 2);
        JAXOPS_UNROLL
        for (int v = 0; v < kFewVectors; ++v) {
          const V feature = in_register(load(x + (v * d + k) * kLanes<float>));
          JAXOPS_UNROLL
          for (int r = 0; r < 2; ++r) metric_.step(states[r][v], feature, broadcast(y[r] + k));
        }
      }
      JAXOPS_UNROLL
      for (int r = 0; r < 2; ++r) {
        if (j + r == count_) break;
        JAXOPS_UNROLL
        for (int v = 0; v < kFewVectors; ++v) {
          const V value = kFinishes ? metric_.finish(states[r][v]) : states[r][v][0];
          if (!kFinishes) best[v].second = min(max(best[v].value, value), best[v].second);
          best[v].index = value < best[v].value ? pair[r] : best[v].index;
          best[v].value = min(value, best[v].value);
        }
      }
    }
    return best;
  }

  // Between rows that have no tiny values, a sum of 0 is exact.
  bool has_tiny(const float* x) const {
    decltype(V{} < 0) found{};
    for (int k = 0; k < kFewQueries * d_; k += kLanes<float>) found |= trust_.is_tiny(load(x + k));
    for (int j = 0; j < count_; ++j) {
      for (int k = 0; k < d_; k += kLanes<float>)
        found |= trust_.is_tiny(load(points_[indices_[j]] + k, d_ - k));
    }
    return any(found);
  }

  JAXOPS_INLINE bool answer(const float* x, int64_t row, int count) {
    Bests best = least<!kDefersRoot>(x);
    decltype(V{} < 0) doubted{}, zero{}, may_tie{};
    JAXOPS_UNROLL
    for (int v = 0; v < kFewVectors; ++v) {
      const V value = best[v].value;
      const auto has_query = lane_numbers<int32_t>() < count - v * kLanes<float>;
      doubted |= has_query & (value == infinity<V>());
      if constexpr (MayDoubt<Metric>) {
        doubted |= has_query & (value > 0) & (value < trust_.least_sum);
        zero |= has_query & (value == 0);
      }
      if constexpr (kDefersRoot) {
        may_tie |= has_query & (best[v].second <= value * (1 + 0x1p-21f));
        best[v].value = sqrt(value);
      }
    }
    if (any(doubted) || (any(zero) && has_tiny(x))) return false;
    if (kDefersRoot && any(may_tie)) best = least<true>(x);  // Two squares may have one root.

    for (int v = 0; v < kFewVectors && count > 0; ++v) {
      store(static_cast<float*>(problem_.result.first.data) + row, best[v].value, count);
      if (problem_.indices.dtype == DType::kInt32) {
        store(static_cast<int32_t*>(problem_.indices.data) + row, best[v].index, count);
      } else {
        for (int q = 0; q < std::min(count, kLanes<float>); ++q)
          put_index(problem_.indices, row + q, best[v].index[q]);
      }
      row += kLanes<float>, count -= kLanes<float>;
    }
    return true;
  }

  const NeighbourProblem& problem_;
  const Metric metric_;
  const Trust<float> trust_;
  const int d_;
  UnitRows<float> unit_;
  std::vector<float> staging_;
  Strided<float> points_;
  int indices_[kMostFewPoints + 1], count_ = 0;  // Of the points that are present.
  const char* later_;                            // The queries to fetch meanwhile.
  int spread_;                                   // The bytes of them for each step.
  alignas(64) float packed_[std::max(kPackedFeatures, kFewQueries* kDepth)];
};

}  // namespace

Shortcut nearest_of_few(const NeighbourProblem& problem) {
  Shortcut shortcut;
  if (problem.compute != DType::kFloat32 || problem.k != 1 || problem.m > kMostFewPoints ||
      problem.n < kFewQueries || problem.d < 1 || problem.d > kDepth || problem.spans) {
    return shortcut;
  }
  visit_distance<float>(problem.metric, [&]<class Metric>(const Metric& metric) {
    if constexpr (std::is_same_v<Metric, Euclidean<float>> ||
                  std::is_same_v<Metric, SqEuclidean<float>> ||
                  std::is_same_v<Metric, Dot<float>>) {
      shortcut = [problem, metric, trust = Trust<float>(metric, problem.d)](const Share& share) {
        return NearestOfFew<Metric>(problem, metric, trust).run(share);
      };
    }
  });
  return shortcut;
}

}  // namespace jaxops::cpu
