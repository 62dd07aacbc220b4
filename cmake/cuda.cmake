# The CUDA back end, and its simulator. Both add to `ops` and to `kernel_libraries`.
if(GRADOPS_CUDA OR GRADOPS_CUDA_SIMULATOR)
  target_sources(ops PRIVATE csrc/backends/cuda/work.cpp)
endif()

if(GRADOPS_CUDA_SIMULATOR)
  family_sources(simulator_sources backends/cuda/family.h simulated.cpp)
  foreach(name matrices programs rows)
    file(CONFIGURE OUTPUT generated/${name}.simulated.cpp CONTENT "#include \"backends/cuda/${name}.cu\"\n")
    list(APPEND simulator_sources ${CMAKE_BINARY_DIR}/generated/${name}.simulated.cpp)
  endforeach()
  add_library(kernels_simulated OBJECT ${simulator_sources} csrc/backends/simulator/simulator.cpp)
  target_include_directories(kernels_simulated SYSTEM PRIVATE ${GRADOPS_TORCH_DIR}/include)
  if(NOT GRADOPS_SANITIZE)
    target_compile_options(kernels_simulated PRIVATE -Og)  # the same bits as -O2, in half the time to compile
  endif()
  list(APPEND kernel_libraries kernels_simulated)
endif()

if(GRADOPS_CUDA)
  set(CMAKE_CUDA_ARCHITECTURES OFF)  # GRADOPS_CUDA_ARCH_FLAGS names them
  set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)  # the one that torch has loaded
  set(CMAKE_CUDA_STANDARD 20)
  set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
  enable_language(CUDA)
  string(REGEX MATCH "^[0-9]+" nvcc_major ${CMAKE_CUDA_COMPILER_VERSION})
  if(NOT GRADOPS_TORCH_CUDA MATCHES "^${nvcc_major}\\.")
    message(FATAL_ERROR "nvcc is version ${CMAKE_CUDA_COMPILER_VERSION}, but torch has CUDA ${GRADOPS_TORCH_CUDA}. "
                        "Point CUDA_HOME at a matching toolkit, or set GRADOPS_CUDA=0.")
  endif()
  family_sources(cuda_sources backends/cuda/family.h cu)
  add_library(kernels_cuda OBJECT ${cuda_sources} csrc/backends/cuda/matrices.cu csrc/backends/cuda/rows.cu
                                  csrc/backends/cuda/programs.cu)
  # --fmad=false is -ffp-contract=off: the formulas' own fma calls stay. Division and roots are IEEE by default.
  target_compile_options(kernels_cuda PRIVATE ${GRADOPS_CUDA_ARCH_FLAGS} --fmad=false --resource-usage)
  # The oldest architecture of CUDA 13. Triton compiles this PTX for the GPU at hand.
  family_sources(triton_sources compiled/triton.h triton.cu)
  add_library(for_triton OBJECT ${triton_sources})
  set_target_properties(for_triton PROPERTIES CUDA_PTX_COMPILATION ON)
  target_compile_options(for_triton PRIVATE -arch=compute_75 --fmad=false)
  target_sources(ops PRIVATE csrc/backends/cuda/run.cpp)
  target_compile_definitions(ops PRIVATE GRADOPS_CUDA)
  target_include_directories(ops SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
  target_link_libraries(ops PUBLIC c10_cuda)
  list(APPEND kernel_libraries kernels_cuda)
endif()
