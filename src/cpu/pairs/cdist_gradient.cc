// The gradient of distances for one side: result[own] = sum over other of g slope(own, other).
//
// Lanes run along the features and a pair's weights are broadcast from memory, so the cotangent is
// read as it lies, whichever side is being differentiated.
#include <algorithm>
#include <array>
#include <memory>
#include <optional>

#include "cpu/memory.h"
#include "cpu/pairs/deflation/plans.h"
#include "cpu/pairs/formulas/terms.h"
#include "cpu/pairs/partials.h"
#include "cpu/plan.h"

namespace jaxops::cpu {
namespace {

// A task sums one block of the result over a part of the chunks. A chunk is kDepth rows of the
// other side, in one of the batches that the result sums over.
template <class T>
class Gradient {
  static constexpr int kPullWidth = Terms<T>::kPullWidth;
  static constexpr int kFeatures = kMostFeatures * sizeof(float) / sizeof(T);

 public:
  static Job plan(const GradientProblem& problem, std::shared_ptr<const Terms<T>> terms) {
    const auto self = std::make_shared<Gradient>(problem, terms);
    const double instructions = double(volume(problem.batches)) * (problem.n + 8) *
                                (problem.m + 8) * ceil_div(problem.d, kLanes<T>) * terms->cost;
    Job job{{self->blocks_ * self->parts_, instructions, [=](int64_t task) { self->sum(task); }}};
    self->partials_->join_in(job);
    return job;
  }

  Gradient(const GradientProblem& problem, std::shared_ptr<const Terms<T>> terms)
      : problem_(problem),
        terms_(std::move(terms)),
        of_x_(problem.of_x),
        own_count_(of_x_ ? problem.n : problem.m),
        other_count_(of_x_ ? problem.m : problem.n),
        batches_(partition(problem.batches, problem.result.slot)) {
    feature_blocks_ = ceil_div(problem.d, kFeatures);
    const int64_t across = volume(batches_.kept) * feature_blocks_;
    chunks_ = volume(batches_.summed) * ceil_div(other_count_, kDepth);
    const int64_t most_parts = std::max<int64_t>(chunks_ / 4, 1);
    const int64_t most_rows = std::clamp<int64_t>(
        own_count_ * across * most_parts / (kEnoughTasks / 4), kFewestBlockRows, kBlockRows);
    rows_ = round_up(ceil_div(own_count_, ceil_div(own_count_, most_rows)), kPullRows);
    row_blocks_ = ceil_div(own_count_, rows_);
    blocks_ = across * row_blocks_;
    parts_ = std::min(most_parts, ceil_div(kEnoughTasks / 2, blocks_));
    partials_.emplace(problem, parts_);
  }

 private:
  struct Patch {
    Batch batch;
    int64_t row, feature;
    int rows, features;
  };
  struct Workspace {
    alignas(64) T own[kBlockRows * kFeatures], other[kDepth * kFeatures];
    alignas(64) T totals[kBlockRows * kFeatures], rests[kBlockRows * kFeatures];
    alignas(64) T sums[kPullRows * kPullWidth], staging[kBlockRows * kDepth];
    alignas(64) T weights[3 * Weights<T>::kPlane];
  };

  void sum(int64_t task) {
    const int64_t index = task % blocks_, part = task / blocks_;
    Patch block{Batch{}.moved(batches_.kept, index / feature_blocks_ / row_blocks_),
                index / feature_blocks_ % row_blocks_ * rows_, index % feature_blocks_ * kFeatures,
                0, 0};
    block.rows = std::min(rows_, own_count_ - block.row);
    block.features = std::min<int64_t>(kFeatures, problem_.d - block.feature);

    Workspace& space = workspace<Workspace>();
    const int size = block.rows * round_up(block.features, kPullWidth);
    std::fill_n(space.totals, size, 0), std::fill_n(space.rests, size, 0);
    const int64_t begin = chunks_ * part / parts_, end = chunks_ * (part + 1) / parts_;
    // The result does not move along a summed batch, so neither does its own side, unless the
    // caller sums more than broadcasting calls for.
    const Operand& own = of_x_ ? problem_.x : problem_.y;
    for (int64_t chunk = begin, packed = -1; chunk < end; ++chunk) {
      const int64_t per_batch = ceil_div(other_count_, kDepth);
      Patch here = block;
      here.batch = block.batch.moved(batches_.summed, chunk / per_batch);
      if (std::exchange(packed, here.batch.offsets[own.slot]) != here.batch.offsets[own.slot]) {
        pack(window(here, own, block.row, block.rows), kPullWidth, space.own);
      }
      add_chunk(here, chunk % per_batch * kDepth, space);
    }

    const Buffer to = (*partials_)[part] + block.batch.offsets[problem_.result.slot];
    for (int r = 0; r < block.rows; ++r) {
      const int64_t offset = (block.row + r) * problem_.d + block.feature;
      write_with(to + offset, block.features, space.staging, [&](T* out) {
        for (int c = 0; c < block.features; c += kLanes<T>) {
          const int at = (c / kPullWidth * block.rows + r) * kPullWidth + c % kPullWidth;
          store(out + c, load(space.totals + at), block.features - c);
        }
      });
    }
  }

