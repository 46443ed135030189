#include "cpu/tree/builder.h"

#include <algorithm>
#include <bit>
#include <limits>

#include "common/bisect.h"
#include "cpu/memory.h"
#include "cpu/plan.h"
#include "cpu/rows/quicksort.h"
#include "cpu/rows/split.h"

namespace jaxops::cpu {

template <class T>
class TreeBuilder<T>::Set {
  using Keys = Vec<Key>;
  static constexpr int kStep = kLanes<T>;
  static constexpr unsigned kAllLanes = (1u << kStep) - 1;

 public:
  Set(TreeBuilder& builder, int64_t number)
      : builder_(builder),
        batch_(Batch{}.moved(builder.sets_, number)),
        m_(builder.m_),
        d_(builder.d_),
        columns_(builder.columns_.get() + number * (d_ + 3) * builder.stride_),
        regular_(builder.regular_[number]),
        segments_(builder.segments_.stride ? batch_.start<int32_t>(builder.segments_) : nullptr) {}

  // The regular rows come first, then those with NaN, and then the masked ones.
  void take_rows() {
    const Strided<T> rows = batch_[builder_.rows_].template as<T>();
    const uint8_t* present = batch_.start<uint8_t>(builder_.present_);
    Key *const others = column(d_ + 1), *end = others;
    int next = 0;
    const std::vector<int64_t> sorted = by_segment();
    for (int turn = 0; turn < m_; ++turn) {
      const int i = sorted.empty() ? turn : uint32_t(sorted[turn]);
      const bool masked = present && !present[i];
      bool regular = !masked;
      for (int c = 0; c < d_; ++c) {
        regular &= rows[i][c] == rows[i][c];
        column(c)[next] = Candidate<T>::mirrored(bit_cast<Key>(rows[i][c]));
      }
      column(d_)[next] = i, *end = masked ? ~i : i;
      next += regular, end += !regular;
    }
    regular_ = next;
    Key* to = std::copy_if(others, end, column(d_) + next, [](Key i) { return i >= 0; });
    std::copy_if(others, end, to, [](Key i) { return i < 0; });
    if (builder_.tree_.boxes) describe(1, 0, 0);
  }

  // Describes a node, and splits it. With `deep`, so are all below it.
  void build(int begin, int end, bool deep) {
    const bool fills = bool(builder_.tree_.boxes);
    if (!fills && end - begin <= kStep) return;
    const int first = begin / kLeafRows, last = ceil_div(end, kLeafRows);
    const bool is_second = end == m_ ? first > 0 : first & (last - first);
    const int axis = describe(is_second ? 2 * first + 1 : end == m_ ? 0 : 2 * last, begin, end);
    if (last - first == 1) return emit(begin, end);
    const int middle = split_of(first, last) * kLeafRows;
    if (middle < regular_) {
      const auto [low, high] = segment_around(middle, {begin, std::min(end, regular_)});
      T box[2 * kMostAxes];
      if (low < middle)
        split(low, middle, high,
              low == begin && high >= std::min(end, regular_) ? axis : enclose(low, high, box));
    }
    if (deep) build(begin, middle, true), build(middle, end, true);
  }

 private:
  Key* column(int c) const { return columns_ + c * builder_.stride_; }
  template <class E>
  E* result(const Operand& array) const {
    return static_cast<E*>(batch_[array].first.data);
  }
  static T value_of(Key key) { return bit_cast<T>(Candidate<T>::mirrored(key)); }

  // Each has a row's index in its lower half. There are none if the rows are in order already.
  std::vector<int64_t> by_segment() const {
    if (!segments_ || std::is_sorted(segments_, segments_ + m_)) return {};
    std::vector<int64_t> keys(m_), sorted(m_);
    for (int i = 0; i < m_; ++i) keys[i] = int64_t{segments_[i]} << 32 | i;
    quicksort(keys.data(), sorted.data(), m_, m_);
    return sorted;
  }
  // Among some regular rows: those of the segment that has a place.
  Places segment_around(int place, Places among) const {
    const auto segment = [&](int64_t p) { return segments_[column(d_)[p]]; };
    if (!segments_ || segment(among.begin) == segment(among.end - 1)) return among;
    return {
        int32_t(bisect(among.begin, place, [&](int64_t p) { return segment(p) < segment(place); })),
        int32_t(bisect(place, among.end, [&](int64_t p) { return segment(p) == segment(place); }))};
  }

