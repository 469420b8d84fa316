cmake_minimum_required(VERSION 3.18)
project(sublet LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(NATIVE src/sublet/cpu_backend/native)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)
find_package(Threads REQUIRED)

set(SOURCES attention.cpp bindings.cpp delegate.cpp device.cpp experts.cpp linear.cpp
            pool.cpp products.cpp recurrent.cpp tensors.cpp)
list(TRANSFORM SOURCES PREPEND ${NATIVE}/)
nanobind_add_module(_native NOMINSIZE ${SOURCES})
target_compile_options(_native PRIVATE -Wall)
target_link_libraries(_native PRIVATE Threads::Threads)

# The kernels are compiled once for each instruction set, and chosen at run time. The compiler may
# not fuse a multiply and an add by itself: it could choose differently for two batch sizes.
function(add_kernels isa)
  add_library(kernels_${isa} OBJECT ${NATIVE}/kernels/kernels.cpp)
  target_compile_definitions(kernels_${isa} PRIVATE SUBLET_ISA=${isa})
  target_compile_options(kernels_${isa} PRIVATE -Wall -ffp-contract=off -fno-math-errno ${ARGN})
  target_link_libraries(_native PRIVATE kernels_${isa})
endfunction()

add_kernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx512 ${AVX512})
  add_kernels(avx512_vnni ${AVX512} -mavx512vnni)
endif()

install(TARGETS _native LIBRARY DESTINATION sublet/cpu_backend)
