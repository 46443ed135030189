// The gradient of distances for one side: result[own] = sum over other of g slope(own, other).
//
// Lanes run along the features and a pair's weights are broadcast from memory, so the cotangent is
// read as it lies, whichever side is being differentiated.
#include <algorithm>
#include <array>
#include <memory>

#include "cpu/memory.h"
#include "cpu/pack.h"
#include "cpu/plan.h"
#include "ops/metric_list.h"

namespace jaxops::cpu {
namespace {

using enum PairwiseProblem::Role;

// A register tile holds its own rows as well as their sums.
constexpr int kTileRows = kVectorRegisters == 32 ? 6 : 3, kTileVectors = 2;
// More own rows spread the cost of packing the other side; their weights must stay in cache.
constexpr int kBlockRows = 192, kFewestBlockRows = 24;

// The weights of own row r and other row j are at [w * plane + r * own + j * other].
template <class T>
struct Weights {
  static constexpr int kPlane = kBlockRows * kDepth + kLanes<T>;
  const T* first;
  int own, other;
};

// All of the gradient that depends on the metric.
template <class T>
class Terms {
 public:
  static constexpr int kPanelWidth = kTileVectors * kLanes<T>;
  virtual ~Terms() = default;

  virtual void weigh(const T* g, const T* distances, int count, T* weights) const = 0;
  // Sums over `depth` other rows for a panel of `rows` own rows, into a panel of the same shape.
  virtual void pull(const T* own, int rows, int vectors, const T* other, int depth,
                    Weights<T> weights, T* sums) const = 0;
  // The same for one vector of one row, from the pairs' cotangents and distances, `step` apart.
  virtual Vec<T> pull_carefully(Vec<T> own, const T* other, int depth, Buffer g, const T* distances,
                                int64_t step) const = 0;
};

template <class Metric, class T = typename Metric::Scalar>
class TermsOf final : public Terms<T> {
  using V = Vec<T>;
  using Terms<T>::kPanelWidth;
  static constexpr int kRows = Metric::kCost > kCostlyStep ? 1 : kTileRows;

 public:
  explicit TermsOf(const Metric& metric) : metric_(metric) {}

  void weigh(const T* g, const T* distances, int count, T* weights) const override {
    for (int p = 0; p < count; p += kLanes<T>) {
      const auto values = metric_.weigh(load(g + p, count - p), load(distances + p, count - p));
      for (int w = 0; w < Metric::kWeights; ++w) {
        store(weights + w * Weights<T>::kPlane + p, values[w]);
      }
    }
  }

  void pull(const T* own, int rows, int vectors, const T* other, int depth, Weights<T> weights,
            T* sums) const override {
    for (int r = 0, height; r < rows; r += height) {
      height = r + kRows <= rows ? kRows : 1;
      const auto run = height == 1 ? (vectors == 1 ? tile<1, 1> : tile<1, kTileVectors>)
                                   : (vectors == 1 ? tile<kRows, 1> : tile<kRows, kTileVectors>);
      run(metric_, own + r * kPanelWidth, other, depth, weights, sums + r * kPanelWidth);
      weights.first += height * weights.own;
    }
  }

  V pull_carefully(V own, const T* other, int depth, Buffer g, const T* distances,
                   int64_t step) const override {
    V sum{};
    for (int j = 0; j < depth; ++j) {
      const T cotangent = read_one<T>(g + j * step);
      if (cotangent == 0) continue;
      sum += careful_term(metric_, splat<V>(cotangent), own, load(other + j * kPanelWidth),
                          splat<V>(distances[j * step]));
    }
    return sum;
  }

 private:
  template <int kHeight, int kVectors>
  static void tile(const Metric metric, const T* own, const T* other, int depth, Weights<T> weights,
                   T* out) {
    Pack<Pack<V, kVectors>, kHeight> sums{};
    auto sources = broadcast_sources<kVectors>(weights.first);
    for (int j = 0; j < depth; ++j, other += kPanelWidth) {
      JAXOPS_UNROLL
      for (int r = 0; r < kHeight; ++r) {
        JAXOPS_UNROLL
        for (int v = 0; v < kVectors; ++v) {
          Pack<V, Metric::kWeights> pair;
          JAXOPS_UNROLL
          for (int w = 0; w < Metric::kWeights; ++w) {
            pair[w] = splat<V>(sources[v][w * Weights<T>::kPlane + int64_t{r} * weights.own]);
          }
          sums[r][v] = metric.pull(sums[r][v], pair, load(own + r * kPanelWidth + v * kLanes<T>),
                                   load(other + v * kLanes<T>));
        }
      }
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) sources[v] += weights.other;
    }
    JAXOPS_UNROLL
    for (int r = 0; r < kHeight; ++r) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) store(out + r * kPanelWidth + v * kLanes<T>, sums[r][v]);
    }
  }

  const Metric metric_;
};

