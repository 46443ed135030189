// The k smallest values of each own row.
//
// For a small k, each vector of rows has a sorted list, into which all its lanes insert at once.
// Otherwise each row has a pool, which takes what beats the row's bar. A full pool is cut back
// to its best k, and the worst of those is the new bar.
#pragma once

#include <limits>
#include <span>
#include <vector>

#include "cpu/pairs/shares.h"
#include "ops/reducers/smallest.h"

namespace jaxops::cpu {

// A block of values has `values` and `stride`, and says which of them count:
//   has(index)                  whether an other row does at all
//   may_refuse(index)           whether any own row might not allow it
//   allows(row, index, value)   whether one does
template <class T>
class Smallest {
  using Entry = Candidate<T>;
  using Key = typename Entry::Key;
  static constexpr Key kNoRow = std::numeric_limits<Key>::min() + 1;  // Nothing beats this bar.

 public:
  using Keys = Vec<Key>;
  // Inserting takes k steps, however few lanes have a use for them.
  static constexpr int kLongestList = 2 * kLanes<T>;

  // Indices are below `count`. Only pools hold those that need more than 32 bits.
  Smallest(int rows, int64_t k, int64_t count);
  void clear(int rows);

  // An own row has no use for a value beyond this. NaN is no limit.
  T limit(int row) const { return Entry{bar(row).keys[row % kLanes<T>]}.limit(); }

  // What the vector of rows from `lane` on has to beat. Of a pool's index, it has only the high
  // half.
  struct Slot {
    Keys keys, indices;
  };
  const Slot& bar(int lane) const { return slots_[(unsigned(lane) / kLanes<T> + 1) * length_ - 1]; }

  // For those rows. One that has no candidate has the key kMissing.
  JAXOPS_INLINE void offer(int lane, Keys keys, int64_t index) {
    if (!pools_.empty()) {
      return for_each_lane((keys <= bar(lane).keys) & (keys != Entry::kMissing),
                           [&](int i) { push(lane + i, {keys[i], index}); });
    }
    Slot* list = &slots_[unsigned(lane) / kLanes<T> * length_];
    const Keys indices =
        keys == Entry::kMissing ? std::numeric_limits<Key>::max() : Keys{} + Key(index);
    const auto beats = [&](const Slot& slot) {
      return keys + (indices < slot.indices) < slot.keys;
    };
    Slot held = list[length_ - 1];
    auto enters = beats(held);
    for (int s = length_ - 1; s > 0; --s) {
      const Slot ahead = list[s - 1];
      const auto passes = beats(ahead);
      list[s] = {passes   ? ahead.keys
                 : enters ? keys
                          : held.keys,
                 passes   ? ahead.indices
                 : enters ? indices
                          : held.indices};
      held = ahead, enters = passes;
    }
    list[0] = {enters ? keys : held.keys, enters ? indices : held.indices};
  }

  void offer_one(int row, Entry entry);

  // Some entries for one row, if the indices need more than 32 bits. They may be missing.
  JAXOPS_INLINE void offer_to_pool(int row, int64_t count, auto entry_at) {
    Pool& pool = pools_[row];
    for (int64_t i = 0; i < count;) {
      const Key limit = std::min<Key>(bar(row).keys[unsigned(row) % kLanes<T>], Entry::kNan);
      Entry* end = pool.entries + pool.size;
      for (const int64_t last = std::min(count, i + pool.full - pool.size); i < last; ++i) {
        const Entry entry = entry_at(i);
        end->key = entry.key, end->index = entry.index, end += entry.key <= limit;
      }
      if ((pool.size = end - pool.entries) == pool.full) settle(row, false);
    }
  }

  // Lanes run across the own rows: other row j has its values from j * stride on.
  void add(const Chunk& chunk, const auto& block) {
    const Key tie = may_win_ties(chunk);
    const bool keeps_one = k_ == 1 && pools_.empty() && !tie;
    for (int q = chunk.lane; q < chunk.lane + chunk.width; q += kLanes<T>) {
      const T* values = block.values + (q - chunk.lane);
      Vec<T> limits = limits_from(q);
      const int step = chunk.count <= 2 * kGlance ? chunk.count : kGlance;  // Few are all taken.
      for (int top = 0; top < chunk.count; top += step) {
        if (step == kGlance && top + kGlance <= chunk.count) {
          auto beyond = load(values + top * block.stride) > limits;
          for (int j = 1; j < kGlance; ++j)
            beyond &= load(values + (top + j) * block.stride) > limits;
          if (!any(~beyond)) continue;
        }
        const int end = std::min(top + step, chunk.count);
        int j = keeps_one ? take_least(q, values, chunk, top, end, block) : top;
        for (; j < end; ++j) take(q, values + j * block.stride, chunk.index(j), tie, block);
        limits = limits_from(q);
      }
    }
  }

