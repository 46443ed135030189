// Hands out the tasks of a stage in which some must follow others.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>

#include "cpu/job.h"
#include "polling.h"

namespace jaxops {

// A worker goes on with what its own tasks have freed, whose memory is still in its cache, and
// otherwise takes what another would come to last.
class Frontier {
 public:
  Frontier(std::shared_ptr<const cpu::Precedence> precedence, size_t workers)
      : precedence_(std::move(precedence)), free_(workers), unclaimed_(precedence_->tasks.size()) {
    std::vector<int32_t> first;
    for (const auto& task : precedence_->tasks) {
      if (task.leaders == 0) first.push_back(leaders_.size());
      leaders_.push_back(task.leaders);
    }
    for (size_t i = 0; i < first.size(); ++i) free_[i * workers / first.size()].push_back(first[i]);
    available_ = first.size();
  }

  // The task after `done`, unless all are claimed. It may wait, but only for tasks that are
  // running.
  std::optional<int32_t> next(size_t worker, std::optional<int32_t> done) {
    std::unique_lock lock(mutex_);
    if (done) free_followers(precedence_->tasks[*done], free_[worker % free_.size()]);
    const auto has_answer = [&] { return available_ > 0 || unclaimed_ == 0; };
    while (!has_answer()) {
      lock.unlock();
      const bool came = poll(has_answer);
      lock.lock();
      if (!came) changed_.wait(lock, has_answer);
    }
    if (unclaimed_ == 0) return std::nullopt;
    --available_, --unclaimed_;
    if (has_answer()) changed_.notify_all();
    for (size_t i = 0;; ++i) {
      std::deque<int32_t>& tasks = free_[(worker + i) % free_.size()];
      if (tasks.empty()) continue;
      const int32_t task = i ? tasks.back() : tasks.front();
      return i ? tasks.pop_back() : tasks.pop_front(), task;
    }
  }

 private:
  void free_followers(const cpu::Precedence::Task& task, std::deque<int32_t>& to) {
    for (int64_t i = task.first; i < task.end; ++i) {
      const int32_t follower = precedence_->followers[i];
      if (--leaders_[follower] == 0) to.push_front(follower), ++available_;
    }
  }

  const std::shared_ptr<const cpu::Precedence> precedence_;
  std::vector<int32_t> leaders_;           // Of each task: those that have not ended.
  std::vector<std::deque<int32_t>> free_;  // Of each worker.
  std::atomic<int64_t> available_, unclaimed_;
  std::mutex mutex_;
  std::condition_variable changed_;
};

}  // namespace jaxops