// A task sums one block of the result over a part of the chunks. A chunk is kDepth rows of the
// other side, in one of the batches that the result sums over.
template <class T>
class Gradient {
  static constexpr int kPanelWidth = Terms<T>::kPanelWidth;
  static constexpr int kFeatures = kMostFeatures * sizeof(float) / sizeof(T);

 public:
  static Job plan(const PairwiseProblem& problem, std::unique_ptr<Terms<T>> terms, int cost) {
    const auto self = std::make_shared<Gradient>(problem, std::move(terms));
    const double instructions = double(volume(problem.batches)) * (problem.n + 8) *
                                (problem.m + 8) * ceil_div(problem.d, kLanes<T>) * cost;
    Job job{{self->blocks_ * self->parts_, instructions, [=](int64_t task) { self->sum(task); }}};
    if (self->parts_ > 1) {
      job.push_back({ceil_div(problem.result_size, kJoined), double(self->partials_.size()),
                     [=](int64_t task) { self->join_parts(task * kJoined); }});
    }
    return job;
  }

  Gradient(const PairwiseProblem& problem, std::unique_ptr<Terms<T>> terms)
      : problem_(problem),
        terms_(std::move(terms)),
        of_x_(problem.kind == PairwiseProblem::kVjpX),
        own_count_(of_x_ ? problem.n : problem.m),
        other_count_(of_x_ ? problem.m : problem.n),
        batches_(partition(problem.batches, kResult)) {
    feature_blocks_ = ceil_div(problem.d, kFeatures);
    const int64_t across = volume(batches_.kept) * feature_blocks_;
    chunks_ = volume(batches_.summed) * ceil_div(other_count_, kDepth);
    const int64_t most_parts = std::max<int64_t>(chunks_ / 4, 1);
    const int64_t most_rows = std::clamp<int64_t>(
        own_count_ * across * most_parts / (kEnoughTasks / 4), kFewestBlockRows, kBlockRows);
    rows_ = round_up(ceil_div(own_count_, ceil_div(own_count_, most_rows)), kTileRows);
    row_blocks_ = ceil_div(own_count_, rows_);
    blocks_ = across * row_blocks_;
    parts_ = std::min(most_parts, ceil_div(kEnoughTasks / 2, blocks_));
    if (parts_ > 1) partials_.resize(parts_ * problem.result_size);
  }

 private:
  static constexpr int kJoined = 1024;  // Elements per task, when parts are added up.
  using Offsets = std::array<int64_t, PairwiseProblem::kRoles>;
  struct Block {
    Offsets offsets;
    int64_t row, feature;
    int rows, features;
  };
  struct Space {
    alignas(64) T own[kBlockRows * kFeatures], other[kDepth * kFeatures];
    alignas(64) T totals[kBlockRows * kFeatures], rests[kBlockRows * kFeatures];
    alignas(64) T sums[kTileRows * kPanelWidth], staging[kBlockRows * kDepth];
    alignas(64) T weights[3 * Weights<T>::kPlane];
  };

  void sum(int64_t task) {
    const int64_t index = task % blocks_, part = task / blocks_;
    Block block{{},
                index / feature_blocks_ % row_blocks_ * rows_,
                index % feature_blocks_ * kFeatures,
                0,
                0};
    block.rows = std::min(rows_, own_count_ - block.row);
    block.features = std::min<int64_t>(kFeatures, problem_.d - block.feature);
    advance(batches_.kept, index / feature_blocks_ / row_blocks_, block.offsets);

    Space& space = workspace<Space>();
    const int size = block.rows * round_up(block.features, kPanelWidth);
    std::fill_n(space.totals, size, 0), std::fill_n(space.rests, size, 0);
    const int64_t begin = chunks_ * part / parts_, end = chunks_ * (part + 1) / parts_;
    // The result does not move along a summed batch, so neither does its own side, unless the
    // caller sums more than broadcasting calls for.
    const int own = of_x_ ? kX : kY;
    for (int64_t chunk = begin, packed = -1; chunk < end; ++chunk) {
      const int64_t per_batch = ceil_div(other_count_, kDepth);
      Block here = block;
      advance(batches_.summed, chunk / per_batch, here.offsets);
      if (std::exchange(packed, here.offsets[own]) != here.offsets[own]) {
        pack(window(here, own, block.row, block.rows), kPanelWidth, space.own);
      }
      add_chunk(here, chunk % per_batch * kDepth, space);
    }

    const Buffer to = parts_ == 1 ? problem_.arrays[kResult]
                                  : Buffer{&partials_[part * problem_.result_size], kDTypeOf<T>};
    for (int r = 0; r < block.rows; ++r) {
      const int64_t offset = block.offsets[kResult] + (block.row + r) * problem_.d + block.feature;
      write_with(to + offset, block.features, space.staging, [&](T* out) {
        for (int c = 0; c < block.features; c += kLanes<T>) {
          const int at = (c / kPanelWidth * block.rows + r) * kPanelWidth + c % kPanelWidth;
          store(out + c, load(space.totals + at), block.features - c);
        }
      });
    }
  }

