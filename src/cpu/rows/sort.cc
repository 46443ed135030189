// Shares sorting among tasks: short rows in groups, and long rows by a sample sort.
#include <bit>
#include <cmath>
#include <limits>

#include "cpu/memory.h"
#include "cpu/rows/quicksort.h"
#include "cpu/rows/rows.h"
#include "cpu/rows/sorter.h"

namespace jaxops::cpu {
namespace {

// Short rows are packed this many words at a time. More would spread the cost of calls further, and
// leave the first-level cache.
constexpr int64_t kGroupWords = 1024;
// A longer row is shared among tasks, at the cost of a copy. Two of these fill a thread's scratch.
constexpr int64_t kLongRow = 1 << 16;
// The words in a chunk, and on average in a bucket. Two such arrays fit the second-level cache.
constexpr int64_t kBucketWords = 1 << 15;
// Each chunk has a piece of each bucket. More buckets would stay in the cache, but in tiny pieces.
constexpr int64_t kMostBuckets = 512;
// More samples make buckets more even, but one thread takes them.
constexpr int64_t kSamplesPerBucket = 32;

// Instructions per word, roughly.
double sorting_cost(int64_t count) { return 8 + std::log2(count); }

template <class K>
Job plan_short(const RowProblem& problem) {
  const int64_t n = problem.n, kept = problem.kept, group = ceil_div(kGroupWords, n);
  const auto sort_group = [=, unfitted = Sorter<K>(problem)](int64_t g) {
    const int64_t first = g * group, rows = std::min(group, problem.outer - first);
    const Scratch scratch(2 * rows * n * sizeof(K));
    K *words = scratch.as<K>(), *sorted = words + rows * n;
    Sorter<K> sorter = unfitted;
    sorter.fit(first, rows);
    sorter.pack(first, rows, 0, n, words);
    const bool ties = sorter.may_have_ties(words, rows * n);
    // Each row overwrites what the last one does not keep.
    for (int64_t r = 0; r < rows; ++r) {
      sorter.sort(first + r, words + r * n, sorted + r * kept, n, kept);
    }
    sorter.emit(first, rows, 0, kept, sorted);
    for (int64_t r = 0; ties && r < rows; ++r) sorter.restore_ties(first + r);
  };
  return {for_each(ceil_div(problem.outer, group), group * n, sorting_cost(n), sort_group)};
}

// Splitters from a sample cut a row's range into buckets. Each chunk of the row groups its words by
// bucket, and each bucket then collects its pieces and sorts them. Those are a quicksort's first
// partitions and its last ones, but all of them parallel and in the cache.
template <class K>
class SampleSort {
 public:
  static Job plan(const RowProblem& problem) {
    const auto self = std::make_shared<SampleSort>(problem);
    const int64_t rows = problem.outer, parts = self->parts_, size = self->chunk_;
    Job job{
        for_each(rows, parts * kSamplesPerBucket, 100, [=](int64_t row) { self->sample(row); }),
        for_each(rows * parts, size, sorting_cost(parts),
                 [=](int64_t i) { self->split_chunk(i / parts, i % parts); }),
        for_each(rows * parts, size, sorting_cost(size),
                 [=](int64_t i) { self->sort_bucket(i / parts, i % parts); }),
    };
    if (problem.kind == RowProblem::kSort && is_floating(problem.operands[0].dtype)) {
      job.push_back(for_each(rows, problem.n, 1,
                             [=](int64_t row) { self->sorters_[row].restore_ties(row); }));
    }
    return job;
  }

  explicit SampleSort(const RowProblem& problem)
      : n_(problem.n),
        kept_(problem.kept),
        parts_(std::min(ceil_div(n_, kBucketWords), kMostBuckets)),
        chunk_(ceil_div(n_, parts_)),
        sorters_(problem.outer, Sorter<K>(problem)),
        words_(allocate<K>(problem.outer * n_)),
        splitters_(allocate<K>(problem.outer * parts_)),
        bounds_(allocate<int64_t>(problem.outer * parts_ * (parts_ + 1))) {}

 private:
  K* splitters(int64_t row) const { return &splitters_[row * parts_]; }
  // Where each bucket's piece begins within a chunk, and where the last one ends.
  int64_t* bounds(int64_t row, int64_t chunk) const {
    return &bounds_[(row * parts_ + chunk) * (parts_ + 1)];
  }
  K* words(int64_t row, int64_t chunk) const { return &words_[row * n_ + chunk * chunk_]; }

