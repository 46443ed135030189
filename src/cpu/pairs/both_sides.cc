// Sums over all pairs for the rows of x and for those of y, in one pass.
//
// A task is a block of x against a block of y, and tasks that have either in common take turns. If
// y is x, only one of each two opposite tasks runs, and the formula gives both ways of each pair.
#include "cpu/agenda.h"
#include "cpu/pairs/formulas/compiled.h"
#include "cpu/pairs/lane_sums.h"
#include "cpu/pairs/pair_reduce.h"
#include "cpu/pairs/reducers/deposits.h"

namespace jaxops::cpu {
namespace {

// The running sums of one side, as [batch][copy][value][row]. Copies let many tasks work for a side
// that has few rows.
template <class T>
class SideSums {
  using V = Vec<T>;

 public:
  // Fewer would cost more in adding up the lanes, and in taking turns.
  static constexpr int kLeastRows = 128;

  SideSums(const Axes& batches, SideResults results, ValueCounts counts, int64_t row_count,
           int64_t other_rows)
      : rows(row_count), results_(results), counts_(counts) {
    const Partition axes = partition(batches, results.values.slot);
    sets_ = volume(axes.kept);
    const int64_t wanted = ceil_div(kEnoughTasks, sets_);
    block_rows = round_up(std::max<int64_t>(ceil_div(rows, wanted), 1), kLeastRows);
    blocks = std::max<int64_t>(ceil_div(rows, block_rows), 1);
    const int64_t turns = volume(axes.summed) * ceil_div(other_rows, kLeastRows);
    copies_ = std::max<int64_t>(std::min(wanted / blocks, turns / kTurnsPerCopy), 1);
    vectors_ = ceil_div(rows, kLanes<T>);
    sums_ = allocate<Compensated<V>>(sets_ * copies_ * counts.all() * vectors_);
  }

  int64_t parts() const { return sets_ * copies_ * blocks; }
  // Which batch and copy a task adds to, given its number among those with the same block.
  int64_t copy_for(const Batch& batch, int64_t turn) const {
    const int64_t size = std::max<int64_t>(rows, 1) * results_.values.stride;
    return batch.offsets[results_.values.slot] / size * copies_ + turn % copies_;
  }

  void clear(int64_t part) const {
    const auto [begin, end] = vectors_of(part % blocks);
    for (int64_t c = 0; c < counts_.all(); ++c)
      std::fill(sums(part / blocks, c) + begin, sums(part / blocks, c) + end, Compensated<V>{});
  }
  // For the vector of rows from `first` on.
  JAXOPS_INLINE void add(int64_t copy, int64_t value, int64_t first, V terms) const {
    Compensated<V>& sum = sums(copy, value)[first / kLanes<T>];
    if (value < counts_.reals) return sum.add(terms);
    sum.total = bit_cast<V>(to_bits(sum.total) + to_bits(terms));
  }

  // Stores a block's results. `mirror` is null, or else has further terms for the same rows.
  void finish(int64_t set, int64_t block, const SideSums* mirror) const {
    const auto [begin, end] = vectors_of(block);
    for (int64_t c = 0; c < counts_.all(); ++c) {
      const bool is_real = c < counts_.reals;
      const Operand& result = is_real ? results_.values : results_.second;
      T* const to = static_cast<T*>(result.first.data) + set * rows * result.stride +
                    (is_real ? c : c - counts_.reals);
      for (int64_t v = begin; v < end; ++v) {
        for (const SideSums* side : {this, mirror}) {
          for (int64_t copy = side == this; side && copy < side->copies_; ++copy)
            add(set * copies_, c, v * kLanes<T>,
                side->sums(set * side->copies_ + copy, c)[v].total);
        }
        const T* totals = reinterpret_cast<const T*>(&sums(set * copies_, c)[v].total);
        for (int64_t i = v * kLanes<T>; i < std::min((v + 1) * kLanes<T>, rows); ++i)
          std::memcpy(to + i * result.stride, totals++, sizeof(T));
      }
    }
  }
  int64_t sets() const { return sets_; }