  Window window(const Block& block, int role, int64_t row, int rows) const {
    return {problem_.arrays[role] + (block.offsets[role] + row * problem_.d + block.feature),
            problem_.d, rows, block.features};
  }

  // The pairs of a block and a chunk, as they lie in the cotangent or in the distances.
  Window pairs(const Block& block, int role, int64_t first) const {
    const int64_t m = problem_.m;
    const int depth = std::min<int64_t>(kDepth, other_count_ - first);
    const Buffer batch = problem_.arrays[role] + block.offsets[role];
    return of_x_ ? Window{batch + (block.row * m + first), m, block.rows, depth}
                 : Window{batch + (first * m + block.row), m, depth, block.rows};
  }

  void add_chunk(const Block& block, int64_t first, Space& space) const {
    const int depth = std::min<int64_t>(kDepth, other_count_ - first);
    pack(window(block, of_x_ ? kY : kX, first, depth), kPanelWidth, space.other);

    const Window g = pairs(block, kSeed, first);
    const T* distances = static_cast<const T*>(pairs(block, kResidual, first).first.data);
    for_each_run(g.rows, g.columns, g.stride, [&](int64_t from, int to, int length) {
      terms_->weigh(view(g.first + from, length, space.staging), distances + from, length,
                    space.weights + to);
    });
    const int own_step = of_x_ ? g.columns : 1, other_step = of_x_ ? 1 : g.columns;

    // Each tile asks for a share of the next chunk's pairs, which then arrive during the work.
    Window next[] = {pairs(block, kSeed, first + depth), pairs(block, kResidual, first + depth)};
    const int tiles = ceil_div(block.features, kPanelWidth) * ceil_div(block.rows, kTileRows);
    const int share = ceil_div(g.rows, tiles);

    for (int c = 0; c < block.features; c += kPanelWidth) {
      const int vectors = std::min<int>(kTileVectors, ceil_div(block.features - c, kLanes<T>));
      const T* other = space.other + c * depth;
      for (int top = 0; top < block.rows; top += kTileRows) {
        for (Window& pending : next) prefetch(pending.take_rows(share));
        const int rows = std::min(kTileRows, block.rows - top);
        const int corner = c * block.rows + top * kPanelWidth;
        terms_->pull(space.own + corner, rows, vectors, other, depth,
                     {space.weights + top * own_step, own_step, other_step}, space.sums);

        for (int r = 0; r < rows; ++r) {
          for (int lane = 0; lane < vectors * kLanes<T>; lane += kLanes<T>) {
            const int at = corner + r * kPanelWidth + lane;
            Vec<T> sum = load(space.sums + (at - corner)), total = load(space.totals + at);
            if (any(~is_finite(sum))) [[unlikely]] {
              const int64_t pair = (top + r) * (of_x_ ? g.stride : 1);
              sum = terms_->pull_carefully(load(space.own + at), other + lane, depth,
                                           g.first + pair, distances + pair, of_x_ ? 1 : g.stride);
            }
            carry(total, sum += load(space.rests + at));
            store(space.totals + at, total), store(space.rests + at, sum);
          }
        }
      }
    }
  }

  void join_parts(int64_t first) const {
    const int count = std::min<int64_t>(kJoined, problem_.result_size - first);
    T staging[kJoined];
    write_with(problem_.arrays[kResult] + first, count, staging, [&](T* out) {
      for (int i = 0; i < count; i += kLanes<T>) {
        Vec<T> total{}, rest{};
        for (int64_t part = 0; part < parts_; ++part) {
          carry(total,
                rest += load(&partials_[part * problem_.result_size + first + i], count - i));
        }
        store(out + i, total, count - i);
      }
    });
  }

  const PairwiseProblem problem_;
  const std::unique_ptr<Terms<T>> terms_;
  const bool of_x_;
  const int64_t own_count_, other_count_;
  const Partition batches_;
  int64_t rows_, row_blocks_, feature_blocks_, blocks_, chunks_, parts_;
  std::vector<T> partials_;  // [part][result], if there are several parts.
};

}  // namespace

Job plan_vjp(const PairwiseProblem& problem) {
  Job job;
  visit_metric(problem, [&]<class Metric>(const Metric& metric) {
    if constexpr (Differentiable<Metric>) {
      static_assert(Metric::kWeights <= 3);
      job = Gradient<typename Metric::Scalar>::plan(
          problem, std::make_unique<TermsOf<Metric>>(metric), Metric::kCost);
    }
  });
  return job;
}

}  // namespace jaxops::cpu
