#include "targets/reader.h"

#include <algorithm>
#include <cctype>

#include "common/check.h"

namespace jaxops {
namespace {

size_t index_of(std::string_view name, std::span<const std::string_view> names) {
  return name.empty() ? names.size() : std::ranges::find(names, name) - names.begin();
}

// The first metric that has the name, accepts the order and is `wanted`, or the list's size.
template <class Metrics, class Wanted>
size_t find_metric(std::string_view name, MetricOptions& options, Wanted wanted) {
  size_t found = Metrics::kSize;
  for (size_t i = 0; i < found; ++i) {
    Metrics::visit(i, [&]<class Metric>(std::type_identity<Metric> metric) {
      const size_t variant = index_of(name, Metric::kNames);
      if (variant < std::size(Metric::kNames) && Metric::accepts(options.p) && wanted(metric))
        found = i, options.variant = variant;
    });
  }
  return found;
}

}  // namespace

size_t choice(const Call& call, std::string_view attribute,
              std::initializer_list<std::string_view> names) {
  const std::string_view name = call.attributes.text(attribute);
  const size_t index = index_of(name, names);
  check(index < names.size(), "unknown ", attribute, " \"", name, "\"");
  return index;
}

Reader::Reader(const Call& call, size_t operands, size_t results, bool may_be_weighted)
    : call_(call), weighted_(may_be_weighted && call.operands.size() == operands + 1) {
  call.expect(operands + weighted_, results);
  compute_ = call.results[0].buffer.dtype == DType::kFloat64 ? DType::kFloat64 : DType::kFloat32;
  sizes_.fill(-1);
  sizes_['1'] = 1, sizes_['2'] = 2, sizes_['3'] = 3, sizes_['4'] = 4;
}

Operand Reader::operand(size_t index, std::string_view core, Type type) {
  return read(call_.operands[index], core, type);
}

Operand Reader::result(size_t index, std::string_view core, Type type) {
  is_result_[slots_] = true;
  return read(call_.results[index], core, type);
}

Operand Reader::total(size_t index, std::string_view core, Type type) {
  is_total_[slots_] = true;
  return result(index, core, type);
}

Operand Reader::read(const Array& array, std::string_view core, Type type) {
  check(array.shape.size() >= core.size(), "expected ", core.size() > 1 ? "matrices" : "vectors",
        ", got shape ", array.shape);
  const Shape shape = array.shape.last(core.size());
  const bool repeats = std::isupper(core[0]) && shape[0] == 1;
  int64_t wanted[3];
  for (size_t i = 0; i < core.size(); ++i) {
    int64_t& size = sizes_[std::tolower(core[i])];
    if (size < 0) size = shape[i];
    wanted[i] = i == 0 && repeats ? 1 : size;
  }
  const Shape expected(wanted, core.size());
  check(std::ranges::equal(shape, expected), "expected a shape that ends in ", expected, ", got ",
        array.shape);

  const DType dtype = array.buffer.dtype;
  check(type != kBoolean || dtype == DType::kBool, "the mask must be boolean");
  check(type != kIndex || dtype == DType::kInt32 || dtype == DType::kInt64,
        "indices must be int32 or int64");
  check(type != kInt32 || dtype == DType::kInt32,
        "the words of an index, and a tree's indices and shifts, must be int32");
  check(type != kWord || dtype == word(), "expected unsigned words of the result's size");
  if (type == kFloating || type == kCompute) {
    check(is_floating(dtype), "expected floating dtypes");
    check((dtype == DType::kFloat64) == (compute_ == DType::kFloat64),
          "an operand and the result must both be float64, or neither");
    check(type == kFloating || dtype == compute_,
          "distances, weights and the arrays of a kernel sum must all be float32 or float64");
  }

  batch_shapes_[slots_] = array.shape.first(array.shape.size() - core.size());
  units_[slots_] = element_count(shape);
  const Buffer first{array.buffer.data, type == kWord ? compute_ : dtype};
  return {first, repeats ? 0 : element_count(shape.subspan(1)), slots_++};
}

void Reader::rows(PairProblem& problem, size_t first, std::string_view x_core,
                  std::string_view y_core, Type type) {
  words_ = call_.operands[first].buffer.dtype == word() &&
           call_.operands[first + 1].buffer.dtype == word();
  problem.x = operand(first, x_core, words_ ? kWord : type);
  problem.y = operand(first + 1, y_core, words_ ? kWord : type);
  if (weighted_) problem.weights = operand(call_.operands.size() - 1, "1d", kCompute);
  problem.compute = compute_;
  problem.by_differences = call_.attributes.has("by_differences");
  problem.n = size(x_core[0]), problem.m = size(y_core[0]), problem.d = size('d');
  problem.metric.options = {call_.attributes.number("p"), problem.d};
}

Exclusions Reader::exclusions(PairProblem& problem, size_t index) {
  if (!call_.attributes.flag("exclusions")) return {operand(index, "N", kIndex)};
  const Operand rows = operand(index, "Nx", kIndex);
  const bool has_spans = call_.attributes.flag("spans");
  const int64_t columns = size('x') - 2 * has_spans;
  check(columns > 0, "each query needs a column for a point to leave out");
  if (has_spans) problem.spans = {rows.first + columns, rows.stride, rows.slot};
  return {rows, columns};
}

void Reader::distance(PairProblem& problem, Filter allowed) const {
  const std::string_view name = call_.attributes.text("metric");
  MetricChoice& metric = problem.metric;
  metric.distance = find_metric<DistancesOf<float>>(
      name, metric.options, [&]<class Metric>(std::type_identity<Metric>) {
        return TakesWeights<Metric> == weighted_ && TakesWords<Metric> == words_;
      });
  check(metric.distance < DistancesOf<float>::kSize && (!allowed || allowed(metric.distance)),
        "no kernel has metric \"", name, "\" with p = ", metric.options.p, " for these operands");
}

void Reader::slope(PairProblem& problem, bool may_be_of_weights) const {
  constexpr std::string_view kSuffix = "_weights";
  std::string_view name = call_.attributes.text("metric");
  const bool of_weights = may_be_of_weights && name.ends_with(kSuffix);
  if (of_weights) name.remove_suffix(kSuffix.size());
  MetricChoice& metric = problem.metric;
  metric.slope = find_metric<SlopesOf<float>>(name, metric.options,
                                              [&]<class Metric>(std::type_identity<Metric>) {
                                                return ForWeights<Metric> == of_weights && !words_;
                                              });
  check(metric.slope < SlopesOf<float>::kSize, "metric \"", name, "\" with p = ", metric.options.p,
        " has no derivative");
}

Axes Reader::batches(bool may_sum) const {
  const std::vector<int64_t> ones(batch_shapes_[1].size(), 1);
  std::array<Shape, kMostSlots> shapes = batch_shapes_, of_operands;
  shapes[0] = ones;
  const Axes axes = broadcast(std::span(shapes).first(slots_), std::span(units_).first(slots_));
  for (int slot = 0; slot < slots_; ++slot) of_operands[slot] = shapes[slot * !is_result_[slot]];
  for (int slot = 0; slot < slots_; ++slot) {
    if (!is_result_[slot]) continue;
    check_spanned(std::span(of_operands).first(slots_), shapes[slot]);
    for (size_t i = 0; !may_sum && !is_total_[slot] && i < axes.size(); ++i) {
      check(shapes[slot][i] == axes[i].size, "dimension ", i, " of each result must be ",
            axes[i].size);
    }
  }
  return collapse(axes);
}

}  // namespace jaxops