  const int64_t rows;
  int64_t block_rows, blocks;

 private:
  static constexpr int64_t kTurnsPerCopy = 4;

  Compensated<V>* sums(int64_t copy, int64_t value) const {
    return sums_.get() + (copy * counts_.all() + value) * vectors_;
  }
  std::pair<int64_t, int64_t> vectors_of(int64_t block) const {
    const int64_t step = block_rows / kLanes<T>;
    return {block * step, std::min((block + 1) * step, vectors_)};
  }

  const SideResults results_;
  const ValueCounts counts_;
  int64_t sets_, copies_, vectors_;
  std::shared_ptr<Compensated<V>[]> sums_;
};

template <class T>
class BothSides {
  using V = Vec<T>;
  // The own rows that a chunk meets at once. Each other row adds that many vectors plainly.
  static constexpr int kGroupRows = std::min(256, 16 * kLanes<T>);
  // The other rows' vectors of sums stay in the first-level cache.
  static constexpr int kChunkBytes = 16 << 10;

  struct Task {
    int64_t batch_number, own_block, other_block, own_copy, other_copy;
  };

 public:
  explicit BothSides(const FormulaProblem& problem)
      : problem_(problem),
        own_(problem.batches, problem.own_results(), problem.code.for_own, problem.n, problem.m),
        other_(problem.batches, problem.code.mutual ? problem.own_results() : problem.other_results,
               problem.code.for_other, problem.m, problem.n),
        chunk_rows_(kLanes<T> *
                    std::clamp<int64_t>(
                        kChunkBytes / (problem.code.for_other.all() * sizeof(V) * kLanes<T> + 1), 1,
                        Shares::kChunkRows / kLanes<T>)) {
    // Each diagonal of blocks has every block once.
    const int64_t blocks = other_.blocks;
    const int64_t diagonals = problem.code.mutual ? blocks / 2 + 1 : blocks;
    for (int64_t number = 0; number < volume(problem.batches); ++number) {
      const Batch batch = Batch{}.moved(problem.batches, number);
      for (int64_t k = 0; k < diagonals; ++k) {
        const bool is_own_opposite = problem.code.mutual && 2 * k == blocks;
        for (int64_t a = 0; a < (is_own_opposite ? k : own_.blocks); ++a) {
          const int64_t turn = problem.code.mutual ? k : a;
          tasks_.push_back({number, a, (a + k) % blocks, own_.copy_for(batch, number * blocks + k),
                            other_.copy_for(batch, number * own_.blocks + turn)});
        }
      }
    }
  }

  static Job stages(std::shared_ptr<BothSides> self) {
    const FormulaProblem& problem = self->problem_;
    const double vectors = double(volume(problem.batches)) * ceil_div(problem.n, kLanes<T>) *
                           problem.m / (problem.code.mutual ? 2 : 1);
    const double instructions = vectors * (problem.code.instructions + 8);
    const auto deposits =
        std::make_shared<const Deposits<T>>(problem, self->tasks_.size(), instructions);
    const SideSums<T>&own = self->own_, &other = self->other_;

    Agenda agenda;
    const int64_t of_own = agenda.add_parts(own.parts()),
                  of_other = agenda.add_parts(other.parts());
    const int64_t of_deposits = agenda.add_parts(deposits->copies());
    for (const Task& task : self->tasks_) {
      agenda.add_task();
      agenda.claim(of_own + task.own_copy * own.blocks + task.own_block);
      agenda.claim(of_other + task.other_copy * other.blocks + task.other_block);
      if (deposits->copies()) agenda.claim(of_deposits + deposits->copy_of(agenda.tasks() - 1));
    }

    const double values = own.sets() * problem.n * problem.code.for_own.all() +
                          other.sets() * problem.m * problem.code.for_other.all();
    const auto clear = [self, &own, &other](int64_t part) {
      part < own.parts() ? own.clear(part) : other.clear(part - own.parts());
    };
    const auto run = [=](int64_t task) { self->run(self->tasks_[task], deposits->of_task(task)); };
    const bool mutual = problem.code.mutual;
    const int64_t own_blocks = own.sets() * own.blocks;
    const auto finish = [self, &own, &other, mutual, own_blocks](int64_t task) {
      const SideSums<T>& side = task < own_blocks ? own : other;
      task -= task < own_blocks ? 0 : own_blocks;
      side.finish(task / side.blocks, task % side.blocks, mutual ? &other : nullptr);
    };
    return Deposits<T>::around(
        deposits, {{own.parts() + other.parts(), values, clear},
                   agenda.stage(instructions, run),
                   {own_blocks + (mutual ? 0 : other.sets() * other.blocks), 4 * values, finish}});
  }

