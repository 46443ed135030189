#include "common/pairwise_problem.h"

#include <algorithm>
#include <array>

#include "common/check.h"
#include "ops/metric_list.h"

namespace jaxops {
namespace {

using P = PairwiseProblem;
using enum P::Kind;
using enum P::Role;

// An array of a call, and a letter for each of its last dimensions. A digit is that size.
struct Slot {
  P::Role role;
  std::string_view core;
};

struct Layout {
  std::vector<Slot> operands, results;
  bool may_be_weighted = true;  // By one more operand.
};

Layout layout_of(P::Kind kind) {
  const Slot x{kX, "nd"}, y{kY, "md"}, distances{kResidual, "nm"};
  const Slot queries{kX, "ne"}, points{kY, "mf"}, totals{kTotals, "n2"};
  const std::vector<Slot> pulled_sum{{kSeed, "nc"}, queries, points, {kResidual, "nc"}, totals};
  switch (kind) {
    case kDistances:
      return {{x, y}, {{kResult, "nm"}}};
    case kVjpX:
    case kVjpY:
      return {{{kSeed, "nm"}, x, y, distances}, {{kResult, kind == kVjpX ? "nd" : "md"}}, false};
    case kJvpX:
    case kJvpY:
      return {{{kSeed, kind == kJvpX ? "nd" : "md"}, x, y, distances}, {{kResult, "nm"}}, false};
    case kPaired:
      return {{{kX, "1d"}, {kY, "1d"}}, {{kResult, "11"}}};
    case kCondensed:
      return {{x, {kY, "nd"}}, {{kResult, "t"}}};
    case kNeighbours:
      return {{x, y, {P::kMask, "m"}, {P::kExcluded, "n"}}, {{kResult, "nk"}, {P::kIndices, "nk"}}};
    case kKernelSum:
      return {{queries, points}, {{kResult, "nc"}, totals}};
    case kKernelVjpX:
      return {pulled_sum, {{kResult, "ne"}}};
    case kKernelVjpY:
      return {pulled_sum, {{kResult, "mf"}}};
    case kKernelVjpW:
      return {pulled_sum, {{kResult, "nd"}}};
    case kToSquare:  // The second operand is there for its shape.
      return {{{kX, "t"}, {kY, "n"}}, {{kResult, "nn"}}, false};
    default:
      return {{{kX, "nn"}}, {{kResult, "t"}}, false};
  }
}

bool is_kernel_sum(P::Kind kind) { return kind >= kKernelSum && kind <= kKernelVjpW; }
bool is_squareform(P::Kind kind) { return kind >= kToSquare; }
bool is_derivative(P::Kind kind) { return kind >= kVjpX && kind <= kJvpY; }
bool is_kernel_vjp(P::Kind kind) { return is_kernel_sum(kind) && kind != kKernelSum; }

size_t index_of(std::string_view name, std::span<const std::string_view> names) {
  return name.empty() ? names.size() : std::ranges::find(names, name) - names.begin();
}

size_t choice(const Call& call, std::string_view attribute,
              std::initializer_list<std::string_view> names) {
  const std::string_view name = call.attributes.text(attribute);
  const size_t index = index_of(name, names);
  check(index < names.size(), "unknown ", attribute, " \"", name, "\"");
  return index;
}

class Parser {
 public:
  Parser(P::Kind kind, const Call& call) : call_(call) {
    problem_.kind = kind;
    Layout layout = layout_of(kind);
    if (kind == kKernelVjpW ||
        (layout.may_be_weighted && call.operands.size() == layout.operands.size() + 1)) {
      layout.operands.push_back({kWeights, "1d"});
    }
    call.expect(layout.operands.size(), layout.results.size());
    for (size_t i = 0; i < call.operands.size(); ++i) place(layout.operands[i], call.operands[i]);
    for (size_t i = 0; i < call.results.size(); ++i) place(layout.results[i], call.results[i]);
  }

  std::optional<P> parse() {
    if (is_squareform(problem_.kind)) {
      check(dtype(kX) == dtype(kResult), "the operand and the result must have one dtype");
    } else {
      read_dtypes();
      read_metric();
    }
    read_sizes();
    read_batches();
    if (problem_.result_size == 0) return std::nullopt;
    return problem_;
  }

