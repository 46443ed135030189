// The gradient of distances by products. With a weight W for each pair, a row a gets
//
//   sum W (a - b)  =  a's rest * sum W  -  sum W b's rest  +  the coordinates' differences.
//
// The own rows are in the lanes. In roundings of 2^-24 of a term's length, the contract's 167 go
// to:
//
//   82   the distance that W divides by
//   68   the rests: 42 of b's length and 10 of a's. A pair too close for that is repaired.
//   17   W itself, the coordinates, and the result
#include "cpu/pairs/deflation/plans.h"
#include "cpu/pairs/deflation/sets.h"
#include "cpu/pairs/formulas/terms.h"
#include "cpu/pairs/partials.h"

namespace jaxops::cpu {
namespace {

class ProductGradient {
  using V = Vec<float>;
  static constexpr int kStep = kLanes<float>, kWide = kPanelWidth<float>;
  // Products are summed in runs of other rows, and a few runs in turn before float64 takes over.
  // The sums of W and of the coordinates have shorter runs.
  static constexpr int kOthers = 32, kRunsInFloat = 8, kShortRun = 8;
  static constexpr float kOtherReach = 42.f / 68, kOwnReach = 10.f / 68;
  // All else about a split row: its reach, and its coordinates.
  static constexpr int kExtra = 1 + 2 * Frame::kMostDirections;

 public:
  static Job plan(const GradientProblem& problem) {
    const std::optional<Square> square = Square::of(problem, true);
    const int64_t own = problem.of_x ? problem.n : problem.m, others = problem.n + problem.m - own;
    if (!square || !problem.has_own_distances || !SplitSets::fit(problem, others, own) ||
        volume(partition(problem.batches, problem.result.slot).summed) > 1) {
      return {};
    }
    const auto fit = [problem, own, others](const Batch& batch) {
      const Matrix x = batch[problem.x], y = batch[problem.y];
      return Frame(problem.of_x ? y : x, others, problem.of_x ? x : y, own, problem.d,
                   prices(problem));
    };
    if (!products_pay(problem.batches, prices(problem), fit)) return {};

    const auto self = std::make_shared<ProductGradient>(problem, *square, own, others);
    Job job =
        self->sets_.stages(fit, [self](const Frame& frame, Matrix rows, int count, float* to) {
          self->split_others(frame, rows, count, to);
        });
    const double work = double(volume(problem.batches)) * own * others * problem.d / kStep;
    job.push_back({self->blocks_ * self->parts_, work, [self](int64_t task) { self->sum(task); }});
    self->partials_.join_in(job);
    return job;
  }

  // The cotangent is read in long rows, whichever side those are.
  ProductGradient(const GradientProblem& problem, Square square, int64_t own, int64_t others)
      : problem_(problem),
        square_(square),
        terms_(Terms<float>::of(problem.metric)),
        own_(problem.of_x ? problem.x : problem.y),
        other_(problem.of_x ? problem.y : problem.x),
        own_count_(own),
        other_count_(others),
        d_(problem.d),
        features_(round_up(d_, kTileRows)),
        stride_(round_up(d_, 2 * kStep)),
        rows_(problem.of_x || d_ > 256 ? 64 : 128),
        depth_(problem.of_x ? 128 : 64),
        blocks_(volume(problem.batches) * ceil_div(own, rows_)),
        parts_(std::clamp<int64_t>(others / 1024, 1, ceil_div(kEnoughTasks / 2, blocks_))),
        sets_(problem, other_, others, depth_, depth_ * (features_ + kExtra)),
        partials_(problem, parts_) {}

 private:
  static Prices prices(const GradientProblem& problem) {
    const double d = problem.d, step = has_spare_adders() ? 0.78 : 1.1;
    const double split = d * (1.0 / problem.n + 1.0 / problem.m);
    return {step * d + 6 - 2500.0 * kStep * d / problem.n / problem.m, 0.56 * d + 18 + 10 * split,
            5 + 3 * split, kStep * 40 + 3 * d, 0.3f};
  }

