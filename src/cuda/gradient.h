// The gradient for one side, result[own] = sum over other of g slope(own, other), as its kernels
// see it.
#pragma once

#include "cuda/pairs.h"

namespace jaxops::cuda {

// The other side's rows come in chunks, through all the batches that the result sums over. If too
// few blocks would run, the chunks are cut into parts whose results a second stage adds up.
struct Gradient {
  // A chunk's place in each array. The cotangent and the distances start at own row 0.
  struct Chunk {
    int64_t own, other, seed, residual;
    int rows;
  };

  // More waves of blocks even out the last one, and leave more partial results to add.
  static constexpr int kWaves = 4;

  Pairs pairs;
  Buffer own, other, result;  // The result is [part][result] if there are several parts.
  int64_t own_count, other_count;
  int64_t own_step, other_step;  // Through the cotangent and the distances.
  int64_t kept, summed;          // Batches.
  int depth = 1;                 // Rows per chunk.
  int64_t chunks = 0, part_chunks = 0;
  Divisor batch_chunks, parts;

  explicit Gradient(const PairwiseProblem& problem)
      : pairs(problem),
        own(problem.arrays[pairs.of_x ? kX : kY]),
        other(problem.arrays[pairs.of_x ? kY : kX]),
        result(problem.arrays[kResult]),
        own_count(pairs.of_x ? problem.n : problem.m),
        other_count(pairs.of_x ? problem.m : problem.n),
        own_step(pairs.of_x ? problem.m : 1),
        other_step(pairs.of_x ? 1 : problem.m),
        kept(volume(partition(problem.batches, kResult).kept)),
        summed(volume(partition(problem.batches, kResult).summed)) {}

  // Sets the chunks' depth, and makes parts of `blocks` until about `wanted` would run.
  template <class T>
  void cut(int rows, int64_t blocks, int64_t wanted, Scratch& scratch) {
    // Fewer chunks per part fill more of the GPU, and leave more partial results to add.
    constexpr int kLeastPartChunks = 4;
    depth = rows;
    batch_chunks = std::max<int64_t>(ceil_div(other_count, depth), 1);
    chunks = summed * ceil_div(other_count, depth);
    parts = part_count(blocks, wanted, chunks / kLeastPartChunks,
                       scratch.room_for<T>() / pairs.result_size);
    part_chunks = ceil_div(chunks, parts.value());
    if (parts.value() == 1) return;
    result = {scratch.take<T>(parts.value() * pairs.result_size), kDTypeOf<T>};
  }

  void join(const Device& device) const {
    if (parts.value() == 1) return;
    sum_parts(result, parts.value(), pairs.arrays[kResult], pairs.result_size, device);
  }

  JAXOPS_DEVICE int64_t begin(int64_t part) const { return min_of(part * part_chunks, chunks); }

  JAXOPS_DEVICE Chunk chunk(int64_t batch, int64_t index) const {
    const int64_t first = batch_chunks.pop(index) * depth;
    const Pairs::Offsets at = pairs.batches.locate(batch * summed + index);
    return {pairs.of_x ? at[kX] : at[kY], (pairs.of_x ? at[kY] : at[kX]) + first * pairs.d,
            at[kSeed] + first * other_step, at[kResidual] + first * other_step,
            int(min_of(depth, other_count - first))};
  }

  JAXOPS_DEVICE int64_t result_index(int64_t part, int64_t batch, int64_t row, int64_t k) const {
    return part * pairs.result_size + (batch * own_count + row) * pairs.d + k;
  }
};

// Blocks of the result, with the features varying fastest: those read the same cotangents, and so
// find them in cache.
struct GradientBlocks {
  struct Block {
    int64_t part, batch, row, feature;
  };

  int rows, features;
  Divisor across, down;
  int64_t count;  // In each part.

  GradientBlocks(const Gradient& gradient, int rows, int features)
      : rows(rows),
        features(features),
        across(ceil_div(gradient.pairs.d, features)),
        down(ceil_div(gradient.own_count, rows)),
        count(gradient.kept * across.value() * down.value()) {}

  JAXOPS_DEVICE Block locate(const Gradient& gradient, int64_t index) const {
    const int64_t feature = across.pop(index) * features, row = down.pop(index) * rows;
    const int64_t part = gradient.parts.pop(index);
    return {part, index, row, feature};
  }
};

}  // namespace jaxops::cuda
