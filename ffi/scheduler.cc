#include "scheduler.h"

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>

#include "frontier.h"
#include "polling.h"

namespace jaxops {
namespace {

namespace ffi = xla::ffi;

// Waking a thread takes about as long as this many instructions, so none is woken for fewer.
constexpr double kInstructionsPerThread = 250e3;

class Run;

// The places that running jobs have for more workers. A helper in XLA's queue belongs to no job:
// when it starts, it takes the oldest place that is left. So while the pool is busy, as under pmap,
// the same few helpers wait for job after job, and none of them keeps a finished job alive.
class Vacancies {
 public:
  // Never destroyed, since the pool may outlive this library's statics.
  static Vacancies& instance() {
    static Vacancies& vacancies = *new Vacancies;
    return vacancies;
  }

  // For the workers from 1 up to `workers`.
  void offer(const std::shared_ptr<Run>& run, size_t workers, ffi::ThreadPool pool) {
    size_t missing = 0;
    try {
      {
        const std::lock_guard lock(mutex_);
        for (size_t worker = 1; worker < workers; ++worker) places_.push_back({run, worker});
        missing = places_.size() - std::min(queued_, places_.size());
        queued_ += missing;
      }
      for (; missing > 0; --missing) pool.Schedule([this] { help(); });
    } catch (const std::bad_alloc&) {  // The workers that do start take over the rest.
      const std::lock_guard lock(mutex_);
      queued_ -= missing;
    }
  }

  void withdraw(const Run* run) {
    const std::lock_guard lock(mutex_);
    std::erase_if(places_, [run](const Place& place) { return place.run.get() == run; });
  }

 private:
  struct Place {
    std::shared_ptr<Run> run;
    size_t worker;
  };

  void help();

  std::mutex mutex_;
  std::deque<Place> places_;
  size_t queued_ = 0;  // Helpers that have not started.
};

// Each worker starts on a range of tasks of its own, so that two seldom fault on one page, and then
// helps with the others' ranges. Whoever finishes a stage's last task goes on to the next stage, so
// the job ends even if no helper ever starts. The others wait for it if a later stage needs them.
// That cannot deadlock: by then every task has been claimed by a running thread, and none blocks.
class Run : public std::enable_shared_from_this<Run> {
 public:
  Run(cpu::Job job, int64_t threads, ffi::Promise promise, std::function<ffi::Error()> describe)
      : job_(std::move(job)), promise_(std::move(promise)), describe_(std::move(describe)) {
    for (const cpu::Stage& stage : job_) {
      const double worthwhile =
          std::min<double>(stage.instructions / kInstructionsPerThread, threads);
      const int64_t workers = std::clamp<int64_t>(worthwhile, 1, stage.tasks);
      Progress& progress = progress_.emplace_back(stage.tasks);
      if (stage.precedence) progress.frontier.emplace(stage.precedence, workers);
      for (int64_t w = 0; w < workers; ++w) {
        progress.ranges.emplace_back(stage.tasks * w / workers, stage.tasks * (w + 1) / workers);
      }
    }
  }

  // XLA's pool may be used only until the handler returns, so all helpers are scheduled here.
  void start(ffi::ThreadPool pool) {
    const size_t workers = most_workers(0);
    if (workers > 1) Vacancies::instance().offer(shared_from_this(), workers, pool);
    work(0);
  }

 private:
  friend Vacancies;

  struct alignas(64) Range {
    Range(int64_t begin, int64_t end) : next(begin), end(end) {}
    std::atomic<int64_t> next;
    const int64_t end;
  };
  struct Progress {
    explicit Progress(int64_t tasks) : unfinished(tasks) {}
    std::atomic<int64_t> unfinished;
    std::deque<Range> ranges;
    std::optional<Frontier> frontier;  // It takes the place of the ranges.
  };

  size_t most_workers(size_t first_stage) const {
    size_t most = 0;
    for (size_t s = first_stage; s < progress_.size(); ++s) {
      most = std::max(most, progress_[s].ranges.size());
    }
    return most;
  }

  void work(size_t worker) {
    for (size_t s = 0; s < progress_.size(); ++s) {
      auto& [unfinished, ranges, frontier] = progress_[s];
      int64_t finished = 0;
      for (std::optional<int32_t> task; frontier && (task = frontier->next(worker, task));
           ++finished)
        run_task(job_[s], *task);
      for (size_t i = 0; !frontier && i < ranges.size(); ++i) {
        Range& range = ranges[(worker + i) % ranges.size()];
        for (int64_t task; (task = range.next++) < range.end; ++finished) run_task(job_[s], task);
      }
      if (finished > 0 && (unfinished -= finished) == 0) {
        end_stage(s);
      } else if (most_workers(s + 1) > std::max<size_t>(worker, 1)) {
        await(unfinished);
      } else {
        return;
      }
    }
  }

  void end_stage(size_t s) {
    if (s + 1 == progress_.size()) return finish();
    const std::lock_guard lock(mutex_);
    stage_ended_.notify_all();
  }

  // The memory goes first, since keeping the promise may run the rest of XLA's program right here.
  void finish() {
    if (most_workers(0) > 1) Vacancies::instance().withdraw(this);
    job_.clear();
    failed_ ? promise_.SetError(error_) : promise_.SetAvailable();
  }

  void await(const std::atomic<int64_t>& unfinished) {
    const auto has_ended = [&] { return unfinished == 0; };
    if (poll(has_ended)) return;
    std::unique_lock lock(mutex_);
    stage_ended_.wait(lock, has_ended);
  }

  void run_task(const cpu::Stage& stage, int64_t task) {
    try {
      if (!failed_) stage.run(task);
    } catch (const std::exception&) {
      if (!failed_.exchange(true)) error_ = describe_();
    }
  }

  cpu::Job job_;  // Only a worker that has claimed a task may look at it.
  ffi::Promise promise_;
  const std::function<ffi::Error()> describe_;
  std::deque<Progress> progress_;
  std::mutex mutex_;
  std::condition_variable stage_ended_;
  std::atomic<bool> failed_ = false;
  ffi::Error error_;
};

void Vacancies::help() {
  std::unique_lock lock(mutex_);
  --queued_;
  if (places_.empty()) return;
  const Place place = std::move(places_.front());
  places_.pop_front();
  lock.unlock();
  place.run->work(place.worker);
}

}  // namespace

void run_job(cpu::Job job, ffi::ThreadPool pool, ffi::Promise promise,
             std::function<ffi::Error()> describe) {
  std::make_shared<Run>(std::move(job), pool.num_threads(), std::move(promise), std::move(describe))
      ->start(pool);
}

}  // namespace jaxops
