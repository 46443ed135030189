// Neighbours by way of a tree. A thread has one query, and keeps its sorted list in the result.
#include "cuda/teams.h"
#include "cuda/tree/walker.h"

namespace jaxops::cuda {
namespace {

// It is ordered by distance, if it has those, then by index, and then by shift.
template <class T>
struct ThreadList {
  T* distances;
  Buffer indices;
  int32_t* shifts;
  int columns;  // Of the shifts.
  int64_t room, size = 0;

  JAXOPS_DEVICE Candidate<T> operator[](int64_t slot) const {
    return Candidate<T>::at(distances ? load(distances + slot) : 0, load_index(indices, slot));
  }
  JAXOPS_DEVICE void set(int64_t slot, Candidate<T> entry, auto shift) const {
    if (distances) store(distances + slot, entry.stored_value());
    store_index(indices, slot, entry.index);
    JAXOPS_UNROLL
    for (int c = 0; c < kMostAxes; ++c) {
      if (c < columns) store(shifts + slot * columns + c, int32_t(shift(c)));
    }
  }

  JAXOPS_DEVICE bool beats(Candidate<T> entry, auto shift, int64_t slot, Candidate<T> held) const {
    if (entry.key != held.key || entry.index != held.index) return entry < held;
    bool lower = false;
    JAXOPS_UNROLL
    for (int c = kMostAxes - 1; c >= 0; --c) {
      if (c >= columns) continue;
      const int32_t own = shift(c), other = load(shifts + slot * columns + c);
      lower = own == other ? lower : own < other;
    }
    return lower;
  }

  // With `replaces`, it takes the place of an entry with its index, if it is nearer than that.
  JAXOPS_DEVICE void offer(Candidate<T> entry, bool replaces, auto shift) {
    int64_t slot = replaces ? 0 : size;
    while (slot < size && load_index(indices, slot) != entry.index) ++slot;
    if (slot == size && size < room) {
      ++size;
    } else if (slot < size) {
      if (!(entry < (*this)[slot])) return;
    } else if (--slot < 0 || !beats(entry, shift, slot, (*this)[slot])) {
      return;
    }
    for (Candidate<T> ahead; slot > 0 && beats(entry, shift, slot - 1, ahead = (*this)[slot - 1]);
         --slot)
      set(slot, ahead, [&](int c) { return load(shifts + (slot - 1) * columns + c); });
    set(slot, entry, shift);
  }
};

template <class T>
struct TreeSearch {
  using Shared = NoShared;
  static constexpr int kThreads = 128, kResident = 2;
  enum {
    kExcluded = SpaceArrays<T>::kCount,
    kOmitted,
    kQueryWraps,
    kPointWraps,
    kBasis,
    kOffsets,
    kArrays
  };

  SpaceArrays<T> space;
  Search search;
  bool half;
  int64_t k, threads;
  Divisor queries;
  Operand excluded, omitted;
  int64_t omissions;
  const int32_t *query_wraps, *point_wraps, *basis;
  int64_t basis_stride;
  T* distances;
  Buffer offsets, indices, counts, sources;
  int32_t* shifts;
  int shift_columns;
  Walk<kArrays> batches;

