// From the elements of a row to words, from those to sorted words, and from those to results.
//
// For `sort`, a word is a key. The other kinds need to know where each element was, so a word is a
// key with its position in the low bits. Such words are distinct, so any sort of them is stable.
#pragma once

#include "cpu/rows/keys.h"

namespace jaxops::cpu {

Order order_of(const RowProblem& problem);

// Whether words of 32 bits are enough.
bool has_narrow_words(const RowProblem& problem);

template <class K>
class Sorter {
 public:
  explicit Sorter(const RowProblem& problem);

  // A key may be too long to leave room for a position. Words then hold its first bits, and those
  // that agree there are sorted again by the next. This drops the bits that all keys of some rows
  // share, which makes that rare.
  void fit(int64_t row, int64_t rows);

  JAXOPS_INLINE K word(K key, int64_t position) const { return top(key, shift_) | K(position); }
  K word_at(int64_t row, int64_t position) const;

  // The greatest word that must be sorted together with this one.
  K last_like(K word) const { return is_exact(shift_) ? word : word | positions_; }

  // The words of `count` elements from `begin` on, in each of some rows. Several must be whole.
  void pack(int64_t row, int64_t rows, int64_t begin, int64_t count, K* words) const;

  // As `quicksort`, for words of one row.
  void sort(int64_t row, K* from, K* to, int64_t count, int64_t wanted) const;

  // Writes `count` results from `rank` on, in each of some rows, and spoils the words.
  void emit(int64_t row, int64_t rows, int64_t rank, int64_t count, K* words) const;

  // Sorted keys have -0 before 0 and NaNs by their bits, whereas a stable sort leaves both as it
  // found them. `restore_ties` mends a row of the result, in case `may_have_ties` among its words.
  bool may_have_ties(const K* words, int64_t count) const;
  void restore_ties(int64_t row) const;

 private:
  using Bits = std::make_unsigned_t<K>;
  static constexpr int kBits = 8 * sizeof(K);
  static constexpr Bits kSign = Bits(1) << (kBits - 1);

  // A key without its first `shift` bits, and without those that a position takes.
  JAXOPS_INLINE K top(K key, int shift) const {
    return ((Bits(key) - base_) << shift ^ kSign) & ~positions_;
  }
  bool is_exact(int shift) const { return key_bits_ - shift + position_bits_ <= kBits; }
  void refine(Buffer row, K* words, K* spare, int64_t count, int shift) const;

  RowProblem problem_;
  Keys<K> keys_;
  int key_bits_, position_bits_;
  K positions_;  // Their mask.
  Bits base_ = kSign;
  int shift_ = 0;
};

}  // namespace jaxops::cpu
