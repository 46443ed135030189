// The exact inner products of rounded queries with rounded points.
#pragma once

#include <atomic>

#include "cpu/pairs/block.h"
#include "cpu/pairs/sieve/rounding.h"

namespace jaxops::cpu {

// Whether the processor multiplies the parts of a word and adds them to a sum with one instruction
// (VNNI). Tests clear it, to reach the other tiles.
extern "C" __attribute__((visibility("default"))) std::atomic<bool> jaxops15_fuses_bytes;

// How integers are multiplied.
struct Arithmetic {
  bool fused;
  bool of_shorts;  // Or else of bytes.

  Grain points() const { return of_shorts ? kShorts : kPointBytes; }
  Grain queries() const {
    return of_shorts ? kShorts : fused ? kFullQueryBytes : kNarrowQueryBytes;
  }
  // For a vector of words.
  double instructions() const;
};

// Queries, in the lanes.
class RoundedQueries {
 public:
  RoundedQueries(const int32_t* rows, int count, int64_t words, Arithmetic arithmetic);

  // How many lanes go together, from this one on: a panel's, or a vector's.
  int width_at(int lane) const {
    return lane + kPanelWidth<float> <= width_ ? kPanelWidth<float> : kLanes<float>;
  }
  // For those lanes. Point j has its products from j * width_at(lane) on.
  void multiply(int lane, const int32_t* points, int count, int32_t* products) const;

 private:
  int64_t words_, runs_;
  int width_;
  Arithmetic arithmetic_;
  Aligned<int32_t> panels_;
  // [panel][run][lane]. A sum that starts from these is rid of the 128 in every byte of a point.
  Aligned<int32_t> starts_;
};

}  // namespace jaxops::cpu
