// The best k elements of a row lie in the k blocks whose own best are best. So one pass notes each
// block's best key, and only k blocks are read again, whatever order the row is in.
#include <bit>
#include <cmath>

#include "cpu/memory.h"
#include "cpu/plan.h"
#include "cpu/rows/quicksort.h"
#include "cpu/rows/rows.h"
#include "cpu/rows/sorter.h"

namespace jaxops::cpu {
namespace {

// A shorter block spends its time on joining lanes, and a longer one leaves the first-level cache.
constexpr int64_t kLeastBlock = 32, kMostBlock = 1024;
// With fewer blocks than this for each of the k, a partial sort of the whole row is faster.
constexpr int64_t kLeastBlocksPerResult = 2;

// Balances choosing among n / length blocks against reading k of them again.
int64_t block_length(const RowProblem& problem) {
  const uint64_t balanced = std::sqrt(4.0 * problem.n / problem.kept);
  return std::clamp<int64_t>(std::bit_ceil(balanced), kLeastBlock, kMostBlock);
}

template <class K>
class Selection {
 public:
  explicit Selection(const RowProblem& problem)
      : operand_(problem.operands[0]),
        n_(problem.n),
        k_(problem.kept),
        length_(block_length(problem)),
        blocks_(ceil_div(n_, length_)),
        keys_(operand_.dtype, order_of(problem)),
        sorter_(problem) {}

  Job plan(int64_t rows) const {
    const Selection self = *this;
    if (rows >= kEnoughTasks || n_ <= kTaskElements) {
      return {for_each(rows, n_, 2, [=](int64_t row) { self.select(row, nullptr); })};
    }
    const auto bests = allocate<K>(rows * blocks_);
    const int64_t blocks = blocks_, run = kTaskElements / length_, runs = ceil_div(blocks, run);
    const auto survey = [=](int64_t i) {
      const int64_t row = i / runs, first = i % runs * run;
      self.survey(row, first, std::min(first + run, blocks), &bests[row * blocks]);
    };
    return {for_each(rows * runs, kTaskElements, 1, survey),
            for_each(rows, blocks + k_ * length_, 4,
                     [=](int64_t row) { self.select(row, &bests[row * blocks]); })};
  }

 private:
  int64_t size(int64_t block) const { return std::min(length_, n_ - block * length_); }
  K encode(int64_t row, int64_t block, K* to) const {
    return keys_.encode(operand_ + (row * n_ + block * length_), size(block), to);
  }

  void survey(int64_t row, int64_t begin, int64_t end, K* bests) const {
    alignas(64) K keys[kMostBlock];
    for (int64_t block = begin; block < end; ++block) bests[block] = encode(row, block, keys);
  }

  // Surveys the row first, unless that has been done.
  void select(int64_t row, const K* bests) const {
    const int64_t most = k_ * length_;
    const Scratch scratch(2 * most * sizeof(int64_t) + 3 * blocks_ * sizeof(K));
    int64_t* const words = scratch.as<int64_t>();
    K *own = reinterpret_cast<K*>(words + 2 * most), *copy = own + blocks_,
      *ranked = copy + blocks_;
    if (!bests) survey(row, 0, blocks_, own), bests = own;

    std::copy_n(bests, blocks_, copy);
    quicksort(copy, ranked, blocks_, k_);
    const K worst = ranked[k_ - 1];
    // Of the blocks that tie for the last places, the first ones get them.
    int64_t ties = ranked + k_ - std::lower_bound(ranked, ranked + k_, worst), count = 0;
    for (int64_t block = 0; block < blocks_; ++block) {
      if (bests[block] < worst || (bests[block] == worst && ties-- > 0)) {
        count += collect(row, block, worst, words + count);
      }
    }
    sorter_.sort(row, words, words + count, count, k_);
    sorter_.emit(row, 1, 0, k_, words + count);
  }

  // Writes the words of a block's keys that are no worse than `worst`, and returns their number.
  int64_t collect(int64_t row, int64_t block, K worst, int64_t* words) const {
    alignas(64) K keys[kMostBlock];
    int32_t places[kMostBlock];
    encode(row, block, keys);
    int64_t count = 0;
    for (int32_t i = 0, end = size(block); i < end; ++i) {
      places[count] = i;
      count += keys[i] <= worst;
    }
    for (int64_t i = 0; i < count; ++i) {
      const int64_t key = int64_t(keys[places[i]]) << (64 - 8 * sizeof(K));
      words[i] = sorter_.word(key, block * length_ + places[i]);
    }
    return count;
  }

  Buffer operand_;
  int64_t n_, k_, length_, blocks_;
  Keys<K> keys_;
  Sorter<int64_t> sorter_;
};

}  // namespace

Job plan_top_k(const RowProblem& problem) {
  if (problem.n / block_length(problem) < kLeastBlocksPerResult * problem.kept) {
    return plan_sort(problem);
  }
  return size_of(problem.operands[0].dtype) == 8 ? Selection<int64_t>(problem).plan(problem.outer)
                                                 : Selection<int32_t>(problem).plan(problem.outer);
}

}  // namespace jaxops::cpu
