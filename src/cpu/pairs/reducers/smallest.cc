#include "cpu/pairs/reducers/smallest.h"

#include <algorithm>
#include <bit>

#include "cpu/memory.h"
#include "cpu/rows/quicksort.h"

namespace jaxops::cpu {

template <class T>
Smallest<T>::Smallest(int rows, int64_t k, int64_t count)
    : k_(k),
      slack_(std::clamp<int64_t>(count - k, 0, k + 3) + 1),
      narrow_(sizeof(Key) == 4 && count < INT32_MAX),
      latest_(ceil_div(rows, kLanes<T>)) {
  // Nor would a lone row or two pay for a vector's steps.
  const bool lists = k <= std::min(kLongestList, 4 * rows) && count < INT32_MAX;
  length_ = lists ? k : 1;
  slots_.resize(latest_.size() * length_);
  if (!lists) pools_.resize(rows), entries_ = allocate<Entry>((rows + 2) * (k + slack_));
  clear(rows);
}

template <class T>
void Smallest<T>::clear(int rows) {
  rows_ = rows, distinct_ = false;
  std::ranges::fill(latest_, -1);
  for (size_t s = 0; s < slots_.size(); ++s) {
    const auto has_row = lane_numbers<Key>() < Key(rows - s / length_ * kLanes<T>);
    slots_[s] = {has_row ? Keys{} + Entry::kMissing : kNoRow, Keys{}};
  }
  for (size_t q = 0; q < pools_.size(); ++q)
    pools_[q] = {&entries_[q * (k_ + slack_)], 0, narrow_ ? k_ + slack_ : k_};
}

template <class T>
bool Smallest<T>::may_win_ties(const Chunk& chunk) {
  const int64_t last = chunk.first + chunk.count - 1;
  bool may = false;
  for (int q = chunk.lane; q < chunk.lane + chunk.width; q += kLanes<T>) {
    int64_t& latest = latest_[q / kLanes<T>];
    may |= chunk.index(0) < latest, latest = std::max(latest, last);
  }
  return may;
}

template <class T>
void Smallest<T>::offer_one(int row, Entry entry) {
  const int lane = row % kLanes<T>;
  if (entry.key > bar(row).keys[lane]) return;
  offer(row - lane, lane_numbers<Key>() == lane ? Keys{} + entry.key : Entry::kMissing,
        entry.index);
}

template <class T>
void Smallest<T>::merge(Smallest& other) {
  for (int q = 0; q < rows_; ++q)
    other.for_each(q, [&](int64_t, Entry entry) { offer_one(q, entry); });
}

template <class T>
void Smallest<T>::settle(int row, bool sorts) {
  Pool& pool = pools_[row];
  Entry* const room = &entries_[pools_.size() * (k_ + slack_)];
  narrow_ ? settle_words(pool, reinterpret_cast<int64_t*>(room), sorts)
          : settle_entries(pool, room);
  pool.full = pool.size + slack_;
  if (pool.size < k_) return;
  Slot& slot = slots_[row / kLanes<T>];
  slot.keys[row % kLanes<T>] = pool.entries[k_ - 1].key;
  slot.indices[row % kLanes<T>] = pool.entries[k_ - 1].index >> 32;
}

// Unless it sorts, the worst comes last and the others are in any order.
template <class T>
void Smallest<T>::settle_words(Pool& pool, int64_t* words, bool sorts) {
  const int64_t size = pool.size, kept = std::min(size, k_);
  int64_t* const placed = words + size;
  for (int64_t i = 0; i < size; ++i)
    words[i] = int64_t{pool.entries[i].key} << 32 | pool.entries[i].index;
  if (sorts) {
    if (size) quicksort(words, placed, size, kept);
  } else {
    const int64_t worst = select(words, size, kept - 1, placed);
    for (int64_t i = 0, next = 0; i < size; ++i) placed[next] = words[i], next += words[i] < worst;
    placed[kept - 1] = worst;
  }
  for (int64_t i = 0; i < kept; ++i) pool.entries[i] = {Key(placed[i] >> 32), int32_t(placed[i])};
  pool.size = kept;
}

template <class T>
void Smallest<T>::settle_entries(Pool& pool, Entry* sorted) {
  Entry* const entries = pool.entries;
  if (distinct_) {
    std::sort(entries, entries + pool.size, [](Entry a, Entry b) {
      return a.index >> 32 != b.index >> 32 ? a.index < b.index : a < b;
    });
    const auto same = [](Entry a, Entry b) { return a.index >> 32 == b.index >> 32; };
    pool.size = std::unique(entries, entries + pool.size, same) - entries;
  }
  const int64_t size = pool.size;
  if (size > 1) {
    // A word is the top of a key, and a place in the pool. Those that tie there are sorted again.
    const int64_t places = std::bit_ceil(uint64_t(size)) - 1;
    int64_t *const words = reinterpret_cast<int64_t*>(sorted + k_ + slack_), *const order =
                                                                                 words + size;
    for (int64_t i = 0; i < size; ++i)
      words[i] = (int64_t{entries[i].key} << (64 - 8 * sizeof(Key)) & ~places) | i;
    quicksort(words, order, size, size);
    int64_t end = 0;
    for (int64_t begin = 0; begin < std::min(size, k_); begin = end) {
      do sorted[end] = entries[order[end] & places];
      while (++end < size && (order[end] | places) == (order[begin] | places));
      if (end - begin > 1) std::sort(sorted + begin, sorted + end);
    }
    pool.size = std::min(size, k_);
    std::copy_n(sorted, pool.size, entries);
  }
}

template <class T>
void Smallest<T>::store(T* values, Buffer indices, int64_t stride, int64_t count) {
  int q = 0;
  const bool adjacent = pools_.empty() && stride == 1 && size_of(indices.dtype) == sizeof(Key);
  for (; adjacent && q + kLanes<T> <= rows_; q += kLanes<T>) {
    const Slot& slot = bar(q);
    if (any(slot.keys >= Entry::kNan)) break;
    cpu::store(values + q, bit_cast<Vec<T>>(Entry::mirrored(slot.keys)));
    cpu::store(static_cast<Key*>(indices.data) + q, slot.indices);
  }
  for (; q < rows_; ++q) {
    for_each(q, [&](int64_t s, Entry entry) {
      values[q * stride + s] = entry.stored_value();
      put_index(indices, q * stride + s, entry.stored_index(count));
    });
  }
}

template class Smallest<float>;
template class Smallest<double>;

}  // namespace jaxops::cpu
