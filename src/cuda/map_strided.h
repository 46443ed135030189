// Any elementwise map, or sum of one. The innermost axis is cut into runs, along which every
// operand is contiguous or repeats, and a thread takes whole runs.
#pragma once

#include "cuda/map.h"
#include "cuda/walk.h"

namespace jaxops::cuda {

// How threads share the runs. A team takes `span` of the `length` runs that make up one group of
// sums: a single sum if the innermost axis is summed, or else a run of them. A map that sums
// nothing is one group.
struct Schedule {
  enum Mode { kStore, kSumRows, kSumColumns };

  Axes axes;  // With a last array that counts elements along the innermost axis.
  Axis inner;
  Mode mode;
  int64_t groups = 1, length, parts, span, blocks;
  int team = kMapThreads;

  Schedule(const MapProblem& problem, const Device& device, int64_t room) {
    const size_t result = problem.result();
    Axes all = problem.axes;
    const bool empty = volume(all) == 0;
    if (empty) all = partition(all, result).kept;
    if (all.empty())
      all.push_back({1, std::vector<int64_t>(result + 1)}), all[0].strides[result] = 1;
    inner = all.back();
    for (Axis& axis : all) axis.strides.push_back(0);
    all.back().strides.back() = 1;
    all.back().size = ceil_div(inner.size, kRun);
    for (int64_t& stride : all.back().strides) stride *= kRun;

    const Partition split = partition(all, result);
    axes = sums_last(split);
    mode = !problem.sums() ? kStore : inner.strides[result] ? kSumColumns : kSumRows;
    const int64_t wanted = device.multiprocessors * kBlocksPerMultiprocessor;
    if (mode == kStore) {
      length = volume(axes);
      span = team * team_for(length / (team * wanted), kRunsPerThread);
      blocks = parts = ceil_div(length, span);
      return;
    }
    groups = volume(split.kept);
    length = empty ? 0 : volume(split.summed);
    // A warp reads adjacent runs, which for columns belong to different teams.
    const int widest = mode == kSumRows ? kMapThreads : kMapThreads / team_for(groups, kWarp);
    team = team_for(length / (kRunsPerThread / 2), widest);
    blocks = ceil_div(groups, kMapThreads / team);
    parts =
        part_count(blocks, wanted, length / (team * kRunsPerThread), room / problem.result_size);
    span = round_up(ceil_div(length, parts), team);
    blocks *= parts;
  }
};

template <class Op, class T>
struct StridedMap {
  static constexpr int kThreads = kMapThreads;
  static constexpr int kResident = sizeof(T) == 4 && Op::kArity <= 4 ? 3 : 2;
  static constexpr int kArity = Op::kArity;
  // The walk's arrays, after the operands. Only a mean has a count.
  static constexpr int kCount = kArity, kResult = kArity + 1, kPosition = kArity + 2;
  // Runs that a thread fetches before it computes: 32 bytes of each operand.
  static constexpr int kInFlight = 8 / sizeof(T);

  using Shared = SumSlots;
  struct Input {
    Buffer buffer;
    uint8_t step;  // Along the innermost axis: 0 or 1.
    bool uniform;
  };

  Input inputs[kArity + 1];
  Buffer result;  // [part][result] in float64, if a sum has several parts.
  Schedule::Mode mode;
  bool mean;
  int team, stride;  // A team's members are `stride` threads apart.
  int64_t row_length, groups, length, span, result_size;
  Divisor parts;
  Walk<kArity + 3> walk;

  JAXOPS_DEVICE void operator()(Shared& shared) const {
    const int teams = kThreads / team, thread = thread_index();
    const int member = thread / stride & (team - 1);
    const auto [block, part] = parts.divide(block_index());
    const int64_t group = block * teams + (stride == 1 ? thread / team : thread & (teams - 1));
    const int64_t first = group * length, begin = first + part * span + member;
    const int64_t end = group < groups ? first + min_of(length, (part + 1) * span) : 0;

    Pack<T, kArity> constants{};
    JAXOPS_UNROLL
    for (int a = 0; a < kArity; ++a) {
      if (inputs[a].uniform && begin < end) constants[a] = read_one<T>(inputs[a].buffer, 0);
    }

    Pack<Sum<T>, kRun> sums{};
    JAXOPS_NO_UNROLL
    for (int64_t index = begin; index < end; index += kInFlight * team) {
      Fetched runs[kInFlight];
      JAXOPS_UNROLL
      for (int r = 0; r < kInFlight; ++r) runs[r] = fetch_run(index + r * team, end);
      JAXOPS_UNROLL
      for (int r = 0; r < kInFlight; ++r) {
        if (runs[r].count == 0) break;
        const Run<T> values = evaluate(runs[r], constants);
        if (mode == Schedule::kStore) {
          write(result, runs[r].to, values, runs[r].count);
        } else {
          JAXOPS_UNROLL
          for (int e = 0; e < kRun; ++e) sums[e].add(e < runs[r].count ? values[e] : 0);
        }
      }
    }
    if (mode == Schedule::kStore) return;

    Run<double> totals{sums[0].value(), sums[1].value(), sums[2].value(), sums[3].value()};
    totals = sum_members(totals, member, team, stride, shared.slots);
    if (member == 0 && group < groups) store_sums(totals, length ? first : group, part);
  }