  void sample(int64_t row) {
    Sorter<K>& sorter = sorters_[row];
    sorter.fit(row, 1);
    const int64_t count = parts_ * kSamplesPerBucket, stride = n_ / count;
    const Scratch scratch(2 * count * sizeof(K));
    K *samples = scratch.as<K>(), *sorted = samples + count;
    for (int64_t i = 0; i < count; ++i) {
      // Multiples of the golden ratio, so that no period in the data lines up with the samples.
      const int64_t jitter = (i * uint64_t(0x9e3779b97f4a7c15) >> 32) % stride;
      samples[i] = sorter.word_at(row, i * stride + jitter);
    }
    quicksort(samples, sorted, count, count);
    K* const chosen = splitters(row);
    for (int64_t b = 0; b < parts_ - 1; ++b) {
      chosen[b] = sorter.last_like(sorted[(b + 1) * kSamplesPerBucket]);
    }
    // A key that is common enough to be chosen twice gets a bucket to itself.
    for (int64_t b = 0; b < parts_ - 2; ++b) {
      const K before = b > 0 ? chosen[b - 1] : std::numeric_limits<K>::min();
      if (before < chosen[b] && chosen[b] == chosen[b + 1] &&
          sorter.last_like(chosen[b] - 1) < chosen[b]) {
        --chosen[b];
      }
    }
  }

  void split_chunk(int64_t row, int64_t chunk) {
    const int64_t count = std::min(chunk_, n_ - chunk * chunk_);
    const Scratch scratch(count * sizeof(K));
    sorters_[row].pack(row, 1, chunk * chunk_, count, scratch.as<K>());
    bounds(row, chunk)[0] = 0;
    distribute<K>(scratch.as<K>(), words(row, chunk), count, {splitters(row), size_t(parts_ - 1)},
                  bounds(row, chunk) + 1);
  }

  void sort_bucket(int64_t row, int64_t bucket) {
    const auto for_pieces = [&](auto visit) {
      for (int64_t chunk = 0; chunk < parts_; ++chunk) {
        const int64_t* bound = bounds(row, chunk) + bucket;
        visit(words(row, chunk) + bound[0], bound[0], bound[1] - bound[0]);
      }
    };
    int64_t rank = 0, count = 0;
    for_pieces([&](K*, int64_t before, int64_t size) { rank += before, count += size; });
    const int64_t wanted = std::min(count, kept_ - rank);
    if (wanted <= 0) return;

    const Sorter<K>& sorter = sorters_[row];
    if (holds_one_value(row, bucket)) {
      return for_pieces([&](K* piece, int64_t, int64_t size) {
        sorter.emit(row, 1, rank, size, piece);
        rank += size;
      });
    }
    const Scratch scratch(2 * count * sizeof(K));
    K *collected = scratch.as<K>(), *sorted = collected;
    for_pieces([&](K* piece, int64_t, int64_t size) { sorted = std::copy_n(piece, size, sorted); });
    sorter.sort(row, collected, sorted, count, wanted);
    sorter.emit(row, 1, rank, wanted, sorted);
  }

  bool holds_one_value(int64_t row, int64_t bucket) const {
    const K* chosen = splitters(row);
    if (bucket == 0) return chosen[0] == std::numeric_limits<K>::min();
    return bucket < parts_ - 1 && chosen[bucket - 1] < chosen[bucket] &&
           chosen[bucket - 1] == chosen[bucket] - 1;
  }

  const int64_t n_, kept_;
  const int64_t parts_;  // A row has this many chunks, and this many buckets.
  const int64_t chunk_;
  std::vector<Sorter<K>> sorters_;
  const std::shared_ptr<K[]> words_, splitters_;
  const std::shared_ptr<int64_t[]> bounds_;
};

template <class K>
Job plan_words(const RowProblem& problem) {
  return problem.n <= kLongRow ? plan_short<K>(problem) : SampleSort<K>::plan(problem);
}

}  // namespace

Job plan_sort(const RowProblem& problem) {
  return has_narrow_words(problem) ? plan_words<int32_t>(problem) : plan_words<int64_t>(problem);
}

}  // namespace jaxops::cpu
