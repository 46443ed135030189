#include "scheduler.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <memory>

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

// Waking a thread takes about as long as this many instructions, so none is woken for fewer.
constexpr double kInstructionsPerThread = 250e3;

// Each worker starts on a range of tasks of its own, so that two seldom fault on one page, and then
// helps with the others' ranges. Whoever finishes a stage's last task goes on to the next stage.
class Run : public std::enable_shared_from_this<Run> {
 public:
  Run(cpu::Job job, int64_t threads, ffi::Promise promise, std::function<ffi::Error()> describe)
      : job_(std::move(job)), promise_(std::move(promise)), describe_(std::move(describe)) {
    for (const cpu::Stage& stage : job_) {
      const double worthwhile =
          std::min<double>(stage.instructions / kInstructionsPerThread, threads);
      const int64_t workers = std::clamp<int64_t>(worthwhile, 1, stage.tasks);
      Progress& progress = progress_.emplace_back(stage.tasks);
      for (int64_t w = 0; w < workers; ++w) {
        progress.ranges.emplace_back(stage.tasks * w / workers, stage.tasks * (w + 1) / workers);
      }
    }
  }

  // XLA's pool may be used only until the handler returns, so all helpers are scheduled here.
  void start(ffi::ThreadPool pool) {
    try {
      for (size_t worker = 1; worker < progress_[0].ranges.size(); ++worker) {
        pool.Schedule([run = shared_from_this(), worker] { run->work(worker); });
      }
    } catch (const std::bad_alloc&) {
      // The workers that did start take over the rest.
    }
    work(0);
  }

 private:
  struct alignas(64) Range {
    Range(int64_t begin, int64_t end) : next(begin), end(end) {}
    std::atomic<int64_t> next;
    const int64_t end;
  };
  struct Progress {
    explicit Progress(int64_t tasks) : unfinished(tasks) {}
    std::atomic<int64_t> unfinished;
    std::deque<Range> ranges;
  };

  void work(size_t worker) {
    for (size_t s = 0; s < job_.size(); ++s) {
      auto& [unfinished, ranges] = progress_[s];
      int64_t finished = 0;
      for (size_t i = 0; i < ranges.size(); ++i) {
        Range& range = ranges[(worker + i) % ranges.size()];
        for (int64_t task; (task = range.next++) < range.end; ++finished) run_task(job_[s], task);
      }
      if (finished == 0 || (unfinished -= finished) > 0) return;
    }
    failed_ ? promise_.SetError(error_) : promise_.SetAvailable();
  }

  void run_task(const cpu::Stage& stage, int64_t task) {
    try {
      if (!failed_) stage.run(task);
    } catch (const std::exception&) {
      if (!failed_.exchange(true)) error_ = describe_();
    }
  }

  const cpu::Job job_;
  ffi::Promise promise_;
  const std::function<ffi::Error()> describe_;
  std::deque<Progress> progress_;
  std::atomic<bool> failed_ = false;
  ffi::Error error_;
};

}  // namespace

void run_job(cpu::Job job, ffi::ThreadPool pool, ffi::Promise promise,
             std::function<ffi::Error()> describe) {
  std::make_shared<Run>(std::move(job), pool.num_threads(), std::move(promise), std::move(describe))
      ->start(pool);
}

}  // namespace jaxops