 private:
  struct Fetched {
    Raw<T> operands[kArity];
    int64_t to;
    int count;
  };

  JAXOPS_DEVICE Fetched fetch_run(int64_t index, int64_t end) const {
    Fetched run{};
    if (index >= end) return run;
    const auto offsets = walk.locate(index);
    run.to = offsets[kResult];
    run.count = run_length(row_length - offsets[kPosition]);
    JAXOPS_UNROLL
    for (int a = 0; a < kArity; ++a) {
      if (inputs[a].uniform) continue;
      run.operands[a] = fetch<T>(inputs[a].buffer, offsets[a], run.count, inputs[a].step);
    }
    return run;
  }

  JAXOPS_DEVICE Run<T> evaluate(const Fetched& run, Pack<T, kArity> constants) const {
    Run<T> operands[kArity];
    JAXOPS_UNROLL
    for (int a = 0; a < kArity; ++a) {
      operands[a] = {constants[a], constants[a], constants[a], constants[a]};
      if (!inputs[a].uniform) operands[a] = decode<T>(run.operands[a], inputs[a].buffer.dtype);
    }
    return apply_to_runs<Op>(operands);
  }

  // Each part of a mean is divided by the count, so that the second stage is a plain sum.
  JAXOPS_DEVICE void store_sums(Run<double> totals, int64_t index, int64_t part) const {
    const auto offsets = walk.locate(index);
    const bool rows = mode == Schedule::kSumRows;
    const int count = rows ? 1 : run_length(row_length - offsets[kPosition]);
    if (rows) totals[0] = (totals[0] + totals[1]) + (totals[2] + totals[3]);
    finish_sums(totals, count, mean ? inputs + kCount : nullptr, offsets[kCount],
                result + (part * result_size + offsets[kResult]));
  }

  static JAXOPS_COLD void finish_sums(Run<double> totals, int count, const Input* divisors,
                                      int64_t offset, Buffer to) {
    JAXOPS_UNROLL
    for (int e = 0; e < kRun; ++e) {
      if (!divisors || e >= count) break;
      totals[e] /= read_one<T>(divisors->buffer, offset + e * divisors->step);
    }
    write(to, 0, totals, count);
  }
};

template <class Op, class T>
void run_strided(const MapProblem& problem, const Device& device, Scratch scratch) {
  using Kernel = StridedMap<Op, T>;
  const Schedule schedule(problem, device, scratch.room_for<double>());
  const bool staged = problem.sums() && schedule.parts > 1;
  Buffer result = problem.arrays.back();
  if (staged)
    result = {scratch.take<double>(schedule.parts * problem.result_size), DType::kFloat64};

  Axes axes = schedule.axes;
  for (Axis& axis : axes) {
    if (!problem.mean) axis.strides.insert(axis.strides.begin() + Kernel::kCount, 0);
  }
  Kernel kernel{{},
                result,
                schedule.mode,
                problem.mean,
                schedule.team,
                schedule.mode == Schedule::kSumColumns ? kMapThreads / schedule.team : 1,
                schedule.inner.size,
                schedule.groups,
                schedule.length,
                schedule.span,
                problem.result_size,
                schedule.parts,
                Walk<Op::kArity + 3>(axes)};
  for (size_t a = 0; a < problem.result(); ++a) {
    const auto repeats = [&](const Axis& axis) { return axis.strides[a] == 0; };
    kernel.inputs[a] = {problem.arrays[a], !repeats(schedule.inner),
                        std::all_of(axes.begin(), axes.end(), repeats)};
  }
  launch(device, schedule.blocks, kernel);
  if (staged) sum_parts(result, schedule.parts, problem.arrays.back(), problem.result_size, device);
}

}  // namespace jaxops::cuda
