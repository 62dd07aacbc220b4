# setup.py calls this with the paths of the torch that the package is built for.
cmake_minimum_required(VERSION 3.25)
project(gradops LANGUAGES CXX)

set(GRADOPS_TORCH_DIR "" CACHE PATH "The folder of the torch package")
set(GRADOPS_PYBIND11_INCLUDE "${GRADOPS_TORCH_DIR}/include" CACHE PATH "The folder that holds pybind11/")
option(GRADOPS_CUDA "Build the CUDA kernels and link them to torch" OFF)
option(GRADOPS_CUDA_SIMULATOR "Add a CPU target that runs the CUDA threads' code, for tests" OFF)
option(GRADOPS_NATIVE "Build only the best instruction set of this machine" OFF)
option(GRADOPS_SANITIZE "Build with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)
option(GRADOPS_WERROR "Treat warnings as errors" OFF)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_COMPILE_WARNING_AS_ERROR ${GRADOPS_WERROR})
find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CCACHE})
endif()

# The formulas count on each rounding that they spell out, so the compiler must not fuse products of its own accord.
set(cxx_flags -O2 -ffp-contract=off -fno-math-errno -Wall -Wextra -Wno-psabi -Wno-missing-field-initializers)
if(GRADOPS_SANITIZE)  # unoptimised, it compiles in a third of the time
  list(APPEND cxx_flags -O0 -g1 -fsanitize=address,undefined -fno-sanitize=vptr -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${cxx_flags}>")
add_compile_definitions(NDEBUG)
include_directories(csrc ${CMAKE_BINARY_DIR}/generated)

# Every header in csrc/rules but these two is a family of rules.
file(GLOB families CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR}/csrc/rules csrc/rules/*.h)
list(REMOVE_ITEM families rule.h evaluate.h)
list(TRANSFORM families REPLACE "\\.h$" "")
list(JOIN families ") X(" listed)
file(CONFIGURE OUTPUT generated/families.h CONTENT "#pragma once\n#define GRADOPS_FOR_EACH_FAMILY(X) X(${listed})\n")
list(JOIN families ".h\"\n#include \"rules/" listed)
file(CONFIGURE OUTPUT generated/all_rules.h CONTENT "#pragma once\n#include \"rules/${listed}.h\"\n")

# Every header in csrc/kernels/rows/algorithms and csrc/kernels/matrices/algorithms ends in a list of algorithms.
foreach(kind rows matrices)
  set(folder kernels/${kind}/algorithms)
  file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${CMAKE_SOURCE_DIR}/csrc/${folder} csrc/${folder}/*.h)
  list(JOIN headers "\"\n#include \"${folder}/" included)
  list(TRANSFORM headers REPLACE "\\.h$" "_algorithms{}")
  list(JOIN headers " + " joined)
  file(CONFIGURE OUTPUT generated/all_${kind}.h CONTENT "#pragma once\n#include \"${folder}/${included}\"
namespace gradops::kernels::${kind} { using AllAlgorithms = decltype(${joined}); }\n")
endforeach()

# Writes one source file for each family, which instantiates the kernels of `header`.
function(family_sources result header suffix)
  set(sources)
  foreach(family IN LISTS families)
    set(source ${CMAKE_BINARY_DIR}/generated/${family}.${suffix})
    file(CONFIGURE OUTPUT ${source}
         CONTENT "#include \"${header}\"\n#include \"rules/${family}.h\"\nGRADOPS_DEFINE_FAMILY(${family})\n")
    list(APPEND sources ${source})
  endforeach()
  set(${result} ${sources} PARENT_SCOPE)
endfunction()

set(targets portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND targets avx2 avx512)
  set(flags_avx2 -mavx2 -mfma -mf16c)
  set(flags_avx512 ${flags_avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl)
  # GCC would copy a struct of registers 16 bytes at a time, and the next whole load would wait for those stores.
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
    list(APPEND flags_avx2 -mmove-max=256 $<$<VERSION_LESS:$<CXX_COMPILER_VERSION>,16>:-mstore-max=256>)
    list(APPEND flags_avx512 -mmove-max=512 $<$<VERSION_LESS:$<CXX_COMPILER_VERSION>,16>:-mstore-max=512>)
  endif()
  if(GRADOPS_NATIVE)
    execute_process(COMMAND ${CMAKE_CXX_COMPILER} -march=native -dM -E -x c++ /dev/null OUTPUT_VARIABLE macros)
    set(targets portable)
    if(macros MATCHES "__AVX512VL__")
      set(targets avx512)
    elseif(macros MATCHES "__AVX2__")
      set(targets avx2)
    endif()
  endif()
endif()
list(TRANSFORM targets PREPEND GRADOPS_WITH_ OUTPUT_VARIABLE built)
set_source_files_properties(csrc/backends/cpu/targets.cpp PROPERTIES COMPILE_DEFINITIONS "${built}")
family_sources(cpu_sources backends/cpu/family.h cpu.cpp)
foreach(name instructions matrices rows pairs copies halves sums magnitudes roots products)
  list(APPEND cpu_sources csrc/backends/cpu/${name}.cpp)
endforeach()
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT GRADOPS_SANITIZE)
  # Peeling unrolls the loops over constant sizes.
  set_source_files_properties(csrc/backends/cpu/matrices.cpp PROPERTIES COMPILE_OPTIONS -fpeel-loops)
  # Otherwise a struct of many registers is copied through memory, as a whole.
  set_source_files_properties(csrc/backends/cpu/rows.cpp PROPERTIES COMPILE_OPTIONS
                              --param=sra-max-scalarization-size-Ospeed=8192)
endif()
foreach(target IN LISTS targets)
  add_library(kernels_${target} OBJECT ${cpu_sources})
  target_compile_definitions(kernels_${target} PRIVATE GRADOPS_TARGET_${target})
  target_compile_options(kernels_${target} PRIVATE ${flags_${target}})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 12)
    target_compile_options(kernels_${target} PRIVATE -include backends/cpu/gcc11.h)
  endif()
  list(APPEND kernel_libraries kernels_${target})
endforeach()

if(NOT GRADOPS_TORCH_DIR)
  # The kernels need no torch, so they alone can be compiled for another machine, and checked under an emulator.
  foreach(server serve_kernels serve_plans)
    add_executable(${server} tests/aarch64/${server}.cpp)
    target_link_libraries(${server} PRIVATE kernels_portable -static)
  endforeach()
  return()
endif()

add_library(ops OBJECT csrc/backends/cpu/run.cpp csrc/backends/cpu/loops.cpp csrc/backends/cpu/run_products.cpp
                       csrc/backends/cpu/targets.cpp)
# torch's headers take most of these files' time, so they are compiled in a few groups.
set_target_properties(ops PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
function(compile_together group)
  list(TRANSFORM ARGN REPLACE ".+" "csrc/ops/\\0/*.cpp")
  file(GLOB sources CONFIGURE_DEPENDS ${ARGN})
  target_sources(ops PRIVATE ${sources})
  set_source_files_properties(${sources} PROPERTIES UNITY_GROUP ${group})
endfunction()
compile_together(framework core autograd pointwise)
compile_together(passes graph)
compile_together(watching singular)
compile_together(users rows matrices pairs released)
compile_together(stabilizing patch/stabilize)
compile_together(routing patch/torch_variants patch/routes)
compile_together(intercepting patch/intercept)
compile_together(looping loops)
compile_together(fusing fuse)
target_include_directories(ops SYSTEM PRIVATE ${GRADOPS_TORCH_DIR}/include)
target_compile_definitions(ops PRIVATE AT_PER_OPERATOR_HEADERS)
target_compile_options(ops PRIVATE -fno-plt)  # a call into torch then touches one page fewer
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_GREATER_EQUAL 13)
  target_compile_options(ops PRIVATE -Wno-maybe-uninitialized)  # it takes the address of a SmallVector's room for a read
endif()
target_link_directories(ops PUBLIC ${GRADOPS_TORCH_DIR}/lib)
target_link_libraries(ops PUBLIC c10 torch_cpu)  # and through them torch's OpenMP runtime
set_source_files_properties(csrc/backends/cpu/run.cpp csrc/backends/cpu/loops.cpp csrc/backends/cpu/run_products.cpp
                            PROPERTIES COMPILE_OPTIONS -fopenmp-simd)  # needs no runtime

if(GRADOPS_CUDA_SIMULATOR AND LINUX)  # the build for tests
  target_sources(ops PRIVATE tests/aarch64/send_plans.cpp)
endif()

include(cmake/cuda.cmake)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
set(with_tensors csrc/audit/calls.cpp csrc/audit/sentries.cpp csrc/passes/passes.cpp)
Python_add_library(_C MODULE WITH_SOABI csrc/module.cpp ${with_tensors})
set_target_properties(_C PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
set_source_files_properties(${with_tensors} PROPERTIES UNITY_GROUP with_tensors)
target_include_directories(_C SYSTEM PRIVATE ${GRADOPS_PYBIND11_INCLUDE} ${GRADOPS_TORCH_DIR}/include
                           ${GRADOPS_TORCH_DIR}/include/torch/csrc/api/include)
target_compile_definitions(_C PRIVATE AT_PER_OPERATOR_HEADERS)
target_compile_options(_C PRIVATE -fopenmp-simd)
target_link_libraries(_C PRIVATE ops ${kernel_libraries} torch_python)
# `import torch` comes first and loads its libraries, so the module names no folder of the build machine.
set_target_properties(_C PROPERTIES SKIP_BUILD_RPATH ON)