  // One task's arrays. Those with [lane] have the own rows last, all `rows_` of them.
  struct Task {
    Batch batch;
    const Frame& frame;
    int64_t first;
    int count;
    float *rests, *extras;  // [row][stride_] and [kExtra][lane]
    float *g, *distances;   // [panel][other][kWide], and so are the weights.
    float *weights, *sums;  // The second is [panel][feature][kWide].
    double* totals;         // Likewise.
    double* factors;        // [1 + directions][lane]: of the own rest, and of each direction.
    double* repairs;        // [row][stride_]
  };

  float reach(const Frame& frame, Buffer row, float share, float* rest, float* coordinates) const {
    const float least = frame.split(row, rest, coordinates);
    V square{};
    for (int k = 0; k < stride_; k += kStep) square = fma(load(rest + k), load(rest + k), square);
    return share * sqrt(sum_of_lanes<float>(square)) + least;
  }

  // As [tile of features][row][kTileRows], and then [row][kExtra].
  void split_others(const Frame& frame, Matrix rows, int count, float* to) const {
    alignas(64) float rest[Frame::kMostFeatures + 2 * kStep];
    std::fill_n(rest + d_, 2 * kStep, 0);
    for (int j = 0; j < count; ++j) {
      float* const extra = to + depth_ * features_ + j * kExtra;
      extra[0] = reach(frame, rows.row(j), kOtherReach, rest, extra + 1);
      for (int k = 0; k < features_; k += kTileRows)
        std::copy_n(rest + k, kTileRows, to + k * depth_ + j * kTileRows);
    }
  }

  void sum(int64_t number) {
    const int64_t per_batch = ceil_div(own_count_, rows_), part = number / blocks_;
    const int64_t first = number % blocks_ % per_batch * rows_;
    const Batch batch = Batch{}.moved(problem_.batches, number % blocks_ / per_batch);
    const int64_t doubles = rows_ * (features_ + 1 + Frame::kMostDirections + stride_);
    const int64_t floats = rows_ * (features_ + kExtra + stride_ + 3 * depth_);
    const Scratch room(doubles * sizeof(double) + floats * sizeof(float));
    Task task{batch,
              sets_.frame(batch),
              first,
              int(std::min<int64_t>(rows_, own_count_ - first)),
              {},
              {},
              {},
              {},
              {},
              {},
              room.as<double>(),
              {},
              {}};
    task.repairs = task.totals + rows_ * features_, task.factors = task.repairs + rows_ * stride_;
    task.sums = reinterpret_cast<float*>(task.totals + doubles);
    task.extras = task.sums + rows_ * features_, task.rests = task.extras + rows_ * kExtra;
    task.g = task.rests + rows_ * stride_, task.distances = task.g + rows_ * depth_;
    task.weights = task.distances + rows_ * depth_;
    std::fill_n(task.totals, doubles, 0), std::fill(task.sums, task.rests, 0);
    for (int i = 0; i < task.count; ++i) {
      float extra[kExtra];
      extra[0] = reach(task.frame, batch[own_].row(first + i), kOwnReach, task.rests + i * stride_,
                       extra + 1);
      for (int c = 0; c <= 2 * task.frame.directions(); ++c) task.extras[c * rows_ + i] = extra[c];
    }

    const int64_t chunks = ceil_div(other_count_, depth_), end = chunks * (part + 1) / parts_;
    for (int64_t chunk = chunks * part / parts_, taken = 0; chunk < end; ++chunk) {
      add_chunk(task, chunk * depth_);
      if ((taken += depth_) % (kOthers * kRunsInFloat) && chunk + 1 < end) continue;
      for (int at = 0; at < rows_ * features_; at += kLanes<double>)
        store(task.totals + at, load(task.totals + at) + load_as_double(task.sums + at));
      std::fill_n(task.sums, rows_ * features_, 0);
    }
    finish(task, partials_[part] + (batch.offsets[problem_.result.slot] + first * d_));
  }