  Window window(const Patch& block, const Operand& side, int64_t row, int rows) const {
    return block.batch[side].window(row, rows, block.feature, block.features);
  }

  // The pairs of a block and a chunk, as they lie in the cotangent or in the distances.
  Window pairs(const Patch& block, const Operand& operand, int64_t first) const {
    const int depth = std::min<int64_t>(kDepth, other_count_ - first);
    const Matrix all = block.batch[operand];
    return of_x_ ? all.window(block.row, block.rows, first, depth)
                 : all.window(first, depth, block.row, block.rows);
  }

  // Whether each row of a block has a cotangent for any row of a chunk.
  using Heard = std::array<bool, kBlockRows>;

  // Padding is a row without any cotangent. It may hold NaN, which would send every sum down the
  // careful path, so this makes zeros of the other side's.
  __attribute__((noinline)) Heard silence_padding(const Patch& block, const Window& g,
                                                  Workspace& space) const {
    static_assert(kDepth <= kBlockRows && kBlockRows % kLanes<T> == 0);
    Heard of_rows{}, of_columns{};
    Vec<T> largest[kBlockRows / kLanes<T>] = {};
    for (int r = 0; r < g.rows; ++r) {
      const T* row = view(g.row(r), g.columns, space.staging);
      Vec<T> in_row{};
      for (int c = 0; c < g.columns; c += kLanes<T>) {
        const Vec<T> sizes = abs(load(row + c, g.columns - c));
        in_row = max_magnitude(in_row, sizes);
        largest[c / kLanes<T>] = max_magnitude(largest[c / kLanes<T>], sizes);
      }
      of_rows[r] = any(in_row != 0);
    }
    for (int c = 0; c < g.columns; ++c) of_columns[c] = largest[c / kLanes<T>][c % kLanes<T>] != 0;

    const int depth = of_x_ ? g.columns : g.rows;
    for (int j = 0; j < depth; ++j) {
      if ((of_x_ ? of_columns : of_rows)[j]) continue;
      for (int c = 0; c < block.features; c += kPullWidth)
        std::fill_n(space.other + c * depth + j * kPullWidth, kPullWidth, 0);
    }
    return of_x_ ? of_rows : of_columns;
  }

  void add_chunk(const Patch& block, int64_t first, Workspace& space) const {
    const int depth = std::min<int64_t>(kDepth, other_count_ - first);
    pack(window(block, of_x_ ? problem_.y : problem_.x, first, depth), kPullWidth, space.other);

    const Window g = pairs(block, problem_.seed, first);
    const T* distances = static_cast<const T*>(pairs(block, problem_.distances, first).first.data);
    for_each_run(g.rows, g.columns, g.stride, [&](int64_t from, int to, int length) {
      terms_->weigh(view(g.first + from, length, space.staging), distances + from, length,
                    space.weights + to);
    });
    const int own_step = of_x_ ? g.columns : 1, other_step = of_x_ ? 1 : g.columns;

    // Each tile asks for a share of the next chunk's pairs, which then arrive during the work.
    Window next[] = {pairs(block, problem_.seed, first + depth),
                     pairs(block, problem_.distances, first + depth)};
    const int tiles = ceil_div(block.features, kPullWidth) * ceil_div(block.rows, kPullRows);
    const int share = ceil_div(g.rows, tiles);

    std::optional<Heard> heard;
    for (int c = 0; c < block.features; c += kPullWidth) {
      const int vectors = std::min<int>(kPullVectors, ceil_div(block.features - c, kLanes<T>));
      const T* other = space.other + c * depth;
      for (int top = 0; top < block.rows; top += kPullRows) {
        for (Window& pending : next) prefetch(pending.take_rows(share));
        const int rows = std::min(kPullRows, block.rows - top);
        const int corner = c * block.rows + top * kPullWidth;
        const auto pull = [&] {
          terms_->pull(space.own + corner, rows, vectors, other, depth,
                       {space.weights + top * own_step, own_step, other_step}, space.sums);
        };
        pull();

        for (int r = 0; r < rows; ++r) {
          for (int lane = 0; lane < vectors * kLanes<T>; lane += kLanes<T>) {
            const int at = corner + r * kPullWidth + lane;
            Vec<T> sum = load(space.sums + (at - corner)), total = load(space.totals + at);
            if (any(~is_finite(sum))) [[unlikely]] {
              if (!heard) heard = silence_padding(block, g, space), pull();
              sum = (*heard)[top + r] ? load(space.sums + (at - corner)) : Vec<T>{};
              const int64_t pair = (top + r) * (of_x_ ? g.stride : 1);
              if (any(~is_finite(sum))) {
                sum =
                    terms_->pull_carefully(load(space.own + at), other + lane, depth,
                                           g.first + pair, distances + pair, of_x_ ? 1 : g.stride);
              }
            }
            carry(total, sum += load(space.rests + at));
            store(space.totals + at, total), store(space.rests + at, sum);
          }
        }
      }
    }
  }

