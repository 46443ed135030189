#include "cpu/pairs/sieve/sifter.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "cpu/memory.h"
#include "cpu/pairs/unit_rows.h"

namespace jaxops::cpu {
namespace {

// Hits may take what the sieve has saved so far, what any list of the k best would, and this share
// of all distances to come. More is kinder to the first rounds, which have the most hits, but
// dearer where the sieve is of no use.
constexpr double kAdvance = 0.1;
// For each query, and for each of its neighbours. More are dropped or measured less often.
constexpr int kSuspectsPerQuery = 64, kSuspectsPerNeighbour = 8, kMostSuspects = 1 << 18;

// The lanes in which a > b.
JAXOPS_INLINE uint64_t greater(Floats a, Floats b) {
#ifdef __AVX512F__
  return _mm512_cmp_ps_mask(a, b, _CMP_GT_OQ);
#else
  return bits_of(a > b);
#endif
}

}  // namespace

std::atomic<int64_t> jaxops15_sifted_out;

struct Sifter::Work {
  Work(const Sieve& sieve, const Share& share, Arithmetic arithmetic);

  RoundedQuery<float> query(int q) { return {scales[q], norms[q], moved[q], offsets[q]}; }
  RoundedQuery<Floats> queries_from(int q) {
    return {load(&scales[q]), load(&norms[q]), load(&moved[q]), load(&offsets[q])};
  }

  const RoundedSet points;
  const bool is_rounded;  // Whether they are already.
  const int64_t per_row;  // Words.
  const uint8_t* const present;
  const Matrix excluded;
  Rounder rounder;
  Aligned<float> scales, norms, moved, offsets;
  float centre_norm = 0;
  std::optional<RoundedQueries> queries;
  bool is_first_round = true, has_finer = false;
  double saving = 0;  // For each pair, beside the next best way.

