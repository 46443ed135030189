// Each query's nearest points, kept in a heap whose top is the one to beat.
#include <algorithm>
#include <limits>

#include "cpu/pairs/sieve.h"
#include "cpu/pairs/stream.h"

namespace jaxops::cpu {
namespace {

// Integers in the order of the distances: then NaN, and last of all no neighbour.
template <class T>
struct Keys {
  using Key = std::make_signed_t<typename Format<T>::Bits>;
  static constexpr Key kMissing = std::numeric_limits<Key>::max(), kNan = kMissing - 1;

  template <class Bits>
  static JAXOPS_INLINE Bits flipped(Bits bits) {
    return bits < 0 ? bits ^ kMissing : bits;
  }
  static JAXOPS_INLINE Vec<Key> of(Vec<T> distances) {
    return distances == distances ? flipped(Vec<Key>(distances)) : kNan;
  }
  static T distance(Key key) {
    return key == kMissing ? infinity<T>()
           : key == kNan   ? quiet_nan<T>()
                           : bit_cast<T>(flipped(key));
  }
};

template <class T>
class Neighbours {
  using Key = typename Keys<T>::Key;
  using Share = typename Stream<T>::Share;

  struct Entry {
    Key key;
    int64_t index;

    // Without branches, which would be mispredicted half of the time.
    bool operator<(const Entry& other) const {
      return (key < other.key) | ((key == other.key) & (index < other.index));
    }
  };

  // A part begins with empty heaps, so it needs this many points per neighbour to pay for itself.
  static constexpr int kLeastPartRatio = 256;
  // The entries that a task may hold. Fewer take more passes over the points when k is huge.
  static constexpr int kMostEntries = 1 << 20;
  // The features that a round sifts. More spread the cost of packing the queries for what passes,
  // but the rounded points should stay in the second-level cache.
  static constexpr int kRoundFeatures = 1 << 18;

 public:
  static Job plan(const PairwiseProblem& problem) {
    const auto self = std::make_shared<Neighbours>(problem);
    const Stream<T>& stream = self->stream_;
    Job job = self->sieve_ ? self->sieve_->stages() : Job{};
    job.push_back(stream.stage(16, [=](int64_t task) { self->search(self->stream_.share(task)); }));
    if (stream.parts > 1) {
      job.push_back({problem.result_size / problem.k, 16.0 * self->partials_.size(),
                     [=](int64_t query) { self->join(query); }});
    }
    return job;
  }

  explicit Neighbours(const PairwiseProblem& problem)
      : stream_(problem, true, kLeastPartRatio * (problem.k + 4), kMostEntries / problem.k),
        k_(problem.k),
        across_points_(problem.n < kLanes<T> / 2),
        sieve_(Sieve::of(problem)),
        partials_(stream_.parts > 1 ? stream_.parts * problem.result_size : 0) {
    across_points_
        ? stream_.constants.suit(problem.n, problem.m, problem.d)
        : stream_.constants.suit(std::min(problem.m, problem.d > kDepth ? kBlockRows : problem.m),
                                 problem.n, problem.d);
  }

 private:
  // A task's heaps, and the keys at their tops.
  struct Search {
    int64_t k;
    std::vector<Entry> heaps;
    std::vector<Key> bars;
    std::vector<int64_t> excluded;
    const uint8_t* mask;

    // Points come in the order of their indexes, so one that ties with the bar has lost.
    void offer(int query, Key key, int64_t point) {
      if (key >= bars[query] || point == excluded[query]) return;
      replace_top(&heaps[query * k], k, {key, point});
      bars[query] = heaps[query * k].key;
    }

    // Takes one point's distances to whole vectors of queries.
    JAXOPS_INLINE void offer_to_all(int first, int width, const T* distances, int64_t point) {
      if (!mask[point]) return;
      for (int q = first; q < first + width; q += kLanes<T>, distances += kLanes<T>) {
        const Vec<Key> keys = Keys<T>::of(load(distances));
        for_each_lane(keys < load(&bars[q]), [&](int lane) { offer(q + lane, keys[lane], point); });
      }
    }
  };

  static void replace_top(Entry* heap, int64_t size, Entry entry) {
    int64_t at = 0;
    for (int64_t child; (child = 2 * at + 1) < size; at = child) {
      child += child + 1 < size && heap[child] < heap[child + 1];
      if (!(entry < heap[child])) break;
      heap[at] = heap[child];
    }
    heap[at] = entry;
  }

  void search(const Share& share) {
    const PairwiseProblem& problem = stream_.problem;
    Search search{k_, std::vector<Entry>(share.count * k_, {Keys<T>::kMissing, problem.m}),
                  std::vector<Key>(share.width, std::numeric_limits<Key>::min()),
                  std::vector<int64_t>(share.count),
                  static_cast<const uint8_t*>(share.batch[PairwiseProblem::kMask].data)};
    for (int q = 0; q < share.count; ++q) {
      const Buffer at = share.batch[PairwiseProblem::kExcluded] + (share.first + q);
      search.bars[q] = Keys<T>::kMissing;
      search.excluded[q] = at.dtype == DType::kInt64 ? *static_cast<int64_t*>(at.data)
                                                     : *static_cast<int32_t*>(at.data);
    }
    if (across_points_) {
      scan_across_points(share, search);
    } else {
      sieve_ ? scan_sifted(share, search) : scan_across_queries(share, search);
    }

    const int64_t first = share.batch.offsets[kResult] + share.first * k_;
    if (stream_.parts > 1) {
      std::ranges::copy(search.heaps, &partials_[share.part * problem.result_size + first]);
    } else {
      for (int q = 0; q < share.count; ++q) store_sorted(&search.heaps[q * k_], first + q * k_);
    }
  }

