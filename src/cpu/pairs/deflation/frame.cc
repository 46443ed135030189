#include "cpu/pairs/deflation/frame.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace jaxops::cpu {

namespace {

// The rows that a frame is fitted to, and those of each side that it is then tried on.
constexpr int kFitted = 48, kTried = 32, kSampled = kFitted + 2 * kTried;
// A rough direction does nearly as well as the best one.
constexpr int kPowerSteps = 3;
// The rows that are tried for a place in the sample. More would see through more padding.
constexpr int kMostDraws = 16;

// Of term(vector's first element), over whole vectors.
template <class T>
JAXOPS_INLINE T sum_over(int size, auto term) {
  Vec<T> even{}, odd{};
  for (int k = 0; k < size; k += 2 * kLanes<T>) even += term(k), odd += term(k + kLanes<T>);
  return sum_of_lanes<T>(even + odd);
}
template <class T>
T dot(const T* a, const T* b, int size) {
  return sum_over<T>(size, [&](int k) { return load(a + k) * load(b + k); });
}
template <class T>
void add_multiple(T factor, const T* from, int size, T* to) {
  for (int k = 0; k < size; k += kLanes<T>)
    store(to + k, fma(splat<Vec<T>>(factor), load(from + k), load(to + k)));
}

struct Sample {
  int stride;
  std::vector<float> values;

  float* operator[](int i) { return &values[i * stride]; }
  bool is_finite(int i) { return square_between(i, i) == 0; }
  // NaN becomes infinity.
  float square_between(int i, int j) {
    const float *a = (*this)[i], *b = (*this)[j];
    const auto term = [&](int k) {
      return (load(a + k) - load(b + k)) * (load(a + k) - load(b + k));
    };
    return min(sum_over<float>(stride, term), infinity<float>());
  }
};

}  // namespace

Frame::Frame(Matrix rows, int64_t count, Matrix others, int64_t other_count, int d,
             const Prices& prices)
    : d_(d), stride_(round_up(d, 2 * kLanes<float>)), centre_(stride_), price_(INFINITY) {
  Sample sample{stride_, std::vector<float>(kSampled * stride_)};
  // Golden steps fall in with no period of the data. A row that is not finite, such as padding,
  // needs few repairs or none, and so says nothing about the price.
  for (int i = 0; i < kSampled; ++i) {
    const bool own = i < kFitted + kTried;
    for (int draw = 0; draw == 0 || (draw < kMostDraws && !sample.is_finite(i)); ++draw) {
      const double place = std::fmod((i + draw * kSampled) * std::numbers::phi, 1);
      read(own ? rows.row(place * count) : others.row(place * other_count), d, sample[i]);
    }
  }

  // A row that is far from most of a few others is an outlier, and has no say.
  float spreads[kFitted], sorted[kFitted];
  for (int i = 0; i < kFitted; ++i) {
    float squares[3];
    for (int k = 0; k < 3; ++k) squares[k] = sample.square_between(i, (i + k + 1) % kFitted);
    std::ranges::sort(squares), sorted[i] = spreads[i] = squares[1];
  }
  std::ranges::sort(sorted);
  const float typical = sorted[3 * kFitted / 4];
  if (!(typical > 0x1p-60f && typical < 0x1p80f)) return;
  const auto counts = [&](int i) { return spreads[i] <= 64 * typical; };
  const float share =
      1.f / std::ranges::count_if(sorted, [&](float s) { return s <= 64 * typical; });
  for (int i = 0; i < kFitted; ++i) {
    if (counts(i)) add_multiple(share, sample[i], stride_, centre_.data());
  }
  // A centre of few digits keeps small integers exact.
  const float grid = std::ldexp(1.f, std::ilogb(typical / d) / 2 - 3);
  for (float& value : centre_) value -= std::remainder(value, grid);

  const float unit = 1 / std::sqrt(typical);
  for (int i = 0; i < kSampled; ++i) {
    for (int k = 0; k < stride_; ++k)
      sample[i][k] = i >= kFitted || counts(i) ? (sample[i][k] - centre_[k]) * unit : 0;
  }
  float squares[kTried][kTried], rests[kSampled];
  for (int i = 0; i < kTried * kTried; ++i)
    squares[i / kTried][i % kTried] =
        sample.square_between(kFitted + i / kTried, kFitted + kTried + i % kTried);

  std::vector<float> towards(stride_), next(stride_);
  int best = 0;
  for (int r = 0;; ++r) {
    for (int i = 0; i < kSampled; ++i) rests[i] = dot(sample[i], sample[i], stride_);
    int close = 0;
    for (int i = 0; i < kTried; ++i) {
      for (int j = 0; j < kTried; ++j) {
        const float both = rests[kFitted + i] + rests[kFitted + kTried + j];
        close += !(squares[i][j] > prices.threshold * both + 0x1p-40f);
      }
    }
    const double without_repairs = prices.products + r * prices.direction;
    const double price = without_repairs + prices.repair * close / (kTried * kTried);
    if (price < price_) price_ = price, best = r;
    if (r == kMostDirections || without_repairs + prices.direction >= price_) break;

    std::copy_n(sample[std::max_element(rests, rests + kFitted) - rests], stride_, towards.data());
    for (int step = 0; step < kPowerSteps; ++step, std::swap(towards, next)) {
      const float length = std::sqrt(dot(towards.data(), towards.data(), stride_));
      std::ranges::fill(next, 0);
      for (int i = 0; i < kFitted; ++i)
        add_multiple(dot(sample[i], towards.data(), stride_) / length, sample[i], stride_,
                     next.data());
    }
    if (!add_direction(towards.data())) break;
    std::copy_n(direction(r), stride_, towards.data());
    for (int i = 0; i < kSampled; ++i)
      add_multiple(-dot(sample[i], towards.data(), stride_), towards.data(), stride_, sample[i]);
  }
  basis_.resize(best * stride_);
}

