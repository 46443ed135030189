#include "cpu/pairs/sieve/products.h"

#ifdef __AVX2__
#include <cpuid.h>
#endif

namespace jaxops::cpu {
namespace {

using Ints = Vec<int32_t>;
using Shorts = Vec<uint16_t>;

bool has_vnni() {
  [[maybe_unused]] unsigned a, b, c, d;
#if defined(__AVX512F__)
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && c >> 11 & 1;
#elif defined(__AVX2__)
  return __get_cpuid_count(7, 0, &a, &b, &c, &d) && a > 0 &&
         __get_cpuid_count(7, 1, &a, &b, &c, &d) && a >> 4 & 1;
#else
  return false;
#endif
}

// Two ways to add up products of unsigned bytes with signed ones. Each has sums that take in a run
// of words, and are then `widened`.
struct Fused {
  using Sums = Ints;
  static constexpr bool kWraps = false;

  // In assembly, since the library must also run where the instruction is missing.
  static JAXOPS_INLINE Sums add(Sums sums, [[maybe_unused]] Ints point,
                                [[maybe_unused]] Ints queries) {
#if defined(__AVX512F__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(point), "v"(queries));
#elif defined(__AVX2__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(point), "x"(queries));
#endif
    return sums;
  }
  static JAXOPS_INLINE Ints widened(Sums sums) { return sums; }
};

// A half run's sum fits in 16 bits, however its partial sums wrap around.
struct Narrow {
  using Sums = Shorts;
  static constexpr bool kWraps = true;

  static JAXOPS_INLINE Sums add(Sums sums, Ints point, Ints queries) {
#if defined(__AVX512F__)
    sums += Shorts(_mm512_maddubs_epi16(__m512i(point), __m512i(queries)));
#elif defined(__AVX2__)
    sums += Shorts(_mm256_maddubs_epi16(__m256i(point), __m256i(queries)));
#else
    using Signed = Vec<int16_t>;
    sums += (Shorts(point) & 255) * Shorts(Signed(Shorts(queries) << 8) >> 8) +
            (Shorts(point) >> 8) * Shorts(Signed(queries) >> 8);
#endif
    return in_register(sums);
  }
  static JAXOPS_INLINE Ints widened(Sums sums) {
#if defined(__AVX512F__)
    return Ints(_mm512_madd_epi16(__m512i(sums), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
    return Ints(_mm256_madd_epi16(__m256i(sums), _mm256_set1_epi16(1)));
#else
    return (Ints(sums) >> 16) + (Ints(Vec<uint32_t>(sums) << 16) >> 16);
#endif
  }
};

struct ByteTile {
  const int32_t *queries, *starts, *points;
  int64_t words;
  int32_t* products;
};

// How many tiles ahead the points are fetched. Rows that are read side by side look like no stream
// to the processor.
constexpr int kTilesAhead = 3;

template <class Way, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const ByteTile& tile) {
  constexpr int kStep = kLanes<float>, kWidth = kVectors * kStep;
  const int32_t *x = tile.queries, *y = tile.points, *starts = tile.starts;
  const int64_t words = tile.words;
  const int32_t* later = y + kTilesAhead * kRows * words;
  int32_t* const products = tile.products;
  Pack<Pack<typename Way::Sums, kVectors>, kRows> sums;
  const auto for_each_sum = [&](auto visit) JAXOPS_LAMBDA {
    JAXOPS_UNROLL
    for (int r = 0; r < kRows; ++r) {
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(sums[r][v], r, v * kStep);
    }
  };
  const int64_t run = Way::kWraps ? kRunWords : words;
  for (int64_t done = 0; done < words; done += run, starts += kWidth) {
    for_each_sum([&](auto& sum, int, int lane)
                     JAXOPS_LAMBDA { sum = typename Way::Sums(load(starts + lane)); });
    for (const int32_t* end = y + std::min(run, words - done); y != end; ++y, x += kWidth) {
      __builtin_prefetch(later += kRows, 0, 2);
      Pack<Ints, kVectors> queries;
      JAXOPS_UNROLL
      for (int v = 0; v < kVectors; ++v) queries[v] = in_register(load(x + v * kStep));
      for_each_sum([&](auto& sum, int r, int lane) JAXOPS_LAMBDA {
        sum = Way::add(sum, broadcast(y + r * words), queries[lane / kStep]);
      });
    }
    for_each_sum([&](auto& sum, int r, int lane) JAXOPS_LAMBDA {
      int32_t* to = products + r * kWidth + lane;
      store(to, done ? Way::widened(sum) + load(to) : Way::widened(sum));
    });
  }
}

template <class Way, int kVectors>
void multiply_rows(ByteTile tile, int count) {
  // A lone vector needs more rows to hide the latency of its sums.
  constexpr int kRows = kVectors > 1 ? kTileRows : 8;
  for (int step; count; count -= step) {
    step = count >= kRows ? kRows : 1;
    step > 1 ? multiply_tile<Way, kRows, kVectors>(tile) : multiply_tile<Way, 1, kVectors>(tile);
    tile.points += step * tile.words, tile.products += step * kVectors * kLanes<float>;
  }
}

// Minus the products with a point whose bytes are all 128.
template <class Way>
Ints start_of(const int32_t* queries, int64_t words, int width) {
  typename Way::Sums sums{};
  for (int64_t i = 0; i < words; ++i)
    sums = Way::add(sums, Ints{} + int32_t(0x80808080), load(queries + i * width));
  return Ints(-sums);
}

}  // namespace

std::atomic<bool> jaxops15_fuses_bytes = has_vnni();

ByteQueries::ByteQueries(const int32_t* rows, int count, int64_t words, bool fused)
    : words_(words),
      runs_(fused ? 1 : ceil_div(words, kRunWords)),
      width_(round_up(count, kLanes<float>)),
      fused_(fused),
      panels_(width_ * words),
      starts_(width_ * runs_) {
  const Window as_floats{{const_cast<int32_t*>(rows), DType::kFloat32}, words, count, int(words)};
  pack_transposed(as_floats, kPanelWidth<float>, reinterpret_cast<float*>(panels_.data()));
  for (int lane = 0, width; lane < width_; lane += width) {
    width = width_at(lane);
    for (int64_t run = 0; run < runs_; ++run) {
      for (int v = 0; v < width; v += kLanes<float>) {
        const int64_t done = run * kRunWords, left = std::min<int64_t>(kRunWords, words - done);
        const int32_t* first = &panels_[lane * words + done * width + v];
        store(&starts_[lane * runs_ + run * width + v],
              fused ? start_of<Fused>(first, words, width) : start_of<Narrow>(first, left, width));
      }
    }
  }
}

void ByteQueries::multiply(int lane, const int32_t* points, int count, int32_t* products) const {
  const bool wide = width_at(lane) > kLanes<float>;
  const auto run = fused_ ? (wide ? multiply_rows<Fused, kTileVectors> : multiply_rows<Fused, 1>)
                          : (wide ? multiply_rows<Narrow, kTileVectors> : multiply_rows<Narrow, 1>);
  run({panels_.data() + lane * words_, starts_.data() + lane * runs_, points, words_, products},
      count);
}

}  // namespace jaxops::cpu
