// A user's formula over the pairs within a radius.
//
// Both sides' rows are first copied into the search's order, and their states are kept in it. Where
// the formula has values for the points too, tiles that reach the same points take turns.
#include <map>

#include "cpu/agenda.h"
#include "cpu/near/evaluator.h"
#include "cpu/near/extremes.h"
#include "cpu/near/grid.h"
#include "cpu/near/tiles.h"
#include "cpu/pairs/pair_reduce.h"
#include "cpu/pairs/reducers/deposits.h"

namespace jaxops::cpu {
namespace {

// Rows that one task copies, or finishes.
constexpr int64_t kPiece = 2048;

// A stage that calls visit(set, begin, end) for all the rows of some sets.
Stage by_pieces(int64_t sets, int64_t rows, double instructions_per_row, auto visit) {
  const int64_t pieces = ceil_div(rows, kPiece);
  return {std::max<int64_t>(sets * pieces, 1), sets * rows * instructions_per_row,
          [=](int64_t task) {
            if (sets * pieces == 0) return;
            const int64_t begin = task % pieces * kPiece;
            visit(task / pieces, begin, std::min(begin + kPiece, rows));
          }};
}

template <class T, class States>
class NearReduction {
  // A guess at the search's and the reducer's instructions, for a vector of pairs.
  static constexpr double kOverhead = 200;
  // With fewer queries than one for this many points, most of those are never reached.
  static constexpr int64_t kPointsPerQuery = 256;
  // A further copy of the points' states needs so many pairs per point, to outweigh clearing and
  // merging it. Fewer will do if it is small enough to stay in the cache.
  static constexpr int64_t kPairsPerCopy = 64, kPairsPerSmallCopy = 12;
  static constexpr int64_t kSmallCopyBytes = 1 << 18, kMostCopiedBytes = 1 << 26;
  static constexpr int kCandidatesPerPair = 32;

 public:
  explicit NearReduction(const FormulaProblem& problem)
      : problem_(problem),
        groups_(problem, *problem.space, Norm::kEuclidean),
        sets_(groups_.batch_count()),
        both_sides_(problem.code.has_both_sides()),
        once_(problem.code.mutual),
        meeting_(!once_             ? Meeting::kBothWays
                 : problem.diagonal ? Meeting::kOnceAndItself
                                    : Meeting::kOnce),
        tiles_(groups_, meeting_, both_sides_),
        instructions_(sets_ * problem.n * std::min<double>(problem.m, 64) / kLanes<T> *
                      (problem.code.instructions + kOverhead)),
        deposits_(std::make_shared<const Deposits<T>>(problem, tiles_.size(), instructions_)),
        agenda_(agenda_with(1)) {
    const int64_t bytes = sets_ * problem.m * States::bytes_per_row(problem.code.for_other) + 1;
    const int64_t turns = both_sides_ ? agenda_.most_turns() : 1;
    copies_ = std::max<int64_t>(
        std::min({ceil_div(kEnoughTasks * turns, tiles_.size()),
                  int64_t((turns > 1 ? pairs_per_point(turns) : 0) /
                          (bytes <= kSmallCopyBytes ? kPairsPerSmallCopy : kPairsPerCopy)),
                  kMostCopiedBytes / bytes, turns}),
        1);
    if (copies_ > 1) agenda_ = agenda_with(copies_);

    if (!once_) {
      of_queries_.emplace(sets_ * problem.n, problem.code.for_own);
      query_rows_ = allocate<T>(sets_ * problem.n * QuadRows<T>::stride_of(problem.code.own));
    }
    if (both_sides_) of_points_.emplace(sets_ * copies_ * problem.m, problem.code.for_other);
    if (sets_ * problem.n * kPointsPerQuery >= problem.m) share_point_rows();
  }

  static Job stages(std::shared_ptr<NearReduction> self) {
    const FormulaProblem& problem = self->problem_;
    Job job = self->groups_.stages();
    const auto add = [&](int64_t sets, int64_t rows, auto step) {
      if (sets == 0) return;
      job.push_back(by_pieces(sets, rows, 20, [=](auto... piece) { (*self.*step)(piece...); }));
    };
    const int64_t of_queries = self->of_queries_ ? self->sets_ : 0;
    const int64_t of_points = self->of_points_ ? self->sets_ : 0;
    add(of_queries, problem.n, &NearReduction::start_queries);
    add(self->point_sets_.size(), problem.m, &NearReduction::copy_points);
    add(of_points * self->copies_, problem.m, &NearReduction::start_points);
    job.push_back(self->agenda_.stage(self->instructions_, [=](int64_t tile) { self->run(tile); }));
    add(of_queries, problem.n, &NearReduction::finish_queries);
    add(of_points, problem.m, &NearReduction::finish_points);
    return Deposits<T>::around(self->deposits_, std::move(job));
  }

