# The library cpu_kernels: kernels.cpp once per instruction set in instruction_sets.h.
add_library(cpu_kernels STATIC ${CMAKE_CURRENT_LIST_DIR}/threads.cpp)

function(add_instruction_set name)
  add_library(${name} OBJECT ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernels.cpp)
  target_compile_definitions(${name} PRIVATE LATEOPS_ISA=${name})
  target_compile_options(${name} PRIVATE
    -O2 -Wall -ffp-contract=fast -fno-math-errno -fno-strict-aliasing ${ARGN})
  target_link_libraries(cpu_kernels PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx512 ${avx512_flags})
  add_instruction_set(avx512_vnni ${avx512_flags} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${avx512_flags} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64" AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  add_instruction_set(neon_dotprod -march=armv8.2-a+dotprod)
endif()
