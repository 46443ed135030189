#include "cpu/agenda.h"

#include <bit>
#include <numeric>

namespace jaxops::cpu {

int64_t Agenda::add_parts(int64_t count) {
  const int64_t first = turns_.size();
  claimants_.resize(first + count), turns_.resize(first + count);
  return first;
}

// In their own order, each task might wait for the one before it. So each gets the first colour
// that no task with a claim in common has, and the colours go in order. Those left over go last.
std::vector<int32_t> Agenda::by_colour() const {
  constexpr int kColours = 64;
  std::vector<uint64_t> taken(turns_.size());
  std::vector<uint8_t> colours(tasks());
  int32_t next[kColours + 2] = {};
  for (int32_t task = 0; task < tasks(); ++task) {
    uint64_t others = 0;
    for (int64_t i = ends_[task]; i < ends_[task + 1]; ++i) others |= taken[claims_[i]];
    for (int64_t i = ends_[task]; i < ends_[task + 1]; ++i)
      taken[claims_[i]] |= ~others & (others + 1);
    ++next[1 + (colours[task] = std::countr_one(others))];
  }
  std::partial_sum(next, next + kColours + 1, next);
  std::vector<int32_t> order(tasks());
  for (int32_t task = 0; task < tasks(); ++task) order[next[colours[task]]++] = task;
  return order;
}

Stage Agenda::stage(double instructions, std::function<void(int64_t)> run) const {
  if (most_turns_ == 1) return {tasks(), instructions, std::move(run)};
  std::vector<int32_t> order = by_colour();

  // From the last task back, each is followed by the next one to claim each of its parts.
  const auto precedence = std::make_shared<Precedence>(tasks());
  std::vector<int32_t> next(turns_.size(), -1), follows(tasks(), -1);
  for (int32_t turn = tasks(); turn-- > 0;) {
    precedence->tasks[turn].first = precedence->followers.size();
    for (int64_t i = ends_[order[turn]]; i < ends_[order[turn] + 1]; ++i) {
      const int32_t follower = std::exchange(next[claims_[i]], turn);
      if (follower < 0 || std::exchange(follows[follower], turn) == turn) continue;
      precedence->followers.push_back(follower), ++precedence->tasks[follower].leaders;
    }
    precedence->tasks[turn].end = precedence->followers.size();
  }
  return {tasks(), instructions,
          [order = std::move(order), run = std::move(run)](int64_t turn) { run(order[turn]); },
          precedence};
}

}  // namespace jaxops::cpu
