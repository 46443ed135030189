// Runs one custom call on a library of CPU kernels, without XLA or Python, neither of which starts
// on every processor that the kernels support.
//
//   driver LIBRARY TARGET [NAME=VALUE]... [DTYPE,SIZE...]... to [DTYPE,SIZE...]...
//
// The operands' bytes come from standard input, and the results' go to standard output.
#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <iostream>
#include <map>
#include <string>

#include "common/check.h"
#include "cpu/job.h"
#include "targets/targets.h"

namespace jaxops {
namespace {

DType dtype_named(const std::string& name) {
  using enum DType;
  static const std::map<std::string, DType> dtypes{
      {"bool", kBool},       {"bfloat16", kBFloat16}, {"float16", kFloat16}, {"float32", kFloat32},
      {"float64", kFloat64}, {"int8", kInt8},         {"int16", kInt16},     {"int32", kInt32},
      {"int64", kInt64},     {"uint8", kUInt8},       {"uint16", kUInt16},   {"uint32", kUInt32},
      {"uint64", kUInt64}};
  return dtypes.at(name);
}

class CommandLine final : Attributes {
 public:
  explicit CommandLine(std::span<char*> words) {
    std::vector<Array>* side = &operands_;
    for (const std::string word : words) {
      if (const size_t equals = word.find('='); equals != word.npos) {
        attributes_[word.substr(0, equals)] = word.substr(equals + 1);
      } else if (word == "to") {
        side = &results_;
      } else {
        side->push_back(allocate(word));
      }
    }
    // So many results overwrite the first operands.
    for (int i = 0; has("in_place") && i < integer("in_place"); ++i)
      results_.at(i) = operands_.at(i);
  }

  Call call() const { return {operands_, results_, *this}; }

 private:
  struct alignas(64) Line {  // As XLA aligns its buffers.
    char bytes[64];
  };

  Array allocate(const std::string& word) {
    std::istringstream fields(word);
    std::string field;
    std::getline(fields, field, ',');
    const DType dtype = dtype_named(field);
    auto& shape = shapes_.emplace_back();
    while (std::getline(fields, field, ',')) shape.push_back(std::stoll(field));
    auto& lines = memory_.emplace_back(element_count(shape) * size_of(dtype) / sizeof(Line) + 1);
    return {{lines.data(), dtype}, shape};
  }

  const std::string& value(std::string_view name) const {
    return attributes_.at(std::string(name));
  }
  bool has(std::string_view name) const override { return attributes_.contains(std::string(name)); }
  double number(std::string_view name) const override { return std::stod(value(name)); }
  int64_t integer(std::string_view name) const override { return std::stoll(value(name)); }
  std::string_view text(std::string_view name) const override { return value(name); }

  std::map<std::string, std::string> attributes_;
  std::deque<std::vector<int64_t>> shapes_;
  std::deque<std::vector<Line>> memory_;
  std::vector<Array> operands_, results_;
};

std::span<char> bytes_of(const Array& array) {
  const size_t size = element_count(array.shape) * size_of(array.buffer.dtype);
  return {static_cast<char*>(array.buffer.data), size};
}

size_t target_named(std::string_view name) {
  size_t target = 0;
  while (target < kTargets && target_name(target) != name) ++target;
  check(target < kTargets, "no kernel is named ", name);
  return target;
}

void run(const char* path, const Problem& problem) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* plan = library ? dlsym(library, "jaxops15_plan") : nullptr;
  if (!plan) throw std::runtime_error(dlerror());
  cpu::Job job;
  reinterpret_cast<decltype(&jaxops15_plan)>(plan)(problem, job);
  for (const cpu::Stage& stage : job) {
    for (int64_t task = 0; task < stage.tasks; ++task) stage.run(task);
  }
}

void drive(std::span<char*> words) {
  check(words.size() >= 2, "expected a library and a target");
  const CommandLine line(words.subspan(2));
  const Call call = line.call();
  for (const Array& operand : call.operands) {
    const std::span bytes = bytes_of(operand);
    check(!std::cin.read(bytes.data(), bytes.size()).fail(), "the input ends too early");
  }
  if (const auto problem = make_problem(target_named(words[1]), call)) run(words[0], *problem);
  for (const Array& result : call.results) {
    const std::span bytes = bytes_of(result);
    std::cout.write(bytes.data(), bytes.size());
  }
}

}  // namespace
}  // namespace jaxops

int main(int count, char** words) {
  try {
    jaxops::drive({words + 1, words + count});
  } catch (const std::exception& error) {
    std::cerr << "driver: " << error.what() << '\n';
    return 1;
  }
}
