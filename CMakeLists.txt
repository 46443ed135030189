cmake_minimum_required(VERSION 3.26)
project(jaxops15 LANGUAGES CXX)

set(JAXOPS15_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO for when nvcc is found")
option(JAXOPS15_EMULATE_CUDA "Also build the CUDA kernels for the CPU, for the tests" OFF)
option(JAXOPS15_PORTABLE "Build the CPU kernels for every instruction set, or only this CPU's fastest" ON)
option(JAXOPS15_WERROR "Treat the C++ compiler's warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module
             OPTIONAL_COMPONENTS Development.SABIModule)
find_package(nanobind CONFIG REQUIRED)

# jaxlib's headers, found without importing JAX.
execute_process(
  COMMAND "${Python_EXECUTABLE}" -c
          "import importlib.util as u; print(u.find_spec('jaxlib').submodule_search_locations[0])"
  OUTPUT_VARIABLE JAXLIB_DIR OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)

# Contraction is off so that the source decides what is fused, and with it every rounding.
add_library(settings INTERFACE)
target_include_directories(settings INTERFACE src)
# No vector crosses a library's boundary, so its ABI is of no concern. Masks are joined by | and &,
# since the same source serves vectors and bools.
target_compile_options(settings INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-ffp-contract=off;-fno-math-errno;-Wall;-Wextra;-Wno-psabi>"
  "$<$<COMPILE_LANG_AND_ID:CXX,Clang,AppleClang>:-Wno-bitwise-instead-of-logical>"
  "$<$<AND:$<COMPILE_LANGUAGE:CXX>,$<BOOL:${JAXOPS15_WERROR}>>:-Werror>")

# What every module shares: it turns an XLA call into a checked problem.
file(GLOB_RECURSE target_sources CONFIGURE_DEPENDS src/common/*.cc ffi/targets/*.cc)
add_library(calls OBJECT ffi/calls.cc ffi/custom.cc ${target_sources})
target_include_directories(calls PUBLIC ffi)
target_include_directories(calls SYSTEM PUBLIC "${JAXLIB_DIR}/include")
target_link_libraries(calls PUBLIC settings)

function(add_module name)
  nanobind_add_module(${name} STABLE_ABI NB_SUPPRESS_WARNINGS NB_DOMAIN jaxops15 ${ARGN})
  target_link_libraries(${name} PRIVATE calls)
  install(TARGETS ${name} LIBRARY DESTINATION jaxops15 COMPONENT ${name})
endfunction()

file(GLOB_RECURSE cpu_sources CONFIGURE_DEPENDS src/cpu/*.cc)
# Reading the same headers again for each small file would double their time. These are large, or
# have options of their own.
set(apart "cdist_tangent|kernel_sum|kernel_derivatives|pair_reduce|sweep|measure|slopes|terms")
foreach(folder near pairs pairs/deflation pairs/sieve rows tree)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/cpu/${folder}/*.cc)
  list(FILTER sources EXCLUDE REGEX "/(${apart})[.]cc$")
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endforeach()

function(add_cpu_kernels set)
  add_library(kernels_${set} MODULE src/common/broadcast.cc ${cpu_sources})
  target_link_libraries(kernels_${set} PRIVATE settings)
  target_compile_options(kernels_${set} PRIVATE ${ARGN})
  set_target_properties(kernels_${set} PROPERTIES PREFIX "lib" SUFFIX ".so"
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  install(TARGETS kernels_${set} LIBRARY DESTINATION jaxops15)
endfunction()

# GCC interleaves independent exponentials only when asked; the register tiles would spill. With 16
# registers, so would these, unless it minds the pressure.
set_source_files_properties(src/cpu/map/map.cc src/cpu/pairs/kernel_sum.cc
  src/cpu/pairs/kernel_derivatives.cc src/cpu/pairs/pair_reduce.cc PROPERTIES
  COMPILE_OPTIONS "$<$<CXX_COMPILER_ID:GNU>:-fschedule-insns>")
set(few_registers "$<$<CXX_COMPILER_ID:GNU>:-fsched-pressure>")

add_module(_cpu ffi/cpu_module.cc ffi/scheduler.cc)
target_link_libraries(_cpu PRIVATE ${CMAKE_DL_LIBS})
target_compile_definitions(_cpu PRIVATE JAXOPS15_VERSION="${SKBUILD_PROJECT_VERSION_FULL}")

set(options_baseline ${few_registers})
set(options_avx2 -mavx2 -mfma -mf16c ${few_registers})
set(options_avx512 -mavx512f -mavx512dq -mavx512bw -mavx512vl -mfma -mf16c)
set(instruction_sets baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND instruction_sets avx2 avx512)
  if(NOT JAXOPS15_PORTABLE)
    try_run(fastest compiled SOURCE_FROM_CONTENT fastest.cc [[
      int main() { return !!__builtin_cpu_supports("avx2") + !!__builtin_cpu_supports("avx512vl"); }
    ]])
    list(GET instruction_sets ${fastest} instruction_sets)
  endif()
endif()
foreach(set IN LISTS instruction_sets)
  add_cpu_kernels(${set} ${options_${set}})
endforeach()

# Users' kernels are compiled against these when they are first called.
install(DIRECTORY src/ DESTINATION jaxops15/include FILES_MATCHING PATTERN "*.h")
install(DIRECTORY src/custom/nvrtc DESTINATION jaxops15/include/custom)

include(cmake/cuda.cmake)
