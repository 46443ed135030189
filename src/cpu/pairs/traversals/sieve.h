// Proves most points too far from a query to be its neighbours, at half the cost of their
// distances.
//
// Rows are centred, and rounded to a scale times 16-bit integers, whose products are exact and come
// two to an instruction. If rounding moved the rows by e and f, their distance is at least that of
// the rounded rows minus e + f. What passes the sieve is then measured as usual, so the sieve
// changes no bit of the result.
#pragma once

#include <atomic>
#include <memory>
#include <vector>

#include "cpu/pairs/shares.h"

namespace jaxops::cpu {

class Sieve {
 public:
  // A rounded row, but for its integers.
  struct Summary {
    float scale, square, moved;
  };

  // Null unless the metric is Euclidean, or a function of it, and the problem is large enough.
  static std::shared_ptr<Sieve> of(const NeighbourProblem& problem, const Shares& shares);
  Sieve(const NeighbourProblem& problem, float factor);

  // These round the points, and must come first. The job must keep this object alive.
  Job stages();

  const NeighbourProblem& problem() const { return problem_; }

  // A task's queries, in the lanes.
  class Queries {
   public:
    Queries(const Sieve& sieve, const Share& share);

    // From now on, the query has no use for points that are farther than this. NaN is no limit.
    void limit(int query, float distance);
    // Appends to passed[v] each of the points that some query of vector v may have a use for.
    void sift(int64_t first, int count, std::vector<int64_t>* passed) const;

   private:
    template <int kRows, int kVectors>
    void tile(int64_t point, int lane, std::vector<int64_t>* passed) const;

    const Sieve& sieve_;
    const int64_t set_, origin_;  // The share's set of points, and its first point.
    const int width_;
    Aligned<int32_t> pairs_;  // [vector][pair of features][lane]
    Aligned<float> scales_, squares_, moved_, reaches_;
  };

 private:
  void find_centre(int64_t set);
  Summary round(Buffer row, int64_t set, int32_t* pairs) const;

  const NeighbourProblem problem_;
  const Axes sets_;     // The batches that have points of their own. Others share them.
  const float factor_;  // A distance over the square of the norm, or 0 if it is the norm.
  const int64_t pairs_per_row_;
  std::vector<float> centres_;
  const std::shared_ptr<int32_t[]> pairs_;
  const std::shared_ptr<Summary[]> summaries_;
};

// How many pairs of a point and a vector of queries the sieve has ruled out, for tests to see.
extern "C" __attribute__((visibility("default"))) std::atomic<int64_t> jaxops15_sifted_out;

// The traversal for a reducer that has a limit(row). Each round sifts some points, and then visits
// those that passed for each vector of queries.
struct SiftedRows {
  // The features that a round sifts. More spread the cost of packing the queries for what passes,
  // but the rounded points should stay in the second-level cache.
  static constexpr int kRoundFeatures = 1 << 18;

  std::shared_ptr<const Sieve> sieve;

  template <class Reducer, class Take>
  void visit(const Shares& shares, const Share& share, const Reducer& reducer, Take take) const {
    constexpr int kStep = kLanes<float>;
    const NeighbourProblem& problem = sieve->problem();
    const int64_t most = shares.chunk_rows, begin = share.others.begin + share.begin * most;
    const int64_t end = std::min(share.others.begin + share.end * most, share.others.end);
    const uint8_t* present = share.batch.start<uint8_t>(problem.present);
    Sieve::Queries queries(*sieve, share);
    std::vector<std::vector<int64_t>> passed(share.width / kStep);

    // Where much passes, the sieve rests for as many points again as have been seen.
    for (int64_t first = begin, resumes = begin + kStep * problem.k, count; first < end;
         first += count) {
      if (first < resumes) {
        count = std::min(most, end - first);
        take({share.batch, first, int(count), 0, share.width, false});
        continue;
      }
      count = std::min({end - first, round_up((first - begin) / 2, kTileRows),
                        ceil_div(kRoundFeatures, problem.d * kTileRows) * kTileRows});
      for (int q = 0; q < share.count; ++q) queries.limit(q, reducer.limit(q));
      queries.sift(first, count, passed.data());
      int64_t total = 0;
      for (int lane = 0; auto& points : passed) {
        std::erase_if(points, [&](int64_t point) { return !present[point]; });
        for (int64_t done = 0, size = points.size(); done < size; done += most) {
          const int rows = std::min(most, size - done);
          take({share.batch, first, rows, lane, kStep, done > 0, &points[done]});
        }
        total += points.size(), lane += kStep;
        points.clear();
      }
      jaxops15_sifted_out += count * passed.size() - total;
      if (3 * total > count * int64_t(passed.size())) resumes = 2 * first - begin;
    }
  }
};

}  // namespace jaxops::cpu
