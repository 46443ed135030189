# The CUDA module, and two ways to run its kernels on the CPU, which only the tests use.

set(JAXOPS15_INTERPRET_PTX OFF CACHE STRING
    "Also build the PTX interpreter, for the tests: OFF, or an architecture such as 90")

file(GLOB_RECURSE cuda_kernels CONFIGURE_DEPENDS src/cuda/*.cu)
# It has no kernel, and the tests' modules have a stand-in for it.
list(FILTER cuda_kernels EXCLUDE REGEX "/copy[.]cu$")

string(TOUPPER "${JAXOPS15_CUDA}" build_cuda)
if(build_cuda AND NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  set(CMAKE_CUDA_ARCHITECTURES 80-real 90)  # The last also as PTX, for later GPUs.
endif()
if(build_cuda STREQUAL "AUTO")
  include(CheckLanguage)
  check_language(CUDA)
  set(build_cuda OFF)
  if(CMAKE_CUDA_COMPILER)
    execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --version OUTPUT_VARIABLE nvcc_version)
    if(nvcc_version MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)  # For C++20.
      set(build_cuda ON)
    endif()
  endif()
  if(NOT build_cuda)
    message(STATUS "Building without CUDA: found no working nvcc of version 12 or later")
  endif()
endif()

if(build_cuda OR JAXOPS15_INTERPRET_PTX)
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_STANDARD_REQUIRED ON)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
endif()

function(add_cuda_kernels name kind)
  add_library(${name} ${kind} ${cuda_kernels})
  target_link_libraries(${name} PRIVATE settings)
  # As on the CPU, a multiply-add is fused only where the source says so.
  target_compile_options(${name} PRIVATE --fmad=false -Xcompiler=-ffp-contract=off,-Wall,-Wextra
    "$<$<BOOL:${JAXOPS15_WERROR}>:--Werror=all-warnings>")
endfunction()

if(build_cuda)
  set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
  add_cuda_kernels(cuda_kernels STATIC)
  target_sources(cuda_kernels PRIVATE src/cuda/copy.cu)
  add_module(_cuda ffi/cuda_module.cc)
  target_link_libraries(_cuda PRIVATE cuda_kernels)
  # JAX brings a CUDA runtime of its own, which must not be confused with this one.
  target_link_options(_cuda PRIVATE "LINKER:--exclude-libs,ALL")
endif()

if(JAXOPS15_EMULATE_CUDA)
  # A source file has one language, so each kernel gets a C++ file that includes it.
  set(emulated_kernels)
  foreach(kernel IN LISTS cuda_kernels)
    cmake_path(RELATIVE_PATH kernel BASE_DIRECTORY "${PROJECT_SOURCE_DIR}" OUTPUT_VARIABLE name)
    file(CONFIGURE OUTPUT "emulated/${name}.cc" CONTENT "#include \"${kernel}\"\n")
    list(APPEND emulated_kernels "${CMAKE_CURRENT_BINARY_DIR}/emulated/${name}.cc")
  endforeach()

  add_module(_cuda_emulated NOMINSIZE ${emulated_kernels} tests/emulation/copy.cc
    tests/emulation/instructions.cc tests/emulation/machine.cc tests/emulation/module.cc)
  # Its cuda/platform.h is found first.
  target_include_directories(_cuda_emulated BEFORE PRIVATE tests/emulation ffi)
  target_compile_options(_cuda_emulated PRIVATE -O1 -fno-strict-aliasing)

  # A GPU fuses every fma. Without the instruction, the C library does so more slowly.
  include(CheckCXXSourceRuns)
  check_cxx_source_runs("int main() { return !__builtin_cpu_supports(\"fma\"); }" HOST_HAS_X86_FMA)
  target_compile_options(_cuda_emulated PRIVATE
    "$<IF:$<BOOL:${HOST_HAS_X86_FMA}>,-mfma;-mf16c,-D__FP_FAST_FMA>")
endif()

if(JAXOPS15_INTERPRET_PTX)
  # nvcc's own objects, whose PTX is left legible. The interpreter takes the CUDA runtime's place.
  set(CMAKE_CUDA_RUNTIME_LIBRARY None)
  add_cuda_kernels(ptx_kernels OBJECT)
  set_target_properties(ptx_kernels PROPERTIES CUDA_ARCHITECTURES ${JAXOPS15_INTERPRET_PTX}-virtual)
  target_compile_options(ptx_kernels PRIVATE --no-compress)

  file(GLOB_RECURSE interpreter_sources CONFIGURE_DEPENDS tests/interpreter/*.cc)
  add_module(_cuda_interpreted NOMINSIZE ${interpreter_sources} tests/emulation/copy.cc)
  target_link_libraries(_cuda_interpreted PRIVATE ptx_kernels)
  target_include_directories(_cuda_interpreted PRIVATE tests ffi)
  target_include_directories(_cuda_interpreted SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_compile_definitions(_cuda_interpreted PRIVATE JAXOPS_CAPABILITY=${JAXOPS15_INTERPRET_PTX})
  # A warp's lanes are vectorised, and it never leaves this machine.
  target_compile_options(_cuda_interpreted PRIVATE -march=native -fno-trapping-math)
endif()
