// jaxops15._cpu: the CPU handlers, over the kernels of whichever instruction set was loaded.
#include <dlfcn.h>

#include <atomic>

#include "common/check.h"
#include "cuda/sizes.h"
#include "handlers.h"
#include "scheduler.h"

namespace jaxops {
namespace {

std::atomic<decltype(&jaxops15_plan)> plan;

// A library stays loaded for good: a running job may still be using it.
void load_kernels(const char* path) {
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  void* symbol = library ? dlsym(library, "jaxops15_plan") : nullptr;
  if (!symbol) throw nanobind::import_error(dlerror());
  plan = reinterpret_cast<decltype(&jaxops15_plan)>(symbol);
  forget_custom_kernels();  // They were compiled for the previous instruction set.
}

// Those that this processor and its operating system support, from the slowest up.
nanobind::list instruction_sets() {
  nanobind::list sets;
  sets.append("baseline");
#ifdef __x86_64__
  // Every processor with AVX2 and FMA has F16C, which not every compiler can ask for.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return sets;
  sets.append("avx2");
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
    sets.append("avx512");
  }
#endif
  return sets;
}

nanobind::dict cuda_sizes() {
  nanobind::dict sizes;
  for (const auto& [name, size] : cuda::kSizes) sizes[name.data()] = size;
  return sizes;
}

// The most sums that a pair's state has, by the metric's name.
nanobind::dict state_widths() {
  nanobind::dict widths;
  for (size_t i = 0; i < DistancesOf<float>::kSize; ++i) {
    DistancesOf<float>::visit(i, [&]<class Metric>(std::type_identity<Metric>) {
      for (const std::string_view name : Metric::kNames) {
        const nanobind::str key(name.data(), name.size());
        widths[key] = std::max(Metric::kWidth, nanobind::cast<int>(widths.attr("get")(key, 0)));
      }
    });
  }
  return widths;
}

std::unique_ptr<ffi::Ffi> bind(size_t target) {
  const auto handle = [target](ffi::ThreadPool pool, ffi::RemainingArgs args,
                               ffi::RemainingRets rets, ffi::Dictionary attributes) {
    ffi::Promise promise;
    ffi::Future future(promise);
    try {
      check(plan != nullptr, "no kernels are loaded; import jaxops15 first");
      const XlaCall call(args, rets, attributes, 0);
      const auto problem = target >= kCustomTarget ? make_custom_problem(target, call, 0)
                                                   : make_problem(target, call);
      if (problem) {
        cpu::Job job;
        plan.load()(*problem, job);
        run_job(std::move(job), pool, promise, [target] { return current_error(name_of(target)); });
      } else {
        promise.SetAvailable();
      }
    } catch (const std::exception&) {
      promise.SetError(current_error(name_of(target)));
    }
    return future;
  };
  return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs().To(handle);
}

}  // namespace
}  // namespace jaxops

NB_MODULE(_cpu, module) {
  jaxops::define_handlers<jaxops::kTargets, jaxops::bind>(module);
  module.attr("version") = JAXOPS15_VERSION;
  module.attr("cuda_sizes") = jaxops::cuda_sizes();
  module.attr("state_widths") = jaxops::state_widths();
  module.def("instruction_sets", jaxops::instruction_sets);
  module.def("load_kernels", jaxops::load_kernels);
}
