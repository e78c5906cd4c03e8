cmake_minimum_required(VERSION 3.24)
project(cibext LANGUAGES CXX)

option(CIBEXT_WERROR "Treat compiler warnings as errors" OFF)
option(CIBEXT_EMULATOR "Build only the test module that runs the CUDA kernels on the CPU" OFF)

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 17)
  set(CMAKE_${language}_STANDARD_REQUIRED ON)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
if(CIBEXT_WERROR OR "$ENV{CIBEXT_WERROR}")
  set(CMAKE_COMPILE_WARNING_AS_ERROR ON)
  add_compile_options("$<$<COMPILE_LANGUAGE:CUDA>:-Xptxas=--warn-on-spills,--warn-on-local-memory-usage,--warning-as-error>")
endif()
if(MSVC)
  message(FATAL_ERROR "cibext needs GCC or Clang: its CPU kernels use their vector extensions. On Windows, use WSL.")
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>" "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra>")
include_directories(csrc)

# Without a choice of interpreter, use the environment that `make` creates, unless another one is active.
if(NOT Python_EXECUTABLE AND NOT DEFINED ENV{VIRTUAL_ENV} AND EXISTS "${PROJECT_SOURCE_DIR}/.venv/bin/python")
  set(Python_EXECUTABLE "${PROJECT_SOURCE_DIR}/.venv/bin/python" CACHE FILEPATH "")
endif()
set(Python_FIND_UNVERSIONED_NAMES FIRST)
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
include(cmake/Pybind11.cmake)

if(CIBEXT_EMULATOR)
  add_subdirectory(python_tests/emulator)
  return()
endif()

Python_add_library(_C MODULE WITH_SOABI csrc/bindings.cpp)
target_link_libraries(_C PRIVATE pybind11::headers)

find_package(OpenMP COMPONENTS CXX)
if(NOT OpenMP_CXX_FOUND)
  message(WARNING "cibext: OpenMP was not found, so the CPU kernels will use one thread")
endif()

# The same sources once per instruction set. The order matters: of the copies of an inline library function, the
# linker keeps the first, which must be the one that most processors can run.
file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
function(add_cpu_backend isa)
  add_library(${isa} OBJECT ${cpu_sources})
  target_compile_definitions(${isa} PRIVATE CIB_ISA=${isa})
  target_compile_options(${isa} PRIVATE -ffp-contract=fast ${ARGN})
  if(OpenMP_CXX_FOUND)
    target_link_libraries(${isa} PUBLIC OpenMP::OpenMP_CXX)
  endif()
  target_link_libraries(_C PRIVATE ${isa})
endfunction()
add_cpu_backend(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_cpu_backend(avx2 -mavx2 -mfma -mf16c)
  add_cpu_backend(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512vl -mavx512bw -mavx512dq)
  target_compile_definitions(_C PRIVATE CIBEXT_X86)
endif()

include(cmake/Cuda.cmake)
if(cuda_archs)
  file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)
  add_library(cuda_kernels OBJECT ${cuda_sources})
  target_link_libraries(_C PRIVATE cuda_kernels)
  set_target_properties(cuda_kernels _C PROPERTIES CUDA_ARCHITECTURES "${cuda_targets}" CUDA_RUNTIME_LIBRARY Static)
  target_compile_definitions(_C PRIVATE CIBEXT_WITH_CUDA)
  # Hidden, so that this copy of the CUDA runtime and torch's never bind to each other.
  target_link_options(_C PRIVATE LINKER:--exclude-libs,ALL)
endif()

list(JOIN cuda_archs " " cuda_archs)
target_compile_definitions(_C PRIVATE
  CIBEXT_CUDA_ARCHS="${cuda_archs}"
  CIBEXT_CUDA_VERSION="${CMAKE_CUDA_COMPILER_VERSION}"
  CIBEXT_COMPILER="${CMAKE_CXX_COMPILER_ID} ${CMAKE_CXX_COMPILER_VERSION}"
  CIBEXT_OPENMP=$<BOOL:${OpenMP_CXX_FOUND}>)
install(TARGETS _C LIBRARY DESTINATION cibext)
