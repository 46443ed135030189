#include "cuda/gradient_doubles.h"
#include "cuda/gradient_halves.h"

namespace jaxops::cuda {
namespace {

// The halves' share of the contract's 1e-5. The rest is for the error of the distances.
constexpr float kTolerance = 5e-6f;

template <bool kSquared>
void launch_blocks(const TensorGradient& common, const Expansion& e, const Device& device) {
  using Halves = HalvesGradient<kSquared>;
  const Gradient& gradient = common.gradient;
  const int64_t blocks = common.blocks.count * gradient.parts.value();

  // The products, the rounding of both factors and of the weights' sum, and one per plain chunk.
  const float error = chunk_error(device) + 0x1p-21f + Halves::kPlainChunks * 0x1p-25f;
  e.pack(device);
  launch(device, blocks,
         Halves{common, e.halves, e.scales, e.origins, e.origin_count > 1 ? e.pairs.d : 0, e.chunks,
                gradient.pairs.of_x ? e.x_rows : 0, e.features, error / kTolerance});
  if (!device.has_fast_float64()) return;

  // Each term may round the two sums by 2^-53 of their size. That must stay below 2^-20 of a
  // term's.
  const float closeness = gradient.part_chunks * TensorGradient::kChunkRows * 0x1p-33f;
  launch(device, blocks,
         DoublesGradient<kSquared>{common, {Euclidean<float>(), e.pairs.d}, closeness});
}

}  // namespace

template <class Metric>
const bool* launch_tensor_gradient([[maybe_unused]] const Metric& metric,
                                   const PairwiseProblem& problem, Gradient& gradient,
                                   const SweepBlocks& direct, const Device& device,
                                   Scratch scratch) {
  const auto own_moves = [&](const Axis& axis) {
    return axis.strides[kResult] == 0 && axis.strides[gradient.pairs.of_x ? kX : kY] != 0;
  };
  if (!is_large(problem, device) || direct.rows != TensorGradient::kOwnRows ||
      gradient.other_count < TensorGradient::kChunkRows ||
      std::ranges::any_of(problem.batches, own_moves)) {
    return nullptr;
  }
  const SweepBlocks blocks(gradient, TensorGradient::kOwnRows, TensorGradient::kFeatures);
  const int64_t wanted =
      device.multiprocessors * HalvesGradient<false>::kResident * Gradient::kWaves;
  Expansion expansion(problem);
  bool* unfinished = scratch.take<bool>(direct.count * std::max<int64_t>(wanted / blocks.count, 1));
  if (!unfinished || !expansion.take(scratch)) return nullptr;

  gradient.cut<float>(TensorGradient::kChunkRows, blocks.count, wanted, scratch);
  TensorGradient common{gradient, blocks, direct, unfinished, 1};
  if constexpr (kIsSquared<Metric>) common.factor = metric.factor;
  launch_blocks<kIsSquared<Metric>>(common, expansion, device);
  return unfinished;
}

template const bool* launch_tensor_gradient(const Euclidean<float>&, const PairwiseProblem&,
                                            Gradient&, const SweepBlocks&, const Device&, Scratch);
template const bool* launch_tensor_gradient(const SqEuclidean<float>&, const PairwiseProblem&,
                                            Gradient&, const SweepBlocks&, const Device&, Scratch);

}  // namespace jaxops::cuda