  void scan_across_queries(const Share& share, Search& search) const {
    stream_.run(share, true, [&](const auto& chunk, const T* distances) {
      for (int j = 0; j < chunk.count; ++j)
        search.offer_to_all(0, share.width, distances + j * share.width, chunk.first + j);
    });
  }

  // Each round sifts some points, and then measures those that passed for a vector of queries.
  void scan_sifted(const Share& share, Search& search) const {
    const int64_t d = stream_.problem.d, begin = share.begin * stream_.chunk_rows;
    const int64_t end = std::min(share.end * stream_.chunk_rows, stream_.other);
    const Matrix x = share.batch.x(), y = share.batch.y();
    const int64_t row_bytes = d * size_of(y.first.dtype), most = stream_.chunk_rows;
    Sieve::Queries queries(*sieve_, share.batch_index, share.first, share.count);
    Sweeper<Distances<T>> sweeper(stream_.constants);
    std::vector<std::vector<int64_t>> passed(share.width / kLanes<T>);
    std::vector<char> gathered(most * row_bytes);
    Aligned<T> distances(most * share.width);
    const auto measure = [&](Matrix points, int count, int q, int width, bool again) {
      sweeper.compute({points,
                       x.from(share.first + q),
                       {{distances.data(), kDTypeOf<T>}, width},
                       {},
                       d,
                       count,
                       std::min(width, share.count - q)},
                      again);
    };

    // Where much passes, the sieve rests for as many points again as have been seen.
    for (int64_t first = begin, resumes = begin + kLanes<T> * k_, count; first < end;
         first += count) {
      if (first < resumes) {
        count = std::min(most, end - first);
        measure(y.from(first), count, 0, share.width, false);
        for (int j = 0; j < count; ++j)
          search.offer_to_all(0, share.width, &distances[j * share.width], first + j);
        continue;
      }
      count = std::min({end - first, round_up((first - begin) / 2, kTileRows),
                        ceil_div(kRoundFeatures, d * kTileRows) * kTileRows});
      for (int q = 0; q < share.count; ++q)
        queries.limit(
            q, search.bars[q] == Keys<T>::kMissing ? NAN : Keys<T>::distance(search.bars[q]));
      queries.sift(first, count, passed.data());
      int64_t total = 0;
      for (int q = 0; auto& points : passed) {
        std::erase_if(points, [&](int64_t point) { return !search.mask[point]; });
        for (int64_t done = 0, size = points.size(); done < size; done += most) {
          const int rows = std::min(most, size - done);
          for (int j = 0; j < rows; ++j)
            std::memcpy(&gathered[j * row_bytes], y.row(points[done + j]).data, row_bytes);
          measure({{gathered.data(), y.first.dtype}, d}, rows, q, kLanes<T>, done > 0);
          for (int j = 0; j < rows; ++j)
            search.offer_to_all(q, kLanes<T>, &distances[j * kLanes<T>], points[done + j]);
        }
        total += points.size(), q += kLanes<T>;
        points.clear();
      }
      if (3 * total > count * int64_t(passed.size())) resumes = 2 * first - begin;
    }
  }

  // For too few queries to fill the lanes.
  void scan_across_points(const Share& share, Search& search) const {
    constexpr int kPoints = kBlockColumns<T>;
    Sweeper<Distances<T>> sweeper(stream_.constants);
    T distances[kLanes<T> / 2][kPoints] = {};
    const int64_t end = std::min(share.end * stream_.chunk_rows, stream_.other);
    for (int64_t first = share.begin * stream_.chunk_rows; first < end; first += kPoints) {
      const int count = std::min<int64_t>(kPoints, end - first);
      sweeper.compute({share.batch.x().from(share.first),
                       share.batch.y().from(first),
                       {{distances, kDTypeOf<T>}, kPoints},
                       share.batch[kWeights],
                       stream_.problem.d,
                       share.count,
                       count});
      for (int q = 0; q < share.count; ++q) {
        for (int j = 0; j < count; j += kLanes<T>) {
          const Vec<Key> keys = Keys<T>::of(load(&distances[q][j]));
          for_each_lane(keys < search.bars[q], [&](int lane) {
            if (j + lane < count && search.mask[first + j + lane])
              search.offer(q, keys[lane], first + j + lane);
          });
        }
      }
    }
  }

  void join(int64_t query) {
    Entry* heap = &partials_[query * k_];
    for (int64_t part = 1; part < stream_.parts; ++part) {
      for (const Entry& entry : std::span(heap + part * stream_.problem.result_size, k_)) {
        if (entry < *heap) replace_top(heap, k_, entry);
      }
    }
    store_sorted(heap, query * k_);
  }

  void store_sorted(Entry* heap, int64_t first) const {
    T* distances = static_cast<T*>(stream_.problem.arrays[kResult].data) + first;
    const Buffer indices = stream_.problem.arrays[PairwiseProblem::kIndices] + first;
    for (int64_t i = k_; i-- > 0; replace_top(heap, i, heap[i])) {
      distances[i] = Keys<T>::distance(heap->key);
      if (indices.dtype == DType::kInt64) {
        static_cast<int64_t*>(indices.data)[i] = heap->index;
      } else {
        static_cast<int32_t*>(indices.data)[i] = heap->index;
      }
    }
  }

  Stream<T> stream_;
  const int64_t k_;
  const bool across_points_;
  const std::shared_ptr<Sieve> sieve_;  // Or null.
  std::vector<Entry> partials_;         // [part][result], if there are several parts.
};

}  // namespace

Job plan_neighbours(const PairwiseProblem& problem) {
  return problem.compute == DType::kFloat64 ? Neighbours<double>::plan(problem)
                                            : Neighbours<float>::plan(problem);
}

}  // namespace jaxops::cpu
