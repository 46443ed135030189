#include "cpu/pairs/sieve/rounding.h"

#include <algorithm>
#include <cmath>

#include "cpu/pairs/unit_rows.h"
#include "cpu/plan.h"

namespace jaxops::cpu {
namespace {

using Words = Vec<uint32_t>;

// A row whose norm is beyond the inverse of this is unknown, and this much is added to every
// remainder. So no bound overflows, and none depends on what underflows.
constexpr float kLeastNorm = 0x1p-50f;
// Rounding adds at most half the root of 32 to a half run's norm.
constexpr float kHalfRunGrowth = 3;

constexpr int kRoundingTaskFeatures = 1 << 17;
// The centre is a median of three medians, and so on, of this many rows.
constexpr int kCentreRows = 81;

// Leaves the sum of `low`'s lanes in the lower lanes, and that of `high`'s in the others.
template <int kApart = kLanes<float> / 2>
JAXOPS_INLINE Floats two_sums(Floats low, Floats high) {
  if constexpr (kApart == kLanes<float> / 2) {
    constexpr auto kOwn = [](int i) -> unsigned { return i < kApart ? i : kLanes<float> + i; };
    constexpr auto kPartner = [](int i) -> unsigned { return i + kApart; };
    low = shuffle<kOwn>(low, high) + shuffle<kPartner>(low, high);
  } else {
    low += shuffle<[](int i) -> unsigned { return i ^ kApart; }>(low, low);
  }
  if constexpr (kApart > 1) return two_sums<kApart / 2>(low, low);
  return low;
}

}  // namespace

Rounder::Rounder(int64_t d, const float* centre, bool to_unit, Grain grain)
    : d_(d), words_(grain.words(d)), centre_(centre), to_unit_(to_unit), grain_(grain), slack_(d) {}

Strided<float> Rounder::in_float32(Matrix rows, int count) {
  if (rows.first.dtype != DType::kFloat32) staging_.resize(kLanes<float> * d_);
  return view(rows.window(0, count, 0, d_), staging_.data());
}

// NaN where the squares may have left float32's range.
Floats Rounder::unit_factors(Strided<float> rows, int count) const {
  float squares[kLanes<float>] = {};
  if (!to_unit_) return splat<Floats>(1);
  for (int r = 0; r < count; ++r) squares[r] = sum_of_squares(rows[r], d_);
  const Floats sums = load(squares);
  return (sums > kLeastNorm * kLeastNorm) & is_finite(sums) ? 1 / sqrt(sums) : quiet_nan<Floats>();
}

// Calls visit(first word, how many are left, the centred features of each of their parts).
template <int kParts, class Visit>
JAXOPS_INLINE void Rounder::for_each_word(const float* row, float factor, Visit visit) const {
  constexpr int kStep = kLanes<float>;
  const int64_t d = d_, words = words_;
  const float* const centre = centre_;
  const auto take = [&](int64_t i, int64_t left, auto count_from) JAXOPS_LAMBDA {
    Pack<Floats, kParts> features;
    JAXOPS_UNROLL
    for (int part = 0; part < kParts; ++part) {
      const int64_t k = part * words + i, count = count_from(k);
      features[part] = fma(load(row + k, count), splat<Floats>(factor), -load(centre + k, count));
    }
    visit(i, left, features);
  };
  int64_t i = 0;
  for (; i + kStep <= d - (kParts - 1) * words; i += kStep)
    take(i, kStep, [](int64_t) { return kLanes<float>; });
  for (; i < words; i += kStep)
    take(i, words - i, [&](int64_t k) { return std::clamp<int64_t>(d - k, 0, words - i); });
}

void Rounder::round(Matrix rows, int count, int64_t ahead, int32_t* words, Summary* summaries) {
  const auto run = grain_.per_word == 4 ? &Rounder::round_lanes<4> : &Rounder::round_lanes<2>;
  for (int r = 0; r < count; r += kLanes<float>) {
    const int some = std::min(kLanes<float>, count - r);
    (this->*run)(rows.from(r), some, ahead + count - r - some, words + r * words_, summaries + r);
  }
}

// A row's roots and quotients take a lane each, so that no pass over a row waits for them.
template <int kParts>
void Rounder::round_lanes(Matrix given, int count, int64_t ahead, int32_t* words,
                          Summary* summaries) {
  constexpr int kStep = kLanes<float>, kBits = 32 / kParts;
  using Features = Pack<Floats, kParts>;
  const Strided<float> rows = in_float32(given, count);
  const Floats factors = unit_factors(rows, count);
  // Each of the two passes fetches half of a later row, so that memory is never idle.
  const int bytes = size_of(given.first.dtype) * kParts / 2;
  const auto half_of_later = [&](int r, int half) {
    return static_cast<const char*>(given.row(r < ahead ? r + count : r).data) +
           half * words_ * bytes;
  };
  const auto fetch = [&](const char* half, int64_t i) JAXOPS_LAMBDA {
    __builtin_prefetch(half + i * bytes, 0, 2);
    if (kStep * kParts > 32) __builtin_prefetch(half + (i + kStep / 2) * bytes, 0, 2);
  };

  const float per_part = 1 / (grain_.most * grain_.most);
  const float half_run = grain_.longest_half_run - kHalfRunGrowth;
  const float per_half_run = 1 / (half_run * half_run);
  float squared_scales[kStep] = {};
  for (int r = 0; r < count; ++r) {
    Floats peak{}, longest{}, low{}, high{};
    const char* later = half_of_later(r, 0);
    for_each_word<kParts>(rows[r], factors[r], [&](int64_t i, int64_t, Features v) JAXOPS_LAMBDA {
      fetch(later, i);
      if constexpr (kParts == 2) {
        low = fma(v[0], v[0], low), high = fma(v[1], v[1], high);
      } else {
        for (int part = 0; part < kParts; ++part) v[part] *= v[part];
        peak = max(peak, max(max(v[0], v[1]), max(v[2], v[3])));
        if (!per_half_run) return;
        low += v[0] + v[1], high += v[2] + v[3];
        if ((i + kStep) % kRunWords == 0 || i + kStep >= words_)
          longest = max(longest, two_sums(low, high)), low = high = Floats{};
      }
    });
    const Floats needed = max(peak * per_part, longest * per_half_run);
    squared_scales[r] = kParts == 2 ? sum_of_lanes<float>(low + high) * per_part
                                    : range_of_lanes<float>({needed, needed})[1];
  }

  const Floats scales = sqrt(load(squared_scales)) * (1 + 0x1p-12f) + kLeastNorm * 0x1p-10f;
  const Floats inverses = 1 / scales;
  // A float of this size has an unsigned part in its lowest bits. Its other bits are known.
  constexpr float kShift = kRounder<float> + (1 << (kBits - 1));
  constexpr uint32_t kOnes = ~0u / ((1u << kBits) - 1);
  constexpr uint32_t kOtherBits = std::bit_cast<uint32_t>(kRounder<float>) * kOnes;
  const uint32_t signs = grain_.is_signed ? kOnes << (kBits - 1) : 0;
  float squares[kStep] = {}, remainders[kStep] = {};
  for (int r = 0; r < count; ++r) {
    const Floats scale = splat<Floats>(scales[r]), inverse = splat<Floats>(inverses[r]);
    Pack<Floats, 2> square{}, remainder{};
    const char* later = half_of_later(r, 1);
    int32_t* const to = words + r * words_;
    const auto put = [&](int64_t i, int64_t left, Features v) JAXOPS_LAMBDA {
      fetch(later, i);
      Words word = Words{} - kOtherBits;
      JAXOPS_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Floats shifted = fma(v[part], inverse, splat<Floats>(kShift));
        const Floats whole = shifted - kShift, rest = fma(whole, -scale, v[part]);
        square[part % 2] = fma(whole, whole, square[part % 2]);
        remainder[part % 2] = fma(rest, rest, remainder[part % 2]);
        word += to_bits(shifted) << kBits * part;
      }
      store(to + i, Vec<int32_t>(word ^ signs), left);
    };
    for_each_word<kParts>(rows[r], factors[r], put);
    const Floats sums = two_sums(square[0] + square[1], remainder[0] + remainder[1]);
    squares[r] = sums[0], remainders[r] = sums[kStep - 1];
  }