// Twice is enough for Gram and Schmidt, unless nearly nothing is left the first time.
bool Frame::add_direction(const float* towards) {
  std::vector<double> own(towards, towards + stride_);
  for (int turn = 0; turn < 3; ++turn) {
    for (int r = 0; turn && r < directions(); ++r)
      add_multiple(-dot(own.data(), direction(r), stride_), direction(r), stride_, own.data());
    const double length = std::sqrt(dot(own.data(), own.data(), stride_));
    if (!(length > (turn ? 0.1 : 0) && length < INFINITY)) return false;
    for (double& value : own) value /= length;
  }
  basis_.insert(basis_.end(), own.begin(), own.end());
  return true;
}

float Frame::split(Buffer row, float* rest, float* coordinates) const {
  constexpr int kStep = kLanes<double>;
  const int count = directions();
  const float* values = view(row, d_, rest);
  alignas(64) double wide[kMostFeatures];
  for (int k = 0; count && k < stride_; k += kStep)
    store(wide + k, load_wide(values + k, std::max(d_ - k, 0)) - load_as_double(&centre_[k]));
  const float square = sum_over<float>(stride_, [&](int k) {
    const Vec<float> centred = load(values + k, std::max(d_ - k, 0)) - load(&centre_[k]);
    return store(rest + k, centred), centred * centred;
  });
  if (!(square < 0x1p100f)) {
    std::fill_n(rest, stride_, 0), std::fill_n(coordinates, 2 * count, 0);
    return quiet_nan<float>();
  }

  double along[kMostDirections];
  for (int r = 0; r < count; ++r) {
    along[r] = dot(wide, direction(r), stride_);
    coordinates[2 * r] = along[r], coordinates[2 * r + 1] = along[r] - coordinates[2 * r];
  }
  for (int k = 0; count && k < stride_; k += 4 * kStep) {
    Pack<Vec<double>, 4> left;
    for (int v = 0; v < 4; ++v) left[v] = load(wide + k + v * kStep);
    for (int r = 0; r < count; ++r) {
      for (int v = 0; v < 4; ++v)
        left[v] = fma(splat<Vec<double>>(-along[r]), load(direction(r) + k + v * kStep), left[v]);
    }
    for (int v = 0; v < 4; ++v) store_wide(rest + k + v * kStep, left[v], kStep);
  }
  // Two floats hold 48 bits, each sum in float64 may lose d roundings, and products may underflow.
  return std::sqrt(square) * (0x1p-22f + d_ * 0x1p-27f) + d_ * 0x1p-51f;
}

}  // namespace jaxops::cpu
