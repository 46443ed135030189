// knn: the k smallest distances, among all points or those that the sieve leaves.
#include "cpu/pairs/formulas/distance_chunks.h"
#include "cpu/pairs/nearest_of_few.h"
#include "cpu/pairs/reduce.h"
#include "cpu/pairs/reducers/smallest.h"
#include "cpu/pairs/sieve/sifter.h"
#include "cpu/pairs/traversals/all.h"
#include "cpu/pairs/unit_rows.h"

namespace jaxops::cpu {
namespace {

// A part begins with empty lists, so it needs this many points per neighbour to pay for itself.
constexpr int kLeastPartRatio = 256;
// The entries that a task may hold. Fewer take more passes over the points when k is huge.
constexpr int kMostEntries = 1 << 20, kLongList = 1 << 13;

// The point that each query of a share leaves out.
struct LeftOut {
  std::vector<int64_t> indices;  // Or one for all.
  int64_t least = INT64_MAX, most = -1;

  LeftOut(const NeighbourProblem& problem, const Share& share)
      : indices(problem.excluded.stride ? share.count : 1) {
    for (size_t q = 0; q < indices.size(); ++q) {
      indices[q] = share.batch[problem.excluded].index(share.first + q);
      least = std::min(least, indices[q]), most = std::max(most, indices[q]);
    }
  }
};

template <class T, bool kAlongPoints = false>
struct Candidates {
  static constexpr bool kAlong = kAlongPoints;

  const T* values;
  int stride;
  const uint8_t* present;
  const LeftOut& excluded;

  bool has(int64_t index) const { return present[index]; }
  bool may_refuse(int64_t index) const { return index >= excluded.least && index <= excluded.most; }
  bool allows(int query, int64_t index, T) const {
    return index != excluded.indices[excluded.indices.size() > 1 ? query : 0];
  }
};

template <class T>
struct Sweep {
  NeighbourProblem problem;
  Shares shares;
  typename Distances<T>::Constants constants;

  const uint8_t* present(const Chunk& chunk) const {
    return chunk.batch.start<uint8_t>(problem.present);
  }

  // From row `first` on, as the metric takes them.
  Matrix points(const Batch& batch, int64_t first, int count, UnitRows<T>& unit) const {
    const Matrix rows = batch[problem.y].from(first);
    return problem.raw_points ? unit.of(rows, count) : rows;
  }

  void store(const Share& share, Smallest<T>& nearest) const {
    const int64_t first = share.row * problem.k;
    nearest.store(static_cast<T*>(problem.result.first.data) + first, problem.indices + first,
                  problem.k, problem.m);
  }
};

template <class T>
class AcrossQueries {
 public:
  AcrossQueries(const Sweep<T>& search, const Share& share)
      : search_(search),
        queries_(share.batch[search.problem.x].from(share.first)),
        excluded_(search.problem, share),
        share_(share),
        unit_(search.problem.d) {}

  Candidates<T> fill(const Chunk& chunk) {
    if (!distances_) {
      distances_.emplace(search_.problem, search_.constants, share_,
                         search_.shares.most_chunk_rows());
    }
    const Matrix points = search_.points(chunk.batch, chunk.first, chunk.count, unit_);
    return {distances_->fill(chunk, queries_, points, chunk.again), chunk.width,
            search_.present(chunk), excluded_};
  }

 private:
  const Sweep<T>& search_;
  const Matrix queries_;
  const LeftOut excluded_;
  const Share& share_;
  UnitRows<T> unit_;
  std::optional<DistanceChunks<T>> distances_;  // The sieve may leave it nothing to do.
};

// For too few queries to fill the lanes.
template <class T>
class AlongPoints {
 public:
  static constexpr int kMostQueries = kLanes<T> / 2;
  static constexpr int kStride = 768;   // Points that make whole chunks and whole blocks.
  static constexpr int kUnitRows = 16;  // So many normalised points stay in the nearest cache.

  AlongPoints(const Sweep<T>& search, const Share& share)
      : search_(search),
        share_(share),
        excluded_(search.problem, share),
        unit_(search.problem.d),
        filler_(search.constants) {}

