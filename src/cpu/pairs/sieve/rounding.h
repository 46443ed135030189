// Rows as bytes. A row, less a centre, is a scale times its bytes, plus a remainder of known
// length.
//
// A row of d features takes w = ceil(d / 4) words, and word i has the features i, i + w, i + 2 w
// and i + 3 w, from its low byte up. An index keeps this form, which suits every instruction set.
#pragma once

#include <vector>

#include "cpu/job.h"
#include "cpu/pairs/pack.h"

namespace jaxops::cpu {

using Floats = Vec<float>;

// The words whose products may be added in 16 bits. A half run is the low two bytes of each of
// them, or the high two.
inline constexpr int kRunWords = 16;

// Beyond this, a sum of products could overflow 32 bits.
inline constexpr int64_t kLongestRoundedRow = 1 << 16;

// A rounded row, but for its bytes. If nothing is known of the row, `moved` is infinite.
struct Summary {
  float scale;
  float norm;   // Of the scale times the bytes.
  float moved;  // At least the remainder's length.
};

// What float32's own roundings can amount to over d features, relatively.
struct Slack {
  float square;    // In a squared norm, and in a few operations on it.
  float distance;  // In a distance as the kernels compute it, with room to spare.

  explicit Slack(int64_t d) : square(0x1p-20f + d * 0x1p-26f), distance(0x1p-15f + d * 0x1p-26f) {}
};

struct ByteRange {
  float most, longest_half_run;
  uint32_t flip;  // Of a word whose bytes are 128 more than their values.
};
// The products of a point's and a query's half runs are below 2^15, by Cauchy and Schwarz. So is
// the sum of two products of a query's bytes with unsigned ones.
inline constexpr ByteRange kPointBytes{127, 256, 0}, kNarrowQueryBytes{64, 127, 0x80808080};
// For an instruction that adds in 32 bits.
inline constexpr ByteRange kFullQueryBytes{127, INFINITY, 0x80808080};

class Rounder {
 public:
  // With `to_unit`, rows are first brought to norm 1.
  Rounder(int64_t d, const float* centre, bool to_unit, ByteRange range);

  // It fetches `ahead` more rows, which follow these, into the cache.
  void round(Matrix rows, int count, int64_t ahead, int32_t* words, Summary* summaries);
  // Whether a point's words and summary are true of this row, whoever made them.
  bool describes(Buffer row, const int32_t* words, Summary summary);

 private:
  void round_lanes(Matrix rows, int count, int64_t ahead, int32_t* words, Summary* summaries);
  Strided<float> in_float32(Matrix rows, int count);
  Floats unit_factors(Strided<float> rows, int count) const;
  template <class Visit>
  void for_each_word(const float* row, float factor, Visit visit) const;

  const int64_t d_, words_;
  const float* const centre_;
  const bool to_unit_;
  const ByteRange range_;
  const Slack slack_;
  std::vector<float> staging_;
};

// Any centre is right. One amid the points makes their norms small, and so their remainders.
void find_centre(Matrix points, const uint8_t* present, int64_t m, int64_t d, bool to_unit,
                 float* centre);

// The points of one batch, and where they are kept rounded.
struct RoundedSet {
  Matrix rows;
  float* centre;
  int32_t* words;
  Summary* summaries;

  static RoundedSet of(const Batch& batch, const Operand& rows, const RoundedRows& rounded) {
    return {batch[rows], static_cast<float*>(batch[rounded.centre].first.data),
            static_cast<int32_t*>(batch[rounded.words].first.data),
            static_cast<Summary*>(batch[rounded.summaries].first.data)};
  }
};

// Rounds the m points of each set.
Stage rounding_stage(int64_t sets, int64_t m, int64_t d, bool to_unit,
                     std::function<RoundedSet(int64_t)> set_at);

}  // namespace jaxops::cpu
