// One task's part of a search through the sieve: its reducer, and the traversal that feeds it.
//
// A pair has a lower and an upper bound. A query's k least upper bounds say how far it reaches,
// with nothing measured. The pairs whose lower bounds are within that wait as suspects. They are
// measured as late as may be, when the reach is shortest, and the most promising first.
#pragma once

#include <optional>

#include "cpu/pairs/reducers/smallest.h"
#include "cpu/pairs/sieve/bounds.h"
#include "cpu/pairs/sieve/products.h"
#include "cpu/pairs/sieve/scattered.h"
#include "cpu/pairs/sieve/sieve.h"

namespace jaxops::cpu {

// How many pairs have been sifted, less those that were then measured, for tests to see.
extern "C" __attribute__((visibility("default"))) std::atomic<int64_t> jaxops15_sifted_out;

class Sifter {
 public:
  // The points of a round, whose products stay in the first-level cache. The first round has more,
  // since the best of them set the queries' first reach.
  static constexpr int kRoundRows = 96, kFirstRoundRows = 288;

  Sifter(Sieve& sieve, const Share& share);

  // The points that are not sifted come as distances.
  void add(const Chunk& chunk, const auto& block) { nearest_.add(chunk, block); }
  void merge(Sifter& other);

  // Sifts some of `all` the task's points. It stops where that would cost more than it saves,
  // and returns the first lane that it has left undone.
  int sift(int64_t first, int count, Rows all);
  // After that, ahead of any distances. Returns whether it goes on with a finer sieve.
  bool give_up();
  void end_sifting();
  // Measures the suspects. It uses this thread's scratch.
  Smallest<float>& settled();

 private:
  // What a task needs only while it sifts.
  struct Work;
  struct Round {
    int64_t first;
    int count;
    double progress;  // The share of the points that came before.
    const int32_t* words;
    const Summary* summaries;
  };

  template <class Bounds>
  int sift(const Bounds& bounds, const Round& round);
  template <class Bounds>
  void seed(const Bounds& bounds, const Round& round, int lane, int q);
  template <int kVectors, class Bounds>
  int mark(const Bounds& bounds, const Round& round, int lane);
  template <class Bounds>
  void take_hits(const Bounds& bounds, const Round& round, int lane);

  void offer_upper(int query, float upper);
  void shorten(int query, float reach) {
    reaches_[query] = reach < reaches_[query] ? reach : reaches_[query];
  }
  void exchange_reaches();
  void drop_cleared();
  void measure(std::span<Suspect> suspects);

  Sieve& sieve_;
  const Share share_;
  const int k_;
  Smallest<float> nearest_;
  Aligned<float> reaches_;
  std::vector<float> uppers_;  // For each query, -inf and then its k least, in order.
  std::vector<Suspect> suspects_;
  int64_t tidy_at_;    // The number of suspects at which those that are cleared are dropped.
  double credit_ = 0;  // The instructions that hits and suspects may yet take.
  size_t left_by_drop_ = 0;
  bool is_fine_ = false;  // Whether it has gone on to 16-bit integers.
  int64_t sifted_ = 0;
  std::shared_ptr<Work> work_;
};

// Where the finest sieve gives up, it rests for as many points again as have been seen.
struct SiftedRows {
  std::shared_ptr<Sieve> sieve;
  int chunk_rows;  // The most that the formula takes.

  template <class Take>
  void visit(const Shares& shares, const Share& share, Sifter& sifter, Take take) const {
    const int64_t begin = share.others.begin + share.begin * shares.chunk_rows;
    const int64_t end =
        std::min(share.others.begin + share.end * shares.chunk_rows, share.others.end);
    const auto measure_all = [&](int64_t first, int64_t last, int lane) {
      for (int64_t j = first; j < last; j += chunk_rows) {
        const int count = std::min<int64_t>(chunk_rows, last - j);
        take({share.batch, j, count, lane, share.width - lane, j > first});
      }
    };
    if (sieve->respite.spares_task()) return measure_all(begin, end, 0);

    bool was_of_use = begin >= end;
    for (int64_t first = begin; first < end;) {
      const int most = first == begin ? Sifter::kFirstRoundRows : Sifter::kRoundRows;
      const int64_t last = std::min(end, first + most);
      const int lane = sifter.sift(first, last - first, {begin, end});
      if (lane == share.width) {
        was_of_use = true, first = last;
        continue;
      }
      const int64_t next = sifter.give_up() ? last : std::min(end, 2 * last - begin);
      measure_all(first, last, lane), measure_all(last, next, 0);
      first = next;
    }
    if (!was_of_use) sieve->respite.begin();
    sifter.end_sifting();
  }
};

}  // namespace jaxops::cpu