  const GradientProblem problem_;
  const std::shared_ptr<const Terms<T>> terms_;
  const bool of_x_;
  const int64_t own_count_, other_count_;
  const Partition batches_;
  int64_t rows_, row_blocks_, feature_blocks_, blocks_, chunks_, parts_;
  std::optional<Partials<T>> partials_;
};

// With at most this many pairs in a batch, packing costs more than taking them one by one.
constexpr int kFewPairs = 64;

// The gradient of one batch of few pairs.
template <class T>
void pull_few(const GradientProblem& problem, const Terms<T>& terms, const Batch& kept,
              const Axes& summed) {
  const bool of_x = problem.of_x;
  const int64_t d = problem.d, own = of_x ? problem.n : problem.m,
                others = of_x ? problem.m : problem.n;
  T totals[kMostFeatures], rests[kMostFeatures], staging[2][kMostFeatures];
  for (int64_t r = 0; r < own; ++r) {
    for (int64_t k = 0; k < d; k += kMostFeatures) {
      const int count = std::min<int64_t>(kMostFeatures, d - k);
      for (int c = 0; c < count; c += kLanes<T>)
        store(totals + c, Vec<T>{}), store(rests + c, Vec<T>{});
      for_each_batch(kept, summed, 0, volume(summed), [&](int64_t, const Batch& batch) {
        const T* a = view(batch[of_x ? problem.x : problem.y].row(r) + k, count, staging[0]);
        for (int64_t j = 0; j < others; ++j) {
          const int64_t pair = of_x ? r * problem.m + j : j * problem.m + r;
          terms.pull_pair(read_one<T>(batch[problem.seed].first + pair),
                          read_one<T>(batch[problem.distances].first + pair), a,
                          view(batch[of_x ? problem.y : problem.x].row(j) + k, count, staging[1]),
                          count, totals, rests);
        }
      });
      write(totals, count, kept[problem.result].row(r) + k);
    }
  }
}

template <class T>
Job plan_gradient(const GradientProblem& problem) {
  const auto terms = Terms<T>::of(problem.metric);
  const Partition batches = partition(problem.batches, problem.result.slot);
  const int64_t kept = volume(batches.kept), pairs = problem.n * problem.m;
  if (pairs > kFewPairs || kept < kEnoughTasks) return Gradient<T>::plan(problem, terms);
  const double instructions = double(volume(problem.batches)) * pairs *
                              (60 + ceil_div(problem.d, kLanes<T>) * (terms->cost + 20));
  return {{kEnoughTasks, instructions, [=](int64_t task) {
             const int64_t first = kept * task / kEnoughTasks,
                           count = kept * (task + 1) / kEnoughTasks - first;
             for_each_batch(Batch{}, batches.kept, first, count, [&](int64_t, const Batch& batch) {
               pull_few(problem, *terms, batch, batches.summed);
             });
           }}};
}

}  // namespace

Job plan(const GradientProblem& problem) {
  if (Job job = plan_by_products(problem); !job.empty()) return job;
  return visit_compute_type(problem.compute, [&]<class T>(T) { return plan_gradient<T>(problem); });
}

}  // namespace jaxops::cpu
