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

// The integers that a row's features become.
struct Grain {
  int per_word;            // Four bytes, or two of 16 bits.
  float most;              // Of one's magnitude.
  float longest_half_run;  // Infinite if any will do.
  bool is_signed;          // If not, half of its range is added to each.

  int64_t words(int64_t d) const { return ceil_div(d, per_word); }
};
// The products of a point's and a query's half runs are below 2^15, by Cauchy and Schwarz. So is
// the sum of two products of a query's bytes with unsigned ones.
inline constexpr Grain kPointBytes{4, 127, 256, false}, kNarrowQueryBytes{4, 64, 127, true};
// For an instruction that adds in 32 bits.
inline constexpr Grain kFullQueryBytes{4, 127, INFINITY, true};
// For either side, where bytes are too coarse. Here it is the row's norm that is at most `most`
// before rounding, so that any sum of products fits in 32 bits.
inline constexpr Grain kShorts{2, 32000, INFINITY, true};

class Rounder {
 public:
  // With `to_unit`, rows are first brought to norm 1.
  Rounder(int64_t d, const float* centre, bool to_unit, Grain grain);

  // It fetches `ahead` more rows, which follow these, into the cache.
  void round(Matrix rows, int count, int64_t ahead, int32_t* words, Summary* summaries);
  // For a point's bytes: whether they and their summary are true of this row, whoever made them.
  bool describes(Buffer row, const int32_t* words, Summary summary);

 private:
  template <int kParts>
  void round_lanes(Matrix rows, int count, int64_t ahead, int32_t* words, Summary* summaries);
  Strided<float> in_float32(Matrix rows, int count);
  Floats unit_factors(Strided<float> rows, int count) const;
  template <int kParts, class Visit>
  void for_each_word(const float* row, float factor, Visit visit) const;

  const int64_t d_, words_;
  const float* const centre_;
  const bool to_unit_;
  const Grain grain_;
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