 private:
  // A guess, from the first batch's density. A tree tells only how many tiles come near a point.
  double pairs_per_point(int64_t turns) const {
    const NearSearch<T> search(groups_, 0);
    const double candidates = double(turns) * tiles_.rows;
    if (search.limits.point_radii.varies) return sampled_pairs(search) * problem_.n / problem_.m;
    if (!search.columns) return candidates / kCandidatesPerPair;
    const double pairs = rows_within(search.columns.grid, search.radius) * problem_.n / problem_.m;
    return min(pairs / (once_ ? 2 : 1), candidates);
  }

  // Of a query. A few large radii bring all tiles near all points, which then tells nothing.
  double sampled_pairs(const NearSearch<T>& search) const {
    const int64_t samples = std::min<int64_t>(problem_.n / 64, 64);
    double pairs = 0;
    for (int64_t s = 0; s < samples; ++s) {
      const int32_t place = (2 * s + 1) * problem_.n / (2 * samples);
      const Places one{place, place + 1};
      search.for_segments({&one, 1}, [&](const NearSearch<T>& own, auto queries) {
        own.find(queries, meeting_, [&](const NearBlock<T>& block) {
          block.for_each_query([&](int, int, int count) { pairs += count; });
        });
      });
    }
    return pairs / std::max<int64_t>(samples, 1);
  }

  Agenda agenda_with(int64_t copies) const {
    Agenda agenda;
    const int64_t regions = agenda.add_parts(tiles_.region_count() * copies);
    const int64_t deposits = agenda.add_parts(deposits_->copies());
    for (int64_t tile = 0; tile < tiles_.size(); ++tile) {
      agenda.add_task();
      for (int64_t region : tiles_.regions(tile))
        agenda.claim(regions + region * copies + tile % copies);
      if (deposits_->copies()) agenda.claim(deposits + deposits_->copy_of(tile));
    }
    return agenda;
  }

  // Batches that have the same points, in the same order, share one copy of their rows.
  void share_point_rows() {
    const Space& space = *problem_.space;
    std::map<std::array<int64_t, 3>, int64_t> known;
    for (int64_t set = 0; set < sets_; ++set) {
      const auto offsets = groups_.batch(set).offsets;
      const auto [entry, is_new] = known.try_emplace(
          {offsets[problem_.y.slot], offsets[space.columns.slot], offsets[space.tree.order.slot]},
          point_sets_.size());
      if (is_new) point_sets_.push_back(set);
      point_set_of_.push_back(entry->second);
    }
    point_rows_ =
        allocate<T>(point_sets_.size() * problem_.m * QuadRows<T>::stride_of(problem_.code.other));
  }
  T* query_rows(int64_t set) const {
    return query_rows_.get() + set * problem_.n * QuadRows<T>::stride_of(problem_.code.own);
  }
  T* point_rows(int64_t copy) const {
    return point_rows_.get() + copy * problem_.m * QuadRows<T>::stride_of(problem_.code.other);
  }
  int64_t first_point_state(int64_t set, int64_t copy) const {
    return (set * copies_ + copy) * problem_.m;
  }

  static void copy_rows(Strided<T> from, int64_t columns, int begin, int end, auto index, T* to) {
    const int64_t stride = QuadRows<T>::stride_of(columns);
    for (int place = begin; place < end; ++place)
      QuadRows<T>::copy(from[index(place)], columns, to + place * stride);
  }
  void start_queries(int64_t set, int begin, int end) {
    const NearSearch<T> search(groups_, set);
    copy_rows(
        search.batch[problem_.x].template as<T>(), problem_.code.own, begin, end,
        [&](int place) { return search.query(place); }, query_rows(set));
    of_queries_->clear(set * problem_.n + begin, set * problem_.n + end);
  }
  void copy_points(int64_t copy, int begin, int end) {
    const NearSearch<T> search(groups_, point_sets_[copy]);
    copy_rows(
        search.batch[problem_.y].template as<T>(), problem_.code.other, begin, end,
        [&](int place) { return search.point(place); }, point_rows(copy));
  }
  void start_points(int64_t copy, int begin, int end) {
    of_points_->clear(copy * problem_.m + begin, copy * problem_.m + end);
  }