  Candidates<T, true> fill(const Chunk& chunk) {
    const NeighbourProblem& problem = search_.problem;
    const int step = problem.raw_points ? kUnitRows : kBlockColumns<T>;
    for (int j = 0; j < chunk.count; j += step) {
      const int count = std::min(step, chunk.count - j);
      filler_.compute({chunk.batch[problem.x].from(share_.first),
                       search_.points(chunk.batch, chunk.first + j, count, unit_),
                       {{distances_ + j, kDTypeOf<T>}, kStride},
                       chunk.batch[problem.weights].first,
                       problem.d,
                       share_.count,
                       count});
    }
    return {distances_, kStride, search_.present(chunk), excluded_};
  }

 private:
  const Sweep<T>& search_;
  const Share& share_;
  const LeftOut excluded_;
  UnitRows<T> unit_;
  Filler<Distances<T>> filler_;
  T distances_[kMostQueries * kStride] = {};
};

template <class T>
Job plan_search(const NeighbourProblem& problem) {
  const int64_t n = problem.n, m = problem.m, d = problem.d, k = problem.k;
  // Sorting a long list is work enough for a task, however few lanes it fills.
  const int64_t most =
      std::min<int64_t>(kMostEntries / k, k > kLongList ? ceil_div(n, kEnoughTasks) : kMostEntries);
  const auto shared_out = [&](int64_t least_group) {
    return Shares::of<T>(problem, true, kLeastPartRatio * (k + 4), most, true, least_group);
  };
  Shares shares = shared_out(1);
  typename Distances<T>::Constants constants(problem.metric);
  const bool few = std::min<int64_t>(n, shares.group_rows) < AlongPoints<T>::kMostQueries;
  const int64_t queries = shares.usual_own, points = shares.usual_other;
  few ? constants.suit(queries, points, d)
      : constants.suit(std::min(points, d > kDepth ? kBlockRows : points), queries, d);

  const Shortcut shortcut =
      constants.tiled && shares.parts == 1 ? nearest_of_few(problem) : nullptr;
  [[maybe_unused]] std::shared_ptr<Sieve> sieve;
  if constexpr (sizeof(T) == 4) {
    const Shares wider = shared_out(Sieve::kLeastGroupRows);
    if (!shortcut && (sieve = Sieve::of(problem, wider, constants))) shares = wider;
  }
  const auto search = std::make_shared<const Sweep<T>>(Sweep<T>{problem, shares, constants});

  const auto by = [&]<class Formula>(std::type_identity<Formula>, int chunk_rows) {
    const auto make_formula = [search](const Share& share) { return Formula(*search, share); };
    if constexpr (sizeof(T) == 4) {
      if (sieve) {
        Job job = sieve->stages();
        const Job sifting = reduce(
            shares, d / 2.0 + 16, SiftedRows{sieve, chunk_rows}, make_formula,
            [sieve](const Share& share) { return Sifter(*sieve, share); },
            [search](const Share& share, Sifter& sifter) {
              search->store(share, sifter.settled());
            });
        job.insert(job.end(), sifting.begin(), sifting.end());
        job.back().instructions += 2 * problem.result_size * sieve->costs.measured;
        return job;
      }
    }
    return reduce(
        shares, d * constants.cost + 16, AllRows{chunk_rows / shares.chunk_rows}, make_formula,
        [k, m](const Share& share) { return Smallest<T>(share.count, k, m); },
        [search](const Share& share, Smallest<T>& nearest) { search->store(share, nearest); });
  };
  Job job = few ? by(std::type_identity<AlongPoints<T>>{}, AlongPoints<T>::kStride)
                : by(std::type_identity<AcrossQueries<T>>{}, shares.chunk_rows);
  if (shortcut) {
    job.back().run = [=, general = job.back().run](int64_t task) {
      if (!shortcut(search->shares[task])) general(task);
    };
  }
  return job;
}

}  // namespace

Job plan(const NeighbourProblem& problem) {
  return visit_compute_type(problem.compute, [&]<class T>(T) { return plan_search<T>(problem); });
}

}  // namespace jaxops::cpu
