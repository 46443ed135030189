// The pairs within a radius as counts, as each query's nearest, and as one list.
#include "cpu/memory.h"
#include "cpu/near/tiles.h"
#include "cpu/rows/quicksort.h"
#include "cpu/tree/results.h"

namespace jaxops::cpu {
namespace {

// The queries of one tile, which it takes a strip at a time. A query's slot is its number there.
template <class T>
class Lister {
  using Block = NearBlock<T>;
  // More queries would spread the cost of an image further, and their lists would leave the cache.
  static constexpr int kSlots = 64;
  // Sorting this many neighbours is faster than keeping the best few of them as they come.
  static constexpr int64_t kLeastPool = 96;

 public:
  Lister(const SearchProblem& problem, const NearSearch<T>& search)
      : problem_(problem),
        search_(search),
        results_(problem, search.batch, search.images, search.part.box),
        sources_(search.batch[problem.sources].first),
        omitted_(search.batch[problem.omitted].template as<int32_t>()) {
    if (problem.k) results_.numbers.sort();
  }

  void counts(Places places) {
    for_strips(places, kSlots, [&] {
      find([&](const Block& block) { count(block); });
      for (int slot = 0; slot < size(); ++slot) results_.put_count(queries_[slot], counts_[slot]);
    });
  }

  void neighbours(Places places) {
    const int slots = std::clamp<int64_t>((1 << 16) / problem_.k, 1, kSlots);
    Smallest<T> best(slots, std::max(problem_.k, kLeastPool), INT64_MAX);
    for_strips(places, slots, [&] {
      best.clear(size());
      find([&](const Block& block) { offer(block, best); });
      for (int slot = 0; slot < size(); ++slot) {
        results_.put_count(queries_[slot], counts_[slot]);
        results_.put_neighbours(queries_[slot], best, slot, true);
      }
    });
  }

  void pairs(Places places) {
    image_bits_ = std::bit_width(unsigned(search_.images.count()));
    problem_.m << image_bits_ < INT32_MAX ? pairs_by<int32_t>(places) : pairs_by<int64_t>(places);
  }

 private:
  int size() const { return strip_.end - strip_.begin; }

  void for_strips(Places places, int slots, auto visit) {
    for (int begin = places.begin; begin < places.end; begin = strip_.end) {
      strip_ = {begin, begin + std::min(slots - begin % slots, places.end - begin)};
      omits_ = false, excludes_others_ = problem_.half;
      for (int slot = 0; slot < size(); ++slot) {
        queries_[slot] = search_.query(begin + slot), counts_[slot] = 0;
        own_[slot] = results_.excluded(queries_[slot]);
        excludes_others_ |=
            own_[slot] >= 0 && !(problem_.space.mutual && own_[slot] == queries_[slot]);
        for (int64_t e = 0; e < problem_.omissions; ++e)
          omits_ |= omitted_[queries_[slot]][2 * e] >= 0;
      }
      visit();
    }
  }
  void find(const typename NearSearch<T>::Take& take) const {
    search_.find({&strip_, 1}, Meeting::kBothWays, take);
  }

  // The indices of a block's points, with kOmitted for the pairs that their queries omit.
  static constexpr int32_t kOmitted = -2;
  using Indices = int32_t[Block::kMostPairs + Block::kSpare];
  JAXOPS_INLINE void find_indices(const Block& block, Indices& points) const {
    search_.for_points(block, [&](int pair, int point) { points[pair] = point; });
    if (!omits_) return;
    const int number = search_.images.number(block.image);
    block.for_each_query([&](int query, int first, int count) {
      const int32_t* omission = omitted_[queries_[query - strip_.begin]];
      for (int64_t e = 0; e < problem_.omissions; ++e, omission += 2) {
        for (int i = 0; omission[1] == number && i < count; i += kLanes<int32_t>) {
          const uint32_t lanes =
              bits_of(load(points + first + i) == omission[0]) & first_bits(count - i);
          if (lanes) points[first + i + std::countr_zero(lanes)] = kOmitted;
        }
      }
    });
  }