  JAXOPS_DEVICE void operator()(Shared&) const {
    const int64_t thread = block_index() * kThreads + thread_index();
    if (thread >= threads) return;
    const auto [batch, place] = queries.divide(thread);
    const auto at = batches.locate(batch);
    const bool pairs = search == Search::kPairs, nearest = search == Search::kNearest;
    Walker<T> walker(space, at, Walker<T>::query_at(space, at, place), nearest);
    const int d = space.tree.d, columns = shift_columns;
    const int64_t row = batch * space.n + walker.query;
    const int64_t own = load_index(excluded.first, at[kExcluded] + walker.query * excluded.stride);
    const int32_t* const omits = static_cast<const int32_t*>(omitted.first.data) + at[kOmitted] +
                                 walker.query * omitted.stride;

    const int64_t offset = pairs ? load_index(offsets, at[kOffsets] + walker.query) : 0;
    const int64_t end = pairs ? min_of(load_index(offsets, at[kOffsets] + walker.query + 1), k) : k;
    if (pairs && (offset < 0 || offset >= end)) return;
    const int64_t first = pairs ? batch * k + offset : row * k;
    ThreadList<T> list{pairs ? nullptr : distances + first, indices + first,
                       shifts + first * columns, columns, end - offset};

    int64_t count = 0;
    const auto search_image = [&](int code) {
      const auto of_image = [&](int c) -> uint32_t {
        if (code == walker.images.centre()) return 0;
        const auto weight = [&](int a) {
          return load(basis + at[kBasis] + (walker.box() * basis_stride) + a * d + c);
        };
        return basis ? walker.images.combined(code, d, weight) : walker.images.shift(code, c);
      };
      walker.find(code, nearest, [&](Candidate<T> found) {
        const auto shift = [&](int c) {
          return of_image(c) + load(query_wraps + at[kQueryWraps] + int64_t{walker.query} * d + c) -
                 load(point_wraps + at[kPointWraps] + found.index * d + c);
        };
        if (half && found.index < own) return;
        JAXOPS_NO_UNROLL
        for (int64_t e = 0; e < omissions; ++e) {
          if (load(omits + 2 * e) == found.index &&
              load(omits + 2 * e + 1) == walker.images.number(code))
            return;
        }
        if (found.index == own) {
          int lead = 0;
          JAXOPS_UNROLL
          for (int c = 0; c < kMostAxes; ++c) lead = c < columns && !lead ? shift(c) : lead;
          if (nearest || lead == 0 || (half && lead < 0)) return;
        }
        ++count, found.key = pairs ? 0 : found.key;
        list.offer(found, nearest && code != walker.images.centre(), shift);
        if (nearest && list.size == k) walker.lower_bar(list[k - 1]);
      });
    };
    walker.lower_bar({});
    if (nearest || walker.aim_at_radius()) walker.images.for_each(nearest, search_image);

    for (int64_t slot = list.size; slot < list.room; ++slot)
      list.set(slot, {Candidate<T>::kMissing, space.tree.m}, [](int) { return 0; });
    if (!pairs) return store_index(counts, row, nearest ? k : count);
    for (int64_t slot = 0; slot < list.room; ++slot)
      store_index(sources, first + slot, walker.query);
  }
};

struct PadPairs {
  using Shared = NoShared;
  static constexpr int kThreads = 256, kResident = 4;

  Buffer totals, sources, indices;
  int32_t* shifts;
  int64_t columns, m, size;
  Divisor slots;
  Walk<1> batches;

  JAXOPS_DEVICE void operator()(Shared&) const {
    const int64_t at = block_index() * kThreads + thread_index();
    const auto [batch, slot] = slots.divide(at);
    if (at >= size || slot < load_index(totals, batches.locate(batch)[0])) return;
    store_index(sources, at, m), store_index(indices, at, m);
    for (int c = 0; c < columns; ++c) store(shifts + at * columns + c, 0);
  }
};

}  // namespace

void run(const SearchProblem& problem, const Device& device, Scratch) {
  const auto wholes = [](const Operand& of) { return static_cast<int32_t*>(of.first.data); };
  if (problem.search == Search::kPairs) {
    const int slot[] = {problem.offsets.slot};
    launch(device, ceil_div(problem.result_size, PadPairs::kThreads),
           PadPairs{problem.offsets.first + problem.n, problem.sources.first, problem.indices.first,
                    wholes(problem.shifts), problem.shifts.stride, problem.m, problem.result_size,
                    problem.k, Walk<1>(problem.batches, slot)});
  }
  const int64_t threads = volume(problem.batches) * problem.n;
  if (threads == 0) return;
  visit_compute_type(problem.compute, [&]<class T>(T) {
    using Kernel = TreeSearch<T>;
    const std::vector<int> slots = SpaceArrays<T>::slots(
        problem.space, {problem.excluded, problem.omitted, problem.query_wraps, problem.point_wraps,
                        problem.space.basis, problem.offsets});
    launch(device, ceil_div(threads, Kernel::kThreads),
           Kernel{SpaceArrays<T>::of(problem, problem.space, problem.norm),
                  problem.search,
                  problem.half,
                  problem.k,
                  threads,
                  problem.n,
                  problem.excluded,
                  problem.omitted,
                  problem.omissions,
                  wholes(problem.query_wraps),
                  wholes(problem.point_wraps),
                  wholes(problem.space.basis),
                  problem.space.basis.stride,
                  static_cast<T*>(problem.distances.first.data),
                  problem.offsets.first,
                  problem.indices.first,
                  problem.counts.first,
                  problem.sources.first,
                  wholes(problem.shifts),
                  problem.point_wraps ? int(problem.d) : 0,
                  Walk<Kernel::kArrays>(problem.batches, slots)});
  });
}

}  // namespace jaxops::cuda