  // Of the regular rows among these. Returns the axis of the box's longest side.
  JAXOPS_INLINE int enclose(int begin, int end, T* box) const {
    const int count = std::min(end, regular_) - begin;
    T longest = 0;
    int axis = 0;
    for (int c = 0; c < d_; ++c) {
      box[c] = infinity<T>(), box[d_ + c] = -infinity<T>();
      if (count <= 0) continue;
      const Pack<Key, 2> range = range_of(column(c) + begin, count);
      box[c] = value_of(range[0]), box[d_ + c] = value_of(range[1]);
      const T side = box[d_ + c] - box[c];
      axis = side > longest ? c : axis, longest = max(side, longest);
    }
    return axis;
  }

  // Returns the same.
  int describe(int64_t entry, int begin, int end) const {
    T box[2 * kMostAxes];
    const int axis = enclose(begin, end, box);
    if (builder_.tree_.boxes) {
      T* to = result<T>(builder_.tree_.boxes) + entry * 2 * d_;
      for (int c = 0; c < 2 * d_; c += kStep) store(to + c, load(box + c, 2 * d_ - c), 2 * d_ - c);
      result<int32_t>(builder_.tree_.firsts)[entry] = least_index(begin, end);
    }
    return axis;
  }

  // Within a segment, indices still rise among the regular rows, and among those with NaN.
  int32_t least_index(int begin, int end) const {
    const Key* const indices = column(d_);
    uint32_t least = kNoIndex;  // A masked row's complement is greater.
    for (int place : {begin, std::max(begin, regular_)}) {
      if (place < end) least = std::min<uint32_t>(least, indices[place]);
    }
    const bool is_mixed =
        segments_ && begin < end &&
        (end > regular_ || segments_[indices[begin]] != segments_[indices[end - 1]]);
    for (int place = begin; is_mixed && place < end; ++place)
      least = std::min<uint32_t>(least, indices[place]);
    return least;
  }

  static JAXOPS_INLINE Pack<Key, 2> range_of(const Key* keys, int count) {
    if (count <= kLeafRows) {
      Key least = keys[0], most = least;
      for (int i = 1; i < count; ++i) least = min(least, keys[i]), most = max(most, keys[i]);
      return {least, most};
    }
    const Keys last = count >= kStep                ? load(keys + count - kStep)
                      : lane_numbers<Key>() < count ? load(keys, count)
                                                    : keys[0];
    Pack<Keys, 2> range{last, last};
    for (int i = 0; i + kStep < count; i += kStep)
      range = {min(range[0], load(keys + i)), max(range[1], load(keys + i))};
    return range_of_lanes<Key>(range);
  }

  void split(int begin, int middle, int end, int axis) const {
    const int count = end - begin;
    const Key* keys = column(axis) + begin;
    Key* room = column(d_ + 1) + int64_t{2} * begin;
    const Key pivot = select(keys, count, middle - begin - 1, room);

    // The second half of the room says which rows go to the second child.
    uint16_t* const seconds =
        reinterpret_cast<uint16_t*>(room + 2 * count) - ceil_div(count, kStep);
    const auto lanes_at = [&](int i) { return kAllLanes >> std::max(i + kStep - count, 0); };
    int wanted = end - middle;
    for (int i = 0; i < count; i += kStep) {
      const unsigned above = bits_of(load(keys + i, count - i) > pivot) & lanes_at(i);
      seconds[i / kStep] = above, wanted -= std::popcount(above);
    }
    for (int i = (count - 1) / kStep * kStep; wanted > 0; i -= kStep) {  // The last of the ties.
      unsigned ties = bits_of(load(keys + i, count - i) == pivot) & lanes_at(i);
      while (std::popcount(ties) > wanted) ties &= ties - 1;
      seconds[i / kStep] |= ties, wanted -= std::popcount(ties);
    }

    for (int c = 0; c <= d_; ++c) {
      Key *const from = column(c) + begin, *first = from, *second = room;
      for (int i = 0; i < count; i += kStep) {
        const Keys moving = load(from + i, count - i);
        const unsigned bits = seconds[i / kStep], moved = std::popcount(bits);
        store(first, without_lanes<Key>(moving, bits), from + count - first);
        store(second, without_lanes<Key>(moving, ~bits & kAllLanes),
              end - middle - (second - room));
        first += kStep - moved, second += moved;
      }
      for (int i = 0; i < end - middle; i += kStep)
        store(column(c) + middle + i, load(room + i, end - middle - i), end - middle - i);
    }
  }