  void run(int64_t tile) {
    const int64_t set = tiles_.batch_number(tile), top = first_point_state(set, tile % copies_);
    const auto in_segment = [&](const NearSearch<T>& search, std::span<const Places> queries) {
      const QuadRows<T> points{point_rows_ ? point_rows(point_set_of_[set]) : nullptr,
                               search.batch[problem_.y].template as<T>()};
      Evaluator<T> evaluator(problem_, search, once_ ? points.sorted : query_rows(set), points,
                             deposits_->of_task(tile));
      search.find(queries, meeting_, [&](const NearBlock<T>& block) {
        evaluator.run(block, [&](const auto& for_queries, const auto& for_points) {
          once_ ? of_points_->add_to_queries(for_queries, top)
                : of_queries_->add_to_queries(for_queries, set * problem_.n);
          if (both_sides_ && !block.is_diagonal) of_points_->add_to_points(for_points, top);
        });
      });
    };
    NearSearch<T>(groups_, set).for_segments(tiles_.queries(tile), in_segment);
  }

  // Calls visit(search, place) for the places of some queries. Only the least need their images.
  void for_queries(int64_t set, Places places, auto visit) const {
    const auto each = [&](const NearSearch<T>& search, std::span<const Places> run) {
      for (int64_t place = run[0].begin; place < run[0].end; ++place) visit(search, place);
    };
    const NearSearch<T> search(groups_, set);
    problem_.shifts.data ? search.for_segments({&places, 1}, each) : each(search, {&places, 1});
  }
  void finish_queries(int64_t set, int begin, int end) {
    const SideResults results = problem_.own_results();
    const int64_t top = set * problem_.n;
    for_queries(set, {begin, end}, [&](const NearSearch<T>& search, int64_t place) {
      of_queries_->finish(top + place, results, top + search.query(place), search);
    });
  }
  // If they are not the queries, they have only sums.
  void finish_points(int64_t set, int begin, int end) {
    const SideResults results = once_ ? problem_.own_results() : problem_.other_results;
    const int64_t top = first_point_state(set, 0);
    for_queries(set, {begin, end}, [&](const NearSearch<T>& search, int64_t place) {
      for (int64_t copy = 1; copy < copies_; ++copy)
        of_points_->merge(top + place, first_point_state(set, copy) + place);
      of_points_->finish(top + place, results, set * problem_.m + search.point(place), search);
    });
  }

  const FormulaProblem problem_;
  const Groups<T> groups_;
  const int64_t sets_;
  const bool both_sides_, once_;  // With the second, the points' rows and states serve both.
  const Meeting meeting_;
  const Tiles tiles_;
  const double instructions_;
  const std::shared_ptr<const Deposits<T>> deposits_;
  Agenda agenda_;
  int64_t copies_;  // Of the points' states. They let a radius that reaches far use many threads.
  std::optional<States> of_queries_, of_points_;
  std::shared_ptr<T[]> query_rows_, point_rows_;
  std::vector<int64_t> point_sets_;    // For each copy of the points' rows, a batch that has it.
  std::vector<int64_t> point_set_of_;  // For each batch, its copy.
};

template <class T, class States>
Job reduce_with(const FormulaProblem& problem) {
  return NearReduction<T, States>::stages(std::make_shared<NearReduction<T, States>>(problem));
}

}  // namespace

Job reduce_near_pairs(const FormulaProblem& problem) {
  return visit_compute_type(problem.compute, [&]<class T>(T) {
    switch (problem.code.reducer) {
      case FormulaReducer::kSum:
        return reduce_with<T, RowSums<T>>(problem);
      case FormulaReducer::kLogSumExp:
        return reduce_with<T, RowExtremes<T, LogSumRule<T>>>(problem);
      default:
        return reduce_with<T, RowExtremes<T, LeastRule<T>>>(problem);
    }
  });
}

}  // namespace jaxops::cpu
