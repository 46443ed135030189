#include "cpu/pairs/sieve/sieve.h"

#include "cpu/memory.h"

namespace jaxops::cpu {
namespace {

// With fewer features, the test of a bound costs what the products save.
constexpr int kLeastFeatures = 16;
// A query's upper bounds are a sorted list, which takes longer to keep the longer it is.
constexpr int kMostNeighbours = 2048;
// Up to this many tasks each round a point for themselves, which needs no memory.
constexpr double kMostRoundings = 2;
// How many of an index's points are compared with their bytes. To compare all would cost a few
// queries far more than their search.
constexpr int kLeastCompared = 192, kComparedPerQuery = 64, kComparedPerTask = 128;

}  // namespace

SieveCosts::SieveCosts(const NeighbourProblem& problem, int64_t queries, int step_cost,
                       bool fused) {
  const double d = problem.d, vectors = d / kLanes<float>;
  const double per_lane = double(ceil_div(queries, kLanes<float>)) / queries;
  const double memory = 1.5 * d / queries;  // Waiting for a row of floats.
  const double in_tiles = (d * step_cost + 4) * per_lane, along_features = 8 * vectors + 100;
  hit = 120;
  measured = 140 + 10 * vectors + 0.25 * d;
  rounded = 40 + 16 * vectors + 0.5 * d;
  direct = std::max(memory, std::min(in_tiles, along_features));
  direct += problem.raw_points ? rounded / queries : 0;
  bytes = memory / 4 + (d / 4 * Arithmetic{fused, false}.instructions() + 8) * per_lane;
  shorts = rounded / queries + (d / 2 * Arithmetic{fused, true}.instructions() + 8) * per_lane;
}

Sieve::Sieve(const NeighbourProblem& problem, const Shares& shares,
             const Distances<float>::Constants& constants)
    : problem(problem),
      constants(constants),
      fused(jaxops15_fuses_bytes),
      costs(problem, std::min<int64_t>(shares.usual_own, shares.group_rows), constants.cost, fused),
      sets_(partition(problem.batches, problem.y.slot).kept),
      visits_(double(shares.groups) * shares.usual_other / (volume(sets_) * problem.m)) {}

std::shared_ptr<Sieve> Sieve::of(const NeighbourProblem& problem, const Shares& shares,
                                 const Distances<float>::Constants& constants) {
  if (problem.d < kLeastFeatures || problem.d > kLongestRoundedRow || problem.k > kMostNeighbours)
    return nullptr;
  std::shared_ptr<Sieve> sieve(new Sieve(problem, shares, constants));
  bool serves = false;
  visit_distance<float>(problem.metric, [&]<class Metric>(const Metric& metric) {
    constexpr bool kOfSquares = std::is_same_v<Metric, SqEuclidean<float>>;
    if constexpr (kOfSquares) sieve->square_factor = metric.factor;
    sieve->of_products = std::is_same_v<Metric, Dot<float>>;
    serves = kOfSquares || sieve->of_products || std::is_same_v<Metric, Euclidean<float>>;
  });
  if (!serves || !sieve->pays(shares)) return nullptr;
  if (shares.parts > 1) {
    sieve->reaches_ = std::vector<std::atomic<float>>(problem.result_size / problem.k);
    for (auto& reach : sieve->reaches_) reach.store(INFINITY, std::memory_order_relaxed);
  }
  return sieve;
}

// For one query.
bool Sieve::pays(const Shares& shares) const {
  const double m = shares.usual_other, k = problem.k;
  const double queries = std::min<int64_t>(shares.usual_own, shares.group_rows);
  const double roundings = problem.index.words ? 0 : std::min(1.0, kMostRoundings / visits_);
  const double hits = 2 * entrants(k, m);
  return m * (costs.bytes + roundings * costs.rounded / queries) + shares.parts * costs.rounded +
             hits * costs.hit + 2 * k * costs.measured <
         m * costs.direct;
}

Job Sieve::stages() {
  if (problem.index.words) return {check_of_index()};

  const int64_t sets = volume(sets_), m = problem.m, d = problem.d;
  centres_ = allocate<float>(sets * d);
  const auto centre_set = [=, this](int64_t set) {
    const Batch batch = Batch{}.moved(sets_, set);
    find_centre(batch[problem.y], batch.start<uint8_t>(problem.present), m, d, problem.raw_points,
                &centres_[set * d]);
  };
  Job job{{sets, 40.0 * sets * d, centre_set}};
  if (visits_ <= kMostRoundings) return job;

  words_ = allocate<int32_t>(sets * m * words_of(d)), summaries_ = allocate<Summary>(sets * m);
  const auto set_at = [this](int64_t set) { return points_of(Batch{}.moved(sets_, set)); };
  job.push_back(rounding_stage(sets, m, d, problem.raw_points, set_at));
  return job;
}

// Whoever takes an index apart can change its points and leave the rest.
Stage Sieve::check_of_index() {
  const int64_t m = problem.m, d = problem.d, rows = volume(problem.batches) * m;
  const int64_t queries = problem.result_size / problem.k;
  const int64_t compared = std::min(rows, kLeastCompared + kComparedPerQuery * queries);
  const auto compare = [=, this](int64_t task) {
    const int64_t first = task * kComparedPerTask;
    for (int64_t s = first; s < std::min(compared, first + kComparedPerTask); ++s) {
      const int64_t row = std::min<int64_t>(rows - 1, s * (double(rows) / compared)), j = row % m;
      const auto set =
          RoundedSet::of(Batch{}.moved(problem.batches, row / m), problem.y, problem.index);
      if (!Rounder(d, set.centre, problem.raw_points, kPointBytes)
               .describes(set.rows.row(j), set.words + j * words_of(d), set.summaries[j]))
        is_stale_ = true;
    }
  };
  return {ceil_div(compared, kComparedPerTask), compared * (costs.rounded + 2 * d), compare};
}

RoundedSet Sieve::points_of(const Batch& batch) const {
  if (problem.index.words) {
    const auto set = RoundedSet::of(batch, problem.y, problem.index);
    return is_stale_ ? RoundedSet{set.rows, set.centre, nullptr, nullptr} : set;
  }
  const int64_t d = problem.d, first = batch.offsets[problem.y.slot] / d;
  return {batch[problem.y], &centres_[first / problem.m * d],
          words_ ? &words_[first * words_of(d)] : nullptr, words_ ? &summaries_[first] : nullptr};
}

}  // namespace jaxops::cpu
