# The CUDA kernels and launchers, compiled as C++ against include/. No CUDA toolkit is needed.
# The tests wait for this build, so it optimises little and parses the shared headers once.
set(CMAKE_CXX_FLAGS_RELEASE "")
include_directories(BEFORE include)
add_compile_options(-fno-strict-aliasing -Wno-unknown-pragmas $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)

# Switching stacks suits neither the sanitizers nor a shadow stack.
add_library(runtime OBJECT runtime.cpp)
target_compile_options(runtime PRIVATE -O2 $<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-fcf-protection=none>)

target_link_libraries(runtime PUBLIC ${CMAKE_DL_LIBS})

add_library(bindings OBJECT ${PROJECT_SOURCE_DIR}/csrc/bindings.cpp)
target_compile_definitions(bindings PRIVATE CIBEXT_WITH_CUDA CIBEXT_NO_CPU)
target_link_libraries(bindings PUBLIC pybind11::headers Python::Module)

file(GLOB kernels CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/csrc/cuda/*.cu)
list(TRANSFORM kernels REPLACE "(.+)" "#include \"\\1\"\n")
list(JOIN kernels "" includes)
file(CONFIGURE OUTPUT kernels.cpp CONTENT "${includes}")

# With fused multiply-adds where this processor has them, as on a GPU.
function(add_emulated folder)
  Python_add_library(${folder} MODULE ${CMAKE_CURRENT_BINARY_DIR}/kernels.cpp)
  target_link_libraries(${folder} PRIVATE runtime bindings)
  target_compile_options(${folder} PRIVATE -march=native -ffp-contract=fast ${ARGN})
  target_link_options(${folder} PRIVATE ${ARGN})
  set_target_properties(${folder} PROPERTIES OUTPUT_NAME _emulated LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${folder})
endfunction()
add_emulated(plain -O1 -fexpensive-optimizations)
add_emulated(sanitized -O0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)

add_executable(faults faults.cpp)
target_link_libraries(faults PRIVATE runtime)
set_target_properties(faults PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