  // Of the point that a query leaves out.
  bool allows_image(int slot, int image) const {
    int first = 0;
    for (int c = 0; c < results_.shift_columns && !first; ++c)
      first = results_.shift(queries_[slot], own_[slot], image, c);
    return first > 0 || (first < 0 && !problem_.half);
  }
  // A bit for each of the first `count` points that a query may have.
  template <class Index>
  JAXOPS_INLINE uint32_t allowed(int slot, Vec<Index> points, int64_t count, auto image_of) const {
    const Index own = own_[slot];
    const uint32_t exist = first_bits(std::min<int64_t>(count, kLanes<Index>));
    uint32_t bits = bits_of((points > (problem_.half ? own : -1)) & (points != own)) & exist;
    for (uint32_t lanes = bits_of(points == own) & exist; lanes; lanes &= lanes - 1) {
      const int lane = std::countr_zero(lanes);
      bits |= allows_image(slot, image_of(lane)) << lane;
    }
    return bits;
  }

  void count(const Block& block) {
    if (excludes_others_ || omits_) {
      Indices points;
      find_indices(block, points);
      return block.for_each_query([&](int query, int first, int count) {
        const int slot = query - strip_.begin;
        for (int i = 0; i < count; i += kLanes<int32_t>) {
          counts_[slot] += std::popcount(allowed<int32_t>(slot, load(points + first + i), count - i,
                                                          [&](int) { return block.image; }));
        }
      });
    }
    // At most a query itself is left out, and that has its own place.
    const bool may_be_own = problem_.space.mutual && block.image == search_.images.centre();
    block.for_each_query([&](int query, int first, int count) {
      const int slot = query - strip_.begin;
      uint32_t own = 0;
      for (int i = 0; may_be_own && own_[slot] >= 0 && i < count; i += kLanes<int32_t>)
        own |= bits_of(load(block.points + first + i) == query) & first_bits(count - i);
      counts_[slot] += count - (own != 0);
    });
  }

  void offer(const Block& block, Smallest<T>& best) {
    const int image = results_.numbers.of(block.image);
    T distances[Block::kMostPairs + Block::kSpare];
    search_.measure(block, distances);
    Indices points;
    find_indices(block, points);
    block.for_each_query([&](int query, int first, int count) {
      const int slot = query - strip_.begin, own = own_[slot];
      counts_[slot] += count;
      best.offer_to_pool(slot, count, [&](int64_t i) JAXOPS_LAMBDA {
        using Entry = Candidate<T>;
        const int64_t point = points[first + i];
        if (point == kOmitted || (point == own && !allows_image(slot, image)))
          return --counts_[slot], Entry{};
        // A distance's bits are its key.
        return Entry{bit_cast<typename Entry::Key>(distances[first + i]), point << 32 | image};
      });
    });
  }

  // A label is a point's index above the number of its image, so labels sort as the list does.
  template <class Label>
  struct List {
    std::vector<Label> labels;
    int64_t size, offset, room;  // The last is how many the result can take.
  };

  template <class Label>
  void pairs_by(Places places) {
    std::vector<List<Label>> lists(kSlots);
    std::vector<Label> sorted;
    // Sorts what is allowed and fits.
    const auto settle = [&](int slot) {
      List<Label>& list = lists[slot];
      const int64_t size = filter(slot, list.labels.data(), list.size);
      sorted.resize(std::max<size_t>(sorted.size(), size));
      list.size = std::min(size, list.room);
      if (list.size) quicksort(list.labels.data(), sorted.data(), size, list.size);
    };
    const auto make_room = [&](int slot, int count) __attribute__((noinline)) {
      List<Label>& list = lists[slot];
      if (list.size / 2 > list.room)
        settle(slot), std::copy_n(sorted.data(), list.size, list.labels.data());
      list.labels.resize(
          std::max<size_t>({list.labels.size(), 2 * size_t(list.size + count), 128}) +
          kLanes<Label>);
    };
    const typename NearSearch<T>::Take take = [&](const Block& block) {
      const int image = results_.numbers.of(block.image), bits = image_bits_;
      Label labels[Block::kMostPairs + Block::kSpare];
      Indices points;
      find_indices(block, points);
      for (int pair = 0, count = block.bundles * Block::kBundle; pair < count; ++pair)
        labels[pair] = Label{points[pair]} << bits | image;
      block.for_each_query([&](int query, int first, int count) {
        List<Label>& list = lists[query - strip_.begin];
        if (list.size + count + kLanes<Label> > std::ssize(list.labels)) [[unlikely]]
          make_room(query - strip_.begin, count);
        for (int i = 0; i < count; i += kLanes<Label>)
          store(list.labels.data() + list.size + i, load(labels + first + i));
        list.size += count;
      });
    };

    for_strips(places, kSlots, [&] {
      bool is_wanted = false;
      for (int slot = 0; slot < size(); ++slot) {
        List<Label>& list = lists[slot];
        list.size = 0, list.offset = search_.batch[problem_.offsets].index(queries_[slot]);
        list.room = list.offset >= 0 && list.offset < problem_.k ? problem_.k - list.offset : 0;
        is_wanted |= list.room > 0;
      }
      if (is_wanted) find(take);
      for (int slot = 0; slot < size(); ++slot) {
        settle(slot);
        put_pairs(queries_[slot], lists[slot].offset, sorted.data(), lists[slot].size);
      }
    });
  }

