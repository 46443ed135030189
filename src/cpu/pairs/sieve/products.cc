#include "cpu/pairs/sieve/products.h"

#ifdef __AVX2__
#include <cpuid.h>
#endif

#if defined(__AVX512F__)
#define JAXOPS_VNNI ""
#elif defined(__AVX2__)
#define JAXOPS_VNNI "%{vex%} "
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

// Each lane holds two 16-bit integers. This gives the sum of their products.
JAXOPS_INLINE Ints paired_products(Ints a, Ints b) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(a), __m512i(b)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(a), __m256i(b)));
#elif defined(__x86_64__)
  return Ints(_mm_madd_epi16(__m128i(a), __m128i(b)));
#else
  const auto low = [](Ints v) { return Ints(Vec<uint32_t>(v) << 16) >> 16; };
  return (a >> 16) * (b >> 16) + low(a) * low(b);
#endif
}

// With 16 registers, GCC would copy half of the sums at every step.
template <class Sums>
JAXOPS_INLINE Sums added_in_place(Sums sums, Sums terms) {
#ifdef __AVX2__
  if constexpr (sizeof sums[0] == 2) {
    asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(terms));
  } else {
    asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(terms));
  }
  return sums;
#else
  return in_register(sums + terms);
#endif
}

// The ways to add up products. Each has sums that take in a run of words, and are then `widened`.
// Bytes are unsigned in a point, and signed in a query.
template <bool kOfShorts>
struct Fused {
  using Sums = Ints;
  static constexpr bool kWraps = false;

  // In assembly, since the library must also run where the instruction is missing.
  static JAXOPS_INLINE Sums add(Sums sums, [[maybe_unused]] Ints point,
                                [[maybe_unused]] Ints queries) {
#ifdef JAXOPS_VNNI
    if constexpr (kOfShorts) {
      asm(JAXOPS_VNNI "vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(point), "v"(queries));
    } else {
      asm(JAXOPS_VNNI "vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(point), "v"(queries));
    }
#endif
    return sums;
  }
  static JAXOPS_INLINE Ints widened(Sums sums) { return sums; }
};

struct Paired {
  using Sums = Ints;
  static constexpr bool kWraps = false;

  static JAXOPS_INLINE Sums add(Sums sums, Ints point, Ints queries) {
    return added_in_place(sums, paired_products(point, queries));
  }
  static JAXOPS_INLINE Ints widened(Sums sums) { return sums; }
};

// A half run's sum fits in 16 bits, however its partial sums wrap around.
struct Narrow {
  using Sums = Shorts;
  static constexpr bool kWraps = true;

  static JAXOPS_INLINE Sums add(Sums sums, Ints point, Ints queries) {
#if defined(__AVX512F__)
    const auto terms = Shorts(_mm512_maddubs_epi16(__m512i(point), __m512i(queries)));
#elif defined(__AVX2__)
    const auto terms = Shorts(_mm256_maddubs_epi16(__m256i(point), __m256i(queries)));
#else
    using Signed = Vec<int16_t>;
    const Shorts terms = (Shorts(point) & 255) * Shorts(Signed(Shorts(queries) << 8) >> 8) +
                         (Shorts(point) >> 8) * Shorts(Signed(queries) >> 8);
#endif
    return added_in_place(sums, terms);
  }
  static JAXOPS_INLINE Ints widened(Sums sums) {
    return paired_products(Ints(sums), Ints{} + 0x00010001);
  }
};

struct ProductTile {
  const int32_t *queries, *starts, *points;
  int64_t words;
  int32_t* products;
};

// How many tiles ahead the points are fetched. Rows that are read side by side look like no stream
// to the processor.
constexpr int kTilesAhead = 3;

template <class Way, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const ProductTile& tile) {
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
void multiply_rows(ProductTile tile, int count) {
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

double Arithmetic::instructions() const {
#ifdef __x86_64__
  return fused ? 1 : of_shorts || kLanes<float> > 4 ? 1.8 : 4;
#else
  return of_shorts ? 8 : 3;
#endif
}

RoundedQueries::RoundedQueries(const int32_t* rows, int count, int64_t words, Arithmetic arithmetic)
    : words_(words),
      runs_(arithmetic.fused || arithmetic.of_shorts ? 1 : ceil_div(words, kRunWords)),
      width_(round_up(count, kLanes<float>)),
      arithmetic_(arithmetic),
      panels_(width_ * words),
      starts_(width_ * runs_) {
  const Window as_floats{{const_cast<int32_t*>(rows), DType::kFloat32}, words, count, int(words)};
  pack_transposed(as_floats, kPanelWidth<float>, reinterpret_cast<float*>(panels_.data()));
  if (arithmetic.of_shorts) return;
  for (int lane = 0, width; lane < width_; lane += width) {
    width = width_at(lane);
    for (int64_t run = 0; run < runs_; ++run) {
      for (int v = 0; v < width; v += kLanes<float>) {
        const int64_t done = run * kRunWords, left = std::min<int64_t>(kRunWords, words - done);
        const int32_t* first = &panels_[lane * words + done * width + v];
        store(&starts_[lane * runs_ + run * width + v],
              arithmetic.fused ? start_of<Fused<false>>(first, words, width)
                               : start_of<Narrow>(first, left, width));
      }
    }
  }
}

void RoundedQueries::multiply(int lane, const int32_t* points, int count, int32_t* products) const {
  const ProductTile tile{panels_.data() + lane * words_, starts_.data() + lane * runs_, points,
                         words_, products};
  const auto by = [&]<class Way>(Way) {
    width_at(lane) > kLanes<float> ? multiply_rows<Way, kTileVectors>(tile, count)
                                   : multiply_rows<Way, 1>(tile, count);
  };
  if (arithmetic_.of_shorts) return arithmetic_.fused ? by(Fused<true>{}) : by(Paired{});
  arithmetic_.fused ? by(Fused<false>{}) : by(Narrow{});
}

}  // namespace jaxops::cpu
