# The library cpu_kernels: kernels.cpp and the folders' sources, once per instruction set in instruction_sets.h.
if(MSVC)
  message(FATAL_ERROR "The CPU kernels need the vector types of GCC or Clang: set CXX to clang++")
endif()
set(KERNEL_OPTIMIZATION -O2 CACHE STRING "The kernels are tuned at -O2; sanitizers build faster below")
set(SHARED_SOURCES contents.cpp errors.cpp interruption.cpp scratch.cpp system.cpp threads.cpp)
list(TRANSFORM SHARED_SOURCES PREPEND ${CMAKE_CURRENT_LIST_DIR}/)
add_library(cpu_kernels STATIC ${SHARED_SOURCES})

file(GLOB KERNEL_SOURCES CONFIGURE_DEPENDS
  ${CMAKE_CURRENT_LIST_DIR}/kernels.cpp ${CMAKE_CURRENT_LIST_DIR}/*/*.cpp)

function(add_instruction_set name)
  add_library(${name} OBJECT ${KERNEL_SOURCES})
  target_compile_definitions(${name} PRIVATE LATEOPS_ISA=${name})
  # With -ftree-ter, GCC 12 keeps two copies of each integer sum, and the int8 scan takes twice as long.
  target_compile_options(${name} PRIVATE
    ${KERNEL_OPTIMIZATION} -Wall -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-strict-aliasing
    $<$<CXX_COMPILER_ID:GNU>:-fno-tree-ter> ${ARGN})
  target_link_libraries(cpu_kernels PRIVATE ${name})
endfunction()

add_instruction_set(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  if(WIN32 AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    # MinGW's GCC spills wide vectors to a stack that it has not aligned for them.
    set(avx2_flags -Wa,-muse-unaligned-vector-move)
  endif()
  list(APPEND avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  add_instruction_set(avx2 ${avx2_flags})
  add_instruction_set(avx2_vnni ${avx2_flags} -mavxvnni)
  add_instruction_set(avx512 ${avx512_flags})
  add_instruction_set(avx512_vnni ${avx512_flags} -mavx512vnni)
  add_instruction_set(avx512_bf16 ${avx512_flags} -mavx512vnni -mavx512bf16)
elseif(APPLE)
  add_instruction_set(neon_dotprod)  # Apple's compilers assume it
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64|ARM64")
  add_instruction_set(neon_dotprod -march=armv8.2-a+dotprod)
endif()
