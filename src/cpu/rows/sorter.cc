#include "cpu/rows/sorter.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "cpu/rows/quicksort.h"

namespace jaxops::cpu {
namespace {

int position_bits(const RowProblem& problem) {
  return problem.kind == RowProblem::kSort ? 0 : std::bit_width(uint64_t(problem.n - 1));
}

// `sorted` ascends in the direction of `step`, and has the NaNs last.
template <class U>
void restore_row(const U* row, int64_t n, U infinity, U* sorted, int64_t step) {
  constexpr U kMagnitude = U(-1) >> 1;
  const auto is_nan = [=](U x) { return (x & kMagnitude) > infinity; };
  const auto is_zero = [](U x) { return (x & kMagnitude) == 0; };
  const auto is_negative = [=](U x) { return x > kMagnitude && !is_zero(x) && !is_nan(x); };
  const auto end_of = [&](auto holds) {
    int64_t begin = 0;
    for (int64_t end = n; begin < end;) {
      const int64_t middle = (begin + end) / 2;
      holds(sorted[middle * step]) ? begin = middle + 1 : end = middle;
    }
    return begin;
  };
  const auto refill = [&](int64_t begin, int64_t end, auto belongs) {
    if (begin == end || sorted[begin * step] == sorted[(end - 1) * step]) return;
    for (const U* x = row; begin < end; begin += belongs(*x++)) sorted[begin * step] = *x;
  };
  refill(end_of(is_negative), end_of([&](U x) { return is_negative(x) || is_zero(x); }), is_zero);
  refill(end_of([&](U x) { return !is_nan(x); }), n, is_nan);
}

}  // namespace

Order order_of(const RowProblem& problem) {
  if (problem.kind == RowProblem::kTopK) return {Order::kBySign, true, false};
  return {Order::kGreatest, problem.backward, problem.kind != RowProblem::kSort};
}

bool has_narrow_words(const RowProblem& problem) {
  return 8 * size_of(problem.operands[0].dtype) + position_bits(problem) <= 32;
}

template <class K>
Sorter<K>::Sorter(const RowProblem& problem)
    : problem_(problem),
      keys_(problem.operands[0].dtype, order_of(problem)),
      key_bits_(8 * size_of(problem.operands[0].dtype)),
      position_bits_(position_bits(problem)),
      positions_((Bits(1) << position_bits_) - 1) {}

template <class K>
void Sorter<K>::fit(int64_t row, int64_t rows) {
  if (is_exact(0)) return;
  constexpr int64_t kStaged = 512;
  K least = std::numeric_limits<K>::max(), most = std::numeric_limits<K>::min(), keys[kStaged];
  for (int64_t i = row * problem_.n, end = (row + rows) * problem_.n; i < end; i += kStaged) {
    const int64_t count = std::min(kStaged, end - i);
    least = std::min(least, keys_.encode(problem_.operands[0] + i, count, keys));
    for (int64_t j = 0; j < count; ++j) most = keys[j] > most ? keys[j] : most;
  }
  base_ = least;
  shift_ = std::countl_zero((Bits(most) - base_) | 1);
}

template <class K>
K Sorter<K>::word_at(int64_t row, int64_t position) const {
  const K key = keys_.at(problem_.operands[0] + (row * problem_.n + position));
  return word(key, position & positions_);
}

template <class K>
void Sorter<K>::pack(int64_t row, int64_t rows, int64_t begin, int64_t count, K* words) const {
  keys_.encode(problem_.operands[0] + (row * problem_.n + begin), rows * count, words);
  if (problem_.kind == RowProblem::kSort) return;
  for (K* __restrict next = words; next < words + rows * count; next += count) {
    for (int64_t i = 0; i < count; ++i) next[i] = word(next[i], begin + i);
  }
}

template <class K>
void Sorter<K>::sort(int64_t row, K* from, K* to, int64_t count, int64_t wanted) const {
  quicksort(from, to, count, wanted);
  if (is_exact(shift_)) return;
  const auto contends = [last = last_like(to[wanted - 1])](K word) { return word <= last; };
  const K* end = std::partition(to + wanted, to + count, contends);
  refine(problem_.operands[0] + row * problem_.n, to, from, end - to, shift_);
}

template <class K>
void Sorter<K>::refine(Buffer row, K* words, K* spare, int64_t count, int shift) const {
  if (is_exact(shift)) return;
  shift += kBits - position_bits_;
  const auto alike = [&](K a, K b) { return (a | positions_) == (b | positions_); };
  K* const end = words + count;
  for (K* run = words; (run = std::adjacent_find(run, end, alike)) < end;) {
    int64_t length = 0;
    for (; run + length < end && alike(*run, run[length]); ++length) {
      const K position = run[length] & positions_;
      spare[length] = top(keys_.at(row + position), shift) | position;
    }
    quicksort(spare, run, length, length);
    refine(row, run, spare, length, shift);
    run += length;
  }
}

template <class K>
void Sorter<K>::emit(int64_t row, int64_t rows, int64_t rank, int64_t count, K* words) const {
  const auto& [first, second] = problem_.results;
  const int64_t to = row * problem_.kept + rank, n = problem_.n, total = rows * count;
  if (problem_.kind == RowProblem::kSort) return keys_.decode(words, total, first + to);

  const K positions = positions_;
  for (int64_t i = 0; i < total; ++i) words[i] &= positions;
  if (problem_.kind == RowProblem::kArgsort) return write_integers(words, total, first + to);
  if (problem_.kind == RowProblem::kTopK) write_integers(words, total, second + to);

  for (int64_t r = 1; r < rows; ++r) {
    for (int64_t i = 0; i < count; ++i) words[r * count + i] += r * n;
  }
  for (int i = 0; i < 2 && problem_.operands[i].data; ++i) {
    take(problem_.operands[i] + row * n, words, total, problem_.results[i] + to);
  }
}

template <class K>
bool Sorter<K>::may_have_ties(const K* words, int64_t count) const {
  return problem_.kind == RowProblem::kSort && is_floating(problem_.operands[0].dtype) &&
         keys_.any_unusual(words, count);
}

template <class K>
void Sorter<K>::restore_ties(int64_t row) const {
  const int64_t n = problem_.n;
  const Buffer from = problem_.operands[0] + row * n;
  // JAX's descending sort is the ascending one reversed, ties included.
  const Buffer to = problem_.results[0] + (row * n + (problem_.backward ? n - 1 : 0));
  visit_size(from.dtype, [&]<class U>(U) {
    restore_row<U>(static_cast<const U*>(from.data), n,
                   infinity_bits(from.dtype) >> (64 - key_bits_), static_cast<U*>(to.data),
                   problem_.backward ? -1 : 1);
  });
}

template class Sorter<int32_t>;
template class Sorter<int64_t>;

}  // namespace jaxops::cpu
