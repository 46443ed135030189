// Tasks that add to shared sums, such as those of both rows of a pair.
//
// Each task claims the parts of the sums that it writes. Tasks with a claim in common take turns,
// in an order that the claims alone decide, so the bits do not depend on the number of threads.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/job.h"

namespace jaxops::cpu {

class Agenda {
 public:
  // Returns the number of the first of so many new parts.
  int64_t add_parts(int64_t count);

  // Tasks are numbered as they come. Neighbours should work on neighbouring memory.
  void add_task() { ends_.push_back(claims_.size()); }
  void claim(int64_t part) {
    if (std::exchange(claimants_[part], tasks()) == tasks()) return;
    claims_.push_back(part), ++ends_.back();
    most_turns_ = std::max(most_turns_, ++turns_[part]);
  }

  int32_t tasks() const { return ends_.size() - 1; }
  // Of the part that is claimed most often. No more than tasks() / most_turns() threads have work.
  int32_t most_turns() const { return most_turns_; }

  Stage stage(double instructions, std::function<void(int64_t task)> run) const;

 private:
  std::vector<int32_t> by_colour() const;

  std::vector<int64_t> claims_, ends_{0};
  std::vector<int32_t> claimants_, turns_;  // Of each part: its last, counted from 1, and how many.
  int32_t most_turns_ = 1;
};

}  // namespace jaxops::cpu
