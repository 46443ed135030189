// The sieve proves most points too far from a query to be its neighbours, by products of bytes.
//
// Where bytes are too coarse, as inside tight clusters, it goes on with 16-bit integers. What it
// cannot rule out is measured as usual, so it changes no bit of a result. This is the part
// that all of a search's tasks share: whether to sift, and the rounded points.
#pragma once

#include <atomic>
#include <cmath>
#include <memory>
#include <vector>

#include "cpu/pairs/formulas/distances.h"
#include "cpu/pairs/shares.h"
#include "cpu/pairs/sieve/products.h"

namespace jaxops::cpu {

// Instructions, roughly. They decide whether the sieve pays, and when it gives up.
struct SieveCosts {
  double direct;    // For a pair, without the sieve.
  double bytes;     // For a pair that bytes rule out, once the point is rounded.
  double shorts;    // For one that 16-bit integers do, with its share of rounding the point.
  double hit;       // For one that is not ruled out, until it waits to be measured.
  double measured;  // For measuring it.
  double rounded;   // For a row.

  // For so many queries at a time.
  SieveCosts(const NeighbourProblem& problem, int64_t queries, int step_cost, bool fused);
  // Whether the finer sieve is worth a try where bytes have failed.
  bool has_finer() const { return shorts < 0.7 * direct; }
};

// Of m points in no order, about so many enter a list of the k best. The first round picks its best
// at once.
inline double entrants(double k, double m) {
  return k * (1 + std::log(std::max(1.0, m / (k > 1 ? k : 256))));
}

// After a task in which something has failed, the next few do not try it.
class Respite {
 public:
  void begin() { tasks_ = kTasks; }
  bool spares_task() { return tasks_ > 0 && tasks_-- > 0; }

 private:
  static constexpr int kTasks = 7;
  std::atomic<int> tasks_ = 0;
};

class Sieve {
 public:
  // More queries spread the cost of reading a point, and fewer make more tasks.
  static constexpr int kLeastGroupRows = 64;

  // Null unless it serves the metric, and is likely to pay.
  static std::shared_ptr<Sieve> of(const NeighbourProblem& problem, const Shares& shares,
                                   const Distances<float>::Constants& constants);

  // These must come first. The job must keep this object alive.
  Job stages();

  // Where they have no words, a task rounds those that it meets.
  RoundedSet points_of(const Batch& batch) const;

  // Tasks that have the same queries tell each other how far those reach. Null if there are none.
  std::atomic<float>* shared_reaches(const Share& share) {
    return reaches_.empty() ? nullptr : &reaches_[share.row];
  }

  const NeighbourProblem problem;
  const Distances<float>::Constants constants;
  const bool fused;
  const SieveCosts costs;
  bool of_products = false;
  float square_factor = 0;  // A distance over the square of its reach, or 0 if it is the reach.
  Respite bytes_respite, respite;  // From bytes alone, and from any sifting.

 private:
  Sieve(const NeighbourProblem& problem, const Shares& shares,
        const Distances<float>::Constants& constants);
  bool pays(const Shares& shares) const;
  Stage check_of_index();

  const Axes sets_;      // The batches that have points of their own. Others share them.
  const double visits_;  // How many tasks meet a point.
  // Without an index, by set.
  std::shared_ptr<float[]> centres_;
  std::shared_ptr<int32_t[]> words_;
  std::shared_ptr<Summary[]> summaries_;
  std::vector<std::atomic<float>> reaches_;
  std::atomic<bool> is_stale_ = false;
};

}  // namespace jaxops::cpu
