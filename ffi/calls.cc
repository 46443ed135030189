#include "calls.h"

#include <new>
#include <stdexcept>
#include <vector>

#include "common/check.h"

namespace jaxops {
namespace {

DType dtype_of(ffi::DataType type) {
  switch (type) {
    case ffi::PRED:
      return DType::kBool;
    case ffi::F16:
      return DType::kFloat16;
    case ffi::BF16:
      return DType::kBFloat16;
    case ffi::F32:
      return DType::kFloat32;
    case ffi::F64:
      return DType::kFloat64;
    default:
      check(false, "expected bool, float16, bfloat16, float32 or float64, got ", type);
      return {};
  }
}

Array array_of(ffi::AnyBuffer buffer) {
  return {{buffer.untyped_data(), dtype_of(buffer.element_type())},
          {buffer.dimensions().begin(), buffer.dimensions().size()}};
}

template <class T>
T expect(ffi::ErrorOr<T> decoded, std::string_view what) {
  if (decoded.has_error()) check(false, "cannot read ", what, ": ", decoded.error().message());
  return *decoded;
}

}  // namespace

std::string target_name(size_t target) {
  return std::string(target < MapOps::kSize ? MapOps::names()[target]
                                            : kPairwiseTargets[target - MapOps::kSize]);
}

std::optional<Problem> parse_call(size_t target, ffi::RemainingArgs args, ffi::RemainingRets rets,
                                  ffi::Dictionary attributes, size_t scratch_results) {
  check(rets.size() == 1 + scratch_results, "expected ", 1 + scratch_results, " results, got ",
        rets.size());
  const Array result = array_of(*expect(rets.get<ffi::AnyBuffer>(0), "the result"));
  std::vector<Array> operands;
  for (size_t i = 0; i < args.size(); ++i) {
    operands.push_back(array_of(expect(args.get<ffi::AnyBuffer>(i), "an operand")));
  }
  if (target < MapOps::kSize) return map_problem(target, operands, result);
  return pairwise_problem(PairwiseProblem::Kind(target - MapOps::kSize),
                          expect(attributes.get<std::string_view>("metric"), "attribute metric"),
                          expect(attributes.get<double>("p"), "attribute p"), operands, result);
}

ffi::Error current_error(size_t target) {
  const std::string prefix = "jaxops15 " + target_name(target) + ": ";
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    return ffi::Error::InvalidArgument(prefix + error.what());
  } catch (const std::bad_alloc&) {
    return {ffi::ErrorCode::kResourceExhausted, prefix + "out of memory for scratch space"};
  } catch (const std::exception& error) {
    return ffi::Error::Internal(prefix + error.what());
  }
}

}  // namespace jaxops