  // Of a round. A hit is a pair that its test has not ruled out.
  struct Hits {
    uint64_t lanes;
    int row;
  };
  std::shared_ptr<int32_t[]> words;
  Summary summaries[kFirstRoundRows];
  float sizes[kFirstRoundRows];
  Hits hits[kFirstRoundRows + 1];
  alignas(64) int32_t products[kFirstRoundRows * kPanelWidth<float>];
};

Sifter::Work::Work(const Sieve& sieve, const Share& share, Arithmetic arithmetic)
    : points(sieve.points_of(share.batch)),
      is_rounded(points.words && !arithmetic.of_shorts),
      per_row(arithmetic.points().words(sieve.problem.d)),
      present(share.batch.start<uint8_t>(sieve.problem.present)),
      excluded(share.batch[sieve.problem.excluded].from(share.first)),
      rounder(sieve.problem.d, points.centre, sieve.problem.raw_points, arithmetic.points()),
      scales(share.width),
      norms(share.width),
      moved(share.width),
      offsets(share.width) {
  const int64_t d = sieve.problem.d;
  const Matrix x = share.batch[sieve.problem.x].from(share.first);
  words = allocate<int32_t>(std::max(share.count, is_rounded ? 0 : kFirstRoundRows) * per_row);
  std::vector<Summary> own(share.count);
  std::vector<float> zeros(sieve.of_products ? d : 0), staging(zeros.size());
  Rounder(d, sieve.of_products ? zeros.data() : points.centre, false, arithmetic.queries())
      .round(x, share.count, 0, words.get(), own.data());
  queries.emplace(words.get(), share.count, per_row, arithmetic);
  for (int q = 0; q < share.count; ++q)
    scales[q] = own[q].scale, norms[q] = own[q].norm, moved[q] = own[q].moved;
  if (!sieve.of_products) return;

  centre_norm = std::sqrt(sum_of_squares(points.centre, d));
  for (int q = 0; q < share.count; ++q) {
    const float* row = view(x.row(q), d, staging.data());
    Floats sum{};
    for (int64_t k = 0; k < d; k += kLanes<float>)
      sum = fma(load(row + k, d - k), load(points.centre + k, d - k), sum);
    offsets[q] = -sum_of_lanes<float>(sum);
  }
}

Sifter::Sifter(Sieve& sieve, const Share& share)
    : sieve_(sieve),
      share_(share),
      k_(sieve.problem.k),
      nearest_(share.count, k_, sieve.problem.m),
      reaches_(share.width),
      uppers_(k_ > 1 ? share.count * (k_ + 1) : 0, INFINITY),
      tidy_at_(share.count * (kSuspectsPerQuery + kSuspectsPerNeighbour * k_)) {
  std::fill_n(reaches_.data(), share.width, INFINITY);
  for (size_t first = 0; first < uppers_.size(); first += k_ + 1) uppers_[first] = -INFINITY;
}

int Sifter::sift(int64_t first, int count, Rows all) {
  if (!work_) {
    const SieveCosts& costs = sieve_.costs;
    const bool may_refine = costs.has_finer() && all.size() > 2 * kFirstRoundRows;
    is_fine_ = is_fine_ || (may_refine && sieve_.bytes_respite.spares_task());
    work_ = std::make_shared<Work>(sieve_, share_, Arithmetic{sieve_.fused, is_fine_});
    work_->has_finer = may_refine && !is_fine_;
    const double otherwise = work_->has_finer ? costs.shorts : costs.direct;
    work_->saving = otherwise - (is_fine_ ? costs.shorts : costs.bytes);
    const double left = all.end - first;
    credit_ = share_.count * (kAdvance * left * costs.direct + entrants(k_, left) * costs.hit);
  }
  Work& work = *work_;
  const int64_t d = sieve_.problem.d;
  const double progress = double(first - all.begin) / all.size();
  Round round{first, count, progress, work.words.get(), work.summaries};
  if (work.is_rounded) {
    round.words = work.points.words + first * work.per_row;
    round.summaries = work.points.summaries + first;
  } else {
    work.rounder.round(work.points.rows.from(first), count, all.end - first - count,
                       work.words.get(), work.summaries);
  }
  exchange_reaches();
  const Slack slack(d);
  const int done = sieve_.of_products
                       ? sift(ProductBounds{2 * slack.distance * work.centre_norm}, round)
                       : sift(LengthBounds{slack}, round);
  work.is_first_round = false;
  if (std::ssize(suspects_) > tidy_at_) {
    drop_cleared();
    if (std::ssize(suspects_) > std::max<int64_t>(kMostSuspects, 4 * k_ * share_.count)) settled();
    tidy_at_ = std::max<int64_t>(tidy_at_, 2 * suspects_.size());
  }
  return done;
}

template <class Bounds>
int Sifter::sift(const Bounds& bounds, const Round& round) {
  Work& work = *work_;
  const SieveCosts& costs = sieve_.costs;
  // The more points are still to come, the more of the suspects will be cleared.
  const double per_suspect = costs.measured * std::sqrt(round.progress);
  for (int j = 0; j < round.count; ++j) work.sizes[j] = bounds.size_of(round.summaries[j]);
  for (int lane = 0, width; lane < share_.width; lane += width) {
    width = work.queries->width_at(lane);
    work.queries->multiply(lane, round.words, round.count, work.products);
    if (work.is_first_round) {
      for (int q = lane; q < lane + width; q += kLanes<float>) seed(bounds, round, lane, q);
    }
    const int pairs = round.count * std::min(width, share_.count - lane);
    const int hits = width > kLanes<float> ? mark<kTileVectors>(bounds, round, lane)
                                           : mark<1>(bounds, round, lane);
    const double balance = pairs * work.saving - hits * costs.hit;
    const auto is_affordable = [&] { return credit_ + balance >= suspects_.size() * per_suspect; };
    if (!is_affordable() && 4 * suspects_.size() > 5 * left_by_drop_) drop_cleared();
    if (!is_affordable()) return lane;
    take_hits(bounds, round, lane);
    credit_ += balance;
    sifted_ += pairs;
  }
  return share_.width;
}

// For a vector of queries. If the points are dealt into k heaps, the best of each are k points.
template <class Bounds>
void Sifter::seed(const Bounds& bounds, const Round& round, int lane, int q) {
  Work& work = *work_;
  const int width = work.queries->width_at(lane);
  bool leaves_one_out = false;
  for (int i = q; i < std::min(q + kLanes<float>, share_.count); ++i)
    leaves_one_out |= uint64_t(work.excluded.index(i)) - round.first < uint64_t(round.count);
  const int heaps = k_ + leaves_one_out;
  if (2 * heaps > round.count) return;

  const RoundedQuery<Floats> x = work.queries_from(q);
  Floats worst = -infinity<Floats>();
  Summary widest{};
  for (int heap = 0; heap < heaps; ++heap) {
    Floats best = infinity<Floats>();
    for (int j = heap; j < round.count; j += heaps) {
      const Summary y = round.summaries[j];
      if (!work.present[round.first + j] || y.moved == INFINITY) continue;
      const Floats product =
          __builtin_convertvector(load(&work.products[j * width + q - lane]), Floats);
      best = min(bounds.estimate(x, product * y.scale, work.sizes[j]), best);
      widest = {0, std::max(widest.norm, y.norm), std::max(widest.moved, y.moved)};
    }
    worst = max(best, worst);
  }
  store(&reaches_[q], min(bounds.interval(x, worst, widest).upper, load(&reaches_[q])));
}

// Lists the rows that have hits, up to one that has none, and returns how many hits there are.
template <int kVectors, class Bounds>
int Sifter::mark(const Bounds& given, const Round& round, int lane) {
  Work& work = *work_;
  const Bounds bounds = given;
  Pack<RoundedQuery<Floats>, kVectors> x;
  Pack<Test<Floats>, kVectors> tests;
  for (int v = 0; v < kVectors; ++v) {
    x[v] = work.queries_from(lane + v * kLanes<float>);
    tests[v] = bounds.test(x[v], load(&reaches_[lane + v * kLanes<float>]));
  }
  const uint64_t with_queries =
      ~uint64_t{0} >> (64 - std::min(kVectors * kLanes<float>, share_.count - lane));
  const uint8_t* present = work.present + round.first;
  const int32_t* products = work.products;
  const Summary* summaries = round.summaries;
  Work::Hits* end = work.hits;
  for (int j = 0, count = round.count; j < count; ++j) {
    const Summary y = summaries[j];
    const float size = work.sizes[j];
    uint64_t ruled_out = 0;
    JAXOPS_UNROLL
    for (int v = 0; v < kVectors; ++v, products += kLanes<float>) {
      const Floats cross = __builtin_convertvector(load(products), Floats) * y.scale;
      const Floats least =
          fma(-tests[v].slope, splat<Floats>(y.moved), bounds.estimate(x[v], cross, size));
      ruled_out |= greater(least, tests[v].bar) << v * kLanes<float>;
    }
    const uint64_t lanes = ~ruled_out & with_queries;
    *end = {lanes, j}, end += (lanes != 0) & (present[j] != 0);
  }
  end->lanes = 0;
  int hits = 0;
  for (const Work::Hits* row = work.hits; row != end; ++row) hits += std::popcount(row->lanes);
  return hits;
}

template <class Bounds>
void Sifter::take_hits(const Bounds& bounds, const Round& round, int lane) {
  Work& work = *work_;
  const int width = work.queries->width_at(lane);
  for (const Work::Hits* row = work.hits; row->lanes; ++row) {
    const Summary y = round.summaries[row->row];
    const int64_t point = round.first + row->row;
    for (uint64_t lanes = row->lanes; lanes; lanes &= lanes - 1) {
      const int at = std::countr_zero(lanes), q = lane + at;
      const RoundedQuery<float> x = work.query(q);
      const float cross = work.products[row->row * width + at] * y.scale;
      const auto [lower, upper] =
          bounds.interval(x, bounds.estimate(x, cross, work.sizes[row->row]), y);
      if (lower > reaches_[q] || point == work.excluded.index(q)) continue;
      suspects_.push_back({point, q, lower, upper, 0});
      offer_upper(q, upper);
    }
  }
}

void Sifter::offer_upper(int query, float upper) {
  if (k_ == 1) return shorten(query, upper);
  if (!(upper < reaches_[query])) return;
  float* const list = &uppers_[query * (k_ + 1)] + 1;
  for (int s = (k_ - 1) / kLanes<float> * kLanes<float>; s >= 0; s -= kLanes<float>) {
    const Floats own = load(list + s, k_ - s), ahead = load(list + s - 1, k_ - s);
    store(list + s, max(min(own, splat<Floats>(upper)), ahead), k_ - s);
    if (ahead[0] <= upper) break;
  }
  shorten(query, list[k_ - 1]);
}

// Whichever of two tasks writes last, its reach is a true one.
void Sifter::exchange_reaches() {
  std::atomic<float>* shared = sieve_.shared_reaches(share_);
  for (int q = 0; shared && q < share_.count; ++q) {
    const float theirs = shared[q].load(std::memory_order_relaxed);
    if (reaches_[q] < theirs) shared[q].store(reaches_[q], std::memory_order_relaxed);
    shorten(q, theirs);
  }
}

void Sifter::drop_cleared() {
  Suspect* end = suspects_.data();
  for (const Suspect suspect : suspects_)
    *end = suspect, end += !(suspect.lower > reaches_[suspect.query]);
  suspects_.resize(left_by_drop_ = end - suspects_.data());
}

void Sifter::merge(Sifter& other) {
  nearest_.merge(other.nearest_);
  for (int q = 0; q < share_.count; ++q) {
    for (int s = 1; k_ > 1 && s <= k_; ++s) offer_upper(q, other.uppers_[q * (k_ + 1) + s]);
    shorten(q, other.reaches_[q]);
  }
  suspects_.insert(suspects_.end(), other.suspects_.begin(), other.suspects_.end());
  sifted_ += other.sifted_;
}

bool Sifter::give_up() {
  const bool refines = work_->has_finer;
  if (refines) is_fine_ = true, work_.reset(), sieve_.bytes_respite.begin();
  settled(), credit_ = std::max(credit_, 0.0);
  return refines;
}

void Sifter::end_sifting() { drop_cleared(), work_.reset(); }

Smallest<float>& Sifter::settled() {
  drop_cleared();
  std::vector<Suspect> likeliest(suspects_.size());
  Suspect *likely = likeliest.data(), *rest = suspects_.data();
  for (const Suspect suspect : suspects_) {
    const bool is_likely = suspect.upper <= reaches_[suspect.query];
    *likely = *rest = suspect, likely += is_likely, rest += !is_likely;
  }
  suspects_.resize(rest - suspects_.data());
  measure({likeliest.data(), likely});
  drop_cleared(), measure(suspects_), suspects_.clear(), left_by_drop_ = 0;
  jaxops15_sifted_out += std::exchange(sifted_, 0);
  return nearest_;
}

void Sifter::measure(std::span<Suspect> suspects) {
  const NeighbourProblem& problem = sieve_.problem;
  measure_scattered(problem, sieve_.constants, sieve_.of_products,
                    share_.batch[problem.x].from(share_.first), share_.batch[problem.y], suspects);
  for (const Suspect& pair : suspects)
    nearest_.offer_one(pair.query, Candidate<float>::at(pair.distance, pair.point));
  sifted_ -= suspects.size(), credit_ -= suspects.size() * sieve_.costs.measured;
  // A limit that is +inf or NaN shortens nothing.
  const float factor = sieve_.square_factor;
  for (int q = 0; q < share_.count; ++q)
    shorten(q, factor ? std::sqrt(nearest_.limit(q) / factor) : nearest_.limit(q));
}

}  // namespace jaxops::cpu