  // Keeps the labels that are allowed, and returns their number. A vector of room follows them.
  template <class Label>
  int64_t filter(int slot, Label* labels, int64_t size) const {
    int64_t kept = 0;
    for (int64_t i = 0; i < size; i += kLanes<Label>) {
      const Vec<Label> some = load(labels + i);
      const auto image_of = [&](int lane) { return labels[i + lane] & ((1 << image_bits_) - 1); };
      const uint32_t bits = allowed<Label>(slot, some >> image_bits_, size - i, image_of);
      store(labels + kept, only_lanes<Label>(some, bits));
      kept += std::popcount(bits);
    }
    return kept;
  }

  template <class Label>
  void put_pairs(int query, int64_t first, const Label* labels, int64_t size) {
    if (size == 0) return;
    const int bits = image_bits_;
    const auto point_of = [=](int64_t s) { return labels[s] >> bits; };
    results_.with_indices(results_.indices + first, [&]<class Index>(Index* points) {
      std::fill_n(static_cast<Index*>(sources_.data) + first, size, query);
      for (int64_t s = 0; s < size; ++s) points[s] = point_of(s);
    });
    results_.put_shifts(first, query, size, point_of,
                        [=](int64_t s) { return labels[s] & ((1 << bits) - 1); });
  }

  const SearchProblem& problem_;
  const NearSearch<T>& search_;
  SearchResults results_;
  const Buffer sources_;
  const Strided<int32_t> omitted_;
  int image_bits_ = 0;

  Places strip_{};
  int queries_[kSlots], own_[kSlots];  // Indices: each one's, and that of the point it leaves out.
  bool excludes_others_ = false;       // Whether any leaves out more than itself.
  bool omits_ = false;                 // Whether any omits some pairs.
  int64_t counts_[kSlots];
};

void pad_pairs(const SearchProblem& problem, const Batch& batch) {
  const int64_t first = std::clamp<int64_t>(batch[problem.offsets].index(problem.n), 0, problem.k);
  for (const Operand& ends : {problem.sources, problem.indices}) {
    const Buffer to = batch[ends].first;
    for (int64_t i = first; i < problem.k; ++i) put_index(to, i, problem.m);
  }
  const Matrix shifts = batch[problem.shifts];
  std::fill_n(static_cast<int32_t*>(shifts.row(first).data), (problem.k - first) * shifts.stride,
              0);
}

}  // namespace

template <class T>
Job list_near_pairs(const SearchProblem& given, std::shared_ptr<const Groups<T>> groups) {
  const auto problem = std::make_shared<const SearchProblem>(given);
  const auto tiles = std::make_shared<const Tiles>(*groups, Meeting::kBothWays, false);
  const auto in_segment = [=](const NearSearch<T>& search, std::span<const Places> queries) {
    Lister<T> lister(*problem, search);
    for (const Places places : queries) {
      if (problem->search == Search::kPairs) {
        lister.pairs(places);
      } else {
        problem->k ? lister.neighbours(places) : lister.counts(places);
      }
    }
  };
  const auto list = [=](int64_t tile) {
    NearSearch<T>(*groups, tiles->batch_number(tile))
        .for_segments(tiles->queries(tile), in_segment);
  };
  Job job{{tiles->size(), 30 * groups->vectors_of_pairs(), list}};
  if (given.search != Search::kPairs) return job;
  job.push_back({groups->batch_count(), double(given.result_size),
                 [=](int64_t batch) { pad_pairs(*problem, groups->batch(batch)); }});
  return job;
}

template Job list_near_pairs(const SearchProblem&, std::shared_ptr<const Groups<float>>);
template Job list_near_pairs(const SearchProblem&, std::shared_ptr<const Groups<double>>);

}  // namespace jaxops::cpu
