cmake_minimum_required(VERSION 3.21)
project(fastdist LANGUAGES C)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module NumPy)
include(cmake/modules.cmake)

add_cython_module(_core fastdist/_core.pyx)
list(JOIN INSTRUCTION_SETS " " built_for)
target_compile_definitions(_core PRIVATE "BUILT_FOR=\"${built_for}\"")
install(TARGETS _core DESTINATION fastdist)

foreach(isa IN LISTS INSTRUCTION_SETS)
  foreach(dtype float32 float64 float16 bfloat16)
    add_vector_module(${isa}_${dtype} fastdist/_kernels/vector.pyx ${isa} ${dtype})
    install(TARGETS ${isa}_${dtype} DESTINATION fastdist/_kernels)
  endforeach()
  foreach(dtype float32 float64)
    add_vector_module(${isa}_${dtype}_layers fastdist/_kernels/layers.pyx ${isa} ${dtype})
    # Winograd's transforms stay in registers only if their loops are unrolled whole.
    target_compile_options(${isa}_${dtype}_layers PRIVATE
      "$<$<C_COMPILER_ID:GNU>:--param=max-completely-peeled-insns=1000>")
    install(TARGETS ${isa}_${dtype}_layers DESTINATION fastdist/_kernels)
  endforeach()
endforeach()