 private:
  void place(Slot slot, const Array& array) {
    check(array.shape.size() >= slot.core.size(), "expected ",
          slot.core.size() == 2 ? "matrices" : "vectors", ", got shape ", array.shape);
    cores_[slot.role] = slot.core, shapes_[slot.role] = array.shape;
    problem_.arrays[slot.role] = array.buffer;
  }
  bool has(int role) const { return !cores_[role].empty(); }
  DType& dtype(int role) { return problem_.arrays[role].dtype; }

  void read_dtypes() {
    const P::Kind kind = problem_.kind;
    const DType compute = dtype(kResult) == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
    const DType word = compute == DType::kFloat64 ? DType::kUInt64 : DType::kUInt32;
    words_ = dtype(kX) == word && dtype(kY) == word;
    if (words_) dtype(kX) = dtype(kY) = compute;

    const auto is_index = [](DType t) { return t == DType::kInt32 || t == DType::kInt64; };
    std::vector<Array> floating;
    for (int role = 0; role < P::kRoles; ++role) {
      if (!has(role)) continue;
      if (kind == kNeighbours && role == P::kMask) {
        check(dtype(role) == DType::kBool, "the mask must be boolean");
      } else if (kind == kNeighbours && (role == P::kExcluded || role == P::kIndices)) {
        check(is_index(dtype(role)), "indices must be int32 or int64");
      } else {
        check(is_floating(dtype(role)), "expected floating dtypes");
        const bool unrounded = is_kernel_sum(kind) || role == kResidual || role == kWeights ||
                               (kind == kNeighbours && role == kResult);
        check(!unrounded || dtype(role) == compute,
              "distances, weights and the arrays of a kernel sum must all be float32 or float64");
        floating.push_back({problem_.arrays[role], {}});
      }
    }
    problem_.compute = compute_type(floating, call_.results[0]);
  }

  void read_metric() {
    const P::Kind kind = problem_.kind;
    std::string_view name = call_.attributes.text("metric");
    problem_.p = call_.attributes.number("p");
    bool for_weights = kind == kKernelVjpW;
    if (constexpr std::string_view kSuffix = "_weights";
        (kind == kVjpX || kind == kJvpX) && name.ends_with(kSuffix)) {
      for_weights = true, name.remove_suffix(kSuffix.size());
    }
    if (!is_derivative(kind)) {
      problem_.distance = find<DistancesOf<float>>(name, has(kWeights), false);
      check(problem_.distance < DistancesOf<float>::kSize, "no kernel has metric \"", name,
            "\" with p = ", problem_.p, " for these operands");
    }
    if (is_derivative(kind) || is_kernel_vjp(kind)) {
      problem_.slope = find<SlopesOf<float>>(name, false, for_weights);
      check(problem_.slope < SlopesOf<float>::kSize, "metric \"", name, "\" with p = ", problem_.p,
            " has no derivative");
    }
    if (!is_kernel_sum(kind)) return;
    constexpr Profile<double> kProfiles[] = {{0, 0}, {1, 0}, {1, 1.0 / 3}};
    problem_.profile = kProfiles[choice(call_, "kernel", {"exp", "matern32", "matern52"})];
    problem_.reduction = Reduction(choice(call_, "reduction", {"logsumexp", "sum", "mean"}));
  }

  template <class Metrics>
  size_t find(std::string_view name, bool weighted, bool for_weights) {
    size_t found = Metrics::kSize;
    for (size_t i = 0; i < found; ++i) {
      Metrics::visit(i, [&]<class Metric>(std::type_identity<Metric>) {
        const size_t variant = index_of(name, Metric::kNames);
        if (variant < std::size(Metric::kNames) && Metric::accepts(problem_.p) &&
            TakesWeights<Metric> == weighted && TakesWords<Metric> == words_ &&
            ForWeights<Metric> == for_weights &&
            (kInKernelSums<Metric> || !is_kernel_sum(problem_.kind))) {
          found = i, problem_.variant = variant;
        }
      });
    }
    return found;
  }