  const Floats norms = sqrt(load(squares)) * scales;
  const Floats moved =
      sqrt(load(remainders)) * 1.01f + (norms + float(to_unit_)) * slack_.distance + kLeastNorm;
  for (int r = 0; r < count; ++r) {
    const bool is_known = norms[r] + moved[r] < 1 / kLeastNorm;
    summaries[r] = is_known ? Summary{scales[r], norms[r], moved[r]} : Summary{0, 0, INFINITY};
  }
}

bool Rounder::describes(Buffer given, const int32_t* words, Summary summary) {
  if (summary.moved == INFINITY) return true;
  const Strided<float> row = in_float32({given, d_}, 1);
  Floats square{}, remainder{};
  const auto compare = [&](int64_t i, int64_t left, Pack<Floats, 4> v) {
    const auto word = load(words + i, left), is_there = lane_numbers<int32_t>() < int32_t(left);
    for (int part = 0; part < 4; ++part) {
      const auto byte = is_there ? (word >> 8 * part & 255) - 128 : 0;
      const Floats whole = __builtin_convertvector(byte, Floats);
      const Floats rest = v[part] - whole * summary.scale;
      square += whole * whole, remainder += rest * rest;
    }
  };
  for_each_word<4>(row[0], unit_factors(row, 1)[0], compare);
  const float norm = std::sqrt(sum_of_lanes<float>(square)) * summary.scale;
  return std::sqrt(sum_of_lanes<float>(remainder)) <= summary.moved &&
         std::abs(norm - summary.norm) <= norm * slack_.square;
}