  Window pairs(const Task& task, const Operand& operand, int64_t first) const {
    const int depth = std::clamp<int64_t>(other_count_ - first, 0, depth_);
    const Matrix all = task.batch[operand];
    return problem_.of_x ? all.window(task.first, task.count, first, depth)
                         : all.window(first, depth, task.first, task.count);
  }

  void add_chunk(const Task& task, int64_t first) const {
    const int depth = std::min<int64_t>(depth_, other_count_ - first);
    const int panels = ceil_div(task.count, kWide);
    for (const auto& [from, to] :
         {std::pair(problem_.seed, task.g), {problem_.distances, task.distances}}) {
      const Window window = pairs(task, from, first);
      if (task.count % kWide) std::fill_n(to, panels * kWide * depth, 0);
      if (!problem_.of_x) {
        pack(window, kWide, to);
        continue;
      }
      const int whole = task.count / kWide * kWide;
      pack_transposed({window.first, window.stride, whole, depth}, kWide, to);
      for (int i = whole; i < task.count; ++i) {
        float staging[kDepth];
        const float* row = view(window.row(i), depth, staging);
        for (int j = 0; j < depth; ++j) to[whole * depth + j * kWide + i - whole] = row[j];
      }
    }

    // Each tile asks for a share of the next chunk's pairs, which then arrive during the work.
    Window next[] = {pairs(task, problem_.seed, first + depth_),
                     pairs(task, problem_.distances, first + depth_)};
    const int share = ceil_div(next[0].rows, panels * features_ / kTileRows);
    const float* const others = sets_.piece(task.batch, first);
    for (int lane = 0; lane < task.count; lane += kWide) {
      terms_->weigh(task.g + lane * depth, task.distances + lane * depth, kWide * depth,
                    task.weights);
      for (int v = 0; v < kWide; v += kStep)
        sift(task, lane, v, first, depth, others + depth_ * features_);
      for (int k = 0; k < features_; k += kTileRows) {
        for (Window& pending : next) prefetch(pending.take_rows(share));
        multiply(others + k * depth_, task.weights, depth,
                 task.sums + lane * features_ + k * kWide);
      }
    }
    jaxops15_multiplied += task.count * depth;
  }

  // Of one vector in a panel: repairs the close pairs, takes out their weights, and sums the
  // others.
  void sift(const Task& task, int panel, int v, int64_t first, int depth,
            const float* extras) const {
    const int lane = panel + v;
    float* const weights = task.weights + v;
    const float* const distances = task.distances + panel * depth + v;
    const auto add_up = [&](int factor, auto term) __attribute__((always_inline)) {
      double* const to = task.factors + factor * rows_ + lane;
      Vec<double> low = load(to), high = load(to + kLanes<double>);
      for (int j = 0; j < depth;) {
        V run{};
        for (const int end = std::min(j + kShortRun, depth); j < end; ++j) run += term(j);
        float values[kStep];
        store(values, run);
        low += load_as_double(values), high += load_as_double(values + kLanes<double>);
      }
      store(to, low), store(to + kLanes<double>, high);
    };

    const V own_reach = load(task.extras + lane);
    const Square square = square_;
    add_up(0, [&](int j) __attribute__((always_inline)) {
      const V weight = load(weights + j * kWide), reach = own_reach + extras[j * kExtra];
      const V least = square.rooted ? reach : reach * reach * square.factor;
      const auto fine = (load(distances + j * kWide) > least) & (abs(weight) < 0x1p60f);
      if (!any(~fine)) [[likely]]
        return weight;
      for_each_lane(~fine & (weight != 0), [&](int i) {
        const int at = panel * depth + j * kWide + v + i;
        repair(task, lane + i, first + j, weight[i], task.g[at], task.distances[at]);
      });
      return store(weights + j * kWide, fine ? weight : 0), fine ? weight : 0;
    });
    for (int r = 0, c = 1; r < task.frame.directions(); ++r, c += 2) {
      const V high = load(task.extras + c * rows_ + lane),
              low = load(task.extras + (c + 1) * rows_ + lane);
      add_up(1 + r, [&](int j) __attribute__((always_inline)) {
        const float* other = extras + j * kExtra + c;
        return load(weights + j * kWide) * ((high - other[0]) + (low - other[1]));
      });
    }
  }

