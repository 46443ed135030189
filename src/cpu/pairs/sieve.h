// Proves most points too far from a query to be its neighbours, at half the cost of their
// distances.
//
// Rows are centred, and rounded to a scale times 16-bit integers, whose products are exact and come
// two to an instruction. If rounding moved the rows by e and f, their distance is at least that of
// the rounded rows minus e + f. What passes the sieve is then measured as usual, so the sieve
// changes no bit of the result.
#pragma once

#include <memory>
#include <vector>

#include "cpu/job.h"
#include "cpu/pairs/block.h"

namespace jaxops::cpu {

class Sieve {
 public:
  // A rounded row, but for its integers.
  struct Summary {
    float scale, square, moved;
  };

  // Null unless the metric is Euclidean, or a function of it, and the problem is large enough.
  static std::shared_ptr<Sieve> of(const PairwiseProblem& problem);
  Sieve(const PairwiseProblem& problem, float factor);

  // These round the points, and must come first. The job must keep this object alive.
  Job stages();

  // A task's queries, in the lanes.
  class Queries {
   public:
    Queries(const Sieve& sieve, int64_t batch, int64_t first, int count);

    // From now on, the query has no use for points that are this far or farther. NaN is no limit.
    void limit(int query, float distance);
    // Appends to passed[v] each of the points that some query of vector v may have a use for.
    void sift(int64_t first, int count, std::vector<int64_t>* passed) const;

   private:
    template <int kRows, int kVectors>
    void tile(int64_t point, int lane, std::vector<int64_t>* passed) const;

    const Sieve& sieve_;
    const int64_t origin_;  // The batch's first point.
    const int width_;
    Aligned<int32_t> pairs_;  // [vector][pair of features][lane]
    Aligned<float> scales_, squares_, moved_, reaches_;
  };

 private:
  void find_centre(int64_t batch);
  Summary round(Buffer row, int64_t batch, int32_t* pairs) const;

  const PairwiseProblem problem_;
  const float factor_;  // A distance over the square of the norm, or 0 if it is the norm.
  const int64_t pairs_per_row_;
  std::vector<float> centres_;
  const std::shared_ptr<int32_t[]> pairs_;
  const std::shared_ptr<Summary[]> summaries_;
};

}  // namespace jaxops::cpu
