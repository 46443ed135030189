// Runs a job on XLA's thread pool.
#pragma once

#include <functional>

#include "cpu/job.h"
#include "xla/ffi/api/ffi.h"

namespace jaxops {

// Starts on the calling thread, and never waits for a task that no thread has begun: handlers run
// on the pool themselves, so waiting for it can deadlock. `describe` turns the exception that is
// being handled into the job's error.
void run_job(cpu::Job job, xla::ffi::ThreadPool pool, xla::ffi::Promise promise,
             std::function<xla::ffi::Error()> describe);

}  // namespace jaxops