  // The rows settle the sizes, and whatever else follows from those.
  void read_sizes() {
    // By letter. A map's allocations would show in a small call.
    std::array<int64_t, 128> sizes;
    sizes.fill(-1);
    sizes['1'] = 1, sizes['2'] = 2;
    const auto learn = [&](int role) {
      const Shape core = shapes_[role].last(cores_[role].size());
      for (size_t i = 0; i < core.size(); ++i) {
        if (int64_t& size = sizes[cores_[role][i]]; size < 0) size = core[i];
      }
    };
    learn(kX), learn(kY);
    const P::Kind kind = problem_.kind;
    if (kind == kCondensed || is_squareform(kind)) {
      check(sizes['n'] <= INT32_MAX, "too many rows for their pairs to be counted");
      sizes['t'] = condensed_start(sizes['n'], sizes['n']), sizes['m'] = sizes['n'];
    }
    if (kind == kPaired) sizes['n'] = sizes['m'] = 1;
    if (is_kernel_sum(kind)) {
      const int64_t values = sizes['f'] - sizes['e'];
      const bool logarithm = problem_.reduction == Reduction::kLogSumExp;
      check(sizes['e'] > 0, "rows of x must end in their scale");
      check(logarithm ? values == 0 : values > 0,
            "rows of y must end in their log-weight and, unless this is a logsumexp, some values");
      sizes['d'] = sizes['e'] - 1, sizes['c'] = logarithm ? 1 : values;
    }
    learn(kResult);
    if (kind == kNeighbours) {
      check(sizes['k'] <= sizes['m'], "cannot find ", sizes['k'], " neighbours among ", sizes['m'],
            " points");
      check(dtype(P::kIndices) == DType::kInt64 || sizes['m'] <= INT32_MAX,
            "too many points for int32 indices");
    }

    for (int role = 0; role < P::kRoles; ++role) {
      int64_t core[2];
      const Shape expected(core, cores_[role].size());
      std::ranges::transform(cores_[role], core, [&](char letter) { return sizes[letter]; });
      check(std::ranges::equal(shapes_[role].last(expected.size()), expected),
            "expected a shape that ends in ", expected, ", got ", shapes_[role]);
    }
    std::ranges::replace(sizes, -1, 0);
    problem_.n = sizes['n'], problem_.m = sizes['m'], problem_.d = sizes['d'];
    problem_.k = sizes['k'], problem_.channels = sizes['c'];
    problem_.x_width = is_kernel_sum(kind) ? sizes['e'] : problem_.d;
    problem_.y_width = is_kernel_sum(kind) ? sizes['f'] : problem_.d;
    problem_.result_size = element_count(shapes_[kResult]);
  }

  void read_batches() {
    const P::Kind kind = problem_.kind;
    const auto batch_shape = [&](int role) {
      return shapes_[role].first(shapes_[role].size() - cores_[role].size());
    };
    const std::vector<int64_t> ones(batch_shape(kX).size(), 1);
    std::vector<Shape> shapes, of_operands;
    std::array<int64_t, P::kRoles> units;
    // How far a row of x moves each array.
    Axis rows{problem_.n, std::vector<int64_t>(P::kRoles)};
    shapes.reserve(P::kRoles), of_operands.reserve(P::kRoles);
    const bool two_results = call_.results.size() == 2;
    for (int role = 0; role < P::kRoles; ++role) {
      const Shape core = shapes_[role].last(cores_[role].size());
      shapes.push_back(has(role) ? batch_shape(role) : Shape(ones));
      if (role != kResult && !(two_results && role == kTotals))
        of_operands.push_back(shapes.back());
      units[role] = element_count(core);
      if (cores_[role].starts_with('n')) rows.strides[role] = element_count(core.subspan(1));
    }
    const Axes batches = broadcast(shapes, units);
    check_spanned(of_operands, shapes[kResult]);
    const bool may_sum = kind == kVjpX || kind == kVjpY || is_kernel_vjp(kind);
    for (size_t i = 0; !may_sum && i < batches.size(); ++i) {
      check(shapes[kResult][i] == batches[i].size &&
                (!two_results || shapes[kTotals][i] == batches[i].size),
            "dimension ", i, " of each result must be ", batches[i].size);
    }

    problem_.batches = collapse(batches);
    const bool any_rows = kind != kPaired && kind != kCondensed && !is_squareform(kind);
    if (any_rows && problem_.n > 0 && !problem_.batches.empty() &&
        continues(problem_.batches.back(), rows)) {
      problem_.n *= problem_.batches.back().size;
      problem_.batches.pop_back();
    }
  }

  const Call& call_;
  P problem_{};
  std::array<std::string_view, P::kRoles> cores_;
  std::array<Shape, P::kRoles> shapes_;
  bool words_ = false;
};

}  // namespace

std::optional<PairwiseProblem> pairwise_problem(size_t target, const Call& call) {
  return Parser(P::Kind(target), call).parse();
}

}  // namespace jaxops
