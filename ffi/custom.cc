#include "custom.h"

#include <map>
#include <mutex>
#include <shared_mutex>

#include "common/check.h"

namespace jaxops {
namespace {

std::shared_mutex mutex;
std::map<CustomKey, CustomKernel> kernels;
CustomProvider provide;

std::optional<CustomKernel> find(const CustomKey& key) {
  const std::shared_lock lock(mutex);
  const auto found = kernels.find(key);
  return found == kernels.end() ? std::nullopt : std::optional(found->second);
}

}  // namespace

void add_custom_kernel(const CustomKey& key, const CustomKernel& kernel) {
  const std::lock_guard lock(mutex);
  kernels[key] = kernel;
}

void forget_custom_kernels() {
  const std::lock_guard lock(mutex);
  kernels.clear();
}

void set_custom_provider(CustomProvider provider) { provide = std::move(provider); }

std::optional<Problem> make_custom_problem(const XlaCall& xla_call, int capability) {
  const Call call = xla_call;
  const CustomAttributes attributes{xla_call.integers("wrt"), call.attributes.integer("output"),
                                    xla_call.integers("parts")};
  check(attributes.wrt.size() <= std::size(Selection{}.arguments),
        "there are no derivatives of order ", attributes.wrt.size());
  check(!call.results.empty(), "expected a result");
  const CustomKey key{std::string(call.attributes.text("digest")), int(attributes.wrt.size()),
                      call.results[0].buffer.dtype == DType::kFloat64, capability};

  std::optional<CustomKernel> kernel = find(key);
  if (!kernel) {
    check(provide != nullptr, "no kernels are loaded; import jaxops15 first");
    const std::string reason = provide(key, std::string(call.attributes.text("name")));
    kernel = find(key);
    check(kernel.has_value(), reason);
  }
  return custom_problem(*kernel, attributes, call);
}

}  // namespace jaxops
