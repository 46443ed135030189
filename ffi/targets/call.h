// A custom call as it arrives, before anything about it has been checked.
#pragma once

#include <span>
#include <string_view>

#include "common/array.h"

namespace jaxops {

// Reading one that is missing, or of another type, throws std::invalid_argument.
class Attributes {
 public:
  virtual bool has(std::string_view name) const = 0;
  virtual double number(std::string_view name) const = 0;
  virtual int64_t integer(std::string_view name) const = 0;
  virtual std::string_view text(std::string_view name) const = 0;

  // It is false if it is missing.
  bool flag(std::string_view name) const { return has(name) && integer(name); }

 protected:
  ~Attributes() = default;
};

struct Call {
  std::span<const Array> operands, results;  // Without a GPU's scratch.
  const Attributes& attributes;

  void expect(size_t operand_count, size_t result_count = 1) const;
};

// Float64 goes with float64 and bool alone; float32 with the other floating dtypes and bool.
DType compute_type(std::span<const Array> operands, Array result);

// The result may be narrower than the operands, but they must account for each of its dimensions.
void check_spanned(std::span<const Shape> operands, Shape result);

}  // namespace jaxops
