#include "cpu/rows/moves.h"

#include "cpu/rows/rows.h"
#include "cpu/vector.h"

namespace jaxops::cpu {
namespace {

// A transposition goes by squares of this side. Larger ones read longer runs, but leave the cache.
constexpr int64_t kSide = 64;

// to[c * to_step + r] = from[r * from_step + c]
template <class U>
void transpose_block(const U* from, int64_t from_step, int64_t height, int64_t width, U* to,
                     int64_t to_step) {
  int64_t tiled_height = 0, tiled_width = 0;
  if constexpr (sizeof(U) >= 4) {
    using T = std::conditional_t<sizeof(U) == 4, float, double>;
    constexpr int kTile = kLanes<T>;
    tiled_height = height / kTile * kTile, tiled_width = width / kTile * kTile;
    for (int64_t c = 0; c < tiled_width; c += kTile) {
      for (int64_t r = 0; r < tiled_height; r += kTile) {
        Pack<Vec<T>, kTile> tile;
        JAXOPS_UNROLL
        for (int i = 0; i < kTile; ++i) tile[i] = Vec<T>(load(from + (r + i) * from_step + c));
        transpose<T>(tile);
        JAXOPS_UNROLL
        for (int i = 0; i < kTile; ++i) store(to + (c + i) * to_step + r, Vec<U>(tile[i]));
      }
    }
  }
  for (int64_t c = tiled_width; c < width; ++c) {
    for (int64_t r = 0; r < height; ++r) to[c * to_step + r] = from[r * from_step + c];
  }
  for (int64_t r = tiled_height; r < height; ++r) {
    for (int64_t c = 0; c < tiled_width; ++c) to[c * to_step + r] = from[r * from_step + c];
  }
}

}  // namespace

void copy_strided(Buffer from, int64_t from_step, int64_t count, void* to, int64_t to_step) {
  visit_size(from.dtype, [&]<class U>(U) {
    const auto copy = [count](const U* __restrict source, int64_t source_step, U* __restrict target,
                              int64_t target_step) {
      for (int64_t i = 0; i < count; ++i) target[i * target_step] = source[i * source_step];
    };
    const U* source = static_cast<const U*>(from.data);
    U* target = static_cast<U*>(to);
    // With constant steps, the compiler makes vector loops.
    if (from_step == -1 && to_step == 1) return copy(source, -1, target, 1);
    if (from_step == 1 && to_step == -1) return copy(source + count - 1, -1, target - count + 1, 1);
    copy(source, from_step, target, to_step);
  });
}

template <class K>
void take(Buffer from, const K* positions, int64_t count, Buffer to) {
  visit_size(from.dtype, [=]<class U>(U) {
    const U* source = static_cast<const U*>(from.data);
    for (int64_t i = 0; i < count; ++i) static_cast<U*>(to.data)[i] = source[positions[i]];
  });
}

template <class K>
void write_integers(const K* from, int64_t count, Buffer to) {
  visit_size(to.dtype, [=]<class U>(U) { std::copy_n(from, count, static_cast<U*>(to.data)); });
}

Stage transposition(Buffer from, int64_t count, int64_t height, int64_t width, void* to,
                    std::shared_ptr<void> owner) {
  // A thin matrix has longer blocks, of the same area.
  const int64_t tall = std::min(height, kSide * std::max<int64_t>(kSide / width, 1));
  const int64_t wide = std::min(width, kSide * std::max<int64_t>(kSide / height, 1));
  const int64_t down = ceil_div(height, tall), blocks = down * ceil_div(width, wide);
  return for_each(count * blocks, tall * wide, 4, [=, owner = std::move(owner)](int64_t i) {
    const int64_t first = i / blocks * height * width;
    const int64_t r = i % down * tall, c = i % blocks / down * wide;
    visit_size(from.dtype, [&]<class U>(U) {
      transpose_block(static_cast<const U*>(from.data) + first + r * width + c, width,
                      std::min(tall, height - r), std::min(wide, width - c),
                      static_cast<U*>(to) + first + c * height + r, height);
    });
  });
}

template void take(Buffer, const int32_t*, int64_t, Buffer);
template void take(Buffer, const int64_t*, int64_t, Buffer);
template void write_integers(const int32_t*, int64_t, Buffer);
template void write_integers(const int64_t*, int64_t, Buffer);

}  // namespace jaxops::cpu