  static void multiply(const float* others, const float* weights, int depth, float* to) {
    for (int top = 0; top < depth; top += kOthers) {
      Pack<Pack<V, kTileVectors>, kTileRows> sums{};
      for (int j = std::min(kOthers, depth - top); j > 0;
           --j, others += kTileRows, weights += kWide) {
        JAXOPS_UNROLL
        for (int at = 0; at < kTileRows * kTileVectors; ++at) {
          const int r = at / kTileVectors, v = at % kTileVectors;
          sums[r][v] = fma(broadcast(others + r), load(weights + v * kStep), sums[r][v]);
        }
      }
      JAXOPS_UNROLL
      for (int at = 0; at < kTileRows * kTileVectors; ++at)
        store(to + at * kStep, load(to + at * kStep) + sums[at / kTileVectors][at % kTileVectors]);
    }
  }

  __attribute__((noinline)) void repair(const Task& task, int row, int64_t other, float weight,
                                        float g, float distance) const {
    if (jaxops15_forced_products) ++jaxops15_repaired;
    double* const to = task.repairs + row * stride_;
    if (square_.rooted && !is_finite(distance)) {  // It has no direction, along any feature.
      std::fill_n(to, stride_, quiet_nan<double>());
      return;
    }
    float staging[2][Frame::kMostFeatures];
    const float* a = view(task.batch[own_].row(task.first + row), d_, staging[0]);
    const float* b = view(task.batch[other_].row(other), d_, staging[1]);
    for (int k = 0; k < d_; k += kStep) {
      float terms[kStep] = {}, rests[kStep] = {};
      const V fast = weight * (load(a + k, d_ - k) - load(b + k, d_ - k));
      if (any(~is_finite(fast))) [[unlikely]] {
        terms_->pull_pair(g, distance, a + k, b + k, std::min(kStep, d_ - k), terms, rests);
      } else {
        store(terms, fast);
      }
      for (int h = 0; h < kStep; h += kLanes<double>)
        store(to + k + h, load(to + k + h) + load_as_double(terms + h));
    }
  }

  void finish(const Task& task, Buffer to) const {
    for (int i = 0; i < task.count; ++i) {
      double* const row = task.repairs + i * stride_;
      float* const rest = task.rests + i * stride_;
      const double* totals = task.totals + i / kWide * kWide * features_ + i % kWide;
      for (int k = 0; k < d_; ++k) row[k] -= totals[k * kWide];
      for (int k = 0; k < stride_; k += kLanes<double>) {
        Vec<double> sum = load(row + k) + task.factors[i] * load_as_double(rest + k);
        for (int r = 0; r < task.frame.directions(); ++r)
          sum += task.factors[(1 + r) * rows_ + i] * load(task.frame.direction(r) + k);
        store_wide(rest + k, sum, kLanes<double>);
      }
      write(rest, d_, to + int64_t{i} * d_);
    }
  }

  const GradientProblem problem_;
  const Square square_;
  const std::shared_ptr<const Terms<float>> terms_;
  const Operand own_, other_;
  const int64_t own_count_, other_count_;
  const int d_, features_, stride_;  // The last two are d in whole tiles, and as a frame has it.
  const int rows_, depth_;           // Of a task's own rows, and of a chunk of the others.
  const int64_t blocks_, parts_;
  SplitSets sets_;
  Partials<float> partials_;
};

}  // namespace

Job plan_by_products(const GradientProblem& problem) { return ProductGradient::plan(problem); }

}  // namespace jaxops::cpu