void find_centre(Matrix points, const uint8_t* present, int64_t m, int64_t d, bool to_unit,
                 float* centre) {
  std::vector<float> sample;
  int count = 0;
  for (int64_t s = 0; s < kCentreRows; ++s) {
    const uint8_t* end = present + m * (s + 1) / kCentreRows;
    const uint8_t* found = std::find(present + m * s / kCentreRows, end, 1);
    if (found == end) continue;
    sample.resize((count + 1) * d);
    const Buffer row = points.row(found - present);
    float* to = &sample[count * d];
    to_unit ? make_unit(row, d, to) : read(row, d, to);
    count += is_finite(sum_of_squares(to, d));
  }
  for (; count >= 3; count /= 3) {
    const int64_t third = count / 3 * d;
    for (int64_t k = 0; k < third; ++k) {
      const float a = sample[k], b = sample[k + third], c = sample[k + 2 * third];
      sample[k] = std::max(std::min(a, b), std::min(std::max(a, b), c));
    }
  }
  count ? std::copy_n(sample.data(), d, centre) : std::fill_n(centre, d, 0);
}

Stage rounding_stage(int64_t sets, int64_t m, int64_t d, bool to_unit,
                     std::function<RoundedSet(int64_t)> set_at) {
  const int64_t share = round_up(ceil_div(kRoundingTaskFeatures, d), kLanes<float>);
  const int64_t runs = ceil_div(m, share);
  const auto run = [=](int64_t task) {
    const int64_t first = task % runs * share;
    const RoundedSet set = set_at(task / runs);
    Rounder(d, set.centre, to_unit, kPointBytes)
        .round(set.rows.from(first), std::min(share, m - first), 0, set.words + first * words_of(d),
               set.summaries + first);
  };
  return {sets * runs, sets * m * (40 + 16.0 * d / kLanes<float>), run};
}

Job plan(const RoundingProblem& problem) {
  const auto set_at = [=](int64_t set) {
    return RoundedSet::of(Batch{}.moved(problem.batches, set), problem.points, problem.rounded);
  };
  return {rounding_stage(volume(problem.batches), problem.m, problem.d, problem.to_unit, set_at)};
}

}  // namespace jaxops::cpu