  // Lanes run along the other rows: own row q has its values from q * stride on.
  template <class Block>
    requires Block::kAlong
  void add(const Chunk& chunk, const Block& block) {
    const Key tie = may_win_ties(chunk);
    for (int q = 0; q < rows_; ++q) {
      for (int j = 0; j < chunk.count; j += kLanes<T>) {
        const T* values = block.values + q * block.stride + j;
        const Keys keys = Entry::template keys_of<Keys>(load(values));
        for_each_lane(keys - tie < bar(q).keys[q % kLanes<T>], [&](int lane) {
          if (j + lane >= chunk.count) return;
          const int64_t index = chunk.index(j + lane);
          if (block.has(index) && block.allows(q, index, values[lane]))
            offer_one(q, {keys[lane], index});
        });
      }
    }
  }

  void merge(Smallest& other);

  // From now on, pools keep only the least of the entries whose indices have the same high half.
  void keep_distinct() { distinct_ = true; }

  // Calls visit(slot, entry) for each of a row's k, in order.
  JAXOPS_INLINE void for_each(int row, auto visit) {
    if (pools_.empty()) {
      const Slot* list = &slots_[row / kLanes<T> * length_];
      for (int s = 0; s < length_; ++s)
        visit(s, Entry{list[s].keys[row % kLanes<T>], list[s].indices[row % kLanes<T>]});
      return;
    }
    const std::span<const Entry> found = sorted_pool(row);
    for (int64_t s = 0; s < k_; ++s) visit(s, s < std::ssize(found) ? found[s] : Entry{});
  }
  // Those that are not missing, if the indices need more than 32 bits.
  std::span<const Entry> sorted_pool(int row) {
    settle(row, true);
    return {pools_[row].entries, size_t(pools_[row].size)};
  }

  // Stores each own row's k in order, `stride` apart, among `count` indices.
  void store(T* values, Buffer indices, int64_t stride, int64_t count);

 private:
  struct Pool {
    Entry* entries;
    int64_t size, full;
  };

  // The other rows that are ruled out by one branch.
  static constexpr int kGlance = 4;

  // As `limit`, for a vector of rows. A lane without a row has no use for any number.
  JAXOPS_INLINE Vec<T> limits_from(int lane) const {
    const Keys keys = bar(lane).keys;
    return keys == kNoRow ? -infinity<Vec<T>>() : bit_cast<Vec<T>>(Entry::mirrored(keys));
  }
  // For k = 1, in registers. It stops at a row that needs a closer look, and returns its place.
  JAXOPS_INLINE int take_least(int q, const T* values, const Chunk& chunk, int j, int end,
                               const auto& block) {
    Slot best = bar(q);
    for (; j < end && block.has(chunk.index(j)) && !block.may_refuse(chunk.index(j)); ++j) {
      const Keys keys = Entry::template keys_of<Keys>(load(values + j * block.stride));
      best = {min(keys, best.keys), keys < best.keys ? Keys{} + Key(chunk.index(j)) : best.indices};
    }
    return slots_[unsigned(q) / kLanes<T>] = best, j;
  }
  JAXOPS_INLINE void take(int q, const T* values, int64_t index, Key tie, const auto& block) {
    if (!block.has(index)) return;
    Keys keys = Entry::template keys_of<Keys>(load(values));
    const auto near = keys - tie < bar(q).keys;
    if (!any(near)) return;
    keys = near ? keys : Entry::kMissing;
    if (block.may_refuse(index)) {
      for_each_lane(near, [&](int lane) {
        if (!block.allows(q + lane, index, values[lane])) keys[lane] = Entry::kMissing;
      });
    }
    offer(q, keys, index);
  }

  // Ties go to the lower index. While indices only rise, a tie has lost without a closer look.
  bool may_win_ties(const Chunk& chunk);
  JAXOPS_INLINE void push(int row, Entry entry) {
    Pool& pool = pools_[row];
    pool.entries[pool.size] = entry;
    if (++pool.size == pool.full) settle(row, false);
  }
  // Cuts a pool back to k, and sets its bar.
  void settle(int row, bool sorts);
  void settle_words(Pool& pool, int64_t* words, bool sorts);
  void settle_entries(Pool& pool, Entry* room);

  int64_t k_, slack_;  // The second is how many a pool takes in before it is cut back again.
  int rows_, length_;  // Of a list. With pools, that is only the bar.
  bool distinct_ = false, narrow_;  // The second is whether a key and an index fit in one word.
  std::vector<Slot> slots_;
  std::vector<Pool> pools_;
  std::shared_ptr<Entry[]> entries_;  // The pools', and then room for one more and for its words.
  std::vector<int64_t> latest_;       // The greatest index that each vector of rows has met.
};

}  // namespace jaxops::cpu