 private:
  void run(const Task& task, Sum<T>* deposits) const {
    const Batch batch = Batch{}.moved(problem_.batches, task.batch_number);
    const auto bounds = [](const SideSums<T>& side, int64_t block) {
      return std::pair(block * side.block_rows, std::min((block + 1) * side.block_rows, side.rows));
    };
    const auto [own_begin, own_end] = bounds(own_, task.own_block);
    const auto [other_begin, other_end] = bounds(other_, task.other_block);
    const bool is_triangle = problem_.code.mutual && task.own_block == task.other_block;

    for (int64_t first = own_begin; first < own_end; first += kGroupRows) {
      const int count = std::min<int64_t>(kGroupRows, own_end - first);
      const Share share{batch, first, count, int(round_up(count, kLanes<T>)), 0, {}, 0, 0};
      const Rows span = span_of(problem_, batch, first, first + count - 1);
      if (span.end <= other_begin || span.begin >= other_end) continue;
      Compiled<T> formula(problem_, share, chunk_rows_, deposits);
      Chunk chunk{batch, 0, 0, 0, share.width, false};
      const auto meet = [&](int64_t begin, int64_t end, bool is_diagonal) {
        // The sums are kept in whole vectors. The formula itself leaves out other segments' rows.
        begin = std::max(begin, span.begin / kLanes<T> * kLanes<T>), end = std::min(end, span.end);
        for (chunk.first = begin; chunk.first < end; chunk.first += chunk_rows_) {
          chunk.count = std::min<int64_t>(chunk_rows_, end - chunk.first);
          add(task, share, chunk, formula, is_diagonal), chunk.again = true;
        }
      };
      // A group meets itself both ways, and so keeps only half of what the formula gives.
      if (is_triangle) meet(first, first + count, true);
      meet(is_triangle ? first + count : other_begin, other_end, false);
    }
  }

  void add(const Task& task, const Share& share, const Chunk& chunk, Compiled<T>& formula,
           bool is_diagonal) const {
    const T* sums = formula.fill(chunk, is_diagonal ? 0.5 : 1);
    for (int64_t c = 0; c < problem_.code.for_own.all(); ++c) {
      for (int lane = 0; lane < share.width; lane += kLanes<T>, sums += kLanes<T>)
        own_.add(task.own_copy, c, share.first + lane, load(sums));
    }
    const int64_t values = is_diagonal ? 0 : problem_.code.for_other.all();
    for (int64_t c = 0; c < values; ++c) {
      for (int j = 0; j < chunk.count; j += kLanes<T>) {
        const V* rows = formula.other_sums() + j * values + c;
        const V totals =
            c < problem_.code.for_other.reals
                ? sums_of_lanes<T>(rows, values)
                : sums_of_lanes<T>(
                      rows, values, [](V a, V b) { return bit_cast<V>(to_bits(a) + to_bits(b)); });
        other_.add(task.other_copy, c, chunk.first + j, totals);
      }
    }
  }

  const FormulaProblem problem_;
  const SideSums<T> own_, other_;
  const int chunk_rows_;
  std::vector<Task> tasks_;
};

}  // namespace

Job sum_for_both_sides(const FormulaProblem& problem) {
  return visit_compute_type(problem.compute, [&]<class T>(T) {
    return BothSides<T>::stages(std::make_shared<BothSides<T>>(problem));
  });
}

}  // namespace jaxops::cpu
