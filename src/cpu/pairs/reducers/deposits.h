// Sums that any pair may add to, such as a table's gradient.
//
// Each run of tasks has a copy of the sums, at which they must take turns. The copies are added in
// order, so the bits do not depend on the number of threads.
#pragma once

#include <algorithm>

#include "cpu/memory.h"
#include "cpu/plan.h"
#include "ops/reducers/sum.h"

namespace jaxops::cpu {

template <class T>
class Deposits {
  // A further copy needs this many instructions of work per sum, to outweigh paging it in.
  static constexpr double kCostOfSum = 256;
  static constexpr int64_t kMostBytes = 1 << 24;
  // Within so many sums in all, each task may have a copy, and need wait for no other.
  static constexpr int64_t kFewSums = 1 << 16;

 public:
  // For a stage of so many tasks and instructions.
  Deposits(const FormulaProblem& problem, int64_t tasks, double instructions)
      : result_(static_cast<T*>(problem.deposits.first.data)),
        size_(problem.deposits_size),
        tasks_(tasks) {
    if (size_ == 0) return;
    const int64_t worth = std::min<double>(instructions / (kCostOfSum * size_),
                                           std::max(kEnoughTasks, kFewSums / size_));
    const int64_t room = kMostBytes / (size_ * int64_t{sizeof(Sum<T>)});
    copies_ = std::min<int64_t>(
        std::bit_floor(uint64_t(std::max<int64_t>(std::min(worth, room), 2))), tasks);
    sums_ = allocate<Sum<T>>(copies_ * size_);
  }

  int64_t copies() const { return copies_; }  // 0 if the formula has no such sums.
  int64_t copy_of(int64_t task) const { return task * copies_ / tasks_; }
  Sum<T>* of_task(int64_t task) const { return sums_.get() + copy_of(task) * size_; }

  // The job that adds to them, with a first stage and a last.
  static Job around(std::shared_ptr<const Deposits> self, Job job) {
    if (self->size_ == 0) return job;
    const double sums = double(self->copies_) * self->size_;
    job.insert(job.begin(), {self->copies_, sums, [self](int64_t copy) {
                               std::fill_n(self->sums_.get() + copy * self->size_, self->size_,
                                           Sum<T>{});
                             }});
    job.push_back({ceil_div(self->size_, kPiece), sums,
                   [self](int64_t piece) { self->add_up(piece * kPiece); }});
    return job;
  }

 private:
  static constexpr int64_t kPiece = 2048;

  void add_up(int64_t first) const {
    const int64_t end = std::min(first + kPiece, size_);
    for (int64_t copy = 1; copy < copies_; ++copy) {
      for (int64_t i = first; i < end; ++i) sums_[i].add(sums_[copy * size_ + i].value());
    }
    for (int64_t i = first; i < end; ++i) result_[i] = sums_[i].value();
  }

  T* const result_;
  const int64_t size_, tasks_;
  int64_t copies_ = 0;
  std::shared_ptr<Sum<T>[]> sums_;
};

}  // namespace jaxops::cpu