  void emit(int begin, int end) const {
    if (!builder_.tree_.boxes) return;
    T* rows = result<T>(builder_.tree_.rows) + int64_t{begin} * d_;
    int32_t* order = result<int32_t>(builder_.tree_.order);
    for (int i = begin; i < end; ++i) {
      order[i] = column(d_)[i];
      for (int c = 0; c < d_; ++c) *rows++ = i < regular_ ? value_of(column(c)[i]) : quiet_nan<T>();
    }
  }

  const TreeBuilder& builder_;
  const Batch batch_;
  const int m_, d_;
  Key* const columns_;
  int& regular_;
  const int32_t* const segments_;  // Null unless they vary.
};

template <class T>
TreeBuilder<T>::TreeBuilder(Axes sets, Operand rows, Operand present, Operand segments, int m,
                            int d, TreeArrays tree)
    : sets_(std::move(sets)),
      rows_(rows),
      present_(present),
      segments_(segments),
      m_(m),
      d_(d),
      tree_(tree),
      stride_(round_up(m, kLanes<T>) | kLanes<T>),  // An odd one spreads columns over the cache.
      columns_(allocate<Key>(volume(sets_) * (d + 3) * stride_)),
      regular_(volume(sets_)) {}

template <class T>
Job TreeBuilder<T>::stages() {
  // A task finishes a node of this many rows by itself. Larger ones are split a level at a time.
  constexpr int64_t kLeastTaskRows = 1 << 12;
  const auto self = this->shared_from_this();
  const int64_t sets = volume(sets_), m = m_, root = std::bit_ceil(uint64_t(m));
  const int64_t task_rows =
      std::max<int64_t>(kLeastTaskRows, std::bit_ceil(uint64_t(sets * m)) / kEnoughTasks);
  const double level = 4.0 * sets * m * d_;

  Job job{{sets, 2 * level, [self](int64_t set) { Set(*self, set).take_rows(); }}};
  for (int64_t rows = root;; rows /= 2) {
    const int64_t nodes = ceil_div(m, rows);
    const bool deep = rows <= task_rows;
    job.push_back({sets * nodes, level * (deep ? 12 : 1), [=](int64_t task) {
                     const int64_t begin = task % nodes * rows, end = std::min(begin + rows, m);
                     if (deep || end - begin > rows / 2)
                       Set(*self, task / nodes).build(begin, end, deep);
                   }});
    if (deep) return job;
  }
}

template <class T>
auto TreeBuilder<T>::order(const Batch& batch) const -> const Key* {
  const int64_t set = batch.offsets[rows_.slot] / (int64_t{m_} * d_);
  return columns_.get() + (set * (d_ + 3) + d_) * stride_;
}

template class TreeBuilder<float>;
template class TreeBuilder<double>;

Job plan(const TreeProblem& problem) {
  bool is_needed = !problem.columns;
  for (int64_t set = 0; !is_needed && set < volume(problem.batches); ++set) {
    const int32_t* words = Batch{}.moved(problem.batches, set).start<int32_t>(problem.columns);
    is_needed = !words[offsetof(ColumnGrid, serves) / sizeof *words];
  }
  if (!is_needed) return {{1, 0, [](int64_t) {}}};
  const TreeArrays& tree = problem.tree;
  request_huge_pages(tree.boxes.first, problem.result_size / 2);
  request_huge_pages(tree.order.first, problem.result_size / problem.d);
  return visit_compute_type(problem.compute, [&]<class T>(T) {
    return std::make_shared<TreeBuilder<T>>(problem.batches, problem.y, problem.present,
                                            problem.segments, problem.m, problem.d, tree)
        ->stages();
  });
}

}  // namespace jaxops::cpu
