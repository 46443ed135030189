// How a worker waits before it sleeps.
#pragma once

#include <chrono>
#include <thread>

namespace jaxops {

// Returns whether the condition came to hold in time. Longer would save more wake-ups, and waste
// more of a core behind a slow task.
bool poll(auto condition) {
  using Clock = std::chrono::steady_clock;
  constexpr std::chrono::microseconds kPolling{100};
  for (const auto end = Clock::now() + kPolling; Clock::now() < end; std::this_thread::yield()) {
    if (condition()) return true;
  }
  return false;
}

}  // namespace jaxops
