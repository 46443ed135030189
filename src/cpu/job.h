// What the CPU back end makes of a problem: tasks for someone else's threads.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <vector>

#include "problems/problem.h"

namespace jaxops::cpu {

// Which tasks may start only when others, their leaders, have ended. A leader has a lower number.
struct Precedence {
  struct Task {
    int32_t leaders;
    int64_t first, end;  // Of its followers.
  };

  explicit Precedence(int64_t count) : tasks(count) {}

  std::vector<Task> tasks;
  std::vector<int32_t> followers;
};

// Tasks that may run on any threads, and never wait for each other. Neighbours work on neighbouring
// memory.
struct Stage {
  int64_t tasks;        // At least one.
  double instructions;  // Of all tasks together, roughly. It decides how many threads are woken.
  std::function<void(int64_t task)> run;
  std::shared_ptr<const Precedence> precedence = nullptr;  // Without it, any order will do.
};

// Stages that run one after another. They depend on the problem alone, so no result depends on the
// number of threads.
using Job = std::vector<Stage>;

}  // namespace jaxops::cpu

// The kernels are compiled once per instruction set, each time into a library that exports no other
// function. In one library, the linker could hand an AVX copy of a std:: template to every set.
extern "C" __attribute__((visibility("default"))) void jaxops15_plan(const jaxops::Problem& problem,
                                                                     jaxops::cpu::Job& job);
