cmake_minimum_required(VERSION 3.18)
project(k3_kernels LANGUAGES NONE)

set(K3_LIBRARY "" CACHE FILEPATH "A library built from these sources, to install without compiling")
if(K3_LIBRARY)
  install(PROGRAMS "${K3_LIBRARY}" DESTINATION k3_kernels RENAME libk3_cpu.so)
  return()
endif()

include(CheckLanguage)
check_language(CXX)
if(CMAKE_CXX_COMPILER)
  enable_language(CXX)
endif()
if(NOT CMAKE_CXX_COMPILER_ID MATCHES "GNU|Clang")
  message(WARNING "Found neither g++ nor clang++, so the CPU kernels are left out. "
                  "K3 will be slow on a CPU until you install one and reinstall k3-plugin.")
  return()
endif()

option(K3_SANITIZE "Build with AddressSanitizer and UBSan" OFF)
set(K3_INSTRUCTION_SETS "portable;avx2;avx512;avx512bf16" CACHE STRING "Build fewer, to build sooner")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
include_directories(.)
# Only an explicit fma() fuses, so a sum has the same bits in every tile shape.
add_compile_options(-O3 -ffp-contract=off -fno-math-errno -Wall -Wextra)

if(K3_SANITIZE)
  add_compile_definitions(K3_SANITIZE)
  add_compile_options(-Og -g1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  link_libraries(OpenMP::OpenMP_CXX)
else()
  message(WARNING "Found no OpenMP, so the CPU kernels will use one thread.")
  add_compile_options(-Wno-unknown-pragmas)
endif()

add_library(k3_cpu MODULE api.cpp meeting.cpp scratch.cpp team.cpp validate.cpp)
set_target_properties(k3_cpu PROPERTIES SUFFIX .so)
target_sources(k3_cpu PRIVATE paging/crew.cpp paging/pager.cpp paging/pages.cpp)
find_package(Threads REQUIRED)
target_link_libraries(k3_cpu PRIVATE Threads::Threads)
install(TARGETS k3_cpu LIBRARY DESTINATION k3_kernels)

# Compiles ops/ into the namespace k3::<name>, with the flags that follow the name.
function(add_instruction_set name)
  if(NOT name IN_LIST K3_INSTRUCTION_SETS)
    return()
  endif()
  add_library(${name} OBJECT
    ops/attn_res.cpp ops/collectives.cpp
    ops/experts.cpp ops/kda.cpp ops/limits.cpp ops/linear.cpp ops/mla.cpp
    ops/mla_attend.cpp ops/mla_strips.cpp
    ops/product.cpp ops/product_blocked.cpp ops/product_buffered.cpp
    ops/product_integer.cpp ops/product_streamed.cpp ops/quantize.cpp ops/quantize_int4.cpp
    ops/read_ahead.cpp ops/routing.cpp ops/rowwise.cpp
    ops/table.cpp)
  target_compile_definitions(${name} PRIVATE K3_ISA=${name} K3_ISA_HEADER="simd/${name}.h"
    K3_BYTES_HEADER="simd/bytes/${name}.h")
  target_compile_options(${name} PRIVATE ${ARGN})
  if(name MATCHES "^avx")
    # Parsing this header in every file would take a quarter of the build.
    target_precompile_headers(${name} PRIVATE <immintrin.h>)
  endif()
  target_link_libraries(k3_cpu PRIVATE ${name})
  if(name MATCHES "^avx512" AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # GCC 12 warns of the deliberately undefined registers in its own intrinsics.
    target_compile_options(${name} PRIVATE -Wno-uninitialized -Wno-maybe-uninitialized)
  endif()
  string(TOUPPER ${name} upper)
  target_compile_definitions(k3_cpu PRIVATE K3_HAS_${upper})
endfunction()

add_instruction_set(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  add_instruction_set(avx2 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 -mavx512bw -mfma -mf16c)

  # g++ before 10 lacks these instructions, and a newer one may sit on an assembler that does.
  include(CheckCXXSourceCompiles)
  set(CMAKE_REQUIRED_FLAGS -mavx512bf16)
  check_cxx_source_compiles([[
    int main() {
      asm("vdpbf16ps %zmm0, %zmm0, %zmm0");
      return __builtin_cpu_supports("avx512bf16");
    }]] K3_COMPILES_BF16)
  if(K3_COMPILES_BF16)
    add_instruction_set(avx512bf16 -mavx512bf16 -mavx512bw -mavx512vnni -mfma -mf16c)
  else()
    message(WARNING "This compiler lacks AVX512-BF16, so that instruction set is left out.")
  endif()
endif()
